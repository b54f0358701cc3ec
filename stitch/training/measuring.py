"""`stitch train measure`: times every strategy of some programs' steps, unless a table already has them."""

import fnmatch
import math
import random
import re
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import as_completed
from contextlib import closing
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import torch

from stitch.artifact.headers import CUDA_ROOT
from stitch.bench.suite import find_programs
from stitch.errors import UsageError
from stitch.ir.graph import Graph
from stitch.kernels.registry import step_source
from stitch.llm.replies import without_comments
from stitch.planning.planner import form_of, make_plan, with_strategies
from stitch.profile.roofline import locate
from stitch.rubrics.evaluation.loading import LoadedTask
from stitch.rubrics.evaluation.settings import gpu_name
from stitch.rubrics.evaluation.strategy_times import Samples, at_sizes, time_strategies
from stitch.rubrics.outline import Outline
from stitch.rubrics.strategies import menu, name_of, options
from stitch.rubrics.tasks import Task, constant_in, digest, program_files
from stitch.schedule.plan import Plan, Step
from stitch.schedule.strategy import Strategy
from stitch.suggestions import nearest
from stitch.target.measure import planning_target
from stitch.target.spec import Target
from stitch.toolchain.find import find_cuda_libraries, find_nvcc
from stitch.toolchain.includes import IncludeScanner
from stitch.training.table import MeasuredProgram, Row, Table
from stitch.workers.executors import Job, JobLost, LocalExecutor

PROGRAMS = Path(__file__).parent / "programs"
# A program's first dynamic size is timed at these multiples of its example, within its range.
SCALES = (1, 0.25, 0.5, 0.75, 1.5, 2, 4)
# Below this floor a step's time is that of a launch, whatever its strategy.
LEAST_FLOOR_US = 1.0
_PASSES = 2
_INCLUDE = re.compile(r"#include <(stitch/\S+)>")


def measure_table(
    tasks: Mapping[str, Task], device: torch.device, earlier: Table | None, say: Callable[[str], None]
) -> Iterator[Table]:
    """Yields the `earlier` table, brought up to date with one more program each time.

    The programs are measured side by side, each in a process. They compile at once, and time in turns.
    """
    gpu, arch = gpu_name(device), planning_target(device).arch
    if earlier and earlier.gpu != gpu:
        raise UsageError(f"The table has times from {earlier.gpu}, and this is {gpu}.", "Name another file.")
    programs = dict(earlier.programs) if earlier else {}
    with closing(LocalExecutor()) as executor:
        running = {}
        for name, task in tasks.items():
            known = programs[name].model_dump(mode="json") if name in programs else None
            fields = task.model_dump(mode="json") | {"arch": arch}
            payload = {"task": fields, "device": str(device), "earlier": known}
            running[executor.submit(Job(f"{__name__}:measure_program", payload))] = name
        for future in as_completed(running):
            name = running[future]
            try:
                measured = MeasuredProgram.model_validate(future.result())
            except JobLost as error:
                say(f"{name} is not measured: {error}")
                continue
            kept = programs[name].code.items() & measured.code.items() if name in programs else ()
            times = sum(len(row.us) for row in measured.rows)
            say(f"{name}: {times} times. {len(kept)} of its {len(measured.code)} steps were up to date.")
            programs[name] = measured
            yield Table(gpu=gpu, arch=arch, programs=dict(sorted(programs.items())))


def programs_in(folders: Sequence[Path], options: Mapping[str, Any], only: Sequence[str]) -> dict[str, Task]:
    """The folders' programs by name. With patterns in `only`, those that match, in that order.

    A program that sets `also_quantized = "fp8"` comes a second time, as `NAME_fp8`.
    """
    programs: dict[str, Task] = {}
    for name, path in (entry for folder in folders for entry in find_programs(folder, ()).items()):
        text, helpers = program_files(path)
        forms = {name: dict(options)}
        if (recipe := constant_in(text, "also_quantized")) and "quantize" not in options:
            forms[f"{name}_{recipe}"] = {**options, "quantize": recipe}
        if taken := forms.keys() & programs.keys():
            raise UsageError(f"Two programs have the name {min(taken)}.", "Rename one.")
        programs |= {key: Task(program=text, helpers=helpers, options=x) for key, x in forms.items()}
    matches = {pattern: fnmatch.filter(programs, pattern) for pattern in only or ["*"]}
    if unknown := [pattern for pattern, names in matches.items() if not names]:
        raise UsageError(f"No program matches {unknown[0]}.", nearest(unknown[0], list(programs)))
    return {name: programs[name] for names in matches.values() for name in names}


