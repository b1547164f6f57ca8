import html
import io
import itertools
import json
import re
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import regex
import soundfile
import torch
from helpers import read_lines, rows_of, run, tone, train
from hypothesis import given
from hypothesis import strategies as st

import audio
import decode
import export
import transcribe
from console import UserError
from decode import Trained
from extras.recordings import align, windows
from extras.recordings.align import Word
from extras.recordings.stream import stream
from extras.recordings.subtitles import Transcript, formatted
from harness import decode_command
from harness.hold_out import History
from harness.loading import Transcriber, load
from model import Framing, Output
from text import Normalizer, train_tokenizer

LETTERS = train_tokenizer(["a b 你好"], "", "char", 0, Normalizer())


@pytest.fixture(scope="module")
def recognise(trained):
    return transcribe.load(trained)


@pytest.fixture(scope="module")
def joined(speech, tmp_path_factory):
    """A recording of twenty utterances, and each one's start, end and text."""
    rows = rows_of(speech[0])[:20]
    waves = [audio.read(row["audio_filepath"]) for row in rows]
    waves[9] = torch.cat([waves[9], torch.zeros(5 * 16000)])
    starts = np.cumsum([0, *map(len, waves)]) / 16000
    path = tmp_path_factory.mktemp("joined") / "talk.flac"
    soundfile.write(path, np.outer(audio.resample(torch.cat(waves), 160, 441), [0, 0.9]), 44_100)
    return path, [
        (at, at + row["duration"], row["text"]) for at, row in zip(starts, rows, strict=False)
    ]


