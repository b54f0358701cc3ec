"""The tuning database: its keys, its file, and builds that share it. The judge is a fake."""

import multiprocessing
import sqlite3
from contextlib import closing
from dataclasses import replace

import pytest
import torch
from torch import nn

from stitch.agents.recall import remember
from stitch.driver.summary import summarise
from stitch.kernels.gemm import cublaslt
from stitch.kernels.registry import kernels
from stitch.planning.planner import make_plan
from stitch.progress import Progress
from stitch.report import wording
from stitch.report.cache import cache_report
from stitch.target.spec import Target
from stitch.tuning.database import TuningDatabase, kernels_version
from stitch.tuning.design import Attempt, Code
from stitch.tuning.winners import Winner, problem_key, round_winner
from tests.agents.fakes import FakeJudge
from tests.agents.test_graph import chosen, kinds, other, planned
from tests.support import capture_module


@pytest.fixture
def database(tmp_path, monkeypatch):
    monkeypatch.setenv("STITCH_CACHE", str(tmp_path / "cache"))
    return TuningDatabase("gpu", "version", Progress())


@pytest.fixture
def strategies(plan):
    return [other(plan, plan.steps[-1], place)[1] for place in range(4)]


def stored(database, plan, step):
    problem = problem_key(plan, step.source)
    return database.find([problem]).get(problem)


def measured(state):
    return {(row.source, row.strategy) for round_ in state.rounds for row in round_.measurements}


def test_a_later_build_starts_from_the_winners_verifies_them_and_times_no_loser_again(
    search, plan, database, monkeypatch
):
    monkeypatch.setattr("stitch.tuning.diagnosis.MAX_ALTERNATIVES", 2)
    step = plan.steps[0]
    us = {planned(step): 200.0}
    first = search(FakeJudge(us=us), database=database)
    assert measured(first) and not any(row.from_database for row in summarise(first, plan, None).steps)

    judge = FakeJudge(us=us)
    second = search(judge, database=database)
    assert chosen(second, step) == chosen(first, step) != planned(step) and not measured(second)
    assert judge.verified[-1] is True
    report = summarise(second, plan, None)
    assert all(row.from_database for row in report.steps)
    assert any("tuning database" in line and step.source in line for line in wording.summary(report))

    assert kinds(search(FakeJudge(us=us), budget=1e-6, database=database)) == ["plan", "replan"]

    for changed in (replace(database, gpu="another"), replace(database, version="another")):
        assert chosen(search(FakeJudge(us=us), budget=0, database=changed), step) == planned(step)


def test_a_search_that_was_cut_short_is_taken_up_where_it_stopped(search, plan, database, monkeypatch):
    step = plan.steps[0]
    monkeypatch.setattr("stitch.tuning.diagnosis.MAX_ALTERNATIVES", 1)
    first = search(FakeJudge(us={planned(step): 200.0}), budget=1e-6, database=database)
    monkeypatch.setattr("stitch.tuning.diagnosis.MAX_ALTERNATIVES", 3)
    second = search(FakeJudge(us={chosen(first, step): 150.0}), budget=1e-6, database=database)
    incumbents = {(each.source, first.best.code[each.source].label) for each in plan.steps}
    assert measured(first) & measured(second) == incumbents
    winner = stored(database, plan, step)
    assert winner.strategy == chosen(second, step)[1] != chosen(first, step)[1] and len(winner.beaten) == 3


@pytest.mark.parametrize("names_the_step", [True, False])
def test_a_known_winner_that_is_wrong_costs_only_itself_and_is_forgotten(
    search, plan, database, names_the_step
):
    step = plan.steps[0]
    bad = other(plan, step)
    database.keep({problem_key(plan, step.source): Winner(strategy=bad[1], beaten=[step.strategy])})
    state = search(FakeJudge(wrong={bad}, names_the_step=names_the_step), budget=0, database=database)
    assert kinds(state) == ["plan", "repair"]
    assert [chosen(state, each) for each in plan.steps] == list(map(planned, plan.steps))
    assert stored(database, plan, step) is None


@pytest.mark.parametrize("why", ["untuned", "quick", "inconclusive", "undone"])
def test_only_what_was_measured_and_verified_is_stored(search, plan, database, why):
    step = plan.steps[0]
    fast = other(plan, step)
    judge = FakeJudge(
        us={fast: 10.0},
        inconclusive={fast, planned(step)} if why == "inconclusive" else set(),
        wrong_when_thorough={fast} if why == "undone" else set(),
    )
    state = search(judge, budget=0 if why == "untuned" else 1e-6, quick=why == "quick", database=database)
    assert bool(state.winners) == (why != "untuned") and stored(database, plan, step) is None


def test_a_step_whose_file_a_language_model_wrote_is_not_stored(search, plan, database):
    first, last = plan.steps[0], plan.steps[-1]
    state = search(FakeJudge(), budget=1e-6)
    state.best.code[first.source].author = "a model"
    remember(state, plan, database)
    assert stored(database, plan, first) is None and stored(database, plan, last)


