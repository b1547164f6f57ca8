"""Each toolkit's layout, from the path on the command line to the rows and their audio."""

import gzip
import io
import json
import tarfile

import numpy as np
import pytest
import soundfile
from helpers import peak_hz, tone, write_lines, write_tone
from hypothesis import given
from hypothesis import strategies as st

import audio
import manifest
from console import UserError
from extras.corpus import columns, convert
from harness.corpus import open_corpus

SAID = [("low", 1.0, 500), ("high", 1.5, 2000)]  # each text with its seconds and its tone


def rows(path, data_root=None):
    index = open_corpus([path], data_root)
    return [index[number] for number in range(len(index))]


def output(path):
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
    "typed commas": "both.flac,0,1,low\nboth.flac,1,2.5,high,,",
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
    (folder / "manifest.gz").write_bytes(gzip.compress(MANIFESTS[name].encode()))
    assert output(folder / "manifest.gz") == SAID


@pytest.mark.parametrize("segments", [False, True])
def test_kaldi(folder, segments):
    (folder / "text").write_text("b high\na\tlow\n")
    (folder / "wav.scp").write_text(
        "r both.flac\n" if segments else "a audio/a_low.wav\nb audio/a_high.wav\n"
    )
    (folder / "utt2spk").write_text("a one\nb two\n")
    if segments:
        (folder / "segments").write_text("a r 0 1.0\nb r 1.0 -1\n")
    assert output(folder) == SAID and [row.speaker for row in rows(folder)] == ["one", "two"]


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
    assert output(folder / "m.tsv") == SAID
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


def test_times_under_unknown_names_are_refused(folder):
    (folder / "m").write_text("file,t0,t1,text\n" + "".join(f"both.flac,0,1,{t}\n" for t in "abc"))
    with pytest.raises(UserError, match="several transcripts"):
        rows(folder / "m")


def test_audio_that_is_unpacked_late_is_found(folder):
    (folder / "metadata.csv").write_text(MANIFESTS["lj speech"])
    away = (folder / "wavs").rename(folder.with_name("packed"))
    assert all(row.problem for row in rows(folder))
    away.rename(folder / "wavs")
    assert output(folder) == SAID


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
    assert output(tmp_path) == SAID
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
    assert output(folder / "w") == SAID and output(folder / "w" / "10.tar") == SAID[1:]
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
        output(folder / "buckets")
        == output(folder / "set")
        == output(folder / "set" / "sharded_manifests")
        == SAID
    )
    assert output(folder / "set" / "sharded_manifests" / "manifest_1.json") == SAID[1:]
    whole = write_lines(folder / "set" / "tarred_audio_manifest.json", listed)
    assert output(whole) == SAID
    (folder / "set" / "audio_1.tar").unlink()
    assert "0 tar members called _high.wav" in rows(whole)[1].problem


def test_more_tars_than_a_process_may_keep_open(folder):
    resource = pytest.importorskip("resource")
    for number in range(300):
        write_tar(folder / "w" / f"{number}.tar", {"a.wav": sound(folder, "low"), "a.txt": b"low"})
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, limits[1]))
    try:
        assert output(folder / "w") == SAID[:1] * 300
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_mistaken_paths_say_what_to_give(folder):
    for name in "train.tsv", "test.tsv":
        (folder / name).write_text(MANIFESTS["common voice"])
    (folder / "empty").write_text("path,text\n")
    (folder / "sheet.xlsx").write_bytes(b"PK\3\4")
    for name, message in [
        ("", "several ways: test.tsv, train.tsv"),
        ("trian.tsv", "Did you mean train.tsv"),
        ("both.flac", "is audio"),
        ("empty", "no rows"),
        ("sheet.xlsx", "Save it as CSV"),
    ]:
        with pytest.raises(UserError, match=message):
            open_corpus([folder / name])


