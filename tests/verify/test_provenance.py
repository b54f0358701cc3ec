"""Where an output comes from, when it passes through the host's memory."""

import pytest
import torch

from stitch.verify.worker.provenance import own_kernels_feed_output, reuses_an_old_result
from tests.support import DEVICES


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("refilled", [False, True])
def test_a_copy_from_the_host_is_reuse_unless_each_call_fills_it(device, refilled):
    staged = torch.arange(64.0)

    def call(watch):
        with watch:
            if refilled:
                torch.arange(64.0, out=staged)
            return [staged.to(device, copy=True)]

    assert reuses_an_old_result(call, torch.device(device), []) is not refilled


@pytest.mark.parametrize("device", DEVICES)
def test_what_pytorch_computes_on_the_host_is_not_own_work(device):
    x = torch.arange(64.0)

    def call(watch):
        with watch:
            computed, result = x.sin(), torch.empty(64, device=device)
        return [result.copy_(computed)]  # Unwatched, as a kernel's copy is.

    assert not own_kernels_feed_output(call, torch.device(device))
