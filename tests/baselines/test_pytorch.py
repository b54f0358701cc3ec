"""The baselines. A CPU has no CUDA graphs and no cuDNN, but Inductor freezes there too."""

import copy
import threading
from unittest.mock import Mock

import pytest
import torch
from torch import nn
from torch._inductor import config as inductor

from stitch.baselines import frozen
from stitch.baselines.names import CHANNELS_LAST, COMPILED, EAGER, FROZEN, in_graph
from stitch.baselines.pytorch import Baselines
from stitch.frontend.program.load import Program

CPU = torch.device("cpu")


def baselines_of(model, x, huge=False):
    program = Program.from_module(model.eval(), x)
    return Baselines(program, program.precision, stateful=False, device=x.device, huge=huge)


def convolutional():
    return nn.Sequential(nn.Conv2d(4, 8, 3), nn.BatchNorm2d(8)), torch.randn(2, 4, 8, 8)


def settings():
    return inductor.freezing, torch.backends.cudnn.benchmark


@pytest.fixture
def uncompiled(monkeypatch):
    """`torch.compile` gives its model back, and a graph is the plain call."""
    monkeypatch.setattr(torch, "compile", lambda model, **_: model)
    monkeypatch.setattr(Baselines, "_capture", lambda self, name: self._calls[name])


def test_a_baseline_that_lacked_memory_while_it_warmed_up_gets_another_try(monkeypatch):
    baselines = baselines_of(nn.ReLU(), torch.ones(3))
    compile_model = Mock(side_effect=[torch.OutOfMemoryError("CUDA out of memory."), lambda: None])
    capture_graph = Mock(side_effect=[RuntimeError("it syncs"), lambda: None])
    monkeypatch.setattr(baselines, "_compile", compile_model)
    monkeypatch.setattr(baselines, "_capture", capture_graph)
    baselines.warm()
    assert not capture_graph.called
    assert baselines.prepare() == {
        "ready": ["eager", "torch.compile", "torch.compile + CUDA graph"],
        "failed": {"eager + CUDA graph": "RuntimeError: it syncs"},
    }


def test_only_the_frozen_baselines_meet_their_settings_and_their_thread(uncompiled):
    (model, x), seen = convolutional(), []

    def observe(layer, _):
        is_channels_last = layer.weight.is_contiguous(memory_format=torch.channels_last)
        in_thread = threading.current_thread() is not threading.main_thread()
        seen.append((*settings(), in_thread, is_channels_last, torch.is_grad_enabled()))

    model[0].register_forward_pre_hook(observe)
    baselines = baselines_of(model, x)
    ready = baselines.prepare([FROZEN])["ready"]
    assert ready == [x for name in (EAGER, COMPILED, FROZEN, CHANNELS_LAST) for x in (name, in_graph(name))]
    for name in reversed(ready):
        baselines.time_round(name, 1)
        is_frozen = name.startswith(FROZEN)
        assert seen[-1] == (is_frozen, is_frozen, is_frozen, name.startswith(CHANNELS_LAST), False), name
        assert settings() == (False, False)


def test_channels_last_is_only_for_convolutions_and_its_failure_leaves_plain_freezing(uncompiled):
    class Flattens(nn.Conv2d):
        def forward(self, x):
            return super().forward(x).view(len(x), -1)

    assert CHANNELS_LAST not in baselines_of(nn.Linear(4, 4), torch.ones(4)).prepare([FROZEN])["ready"]
    found = baselines_of(Flattens(4, 8, 3), torch.ones(2, 4, 8, 8)).prepare([FROZEN])
    assert FROZEN in found["ready"] and "view size" in found["failed"][CHANNELS_LAST]
    assert settings() == (False, False)


def test_with_huge_tensors_freezing_holds_no_memory_in_graphs(uncompiled):
    ready = [EAGER, in_graph(EAGER), COMPILED, in_graph(COMPILED), FROZEN, CHANNELS_LAST]
    assert baselines_of(*convolutional(), huge=True).prepare([FROZEN]) == {"ready": ready, "failed": {}}


def test_channels_last_takes_convolutions_of_both_ranks_in_one_model():
    twin = frozen.with_channels_last(nn.ModuleList([nn.ConvTranspose2d(4, 4, 3), nn.Conv3d(4, 4, 3)]))
    assert [layer.weight.stride(1) for layer in twin] == [1, 1]


@pytest.mark.slow
@inductor.patch(freezing_discard_parameters=True)
def test_inductor_freezes_apart_from_the_default_compile_and_leaves_the_model_whole():
    model, x = convolutional()
    before, expected = copy.deepcopy(model.state_dict()), model.eval()(x)
    baselines = baselines_of(model, x)
    assert baselines.prepare([FROZEN])["ready"] == [EAGER, COMPILED, FROZEN, CHANNELS_LAST]
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0, check_stride=True)

    # Only code that has folded the batch norm misses a change to it.
    model[1].bias.data += 1
    for name, shift in ((COMPILED, 1), (FROZEN, 0), (CHANNELS_LAST, 0)):
        torch.testing.assert_close(baselines._run_as(name, baselines._calls[name]), expected + shift)


@pytest.mark.slow
def test_a_frozen_baseline_never_times_the_compiler():
    class Rebinds(nn.Module):
        def __init__(self):
            super().__init__()
            self.state = torch.zeros(4)

        def forward(self, x):
            self.state = self.state + x
            return self.state * 2

    found = baselines_of(Rebinds(), torch.ones(4)).prepare([FROZEN])
    assert found["ready"] == [EAGER, COMPILED] and "RecompileError" in found["failed"][FROZEN]


@pytest.mark.gpu
def test_on_a_gpu_every_baseline_runs_with_and_without_a_graph():
    model, x = convolutional()
    baselines = baselines_of(model.cuda(), x.cuda())
    found = baselines.prepare([FROZEN])
    assert found["failed"] == {} and len(found["ready"]) == 8
    frames = torch._dynamo.utils.counters["frames"]["total"]
    assert all(0 < baselines.time_round(name, 10) < 1e5 for name in found["ready"])
    assert torch._dynamo.utils.counters["frames"]["total"] == frames and settings() == (False, False)
