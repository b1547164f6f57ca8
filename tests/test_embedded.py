import io
import os
import shutil
import time
import tracemalloc
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import soundfile
import torch
from helpers import SMALL, decoded, metric, rows_of, tone, train, write_tone
from hypothesis import given
from hypothesis import strategies as st

import audio
import manifest
import prepare
from console import UserError
from extras.corpus import columns, convert, embedded
from harness.corpus import open_corpus

FLAGS = [*SMALL, "--warmup-steps", 1, "--decay-epochs", 9, "--augment-ramp", 1]


def flac(seconds=0.5, hz=500):
    file = io.BytesIO()
    soundfile.write(file, tone(hz, seconds), 16000, format="FLAC")
    return file.getvalue()


def said(text="hello", **options):
    return {"audio": {"bytes": flac(**options), "path": "a.flac"}, "text": text}


def parquet(path, rows, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.Table.from_pylist(rows), path, **options)
    return path


def read(path, data_root=None):
    return list(manifest.everything(open_corpus([path], data_root)))


class Decoder:
    """As `datasets` has it: no dict, but it answers to two keys."""

    def __init__(self, wave):
        self.wave = wave

    def __getitem__(self, key):
        if self.wave is None:
            raise RuntimeError("could not decode")
        return {"array": self.wave, "sampling_rate": 16000}[key]


