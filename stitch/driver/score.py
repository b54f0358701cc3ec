"""`stitch score`: makes a task of a build or a program."""

from pathlib import Path
from typing import Any

from stitch.artifact.documents import GRAPH, read_graph
from stitch.artifact.folder import SOURCES, open_build
from stitch.errors import UsageError
from stitch.planning.stored import read_plan
from stitch.rubrics.tasks import StoredBuild, Task
from stitch.settings import read_text
from stitch.suggestions import nearest


def task_to_score(
    target: Path | None,
    step: str | None,
    candidate: Path | None,
    program: Path | None,
    options: dict[str, Any],
) -> Task:
    """The task for a build, one of its steps, or a program. `options` are those that flags have set."""
    if target is None or not target.exists():
        cause = f"There is no {target}." if target else "There is nothing to score."
        raise UsageError(cause, "Pass a build, a program with --candidate, or --batch.")
    if not target.is_dir():
        if candidate is None or step or program:
            raise UsageError(
                f"{target} is a file, not a build.", "Run stitch score PROGRAM --candidate FILE.py."
            )
        return Task(form="module", path=target.absolute(), options=options)
    if (step is None) != (candidate is None):
        raise UsageError("For a build, --step and --candidate go together.", "Pass both, or neither.")
    if options and not program:
        raise UsageError("--dtype, --tf32, --mode and --set change a program.", "Pass --program too.")
    build = open_build(target)
    plan, source, current = read_plan(build.path), "", ""
    read_graph(build.path)
    if step is not None:
        if step not in plan.by_name:
            raise UsageError(f"{target} has no step {step}.", nearest(step, list(plan.by_name)))
        source = plan.by_name[step].source
        current = read_text(build.path / SOURCES / "steps" / f"{source}.cu")
    stored = StoredBuild(
        folder=build.path.absolute(), plan=plan.model_dump_json(), graph=read_text(build.path / GRAPH)
    )
    own = {name: value for name, value in build.manifest.options.items() if name != "weights"}
    path = program and program.absolute()
    return Task(form="file", build=stored, path=path, options=own | options, step=source, current=current)
