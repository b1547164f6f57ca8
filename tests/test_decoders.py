"""Recordings as people have them: all of the audio, at the right times, from the right channel."""

import gc
import http.server
import io
import json
import multiprocessing
import os
import threading

import numpy as np
import pytest
import soundfile
from helpers import SMALL, encode, metric, peak_hz, read_lines, rows_of, tone, train, write_lines

import audio
import media as ffmpeg
import prepare
import transcribe
from audio import BadAudio, Clip
from extras.recordings.stream import stream
from harness.corpus import open_corpus

KINDS = {
    "a.m4a": ("aac", "mp4", 44100),
    "a.mp4": ("aac", "mp4", 48000, False, True),
    "a.webm": ("libopus", "webm", 48000),
    "piped.webm": ("libopus", "webm", 48000, True),
    "a.aac": ("aac", "adts", 44100),
    "a.mp3": ("libmp3lame", "mp3", 44100),
    "piped.mp3": ("libmp3lame", "mp3", 44100, True),
    "piped.flac": ("flac", "flac", 16000, True),
    "a.opus": ("libopus", "ogg", 48000),
}


def scale(rate):
    """Twelve seconds, of which the nth has a tone of 300 + 100 n Hz."""
    return np.concatenate([tone(300 + 100 * n, 1, rate) for n in range(12)])


def saved(folder, name):
    if name in ("gsm.wav", "a.wav"):
        soundfile.write(folder / name, scale(8000), 8000, "GSM610" if "gsm" in name else None)
        return folder / name
    codec, container, rate, *more = KINDS[name]
    return encode(folder / name, scale(rate), rate, codec, container, *more)


@pytest.mark.parametrize("name", [*KINDS, "gsm.wav"])
def test_all_of_it_and_any_stretch_of_it(tmp_path, name):
    path = str(saved(tmp_path, name))
    whole = audio.read(Clip(path, duration=12))
    assert len(whole) / 16000 == pytest.approx(12, abs=0.1) == audio.measure(Clip(path))
    with open(path, "rb") as file:
        for source in path, io.BytesIO(file.read()):
            with audio.open_audio(Clip(path) if source is path else source) as sound:
                assert sound.frames / sound.samplerate == pytest.approx(12, abs=0.1)
            assert sum(map(len, stream(source))) == len(whole)
    for second in 0, 1, 7, 10:
        part = audio.read(Clip(path, second + 0.5, 1.0))
        assert len(part) == 16000
        assert peak_hz(part[:7000]) == pytest.approx(300 + 100 * second, abs=5)
        assert peak_hz(part[9000:]) == pytest.approx(400 + 100 * second, abs=5)
    with pytest.raises(BadAudio, match="the row starts at 20 s"):
        audio.read(Clip(path, 20.0, 1.0))
    with pytest.raises(audio.WrongDuration, match=r"12.\d\d s, not 2 s"):
        audio.read(Clip(path, duration=2))


@pytest.mark.parametrize("name", ["a.mp3", "piped.mp3", "a.opus", "a.aac", "a.wav"])
def test_files_joined_by_cat_are_read_whole(tmp_path, name):
    path = saved(tmp_path, name)
    path.write_bytes(path.read_bytes() * 3)
    assert audio.measure(Clip(str(path))) == pytest.approx(36, abs=0.25)
    assert len(audio.read(Clip(str(path)))) / 16000 == pytest.approx(36, abs=0.25)
    assert peak_hz(audio.read(Clip(str(path), 29.3, 0.5))) == pytest.approx(800, abs=5)


@pytest.mark.parametrize("name", ["a.flac", "piped.flac"])
def test_joined_flac_files_are_a_bad_row(tmp_path, name):
    path = encode(tmp_path / name, tone(), 16000, "flac", "flac", "piped" in name)
    data = path.read_bytes()
    path.write_bytes(data * 3)
    for clip in (
        Clip(str(path)),
        Clip(str(path), 0.5, 0.2),
        Clip(str(path), byte_size=3 * len(data)),
    ):
        with pytest.raises(BadAudio, match="several FLAC files"):
            audio.read(clip)


@pytest.mark.parametrize("name", ["a.aiff", "a.caf", "a.au"])
def test_joined_files_of_the_rarer_kinds_are_bad_rows(tmp_path, name):
    soundfile.write(path := tmp_path / name, tone(), 16000)
    assert len(audio.read(path)) == 16000
    path.write_bytes(path.read_bytes() * 3)
    with pytest.raises(BadAudio, match="joined"):
        audio.read(path)


