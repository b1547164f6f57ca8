"""What a run held out stays held out: in the runs that come from it, and in its LM."""

import random
import shutil
from pathlib import Path

import pytest
import soundfile
import torch
from helpers import SMALL, read_lines, rows_of, train, write_lines

import lm
import train as train_module
from console import UserError
from corpus.index import open_index
from corpus.overlap import shared
from corpus.selection import everything
from extras.corpus_tools import shards

QUICK = [*SMALL, "--max-steps", 1]


def rows_used(monkeypatch, *flags):
    """The texts that a command trains and validates on. In synthetic speech each is unique."""
    seen, real = [], train_module._train
    monkeypatch.setattr(train_module, "_train", lambda run, *a: seen.append(run) or real(run, *a))
    train(*flags)
    corpus = seen[-1].corpus
    return ({row.text.lower().rstrip(".") for row in rows} for rows in (corpus.train, corpus.valid))


def as_released(out):
    (out / "held_out.jsonl").unlink()
    for path in out.glob("*.pt"):
        contents = torch.load(path) | {"format": 1}
        del contents["normalizer"]
        (contents["training"] or {}).pop("split", None)
        torch.save(contents, path)


@pytest.fixture
def corpus(speech, tmp_path):
    return shutil.copytree(speech[0].parent, tmp_path / "corpus")


@pytest.fixture
def parent(corpus, tmp_path):
    """A run on 40 rows of the 60, and the texts that it held out."""
    first = write_lines(corpus / "first.jsonl", read_lines(corpus / "train.jsonl")[:40])
    train(*QUICK, "--train", first, "--out", tmp_path / "parent")
    return tmp_path / "parent", {row["text"] for row in read_lines(tmp_path / "parent/valid.jsonl")}


def shuffled(corpus):
    return write_lines(
        corpus / "all.jsonl", random.Random(0).sample(rows_of(corpus / "train.jsonl"), 60)
    )


def moved(corpus):
    return shuffled(corpus.rename(corpus.with_name("elsewhere")))


def converted(corpus):
    rows = rows_of(shuffled(corpus))
    for number, row in enumerate(rows):
        soundfile.write(corpus / f"{number}.flac", *soundfile.read(row["audio_filepath"]))
        row["audio_filepath"] = f"{number}.flac"
    return write_lines(corpus / "all.jsonl", rows)


def packed_and_deleted(corpus):
    shards.write(open_index([shuffled(corpus)]), corpus.with_name("shards"))
    shutil.rmtree(corpus)
    return corpus.with_name("shards")


def converted_and_retyped(corpus):
    rows = rows_of(shuffled(corpus))
    for row in rows:
        name = Path(row["audio_filepath"]).with_suffix(".flac").name
        soundfile.write(corpus / name, *soundfile.read(row["audio_filepath"]))
        row |= {"audio_filepath": name, "text": row["text"].capitalize() + "."}
    shutil.rmtree(corpus / "train")
    return write_lines(corpus / "all.jsonl", rows)


@pytest.mark.parametrize(
    "change", [shuffled, moved, converted, converted_and_retyped, packed_and_deleted]
)
@pytest.mark.parametrize("how", ["--init", "--resume-from", "--init, of format 1"])
def test_a_grown_corpus_keeps_the_parents_validation(
    parent, corpus, tmp_path, monkeypatch, change, how
):
    (source, held), (flag, _, released) = parent, how.partition(",")
    if released:
        as_released(source)
    flags = [*SMALL, flag, source, "--train", change(corpus), "--out", tmp_path / "child"]
    trained_on, valid = rows_used(monkeypatch, *flags, "--max-steps", 2)
    assert valid == held and len(trained_on) == 60 - len(held) and not trained_on & held
    flags = [*SMALL, "--config", tmp_path / "child" / "config.json", "--max-steps", 3]
    shutil.rmtree(source)  # going on needs no parent
    assert [*rows_used(monkeypatch, *flags)] == [trained_on, valid]
    assert not list((tmp_path / "child").glob("earlier*"))


