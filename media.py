"""Audio whose header may not tell the whole story, and FFmpeg as a `SoundFile`.

soundfile is the faster, so it still reads a file that proves sound on a closer look, such as an
MP3 that states its true length. The rest, and all other kinds, go to FFmpeg (PyAV).
"""

import io
import mmap
import os
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property, lru_cache
from typing import Any, BinaryIO, NamedTuple, TypeVar

import numpy as np
import soundfile

_Source = str | bytes  # a path, or a file's contents
_T = TypeVar("_T")

_TAGS = (b"ID3", b"TAG", b"APETAGEX", b"LIST", b"id3 ")  # that may follow a WAV's last sample
# How the kinds begin that cannot be read past a joint. Each is too long ever to come by chance.
_STARTS = {
    "FLAC": rb"fLaC[\0\x80]\0\0\x22",
    "MP4": rb"ftyp(?:M4[AB] |iso.|mp4.|qt  |3g..|dash)",
    "WebM": rb"(?s)\x1aE\xdf\xa3.{1,8}B\x86\x81\x01",
    "AIFF": rb"AIF[FC](?:COMM|FVER)",
    "CAF": rb"caff\0\x01\0\0desc",
    "AU": rb"\.snd\0\0\0",
}
_LEAD_SECONDS = 0.5  # before a stretch, in which a lossy codec's state settles
_LEAST_GAP_SECONDS, _MOST_GAP_SECONDS = 0.02, 600  # between a stream's times, filled with silence
_TIMELESS = ("mp3", "aac")  # FFmpeg can find a time in these only by reading all before it


class BadAudio(Exception):
    """The message completes a sentence that starts with the file's name."""


@lru_cache(maxsize=8192)
def _remembered(function: Callable[[_Source], Any], path: str, *_: int) -> Any:
    return function(path)


def _once(function: Callable[[_Source], _T], source: _Source) -> _T:
    """A long recording has many rows, and is looked through once for them all."""
    if isinstance(source, bytes):
        return function(source)
    status = os.stat(source)
    return _remembered(function, source, status.st_size, status.st_mtime_ns)


class _Header(NamedTuple):
    is_chained: bool  # Ogg streams, one after another, of which the first knows only itself
    is_outgrown: bool  # a WAV whose recorder lost power, or WAVs that were joined
    has_mp3_length: bool  # in an optional first frame, which knows nothing of files joined on


