"""What a `Recogniser` does when it is called: from a recording in any form to its timed words."""

import io
import os
from collections import Counter
from collections.abc import Iterator
from itertools import islice, pairwise
from typing import Any, BinaryIO, NamedTuple, cast

import numpy as np
from torch import Tensor

import audio
from audio import SAMPLE_RATE
from console import ProgressBar, UserError, escaped, warn
from decode import Recogniser
from extras.decoders.search import Decoded, Published, require_ctc
from extras.recordings import windows
from extras.recordings.align import Word, align
from extras.recordings.stream import stream
from extras.recordings.subtitles import Detailed, Transcript
from extras.recordings.windows import Stretch
from text import join_words

_STRETCHES_AT_ONCE = 12  # that a published decoder searches together
# Where the voice detector is not sure of speech, the model must be this sure of some word.
_LEAST_CONFIDENCE = 0.1


def transcribed(
    recogniser: Recogniser, sound: Any, rate: int | None, text: str | None, channel: int | None,
    language: str = "",
) -> Transcript:  # fmt: skip
    """From a path, a file's bytes, an open file, or an array and its rate.

    With `text`, it times those words, and searches for none. With `channel`, from 0, it takes only
    that one. `language` is that in which the numbers of `text` are read.
    """
    source: str | BinaryIO
    if isinstance(sound, io.BufferedReader) and os.path.isfile(str(sound.name)):
        sound = sound.name  # which is then read as a stream
    if isinstance(sound, str | os.PathLike):
        name, source = escaped(os.fspath(sound)), os.fspath(sound)
    elif isinstance(sound, bytes | bytearray | memoryview) or hasattr(sound, "read"):
        name, source = "the recording", _seekable(sound)
    else:
        wave = _from_array(sound, rate, channel)
        pieces = iter(wave.split(10 * SAMPLE_RATE))
        return _timed(recogniser, pieces, len(wave) / SAMPLE_RATE, text, language)
    try:
        with audio.open_audio(audio.Clip(source) if isinstance(source, str) else source) as file:
            promised = file.frames / file.samplerate
        transcript = _timed(recogniser, stream(source, channel), promised, text, language)
    except audio.BadAudio as error:
        raise UserError(f"{name} {error}.") from None
    if transcript.duration < 0.95 * promised - 0.25:
        warn(f"{name} ends at {transcript.duration:.1f} s of {promised:.1f}. Is it cut short?")
    return transcript


def _from_array(samples: Any, rate: int | None, channel: int | None) -> Tensor:
    samples = np.asarray(samples.detach().cpu() if isinstance(samples, Tensor) else samples)
    if not rate or not 1000 <= rate <= 768_000 or samples.ndim not in (1, 2):
        raise UserError("give samples as (S,) or (S, channels), with their rate: (samples, 16000).")
    if samples.dtype.kind in "iu":  # a wide type may well hold 16-bit values
        middle = np.iinfo(samples.dtype).max // 2 + 1 if samples.dtype.kind == "u" else 0
        samples, narrow = samples.astype("f4") - float(middle), samples.itemsize == 1
        samples /= 128 if narrow else max(32768, np.abs(samples).max(initial=0))
    try:
        audio.check_samples(samples)
    except audio.BadAudio:
        raise UserError("some samples are not numbers, or are huge. Replace them with 0.") from None
    samples = samples[:, None] if samples.ndim == 1 else samples
    if 0 < len(samples) < samples.shape[1] > 32 or not samples.shape[1]:  # as torchaudio has them
        samples = samples.T
    if channel is not None:
        if not 0 <= channel < samples.shape[1]:
            raise UserError(f"there is no channel {channel}. Count the {samples.shape[1]} from 0.")
        samples = samples[:, [channel]]
    return audio.convert(np.array(samples, "f4"), int(rate))


def _seekable(sound: Any) -> BinaryIO:
    """A decoder goes back and forth in a file, so what cannot do that is read into memory."""
    if isinstance(sound, io.TextIOBase):
        raise UserError('the recording was opened as text. Open it with open(path, "rb").')
    if isinstance(sound, io.IOBase) and sound.seekable():
        return cast(BinaryIO, sound)
    return io.BytesIO(sound.read() if hasattr(sound, "read") else sound)


