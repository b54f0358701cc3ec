"""Looking at a model without building it, and at a build without changing it."""

from collections.abc import Collection
from pathlib import Path

import torch

from stitch.artifact import folder
from stitch.driver.summary import plan_details
from stitch.errors import HarnessError, UsageError
from stitch.frontend.capture import capture
from stitch.frontend.program.load import ProgramOptions, load_program, require_device
from stitch.frontend.weightless import capture_weightless
from stitch.passes.manager import check_pass_names
from stitch.planning.planner import make_plan
from stitch.planning.stored import read_plan
from stitch.profile.session import profile_call
from stitch.progress import Progress
from stitch.report import wording
from stitch.report.model import Report
from stitch.runtime.extension import resolve_device
from stitch.runtime.module import load
from stitch.schedule.plan import PassOptions, Plan
from stitch.schedule.roofline import peak_bytes
from stitch.target.measure import planning_target
from stitch.toolchain.recipes import arch_number
from stitch.tuning.diagnosis import PROFILED_STEPS, dominant_steps
from stitch.verify.client.session import explaining_memory
from stitch.verify.results import Check
from stitch.workers.gpu_lock import GpuLock


def plan_program(
    path: Path,
    options: ProgramOptions,
    arch: str | None,
    progress: Progress,
    allow_fallback: bool = False,
    disable_passes: Collection[str] = (),
    dump_after: Collection[str] = (),
) -> tuple[Plan, Report]:
    check_pass_names(disable_passes, dump_after)
    require_device(options)
    target = planning_target(resolve_device(torch.device(options.device)), arch)
    arch_number(target.arch)
    with progress.stage("capture"), explaining_memory("capturing"):
        graph = capture_weightless(path, options, allow_fallback)
        if graph is None:
            progress.say("The program cannot be captured without its tensors' values, so they are allocated.")
            graph = capture(load_program(path, options), allow_fallback).graph
    with progress.stage("plan"):
        plan = make_plan(graph, target, PassOptions().without(*disable_passes), dump_after)
    summary = (
        f"{len(graph.nodes)} nodes become {len(plan.steps)} steps a call, and {len(plan.packing)} that pack "
        f"weights. The floor is {wording.time(plan.floor_us)} on an {target.name}, and a call needs "
        f"{wording.size(peak_bytes(plan))}."
    )
    checks = [Check(id="plan", status="pass", reason=summary), _not_verified("Nothing was compiled or run.")]
    return plan, Report(verdict="pass", checks=checks, seconds=progress.seconds, **plan_details(plan, {}))


def profile_build(directory: Path, program_path: Path | None, progress: Progress) -> Report:
    """Times and profiles the folder's own library and weights, on the program's example inputs."""
    if directory.is_file():
        raise UsageError(f"{directory} is a file.", "Pass the folder that `stitch build` wrote for it.")
    build = folder.open_build(directory)
    manifest, plan = build.manifest, read_plan(build.path)
    if program_path is None and manifest.program is None:
        raise UsageError(f"{directory} names no program to take inputs from.", "Pass one with --program.")
    if not torch.cuda.is_available():
        raise HarnessError("Profiling needs a GPU, and torch sees none.", "Run this where there is one.")
    with explaining_memory("profiling"):
        with progress.stage("load"):
            path = program_path or build.path / manifest.program.path  # type: ignore[union-attr]
            program = load_program(path, ProgramOptions.model_validate(manifest.options))
            inputs = manifest.signature.flatten(program.args, program.kwargs)
            extension = load(build.path).extension
        lock = GpuLock.of(extension.device, progress.clock)
        with progress.stage("time steps"), lock.exclusive():
            times = extension.time_steps(inputs)
        with progress.stage("profile", "Nsys and NCU"), lock.exclusive():
            library, weights = build.checked(folder.LIBRARY), extension.store.values()
            dominant = dominant_steps(plan, times, PROFILED_STEPS)
            profile = profile_call(
                library, manifest, weights, inputs, extension.device, list(times), dominant
            )
    checks = [
        Check(
            id="timing", status="pass", reason=f"The steps take {wording.time(sum(times.values()))} in all."
        ),
        _not_verified("Profiling checks no result. `stitch verify` does."),
    ]
    details = plan_details(plan, times, profile)
    return Report(verdict="pass", level="gpu", checks=checks, seconds=progress.seconds, **details)


def _not_verified(reason: str) -> Check:
    return Check(id="numerics", status="not_run", reason=reason)
