"""Turns a task into its reference and its plan, in the process that judges replies to it."""

import tempfile
from collections import OrderedDict
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch
from pydantic import TypeAdapter

from stitch.artifact.folder import open_build
from stitch.artifact.headers import INCLUDE, format_1_headers
from stitch.codegen.formula import Formula
from stitch.errors import UsageError
from stitch.frontend.capture import capture
from stitch.frontend.check import check_capture
from stitch.frontend.program.load import ProgramOptions, load_program
from stitch.frontend.weightless import capture_weightless
from stitch.ir.graph import Graph
from stitch.kernels.loops.frame import framed, step_formula
from stitch.planning.planner import make_plan, with_strategies
from stitch.planning.sources import source_files
from stitch.rubrics.evaluation.strategy_times import at_sizes
from stitch.rubrics.forward import model_formula
from stitch.rubrics.tasks import Task
from stitch.schedule.plan import Plan, Step
from stitch.settings import read_text, validated
from stitch.suggestions import nearest
from stitch.target.spec import Target
from stitch.verify.reference import Reference
from stitch.workers.gpu_lock import GpuLock

# A group's replies come together, and a model's weights may be large.
KEPT_TASKS = 2

_kept: OrderedDict[tuple[str, torch.device], "LoadedTask"] = OrderedDict()


@dataclass
class LoadedTask:
    """A task with its reference and its plan, each made at first use.

    One that `is_only_planned` makes no weights for its plan.
    """

    task: Task
    device: torch.device
    is_only_planned: bool = False

    def __post_init__(self) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="stitch-task-")

    @cached_property
    def reference(self) -> Reference:
        task, options = self.task, self._options
        if task.build and not task.path:
            graph = TypeAdapter(Graph).validate_json(task.build.graph)
            return Reference.stored(graph, open_build(task.build.folder), self.device, options.weights)
        captured = capture(load_program(self._path, options))
        with GpuLock.of(self.device).shared():
            check_capture(captured)
        return Reference.of(captured)

    @cached_property
    def weightless_graph(self) -> Graph:
        """The graph for work that needs no reference, which is far quicker to get, and the same anywhere."""
        path, options = self._path, self._options.model_copy(update={"device": "cpu"})
        return capture_weightless(path, options) or capture(load_program(path, options)).graph

    @property
    def _options(self) -> ProgramOptions:
        fields = self.task.options | {"device": self.device.type}
        return validated(ProgramOptions, fields, "The task's options")

    @cached_property
    def _path(self) -> Path:
        if self.task.path:
            return self.task.path
        path = Path(self._folder.name, "program.py")
        for name, text in (self.task.helpers | {path.name: self.task.program}).items():
            path.with_name(name).write_text(text, encoding="utf-8")
        return path

    @cached_property
    def plan(self) -> Plan:
        task = self.task
        if task.build:
            return Plan.model_validate_json(task.build.plan)
        is_weightless = self.is_only_planned or task.form == "strategy"
        graph = at_sizes(self.weightless_graph, task.sizes) if is_weightless else self.reference.graph
        plan = make_plan(graph, Target(arch=task.arch), task.choices)
        return with_strategies(plan, task.strategies) if task.strategies else plan

    @property
    def step(self) -> Step:
        step = self.plan.by_source.get(self.task.step) or self.plan.by_name.get(self.task.step)
        if step is None:
            raise UsageError(
                f"There is no step {self.task.step}.", nearest(self.task.step, list(self.plan.by_name))
            )
        return self.plan.by_source[step.source]

    @property
    def formula(self) -> Formula:
        is_step = self.task.is_step
        formula = step_formula(self.plan, self.step) if is_step else model_formula(self.reference.graph)
        if formula is None:
            whole = "file" if is_step else "module"
            raise UsageError(f"The form {self.task.form} needs pointwise work.", f"Use the form {whole}.")
        return formula

    def framed(self, body: str) -> str:
        return framed(self.plan, self.step, self.formula, body)

    @cached_property
    def files(self) -> dict[str, str]:
        """The whole model's `src` folder."""
        if self.task.build:
            with open_build(self.task.build.folder).sources() as home:
                files = {str(x.relative_to(home)): read_text(x) for x in home.rglob("*") if x.is_file()}
        else:
            files = source_files(self.plan)
            if self.task.headers == "format 1":
                files |= {
                    f"{INCLUDE}/{name}": content.decode() for name, content in format_1_headers().items()
                }
        return files


def load(task: Task, device: torch.device, call: str = "") -> LoadedTask:
    """The loaded task, from a small cache. One that points at files, which may change, lasts one `call`."""
    has_files = task.path or task.build
    if has_files and not call:
        return LoadedTask(task, device)
    key = (task.problem + (call if has_files else ""), device)
    _kept[key] = _kept.pop(key) if key in _kept else LoadedTask(task, device)
    while len(_kept) > KEPT_TASKS:
        _kept.popitem(last=False)
    return _kept[key]
