"""Tuning at several dynamic sizes."""

from dataclasses import dataclass, field

import pytest
import torch
from torch.export import Dim

from stitch.agents.planner import inherited_strategies
from stitch.errors import CandidateError
from stitch.frontend.capture import capture
from stitch.frontend.program.load import Program, ProgramOptions
from stitch.kernels.by_size import BySize, as_if_example, running_at, tuned_sizes
from stitch.kernels.registry import candidates
from stitch.planning.planner import make_plan, with_strategies
from stitch.progress import Progress
from stitch.target.spec import Target
from stitch.timing.results import TimeComparison
from stitch.timing.rounds import ratio
from stitch.tuning.database import TuningDatabase
from stitch.tuning.design import Tuning
from stitch.tuning.sizes import SizedStep, other_sizes
from stitch.verify.inputs.schedule import make_schedule
from tests.agents.conftest import Gated
from tests.agents.fakes import FakeJudge


def captured_at(example, high):
    args, shapes = (torch.randn(example, 256).bfloat16(),), ({0: Dim("rows", min=1, max=high)},)
    return capture(Program.from_module(Gated().bfloat16().eval(), args, {}, shapes, ProgramOptions()))


@pytest.fixture(scope="module")
def captured():
    return captured_at(1, 512)


@dataclass
class SizedJudge(FakeJudge):
    """`us` goes by (source, rows, the plain strategy that runs there). `late` is added in whole calls."""

    late: dict = field(default_factory=dict)
    failing_rows: int = 0

    def keys(self, candidate, sizes):
        plan, sizes = candidate.plan, sizes or {"rows": 1}
        return {s.name: (s.source, sizes["rows"], running_at(plan, s, s.strategy, sizes)) for s in plan.steps}

    def time_steps(self, candidate, sizes=None):
        if sizes and sizes["rows"] == self.failing_rows:
            raise CandidateError("an index is out of range")
        usual = 100.0 if candidate.plan.choices == type(candidate.plan.choices)() else 1000.0
        return {name: self.us.get(key, usual) for name, key in self.keys(candidate, sizes).items()}

    def compare(self, candidates, sizes=None):
        late = (sum(self.late.get(key, 0) for key in self.keys(c, sizes).values()) for c in candidates)
        us = [
            sum(self.time_steps(c, sizes).values()) + more for c, more in zip(candidates, late, strict=True)
        ]
        samples = [[each] * 9 for each in us]
        return TimeComparison(us=us, speedups=[ratio(samples[0], x) for x in samples], samples=samples)

    def verify(self, candidate, thorough=True):
        plan = candidate.plan
        ran = {x for sizes in (None, *tuned_sizes(plan)) for x in self.keys(candidate, sizes).values()}
        bad = {source for source, *_ in ran & self.wrong}
        return FakeJudge(wrong={(x, plan.by_source[x].strategy) for x in bad}).verify(candidate, thorough)


def rival(plan, rows, place=0):
    """The key of an alternative for the last step at `rows`."""
    step, sizes = plan.steps[-1], {"rows": rows}
    offered = [x.strategy for x in candidates(*as_if_example(plan, step, sizes))]
    return step.source, rows, [x for x in offered if x != running_at(plan, step, step.strategy, sizes)][place]


def running(plan, state, rows):
    step = plan.steps[-1]
    return running_at(plan, step, state.best.code[step.source].strategy, {"rows": rows})


@pytest.mark.parametrize(
    ("example", "high", "rows"),
    [(1, 512, [512, 16]), (512, 512, [16]), (20, 32, []), (64, 4096, [4096, 512, 8])],
)
def test_the_tuned_sizes_span_the_range(example, high, rows):
    plan = make_plan(captured_at(example, high).graph, Target())
    assert [sizes["rows"] for sizes in other_sizes(plan)] == rows


def test_a_huge_range_is_tuned_as_far_as_is_cheap():
    top = other_sizes(make_plan(captured_at(64, 2**30).graph, Target()))[0]["rows"]
    assert 2**16 < top < 2**22


def test_one_round_keeps_the_fastest_at_each_size_from_different_files(search, plan):
    fastest = [rival(plan, 1, 0), rival(plan, 16, 1), rival(plan, 512, 2)]
    state = search(SizedJudge(us=dict.fromkeys(fastest, 60.0)), budget=1e-9)
    assert [round_.kind for round_ in state.rounds] == ["plan", "optimise"]
    assert [running(plan, state, rows) for rows in (1, 16, 512)] == [key[2] for key in fastest]
    assert "At rows=512: " in state.round.outcome and state.verification.thorough


def test_a_gain_at_another_size_alone_is_kept(search, plan):
    key, step = rival(plan, 512), plan.steps[-1]
    state = search(SizedJudge(us={key: 60.0}))
    assert running(plan, state, 512) == key[2] and running(plan, state, 1) == step.strategy


def test_a_part_that_slows_whole_calls_is_dropped_and_the_others_stay(search, plan):
    good, bad = rival(plan, 512), rival(plan, 16)
    state = search(SizedJudge(us={good: 60.0, bad: 60.0}, late={bad: 80.0}))
    assert running(plan, state, 512) == good[2] and running(plan, state, 16) != bad[2]


def test_a_part_that_is_wrong_gives_way_to_the_runner_up(search, plan):
    wrong, second = rival(plan, 512, 0), rival(plan, 512, 1)
    state = search(SizedJudge(us={wrong: 50.0, second: 60.0}, wrong={wrong}))
    assert running(plan, state, 512) == second[2]


def test_a_size_that_cannot_be_timed_is_left_untuned(search, plan):
    key = rival(plan, 16)
    state = search(SizedJudge(us={key: 60.0}, failing_rows=512))
    assert running(plan, state, 16) == key[2]


def test_the_database_and_a_replan_keep_every_part(search, plan, tmp_path, monkeypatch):
    monkeypatch.setenv("STITCH_CACHE", str(tmp_path / "cache"))
    key, database = rival(plan, 512), TuningDatabase("gpu", "version", Progress())
    first = search(SizedJudge(us={key: 60.0}), database=database)
    assert running(plan, search(SizedJudge(), budget=0, database=database), 512) == key[2]
    stored = Tuning.model_validate_json(first.best.tuning.model_dump_json())
    assert inherited_strategies(plan, stored)[key[0]] == first.best.code[key[0]].strategy


def test_a_plan_lists_each_parts_range_and_is_verified_there(plan):
    source, _, large = rival(plan, 512)
    strategy = SizedStep.of(plan, source, other_sizes(plan)).changed({1: large})
    tuned = with_strategies(plan, {source: strategy})
    before, after = plan.by_source[source].variants, tuned.by_source[source].variants
    assert isinstance(strategy, BySize) and after[:-1] == before[:-1] and after[-1].strategy == large
    assert [x.up_to for x in after] == [8, 16, 128, 512]
    schedule = make_schedule(plan.graph, "cuda", False, "", tuned_sizes(tuned))
    assert {16, 512} <= {case.sizes["rows"] for case in schedule.cases}
