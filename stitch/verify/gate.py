"""`stitch verify`: every guard, the sanitizers and the timing, for a build's sources or for a `ModelNew`."""

import ast
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from stitch.artifact.manifest import describe
from stitch.errors import CandidateError, UsageError
from stitch.ir.graph import Graph
from stitch.progress import Progress
from stitch.runtime.module import check_gpu
from stitch.schedule.roofline import roofline
from stitch.target.measure import planning_target
from stitch.toolchain.library import CompileError, Library
from stitch.verify import guards, structure
from stitch.verify.candidates import Candidate, ModuleCandidate, describe_module, has_device_code
from stitch.verify.client.prespawn import Workers
from stitch.verify.integrity import audit
from stitch.verify.integrity.rebuild import Rebuild
from stitch.verify.integrity.sanitizers import Sanitizers
from stitch.verify.reference import Reference
from stitch.verify.results import Check, Timing, Verification, verdict_of
from stitch.verify.verifier import Judge
from stitch.workers.gpu_lock import GpuLock
from stitch.workers.process import sandbox_is_on

_ALWAYS = (
    "compile",
    "runs",
    "structure",
    "bounds",
    "inputs",
    "numbers",
    "storage",
    "independence",
    "controls",
    "sanitizer",
    "sandbox",
    "timing",
)
_LISTED = {
    "build": ("includes", "imports", *_ALWAYS, "steps"),
    "module": (*_ALWAYS, "fallback", "own-work", "binaries", "caching", "threads", "harness", "settings"),
}

Outcome = tuple[Verification, Timing | None]


@dataclass(frozen=True)
class GateSettings:
    """`timeout` is the candidate's time in the worker, for its verification and again for its timing."""

    seed: int
    timeout: float = 600.0
    compile_only: bool = False
    sanitize: bool = True
    timed: bool = True
    allow_fallback: bool = False
    require: frozenset[str] = frozenset()
    min_speedup: float | None = None


