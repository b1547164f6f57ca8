"""Parakeet and Whisper against transformers, and fine-tuning only the top of a published model."""

import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import soundfile
import torch
import transformers
from helpers import (
    decoded,
    metric,
    on_each_step,
    read_lines,
    rows_of,
    run,
    saved_by_transformers,
    saved_with_mels,
    train,
    write_lines,
)  # fmt: skip
from stand_ins import saved_w2v_bert
from torch.nn.utils.rnn import pad_sequence

import transcribe
from config import Config
from console import UserError
from extras.pretrained import published, states
from harness import checkpoint, memory
from harness.loading import load_model
from model import Model

CPU = torch.device("cpu")
FAMILIES = ["parakeet", "whisper", "wav2vec2", "w2v-bert"]


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folders = {family: tmp_path_factory.mktemp(family) for family in FAMILIES}
    saved_by_transformers(folders["wav2vec2"])
    saved_w2v_bert(folders["w2v-bert"])
    for family in "parakeet", "whisper":
        saved_with_mels(folders[family], family)
    return folders


@pytest.fixture
def tuning(speech, sources):
    def flags(family):
        corpus = ["--train", speech[0], "--valid", speech[1], "--pretrained", sources[family]]
        size = ["--layers", 1, "--width", 16, "--head", "ctc"]
        size = size if family in ("whisper", "w2v-bert") else []
        return [*corpus, *size, "--batch-seconds", 8, "--log-every", 1, "--device", "cpu"]

    return flags


def padded(waves):
    return pad_sequence(waves, True, 0.3), torch.tensor([len(wave) for wave in waves])