@pytest.fixture
def tones_are_speech(monkeypatch):
    def detector_for(model):
        waiting = torch.zeros(0)

        def detect(piece):
            nonlocal waiting
            waiting = torch.cat([waiting, piece])
            frames, waiting = waiting.tensor_split([len(waiting) // 512 * 512])
            return (frames.view(-1, 512).std(1) > 0.02).numpy()

        return detect

    monkeypatch.setattr(windows, "detector_for", detector_for)


def printed(capsys, *flags):
    capsys.readouterr()
    transcribe.main([str(flag) for flag in flags])
    return capsys.readouterr()


def cer(references, said):
    return decode.count_errors([" ".join(references)], [said]).cer


@pytest.mark.parametrize(("entry", "takes"), [("join", True), ("join[p=0:1]", False)])
def test_a_model_that_trained_on_joins_takes_fragments_exported_or_not(
    small, tmp_path, entry, takes
):
    train(
        *small, "--max-steps", 1, "--augment-ramp", 0.01, "--augment", entry,
        "--out", tmp_path / "run",
    )  # fmt: skip
    export.main([str(tmp_path / "run"), str(tmp_path / "shared"), "--format", "safetensors"])
    for name in "run", "shared":
        assert load(tmp_path / name).model.encoder.takes_fragments == takes


def test_one_utterance_gets_the_words_that_decode_gives(trained, recognise, speech, tmp_path):
    decode_command.main([str(trained), str(speech[1]), "--output", str(tmp_path / "o")])
    for row in read_lines(tmp_path / "o"):
        assert recognise(row["audio_filepath"]).text == row["pred_text"]


def test_arrays_of_any_layout_give_what_their_file_gives(recognise, joined, tmp_path):
    samples, rate = soundfile.read(joined[0], 8 * 44_100)
    soundfile.write(path := tmp_path / "a.flac", samples, rate)
    expected = recognise(path)
    for array in (
        samples,
        torch.tensor(samples.T),
        soundfile.read(path, dtype="int16")[0][:, 1],
        soundfile.read(path, dtype="int16")[0].astype("i8"),
        soundfile.read(path, dtype="int32")[0],
    ):
        assert recognise(array, rate)[:1] == expected[:1]
    with pytest.raises(UserError, match="rate"):
        recognise(samples)


def test_bytes_and_open_files_give_what_their_path_gives(recognise, speech):
    path = Path(rows_of(speech[0])[0]["audio_filepath"])
    content, written = path.read_bytes(), io.BytesIO()
    written.write(content)  # and not rewound
    with path.open("rb") as file:
        for sound in (
            content,
            bytearray(content),
            written,
            file,
            SimpleNamespace(read=lambda: content),
        ):
            assert recognise(sound) == recognise(path) and recognise(path).text
        assert not file.closed
    for sound, message in (b"", "cannot be decoded"), (io.StringIO("a"), "opened as text"):
        with pytest.raises(UserError, match=message):
            recognise(sound)


def test_a_device_is_named_as_in_torch(trained):
    assert (
        transcribe.load(trained, device=torch.device("cpu")).recogniser.trained.device.type == "cpu"
    )
    for name in "gpu", "cuda:x", "cuda:99":
        with pytest.raises(UserError, match="device"):
            transcribe.load(trained, device=name)


@pytest.mark.parametrize("takes_fragments", [False, True])
@pytest.mark.usefixtures("tones_are_speech")
def test_windows_lose_and_double_nothing_of_a_model_that_is_never_wrong(takes_fragments):
    """Its two words are two tones, so this does not depend on what any model has learnt."""
    space, a, b = (LETTERS.spellings.index(each) for each in " ab")

    def infer(waves, lengths):
        spectra = torch.fft.rfft(waves[0].unfold(0, 640, 640)).abs()
        tokens = torch.where(spectra.argmax(1) < 60, a, b).where(spectra.amax(1) > 20, space)
        log_probs = torch.from_numpy(peaked(*tokens.tolist()))[None]
        return Output(log_probs, torch.tensor([len(tokens)]), log_probs)

    rng = np.random.default_rng(0)
    words, pieces = rng.choice(["a", "b"], 150).tolist(), []
    for word in words:
        pause = rng.choice([0.15, 0.3, 0.8, 3], p=[0.6, 0.2, 0.15, 0.05])
        sound = tone({"a": 1000, "b": 2000}[word], 0.3) * np.hanning(4800)  # a level one is a hum
        pieces += [sound, np.zeros(int(16000 * pause))]
    encoder = SimpleNamespace(framing=Framing(640), takes_fragments=takes_fragments)
    model = SimpleNamespace(encoder=encoder, decoder=None, infer=infer)
    recognise = Transcriber(decode.Recogniser(Trained(model, LETTERS, usual_seconds=3)), History())
    assert recognise(np.concatenate(pieces), 16000).text.split() == words


@pytest.mark.parametrize("takes_fragments", [False, True])
@pytest.mark.parametrize("noise", [0.001, 0.3])
@pytest.mark.usefixtures("tones_are_speech")
def test_speech_with_no_pause_is_cut_between_words_and_never_short(takes_fragments, noise):
    """Each word has a stop in it that is as quiet as the gap after it, so loudness cannot tell."""
    space, a, b = (LETTERS.spellings.index(each) for each in " ab")

    def infer(waves, lengths):
        spectra = torch.fft.rfft(waves[0].unfold(0, 640, 640)).abs()
        loudest, tokens, last = spectra[:, [40, 80]].max(1), [], b
        for level, which in zip(*loudest, strict=True):
            last = (a, b)[which] if level > 30 else last
            tokens.append(last if level > 30 else space if last == b else 0)
        log_probs = torch.from_numpy(peaked(*tokens))[None]
        return Output(log_probs, torch.tensor([len(tokens)]), log_probs)

    rng, pieces = np.random.default_rng(0), []
    for hertz in [1000, 2000] * 60:
        chord = sum(tone(hertz + more, 0.2) for more in range(0, 400, 50))
        pieces += [8 * chord / chord.max() * np.hanning(3200), np.zeros(rng.integers(1000, 2000))]
    wave = np.concatenate(pieces)
    wave += noise * rng.normal(size=len(wave))
    encoder = SimpleNamespace(framing=Framing(640), takes_fragments=takes_fragments)
    model = SimpleNamespace(encoder=encoder, decoder=None, infer=infer)
    trained = Trained(model, LETTERS, usual_seconds=3)
    assert (
        Transcriber(decode.Recogniser(trained), History())(wave, 16000).text.split() == ["ab"] * 60
    )
    starts = [each.start for each in windows.stretches(trained, iter([torch.tensor(wave).float()]))]
    assert len(starts) > 5 and np.diff(starts).min() > 1.4


@pytest.mark.parametrize("chunk_ms", [160, 4000])
def test_in_chunks_a_recording_is_encoded_with_no_break(streaming, speech, chunk_ms):
    recognise = transcribe.load(streaming, chunk_ms=chunk_ms)
    wave = torch.cat([audio.read(row["audio_filepath"]) for row in rows_of(speech[0])[:20]])
    whole = recognise.model.infer(wave[None], torch.tensor([len(wave)]))
    found = [
        output
        for _, output, _ in windows.stretches(recognise.recogniser.trained, iter(wave.split(7000)))
    ]
    joined = torch.cat([output.log_probs for output in found], 1)
    assert len(found) > 1
    torch.testing.assert_close(joined.exp(), whole.log_probs.exp(), atol=1e-3, rtol=0)
    assert recognise(wave, 16000).text == next(recognise.recogniser.search(whole))[0].text
    assert not recognise(1e-3 * torch.randn(200_000), 16000).text


def test_a_long_recording_scores_about_as_its_utterances_do(recognise, joined, speech):
    (path, spans), rows = joined, rows_of(speech[0])[:20]
    whole, texts = recognise(path), [text for _, _, text in spans]
    apart = " ".join(recognise(row["audio_filepath"]).text for row in rows)
    assert cer(texts, whole.text) < cer(texts, apart) + 0.25  # six seeds lose 0.03 to 0.09
    moments = [moment for word in whole.words for moment in word[1:3]]
    assert moments == sorted(moments) and [word.word for word in whole.words] == whole.text.split()
    assert not [x for x in moments if spans[9][1] + 0.6 < x < spans[10][0] - 0.6]
    assert whole.duration == pytest.approx(spans[-1][1], abs=0.01)


def test_only_a_few_windows_are_ever_held(recognise, speech):
    wave, given, sizes = audio.read(rows_of(speech[0])[0]["audio_filepath"]), [], []
    pieces = (given.append(len(wave)) or wave for _ in range(40))
    for start, *_ in windows.stretches(recognise.recogniser.trained, pieces):
        sizes.append(sum(given) / 16000 - start)
    assert len(given) == 40 and max(sizes) < 10


@pytest.mark.parametrize("seconds", [0, 0.01, 0.5, 3, 47])
@pytest.mark.parametrize("kind", ["zeros", "hiss", "hum"])
def test_silence_gives_no_words(recognise, seconds, kind):
    times = np.arange(int(16000 * seconds)) / 16000
    hiss = 1e-3 * np.random.default_rng(0).normal(size=len(times))
    samples = {"zeros": 0 * times, "hiss": hiss, "hum": hiss + 0.1 * np.sin(2 * np.pi * 50 * times)}
    assert recognise(samples[kind], 16000) == ("", [], seconds)


@pytest.mark.parametrize(
    ("suffix", "rate"), [("wav", 16000), ("flac", 44100), ("mp3", 48000), ("ogg", 8000)]
)
@pytest.mark.parametrize("seconds", [10, 21.37])
def test_streaming_gives_what_reading_gives(tmp_path, suffix, rate, seconds):
    path = str(tmp_path / f"a.{suffix}")
    soundfile.write(path, np.random.default_rng(0).uniform(-0.3, 0.3, int(rate * seconds)), rate)
    torch.testing.assert_close(torch.cat([*stream(path)]), audio.read(path), atol=1e-4, rtol=0)


def peaked(*tokens):
    return (12 * torch.eye(len(LETTERS))[list(tokens)]).log_softmax(-1).numpy()


@given(st.integers(0, 10**6), st.integers(3, 7), st.sampled_from([[3], [3, 3], [3, 4], [4, 3, 3]]))
def test_the_path_is_the_best_of_all_alignments(seed, frames, tokens):
    log_probs = np.random.default_rng(seed).normal(size=(frames + 1, 5))
    paths = itertools.product([0, 3, 4], repeat=len(log_probs))
    fitting = (p for p in paths if [token for token, _ in itertools.groupby(p) if token] == tokens)
    columns = np.array([0, *itertools.chain(*((token, 0) for token in tokens))])
    found = [columns[state] for _, state in align._best_path(enumerate(log_probs), columns)]
    assert tuple(found) == max(fitting, key=lambda path: log_probs[range(len(path)), path].sum())


def test_words_keep_their_spelling_and_get_their_frames():
    space, a, b, ni, hao = (LETTERS.spellings.index(each) for each in " ab你好")
    stretches = [(0, peaked(b, 0, space, a, a, 0, a, space)), (60, peaked(b, 0, ni, 0, hao))]
    assert [word[:3] for word in align.align(stretches, 0.1, "Aa, — 7 B 你好。", LETTERS)] == [
        ("Aa,", 0.3, 0.7), ("—", 0.7, 0.7), ("7", 0.7, 0.7), ("B", 60, 60.1),
        ("你", 60.2, 60.3), ("好", 60.4, 60.5), ("。", 60.5, 60.5),
    ]  # fmt: skip


@given(st.integers(0, 10**6))
def test_confidence_is_the_sum_over_the_paths_that_spell_the_word(seed):
    space, a, b = (LETTERS.spellings.index(each) for each in " ab")
    logits = np.random.default_rng(seed).normal(size=(4, len(LETTERS)))
    logits[0, a] = logits[3, b] = 5  # so that the word has all four frames
    log_probs, total = torch.tensor(logits).log_softmax(-1).numpy(), 0
    for path in itertools.product([0, 1, space, a, b], repeat=4):
        if [token for token, _ in itertools.groupby(path) if token in (a, b)] == [a, b]:
            total += np.exp(log_probs[range(4), path].sum())
    [word] = align.align([(0, log_probs)], 0.1, "ab", LETTERS)
    assert word.confidence == pytest.approx(total, abs=1e-3)


def test_a_letter_that_was_nearly_added_lowers_only_its_own_word():
    space, a, b = (LETTERS.spellings.index(each) for each in " ab")
    log_probs = peaked(a, 0, a, space, 0, 0, b)
    log_probs[1, [0, b]] = np.log([0.55, 0.45])
    words = align.align([(0, log_probs)], 0.1, "aa b", LETTERS)
    assert [word.confidence for word in words] == pytest.approx([0.55, 1], abs=0.002)


def test_unsure_rows_are_left_out_and_counted(trained, joined, capsys):
    flags = [trained, joined[0], "--format", "manifest"]
    rows = [json.loads(line) for line in printed(capsys, *flags).out.splitlines()]
    least = max(row["confidence"] for row in rows)
    out, err = printed(capsys, *flags, "--min-confidence", least)
    kept = [row for row in rows if row["confidence"] == least]
    assert list(map(json.loads, out.splitlines())) == kept and len(kept) < len(rows)
    assert (
        f"kept {len(kept)} utterances" in err
        and f"Left out {len(rows) - len(kept)} utterances" in err
    )
    with pytest.raises(UserError, match="Add --format manifest"):
        printed(capsys, *flags[:2], "--min-confidence", 0.5)


def test_a_narrow_band_follows_a_long_text_past_speech_that_it_lacks(monkeypatch):
    monkeypatch.setattr(align, "_BAND_STATES", 64)
    monkeypatch.setattr(align, "_UNSETTLED_FRAMES", 40)
    words = np.random.default_rng(0).choice(["ab", "ba", "a"], 300).tolist()
    said = [(10 * n, peaked(*LETTERS.encode(word), 0)) for n, word in enumerate(words)]
    said.insert(100, (995, peaked(*LETTERS.encode("你好" * 20))))
    timed = align.align(said, 0.1, " ".join(words), LETTERS)
    assert [word.start for word in timed] == pytest.approx([10 * n + 0.1 for n in range(300)])


@pytest.mark.parametrize("unspoken", [10, 300])
def test_words_that_nobody_says_are_leapt_over(unspoken):
    words = ["".join(each) for each in np.random.default_rng(0).choice([*"ab"], (900, 5))]
    said = [
        (10 * n, peaked(*(t for x in LETTERS.encode(w) for t in (x, 0))))
        for n, w in enumerate(words)
    ]
    text = " ".join([*words[:100], *["你好你好你"] * unspoken, *words[100:]])
    timed = align.align(said, 0.1, text, LETTERS)
    spoken = [word for word in timed if word.word.isascii()]
    assert [word.start for word in spoken] == pytest.approx([10 * n + 0.2 for n in range(900)])
    assert {word.confidence for word in timed if not word.word.isascii()} == {0}


def test_an_unspoken_word_stays_with_its_sentence():
    a, b = (LETTERS.spellings.index(each) for each in "ab")
    frames = peaked(0, a, *[0] * 30, b, 0)
    text = "a [door a slams] 1984. 320 b"
    words = align.align([(0.0, frames)], 0.1, text, LETTERS)
    cues = formatted({None: Transcript(text, words, 3.4)}, Path("a.wav"), "srt").split("\n")
    assert cues[2::4] == ["a [door a slams] 1984.", "320 b"] and words[2].confidence == 0


def cues_of(text, kind="srt"):
    """Each letter that the model knows is heard, with a pause after it."""
    known = [LETTERS.spellings.index(x) for x in text.lower() if x in "ab你好"]
    frames = peaked(0, *(token for each in known for token in (each, *[0] * 12)))
    words = align.align([(0.0, frames)], 0.1, text, LETTERS)
    written = formatted({None: Transcript(text, words, len(frames) / 10)}, Path("a.wav"), kind)
    return words, [cue.split("\n")[2:] for cue in written.split("\n\n")[kind == "vtt" : -1]]


@pytest.mark.parametrize("kind", ["srt", "vtt"])
@pytest.mark.parametrize("phrase", ["น้ำที่นี่ดื่มได้", "ສະບາຍດີນ້ຳ", "ខ្ញុំស្រឡាញ់", "か\u3099き\u3099く"])
def test_no_word_line_or_cue_begins_inside_a_grapheme_cluster(phrase, kind):
    words, cues = cues_of(phrase * 20, kind)
    lines = [line for cue in cues for line in cue]
    assert len(lines) > len(cues) > 1
    for pieces in [word.word for word in words], lines:
        clusters = [cluster for piece in pieces for cluster in regex.findall(r"\X", piece)]
        assert clusters == regex.findall(r"\X", phrase * 20)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("« A ? » B", ["« A ? »", "B"]),
        ("a : « b ! » ( a . ) b", ["a :", "« b ! »", "( a . )", "b"]),
        ("你：B。」好", ["你：", "B。」", "好"]),
        ("你：“好。”你", ["你：", "“好。”", "你"]),
    ],
)
def test_a_closing_mark_stays_with_its_sentence(text, expected):
    assert [" ".join(cue) for cue in cues_of(text)[1]] == expected


