"""Puts a reply's file into its model: in place of one source, or as one step for a group of steps."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import torch

from stitch.artifact.headers import INCLUDE
from stitch.errors import CandidateError
from stitch.planning.kernel_file import KernelFile
from stitch.planning.merges import StepGraph, merge_steps
from stitch.planning.sources import generated_files, host_sources, step_file, write_files
from stitch.rubrics.evaluation.loading import LoadedTask
from stitch.rubrics.tasks import digest
from stitch.schedule.plan import Merge, Plan, Step
from stitch.toolchain.library import CompileError, Library, LibraryJob, Platform, compile_libraries
from stitch.toolchain.objects import CompilerPool

_DECLARATION = re.compile(r"^[ \t]*//[ \t]*stitch (workspace|packed):", re.MULTILINE)


@dataclass(frozen=True)
class ModelSources:
    """A whole `src` folder with its plan, and the steps of it that are being judged."""

    plan: Plan
    files: Mapping[str, str]
    judged: list[Step]

    def write(self, src: Path) -> Path:
        return write_files(self.files, src)

    def compile(self, src: Path, device: torch.device, sanitize: bool = False) -> Library:
        """The library, once they have been written to `src`."""
        platform: Platform = "gpu" if device.type == "cuda" else "host"
        # A reply takes the quick way of generated steps. That is one run of nvcc, whose PTX the scorers read.
        replies = {step_file(step.source) for step in self.judged} if not (src / INCLUDE).exists() else set()
        job = LibraryJob(
            src, None, self.plan.target.arch, platform, sanitize, generated_files(self.files) | replies
        )
        (library,) = compile_libraries([job], CompilerPool(keeps_ptx=True))
        if isinstance(library, CompileError):
            raise library
        return library


def shown_sources(loaded: LoadedTask) -> ModelSources:
    """The model as the prompt showed it."""
    return sources_with(loaded, loaded.task.current or None)


def sources_with(loaded: LoadedTask, text: str | None) -> ModelSources:
    """The model with `text` for the task's step or groups. Raises CandidateError for wrong declarations."""
    plan, task = loaded.plan, loaded.task
    if text is None:
        return ModelSources(plan, loaded.files, list(plan.by_source.values()))
    step = loaded.step
    if not task.groups and (plan.choices.merges or not _DECLARATION.search(text)):
        return ModelSources(plan, loaded.files | {step_file(step.source): text}, [step])
    copies = tuple((x.name,) for x in plan.by_name.values() if x.source == step.source)
    return _merged(loaded, task.groups or copies, KernelFile.of(text))


def _merged(loaded: LoadedTask, groups: tuple[tuple[str, ...], ...], file: KernelFile) -> ModelSources:
    base = loaded.plan
    packed = file.bytes_of("packed", base.graph)
    assert isinstance(packed, int)
    if packed and not any(map(base.is_weight, StepGraph(base).step(groups[0]).reads)):
        raise CandidateError("This step has no weights to pack.")
    workspace, packing = file.bytes_of("workspace", base.graph), digest(file.text) if packed else ""
    plan = merge_steps(
        base, [Merge(groups=groups, workspace=workspace, packed_bytes=packed, packing=packing)]
    )
    step = next(x for x in plan.by_name.values() if x.members == groups[0] and x.name not in plan.packers)
    dropped = {step_file(source) for source in base.by_source.keys() - plan.by_source.keys()}
    files = {name: text for name, text in loaded.files.items() if name not in dropped} | host_sources(plan)
    packer = plan.by_name[step.packer].source if packed else ""
    files[step_file(step.source)] = file.named(step.source, packer)
    if packer:
        files[step_file(packer)] = f"// {step.source}.cu defines this step.\n"
    return ModelSources(plan, files, [step])
