"""The one rule for which library reads an audio file, and FFmpeg made to look like soundfile.

soundfile is the faster, and reads every file whose length it can be sure of. It believes headers,
though, and guesses where there is none. Those files, and all other kinds, go to FFmpeg (PyAV).
"""

import io
import mmap
import os
import re
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import cached_property, lru_cache
from typing import Any, BinaryIO

import numpy as np
import soundfile

Source = str | BinaryIO

_UNKNOWN_LENGTH = 2**62
_TAGS = (b"ID3", b"TAG", b"APETAGEX", b"LIST", b"id3 ")  # that may follow a WAV's last sample
_LEAD_SECONDS = 0.5  # before a stretch, in which a lossy codec's state settles
_LEAST_GAP_SECONDS, _MOST_GAP_SECONDS = 0.02, 600  # between a stream's times, filled with silence
_TIMELESS = ("mp3", "aac")  # FFmpeg can find a time in these only by reading all before it


class BadAudio(Exception):
    """The message completes a sentence that starts with the file's name."""


def _binary(source: Source, stack: ExitStack) -> BinaryIO:
    if not isinstance(source, str):
        source.seek(0)
        return source
    file: Any = stack.enter_context(io.FileIO(source))
    file.name = "sound" + ascii(os.path.splitext(source)[1])[1:-1]  # FFmpeg needs no more of it
    return file


