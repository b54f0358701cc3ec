"""The capture's check, past a near tie that the module and its graph settle differently."""

import pytest
import torch

from stitch.errors import ProgramError
from stitch.frontend.check import check_capture
from tests.frontend.helpers import captured


def routed(nudge, sign=1):
    """The module's second score is `nudge` above the graph's, which is just below the first."""

    def function(scores, experts):
        is_eager = not torch.compiler.is_exporting()
        scores = scores + torch.tensor([0, nudge * is_eager, 0, 0])
        first = experts[scores.topk(2).indices[:, 0]]
        return (first + experts[first[:, :4].topk(2).indices[:, 1]]) * (sign if is_eager else 1)

    return captured(function, torch.tensor([[1, 1 - 1e-5, 0.5, 0.1]]), torch.randn(4, 8))


def test_a_near_tie_that_falls_the_other_way_is_no_difference():
    check_capture(routed(2e-5))


@pytest.mark.parametrize(("nudge", "sign"), [(0.1, 1), (2e-5, -1)], ids=["other scores", "another result"])
def test_a_fault_before_or_after_it_still_is(nudge, sign):
    with pytest.raises(ProgramError, match="output 0 is off by"):
        check_capture(routed(nudge, sign))
