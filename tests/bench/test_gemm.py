import fcntl

import pytest
import torch
from rich.console import Console
from typer.testing import CliRunner

from stitch.bench import gemm, gemm_report
from stitch.bench.gemm import GemmShape, GemmSuite, sample_shapes
from stitch.bench.gemm_report import report_of, show_gemm
from stitch.cli import app
from stitch.errors import HarnessError
from stitch.progress import Progress
from stitch.target.spec import Target


def test_a_sample_is_seeded_and_has_no_shape_twice():
    assert sample_shapes(200)[:100] == sample_shapes(100)
    assert len(set(sample_shapes(5000))) == 1000


@pytest.mark.parametrize("arguments", [[], ["programs", "--gemm", "3"], ["--gemm", "3", "--device", "cpu"]])
def test_bad_usage(arguments):
    assert CliRunner().invoke(app, ["bench", *arguments]).exit_code == 2


def test_the_suite_has_the_gpu_alone_while_it_times(monkeypatch, tmp_path):
    def share_the_gpu(*_):
        with (tmp_path / "gpu.lock").open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)

    monkeypatch.setattr(gemm_report, "resolve_device", lambda _: torch.device("cpu"))
    monkeypatch.setattr("stitch.workers.gpu_lock.lock_path", lambda _: tmp_path / "gpu.lock")
    monkeypatch.setattr(GemmSuite, "compile", lambda *_: None)
    monkeypatch.setattr(GemmSuite, "measure", share_the_gpu)
    with pytest.raises(BlockingIOError):
        gemm_report.run_gemm_suite(1, None, 60, Progress(None))


@pytest.mark.slow
def test_every_strategy_is_checked_and_the_fastest_of_each_side_is_reported(monkeypatch):
    made_up, checked = {}, GemmSuite._checked

    def checked_and_clocked(*arguments):
        call = checked(*arguments)
        clock(call)
        return call

    def clock(call):
        """The later a strategy comes, the faster. The library's come last, and then its plain call."""
        return made_up.setdefault(call, 100.0 - len(made_up))

    monkeypatch.setattr(GemmSuite, "_checked", checked_and_clocked)
    shapes = [GemmShape(64, 128, 64), GemmShape(256, 64, 128)]
    suite = GemmSuite(Target(), torch.device("cpu"), clock, suggestions=2)
    suite.compile(shapes)
    report = report_of([suite.measure(shape) for shape in shapes], 3, "H100")

    assert report.verdict == "inconclusive" and report.speedup == 1
    for row in report.shapes:
        assert row.strategies["stitch"] == row.strategies["library"] == "cublaslt(algorithm=1)"
        assert row.us["server"]["own"] == row.us["server"]["library"] + 3 < row.us["offline"]["first"]
    console = Console(record=True, width=200)
    show_gemm(report, console)
    assert "256×64×128" in console.export_text()
    monkeypatch.setattr(gemm, "_TOLERANCE", 1e-6)
    with pytest.raises(HarnessError, match="is wrong"):
        suite.measure(shapes[0])