class Found(NamedTuple):
    stretch: Stretch
    text: str
    decoded: Decoded | None = None  # by a published decoder


def _texts(
    recogniser: Recogniser, stretches: Iterator[Stretch], votes: Counter[str]
) -> Iterator[Found]:
    if not isinstance(recogniser, Published):
        for stretch in stretches:
            yield Found(stretch, next(recogniser.search(stretch.output))[0].text)
        return
    while some := list(islice(stretches, _STRETCHES_AT_ONCE)):
        found = recogniser.decoded([stretch.output for stretch in some], votes)
        for stretch, decoded in zip(some, found, strict=True):
            yield Found(stretch, recogniser.text(decoded), decoded)


def search(
    recogniser: Recogniser, stretches: Iterator[Stretch], votes: Counter[str]
) -> Iterator[Found]:
    """The stretches that have words. `votes` gathers the evidence of the recording's language."""

    def is_sure(found: Found) -> bool:
        return any(word.confidence >= _LEAST_CONFIDENCE for word in _words(recogniser, found))

    for found in _texts(recogniser, stretches, votes):
        if found.text and (found.stretch.is_surely_speech or is_sure(found)):
            yield found


def _words(recogniser: Recogniser, found: Found, language: str = "") -> list[Word]:
    """With no way to time them, each segment is one word."""
    trained, (stretch, text, decoded) = recogniser.trained, found
    if isinstance(recogniser, Published) and decoded is not None:
        if trained.model.decoder.has_times:
            return recogniser.words(decoded, stretch.start)
        if not recogniser.has_times:
            return recogniser.segments(decoded, stretch.start)
    # A decoder writes digits, which the CTC head may only be able to say.
    language = decoded.language if decoded else language
    arrays, tokenizer = [_log_probs(stretch)], trained.tokenizer.for_output
    return align(arrays, trained.frame_seconds, text, tokenizer, language or None)


def _log_probs(stretch: Stretch) -> tuple[float, np.ndarray]:
    log_probs, lengths, _ = stretch.output
    return stretch.start, log_probs[0, : lengths[0]].cpu().numpy()


def has_times(recogniser: Recogniser) -> bool:
    return not isinstance(recogniser, Published) or recogniser.has_times


def _timed(
    recogniser: Recogniser, pieces: Iterator[Tensor], seconds: float, text: str | None,
    language: str,
) -> Transcript:  # fmt: skip
    if text is not None:
        require_ctc(recogniser.trained, "timing a known text")
    is_timed = text is not None or has_times(recogniser)
    samples, frame_seconds = 0, recogniser.trained.frame_seconds
    taken: list[tuple[float, float]] = []  # from and to, for each stretch that counted as speech

    def counted() -> Iterator[Tensor]:
        nonlocal samples
        for piece in pieces:
            samples += len(piece)
            yield piece
            bar.update(round(samples / SAMPLE_RATE) - bar.n)

    def take(stretch: Stretch) -> Stretch:
        start, frames = stretch.start, int(stretch.output.lengths[0])
        taken.append((start, start + frames * frame_seconds))
        return stretch

    with ProgressBar(round(seconds), name="transcribing", unit=" s") as bar:
        mode = recogniser.mode if text is None else "ctc"
        stretches = windows.stretches(recogniser.trained, counted(), mode)
        if text is None:
            texts, words = [], []
            for each in search(recogniser, stretches, Counter()):
                take(each.stretch)
                texts.append(each.text)
                words += _words(recogniser, each, language)
            text = join_words(texts)
        else:
            text = " ".join(text.split())
            arrays = (_log_probs(take(each)) for each in stretches)
            words = align(arrays, frame_seconds, text, recogniser.tokenizer, language)
    duration, now = samples / SAMPLE_RATE, 0.0
    for place, (word, start, end, confidence) in enumerate(words):  # in order, and in the audio
        start = min(max(start, now), duration)
        words[place] = Word(word, start, now := min(max(end, start), duration), confidence)
    found = Detailed(text, words if is_timed else [], duration)
    found.segments = None if is_timed else words
    gaps = pairwise([(0.0, 0.0), *taken, (duration, duration)])
    found.passed_over = [(end, start) for (_, end), (start, _) in gaps if start - end > 0.25]
    return found
