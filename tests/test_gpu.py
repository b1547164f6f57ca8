"""The fast path's parts together. These skip without a GPU."""

import warnings

import pytest
import torch
from helpers import (
    EFFECTS,
    finish,
    metric,
    rows_of,
    saved_by_transformers,
    saved_with_mels,
    start,
    train,
    write_tone,
)

import augment
import train as train_module
from harness.loading import load

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize("ranks", [1, 2])  # NCCL alone, then two Gloo ranks that share the card
def test_compiled_accumulated_and_distributed(small, tmp_path, ranks):
    flags = [*small, "--width", 64, "--max-steps", 12, "--batch-seconds", 16, "--dropout", 0]
    flags += ["--augment-ramp", 0.01]
    train(*flags, "--out", tmp_path / "cpu")
    fast = ["--device", "cuda", "--compile", "on", "--micro-seconds", 4, "--workers", 2]
    fast += ["--precision", "auto", "--out", tmp_path / "gpu"]
    _, err = finish(start("train.py", *flags, *fast, ranks=ranks, CUDA_VISIBLE_DEVICES="0"))
    assert "cannot run" not in err
    assert metric(tmp_path / "gpu", "loss") == pytest.approx(
        metric(tmp_path / "cpu", "loss"), rel=0.05
    )


@pytest.mark.parametrize("precision", ["auto", "fp16"])
def test_the_demo_learns(tmp_path, capsys, precision):
    train("--out", tmp_path, "--precision", precision)
    assert metric(tmp_path, "wer")[-1] <= 0.05 and "warning" not in capsys.readouterr().err


@pytest.mark.parametrize(
    "name",
    [name for name, effect in EFFECTS.items() if effect.domain not in ("utterances", "workers")],
)
def test_an_effect_does_what_it_does_on_a_cpu(name, tmp_path):
    effect, source = EFFECTS[name], write_tone(tmp_path / "noise.wav")
    text = name + f"[source={source}]" * bool(effect.source)
    [entry] = augment.parse([text])
    draws = augment.draw([entry], augment.hash_keys(0, 0, torch.arange(3).numpy()), 0)
    torch.manual_seed(0)
    x = torch.rand((3, 9000) if entry.domain in ("signal", "context") else (3, 200, 257))
    lengths = torch.tensor([x.shape[1], x.shape[1] // 2, 50])
    if entry.domain == "context":
        x, lengths = torch.zeros(3, 2), torch.full((3,), 2)
    found, _ = augment.apply(entry.domain, x.cuda(), lengths, draws)
    expected, _ = augment.apply(entry.domain, x, lengths, draws)
    if name in ("dropout", "add", "multiply"):  # each kind of device has its own generator
        assert found.std().item() == pytest.approx(expected.std().item(), rel=0.05)
    else:
        torch.testing.assert_close(found.cpu(), expected, atol=0.01, rtol=0.01)


@pytest.mark.parametrize("head", ["attention", "transducer"])
@pytest.mark.parametrize("variant", [None, "wav2vec2-base", "wavlm-large", "parakeet", "whisper"])
def test_heads_and_pretrained_encoders_train_and_transcribe(speech, tmp_path, head, variant):
    flags = ["--train", speech[0], "--valid", speech[1], "--head", head, "--max-steps", 4]
    flags += ["--dropout", 0, "--augment", "none", "--log-every", 1]
    if variant:
        save = saved_with_mels if variant in ("parakeet", "whisper") else saved_by_transformers
        save(tmp_path / "model", variant)
        flags += ["--pretrained", tmp_path / "model"]
    for device, precision in ("cpu", "fp32"), ("cuda", "auto"):
        train(*flags, "--precision", precision, "--device", device, "--out", tmp_path / device)
    expected = metric(tmp_path / "cpu", "loss")
    assert metric(tmp_path / "cuda", "loss") == pytest.approx(expected, rel=0.05)
    recognise = load(tmp_path / "cuda", mode=head, beam=4, device="cuda:0")
    assert recognise(rows_of(speech[1])[0]["audio_filepath"]).duration > 0


def test_a_real_memory_limit_is_found_and_kept(speech, tmp_path, capsys):
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(0.9e9 / torch.cuda.mem_get_info()[1])
    try:
        flags = ["--train", *[speech[0]] * 4, "--valid", speech[1], "--out", tmp_path]
        flags += ["--preset", "small", "--subsampling", 2, "--batch-seconds", 200]
        train(*flags, "--max-steps", 8)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert (
        "accumulation up to 1\n" not in capsys.readouterr().err
        and metric(tmp_path, "step")[-1] == 8
    )


def test_a_step_waits_for_the_device_seven_times(small, tmp_path, monkeypatch):
    step, waits = train_module.train_step, []

    def counting_step(*arguments):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            figures = step(*arguments)
            torch.cuda.set_sync_debug_mode("default")
        waits.append(sum("called a synchronizing" in str(each.message) for each in caught))
        return figures

    monkeypatch.setattr(train_module, "train_step", counting_step)
    train(*small, "--device", "cuda", "--max-steps", 20, "--augment-ramp", 0.01, "--out", tmp_path)
    assert max(waits[10:]) <= 7  # by then, the filters are on the device
