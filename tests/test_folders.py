"""Each toolkit's layout, from the path on the command line to the rows and their audio."""

import gzip
import io
import json
import tarfile

import numpy as np
import pytest
import soundfile
from helpers import peak_hz, tone, write_lines, write_tone
from hypothesis import given, settings
from hypothesis import strategies as st

import audio
from console import UserError
from corpus import folders, manifest, tables
from corpus.index import open_index

SAID = [("low", 1.0, 500), ("high", 1.5, 2000)]  # each text with its seconds and its tone


def rows(path, data_root=None):
    index = open_index([path], data_root)
    return [index[number] for number in range(len(index))]


def heard(path):
    assert [row.problem for row in rows(path) if row.problem] == []
    return [
        (row.text, round(row.duration, 3), round(peak_hz(audio.read(row.clip))))
        for row in rows(path)
    ]


@pytest.fixture
def folder(tmp_path):
    for name, seconds, hz in SAID:
        for place in "audio", "clips", "wavs":
            write_tone(tmp_path / place / f"{place[0]}_{name}.wav", seconds, hz)
    soundfile.write(
        tmp_path / "both.flac", np.concatenate([tone(hz, s, 44100) for _, s, hz in SAID]), 44100
    )
    return tmp_path


def cut(start, duration, text, kind="file", **more):
    source = {"type": kind, "channels": [0], "source": "both.flac"}
    said = [{"start": 0, "duration": duration, "text": text}]
    recording = {"sources": [source], "duration": 2.5, **more}
    return {
        "start": start,
        "duration": duration,
        "channel": 0,
        "supervisions": said,
        "recording": recording,
    }


MANIFESTS = {
    "deepspeech": "wav_filename,wav_filesize,transcript\n"
    "audio/a_low.wav,9,low\naudio/a_high.wav,9,high",
    "windows paths": "file_name,transcription\naudio\\a_low.wav,low\n.\\audio\\a_high.wav,high",
    "common voice": "client_id\tpath\tsentence\nx\tc_low.wav\tlow\ny\tc_high.wav\thigh",
    "lj speech": "w_low|l0w|low\nw_high|high",
    "lj speech, saved by a spreadsheet": "w_low;l0w;low;\nw_high;high;high;",
    "no header": "audio/a_low.wav\tlow\naudio/a_high.wav\thigh",
    "wenet": '{"key": "a", "wav": "audio/a_low.wav", "txt": "low"}\n'
    '{"key": "b", "wav": "audio/a_high.wav", "txt": "high"}',
    "openslr": "a_low\tlow\na_high\thigh",
    "speechbrain samples": "ID,duration,wav,start,stop,wrd\n"
    "a,1.0,$data_root/both.flac,0,44100,low\nb,1.5,$data_root/both.flac,44100,110250,high",
    "speechbrain json": json.dumps(
        {
            "a": {"wav": "{data_root}/audio/a_low.wav", "length": 1, "words": "low"},
            "b": {
                "wav": {"file": "{data_root}/both.flac", "start": 44100, "stop": 110250},
                "words": "high",
            },
        }
    ),
    "nemo offsets": '{"audio_filepath": "both.flac", "offset": 0, "duration": 1, "text": "low"}\n'
    '{"audio_filepath": "both.flac", "offset": 1, "text": "high"}',
    "decimal commas": "File;Start;End;Text\nboth.flac;0;1,0;low\nboth.flac;1;2,5;high",
    "clock times": "both.flac\t0:00\t00:00:01.000\tlow\nboth.flac\t0:01\t0:02.5\thigh",
    "onset and offset": "file,onset,offset,label,transcript_text\n"
    "both.flac,0,1,x,low\nboth.flac,1,2.5,x,high",
    "milliseconds": "file,start_ms,end_ms,text\nboth.flac,0,1000,low\nboth.flac,1000,2500,high",
    "elan": "Begin Time - ss.msec\tEnd Time - ss.msec\tAnnotation\tFile\n"
    "0\t1\tlow\tboth.flac\n1\t2.5\thigh\tboth.flac",
    "lhotse": "\n".join(map(json.dumps, [cut(0, 1, "low"), cut(1, 1.5, "high")])),
}


@pytest.mark.parametrize("name", MANIFESTS)
def test_manifests_are_recognised_by_content(folder, name):
    (folder / "manifest").write_bytes(gzip.compress(MANIFESTS[name].encode()))
    assert heard(folder / "manifest") == SAID


@pytest.mark.parametrize("segments", [False, True])
def test_kaldi(folder, segments):
    (folder / "text").write_text("b high\na\tlow\n")
    (folder / "wav.scp").write_text(
        "r both.flac\n" if segments else "a audio/a_low.wav\nb audio/a_high.wav\n"
    )
    (folder / "utt2spk").write_text("a one\nb two\n")
    if segments:
        (folder / "segments").write_text("a r 0 1.0\nb r 1.0 -1\n")
    assert heard(folder) == SAID and [row.speaker for row in rows(folder)] == ["one", "two"]


