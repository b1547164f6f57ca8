"""ELAN, Praat, subtitles and STM: in as a corpus, and out as drafts that others can open."""

import json
import shutil
import subprocess
from pathlib import Path
from xml.etree import ElementTree

import pysubs2
import pytest
from helpers import SMALL, decoded, rows_of, train, write_tone
from hypothesis import given
from hypothesis import strategies as st
from praatio import textgrid
from pympi import Elan

import lm
import manifest
import prepare
import transcribe
from console import UserError
from extras.corpus import convert
from extras.recordings.align import Word
from extras.recordings.subtitles import Transcript, formatted
from harness.corpus import open_corpus

HARD = 'she said "a < b"\n& <i>c</i> &amp; d --> e {\\an8} é'
SUFFIXES = {"eaf": "eaf", "textgrid": "TextGrid", "srt": "srt", "vtt": "vtt"}


def found(path, *tiers):
    rows = convert.rows(path, None, tiers)
    return [(row.speaker, row.offset, row.duration, row.text) for row in rows]


def grid(path, form="long_textgrid", **tiers):
    made = textgrid.Textgrid(0, 10)
    for name, intervals in tiers.items():
        made.addTier(textgrid.IntervalTier(name, intervals, 0, 10))
    made.addTier(textgrid.PointTier("beats", [(1, "x")], 0, 10))
    made.save(str(path), form, True)
    return path


def drafted(folder, text, kind):
    words = [Word(word, 1 + n / 10, 1.05 + n / 10, 1) for n, word in enumerate(text.split())]
    draft = formatted({None: Transcript(text, words, 10)}, folder / "a.wav", kind, folder)
    (path := folder / f"a.{SUFFIXES[kind]}").write_text(draft, "utf-8")
    return path


@pytest.mark.parametrize("kind", SUFFIXES)
@given(st.lists(st.sampled_from([*HARD.split(), "\n", '""', "你", "1", "x = 1"]), max_size=12))
def test_any_text_survives_a_round_trip(tmp_path_factory, kind, pieces):
    text = " ".join(["so", *pieces]).strip()
    rows = found(drafted(tmp_path_factory.mktemp("trip"), text, kind), "phrases")
    assert " ".join(row[3] for row in rows).split() == text.split() and rows[0][1] == 0.6


def test_independent_readers_open_what_we_write(tmp_path):
    praat = textgrid.openTextgrid(str(drafted(tmp_path, HARD, "textgrid")), False)
    assert [each.label for each in praat.getTier("phrases").entries] == [HARD]
    assert [each.label for each in praat.getTier("words").entries] == HARD.split()
    elan = ElementTree.parse(drafted(tmp_path, HARD, "eaf"))
    tiers = [[each.text for each in tier.iter("ANNOTATION_VALUE")] for tier in elan.iter("TIER")]
    assert tiers == [[HARD], HARD.split()]
    assert elan.find(".//MEDIA_DESCRIPTOR").get("RELATIVE_MEDIA_URL") == "./a.wav"
    for kind in "srt", "vtt":
        (cue,) = pysubs2.load(drafted(tmp_path, HARD, kind))
        assert cue.start == 600 and cue.plaintext.startswith('she said "a ')


@pytest.mark.skipif(not shutil.which("praat"), reason="needs Praat")
@pytest.mark.parametrize("form", ["text file", "short text file", "binary file"])
def test_praat_opens_a_draft_and_we_open_what_it_saves(tmp_path, form):
    draft = drafted(tmp_path, HARD, "textgrid")
    script = f'Read from file: "{draft}"\nInsert boundary: 1, 0.00005\n'
    script += f'Set interval text: 1, 2, "ŋ"\nSave as {form}: "{tmp_path}/b.TextGrid"\n'
    (tmp_path / "script").write_text(script, "utf-8")
    subprocess.run(["praat", "--run", "--no-pref-files", tmp_path / "script"], check=True)
    added, *rest = found(tmp_path / "b.TextGrid", "phrases")
    assert added == ("phrases", 0.00005, 0.59995, "ŋ") and rest == found(draft, "phrases")


