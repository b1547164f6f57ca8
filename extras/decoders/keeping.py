"""Whether a run keeps the published decoder, and in which language.

The one rule: it stays if, untrained, it gets half the characters right on a few training
utterances. A list of languages would not do, as Whisper names many that its smaller sizes cannot
write.
"""

import json
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

import audio
from config import Config
from console import ProgressBar, UserError, say
from decode import Trained, count_errors
from extras.decoders import tdt
from extras.decoders.search import Published
from extras.decoders.vocabulary import described, scripts, vocabulary
from extras.pretrained import published
from manifest import Selection
from model import Output
from text import Normalizer

_TRIED_UTTERANCES, _LONGEST_SECONDS = 16, 30
_MOST_CER = 0.5


def with_text(layout: dict[str, Any], config: Config, train: Selection) -> dict[str, Any]:
    """With what the decoder has to know of the transcripts."""
    characters = train.index.characters
    found, wanted = scripts(characters), tdt.SCRIPTS.get(config.language or "")
    if layout["model_type"] == published.TDT and found and wanted and wanted not in found:
        raise UserError(
            f"--language {config.language} is written in {wanted.title()}, and the transcripts "
            f"are in {' and '.join(found).title()}. Correct the flag, or leave it out."
        )
    is_all_capitals = not any(map(str.islower, characters))
    layout = layout | {"scripts": sorted(found), "is_all_capitals": is_all_capitals}
    return _allowing(layout, {*characters, " "}) if "max_source_positions" in layout else layout


def _allowing(layout: dict[str, Any], characters: set[str]) -> dict[str, Any]:
    """Whisper is banned from marks such as ( and ;. Taught them, it would lose its way there."""
    usual, own = described(layout, "generation_config.json"), vocabulary(layout)
    marks = {token: own.decode([token]) for token in usual.get("suppress_tokens") or ()}
    banned = [token for token, mark in marks.items() if not (mark and set(mark) <= characters)]
    changed = json.dumps(usual | {"suppress_tokens": banned})
    return layout | {"files": layout["files"] | {"generation_config.json": changed}}


def _infer(trained: Trained, train: Selection) -> list[tuple[Output, str]]:
    found = []
    rows = train.where(train.column("duration") <= _LONGEST_SECONDS).sample(_TRIED_UTTERANCES)
    with ProgressBar(len(rows.ids), name="trying the decoder", unit=" utterances") as bar:
        for row in rows:
            with suppress(audio.BadAudio):  # it is named when the run meets it
                wave = audio.read(row.clip)
                found.append((trained.model.infer(wave[None], torch.tensor([len(wave)])), row.text))
            bar.update()
    return found


def _spoken(decoder: Any, rows: list[tuple[Output, str]]) -> str:
    """The language that Whisper detects. A longer utterance has more of a say."""
    votes: Counter[str] = Counter()
    for output, _ in rows:
        odds: Tensor = decoder.language_odds(output.encoded)[0] * int(output.lengths[0])
        votes.update(dict(zip(decoder.languages, odds.tolist(), strict=True)))
    return votes.most_common(1)[0][0]


def decided(
    config: Config, layout: dict[str, Any], train: Selection, normalize: Normalizer,
    device: torch.device,
) -> Config:  # fmt: skip
    """The settings, with the published head and its language if the decoder stays."""
    source, language = str(config.pretrained), config.language
    trained = published.with_its_decoder(source, layout, device)
    model: Any = trained.model
    if language:
        model.keep_to(language)
    if not (rows := _infer(trained, train)):
        raise UserError(
            f"{train.index.sources[0]} has no utterance under {_LONGEST_SECONDS} s on which to try "
            "the decoder. Cut the utterances into sentences, or give --head ctc."
        )

    def cer(language: str | None) -> float:
        if language:
            model.keep_to(language)
        texts = [next(Published(trained).search(output))[0].text for output, _ in rows]
        return count_errors([normalize(text) for _, text in rows], texts).cer

    if layout["model_type"] == published.TDT:
        error = cer(language)
        say(f"language its letters are {' and '.join(layout['scripts']).title() or 'of no script'}")
    else:
        spoken = _spoken(model.decoder, rows)
        error = cer(language or spoken)
        if language not in (None, spoken) and cer(spoken) < error / 2:
            raise UserError(
                f"this speech is in {spoken}: with --language {language}, {source} makes over "
                "twice the errors. Correct the flag, or leave it out."
            )
        say(f"language {language or f'{spoken}, by the audio (see --language)'}")
        language = language or spoken

    stays = error < _MOST_CER or config.head == "published"
    outcome = "it is kept" if stays else "it does not know this speech, and a new head replaces it"
    say(
        f"decoder  untrained, it has {error:.0%} CER on {len(rows)} utterances: {outcome} (see "
        "--head)"
    )
    return replace(config, head="published", language=language) if stays else config
