"""Runs a folder of programs in other processes, and keeps every result as it comes."""

import contextlib
import fnmatch
import math
import os
import re
import signal
import symtable
import time
from collections.abc import Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

import torch

from stitch.bench import child
from stitch.bench.results import Entry, SuiteReport, SuiteResults, natural_key
from stitch.driver.options import BuildOptions
from stitch.driver.store import own_sources_key
from stitch.errors import HarnessError, UsageError, shortened, tells_of_no_memory
from stitch.frontend.program.load import ProgramOptions
from stitch.frontend.program.source import read_source
from stitch.progress import Progress
from stitch.report.model import Report
from stitch.report.wording import sandbox_notes
from stitch.rubrics.tasks import imported_files
from stitch.runtime.extension import resolve_device
from stitch.target.measure import planning_target
from stitch.target.spec import Target
from stitch.toolchain.cache import key_of
from stitch.toolchain.recipes import toolchain_for
from stitch.workers.cluster import open_executor
from stitch.workers.executors import Executor, Job, JobLost

NO_LIMIT_SECONDS = 1e7


@dataclass(frozen=True)
class SuiteSettings:
    """The options of `stitch bench`. `deadline` is for the whole run, and `timeout` for one program."""

    program: ProgramOptions
    build: BuildOptions
    results: Path
    only: Sequence[str] = ()
    redo: Literal["none", "failed", "all"] = "none"
    jobs: int | None = None
    deadline: float = math.inf
    timeout: float = 900.0
    keep: Path | None = None
    cluster: str | None = None

    def __post_init__(self) -> None:
        if not self.deadline >= 0 or not 0 < self.timeout < 1e9:
            raise UsageError(
                "The deadline or the time-out is out of range.", "Give a positive number of seconds."
            )
        if self.keep and self.build.quick:
            raise UsageError("--quick checks too little for builds to be kept.", "Leave out it or --keep.")


@dataclass(frozen=True)
class SuiteItem:
    """A program to build. `blank` is its entry, with its key and no outcome yet."""

    path: Path
    options: ProgramOptions
    blank: Entry