def beside(folder, **more):
    for name, seconds, hz in SAID[::-1]:
        write_tone(folder / f"{hz:04}.wav", seconds, hz).with_suffix(".txt").write_text(name)
    for name, content in more.items():
        (folder / name.replace("_", ".")).write_text(content)
    return folder


@pytest.mark.parametrize(
    ("name", "content"),
    [("backup.tar", ""), ("old.csv", "path,text\n0500.wav,lo\n"), ("0500.lab", "lo")],
)
def test_a_folder_with_two_readings_is_refused_and_both_are_named(tmp_path, name, content):
    assert output(beside(tmp_path)) == SAID
    (tmp_path / name).write_text(content)
    with pytest.raises(UserError) as error:
        rows(tmp_path)
    assert name in str(error.value) and "0500.txt" in str(error.value)


def test_noises_have_no_transcripts_and_a_tar_does_not_hide_them(tmp_path):
    write_tone(tmp_path / "rain" / "a.wav")
    assert [row.problem for row in convert.rows(tmp_path)] == [manifest.NO_TRANSCRIPT]
    write_tar(tmp_path / "backup.tar", {"a.wav": b"x"})
    with pytest.raises(UserError, match="backup.tar, recordings"):
        rows(tmp_path)


def test_what_has_no_other_words_is_no_second_reading(tmp_path):
    others = {"speakers_csv": "id,age\n1,30\n", "info_json": '{"title": "a"}', "0500_lab": "low"}
    assert output(beside(tmp_path, **others)) == SAID


@pytest.mark.parametrize("place", ["", "runs/test"])
def test_a_run_is_no_part_of_the_corpus(tmp_path, place):
    (run := beside(tmp_path) / place).mkdir(parents=True, exist_ok=True)
    for name in "last.pt", "config.json":
        (run / name).write_text("{}")
    write_lines(run / "valid.jsonl", [{"audio_filepath": "0500.wav", "text": "lo"}])
    if place:
        write_tone(run / "preview.wav")
    assert output(tmp_path) == SAID


@pytest.mark.parametrize("name", ["m.jsonl", "m.list", "array.json"])
@pytest.mark.parametrize("column", ["from", "to", "start", "length", "label", "speaker_id"])
def test_our_form_has_only_its_own_names(folder, name, column):
    record = {"audio_filepath": "both.flac", "text": "a", column: 1}
    (folder / name).write_text(json.dumps([record] if "array" in name else record))
    (row,) = rows(folder / name)
    assert (row.offset, row.duration, row.speaker, row.columns) == (None, 2.5, "", {column: 1})


def test_a_tables_other_columns_stay_with_their_rows(folder):
    (folder / "m.csv").write_text(",File,Begin,client_id,Accent,Text\n0,both.flac,1,x,Scots,a\n")
    (row,) = rows(folder / "m.csv")
    assert (row.offset, row.speaker, row.columns) == (1, "x", {"client_id": "x", "Accent": "Scots"})


def test_fleurs(tmp_path):
    lines = []
    for number, (text, seconds, hz) in enumerate(SAID):
        write_tone(tmp_path / "audio" / "dev" / f"{hz}.wav", seconds, hz)
        letters = " ".join(text + "|")
        lines.append(f'{number}\t{hz}.wav\t"{text}", I said.\t{text}\t{letters}\t16000\tFEMALE\n')
    (tmp_path / "dev.tsv").write_text("".join(lines))
    assert output(tmp_path / "dev.tsv") == SAID
    assert rows(tmp_path / "dev.tsv")[0].columns["gender"] == "FEMALE"


def test_multilingual_librispeech(tmp_path):
    for number, (_, seconds, hz) in enumerate(SAID):
        write_tone(tmp_path / f"audio/1{number}/7/1{number}_7_000000.flac", seconds, hz)
    (tmp_path / "transcripts.txt").write_text("10_7_000000\tlow\n11_7_000000\thigh\n")
    (tmp_path / "segments.txt").write_text("10_7_000000\tbook.mp3\t1.5\t2.5\n")
    assert output(tmp_path) == output(tmp_path / "transcripts.txt") == SAID
    for given_path in tmp_path, tmp_path / "transcripts.txt":
        assert [row.speaker for row in rows(given_path)] == ["10", "11"]


