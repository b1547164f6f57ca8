"""Opening an audio file, whose header may not tell the whole story.

soundfile is the faster, but believes a header. So it reads only a file that proves to be as long as
it says. The rest, and all other kinds, go to FFmpeg (PyAV), which is made to look like soundfile.
"""

import io
import math
import mmap
import os
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property, lru_cache
from itertools import islice
from typing import Any, NamedTuple, TypeVar

import numpy as np
import soundfile

_Source = str | bytes  # a path, or a file's contents
_T = TypeVar("_T")

_TAGS = (b"ID3", b"TAG", b"APETAGEX", b"LIST", b"id3 ")  # that may follow a WAV's last sample
# How the kinds begin that cannot be read past a joint. Each is too long ever to come by chance.
_STARTS = {
    "FLAC": re.compile(rb"fLaC[\0\x80]\0\0\x22"),
    "MP4": re.compile(rb"ftyp(?:M4[AB] |iso.|mp4.|qt  |3g..|dash)"),
    "WebM": re.compile(rb"(?s)\x1aE\xdf\xa3.{1,8}B\x86\x81\x01"),
    "AIFF": re.compile(rb"AIF[FC](?:COMM|FVER)"),
    "CAF": re.compile(rb"caff\0\x01\0\0desc"),
    "AU": re.compile(rb"\.snd\0\0\0"),
}
_UNKNOWN_SIZE = 0x7F000000  # a writer that cannot go back to its header claims at least this
# How a file of any usual kind begins, unlike bare samples. Of MP3, only a frame that names itself.
HAS_HEADER = re.compile(
    rb"(?s)RIF[FX]|RF64|riff|FORM|fLaC|OggS|ID3|caff|\.snd|NIST_1A|#!AMR|wvpk|MAC |0&\xb2u"
    rb"|\x1aE\xdf\xa3|....ftyp|\xff.{3,40}(?:Xing|Info|VBRI)"
)
FRAME_START = re.compile(rb"\xff[\xe2-\xfd]|\x0b\x77")  # of MP3, AAC or AC3, with no container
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


def _stated_end(data: Any) -> int:
    """The byte at which a file's header says that its samples end, or 0."""
    kind, start, size = data[:4], 12, 0
    if kind in (b"RIFF", b"RIFX", b"FORM"):  # a row of chunks, each with a name and a size
        order: Any = "little" if kind == b"RIFF" else "big"
        while len(chunk := data[start : start + 8]) == 8 and chunk[0]:
            start, size = start + 8, int.from_bytes(chunk[4:], order)
            if chunk[:4] in (b"data", b"SSND"):
                return start + size if size < _UNKNOWN_SIZE else 0
            start += size + size % 2
    elif kind == b"caff":
        start = 8
        while len(chunk := data[start : start + 12]) == 12 and chunk[0]:
            start += 12 + int.from_bytes(chunk[4:])
            if chunk[:4] == b"data":
                return start if start < 2**63 else 0
    elif kind == b".snd" and (size := int.from_bytes(data[8:12])) < _UNKNOWN_SIZE:
        return int.from_bytes(data[4:8]) + size
    elif kind in (b"RF64", b"riff"):
        size = int.from_bytes(data[20:28] if kind == b"RF64" else data[16:24], "little")
        return size if size < 2**62 else 0
    elif kind == b"NIST" and b"embedded" not in (head := data[:1024]):  # that is compressed
        counts = re.findall(rb"(?:sample_count|sample_n_bytes|channel_count) -\w+ (\d{1,15})", head)
        return 1024 + math.prod(map(int, counts))
    return 0


def _is_cut_short(data: Any) -> bool:
    if data[:4] == b"OggS":  # whose last page is marked as the last
        page = data[data.rfind(b"OggS\0") :]
        table = page[27 : 27 + page[26]] if len(page) > 27 else b""
        return not (len(page) >= 27 + len(table) + sum(table) and page[5] & 4)
    return len(data) + min(len(data) // 20, 4096) < _stated_end(data)  # some writers miscount


def _header(source: _Source) -> _Header:
    """What neither library tells: whether a file ends where its header says."""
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
            if mark.search(opening, 0, 24) and mark.search(data, start + 24):
                raise BadAudio(f"is several {kind} files, joined. Join them with an audio editor")
        if _is_cut_short(data):
            raise BadAudio("is cut short. Copy it again")
        if str(source[-4:]).lower() in (".pcm", ".raw") and not HAS_HEADER.match(data[:64]):
            raise BadAudio(
                "has no header to give its rate. Convert it, as by: ffmpeg -f s16le -ar 16000 -i "
                "IN.pcm OUT.wav"
            )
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
        self.codec = stream.codec_context.name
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
    has_length = header.has_mp3_length if file.format == "MP3" else file.frames < 2**62
    return file if has_length and (file.seekable() or not seeking) else None


def is_a_file(start: bytes) -> bool:
    """Are these the first few thousand bytes of an audio file, and not of bare samples?"""
    if HAS_HEADER.match(start):
        return True
    if not FRAME_START.match(start):
        return False
    # Quiet samples may begin so by chance, but then they do not decode as one frame after another.
    with suppress(Exception), ExitStack() as stack:  # FFmpeg has an error for each kind of failure
        container, stream = _open(start, stack)
        return len(list(islice(container.decode(stream), 2))) == 2
    return False


@contextmanager
def open_file(source: _Source, seeking: bool) -> Iterator[Any]:
    """`seeking` says that a stretch of it will be read."""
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
