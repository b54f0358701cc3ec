import json
import shutil
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from rich.console import Console
from typer.testing import CliRunner

from stitch.bench.results import Entry, SuiteReport, SuiteResults
from stitch.bench.suite import SuiteItem, SuiteSettings, _conditions, _items, _SuiteRunner, find_programs
from stitch.bench.table import problems, show_suite
from stitch.cli import app
from stitch.driver.options import BuildOptions
from stitch.driver.summary import plan_details
from stitch.errors import HarnessError
from stitch.frontend.program.load import ProgramOptions
from stitch.planning.planner import make_plan
from stitch.progress import Progress
from stitch.report.model import Report
from stitch.target.spec import Target
from stitch.verify.results import Timing
from tests.kernels.checks import Function
from tests.support import capture_module

GOOD = Path(__file__).parents[1] / "agents/small_program.py"


def bench(folder, *flags):
    arguments = ["bench", folder, "--results", folder / "results.json", "--device", "cpu", "--json", *flags]
    result = CliRunner().invoke(app, list(map(str, arguments)))
    return result.exit_code, json.loads(result.stdout)


@pytest.mark.slow
def test_a_crash_costs_one_program_and_a_second_run_repeats_nothing(tmp_path):
    suite, runs = tmp_path / "suite", tmp_path / "runs"
    suite.mkdir()
    shutil.copy(GOOD, suite / "2_good.py")
    crash = f"import os\nopen({str(runs)!r}, 'a').write('x')\nos.abort()\nclass Model: ...\n"
    (suite / "1_crash.py").write_text(crash)
    status, report = bench(suite, "--set", "rows=24")
    assert [(entry["name"], entry["verdict"]) for entry in report["programs"]] == [
        ("1_crash", "error"),
        ("2_good", "pass"),
    ]
    assert "Aborted" in report["programs"][0]["reason"]
    assert (status, report["summary"]["share_correct"], report["speedup"]) == (1, 0.5, None)

    moved = suite.rename(tmp_path / "moved")
    assert bench(moved, "--set", "rows=24")[1]["programs"] == report["programs"]
    assert runs.read_text() == "x"

    (moved / "1_crash.py").write_text(crash + "# edited\n")
    status, report = bench(moved, "--set", "rows=24", "--deadline", 0)
    assert (status, report["unfinished"], report["summary"]["finished"]) == (3, ["1_crash"], 1)


def test_a_stored_result_does_not_outlive_a_change_to_an_imported_file(tmp_path):
    files = {
        "model.py": "import flat\nfrom layers.top import f\nclass Model: ...\n",
        "flat.py": "",
        "layers/__init__.py": "",
        "layers/top.py": "from . import deep\n",
        "layers/deep.py": "",
        "unused.py": "",
    }
    (tmp_path / "layers").mkdir()
    settings, keys = (
        SuiteSettings(ProgramOptions(device="cpu"), BuildOptions(), tmp_path / "results.json"),
        [],
    )
    for changed in (None, *files):
        for name, text in files.items():
            (tmp_path / name).write_text(text + ("x = 1\n" if name == changed else ""))
        keys.append(_items(tmp_path, settings)[0].blank.source)
    assert len(set(keys)) == len(files) and keys[-1] == keys[0]


def test_a_program_that_takes_too_long_is_ended(tmp_path):
    (tmp_path / "hang.py").write_text("import time\ntime.sleep(600)\nclass Model: ...\n")
    status, report = bench(tmp_path, "--timeout", 0.5)
    assert status == 1 and "did not finish in 0.5 s" in report["programs"][0]["reason"]


@pytest.mark.parametrize(
    ("flags", "conditions"),
    [
        ([], "budget 20 s, freezing"),
        (["--no-frozen-peers"], "budget 20 s"),
        (["--max-autotune", "--quick"], "budget 20 s, max-autotune, freezing, quick checks"),
        (["--no-peers"], "budget 20 s, no peers"),
    ],
)
def test_a_suite_has_frozen_peers_by_default_and_its_results_say_so(tmp_path, monkeypatch, flags, conditions):
    run = Mock(return_value=SuiteReport.of_entries([], [], []))
    monkeypatch.setattr("stitch.bench.suite.run_suite", run)
    bench(tmp_path, *flags)
    build = run.call_args.args[1].build
    assert _conditions(torch.device("cuda"), Target(name="a GPU"), build) == f"a GPU, {conditions}"


def test_a_file_that_holds_something_else_is_left_alone(tmp_path):
    shutil.copy(GOOD, tmp_path)
    (tmp_path / "results.json").write_text("{}")
    assert bench(tmp_path)[0] == 2
    assert (tmp_path / "results.json").read_text() == "{}"


def test_a_constant_that_no_program_has_is_an_error(tmp_path):
    shutil.copy(GOOD, tmp_path)
    status, report = bench(tmp_path, "--set", "row=3")
    assert status == 2 and "row" in report["error"]["cause"]


