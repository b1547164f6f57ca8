"""Whisper's decoder (Radford et al., 2022), which writes a text one token after another.

It begins with a prompt that names the language. Between its words it writes timestamps, which are
tokens too. `whisper_search.py` has the search, and `segments.py` makes timed text of its result.

Try: python transcribe.py openai/whisper-base talk.wav --format srt

Shapes: B utterances, T frames, U tokens, D width, H heads, V vocabulary.
"""

import re
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from extras.decoders import few_tokens
from extras.decoders.few_tokens import Linear
from extras.decoders.languages import whisper_code, with_prior
from extras.decoders.vocabulary import described, vocabulary
from extras.pretrained.whisper import Attention, Pair, sampled
from model import to_device

FRAME_RATE = 50  # of the encoder's states, and of the timestamps
MULTILINGUAL_TOKENS = 51_865  # a model with fewer knows only English


def _is_multilingual(layout: dict[str, Any]) -> bool:
    has_the_tokens = described(layout)["vocab_size"] >= MULTILINGUAL_TOKENS
    return described(layout, "generation_config.json").get("is_multilingual", has_the_tokens)


def known_languages(layout: dict[str, Any]) -> list[str]:
    names = vocabulary(layout).ids
    codes = [name[2:-2] for name in names if re.fullmatch(r"<\|[a-z]{2,3}\|>", name)]
    return sorted(codes) if _is_multilingual(layout) else ["en"]


class _Layer(nn.Module):
    def __init__(self, width: int, heads: int, inner: int, dropout: float) -> None:
        super().__init__()
        self.self_attn = Attention(width, heads, Linear)
        self.encoder_attn = Attention(width, heads, Linear)
        self.self_attn_layer_norm = nn.LayerNorm(width)
        self.encoder_attn_layer_norm = nn.LayerNorm(width)
        self.final_layer_norm = nn.LayerNorm(width)
        self.fc1, self.fc2 = Linear(width, inner), Linear(inner, width)
        self.dropout = nn.Dropout(dropout)

    def forward(
        self, x: Tensor, audio: Pair, shares: Tensor | None, cache: Any, visible: Tensor | None
    ) -> Tensor:
        normed = self.self_attn_layer_norm(x)
        pair = self.self_attn.pair(normed)
        if cache is not None:  # the new keys and values go at its end, and nothing is copied
            cache[0, :, :, -x.shape[1] :], cache[1, :, :, -x.shape[1] :] = pair
            pair = cache
        x = x + self.dropout(
            self.self_attn(normed, pair, attn_mask=visible, is_causal=visible is None)
        )
        normed = self.encoder_attn_layer_norm(x)
        x = x + self.dropout(
            self.encoder_attn(normed, audio, few_tokens.attention, attn_mask=shares)
        )
        return x + self.dropout(self.fc2(F.gelu(self.fc1(self.final_layer_norm(x)))))


