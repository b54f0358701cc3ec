"""`stitch verify`: every guard, the sanitizers and the timing, for a build's sources or for a `ModelNew`."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from stitch.errors import CandidateError
from stitch.ir.graph import Graph
from stitch.progress import Progress
from stitch.schedule.roofline import roofline
from stitch.target.measure import planning_target
from stitch.verify import guards, structure
from stitch.verify.candidates import AnyCandidate, Candidate, ModuleCandidate, describe_module, screen_module
from stitch.verify.client.prespawn import Workers
from stitch.verify.integrity.rebuild import Rebuild
from stitch.verify.reference import Reference
from stitch.verify.results import Check, Timing, Verification, verdict_of
from stitch.verify.verifier import Judge
from stitch.workers.gpu_lock import GpuLock
from stitch.workers.process import sandbox_is_on

# A report lists these guards even where they did not run.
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
    """The flags of `stitch verify`. `timeout` is the worker's time for each of loading, verifying, timing."""

    seed: int
    timeout: float = 600.0
    compile_only: bool = False
    sanitize: bool = True
    timed: bool = True
    peers: bool = True
    allow_fallback: bool = False
    require: frozenset[str] = frozenset()
    min_speedup: float | None = None


class Gate:
    """The policy of `stitch verify`: which of the judge's checks run, in what order, and which must."""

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
        plan, checks = rebuild.plan, [rebuild.audit]
        if mismatch := _mismatch(plan.graph, self._reference.graph):
            return self._without_running("build", [guards.failed("structure", mismatch)])
        if verdict_of(checks) == "fail":
            return self._without_running("build", checks)
        with self._open_judge(self._reference) as judge:
            with self._progress.stage("compile"):
                libraries = rebuild.libraries()
            checks += rebuild.check(libraries, self._settings.allow_fallback)
            if self._settings.compile_only or verdict_of(checks) != "pass":
                return self._without_running("build", checks)
            candidate = Candidate.of(libraries.to_run, plan, self._reference, rebuild.arch, self._device)
            # The sanitizers may run in the background meanwhile.
            with self._lock.shared_without_yielding():
                sanitizing = None
                if rebuild.sanitizers:
                    instrumented = replace(candidate, library=libraries.to_sanitize.path)
                    sanitizing = judge.sanitize(instrumented, rebuild.sanitizers, rebuild.src)
                verification = self._verify(judge, candidate, checks)
                if verification.passed and sanitizing:
                    self._sanitize(sanitizing, verification)
            return self._time("build", judge, candidate, verification)

    def verify_module(self, path: Path) -> Outcome:
        on_gpu, settings = self._device.type == "cuda", self._settings
        if decided := screen_module(path, can_run_kernels=on_gpu or settings.compile_only):
            return self._without_running("module", [decided])
        spec, reference = describe_module(path, self._reference, settings.allow_fallback)
        candidate = ModuleCandidate(spec, _floor_us(reference.graph, self._device) if on_gpu else 0.0)
        with self._open_judge(reference) as judge:
            with self._progress.stage("load the candidate"), self._lock.shared():
                checks = judge.load(candidate)
            if settings.compile_only or verdict_of(checks) != "pass":
                return self._without_running("module", [*checks, _sandbox(judge.protections)])
            verification = self._verify(judge, candidate, checks)
            if not on_gpu:
                verification.checks.append(guards.not_run("sanitizer", "on a CPU it needs a build's sources"))
            elif verification.passed and settings.sanitize:
                self._sanitize(judge.sanitize(candidate, judge.start_sanitizers()), verification)
            return self._time("module", judge, candidate, verification)

    def _open_judge(self, reference: Reference) -> Judge:
        settings = self._settings
        judge = Judge(
            reference,
            self._device,
            settings.seed,
            self._workers,
            settings.timeout,
            self._lock,
            settings.peers,
        )
        if not self._why_not_timed() and not settings.compile_only:
            judge.warm_peers()
        return judge

    def _verify(self, judge: Judge, candidate: AnyCandidate, earlier: list[Check]) -> Verification:
        with self._progress.stage("verify"):
            verification = judge.verify(candidate)
        verification.checks[:0] = earlier
        return verification

    def _sanitize(self, sanitizing: Callable[[], Check], verification: Verification) -> None:
        started = time.monotonic()
        with self._progress.stage("sanitize"):
            verification.checks.append(sanitizing())
        verification.seconds["sanitizers"] = time.monotonic() - started

    def _time(self, kind: str, judge: Judge, candidate: AnyCandidate, verification: Verification) -> Outcome:
        """Times a candidate that has passed so far, and concludes."""
        checks, timing = verification.checks, None
        if verification.level != "compile":
            checks.append(_sandbox(judge.protections))
        if why := self._why_not_timed():
            checks.append(guards.not_run("timing", why))
        elif verdict_of(checks) == "pass":
            try:
                with self._progress.stage("wait", "torch.compile is preparing the peer"):
                    judge.settle()
                with self._progress.stage("time"):
                    timing = judge.time_against_peers(candidate)
                checks.append(_speed(timing, self._settings.min_speedup))
            except CandidateError as error:
                checks.append(guards.failed("timing", "a timed call failed", private=error.cause))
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
        return Verification.of(**dict(verification))


def _sandbox(workers: Sequence[Sequence[str]]) -> Check:
    on = [name for name in ("files", "network", "signals") if all(name in worker for worker in workers)]
    words = ", ".join(["time", "memory", "environment", *on])
    if off := [name for name in ("files", "network") if name not in on]:
        why = "the kernel did not confine" if sandbox_is_on() else "--no-sandbox left open"
        return guards.not_run("sandbox", f"{why} {' or '.join(off)}; on: {words}")
    return guards.passed("sandbox", words)


def _speed(timing: Timing, least: float | None) -> Check:
    if timing.interval is None:
        return guards.passed("timing", f"{timing.us:.1f} µs, with no peer")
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