def test_no_line_opens_with_a_closing_mark_where_nothing_was_recognised():
    lines = [line for cue in cues_of("他说：我们走吧，" * 30)[1] for line in cue]
    assert len(lines) > 10 and not [line for line in lines if line[0] in "：，"]


def test_a_row_is_as_sure_as_its_least_sure_word():
    words = [Word("a", 0, 1, 0.9), Word("—", 1, 1, 0), Word("b", 1, 2, 0.8), Word("7", 2, 2, 0)]
    for count, expected in (3, 0.8), (4, 0):
        row = formatted({None: Transcript("a — b 7", words[:count], 2)}, Path("a.wav"), "manifest")
        assert json.loads(row)["confidence"] == expected
    assert (
        formatted({None: Transcript("a", [Word("a", 0, 0, 0)], 0)}, Path("a.wav"), "manifest") == ""
    )


def test_align_cuts_a_recording_into_rows_that_can_be_scored(trained, joined, tmp_path, capsys):
    path, spans = joined
    (tmp_path / "t.txt").write_text(
        "\r\n".join(f"{t.capitalize()}." for _, _, t in spans), "utf-16"
    )
    flags = [trained, path, "--align", tmp_path / "t.txt", "--format"]
    out, err = printed(capsys, *flags, "json")
    words = iter(json.loads(out)["words"])
    for start, end, text in spans:
        assert all(
            start - 0.2 < w["start"] < w["end"] < end + 0.2
            for w in itertools.islice(words, len(text.split()))
        )
    (tmp_path / "m.jsonl").write_text(printed(capsys, *flags, "manifest").out)
    rows = read_lines(tmp_path / "m.jsonl")
    assert len(rows) > 2 and all(row["duration"] < 16 and row["text"][-1] == "." for row in rows)
    assert (
        " ".join(row["text"] for row in rows).split()
        == (tmp_path / "t.txt").read_text("utf-16").split()
    )
    decode_command.main([str(trained), str(tmp_path / "m.jsonl")])
    assert json.loads(capsys.readouterr().out.splitlines()[-1])["bad_rows"] == 0
    assert "warning" not in err


