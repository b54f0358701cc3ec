"""Ops with no lowering, kept as calls of PyTorch."""

import pytest
import torch
from torch import nn

from stitch.errors import ProgramError, UsageError
from stitch.frontend.capture import capture
from stitch.frontend.check import check_capture
from stitch.frontend.program.load import Program
from stitch.ir import ops
from stitch.reference import foreign


class Of(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def captured(function):
    rows = ({0: torch.export.Dim("rows", min=2, max=9)},)
    return capture(Program.from_module(Of(function), (torch.randn(4, 6),), None, rows), allow_foreign=True)


@pytest.mark.parametrize(
    ("function", "count"),
    [
        (lambda x: torch.fft.irfft(torch.fft.rfft(x, dim=0).conj().tanh().conj(), x.shape[0], dim=0), 1),
        (lambda x: x[x > 0].sum() * x, 1),
        pytest.param(lambda x: torch.linalg.eigh(x.t() @ x + torch.eye(6)), 2, marks=pytest.mark.slow),
        pytest.param(lambda x: x / x.round().unique().numel(), 1, marks=pytest.mark.slow),
    ],
)
def test_what_the_ir_cannot_hold_stays_inside_one_node(function, count):
    result = captured(function)
    check_capture(result, [{"rows": 9}])
    assert sum(isinstance(node.op, ops.Foreign) for node in result.graph.nodes) == count


@pytest.mark.parametrize(
    ("function", "named"), [(lambda x: x.nonzero() + 1, "nonzero"), (lambda x: torch.poisson(x), "poisson")]
)
def test_an_open_result_and_a_draw_are_still_refused_with_their_line(function, named):
    with pytest.raises(ProgramError, match=rf"(?s){named}.*test_foreign.py:\d+.*cannot leave them"):
        captured(function)


@pytest.mark.parametrize(
    "code",
    [
        "open('{}', 'w')",
        "aten.save.default(x0, '{}')",
        "aten.from_file.default('{}', shared=True, size=4)",
        "torch.save(x0, '{}')",
        "x0.numpy().tofile('{}')",
        "aten.add_.Scalar(x0, other=1)",
    ],
)
def test_edited_code_can_have_no_effect(code, tmp_path):
    x = torch.zeros(4)
    with pytest.raises(UsageError, match="cannot run"):
        foreign.run(code.format(tmp_path / "written"), [x], x.device)
    assert not list(tmp_path.iterdir()) and not x.any()