def test_quick_results_stand_apart_and_keep_no_build(tmp_path):
    shutil.copy(GOOD, tmp_path)
    assert bench(tmp_path, "--quick", "--keep", tmp_path / "builds")[0] == 2
    status, report = bench(tmp_path, "--quick")
    (entry,) = report["programs"]
    assert status == 0 and entry["conditions"].endswith("quick checks") and 0 < entry["margin"] < 1
    assert bench(tmp_path, "--deadline", 0)[1]["unfinished"] == ["small_program"]


@pytest.mark.parametrize("crowded", [True, False])
def test_a_peer_that_lacked_memory_gets_a_try_alone_and_is_then_named(tmp_path, crowded):
    failed = {"eager + CUDA graph": "OutOfMemoryError: CUDA out of memory."}
    timing = Timing.model_construct(us=1.0, peers={"eager": 2.0}, failed_peers=failed, speedup=2.0)
    settings = SuiteSettings(ProgramOptions(), BuildOptions(), tmp_path / "results.json")
    runner = _SuiteRunner(settings, SuiteResults(generator="stitch bench"), None, 0, Progress())
    item = SuiteItem(
        GOOD, settings.program, Entry(name="a", source="", conditions="", stitch="", verdict="error")
    )
    runner._record(item, Report(verdict="pass", timing=timing, speedup=2.0), crowded)
    assert runner.take_crowded_out() == [item] * crowded
    report = SuiteReport.of_entries(runner.results.entries, [], [])
    assert problems(report) == ["a was timed without eager + CUDA graph."] * (not crowded)


@pytest.mark.parametrize("crowded", [True, False])
def test_a_lack_of_memory_is_found_at_the_end_of_a_long_traceback(tmp_path, crowded):
    frames = '  File "worker.py", line 1, in start\n' * 40
    error = HarnessError(f"The worker could not start:\n{frames}CUDA error: out of memory")
    settings = SuiteSettings(ProgramOptions(), BuildOptions(), tmp_path / "results.json")
    console = Console(record=True, width=600)
    runner = _SuiteRunner(settings, SuiteResults(generator="stitch bench"), None, 0, Progress(console))
    item = SuiteItem(
        GOOD, settings.program, Entry(name="a", source="", conditions="", stitch="", verdict="error")
    )
    runner._record(item, Report.of_error(error), crowded)
    assert runner.take_crowded_out() == [item] * crowded
    (line,) = console.export_text().splitlines()
    assert ("runs again at the end" in line) == crowded and line.endswith("out of memory")
    if not crowded:
        (entry,) = runner.results.entries
        assert entry.reason.startswith("The worker could not start") and len(entry.reason) < 450
        assert entry.reason.endswith("out of memory")


def test_programs_come_in_natural_order_without_helpers(tmp_path):
    (tmp_path / "level1").mkdir()
    for name in ("10_b", "9_a", "100_c"):
        shutil.copy(GOOD, tmp_path / f"level1/{name}.py")
    (tmp_path / "helpers.py").write_text("x = 1\n")
    assert list(find_programs(tmp_path, [])) == ["level1/9_a", "level1/10_b", "level1/100_c"]
    assert list(find_programs(tmp_path, ["*/9*"])) == ["level1/9_a"]


@pytest.mark.parametrize("ignores", [True, False])
def test_a_program_that_ignores_its_inputs_stays_out_of_the_means(ignores):
    def forward(x, token):
        return torch.cat([token, x]).relu()[: 1 if ignores else 2] * 2

    plan = make_plan(
        capture_module(Function(forward, token=torch.randn(1, 8)), [torch.randn(3, 8)]).graph, Target()
    )
    blank = Entry(name="a", source="", conditions="", stitch="", verdict="pass", speedup=8.0)
    entry = blank.filled(Report(verdict="pass", **plan_details(plan, {})))
    report = SuiteReport.of_entries([entry, blank.model_copy(update={"name": "b", "speedup": 2.0})], [], [])
    assert report.speedup == pytest.approx(2 if ignores else 4)
    assert problems(report) == ["a ignores its inputs, so the means leave it out."] * ignores


def test_failures_count_against_both_shares_and_stay_out_of_the_mean():
    def made_up(name, verdict, speedup=None, spread=0.1):
        interval = speedup and (speedup - spread, speedup + spread)
        fields = {"source": name, "conditions": "a GPU", "stitch": ""}
        return Entry(name=name, verdict=verdict, speedup=speedup, interval=interval, **fields)

    entries = [made_up("a", "pass", 8), made_up("b", "pass", 0.5), made_up("c", "pass", 2, spread=1.5)]
    report = SuiteReport.of_entries([*entries, made_up("wrong", "fail")], [], [])
    assert (report.summary.share_correct, report.summary.share_faster) == (0.75, 0.25)
    assert report.speedup == pytest.approx(2)
    console = Console(width=140)
    with console.capture() as captured:
        show_suite(report, console)
    assert "wrong: fail" in captured.get() and "2.000×" in captured.get()
