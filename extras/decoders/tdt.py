"""Parakeet's token-and-duration transducer (TDT; Xu et al., 2023).

At frame t with u tokens written, a joint network scores the next token or the blank, and apart
from that, how many frames to move on. A predictor tells it of the tokens so far.

Try: python transcribe.py nvidia/parakeet-tdt-0.6b-v3 talk.wav

Shapes: B utterances, T frames, U tokens, D width, V vocabulary, K durations, N points of the
lattice.
"""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from console import UserError
from extras.decoders.vocabulary import DecodedToken, described, scripts, vocabulary
from model import non_padding_mask, to_device
from numerals import language_code

_LATIN = "cs da de en es et fi fr hr hu it lt lv mt nl pl pt ro sk sl sv".split()
SCRIPTS = dict.fromkeys(_LATIN, "LATIN") | dict.fromkeys(["bg", "ru", "uk"], "CYRILLIC")
SCRIPTS["el"] = "GREEK"

_FRAME_SECONDS = 0.08
_MOST_TOKENS_A_FRAME = 10  # past this, greedy search is in a loop, and moves on
_CHUNK_POINTS = {"cpu": 512, "cuda": 8192}  # for which the joint's V scores exist at once
_NEGLIGIBLE = 1e-7  # of the largest gradient, which is as little as float32 tells apart
_NEVER = -1e9  # a log-probability. With an infinity, gradients would not be numbers.


def path_sums(moves: Tensor, frames: Tensor, token_counts: Tensor) -> Tensor:
    """(B,): the log of the sum over all paths through the lattice.

    `moves` (B, T, U + 1, 2 + K) has the log-probabilities of the blank, of the next token, and of
    moving on by 0 to K - 1 frames. A blank must move on, and the last one lands on the utterance's
    end.
    """
    moves = moves.to(torch.float32 if moves.is_mps else torch.float64)  # the sums reach thousands
    by_blank = moves[..., :1] + moves[..., 3:]  # (B, T, U + 1, K - 1), for 1 frame and more
    by_token = moves[..., 1:2] + moves[..., 3:]
    # Tokens that stay in their frame follow each other, so for one t they are a cumulative sum.
    stays = F.pad((moves[..., 1] + moves[..., 2]).cumsum(2), (1, -1))

    longest, utterances = by_blank.shape[3], torch.arange(len(moves), device=moves.device)
    arrivals: list[list[Tensor]] = [[] for _ in range(moves.shape[1] + longest)]  # each (B, U + 1)
    arrivals[0].append(F.pad(moves.new_zeros(len(moves), 1), (0, moves.shape[2] - 1), value=_NEVER))
    reached = []
    each_frame = zip(stays.unbind(1), by_blank.unbind(1), by_token.unbind(1), strict=True)
    for t, (stay, blank, token) in enumerate(each_frame):
        here = stay + (torch.stack(arrivals[t]).logsumexp(0) - stay).logcumsumexp(1)
        one_more = F.pad(here[..., None] + token, (0, 0, 1, -1), value=_NEVER)
        for ahead, leaving in enumerate(one_more.logaddexp(here[..., None] + blank).unbind(2), 1):
            arrivals[t + ahead].append(leaving)
        reached.append(here)

    last_moves = torch.stack(reached, 1)[..., None] + by_blank
    last_moves = last_moves[utterances, :, to_device(token_counts, moves.device)]  # (B, T, K - 1)
    landings = torch.arange(moves.shape[1])[:, None] + torch.arange(1, longest + 1)
    is_ending = to_device(landings == frames[:, None, None], moves.device)
    return last_moves.where(is_ending, _NEVER).logsumexp((1, 2)).float()


def _moves(
    acoustic: Tensor, predicted: Tensor, weight: Tensor, bias: Tensor, points: Tensor, blank: int
) -> Tensor:
    """(N, 2 + K). A point is a place in `acoustic`, one in `predicted`, and the token to come."""
    frames, places, tokens = points.T
    logits = F.linear((acoustic[frames] + predicted[places]).relu(), weight, bias).float()
    of_tokens, of_durations = logits.tensor_split([blank + 1], 1)
    wanted = torch.stack([torch.full_like(tokens, blank), tokens], 1)
    return torch.cat([of_tokens.log_softmax(1).gather(1, wanted), of_durations.log_softmax(1)], 1)


class _Joined(torch.autograd.Function):
    """`_moves` for a few points at a time, so that the table (B, T, U + 1, V) never exists.

    The backward pass makes them again, but only those that a likely path goes through. That is a
    narrow band of the lattice, and the others have no gradient to speak of.
    """

    @staticmethod
    def forward(ctx: Any, points: Tensor, blank: int, *inputs: Tensor) -> Tensor:
        ctx.save_for_backward(points, *inputs)
        ctx.blank, ctx.size = blank, _CHUNK_POINTS["cuda" if points.is_cuda else "cpu"]
        acoustic, predicted, weight, bias = inputs
        chunks = points.split(ctx.size)
        return torch.cat(
            [_moves(acoustic, predicted, weight, bias, each, blank) for each in chunks]
        )

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:  # type: ignore[override]
        points, *inputs = ctx.saved_tensors
        acoustic, predicted, weight, bias = inputs = [x.detach().requires_grad_() for x in inputs]
        totals = [torch.zeros_like(each, dtype=torch.float32) for each in inputs]
        sizes = grad.abs().amax(1)
        is_negligible = sizes <= _NEGLIGIBLE * sizes.max()
        for chunk in (~is_negligible).nonzero()[:, 0].split(ctx.size):
            with torch.enable_grad():
                moves = _moves(acoustic, predicted, weight, bias, points[chunk], ctx.blank)
            grads = torch.autograd.grad(moves, inputs, grad[chunk])
            for total, more in zip(totals, grads, strict=True):
                total += more
        return None, None, *totals


