import hashlib
import http.server
import io
import shutil
import tarfile
import threading

import numpy as np
import pytest
import soundfile
from helpers import SMALL, metric, read_lines, rows_of, tone, train, write_lines, write_tone

import audio
import console
import prepare as prepare_module
from commands import download, shards
from console import UserError
from harness.corpus import open_corpus


def prepare(*words):
    prepare_module.main([str(word) for word in words])


def test_check_reports_everything_and_drops_only_the_unusable(speech, tmp_path, capsys):
    rows = rows_of(speech[0])[:20]
    rows[0]["text"] = "Señor, no!"
    shutil.copy(rows[1]["audio_filepath"], tmp_path / "copy.wav")
    rows += [rows[1] | {"audio_filepath": str(tmp_path / "copy.wav")}, rows_of(speech[1])[4]]
    path = write_lines(
        tmp_path / "m.jsonl", [*rows, {"audio_filepath": "gone.wav", "duration": 1, "text": "a"}]
    )
    prepare("check", path, "--valid", speech[1], "--output", tmp_path / "clean.jsonl")
    out = capsys.readouterr().out
    for expected in (
        "22 usable utterances, 0.01 hours; 1 unusable",
        "m.jsonl:23",
        "16000 Hz mono (22)",
        "rare: ñ",
        "! (1)",
        "1 to   2 s",
    ):
        assert expected in out
    assert f"m.jsonl:21: {tmp_path / 'copy.wav'} has the audio of {path}:2\n" in out
    assert (
        "shared with validation: 1 utterances" in out and f"has the audio of {speech[1]}:5" in out
    )
    assert read_lines(tmp_path / "clean.jsonl") == rows


def test_a_corrected_output_is_not_overwritten(speech, tmp_path):
    words = "check", speech[1], "--output", (path := tmp_path / "clean.jsonl")
    prepare(*words)
    prepare(*words)
    write_lines(path, [row | {"text": "corrected"} for row in read_lines(path)])
    with pytest.raises(UserError, match="--overwrite"):
        prepare(*words)
    with pytest.raises(UserError, match="also an input"):
        prepare("check", path, "--output", path, "--overwrite")
    prepare(*words, "--overwrite")
    assert read_lines(path) == rows_of(speech[1])


def test_one_split_is_taken_out(speech, tmp_path, capsys):
    rows = [row | {"split": ["train", "test"][n % 2]} for n, row in enumerate(rows_of(speech[1]))]
    path = write_lines(tmp_path / "m.jsonl", rows)
    prepare("check", path)
    assert "splits: test, train" in capsys.readouterr().out
    prepare("check", path, "--split", "test", "--output", tmp_path / "test.jsonl")
    assert read_lines(tmp_path / "test.jsonl") == rows[1::2]
    with pytest.raises(UserError, match="Did you mean train"):
        prepare("check", path, "--split", "trian")


def test_a_list_in_a_cell_is_never_silence(speech, tmp_path, capsys):
    paths = [row["audio_filepath"] for row in rows_of(speech[1])]
    cells = ['"[""go on"", ""and then""]"', "go on", ""]
    lines = ["audio,transcription", *map(",".join, zip(paths, cells, strict=False))]
    (tmp_path / "m.csv").write_text("\n".join(lines))
    prepare("check", tmp_path / "m.csv", "--output", tmp_path / "clean.jsonl")
    assert "m.csv:2" in capsys.readouterr().out.partition("with no words")[2].splitlines()[1]
    assert [row["text"] for row in read_lines(tmp_path / "clean.jsonl")] == ["go on"]
    (tmp_path / "m.csv").write_text("\n".join(lines[:2]))
    with pytest.raises(UserError, match="has no words"):
        prepare("check", tmp_path / "m.csv")


def test_shards_of_a_later_format_are_refused(speech, tmp_path):
    prepare("shard", speech[1], tmp_path)
    (tmp_path / "shards.json").write_text('{"format": 2}')
    with pytest.raises(UserError, match="later plainasr"):
        open_corpus([tmp_path])