def test_a_name_that_two_files_have_is_a_bad_row(folder):
    write_tone(folder / "more" / "a_low.flac")
    (folder / "m").write_text(MANIFESTS["openslr"])
    assert ["any of 2 files" in row.problem for row in rows(folder / "m")] == [True, False]


@pytest.mark.parametrize(
    ("channels", "named", "expected"),
    [(1, "1", [0]), (1, "0", [0]), (2, "1", [1]), (2, "01", [0, 1]), (2, "12", [0, 1])],
)
def test_kaldis_channels_from_0_or_from_1(tmp_path, channels, named, expected):
    soundfile.write(tmp_path / "a.wav", np.zeros((16000, channels)), 16000)
    (tmp_path / "wav.scp").write_text("r a.wav\n")
    (tmp_path / "segments").write_text("".join(f"u{each} r 0 1 {each}\n" for each in named))
    (tmp_path / "text").write_text("".join(f"u{each} a\n" for each in named))
    assert [row.channel for row in rows(tmp_path)] == expected


def test_a_channel_that_a_mono_file_lacks_is_a_bad_row(folder):
    (folder / "m.csv").write_text("path,Channel,text\nboth.flac,1,a\nboth.flac,0,a\n")
    assert ["has no channel 1" in row.problem for row in rows(folder / "m.csv")] == [True, False]


@pytest.mark.parametrize("name", ["metadata.csv", "metadata.jsonl"])
def test_a_metadata_file_gives_its_folders_as_splits(tmp_path, name):
    paths = ["train/a.wav", "data/test/b.wav", "validation/c.wav", "trainee/d.wav"]
    if name.endswith("csv"):
        (tmp_path / name).write_text("file_name,text\n" + "".join(f"{x},a\n" for x in paths))
    else:
        write_lines(tmp_path / name, [{"file_name": path, "text": "a"} for path in paths])
    assert [row.columns.get("split") for row in rows(tmp_path)] == ["train", "test", "val", None]


@pytest.mark.parametrize("name", ["empty.jsonl", "empty.csv"])
def test_an_empty_manifest_among_others_is_passed_over(folder, capsys, name):
    (folder / "m.csv").write_text(MANIFESTS["deepspeech"])
    (folder / name).touch()
    assert len(open_corpus([folder / name, folder / "m.csv"])) == 2
    assert capsys.readouterr().err.count(f"{name} is empty") == 1


@pytest.mark.parametrize("given", ["m.csv", "beside"])
def test_audio_that_is_replaced_is_measured_again(tmp_path, given):
    (tmp_path / "m.csv").write_text("path,text\nbeside/0500.wav,low\n")
    beside(tmp_path / "beside")
    assert rows(tmp_path / given)[0].duration == 1
    write_tone(tmp_path / "beside" / "0500.wav", 3)
    assert rows(tmp_path / given)[0].duration == 3


def test_a_tar_that_changes_under_another_root_is_scanned_again(folder):
    record = {"audio_filepath": "a.wav", "duration": 1, "text": "low", "shard_id": 0}
    path = write_lines(folder / "m.json", [record])
    for first in {}, {"b.wav": sound(folder, "high")}:
        write_tar(folder / "far" / "audio_0.tar", first | {"a.wav": sound(folder, "low")})
        assert peak_hz(audio.read(rows(path, str(folder / "far"))[0].clip)) == 500


@pytest.mark.parametrize(("text", "encoding"), [("déjà", "cp1252"), ("你好", "gbk")])
def test_a_text_in_a_legacy_code_page_is_named(tmp_path, text, encoding):
    (beside(tmp_path) / "0500.txt").write_text(text, encoding)
    assert ["legacy code page" in row.problem for row in rows(tmp_path)] == [True, False]


