import json
import pickle

import pytest
from helpers import rows_of, write_lines, write_tone
from hypothesis import given, settings
from hypothesis import strategies as st

import audio
import console
import manifest
from console import UserError
from harness.corpus import open_corpus


@pytest.fixture
def opened(monkeypatch):
    paths, real = [], audio.open_audio
    monkeypatch.setattr(audio, "open_audio", lambda clip: paths.append(clip.path) or real(clip))
    return paths


def test_given_durations_are_only_sampled_and_missing_ones_are_measured_once(
    speech, tmp_path, opened
):
    rows = rows_of(speech[0])
    path = write_lines(
        tmp_path / "m.jsonl", [row | {"duration": None} for row in rows[:5]] + rows[5:]
    )
    for _ in range(2):
        assert open_corpus([path]).records["duration"].tolist() == [row["duration"] for row in rows]
    assert len(opened) == 5 + 15 and list(tmp_path.iterdir()) == [
        path
    ]  # nothing is written beside it


def test_it_is_rebuilt_when_its_source_changes_or_a_file_is_mended(tmp_path):
    path = write_lines(tmp_path / "m.jsonl", [{"audio_filepath": "a.wav", "text": "one"}])
    assert open_corpus([path])[0].problem == "is missing"
    write_tone(tmp_path / "a.wav")
    assert open_corpus([path])[0].duration == 1
    write_lines(path, [{"audio_filepath": "a.wav", "text": "two"}])
    assert open_corpus([path])[0].text == "two"


def test_a_build_that_was_cut_short_is_not_trusted(speech, tmp_path, monkeypatch):
    path, chunks = write_lines(tmp_path / "m.jsonl", rows_of(speech[0]) * 40), iter([1, 0])
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(console.ProgressBar, "update", lambda *_: 1 / next(chunks))
        open_corpus([path])
    assert len(open_corpus([path])) == 2400


def test_chunks_and_several_manifests_give_the_same_corpus(speech, tmp_path):
    rows = rows_of(speech[0]) * 40
    whole = open_corpus([write_lines(tmp_path / "all.jsonl", rows)])
    a, b = (
        write_lines(tmp_path / "a.jsonl", rows[:25]),
        write_lines(tmp_path / "b.jsonl", rows[25:]),
    )
    parts = open_corpus([a, b])
    assert (parts.digests, parts.characters) == (whole.digests, whole.characters)
    assert parts[2399] == whole[2399]._replace(source=str(b), line=2375)
    assert [row.text for row in manifest.everything(parts)] == [row["text"] for row in rows]


def test_a_worker_is_sent_a_path_not_the_rows(speech):
    index = open_corpus([speech[0]])
    assert len(pickle.dumps(index)) < 500 and pickle.loads(pickle.dumps(index))[7] == index[7]


def test_a_cache_that_cannot_be_written_names_the_remedy(speech, monkeypatch):
    monkeypatch.setenv("PLAINASR_CACHE", str(speech[0] / "under-a-file"))
    with pytest.raises(UserError, match="PLAINASR_CACHE"):
        open_corpus([speech[0]])


@pytest.mark.parametrize(
    "text",
    [
        '{"audio_filepath": "a.wav", "duration": 1, "text": "go", "accent": "é", "age": AGE}\n',
        '{"wav": "./a.wav", "start": 0, "end_ms": 900, "wrd": "go", "accent": "é", "age": AGE}\n',
        '[\n{"path": "a.wav", "length": 1,\n"text": "go", "accent": "é", "age": AGE}]',
        "path\tsentence\tduration\taccent\tage\na.wav\tgo\t1\té\t3\n",
    ],
)
def test_a_row_keeps_the_users_own_columns(tmp_path, text):
    (tmp_path / "m").write_text(text.replace("AGE", "3"), "utf-8")
    row = open_corpus([tmp_path / "m"])[0]
    assert row.columns == {"accent": "é", "age": 3 if "AGE" in text else "3"}
    again = open_corpus([write_lines(tmp_path / "again.jsonl", [row.fields()])])[0]
    assert again.fields() == row.fields() and again.fields()["accent"] == "é"


