"""`stitch train`."""

from __future__ import annotations

import importlib.util
import json
import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from stitch.cli import options as shared
from stitch.cli.output import working
from stitch.errors import HarnessError, UsageError

if TYPE_CHECKING:
    from stitch.rubrics.reward import Reward
    from stitch.rubrics.tasks import Task
    from stitch.training.recipe import Recipe

app = typer.Typer(help="Fine-tune a Coder on rewards from real execution.", no_args_is_help=True)

Tasks = Annotated[
    Path,
    typer.Argument(
        metavar="DATA", help="What `stitch train data` wrote, or one file of it.", show_default=False
    ),
]
Out = Annotated[Path, typer.Option("-o", "--output", metavar="DIR", help="The folder to write.")]
RecipeName = Annotated[str, typer.Option("--recipe", metavar="FILE", help="Or cpu, ablation, or paper.")]
Model = Annotated[
    str | None, typer.Option(metavar="NAME|PATH", help="Or an earlier run. Default: the recipe's.")
]
Set = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="FIELD=VALUE", help="Change the recipe, as in grpo.steps=20."),
]
Seed = Annotated[int | None, typer.Option(metavar="N", help="Default: the recipe's.")]
RubricName = Annotated[
    str | None, typer.Option("--rubric", metavar="FILE", help="Or default, stepped, or naive.")
]
Resume = Annotated[bool, typer.Option("--resume", help="Go on from the last checkpoint.")]

_IF_INTERRUPTED = "The same command with --resume goes on from the last checkpoint."


@app.command()
def data(
    out: Out,
    programs: Annotated[
        list[Path] | None, typer.Option(metavar="FOLDER", help="Programs, at any depth.")
    ] = None,
    builds: Annotated[list[Path] | None, typer.Option(metavar="DIR", help="A build made with --llm.")] = None,
    random: Annotated[
        int | None,
        typer.Option(metavar="N", help="Random programs. Default: the recipe's, if nothing else is given."),
    ] = None,
    form: Annotated[str | None, typer.Option(help="file, function, module or forward.")] = None,
    recipe_name: RecipeName = "cpu",
    assignments: Set = None,
    seed: Seed = None,
    cluster: shared.Cluster = None,
    no_sandbox: shared.NoSandbox = False,
    device: shared.Device = None,
    dtype: shared.DType = None,
    tf32: shared.Tf32 = None,
    mode: shared.Mode = shared.ModeName.EVAL,
    as_json: shared.Json = False,
) -> None:
    """Write train.jsonl and test.jsonl, with tasks for both skills."""
    with working(as_json) as progress:
        from stitch.training.data import Sources, write_data
        from stitch.training.recipe import read_recipe

        count = 0 if random is None and (programs or builds) else random
        recipe = read_recipe(
            recipe_name, assignments or (), seed=seed, **{"data.random": count, "data.form": form}
        )
        options = shared.program_options(device, dtype, tf32, mode, None)
        sources = Sources(
            programs or (), builds or (), options.model_dump(exclude_defaults=True, exclude={"device"})
        )
        with _reward(recipe, device, cluster, seed=recipe.seed) as reward:
            counts = write_data(out, sources, recipe.data, recipe.seed, reward, progress.say)
    lines = [
        f"{out / name}: {', '.join(f'{n} {kind}' for kind, n in part.items())}"
        for name, part in counts.items()
    ]
    _finish(as_json, {"files": counts}, lines)


@app.command()
def sft(
    tasks: Tasks,
    out: Out,
    model: Model = None,
    recipe_name: RecipeName = "cpu",
    assignments: Set = None,
    seed: Seed = None,
    resume: Resume = False,
    device: shared.Device = None,
    as_json: shared.Json = False,
) -> None:
    """Train on the answers in a data set."""
    with working(as_json, _IF_INTERRUPTED) as progress:
        recipe = _recipe(recipe_name, assignments, model=model, seed=seed)
        known = _tasks(tasks, "train.jsonl")
        from stitch.training.run import Run
        from stitch.training.sft import train_sft

        log = train_sft(Run("sft", recipe, known, out, _policy_device(device, None), resume, progress.say))
    _finish_run(as_json, out, log)


@app.command()
def grpo(
    tasks: Tasks,
    out: Out,
    model: Model = None,
    recipe_name: RecipeName = "cpu",
    assignments: Set = None,
    rubric: RubricName = None,
    seed: Seed = None,
    resume: Resume = False,
    cluster: shared.Cluster = None,
    no_sandbox: shared.NoSandbox = False,
    device: shared.Device = None,
    as_json: shared.Json = False,
) -> None:
    """Train on the rewards of the model's own replies."""
    with working(as_json, _IF_INTERRUPTED) as progress:
        recipe = _recipe(recipe_name, assignments, model=model, seed=seed, rubric=rubric)
        known = _tasks(tasks, "train.jsonl")
        with _reward(recipe, device, cluster) as reward:
            # The workers start while this process imports the trainer.
            reward.warm_up(known[0])
            from stitch.training.grpo import train_grpo
            from stitch.training.run import Run

            run = Run("grpo", recipe, known, out, _policy_device(device, cluster), resume, progress.say)
            log = train_grpo(run, reward)
    _finish_run(as_json, out, log)