def test_grandchildren_keep_it_too_whatever_they_validate_on(parent, corpus, tmp_path, monkeypatch):
    (source, held), other = parent, corpus / "valid.jsonl"
    new = write_lines(corpus / "new.jsonl", read_lines(corpus / "train.jsonl")[40:])
    train(*QUICK, "--init", source, "--train", new, "--valid", other, "--out", tmp_path / "child")
    both = [corpus / "train.jsonl", other]
    flags = [*QUICK, "--init", tmp_path / "child", "--train", *both, "--out", tmp_path / "third"]
    trained_on, valid = rows_used(monkeypatch, *flags)
    assert valid == {row["text"] for row in read_lines(other)}
    assert len(trained_on) == 60 - len(held) and not trained_on & held


@pytest.mark.parametrize("flag", ["--init", "--resume-from"])
@pytest.mark.parametrize("released", [False, True])
def test_the_parents_valid_flag_is_not_forgotten(
    corpus, tmp_path, monkeypatch, capsys, flag, released
):
    first = write_lines(corpus / "first.jsonl", read_lines(corpus / "train.jsonl")[:40])
    train(*QUICK, "--train", first, "--valid", corpus / "valid.jsonl", "--out", tmp_path / "parent")
    if released:
        as_released(tmp_path / "parent")
    flags = [*SMALL, flag, tmp_path / "parent", "--train", corpus / "train.jsonl"]
    for steps in 2, 3:
        used = rows_used(monkeypatch, *flags, "--out", tmp_path / "child", "--max-steps", steps)
        assert list(map(len, used)) == [60, 11]
    assert "flatter" not in capsys.readouterr().err
    assert not list((tmp_path / "child").glob("earlier*"))


def test_fine_tuning_on_an_unrelated_corpus_validates_on_that(
    parent, corpus, tmp_path, monkeypatch
):
    flags = [
        *QUICK,
        "--init",
        parent[0],
        "--train",
        corpus / "valid.jsonl",
        "--out",
        tmp_path / "c",
    ]
    trained_on, valid = rows_used(monkeypatch, *flags)
    assert trained_on | valid == {row["text"] for row in read_lines(corpus / "valid.jsonl")}


def test_a_checkpoint_with_no_folder_is_warned_of(parent, corpus, tmp_path, capsys):
    alone = shutil.copy(parent[0] / "best.pt", corpus)  # beside a valid.jsonl that is not its own
    train(*QUICK, "--init", alone, "--train", corpus / "train.jsonl", "--out", tmp_path / "child")
    assert "held out are not known" in capsys.readouterr().err


def test_any_overlap_is_counted(parent, corpus, tmp_path, capsys):
    texts = {row["text"] for row in read_lines(corpus / "first.jsonl")} - parent[1]
    rows = read_lines(corpus / "train.jsonl")
    inside = write_lines(corpus / "inside.jsonl", [row for row in rows if row["text"] in texts][:7])
    train(*QUICK, "--train", corpus / "train.jsonl", "--valid", inside, "--out", tmp_path / "a")
    assert "warning: 7 rows that this run trains on have the audio" in capsys.readouterr().err
    train(
        *QUICK, "--init", tmp_path / "a", "--train", corpus / "first.jsonl", "--out", tmp_path / "c"
    )
    lm.main(["train", str(tmp_path / "a"), str(tmp_path / "lm")])
    assert capsys.readouterr().err.count(f"7 rows that {tmp_path / 'a'} trained on") == 2
    flags = ["--train", corpus / "valid.jsonl", "--valid", inside, "--out", tmp_path / "b"]
    train(*QUICK, "--init", parent[0], *flags)
    assert f"warning: 7 rows that {parent[0]} trained on" in capsys.readouterr().err