def _header(source: _Source) -> _Header:
    """What neither library tells: whether a file goes on past what its header describes."""
    with ExitStack() as stack:
        data: Any = source
        if isinstance(source, str):
            file = stack.enter_context(open(source, "rb"))
            data = stack.enter_context(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
        start = 0
        if data[:3] == b"ID3":  # a tag, whose size has 7 bits in each byte
            start = 10 + sum(byte << 7 * (3 - place) for place, byte in enumerate(data[6:10]))
        opening = data[start : start + 64]
        for kind, mark in _STARTS.items():
            if re.search(mark, opening[:24]) and re.compile(mark).search(data, start + 24):
                raise BadAudio(f"is several {kind} files, joined. Join them with an audio editor")
        end = 8 + int.from_bytes(opening[4:8], "little")
        has_more = opening[:4] + opening[8:12] == b"RIFFWAVE" and len(data) > end + 4096
        mp3_size = re.search(rb"(?s)(?:Xing|Info)...[\x03\x07\x0b\x0f]....(....)", opening)
        return _Header(
            opening[:4] == b"OggS" and data.find(b"OggS\0\2", 1) > 0,
            has_more and not any(tag in data[end : end + 12] for tag in _TAGS),
            bool(mp3_size and len(data) - start <= int.from_bytes(mp3_size[1]) + 256),  # an end tag
        )


def _open(source: _Source, stack: ExitStack, kind: str | None = None, **options: str) -> Any:
    """The container, and its first sound track."""
    import av

    file: Any = io.BytesIO(source) if isinstance(source, bytes) else io.FileIO(source)
    stack.enter_context(file)
    if isinstance(source, str):
        file.name = "sound" + ascii(os.path.splitext(source)[1])[1:-1]  # FFmpeg needs no more
    if _once(_header, source).is_outgrown:
        options["ignore_length"] = "1"
    # With an open file and no protocol, a playlist can lead to no other file or address.
    options["protocol_whitelist"] = "none"
    container = stack.enter_context(av.open(file, "r", kind, options, metadata_errors="ignore"))
    streams = [each for each in container.streams.audio if each.codec_context and each.rate]
    if not streams:
        raise BadAudio("has no sound track that can be decoded. Export it again")
    return container, streams[0]


def _survey(source: _Source) -> tuple[float, np.ndarray]:
    """The seconds, by counting packets, and a time with its byte for about every second."""
    marks, joined, end = [(-1.0, 0)], 0.0, 0.0
    with ExitStack() as stack:
        container, stream = _open(source, stack)
        tick, origin = float(stream.time_base), (container.start_time or 0) / 1e6
        for packet in container.demux(stream):
            if packet.pts is None:
                continue
            start = packet.pts * tick - origin
            if not -1 < start - end < _MOST_GAP_SECONDS:  # streams that were joined
                joined += end - start
            end = start + (packet.duration or 0) * tick
            if start > marks[-1][0] + 1 and packet.pos:
                marks.append((start, packet.pos))
        promised = 0.0  # by a header that was written last, and so shows a file cut short
        if "mp4" in container.format.name and stream.duration:
            promised = stream.duration * tick
        elif "webm" in container.format.name and len(container.streams) == 1:
            promised = (container.duration or 0) / 1e6 - origin
    return max(joined + end, promised), np.array(marks)


class FFmpeg:
    """With what we use of `soundfile.SoundFile`. Its times are those that a player would show."""

    def __init__(self, source: _Source, stack: ExitStack) -> None:
        self._source, self._stack, self._held = source, stack, np.zeros((0, 0), "f4")
        container, stream = _open(source, stack)
        self.samplerate, self.channels = stream.rate, stream.channels
        self.format, self._layout = container.format.name, stream.layout.name
        self._origin = (container.start_time or 0) / 1e6
        self._blocks = self._decoded(container, stream, -self._origin, 0)

    @cached_property
    def frames(self) -> int:
        return round(_once(_survey, self._source)[0] * self.samplerate)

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
        container, stream = _open(self._source, self._stack)
        return self._decoded(container, stream, -self._origin, start)

    def seek(self, start: int) -> None:
        """Only once, and before any reading."""
        import av

        seconds = start / self.samplerate - _LEAD_SECONDS
        if seconds > 2 and self.format in _TIMELESS:
            marks = _once(_survey, self._source)[1]
            time, byte = marks[marks[:, 0].searchsorted(seconds) - 1]
            skip = {"skip_initial_bytes": str(int(byte))}
            container, stream = _open(self._source, self._stack, self.format, **skip)
            self._blocks = self._decoded(container, stream, time, start, sought=True)
            return
        if seconds > 2 and not _once(_header, self._source).is_chained:
            with suppress(av.FFmpegError):
                container, stream = _open(self._source, self._stack)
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


def _by_soundfile(source: _Source, seeking: bool, stack: ExitStack) -> soundfile.SoundFile | None:
    """The open file, if soundfile reads it rightly and fast."""
    header = _once(_header, source)
    is_mp3 = isinstance(source, str) and source.lower().endswith(".mp3")
    if is_mp3 and (seeking or not header.has_mp3_length):  # before its decoder complains
        return None
    if header.is_chained or header.is_outgrown:
        return None
    try:  # as bytes, a name need not be UTF-8
        name = os.fsencode(source) if os.name == "posix" else source
        file = soundfile.SoundFile(io.BytesIO(source) if isinstance(source, bytes) else name)
    except (soundfile.LibsndfileError, TypeError):  # the latter for a name that ends in .raw
        return None
    stack.enter_context(file)
    # libsndfile only logs a WAV that ends early. Streamed ones claim 2 GB or more.
    sizes = re.search(r"data : (\d+) \(should be (\d+)\)", file.extra_info)
    if sizes and int(sizes[2]) + 4096 < int(sizes[1]) < 0x7FFF0000:
        raise BadAudio("is cut short. Copy it again")
    has_length = header.has_mp3_length if file.format == "MP3" else file.frames < 2**62
    return file if has_length and (file.seekable() or not seeking) else None


@contextmanager
def open_file(file: str | BinaryIO, size: int, seeking: bool) -> Iterator[Any]:
    """A file of `size` bytes, from which a stretch will be read if `seeking`."""
    if not isinstance(file, str):
        file.seek(0)
    source = file if isinstance(file, str) else file.read(size)
    with ExitStack() as stack:
        if (sound := _by_soundfile(source, seeking, stack)) is not None:
            yield sound
            return
        import av

        try:
            yield FFmpeg(source, stack)
        except av.FFmpegError as error:
            raise BadAudio(
                f"cannot be decoded ({(error.strerror or '').rstrip('.')}). If it is a recording, "
                "and not a playlist, copy or export it again"
            ) from None
