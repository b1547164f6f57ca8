"""A score is only from speech that the model has not trained on, through any chain of runs."""

import random
import shutil
from pathlib import Path

import numpy as np
import pytest
import soundfile
from helpers import (
    ROOT,
    SMALL,
    decoded,
    encode,
    on_each_step,
    read_lines,
    rows_of,
    tone,
    train,
    write_lines,
)

import audio
import lm
import manifest
from commands import shards
from console import UserError
from harness import checkpoint, summary
from harness.corpus import open_corpus
from harness.fingerprints import FingerprintSet, fingerprint

QUICK = [*SMALL, "--layers", 1, "--width", 8, "--augment", "none", "--batch-seconds", 40]
QUICK += ["--optimizer", "adamw"]
WORDS = "yes no go stop left right up down on off".split()


def identity(wave):
    """What a test knows a clip by, with no fingerprints. Every copy here keeps its samples."""
    return wave.numpy().tobytes()


def used(*flags, length=("--epochs", 1)):
    """The clips that a run really learns from, and those that it scores, by their samples."""
    learnt, scored = set(), set()

    def reading(state, micro_batches):
        for batch in micro_batches:
            real = zip(batch.waves, batch.sample_lengths, batch.weights, strict=True)
            learnt.update(identity(wave[:length]) for wave, length, weight in real if weight)

    def summarising(run, *rest, real=summary.print_summary):
        scored.update(identity(audio.read(row.clip)) for row in run.corpus.valid)
        real(run, *rest)

    with pytest.MonkeyPatch.context() as patch:
        on_each_step(patch, reading)
        patch.setattr(summary, "print_summary", summarising)
        train(*QUICK, *length, *flags)
    assert learnt and scored
    return learnt, scored


def clips(folder, count, seed=0, speakers=0):
    """As in a corpus of commands: all of one length, with ten texts, and named alike."""
    rng, rows = np.random.default_rng(seed), []
    for number in range(count):
        path = folder / f"{seed}-{number // 10}" / f"{WORDS[number % 10]}.wav"
        path.parent.mkdir(parents=True, exist_ok=True)
        soundfile.write(path, 0.1 * rng.standard_normal(6400), 16000)
        rows.append({"audio_filepath": str(path), "duration": 0.4, "text": WORDS[number % 10]})
        if speakers:
            rows[-1]["speaker"] = f"{seed}-{number % speakers}"
    return rows


def sounds(rows):
    return {identity(audio.read(row["audio_filepath"])) for row in rows}


def renamed(rows, folder):
    folder.mkdir()
    for number, row in enumerate(rows):
        soundfile.write(folder / f"{number}.flac", *soundfile.read(row["audio_filepath"]))
    return [row | {"audio_filepath": str(folder / f"{n}.flac")} for n, row in enumerate(rows)]


