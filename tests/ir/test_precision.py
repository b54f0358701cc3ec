import subprocess
import sys

import pytest
import torch

from stitch.ir.graph import Precision
from stitch.ir.precision import current_precision, using_precision

backends = torch.backends
READERS = [
    lambda: backends.fp32_precision,
    lambda: backends.cudnn.fp32_precision,
    lambda: backends.cuda.matmul.fp32_precision,
    lambda: backends.cudnn.conv.fp32_precision,
    lambda: backends.cudnn.rnn.fp32_precision,
    lambda: backends.mkldnn.matmul.fp32_precision,
    lambda: backends.cuda.matmul.allow_tf32,
    lambda: backends.cudnn.allow_tf32,
    torch.get_float32_matmul_precision,
]
SETTINGS = {
    "untouched": lambda: None,
    "new matmul": lambda: setattr(backends.cuda.matmul, "fp32_precision", "tf32"),
    "new convolution": lambda: setattr(backends.cudnn.conv, "fp32_precision", "ieee"),
    "inherited": lambda: setattr(backends, "fp32_precision", "tf32"),
    "old matmul": lambda: setattr(backends.cuda.matmul, "allow_tf32", True),
    "old cudnn": lambda: setattr(backends.cudnn, "allow_tf32", False),
    "medium": lambda: torch.set_float32_matmul_precision("medium"),
}


def read(reader):
    try:
        return reader()
    except RuntimeError:
        return "raises"


def state():
    """Every switch, as it is and under each value of the root, which shows those that inherit."""
    root, seen = backends.fp32_precision, []
    for value in ("ieee", "tf32", root):
        backends.fp32_precision = value
        seen.append([read(reader) for reader in READERS])
    return seen


@pytest.mark.parametrize("setting", SETTINGS)
@pytest.mark.parametrize("precision", [Precision(True, False), Precision(False, True)])
def test_both_sets_of_switches_follow_and_are_put_back(setting, precision):
    with using_precision(current_precision()):
        SETTINGS[setting]()
        before = state()
        with using_precision(precision):
            assert current_precision() == precision
            assert Precision(backends.cuda.matmul.allow_tf32, backends.cudnn.allow_tf32) == precision
            assert backends.mkldnn.matmul.fp32_precision in ("none", "ieee")
        assert state() == before


def test_frozen_flags_are_no_obstacle(monkeypatch):
    monkeypatch.setattr(backends.m, "flags_frozen", lambda: True)
    with pytest.raises(RuntimeError):
        backends.cudnn.allow_tf32 = False
    with using_precision(Precision(True, False)):
        assert current_precision() == Precision(True, False)


@pytest.mark.slow
def test_cudnn_still_inherits_in_a_process_that_has_set_only_the_root():
    code = """
import torch
from stitch.ir.graph import Precision
from stitch.ir.precision import current_precision, using_precision
torch.backends.fp32_precision = "ieee"
before = current_precision()
with using_precision(Precision(True, True)):
    pass
assert current_precision() == before
"""
    subprocess.run([sys.executable, "-c", code], check=True)
