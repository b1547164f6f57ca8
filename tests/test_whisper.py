"""Whisper's search, segments and languages: on a small random model, and on whisper-tiny."""

import json
import re
import shutil
from collections import Counter
from pathlib import Path

import pysubs2
import pytest
import soundfile
import torch
from helpers import decoded, read_lines, rows_of, train, write_lines
from hypothesis import given
from hypothesis import strategies as st
from stand_ins import saved_with_decoder
from test_voice import other_sounds

import audio
import transcribe
from console import UserError
from decode import count_errors
from extras.decoders import languages, segments, whisper_search
from extras.decoders.vocabulary import DecodedToken, vocabulary
from extras.pretrained import hub
from extras.recordings import windows
from extras.recordings.align import Word
from extras.recordings.subtitles import Detailed, formatted
from harness import checkpoint
from harness.loading import load
from text import Normalizer

TINY = "openai/whisper-tiny"


@pytest.fixture(scope="module")
def stand_in(once):
    return once("whisper", lambda out: saved_with_decoder(out, "whisper"))


@pytest.fixture(scope="module")
def tiny():
    try:
        return load(TINY, device="cpu")
    except UserError:
        pytest.skip("needs the Hugging Face hub")


@pytest.fixture
def reading(real):
    """Gives the first rows of dev-clean-2 whose name has these letters."""
    rows = rows_of(real("librispeech/dev-clean-2.jsonl"))
    return lambda name, most_seconds=99: [
        row for row in rows if name in row["audio_filepath"] and row["duration"] < most_seconds
    ]


def joined(rows):
    return torch.cat([audio.read(row["audio_filepath"]) for row in rows])


def errors(rows, text):
    reference = " ".join(row["text"] for row in rows)
    return count_errors([Normalizer()(reference)], [Normalizer()(text)])


def plain_beam_search(decoder, memory, prompt, beam):
    """Each hypothesis from its beginning at each step, with no cache."""
    going, ended = [(0.0, [])], []
    while going and len(ended) < beam:
        candidates = []
        for score, tokens in going:
            logits = decoder.logits(decoder(torch.tensor([prompt + tokens]), memory)[0, -1])
            logits[decoder.banned + decoder.banned_first * (not tokens)] = -torch.inf
            best = logits.log_softmax(0).topk(beam + 1)
            candidates += [(score + x, [*tokens, int(y)]) for x, y in zip(*best, strict=True)]
        going = []
        for score, tokens in sorted(candidates, reverse=True):
            if len(going) < beam and tokens[-1] == decoder.end:
                ended.append((score / len(tokens), tokens[:-1]))
            elif len(going) < beam:
                going.append((score, tokens))
    return max(ended)[1]


@pytest.mark.parametrize("beam", [1, 3])
@torch.inference_mode()
def test_windows_searched_together_get_what_a_plain_search_gives_each(stand_in, beam):
    torch.manual_seed(1)
    decoder = load(stand_in, device="cpu").model.decoder
    toward_the_end = decoder.embed_tokens.weight[decoder.end]  # or it would never stop
    decoder.embed_positions.weight += (
        torch.arange(64)[:, None] * toward_the_end / decoder.layer_norm.weight
    )
    states, prompt = 3 * torch.randn(6, decoder.most_frames, 16), decoder.prompt("fr", False)
    memory = whisper_search.audio_memory(decoder, states)
    found = whisper_search.beam_search(decoder, memory.clone(), [prompt] * 6, [99] * 6, beam)
    whole = [(place, text) for place, text in enumerate(found) if not text.is_cut]
    assert len({len(text.tokens) for _, text in whole}) > 1
    for place, text in whole:
        expected = plain_beam_search(decoder, memory[:, :, place, None], prompt, beam)
        assert [each.token for each in text.tokens] == expected


