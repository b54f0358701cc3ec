"""`stitch.Reward`: scores raw replies by compiling, running and timing them."""

import os
import secrets
import statistics
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import torch

from stitch.errors import UsageError
from stitch.llm import replies
from stitch.rubrics.dispatch import FILES_WORTH_A_BATCH, Dispatch, job_of, prepare_sanitizers
from stitch.rubrics.evaluation.choices import look_up_choice
from stitch.rubrics.evaluation.jobs import EvaluationOrder
from stitch.rubrics.evaluation.settings import EvaluationSettings
from stitch.rubrics.evidence import BaselineTime, Evidence
from stitch.rubrics.rubric import COMMON_PARTS, Rubric, read_rubric
from stitch.rubrics.scoring import Score, Scoring
from stitch.rubrics.strategies import spelling_in
from stitch.rubrics.tasks import Task, digest
from stitch.runtime.extension import resolve_device
from stitch.settings import read_text
from stitch.verify.results import Check
from stitch.workers.cluster import open_executor
from stitch.workers.executors import Executor

TaskLike = Task | Mapping[str, Any] | str | Path
# A reply's text, or the messages that end in it.
Completion = str | Sequence[Mapping[str, Any]]

_PARSERS: dict[str, Callable[[str], str]] = {
    "file": lambda answer: replies.code_in(answer)[0],
    "function": replies.function_body_in,
    "module": replies.module_in,
    "forward": replies.forward_body_in,
    "strategy": spelling_in,
}