class FFmpeg:
    """With what we use of `soundfile.SoundFile`. Its times are those that a player would show."""

    def __init__(self, source: Source, **options: str) -> None:
        self._source, self._options = source, options
        self._stack, self._held = ExitStack(), np.zeros((0, 0), "f4")
        with self._stack as stack:  # which closes the file if this fails
            container, stream = self._open(stack)
            self.samplerate, self.channels = stream.rate, stream.channels
            self._layout, self._kind = stream.layout.name, container.format.name
            self._origin = (container.start_time or 0) / 1e6
            self._blocks = self._decoded(container, stream, -self._origin, 0)
            self._stack = stack.pop_all()

    def close(self) -> None:
        self._stack.close()

    def _open(self, stack: ExitStack, kind: str | None = None, **more: str) -> tuple[Any, Any]:
        import av

        # With an open file and no protocol, a playlist can lead to no other file or address.
        options = self._options | more | {"protocol_whitelist": "none"}
        file = _binary(self._source, stack)
        container = stack.enter_context(av.open(file, "r", kind, options, metadata_errors="ignore"))
        streams = [each for each in container.streams.audio if each.codec_context and each.rate]
        if not streams:
            raise BadAudio("has no sound track that can be decoded. Export it again")
        return container, streams[0]

    @cached_property
    def _survey(self) -> tuple[float, np.ndarray]:
        if not isinstance(self._source, str):
            place = self._source.tell()  # the first container is still reading it
            try:
                return self._surveyed()
            finally:
                self._source.seek(place)
        status = os.stat(self._source)
        options = tuple(self._options.items())
        return _survey_of(self._source, options, status.st_size, status.st_mtime_ns)

    def _surveyed(self) -> tuple[float, np.ndarray]:
        """The seconds, by counting packets, and a time with its byte for about every second."""
        marks, joined, end = [(-1.0, 0)], 0.0, 0.0
        with ExitStack() as stack:
            container, stream = self._open(stack)
            tick = float(stream.time_base)
            for packet in container.demux(stream):
                if packet.pts is None:
                    continue
                start = packet.pts * tick - self._origin
                if not -1 < start - end < _MOST_GAP_SECONDS:  # streams that were joined
                    joined += end - start
                end = start + (packet.duration or 0) * tick
                if start > marks[-1][0] + 1 and packet.pos:
                    marks.append((start, packet.pos))
            promised = 0.0  # by a header that was written last, and so shows a file cut short
            if "mp4" in self._kind and stream.duration:
                promised = stream.duration * tick
            elif "webm" in self._kind and len(container.streams) == 1:
                promised = (container.duration or 0) / 1e6 - self._origin
        return max(joined + end, promised), np.array(marks)

    @property
    def frames(self) -> int:
        return round(self._survey[0] * self.samplerate)

    def _frames(self, container: Any, stream: Any) -> Iterator[Any]:
        import av

        resampler, form = None, None
        for packet in container.demux(stream):
            with suppress(av.FFmpegError):  # such as the tag between joined MP3s: it leaves a gap
                for frame in packet.decode():
                    if form != (form := (frame.format.name, frame.layout.name, frame.rate)):
                        resampler = av.AudioResampler("flt", self._layout, self.samplerate)
                    assert resampler
                    yield from resampler.resample(frame)

    def _decoded(
        self, container: Any, stream: Any, shift: float, start: int, sought: bool = False
    ) -> Iterator[np.ndarray]:
        """Blocks from the sample `start` on. `shift` turns the stream's times into ours."""
        rate, position = self.samplerate, 0
        for number, frame in enumerate(self._frames(container, stream)):
            due = position if frame.time is None else round((frame.time + shift) * rate)
            if sought and number == 0:
                if frame.time is None or due > start:  # the seek is lost, or went too far
                    yield from self._from_the_start(start)
                    return
                position = due
            block = frame.to_ndarray().reshape(-1, self.channels)
            if _LEAST_GAP_SECONDS * rate < due - position < _MOST_GAP_SECONDS * rate:
                block = np.pad(block, [(due - position, 0), (0, 0)])
            if position + len(block) > start:
                yield block[max(start - position, 0) :]
            position += len(block)

    def _from_the_start(self, start: int) -> Iterator[np.ndarray]:
        return self._decoded(*self._open(self._stack), -self._origin, start)

    def seek(self, start: int) -> None:
        """Only once, and before any reading."""
        import av

        seconds = start / self.samplerate - _LEAD_SECONDS
        self.close()
        if seconds > 2 and self._kind in _TIMELESS:
            marks = self._survey[1]
            time, byte = marks[marks[:, 0].searchsorted(seconds) - 1]
            opened = self._open(self._stack, self._kind, skip_initial_bytes=str(int(byte)))
            self._blocks = self._decoded(*opened, time, start, sought=True)
            return
        if seconds > 2 and not _is_chained(self._source):
            with suppress(av.FFmpegError):
                container, stream = self._open(self._stack)
                container.seek(int((seconds + self._origin) / stream.time_base), stream=stream)
                self._blocks = self._decoded(container, stream, -self._origin, start, sought=True)
                return
        self._blocks = self._from_the_start(start)

    def read(self, count: int, **_: object) -> np.ndarray:
        """(S, channels) in float32: `count` samples, or fewer at the end."""
        blocks, total = [self._held.reshape(-1, self.channels)], len(self._held)
        while total < count and (block := next(self._blocks, None)) is not None:
            blocks.append(block)
            total += len(block)
        samples, self._held = np.split(np.concatenate(blocks), [count])
        return samples


@lru_cache(maxsize=4096)
def _survey_of(
    path: str, options: tuple[tuple[str, str], ...], *_: int
) -> tuple[float, np.ndarray]:
    """A long recording has many rows, and is surveyed once for them all."""
    with closing(FFmpeg(path, **dict(options))) as sound:
        return sound._surveyed()


@contextmanager
def _contents(source: Source) -> Iterator[bytes | mmap.mmap]:
    """Only what is looked at is read from a path."""
    if isinstance(source, str):
        with open(source, "rb") as file:
            mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        with mapped:
            yield mapped
    else:
        place = source.tell()
        source.seek(0)
        yield source.read()
        source.seek(place)


def _is_chained(source: Source) -> bool:
    """Is it several Ogg streams, one after another? The first stream's header knows only itself."""
    if isinstance(source, str):
        return _is_chained_path(source, os.stat(source).st_mtime_ns)
    return _has_later_stream(source)