@pytest.fixture
def mixed(speech, tmp_path, monkeypatch):
    """Utterances of every kind, two of them bad, for several tars."""
    monkeypatch.setattr(shards, "_LEAST_TAR_SECONDS", 30)
    rows, noise = rows_of(speech[0]), np.random.default_rng(0).uniform(-0.5, 0.5, (48000, 2))
    for name, subtype in ("a.wav", "PCM_24"), ("b.wav", "FLOAT"), ("c.mp3", None), ("d.flac", None):
        soundfile.write(tmp_path / name, noise, 48000, subtype)
        rows += [
            {"audio_filepath": name, "text": "go"},
            {"audio_filepath": name, "text": "no", "offset": 0.5},
        ]
    rows[3]["audio_filepath"] = "gone.wav"
    rows[9]["duration"] = "soon"
    return write_lines(tmp_path / "m.jsonl", rows)


def test_shards_hold_the_same_samples_and_train_the_same(mixed, speech, tmp_path):
    prepare("shard", mixed, tmp_path / "shards")
    moved = (tmp_path / "shards").rename(tmp_path / "moved")
    files, packed = open_corpus([mixed]), open_corpus([moved])
    for row in set(range(len(files))) - {3, 9}:
        assert audio.read(packed[row].clip).equal(audio.read(files[row].clip))
    with tarfile.open(moved / "shard-000000.tar") as tar:
        assert [name.rpartition(".")[2] for name in tar.getnames()[:3]] == ["flac", "txt", "json"]
    tars = sorted(moved.glob("*.tar"))
    assert len(tars) == 4 and len(open_corpus(tars)) == len(files) - 2  # as WebDataset
    runs = {"files": [mixed], "tars": [moved / "manifest.jsonl"]}
    runs["window"] = [moved, "--shard-window", 2]
    quick = "--epochs", 1, "--batch-seconds", 40, "--workers", 0, "--valid", speech[1]
    for name, words in runs.items():
        train(*SMALL, *quick, "--out", tmp_path / name, "--train", *words)
    assert metric(tmp_path / "tars", "loss") == metric(tmp_path / "files", "loss")
    counts = {sum(map(sum, metric(tmp_path / name, "rows_by_rank"))) for name in runs}
    assert len(counts) == 1 and 0 not in counts


def test_sharding_goes_on_after_a_failure(mixed, speech, tmp_path, monkeypatch):
    out = tmp_path / "shards"

    def replacing(path, real=console.replacing):
        return 1 / 0 if "2.tar" in path.name else real(path)

    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(console, "replacing", replacing)
        prepare("shard", mixed, out)
    with pytest.raises(UserError, match="not complete"):
        open_corpus([out])
    written = (out / "shard-000000.tar").stat().st_mtime_ns
    prepare("shard", mixed, out)
    prepare("shard", mixed, tmp_path / "at-once")
    assert (out / "shard-000000.tar").stat().st_mtime_ns == written
    at_once = tmp_path / "at-once"
    assert read_lines(out / "manifest.jsonl") == read_lines(at_once / "manifest.jsonl")
    assert {p.name: p.stat().st_size for p in out.iterdir()} == {
        p.name: p.stat().st_size for p in at_once.iterdir()
    }
    with pytest.raises(UserError, match="another corpus"):
        prepare("shard", speech[0], out)


def archive_of(members):
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:gz") as tar:
        for name, content in members.items():
            if not isinstance(content, bytes):
                soundfile.write(
                    file := io.BytesIO(),
                    content,
                    16000,
                    format="NIST" if name.endswith("sph") else "FLAC",
                )
                content = file.getvalue()
            member = tarfile.TarInfo(name)
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))
    return packed.getvalue()


BOOK = {
    "LibriSpeech/dev-clean-2/1/2/1-2-0.flac": tone(),
    "LibriSpeech/dev-clean-2/1/2/1-2.trans.txt": b"1-2-0 A TONE\n",
}


def publish(monkeypatch, name, part, content):
    checksums = download.CHECKSUMS[name]
    kind = checksums[part].partition(":")[0]
    monkeypatch.setitem(checksums, part, f"{kind}:{hashlib.new(kind, content).hexdigest()}")
    return content