@pytest.mark.parametrize("name", ["a.m4a", "a.mp4", "a.webm", "piped.webm"])
def test_other_kinds_that_end_at_their_joint_are_bad_rows_too(tmp_path, name):
    path = saved(tmp_path, name)
    path.write_bytes(path.read_bytes() * 3)
    with pytest.raises(BadAudio, match="files, joined"):
        audio.read(path)


def test_a_flac_that_only_mentions_its_name_is_whole(tmp_path):
    with soundfile.SoundFile(tmp_path / "a.flac", "w", 16000, 1) as file:
        file.title = "fLaC"
        file.write(tone())
    assert len(audio.read(tmp_path / "a.flac")) == 16000


def test_a_wav_whose_recorder_lost_power_and_one_with_a_tag_after_it(tmp_path):
    path = saved(tmp_path, "a.wav")
    data = path.read_bytes()
    path.write_bytes(data[:4] + (136).to_bytes(4, "little") + data[8:40] + b"d\0\0\0" + data[44:])
    assert len(audio.read(Clip(str(path)))) == 12 * 16000
    path.write_bytes(data + b"ID3" + bytes(50_000))
    assert len(audio.read(Clip(str(path)))) == 12 * 16000


@pytest.mark.parametrize("name", ["a.m4a", "a.webm", "a.mp3"])
def test_a_file_cut_in_half_is_noticed_with_no_duration_given(tmp_path, name):
    path = saved(tmp_path, name)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(BadAudio):
        audio.read(Clip(str(path), duration=audio.measure(Clip(str(path)))))


@pytest.mark.parametrize("suffix", ["wav", "flac", "mp3", "ogg"])
def test_plain_files_never_need_ffmpeg(tmp_path, monkeypatch, suffix):
    monkeypatch.setattr(ffmpeg.FFmpeg, "__init__", None)
    soundfile.write(tmp_path / f"a.{suffix}", tone(), 16000)
    assert len(audio.read(Clip(str(tmp_path / f"a.{suffix}")))) == 16000


@pytest.mark.skipif(os.name != "posix", reason="needs fork")
def test_a_worker_forked_after_decoding_does_not_hang(tmp_path):
    path = saved(tmp_path, "a.m4a")
    gc.disable()  # so that FFmpeg's objects are still there at the fork
    try:
        audio.read(Clip(str(path), 1.0, 1.0))
        (worker := multiprocessing.get_context("fork").Process(target=gc.collect)).start()
    finally:
        gc.enable()
    worker.join(20)
    worker.kill()
    assert worker.exitcode == 0