def test_a_search_that_does_not_fit_takes_fewer_windows(stand_in, speech, capsys, monkeypatch):
    expected, real = decoded(capsys, stand_in, speech[1])[0], whisper_search.audio_memory

    def small(decoder, states, room=2):
        if len(states) > room:
            raise torch.OutOfMemoryError
        return real(decoder, states)

    monkeypatch.setattr(whisper_search, "audio_memory", small)
    assert decoded(capsys, stand_in, speech[1])[0] == expected
    monkeypatch.setattr(whisper_search, "audio_memory", lambda *given: small(*given, 0))
    with pytest.raises(UserError, match="Lower --beam"):
        decoded(capsys, stand_in, speech[1])


@pytest.mark.parametrize(
    ("tokens", "finished", "unfinished"),
    [
        ([100, 1, 2, 150, 150, 3, 200], [(1, 0, 1), (2, 0, 1), (3, 1, 2)], []),
        ([100, 1, 150, 160, 2], [(1, 0, 1)], [(2, 1.2, 9)]),
        ([1], [], [(1, 0, 9)]),
        ([100, 1, 900], [(1, 0, 9)], []),
    ],
)
def test_tokens_get_their_segments_times(tokens, finished, unfinished):
    found = segments.timed(whisper_search.Text([DecodedToken(x, 1.0) for x in tokens]), 100, 9)
    assert [[(x.token, x.start, x.end) for x in each] for each in found] == [finished, unfinished]


def test_a_window_that_is_cut_short_is_halved_and_a_last_word_is_kept(tiny, reading, monkeypatch):
    rows, search = (
        [reading("1272-135031-0003")[0], reading("174-168635-0000")[0]],
        whisper_search.beam_search,
    )

    def failing(decoder, audio, prompts, seconds, beam):
        texts = search(decoder, audio, prompts, seconds, beam)
        if seconds[0] > 8:
            return [texts[0]._replace(tokens=texts[0].tokens[:4], is_cut=True)]
        return [  # each ends with a segment that is begun and not finished
            x._replace(tokens=[*x.tokens, x.tokens[-1], DecodedToken(1079, 1.0)]) for x in texts
        ]

    monkeypatch.setattr(whisper_search, "beam_search", failing)
    text = tiny(joined(rows), 16000).text
    assert text.endswith(" Yes") and errors(rows, text.replace("Yes", "")).wer < 0.2


def test_it_goes_on_from_the_last_timestamp(tiny, reading, monkeypatch):
    rows, real = [reading("1272-135031-0003")[0], reading("174-168635-0000")[0]], []
    search = whisper_search.beam_search

    def stopping_early(decoder, *arguments):
        [text] = search(decoder, *arguments)
        times = [n for n, each in enumerate(text.tokens) if each.token >= decoder.first_timestamp]
        real.append(text)
        return [text._replace(tokens=text.tokens[: times[1] + 1])]

    monkeypatch.setattr(whisper_search, "beam_search", stopping_early)
    found = tiny(joined(rows), 16000)
    assert len(real) > 1 and errors(rows, found.text).wer < 0.15
    assert found.segments[-1].end > found.duration - 1


def test_speech_after_a_repeated_word_is_not_lost(tiny, reading, real):
    no = next(row for row in rows_of(real("an4/train.jsonl")) if row["text"].lower() == "no")
    rows = [reading("1272-135031-0003")[0], *[no] * 8, reading("174-168635-0000")[0]]
    assert "husband" in tiny(joined(rows), 16000).text


def test_a_quieter_speaker_is_not_lost(tiny, reading):
    turns = list(zip(reading("/2412-", 5)[:3], reading("/2428-", 5)[:3], strict=True))
    wave = torch.cat([x for loud, quiet in turns for x in (joined([loud]), joined([quiet]) / 12.6)])
    found = errors([row for pair in turns for row in pair], tiny(wave, 16000).text)
    assert found.deletions < 2 and found.wer < 0.15


def test_other_sounds_give_no_words(tiny, real):
    recorded = [audio.read(path) for path in sorted(real("noise").glob("*.wav"))]
    assert {tiny(wave, 16000).text for wave in [*other_sounds().values(), *recorded]} == {""}


