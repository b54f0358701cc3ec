import pytest
import torch
from torch.export import Dim

from stitch.planning.planner import make_plan
from stitch.target.spec import Target
from tests.kernels.checks import Function, check
from tests.support import DEVICES, capture_module


def projected(function):
    """`function` of the heads of a projection of 7 tokens."""
    weights = {"w": torch.randn(64, 40) / 6, "table": torch.randn(6, 32)}
    return Function(
        lambda x, w, table: function((x @ w.T).unflatten(2, (2, 32)).transpose(1, 2), table), **weights
    ).bfloat16()


def rotated(q, table):
    return q * table + torch.cat([-q[..., 16:], q[..., :16]], -1)


@pytest.mark.parametrize("device", DEVICES)
def test_a_rope_that_spares_the_class_token_is_an_epilogue(device):
    torch.manual_seed(0)
    model = projected(lambda q, table: torch.cat([q[:, :, :1], rotated(q[:, :, 1:], table)], 2))
    calls = ([torch.randn(images, 7, 40).bfloat16()] for images in (5, 1))
    plan = check(model, *calls, device=device, dynamic=[{0: Dim("images", min=1, max=8)}])
    assert len(plan.steps) == 1


def test_tokens_that_change_places_are_not():
    model = projected(lambda q, table: torch.cat([q[:, :, 6:], rotated(q[:, :, :6], table)], 2))
    plan = make_plan(capture_module(model, [torch.randn(5, 7, 40).bfloat16()]).graph, Target())
    assert len(plan.steps) > 1