def test_a_playlist_opens_no_other_file_or_address(tmp_path):
    asked = []

    class Noting(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_error(404)

    saved(tmp_path, "a.aac")
    with http.server.HTTPServer(("127.0.0.1", 0), Noting) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        for target in tmp_path / "a.aac", "a.aac", f"http://127.0.0.1:{server.server_port}/a.aac":
            lists = {
                "list.m3u8": f"#EXTM3U\n#EXT-X-TARGETDURATION:12\n#EXTINF:12,\n"
                f"{target}\n#EXT-X-ENDLIST\n",
                "list.m4a": f"ffconcat version 1.0\nfile {target}\n",
            }
            for name, content in lists.items():
                (tmp_path / name).write_text(content)
                with pytest.raises(BadAudio):
                    audio.read(Clip(str(tmp_path / name)))
        server.shutdown()
    assert asked == []


def test_an_inverted_channel_does_not_cancel_the_other():
    wave = tone()
    for other, level in (-wave, 1), (-0.5 * wave, 0.75), (wave, 1), (0 * wave, 0.5):
        assert audio.convert(np.stack([wave, other], 1), 16000).numpy() == pytest.approx(
            level * wave, abs=1e-6
        )


def test_rows_name_a_channel_and_keep_it_in_shards(tmp_path):
    encode(tmp_path / "a.m4a", np.stack([tone(500), tone(2000)], 1), 16000, "aac", "mp4")
    rows = [
        {"audio_filepath": "a.m4a", "text": "a", "channel": each} for each in (0, "1", 2, "BBC")
    ]
    source = {"type": "file", "channels": [0, 1], "source": "a.m4a"}
    cut = {
        "start": 0,
        "duration": 1,
        "channel": 1,
        "recording": {"sources": [source], "duration": 1},
    }
    rows.append(cut | {"supervisions": [{"start": 0, "duration": 1, "text": "a"}]})
    path = write_lines(tmp_path / "m.list", rows)
    prepare.main(["shard", str(path), str(tmp_path / "shards")])
    for index in open_corpus([path]), open_corpus([tmp_path / "shards"]):
        output = [peak_hz(audio.read(index[row].clip)) for row in (0, 1, 4)]
        assert output == pytest.approx([500, 2000, 2000], abs=5)
        assert "has no channel 2" in index[2].problem
        assert index[3].channel is None and index[3].columns == {"channel": "BBC"}


@pytest.mark.usefixtures("readers")
def test_training_on_stretches_of_m4a(speech, tmp_path):
    rows = rows_of(speech[0])[:20]
    joined = np.concatenate([soundfile.read(row["audio_filepath"])[0] for row in rows])
    encode(tmp_path / "a.m4a", joined, 16000, "aac", "mp4")
    soundfile.write(tmp_path / "a.wav", joined, 16000)
    offsets = np.cumsum([0, *(row["duration"] for row in rows)]).tolist()
    for name in "a.m4a", "a.wav":
        listed = [
            r | {"audio_filepath": name, "offset": at} for r, at in zip(rows, offsets, strict=False)
        ]
        path = write_lines(tmp_path / "m.jsonl", listed)
        flags = ["--max-steps", 3, "--workers", 1, "--augment", "none"]
        train(*SMALL, *flags, "--train", path, "--out", tmp_path / name[2:])
    assert metric(tmp_path / "m4a", "loss") == pytest.approx(
        metric(tmp_path / "wav", "loss"), rel=0.05
    )
    assert read_lines(tmp_path / "m4a" / "skipped.jsonl") == []


def test_a_call_gives_one_transcript_in_time_order(trained, speech, tmp_path, capsys):
    waves = [soundfile.read(row["audio_filepath"])[0] for row in rows_of(speech[0])[:4]]
    turns = [np.outer(np.pad(w, (0, 24000)), [1 - n % 2, n % 2]) for n, w in enumerate(waves)]
    soundfile.write(call := tmp_path / "call.wav", np.concatenate(turns), 16000)

    def said(kind):
        transcribe.main([str(trained), str(call), "--channels", "apart", "--format", kind])
        return capsys.readouterr().out

    assert [line[:11] for line in said("txt").splitlines()] == ["channel 0: ", "channel 1: "] * 2
    words = json.loads(said("json"))["words"]
    assert [word["start"] for word in words] == sorted(word["start"] for word in words)
    alone = transcribe.load(trained)(np.concatenate(turns), 16000, channel=1).text.split()
    assert [word["word"] for word in words if word["channel"] == 1] == alone
    assert [json.loads(row)["channel"] for row in said("manifest").splitlines()] == [0, 1, 0, 1]
    assert "<v channel 1>" in said("vtt") and "[channel 1] " in said("srt")
    for kind, suffix in ("eaf", "eaf"), ("textgrid", "TextGrid"):
        (draft := call.with_suffix(f".{suffix}")).write_text(said(kind))
        index = open_corpus([draft], None, ["phrases*"])
        assert [index[row].channel for row in range(len(index))] == [0, 0, 1, 1]


@pytest.mark.skipif(os.name != "posix", reason="other systems forbid such names")
def test_odd_names_are_read_and_shown_escaped(tmp_path):
    names = [" a", "b\\c", os.fsdecode(b"caf\xe9"), "d\x1b[2J\ne"]
    for name in names:
        soundfile.write(os.fsencode(tmp_path / f"{name}.wav"), tone(), 16000)
        (tmp_path / f"{name}.txt").write_text("a")
    encode(tmp_path / f"{names[2]}2.m4a", tone(), 16000, "aac", "mp4")
    (tmp_path / f"{names[2]}2.txt").write_text("a")
    prepare.main(["check", str(tmp_path), "--output", str(tmp_path / ".ids")])
    for index in open_corpus([tmp_path]), open_corpus([tmp_path / ".ids"]):
        rows = [index[number] for number in range(len(index))]
        assert [len(audio.read(row.clip)) // 1000 for row in rows] == [16] * 5
        assert all(row.named("").isprintable() for row in rows)
