"""Collects the hardware counters of chosen steps with Nsight Compute, and reads its CSV."""

import csv
import math
from collections.abc import Collection, Sequence

from stitch.profile.results import Counters
from stitch.profile.tools import ProfilerError, ToolRunner, find_ncu, keep_captures, output_tail

DURATION = "gpu__time_duration.sum"
OCCUPANCY = "sm__warps_active.avg.pct_of_peak_sustained_active"
# Cycles, not instructions: one wgmma keeps the pipe busy for a hundred cycles.
TENSOR_PIPE = "sm__pipe_tensor_cycles_active.avg.pct_of_peak_sustained_active"
REGISTERS = "launch__registers_per_thread"
DRAM = "dram__throughput.avg.pct_of_peak_sustained_elapsed"
L1 = "l1tex__throughput.avg.pct_of_peak_sustained_active"
L2 = "lts__throughput.avg.pct_of_peak_sustained_active"
WAITING_FOR_MEMORY = "smsp__warp_issue_stalled_long_scoreboard_per_warp_active.pct"

# Each metric, and how a report words its value.
METRICS = {
    DURATION: "{:.0f} ns",
    "sm__cycles_active.avg": "{:.0f} active cycles",
    "sm__inst_executed.sum": "{:.0f} instructions",
    OCCUPANCY: "occupancy {:.0f}%",
    TENSOR_PIPE: "tensor pipe {:.0f}%",
    REGISTERS: "{:.0f} registers a thread",
    "launch__occupancy_limit_blocks": "an SM holds {:.0f} blocks",
    "launch__occupancy_limit_registers": "registers allow {:.0f} blocks",
    "launch__occupancy_limit_shared_mem": "shared memory allows {:.0f} blocks",
    "dram__bytes_read.sum": "{:.0f} bytes read",
    "dram__bytes_write.sum": "{:.0f} bytes written",
    DRAM: "DRAM {:.0f}% of peak",
    "l1tex__t_sector_hit_rate.pct": "L1 hits {:.0f}%",
    "lts__t_sector_hit_rate.pct": "L2 hits {:.0f}%",
    L1: "L1 {:.0f}% of peak",
    L2: "L2 {:.0f}% of peak",
    WAITING_FOR_MEMORY: "{:.0f}% of warps wait for global memory",
    "smsp__warp_issue_stalled_short_scoreboard_per_warp_active.pct": "{:.0f}% wait for shared memory",
    "smsp__warp_issue_stalled_barrier_per_warp_active.pct": "{:.0f}% wait at barriers",
    "smsp__warp_issue_stalled_branch_resolving_per_warp_active.pct": "{:.0f}% wait for branches",
}
# Every kernel is replayed several times, and a recurrent step can launch thousands.
MAX_KERNELS = 24


def collect(runner: ToolRunner, driver: Sequence[str], steps: Collection[str]) -> dict[str, Counters]:
    """The counters of the longest kernel of each of `steps`. `driver` is the command to profile."""
    table = runner.folder / "ncu.csv"
    # Locking the clocks needs rights that containers lack, and would change the GPU for everyone.
    options = ["--clock-control", "none", "--profile-from-start", "off", "--launch-count", str(MAX_KERNELS)]
    options += ["--csv", "--page", "raw", "--print-units", "base", "--log-file", str(table)]
    options += ["--metrics", ",".join(METRICS), "--nvtx"]
    for step in steps:
        options += ["--nvtx-include", f"{step}/"]  # The slash selects a push/pop range.
    _, output = runner.run(find_ncu(), *options, *driver)
    keep_captures(table)
    log = table.read_text(errors="replace") if table.exists() else ""
    if "ERR_NVGPUCTRPERM" in log + output:
        raise ProfilerError(
            "ncu is not permitted to read the GPU's performance counters.",
            "Run with CAP_SYS_ADMIN, or load the driver with NVreg_RestrictProfilingToAdminUsers=0.",
        )
    counters = read_csv(log, steps)
    if not counters:
        raise ProfilerError(f"ncu profiled no kernel: {output_tail(output + log)}")
    return counters


def read_csv(text: str, steps: Collection[str]) -> dict[str, Counters]:
    """The longest kernel of each step, from NCU's raw page.

    That has a row of names, a row of units and a row for each kernel, among lines of log.
    """
    longest: dict[str, Counters] = {}
    for row in csv.DictReader(line for line in text.splitlines() if line.startswith('"')):
        ranges = next((value for name, value in row.items() if name and "Push/Pop" in name), None) or ""
        step = next((step for step in steps if f":{step}:" in ranges), None)
        metrics = {name: value for name in METRICS if (value := _number(row.get(name))) is not None}
        if step is None or DURATION not in metrics:
            continue
        if step not in longest or metrics[DURATION] > longest[step].metrics[DURATION]:
            kernel, grid, block = (row.get(name) or "" for name in ("Kernel Name", "Grid Size", "Block Size"))
            longest[step] = Counters(kernel=kernel, grid=grid, block=block, metrics=metrics)
    return longest


def _number(text: str | None) -> float | None:
    """A cell's value. None for `n/a`, which stands for a metric that the chip lacks."""
    try:
        value = float((text or "").replace(",", ""))
    except ValueError:
        return None
    return value if math.isfinite(value) else None


def describe(counters: Counters, *names: str) -> list[str]:
    """Those of the named metrics that were collected, in words."""
    return [METRICS[name].format(counters.metrics[name]) for name in names if name in counters.metrics]
