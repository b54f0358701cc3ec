"""The loop's routes. The compiler and the judge are fakes, and every time here is made up by the test."""

from contextlib import suppress

import langsmith
import pytest

from stitch.agents import graph
from stitch.agents.verifier import MAX_COMBINATIONS
from stitch.driver.summary import summarise
from stitch.kernels.registry import alternatives, safest
from stitch.planning.planner import replans
from stitch.profile import ncu
from stitch.profile.results import Counters, Profile
from stitch.report import html
from stitch.tuning import compile_session
from stitch.tuning.design import Tuning
from tests.agents.fakes import FakeJudge


def planned(step):
    return step.source, step.strategy


def other(plan, step, place=0):
    return step.source, alternatives(plan, step)[place].strategy


def chosen(state, step):
    return step.source, state.best.code[step.source].strategy


def kinds(state):
    return [round_.kind for round_ in state.rounds]


def test_without_timing_one_thorough_verification_is_all(search):
    judge = FakeJudge()
    state = search(judge, timed=False)
    assert (kinds(state), judge.verified, state.times) == (["plan"], [True], {})


def test_no_budget_means_no_tuning(search):
    judge = FakeJudge()
    state = search(judge, budget=0)
    assert (kinds(state), judge.verified) == (["plan"], [True])
    assert state.times


@pytest.mark.parametrize("budget", [0, 1000])
def test_a_quick_suite_never_verifies_thoroughly_and_still_repairs(search, plan, budget):
    judge = FakeJudge(wrong={planned(plan.steps[0])})
    state = search(judge, budget=budget, quick=True)
    assert kinds(state)[:2] == ["plan", "repair"]
    assert state.verification.passed and not any(judge.verified)
    assert bool(state.times) == bool(budget)


def test_stored_tuning_is_the_start_where_it_still_applies(search, plan):
    first, last = plan.steps[0], plan.steps[-1]
    stored = dict([other(plan, first), (last.source, first.strategy), ("gone", first.strategy)])
    state = search(FakeJudge(), budget=0, start=Tuning(strategies=stored))
    assert (chosen(state, first), chosen(state, last)) == (other(plan, first), planned(last))


def test_a_spent_budget_ends_the_search_and_says_so(search, plan):
    state = search(FakeJudge(us={other(plan, plan.steps[0]): 50.0}), budget=1e-6)
    assert kinds(state) == ["plan", "optimise"]
    assert "budget" in state.notes[0]


def test_the_best_of_each_step_is_combined_and_reported(search, plan):
    first, last = plan.steps[0], plan.steps[-1]
    judge = FakeJudge(
        us={other(plan, first, 0): 80.0, other(plan, first, 1): 60.0, other(plan, last, 2): 90.0}
    )
    state = search(judge)
    assert (chosen(state, first), chosen(state, last)) == (other(plan, first, 1), other(plan, last, 2))
    tuned = state.rounds[1]
    assert tuned.accepted and tuned.before_us - tuned.after_us == 50
    assert [(change.before_us, change.after_us) for change in tuned.changes] == [(100, 60), (100, 90)]
    assert {80.0, 60.0, 90.0, 100.0} == {measurement.us for measurement in tuned.measurements}
    assert state.times[first.name] == 60
    assert judge.verified[-1] is True and state.verification.thorough
    assert "60.0 µs" in html.render(summarise(state, plan, None))


def test_no_strategy_is_measured_twice_and_none_too_many(search, plan, monkeypatch):
    monkeypatch.setattr("stitch.tuning.diagnosis.MAX_ALTERNATIVES", 3)
    state = search(FakeJudge(us={other(plan, plan.steps[0]): 50.0}))
    for step in plan.steps:
        strategies = [attempt.code.strategy for attempt in state.attempts_at(step.source)]
        assert len(strategies) == len(set(strategies)) == 4 <= len(alternatives(plan, step))


def test_a_gain_that_step_times_hide_is_found_in_whole_calls(search, plan):
    step = plan.steps[-1]
    early = other(plan, step, 1)
    state = search(FakeJudge(us={early: 99.9}, overlap={early: 20.0}))
    assert chosen(state, step) == early and state.rounds[1].speedup.median > 1.05