def assert_parakeets_agree(source, reference, extractor, waves, scale=torch.clone):
    output = load_model(source, CPU).recogniser.trained.model.infer(*padded(waves))
    for wave, log_probs, length in zip(waves, output.log_probs, output.lengths, strict=True):
        with torch.no_grad():
            logits = reference(
                **extractor(wave.numpy(), sampling_rate=16000, return_tensors="pt")
            ).logits
        expected = logits[0, : -(-(len(wave) // 160) // 8)].log_softmax(-1).roll(1, -1)
        torch.testing.assert_close(scale(log_probs[:length]), scale(expected), atol=1e-3, rtol=0)


def test_a_padded_batch_equals_transformers_parakeet_from_several_files(tmp_path, capsys):
    reference, extractor = saved_with_mels(tmp_path, "parakeet", max_shard_size="20KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    waves = [0.1 * torch.randn(length) for length in (24_000, 7001, 12_800, 1280, 500)]
    assert_parakeets_agree(tmp_path, reference, extractor, waves)
    assert "cc0-1.0" in capsys.readouterr().err
    next(tmp_path.glob("*.safetensors")).unlink()
    with pytest.raises(UserError, match="a part of its weights"):
        load_model(tmp_path, CPU)


def assert_whispers_agree(source, reference, extractor, waves, atol):
    """transformers takes only a whole window, so for a shorter utterance its positions are cut."""
    ours = published.encoder(
        published.read_layout(source), Config(layers=1, width=8, subsampling=4, dropout=0)
    )
    published.load_weights(Model(ours, 1).eval(), source)
    with torch.no_grad():
        states = ours.layer_norm(ours.published_states(*ours.features(*padded(waves))))
        positions = reference.embed_positions.weight
        for wave, found in zip(waves, states, strict=True):
            mels = extractor(wave.numpy(), sampling_rate=16000, return_tensors="pt").input_features
            frames = len(wave) // 320
            reference.config.max_source_positions = frames
            reference.embed_positions = torch.nn.Embedding.from_pretrained(positions[:frames])
            expected = reference(mels[..., : 2 * frames]).last_hidden_state[0]
            torch.testing.assert_close(found[:frames], expected, atol=atol, rtol=0)


def test_a_padded_batch_equals_transformers_whisper(tmp_path):
    reference, extractor = saved_with_mels(tmp_path, "whisper")
    waves = [0.1 * torch.randn(length) for length in (32_000, 7040, 12_800)]
    waves[0][-400:] = 0  # at the very end of its window, transformers reflects the signal
    assert_whispers_agree(str(tmp_path), reference.model.encoder, extractor, waves, 1e-3)


@pytest.mark.parametrize("level", [0.1, 1e-3])
def test_whispers_padding_is_transformers_silence(tmp_path, monkeypatch, level):
    _, extractor = saved_with_mels(tmp_path, "whisper")
    wave, layout = level * torch.randn(8000), published.read_layout(str(tmp_path))
    mels = extractor(wave.numpy(), sampling_rate=16000, return_tensors="pt").input_features

    def padding(layout):
        ours = published.encoder(layout, Config(layers=1, width=8, subsampling=4, dropout=0)).eval()
        seen = []
        states = ours.published_states
        monkeypatch.setattr(ours, "published_states", lambda *x: seen.append(x[0]) or states(*x))
        ours.published(*ours.features(*padded([wave])))
        return seen[0][0, 100, 0].item()

    assert padding(layout) == pytest.approx(mels[0, 0, 100].item(), abs=0.01)
    del layout["true_silence"]  # as stored by 0.2, whose transcripts must stay
    assert padding(layout) == pytest.approx(mels.max().item() - 2, abs=0.01)


@pytest.fixture
def read_speech(real):
    rows = sorted(rows_of(real("librispeech/dev-clean-2.jsonl")), key=lambda row: row["duration"])
    waves = (soundfile.read(rows[i]["audio_filepath"], dtype="float32")[0] for i in (3, 200))
    return [torch.from_numpy(wave[: len(wave) // 320 * 320]) for wave in waves]


def test_whisper_tiny_equals_transformers(read_speech):
    name = "openai/whisper-tiny"
    try:
        reference = transformers.WhisperModel.from_pretrained(name).encoder.eval()
    except OSError:
        pytest.skip("needs the Hugging Face hub")
    extractor = transformers.WhisperFeatureExtractor.from_pretrained(name)
    whole = torch.nn.functional.pad(read_speech[1], (0, 480_000 - len(read_speech[1])))
    assert_whispers_agree(name, reference, extractor, [whole, *read_speech], 0.02)


def test_the_real_parakeet_equals_transformers_where_it_is_cached(read_speech):
    name = "nvidia/parakeet-ctc-0.6b"
    if not isinstance(
        pytest.importorskip("huggingface_hub").try_to_load_from_cache(name, "model.safetensors"),
        str,
    ):
        pytest.skip("2.4 GB is too much to download for a test")
    reference = transformers.ParakeetForCTC.from_pretrained(name, dtype=torch.float32).eval()
    extractor = transformers.ParakeetFeatureExtractor.from_pretrained(name)
    assert_parakeets_agree(name, reference, extractor, read_speech, torch.exp)
    text = "the quick brown fox's unbelievably pneumatic jumps"
    theirs = transformers.AutoTokenizer.from_pretrained(name)(text, add_special_tokens=False)
    assert published.tokenizer(name).encode(text) == [token + 1 for token in theirs.input_ids]


@pytest.mark.parametrize("family", ["parakeet", "whisper"])
def test_rows_of_any_length_and_any_padding(tuning, tmp_path, family):
    train(*tuning(family), "--out", tmp_path, "--max-steps", 1)
    model = load_model(tmp_path, CPU).recogniser.trained.model
    model.encoder.piece_frames = 200
    waves = [torch.randn(length) for length in (100_000, 32_159, 32_160, 801, 1, 0)]
    together = model.infer(*padded(waves))
    for row, wave in enumerate(waves):
        alone, length = model.infer(*padded([wave])), together.lengths[row]
        assert length == alone.lengths[0] == max(model.encoder.framing.frames(len(wave)), 1)
        assert alone.log_probs.isfinite().all()
        torch.testing.assert_close(
            together.log_probs[row, :length], alone.log_probs[0, :length], atol=1e-3, rtol=0
        )


def test_whisper_without_its_tokens_says_what_to_do(sources):
    with pytest.raises(UserError, match="has no tokenizer.json"):
        transcribe.load(sources["whisper"])


def test_published_pieces_spell_any_text(sources):
    tokenizer = published.tokenizer(str(sources["parakeet"]))
    tokens = tokenizer.encode("On, tree!")
    assert [tokenizer.spellings[token] for token in tokens] == [" on", " t", "r", "ee"]
    assert tokenizer.decode(tokens) == "on tree" and tokenizer.unknown("aé") == ["é"]


def spellable(speech, tmp_path):
    rows = [row | {"text": "no one"} for row in rows_of(speech[1])]
    return write_lines(tmp_path / "m.jsonl", rows)


@pytest.mark.parametrize("family", ["parakeet", "wav2vec2"])
def test_a_kept_head_starts_as_published_and_best_is_never_worse(
    sources, speech, tmp_path, capsys, family
):
    corpus, out = spellable(speech, tmp_path), tmp_path / "run"
    before, _ = decoded(capsys, sources[family], corpus)
    flags = ["--train", corpus, "--valid", corpus, "--out", out, "--device", "cpu"]
    asking = ["--tokens", "published"] if family == "wav2vec2" else []
    for steps in 1, 2:
        train(*flags, "--pretrained", sources[family], *asking, "--max-steps", steps, "--lr", 10)
    first = read_lines(out / "metrics.jsonl")[0]
    assert (first["step"], first["wer"], first["cer"]) == (0, before["wer"], before["cer"])
    assert decoded(capsys, out, corpus, "--beam", 2)[0]["utterances"] == 11
    assert decoded(capsys, out, corpus)[0]["wer"] <= before["wer"]
    train(*flags[:4], "--init", out, "--out", tmp_path / "on", "--max-steps", 1)
    assert checkpoint.load(tmp_path / "on").tokenizer == checkpoint.load(out).tokenizer
    assert metric(tmp_path / "on", "valid_loss")[0] in map(pytest.approx, metric(out, "valid_loss"))


def test_a_head_that_cannot_spell_the_corpus_is_replaced_or_refused(
    tuning, speech, tmp_path, capsys
):
    greek = write_lines(tmp_path / "m", [row | {"text": "ναι"} for row in rows_of(speech[1])])
    flags = ["--train", greek, *tuning("parakeet")[4:], "--max-steps", 1]
    train(*flags, "--out", tmp_path / "new")
    assert "cannot write α ι ν, so it gets a new head" in capsys.readouterr().err
    with pytest.raises(UserError, match="cannot write"):
        train(*flags, "--out", tmp_path / "kept", "--tokens", "published")
    with pytest.raises(UserError, match="no CTC head"):
        train(*tuning("whisper"), "--out", tmp_path / "none", "--tokens", "published")


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("top", [0, 1])
def test_frozen_weights_cost_no_gradient_state_or_average(
    tuning, tmp_path, monkeypatch, family, top
):
    seen = []
    on_each_step(monkeypatch, lambda state, _: seen.append(state))
    flags = ["--train-layers", top, "--freeze-steps", 1, "--max-steps", 3, "--save-every", 1]
    train(*tuning(family), *flags, "--out", tmp_path)
    model, ema, optimizers = seen[0].model, seen[0].ema, seen[0].optimizers
    trained = set(model.trained_weights())
    for weight, average in zip(model.parameters(), ema.parameters(), strict=True):
        assert (weight is average) == (weight not in trained)
    assert {w for each in optimizers for g in each.param_groups for w in g["params"]} == trained
    now, before = (
        checkpoint.load(tmp_path / x).training["weights"] for x in ("last.pt", "previous.pt")
    )
    moved = {name for name in now if not now[name].equal(before[name])}
    layers = {name.split("layers.")[1][0] for name in moved if "layers." in name}
    assert layers == ({"1" if family == "wav2vec2" else "2"} if top else set())
    assert not any(word in name for name in moved for word in ("running", "subsampling"))


@pytest.mark.parametrize(
    ("family", "entries"),
    [("whisper", ["speed", "specaugment", "tempo"]), ("parakeet", ["encoder_mask"])],
)
def test_the_same_losses_when_resumed_and_on_two_ranks(tuning, speech, tmp_path, family, entries):
    flags = ["--train", write_lines(tmp_path / "m.jsonl", rows_of(speech[0])[:5])]
    flags += [*tuning(family)[2:], "--train-layers", 1, "--freeze-steps", 1, "--augment", *entries]
    longer = [*flags, "--max-steps", 9]
    train(*longer, "--out", tmp_path / "alone", "--save-every", 6)
    assert metric(tmp_path / "alone", "epoch")[5] > 1  # it is resumed past the first epoch
    shutil.copytree(
        tmp_path / "alone", tmp_path / "again", ignore=shutil.ignore_patterns("last.pt")
    )
    train(*longer, "--out", tmp_path / "again")
    for name in "loss", "valid_loss":
        assert metric(tmp_path / "again", name) == metric(tmp_path / "alone", name)
    flags += ["--max-steps", 3, "--dropout", 0]
    train(*flags, "--out", tmp_path / "one")
    run("train.py", *flags, "--out", tmp_path / "two", ranks=2)
    assert metric(tmp_path / "two", "loss") == pytest.approx(
        metric(tmp_path / "one", "loss"), rel=1e-3
    )


@pytest.mark.parametrize("family", ["whisper", "w2v-bert"])
def test_frozen_layers_encode_an_utterance_once_and_forgetting_changes_nothing(
    tuning, speech, tmp_path, monkeypatch, family
):
    def files():
        return {path: path.stat().st_mtime_ns for path in tmp_path.glob("cache/states/*/*")}

    monkeypatch.setenv("PLAINASR_CACHE", str(tmp_path / "cache"))
    flags = ["--train", speech[1], "--valid", speech[1], *tuning(family)[4:]]
    train(*flags, "--epochs", 2, "--out", tmp_path / "first")
    stored = files()
    assert 11 <= len(stored) <= 24  # the utterances and padding, which Whisper takes in two pieces
    train(*flags, "--epochs", 3, "--out", tmp_path / "first")  # resumed
    train(*flags, "--epochs", 2, "--batch-seconds", 3, "--out", tmp_path / "other batches")
    assert files() == stored
    for path in stored:
        path.write_bytes(path.read_bytes()[:99])
    monkeypatch.setattr(states.shutil, "disk_usage", lambda _: SimpleNamespace(free=1e9))
    train(*flags, "--epochs", 2, "--out", tmp_path / "forgetting")
    forgetting = metric(tmp_path / "forgetting", "loss")
    assert forgetting == metric(tmp_path / "first", "loss")[: len(forgetting)]
    assert all(path.stat().st_size == 99 for path in stored)


@pytest.mark.parametrize("family", [*FAMILIES, "ours"])
def test_running_blocks_twice_is_tried_before_giving_up(
    tuning, small, tmp_path, monkeypatch, capsys, family
):
    flags = (
        small if family == "ours" else [*tuning(family), "--train-layers", 2, "--freeze-steps", 0]
    )
    train(*flags, "--max-steps", 3, "--out", tmp_path / "roomy")
    tries, real, wrapped = [], memory.search_limits, []

    def search(edges, sizes, limits, fits, least):
        tries.append(1)
        return real(edges, sizes, limits, lambda *_: len(tries) > 1, least)

    def counting(*arguments, real=memory.checkpoint, **options):
        wrapped.append(1)
        return real(*arguments, **options)

    monkeypatch.setattr(memory, "search_limits", search)
    monkeypatch.setattr(memory, "checkpoint", counting)
    train(*flags, "--max-steps", 3, "--out", tmp_path / "tight")
    assert wrapped and "run twice" in capsys.readouterr().err
    np.testing.assert_allclose(*(metric(tmp_path / x, "loss") for x in ("roomy", "tight")), 1e-5)


def test_the_memory_trial_knows_that_a_short_row_may_cost_as_much_as_a_longer():
    def fits(rows, edge):
        return rows * max(edge, 400) <= 12_000

    assert memory.search_limits([100, 1500], [120, 8], [120, 8], fits, 400) == [30, 8]
