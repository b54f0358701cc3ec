import pytest
import torch

from stitch.ir.graph import Precision
from stitch.ir.precision import using_precision


@pytest.fixture
def tf32_convolutions():
    torch.manual_seed(0)
    with using_precision(Precision(tf32_convolution=True)):
        yield
