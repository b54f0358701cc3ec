import peft
import pytest
import torch
from torch import nn

import stitch
from stitch.ir import ops
from tests.passes.test_reassociate import Chain, per_call, rewritten
from tests.support import DEVICES


def normed(*arguments, **settings):
    return nn.Sequential(nn.Conv2d(4, 4, *arguments, bias=False, **settings), nn.BatchNorm2d(4)).eval()


def added(*layers):
    return Chain(lambda x, *layers: sum(layer(x) for layer in layers), *layers)


def layers_in(graph):
    return sum(isinstance(node.op, ops.Matmul | ops.Convolution) for node in per_call(graph))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("model", "count"),
    [
        (added(normed(1), nn.BatchNorm2d(4).eval(), normed(3, 1, 1), normed((1, 3), 1, (0, 1))), 1),
        (added(normed(3, 2, 2, dilation=2, groups=4), normed(1, 2, dilation=2, groups=4)), 1),
        (added(normed((3, 1), 1, (1, 0)), normed((1, 3), 1, (0, 1))), 2),
        (added(normed(3, 1, 1), normed(3, 1, 2, dilation=2)), 2),
        (added(normed(3, 1, 1), normed(1, groups=2)), 2),
        (added(normed(3, 1, 1), normed(1).append(nn.ReLU())), 2),
        (Chain(lambda x, a, b: a(x) + b(x.flip(2)), normed(1), normed(1)), 2),
        (Chain(lambda x, a, b: ((y := a(x)) + b(x)) * y, normed(1), normed(1)), 2),
        (Chain(lambda x, a, b: a(x) * b.weight[0] + b(x), nn.Conv2d(4, 4, 1), nn.Linear(6, 6)), 2),
    ],
)
def test_convolutions_merge_where_one_covers_the_others(model, count, dtype):
    assert layers_in(rewritten(model, 2, 4, 6, 6, dynamic=[0], dtype=dtype)[1]) == count


@pytest.mark.parametrize(
    ("function", "count"),
    [
        (lambda x, base, down, up: base(x) + up(down(x)) * 0.5, 1),
        (lambda x, base, down, up: 3 * up(down(x)) / 7 + (base(x) - 1), 1),
        (lambda x, base, down, up: base(x) + up(down(x).relu()), 3),
        (lambda x, base, down, up: base(x) + up(down(x) + 1), 3),
        (lambda x, base, down, up: base(x) + up(down(x.half().float())), 3),
        (lambda x, base, down, up: base(x) + up(down(x)).transpose(1, 2), 3),
        (lambda x, base, down, up: base(x) + up(down(x)) * base.bias[:, None], 3),
        (lambda x, base, down, up: base(base(x) + up(down(x))), 4),
    ],
)
def test_an_adapter_merges_if_it_is_linear_and_its_base_is_not_shared(function, count):
    model = Chain(function, nn.Linear(6, 6), nn.Linear(6, 2, bias=False), nn.Linear(2, 6))
    assert layers_in(rewritten(model, 2, 6, 6, dynamic=[0])[1]) == count


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
def test_a_peft_model_is_verified_with_its_adapters_merged(device):
    torch.manual_seed(0)
    base = nn.Sequential(nn.Linear(64, 128), nn.GELU(), nn.Linear(128, 64)).bfloat16()
    config = peft.LoraConfig(r=4, target_modules=["0", "2"], init_lora_weights=False)
    model, x = peft.inject_adapter_in_model(config, base).to(device).eval(), torch.randn(2, 20, 64).bfloat16()
    fast = stitch.compile(model, (x.to(device),), budget=0, timing=False)
    assert fast.report["verdict"] == "pass"
    assert len(fast.report["steps"]) == 2
