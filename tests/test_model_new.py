"""A build's `model_new.py`, on a build that packs weights and has state."""

import copy

import pytest
import torch
from torch import nn

from stitch.artifact import folder
from stitch.artifact.manifest import ProgramFile, describe
from stitch.artifact.publish import staging
from stitch.driver.write import _model_new
from stitch.errors import UsageError
from stitch.frontend.capture import capture
from stitch.frontend.program.load import ProgramOptions, load_program
from stitch.planning.planner import make_plan
from stitch.planning.sources import source_files, write_files
from stitch.runtime.weight_files import write_weights
from stitch.runtime.weights import WeightStore
from stitch.toolchain.library import compile_library
from tests.support import DEVICES, target_for

PROGRAM = """
import torch

class Model(torch.nn.Module):
    def __init__(self, gain):
        super().__init__()
        self.norm, self.gain = torch.nn.BatchNorm1d(8), gain
        self.scale = torch.nn.Parameter(torch.randn(8))
        self.register_buffer("total", torch.zeros(8))

    def forward(self, x):
        self.total += x[0]
        return self.norm(x) * self.scale.exp() * self.gain + self.total + torch.tensor([1.0, 2.0] * 4).to(x)

def get_init_inputs():
    return [2.0]

def get_inputs():
    return [torch.randn(4, 8)]
"""


@pytest.fixture(scope="module", params=DEVICES)
def built(request, tmp_path_factory):
    """`ModelNew`, and the program."""
    path, device = tmp_path_factory.mktemp("model_new") / "program.py", request.param
    path.write_text(PROGRAM)
    captured = capture(program := load_program(path, ProgramOptions(device=device)))
    plan, target = make_plan(captured.graph, target_for(device)), path.with_name("build")
    assert plan.packing
    file, options = ProgramFile(path="../program.py", sha256=""), {"mode": "eval", "overrides": {}}
    manifest = describe(captured.graph, captured.signature, plan.target.arch, file, options)
    with staging(target, manifest) as staged:
        src = write_files(source_files(plan), staged / folder.SOURCES)
        write_weights(staged / folder.WEIGHTS, captured.weights)
        if device == "cuda":
            compile_library(src, staged / folder.LIBRARY, plan.target.arch, "gpu")
    scope = {}
    exec(_model_new(captured, target), scope)
    return scope["ModelNew"], program


def test_it_follows_every_change_of_a_weight(built):
    model_new, program = built
    new, twin, (x,) = model_new(2.0).to(program.device), copy.deepcopy(program.model), program.args

    def fused_step():
        new.scale.grad = torch.ones_like(new.scale)
        torch.optim.AdamW([new.scale], lr=0.5, fused=True).step()

    changes = [
        lambda: None,
        lambda: new.scale.data.mul_(0.5),
        fused_step,
        lambda: torch._foreach_mul_([new.scale.data], 0.5),
        torch.inference_mode()(lambda: new.norm.running_var.add_(1)),
        lambda: setattr(new.scale, "data", torch.randn(16, device=x.device)[::2]),
        lambda: new.scale.data.add_(1),
        lambda: setattr(new, "scale", nn.Parameter(torch.randn_like(x[0]))),
        lambda: setattr(new, "norm", nn.BatchNorm1d(8, device=x.device).eval()),
        lambda: setattr(new, "total", torch.ones(16, device=x.device)[::2]),
        lambda: new.load_state_dict(program.model.state_dict()),
    ]
    for change in changes:
        change()
        twin.load_state_dict(new.state_dict())
        for _ in range(2):
            torch.testing.assert_close((new(x), new.total), (twin(x), twin.total), atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(copy.deepcopy(new)(x), new(x))


def test_frozen_weights_are_packed_only_when_loaded(built, monkeypatch):
    (model_new, program), packings, pack = built, [], WeightStore._pack
    monkeypatch.setattr(WeightStore, "_pack", lambda *args: packings.append(pack(*args)))
    monkeypatch.setenv("STITCH_FREEZING", "1")
    new, twin, (x,) = model_new(2.0).to(program.device), copy.deepcopy(program.model), program.args
    new(x), new(x)
    new.load_state_dict(twin.state_dict())
    for _ in range(2):
        torch.testing.assert_close(new(x), twin(x), atol=1e-4, rtol=1e-4)
    assert len(packings) == 2


def test_it_refuses_what_is_compiled_in(built):
    model_new, program = built
    with pytest.raises(UsageError, match=r"for gain=2\.0, and was given 7\.0"):
        model_new(7.0)
    new = model_new(gain=2).to(program.device)
    assert not new.training and new.eval() is new
    with pytest.raises(UsageError, match="cannot change to train"):
        new.train()
    new(*program.args)
    new.gain = 7.0
    with pytest.raises(UsageError, match="attribute gain"):
        new(*program.args)
    new.gain = 2
    new(*program.args)
    new.norm.train()
    with pytest.raises(UsageError, match="submodule norm"):
        new(*program.args)