class Reward:
    """A reward function for a Coder's replies.

    `rubric` is a YAML file or a built-in's name, and `cluster` the address of a Dask scheduler. Without a
    cluster, `workers` local processes judge candidates: by default one a core. They start at the first call
    and stay until `close`. Draws are secret unless there is a `seed`.
    """

    def __init__(
        self,
        rubric: Rubric | str | os.PathLike[str] | None = None,
        device: torch.device | str | None = None,
        cluster: str | None = None,
        workers: int | None = None,
        seed: int | None = None,
    ) -> None:
        self.rubric = rubric if isinstance(rubric, Rubric) else read_rubric(rubric)
        # A cluster's GPUs need not be on this machine.
        self.device = str(device if cluster and device else resolve_device(device))
        self.timed = self.device.startswith("cuda") and self.rubric.reward.formula != "naive"
        self._scoring = Scoring(self.rubric)
        self._seed = seed
        self._executor: Executor = open_executor(cluster, workers)

    def __call__(self, tasks: Sequence[TaskLike], completions: Sequence[Completion]) -> list[Score]:
        """A score for each completion. Those for equal tasks are a group, with one baseline and one seed."""
        if isinstance(tasks, str) or isinstance(completions, str) or len(tasks) != len(completions):
            raise UsageError(
                "The tasks and the completions must be lists of one length.", "Repeat a group's task."
            )
        seed, orders = self._fresh_seed(), list[EvaluationOrder | Evidence]()
        known: list[Task] = []
        for position, given in enumerate(tasks):
            # A group's replies come with the same line, which is read once.
            is_same = position > 0 and isinstance(given, str) and given == tasks[position - 1]
            known.append(known[-1] if is_same else Task.of(given, f"Task {position}"))
        # Once a policy is sure of itself, most of a group's replies are equal.
        entries: dict[tuple[int, str], EvaluationOrder | Evidence] = {}
        for task, completion in zip(known, completions, strict=True):
            if (key := (id(task), repr(completion))) not in entries:
                entries[key] = self._entry(task, completion, seed)
            orders.append(entries[key])
        return self._scores(known, orders, seed)

    def of_file(self, task: Task, file: Path | None) -> Score:
        """The score of a candidate that is a file. Without one, the task's build is scored as it is."""
        seed = self._fresh_seed()
        code = read_text(file) if file else None
        order = self._order(task, seed, code=code, file=None if task.is_step or not file else file.absolute())
        return self._scores([task], [order], seed)[0]

    def as_trl(
        self, observe: Callable[[list[Score]], None] | None = None
    ) -> Callable[..., list[float | None]]:
        """A reward function for TRL, for a data set whose column `task` holds each task as JSON."""

        def stitch_reward(completions: Sequence[Completion], **columns: Any) -> list[float | None]:
            if "task" not in columns:
                raise UsageError(
                    "The data set has no column `task`.", "Put each line of the JSONL file in it."
                )
            scores = self(columns["task"], completions)
            if log_metric := columns.get("log_metric"):
                for name, value in self.summary(scores).items():
                    log_metric(name, value)
            if observe:
                observe(scores)
            return [score.reward for score in scores]

        return stitch_reward

    def summary(self, scores: Sequence[Score]) -> dict[str, float]:
        """The mean of each part, over the scores that have it. The keys are the same for every call."""
        means = {"abstained": statistics.fmean(score.abstained for score in scores)}
        for part in (*COMMON_PARTS, *(dimension.name for dimension in self.rubric.dimensions)):
            values = [score.parts[part] for score in scores if part in score.parts]
            is_measured = self.timed and not self.rubric.from_table
            name = "stand-in speedup" if part == "speedup" and not is_measured else part
            means[name] = statistics.fmean(values) if values else float("nan")
        return means

    def warm_up(self, task: Task) -> None:
        """Starts the workers in the background, and has each load what tasks like this one need."""
        order, slots = self._order(task, seed=0), self._executor.slots
        if task.form == "file" and order.settings.sanitize:
            prepare_sanitizers(self._executor, order.settings, slots * FILES_WORTH_A_BATCH)
        for _ in range(0 if self._has_table(task) else slots):
            self._executor.submit(job_of("warm_up", order))

    def close(self) -> None:
        self._executor.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _fresh_seed(self) -> int:
        return secrets.randbits(48) if self._seed is None else self._seed

    def _entry(self, task: Task, completion: Completion, seed: int) -> EvaluationOrder | Evidence:
        """The order to judge a reply, or the evidence on one for which nothing has to run."""
        try:
            code = _PARSERS[task.form](replies.without_reasoning(_text_of(completion)))
        except replies.BadReply as error:
            return Evidence(outcome="malformed", checks=[Check(id="reply", status="fail", reason=str(error))])
        return look_up_choice(task, code) if self._has_table(task) else self._order(task, seed, code=code)

    def _order(self, task: Task, seed: int, **candidate: Any) -> EvaluationOrder:
        formula = self.rubric.reward.formula
        settings = EvaluationSettings(
            device=self.device,
            seed=seed,
            timeout=self.rubric.timeout,
            memory_bytes=int(self.rubric.memory * 1e9) if self.rubric.memory else None,
            timed=self.timed,
            sanitize=self.rubric.sanitize and formula != "naive",
            lenient=formula == "naive",
            # Both sides of such a race then have one, where eager PyTorch would not.
            one_queue=task.shows_code,
        )
        bare = task.model_copy(update={"prompt": [], "completion": None, "id": ""})
        return EvaluationOrder(
            task=bare, settings=settings, against_compile=formula == "stepped", **candidate
        )

    def _scores(self, tasks: list[Task], entries: list[EvaluationOrder | Evidence], seed: int) -> list[Score]:
        """Runs the orders and scores them. An `Evidence` in an order's place needs nothing run.

        Equal candidates run once.
        """
        keys = [
            digest(task.problem, entry.code) if isinstance(entry, EvaluationOrder) else ""
            for task, entry in zip(tasks, entries, strict=True)
        ]
        orders = {key: x for key, x in zip(keys, entries, strict=True) if isinstance(x, EvaluationOrder)}
        found = Dispatch(self._executor, orders).results()
        scores: dict[tuple[object, str], Score] = {}
        results = []
        for key, task, entry in zip(keys, tasks, entries, strict=True):
            if (same := (key or id(entry), task.skill)) not in scores:
                evidence = (entry, BaselineTime()) if isinstance(entry, Evidence) else found[key]
                scores[same] = self._scoring.score(task, *evidence)
            results.append(scores[same].model_copy(update={"seed": seed}))
        return results

    def _has_table(self, task: Task) -> bool:
        """Whether a table of times stands in for the GPU."""
        return task.form == "strategy" and bool(task.table) and (self.rubric.from_table or not self.timed)


def _text_of(completion: Completion) -> str:
    text = completion if isinstance(completion, str) else completion[-1].get("content") if completion else ""
    if not isinstance(text, str):
        raise replies.BadReply("the reply holds no text")
    # Half of a surrogate pair, which a tokenizer can give, is not valid in JSON or in a file.
    return text.encode(errors="replace").decode().removeprefix("\ufeff").replace("\r\n", "\n")
