"""Merged steps, in plans with concatenations, updates in place and reused outputs."""

from itertools import combinations

import pytest
import torch
from torch import nn

from stitch.errors import UsageError
from stitch.frontend.capture import capture
from stitch.frontend.program.load import Program, ProgramOptions
from stitch.ir.access import is_source, reach
from stitch.planning.merges import StepGraph, merge_steps
from stitch.planning.planner import make_plan
from stitch.planning.sources import host_sources
from stitch.schedule.memory import output_reuse
from stitch.schedule.plan import Merge, Plan
from stitch.target.spec import Target


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.left, self.right = (nn.Linear(32, width) for width in (32, 64, 16))
        self.last = nn.Linear(80, 32)

    def forward(self, x):
        x = self.first(x).softmax(-1)
        both = torch.cat([self.left(x).relu(), self.right(x.cumsum(0))], 1)
        return self.last(both).softmax(0), both.sum(1)


class Cached(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("cache", torch.zeros(16, 32))
        self.project = nn.Linear(32, 32)

    def forward(self, x):
        old = self.cache.sum(0)
        self.cache[:8] = self.project(x)
        grown = (x @ self.cache.T).softmax(0)
        grown[2] = 1.0
        return grown.cumsum(1), (old * x).cumsum(0)


class Chain(nn.Module):
    def forward(self, x):
        return x.cumsum(0).cumsum(1).softmax(0)[:, :4].cumsum(0).repeat(1, 8)


def planned(model):
    program = Program.from_module(model.eval(), (torch.randn(8, 32),), {}, None, ProgramOptions())
    return make_plan(capture(program).graph, Target())


def assert_every_read_finds_its_value(plan):
    """Runs the plan on names: each place in memory holds the name of the value last put there."""

    def place(value):
        return plan.buffers[value].storage, plan.buffers[value].offset

    def parts(values):
        return reach(plan.graph, values, lambda x: x not in plan.eliminated_concats)[1]

    memory = {place(name): name for name in plan.buffers if is_source(plan.graph[name])}
    for step in plan.by_name.values():
        assert all(memory[place(value)] == value for value in parts(step.reads)), step.name
        assert not any(is_source(plan.graph[name]) for name in step.nodes)
        memory |= {place(value): value for value in step.writes}
    assert all(memory[place(value)] == value for value in parts(plan.graph.results))


@pytest.mark.parametrize("model", [Branches, Cached])
def test_every_group_is_refused_or_gives_a_plan_that_keeps_its_values(model):
    plan = planned(model())
    assert plan.eliminated_concats or plan.graph.mutations
    steps, names, refused = StepGraph(plan), [step.name for step in plan.steps], 0
    groups = [*combinations(names, 2), *combinations(names, 3), tuple(names)]
    for group in groups:
        if steps.between(group):
            refused += 1
            with pytest.raises(UsageError, match=steps.between(group)[0]):
                steps.group(group)
            assert steps.order([group]) is None
            continue
        merged = merge_steps(plan, [Merge(groups=(group,), workspace=256)])
        assert len(merged.steps) == len(names) - len(group) + 1
        assert_every_read_finds_its_value(merged)
        assert host_sources(merged)
    assert 0 < refused < len(groups)
    assert Plan.model_validate_json(merged.model_dump_json()) == merged
    assert [name for name, x in merged.storages.items() if x.kind == "arena" and x.phase == "run"] == [
        merged.steps[0].workspace
    ]


def test_a_merged_step_never_reads_from_the_output_that_it_writes(monkeypatch):
    monkeypatch.setattr(output_reuse, "_LEAST_BYTES", 1)
    plan = planned(Chain())
    names = [step.name for step in plan.steps]
    output = plan.buffers[plan.graph.outputs[0]].storage
    reader = next(i for i, step in enumerate(plan.steps) if plan.buffers[step.reads[0]].storage == output)
    merged = merge_steps(plan, [Merge(groups=(tuple(names[reader:]),))])
    assert merged.buffers[merged.steps[-1].reads[0]].storage != output


def test_packed_weights_of_another_format_have_another_key():
    plan = planned(Branches())
    group = (plan.steps[0].name,)

    def key(packing):
        merged = merge_steps(plan, [Merge(groups=(group,), packed_bytes=64, packing=packing)])
        return merged.storages[merged.steps[0].reads[-1]].key

    assert key("one") == key("one") != key("other")
