"""Whether a run keeps the published decoder, and in which languages.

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

import audio
from config import Config
from console import ProgressBar, UserError, say, warn
from decode import Trained, count_errors
from extras.decoders import languages, tdt, whisper_search
from extras.decoders.segments import published_search
from extras.decoders.vocabulary import described, scripts, vocabulary
from extras.decoders.whisper import known_languages
from extras.pretrained import published
from manifest import Selection
from model import SAMPLE_RATE, Output
from text import Normalizer

_TRIED_UTTERANCES, _LONGEST_SECONDS = 16, 30
_MOST_CER = 0.5
_CUT_THEM = "Cut them into sentences, as with transcribe.py --align, or give --head ctc."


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
                output = trained.model.infer(wave[None], torch.tensor([len(wave)]), [row.fields()])
                found.append((output, row.text))
            bar.update()
    return found


def listed_languages(layout: dict[str, Any], train: Selection) -> Counter[str]:
    """Of a sample of the rows, how many have each of Whisper's codes in `language`, or else ""."""
    known = known_languages(layout)
    codes = [languages.whisper_code(row.columns.get("language")) for row in train.sample(2000)]
    if unknown := sorted(set(codes) - {"", *known}):
        warn(f"the column `language` has {' '.join(unknown[:9])}, which this model does not know.")
    return Counter(code if code in known else "" for code in codes)


@torch.inference_mode()
def _detected(decoder: Any, windows: list[Any]) -> Counter[str]:
    """Each language's share of these windows' speech, for those that are surely among them."""
    votes, surely = Counter[str](), set()
    for window in windows:
        audio = whisper_search.audio_memory(decoder, [window.states[: decoder.most_frames]])
        [odds] = decoder.language_odds(decoder.opening(audio))
        seconds = len(window.wave) / SAMPLE_RATE
        votes.update(dict(zip(decoder.languages, (odds * seconds).tolist(), strict=True)))
        if odds.max() > languages.SURE and seconds >= languages.SURE_SECONDS:
            surely.add(decoder.languages[odds.argmax()])
    least = min(0.15 * votes.total(), max(votes.values()))
    kept = {code: x for code, x in votes.items() if x >= least or code in surely}
    return Counter({code: x / sum(kept.values()) for code, x in kept.items()})


def _language_shares(decoder: Any, train: Selection, windows: list[Any]) -> dict[str, float]:
    """By the column `language`, else by --language or the model's own, else by the audio."""
    counts, sources = listed_languages(decoder.layout, train), []
    rest = counts.pop("", 0)
    if counts:
        sources.append("the column `language`")
    if rest:
        unlisted = [each for each in windows if not each.language] or windows
        found = {decoder.language: 1.0} if decoder.language else _detected(decoder, unlisted)
        counts.update({code: share * rest for code, share in found.items()})
        if not decoder.language:
            sources.append("the audio of each utterance (see --language)")
    shares = {code: count / counts.total() for code, count in counts.most_common()}
    shown = [f"{code} ({x:.0%})" if len(shares) > 1 else code for code, x in shares.items()]
    say(f"language {', '.join(shown)}" + f", by {' and '.join(sources)}" * bool(sources))
    return shares


def decide(
    config: Config, layout: dict[str, Any], train: Selection, normalize: Normalizer,
    device: torch.device,
) -> tuple[Config, dict[str, Any]]:  # fmt: skip
    """The settings, with the published head if the decoder stays, and the layout."""
    source, language = str(config.pretrained), config.language
    trained = published.with_its_decoder(source, layout, device)
    model: Any = trained.model
    if language:
        model.keep_to(language)
    if not (rows := _infer(trained, train)):
        raise UserError(
            f"--train has no utterance under {_LONGEST_SECONDS} s on which to try the decoder. "
            f"{_CUT_THEM}"
        )

    def cer() -> float:
        search = published_search(trained)
        texts = [normalize(search.text(x)) for x in search.decoded([each for each, _ in rows])]
        return count_errors([normalize(text) for _, text in rows], texts).cer

    if layout["model_type"] == published.TDT:
        error = cer()
        say(f"language its letters are {' and '.join(layout['scripts']).title() or 'of no script'}")
    else:
        decoder, windows = model.decoder, [output.encoded[0] for output, _ in rows]
        spoken = list(_detected(decoder, windows)) if language else []
        decoder.shares = _language_shares(decoder, train, windows)
        if not language and list(decoder.shares) != [decoder.language]:
            decoder.language = None  # the corpus has others than the one stored with the model
        error, language, layout = cer(), decoder.language, layout | {"languages": decoder.shares}
        decoder.language, decoder.shares = None, {}
        if spoken not in ([], [language]) and cer() < error / 2:
            raise UserError(
                f"this speech is in {' and '.join(spoken)}: with --language {language}, {source} "
                "makes over twice the errors. Correct the flag, or leave it out."
            )

    stays = error < _MOST_CER or config.head == "published"
    outcome = "it is kept" if stays else "it does not know this speech, and a new head replaces it"
    say(
        f"decoder  untrained, it has {error:.0%} CER on {len(rows)} utterances: {outcome} (see "
        "--head)"
    )
    long = train.where(train.column("duration") > _LONGEST_SECONDS)
    if stays and layout["model_type"] == published.WHISPER and len(long.ids):
        warn(
            f"Whisper's decoder takes {_LONGEST_SECONDS} s, so training will skip {long}, such as "
            f"{next(iter(long)).clip.path}. {_CUT_THEM}"
        )
    return replace(config, head="published", language=language) if stays else config, layout