class WhisperDecoder(nn.Module):
    NAMES = {"": "decoder."}  # for each of our weights, how its published name begins
    has_times = False  # of words

    def __init__(self, layout: dict[str, Any], dropout: float) -> None:
        super().__init__()
        config, usual = described(layout), described(layout, "generation_config.json")
        width = layout["hidden_size"]
        size = width, config["decoder_attention_heads"], config["decoder_ffn_dim"], dropout
        self.layout, self.blocks = layout, nn.ModuleList()  # nothing here is for Muon
        self.embed_tokens = nn.Embedding(config["vocab_size"], width).requires_grad_(False)
        self.embed_positions = nn.Embedding(config["max_target_positions"], width)
        self.layers: Any = nn.ModuleList(_Layer(*size) for _ in range(config["decoder_layers"]))
        self.layer_norm = nn.LayerNorm(width)

        self.most_frames = layout["max_source_positions"]  # that it reads at once: 30 s
        self.end, self.first_timestamp = self.token("endoftext"), self.token("notimestamps") + 1
        self.has_timestamps = config["vocab_size"] > self.first_timestamp
        self.banned = usual.get("suppress_tokens") or []  # such as ♪ and brackets
        self.banned_first = usual.get("begin_suppress_tokens") or []
        self._is_multilingual, self.languages = _is_multilingual(layout), known_languages(layout)
        self.shares: dict[str, float] = layout.get("languages", {})  # of its own corpus
        self.language = None if self.shares else self._stored_language(usual)

    def _stored_language(self, usual: dict[str, Any]) -> str | None:
        forced = dict(usual.get("forced_decoder_ids") or ()).get(1)
        by_token = (code for code in self.languages if forced and self.token(code) == forced)
        only = None if self._is_multilingual else "en"
        return only or self.known(usual.get("language")) or next(by_token, None)

    def token(self, name: str) -> int:
        return vocabulary(self.layout).ids.get(f"<|{name}|>", -1)

    def known(self, language: object) -> str | None:
        """Its own code for a language, if it has one."""
        return code if (code := whisper_code(language)) in self.languages else None

    def keep_to(self, language: str) -> None:
        self.language = language

    def prompt(self, language: str, with_timestamps: bool) -> list[int]:
        task = [language, "transcribe"] if self._is_multilingual else []
        names = "startoftranscript", *task, *([] if with_timestamps else ["notimestamps"])
        return list(map(self.token, names))

    def forward(
        self, tokens: Tensor, audio: Any, shares: Tensor | None = None, cache: Any = None,
        visible: Tensor | None = None, places: Any = None,
    ) -> Tensor:  # fmt: skip
        """States (B, U, D). `audio` has each layer's keys and values of the encoder's states.

        A search gives the new tokens alone, with their `places` in the text, and with a `cache`
        (layers, 2, B, H, all so far, D / H) of which they see the `visible` part.
        """
        places = slice(tokens.shape[1]) if places is None else places
        x = self.embed_tokens(tokens) + self.embed_positions.weight[places]
        for depth, layer in enumerate(self.layers):
            x = layer(x, audio[depth], shares, cache if cache is None else cache[depth], visible)
        return self.layer_norm(x)

    def logits(self, x: Tensor) -> Tensor:
        return few_tokens.logits(x, self.embed_tokens.weight).float()

    def opening(self, audio: Any, shares: Tensor | None = None) -> Tensor:
        """(B, V): its scores for the prompt's second token, which is a language or "no speech"."""
        keys = audio[0][0]
        tokens = torch.full((len(keys), 1), self.token("startoftranscript"), device=keys.device)
        return self.logits(self(tokens, audio, shares)[:, 0])

    def language_odds(self, opening: Tensor) -> Tensor:
        """(B, languages)"""
        odds = opening[:, list(map(self.token, self.languages))].softmax(1)
        return with_prior(odds, self.languages, self.shares)

    def _languages(self, given: Sequence[str | None], audio: Any, shares: Tensor) -> list[str]:
        chosen = [each or self.language for each in given]
        if all(chosen):
            return list(map(str, chosen))
        best = self.language_odds(self.opening(audio, shares)).argmax(1).tolist()
        return [each or self.languages[place] for each, place in zip(chosen, best, strict=True)]

    def losses(
        self, states: Tensor, frames: Tensor, targets: Sequence[list[int]],
        languages: Sequence[str | None] = (),
    ) -> Tensor:  # fmt: skip
        """(B,): each utterance's negative log-likelihood. A language that is None is detected.

        People decode with timestamps and without, so half of the utterances are taught each way.
        A transcript does not say where timestamps belong, or what they are. So they are left out of
        the choice for each of its tokens, and any one of them will do for its end.
        """
        given = languages or [None] * len(targets)
        audio = [layer.encoder_attn.pair(states[:, : self.most_frames]) for layer in self.layers]
        _, shares = sampled(states, self.most_frames)
        texts, scored = [], []  # the second has (utterance, place) of each token that is taught
        most_tokens = len(self.embed_positions.weight)
        for n, language in enumerate(self._languages(given, audio, shares)):
            is_odd = (sum(targets[n]) + frames[n]) % 2  # a draw that needs no generator
            is_timed = self.has_timestamps and bool(targets[n] and is_odd)
            prompt = self.prompt(language, is_timed) + [self.first_timestamp] * is_timed
            text = [*prompt, *targets[n]][:most_tokens]  # only a memory trial has more
            texts.append(torch.tensor([*text, self.first_timestamp if is_timed else self.end]))
            scored += [(n, place) for place in range(len(prompt) - 1, len(text))]
            if given[n] and len(self.shares) > 1:  # it also learns to tell its languages apart
                scored.append((n, 0))
        tokens = pad_sequence(texts, batch_first=True, padding_value=self.end)
        x = self(to_device(tokens[:, :-1], states.device), audio, shares)

        # Only real tokens meet the vocabulary, which is the largest product here.
        utterance, place = torch.tensor(scored).T
        utterance, place, wanted = (
            to_device(y, x.device) for y in (utterance, place, tokens[utterance, place + 1])
        )
        logits, times = self.logits(x[utterance, place]).tensor_split([self.first_timestamp], 1)
        any_time = times.logsumexp(1).masked_fill(wanted != self.first_timestamp, -torch.inf)
        losses = F.cross_entropy(
            torch.cat([logits, any_time[:, None]], 1), wanted, reduction="none"
        )
        return losses.new_zeros(len(texts)).index_add(0, utterance, losses)
