"""Beam search for Whisper's decoder, over several windows of audio at once.

A step reads all the decoder's weights for a few tokens, so it costs about as much for eight windows
as for one. A window's hypotheses go through as if they were neighbouring tokens. So they share the
audio's keys and values, and one cache of their own, in which a mask shows each its own ancestors.
With a beam of 1 this is greedy search.

Shapes: B windows, K hypotheses, T frames, D width, H heads, V vocabulary.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from extras.decoders.vocabulary import DecodedToken, vocabulary
from extras.decoders.whisper import FRAME_RATE, WhisperDecoder

# Nobody says more, so a longer text is a loop.
_MOST_CHARACTERS_A_SECOND, _SPARE_CHARACTERS = 30, 10
_LATEST_START = FRAME_RATE  # the first timestamp is within a second


class Text(NamedTuple):
    tokens: list[DecodedToken]  # with the timestamps, and without the end
    score: float = 0.0  # its log-probability
    is_cut: bool = False  # it did not end by itself

    @property
    def mean_score(self) -> float:
        return self.score / (len(self.tokens) + 1)


def window_bytes(decoder: WhisperDecoder, beam: int) -> int:
    """The keys and values that one window needs."""
    places = decoder.most_frames + beam * len(decoder.embed_positions.weight)
    return 2 * len(decoder.layers) * places * decoder.embed_tokens.weight[0].nbytes


def _empty_cache(decoder: WhisperDecoder, windows: int, places: int) -> Tensor:
    heads, weight = decoder.layers[0].self_attn.heads, decoder.embed_tokens.weight
    return weight.new_empty(len(decoder.layers), 2, windows, heads, places, len(weight[0]) // heads)


def audio_memory(decoder: WhisperDecoder, states: Sequence[Tensor]) -> Tensor:
    """(layers, 2, B, H, T, D / H): the keys and values of each window's states (T, D).

    In memory the frames come last, which suits `few_tokens.attention`.
    """
    memory = states[0].new_empty(len(decoder.layers), 2, len(states), *states[0].T.shape)
    for layer, (keys, values) in zip(decoder.layers, memory, strict=True):
        k_proj, v_proj = layer.encoder_attn.k_proj, layer.encoder_attn.v_proj
        for place, window in enumerate(states):
            torch.mm(k_proj.weight, window.T, out=keys[place])
            torch.addmm(v_proj.bias[:, None], v_proj.weight, window.T, out=values[place])
    return memory.unflatten(3, (decoder.layers[0].encoder_attn.heads, -1)).mT


def _keep_timestamps_in_order(logits: Tensor, text: Text, first: int, end: int) -> None:
    """On one hypothesis's scores (V,). Timestamps come in pairs around text, and never go back."""
    times = [each.token for each in text.tokens if each.token >= first]
    if not times:
        logits[:first] = logits[first + _LATEST_START + 1 :] = -math.inf
    elif text.tokens[-1].token < first:  # within a segment
        logits[first : times[-1] + 1] = -math.inf
    elif len(times) % 2:  # one has just begun
        logits[first:] = -math.inf
    else:
        logits[:end] = logits[first : times[-1]] = -math.inf


def _log_probs(decoder: WhisperDecoder, x: Tensor, beams: list[list[Text]]) -> Tensor:
    """(B, K, V) from the states (B, K, D), by the rules that Whisper was published with."""
    logits, first = decoder.logits(x), decoder.first_timestamp
    logits[..., decoder.banned + ([] if beams[0][0].tokens else decoder.banned_first)] = -math.inf
    if decoder.has_timestamps:
        logits[..., decoder.end + 1 : first] = -math.inf
        for rows, texts in zip(logits, beams, strict=True):
            for row, text in zip(rows, texts, strict=True):
                _keep_timestamps_in_order(row, text, first, decoder.end)
        # The timestamps share their probability among many neighbours, so they count together.
        is_time = logits[..., first:].logsumexp(2) > logits[..., :first].amax(2)
        logits[..., :first].masked_fill_(is_time[..., None], -math.inf)
    return logits.log_softmax(2)


def beam_search(
    decoder: WhisperDecoder, audio: Tensor, prompts: list[list[int]], seconds: Sequence[float],
    beam: int,
) -> list[Text]:  # fmt: skip
    """Each window's best text. The prompts are of one length. It overwrites `audio`."""
    device, used, most = audio.device, len(prompts[0]), len(decoder.embed_positions.weight)
    cache, place = _empty_cache(decoder, len(prompts), used + beam * (most - used)), used
    x = decoder(torch.tensor(prompts, device=device), audio, cache=cache[..., :used, :])[:, -1:]
    visible = torch.ones(len(prompts), 1, used, dtype=torch.bool, device=device)
    windows, beams = list(range(len(prompts))), [[Text([])] for _ in prompts]
    ended: list[list[Text]] = [[] for _ in prompts]

    def extend(window: int, texts: list[Text], candidates: zip) -> list[tuple[int, Text]]:
        """The best that go on, each with the place of its parent."""
        going: list[tuple[int, Text]] = []
        most_characters = _SPARE_CHARACTERS + _MOST_CHARACTERS_A_SECOND * seconds[window]
        for score, number in candidates:
            parent, token = divmod(number, len(decoder.embed_tokens.weight))
            tokens, before, _ = texts[parent]
            if len(going) == beam or score == -math.inf:
                break
            if token == decoder.end:
                ended[window].append(Text(tokens, score))
                continue
            text = Text([*tokens, DecodedToken(token, math.exp(score - before))], score)
            spelt = vocabulary(decoder.layout).decode(each.token for each in text.tokens)
            if len(spelt) > most_characters or place + 1 == most:
                ended[window].append(text._replace(is_cut=True))
            else:
                going.append((parent, text))
        if not going or len(ended[window]) >= beam:
            return []
        return going + [(0, going[0][1]._replace(score=-math.inf))] * (beam - len(going))

    while True:
        scores = x.new_tensor([[text.score for text in texts] for texts in beams])
        best = (_log_probs(decoder, x, beams) + scores[..., None]).flatten(1).topk(2 * beam)
        candidates = map(zip, best.values.tolist(), best.indices.tolist())
        grown = list(map(extend, windows, beams, candidates))
        for row in reversed([row for row, going in enumerate(grown) if not going]):
            last = len(windows) - 1  # which takes the place of the one that has ended
            if row < last:
                audio[:, :, row], visible[row] = audio[:, :, last], visible[last]
                cache[:, :, row, :, :used] = cache[:, :, last, :, :used]
                windows[row], grown[row] = windows[last], grown[last]
            audio, cache, visible = audio[:, :, :last], cache[:, :, :last], visible[:last]
            del windows[last], grown[last]
        if not windows:
            return [
                max(texts, key=lambda text: (not text.is_cut, text.mean_score)) for texts in ended
            ]

        beams = [[text for _, text in going] for going in grown]
        parents = torch.tensor([[parent for parent, _ in going] for going in grown], device=device)
        tokens = torch.tensor([[text.tokens[-1].token for text in texts] for texts in beams])
        itself = torch.eye(beam, dtype=torch.bool, device=device).expand(len(windows), -1, -1)
        visible = torch.cat([visible.take_along_dim(parents[..., None], 1), itself], 2)
        used += beam
        x = decoder(tokens.to(device), audio, None, cache[..., :used, :], visible[:, None], place)
        place += 1
