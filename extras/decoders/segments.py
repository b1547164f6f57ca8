"""From Whisper's tokens to timed segments, with no speech left out and no words made up.

Whisper may stop before the speech does. It then goes on from its last timestamp, in a new window.
Where it loops or runs out of tokens before any timestamp, it gets the window in two halves.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import torch

from console import UserError
from decode import Trained
from extras.decoders import languages, whisper_search
from extras.decoders.hybrid import Window
from extras.decoders.search import Decoded, Published
from extras.decoders.vocabulary import DecodedToken, by_segment, vocabulary
from extras.decoders.whisper import FRAME_RATE, WhisperDecoder
from extras.decoders.whisper_search import Text
from extras.recordings import voice
from extras.recordings.windows import quietest, stretches
from model import SAMPLE_RATE, Output
from text import join_words

_MOST_BYTES = {"cpu": 1e9, "cuda": 4e9}  # of keys and values at once
_LEAST_HALVED_SAMPLES = 8 * SAMPLE_RATE
_WIDEST_BEAM = 32
# As published: there is no speech if Whisper says so, and is also unsure of its words.
_NO_SPEECH, _LEAST_MEAN_SCORE = 0.6, -1.0
_LEAST_SPEECH_SECONDS = 0.3  # after the last timestamp, for which it goes on


def unlooped(decoded: list[DecodedToken]) -> list[DecodedToken]:
    """Up to the end of the first round of the loop in which it was stopped."""
    tokens = [each.token for each in decoded]

    def first_round(period: int) -> int:
        end = len(tokens)
        while end > period and tokens[end - 1] == tokens[end - 1 - period]:
            end -= 1
        return end if len(tokens) - end >= period else len(tokens)

    return decoded[: min(map(first_round, range(1, len(tokens) // 2 + 1)), default=len(tokens))]


def timed(text: Text, first_timestamp: int, seconds: float) -> tuple[Decoded, Decoded]:
    """The tokens of the finished segments and of an unfinished one, with their segments' times."""
    done, begun, start = Decoded(), Decoded(), 0.0
    for each in text.tokens:
        if each.token < first_timestamp:
            begun.append(each._replace(start=start, end=seconds))
        else:
            start = min((each.token - first_timestamp) / FRAME_RATE, seconds)
            done += [token._replace(end=start) for token in begun]
            begun = Decoded()
    return done, begun


def _speech_follows(voiced: np.ndarray, seconds: float) -> bool:
    """A timestamp may come a little early, so under a second of unbroken speech does not count."""
    later = voiced[round(seconds * voice.FRAME_RATE) :]
    unbroken = int(np.append(later, False).argmin())
    counted = later.sum() - unbroken * (unbroken < voice.SECOND)
    return counted > _LEAST_SPEECH_SECONDS * voice.FRAME_RATE


def _trimmed(tokens: list[DecodedToken], voiced: np.ndarray) -> Iterator[DecodedToken]:
    """Whisper counts a pause into the segment beside it."""
    all_speech = np.flatnonzero(voiced) / voice.FRAME_RATE
    for start, end, segment in by_segment(tokens):
        if len(speech := all_speech[(all_speech >= start) & (all_speech < end)]):
            start, end = max(start, speech[0] - 0.1), min(end, speech[-1] + 0.1)
        yield from (each._replace(start=float(start), end=float(end)) for each in segment)


def _later(tokens: list[DecodedToken], seconds: float) -> list[DecodedToken]:
    return [x._replace(start=x.start + seconds, end=x.end + seconds) for x in tokens]