def test_a_long_utterance_is_cut_as_a_recording_is(tiny, reading, tmp_path, capsys):
    rows = reading("1272-135031", 12)[:5]
    soundfile.write(path := tmp_path / "a.wav", joined(rows)[: 33 * 16000].numpy(), 16000)
    manifest = write_lines(tmp_path / "m.jsonl", [{"audio_filepath": str(path), "text": "a"}])
    decoded(capsys, TINY, manifest, "--output", tmp_path / "said.jsonl")
    [row] = read_lines(tmp_path / "said.jsonl")
    assert row["duration"] == 33 and row["pred_text"] == tiny(path).text


def test_untrained_it_writes_subtitles_with_a_beam_and_hotwords(
    tiny, reading, tmp_path, capsys, monkeypatch
):
    rows = [reading("1272-135031-0003")[0], reading("174-168635-0000")[0]]
    wave = torch.cat([joined(rows[:1]), torch.zeros(32_000), joined(rows[1:])])
    soundfile.write(path := tmp_path / "a.wav", wave.numpy(), 16000)
    (hotwords := tmp_path / "hotwords.txt").write_text("Lover\nAnne Smith\n")
    calls, real = [], whisper_search.beam_search
    monkeypatch.setattr(whisper_search, "beam_search", lambda *x: calls.append(x) or real(*x))
    transcribe.main(
        [TINY, str(path), "--format", "srt", "--beam", "3", "--hotwords", str(hotwords)]
    )
    cues = pysubs2.SSAFile.from_string(capsys.readouterr().out)
    decoder, _, [prompt], _, beam = calls[0]
    assert (vocabulary(decoder.layout).decode(prompt), beam) == ("Lover, Anne Smith", 3)
    assert prompt[0] == decoder.token("startofprev") and "lover" in cues[-1].plaintext.lower()
    assert cues[-1].plaintext.startswith("He had") and cues[0].start < 700
    assert cues[-1].start / 1000 == pytest.approx(rows[0]["duration"] + 2, abs=1)
    assert max(len(line) for cue in cues for line in cue.plaintext.splitlines()) <= 42
    hotwords.write_text("\n".join(f"name{n}" for n in range(200)))
    with pytest.raises(UserError, match="prompt holds 223"):
        load(TINY, hotwords=hotwords)


def test_tuned_on_short_utterances_its_decoder_still_gets_whole_windows(tiny, reading):
    trained = tiny.recogniser.trained._replace(usual_seconds=3)
    wave = joined(reading("1272-135031", 12)[:5])[: 29 * 16000]
    assert len(list(windows.stretches(trained, iter([wave]), "published"))) == 1


def test_from_python_it_shows_its_segments_and_not_its_tokenizer(tiny, reading):
    found = tiny(joined(reading("", 3)[:1]), 16000)
    assert found.words == [] and f"segments={found.segments}" in repr(found)
    assert len(repr(tiny)) < 100
    with pytest.raises(UserError, match="hotwords takes the path of a file, not a list"):
        load(TINY, hotwords=["Anne"])


def test_utterances_that_are_too_long_for_it_are_named_before_step_1(
    stand_in, speech, tmp_path, capsys
):
    rows = rows_of(speech[1])[:3]
    soundfile.write(path := tmp_path / "long.wav", joined(rows * 9)[: 33 * 16000].numpy(), 16000)
    corpus = write_lines(tmp_path / "m", [*rows, {"audio_filepath": str(path), "text": "a"}])
    flags = ["--pretrained", stand_in, "--head", "published", "--width", 16, "--dry-run"]
    train("--train", corpus, "--valid", corpus, *flags, "--out", tmp_path / "run")
    printed = capsys.readouterr().err
    assert re.search("training will skip 1 utterance.*long.wav", printed)
    assert "under 2 layers of width 16" in printed


