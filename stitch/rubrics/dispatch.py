"""Spreads one call's candidates over an executor: first the judge, then sanitizers for the right files."""

import math
import secrets
from collections.abc import Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from itertools import zip_longest
from typing import Any

from stitch.rubrics.evaluation.jobs import EvaluationOrder
from stitch.rubrics.evaluation.settings import EvaluationSettings
from stitch.rubrics.evidence import BaselineTime, Evidence
from stitch.rubrics.ptx import working_instructions
from stitch.verify.results import Check
from stitch.workers.executors import Executor, Job, JobLost

# For compilers, sanitizers and waiting for the GPU, beside the candidate's own time.
HARNESS_SECONDS = 1800
# A batch under the sanitizers takes a process for each of three tools, and one that drives them.
SLOTS_PER_BATCH = 4
# A batch holds the references of all its tasks at once.
TASKS_PER_BATCH = 4
FILES_WORTH_A_BATCH = 8

_JOBS = "stitch.rubrics.evaluation.jobs"


def job_of(function: str, order: EvaluationOrder) -> Job:
    seconds = HARNESS_SECONDS + 4 * order.settings.timeout
    return Job(f"{_JOBS}:{function}", order.model_dump(mode="json"), seconds, affinity=order.task.problem)


def prepare_sanitizers(executor: Executor, settings: EvaluationSettings, files: int) -> None:
    """Starts the sanitizers for so many files, unless they wait already. On a GPU that takes ten seconds."""
    for number in range(_batches_at_once(executor, files) if settings.device != "cpu" else 0):
        executor.submit(Job(f"{_JOBS}:prepare_sanitizers", settings.model_dump(), affinity=f"batch {number}"))


def _batches_at_once(executor: Executor, files: int) -> int:
    return max(min(executor.slots // SLOTS_PER_BATCH, files // FILES_WORTH_A_BATCH), 1)


class Dispatch:
    """The jobs for some `orders`, each under a key."""

    def __init__(self, executor: Executor, orders: Mapping[str, EvaluationOrder]) -> None:
        call = secrets.token_hex(8)
        self._executor = executor
        self._orders = {key: order.model_copy(update={"call": call}) for key, order in orders.items()}
        self._problems = {key: order.task.problem for key, order in orders.items()}
        self._found: dict[str, Evidence] = {}

    def results(self) -> dict[str, tuple[Evidence, BaselineTime]]:
        """Each order's evidence and its group's baseline, which is measured only if someone needs it."""
        files = [key for key, x in self._orders.items() if x.task.form == "file" and x.settings.sanitize]
        self._prepare_sanitizers(files)
        # One of each group first, so that each process keeps to a few groups, and loads few references.
        in_turns = (key for row in zip_longest(*self._groups(list(self._orders))) for key in row if key)
        running = {key: self._executor.submit(job_of("examine", self._orders[key])) for key in in_turns}
        baselines: dict[str, Future[Any]] = {}
        for key, future in running.items():
            order = self._orders[key]
            self._found[key] = _evidence_from(future, order)
            if _needs_baseline(order, self._found[key]) and self._problems[key] not in baselines:
                baselines[self._problems[key]] = self._executor.submit(job_of("measure_baseline", order))
        self._sanitize([key for key in files if self._found[key].outcome == "right"])
        if len(files) >= FILES_WORTH_A_BATCH:
            # For a trainer's next call. They start while it takes its step.
            self._prepare_sanitizers(files)
        return {key: _with_baseline(x, baselines.get(self._problems[key])) for key, x in self._found.items()}

    def _groups(self, keys: Sequence[str]) -> list[list[str]]:
        groups: dict[str, list[str]] = {}
        for key in keys:
            groups.setdefault(self._problems[key], []).append(key)
        return list(groups.values())

    def _prepare_sanitizers(self, files: Sequence[str]) -> None:
        if files:
            prepare_sanitizers(self._executor, self._orders[files[0]].settings, len(files))

    def _sanitize(self, keys: Sequence[str]) -> None:
        """Adds the sanitizers' check. A batch that does not pass is divided until each file has its own."""
        if not keys:
            return
        groups = self._groups(keys)
        count = max(_batches_at_once(self._executor, len(keys)), math.ceil(len(groups) / TASKS_PER_BATCH))
        # Racecheck takes ten times as long on a GEMM as on a norm, so the large kernels are dealt out first.
        groups.sort(key=lambda group: -max(_instructions(self._found[key]) for key in group))
        parts = [part for group in groups for part in _divided(group, math.ceil(count / len(groups)))]
        batches = ([key for part in parts[first::count] for key in part] for first in range(count))
        running: dict[Future[Any], Sequence[str]] = {
            self._start_batch(batch, number): batch for number, batch in enumerate(batches) if batch
        }
        while running:
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                batch, lost = running.pop(future), future.exception()
                check = None if lost else Check.model_validate(future.result())
                if len(batch) > 1 and (check is None or check.status != "pass"):
                    running |= {self._start_batch(part, 0): part for part in _divided(batch, SLOTS_PER_BATCH)}
                    continue
                for key in batch:
                    self._found[key] = self._found[key].with_check(check) if check else _lost(lost)

    def _start_batch(self, keys: Sequence[str], number: int) -> Future[Any]:
        payload = {"orders": [self._orders[key].model_dump(mode="json") for key in keys]}
        job = Job(f"{_JOBS}:sanitize", payload, HARNESS_SECONDS * len(keys), affinity=f"batch {number}")
        return self._executor.submit(job)


def _divided(keys: Sequence[str], count: int) -> list[Sequence[str]]:
    size = math.ceil(len(keys) / count)
    return [keys[first : first + size] for first in range(0, len(keys), size)]


def _instructions(evidence: Evidence) -> int:
    return sum(working_instructions(step.kernels).total() for step in evidence.steps)


def _needs_baseline(order: EvaluationOrder, evidence: Evidence) -> bool:
    task = order.task
    if evidence.outcome != "right" or task.form == "strategy":
        return False
    if task.shows_code:
        return order.against_compile and evidence.us is not None and bool(task.program or task.path)
    return evidence.us is not None or task.form == "function"


def _evidence_from(future: Future[Any], order: EvaluationOrder) -> Evidence:
    try:
        return Evidence.model_validate(future.result() | {"code": order.code or ""})
    except JobLost as error:
        return _lost(error)


def _lost(error: BaseException | None) -> Evidence:
    return Evidence.abstaining(f"The reward's worker was lost: {error}")


def _with_baseline(evidence: Evidence, measuring: Future[Any] | None) -> tuple[Evidence, BaselineTime]:
    try:
        return evidence, BaselineTime.model_validate(measuring.result()) if measuring else BaselineTime()
    except JobLost as error:
        # The whole group goes, or its wrong answers would be ranked against nothing.
        return Evidence.abstaining(f"The baseline was lost: {error}"), BaselineTime()
