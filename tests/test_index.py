import pickle

import pytest
from helpers import rows_of, write_lines, write_tone

import audio
from console import UserError
from corpus import index as index_module
from corpus.index import open_index


@pytest.fixture
def opened(monkeypatch):
    paths, real = [], audio._opened
    monkeypatch.setattr(audio, "_opened", lambda clip: paths.append(clip.path) or real(clip))
    return paths


def test_given_durations_are_only_sampled_and_missing_ones_are_measured_once(
    speech, tmp_path, opened
):
    rows = rows_of(speech[0])
    path = write_lines(
        tmp_path / "m.jsonl", [row | {"duration": None} for row in rows[:5]] + rows[5:]
    )
    for _ in range(2):
        assert open_index([path]).records["duration"].tolist() == [row["duration"] for row in rows]
    assert len(opened) == 5 + 15 and list(tmp_path.iterdir()) == [
        path
    ]  # nothing is written beside it


def test_it_is_rebuilt_when_its_source_changes_or_a_file_is_mended(tmp_path):
    path = write_lines(tmp_path / "m.jsonl", [{"audio_filepath": "a.wav", "text": "one"}])
    assert open_index([path])[0].problem == "is missing"
    write_tone(tmp_path / "a.wav")
    assert open_index([path])[0].duration == 1
    write_lines(path, [{"audio_filepath": "a.wav", "text": "two"}])
    assert open_index([path])[0].text == "two"


def test_a_build_that_was_cut_short_is_not_trusted(speech, tmp_path, monkeypatch):
    path, chunks = write_lines(tmp_path / "m.jsonl", rows_of(speech[0])), iter(range(3))
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(index_module, "_CHUNK_ROWS", 10)
        real = index_module._count_characters
        patch.setattr(
            index_module, "_count_characters", lambda text: 1 / (2 - next(chunks)) and real(text)
        )
        open_index([path])
    assert len(open_index([path])) == 60


def test_chunks_and_several_manifests_give_the_same_corpus(speech, tmp_path, monkeypatch):
    rows, whole = rows_of(speech[0]), open_index([speech[0]])
    monkeypatch.setattr(index_module, "_CHUNK_ROWS", 7)
    parts = open_index(
        [write_lines(tmp_path / "a", rows[:25]), write_lines(tmp_path / "b", rows[25:])]
    )
    assert (parts.digests, parts.characters) == (whole.digests, whole.characters)
    assert parts[59] == whole[59]._replace(source=str(tmp_path / "b"), line=35)


def test_a_worker_is_sent_a_path_not_the_rows(speech):
    index = open_index([speech[0]])
    assert len(pickle.dumps(index)) < 500 and pickle.loads(pickle.dumps(index))[7] == index[7]


def test_a_cache_that_cannot_be_written_names_the_remedy(speech, monkeypatch):
    monkeypatch.setenv("PLAINASR_CACHE", str(speech[0] / "under-a-file"))
    with pytest.raises(UserError, match="PLAINASR_CACHE"):
        open_index([speech[0]])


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
    row = open_index([tmp_path / "m"])[0]
    assert row.columns == {"accent": "é", "age": 3 if "AGE" in text else "3"}
    again = open_index([write_lines(tmp_path / "again.jsonl", [row.fields()])])[0]
    assert again.fields() == row.fields() and again.fields()["accent"] == "é"