@pytest.mark.parametrize("seed", range(6))
def test_no_run_of_a_chain_validates_on_what_it_or_an_ancestor_trained_on(seed, tmp_path):
    rng = random.Random(seed)
    speakers = rng.choice([0, 3, 13])
    first = rows = clips(tmp_path, 40, 0, speakers)
    changes = {
        "grown": lambda rows, n: rows + clips(tmp_path, rng.choice([10, 40]), n, speakers),
        "shrunk": lambda rows, n: rng.sample(rows, max(len(rows) // 2, 12)),
        "repeated": lambda rows, n: rows + rng.sample(rows, len(rows) // 2),
        "renamed": lambda rows, n: renamed(rows, tmp_path / f"renamed-{n}"),
        "shuffled": lambda rows, n: rng.sample(rows, len(rows)),
        "retyped": lambda rows, n: [row | {"text": rng.choice(WORDS)} for row in rows],
        "nameless": lambda rows, n: [row | {"speaker": ""} for row in rows],
        "another": lambda rows, n: clips(tmp_path, 30, 10 + n, speakers),
        "the first": lambda rows, n: first,
    }
    trained, validated, flags, length = set(), set(), [], ("--epochs", 1)
    for n in range(1, 5):
        for name in rng.sample(list(changes), 2 if n > 1 else 0):
            rows = changes[name](rows, n)
        corpus = write_lines(tmp_path / f"{n}.jsonl", rows)
        if rng.random() < 0.3:
            shards.write(open_corpus([corpus]), corpus := tmp_path / f"shards-{n}")
        if rng.random() < 0.25:
            some = rng.sample(rows, 3) + clips(tmp_path, 3, 20 + n)
            flags += ["--valid", write_lines(tmp_path / f"valid-{n}.jsonl", some)]
        out = tmp_path / f"run-{n}"
        learnt, scored = used("--train", corpus, "--out", out, *flags, length=length)
        trained |= learnt
        assert not scored & trained and not learnt & validated, n
        validated |= scored
        flags, length = ["--init", out], ("--epochs", 1)
        if rng.random() < 0.4:
            epochs = checkpoint.load(out).config.epochs
            flags, length = ["--resume-from", out], ("--epochs", epochs + 1)


def test_a_corpus_that_is_given_twice_holds_out_a_tenth_of_its_clips(tmp_path):
    corpus = write_lines(tmp_path / "x.jsonl", clips(tmp_path, 50))
    learnt, scored = used("--train", corpus, corpus, "--out", tmp_path / "run")
    assert (len(learnt), len(scored), learnt & scored) == (45, 5, set())


def test_a_valid_that_is_part_of_train_is_left_out_and_counted(tmp_path, capsys):
    rows = clips(tmp_path, 30)
    part = renamed(rows[:7], tmp_path / "copies")
    part[0]["text"] = "retyped"  # which only the sound can tell
    corpus, valid = write_lines(tmp_path / "x.jsonl", rows), write_lines(tmp_path / "v.jsonl", part)
    learnt, scored = used("--train", corpus, "--valid", valid, "--out", tmp_path / "run")
    assert (learnt, scored) == (sounds(rows[7:]), sounds(rows[:7]))
    assert "dropped  6 utterances" in capsys.readouterr().err
    assert len(read_lines(tmp_path / "run" / "skipped.jsonl")) == 7


def test_only_the_very_same_source_asks_for_a_score_on_trained_rows(tmp_path, capsys):
    corpus = write_lines(tmp_path / "x.jsonl", clips(tmp_path, 10))
    learnt, scored = used("--train", corpus, "--valid", corpus, "--out", tmp_path / "same")
    assert learnt == scored and "say nothing of new speech" in capsys.readouterr().err
    copy = shutil.copy(corpus, tmp_path / "copy.jsonl")
    with pytest.raises(UserError, match="very same path"):
        used("--train", corpus, "--valid", copy, "--out", tmp_path / "copy")


def test_many_clips_of_few_words_are_told_apart_under_other_names(tmp_path):
    rows = clips(tmp_path, 300)
    corpus, out = write_lines(tmp_path / "x.jsonl", rows), tmp_path / "parent"
    before = used("--train", corpus, "--out", out)
    copies = write_lines(tmp_path / "y.jsonl", renamed(rows, tmp_path / "copies")[::-1])
    for row in rows:
        Path(row["audio_filepath"]).unlink()
    alone = shutil.copy(out / "best.pt", tmp_path)  # it needs neither its folder nor its corpus
    assert used("--train", copies, "--init", alone, "--out", tmp_path / "child") == before
    assert list(map(len, before)) == [270, 30]


def test_copies_past_the_limit_of_listening_are_set_aside_as_they_are_read(tmp_path, monkeypatch):
    monkeypatch.setattr("harness.hold_out.MOST_FINGERPRINTED", 5)
    rows = clips(tmp_path, 40)
    corpus = write_lines(tmp_path / "x.jsonl", rows + renamed(rows, tmp_path / "copies"))
    learnt, scored = used("--train", corpus, "--out", tmp_path / "run")
    assert learnt | scored == sounds(rows) and not learnt & scored


@pytest.fixture
def parent(tmp_path):
    """A run on 20 speakers: its utterances, its folder, and what it learnt from and scored."""
    rows = clips(tmp_path, 60, speakers=20)
    corpus = write_lines(tmp_path / "x.jsonl", rows)
    return rows, tmp_path / "parent", *used("--train", corpus, "--out", tmp_path / "parent")


@pytest.mark.parametrize("flag", ["--init", "--resume-from"])
def test_new_rows_of_the_held_out_speakers_stay_out(parent, tmp_path, flag):
    rows, out, learnt, scored = parent
    held = {row["speaker"] for row in read_lines(out / "valid.jsonl")}
    new = [row | {"speaker": f" 0-{n % 20} "} for n, row in enumerate(clips(tmp_path, 20, 1))]
    grown = write_lines(tmp_path / "grown.jsonl", rows + new)
    flags = [flag, out, "--train", grown, "--out", tmp_path / "child"]
    others = sounds(row for row in new if row["speaker"].strip() not in held)
    assert len(others) == 18
    assert used(*flags, length=["--epochs", 2]) == (learnt | others, scored)
    shutil.rmtree(out)  # going on needs no parent
    again = ["--config", tmp_path / "child" / "config.json"]
    assert used(*again, length=["--epochs", 3]) == (learnt | others, scored)


def test_after_another_corpus_the_first_has_its_own_validation_rows_again(parent, tmp_path):
    _, out, learnt, scored = parent
    other = clips(tmp_path, 30, 1)
    flags = ["--train", write_lines(tmp_path / "y.jsonl", other), "--init", out]
    on_other = used(*flags, "--out", tmp_path / "y")
    assert on_other[0] | on_other[1] == sounds(other)
    flags = ["--train", tmp_path / "x.jsonl", "--init", tmp_path / "y", "--out", tmp_path / "z"]
    assert used(*flags) == (learnt, scored)


def test_a_part_of_the_trained_rows_validates_as_the_parent_did_or_is_refused(parent, tmp_path):
    rows, out, learnt, scored = parent
    part = write_lines(tmp_path / "part.jsonl", [x for x in rows if sounds([x]) <= learnt][:20])
    assert used("--train", part, "--init", out, "--out", tmp_path / "a")[1] == scored
    assert used("--config", tmp_path / "a" / "config.json", length=["--epochs", 2])[1] == scored
    alone = shutil.copy(out / "best.pt", tmp_path)
    with pytest.raises(UserError, match="no utterances are left to validate on"):
        used("--train", part, "--init", alone, "--out", tmp_path / "b")


def test_rows_of_valid_that_an_ancestor_trained_on_are_not_scored(parent, tmp_path, capsys):
    _, out, _, scored = parent
    flags = ["--train", write_lines(tmp_path / "y.jsonl", clips(tmp_path, 10, 1)), "--init", out]
    assert used(*flags, "--valid", tmp_path / "x.jsonl", "--out", tmp_path / "y")[1] == scored
    assert "54 utterances of --valid were trained on" in capsys.readouterr().err


def test_the_held_out_rows_can_be_trained_on_when_they_are_the_corpus(parent, tmp_path):
    _, out, _, held = parent
    learnt, scored = used("--train", out / "valid.jsonl", "--init", out, "--out", tmp_path / "y")
    assert learnt | scored == held and not learnt & scored


def test_a_recording_that_is_cut_again_is_still_known(tmp_path):
    soundfile.write(tmp_path / "a.wav", np.random.default_rng(0).normal(0, 0.1, 320_000), 16000)

    def cut(name, path, starts, seconds):
        rows = [{"audio_filepath": path, "offset": x, "duration": seconds} for x in starts]
        return write_lines(tmp_path / name, [row | {"text": "go"} for row in rows])

    flags = ["--train", cut("x.jsonl", "a.wav", range(10), 1), "--out", tmp_path / "x"]
    train(*QUICK, "--epochs", 1, *flags, "--valid", cut("v.jsonl", "a.wav", [9.2, 15], 0.7))
    assert [row["row"] for row in read_lines(tmp_path / "x" / "skipped.jsonl")] == [9]
    (tmp_path / "a.wav").rename(tmp_path / "b.wav")
    flags = ["--train", cut("y.jsonl", "b.wav", [17, 18], 1), "--init", tmp_path / "x"]
    valid = cut("w.jsonl", "b.wav", [2.4, 4.9, 9.1, 12], 0.8)
    train(*QUICK, "--epochs", 1, *flags, "--valid", valid, "--out", tmp_path / "y")
    assert [row["offset"] for row in read_lines(tmp_path / "y" / "valid.jsonl")] == [9.1, 12]


def test_a_manifest_with_several_splits_is_refused_with_the_way_to_choose(tmp_path):
    rows = [x | {"split": ["train", "test"][n % 2]} for n, x in enumerate(clips(tmp_path, 10))]
    with pytest.raises(UserError, match="splits test, train.*--split NAME"):
        used("--train", write_lines(tmp_path / "x.jsonl", rows), "--out", tmp_path / "a")
    rows = [row | {"split": f"train-{n % 2}"} for n, row in enumerate(rows)]
    used("--train", write_lines(tmp_path / "y.jsonl", rows), "--out", tmp_path / "b")


def test_decoding_says_how_many_rows_were_trained_on(parent, tmp_path, capsys):
    rows, out, learnt, _ = parent
    part = renamed(rows[:25], tmp_path / "copies") + clips(tmp_path, 20, 1)
    figures, said = decoded(capsys, out, write_lines(tmp_path / "part.jsonl", part))
    count = len(sounds(part) & learnt)
    assert figures["trained_on"] == count > 15 and f"trained on {count} of these 45" in said


@pytest.mark.parametrize("state", ["as it was", "grown", "best.pt"])
def test_a_runs_lm_has_its_training_rows_and_no_others(speech, tmp_path, state):
    rows, out = rows_of(speech[0]), tmp_path / "run"
    train(
        *QUICK, "--epochs", 1, "--train", write_lines(tmp_path / "x.jsonl", rows[:40]), "--out", out
    )
    held = {row["text"] for row in read_lines(out / "valid.jsonl")}
    rows = read_lines(write_lines(tmp_path / "x.jsonl", rows[: 60 if state == "grown" else 40]))
    (tmp_path / "text").write_text("\n".join(r["text"] for r in rows if r["text"] not in held))
    for name, path in ("a", out / state if ".pt" in state else out), ("b", tmp_path / "text"):
        lm.main(["train", str(path), str(tmp_path / name)])
    assert (tmp_path / "a").read_bytes() == (tmp_path / "b").read_bytes()


def test_valid_jsonl_is_never_stale_and_its_edits_are_kept(parent, tmp_path):
    out, flags = parent[1], [*QUICK, "--train", tmp_path / "x.jsonl", "--out", parent[1]]
    written = (out / "valid.jsonl").read_text()
    (out / "valid.jsonl").write_text(edited := written.replace('"text": "', '"text": "um '))
    for epochs in 2, 3:
        train(*flags, "--epochs", epochs)
    assert [path.read_text() for path in sorted(out.glob("valid*"))] == [edited, written]
    new = clips(tmp_path, 4, 1)
    train(*flags, "--epochs", 4, "--valid", write_lines(tmp_path / "v.jsonl", new))
    assert read_lines(out / "valid.jsonl") == new


def test_a_part_of_a_file_that_trained_whole_is_not_scored(parent, tmp_path, capsys):
    rows, out, _, _ = parent
    parts = [row | {"offset": 0.05, "duration": 0.3} for row in rows]
    assert decoded(capsys, out, write_lines(tmp_path / "parts.jsonl", parts))[0]["trained_on"] == 54


def test_an_unrelated_corpus_may_number_its_speakers_alike(parent, tmp_path):
    other = [row | {"speaker": f"0-{n % 20}"} for n, row in enumerate(clips(tmp_path, 40, 1))]
    flags = ["--train", write_lines(tmp_path / "y.jsonl", other), "--init", parent[1]]
    learnt, scored = used(*flags, "--out", tmp_path / "y")
    assert learnt | scored == sounds(other)


def test_new_rows_validate_after_a_parent_that_scored_trained_ones(tmp_path):
    x = write_lines(tmp_path / "x.jsonl", clips(tmp_path, 20))
    used("--train", x, "--valid", x, "--out", tmp_path / "x")
    y = write_lines(tmp_path / "y.jsonl", new := clips(tmp_path, 20, 1))
    assert used("--train", x, y, "--init", tmp_path / "x", "--out", tmp_path / "y")[1] < sounds(new)


def test_a_runs_valid_jsonl_is_not_rewritten_while_it_trains(parent, tmp_path):
    out = parent[1]
    with pytest.raises(UserError, match="also an input"):
        used(
            "--resume-from", out, "--out", out, "--train", tmp_path / "x.jsonl", out / "valid.jsonl"
        )


def fingerprints(paths):
    return np.stack([fingerprint(manifest.Row("", 1, str(x)), audio.read(x)) for x in paths])


def test_a_loud_beep_before_every_row_does_not_make_them_one(speech, tmp_path):
    paths = [tmp_path / f"{number}.wav" for number in range(40)]
    for path, row in zip(paths, rows_of(speech[0]), strict=False):
        quiet = 0.05 * np.resize(audio.read(row["audio_filepath"]), 16000)
        soundfile.write(path, np.append(tone(seconds=0.25), quiet), 16000)
    known = FingerprintSet(fingerprints(paths))
    assert [known.matches(each).tolist() for each in fingerprints(paths)] == [
        [n] for n in range(40)
    ]


@pytest.mark.parametrize("name", ["an4/test.jsonl", "librispeech/dev-clean-2.jsonl"])
def test_real_speech_is_known_through_codecs_and_other_speech_is_not(real, name, tmp_path):
    paths = [row["audio_filepath"] for row in rows_of(real(name))[:130]]
    known = FingerprintSet(fingerprints(paths))
    assert [known.matches(each).tolist() for each in fingerprints(paths)] == [
        [n] for n in range(130)
    ]
    for number, path in enumerate(paths[:6]):
        wave = audio.read(path)
        soundfile.write(tmp_path / "48k.wav", audio.resample(0.3 * wave, 1, 3), 48000)
        copies = [
            tmp_path / "48k.wav",
            encode(tmp_path / "a.mp3", wave, 16000, "libmp3lame", "mp3"),
        ]
        copies.append(encode(tmp_path / "a.m4a", wave, 16000, "aac", "mp4"))
        full = audio.resample(wave, 1, 3)  # these keep their codec's delay
        for codec, kind in ("aac", "adts"), ("ac3", "ac3"), ("mp2", "mp2"):
            copies.append(encode(tmp_path / f"a.{codec}", full, 48000, codec, kind))
        copies.append(encode(tmp_path / "b.aac", wave, 16000, "aac", "adts"))
        assert [known.matches(each).tolist() for each in fingerprints(copies)] == [[number]] * 7
        assert all(fingerprints([path])[0] in FingerprintSet(x[None]) for x in fingerprints(copies))


STORED = [69, 1389475166, -1, 1812745602, -140293256, 1374105499]


def test_a_fingerprint_never_changes_as_checkpoints_keep_them():
    assert fingerprints([ROOT / "tests" / "kept" / "1" / "speech.flac"]).tolist() == [STORED * 2]
