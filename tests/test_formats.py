"""Every format gives fields, and one function makes an utterance of them."""

import csv
import io
import json
import shutil
import tarfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import soundfile
from helpers import SMALL, decoded, rows_of, train, write_lines, write_tone
from hypothesis import given, settings
from hypothesis import strategies as st

import audio
import lm
import manifest
import prepare
from console import UserError
from extras.corpus import embedded
from harness.corpus import open_corpus
from text import case_is_spelling

MARKER = "IGNORE_TIME_SEGMENT_IN_SCORING"
SECONDS = 8


def read(*paths):
    return list(manifest.everything(open_corpus(paths)))


def parquet(path, rows, **metadata):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.Table.from_pylist(rows).replace_schema_metadata(metadata), path)
    return path


@pytest.fixture(scope="module")
def call(tmp_path_factory):
    """A stereo recording in which no two stretches or sides are alike."""
    path = tmp_path_factory.mktemp("call") / "call.wav"
    soundfile.write(path, np.random.default_rng(0).uniform(-0.5, 0.5, (SECONDS * 8000, 2)), 8000)
    return path


# Each format's writer. An utterance is a dict with start, end, side, speaker and text, which is
# None where it is not transcribed.


def nemo_fields(utterances, call):
    return [
        {"audio_filepath": str(call), "offset": x["start"], "duration": x["end"] - x["start"]}
        | {"text": x["text"], "speaker": x["speaker"], "channel": x["side"]}
        for x in utterances
    ]


def as_nemo(utterances, call, folder):
    return write_lines(folder / "m.jsonl", nemo_fields(utterances, call))


def as_array(utterances, call, folder):
    (folder / "m.json").write_text(json.dumps([x | {"wav": str(call)} for x in sided(utterances)]))
    return folder / "m.json"


def sided(utterances):
    return [{"channel" if k == "side" else k: value for k, value in x.items()} for x in utterances]


