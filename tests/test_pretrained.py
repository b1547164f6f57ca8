"""transformers is the reference: it saves small random models of each layout, and runs them."""

import json
import shutil

import numpy as np
import pytest
import soundfile
import torch
import transformers
from helpers import VARIANTS, metric, read_lines, rows_of, saved_by_transformers, train, write_lines

import decode
import transcribe
from console import UserError
from extras.pretrained import hub, published, wav2vec2
from harness import checkpoint, decode_command
from harness.layout import is_published
from harness.loading import load_model
from model import Model

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("base")
    saved_by_transformers(folder, kind="ForPreTraining")
    return folder


@pytest.fixture
def tuning(speech, base):
    flags = ["--train", speech[0], "--valid", speech[1], "--pretrained", base]
    return [*flags, "--batch-seconds", 8, "--log-every", 1, "--device", "cpu"]


def assert_hears_alike(source, reference, waves, order, dtype=torch.float32, scale=torch.clone):
    extractor = transformers.Wav2Vec2FeatureExtractor.from_pretrained(source)
    batch = torch.nn.utils.rnn.pad_sequence(waves, batch_first=True, padding_value=0.3)
    model = load_model(source, CPU).recogniser.trained.model.to(dtype)
    output = model.infer(batch.to(dtype), torch.tensor([len(x) for x in waves]))
    for wave, log_probs, length in zip(waves, output.log_probs, output.lengths, strict=True):
        with torch.no_grad():
            inputs = extractor(wave.numpy(), sampling_rate=16000, return_tensors="pt").input_values
            expected = reference.to(dtype)(inputs.to(dtype)).logits[0].log_softmax(-1)[:, order]
        torch.testing.assert_close(scale(log_probs[:length]), scale(expected), atol=1e-3, rtol=0)


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_padded_batch_equals_transformers_on_each_row_alone(tmp_path, variant):
    reference = saved_by_transformers(tmp_path, variant)
    waves = [0.1 * torch.randn(24_000), 1e-4 * torch.randn(7001), 0.1 + 0.01 * torch.randn(800)]
    assert_hears_alike(tmp_path, reference, waves, [6, 0, 1, 2, 3, 4, 5, 7])


def test_real_weights_equal_transformers_and_read_real_speech(real):
    rows = sorted(rows_of(real("librispeech/dev-clean-2.jsonl")), key=lambda row: row["duration"])
    waves = [
        torch.from_numpy(soundfile.read(rows[i]["audio_filepath"], n, 6000, dtype="float32")[0])
        for i, n in ((3, 9000), (41, 13_000))
    ]
    name = "facebook/wav2vec2-base-960h"
    try:
        reference = transformers.Wav2Vec2ForCTC.from_pretrained(name).eval()
    except OSError:
        pytest.skip("needs the Hugging Face hub")
    # In float32, transformers' own log-probabilities are up to 0.004 from those in float64.
    waves.append(0.003 * waves[0])
    assert_hears_alike(name, reference, waves, range(32), scale=torch.exp)
    assert_hears_alike(name, reference, waves, range(32), torch.float64)
    said = transcribe.load(name)(rows[41]["audio_filepath"]).text
    assert decode.count_errors([rows[41]["text"].lower()], [said]).cer < 0.1


def test_a_long_row_is_encoded_in_pieces_whatever_is_beside_it(tmp_path, monkeypatch):
    saved_by_transformers(tmp_path, "wavlm-base")
    model, waves = load_model(tmp_path, CPU).recogniser.trained.model, torch.randn(3, 16_000)
    lengths = torch.tensor([16_000, 6480, 0])
    whole = model.infer(waves, lengths)
    monkeypatch.setattr("extras.pretrained.wav2vec2._MOST_FRAMES", 20)
    cut = model.infer(waves, lengths)
    assert cut.lengths.equal(whole.lengths) and cut.log_probs.shape == whole.log_probs.shape
    torch.testing.assert_close(cut.log_probs[1, :20], whole.log_probs[1, :20])
    second = model.infer(waves[:1, 6400:12_880], lengths[1:2])
    torch.testing.assert_close(cut.log_probs[0, 20:40], second.log_probs[0])


