"""Graphs that branch, and that follow their tensors. The shim runs a graph's last ready node first."""

import copy
import re

import pytest
import torch
from torch import nn

from stitch.artifact.manifest import describe
from stitch.planning.planner import make_plan, with_strategies
from stitch.runtime.extension import Extension
from stitch.schedule.memory import streams
from stitch.schedule.memory.arena import arena_offsets
from tests.support import capture_module, compile_sources, sources_of, target_for

ROWS = {"x": {0: torch.export.Dim("rows", max=64)}}


@pytest.fixture(autouse=True)
def every_branch(monkeypatch):
    monkeypatch.setattr(streams, "LEAST_HEAD_START_US", 0.0)


class Forks(nn.Module):
    """Scans are never fused, so each is a step. One branch reads the state that another overwrites."""

    def __init__(self):
        super().__init__()
        self.register_buffer("seen", torch.ones(8))

    def forward(self, x):
        for _ in range(2):
            left = (x.cumsum(1) * self.seen).cumsum(1).sin().cumsum(1)
            right = x.cumsum(0).cos().cumsum(0)
            x = torch.cat([left, right], 1).cumsum(1)[:, ::2].mul(0.1).sin()
        self.seen.copy_(right[-1].cos())
        return x


class Built:
    def __init__(self, device, edit=lambda name, text: text):
        self.model, self.device = Forks().to(device), device
        captured = capture_module(copy.deepcopy(self.model), (self.example(5),), ROWS, device)
        self.plan = make_plan(captured.graph, target_for(device))
        arch, platform = self.plan.target.arch, "host" if device == "cpu" else "gpu"
        files = {name: edit(name, text) for name, text in sources_of(self.plan).items()}
        manifest = describe(captured.graph, captured.signature, arch, state_dict_keys=["seen"])
        self.extension = Extension(compile_sources(files, arch, platform).path, manifest, device)
        self.extension.set_weights(captured.weights, borrow=False)

    def example(self, rows):
        return torch.randn(rows, 8, device=self.device)

    def check_call(self, x):
        (result,) = self.extension.run([x])
        torch.testing.assert_close(result, self.model(x), rtol=1e-3, atol=1e-3)
        seen = self.extension.state()["seen"]
        torch.testing.assert_close(seen, self.model.seen, rtol=1e-3, atol=1e-3)
        self.model.seen.copy_(seen)  # or rounding would grow from call to call
        return x, result


def test_branches_give_the_models_results_at_any_size(device):
    built = Built(device)
    assert streams.streams_of(built.plan) != streams.in_sequence(len(built.plan.steps))
    for rows in (5, 2, 20):
        for _ in range(3):
            built.check_call(built.example(rows))


def test_the_shim_shows_a_missing_edge():
    def without_joins(name, text):
        return re.sub(r"(\{\d+, \d+\}, )+(?=\{)", "", text) if name == "model.cpp" else text

    built = Built("cpu", without_joins)
    built.check_call(built.example(5))
    with pytest.raises(AssertionError):
        built.check_call(built.example(5))


def test_new_addresses_launch_only_the_steps_that_use_them(device):
    wrapper = """namespace {
struct Counted : ThisStep {
  mutable int launches = 0;
  void launch(cudaStream_t stream) const override {
    if (++launches > 4) throw Error("launched again");
    ThisStep::launch(stream);
  }
};
}
STITCH_STEP(\\1, Counted)"""
    plan = Built(device).plan
    outer = {s.source for s in plan.steps if {*plan.graph.outputs, "x"} & {*s.reads, *s.writes}}
    inner = next(f"steps/{source}.cu" for source in plan.by_source if source not in outer)

    def counted(name, text):
        return re.sub(r"STITCH_STEP\((\w+), ThisStep\)", wrapper, text) if name == inner else text

    built = Built(device, counted)
    held = [built.check_call(built.example(rows)) for rows in (5, 9) * 10]
    with pytest.raises(Exception, match="launched again"):
        built.extension.run_direct(held[0][:1])


def test_branches_wait_rather_than_hold_much_more_memory():
    def forks(x):
        return sum(x.roll(shift, 1).cumsum(1).cumsum(1).cumsum(1)[:, -1].cumsum(0) for shift in range(12))

    model = type("Wide", (nn.Module,), {"forward": staticmethod(forks)})()
    plan = make_plan(capture_module(model, (torch.empty(1024, 2048),)).graph, target_for("cpu"))
    found = streams.streams_of(plan)
    assert found != streams.in_sequence(len(plan.steps))
    peak = max(end for _, end in arena_offsets(with_strategies(plan, {}), {}).values())
    assert peak <= (16 << 20) + 2 * streams.LINGERING_BYTES


@pytest.mark.gpu
def test_branches_join_again_inside_the_callers_graph():
    built, graph = Built("cuda"), torch.cuda.CUDAGraph()
    x = built.example(20)
    with torch.cuda.graph(graph):
        result = built.extension.run([x * 2])[0] + built.extension.state()["seen"]
    for _ in range(3):
        x.normal_()
        graph.replay()
        torch.testing.assert_close(result, built.model(x * 2) + built.model.seen, rtol=1e-2, atol=1e-2)
        built.model.seen.copy_(built.extension.state()["seen"])