@lru_cache(maxsize=4096)
def _is_chained_path(path: str, _: int) -> bool:
    return _has_later_stream(path)


def _has_later_stream(source: Source) -> bool:
    with _contents(source) as data:
        return data[:4] == b"OggS" and data.find(b"OggS\0\2", 1) > 0


def _is_mp3_of_unknown_length(source: Source) -> bool:
    """An MP3's length is in an optional first frame, which knows nothing of files joined on."""
    with _contents(source) as data:
        start = 0
        if data[:3] == b"ID3":  # a tag, whose size has 7 bits in each byte
            start = 10 + sum(byte << 7 * (3 - place) for place, byte in enumerate(data[6:10]))
        header = re.search(
            rb"(?s)(?:Xing|Info)...[\x03\x07\x0b\x0f]....(....)", data[start : start + 64]
        )
        return not header or len(data) - start > int.from_bytes(header[1]) + 256  # an end tag


def _options(source: Source) -> dict[str, str]:
    """For FFmpeg. A WAV outgrows its header if its recorder loses power, or files are joined."""
    with _contents(source) as data:
        end = 8 + int.from_bytes(data[4:8], "little")
        has_more = data[:4] == b"RIFF" and data[8:12] == b"WAVE" and len(data) > end + 4096
        is_tag = any(tag in data[end : end + 12] for tag in _TAGS)
    return {"ignore_length": "1"} if has_more and not is_tag else {}


def _by_soundfile(source: Source, size: int, seeking: bool) -> soundfile.SoundFile | None:
    """The open file, if soundfile reads it rightly and fast."""
    is_mp3 = isinstance(source, str) and source.lower().endswith(".mp3")
    if is_mp3 and (seeking or _is_mp3_of_unknown_length(source)):  # before its decoder complains
        return None
    try:  # as bytes, a name need not be UTF-8
        file = soundfile.SoundFile(
            os.fsencode(source) if isinstance(source, str) and os.name == "posix" else source
        )
    except (soundfile.LibsndfileError, TypeError):  # the latter for a name that ends in .raw
        return None
    with ExitStack() as stack:
        stack.enter_context(file)
        log, kind = file.extra_info, file.format
        # libsndfile only logs a WAV that ends early. Streamed ones claim 2 GB or more.
        sizes = re.search(r"data : (\d+) \(should be (\d+)\)", log)
        if sizes and int(sizes[2]) + 4096 < int(sizes[1]) < 0x7FFF0000:
            raise BadAudio("is cut short. Copy it again")
        riff = re.search(r"RIFF : (\d+)", log)
        if (
            file.frames > _UNKNOWN_LENGTH
            or (riff and size > int(riff[1]) + 4096 and _options(source))
            or (seeking and not file.seekable())
            or (kind == "MP3" and not is_mp3 and _is_mp3_of_unknown_length(source))
            or (kind == "OGG" and _is_chained(source))
        ):
            return None
        stack.pop_all()
    return file


@contextmanager
def opened(source: Source, size: int, seeking: bool) -> Iterator[soundfile.SoundFile | FFmpeg]:
    """A file of `size` bytes, from which a stretch will be read if `seeking`."""
    chosen = _by_soundfile(source, size, seeking)
    if chosen is not None:
        try:
            with chosen:
                yield chosen
        except soundfile.LibsndfileError as error:
            raise _undecodable(error.error_string) from None
        return
    import av

    try:
        with closing(FFmpeg(source, **_options(source))) as sound:
            yield sound
    except av.FFmpegError as error:
        raise _undecodable(error.strerror or "") from None


def _undecodable(reason: str) -> BadAudio:
    return BadAudio(
        f"cannot be decoded ({reason.rstrip('.')}). If it is a recording, and not a playlist, "
        "copy or export it again"
    )