@pytest.mark.parametrize(
    "line", ["{path}|{speaker}|{text}", "{path}|{text}|{speaker}", "{path}\t{speaker}\t{text}"]
)
def test_a_speaker_beside_the_text(folder, line):
    said = [("audio/a_low.wav", "p1", "a low one"), ("audio/a_high.wav", "p2", "high")]
    lines = (line.format(path=path, speaker=speaker, text=text) for path, speaker, text in said)
    (folder / "m").write_text("\n".join(lines))
    assert [(row.speaker, row.text) for row in rows(folder / "m")] == [each[1:] for each in said]


def test_fairseq(folder):
    (folder / "m.tsv").write_text(f"{folder / 'audio'}\na_low.wav\t16000\na_high.wav\t24000\n")
    (folder / "m.wrd").write_text("low\nhigh\n")
    assert heard(folder / "m.tsv") == SAID
    (folder / "m.wrd").write_text("low\n")
    with pytest.raises(UserError, match="lists 2 files"):
        rows(folder / "m.tsv")


def test_times_with_thousands_and_times_left_out(folder):
    (folder / "m").write_text("file;start;end;text\na.wav;1.200,5;1,202.5;a\na.wav;;2;b")
    first, second = rows(folder / "m")
    assert (first.offset, first.duration) == (1200.5, 2) and "no start" in second.problem


@pytest.mark.parametrize(
    "names",
    [
        ("manifest_train.json", "manifest_test.json"),
        ("train.tar", "test.tar"),
        ("TRAIN.tar", "Test.tar"),
        ("train-clean-5.jsonl", "dev-clean-2.jsonl"),
    ],
)
def test_splits_are_never_merged(folder, names):
    if "clean" in names[0]:  # as after a download, the audio could also be found by a walk
        (folder / "both.txt").write_text("words")
    for name in names:
        (folder / name).touch()
    with pytest.raises(UserError, match="Give the one that you mean"):
        rows(folder)


def test_times_under_unknown_names_are_noticed(folder, capsys):
    (folder / "m").write_text("file,t0,t1,text\n" + "".join(f"both.flac,0,1,{t}\n" for t in "abc"))
    rows(folder / "m")
    assert "several transcripts" in capsys.readouterr().err


def test_audio_that_is_unpacked_late_is_found(folder):
    (folder / "metadata.csv").write_text(MANIFESTS["lj speech"])
    away = (folder / "wavs").rename(folder.with_name("packed"))
    assert all(row.problem for row in rows(folder))
    away.rename(folder / "wavs")
    assert heard(folder) == SAID


def test_commands_are_never_run_and_unmatched_lines_are_named(folder):
    (folder / "text").write_text("a low\nc lost\n")
    (folder / "wav.scp").write_text(f"a touch {folder}/sprung |\nb audio/a_high.wav\n")
    command, no_text, no_audio = (row.problem for row in rows(folder))
    assert "never run" in command and "no transcript" in no_text and "no line" in no_audio
    cuts = [
        cut(0, 1, "a", "command"),
        cut(0, 1, "a", transforms=[{"name": "Speed"}]),
        {"supervisions": []},
    ]
    assert all(row.problem for row in rows(write_lines(folder / "cuts", cuts)))
    assert not (folder / "sprung").exists()


@pytest.mark.parametrize("librispeech", [False, True])
def test_audio_with_text_beside_it(tmp_path, librispeech):
    for number, (text, seconds, hz) in enumerate(SAID):
        path = write_tone(tmp_path / "19" / "7" / f"19-7-{number}.flac", seconds, hz)
        path.with_name("._" + path.name).write_bytes(b"left by a Mac")
        if not librispeech:
            path.with_suffix(".txt").write_text(text + "\r\n", "utf-16")
    if librispeech:
        path.with_name("19-7.trans.txt").write_text("19-7-0 low\n19-7-1 high\n")
    assert heard(tmp_path) == SAID
    write_tone(tmp_path / "new.wav")
    assert [row.path for row in rows(tmp_path) if row.problem] == [str(tmp_path / "new.wav")]


def write_tar(path, members):
    path.parent.mkdir(exist_ok=True, parents=True)
    with tarfile.open(path, "w") as tar:
        for name, content in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))


def sound(folder, name):
    return (folder / "audio" / f"a_{name}.wav").read_bytes()


def test_webdataset(folder):
    write_tar(
        folder / "w" / "9.tar",
        {"x" * 150 + ".wav": sound(folder, "low"), "x" * 150 + ".txt": b"low\n"},
    )
    write_tar(
        folder / "w" / "10.tar", {"b.json": b'{"text": "high"}', "b.wav": sound(folder, "high")}
    )
    assert heard(folder / "w") == SAID and heard(folder / "w" / "10.tar") == SAID[1:]
    (folder / "w" / "10.tar").write_bytes((folder / "w" / "10.tar").read_bytes()[:9000])
    assert "cut short" in rows(folder / "w")[-1].problem


