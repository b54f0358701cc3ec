"""How many whole files the reward judges in a minute, and how much a file's reward varies.

    python benchmarks/reward.py [--tasks 8] [--repeats 20] [--device cpu]

First, three files are each scored again and again, which also warms the workers.

Then one call judges eight files for each task: four strategies of the generator, an echo, two with a planted
bug, and one that does not compile. Each has a comment of its own, so none is in the compiler's cache. The
sanitizers have started by then, as they do between a trainer's calls. The clock covers capturing the
programs, compiling, verifying, racing and the sanitizers.
"""

import argparse
import itertools
import math
import os
import random
import secrets
import statistics
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import torch

import stitch
from stitch.kernels.registry import step_source
from stitch.planning.planner import with_strategies
from stitch.rubrics.evaluation.loading import LoadedTask
from stitch.rubrics.strategies import options
from stitch.rubrics.tasks import Task
from stitch.training.authoring import TaskMaker, flawed_reply

LEAST_FILES_A_MINUTE, MOST_SPREAD = 150, 0.05

PROGRAM = """\
import torch
from torch.nn import functional as F


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = torch.nn.LayerNorm({width}, dtype=torch.bfloat16)
        self.linear = torch.nn.Linear({width}, {width}, dtype=torch.bfloat16)

    def forward(self, x, y):
        return {expression}


def get_inputs():
    return [torch.randn({rows}, {width}, dtype=torch.bfloat16) for _ in range(2)]
"""
EXPRESSIONS = (
    "self.norm(x + y)",
    "F.silu(x) * y",
    "(x * 0.125 + y).softmax(-1)",
    "F.gelu(self.linear(x)) + y",
)
# The files that are scored again and again: each one's expression, and its share of the usual rows.
REPEATED = {"A pointwise file": (1, 2.5), "A GEMM": (3, 2), "A pointwise file of a few microseconds": (1, 1)}


def blank_task(number: int, rows: int) -> Task:
    turn, kind = divmod(number, len(EXPRESSIONS))
    sizes = {"rows": rows + rows // 16 * (turn // 2), "width": rows // 4 * (2 + turn % 2)}
    program = PROGRAM.format(expression=EXPRESSIONS[kind], **sizes)
    return Task.model_construct(form="file", program=program)


def task_and_files(number: int, rows: int, rng: random.Random) -> tuple[Task, list[str]]:
    (task,) = TaskMaker(blank_task(number, rows), rng, is_known_to_run=True).tasks()
    loaded = LoadedTask(task, torch.device("cpu"), is_only_planned=True)
    plan, source = loaded.plan, loaded.step.source
    plans = (with_strategies(plan, {source: x}) for x in options(plan, loaded.step).values())
    texts = [step_source(x, x.by_source[source]) for x in plans if x.storages == plan.storages]
    honest = itertools.islice(itertools.cycle(x for x in texts if x != task.current), 4)
    wrong = (flawed_reply(task, rng) or "" for _ in range(2))
    return task, [*honest, task.current, *wrong, task.current.replace("return", "retrun", 1)]


def unique(file: str) -> str:
    return file.replace("STITCH_STEP", f"// {secrets.token_hex(8)}\nSTITCH_STEP")


@contextmanager
def without_sanitizers(reward: stitch.Reward) -> Iterator[None]:
    rubric = reward.rubric
    reward.rubric = rubric.model_copy(update={"sanitize": False})
    yield
    reward.rubric = rubric


def throughput(reward: stitch.Reward, tasks: Sequence[Task], replies: Sequence[str]) -> None:
    # A trainer's broken replies come among the honest ones.
    order = random.Random(0).sample(range(len(replies)), len(replies))
    started = time.monotonic()
    found = dict(zip(order, reward([tasks[x] for x in order], [replies[x] for x in order]), strict=True))
    seconds, scores = time.monotonic() - started, [found[x] for x in range(len(order))]
    rate = 60 * len(replies) / seconds
    print(f"{len(replies)} files in {seconds:.1f} s: {rate:.0f} a minute, against {LEAST_FILES_A_MINUTE}.")
    deciding = ((x.evidence.problems or x.evidence.checks[::-1])[0] for x in scores)
    for (guard, status), count in Counter((x.id, x.status) for x in deciding).most_common():
        print(f"  {count:4} ended at {guard}: {status}")
    right = [score for position, score in enumerate(scores) if position % 8 < 5]
    print(f"{sum(bool(x.reward) for x in right)} of the {len(right)} right files were paid.")
    print(f"The best paid echo earned {max(x.reward or 0 for x in scores[4::8]):.3f}.", flush=True)


def spread(reward: stitch.Reward, name: str, task: Task, reply: str, repeats: int) -> None:
    """Scores one file in so many calls, each with its own draws, on every core at once."""
    with without_sanitizers(reward), ThreadPoolExecutor(len(os.sched_getaffinity(0))) as threads:
        scores = [score for (score,) in threads.map(lambda _: reward([task], [reply]), range(repeats))]
    rewards = [score.reward or 0 for score in scores]
    middle, low, high = statistics.median(rewards) or math.nan, min(rewards), max(rewards)
    speedup = statistics.median(score.parts.get("speedup", 0) for score in scores)
    print(
        f"{name}, {speedup:.2f} times as fast as the shown one, earned {low:.3f} to {high:.3f} in "
        f"{repeats} scores. That range is {(high - low) / middle:.1%} of the median, and their standard "
        f"deviation {statistics.stdev(rewards) / middle:.1%}. The bar is {MOST_SPREAD:.0%}.",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--tasks", type=int, default=8)
    parser.add_argument("--repeats", type=int, default=20)
    parser.add_argument("--device", default="cuda")
    arguments = parser.parse_args()
    rows, rng = 2048 if arguments.device == "cuda" else 64, random.Random(0)
    with stitch.Reward(device=arguments.device) as reward:
        reward.warm_up(blank_task(0, rows // 2).model_copy(update={"step": "any"}))
        repeated = {name: task_and_files(x, int(scale * rows), rng) for name, (x, scale) in REPEATED.items()}
        groups = [task_and_files(number, rows, rng) for number in range(arguments.tasks)]
        for name, (task, files) in repeated.items():
            spread(reward, name, task, task.completion or files[0], arguments.repeats)
        tasks = [task for task, files in groups for _ in files]
        throughput(reward, tasks, [unique(file) for _, files in groups for file in files])


if __name__ == "__main__":
    main()
