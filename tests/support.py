"""Quick, unverified builds for tests."""

import tempfile
from pathlib import Path

import pytest
import torch

from stitch.artifact.manifest import describe
from stitch.frontend.capture import capture
from stitch.frontend.program.load import Program, ProgramOptions
from stitch.planning.planner import make_plan, with_strategies
from stitch.planning.sources import generated_files, source_files, write_files
from stitch.runtime.extension import Extension
from stitch.runtime.module import CompiledModule
from stitch.target.spec import Target
from stitch.toolchain.library import compile_library

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def target_for(device):
    if torch.device(device).type == "cpu":
        return Target()
    gpu = torch.cuda.get_device_properties(device)
    return Target(name=gpu.name, arch=f"sm_{gpu.major}{gpu.minor}", sm_count=gpu.multi_processor_count)


def capture_module(model, args, dynamic_shapes=None, device="cpu", kwargs=None):
    """The model and its arguments must be on `device` already. The model keeps its mode."""
    options = ProgramOptions(device=torch.device(device).type, mode="as-is")
    return capture(Program.from_module(model, tuple(args), kwargs or {}, dynamic_shapes, options))


def sources_of(plan):
    return source_files(plan)


def compile_sources(sources, arch="sm_90", platform="host", sanitize=False):
    """`sources` maps paths under `src/` to their text."""
    with tempfile.TemporaryDirectory() as folder:
        src = write_files(sources, Path(folder))
        return compile_library(src, None, arch, platform, sanitize, generated_files(sources))


def build_module(
    model, args, dynamic_shapes=None, strategies=None, device="cpu", kwargs=None, choices=None, target=None
):
    """`strategies` maps a step's source to a strategy, or is a function from the plan to such a mapping.

    The module's `plan` attribute is the plan that it runs.
    """
    captured = capture_module(model, args, dynamic_shapes, device, kwargs)
    plan = make_plan(captured.graph, target or target_for(device), choices)
    if strategies:
        forced = strategies(plan) if callable(strategies) else strategies
        plan = with_strategies(plan, forced)
        assert forced == {source: plan.by_source[source].strategy for source in forced}
    platform = "host" if torch.device(device).type == "cpu" else "gpu"
    library = compile_sources(sources_of(plan), plan.target.arch, platform)
    keys = model.state_dict().keys()
    manifest = describe(captured.graph, captured.signature, plan.target.arch, state_dict_keys=keys)
    extension = Extension(library.path, manifest, device)
    extension.set_weights(captured.weights, borrow=False)
    module = CompiledModule(extension)
    module.plan = plan
    return module
