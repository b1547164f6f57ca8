"""These run over every entry of `BLOCKS`, so a new block is held to the same promises."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F

import audio
import model as model_module
import text
from extras.older import UtteranceEncoder, log_mels
from model import (
    BLOCKS,
    Dropout,
    Encoder,
    Model,
    attention,
    ctc_losses,
    linear,
    spectrogram,
    to_device,
)

every_block = pytest.mark.parametrize("encoder", BLOCKS)


def build(encoder, subsampling=4):
    torch.manual_seed(0)
    return Model(Encoder(encoder, layers=2, width=32, subsampling=subsampling), 10)


def outputs(model, waves, lengths):
    return model.infer(waves, torch.tensor(lengths))


def features(waves, lengths, encoder=Encoder):
    return encoder.features(waves, torch.tensor(lengths))


def loss_of(model, waves, lengths):
    targets = torch.tensor([[2, 3]] * 2), torch.tensor([2, 2])
    _, losses = model(waves, torch.tensor(lengths), *targets)
    return sum(losses.values()).sum()


def test_the_constants_that_it_repeats_are_those_of_the_other_files():
    assert (model_module.SAMPLE_RATE, model_module.BLANK) == (audio.SAMPLE_RATE, text.BLANK)


@every_block
@pytest.mark.parametrize("subsampling", [2, 4, 8])
def test_padding_changes_nothing(encoder, subsampling):
    model = build(encoder, subsampling)  # in training mode, where a BatchNorm would show
    lengths = [16000, 16001, 16159, 16160, 0, 32_000]
    waves = torch.randn(len(lengths), 32_000)  # so the padding is noise
    with torch.no_grad():
        together, frames, _ = outputs(model, waves, lengths)
        for row, length in enumerate(lengths[:-1]):
            alone = outputs(model, waves[row : row + 1, :length], [length])[0][0]
            assert len(alone) == frames[row] == model.encoder.framing.frames(length)
            assert len(alone) == math.ceil((length // 160 + 1) / subsampling)
            torch.testing.assert_close(together[row, : frames[row]], alone, atol=1e-4, rtol=0)


@every_block
def test_every_weight_gets_a_gradient(encoder):
    model = build(encoder)
    loss_of(model, torch.randn(2, 8000), [8000, 5000]).backward()
    assert [
        name
        for name, weight in model.named_parameters()
        if weight.grad is None or not weight.grad.any()
    ] == []


@every_block
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_silence_and_a_square_wave_stay_finite_under_autocast(encoder, dtype):
    model = build(encoder)
    waves = torch.stack([torch.zeros(8000), torch.sin(torch.arange(8000) / 5).sign()])
    with torch.autocast("cpu", dtype):
        loss = loss_of(model, waves, [8000, 8000])
    loss.backward()
    assert loss.dtype == torch.float32
    assert all(weight.grad.isfinite().all() for weight in model.parameters())


@every_block
def test_a_block_compiles_whole_and_once_for_all_layers(encoder):
    model, waves, graphs = build(encoder), torch.randn(2, 8000), []
    expected = loss_of(model, waves, [8000, 5000])

    def counting(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    torch._dynamo.reset()
    for block in model.encoder.blocks:
        block.compile(fullgraph=True, dynamic=False, backend=counting)
    torch.testing.assert_close(loss_of(model, waves, [8000, 5000]), expected)
    loss_of(model, waves, [7000, 300 * 16]).backward()  # other lengths, the same shape
    assert len(graphs) == 1


def test_the_spectrogram_is_torchs():
    wave = torch.randn(1, 5000)
    expected = torch.stft(
        wave, 512, 160, 400, torch.hann_window(400), pad_mode="constant", return_complex=True
    )
    torch.testing.assert_close(
        spectrogram(wave, torch.tensor([5000]))[0], expected.abs().square().mT, atol=1e-3, rtol=1e-3
    )


@pytest.mark.parametrize("encoder", [Encoder, UtteranceEncoder])
def test_the_recordings_level_does_not_matter(encoder):
    wave = torch.randn(1, 8000)
    loud, quiet = (features(wave * level, [8000], encoder)[0] for level in (1, 1e-4))
    torch.testing.assert_close(loud, quiet, atol=1e-3, rtol=0)


def swelling():
    torch.manual_seed(0)
    return torch.randn(1, 32_000) * torch.linspace(0.01, 1, 32_000)


def test_released_features_ignore_digital_silence():
    alone = log_mels(*spectrogram(swelling(), torch.tensor([32_000])))
    padded = features(F.pad(swelling(), (16_000, 0)), [48_000], UtteranceEncoder)
    torch.testing.assert_close(padded[0][:, 100:], alone, atol=0.05, rtol=0)


@pytest.mark.parametrize("room_tone, offset", [(0, 0), (0, 0.3), (0.005, 0), (0.005, -0.01)])
def test_a_long_pause_and_an_offset_do_not_move_the_features_of_speech(room_tone, offset):
    alone = features(swelling(), [32_000])[0]
    wave = torch.cat([room_tone * torch.randn(1, 96_000), swelling()], 1) + offset
    torch.testing.assert_close(
        features(wave, [128_000])[0][:, 603:], alone[:, 3:], atol=0.02, rtol=0
    )


def test_a_microphones_colour_is_taken_out_but_an_empty_band_stays_empty():
    wave, alone = swelling(), features(swelling(), [32_000])[0]
    dull = features(wave + 0.7 * wave.roll(1, 1), [32_000])[0]
    assert (dull - alone)[:, 5:, 20:].abs().mean() < 0.03
    spectrum = torch.fft.rfft(wave)
    spectrum[:, 8000:] *= 1e-5  # above 4 kHz
    assert features(torch.fft.irfft(spectrum), [32_000])[0][0, 5:-5, 68:].max() < -1.5


def test_attention_sees_distance_and_not_position():
    attend, x = model_module._Attention(32), torch.randn(1, 6, 32)
    table, real = (
        model_module.rotary_table(torch.arange(50), 32),
        torch.ones(1, 6, dtype=torch.bool),
    )
    early, late, spread = (
        attend(x, real, table[:, places]) for places in (slice(6), slice(40, 46), slice(0, 48, 8))
    )
    torch.testing.assert_close(early, late, atol=1e-5, rtol=0)
    assert (early - spread).abs().max() > 1e-3


def test_ctc_equals_the_sum_over_all_alignments():
    log_probs = torch.randn(1, 5, 3).log_softmax(-1)
    total = sum(
        log_probs[0, range(5), path].sum().exp()
        for path in itertools.product(range(3), repeat=5)
        if [token for token, _ in itertools.groupby(path) if token] == [1, 1, 2]
    )
    loss = ctc_losses(log_probs, torch.tensor([5]), torch.tensor([[1, 1, 2]]), torch.tensor([3]))
    torch.testing.assert_close(loss[0], -total.log())


def attention_inputs(channels):
    torch.manual_seed(0)
    q, k, v = torch.randn(3, 2, 4, 9, channels)
    return q, k, v, (torch.arange(9) < torch.tensor([[9], [4]]))[:, None, None]


def test_attention_written_out_equals_the_fused_kernel():
    *qkv, mask = attention_inputs(28)
    found = attention(*(each.bfloat16() for each in qkv), mask)
    assert torch.allclose(found.float(), F.scaled_dot_product_attention(*qkv, mask), atol=0.03)


@pytest.mark.parametrize("causal", [False, True])
def test_padding_a_head_for_a_gpu_changes_nothing(monkeypatch, causal):
    *qkv, mask = attention_inputs(28)
    mask, sizes, fused = None if causal else mask, [], F.scaled_dot_product_attention

    def watched(q, *rest, **named):
        sizes.append(q.shape[-1])
        return fused(q, *rest, **named)

    expected = fused(*qkv, mask, is_causal=causal)
    monkeypatch.setattr(F, "scaled_dot_product_attention", watched)
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    assert torch.allclose(attention(*qkv, mask), expected, atol=1e-6) and sizes == [32]


@pytest.mark.parametrize("share", [0.1, 0.5, 0.9])
def test_dropout_drops_its_share_everywhere_and_keeps_the_mean(share):
    torch.manual_seed(0)
    x = torch.ones(50_001, 4, 1, requires_grad=True)  # each column has other bits of a number
    y = Dropout(share)(x)
    assert (y == 0).float().mean(0).flatten().tolist() == pytest.approx([share] * 4, abs=0.01)
    assert y.max().item() == pytest.approx(1 / (1 - share))
    y.sum().backward()
    assert x.grad.equal(y) and Dropout(share).eval()(x) is x
    assert Dropout(share)(torch.ones(3, 7)).shape == (3, 7)


@pytest.mark.parametrize("device, waits", [("cuda", False), ("mps", True)])
def test_only_a_copy_to_mps_is_waited_for(monkeypatch, device, waits):
    def to(x, device, non_blocking):
        return not (non_blocking and x is pinned)

    pinned = torch.ones(1)
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda x: pinned)
    monkeypatch.setattr(torch.Tensor, "to", to)
    assert to_device(torch.ones(1), torch.device(device)) is waits


@pytest.mark.parametrize("shape", [(3, 200, 64), (700, 64), (2, 5, 64)])
def test_a_linear_layer_as_a_convolution_is_torchs(monkeypatch, shape):
    monkeypatch.setattr("model._IS_WIDE_AMD", True)
    x, weight, bias = (torch.randn(each, requires_grad=True) for each in (shape, (9, 64), 9))
    found = []
    for function in linear, torch.nn.functional.linear:
        y = function(x, weight, bias)
        found.append([y, *torch.autograd.grad(y.square().mean(), [x, weight, bias])])
    torch.testing.assert_close(*found, atol=1e-4, rtol=1e-4)
