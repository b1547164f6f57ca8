"""Whisper's decoder (Radford et al., 2022), which writes a text one token after another.

It begins with a prompt that names the language. Its keys and values are kept from one token to the
next (a key-value cache), so each token costs one pass over one position.

Try: python transcribe.py openai/whisper-base talk.wav

Shapes: B utterances, T frames, U tokens, D width, H heads, V vocabulary.
"""

import re
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from extras.decoders.vocabulary import DecodedToken, described, vocabulary
from extras.pretrained.whisper import Attention, Pair, sampled
from model import to_device

_FRAME_RATE = 50
_MULTILINGUAL_TOKENS = 51_865  # a model with fewer knows only English
# Nobody says more, so a longer text is a loop.
_MOST_CHARACTERS_A_SECOND, _SPARE_CHARACTERS = 30, 30


class _Layer(nn.Module):
    def __init__(self, width: int, heads: int, inner: int, dropout: float) -> None:
        super().__init__()
        self.self_attn, self.encoder_attn = Attention(width, heads), Attention(width, heads)
        self.self_attn_layer_norm = nn.LayerNorm(width)
        self.encoder_attn_layer_norm = nn.LayerNorm(width)
        self.final_layer_norm = nn.LayerNorm(width)
        self.fc1, self.fc2 = nn.Linear(width, inner), nn.Linear(inner, width)
        self.dropout = nn.Dropout(dropout)

    def forward(
        self, x: Tensor, audio: Pair, past: Pair | None, shares: Tensor | None
    ) -> tuple[Tensor, Pair]:
        """With the keys and values of the `past`, `x` is one more token."""
        normed = self.self_attn_layer_norm(x)
        keys, values = self.self_attn.pair(normed)
        if past:
            keys, values = torch.cat([past[0], keys], 2), torch.cat([past[1], values], 2)
        x = x + self.dropout(self.self_attn(normed, (keys, values), is_causal=not past))
        normed = self.encoder_attn_layer_norm(x)
        x = x + self.dropout(self.encoder_attn(normed, audio, attn_mask=shares))
        x = x + self.dropout(self.fc2(F.gelu(self.fc1(self.final_layer_norm(x)))))
        return x, (keys, values)