def test_a_long_segment_leaves_no_word_alone_in_a_cue():
    text = "And so the whole company went on by degrees to the door of the Arabesque chamber."
    found = Detailed(text, [], 7)
    found.segments = [Word(text, 0, 6, 1)]
    cues = pysubs2.SSAFile.from_string(formatted({None: found}, Path("a.wav"), "srt"))
    assert len(cues) == 2 and cues[1].text == "the Arabesque chamber."


def test_training_never_pushes_a_timestamp_down(tiny, reading):
    wave = joined(reading("", 3)[:1])
    decoder, tokens = tiny.model.decoder, tiny.tokenizer.decoder_tokens("Yes. No.", 3)
    states = tiny.model.infer(wave[None], torch.tensor([len(wave)])).encoded[0].states.clone()
    tables = []
    decoder.logits = lambda x: tables.append(type(decoder).logits(decoder, x)) or tables[-1]
    try:
        loss = decoder.losses(
            states.expand(2, -1, -1), torch.tensor([100, 101]), [tokens] * 2, ["en"] * 2
        )
    finally:
        del decoder.logits
    of_times = torch.autograd.grad(loss.sum(), tables[0])[0][:, decoder.first_timestamp :]
    assert of_times.max() == 0 and (of_times.sum(1) < 0).sum() == 1  # the end of the timed one


# Languages.


@pytest.mark.parametrize(
    ("written", "code"),
    [
        ("jv", "jw"),
        ("nb", "no"),
        ("fr-CA", "fr"),
        ("French", "fr"),
        ("<|ml|>", "ml"),
        ("zh_TW", "zh"),
    ],
)
def test_a_language_may_be_written_in_any_usual_way(written, code):
    assert languages.whisper_code(written) == code


@pytest.mark.parametrize(
    "stored", [{"language": "french"}, {"language": "<|fr|>"}, {"forced_decoder_ids": [[1, 259]]}]
)
def test_a_language_that_is_stored_with_the_model_is_obeyed(stand_in, speech, tmp_path, stored):
    folder = shutil.copytree(stand_in, tmp_path / "x")
    usual = json.loads((folder / "generation_config.json").read_text())
    (folder / "generation_config.json").write_text(json.dumps(usual | stored))
    path = rows_of(speech[1])[0]["audio_filepath"]
    texts = {code: load(stand_in, language=code)(path).text for code in ("en", "fr", "ml")}
    assert len(set(texts.values())) == 3 and load(folder)(path).text == texts["fr"]
    assert load(folder, language="ml")(path).text == texts["ml"]


def test_a_column_overrides_the_stored_language_for_good(stand_in, speech, tmp_path):
    folder = shutil.copytree(stand_in, tmp_path / "x")
    usual = json.loads((folder / "generation_config.json").read_text())
    (folder / "generation_config.json").write_text(json.dumps(usual | {"language": "french"}))
    corpus = write_lines(tmp_path / "m", [x | {"language": "en"} for x in rows_of(speech[1])[:2]])
    flags = ["--pretrained", folder, "--head", "published", "--max-steps", 1, "--width", 16]
    train("--train", corpus, "--valid", corpus, *flags, "--out", tmp_path / "run")
    decoder = load(tmp_path / "run").model.decoder
    assert decoder.language is None and decoder.shares == {"en": 1}
    # A child takes its own corpus's, but never one that the model does not know.
    for code, shares in ("ml", {"ml": 1}), ("xx", {"en": 1}):
        corpus = write_lines(tmp_path / code, [x | {"language": code} for x in read_lines(corpus)])
        flags = ["--init", tmp_path / "run", "--max-steps", 1, "--out", tmp_path / f"run-{code}"]
        train("--train", corpus, "--valid", corpus, *flags)
        assert load(flags[-1]).model.decoder.shares == shares


@given(st.lists(st.floats(0, 0.89), min_size=1, max_size=5))
def test_a_recording_keeps_its_language_but_for_good_evidence(doubts):
    russian = torch.tensor([0.01, *doubts, 0.99, 0.99])
    odds, seconds = torch.stack([1 - russian, russian], 1), [25, *[2] * len(doubts), 1, 5]
    found = languages.in_one_recording(odds, ["es", "ru"], seconds, Counter())
    assert found == ["es"] * (len(doubts) + 2) + ["ru"]