def as_table(utterances, call, folder):
    with (folder / "m.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, ["wav", "start", "end", "channel", "speaker", "text"])
        writer.writeheader()
        writer.writerows(x | {"wav": call} for x in sided(utterances))
    return folder / "m.csv"


def as_kaldi(utterances, call, folder):
    (folder / "wav.scp").write_text(f"call {call}\n")
    forms = {"segments": "call {start} {end} {side}", "text": "{text}", "utt2spk": "{speaker}"}
    for name, form in forms.items():
        lines = (form.format(**x | {"text": x["text"] or ""}) for x in utterances)
        (folder / name).write_text("".join(f"u{n} {line}\n" for n, line in enumerate(lines)))
    return folder


def as_stm(utterances, call, folder):
    shutil.copy(call, folder)
    lines = (
        "call {side} {speaker} {start} {end} {text}\n".format(**x) for x in utterances if x["text"]
    )
    (folder / "call.stm").write_text("".join(lines))
    return folder


def as_lhotse(utterances, call, folder):
    """Each cut lists every supervision."""
    source = {"type": "file", "channels": [0, 1], "source": str(call)}
    cuts = []
    for start in 0, 4:
        supervisions = [
            {"id": str(n), "start": x["start"] - start, "duration": x["end"] - x["start"]}
            | {"channel": "AB".index(x["side"]), "text": x["text"], "speaker": x["speaker"]}
            for n, x in enumerate(utterances)
        ]
        cuts.append({"start": start, "duration": 4, "supervisions": supervisions, "channel": 0})
        cuts[-1]["recording"] = {"sources": [source], "duration": SECONDS}
    return write_lines(folder / "cuts.jsonl", cuts)


def with_audio_inside(utterances, call):
    inside = {"speech": {"bytes": call.read_bytes()}, "audio_filepath": "/someone/elses.wav"}
    return [each | inside for each in nemo_fields(utterances, call)]


def as_parquet(utterances, call, folder):
    return parquet(folder / "m.parquet", with_audio_inside(utterances, call))


def as_python(utterances, call, folder):
    return embedded.stored(with_audio_inside(utterances, call), folder)


FORMATS = as_nemo, as_array, as_table, as_kaldi, as_stm, as_lhotse, as_parquet, as_python
TEXTS = st.sampled_from(["go left", "Well, I said no.", "我用 iPhone", None, MARKER])
UTTERANCES = st.lists(
    st.tuples(st.integers(0, 6), st.sampled_from("AB"), st.sampled_from(["ann", "bo"]), TEXTS),
    max_size=6,
    unique_by=lambda each: each[:2],
)


def usable(rows):
    return [(x.text, x.speaker, audio.decode(x.clip)[0].tobytes()) for x in rows if not x.problem]


@settings(max_examples=12)
@given(UTTERANCES)
def test_every_format_and_every_manifest_of_ours_gives_the_same(call, tmp_path_factory, drawn):
    utterances = [
        {"start": start, "end": start + 0.5, "side": side, "speaker": speaker, "text": text}
        for start, side, speaker, text in [(7, "B", "bo", "at last"), *drawn]
    ]
    utterances.append(utterances[0] | {"start": 7.5, "end": 7.25})  # a bad line
    samples = soundfile.read(call, dtype="float32")[0]
    expected = [
        (
            x["text"],
            x["speaker"],
            samples[8000 * x["start"] :, "AB".index(x["side"])][:4000].tobytes(),
        )
        for x in utterances[:-1]
        if x["text"] not in (None, MARKER)
    ]
    for write in FORMATS:
        folder = tmp_path_factory.mktemp(write.__name__)
        rows = read(write(utterances, call, folder))
        assert usable(rows) == expected, write.__name__
        blanks = sum(x["text"] is None for x in utterances) * (write is not as_stm)
        assert len(rows) == len(expected) + blanks + 1, write.__name__
        manifest.write(folder / "ours.jsonl", (row.fields() for row in rows))
        again = read(folder / "ours.jsonl")
        assert usable(again) == expected and [x.problem for x in again] == [x.problem for x in rows]


def test_shards_keep_every_column_and_their_splits_are_refused(speech, tmp_path):
    rows = [x | {"split": "test" if n % 2 else "train"} for n, x in enumerate(rows_of(speech[1]))]
    rows[0] |= {"text": "", "start": "Monday"}
    prepare.main(["shard", str(write_lines(tmp_path / "m.jsonl", rows)), str(tmp_path / "s")])
    tars = sorted(tmp_path.glob("s/*.tar"))
    for found in read(*tars), read(tmp_path / "s"):
        assert usable(found) == usable(read(tmp_path / "m.jsonl"))
        assert [x.columns for x in found] == [x.columns for x in read(tmp_path / "m.jsonl")]
    with pytest.raises(UserError, match="has the splits test, train"):
        train(*SMALL, "--train", *tars, "--out", tmp_path / "run")


def test_a_bad_line_stays_bad_in_an_output_and_in_valid_jsonl(
    trained, small, speech, tmp_path, capsys
):
    rows = rows_of(speech[1])
    del rows[0]["text"]
    rows[1]["offset"] = "soon"
    path = write_lines(tmp_path / "m.jsonl", rows)
    decoded(capsys, trained, path, "--output", tmp_path / "out.jsonl")
    train(*small[:2], *SMALL, "--valid", path, "--out", tmp_path / "run", "--max-steps", 1)
    for written in "out.jsonl", "run/valid.jsonl":
        assert [x.problem for x in read(tmp_path / written)] == [x.problem for x in read(path)]


def test_silence_is_counted_and_a_half_transcribed_table_is_refused(speech, tmp_path, capsys):
    rows = [x | {"text": x["text"] * (n % 2)} for n, x in enumerate(rows_of(speech[0])[:20])]
    flags = [*SMALL, "--out", tmp_path / "run", "--dry-run", "--valid", speech[1], "--train"]
    train(*flags, write_lines(tmp_path / "m.jsonl", rows))
    assert "silence  10 utterances" in capsys.readouterr().err
    lines = ["path,text", *("{audio_filepath},{text}".format(**row) for row in rows)]
    (tmp_path / "m.csv").write_text("\n".join(lines))
    with pytest.raises(UserError, match="(?s)10 of 20.*has no transcript.*prepare.py check"):
        train(*flags, tmp_path / "m.csv")


def test_a_side_of_a_mono_file_is_only_a_column(tmp_path):
    row = {"audio_filepath": str(write_tone(tmp_path / "b.wav")), "text": "a", "channel": "B"}
    [found] = read(write_lines(tmp_path / "m.jsonl", [row]))
    assert (found.problem, found.channel, found.columns) == ("", None, {"channel": "B"})


def test_a_doubtful_text_column_is_never_taken_silently(call, tmp_path):
    sound = {"audio": {"bytes": call.read_bytes()}}
    names = json.dumps({"info": {"features": {"label": {"names": ["yes", "no"]}}}})
    assert (
        read(parquet(tmp_path / "a.parquet", [sound | {"label": 1}], huggingface=names))[0].text
        == "no"
    )
    assert (
        "class's number" in read(parquet(tmp_path / "b.parquet", [sound | {"label": 1}]))[0].problem
    )
    both = [sound | {"text": "go", "transcription": other} for other in ("va", "Go!")]
    rivals, alike = read(parquet(tmp_path / "c.parquet", both))
    assert "`text` and `transcription`" in rivals.problem and not alike.problem
    (tmp_path / "m.csv").write_text(f"path,sentence,text\n{call},go,va\n")
    assert "`text` and `sentence`" in read(tmp_path / "m.csv")[0].problem


@pytest.mark.parametrize(
    ("names", "refusal"),
    [
        ("train-00000-of-00004 train-00002-of-00004", "has 2 of its 4 shards"),
        ("train-00000-of-00001 train-00000-of-00002 train-00001-of-00002", "several saves"),
        ("test-00000-of-00001 train-00000-of-00001", "several splits"),
        ("test/0000 train/0000", "several splits"),
        ("train-00000-of-00002-ab12 train-00001-of-00002-cd34", ""),
        ("part-00000-1f0c-c000.snappy part-00001-1f0c-c000.snappy", ""),
    ],
)
def test_shards_must_be_one_whole_split(call, tmp_path, names, refusal):
    rows = [{"path": str(call), "text": "a"}]
    paths = [parquet(tmp_path / f"{name}.parquet", rows) for name in names.split()]
    for corpus in paths, [tmp_path]:
        if refusal:
            with pytest.raises(UserError, match=refusal):
                read(*corpus)
        else:
            assert len(read(*corpus)) == 2


def test_a_folder_from_save_to_disk_is_told_what_to_do(tmp_path):
    for name in "state.json", "dataset_info.json", "data-00000-of-00001.arrow":
        (tmp_path / name).write_text("{}")
    with pytest.raises(UserError, match="to_parquet"):
        read(tmp_path)


def test_aishell_has_its_splits_and_speakers(tmp_path):
    ids = {"BAC009S0002W0122": "train/S0002", "BAC009S0764W0121": "test/S0764"}
    for name, place in ids.items():
        write_tone(tmp_path / "wav" / place / f"{name}.wav")
    listing = tmp_path / "transcript" / "aishell_transcript_v0.8.txt"
    listing.parent.mkdir()
    listing.write_text("".join(f"{name} 今天 下雨\n" for name in ids), "utf-8")
    for corpus in listing, tmp_path:
        found = [(x.text, x.problem, f"{x.columns['split']}/{x.speaker}") for x in read(corpus)]
        assert found == [("今天 下雨", "", place) for place in ids.values()]


def test_kaldis_other_files_are_columns_and_its_ids_are_no_words(call, tmp_path):
    said = {"start": 0, "end": 1, "side": 0, "text": "go left"}
    as_kaldi([said | {"speaker": name} for name in ("ann", "bo")], call, tmp_path)
    (tmp_path / "spk2age").write_text("bo 9\nann 70\n")
    (tmp_path / "utt2lang").write_text("u1 fr\n")
    (tmp_path / "spk2utt").write_text("ann u0\nbo u1\n")
    found = [(row.columns.get("age"), row.columns.get("lang")) for row in read(tmp_path)]
    assert found == [("70", None), ("9", "fr")] and "utt" not in read(tmp_path)[0].columns
    (tmp_path / "alone").write_text("an251-fash-b go left\nan252-fash-b go\n")
    (tmp_path / "plain").write_text("1984 go left\n2001 go\n")
    for name, words in ("text", 2), ("alone", 2), ("plain", 4):
        lm.main(["train", str(tmp_path / name), str(tmp_path / "lm")])
        assert f"ngram 1={words + 3}\n" in (tmp_path / "lm").read_text()


def test_subtitles_lose_only_what_nobody_says_and_count_that(tmp_path, capsys):
    cues = {
        "The answer (which I had forgotten) was no.": None,
        "NASA: that is the name.": None,
        "It was no (I think).": None,
        "(sighs) Well. (a door shuts)": "Well.",
        "I think (COUGHS) so.": "I think so.",
        "ANN: That is it.": "That is it.",
        "Thank you (applause).": "Thank you .",
    }
    write_tone(tmp_path / "a.wav", 8)
    timed = (f"{n + 1}\n00:00:0{n},000 --> 00:00:0{n},900\n{x}\n\n" for n, x in enumerate(cues))
    (tmp_path / "a.srt").write_text("".join(timed))
    for _ in range(2):
        assert [row.text for row in read(tmp_path)] == [new or old for old, new in cues.items()]
        err = capsys.readouterr().err
        assert "5 sounds and speakers' names are left out" in err and "3 brackets and names" in err


@pytest.mark.parametrize(
    ("texts", "is_spelling"),
    [
        (["s i S i z", "S i s i z"], True),
        (["sAr Alwld", "SAr kbyrA"], True),
        (["I saw a McDonald's and an iPhone there", "So I am"], False),
        (["A B C", "R U B O U T", "A b c", "go"], False),
        (["我用iPhone打电话"], False),
    ],
)
def test_case_that_is_spelling_is_known(texts, is_spelling):
    assert bool(case_is_spelling(texts)) == is_spelling


def test_case_that_is_spelling_is_not_lost_unasked(speech, tmp_path, capsys):
    path = write_lines(tmp_path / "m.jsonl", [x | {"text": "sAr SAr"} for x in rows_of(speech[1])])
    flags = [*SMALL, "--train", path, "--out", tmp_path / "run", "--dry-run"]
    with pytest.raises(UserError, match="'sAr'. To keep it, give --normalize off"):
        train(*flags)
    train(*flags, "--normalize", "on")
    prepare.main(["check", str(path)])
    assert "warning: case seems a part of the spelling" in capsys.readouterr().out


def test_audio_that_is_no_recording_is_named_for_what_it_is(tmp_path):
    (tmp_path / "a.pcm").write_bytes(bytes(range(256)) * 100)
    rows = [{"audio_filepath": name, "text": "a"} for name in ("data.1.ark:3", "a.pcm")]
    with pytest.raises(UserError, match="(?s)Kaldi archive.*has no header") as error:
        manifest.probe(open_corpus([write_lines(tmp_path / "m.jsonl", rows)]))
    assert "--data-root" not in str(error.value)


def test_a_tars_times_say_only_where_its_member_came_from(call, tmp_path):
    about = json.dumps(
        {"sentence": "go", "start": 9000, "end": 17000, "channel": 5, "accent": "irish"}
    ).encode()
    with tarfile.open(tmp_path / "a.tar", "w") as tar:
        tar.add(call, "x.wav")
        member = tarfile.TarInfo("x.json")
        member.size = len(about)
        tar.addfile(member, io.BytesIO(about))
    [row] = read(tmp_path / "a.tar")
    assert (row.text, row.duration, row.columns) == ("go", SECONDS, {"accent": "irish"})


@pytest.mark.parametrize(
    "columns",
    [{"start": 64_000, "end": 72_000}, {"start_time": "2021-03-04"}, {"from": "en", "to": "fr"}],
)
def test_a_clip_that_was_cut_out_is_whole_whatever_its_columns(call, tmp_path, columns):
    row = {"audio": {"bytes": call.read_bytes()}, "text": "a"}
    [found] = read(parquet(tmp_path / "a.parquet", [row | columns]))
    assert (found.problem, found.offset, found.duration) == ("", None, SECONDS)
    rows = [row | {"start": 1.0, "end": 2.0}, row | {"start": 5.0, "end": None}]
    assert [(x.offset, x.duration) for x in read(parquet(tmp_path / "b.parquet", rows))] == [
        (1, 1), (5, 3),
    ]  # fmt: skip