def test_a_cached_bin_file_needs_no_network(monkeypatch):
    cache = {"pytorch_model.bin": "cached.bin"}
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.try_to_load_from_cache", lambda _, name: cache.get(name))
    assert hub.find("a/b", "model.safetensors", "pytorch_model.bin").name == "cached.bin"


def test_cached_weights_never_wait_for_a_licence(monkeypatch):
    cache = {"model.safetensors": "cached.safetensors"}
    monkeypatch.setattr("huggingface_hub.try_to_load_from_cache", lambda _, name: cache.get(name))
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *_: pytest.fail("it asked"))
    assert hub.licence("a/b") == "not stated with its files"


def test_old_names_in_a_bin_file_give_the_same_model(tmp_path):
    reference = saved_by_transformers(tmp_path)
    (tmp_path / "model.safetensors").unlink()
    old = {
        "parametrizations.weight.original0": "weight_g",
        "parametrizations.weight.original1": "weight_v",
    }
    weights = reference.state_dict()
    for new, name in old.items():
        weights = {key.replace(new, name): value for key, value in weights.items()}
    torch.save(weights, tmp_path / "pytorch_model.bin")
    assert_hears_alike(tmp_path, reference, [torch.randn(4000)], [6, 0, 1, 2, 3, 4, 5, 7])


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("config.json", {"model_type": "bert"}, "is a bert model"),
        ("config.json", {"adapter_attn_dim": 16}, "has adapter_attn_dim 16"),
        ("config.json", {"intermediate_size": 8}, "do not fit its config.json"),
        ("preprocessor_config.json", {"sampling_rate": 8000}, "has sampling_rate 8000"),
        ("preprocessor_config.json", b"{", "is not a JSON object"),
        ("model.safetensors", b"version https://git-lfs", "is damaged"),
        ("model.safetensors", None, "has no model.safetensors"),
        ("vocab.json", None, "no CTC head.*--pretrained"),
    ],
)
def test_a_model_that_cannot_be_used_is_refused_with_the_cause(tmp_path, name, change, message):
    saved_by_transformers(tmp_path)
    if isinstance(change, dict):
        change = json.dumps(json.loads((tmp_path / name).read_text()) | change).encode()
    (tmp_path / name).write_bytes(change) if change else (tmp_path / name).unlink()
    with pytest.raises(UserError, match=message):
        load_model(tmp_path, CPU)


def test_a_pickle_is_never_run(tmp_path):
    saved_by_transformers(tmp_path)
    (tmp_path / "model.safetensors").unlink()
    torch.save({"weight": Trap(tmp_path / "sprung")}, tmp_path / "pytorch_model.bin")
    with pytest.raises(UserError, match="never run"):
        load_model(tmp_path, CPU)
    assert not (tmp_path / "sprung").exists()


def test_no_network_is_a_clear_error_and_a_mistyped_run_is_not_sent_to_the_hub(
    tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UserError, match="^there is no folder runs/typo here.*the network"):
        load_model("runs/typo", CPU)
    assert capsys.readouterr().err.startswith("there is no folder runs/typo here")
    (tmp_path / "runs").mkdir()
    assert not is_published("runs/typo")


def test_a_published_model_decodes_even_the_shortest_clips_in_lower_case(tmp_path, speech):
    saved_by_transformers(tmp_path)
    rows = rows_of(speech[1])[:2]
    for samples in 0, 1, 399, 800:
        soundfile.write(tmp_path / f"{samples}.wav", np.full(samples, 0.1), 16000)
        rows.append({"audio_filepath": f"{samples}.wav", "text": "no"})
    manifest = write_lines(tmp_path / "m.jsonl", rows)
    decode_command.main(
        [str(tmp_path), str(manifest), "--beam", "2", "--output", str(tmp_path / "o")]
    )
    said = [row["pred_text"] for row in read_lines(tmp_path / "o")]
    assert len(said) == 6 and set() < set("".join(said)) <= set("eon' ")