def test_nemo_tarred_sets_in_shards_and_buckets(folder):
    listed = []
    for number, (text, seconds, _) in enumerate(SAID):
        listed.append(
            {
                "audio_filepath": f"_{text}.wav",
                "duration": seconds,
                "text": text,
                "shard_id": number,
            }
        )
        for place in folder / "set", folder / "buckets" / f"bucket{number + 1}":
            write_tar(place / f"audio_{number}.tar", {f"_{text}.wav": sound(folder, text)})
        write_lines(place / "tarred_audio_manifest.json", listed[-1:])
        (folder / "set" / "sharded_manifests").mkdir(exist_ok=True)
        write_lines(folder / "set" / "sharded_manifests" / f"manifest_{number}.json", listed[-1:])
    assert (
        heard(folder / "buckets")
        == heard(folder / "set")
        == heard(folder / "set" / "sharded_manifests")
        == SAID
    )
    assert heard(folder / "set" / "sharded_manifests" / "manifest_1.json") == SAID[1:]
    whole = write_lines(folder / "set" / "tarred_audio_manifest.json", listed)
    assert heard(whole) == SAID
    (folder / "set" / "audio_1.tar").unlink()
    assert "0 tar members called _high.wav" in rows(whole)[1].problem


def test_more_tars_than_a_process_may_keep_open(folder):
    resource = pytest.importorskip("resource")
    for number in range(300):
        write_tar(folder / "w" / f"{number}.tar", {"a.wav": sound(folder, "low"), "a.txt": b"low"})
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, limits[1]))
    try:
        assert heard(folder / "w") == SAID[:1] * 300
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_mistaken_paths_say_what_to_give(folder):
    for name in "train.tsv", "test.tsv":
        (folder / name).write_text(MANIFESTS["common voice"])
    (folder / "empty").write_text("path,text\n")
    (folder / "sheet").write_bytes(b"PK\3\4")
    for name, message in [
        ("", "several manifests: test.tsv, train.tsv"),
        ("trian.tsv", "Did you mean train.tsv"),
        ("both.flac", "is audio"),
        ("empty", "no rows"),
        ("sheet", "Save it as CSV"),
    ]:
        with pytest.raises(UserError, match=message):
            open_index([folder / name])


values = st.recursive(
    st.none() | st.booleans() | st.floats() | st.integers() | st.text(st.characters(), max_size=5),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(st.sampled_from(["file", "start", "stop"]), inner)
    ),
    max_leaves=3,
)
names = st.sampled_from(
    "audio_filepath text duration offset end speaker byte_offset byte_size supervisions".split()
)


@given(st.lists(st.dictionaries(names, values, max_size=3), max_size=4))
def test_any_values_make_a_row_or_a_named_problem(tmp_path_factory, changes):
    good = {"audio_filepath": "a.wav", "text": "a", "duration": 1}
    path = write_lines(
        tmp_path_factory.mktemp("any") / "m", [good] + [good | change for change in changes]
    )
    found = rows(path)
    assert [row.line for row in found] == list(range(1, len(changes) + 2))
    assert all(row.problem or row.duration > 0 for row in found)


@given(
    st.dictionaries(
        names,
        values | st.sampled_from(["2", " a", "a\\b", "/a", "$data_root/a", "\ud800"]),
        max_size=2,
    )
)
@settings(max_examples=300)
def test_the_fast_way_gives_the_rows_of_the_careful_one(tmp_path_factory, change):
    good = {"audio_filepath": "a.wav", "text": "a", "duration": 1, "offset": 0, "speaker": "s"}
    path = write_lines(tmp_path_factory.getbasetemp() / "fast", [good | change] * 2)
    ((lines, columns, records),) = tables.chunks(path)
    fast = manifest._plain_rows("m", lines, columns, "/root/")
    assert fast or change
    assert not fast or fast == [manifest.to_row("m", *pair, "/root/") for pair in records]


@given(
    st.lists(
        st.sampled_from(
            [
                "path",
                "text",
                "a.wav",
                ",",
                "\t",
                "|",
                '"',
                "\n",
                "{",
                "}",
                "[",
                "]",
                ":",
                "1",
                " ",
                "\0",
            ]
        ),
        max_size=25,
    )
)
def test_any_file_gives_rows_or_a_message(tmp_path_factory, pieces):
    path = tmp_path_factory.mktemp("any") / "m"
    path.write_text("".join(pieces))
    try:
        assert all(row.problem or row.path for row in folders.read(path))
    except UserError as error:
        assert str(path) in str(error)


@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("nemo/an4_val.json", 10),
        ("nemo_tarred/tarred_audio_manifest.json", 32),
        ("speechbrain/ASR_dev.json", 2),
        ("speechbrain/dev.csv", 2),
        ("commonvoice_v6", 11),
        ("commonvoice_v6_de/validated.tsv", 9),
        ("commonvoice_recent/validated.tsv", 16),
        ("deepspeech/ru.csv", 1),
        ("ljspeech", 3),
        ("segments", 8),
        ("segments/nemo_offset.jsonl", 8),
    ],
)
def test_real_samples(real, name, count):
    found = heard(real(f"formats/{name}"))
    assert len(found) == count and all(text and '""' not in text for text, _, _ in found)
