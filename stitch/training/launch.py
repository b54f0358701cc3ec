"""What the commands of `stitch train` start from: a recipe, tasks, a device and a reward."""

import importlib.util
import os
from collections.abc import Sequence
from pathlib import Path

from stitch.errors import HarnessError, UsageError
from stitch.rubrics.reward import Reward
from stitch.rubrics.tasks import Task, digest, read_tasks
from stitch.runtime.extension import resolve_device
from stitch.training.recipe import Recipe, read_recipe


def training_recipe(name: str, assignments: Sequence[str] | None, **flags: object) -> Recipe:
    """Reads the recipe of a command that needs the `train` extra."""
    if missing := [x for x in ("trl", "peft", "matplotlib") if importlib.util.find_spec(x) is None]:
        raise HarnessError(f"Training needs {missing[0]}.", "Run `pip install 'stitch-cuda[train]'`.")
    # TRL would otherwise report each run to its makers. The hub reads this when it is imported.
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    return read_recipe(name, assignments or (), **flags)


def prompted_tasks(path: Path, name: str) -> list[Task]:
    """The tasks in the file `path`, or in the file `name` of that folder. Each gets an id."""
    file = path / name if path.is_dir() else path
    tasks = read_tasks(file)
    if bare := [position for position, task in enumerate(tasks, 1) if not task.prompt]:
        raise UsageError(f"Task {bare[0]} of {file} has no field prompt.", "`stitch train data` writes one.")
    for position, task in enumerate(tasks, 1):
        if not all({"role", "content"} <= message.keys() for message in task.prompt):
            raise UsageError(f"In task {position} of {file}, each message needs a role and a content.")
    return [task.model_copy(update={"id": task.id or digest(task.prompt)}) for task in tasks]


def policy_device(device: str | None, cluster: str | None) -> str:
    """Where the policy runs. With a cluster, `device` is where candidates run, and does not count."""
    return resolve_device(None if cluster else device).type


def open_reward(recipe: Recipe, device: str | None, cluster: str | None, seed: int | None = None) -> Reward:
    # Under accelerate, each process judges its own groups on its own GPU.
    if not cluster and "LOCAL_RANK" in os.environ and policy_device(device, None) == "cuda":
        device = f"cuda:{os.environ['LOCAL_RANK']}"
    return Reward(recipe.rubric, device, cluster, recipe.workers, seed)