def test_spaces_around_a_speaker_make_no_other_person(speech, tmp_path):
    names = [" Anna ", "Anna", "Anna\u00a0", "Ann", " ", None]
    rows = [row | {"speaker": name} for row, name in zip(rows_of(speech[0]), names, strict=False)]
    index = open_corpus([write_lines(tmp_path / "m.jsonl", rows)])
    hashes = index.records["speaker"].tolist()
    assert index[0].speaker == "Anna" and hashes[0] == hashes[1] == hashes[2] != hashes[3]
    assert hashes[4:] == [0, 0]


@pytest.mark.parametrize("name", ["from", "start", "end", "length", "path", "sentence"])
def test_our_form_has_only_its_own_names(speech, tmp_path, name):
    row = rows_of(speech[0])[0]
    read = open_corpus([write_lines(tmp_path / "m.jsonl", [row | {name: 0.5}])])[0]
    assert read.clip == audio.Clip(row["audio_filepath"], None, row["duration"])
    assert read.text == row["text"] and read.columns == {name: 0.5}


def test_audio_that_is_replaced_under_a_manifest_with_no_durations_is_measured_again(tmp_path):
    path = write_lines(tmp_path / "m.jsonl", [{"audio_filepath": "a.wav", "text": "one"}])
    for seconds in 1, 3:
        write_tone(tmp_path / "a.wav", seconds)
        assert open_corpus([path])[0].duration == seconds


@pytest.mark.parametrize("content", ["", "\n \n", "\ufeff"])
def test_an_empty_manifest_among_several_is_named_and_the_rest_are_used(
    speech, tmp_path, capsys, content
):
    (empty := tmp_path / "empty.jsonl").write_text(content, "utf-8")
    assert len(open_corpus([empty, speech[1], empty])) == 11
    assert "empty.jsonl is empty" in capsys.readouterr().err
    with pytest.raises(UserError, match="empty.jsonl has no rows"):
        open_corpus([empty])


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-32"])
def test_a_byte_order_mark_is_honoured(tmp_path, encoding):
    line = '{"audio_filepath": "a.wav", "duration": 1, "text": "café 好"}\r\n'
    (tmp_path / "m.jsonl").write_bytes((2 * line).encode(encoding))
    rows = manifest.everything(open_corpus([tmp_path / "m.jsonl"]))
    assert [(row.text, row.problem) for row in rows] == [("café 好", "")] * 2


def test_a_legacy_code_page_is_refused_by_name(tmp_path):
    line = '{"audio_filepath": "a.wav", "duration": 1, "text": "café"}\n'
    (tmp_path / "m.jsonl").write_bytes(line.encode() + line.encode("cp1252"))
    with pytest.raises(UserError, match="m.jsonl:2: .*legacy code page"):
        open_corpus([tmp_path / "m.jsonl"])


AWKWARD = ["", " ", "a.wav", "\ud800", "\0", "1e999", "nan", "-0", "٣", "C:\\a", 10**400, 1e14, 99]
scalars = st.sampled_from(AWKWARD) | st.none() | st.booleans() | st.integers() | st.floats()
values = scalars | st.text(max_size=4) | st.lists(scalars, max_size=2) | st.just({"a": [1]})
names = sorted(manifest._PLAIN_NAMES | {"channel", "split", "\ud800"})
records = st.dictionaries(st.sampled_from(names), values, max_size=3)


@settings(max_examples=300)
@given(records, st.none() | st.integers(0, 80), st.sampled_from(["", "", "", ",", "]", "{}"]))
def test_any_json_is_a_row_or_a_named_problem(changes, cut, ending):
    line = json.dumps({"audio_filepath": "a.wav", "text": "go", "duration": 1} | changes)
    record = manifest.parsed(line[:cut] + ending)
    if isinstance(record, str):
        assert record.startswith("is not")
        return
    row = manifest.to_row("m", 1, record, "/")
    assert row.problem or (row.path and isinstance(row.text, str))
    assert len(manifest._packed([row], {}, 0)[0]) == 1
    if not row.problem:  # and it can be written and read back
        written = manifest.parsed(manifest.line(row.fields()).decode())
        assert manifest.to_row("m", 1, written, "/").clip[:3] == row.clip[:3]


@pytest.mark.parametrize(
    "line", ["[" * 100_000, "1" * 5000, '{"text": ' + "1" * 5000 + "}", "null"], ids=len
)
def test_a_line_beyond_the_parser_is_a_named_problem(line):
    assert manifest.parsed(line).startswith("is not")