@dataclass(frozen=True)
class Whisper(Published):
    hotwords: tuple[int, ...] = ()  # tokens, which it takes for the text before each window

    def text(self, decoded: list[DecodedToken]) -> str:
        texts = (Published.text(self, tokens) for _, _, tokens in by_segment(decoded))
        return join_words(filter(None, texts))

    def decoded(self, outputs: list[Output], votes: Counter[str] | None = None) -> list[Decoded]:
        windows: list[Any] = [window for output in outputs for window in output.encoded]
        most_samples = self.model.decoder.most_frames * SAMPLE_RATE // FRAME_RATE
        whole = [each for each in windows if len(each.wave) <= most_samples and each.voiced.any()]
        found = dict(zip(map(id, whole), self._in_groups(whole, votes), strict=True))
        return [
            self._cut_up(each) if len(each.wave) > most_samples else found.get(id(each), Decoded())
            for each in windows
        ]

    def _cut_up(self, long: Window) -> Decoded:
        """As a recording is."""
        cut = list(stretches(self.trained, iter([long.wave]), self.mode))
        outputs: list[Any] = [each.output for each in cut]
        for output in outputs:
            output.encoded[0] = output.encoded[0]._replace(language=long.language)
        pieces, found = self.decoded(outputs, Counter()), Decoded()
        for stretch, piece in zip(cut, pieces, strict=True):
            found += _later(piece, stretch.start)
            found.language = found.language or piece.language
        return found

    def _in_groups(self, windows: list[Window], votes: Counter[str] | None) -> list[Decoded]:
        each_bytes = whisper_search.window_bytes(self.model.decoder, self.beam or 1)
        size = max(int(_MOST_BYTES.get(self.trained.device.type, 1e9) / each_bytes), 1)
        found: list[Decoded] = []
        while group := windows[len(found) :][:size]:
            try:
                found += self._together(group, votes)
            except torch.OutOfMemoryError:
                if not (size := len(group) // 2):
                    raise UserError("the search does not fit in memory. Lower --beam.") from None
        return found

    @torch.inference_mode()
    def _search(
        self, windows: list[Window], votes: Counter[str] | None
    ) -> Iterator[tuple[Text, str]]:
        """Each window's text and language."""
        decoder: WhisperDecoder = self.model.decoder
        audio = whisper_search.audio_memory(decoder, [each.states for each in windows])
        opening = decoder.opening(audio)
        odds = decoder.language_odds(opening)
        detected = [decoder.languages[place] for place in odds.argmax(1).tolist()]
        if votes is not None:
            speech = [each.voiced.sum() / voice.FRAME_RATE for each in windows]
            detected = languages.in_one_recording(odds, decoder.languages, speech, votes)
        pairs = zip(windows, detected, strict=True)
        codes = [window.language or decoder.language or code for window, code in pairs]
        prompts = [[*self.hotwords, *decoder.prompt(x, decoder.has_timestamps)] for x in codes]
        seconds = [len(each.wave) / SAMPLE_RATE for each in windows]
        texts = whisper_search.beam_search(decoder, audio, prompts, seconds, self.beam or 1)

        no_speech = max(decoder.token("nospeech"), decoder.token("nocaptions"))  # it has one
        for text, code, scores in zip(texts, codes, opening.softmax(1), strict=True):
            is_doubted = no_speech > 0 and scores[no_speech] > _NO_SPEECH
            yield Text([]) if is_doubted and text.mean_score < _LEAST_MEAN_SCORE else text, code

    def _settle(self, window: Window, text: Text) -> tuple[list[DecodedToken], list[int]]:
        """The tokens to keep, and the samples at which any windows to decode again begin."""
        samples = len(window.wave)
        done, begun = timed(text, self.model.decoder.first_timestamp, samples / SAMPLE_RATE)
        if text.is_cut and not done and samples > _LEAST_HALVED_SAMPLES:
            return [], [0, quietest(window.wave, samples // 3, 2 * samples // 3)]
        kept = unlooped(done or begun) if text.is_cut else done + begun
        end = (kept if text.is_cut else done)[-1].end if done else 0
        # Without the detector, all sound seems to be speech.
        may_go_on = voice.uses_vad(self.model) or begun or text.is_cut
        if end and may_go_on and _speech_follows(window.voiced, end):
            return kept[: len(done)], [round(end * SAMPLE_RATE)]
        return kept, []

    def _together(self, windows: list[Window], votes: Counter[str] | None) -> list[Decoded]:
        found, again = [], []
        for window, (text, code) in zip(windows, list(self._search(windows, votes)), strict=True):
            tokens, starts = self._settle(window, text)
            has_words = any(map(str.isalnum, self.text(tokens)))
            found.append(Decoded(_trimmed(tokens, window.voiced) if has_words else ()))
            found[-1].language = code
            for start, end in pairwise([*starts, len(window.wave)]):
                wave, length = window.wave[None, start:end], torch.tensor([end - start])
                again.append(
                    (found[-1], start, self.model.infer(wave, length, [{"language": code}]))
                )
        rests = self.decoded([output for _, _, output in again])
        for (decoded, start, _), more in zip(again, rests, strict=True):
            decoded += _later(more, start / SAMPLE_RATE)
        return found


def published_search(trained: Trained, beam: int = 0, hotwords: Sequence[str] = ()) -> Published:
    """Only Whisper has a beam and hotwords."""
    if not isinstance(decoder := trained.model.decoder, WhisperDecoder):
        return Published(trained)
    if beam > _WIDEST_BEAM:
        raise UserError(f"--beam is at most {_WIDEST_BEAM} for Whisper's decoder. Try 5.")
    if not hotwords:
        return Whisper(trained, beam)
    tokens = vocabulary(decoder.layout).encode(" " + ", ".join(hotwords))
    if len(tokens) >= (most := len(decoder.embed_positions.weight) // 2):
        raise UserError(
            f"the {len(hotwords):,} hotwords are {len(tokens):,} tokens, and Whisper's prompt "
            f"holds {most - 1}. Keep those that matter most."
        )
    return Whisper(trained, beam, hotwords=(decoder.token("startofprev"), *tokens))
