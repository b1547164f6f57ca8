"""Stored work is used only while it is valid, and nothing outside the cache depends on it."""

import gzip
import os
import shutil
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import (
    ROOT,
    SMALL,
    after_step,
    decoded,
    metric,
    read_lines,
    rows_of,
    train,
    write_lines,
    write_tone,
)

import audio
import cache
import console
import manifest
import prepare
import train as train_module
from config import Config
from console import UserError
from extras.augmentation import sounds
from extras.ngrams import fusion
from harness.corpus import open_corpus


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("PLAINASR_CACHE", str(tmp_path / "cache"))


def embedded(rows):
    return [
        {"audio": {"bytes": Path(x["audio_filepath"]).read_bytes()}, "text": x["text"]}
        for x in rows
    ]


def samples(path):
    return [
        audio.read(row.clip).numpy().tobytes() for row in manifest.everything(open_corpus([path]))
    ]


def test_work_is_done_again_when_a_source_or_a_result_changes(tmp_path, capsys):
    source, builds = tmp_path / "source", []

    def build(folder, notes):
        builds.append((folder / "result").write_text("made"))
        notes.append("a remark")

    changes = [source.touch, lambda: source.write_text("x"), source.unlink]
    changes += [lambda: (folder / "result").write_text("harmed"), lambda: shutil.rmtree(folder)]
    for number, change in enumerate(changes, 1):
        change()
        for _ in range(2):
            folder = cache.stored("name", [source], build)
        assert len(builds) == number and capsys.readouterr().err == "a remark\n" * 2


def test_a_damaged_lm_is_named_at_every_use(tmp_path, capsys):
    (tmp_path / "lm").write_text("\\data\\\nngram 1=5\n\n\\1-grams:\n-1\ta\n\n\\end\\\n")
    for _ in range(2):
        fusion.load(tmp_path / "lm")
        assert "not what its header says" in capsys.readouterr().err


def test_nothing_that_we_write_points_into_the_cache(speech, tmp_path, monkeypatch, capsys):
    rows, path, out = embedded(rows_of(speech[0])[:20]), tmp_path / "a.parquet", tmp_path / "run"
    pq.write_table(pa.Table.from_pylist(rows[:-1]), path)
    expected = samples(path)
    prepare.main(["check", str(path), "--output", str(tmp_path / "checked.jsonl")])

    def one_more_line(_):
        pq.write_table(pa.Table.from_pylist(rows), path)
        open_corpus([path])

    after_step(monkeypatch, 1, one_more_line)
    train(*SMALL, "--train", path, "--out", out, "--max-steps", 3, "--workers", 0)
    assert len(metric(out, "loss")) == 3 and not read_lines(out / "skipped.jsonl")
    decoded(capsys, out, path, "--output", tmp_path / "decoded.jsonl")
    shutil.rmtree(cache.root())
    moved = out.rename(tmp_path / "moved")
    assert (
        samples(tmp_path / "checked.jsonl") == samples(tmp_path / "decoded.jsonl")[:-1] == expected
    )
    assert set(samples(moved / "valid.jsonl")) < set(expected)
    assert (
        decoded(capsys, moved, path, "--against", tmp_path / "decoded.jsonl")[0]["difference"] == 0
    )


def test_a_run_of_rows_from_python_can_be_moved(speech, tmp_path):
    config = Config(out=tmp_path / "run", layers=1, width=8, max_steps=1, device="cpu")
    train_module.train(config, embedded(rows_of(speech[1])))
    moved = (tmp_path / "run").rename(tmp_path / "moved")
    assert len(samples(moved / "valid.jsonl")) == 1
    train("--resume-from", moved, "--out", tmp_path / "on", "--max-steps", 2)
    assert metric(tmp_path / "on", "step")[-1] == 2


def test_other_noise_at_a_resume_is_a_changed_run(small, tmp_path):
    noise = write_tone(tmp_path / "noise.wav")
    flags = [*small, "--augment", f"overlay[source={noise}]", "--out", tmp_path / "run"]
    train(*flags, "--max-steps", 1)
    train(*flags, "--max-steps", 2)
    write_tone(noise, hz=300)
    sounds.noises.cache_clear()  # as in a new process
    with pytest.raises(UserError, match="a source of --augment has other audio"):
        train(*flags, "--max-steps", 3)


def test_a_clip_that_vanishes_once_it_is_read_is_a_bad_utterance(speech, tmp_path, monkeypatch):
    rows = rows_of(speech[1])
    rows[0]["audio_filepath"] = shutil.copy(
        rows[0]["audio_filepath"], tmp_path / "a.wav"
    ).as_posix()

    def read(clip, real=audio.read):
        wave = real(clip)
        if clip.path == rows[0]["audio_filepath"]:
            os.remove(clip.path)
        return wave

    monkeypatch.setattr(audio, "read", read)
    flags = [
        "--train",
        write_lines(tmp_path / "m.jsonl", rows),
        "--valid",
        speech[0],
        "--workers",
        0,
    ]
    train(*SMALL, *flags, "--epochs", 1, "--out", tmp_path / "run")
    assert [x["reason"] for x in read_lines(tmp_path / "run" / "skipped.jsonl")] == ["is missing"]


def test_shards_follow_their_corpus_and_lose_no_audio(speech, tmp_path, capsys):
    rows, out = rows_of(speech[1]), tmp_path / "shards"
    clip, original = tmp_path / "a.wav", rows[0]["audio_filepath"]
    rows[0] = {"audio_filepath": str(clip), "text": "go"}

    def sharded():
        prepare.main(["shard", str(write_lines(tmp_path / "m.jsonl", rows)), str(out)])
        return "already complete" not in capsys.readouterr().err

    assert sharded() and not sharded()
    prepare.main(["check", str(out), "--output", str(pointing := tmp_path / "pointing.jsonl")])
    before = samples(pointing)
    shutil.copy(original, clip)
    assert sharded() and samples(out) == samples(tmp_path / "m.jsonl")
    rows[1]["speaker"] = "corrected"
    assert sharded() and open_corpus([out])[1].speaker == "corrected"
    (out / "shard-000000.tar").unlink()
    assert sharded() and not sharded() and samples(pointing) == before
    for harm in lambda: write_tone(clip), lambda: clip.write_text("damaged"), clip.unlink:
        harm()
        with pytest.raises(UserError, match="has its audio, which would be lost"):
            sharded()
    assert len(samples(out)) == 11


def test_shards_of_a_release_are_mended_in_place(tmp_path):
    released = ROOT / "tests/kept/3/shards"
    out, source = shutil.copytree(released, tmp_path / "shards"), str(released / "manifest.jsonl")
    prepare.main(["shard", source, str(out)])
    assert samples(out) == samples(released) == samples(out / "manifest-earlier.jsonl")


def test_a_limit_is_on_the_unpacked_size(tmp_path):
    (tmp_path / "a.gz").write_bytes(gzip.compress(b"word\n" * 2000))
    assert len(console.read_text(tmp_path / "a.gz", 10_000)) == 10_000
    with pytest.raises(UserError, match="is over 9,999 bytes"):
        console.read_text(tmp_path / "a.gz", 9_999)


def test_with_no_home_the_cache_must_be_named(speech, monkeypatch):
    monkeypatch.delenv("PLAINASR_CACHE")
    monkeypatch.setattr(os.path, "expanduser", lambda path: path)  # as for a user with no account
    with pytest.raises(UserError, match="Set PLAINASR_CACHE"):
        open_corpus([speech[1]])