@given(st.floats(0, 30000), st.floats(0.01, 60), st.sampled_from(["clock", "comma", "ms"]))
def test_times_mean_the_same_however_they_are_written(start, length, form):
    def written(ms):
        clock = f"{ms // 3600000}:{ms // 60000 % 60:02}:{ms // 1000 % 60:02}.{ms % 1000:03}"
        return {"clock": clock, "comma": f"{ms // 1000},{ms % 1000:03}", "ms": str(ms)}[form]

    start, length, unit = round(1000 * start), round(1000 * length), " (ms)" * (form == "ms")
    times = {f"Start{unit}": written(start), f"End{unit}": written(start + length)}
    row = columns.to_row("m", 1, {"file": "a.wav", "text": "a"} | times)
    assert (row.offset, row.duration) == pytest.approx((start / 1000, length / 1000))


values = st.recursive(
    st.none() | st.booleans() | st.floats() | st.integers() | st.text(st.characters(), max_size=5),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(st.sampled_from(["file", "start", "stop"]), inner)
    ),
    max_leaves=3,
)
names = st.sampled_from(
    "wav text duration offset end speaker byte_offset byte_size supervisions".split()
)


@given(st.lists(st.dictionaries(names, values, max_size=3), max_size=4))
def test_any_values_make_a_row_or_a_named_problem(tmp_path_factory, changes):
    good = {"wav": "a.wav", "text": "a", "duration": 1}
    path = write_lines(
        tmp_path_factory.mktemp("any") / "m", [good] + [good | change for change in changes]
    )
    found = rows(path)
    assert [row.line for row in found] == list(range(1, len(changes) + 2))
    assert all(row.problem or row.duration > 0 for row in found)


@given(st.lists(st.sampled_from(["path", "text", "a.wav", *',\t|"\n{}[]:1 \0']), max_size=25))
def test_any_file_gives_rows_or_a_message(tmp_path_factory, pieces):
    path = tmp_path_factory.mktemp("any") / "m"
    path.write_text("".join(pieces))
    try:
        assert all(row.problem or row.path for row in convert.rows(path))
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
    found = output(real(f"formats/{name}"))
    assert len(found) == count and all(text and '""' not in text for text, _, _ in found)


@pytest.mark.parametrize("other", ["data/wav/test", "data/wav/eval", "data/wav/Evaluation"])
def test_splits_are_not_merged_at_any_depth(tmp_path, other):
    for place in "data/wav/train", other:
        write_tone(tmp_path / place / "a.wav").with_suffix(".txt").write_text("a")
    with pytest.raises(UserError, match="wav holds several splits"):
        rows(tmp_path)
    assert len(rows(tmp_path / "data/wav/train")) == 1


@pytest.mark.parametrize("name", ["split", "Split", "subset", "Partition"])
def test_a_tables_split_has_other_names(folder, name):
    (folder / "m.csv").write_text(f"file,text,{name}\nboth.flac,a,train\nwavs/w_low.wav,b,test")
    assert [*open_corpus([folder / "m.csv"]).meta["splits"].values()] == [["test", "train"]]


def test_a_manifest_of_a_known_name_does_not_hide_the_transcripts_beside_it(tmp_path):
    write_tone(tmp_path / "a.wav").with_suffix(".txt").write_text("what was said")
    write_lines(tmp_path / "manifest.jsonl", [{"audio_filepath": "a.wav", "text": "what it heard"}])
    with pytest.raises(UserError, match=r"manifest\.jsonl, recordings with .* a\.txt"):
        rows(tmp_path)


def test_label_studios_regions_are_no_transcript(folder):
    cell = '"[{""start"": 0.5, ""end"": 2, ""labels"": [""Speech""]}]"'
    (folder / "m.csv").write_text(f"audio,label\nboth.flac,{cell}\nwavs/w_low.wav,{{laughs}} so")
    assert ["has JSON" in row.problem for row in rows(folder / "m.csv")] == [True, False]
