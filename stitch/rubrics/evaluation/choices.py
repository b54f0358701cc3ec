"""Gathers the evidence on a strategy that a reply names: from a GPU, or from the task's table of times."""

import statistics
from collections.abc import Collection

from stitch.errors import UsageError
from stitch.rubrics.evaluation.loading import LoadedTask
from stitch.rubrics.evaluation.settings import EvaluationSettings, gpu_name
from stitch.rubrics.evaluation.strategy_times import time_strategies
from stitch.rubrics.evidence import Evidence
from stitch.rubrics.strategies import options, refusal
from stitch.rubrics.tasks import Task
from stitch.timing.results import Ratio
from stitch.timing.rounds import ratio
from stitch.verify.results import Check

_PASSES = 20


def look_up_choice(task: Task, choice: str) -> Evidence:
    assert task.table is not None
    us = task.table.us
    evidence = _of_name(task, choice, us)
    if evidence.outcome != "right":
        return evidence
    gain = us[task.current] / us[choice]
    speedup = Ratio(median=gain, interval=(gain, gain))
    return evidence.model_copy(update={"speedup": speedup, "gpu": task.table.gpu, "is_from_table": True})


def examine_choice(loaded: LoadedTask, choice: str, settings: EvaluationSettings) -> Evidence:
    task, step = loaded.task, loaded.step
    known = options(loaded.plan, step)
    # A reply is not to blame for naming what its prompt listed.
    if task.table and (gone := {task.current, choice} & (task.table.us.keys() - known.keys())):
        raise UsageError(
            f"The task's table has the strategy `{min(gone)}`, which this version no longer offers.",
            "Make the tasks from a new table of `stitch train measure`, or use the rubric `table`.",
        )
    if task.current not in known:
        raise UsageError(f"The task's current strategy is wrong: {refusal(task.current, known)}")
    evidence = _of_name(task, choice, task.table.us if task.table else known)
    if evidence.outcome != "right" or evidence.is_echo or not settings.timed:
        return evidence
    pair, sizes = [known[task.current], known[choice]], loaded.plan.graph.example_sizes
    (samples,) = time_strategies(loaded.plan, [(sizes, {step.source: pair})], loaded.device, _PASSES)
    before, after = (samples[step.source, strategy] for strategy in pair)
    timing = {"speedup": ratio(before, after), "us": statistics.median(after), "gpu": gpu_name(loaded.device)}
    return evidence.model_copy(update=timing | {"level": "gpu"})


def _of_name(task: Task, choice: str, known: Collection[str]) -> Evidence:
    if choice not in known:
        # It guesses at no other name, which would take longer than all the rest of a table's reward.
        reason = f"`{choice[:80]}` is none of the step's strategies"
        return Evidence.of_checks([Check(id="reply", status="fail", reason=reason)], code=choice)
    check = Check(id="reply", status="pass", reason="it names one of the step's strategies")
    return Evidence.of_checks(
        [check], compiled=True, matches=True, code=choice, is_echo=choice == task.current
    )
