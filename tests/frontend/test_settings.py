"""A capture works under PyTorch's global settings, and leaves them as they were."""

import pytest
import torch
from torch import nn

from stitch.frontend.check import check_capture
from tests.frontend.helpers import captured


def settings():
    backends = torch.backends
    levels = (backends, backends.cudnn, backends.cudnn.conv, backends.cudnn.rnn, backends.cuda.matmul)
    return (
        [level.fp32_precision for level in (*levels, backends.mkldnn, backends.mkldnn.matmul)],
        backends.cudnn.enabled,
        backends.mkldnn.enabled,
        backends.cuda.flash_sdp_enabled(),
        backends.mha.get_fastpath_enabled(),
        torch.get_rng_state().tolist(),
    )


@pytest.fixture
def mixed_precision_switches():
    before = torch.backends.cudnn.conv.fp32_precision
    torch.backends.cudnn.conv.fp32_precision = "ieee"
    yield
    torch.backends.cudnn.conv.fp32_precision = before


def test_frozen_flags_and_mixed_switches(mixed_precision_switches, monkeypatch):
    model, x = nn.GRU(2, 2, 2, dropout=0.5), torch.ones(3, 2)
    monkeypatch.setattr(torch.backends.m, "__allow_nonbracketed_mutation_flag", False)
    assert torch.backends.flags_frozen()
    before = settings()
    check_capture(captured(model, x))
    assert settings() == before