def test_the_head_learns_first_and_the_front_end_never(tuning, base, tmp_path, capsys):
    encoder = wav2vec2.WaveEncoder(published.read_layout(str(base)))
    published.load_weights(Model(encoder, 1), str(base))
    start = encoder.state_dict()

    def moved(steps):
        train(*tuning, "--out", tmp_path, "--freeze-steps", 3, "--max-steps", steps)
        weights = checkpoint.load(tmp_path / "last.pt").training["weights"]
        names = (name.removeprefix("encoder.") for name in weights if name.startswith("encoder."))
        return {
            name.split(".")[0]
            for name in names
            if not weights[f"encoder.{name}"].equal(start[name])
        }

    assert moved(3) == set()
    assert moved(6) == {"feature_projection", "transformer", "masked_spec_embed"}
    config = checkpoint.load(tmp_path).config
    assert (config.optimizer, config.tokens) == (
        "adamw",
        "char",
    ) and config.encoder_lr < config.lr / 10
    assert config.augment == ("speed", "encoder_mask")


def test_the_run_is_complete_without_its_source(tuning, base, speech, tmp_path):
    shutil.copytree(base, tmp_path / "copy")
    flags = [*tuning, "--pretrained", tmp_path / "copy", "--out", tmp_path / "run"]
    train(*flags, "--max-steps", 2)
    shutil.rmtree(tmp_path / "copy")
    train(*flags, "--max-steps", 4)
    train(
        "--train", speech[1], "--init", tmp_path / "run", "--out", tmp_path / "on", "--max-steps", 1
    )
    assert metric(tmp_path / "run", "step")[-1] == 4
    assert checkpoint.load(tmp_path / "on").layout["do_normalize"] is True
    assert transcribe.load(tmp_path / "run")(rows_of(speech[1])[0]["audio_filepath"]).duration > 0


def test_patience_and_warnings_wait_out_the_plateau(tuning, tmp_path, capsys):
    slow = ["--lr", 1e-9, "--encoder-lr", 1e-9]
    train(*tuning, *slow, "--out", tmp_path, "--max-steps", 8, "--valid-every", 1, "--patience", 1)
    assert len(metric(tmp_path, "wer")) == 8 and min(metric(tmp_path, "wer")) > 0.9
    assert "warning:" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--augment", "specaugment"], "specaugment.*domain features"),
        (["--augment", "speed", "tempo"], "tempo.*domain spectrogram"),
        (["--augment", "dropout"], "Add domain=signal"),
        (["--streaming"], "takes whole utterances"),
        (["--layers", 3], "Leave --layers out"),
        (["--pretrained", "nowhere"], "neither a folder"),
    ],
)
def test_what_cannot_apply_is_refused_by_name(tuning, tmp_path, flags, message):
    with pytest.raises(UserError, match=message):
        train(*tuning, *flags, "--out", tmp_path)


@pytest.mark.parametrize("flags", [["--augment", "encoder_mask"], ["--freeze-steps", 5]])
def test_its_settings_need_a_pretrained_encoder(small, tmp_path, flags):
    with pytest.raises(UserError, match="--pretrained"):
        train(*small, *flags, "--out", tmp_path)


@pytest.mark.parametrize("head", ["ctc", "attention", "transducer"])
def test_a_resumed_run_has_exactly_the_same_losses_with_dropout_and_masks(tuning, tmp_path, head):
    flags = [*tuning, "--head", head, "--max-steps", 6, "--freeze-steps", 2, "--precision", "bf16"]
    train(*flags, "--out", tmp_path / "alone", "--save-every", 3)
    shutil.copytree(tmp_path / "alone", tmp_path / "again")
    (tmp_path / "again" / "last.pt").unlink()
    train(*flags, "--out", tmp_path / "again")
    assert metric(tmp_path / "again", "loss") == metric(tmp_path / "alone", "loss")
    assert checkpoint.load(tmp_path / "alone" / "previous.pt").training["progress"]["step"] == 3


def test_the_blank_is_the_tokenizers_where_the_config_has_another(tmp_path):
    saved_by_transformers(tmp_path)
    right = load_model(tmp_path, torch.device("cpu")).recogniser.trained
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"pad_token_id": 0}))
    found = load_model(tmp_path, torch.device("cpu")).recogniser.trained
    assert found.model.head.bias.equal(right.model.head.bias) and found.tokenizer == right.tokenizer
