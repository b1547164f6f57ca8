import pytest
import torch
import torch.nn.functional as F

from runtime import kernels
from runtime.kernels import Dropout, attention


def inputs(channels):
    torch.manual_seed(0)
    q, k, v = torch.randn(3, 2, 4, 9, channels)
    return q, k, v, (torch.arange(9) < torch.tensor([[9], [4]]))[:, None, None]


def test_attention_written_out_equals_the_fused_kernel():
    *qkv, mask = inputs(28)
    found = attention(*(each.bfloat16() for each in qkv), mask)
    assert torch.allclose(found.float(), F.scaled_dot_product_attention(*qkv, mask), atol=0.03)


@pytest.mark.parametrize("causal", [False, True])
def test_padding_a_head_for_a_gpu_changes_nothing(monkeypatch, causal):
    *qkv, mask = inputs(28)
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
    monkeypatch.setattr(torch.Tensor, "to", lambda x, device, non_blocking: not non_blocking)
    assert kernels.moved(torch.ones(1), torch.device(device)) is waits
