"""w2v-BERT against transformers, by itself and as a CTC model that someone has fine-tuned."""

import pytest
import torch
import transformers
from helpers import decoded, read_lines, rows_of, train
from stand_ins import saved_w2v_bert
from torch.nn.utils.rnn import pad_sequence

import audio
import export
from config import Config
from console import UserError
from extras.pretrained import hub, published, recipes
from harness.loading import load
from model import Model

LENGTHS = 24_000, 7001, 12_880, 1280, 560


def padded(waves):
    return pad_sequence(waves, True, 0.3), torch.tensor([len(wave) for wave in waves])


def assert_states_agree(source, reference, extractor, waves, depth):
    with torch.device("meta"):
        size = Config(layers=1, width=8, subsampling=2, dropout=0)
        ours = published.encoder(published.read_layout(source), size)
    published.load_weights(Model(ours, 1).eval(), source, assign=True)
    assert len(ours.layers) == depth
    del reference.encoder.layers[depth:]
    with torch.no_grad():
        states = ours.published_states(*ours.features(*padded(waves)))
        for wave, found in zip(waves, states, strict=True):
            inputs = extractor(wave.numpy(), sampling_rate=16000, return_tensors="pt")
            frames = int(inputs.attention_mask.sum())
            assert frames == ours.framing.frames(len(wave))
            expected = reference(**inputs).last_hidden_state[0, :frames]
            torch.testing.assert_close(found[:frames], expected, atol=2e-3, rtol=0)


def test_a_padded_batch_has_the_states_of_transformers(tmp_path):
    reference, extractor = saved_w2v_bert(tmp_path)
    waves = [0.1 * torch.randn(length) for length in LENGTHS[:4]]
    assert_states_agree(str(tmp_path), reference, extractor, waves, depth=3)
    with pytest.raises(UserError, match="no CTC head"):
        load(tmp_path)


def test_so_has_the_published_model(real):
    name = "facebook/w2v-bert-2.0"
    if not hub.find(name, "model.safetensors", download=False):
        pytest.skip(f"needs {name}, which is 2.3 GB, in the hub's cache")
    reference = transformers.AutoModel.from_pretrained(name).eval()
    extractor = transformers.AutoFeatureExtractor.from_pretrained(name)
    wave = audio.read(rows_of(real("malayalam/test.jsonl"))[0]["audio_filepath"])
    assert_states_agree(name, reference, extractor, [wave[:32_000], wave[9000:26_001]], depth=15)


@pytest.mark.parametrize("add_adapter", [False, True])
def test_a_ctc_model_has_the_scores_of_transformers(tmp_path, add_adapter):
    reference, extractor = saved_w2v_bert(tmp_path, with_head=True, add_adapter=add_adapter)
    waves = [0.1 * torch.randn(length) for length in LENGTHS]
    model = load(tmp_path, device="cpu").model
    output = model.infer(*padded(waves))
    for wave, found, frames in zip(waves[:4], output.log_probs, output.lengths, strict=False):
        inputs = extractor(wave.numpy(), sampling_rate=16000, return_tensors="pt")
        unpadded = inputs.input_features[:, : inputs.attention_mask.sum()]
        expected = reference(unpadded).logits[0].log_softmax(1).roll(1, 1)
        assert frames == len(expected) == model.encoder.framing.frames(len(wave))
        torch.testing.assert_close(found[:frames], expected, atol=2e-3, rtol=0)


@pytest.mark.parametrize("with_head", [False, True])
def test_it_trains_and_is_exported(speech, tmp_path, capsys, with_head):
    saved_w2v_bert(tmp_path / "base", with_head, add_adapter=with_head)
    flags = ["--train", speech[0], "--valid", speech[1], "--pretrained", tmp_path / "base"]
    train(*flags, "--max-steps", 2, "--batch-seconds", 8, "--out", tmp_path / "run")
    if with_head:  # which it keeps
        first = read_lines(tmp_path / "run" / "metrics.jsonl")[0]
        assert first["cer"] == decoded(capsys, tmp_path / "base", speech[1])[0]["cer"]
    export.main([str(tmp_path / "run"), str(tmp_path / "x"), "--format", "safetensors"])
    here, there = (decoded(capsys, tmp_path / x, speech[1])[0] for x in ("run", "x"))
    assert here["character_errors"] == there["character_errors"]


def test_its_top_layers_train_only_on_a_gpu():
    layout = {"model_type": published.BERT, "num_hidden_layers": 15, "is_topped": True}
    on_cpu, on_gpu = (recipes.defaults(Config(), layout, 0.9, x, False) for x in (True, False))
    assert (on_cpu["train_layers"], on_gpu["train_layers"]) == (0, 5)
