"""`torch.cond`: both branches run, and the predicate chooses."""

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.nn.attention.flex_attention import flex_attention

import stitch
from stitch.errors import ProgramError
from stitch.frontend.check import check_capture
from stitch.reference import interpreter
from tests.frontend.helpers import assert_matches_eager, captured, plain


class Nested(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(3, 3)

    def forward(self, x):
        def positive(x):
            return torch.cond(x.max() > 5, lambda x: x.sqrt(), lambda x: self.linear(x), (x,)), x + 1

        return torch.cond(x.sum() > 0, positive, lambda x: ((-x).log(), x - 1), (x,))


def test_each_way_through_nested_branches_and_no_nan_from_the_others():
    model, one = Nested().requires_grad_(False), torch.ones(2, 3)
    capture = captured(model, one)
    check_capture(capture)
    graph = capture.graph
    for x, expected in [
        (one, (model.linear(one), one * 2)),
        (one * 9, (one * 3, one * 10)),
        (-one, (one * 0, one * -2)),
    ]:
        results = interpreter.run(graph, capture.weight_sources() | {"x": x}, {})
        torch.testing.assert_close(tuple(results[name] for name in graph.outputs), expected)


@pytest.mark.slow
def test_a_branch_on_a_size():
    def model(x):
        return torch.cond(x.shape[0] > 6, lambda x: x.sin(), lambda x: x.cos(), (x,))

    capture = captured(model, torch.randn(4, 3), dynamic_shapes=({0: Dim("n", min=2, max=16)},))
    check_capture(capture)
    for n in (6, 7):
        assert_matches_eager(capture, {"n": n})


def test_a_branch_may_guard_an_index():
    def model(x, at):
        return torch.cond(at[0] < 3, lambda x, at: x[at], lambda x, at: x[:1] - 1, (x, at))

    for at in (2, 7):
        assert_matches_eager(captured(model, torch.randn(3), torch.tensor([at])))


def test_a_branch_that_guards_an_integer_division_is_refused():
    with pytest.raises(ProgramError, match="cannot compile:\n  cond\n"):
        captured(
            lambda n: torch.cond(n[0] != 0, lambda n: (n + 5) // n, lambda n: n + 1, (n,)), torch.tensor([0])
        )


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_a_build_with_a_branch_after_flex_attention_verifies():
    def model(x):
        y = flex_attention(x, x, x, lambda s, b, h, i, j: s + 0.1 * (j - i)).topk(3).values
        return torch.cond(x.sum() > 0, torch.sin, torch.cos, (y,))

    x = torch.rand(1, 2, 8, 16)
    fast = stitch.compile(plain(model), (x,), budget=0, timing=False, profile=False)
    for given in (x, -x):
        torch.testing.assert_close(fast(given), model(given), atol=1e-5, rtol=1e-5)
