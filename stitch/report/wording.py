"""The sentences and number formats that the terminal and the HTML page share."""

from collections import Counter

from stitch.profile.results import Timeline
from stitch.report.model import Change, Fallback, Report, Round
from stitch.verify.results import Timing
from stitch.workers.process import NO_SANDBOX, sandbox_is_on

MAX_NAMES = 8


def time(us: float | None) -> str:
    if us is None:
        return "–"
    return f"{us / 1e3:.1f} ms" if us >= 1e4 else f"{us:.0f} µs" if us >= 1e3 else f"{us:.1f} µs"


def count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def share(part: float | None, whole: float | None) -> str:
    return f"{part / whole:.0%}" if part is not None and whole else "–"


def size(nbytes: int) -> str:
    if nbytes < 1e5:
        return f"{nbytes / 1e3:.1f} kB"
    return f"{nbytes / 1e9:.2f} GB" if nbytes >= 1e9 else f"{nbytes / 1e6:.1f} MB"


def headline(report: Report) -> str:
    if report.verdict == "pass":
        where = {"gpu": "Verified on the GPU", "host": "Verified on the CPU", "compile": "Compiled"}
        statuses = Counter(check.status for check in report.checks)
        left_out = f", {statuses['not_run']} did not run" if statuses["not_run"] else ""
        return f"{where[report.level]}: {count(statuses['pass'], 'check')} passed{left_out}."
    if report.verdict == "fail" and report.first_wrong_step:
        return f"Failed. The first wrong step is {report.first_wrong_step}."
    return {"fail": "Failed.", "inconclusive": "Inconclusive.", "error": "Error."}[report.verdict]


def sandbox_notes() -> list[str]:
    """The note that the sandbox was off, for any command that runs candidates."""
    return [] if sandbox_is_on() else [f"The sandbox was off, as --no-sandbox or {NO_SANDBOX} asked."]


def summary(report: Report) -> list[str]:
    """What a reader must know beside the verdict."""
    lines = []
    if report.timing and report.verdict == "pass":
        lines += _timing_lines(report.timing, report.floor_us)
    if report.level == "host" and any(check.id == "own-work" for check in report.checks):
        lines.append("The candidate is a Python module, and ran on the CPU. Nothing was timed.")
    elif report.level == "host":
        arch = f" for {report.machine.arch}" if report.machine else ""
        lines.append(
            f"The source was compiled{arch}, and run on the CPU through the shim. Nothing was timed."
        )
    if report.level == "gpu" and report.steps and all(step.us is None for step in report.steps):
        lines.append("Nothing was timed.")
    lines += [left_in_pytorch(report, fallback) for fallback in report.fallbacks]
    if any(fallback.in_every_call for fallback in report.fallbacks):
        lines.append(
            "So this build replays no CUDA graph, runs only from Python, and counts in no benchmark."
        )
    if report.not_run:
        lines.append(f"Device code that did not run, as host versions stood in: {', '.join(report.not_run)}.")
    if report.steps and report.machine and not report.machine.measured:
        lines.append(f"Floors are estimates for an {report.machine.name}.")
    if report.profile:
        if report.profile.timeline:
            when = f", after round {report.profile.round}" if report.profile.round else ""
            lines.append(f"Nsys{when}: {overheads(report.profile.timeline)}.")
        lines += [
            f"No {tool} profile, so CUDA events stood in. {why}"
            for tool, why in report.profile.skipped.items()
        ]
    if recalled := list(dict.fromkeys(step.source for step in report.steps if step.from_database)):
        more = f" and {len(recalled) - MAX_NAMES} more" if len(recalled) > MAX_NAMES else ""
        lines.append(f"Strategies from the tuning database: {', '.join(recalled[:MAX_NAMES])}{more}.")
    if report.stored:
        lines.append(
            "The plan, the sources and all measurements are stored ones, from an earlier build. "
            "Only the quick checks ran now; --no-cache runs everything again."
        )
    if report.quantization:
        lines.append(str(report.quantization))
    return lines + report.notes


def _timing_lines(timing: Timing, floor_us: float | None) -> list[str]:
    call = f"{time(timing.us)} a call"
    if floor_us:
        call += f", {share(floor_us, timing.us)} of the floor's speed"
    if timing.interval is None:
        return [f"{call}. No peer was timed.", f"Peak memory {size(timing.peak_bytes)}."]
    low, high = timing.interval
    return [
        f"{call}: {timing.speedup:.3f}× the best peer, {timing.best_peer} "
        f"(95% interval {low:.3f} to {high:.3f}).",
        f"Peak memory {size(timing.peak_bytes)}; eager {size(timing.eager_peak_bytes)}.",
        *(f"The peer {name} did not run: {why}" for name, why in timing.failed_peers.items()),
    ]


def left_in_pytorch(report: Report, fallback: Fallback) -> str:
    if not fallback.in_every_call:
        cost = "runs only when weights are set"
    elif fallback.us is not None:
        whole = sum(step.us or 0.0 for step in report.steps)
        cost = f"takes {time(fallback.us)}, {share(fallback.us, whole)} of all steps' time"
    else:
        part = share(fallback.bytes, sum(step.bytes for step in report.steps))
        cost = f"was not timed, and moves {size(fallback.bytes)}, {part} of all steps' bytes"
    return f"Left in PyTorch: {fallback.op} in step {fallback.step}, which {cost}. {fallback.place}".strip()


def overheads(timeline: Timeline) -> str:
    return (
        f"{timeline.kernels} kernels in {time(timeline.span_us)}, with {time(timeline.gap_us)} of gaps, "
        f"{timeline.copies} copies or memsets ({time(timeline.copy_us)}) and {timeline.syncs} syncs"
    )


def change(change: Change) -> str:
    times = f", {time(change.before_us)} → {time(change.after_us)}" if change.after_us is not None else ""
    return f"{change.source}: {change.before} → {change.after}{times}"


def outcome(round_: Round) -> str:
    if round_.speedup is None:
        return round_.outcome
    low, high = round_.speedup.interval
    return (
        f"{round_.outcome} Whole call: {round_.speedup.median:.3f}× ({low:.3f} to {high:.3f}) turn by turn. "
        f"Median times: {time(round_.before_us)} → {time(round_.after_us)}."
    )