@app.command("eval")
def evaluate(
    tasks: Tasks,
    model: Model = None,
    out: Annotated[
        Path | None, typer.Option("-o", "--output", metavar="FILE", help="Every reply, as JSON.")
    ] = None,
    against: Annotated[
        Path | None, typer.Option(metavar="FILE", help="An earlier -o to compare with.")
    ] = None,
    recipe_name: RecipeName = "cpu",
    assignments: Set = None,
    rubric: RubricName = None,
    seed: Seed = None,
    cluster: shared.Cluster = None,
    no_sandbox: shared.NoSandbox = False,
    device: shared.Device = None,
    as_json: shared.Json = False,
) -> None:
    """Give a model's rates and mean reward on held-out tasks, with intervals."""
    with working(as_json) as progress:
        recipe = _recipe(recipe_name, assignments, model=model, seed=seed, rubric=rubric)
        known = _tasks(tasks, "test.jsonl")
        from stitch.training import evaluation

        earlier = evaluation.read_results(against) if against else None
        if out and out.is_file() and out.stat().st_size:
            try:
                evaluation.read_results(out)
            except UsageError:
                raise UsageError(
                    f"{out} exists, and is not a file of results.", "Pass -o another file."
                ) from None
        if out:
            out.parent.mkdir(parents=True, exist_ok=True)
        with _reward(recipe, device, cluster, seed=recipe.seed) as reward:
            results = evaluation.evaluate(
                recipe, known, _policy_device(device, cluster), reward, progress.say
            )
        results.gain = evaluation.gain(results, earlier) if earlier else None
        if out:
            out.write_text(results.model_dump_json(indent=1) + "\n", encoding="utf-8")
    _finish(as_json, results.model_dump(mode="json", exclude={"samples"}), results.lines())


def _recipe(name: str, assignments: list[str] | None, **flags: object) -> Recipe:
    if missing := [x for x in ("trl", "peft", "matplotlib") if importlib.util.find_spec(x) is None]:
        raise HarnessError(f"Training needs {missing[0]}.", "Run `pip install 'stitch-cuda[train]'`.")
    # TRL would otherwise report each run to its makers. The hub reads this when it is imported.
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    from stitch.training.recipe import read_recipe

    return read_recipe(name, assignments or (), **flags)


def _tasks(path: Path, name: str) -> list[Task]:
    from stitch.rubrics.tasks import digest, read_tasks

    file = path / name if path.is_dir() else path
    tasks = read_tasks(file)
    if bare := [position for position, task in enumerate(tasks, 1) if not task.prompt]:
        raise UsageError(f"Task {bare[0]} of {file} has no field prompt.", "`stitch train data` writes one.")
    return [task.model_copy(update={"id": task.id or digest(task.prompt)}) for task in tasks]


def _policy_device(device: shared.DeviceName | None, cluster: str | None) -> str:
    """Where the policy trains. With a cluster, --device is for candidates, and does not count."""
    from stitch.runtime.extension import resolve_device

    return resolve_device(device.value if device and not cluster else None).type


def _reward(
    recipe: Recipe, device: shared.DeviceName | None, cluster: str | None, seed: int | None = None
) -> Reward:
    from stitch.rubrics.reward import Reward

    name = device.value if device else None
    # Under accelerate, each process judges its own groups on its own GPU.
    if not cluster and "LOCAL_RANK" in os.environ and _policy_device(device, None) == "cuda":
        name = f"cuda:{os.environ['LOCAL_RANK']}"
    return Reward(recipe.rubric, name, cluster, recipe.workers, seed)


def _finish_run(as_json: bool, out: Path, log: list[dict[str, Any]]) -> None:
    if log:
        words = f"{log[-1]['step']} steps in {log[-1]['seconds']:.0f} s. The model is in {out / 'model'}."
        _finish(as_json, {"model": str(out / "model"), "log": log}, [words])


def _finish(as_json: bool, fields: dict[str, Any], lines: list[str]) -> None:
    from stitch.report.model import Report
    from stitch.report.wording import sandbox_notes

    report = Report(verdict="pass", notes=sandbox_notes()).model_dump(mode="json", include=_COMMON_FIELDS)
    typer.echo(json.dumps(report | fields, indent=1) if as_json else "\n".join([*lines, *sandbox_notes()]))


_COMMON_FIELDS = {"schema_version", "verdict", "level", "seed", "checks", "speedup", "notes"}