class Tdt(nn.Module):
    # For each of our weights, how its published name begins.
    NAMES = {
        "project.": "encoder_projector.", "embedding.": "decoder.embedding.",
        "lstm.": "decoder.lstm.", "predict.": "decoder.decoder_projector.", "head.": "joint.head.",
    }  # fmt: skip
    languages = sorted(SCRIPTS)
    has_times = True
    language: str | None = None

    def __init__(self, layout: dict[str, Any], dropout: float) -> None:
        super().__init__()
        config = described(layout)
        width, size = config["decoder_hidden_size"], config["vocab_size"]
        durations = config["durations"]
        self.layout, self.blank = layout, size - 1
        if (config["blank_token_id"], durations) != (self.blank, list(range(len(durations)))):
            raise UserError("only a TDT with its blank last, and durations 0, 1, 2... works here.")
        self.blocks = nn.ModuleList()  # nothing here is for Muon
        self.project, self.dropout = nn.Linear(layout["hidden_size"], width), nn.Dropout(dropout)
        self.embedding = nn.Embedding(size, width)
        self.lstm = nn.LSTM(width, width, config["num_decoder_layers"], batch_first=True)
        self.predict = nn.Linear(width, width)
        self.head = nn.Linear(width, size + len(durations))
        self.banned = self._outside(layout.get("scripts", ()))

    def _outside(self, allowed: Sequence[str]) -> list[int]:
        """The tokens that have a letter of another script. Short clips tend to slip into one."""
        names = vocabulary(self.layout).ids.items() if allowed else ()
        others = (token for name, token in names if scripts(Counter(name)).keys() - allowed)
        return sorted(set(others) - vocabulary(self.layout).silent)

    def known(self, language: object) -> str | None:
        return code if (code := language_code(language)) in SCRIPTS else None

    def keep_to(self, language: str) -> None:
        self.language = language
        if SCRIPTS[language] not in self.layout.get("scripts", ()):  # a run may have several
            self.banned = self._outside([SCRIPTS[language]])

    def losses(
        self, states: Tensor, frames: Tensor, targets: Sequence[list[int]], languages: object = ()
    ) -> Tensor:
        """(B,): each utterance's negative log-likelihood. It is told of no language."""
        counts = torch.tensor(list(map(len, targets)))
        tokens = [torch.tensor([self.blank, *each, self.blank]) for each in targets]
        padded = pad_sequence(tokens, True, self.blank)  # (B, U + 2)
        with torch.autocast(states.device.type, enabled=False):  # not every CPU's LSTM has 16 bits
            x, _ = self.lstm(self.dropout(self.embedding(to_device(padded[:, :-1], states.device))))
        acoustic, predicted = self.project(states), self.predict(self.dropout(x))

        cpu, places = frames.device, predicted.shape[1]
        frame_mask = non_padding_mask(frames, acoustic.shape[1], cpu)
        is_valid = frame_mask[..., None] & non_padding_mask(counts + 1, places, cpu)[:, None]
        utterance, t, u = is_valid.nonzero().T
        points = torch.stack(
            [utterance * acoustic.shape[1] + t, utterance * places + u, padded[utterance, u + 1]], 1
        )
        inputs = acoustic.flatten(0, 1), predicted.flatten(0, 1), self.head.weight, self.head.bias
        found = _Joined.apply(
            to_device(points, states.device), self.blank, *(x.to(acoustic.dtype) for x in inputs)
        )
        moves = found.new_zeros(*is_valid.shape, found.shape[1])
        moves = moves.masked_scatter(to_device(is_valid, states.device)[..., None], found)
        return -path_sums(moves, frames, counts)

    @torch.inference_mode()
    def greedy(self, states: Tensor, frames: Tensor) -> list[list[DecodedToken]]:
        """In each round, every utterance with frames left takes its best token and duration."""
        acoustic, device, ends = self.project(states), states.device, frames.tolist()
        x, (hidden, cell) = self.lstm(
            self.embedding.weight[self.blank].expand(len(acoustic), 1, -1)
        )
        predicted = self.predict(x[:, 0])
        banned = torch.tensor(self.banned, dtype=torch.long, device=device)
        decoded: list[list[DecodedToken]] = [[] for _ in ends]
        now, waits = [0] * len(ends), [0] * len(ends)
        while going := [utterance for utterance, end in enumerate(ends) if now[utterance] < end]:
            joined = acoustic[going, [now[utterance] for utterance in going]] + predicted[going]
            logits = self.head(joined.relu()).index_fill_(1, banned, _NEVER)
            of_tokens, of_durations = logits.tensor_split([self.blank + 1], 1)
            probabilities, best = of_tokens.softmax(1).max(1)
            choices = best.tolist(), probabilities.tolist(), of_durations.argmax(1).tolist()
            writing = []
            for utterance, token, probability, duration in zip(going, *choices, strict=True):
                if token != self.blank:
                    start, end = now[utterance], now[utterance] + max(duration, 1)
                    times = start * _FRAME_SECONDS, end * _FRAME_SECONDS
                    decoded[utterance].append(DecodedToken(token, probability, *times))
                    writing.append(utterance)
                waits[utterance] += 1
                if duration or token == self.blank or waits[utterance] == _MOST_TOKENS_A_FRAME:
                    now[utterance], waits[utterance] = now[utterance] + max(duration, 1), 0
            if writing:
                x = self.embedding(best[best != self.blank][:, None])
                before = hidden[:, writing], cell[:, writing]
                x, (hidden[:, writing], cell[:, writing]) = self.lstm(x, before)
                predicted[writing] = self.predict(x[:, 0])
        return decoded