def test_a_large_plan_is_tuned_by_step_times(search, plan, monkeypatch):
    monkeypatch.setattr("stitch.tuning.reranking.MAX_SOURCES", 1)
    step = plan.steps[0]
    state = search(FakeJudge(us={other(plan, step): 50.0}))
    assert chosen(state, step) == other(plan, step)
    assert not any(row.call_speedup for row in state.rounds[1].measurements)


@pytest.mark.parametrize("incumbent_too", [False, True])
def test_an_inconclusive_alternative_replaces_only_an_inconclusive_design(search, plan, incumbent_too):
    step = plan.steps[0]
    fast = other(plan, step)
    doubtful = {fast, planned(step)} if incumbent_too else {fast}
    state = search(FakeJudge(us={fast: 10.0}, inconclusive=doubtful), budget=1e-6)
    assert chosen(state, step) == (fast if incumbent_too else planned(step))


def test_a_gain_within_noise_is_dropped(search, plan):
    step = plan.steps[0]
    state = search(FakeJudge(us={other(plan, step): 95.0}, noise=0.05))
    assert chosen(state, step) == planned(step)
    assert "noise" in state.rounds[1].outcome


@pytest.mark.parametrize(
    ("fault", "names_the_step"),
    [("wrong", True), ("wrong", False), ("crashing", True), ("uncompilable", True)],
)
def test_a_bad_variant_costs_only_itself(search, plan, fault, names_the_step):
    first, last = plan.steps[0], plan.steps[-1]
    bad, runner_up, neighbour = other(plan, first, 0), other(plan, first, 1), other(plan, last, 0)
    us = {bad: 10.0, runner_up: 70.0, neighbour: 80.0}
    state = search(FakeJudge(us=us, names_the_step=names_the_step, **{fault: {bad}}))
    assert (chosen(state, first), chosen(state, last)) == (runner_up, neighbour)
    assert [(m.source, m.strategy) for m in state.rounds[1].measurements if m.failure] == [
        (bad[0], str(bad[1]))
    ]


@pytest.mark.parametrize("fault", ["wrong", "uncompilable"])
def test_a_failed_step_falls_back_to_its_safest_strategy(search, plan, fault):
    step = plan.steps[0]
    state = search(FakeJudge(**{fault: {planned(step)}}), timed=False)
    assert kinds(state) == ["plan", "repair"]
    assert [change.source for change in state.round.changes] == [step.source]
    assert chosen(state, step) == (step.source, safest(plan, step)) != planned(step)
    assert state.verification.passed


def test_a_failure_in_no_known_step_makes_every_step_safe(search, plan):
    state = search(FakeJudge(wrong={planned(plan.steps[0])}, names_the_step=False), timed=False)
    assert all(state.best.code[step.source].strategy == safest(plan, step) for step in plan.steps)


def test_what_cannot_be_repaired_is_replanned_and_then_fails(search, plan):
    step = plan.steps[0]
    state = search(FakeJudge(wrong={planned(step), (step.source, safest(plan, step))}), timed=False)
    assert kinds(state)[:3] == ["plan", "repair", "replan"]
    assert state.best is None
    assert (state.verification.verdict, state.verification.first_wrong_step) == ("fail", step.name)


@pytest.mark.parametrize("names_the_step", [True, False])
def test_the_final_test_undoes_a_change_that_the_quick_checks_missed(search, plan, names_the_step):
    step = plan.steps[0]
    subtle = other(plan, step)
    state = search(FakeJudge(us={subtle: 10.0}, wrong_when_thorough={subtle}, names_the_step=names_the_step))
    assert state.rounds[1].accepted and kinds(state)[-1] == "repair"
    assert chosen(state, step) == planned(step)
    assert state.verification.passed and state.verification.thorough
    assert state.times[step.name] == 100


@pytest.mark.parametrize(("replan_us", "kept"), [(1.0, True), (1000.0, False)])
def test_a_replan_is_kept_only_if_faster(search, plan, replan_us, kept):
    state = search(FakeJudge(replan_us=replan_us))
    assert kinds(state)[:3] == ["plan", "optimise", "replan"]
    assert state.rounds[2].accepted == kept
    assert state.best.choices == (replans(plan)[0][0] if kept else plan.choices)


