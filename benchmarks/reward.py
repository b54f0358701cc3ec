"""How many whole files the reward judges in a minute, and how much one file's reward varies.

    python benchmarks/reward.py [--tasks 8] [--repeats 20] [--device cpu]

Each task gets eight files: four strategies of the generator, an echo, two with a planted bug, and one that
does not compile. Each has a comment of its own, so none is in the compiler's cache. The clock starts once
the workers have judged one file each. It covers compiling, verifying, racing and the sanitizers.
"""

import argparse
import itertools
import os
import random
import secrets
import statistics
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import torch

import stitch
from stitch.kernels.registry import step_source
from stitch.planning.planner import with_strategies
from stitch.rubrics.evaluation.loading import load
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


def task_and_files(number: int, rows: int, rng: random.Random) -> tuple[Task, list[str]]:
    turn, kind = divmod(number, len(EXPRESSIONS))
    program = PROGRAM.format(expression=EXPRESSIONS[kind], rows=rows, width=rows // 4 * (turn + 2))
    (task,) = TaskMaker(Task.model_construct(form="file", program=program), rng).tasks()
    loaded = load(task, torch.device("cpu"))
    plan, source = loaded.plan, loaded.step.source
    plans = (with_strategies(plan, {source: x}) for x in options(plan, loaded.step).values())
    texts = [step_source(x, x.by_source[source]) for x in plans if x.storages == plan.storages]
    honest = itertools.islice(itertools.cycle(x for x in texts if x != task.current), 4)
    wrong = (flawed_reply(task, rng) or "" for _ in range(2))
    return task, [*honest, task.current, *wrong, task.current.replace("return", "retrun", 1)]


def unique(file: str) -> str:
    return file.replace("STITCH_STEP", f"// {secrets.token_hex(8)}\nSTITCH_STEP")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--tasks", type=int, default=8)
    parser.add_argument("--repeats", type=int, default=20)
    parser.add_argument("--device", default="cuda")
    arguments = parser.parse_args()
    rows, rng, cores = (
        2048 if arguments.device == "cuda" else 64,
        random.Random(0),
        len(os.sched_getaffinity(0)),
    )
    with stitch.Reward(device=arguments.device) as reward:
        started, rubric = time.monotonic(), reward.rubric
        first, files = task_and_files(0, rows // 2, rng)
        reward.warm_up(first)
        groups = [task_and_files(number, rows, rng) for number in range(arguments.tasks)]
        unsanitized = reward.rubric = rubric.model_copy(update={"sanitize": False})
        reward([first] * cores, [unique(files[-2]) for _ in range(cores)])
        reward.rubric = rubric
        print(f"{cores} workers were warm after {time.monotonic() - started:.0f} s.", flush=True)

        tasks = [task for task, files in groups for _ in files]
        replies = [unique(file) for _, files in groups for file in files]
        started = time.monotonic()
        scores = reward(tasks, replies)
        seconds = time.monotonic() - started
        rate = 60 * len(replies) / seconds
        print(
            f"{len(replies)} files in {seconds:.1f} s: {rate:.0f} a minute, against {LEAST_FILES_A_MINUTE}."
        )
        deciding = ((x.evidence.problems or x.evidence.checks[::-1])[0] for x in scores)
        for (guard, status), count in Counter((x.id, x.status) for x in deciding).most_common():
            print(f"  {count:4} ended at {guard}: {status}")
        print(f"The best paid echo earned {max(x.reward or 0 for x in scores[4::8]):.3f}.", flush=True)

        gains = sorted(
            (x.reward or 0, i) for i, x in enumerate(scores) if (x.reward or 0) > rubric.reward.offset
        )
        if not gains or not arguments.repeats:
            return
        # Of the files with a gain, the one with the middle reward. The sanitizers have no part in a time.
        _, chosen = gains[len(gains) // 2]
        reward.rubric = unsanitized
        with ThreadPoolExecutor(arguments.repeats) as threads:
            calls = [
                threads.submit(reward, [tasks[chosen]], [replies[chosen]]) for _ in range(arguments.repeats)
            ]
        rewards = [call.result()[0].reward or 0 for call in calls]
        middle = statistics.median(rewards)
        print(
            f"One file, {arguments.repeats} times: from {min(rewards):.3f} to {max(rewards):.3f}, which is "
            f"{(max(rewards) - min(rewards)) / middle:.1%} of the median. The bar is {MOST_SPREAD:.0%}."
        )


if __name__ == "__main__":
    main()
