"""Live speech: raw samples from a pipe, and text as it comes, with a line for each pause.

After a second with no speech, such as silence or music, the model gets no more of it. It then
starts afresh, as it did for each utterance in training. Nothing that is held grows with time.
"""

import signal
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, BinaryIO

import numpy as np
import torch
from torch import Tensor

import media
from audio import SAMPLE_RATE
from console import UserError, printable, say
from decode import Recogniser
from extras.recordings import transcripts, voice, windows
from extras.streaming.encoder import StreamingSession
from model import Output
from text import BLANK, join_words

_BLOCK_SAMPLES = 640
_USUAL_CHUNK_MS = 320
_LEAD_SAMPLES = SAMPLE_RATE // 2  # of a pause, kept before the sound that ends it
_PAUSE_SECONDS = 1.0  # with no token, which ends a line even where it is never quiet
_LINE_SECONDS = 20  # after which a line ends with its word


def blocks(source: BinaryIO) -> Iterator[Tensor]:
    """From 16-bit samples, until they end or Ctrl-C is pressed."""
    raw = b"" if source.isatty() else source.read(8 * _BLOCK_SAMPLES)
    if source.isatty() or media.is_a_file(raw):
        raise UserError(
            "- takes bare samples from a pipe, with no header. Give a file by its name, or write: "
            "ffmpeg -loglevel error -i SOURCE -f s16le -ac 1 -ar 16000 - | transcribe.py RUN -"
        )
    is_waiting = is_stopped = False

    def stop(*_: object) -> None:
        """Never inside the model or the search, which would lose the line so far."""
        nonlocal is_stopped
        was_stopped, is_stopped = is_stopped, True
        if is_waiting or was_stopped:
            raise KeyboardInterrupt

    before = signal.signal(signal.SIGINT, stop)
    try:
        while len(raw) > 1:
            yield torch.from_numpy(np.frombuffer(raw, "<i2", len(raw) // 2) / np.float32(32768))
            is_waiting = True
            raw = b"" if is_stopped else source.read(2 * _BLOCK_SAMPLES)
            is_waiting = False
    except KeyboardInterrupt:
        return
    finally:
        signal.signal(signal.SIGINT, before)


def _sounds(pieces: Iterable[Tensor], detect: voice.Detector) -> Iterator[Tensor | None]:
    """The audio without its long pauses, with None in place of each, and at the end."""
    recent, pending, is_paused = np.zeros(0), torch.zeros(0), True
    for piece in pieces:
        recent = np.append(recent[-voice.SECOND :], detect(piece))
        pending = torch.cat([pending[-_LEAD_SAMPLES:], piece])
        is_still = not recent.any()
        if not is_still:
            yield pending
            pending = pending[:0]
        elif not is_paused:
            yield None
        is_paused = is_still
    if not is_paused:
        yield None


def _pause_by_pause(recogniser: Recogniser, sounds: Iterable[Tensor | None]) -> Iterator[str]:
    buffered, longest, votes = torch.zeros(0), _LINE_SECONDS * SAMPLE_RATE, Counter[str]()
    for sound in sounds:
        if sound is None:
            cut = len(buffered)
        elif len(buffered := torch.cat([buffered, sound])) > longest:
            cut = windows.quietest(buffered, longest // 2, len(buffered))
        else:
            continue
        stretches = windows.stretches(recogniser.trained, iter([buffered[:cut]]), recogniser.mode)
        if text := join_words(x.text for x in transcripts.search(recogniser, stretches, votes)):
            yield text + "\n"
        buffered = buffered[cut:]


class _Line:
    """Greedy search never takes a letter back, so it is shown at once. Others wait for the end."""

    def __init__(self, recogniser: Recogniser) -> None:
        self._recogniser, self._frame_seconds = recogniser, recogniser.trained.frame_seconds
        self._is_greedy = not recogniser.beam and recogniser.mode == "ctc"
        self._states: list[Tensor] = []
        self._last_token, self._quiet_frames, self._gap, self._is_begun = BLANK, 0, "", False

    @torch.inference_mode()
    def add(self, states: Tensor) -> str:
        trained, shown = self._recogniser.trained, ""
        for state, token in zip(states, trained.model.head(states).argmax(1).tolist(), strict=True):
            spelling = trained.tokenizer.spellings[token] if token != self._last_token else ""
            self._last_token, letters = token, spelling.strip()
            seconds = len(self._states) * self._frame_seconds
            # A script with no spaces has no word to wait for.
            if seconds > _LINE_SECONDS * (1 if spelling.startswith(" ") else 2):
                shown += self.end()
            self._states.append(state)
            if spelling.startswith(" ") and self._is_begun:
                self._gap = " "
            self._quiet_frames = 0 if letters else self._quiet_frames + 1
            if letters:
                shown += self._gap + letters if self._is_greedy else ""
                self._gap, self._is_begun = "", True
            elif self._quiet_frames * self._frame_seconds >= _PAUSE_SECONDS:
                shown += self.end()
        return shown

    @torch.inference_mode()
    def end(self) -> str:
        states, was_begun = self._states, self._is_begun
        self._states, self._quiet_frames, self._gap, self._is_begun = [], 0, "", False
        if not was_begun:
            return ""
        if self._is_greedy:
            return "\n"
        encoded = torch.stack(states)[None]
        log_probs = self._recogniser.model.head(encoded).log_softmax(-1)
        output = Output(log_probs, torch.tensor([len(states)]), encoded)
        text = next(self._recogniser.search(output))[0].text
        return text + "\n" if text else ""


def texts(recogniser: Recogniser, pieces: Iterable[Tensor]) -> Iterator[str]:
    """What to show, as soon as it is known. A model that cannot stream waits for each pause."""
    encoder: Any = recogniser.model.encoder
    sounds = _sounds(pieces, voice.detector_for(recogniser.model))
    if "context" not in encoder.domains:
        yield from _pause_by_pause(recogniser, sounds)
        return
    if not encoder.chunk_frames:
        encoder.set_chunk_ms(_USUAL_CHUNK_MS)
    session, line = StreamingSession(encoder), _Line(recogniser)
    for sound in sounds:
        yield from map(line.add, session.end() if sound is None else session.infer(sound))
        if sound is None:
            yield line.end()
            session, line = StreamingSession(encoder), _Line(recogniser)


def show(recogniser: Recogniser, source: BinaryIO) -> None:
    say("listening")
    for text in texts(recogniser, blocks(source)):
        print(printable(text), end="", flush=True)