def test_counters_reach_the_diagnosis_and_are_taken_once(search, plan):
    step, calls = plan.steps[0], []

    def profiler(candidate, dominant, meanwhile):
        calls.append(dominant)
        meanwhile()
        counters = Counters(kernel="k", grid="", block="", metrics={ncu.DRAM: 12.0, ncu.OCCUPANCY: 6.0})
        return Profile(counters={step.name: counters})

    state = search(FakeJudge(us={planned(step): 500.0}), profiler=profiler)
    assert [dominant[0] for dominant in calls] == [step.name]
    assert f"The bottleneck is {step.name}" in state.rounds[1].diagnosis
    assert "bound by latency" in state.rounds[1].diagnosis and "occupancy 6%" in state.rounds[1].diagnosis
    assert state.profile.superseded == [step.name]


def watching(before):
    """Makes the graph call `before` with the name of each node that is about to run."""

    class Watched(graph.Roles):
        def nodes(self):
            def watched(name, function):
                return lambda state: (before(name), function(state))

            return {name: (watched(name, node), edge) for name, (node, edge) in super().nodes().items()}

    return lambda roles: Watched(**vars(roles))


def eventful(plan):
    """The fastest alternative is wrong, and the next one is kept."""
    wrong, right = other(plan, plan.steps[0], 0), other(plan, plan.steps[0], 1)
    return FakeJudge(us={wrong: 10.0, right: 70.0}, wrong={wrong})


def test_each_part_of_a_round_is_a_node_and_none_is_traced(search, plan):
    seen, tracing = [], set()

    def note(name):
        seen.append(name)
        tracing.add(langsmith.get_tracing_context()["enabled"])

    search(eventful(plan), budget=1e-6, profiler=lambda *_: Profile(), wrap=watching(note))
    assert " ".join(seen) == (
        "plan generate compile check close_round measure profile diagnose "
        "generate tune select compile check blame select compile check race close_round measure diagnose "
        "final_test"
    )
    # None would leave the choice to the environment.
    assert tracing == {False}


def test_a_build_that_is_interrupted_at_every_node_repeats_none(search, plan, tmp_path):
    whole, in_parts = eventful(plan), eventful(plan)
    expected = search(whole, budget=1e-6)
    (tmp_path / "checkpoint.sqlite").unlink()

    def one_node_a_run(name):
        if ran:
            raise KeyboardInterrupt
        ran.append(name)

    state = None
    while state is None:
        ran = []
        with suppress(KeyboardInterrupt):
            state = search(in_parts, budget=1e-6, wrap=watching(one_node_a_run))
    assert (state.rounds, state.best, in_parts.verified) == (expected.rounds, expected.best, whole.verified)


def test_the_profilers_have_the_gpu_to_themselves_and_compiling_holds_none_of_it(search, plan, monkeypatch):
    judge, modes = eventful(plan), set()

    def profiler(*_):
        modes.add(("profile", judge.lock.mode))
        return Profile()

    def compile_libraries(jobs):
        modes.add(("compile", judge.lock.mode))
        return compiling(jobs)

    def start(name):
        nonlocal compiling
        if compiling is None:
            compiling = compile_session.compile_libraries
            monkeypatch.setattr(compile_session, "compile_libraries", compile_libraries)

    compiling = None
    search(judge, budget=1e-6, profiler=profiler, wrap=watching(start))
    assert modes == {("profile", "exclusive"), ("compile", "released")}


def test_a_combination_that_loses_lets_its_largest_gain_race_alone(search, plan, monkeypatch):
    monkeypatch.setattr("stitch.tuning.reranking.MAX_SOURCES", 1)
    large, harmful = other(plan, plan.steps[0]), other(plan, plan.steps[-1])
    state = search(FakeJudge(us={large: 50.0, harmful: 95.0}, overlap={harmful: -80.0}), budget=1e-6)
    assert state.round.accepted and [change.source for change in state.round.changes] == [large[0]]
    assert (chosen(state, plan.steps[0]), chosen(state, plan.steps[-1])) == (large, planned(plan.steps[-1]))


def test_a_round_verifies_only_so_many_combinations(search, plan):
    step = plan.steps[-1]
    wrong = {other(plan, step, place) for place in range(MAX_COMBINATIONS + 1)}
    judge = FakeJudge(us=dict.fromkeys(wrong, 10.0), wrong=wrong)
    state = search(judge, budget=1e-6)
    assert sum(bool(row.failure) for row in state.round.measurements) == MAX_COMBINATIONS
    assert chosen(state, step) == planned(step) and "wrong" in state.round.outcome
