"""Builds that leave ops in PyTorch."""

import json
import subprocess
from pathlib import Path

import pytest
import torch
from typer.testing import CliRunner

import stitch
from stitch.cli import app
from stitch.errors import CandidateError
from stitch.frontend.capture import capture
from stitch.frontend.program.load import ProgramOptions, load_program
from stitch.kernels.fallback.coded import CodedKernel
from stitch.planning.planner import make_plan, with_strategies
from stitch.planning.sources import source_files
from stitch.target.spec import Target
from tests.support import DEVICES

PROGRAM = Path(__file__).with_name("foreign_program.py")


def run(*arguments):
    result = CliRunner().invoke(app, [*map(str, arguments), "--json"])
    return result.exit_code, json.loads(result.stdout)


@pytest.fixture(scope="module", params=DEVICES)
def built(request, tmp_path_factory):
    folder, device = tmp_path_factory.mktemp("fallback") / "build", request.param
    status, report = run(
        "build", PROGRAM, "-o", folder, "--device", device, "--allow-fallback", "--budget", 0
    )
    assert status == 0, report
    return folder, device, report


def test_without_the_flag_every_such_op_is_an_error(tmp_path):
    status, report = run("build", PROGRAM, "-o", tmp_path / "out", "--device", "cpu")
    assert status == 2 and "--allow-fallback" in report["error"]["fix"]
    assert "bessel_j0" in report["error"]["cause"] and "nextafter" in report["error"]["cause"]


def test_a_coders_kernel_for_such_an_op_is_written_as_it_is():
    graph = capture(load_program(PROGRAM, ProgramOptions(device="cpu")), allow_foreign=True).graph
    plan = with_strategies(make_plan(graph, Target()), {"bessel_j0": CodedKernel()})
    assert source_files(plan, {"bessel_j0": "// its own"})["steps/bessel_j0.cu"] == "// its own"


def test_each_part_is_named_with_its_line_and_its_cost(built):
    folder, device, report = built
    assert [(part["op"], part["place"][:20], part["bytes"]) for part in report["fallbacks"]] == [
        ("bessel_j0", "foreign_program.py:8", 2 * 768),
        ("nextafter", "foreign_program.py:9", 3 * 768),
    ]
    assert all((part["us"] is not None) == (device == "cuda") for part in report["fallbacks"])
    assert "Left in PyTorch: bessel_j0" in (folder / "report.html").read_text()


def test_the_saved_build_runs_at_any_size_and_links_no_pytorch(built):
    folder, device, _ = built
    fast = stitch.load(folder, device=device)
    for rows in (1, 40, 40, 40):
        x, y = torch.randn(rows, 32, device=device), torch.randn(32, rows, device=device)
        assert torch.equal(fast(x, y), torch.nextafter(torch.special.bessel_j0(x.t()), y))
    assert min(fast.extension.time_steps([x, y], repeats=2).values()) > 0
    assert b"torch" not in subprocess.check_output(["readelf", "-d", folder / "libmodel.so"])


def test_a_failure_in_pytorch_and_a_missing_callback_are_errors_of_the_call(built, monkeypatch):
    folder, device, _ = built
    fast, inputs = stitch.load(folder, device=device), [torch.randn(32, 32, device=device)] * 2
    monkeypatch.setattr("stitch.reference.foreign.run", lambda *arguments: 1 / 0)
    with pytest.raises(CandidateError, match="bessel_j0: division by zero"):
        fast(*inputs)
    fast.extension.library.c.stitch_set_fallback(None)
    with pytest.raises(CandidateError, match="runs only from Python"):
        fast(*inputs)


def test_verify_fails_it_unless_fallback_is_allowed(built):
    folder, device, _ = built
    flags = ["--program", PROGRAM, "--device", device, "--compile-only"]
    for extra, status, outcome in (([], 1, "fail"), (["--allow-fallback"], 0, "pass")):
        got, report = run("verify", folder, *flags, *extra)
        (check,) = (check for check in report["checks"] if check["id"] == "fallback")
        assert (got, check["status"]) == (status, outcome) and "bessel_j0, nextafter" in check["reason"]
