"""The reward in verl's form: `custom_reward_function.path=pkg://stitch.rubrics.verl`.

A row's `ground_truth` is its task as JSON. `reward_kwargs` may set `rubric`, `device`, `cluster` and
`workers`, as for `stitch.Reward`.
"""

import atexit
import statistics
import threading
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any

from stitch.errors import HarnessError
from stitch.rubrics.reward import Reward
from stitch.rubrics.scoring import Score
from stitch.rubrics.tasks import Task

# So many abstentions in a row mean that the harness is broken, not unlucky.
MAX_ABSTENTIONS = 64

_OPTIONS = ("rubric", "device", "cluster", "workers")
_opening = threading.Lock()
_scorers: dict[tuple[Any, ...], "_Scorer"] = {}


def compute_score(
    data_source: str, solution_str: str, ground_truth: str, extra_info: object = None, **options: Any
) -> dict[str, float]:
    """One reply's score, for the managers `naive` and `dapo`. Calls from many threads are judged together."""
    return _scorer(options).of_one(Task.of(ground_truth, "ground_truth"), solution_str)


def compute_scores(
    data_sources: Sequence[str],
    solution_strs: Sequence[str],
    ground_truths: Sequence[str],
    extra_infos: object = None,
    **options: Any,
) -> list[dict[str, float]]:
    """A whole step's scores, for the manager `batch`."""
    tasks = [Task.of(truth, "ground_truth") for truth in ground_truths]
    return _scorer(options).of_many(tasks, list(solution_strs))


def verl_row(task: Task, index: int) -> dict[str, Any]:
    """A task as a row of verl's data sets."""
    return {
        "data_source": "stitch",
        "prompt": task.prompt,
        "reward_model": {"style": "rule", "ground_truth": task.to_json()},
        "extra_info": {"index": index},
    }


class _Scorer:
    """A reward that lasts as long as the process, since verl has no place to close one."""

    def __init__(self, reward: Reward) -> None:
        self._reward = reward
        self._judging = threading.Lock()
        self._waiting: list[tuple[Task, str, Future[dict[str, float]]]] = []
        self._abstentions = 0
        atexit.register(reward.close)

    def of_one(self, task: Task, reply: str) -> dict[str, float]:
        """Whichever thread comes first judges all the replies that wait."""
        own = Future[dict[str, float]]()
        self._waiting.append((task, reply, own))
        with self._judging:
            if not own.done():
                tasks, replies, futures = zip(*[self._waiting.pop(0) for _ in self._waiting[:]], strict=True)
                try:
                    for future, result in zip(futures, self.of_many(tasks, replies), strict=True):
                        future.set_result(result)
                except BaseException as error:
                    for future in futures:
                        future.set_exception(error)
        return own.result()

    def of_many(self, tasks: Sequence[Task], replies: Sequence[str]) -> list[dict[str, float]]:
        """verl needs a number for every reply. One that abstains gets its group's mean, so no advantage."""
        scores = self._reward(tasks, replies)
        groups: dict[str, list[float]] = {}
        for task, score in zip(tasks, scores, strict=True):
            self._check_harness(score)
            groups.setdefault(task.problem, []).extend([] if score.reward is None else [score.reward])
        lowest = self._reward.rubric.reward.lowest
        return [
            _fields(score, statistics.fmean(groups[task.problem] or [lowest]))
            for task, score in zip(tasks, scores, strict=True)
        ]

    def _check_harness(self, score: Score) -> None:
        if score.evidence.outcome != "malformed":
            self._abstentions = self._abstentions + 1 if score.abstained else 0
        if self._abstentions >= MAX_ABSTENTIONS:
            raise HarnessError(f"The reward abstained {MAX_ABSTENTIONS} times in a row. {score.feedback}")


def _fields(score: Score, if_abstained: float) -> dict[str, float]:
    """The same keys for every reply, each with a number: verl makes a column of each, and averages it."""
    parts = {name: score.parts.get(name, 0.0) for name in ("compiled", "correct", "hack", "speedup")}
    reward = if_abstained if score.reward is None else score.reward
    flags = {"acc": parts["correct"], "timed": float(score.timed), "abstained": float(score.abstained)}
    return {"score": reward, **parts, **flags}


def _scorer(options: dict[str, Any]) -> _Scorer:
    # verl adds keywords of its own, such as a reward model's address.
    given = {name: options[name] for name in _OPTIONS if name in options}
    with _opening:
        if (key := tuple(given.items())) not in _scorers:
            _scorers[key] = _Scorer(Reward(**given))
        return _scorers[key]
