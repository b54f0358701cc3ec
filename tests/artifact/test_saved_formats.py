"""Builds that earlier releases saved. Never regenerate one: add a folder for each new format."""

from pathlib import Path

import torch

import stitch
from tests.runtime.handmade import Tally, example


def test_a_build_of_format_version_1_opens_and_runs():
    model = Tally(seed=1)
    fast = stitch.load(Path(__file__).parent / "format_1", model.state_dict(), "cpu")
    result, expected = fast(*example(6)), model(*example(6))
    assert fast.manifest.format_version == 1
    torch.testing.assert_close((result["y"], result["calls"]), (expected["y"], expected["calls"]))