class Gate:
    def __init__(
        self,
        reference: Reference,
        device: torch.device,
        workers: Workers,
        settings: GateSettings,
        progress: Progress,
        lock: GpuLock | None = None,
    ) -> None:
        self._reference = reference
        self._device = device
        self._workers = workers
        self._settings = settings
        self._progress = progress
        self._lock = lock or GpuLock()

    def verify_build(self, rebuild: Rebuild) -> Outcome:
        plan, arch, sanitizers, checks = rebuild.plan, rebuild.arch, rebuild.sanitizers, [rebuild.audit]
        if mismatch := _mismatch(plan.graph, self._reference.graph):
            return self._without_running("build", [guards.failed("structure", mismatch)])
        if verdict_of(checks) == "fail":
            return self._without_running("build", checks)
        with self._bench() as bench:
            with self._progress.stage("compile"):
                results = rebuild.libraries()
            libraries = [result for result in results if isinstance(result, Library)]
            error = next((result for result in results if isinstance(result, CompileError)), None)
            if error and error is results[0]:
                step = plan.by_source.get(error.source)
                failure = guards.failed("compile", error.log.strip()[:2000], step.name if step else None)
                return self._without_running("build", [*checks, failure])
            imports = audit.audit_imports(libraries[:2], plan, self._settings.allow_fallback)
            checks += [guards.passed("compile", f"for {arch}"), imports]
            if imports.id == "fallback" and imports.status == "pass":
                checks.append(guards.passed("imports"))
            if error:
                words = (
                    "the build needs a GPU: it compiles for one, but not for the CPU's shim, which has no "
                    f"inline PTX, cooperative groups or other CUDA libraries. {error.cause[:1000]}"
                )
                checks.append(guards.undecided("gpu", words))
            elif len(libraries) > 1:
                checks += audit.audit_twins(rebuild.src, libraries[1])
            if self._settings.compile_only or verdict_of(checks) != "pass":
                return self._without_running("build", checks)
            manifest = describe(self._reference.graph, self._reference.signature, arch)
            if self._device.type == "cuda":
                check_gpu(manifest, torch.version.cuda, torch.cuda.get_device_capability(self._device))
            plain, sanitized = libraries[min(1, len(libraries) - 1)], libraries[-1]
            candidate = Candidate(plain.path, manifest, plan, plain.not_run)
            to_sanitize = replace(candidate, library=sanitized.path)
            # The sanitizers run in the background meanwhile.
            with self._lock.shared_without_yielding():
                sanitizing = sanitizers and sanitizers.begin(
                    self._reference, to_sanitize, self._settings.seed, rebuild.src
                )
                verification = self._examine(bench, candidate, checks)
                if verification.passed and sanitizing:
                    self._sanitize(sanitizing, verification)
            return self._finish("build", bench, candidate, verification, sanitizers)

    def verify_module(self, path: Path) -> Outcome:
        try:
            source = ast.parse(path.read_bytes(), path.name)
        except OSError as error:
            raise UsageError(
                f"Cannot read {path}: {error.strerror}.", "Pass a Python file with a ModelNew."
            ) from None
        except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
            return self._without_running("module", [guards.failed("compile", f"{path.name}: {error}")])
        on_gpu = self._device.type == "cuda"
        if not on_gpu and not self._settings.compile_only and has_device_code(source):
            return self._without_running("module", [guards.undecided("gpu", "the candidate has GPU kernels")])
        spec, self._reference = describe_module(path, self._reference, self._settings.allow_fallback)
        candidate = ModuleCandidate(spec, _floor_us(self._reference.graph, self._device) if on_gpu else 0.0)
        with ExitStack() as stack:
            bench = stack.enter_context(self._bench())
            with self._progress.stage("load the candidate"):
                checks = bench.load(candidate)
            if self._settings.compile_only or verdict_of(checks) != "pass":
                return self._without_running("module", [*checks, _sandbox([bench.worker_start.protections])])
            verification, sanitizers = self._examine(bench, candidate, checks), None
            if not on_gpu:
                verification.checks.append(guards.not_run("sanitizer", "on a CPU it needs a build's sources"))
            elif verification.passed and self._settings.sanitize:
                # In the first worker's folder, where the candidate's kernels are already compiled.
                launch = replace(self._workers.launch, scratch=bench.worker_start.scratch)
                sanitizers = stack.enter_context(Sanitizers(self._device, launch))
                self._sanitize(
                    sanitizers.begin(self._reference, candidate, self._settings.seed), verification
                )
            return self._finish("module", bench, candidate, verification, sanitizers)

    def _bench(self) -> Judge:
        bench = Judge(
            self._reference,
            self._device,
            self._settings.seed,
            self._workers,
            self._settings.timeout,
            self._lock,
        )
        if not self._why_not_timed() and not self._settings.compile_only:
            bench.warm_peers()
        return bench

    def _examine(
        self, bench: Judge, candidate: Candidate | ModuleCandidate, earlier: list[Check]
    ) -> Verification:
        with self._progress.stage("verify"):
            verification = bench.verify(candidate)
        verification.checks[:0] = earlier
        return verification

    def _sanitize(self, sanitizing: Callable[[], Check], verification: Verification) -> None:
        started = time.monotonic()
        with self._progress.stage("sanitize"), self._lock.shared(), torch.no_grad():
            verification.checks.append(sanitizing())
        verification.seconds["sanitizers"] = time.monotonic() - started

    def _finish(
        self,
        kind: str,
        bench: Judge,
        candidate: Candidate | ModuleCandidate,
        verification: Verification,
        sanitizers: Sanitizers | None,
    ) -> Outcome:
        checks, timing = verification.checks, None
        if verification.level != "compile":
            checks.append(
                _sandbox([bench.worker_start.protections, *(sanitizers.protections if sanitizers else [])])
            )
        if why := self._why_not_timed():
            checks.append(guards.not_run("timing", why))
        elif verdict_of(checks) == "pass":
            try:
                with self._progress.stage("wait", "torch.compile is preparing the peer"):
                    bench.settle()
                with self._progress.stage("time"):
                    timing = bench.time_against_peers(candidate)
                checks.append(_speed(timing, self._settings.min_speedup))
            except CandidateError as error:
                checks.append(
                    guards.failed("timing", "the candidate failed while timed", private=error.cause)
                )
        return self._concluded(kind, verification), timing

    def _why_not_timed(self) -> str:
        if self._device.type != "cuda":
            return "nothing is timed without a GPU"
        if self._reference.program is None:
            return "the peers need the program: pass --program"
        return "" if self._settings.timed else "it was turned off"

    def _without_running(self, kind: str, checks: list[Check]) -> Outcome:
        verification = Verification(verdict="pass", level="compile", seed=self._settings.seed, checks=checks)
        return self._concluded(kind, verification), None

    def _concluded(self, kind: str, verification: Verification) -> Verification:
        """Lists what did not run, and applies --require."""
        checks = verification.checks
        reported = {check.id for check in checks}
        why = "an earlier check decided" if verdict_of(checks) != "pass" else "it was not asked for"
        checks += [guards.not_run(guard, why) for guard in _LISTED[kind] if guard not in reported]
        if "gpu" not in reported:
            ran = verification.level == "gpu"
            checks.append(guards.passed("gpu") if ran else guards.not_run("gpu", "nothing ran on a GPU"))
        required = self._settings.require | ({"timing"} if self._settings.min_speedup is not None else set())
        missing = [check for check in checks if check.id in required and check.status == "not_run"]
        if missing and verdict_of(checks) != "fail":
            checks.append(
                guards.undecided("require", "; ".join(f"{x.id} did not run: {x.reason}" for x in missing))
            )
        wrong_step = next((check.step for check in checks if check.step), None)
        return verification.model_copy(update={"verdict": verdict_of(checks), "first_wrong_step": wrong_step})


