"""Fixtures that the tests of several packages share."""

import functools

import pytest
import torch

import stitch
from stitch.ir.graph import Precision
from stitch.ir.precision import using_precision
from tests.runtime.handmade import publish_tally
from tests.support import DEVICES


@pytest.fixture(params=DEVICES)
def device(request):
    return request.param


@pytest.fixture(scope="session")
def tally_for(tmp_path_factory):
    return functools.cache(
        lambda device: publish_tally(tmp_path_factory.mktemp("builds") / "tally é", device)
    )


@pytest.fixture
def fast(tally_for, device):
    return stitch.load(tally_for(device), device=device)


@pytest.fixture
def tf32_convolutions():
    torch.manual_seed(0)
    with using_precision(Precision(tf32_convolution=True)):
        yield