@pytest.mark.parametrize("form", ["long_textgrid", "short_textgrid"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_tier_is_a_speaker_and_overlap_is_counted(tmp_path, capsys, form, encoding):
    write_tone(tmp_path / "a.flac", 10)
    tiers = {"one": [(1, 3, HARD), (7, 8, " ")], "two": [(2.5, 5, "yes"), (6, 7, "no")]}
    path = grid(tmp_path / "a.TextGrid", form, **tiers)
    path.write_text(path.read_text("utf-8").rstrip(), encoding, newline="\r\n")
    expected = [("one", 1, 2, HARD), ("two", 2.5, 2.5, "yes"), ("two", 6, 1, "no")]
    assert found(tmp_path, "*") == found(path, "one", "two") == expected
    assert found(path, "two") == expected[1:]
    for _ in "built", "from the cache":
        assert open_corpus([tmp_path], None, ["*"])[0].columns == {"overlapped": True}
        assert "in 2 utterances another speaker talks too" in capsys.readouterr().err


@pytest.mark.parametrize(
    "other", [{"words": [(5, 6, "dog")]}, {"xyz": [(1, 3, "dog")]}, {"abc": [(1, 1.5, "dog")]}]
)
def test_other_tiers_are_listed_and_never_guessed_at(tmp_path, other):
    path = grid(tmp_path / "a.TextGrid", said=[(1, 3, "le chien")], **other)
    for tiers in [], ["sad"]:
        with pytest.raises(UserError, match=r"(?s)--tier.*'said': 1 .*'le chien'.*'dog'"):
            found(tmp_path, *tiers)
    assert found(path, "said") == [("said", 1, 2, "le chien")]


def elan(path, tiers, link=None):
    """`tiers` has each one's participant and text."""
    eaf = Elan.Eaf()
    eaf.remove_tier("default")
    for place, (name, (participant, text)) in enumerate(tiers.items()):
        eaf.add_tier(name, part=participant)
        if text:
            eaf.add_annotation(name, 1000 * place, 1000 * place + 900, text)
    if link:
        eaf.add_linked_file(f"file:///far/{link}", f"./{link}", "audio/x-wav")
    eaf.to_file(str(path))
    return path


@pytest.mark.parametrize(
    ("tiers", "is_clear"),
    [
        ({"anything": (None, "oui")}, True),
        ({"a": ("Anne", "oui"), "b": ("Marc", "non")}, True),
        ({"transcription": (None, ""), "translation": (None, "yes")}, False),
        ({"tx": ("Anne", ""), "ft": ("Anne", "yes")}, False),
        ({"a": ("Anne", "oui"), "Bemerkungen": (None, "a door")}, False),
        ({"a": (None, "oui"), "b": (None, "non")}, False),
    ],
)
def test_tiers_are_chosen_unless_one_or_each_with_a_participant(tmp_path, tiers, is_clear):
    path = elan(tmp_path / "a.eaf", tiers)
    if is_clear:
        assert [row[3] for row in found(path)] == [text for _, text in tiers.values()]
    else:
        with pytest.raises(UserError, match="--tier"):
            found(path)


def test_a_link_and_a_name_that_disagree_are_refused(tmp_path):
    path = elan(tmp_path / "b.eaf", {"tx": (None, "oui")}, "a.wav")
    for name in "b.wav", "a.wav":  # either alone is the recording
        sound = write_tone(tmp_path / name)
        assert next(convert.rows(path)).path == str(sound)
        sound.rename(tmp_path / f"{name}.away")
    for name in "a.wav", "b.wav":
        write_tone(tmp_path / name)
    with pytest.raises(UserError, match="links a.wav, but b.wav"):
        found(tmp_path)


def test_elans_dependent_tiers_and_another_computers_media(tmp_path):
    eaf = Elan.Eaf()
    eaf.add_linked_file(
        "file:///C:/Users/someone/my%20talk.wav", mimetype="audio/x-wav", time_origin="500"
    )
    eaf.add_linguistic_type("same", "Symbolic_Association", False)
    eaf.add_linguistic_type("parts", "Symbolic_Subdivision", False)
    eaf.add_annotation("default", 1000, 3000, "001")
    eaf.add_tier("tx@A", "same", "default")
    eaf.add_ref_annotation("tx@A", "default", 1500, HARD)
    eaf.add_tier("mb@A", "parts", "tx@A")
    (key,) = eaf.tiers["tx@A"][1]
    for number, word in enumerate(["she", "said"]):
        eaf.tiers["mb@A"][1][f"a{90 + number}"] = key, word, None, None
    eaf.to_file(str(tmp_path / "session.eaf"))
    write_tone(tmp_path / "my talk.wav", 5)
    assert found(tmp_path, "tx@*") == [("tx@A", 1.5, 2, HARD)]
    assert found(tmp_path, "mb@A") == [("mb@A", 1.5, 2, "she said")]
    assert next(convert.rows(tmp_path, None, ["tx@A"])).path == str(tmp_path / "my talk.wav")


CUES = "1\n00:00:01,000 --> 00:00:02,500\n{\\an8}<i>In</i>\n1984\n\n"
CUES += "2\n00:00:03,000 --> 00:00:04,000\n\n\n3\n00:00:05,000 --> 00:00:06,000\nso\n42\n"
VOICES = "WEBVTT\nKind: captions\n\nNOTE a remark\n\nfirst\n00:01.000 --> 00:02.500 align:start\n"
VOICES += "<v A>In\n1984\n\nsecond\n00:00:05.000 --> 00:00:06.000\n<v B>so\n42</v>\n"
ROLLING = (
    "WEBVTT\n\n00:01.000 --> 00:02.500\n \nIn<00:01.500><c> 1984</c>\n\n00:02.500 --> 00:02.510\n"
)
ROLLING += "In 1984\n \n\n00:05.000 --> 00:06.000\nIn 1984\nso 42\n"
NIST = ";; a remark\na 1 A 1 2.5 <o,f0,male> In 1984\na 1 gap 3 4 ignore_time_segment_in_scoring\n"
NIST += "a 1 B 5 6 { so / sew } 42\n"


@pytest.mark.parametrize(
    ("name", "content"),
    [("a.srt", CUES), ("a.en.vtt", VOICES), ("a.vtt", ROLLING), ("x.stm", NIST)],
)
def test_subtitles_and_stm(tmp_path, name, content):
    write_tone(tmp_path / "a.wav", 7)
    (tmp_path / name).write_text(content, "utf-8-sig", newline="\r\n")
    (tmp_path / "a.info.json").write_text('{"title": "a"}')
    rows = list(manifest.everything(open_corpus([tmp_path])))
    said = [(row.offset, row.duration, row.text.split()) for row in rows]
    assert said == [(1, 1.5, ["In", "1984"]), (5, 1, ["so", "42"])]
    assert {(Path(row.path).name, row.problem) for row in rows} == {("a.wav", "")}


def subtitles(path, cues):
    made = pysubs2.SSAFile()
    for second, text in enumerate(cues):
        made.append(pysubs2.SSAEvent(1000 * second, 1000 * second + 900, text.replace("\n", "\\N")))
    made.save(path)
    return path


@pytest.mark.parametrize("suffix", ["srt", "vtt"])
@pytest.mark.parametrize(
    ("cues", "said"),
    [
        (["GUARD: (quietly) Who is there?", "(a door shuts)"], ["Who is there?"]),
        (["- MAN ON TV (O.S.): Go.\n- ИВАН: Нет.", "- (laughs)"], ["Go. Нет."]),
        (["（笑）そうですね", "(wind\nblows)"], ["そうですね"]),
        (["Ann Lee: hello", "Bo: so: no", "Ann Lee: bye"], ["hello", "so: no", "bye"]),
        (["राम: नमस्ते", "सीता: हाँ", "राम: चलो"], ["नमस्ते", "हाँ", "चलो"]),
        (["O’BRIEN [softly]: Go.", "[door] ANN & BO: no", "a", "b"], ["Go.", "no", "a", "b"]),
        (["(a (big) door) so", "* Tür *", "*I* did *not*"], ["so", "*I* did *not*"]),
        (["He said: no", "AT 10:30", "so"], ["He said: no", "AT 10:30", "so"]),
    ],
)
def test_only_the_spoken_words_of_a_cue_are_text(tmp_path, suffix, cues, said):
    assert [row[3] for row in found(subtitles(tmp_path / f"a.{suffix}", cues))] == said


def test_cues_with_no_words_or_past_the_end_are_named(tmp_path, capsys):
    write_tone(tmp_path / "a.wav", 3)
    subtitles(tmp_path / "a.srt", ["go", "[inaudible]", "♪", *[""] * 3000, "late"])
    prepare.main(["check", str(tmp_path)])
    out = capsys.readouterr().out
    assert "no words in '[inaudible]'" in out and "is 3.0 s long, and the row starts at 3,0" in out
    assert "1 usable utterances" in out and "milliseconds" not in out


@given(st.lists(st.text("ab 1,.é", max_size=8), min_size=1, max_size=5), st.sampled_from(".,"))
def test_audacitys_labels_are_rows(tmp_path_factory, texts, point):
    write_tone((folder := tmp_path_factory.mktemp("labels")) / "a.wav", 5)
    lines = (f"{n}{point}000000\t{n}{point}500000\t{text}\n" for n, text in enumerate(texts))
    (folder / "a.txt").write_text("\\\t100.0\t900.0\n".join(lines), "utf-8")
    expected = [("", n, 0.5, text.strip()) for n, text in enumerate(texts) if text.strip()]
    assert found(folder) == found(folder / "a.txt") == expected


def test_a_calls_side_may_be_a_file_of_its_own(tmp_path):
    write_tone(tmp_path / "b.wav")
    (tmp_path / "x.stm").write_text("b B s 0 1 one\n")
    assert [row.channel for row in convert.rows(tmp_path)] == [0]


def test_an_srt_draft_keeps_its_channels(tmp_path):
    write_tone(tmp_path / "a.wav", 3)
    (tmp_path / "a.srt").write_text("1\n00:00:01,000 --> 00:00:02,000\n[channel 1] go\n\n")
    assert [(row.channel, row.text) for row in convert.rows(tmp_path)] == [(1, "go")]


def test_stm_has_channels_and_several_recordings(tmp_path):
    (tmp_path / "x.stm").write_text(f"a A s 0 2 one\na B t 1 3 two\nb 2 s 0 1 <o> {HARD[:16]}\n")
    rows = [(Path(r.path).name, r.channel, r.columns) for r in convert.rows(tmp_path / "x.stm")]
    assert rows == [("a.wav", 0, {}), ("a.wav", 1, {}), ("b.wav", 1, {})]
    assert found(tmp_path / "x.stm")[2][3] == HARD[:16]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.srt", CUES.replace("00:00:05,000 -->", "00:00:5x -->")),
        ("a.srt", "just words"),
        ("a.vtt", VOICES.replace("00:00:05.000", "00:00:05,000")),
        ("a.stm", "a 1 A one two"),
        ("a.eaf", "<ANNOTATION_DOCUMENT"),
        (
            "a.TextGrid",
            'File type = "ooTextFile"\nObject class = "TextGrid"\n\n0\n4\n<exists>\n1\n',
        ),
    ],
)
def test_a_damaged_file_is_named_and_loses_no_cue_in_silence(tmp_path, name, content):
    (tmp_path / name).write_text(content)
    with pytest.raises(UserError, match=name):
        found(tmp_path / name)


