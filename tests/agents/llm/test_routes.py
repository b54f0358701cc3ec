"""Every route with a model in the roles. Replies are scripted, and verdicts and times are made up."""

import json
import time
from dataclasses import replace

import pytest

from stitch.agents.llm.chat import Chat
from stitch.agents.llm.config import ROLES, LlmConfig
from stitch.agents.llm.grouping import key_nodes
from stitch.agents.llm.session import ModelRoles
from stitch.agents.written.contest import Contest
from stitch.agents.written.folder import read_folder
from stitch.kernels.registry import alternatives, safest
from stitch.profile.results import Profile
from stitch.progress import WorkClock
from tests.agents.fakes import ReadingJudge, fake_verify_sources


@pytest.fixture
def with_models(search, server, tmp_path, monkeypatch):
    monkeypatch.setenv("STITCH_CACHE", str(tmp_path / "cache"))

    def run(
        judge=None,
        roles=ROLES,
        turns=15,
        seconds=1800,
        budget=0,
        timed=True,
        profiler=None,
        verify_sources=fake_verify_sources,
        candidates=1,
        kernels=None,
        **script,
    ):
        server.script = script
        endpoint = {"model": "scripted", "base_url": server.url, "retries": 0, "candidates": candidates}
        config = LlmConfig.model_validate(
            {"roles": dict.fromkeys(roles, endpoint), "budget": {"turns": turns, "seconds": seconds}}
        )

        def wrap(plain):
            chat = Chat(config, {}, tmp_path / "exchanges.jsonl", plain.verifier.progress)
            contest = replace(Contest.of(plain.verifier), verify_sources=verify_sources)
            return replace(plain, models=ModelRoles.of(chat, plain.planner, contest), kernels=kernels)

        return search(judge or ReadingJudge(), budget=budget, timed=timed, profiler=profiler, wrap=wrap)

    return run


def file(title):
    return f"```cuda\n// Strategy: {title}\nSTITCH_STEP(x, X)\n```"


def advice(route="retry", **fields):
    return json.dumps({"cause": "the cause", "fix": "the fix", "route": route} | fields)


def plan_of(groups, **extras):
    return json.dumps(
        {"steps": [{"nodes": groups[0], **extras}, *({"nodes": group} for group in groups[1:])]}
    )


@pytest.fixture
def groups(plan):
    return [key_nodes(plan, step) for step in plan.steps]


def rewrites(state):
    return [round_ for round_ in state.rounds if round_.kind == "rewrite"]


def test_only_a_right_and_faster_file_replaces_a_step(with_models, server, plan, groups):
    last = plan.steps[-1]
    state = with_models(
        ReadingJudge(
            us={(last.source, last.strategy): 250.0, **{(x.source, x.strategy): 9.0 for x in plan.steps[:-1]}}
        ),
        planner=[plan_of(groups[::-1], idea="an idea")],
        coder=[file("bug us=1"), file("slow us=300"), file("fast us=40")],
        verifier=[advice(), advice(), advice(), advice("finish")],
    )
    assert [round_.accepted for round_ in rewrites(state)] == [False, False, True]
    assert (state.best.code[last.source].author, state.times[last.name]) == ("scripted", 40)
    first, repair, again = server.prompts("coder")
    assert f"## The step: {last.source}" in first and "the fix" in first
    assert "bug us=1" in repair and "a scripted finding" in repair
    assert not any("0.1234" in prompt for _, prompt in server.requests)
    # Only the last round's feedback, but every measured strategy.
    assert "a scripted finding" not in again and "slow us=300: 300.0 µs" in again
    assert "## The rejected file" in server.prompts("verifier")[1]
    assert state.verification.thorough and "ended the search" in state.notes[-1]