def test_prompts_with_pauses_between_them_keep_one_language(tiny, monkeypatch):
    folder = Path("/usr/share/asterisk/sounds/es")
    if not folder.exists():
        pytest.skip("needs Debian's asterisk-core-sounds-es-wav")
    names = "conf-muted digits/15 digits/21 vm-goodbye digits/29 conf-kicked vm-no digits/2".split()
    pauses = ((audio.read(folder / f"{name}.wav"), torch.zeros(64_000)) for name in names)
    told, real = [], tiny.model.decoder.prompt
    monkeypatch.setattr(tiny.model.decoder, "prompt", lambda *x: told.append(x[0]) or real(*x))
    tiny(torch.cat([wave for pair in pauses for wave in pair]), 16000)
    assert len(told) >= 8 and set(told) == {"es"}


@pytest.mark.parametrize("has_column", [True, False])
def test_each_utterance_trains_and_is_scored_in_its_own_language(
    stand_in, speech, tmp_path, capsys, monkeypatch, has_column
):
    rows, codes = rows_of(speech[1])[:6], ["en", "fr", "ml"] * 2
    kind = type(load(stand_in).model.decoder)
    if has_column:
        rows = [row | {"language": code} for row, code in zip(rows, codes, strict=True)]
    else:  # a random model hears one language in all, so this one goes by the audio's own numbers

        def odds(self, opening):
            return torch.eye(3)[(opening[:, 0] * 300).long() % 3]

        monkeypatch.setattr(kind, "language_odds", odds)
    corpus = write_lines(tmp_path / "m.jsonl", rows)
    before, _ = decoded(capsys, stand_in, corpus)
    told, real = [], kind.prompt
    monkeypatch.setattr(
        kind, "prompt", lambda self, *x: told.append(x[0] * self.training) or real(self, *x)
    )
    flags = ["--pretrained", stand_in, "--head", "published", "--layers", 1, "--width", 16]
    train("--train", corpus, "--valid", corpus, *flags, "--epochs", 1, "--out", tmp_path / "run")
    first = read_lines(tmp_path / "run" / "metrics.jsonl")[0]
    assert first["by_head"]["published"]["wer"] == before["wer"]
    assert first["by_language"].keys() == before["by_language"].keys()
    assert len(set(told) - {""}) > 1 and "%), " in capsys.readouterr().err
    saved = checkpoint.load(tmp_path / "run")
    assert saved.config.language is None and len(saved.layout["languages"]) > 1


# Models as people have them.


def test_a_folder_with_no_tokenizer_json_has_the_same_tokens(tiny, tmp_path):
    names = "config generation_config preprocessor_config vocab added_tokens".split()
    for name in *(f"{each}.json" for each in names), "merges.txt", "model.safetensors":
        (tmp_path / name).symlink_to(hub.find(TINY, name))
    ours, theirs = (vocabulary(x.model.decoder.layout) for x in (load(tmp_path), tiny))
    text = " Mr. Smith's café, 1984: 你好 ♪"
    assert ours.ids == theirs.ids and ours.encode(text) == theirs.encode(text)
    assert ours.decode(ours.encode(text)) == text.strip()
    (tmp_path / "added_tokens.json").unlink()
    with pytest.raises(UserError, match="do not fit together"):
        load(tmp_path)


def test_offline_it_needs_no_optional_file(stand_in, tmp_path, monkeypatch):
    import huggingface_hub

    model = tmp_path / "models--someone--whisper"
    shutil.copytree(stand_in, model / "snapshots" / ("0" * 40))
    (model / "refs").mkdir()
    (model / "refs" / "main").write_text("0" * 40)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert load("someone/whisper").model.decoder.languages == ["en", "fr", "ml"]
    with pytest.raises(UserError, match="did not give its config.json"):
        load("someone/other")