@pytest.mark.parametrize(
    ("other", "content"),
    [("a.fr.srt", CUES), ("a.txt", ""), ("a.txt", "some notes"), ("a.txt", "0.0\t1.0\ta label")],
)
def test_two_transcripts_of_one_recording_are_refused(tmp_path, other, content):
    write_tone(tmp_path / "a.wav", 7)
    (tmp_path / "a.en.srt").write_text(CUES)
    (tmp_path / other).write_text(content)
    with pytest.raises(UserError, match="both transcripts") as error:
        found(tmp_path)
    assert other in str(error.value) and "a.en.srt" in str(error.value)
    assert len(found(tmp_path / "a.en.srt")) == 2


def test_a_tier_chooses_the_annotation_over_the_text(tmp_path):
    write_tone(tmp_path / "a.wav", 7).with_suffix(".lab").write_text("le chien")
    grid(tmp_path / "a.TextGrid", said=[(1, 3, "le")])
    assert found(tmp_path, "said") == [("said", 1, 2, "le")]


def test_every_command_takes_a_corrected_draft(trained, speech, tmp_path, capsys):
    for row in rows_of(speech[0])[:4]:
        shutil.copy(row["audio_filepath"], tmp_path)
    transcribe.main([str(trained), str(tmp_path), "--format", "eaf", "--output", str(tmp_path)])
    tier = ["--tier", "phrases"]
    assert decoded(capsys, trained, tmp_path, *tier)[0]["utterances"] == 4
    prepare.main(["check", str(tmp_path), *tier])
    lm.main(["train", str(tmp_path), str(tmp_path / "lm"), *tier])
    out = capsys.readouterr().out
    assert "4 usable utterances" in out and "from 4 sentences" in out
    for more in [*tier, "--max-steps", 1], ["--max-steps", 2]:  # the run remembers its tier
        train(*SMALL, "--train", tmp_path, "--out", tmp_path / "run", *more)
    capsys.readouterr()
    draft, sound = tmp_path / "0000.eaf", tmp_path / "0000.wav"
    transcribe.main([str(trained), str(sound), "--format", "json", "--align", str(draft), *tier])
    assert json.loads(capsys.readouterr().out)["text"] == found(draft, "phrases")[0][3]


