"""`stitch verify`: finds the reference, runs the gate on a build or a `ModelNew`, and makes the report."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from stitch.artifact.documents import read_graph
from stitch.artifact.folder import Build, open_build
from stitch.driver import placement
from stitch.errors import UsageError
from stitch.frontend.capture import capture
from stitch.frontend.check import check_capture
from stitch.frontend.program.load import ProgramOptions, load_program
from stitch.planning.stored import read_plan
from stitch.progress import Progress
from stitch.report import wording
from stitch.report.fallbacks import has_foreign_ops
from stitch.report.model import Report
from stitch.runtime.deferred import WeightCache
from stitch.runtime.extension import resolve_device
from stitch.startup import import_tracer
from stitch.verify.client.prespawn import Workers
from stitch.verify.gate import Gate, GateSettings, Outcome
from stitch.verify.integrity.rebuild import Rebuild
from stitch.verify.reference import Reference
from stitch.workers.gpu_lock import GpuLock

# The program options that a build passes on to its verification, unless a flag sets them.
INHERITED = ("dtype", "tf32", "mode", "overrides", "quantize")
# A pass of these checks may come with a detail that a reader of the verdict should see.
_TELLING = ("weights", "fallback", "controls", "sandbox", "floor")
_NO_PROGRAM = "Judged against the graph stored in the build, not against a program. CI should pass --program."


@dataclass
class VerifyJob:
    """One run of `stitch verify`. `options` say how a program is loaded."""

    options: ProgramOptions
    settings: GateSettings
    workers: Workers
    progress: Progress

    def __post_init__(self) -> None:
        self._device = resolve_device(self.options.device)
        self._lock = GpuLock.of(self._device, self.progress.clock)

    def verify_module(self, program: Path, candidate: Path) -> Report:
        gate = self._gate(self._captured(program, self.options))
        return self._report(gate.verify_module(candidate), program, [])

    def verify_build(self, folder: Path, program: Path | None, flagged: Collection[str]) -> Report:
        """Rebuilds `folder` from its sources. `flagged` has those of `INHERITED` that the user has set."""
        build = open_build(folder)
        plan = read_plan(build.path)
        if program is None and flagged:
            raise UsageError(
                "--dtype, --quantize, --tf32, --mode and --set change a program.", "Pass --program too."
            )
        sanitizing = self.workers.launch if self.settings.sanitize else None
        arch, runs = build.manifest.arch, not self.settings.compile_only
        with build.sources() as src, Rebuild(src, plan, arch, self._device, runs, sanitizing) as rebuild:
            if program is None:
                reference = self._stored(build)
                notes = [_NO_PROGRAM]
            else:
                own = {
                    name: value
                    for name, value in build.manifest.options.items()
                    if name in INHERITED and name not in flagged and value != getattr(self.options, name)
                }
                reference = self._captured(program, _changed(self.options, own), has_foreign_ops(plan))
                notes = [f"The program was loaded with the build's own options: {own}."] if own else []
            outcome = self._gate(reference).verify_build(rebuild)
        return self._report(outcome, program, notes)

    def _gate(self, reference: Reference) -> Gate:
        return Gate(reference, self._device, self.workers, self.settings, self.progress, self._lock)

    def _stored(self, build: Build) -> Reference:
        graph, device = read_graph(build.path), self._device
        if placement.has_room(graph, device):
            return Reference.stored(graph, build, device, self.options.weights)
        on_host, cache = (
            Reference.stored(graph, build, torch.device("cpu"), self.options.weights),
            WeightCache(device),
        )
        weights = {key: cache.from_host(weight) for key, weight in on_host.weights.items()}
        return replace(on_host, weights=weights, inputs=[x.to(device) for x in on_host.inputs])

    def _captured(self, path: Path, options: ProgramOptions, allow_foreign: bool = False) -> Reference:
        with self.progress.stage("start", "the tracer"):
            import_tracer()
        with self.progress.stage("capture", path.name), self._lock.shared():
            captured = capture(load_program(path, options), allow_foreign)
            check_capture(captured)
            if not placement.has_room(captured.graph, self._device):
                placement.offload(captured, self._device)
        return Reference.of(captured)

    def _report(self, outcome: Outcome, program: Path | None, notes: list[str]) -> Report:
        verification, timing = outcome
        report = Report.of(verification, timing, program=program.name if program else "")
        seconds = verification.seconds | (timing.seconds if timing else {})
        report.seconds = {name: round(each, 2) for name, each in seconds.items()} | self.progress.seconds
        report.notes = [*notes, *_remarks(report)]
        return report


def _changed(options: ProgramOptions, changes: dict[str, Any]) -> ProgramOptions:
    try:
        return options.model_validate(options.model_dump() | changes)
    except ValueError:
        raise UsageError(f"The build's manifest has invalid options: {changes}.", "Rebuild it.") from None


def _remarks(report: Report) -> list[str]:
    """What a reader of the verdict alone would miss."""
    passed = [check for check in report.checks if check.status == "pass"]
    remarks = [f"{check.id}: {check.reason}" for check in passed if check.id in _TELLING and check.detail]
    skipped: dict[str, list[str]] = {}
    for check in report.checks:
        if check.status == "not_run":
            skipped.setdefault(check.reason, []).append(check.id)
    remarks += [f"Not run: {', '.join(names)} ({reason})." for reason, names in skipped.items()]
    return [*wording.sandbox_notes(), *remarks, f"Repeat these draws with --seed {report.seed}."]
