"""`stitch train measure`: a table of every strategy's time for real steps, which stands in for a GPU."""

import statistics
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any, Self

import torch
import yaml
from pydantic import Field, PositiveFloat, model_validator

from stitch.bench.suite import find_programs
from stitch.errors import HarnessError, UsageError
from stitch.planning.planner import form_of, make_plan
from stitch.profile.results import Bound
from stitch.profile.roofline import locate
from stitch.rubrics.evaluation.loading import LoadedTask
from stitch.rubrics.evaluation.settings import gpu_name
from stitch.rubrics.evaluation.strategy_times import at_sizes, time_strategies
from stitch.rubrics.strategies import described, options
from stitch.rubrics.tasks import Task, program_files
from stitch.schedule.plan import Plan, Step
from stitch.schedule.strategy import Strategy
from stitch.settings import StrictModel, named_file, read_yaml, validated
from stitch.target.spec import Target
from stitch.tuning.database import kernels_version
from stitch.workers.executors import Job, JobLost, LocalExecutor

FOLDER = Path(__file__).parent / "tables"
# A program's first dynamic size is timed at these multiples of its example, within its range.
SCALES = (1, 0.25, 0.5, 2, 4)
# Below this floor a step's time is that of a launch, whatever its strategy.
LEAST_FLOOR_US = 1.0
_PASSES = 2


class Row(StrictModel):
    """One step at one size. `us` has each strategy's time, and `planned` is the cost model's first choice."""

    step: str
    sizes: dict[str, int] = Field(default_factory=dict)
    problem: str
    floor_us: float
    bound: Bound
    plain: str
    planned: str
    us: dict[str, PositiveFloat]

    @model_validator(mode="after")
    def _has_both_times(self) -> Self:
        if missing := {self.plain, self.planned} - self.us.keys():
            raise ValueError(f"us has no time for {min(missing)}")
        return self


class MeasuredProgram(StrictModel):
    """A program as a task holds it, and the rows of its steps."""

    program: str
    helpers: dict[str, str] = Field(default_factory=dict)
    options: dict[str, Any] = Field(default_factory=dict)
    rows: list[Row] = Field(default_factory=list)


class Table(StrictModel):
    """Times on one kind of `gpu`, with the version of the `kernels` that keys the tuning database."""

    gpu: str
    arch: str
    kernels: str
    programs: dict[str, MeasuredProgram]

    def to_yaml(self) -> str:
        fields = self.model_dump(mode="json", exclude_defaults=True)
        return yaml.dump(fields, Dumper=_Dumper, sort_keys=False, default_flow_style=None, width=1000)


class _Dumper(yaml.SafeDumper):
    def represent_scalar(self, tag: str, value: Any, style: str | None = None) -> yaml.ScalarNode:
        return super().represent_scalar(tag, value, "|" if "\n" in value else style)


def read_table(name: str | Path) -> Table:
    """Reads a table from a file, or a built-in one by name."""
    return validated(Table, read_yaml(named_file(name, FOLDER, "table")), f"The table {name}")


def measure_table(
    folders: Sequence[Path], load_options: Mapping[str, Any], device: torch.device, say: Callable[[str], None]
) -> Table:
    """Measures the programs side by side, each in a process. They compile at once, and time in turns."""
    paths = {name: path for folder in folders for name, path in find_programs(folder, ()).items()}
    if len(paths) < sum(len(find_programs(folder, ())) for folder in folders):
        raise UsageError("Two of the folders have a program of the same name.", "Rename one.")
    arch = "sm_{}{}".format(*torch.cuda.get_device_capability(device)) if device.type == "cuda" else "sm_90"
    programs = {}
    with closing(LocalExecutor()) as executor:
        running = {}
        for name, path in paths.items():
            text, helpers = program_files(path)
            blank = {"program": text, "helpers": helpers, "options": dict(load_options)}
            payload = {"task": blank | {"arch": arch}, "device": str(device)}
            running[name] = blank, executor.submit(Job(f"{__name__}:measure_program", payload))
        for name, (blank, future) in running.items():
            try:
                programs[name] = MeasuredProgram.model_validate(blank | {"rows": future.result()})
                say(f"{name}: {sum(len(row.us) for row in programs[name].rows)} times.")
            except JobLost as error:
                say(f"{name} is left out: {error}")
    if not programs:
        raise HarnessError("No program could be measured.")
    return Table(gpu=gpu_name(device), arch=arch, kernels=kernels_version(), programs=programs)


def measure_program(payload: dict[str, Any]) -> list[dict[str, Any]]:
    """The job that gives one program's rows. One set of libraries serves all its sizes.

    With `only`, each problem has just those strategies, beside the plain and the planned one.
    """
    task, device = Task.model_validate(payload["task"]), torch.device(payload["device"])
    graph = LoadedTask(task, device).weightless_graph
    scaled = [{x.name: round(x.example * scale)} for x in graph.symbols[:1] for scale in SCALES]
    all_sizes = [s for s in scaled if all(x.low <= s.get(x.name, x.low) <= x.high for x in graph.symbols)]
    plans = [make_plan(at_sizes(graph, sizes), Target(arch=task.arch)) for sizes in all_sizes or [{}]]
    cases = [
        (position, plan, step, _strategies(plan, step, payload.get("only")))
        for position, plan in enumerate(plans)
        for step in plan.by_source.values()
        if _is_worth_timing(plan, step, plans[0])
    ]
    wanted: dict[str, dict[Strategy, None]] = {}
    for _, _, step, strategies in cases:
        wanted.setdefault(step.source, {}).update(dict.fromkeys(strategies.values()))
    if not wanted:
        return []
    lists = {source: list(strategies) for source, strategies in wanted.items()}
    samples = time_strategies(plans[0], lists, [x.graph.example_sizes for x in plans], device, _PASSES)
    rows = []
    for position, plan, step, strategies in cases:
        us = {name: statistics.fmean(samples[position][step.source, x]) for name, x in strategies.items()}
        row = Row(
            step=step.source,
            sizes=all_sizes[position] if position else {},
            problem=described(plan, step),
            floor_us=round(step.floor_us, 2),
            bound=locate(step, min(us.values()), plan.target).bound,
            plain=next(iter(strategies)),
            planned=next(name for name, x in strategies.items() if x == step.strategy),
            us={name: max(round(x, 2), 0.01) for name, x in us.items()},
        )
        rows.append(row.model_dump())
    return rows


def _strategies(plan: Plan, step: Step, only: Mapping[str, Sequence[str]] | None) -> dict[str, Strategy]:
    known = options(plan, step)
    kept = known if only is None else (next(iter(known)), *only.get(described(plan, step), ()))
    return {name: x for name, x in known.items() if name in kept or x == step.strategy}


def _is_worth_timing(plan: Plan, step: Step, compiled: Plan) -> bool:
    """Whether `step` has time to gain, and is the same code as its namesake in the `compiled` plan."""
    if step in plan.packing or step.floor_us < LEAST_FLOOR_US:
        return False
    twin = compiled.by_source.get(step.source)
    if twin is None or (plan is not compiled and (step.variants or twin.variants)):
        return False
    return form_of(plan, step) == form_of(compiled, twin)