def test_every_form_of_audio_gives_the_same_samples(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    path = write_tone(Path("a.wav"))
    wave, whole = soundfile.read(path)[0], soundfile.read(path, dtype="int16")[0]
    arrays = [wave, wave.tolist(), whole, whole.tolist(), torch.tensor(wave), wave[None]]
    arrays += [np.stack([wave, wave]), np.stack([wave, wave], 1)]
    sounds = [{"array": each, "sampling_rate": 16000.0, "path": "gone.mp3"} for each in arrays]
    sounds += [path, "a.wav", {"bytes": None, "path": "a.wav"}, Decoder(wave)]
    sounds += [{"bytes": path.read_bytes()}, path.read_bytes(), bytearray(path.read_bytes())]
    given = ({"audio": sound, "text": "a", "speaker": np.int64(7)} for sound in sounds)
    rows = read(embedded.stored(given, "run"), data_root="elsewhere")
    assert [(row.problem, row.speaker) for row in rows] == [("", "7")] * len(sounds)
    for row in rows:
        assert np.array_equal(audio.read(row.clip), wave)


@given(st.lists(st.tuples(st.text(max_size=20), st.binary(max_size=50)), min_size=1, max_size=20))
def test_parquet_and_python_keep_each_text_with_its_bytes(tmp_path_factory, pairs):
    folder = tmp_path_factory.mktemp("rows")
    given = [{"audio": {"bytes": content}, "sentence": text} for text, content in pairs]
    shard = parquet(folder / "a.parquet", given, row_group_size=3)
    for path in shard, Path(embedded.stored(iter(given), folder)):
        rows = list(convert.rows(path))
        assert [row.line for row in rows] == list(range(1, len(pairs) + 1))
        assert [(x.text, b"" if x.problem else audio.file_bytes(x.clip)) for x in rows] == pairs


def test_columns_go_by_their_roles_and_times_cut_only_what_is_still_whole(tmp_path):
    about = {"sentence": "hi", "client_id": 3, "begin_time": 0.25, "end_time": 0.5, "age": "teens"}
    about |= {"votes": [1, 2], "when": pa.scalar(1, pa.timestamp("s")).as_py(), "shard_id": 0}
    inside = about | {"path": "/gone/a.mp3", "audio": {"bytes": flac(0.3)}}
    for path in parquet(tmp_path / "a.parquet", [inside]), embedded.stored([inside], tmp_path):
        (row,) = read(path)
        assert (row.text, row.speaker, row.offset, row.duration) == ("hi", "3", None, 0.3)
        assert row.columns == {"client_id": 3, "age": "teens"}
    write_tone(tmp_path / "b" / "a.wav")
    parquet(tmp_path / "b" / "metadata.parquet", [about | {"file_name": "a.wav"}])
    (row,) = read(tmp_path / "b")
    assert (row.path, row.offset, row.duration) == (str(tmp_path / "b" / "a.wav"), 0.25, 0.25)


def test_bad_rows_are_named_and_keep_their_places(tmp_path):
    sounds = [None, {}, "", 3, {"bytes": b"junk"}, {"array": tone()}, tone(), Decoder(None), "gone"]
    sounds += [{"array": x, "sampling_rate": 16000} for x in ([], [1 << 20] * 9, ["a"], 1.0)]
    sounds += [{"array": tone(), "sampling_rate": rate} for rate in (None, 0, 5)]
    bad = [{"audio": sound, "text": "a"} for sound in sounds] + [None, {}, said(None), said(b"a")]
    rows = read(embedded.stored([*bad, said()], tmp_path))
    assert [bool(row.problem) for row in rows] == [True] * len(bad) + [False]
    assert "could not decode" in rows[7].problem
    path = parquet(tmp_path / "a.parquet", [said(), {"audio": None, "text": "a"}])
    _, row = read(path)
    assert row.named(row.problem).startswith(f"{path}:2: ") and "it is empty" in row.problem


def test_what_is_not_rows_is_refused(tmp_path):
    with pytest.raises(UserError, match="out="):
        embedded.stored([said()], None)
    for rows in {"train": [said()]}, "train.jsonl":
        with pytest.raises(UserError, match="one split"):
            embedded.stored(rows, tmp_path)
    with pytest.raises(UserError, match="has no rows"):
        read(embedded.stored([], tmp_path))


@pytest.mark.parametrize(
    "names",
    [
        "data/train-00000-of-00002 data/train-00001-of-00002",
        "fr/test-00000-of-00002-9f3a fr/test-00001-of-00002-07bc",
        "fr/train/0000 fr/train/0001",
        "shard_2 shard_10",
    ],
)
def test_a_folder_of_one_split_is_read_in_order(tmp_path, names):
    for name in names.split():
        parquet(tmp_path / f"{name}.parquet", [said(name)])
    parquet(tmp_path / ".cache" / "other.parquet", [said()])
    (tmp_path / "README.md").write_text("---\nlicense: cc0-1.0\n---\n")
    (tmp_path / "dataset_infos.json").write_text('{"default": {"description": ""}}')
    assert [row.text for row in read(tmp_path)] == names.split()


@pytest.mark.parametrize(
    "names",
    [
        "data/train-00000-of-00001 data/test-00000-of-00001",
        "data/validation-00000-of-00001 data/test-00000-of-00001",
        "train/0000 test/0000",
        "fr/train/0000 fr/other/0000",
        "fr/train-00000-of-00001 de/train-00000-of-00001",
        "fold1-00000-of-00001 fold2-00000-of-00001",
        "2024_train 2024_test",
    ],
)
def test_splits_are_never_mixed(tmp_path, names):
    paths = [parquet(tmp_path / f"{name}.parquet", [said()]) for name in names.split()]
    with pytest.raises(UserError, match="several splits: .*Give the one"):
        read(tmp_path)
    assert len(read(paths[0])) == 1


def test_parquet_beside_another_corpus_counts_only_if_it_has_transcripts(tmp_path):
    write_tone(tmp_path / "a.wav").with_suffix(".txt").write_text("beside")
    parquet(tmp_path / "more.parquet", [{"speaker": "a", "age": 30}])
    assert [row.text for row in read(tmp_path)] == ["beside"]
    parquet(tmp_path / "more.parquet", [said()])
    with pytest.raises(UserError, match="several ways: .*more.parquet"):
        read(tmp_path)


def test_a_file_that_cannot_be_read_is_named_with_the_remedy(tmp_path):
    path = parquet(tmp_path / "a.parquet", [said()], write_page_checksum=True)
    whole = path.read_bytes()
    for content in b"", whole[:-9], b"version https://git-lfs", whole[:99] + b"junk" + whole[103:]:
        path.write_bytes(content)
        with pytest.raises(UserError, match="a.parquet is damaged.*Download it again"):
            read(tmp_path)
    parquet(path, [{"audio": flac(), "utterance": "a"}])
    with pytest.raises(UserError, match="a.parquet has the columns audio, utterance. Call"):
        read(tmp_path)


def test_a_changed_file_is_read_anew_and_an_old_row_never_gets_other_audio(tmp_path):
    path = tmp_path / "a.parquet"
    (first,) = read(parquet(path, [said("one")]))
    (corrected,) = read(parquet(path, [said("won")]))
    assert corrected.text == "won" and corrected.clip == first.clip
    os.remove(first.path)
    assert read(path) == [corrected] and audio.file_bytes(first.clip) == flac()
    (other,) = read(parquet(path, [said("one", hz=700)]))
    assert audio.file_bytes(other.clip) == flac(hz=700) and audio.file_bytes(first.clip) == flac()


def test_the_same_rows_get_the_same_files_and_other_rows_harm_none(tmp_path, monkeypatch):
    def given(hz=500):
        yield {"audio": {"array": tone(hz), "sampling_rate": 16000}, "text": "a"}

    def failing():
        yield from given(900)
        raise ConnectionError

    with monkeypatch.context() as patch:
        patch.setattr(embedded, "RANK", 1)
        path = embedded.stored(given(), tmp_path)
    assert not os.listdir(tmp_path / "rows")
    time.sleep(1)  # some formats hold the time of writing
    assert embedded.stored(given(), tmp_path) == path
    before = {file: file.read_bytes() for file in (tmp_path / "rows").iterdir()}
    with pytest.raises(ConnectionError):
        embedded.stored(failing(), tmp_path)
    assert set((tmp_path / "rows").iterdir()) == before.keys()
    assert embedded.stored(given(700), tmp_path) != path
    assert all(file.read_bytes() == content for file, content in before.items())


def test_memory_does_not_grow_with_the_corpus(tmp_path, monkeypatch):
    rng, size, count = np.random.default_rng(0), 50_000, 600
    given = [{"audio": {"bytes": rng.bytes(size)}, "text": "a"} for _ in range(count)]
    path = parquet(tmp_path / "a.parquet", given, write_batch_size=4)  # one group, of small pages
    before, in_arrow = pa.total_allocated_bytes(), []

    def our_form(record, real=columns.our_form, **options):
        in_arrow.append(pa.total_allocated_bytes() - before)
        return real(record, **options)

    monkeypatch.setattr(columns, "our_form", our_form)
    tracemalloc.start()
    embedded.unpacked(path)
    embedded.stored(({"audio": rng.bytes(size), "text": "a"} for _ in range(count)), tmp_path)
    _, in_python = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert len(in_arrow) == 4 * count and in_python + max(in_arrow) < size * count / 3


def test_every_command_takes_parquet_and_a_run_outlives_the_cache(
    speech, tmp_path, monkeypatch, capsys
):
    monkeypatch.setenv("PLAINASR_CACHE", str(tmp_path / "cache"))
    given = [
        {"audio": {"bytes": Path(row["audio_filepath"]).read_bytes()}, "text": row["text"]}
        for row in rows_of(speech[0])[:20]
    ]
    corpus, out = tmp_path / "corpus", tmp_path / "run"
    parquet(corpus / "data" / "train-00000-of-00002.parquet", given[:12])
    parquet(corpus / "data" / "train-00001-of-00002.parquet", given[12:])
    train(*FLAGS, "--train", corpus, "--out", out, "--max-steps", 2)
    valid = (out / "valid.jsonl").read_bytes()
    shutil.rmtree(tmp_path / "cache")
    train(*FLAGS, "--train", corpus, "--out", out, "--max-steps", 4)
    assert (out / "valid.jsonl").read_bytes() == valid
    assert not manifest.unreadable(read(out / "valid.jsonl"))

    whole = tmp_path / "whole"
    train(*FLAGS, "--train", embedded.stored(given, whole), "--out", whole, "--max-steps", 4)
    assert metric(out, "loss") == metric(whole, "loss")

    shards = sorted(map(str, corpus.glob("data/train-*")))
    assert decoded(capsys, out, *shards)[0]["utterances"] == 20
    prepare.main(["check", *shards])
    assert "20 usable utterances" in capsys.readouterr().out
    prepare.main(["shard", str(corpus), str(tmp_path / "shards")])
    for packed, row in zip(read(tmp_path / "shards"), read(corpus), strict=True):
        assert torch.equal(audio.read(packed.clip), audio.read(row.clip))
