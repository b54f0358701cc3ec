"""Builds that are right, and that a careless draw or reference would fail or leave undecided."""

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.nn import functional

from stitch.verify.verifier import Judge
from tests.support import DEVICES, capture_module
from tests.verify.test_verifier import candidate_for


class Awkward(nn.Module):
    def __init__(self):
        super().__init__()
        self.bags = nn.EmbeddingBag(20, 32, mode="mean")

    def forward(self, ids, offsets, amounts, parts, x):
        rests = (x - x.half().float(), (x.sin() * 3).bfloat16().float())
        return self.bags(ids, offsets), amounts // parts, amounts % (parts + 1), *rests


class Padded(nn.Module):
    def forward(self, q, k, v, real):
        return functional.scaled_dot_product_attention(q, k, v, real[:, None, None])


class Decoder(nn.Module):
    """Long enough for several tiles of keys, and for a product of few rows to be split along its sum."""

    def __init__(self):
        super().__init__()
        self.norm, self.qkv, self.head = nn.LayerNorm(128), nn.Linear(128, 384), nn.Linear(4096, 64)

    def forward(self, x):
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, 2, 64)).permute(2, 0, 3, 1, 4)
        x = x + functional.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)
        return x, self.head(x[:, :32].flatten(1))


def verified(model, inputs, device, dynamic_shapes=None):
    captured = capture_module(model.to(device).eval(), [x.to(device) for x in inputs], dynamic_shapes, device)
    with Judge(captured, device, seed=3) as judge:
        verification = judge.verify(candidate_for(captured, device)[0])
    assert verification.verdict == "pass", verification.problems
    return {check.id: check.reason for check in verification.checks}


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
def test_bags_signed_divisors_and_narrowing_casts(device):
    ids, offsets = torch.arange(12) * 7 % 20, torch.tensor([0, 3, 4, 9])
    amounts, parts = torch.arange(48) * 37 % 101 - 50, torch.tensor([5, -2, -6]).repeat(16)
    verified(Awkward(), [ids, offsets, amounts, parts, torch.randn(8, 64)], device)


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
def test_float32_attention_under_a_padding_mask(device):
    inputs = [*torch.randn(3, 3, 8, 11, 32), torch.arange(11) < torch.tensor([[4], [11], [7]])]
    length = Dim("length", min=1, max=20)
    reasons = verified(Padded(), inputs, device, [{2: length}] * 3 + [{1: length}])
    assert "parts tried" in reasons["independence"]


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("device", DEVICES)
def test_a_causal_block_in_16_bits(device, dtype):
    reasons = verified(Decoder().to(dtype), [torch.randn(2, 300, 128, dtype=dtype)], device)
    assert "2 of 2 matrices" in reasons["storage"] and "parts tried" in reasons["independence"]
