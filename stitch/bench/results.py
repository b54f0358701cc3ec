"""The file of results. It holds no path, so a run can go on from it on another machine."""

from __future__ import annotations

import re
import statistics
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, Field

from stitch.artifact.results_file import ResultsFile
from stitch.baselines.names import COMPILED
from stitch.errors import shortened
from stitch.progress import WAITING
from stitch.report.model import Report
from stitch.timing.results import ConfidenceInterval
from stitch.verify.results import Check, Level, Verdict

_TIMING_FIELDS = {
    "us",
    "peers",
    "failed_peers",
    "best_peer",
    "speedup",
    "interval",
    "peak_bytes",
    "eager_peak_bytes",
}


class Entry(BaseModel):
    """One program's outcome. `source` keys its text and options, and `conditions` how it was measured.

    `seconds` leaves out its waits for the GPU. `margin` is the worst of the checks that passed.
    """

    name: str
    source: str
    conditions: str
    stitch: str
    verdict: Verdict
    level: Level = "compile"
    reason: str = ""
    margin: float | None = None
    ignores_inputs: bool = False
    us: float | None = None
    peers: dict[str, float] = {}
    failed_peers: dict[str, str] = {}
    best_peer: str = ""
    speedup: float | None = None
    interval: ConfidenceInterval | None = None
    floor_us: float | None = None
    peak_bytes: int | None = None
    eager_peak_bytes: int | None = None
    seconds: float = 0.0
    stages: dict[str, float] = {}
    tuning: dict[str, Any] | None = None

    @property
    def gpu(self) -> str:
        return self.conditions.partition(", ")[0]

    @property
    def over_compile(self) -> float | None:
        """The speedup over default `torch.compile` without a CUDA graph."""
        return self.peers[COMPILED] / self.us if self.us and COMPILED in self.peers else None

    @property
    def is_faster(self) -> bool:
        return self.interval is not None and self.interval[0] > 1

    @property
    def is_slower(self) -> bool:
        return self.interval is not None and self.interval[1] < 1

    def filled(self, report: Report) -> Entry:
        """This entry with the outcome of a build."""
        reason = report.error.cause if report.error else "; ".join(map(str, report.problems[:2]))
        reason = shortened(" ".join(reason.split()), 400)
        fields = {"verdict": report.verdict, "level": report.level, "reason": reason}
        seconds = round(report.seconds.get("total", 0.0) - report.seconds.get(WAITING, 0.0), 2)
        found: dict[str, Any] = {"floor_us": report.floor_us, "seconds": seconds, "stages": report.seconds}
        found["margin"] = max(
            (c.margin for c in report.checks if c.status == "pass" and c.margin), default=None
        )
        found["ignores_inputs"] = report.ignores_inputs
        if report.timing and report.verdict == "pass":
            found |= report.timing.model_dump(include=_TIMING_FIELDS)
            found["tuning"] = report.tuning
        return self.model_copy(update=fields | found)


class SuiteResults(ResultsFile):
    """The contents of a file of results."""

    generator: Literal["stitch bench"]
    entries: list[Entry] = Field(default_factory=list)

    @classmethod
    def read(cls, path: Path) -> SuiteResults:
        """The results at `path`, which are empty if there is no file yet."""
        return cls.stored(path) or cls(generator="stitch bench")

    def find(self, source: str, conditions: str) -> Entry | None:
        return next((e for e in self.entries if (e.source, e.conditions) == (source, conditions)), None)

    def tuning_for(self, source: str) -> dict[str, Any] | None:
        """The strategies that were last tuned for a program, under any conditions."""
        return next((e.tuning for e in reversed(self.entries) if e.source == source and e.tuning), None)

    def latest(self, mixed: bool) -> list[Entry]:
        """Each program's last entry, in natural order, among those measured as the file's last one was.

        If they may be `mixed`, the same GPU is enough.
        """

        def kind(entry: Entry) -> str:
            return entry.gpu if mixed else entry.conditions

        by_name = {entry.name: entry for entry in self.entries if kind(entry) == kind(self.entries[-1])}
        return sorted(by_name.values(), key=lambda entry: natural_key(entry.name))

    def put(self, entry: Entry) -> None:
        replaced = self.find(entry.source, entry.conditions)
        self.entries = [*(other for other in self.entries if other is not replaced), entry]


class Summary(BaseModel):
    """A suite's closing figures. Shares are of the programs that finished.

    A program is `faster` than its best peer if its whole interval is above 1, and `slower` if it is below.
    One whose results ignore its inputs does not count as `timed`, and stays out of the means and medians.
    """

    finished: int
    correct: int
    timed: int
    faster: int
    slower: int
    share_correct: float | None
    share_faster: float | None
    share_slower: float | None
    geometric_mean: float | None
    median_speedup: float | None
    geometric_mean_over_compile: float | None
    median_speedup_over_compile: float | None
    median_seconds: float | None

    @classmethod
    def of(cls, entries: list[Entry]) -> Summary:
        builds = [entry.seconds for entry in entries if entry.verdict == "pass"]
        counted = [entry for entry in entries if not entry.ignores_inputs]
        over_compile = [entry.over_compile for entry in counted if entry.over_compile]
        speedups = [entry.speedup for entry in counted if entry.speedup is not None]
        faster = sum(entry.is_faster for entry in entries)
        slower = sum(entry.is_slower for entry in entries)
        return cls(
            finished=len(entries),
            correct=len(builds),
            timed=len(speedups),
            faster=faster,
            slower=slower,
            share_correct=len(builds) / len(entries) if entries else None,
            share_faster=faster / len(entries) if speedups else None,
            share_slower=slower / len(entries) if speedups else None,
            geometric_mean=statistics.geometric_mean(speedups) if speedups else None,
            median_speedup=statistics.median(speedups) if speedups else None,
            geometric_mean_over_compile=statistics.geometric_mean(over_compile) if over_compile else None,
            median_speedup_over_compile=statistics.median(over_compile) if over_compile else None,
            median_seconds=statistics.median(builds) if builds else None,
        )


class SuiteReport(Report):
    """A suite's report, with a check for each program. `speedup` is the summary's geometric mean."""

    summary: Summary
    programs: list[Entry]
    unfinished: list[str]

    @classmethod
    def of_entries(cls, entries: list[Entry], unfinished: list[str], notes: list[str]) -> SuiteReport:
        checks = [
            Check(id=e.name, status="fail" if e.verdict == "error" else e.verdict, reason=e.reason)
            for e in entries
        ]
        checks += [Check(id=name, status="not_run", reason="the deadline came first") for name in unfinished]
        statuses = {check.status for check in checks}
        levels = {entry.level for entry in entries}
        summary = Summary.of(entries)
        return cls(
            verdict="fail" if "fail" in statuses else "pass" if statuses == {"pass"} else "inconclusive",
            level="gpu" if "gpu" in levels else "host" if "host" in levels else "compile",
            checks=checks,
            speedup=summary.geometric_mean,
            notes=notes,
            summary=summary,
            programs=entries,
            unfinished=unfinished,
        )


def natural_key(name: str) -> str:
    """A sort key that puts `9_a` before `10_b`."""
    return re.sub(r"\d+", lambda number: number[0].zfill(12), name)
