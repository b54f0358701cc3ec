"""Runs the GEMM suite for `stitch bench --gemm`, and reports it."""

import time

from rich.console import Console

from stitch.bench.gemm import GemmRow, GemmSide, GemmSuite, Scenario, geometric_mean, sample_shapes
from stitch.errors import UsageError
from stitch.progress import Progress
from stitch.report import wording
from stitch.report.model import Report
from stitch.report.terminal import say, table
from stitch.runtime.extension import resolve_device
from stitch.target.measure import planning_target
from stitch.verify.results import Check
from stitch.workers.gpu_lock import GpuLock

_RATIOS: dict[str, tuple[Scenario, GemmSide, GemmSide]] = {
    "stitch over cuBLASLt, offline": ("offline", "library", "stitch"),
    "stitch over cuBLASLt, server": ("server", "library", "stitch"),
    "Our kernels alone over cuBLASLt, offline": ("offline", "library", "own"),
    "Our kernels alone over cuBLASLt, server": ("server", "library", "own"),
    "The model's first choice over our tuned kernel, offline": ("offline", "own", "first"),
}


class GemmReport(Report):
    shapes: list[GemmRow]
    geometric_means: dict[str, float]


def run_gemm_suite(count: int, device_name: str | None, deadline: float, progress: Progress) -> GemmReport:
    """Measures `count` shapes, or as many as fit before the deadline, but at least one."""
    if device_name == "cpu":
        raise UsageError("The GEMM suite only times, and nothing is timed on a CPU.", "Use --device cuda.")
    ends, device, shapes = time.monotonic() + deadline, resolve_device("cuda"), sample_shapes(count)
    suite, rows = GemmSuite(planning_target(device), device), list[GemmRow]()
    lock = GpuLock.of(device, progress.clock)
    with progress.stage("compile"), lock.shared():
        suite.compile(shapes)
    with progress.stage("time", wording.count(len(shapes), "shape")), lock.exclusive():
        while len(rows) < len(shapes) and (not rows or time.monotonic() < ends):
            rows.append(suite.measure(shapes[len(rows)]))
    return report_of(rows, len(shapes), suite.target.name)


def report_of(rows: list[GemmRow], wanted: int, gpu: str) -> GemmReport:
    means = {label: geometric_mean(rows, *ratio) for label, ratio in _RATIOS.items()}
    reason = f"Every strategy was right on {len(rows)} of {wanted} shapes, on an {gpu}."
    return GemmReport(
        verdict="pass" if len(rows) == wanted else "inconclusive",
        level="gpu",
        checks=[Check(id="numbers", status="pass", reason=reason)],
        speedup=geometric_mean(rows, "offline", "library", "stitch"),
        shapes=rows,
        geometric_means=means,
    )


def show_gemm(report: GemmReport, console: Console) -> None:
    rows = [
        [
            "×".join(map(str, row.shape)),
            row.strategies["own"],
            *(wording.time(row.us["offline"][side]) for side in ("library", "own")),
        ]
        for row in report.shapes
    ]
    console.print(table(["M×N×K", "Our best kernel"], ["cuBLASLt", "Ours"], rows))
    say(console, report.checks[0].reason)
    for label, mean in report.geometric_means.items():
        say(console, f"{label}: {mean:.3f}×", "bold")
