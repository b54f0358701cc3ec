import pytest
import torch
from torch import nn
from torch.export import Dim

from stitch.ir import ops
from tests.kernels.checks import Function, check
from tests.support import DEVICES

pytestmark = pytest.mark.parametrize("device", DEVICES)


def concatenating_steps(plan):
    return [s.name for s in plan.steps if any(isinstance(plan.graph[x].op, ops.Concat) for x in s.nodes)]


class Growing(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(8 * k, 8) for k in (1, 2, 3))

    def forward(self, x):
        features = [x]
        for layer in self.layers:
            whole = torch.cat(features, 1)
            features.append(layer(whole.tanh() * whole))
        return torch.cat(features, 1)


def test_a_growing_concatenation_is_held_once(device):
    calls = [[torch.randn(rows, 8)] for rows in (5, 1, 33)]
    plan = check(Growing(), *calls, device=device, dynamic=[{0: Dim("n", min=1, max=40)}])
    assert not concatenating_steps(plan)
    assert len({plan.buffers[name].storage for name in plan.eliminated_concats}) == 1
    assert plan.dag().in_degree(plan.steps[-2].name) == 3


@pytest.mark.slow
@pytest.mark.parametrize("width", [8, 6])
def test_a_part_may_repeat_or_start_off_a_boundary(device, width):
    def function(x, y, a, b):
        left, right = (x @ a).relu(), (y @ b).tanh()
        return torch.cat([right, left], 1), torch.cat([left, right, left], 1), right.sum(1)

    model = Function(function, a=torch.randn(4, width), b=torch.randn(4, 12))
    plan = check(model, [torch.randn(7, 4), torch.randn(7, 4)], device=device)
    # A part lies in one whole only. The last gets it, unless a part of that would start off a boundary.
    assert [len(plan.graph[name].inputs) for name in plan.eliminated_concats] == [3 if width == 8 else 2]


class JointAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.streams = nn.ModuleList(nn.Linear(32, 192, dtype=torch.bfloat16) for _ in range(2))

    def forward(self, *inputs):
        heads = []
        for layer, x in zip(self.streams, inputs, strict=True):
            q, k, v = layer(x).unflatten(-1, (3, 4, 16)).permute(2, 0, 3, 1, 4)
            heads.append((torch.rms_norm(q, [16], eps=1e-5), torch.rms_norm(k, [16], eps=1e-5), v))
        return nn.functional.scaled_dot_product_attention(
            *(torch.cat(x, 2) for x in zip(*heads, strict=True))
        )


def test_two_streams_write_their_heads_side_by_side(device):
    call = [torch.randn(2, tokens, 32).bfloat16() for tokens in (20, 9)]
    plan = check(JointAttention(), call, device=device)
    assert len(plan.eliminated_concats) == 3 and len(plan.steps) <= 5


def test_a_part_of_each_head_stays_in_its_epilogue(device):
    def function(x, w):
        q, k, v = (x @ w).unflatten(-1, (3, 2, 32)).permute(2, 0, 3, 1, 4)
        q, k = (torch.cat([y[..., :16] * 2, y[..., 16:]], -1) for y in (q, k))
        return nn.functional.scaled_dot_product_attention(q, k, v)

    model = Function(function, w=torch.randn(32, 192).bfloat16() / 8)
    assert len(check(model, [torch.randn(2, 20, 32).bfloat16()], device=device).steps) == 2