def run_suite(folder: Path, settings: SuiteSettings, progress: Progress) -> SuiteReport:
    """Builds the programs that the file of results lacks, and reports on all in the folder."""
    end = time.monotonic() + settings.deadline
    items = _items(folder, settings)
    results = SuiteResults.read(settings.results)
    results.write(settings.results)

    def stored(item: SuiteItem) -> Entry | None:
        return results.find(item.blank.source, item.blank.conditions)

    def is_due(entry: Entry | None) -> bool:
        return not entry or settings.redo == "all" or (settings.redo == "failed" and entry.verdict != "pass")

    due = [item for item in items if is_due(stored(item))]
    progress.say(
        f"{len(items)} programs, of which {len(items) - len(due)} are already in {settings.results}."
    )
    jobs = settings.jobs or min(8, max(1, len(os.sched_getaffinity(0)) // 2))
    with contextlib.closing(open_executor(settings.cluster, jobs)) as executor:
        jobs = settings.jobs or executor.slots
        runner = _SuiteRunner(settings, results, executor, end, progress)
        runner.run(due, jobs)
        runner.run(runner.take_crowded_out(), jobs=1)
    finished = [
        (item, entry)
        for item in items
        if (item not in due or item in runner.done) and (entry := stored(item))
    ]
    entries = [entry.model_copy(update={"name": item.blank.name}) for item, entry in finished]
    notes = [f"The results are in {settings.results}.", *sandbox_notes()]
    if older := sum(entry.stitch != own_sources_key() for entry in entries):
        notes.append(f"{older} of them are from another version of stitch; --redo all runs them again.")
    return SuiteReport.of_entries(
        entries, [item.blank.name for item in due if item not in runner.done], notes
    )


def find_programs(folder: Path, only: Sequence[str]) -> dict[str, Path]:
    """A folder's programs by name, in natural order. A helper module defines no `Model`, and is left out."""
    if not folder.is_dir():
        raise UsageError(f"{folder} is not a folder.", "Pass a folder of programs.")
    found = {}
    for path in filter(Path.is_file, folder.rglob("*.py")):
        name = path.relative_to(folder).with_suffix("").as_posix()
        wanted = not only or any(fnmatch.fnmatch(name, pattern) for pattern in only)
        hidden = any(part.startswith(".") for part in name.split("/"))
        if (
            wanted
            and not hidden
            and re.search(rb"^(class Model\b|Model\s*=|def get_inputs\b)", read_source(path), re.M)
        ):
            found[name] = path
    if not found:
        matching = f" that matches {' or '.join(only)}" if only else ""
        raise UsageError(f"{folder} has no program{matching}.", "A program defines Model and get_inputs().")
    return dict(sorted(found.items(), key=lambda item: natural_key(item[0])))


def _items(folder: Path, settings: SuiteSettings) -> list[SuiteItem]:
    programs = find_programs(folder, settings.only)
    device = resolve_device(settings.program.device)
    # A missing compiler is one error, not one for each program.
    target = planning_target(device, settings.build.arch)
    toolchain_for(target.arch, "gpu", sanitize=False)
    if device.type == "cuda":
        torch.cuda.empty_cache()
    conditions = _conditions(device, target, settings.build)
    items = []
    for name, path in programs.items():
        text = read_source(path)
        overrides = {k: v for k, v in sorted(settings.program.overrides.items()) if k in _constants(text)}
        options = settings.program.model_copy(update={"overrides": overrides})
        source = key_of(text, options.model_dump_json(exclude={"device"}), *_helpers(path))
        blank = Entry(
            name=name, source=source, conditions=conditions, stitch=own_sources_key(), verdict="error"
        )
        items.append(SuiteItem(path, options, blank))
    used = {name for item in items for name in item.options.overrides}
    if unknown := settings.program.overrides.keys() - used:
        raise UsageError(f"No program has a constant named {min(unknown)}.", "Check the name given to --set.")
    return items


def _conditions(device: torch.device, target: Target, build: BuildOptions) -> str:
    """How the programs are measured, in words. A stored entry is reused only under the same words."""
    if device.type != "cuda":
        parts = ["the CPU", target.arch]
    elif build.timing:
        parts = [target.name, f"budget {build.budget:g} s", *build.extra_peers]
        parts += [] if build.peers else ["no peers"]
    else:
        parts = [target.name, "not timed"]
    return ", ".join([*parts, "quick checks"] if build.quick else parts)


def _helpers(program: Path) -> list[bytes]:
    """The text of the files that a program imports from its folder."""
    try:
        return [read_source(path) for path in imported_files(program)]
    except UsageError:  # Its own build will say so.
        return [b"unreadable"]


def _constants(source: bytes) -> list[str]:
    """The names that a program assigns at its top level, which `--set` can replace."""
    try:
        symbols = symtable.symtable(source.decode("utf-8-sig", "replace"), "program", "exec").get_symbols()
    except (SyntaxError, ValueError):  # Its own build will say so.
        return []
    return [symbol.get_name() for symbol in symbols if symbol.is_assigned() and not symbol.is_namespace()]


def _tells_of_low_memory(trouble: str) -> bool:
    return tells_of_no_memory(trouble) or bool(re.search("GB of memory|Killed", trouble))


@dataclass
class _SuiteRunner:
    """Submits the programs as jobs until the time `end`, and writes each result as it comes."""

    settings: SuiteSettings
    results: SuiteResults
    executor: Executor
    end: float
    progress: Progress
    done: list[SuiteItem] = field(default_factory=list)
    _crowded_out: list[SuiteItem] = field(default_factory=list)

    def take_crowded_out(self) -> list[SuiteItem]:
        """The programs that ran out of memory beside others, and deserve a try alone."""
        taken, self._crowded_out = self._crowded_out, []
        return taken

    def run(self, items: list[SuiteItem], jobs: int) -> None:
        """Runs `jobs` programs at a time. Those that still run at the deadline end with the executor."""
        waiting, jobs, running = list(items), min(jobs, len(items)), dict[Future[str], SuiteItem]()
        while (waiting or running) and time.monotonic() < self.end:
            while waiting and len(running) < jobs:
                item = waiting.pop(0)
                running[self.executor.submit(self._job(item, jobs))] = item
            for future in wait(running, timeout=0.1, return_when=FIRST_COMPLETED).done:
                self._record(running.pop(future), self._report_of(future), crowded=jobs > 1)

    def _job(self, item: SuiteItem, jobs: int) -> Job:
        keep, weights = self.settings.keep, item.options.weights
        order = child.BuildOrder(
            program=item.path.absolute(),
            program_options=item.options.model_dump(mode="json")
            | {"weights": weights and str(weights.absolute())},
            build_options=self.settings.build,
            tuning=self.results.tuning_for(item.blank.source),
            target=keep and (keep / item.blank.name).absolute(),
            timeout=self.settings.timeout,
        )
        threads = max(1, len(os.sched_getaffinity(0)) // jobs)
        # The job keeps its own time, which stops while it waits for the GPU.
        job = Job(
            f"{child.__name__}:run", order.model_dump(mode="json"), NO_LIMIT_SECONDS, threads, fresh=True
        )
        if self.settings.build.quick:
            return replace(job, fresh=False, clean_up=f"{child.__name__}:clean_up")
        return job

    def _record(self, item: SuiteItem, report: Report, crowded: bool) -> None:
        """Stores a result, unless the program lacked memory on a `crowded` GPU."""
        entry = item.blank.filled(report)
        cause = report.error.cause if report.error else entry.reason
        # A peer that others kept from running would flatter the build.
        troubles = [cause, *entry.failed_peers.values(), *report.notes]
        if crowded and (lack := next(filter(_tells_of_low_memory, troubles), None)):
            self._crowded_out.append(item)
            words = shortened(" ".join(lack.split()), 400)
            self.progress.say(f"{entry.name}: lacked memory, so it runs again at the end, alone. {words}")
            return
        entry.tuning = entry.tuning or self.results.tuning_for(entry.source)
        # Another run may have added to the file meanwhile.
        self.results.entries = SuiteResults.read(self.settings.results).entries
        self.results.put(entry)
        self.results.write(self.settings.results)
        self.done.append(item)
        outcome = f"{entry.speedup:.2f}× {entry.best_peer}" if entry.speedup else entry.reason
        self.progress.say(f"{entry.name}: {entry.verdict} in {entry.seconds:.0f} s. {outcome}".rstrip())

    def _report_of(self, future: Future[str]) -> Report:
        try:
            return Report.model_validate_json(future.result())
        except JobLost as lost:
            if str(signal.strsignal(signal.SIGALRM)) in str(lost):
                return Report.of_error(HarnessError(f"It did not finish in {self.settings.timeout:g} s."))
            return Report.of_error(HarnessError(f"Its process ended ({lost})"))