def test_a_text_too_long_for_its_recording_is_reported(trained, speech, tmp_path, capsys):
    (tmp_path / "t.txt").write_text("one two three " * 50)
    flags = [trained, rows_of(speech[0])[0]["audio_filepath"], "--align", tmp_path / "t.txt"]
    assert "were not found" in printed(capsys, *flags).err


@given(
    st.lists(
        st.tuples(
            st.sampled_from(
                ["a", "-->", "<b>", "{\\an8}", "\\N\\N", "\\h", "»", "&", "end.", "x" * 60, "\x1b"]
            ),
            st.floats(0, 4000),
            st.floats(0, 2),
        ),
        max_size=40,
    ),
    st.sampled_from(["srt", "vtt"]),
)
def test_any_words_make_well_formed_subtitles(drawn, kind):
    words, now = [], 0
    for word, pause, length in drawn:
        now += pause * (pause > 3000) + pause % 1
        words.append(Word(word, round(now, 3), now := round(now + length, 3), 1))
    text = " ".join(word.word for word in words)
    cues = formatted({None: Transcript(text, words, now)}, "a.wav", kind).split("\n\n")[
        kind == "vtt" : -1
    ]
    clock, moments, shown = (
        r"(\d\d+):([0-5]\d):([0-5]\d)%s(\d{3})" % ("\\." if kind == "vtt" else ","),
        [],
        "",
    )
    for number, cue in enumerate(cues, 1):
        match = re.fullmatch(rf"{number}\n{clock} --> {clock}\n(.+(?:\n.+)*)", cue)
        moments += [
            np.array(match.groups()[i : i + 4], int) @ [3_600_000, 60_000, 1000, 1] for i in (0, 4)
        ]
        assert not re.search(r"-->|<b|\x1b" + r"|\{\\" * (kind == "srt"), match[9])
        shown += match[9]
    assert all(b >= a - 1 for a, b in itertools.pairwise(moments))
    shown = html.unescape(shown).replace("\u2060", "")
    assert "".join(shown.split()) == "".join(text.replace("\x1b", "\ufffd").split())


