"""Sizes that a model computes from integers in its buffers."""

import pytest
import torch
from torch import nn

from stitch.errors import ProgramError
from stitch.frontend.check import check_capture
from tests.frontend.helpers import assert_matches_eager, captured


class Framed(nn.Module):
    def __init__(self, is_saved=False, grows=False):
        super().__init__()
        self.frame, self.grows = nn.Buffer(torch.tensor(4), persistent=is_saved), grows

    def forward(self, x):
        if self.grows:
            self.frame += 1
        whole = torch.ceil(x.shape[1] / self.frame).long() * self.frame
        padded = nn.functional.pad(x, (0, whole - x.shape[1])) if whole > x.shape[1] else x
        return self.frame * padded[:, : whole - 1] + torch.arange(whole - 1)


def test_a_buffer_that_nothing_sets_may_decide_a_size():
    model = Framed()
    check_capture(capture := captured(model, torch.randn(2, 9)))
    assert assert_matches_eager(capture)[capture.graph.outputs[0]].shape == (2, 11) and model.frame == 4


@pytest.mark.parametrize(
    ("model", "words"),
    [(Framed(is_saved=True), "depends on the values"), (Framed(grows=True), "differ|depends")],
)
def test_one_that_can_be_loaded_or_that_changes_may_not(model, words):
    with pytest.raises(ProgramError, match=words):
        check_capture(captured(model, torch.randn(2, 9)))