@dataclass(frozen=True)
class Case:
    """A step at some sizes, and the `strategies` to time there. No `sizes` are the example's."""

    sizes: dict[str, int]
    plan: Plan
    step: Step
    strategies: dict[str, Strategy]

    def row(self, samples: Samples) -> Row:
        plan, step = self.plan, self.step
        us = {name: statistics.fmean(samples[step.source, x]) for name, x in self.strategies.items()}
        return Row(
            step=step.source,
            sizes=self.sizes,
            outline=Outline.of(plan, step),
            floor_us=max(round(step.floor_us, 2), 0.01),
            bound=locate(step, min(us.values()), plan.target).bound,
            plain=next(iter(self.strategies)),
            planned=name_of(step.strategy, self.strategies),
            is_on_the_menu=step.strategy in menu(plan, step).values(),
            us={name: max(round(x, 2), 0.01) for name, x in us.items()},
        )


def measure_program(payload: dict[str, Any]) -> dict[str, Any]:
    """The job that gives a `MeasuredProgram`. It keeps the `earlier` rows of each step that is unchanged."""
    task, device = Task.model_validate(payload["task"]), torch.device(payload["device"])
    earlier = MeasuredProgram.model_validate(payload.get("earlier") or {"program": ""})
    compiled, cases = cases_of(task)
    code = _versions(compiled, cases)
    kept = {source for source, version in code.items() if earlier.code.get(source) == version}
    rows = [row for row in earlier.rows if row.step in kept]
    by_sizes: dict[str, list[Case]] = {}
    for case in (case for case in cases if case.step.source not in kept):
        by_sizes.setdefault(str(case.sizes), []).append(case)
    if groups := list(by_sizes.values()):
        wanted = [
            (group[0].plan.graph.example_sizes, {x.step.source: list(x.strategies.values()) for x in group})
            for group in groups
        ]
        found = time_strategies(compiled, wanted, device, _PASSES)
        torch.cuda.empty_cache()
        rows += [case.row(samples) for group, samples in zip(groups, found, strict=True) for case in group]
    fields = task.model_dump(include={"program", "helpers", "options"})
    return MeasuredProgram(**fields, code=code, rows=rows).model_dump(mode="json")


def cases_of(task: Task) -> tuple[Plan, list[Case]]:
    """The plan at the example sizes, whose libraries serve all the others, and what to time."""
    graph = LoadedTask(task, torch.device("cpu")).weightless_graph
    compiled, cases = make_plan(graph, Target(arch=task.arch)), []
    for sizes in _sizes_to_time(graph, constant_in(task.program, "drawn_sizes")):
        plan = make_plan(at_sizes(graph, sizes), compiled.target) if sizes else compiled
        steps = (step for step in plan.by_source.values() if _is_worth_timing(plan, step, compiled))
        cases += [Case(sizes, plan, step, options(plan, step)) for step in steps]
    return compiled, cases


def _sizes_to_time(graph: Graph, drawn: object) -> list[dict[str, int]]:
    """The example, then multiples of its first size, or that many `drawn` sets with a smaller product."""
    if not isinstance(drawn, int):
        scaled = ((x, round(x.example * scale)) for x in graph.symbols[:1] for scale in SCALES)
        return [
            {},
            *({x.name: n} for x, n in dict.fromkeys(scaled) if x.low <= n <= x.high and n != x.example),
        ]
    rng, most = random.Random(0), math.prod(graph.example_sizes.values())
    draws = (
        {
            x.name: round(math.exp(rng.uniform(math.log(max(x.low, 1)), math.log(x.high))))
            for x in graph.symbols
        }
        for _ in range(100 * drawn)
    )
    distinct = {str(sizes): sizes for sizes in draws if math.prod(sizes.values()) < most}
    return [{}, *islice(distinct.values(), drawn)]


def _is_worth_timing(plan: Plan, step: Step, compiled: Plan) -> bool:
    """Whether `step` has time to gain, and is the same code as its namesake in the `compiled` plan."""
    if step in plan.packing or step.floor_us < LEAST_FLOOR_US:
        return False
    twin = compiled.by_source.get(step.source)
    if twin is None or (plan is not compiled and (step.variants or twin.variants)):
        return False
    return form_of(plan, step) == form_of(compiled, twin)


def _versions(compiled: Plan, cases: Sequence[Case]) -> dict[str, str]:
    """A hash of each step's sizes, files, headers and tools. Comments and layout do not count."""
    versions, scanner = {}, IncludeScanner()
    for source in dict.fromkeys(case.step.source for case in cases):
        own = [case for case in cases if case.step.source == source]
        strategies = dict.fromkeys(x for case in own for x in case.strategies.values())
        plans = (with_strategies(compiled, {source: strategy}) for strategy in strategies)
        files = [step_source(plan, plan.by_source[source]) for plan in plans]
        included = {CUDA_ROOT / name for file in files for name in _INCLUDE.findall(file)}
        headers = {text.decode() for x in included for text in scanner.files_of(x, (CUDA_ROOT,)).values()}
        code = sorted("".join(without_comments(text).split()) for text in (*files, *headers))
        asked = [(x.plan.graph.example_sizes, list(x.strategies), str(x.step.strategy)) for x in own]
        versions[source] = digest(asked, code, find_nvcc().identity, find_cuda_libraries().identity)
    return versions