@pytest.mark.parametrize("state", ["as it was", "of format 1", "grown", "best.pt"])
def test_a_runs_lm_has_its_training_rows_and_no_others(parent, corpus, tmp_path, state):
    (source, held), rows = parent, read_lines(corpus / "train.jsonl")
    if state == "of format 1":
        as_released(source)
    rows = read_lines(write_lines(corpus / "first.jsonl", rows[: 60 if state == "grown" else 40]))
    (tmp_path / "text").write_text("\n".join(r["text"] for r in rows if r["text"] not in held))
    for name, path in ("a", source / state if ".pt" in state else source), ("b", tmp_path / "text"):
        lm.main(["train", str(path), str(tmp_path / name)])
    assert (tmp_path / "a").read_bytes() == (tmp_path / "b").read_bytes()


def test_no_lm_is_made_where_the_held_out_rows_are_unknown(parent, tmp_path):
    with pytest.raises(UserError, match="not known"):
        lm.main(["train", shutil.copy(parent[0] / "best.pt", tmp_path), str(tmp_path / "lm")])


def overlap(folder, ours, theirs):
    paths = (write_lines(folder / name, rows) for name, rows in (("a", ours), ("b", theirs)))
    return shared(*(everything(open_index([path])) for path in paths)).tolist()


def test_stretches_of_one_recording_overlap_by_their_times(tmp_path):
    def rows(*times):
        return [{"audio_filepath": "x.wav", "offset": a, "end": b, "text": "a"} for a, b in times]

    ours = rows((0, 10), (10, 12), (10.1, 12.3), (12, 20), (11.9, 20), (5, 60), (30, 31))
    assert overlap(tmp_path, ours, rows((10, 12))) == [False, True, True, False, False, True, False]


@pytest.mark.parametrize("is_there", [True, False])
def test_the_same_name_text_and_length_from_other_speakers_is_no_overlap(
    speech, tmp_path, is_there
):
    rows = []
    for number, row in enumerate(rows_of(speech[0])[:12]):
        (tmp_path / f"new/{number}").mkdir(parents=True)
        wave, rate = soundfile.read(row["audio_filepath"], 8000)
        soundfile.write(tmp_path / f"new/{number}/yes.wav", wave, rate)
        rows.append({"audio_filepath": f"new/{number}/yes.wav", "duration": 0.5, "text": "yes"})
    if is_there:
        shutil.copytree(tmp_path / "new", tmp_path / "old")
    theirs = [rows[2] | {"audio_filepath": str(Path("old/2/yes.wav"))}]
    for count in 4, 12:  # with few candidates, and with too many to listen to
        assert overlap(tmp_path, rows[:count], theirs) == [n == 2 for n in range(count)]


def test_valid_jsonl_is_never_stale_and_its_edits_are_kept(parent, corpus):
    out, flags = parent[0], [*SMALL, "--train", corpus / "first.jsonl", "--out", parent[0]]
    written = (out / "valid.jsonl").read_text()
    (out / "valid.jsonl").write_text(edited := written.replace('"text": "', '"text": "um '))
    for steps in 2, 3:
        train(*flags, "--max-steps", steps)
    assert [path.read_text() for path in sorted(out.glob("valid*"))] == [edited, written]
    train(*flags, "--max-steps", 4, "--valid", corpus / "valid.jsonl")
    assert not (out / "valid.jsonl").exists()


def test_a_released_run_goes_on_though_its_files_now_measure_otherwise(parent, corpus, monkeypatch):
    out, held = parent
    as_released(out)
    rows = read_lines(corpus / "first.jsonl")
    write_lines(corpus / "first.jsonl", [row | {"duration": row["duration"] + 0.1} for row in rows])
    flags = [*SMALL, "--train", corpus / "first.jsonl", "--out", out, "--max-steps", 2]
    assert [*rows_used(monkeypatch, *flags)][1] == held