@pytest.mark.parametrize("by", ["nodes", "steps"])
def test_the_planner_merges_what_the_generator_cannot_and_the_winner_lasts(
    with_models, server, plan, groups, tmp_path, by
):
    names = [step.name for step in plan.steps[1:]]
    asked = {
        "nodes": plan_of([groups[1] + groups[2]], idea="keep it on chip"),
        "steps": json.dumps({"merges": [{"steps": names, "idea": "keep it on chip"}]}),
    }
    files = [file("slow us=300"), file("fast us=80")]
    state = with_models(
        roles=["planner", "coder"], turns=3, kernels=tmp_path / "k", planner=[asked[by]], coder=files
    )
    assert [round_.accepted for round_ in rewrites(state)] == [False, True]
    assert (
        "keep it on chip" in server.prompts("coder")[0]
        and "## The steps that it replaces" in server.prompts("coder")[0]
    )
    assert state.best.choices.merges[0].groups == (tuple(names),) and sum(state.times.values()) == 180
    (kept,) = read_folder(tmp_path / "k")[0]
    assert (kept.file.title, kept.file.author, round(kept.file.speedup, 2)) == (
        "fast us=80",
        "scripted",
        1.67,
    )


def test_a_merge_around_another_step_is_refused(with_models, server, plan):
    first, between, last = (step.name for step in plan.steps)
    with_models(roles=["planner"], planner=[json.dumps({"merges": [{"steps": [first, last]}]})])
    assert f"must run between them: {between}" in server.prompts("planner")[1]


def test_rounds_widen_once_a_file_is_right_and_breed_from_the_fastest(with_models, server, plan):
    judge = ReadingJudge(us={(plan.steps[0].source, plan.steps[0].strategy): 5000.0})
    files = [
        "one us=900",
        "two us=500",
        "bug us=1",
        "three us=700",
        "four us=600",
        "five us=100",
        "six us=800",
    ]
    state = with_models(judge, ["coder"], turns=8, candidates=None, coder=list(map(file, files)))
    assert [len(round_.measurements) for round_ in rewrites(state)] == [1, 3, 3]
    assert [round_.changes[0].after for round_ in rewrites(state)] == [
        "one us=900",
        "two us=500",
        "five us=100",
    ]
    last = [prompt.rpartition("## Your task")[2] for prompt in server.prompts("coder")[4:]]
    for words in ("a scripted finding", 'Cross "two us=500" with "three us=700"', 'Start from "two us=500"'):
        assert sum(words in task for task in last) == 1


def test_the_budget_goes_where_the_most_time_is_left(with_models, plan):
    first, second, _ = plan.steps
    judge = ReadingJudge(us={(first.source, first.strategy): 900.0, (second.source, second.strategy): 600.0})
    state = with_models(
        judge, ["coder"], turns=5, coder=[file("us=999"), file("us=10"), file("us=10"), "none"]
    )
    assert [rewrite.source for rewrite in state.rewrites] == [
        first.source,
        second.source,
        first.source,
        plan.steps[2].source,
    ]


def test_without_timing_a_right_file_replaces_only_a_wrong_step(with_models, plan):
    step = plan.steps[0]
    judge = ReadingJudge(wrong={(step.source, step.strategy), (step.source, safest(plan, step))})
    state = with_models(judge, ["coder"], turns=3, timed=False, coder=[file("mended"), file("needless")])
    assert [round_.accepted for round_ in rewrites(state)] == [True, False]
    assert "without timing" in rewrites(state)[1].outcome
    assert {source for source, code in state.best.code.items() if code.author == "scripted"} == {step.source}


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda groups: [groups[1][:1]], "are in no step"),
        (lambda groups: [*groups, groups[0]], "more than one step"),
        (lambda groups: [*groups, ["invented"]], "not among the listed nodes"),
        (lambda groups: [groups[0] + groups[2], groups[1]], "cycle"),
    ],
)
def test_an_invalid_plan_is_refused_and_the_model_is_told_why(with_models, server, groups, spoil, words):
    state = with_models(roles=["planner"], planner=[plan_of(spoil(groups))])
    assert words in state.notes[0] and words in server.prompts("planner")[1]
    assert state.notes[-1] == "The built-in Planner's plan stands."
    assert len(state.rounds) == 1 and state.verification.passed