def test_a_download_is_checked_and_done_once(tmp_path, monkeypatch):
    content = publish(monkeypatch, "mini-librispeech", "dev-clean-2", archive_of(BOOK))
    answers = [content[:100], content]

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            if "dev" not in self.path:
                return self.send_error(404)
            self.send_response(200)
            self.end_headers()
            self.wfile.write(answers.pop(0))

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        for failure in "dev-clean-2.*MD5", "train-clean-5.*404", "train-clean-5.*404":
            with pytest.raises(UserError, match=failure):
                prepare("mini-librispeech", tmp_path, "--url", url)
        server.shutdown()
    assert read_lines(tmp_path / "dev-clean-2.jsonl") == [
        {"audio_filepath": next(iter(BOOK)), "duration": 1, "text": "a tone", "speaker": "1"}
    ]


def test_an4_from_an_archive_on_disk(tmp_path, monkeypatch):
    members = {
        "an4/etc/an4_train.transcription": b"<s> GO ON </s> (an1-abcd-b)\n",
        "an4/etc/an4_test.transcription": b"STOP (an2-efgh-b)\n",
        "an4/wav/an4_clstk/abcd/an1-abcd-b.sph": tone(),
        "an4/wav/an4test_clstk/efgh/an2-efgh-b.sph": tone(seconds=2),
    }
    (tmp_path / "an4_sphere.tar.gz").write_bytes(archive := archive_of(members))
    with pytest.raises(UserError, match="not the file with the checksum sha256"):
        prepare("an4", tmp_path / "out", "--archives", tmp_path)
    publish(monkeypatch, "an4", "an4_sphere", archive)
    prepare("an4", tmp_path / "out", "--archives", tmp_path)
    rows = [
        row
        for split in ("train", "test")
        for row in read_lines(tmp_path / "out" / f"{split}.jsonl")
    ]
    assert [(row["text"], row["duration"], row["speaker"]) for row in rows] == [
        ("go on", 1, "abcd"),
        ("stop", 2, "efgh"),
    ]
    write_lines(tmp_path / "out" / "train.jsonl", [rows[0] | {"text": "corrected"}])
    with pytest.raises(UserError, match="--overwrite"):
        prepare("an4", tmp_path / "out", "--archives", tmp_path)
    prepare("an4", tmp_path / "out", "--archives", tmp_path, "--overwrite")
    assert read_lines(tmp_path / "out" / "train.jsonl") == rows[:1]


def test_an_archive_cannot_write_outside_its_folder(tmp_path, monkeypatch):
    (tmp_path / "dev-clean.tar.gz").write_bytes(
        publish(monkeypatch, "librispeech", "dev-clean", archive_of({"../escaped": b"x"}))
    )
    with pytest.raises(UserError, match="not unpacked"):
        prepare("librispeech", tmp_path / "out", "--archives", tmp_path, "--parts", "dev-clean")
    assert not (tmp_path / "escaped").exists()


def test_the_check_names_doubtful_labels_and_a_few_of_each_kind(tmp_path, capsys):
    short, long = write_tone(tmp_path / "a.wav", 0.2), write_tone(tmp_path / "b.wav", 16)
    said = [
        (short, "ascending tones"),
        (long, "and then [a bell rings] it stopped"),
        (long, "it was in 1984 or so"),
    ]
    for start in range(0x4E00, 0x5120, 40):
        copy = shutil.copy(long, tmp_path / f"{start}.wav")
        said.append((copy, "".join(map(chr, range(start, start + 40)))))
    said += [(tmp_path / f"{n}.wav", "gone") for n in range(500)]
    rows = [{"audio_filepath": str(path), "text": text} for path, text in said]
    prepare("check", write_lines(tmp_path / "m.jsonl", rows))
    out = capsys.readouterr().out
    for line, doubt in enumerate(["an impossible pace", "tags in brackets", "digits"], 1):
        assert f"m.jsonl:{line}:" in out.partition(f"1 utterances have {doubt}")[2].splitlines()[1]
    assert "and 495 more like it" in out and len(out.splitlines()) < 70


def test_a_damaged_shards_file_is_named(speech, tmp_path):
    prepare("shard", speech[1], tmp_path)
    for damage in "{", "[]", '{"format": "x"}':
        (tmp_path / "shards.json").write_text(damage)
        for words in ["check", tmp_path], ["shard", speech[1], tmp_path]:
            with pytest.raises(UserError, match="shards.json is damaged"):
                prepare(*words)