def test_a_bad_file_is_reported_and_the_rest_are_done(trained, speech, tmp_path):
    (tmp_path / "in" / "deep").mkdir(parents=True)
    for name in "a.wav", "deep/c.wav":
        soundfile.write(
            tmp_path / "in" / name, *soundfile.read(rows_of(speech[0])[0]["audio_filepath"])
        )
    for name in "b.m4a", "notes.txt", "._a.wav":
        (tmp_path / "in" / name).write_text("not audio")
    _, err = run(
        "transcribe.py", trained, tmp_path / "in", "--format", "srt", "--output", tmp_path / "o",
        status=2,
    )  # fmt: skip
    assert "b.m4a cannot be decoded" in err and "1 of the 3" in err and "notes.txt" in err
    assert " --> " in (tmp_path / "o/a.srt").read_text() == (tmp_path / "o/deep/c.srt").read_text()


def test_outputs_never_replace_each_other(trained, tmp_path):
    for name in "a.wav", "a.txt", "b.wav", "b.flac":
        (tmp_path / name).touch()
    for names, flags, message in [
        (["b.wav", "b.flac"], ["--output", tmp_path], "would share"),
        (["a.wav", "b.wav"], ["--format", "vtt"], "Add --output"),
        (["a.wav"], ["--align", tmp_path / "a.txt"], "is empty"),
    ]:
        with pytest.raises(UserError, match=message):
            transcribe.main(
                [str(x) for x in [trained, *(tmp_path / name for name in names), *flags]]
            )


def test_aligned_rows_with_a_word_that_nobody_says_are_left_out(trained, joined, tmp_path, capsys):
    (tmp_path / "t.txt").write_text(" ".join(text for _, _, text in joined[1]) + " 1984")
    flags = [trained, joined[0], "--align", tmp_path / "t.txt", "--format", "manifest"]
    out, err = printed(capsys, *flags)
    assert out and "1984" not in out and "--min-confidence 0.002" in err
    assert "1984" in printed(capsys, *flags, "--min-confidence", 0).out


def test_16_bit_values_in_a_32_bit_file_give_the_same_words(trained, speech, tmp_path):
    path, recognise = rows_of(speech[0])[0]["audio_filepath"], transcribe.load(trained)
    quiet = soundfile.read(path, dtype="int16")[0].astype("i4")
    soundfile.write(tmp_path / "a.wav", quiet, 16000, "PCM_32")
    assert recognise(tmp_path / "a.wav").text == recognise(path).text != ""