def unlooped(decoded: list[DecodedToken]) -> list[DecodedToken]:
    """Up to the end of the first round of the loop in which it was stopped."""
    tokens = [each.token for each in decoded]

    def first_round(period: int) -> int:
        end = len(tokens)
        while end > period and tokens[end - 1] == tokens[end - 1 - period]:
            end -= 1
        return end if len(tokens) - end >= period else len(tokens)

    return decoded[: min(map(first_round, range(1, len(tokens) // 2 + 1)), default=len(tokens))]


class WhisperDecoder(nn.Module):
    NAMES = {"": "decoder."}  # for each of our weights, how its published name begins
    has_times = False

    def __init__(self, layout: dict[str, Any], dropout: float) -> None:
        super().__init__()
        config, usual = described(layout), described(layout, "generation_config.json")
        width, ids = layout["hidden_size"], vocabulary(layout).ids
        size = width, config["decoder_attention_heads"], config["decoder_ffn_dim"], dropout
        self.layout, self.blocks = layout, nn.ModuleList()  # nothing here is for Muon
        self.embed_tokens = nn.Embedding(config["vocab_size"], width).requires_grad_(False)
        self.embed_positions = nn.Embedding(config["max_target_positions"], width)
        self.layers = nn.ModuleList(_Layer(*size) for _ in range(config["decoder_layers"]))
        self.layer_norm = nn.LayerNorm(width)

        self.most_frames = layout["max_source_positions"]  # that it reads at once: 30 s
        self.end, self.language = ids["<|endoftext|>"], None
        self._banned = usual.get("suppress_tokens") or []  # such as ♪ and brackets
        self._banned_first = usual.get("begin_suppress_tokens") or []
        self._is_multilingual = usual.get(
            "is_multilingual", config["vocab_size"] >= _MULTILINGUAL_TOKENS
        )
        codes = [name[2:-2] for name in ids if re.fullmatch(r"<\|[a-z]{2,3}\|>", name)]
        self.languages = sorted(codes) if self._is_multilingual else ["en"]

    def keep_to(self, language: Any) -> None:
        self.language = language

    def _prompt(self, language: str | None) -> list[int]:
        task = [language, "transcribe"] if self._is_multilingual else []
        names = "startoftranscript", *task, "notimestamps"
        return [vocabulary(self.layout).ids[f"<|{name}|>"] for name in names]

    def _audio(self, states: Tensor) -> list[Pair]:
        """For each layer, the keys and values of the first 30 s."""
        states = states[:, : self.most_frames]
        return [layer.encoder_attn.pair(states) for layer in self.layers]  # type: ignore[union-attr,operator]

    def forward(
        self, tokens: Tensor, audio: list[Pair], pasts: Sequence[Pair] = (),
        shares: Tensor | None = None,
    ) -> tuple[Tensor, list[Pair]]:  # fmt: skip
        """States (B, U, D), and each layer's keys and values so far."""
        first = pasts[0][0].shape[2] if pasts else 0
        x = self.embed_tokens(tokens) + self.embed_positions.weight[first : first + tokens.shape[1]]
        presents = []
        for depth, layer in enumerate(self.layers):
            x, present = layer(x, audio[depth], pasts[depth] if pasts else None, shares)
            presents.append(present)
        return self.layer_norm(x), presents

    def _logits(self, x: Tensor) -> Tensor:
        return F.linear(x, self.embed_tokens.weight).float()

    def losses(self, states: Tensor, frames: Tensor, targets: Sequence[list[int]]) -> Tensor:
        """(B,): each utterance's negative log-likelihood."""
        prompt, most = self._prompt(self.language), len(self.embed_positions.weight)
        utterances = [
            [*prompt, *each][:most] for each in targets
        ]  # only the memory trial's is longer
        tokens = pad_sequence(
            [torch.tensor([*utterance, self.end]) for utterance in utterances], True, self.end
        )
        _, shares = sampled(states, self.most_frames)
        x, _ = self(to_device(tokens[:, :-1], states.device), self._audio(states), shares=shares)
        # Only real tokens meet the vocabulary, which is the largest product here.
        places = [
            (n, u)
            for n, utterance in enumerate(utterances)
            for u in range(len(prompt) - 1, len(utterance))
        ]
        utterance, place = torch.tensor(places).T
        utterance, place, wanted = (
            to_device(y, x.device) for y in (utterance, place, tokens[utterance, place + 1])
        )
        losses = F.cross_entropy(self._logits(x[utterance, place]), wanted, reduction="none")
        return losses.new_zeros(len(utterances)).index_add(0, utterance, losses)

    @torch.inference_mode()
    def language_odds(self, states: Tensor, audio: list[Pair] | None = None) -> Tensor:
        """(B, languages): what it would write first, if its prompt ended there."""
        ids = vocabulary(self.layout).ids
        tokens = torch.full((len(states), 1), ids["<|startoftranscript|>"], device=states.device)
        x, _ = self(tokens, audio or self._audio(states))
        choices = [ids[f"<|{language}|>"] for language in self.languages]
        return F.linear(x[:, 0], self.embed_tokens.weight[choices]).softmax(1)

    @torch.inference_mode()
    def greedy(self, states: Tensor, frames: Tensor) -> list[list[DecodedToken]]:
        """A longer utterance is written 30 s at a time."""
        decoded: list[list[DecodedToken]] = [[] for _ in frames]
        for number, piece in enumerate(states.split(self.most_frames, 1)):
            seconds = (frames - number * self.most_frames).clamp(max=self.most_frames) / _FRAME_RATE
            utterances = ((seconds > 0) & piece[:, 0].any(1).cpu()).nonzero()[:, 0].tolist()
            found = (
                self._generate(piece[utterances], seconds[utterances].tolist())
                if utterances
                else []
            )
            for utterance, more in zip(utterances, found, strict=True):
                decoded[utterance] += more
        return decoded

    def _generate(self, states: Tensor, seconds: list[float]) -> list[list[DecodedToken]]:
        audio, languages = self._audio(states), [self.language] * len(states)
        if not self.language:
            best = self.language_odds(states, audio).argmax(1).tolist()
            languages = [self.languages[each] for each in best]
        tokens = torch.tensor([self._prompt(each) for each in languages], device=states.device)
        most_tokens = len(self.embed_positions.weight) - tokens.shape[1]
        decoded: list[list[DecodedToken]] = [[] for _ in seconds]
        utterances, pasts = list(range(len(states))), list[Pair]()
        while utterances:
            banned = self._banned if pasts else self._banned + self._banned_first
            x, pasts = self(tokens, audio, pasts)
            logits = self._logits(x[:, -1])
            logits[:, banned] = -torch.inf
            probabilities, tokens = logits.softmax(1).max(1, keepdim=True)
            going = []
            for place, (utterance, [token]) in enumerate(
                zip(utterances, tokens.tolist(), strict=True)
            ):
                if token == self.end:
                    continue
                decoded[utterance].append(DecodedToken(token, float(probabilities[place])))
                text = vocabulary(self.layout).decode(each.token for each in decoded[utterance])
                most = _SPARE_CHARACTERS + _MOST_CHARACTERS_A_SECOND * seconds[utterance]
                if len(text) > most or len(decoded[utterance]) == most_tokens:
                    decoded[utterance] = unlooped(decoded[utterance])
                else:
                    going.append(place)
            if len(going) < len(utterances):  # those that have ended cost no more
                utterances, tokens = [utterances[place] for place in going], tokens[going]
                audio, pasts = ([(k[going], v[going]) for k, v in each] for each in (audio, pasts))
        return decoded
