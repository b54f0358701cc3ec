"""`stitch train`."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Annotated, Any

import typer

from stitch.cli import options as shared
from stitch.cli.output import working
from stitch.errors import UsageError

app = typer.Typer(help="Fine-tune a Coder on rewards from real execution.", no_args_is_help=True)

Tasks = Annotated[
    Path,
    typer.Argument(
        metavar="DATA", help="What `stitch train data` wrote, or one file of it.", show_default=False
    ),
]
Out = Annotated[Path, typer.Option("-o", "--output", metavar="DIR", help="The folder to write.")]
RecipeName = Annotated[
    str, typer.Option("--recipe", metavar="FILE", help="Or cpu, strategy, ablation, or paper.")
]
Model = Annotated[
    str | None, typer.Option(metavar="NAME|PATH", help="Or an earlier run. Default: the recipe's.")
]
Set = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="FIELD=VALUE", help="Change the recipe, as in grpo.steps=20."),
]
Seed = Annotated[int | None, typer.Option(metavar="N", help="Default: the recipe's.")]
RubricName = Annotated[
    str | None, typer.Option("--rubric", metavar="FILE", help="Or default, table, stepped or naive.")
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
    form: Annotated[str | None, typer.Option(help="file, function, strategy, module or forward.")] = None,
    table: Annotated[
        str | None, typer.Option(metavar="FILE", help="Real steps with their times, from `measure`. Or h100.")
    ] = None,
    verl: Annotated[bool, typer.Option("--verl", help="Also write both files in verl's form.")] = False,
    recipe_name: RecipeName = "cpu",
    assignments: Set = None,
    seed: Seed = None,
    cluster: shared.Cluster = None,
    no_sandbox: shared.NoSandbox = False,
    device: shared.Device = None,
    dtype: shared.DType = None,
    tf32: shared.Tf32 = None,
    mode: shared.Mode = shared.ModeName.EVAL,
    quantize: shared.Quantize = None,
    as_json: shared.Json = False,
) -> None:
    """Write train.jsonl and test.jsonl, with tasks for both skills."""
    with working(as_json) as progress:
        from stitch.training import launch
        from stitch.training.data import Sources, write_data
        from stitch.training.recipe import read_recipe

        count = 0 if random is None and (programs or builds or table) else random
        recipe = read_recipe(
            recipe_name,
            assignments or (),
            seed=seed,
            **{"data.random": count, "data.form": form, "data.table": table},
        )
        options = shared.program_options(device, dtype, tf32, mode, None, quantize=quantize)
        sources = Sources(
            programs or (), builds or (), options.model_dump(exclude_defaults=True, exclude={"device"})
        )
        with launch.open_reward(recipe, device and device.value, cluster, seed=recipe.seed) as reward:
            counts = write_data(out, sources, recipe.data, recipe.seed, reward, progress.say, verl)
    lines = [
        f"{out / name}: {', '.join(f'{n} {kind}' for kind, n in part.items())}"
        for name, part in counts.items()
    ]
    _finish(as_json, {"files": counts}, lines)


@app.command()
def measure(
    out: Annotated[
        Path, typer.Option("-o", "--output", metavar="FILE", help="The table to write or update.")
    ],
    programs: Annotated[
        list[Path] | None, typer.Option(metavar="FOLDER", help="Default: those of the built-in table.")
    ] = None,
    only: Annotated[
        list[str] | None, typer.Option(metavar="PATTERN", help="Measure just these programs, in this order.")
    ] = None,
    dtype: shared.DType = None,
    tf32: shared.Tf32 = None,
    quantize: shared.Quantize = None,
    as_json: shared.Json = False,
) -> None:
    """Time every strategy of the programs' steps on this GPU, so that training can run without one."""
    with working(as_json) as progress:
        from stitch.errors import HarnessError
        from stitch.runtime.extension import resolve_device
        from stitch.training.data import write_keeping
        from stitch.training.measuring import PROGRAMS, measure_table, programs_in
        from stitch.training.table import read_table

        if (device := resolve_device(None)).type != "cuda":
            raise HarnessError("Measuring needs a GPU, and torch sees none.", "Or train on --table h100.")
        options = shared.program_options(None, dtype, tf32, shared.ModeName.EVAL, None, quantize=quantize)
        given = options.model_dump(exclude_defaults=True, exclude={"device"})
        out.parent.mkdir(parents=True, exist_ok=True)
        tasks, table = programs_in(programs or [PROGRAMS], given, only or ()), None
        earlier = read_table(out.absolute()) if out.exists() else None
        for number, table in enumerate(measure_table(tasks, device, earlier, progress.say)):
            # After each program, so that an interrupted run loses little.
            write_keeping(out, table.to_yaml().encode(), progress.say, is_own=number > 0)
        if table is None:
            raise HarnessError("No program could be measured.")
    rows = sum(len(program.rows) for program in table.programs.values())
    _finish(as_json, {"table": str(out), "rows": rows}, [f"{out}: {rows} steps and sizes on {table.gpu}."])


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
        from stitch.training import launch

        recipe = launch.training_recipe(recipe_name, assignments, model=model, seed=seed)
        known = launch.prompted_tasks(tasks, "train.jsonl")
        from stitch.training.run import Run
        from stitch.training.sft import train_sft

        log = train_sft(
            Run(
                "sft",
                recipe,
                known,
                out,
                launch.policy_device(device and device.value, None),
                resume,
                progress.say,
            )
        )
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
        from stitch.training import launch

        recipe = launch.training_recipe(recipe_name, assignments, model=model, seed=seed, rubric=rubric)
        known = launch.prompted_tasks(tasks, "train.jsonl")
        with launch.open_reward(recipe, device and device.value, cluster) as reward:
            # The workers start while this process imports the trainer.
            reward.warm_up(known[0])
            from stitch.training.grpo import train_grpo
            from stitch.training.run import Run

            run = Run(
                "grpo",
                recipe,
                known,
                out,
                launch.policy_device(device and device.value, cluster),
                resume,
                progress.say,
            )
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
        from stitch.training import launch

        recipe = launch.training_recipe(recipe_name, assignments, model=model, seed=seed, rubric=rubric)
        known = launch.prompted_tasks(tasks, "test.jsonl")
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
        with launch.open_reward(recipe, device and device.value, cluster, seed=recipe.seed) as reward:
            results = evaluation.evaluate(
                recipe, known, launch.policy_device(device and device.value, cluster), reward, progress.say
            )
        results.gain = evaluation.gain(results, earlier) if earlier else None
        if out:
            out.write_text(results.model_dump_json(indent=1) + "\n", encoding="utf-8")
    _finish(as_json, results.model_dump(mode="json", exclude={"samples"}), results.lines())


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