def _sandbox(workers: Sequence[Sequence[str]]) -> Check:
    on = [name for name in ("files", "network", "signals") if all(name in worker for worker in workers)]
    words = ", ".join(["time", "memory", "environment", *on])
    if off := [name for name in ("files", "network") if name not in on]:
        why = "the kernel did not confine" if sandbox_is_on() else "--no-sandbox left open"
        return guards.not_run("sandbox", f"{why} {' or '.join(off)}; on: {words}")
    return guards.passed("sandbox", words)


def _speed(timing: Timing, least: float | None) -> Check:
    words = f"{timing.speedup:.3f}× {timing.best_peer} ({timing.interval[0]:.3f} to {timing.interval[1]:.3f})"
    if least is not None and timing.interval[0] < least:
        return guards.failed("timing", f"{words}, and at least {least:g}× was asked for")
    return guards.passed("timing", words)


def _floor_us(graph: Graph, device: torch.device) -> float:
    sources = [node.name for node in (*graph.inputs, *graph.weights, *graph.draws)]
    nodes = structure.computed_nodes(graph)
    return roofline(graph, planning_target(device), nodes, sources, set(graph.results)).floor_us


def _mismatch(built: Graph, wanted: Graph) -> str:
    """How the model that a build is for differs from the reference, seen from outside."""

    def outside(graph: Graph) -> dict[str, object]:
        return {
            "inputs": [f"{node.name}: {node.type}" for node in (*graph.inputs, *graph.draws)],
            "outputs": [str(graph[name].type) for name in graph.outputs],
            "ranges": [f"{symbol.name}: {symbol.low} to {symbol.high}" for symbol in graph.symbols],
            "updates": sorted(graph.mutations),
        }

    for part, theirs in outside(built).items():
        if theirs != outside(wanted)[part]:
            return f"the build's {part} are {theirs}, and the model's are {outside(wanted)[part]}"
    weights = {(node.name, node.type) for node in wanted.weights}
    if strange := [node for node in built.weights if (node.name, node.type) not in weights]:
        return f"the build reads the weight {strange[0].name}: {strange[0].type}, which the model lacks"
    if structure.allows_tf32(built, built.by_name) and not structure.allows_tf32(wanted, wanted.by_name):
        return "the build may use TF32, and the model does not allow it"
    return ""