def test_only_a_generated_file_that_ran_and_was_no_faster_is_beaten(strategies):
    kept, slower, faster, failed = (
        Attempt(source="s", code=Code(strategy=strategy, text=""), us=us)
        for strategy, us in zip(strategies, (100, 120, 80, 120), strict=True)
    )
    failed.failure = "crashed"
    written = Attempt(source="s", code=Code(strategy=strategies[2], text="", author="a model"), us=500)
    assert round_winner(kept.code, kept, [slower, faster, failed, written]).beaten == [strategies[1]]
    assert round_winner(written.code, kept, [slower, written]) is None


def test_a_problem_is_its_maths_sizes_and_layouts_in_any_model():
    def keys(model, x, rows=None):
        shapes = rows and ({0: torch.export.Dim("rows", min=2, max=rows)},)
        plan = make_plan(capture_module(model.eval(), (x,), shapes).graph, Target())
        return [problem_key(plan, step.source) for step in plan.steps]

    x, norm = torch.randn(8, 64), nn.LayerNorm(64)
    (key,) = keys(norm, x)
    assert key in keys(
        nn.Sequential(nn.Linear(32, 64, False), nn.Sequential(nn.LayerNorm(64))), torch.randn(8, 32)
    )
    others = [
        keys(nn.LayerNorm(64, eps=0.1), x),
        keys(norm, x[:4]),
        keys(norm, x, rows=64),
        keys(norm, x, rows=128),
        keys(norm, x[:4], rows=128),
    ]
    assert len({key, *(each for (each,) in others)}) == 6


def test_the_version_follows_a_plug_in_kernel_s_header_and_emitter(tmp_path, monkeypatch):
    versions = {kernels_version()}
    kernel = next(each for each in kernels().values() if each.__module__ == cublaslt.__name__)
    monkeypatch.setattr(kernel, "header", tmp_path / "mine.cuh")
    monkeypatch.setattr(cublaslt, "__file__", str(tmp_path / "mine.py"))
    for name, text in (("mine.cuh", "a"), ("mine.py", "b"), ("mine.cuh", "c"), ("mine.py", "d")):
        (tmp_path / name).write_text(text)
        versions.add(kernels_version())
    assert len(versions) == 5
    on_gpu, on_cpu = (TuningDatabase.of(Target(), kind, Progress()) for kind in ("cuda", "cpu"))
    assert on_gpu.gpu != on_cpu.gpu


@pytest.mark.parametrize(
    "damage",
    [b"not a database" * 99, 5000, "UPDATE winners SET winner = x'ff'", "ALTER TABLE winners DROP winner"],
    ids=["overwritten", "cut", "row", "table"],
)
def test_a_damaged_database_is_made_again(database, strategies, tmp_path, damage):
    winners = {"problem": Winner(strategy=strategies[0], beaten=strategies[1:])}
    database.keep(winners)
    (file,) = tmp_path.rglob("winners.sqlite")
    if isinstance(damage, str):
        with closing(sqlite3.connect(file)) as connection, connection:
            connection.execute(damage)
    else:
        file.write_bytes(damage if isinstance(damage, bytes) else file.read_bytes()[:damage])
    assert database.find(winners) == {}
    database.keep(winners)
    assert database.find(winners) == winners


def test_a_database_that_cannot_be_written_fails_no_build(database, strategies, tmp_path):
    (tmp_path / "cache").mkdir()
    (mine := tmp_path / "cache/tuning").write_text("mine")
    database.keep({"problem": Winner(strategy=strategies[0])})
    assert database.find(["problem"]) == {} and mine.read_text() == "mine"


def test_the_cache_shows_and_clears_the_database_and_nothing_beside_it(database, strategies, tmp_path):
    database.keep({"problem": Winner(strategy=strategies[0])})
    (mine := tmp_path / "cache/tuning/winners.sqlite").write_text("mine")
    assert "tuning" in [check.id for check in cache_report(clear=False).checks]
    assert "tuning" not in [check.id for check in cache_report(clear=True).checks]
    assert database.find(["problem"]) == {} and mine.read_text() == "mine"


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_processes_that_find_it_damaged_and_write_at_once_lose_nothing(database, strategies, tmp_path):
    best, *losers = strategies
    database.keep({"old": Winner(strategy=best)})
    next(tmp_path.rglob("winners.sqlite")).write_bytes(b"damage" * 999)
    context = multiprocessing.get_context("fork")
    together, problems = context.Barrier(len(losers)), list(map(str, range(15)))

    def write(loser):
        together.wait()
        for problem in problems:
            database.keep({problem: Winner(strategy=best, beaten=[loser])})

    writers = [context.Process(target=write, args=(loser,), daemon=True) for loser in losers]
    for writer in writers:
        writer.start()
    for writer in writers:
        writer.join(60)
    assert [writer.exitcode for writer in writers] == [0] * len(losers)
    found = database.find(problems)
    assert [set(found[problem].beaten) for problem in problems] == [set(losers)] * len(problems)