@pytest.mark.parametrize(
    "content",
    [
        CUES,
        "default\t\t00:00:01.000\t1.0\t00:00:02.000\t2.0\thello\n",
        "A\tA\t1000\t2500\thello\nA\tA\t3000\t3500\tthere\n",
        '"tx","",0.50,1.20,"hello"\n',
        "0.50 1.20 hello\n",
        "A 0.50 1.20 hello\nB 1.50 2.20 there\n",
        "[00:00.000 --> 00:04.000] hello\n",
        "Speaker 1  0:03\nhello\n\nSpeaker 2  0:09\nthere\n",
    ],
)
def test_times_are_never_taken_for_words(tmp_path, trained, content):
    sound = write_tone(tmp_path / "a.wav")
    (tmp_path / "a.txt").write_text(content)
    assert "has times" in next(convert.rows(tmp_path)).problem
    with pytest.raises(UserError, match="has times"):
        transcribe.main([str(trained), str(sound), "--align", str(tmp_path / "a.txt")])
    with pytest.raises(UserError, match="has times"):
        lm.main(["train", str(tmp_path / "a.txt"), str(tmp_path / "lm")])


@pytest.mark.parametrize(
    "text",
    [
        "at 10:30",
        "1 2 3 go",
        "it went from 1.5 to 2.5",
        "1990-1995",
        "the prices were 2.50, 3.75 and more",
        "2.50, 3.75 or 4.00",
        "he read 2.50 3.75 aloud",
    ],
)
def test_numbers_in_speech_are_still_words(tmp_path, text):
    write_tone(tmp_path / "a.wav")
    for written, said in (text, text), (f"0 46797 So {text}", f"So {text}"):  # as TIMIT has it
        (tmp_path / "a.txt").write_text(written)
        assert found(tmp_path)[0][3] == said


def test_real_samples(real):
    folder = real("annotations")
    long, short = (
        found(folder / f"textgrid/michaelandsickmichael{x}.TextGrid", "*")
        for x in ("", "_short_tg")
    )
    assert [row[0] for row in long] == [row[0] for row in short] and len(
        {row[0] for row in long}
    ) == 2
    assert found(folder / "stm")[0][1:] == (0, 3.2, "testing testing one two three")
    with pytest.raises(UserError, match="--tier"):
        found(folder / "elan")
    text = [row[1:] for row in found(folder / "elan", "text")]
    for tier in "words-symsub", "words-timesub":
        words = found(folder / "elan", tier)
        assert words[0][1] == text[0][0] and all(row[2] for row in words)
        assert " ".join(row[3] for row in words).split()[:5] == text[0][2].split()[:5]