@pytest.mark.parametrize(("us", "kept"), [(50.0, True), (200.0, False)])
def test_a_valid_plan_has_to_win_a_race(with_models, plan, groups, us, kept):
    step = plan.steps[0]
    strategy = alternatives(plan, step)[0].strategy
    judge = ReadingJudge(us={(step.source, strategy): us})
    state = with_models(judge, ["planner"], planner=[plan_of(groups, strategy=str(strategy))])
    assert (state.round.kind, state.round.accepted) == ("replan", kept)
    assert state.best.code[step.source].strategy == (strategy if kept else step.strategy)


def test_the_verifier_can_ask_for_a_replan_that_regroups(with_models, server, plan, groups):
    split = [groups[0], groups[1][:1], groups[1][1:], groups[2]]
    state = with_models(
        ReadingJudge(replan_us=10.0),
        planner=[plan_of(groups), plan_of(split)],
        verifier=[advice("replan"), advice("finish")],
    )
    assert "the cause" in server.prompts("planner")[1]
    assert state.round.accepted and len(state.times) == len(plan.steps) + 1
    assert state.best.choices.groups == tuple(map(tuple, split))


def test_advice_orders_the_built_in_coders_strategies(with_models, plan):
    step = plan.steps[0]
    unlikely = alternatives(plan, step)[-1].strategy
    judge = ReadingJudge(us={(step.source, step.strategy): 900.0})
    state = with_models(judge, ["verifier"], budget=1000, verifier=[advice(strategy=str(unlikely))])
    own = [row.strategy for row in state.rounds[1].measurements if row.source == step.source]
    assert own[1] == str(unlikely) and "the fix" in state.rounds[1].diagnosis


def test_a_spent_budget_and_a_silent_server_are_both_said(with_models, server):
    state = with_models(roles=["coder"], turns=3, coder=["no code here", (500, "down")])
    assert len(server.requests) == 3
    assert [round_.measurements[0].failure[:14] for round_ in rewrites(state)] == [
        "the reply hold",
        "no answer came",
    ]
    assert state.notes == ["The built-in Coder took over, as the budget of 3 turns is spent."]


def test_a_resumed_build_repeats_no_request(with_models, server, groups):
    def interrupted(src, plan):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        with_models(
            turns=3,
            verify_sources=interrupted,
            planner=[plan_of(groups)],
            verifier=[advice()],
            coder=[file("us=5")],
        )
    state = with_models(turns=3)
    assert len(server.requests) == 3 and rewrites(state)[0].accepted


def test_judging_a_file_counts_towards_the_models_seconds(with_models, server, monkeypatch):
    def slow(src, plan):
        monkeypatch.setattr(WorkClock, "__call__", lambda _: time.monotonic() + 1000)
        return fake_verify_sources(src, plan)

    state = with_models(roles=["coder"], seconds=500, verify_sources=slow, coder=[file("us=5")] * 3)
    assert len(rewrites(state)) == 1 and "budget of 500 seconds is spent" in state.notes[0]


def test_a_replan_that_brings_nothing_new_keeps_the_design(with_models, groups):
    state = with_models(planner=[plan_of(groups)] * 2, verifier=[advice("replan"), advice("finish")])
    assert (state.round.kind, state.round.accepted) == ("replan", False)
    assert "No new plan" in state.round.outcome and state.verification.passed


def test_a_models_file_never_runs_in_the_profilers_unconfined_process(with_models, plan):
    step = plan.steps[0]
    judge = ReadingJudge(wrong={(step.source, step.strategy), (step.source, safest(plan, step))})
    profiled = []

    def profiler(*arguments):
        profiled.append(arguments)
        return Profile()

    state = with_models(judge, ["coder"], turns=2, profiler=profiler, coder=[file("mended")])
    assert state.best.code[step.source].author == "scripted" and state.times and not profiled
