"""What saves time changes no result."""

import copy
import os

import pytest
import soundfile
import torch
from helpers import settings_of, tone, train
from torch.utils._python_dispatch import TorchDispatchMode

import augment
import data
from config import Config
from extras.decoders import few_tokens
from harness import machine, memory, progress, workers
from harness.casts import cast_together
from harness.decoded import KeepDecoded
from manifest import Row
from model import Encoder, Model
from text import Normalizer, train_tokenizer


class Counting(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.count += not function.overloadpacket.__name__.startswith("empty")
        return function(*args, **kwargs or {})


def test_weights_cast_together_give_the_same_gradients_in_fewer_operations():
    torch.manual_seed(0)
    plain = Model(Encoder("conformer", 2, 32, 4), 9)
    together, counts = copy.deepcopy(plain), []
    cast_together(together.encoder.blocks)
    inputs = torch.randn(2, 8000), torch.tensor([8000, 5000]), torch.ones(2, 1).long()
    for model in plain, together:
        with Counting() as mode:
            with torch.autocast("cpu", torch.bfloat16):
                _, losses = model(*inputs, torch.tensor([1, 1]))
            sum(losses.values()).sum().backward()
        counts.append(mode.count)
    assert counts[1] <= counts[0] - 2 * 34
    for ours, usual in zip(together.parameters(), plain.parameters(), strict=True):
        assert ours.grad.equal(usual.grad)
    assert together.infer(*inputs[:2]).log_probs.equal(plain.infer(*inputs[:2]).log_probs)


def test_augmenting_more_utterances_takes_no_more_operations():
    entries, counts = augment.parse(Config().augment), []
    for size in 64, 64, 256:  # the first fills the caches
        lengths = torch.arange(size) * 1600 // size + 3200
        draws = augment.draw(entries, augment.hash_keys(0, 0, range(size)), 1)
        with Counting() as mode:
            Encoder.features(torch.randn(size, 4800), lengths, lambda *x: augment.apply(*x, draws))  # noqa: B023
        counts.append(mode.count)
    assert counts[2] <= 1.05 * counts[1]


def test_a_kept_utterance_is_read_again_once_its_file_changes(tmp_path):
    soundfile.write(path := tmp_path / "a.wav", tone(), 16000)
    row, read = Row("m", 1, str(path), "a", 1.0), []
    tokenizer = train_tokenizer(["a"], "a", "char", 0, Normalizer())
    load = KeepDecoded(lambda *x: read.append(1) or data.load_utterance(*x))
    assert load(row, tokenizer).wave.equal(load(row, tokenizer).wave) and len(read) == 1
    soundfile.write(path, 0 * tone(), 16000)
    os.utime(path, (1, 1))
    assert not load(row, tokenizer).wave.any()
    path.unlink()
    assert load(row, tokenizer).problem == "is missing"


def test_a_start_on_a_large_corpus_plans_one_epoch(small, tmp_path, monkeypatch):
    monkeypatch.setattr(progress, "QUICKLY_PLANNED", 10)
    planned, real = [], data.buckets.cut
    monkeypatch.setattr(data.buckets, "cut", lambda *x: planned.append(1) or real(*x))
    train(*small[:4], "--epochs", 30, "--dry-run", "--out", tmp_path)
    assert len(planned) == 1


def test_a_larger_step_gets_more_workers(monkeypatch):
    monkeypatch.setattr(workers, "cores", lambda: 24)
    monkeypatch.setattr(machine, "choose_precision", lambda *_: "bf16")
    chosen = (
        machine.choose_precision_and_workers(settings_of(batch_seconds=x), torch.device("cuda"))
        for x in (90, 670, 3200)
    )
    assert [each.workers for each in chosen] == [8, 20, 23]


@pytest.mark.parametrize(("free", "expected"), [(1, True), (60, False)])
def test_an_internal_error_is_a_lack_of_memory_only_on_a_full_card(monkeypatch, free, expected):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (free, 80))
    assert memory.is_out_of_memory(RuntimeError("cuFFT error: CUFFT_INTERNAL_ERROR")) == expected
    assert memory.is_out_of_memory(RuntimeError("CUBLAS_STATUS_ALLOC_FAILED"))


def test_a_gpu_does_not_plan_cudnns_attention_for_each_shape(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    torch.backends.cuda.enable_cudnn_sdp(True)
    assert machine.find_device(None).type == "cuda" and not torch.backends.cuda.cudnn_sdp_enabled()


@pytest.mark.parametrize("shape", [(1,), (3,), (2, 4), (4, 5), (20, 5)])
@torch.inference_mode()
def test_a_search_with_few_tokens_computes_what_torch_does(shape):
    torch.manual_seed(0)
    x, table, layer = torch.randn(*shape, 16), torch.randn(300, 16), few_tokens.Linear(16, 24)
    torch.testing.assert_close(few_tokens.logits(x, table), x @ table.T)
    torch.testing.assert_close(layer(x), x @ layer.weight.T + layer.bias)
    q, (k, v) = torch.randn(2, 3, shape[-1], 8), torch.randn(2, 2, 3, 8, 50).mT
    expected = torch.nn.functional.scaled_dot_product_attention(q, k, v)
    torch.testing.assert_close(few_tokens.attention(q, k, v, None), expected)
