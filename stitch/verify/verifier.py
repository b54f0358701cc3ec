"""The judge: the one place where a candidate is loaded, verified, sanitized and timed.

A build, `stitch verify` (through `Gate`) and a reward differ only in which of its methods they call.
"""

import secrets
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Self

import torch

from stitch.baselines.client import BaselineClient
from stitch.errors import CandidateError, UsageError
from stitch.frontend.capture import Capture
from stitch.kernels.by_size import Sizes, tuned_sizes
from stitch.timing.results import ReferenceKernel, TimeComparison
from stitch.timing.rounds import brief_time
from stitch.verify import guards, timing
from stitch.verify.candidates import AnyCandidate, Candidate, ModuleCandidate
from stitch.verify.client.prespawn import Workers
from stitch.verify.client.replies import member
from stitch.verify.client.session import Session, explaining_memory
from stitch.verify.guards import Stopped
from stitch.verify.inputs.randomness import Randomness
from stitch.verify.inputs.schedule import make_schedule
from stitch.verify.inputs.weights import WeightSet, WeightSets
from stitch.verify.integrity.own_work import check_names
from stitch.verify.integrity.sanitizers import Sanitizers
from stitch.verify.reference import Reference
from stitch.verify.results import Check, Level, Timing, Verification, verdict_of
from stitch.verify.run import VerificationRun
from stitch.verify.trials import Trials
from stitch.workers.gpu_lock import GpuLock
from stitch.workers.process import Start

__all__ = ["Candidate", "Judge"]

DEFAULT_TIMEOUT = {"cuda": 60.0, "cpu": 600.0}
_NUMERIC_GUARDS = ("numbers", "steps", "probes")


class Judge:
    """Judges candidates for one model. It keeps a worker, and the weights in it, from one to the next.

        with Judge(captured, "cuda") as judge:
            if judge.verify(candidate).passed:
                speedup = judge.time_against_peers(candidate).speedup

    Two judges with one `seed` make the same draws. `timeout` is the time that a candidate may spend in the
    worker during one method. Each method holds what it needs of `lock`: a share to verify, and all to time.

    `workers` may be a `Session` that outlives the judge. That is for candidates whose host code is stitch's
    own, since the worker then also outlives their wrong answers.
    """

    def __init__(
        self,
        capture: Capture | Reference,
        device: torch.device | str,
        seed: int | None = None,
        workers: Workers | Session | None = None,
        timeout: float | None = None,
        lock: GpuLock | None = None,
        peers: bool = True,
    ) -> None:
        self.reference = capture if isinstance(capture, Reference) else Reference.of(capture)
        self.device = torch.empty(0, device=device).device
        self.seed = secrets.randbits(48) if seed is None else seed
        self.lock = lock or GpuLock()
        self.has_peers = peers
        self._timeout = timeout or DEFAULT_TIMEOUT[self.device.type]
        self._weight_sets = WeightSets(self.reference, self.device, self.seed)
        self._streams = 0
        self._sanitizers: list[Sanitizers] = []
        self._cleanup = ExitStack()
        self._session_is_borrowed = isinstance(workers, Session)
        if isinstance(workers, Session):
            self._session = self._cleanup.enter_context(workers.lent(self.lock))
        else:
            self._cleanup.callback(torch.cuda.empty_cache)
            workers = self._cleanup.enter_context(workers or Workers(self.device.type))
            self._session = Session(workers, self.device, lock=self.lock)
            self._cleanup.callback(self._session.close)
        self._baselines = None
        if program := self.reference.program:
            spawn = self._session.workers.take_for_peers
            self._baselines = BaselineClient(program, self.reference.graph, self.device, spawn)
            self._cleanup.callback(self._baselines.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._cleanup.close()

    @property
    def level(self) -> Level:
        return "gpu" if self.device.type == "cuda" else "host"

    @property
    def worker_start(self) -> Start:
        """The latest worker's folder and protections."""
        return self._session.started or Start()

    @property
    def protections(self) -> list[Sequence[str]]:
        """What the kernel enforced on the latest worker, and on each sanitizer's."""
        own = self.worker_start.protections
        return [own, *(each for sanitizers in self._sanitizers for each in sanitizers.protections)]

    def load(self, candidate: AnyCandidate) -> list[Check]:
        """Loads a candidate ahead of `verify`, and holds no lock: most modules compile while they load."""
        self._session.allowance = self._timeout
        try:
            description = self._session.open(candidate.handle)
            if not isinstance(candidate, ModuleCandidate):
                return []
            return [guards.passed("compile"), check_names(candidate.spec, member(description, "keys", list))]
        except Stopped as stopped:
            return [stopped.check]

    def verify(
        self, candidate: AnyCandidate, thorough: bool = True, locates_crashes: bool = True
    ) -> Verification:
        """Compares a candidate with the references. A quick run has a few draws, and probes no steps.

        To find the step that crashes takes a new worker and a second fault, which stalls the whole GPU.
        """
        random, graph = self._new_stream(), self.reference.graph
        tuned = tuned_sizes(candidate.plan) if candidate.plan else []
        schedule = make_schedule(graph, self.device.type, thorough, f"{self.seed}/{self._streams}", tuned)
        with self._judging([candidate], "verifying"):
            run = VerificationRun(self.reference, self._session, candidate, self._weight_sets, random)
            checks = run.checks(schedule, thorough, locates_crashes)
            is_build_on_gpu = candidate.plan and self.device.type == "cuda" and not self._session_is_borrowed
            if is_build_on_gpu and verdict_of(checks) == "pass":
                # Other builds may be waiting for this memory.
                self._session.ask(candidate.handle, "release_memory")
                self._release_memory()
        harmless = _NUMERIC_GUARDS if self._session_is_borrowed else ()
        if any(check.status == "fail" and check.id not in harmless for check in checks):
            self._session.discard_worker()
        return Verification.of(
            checks,
            level=self.level if schedule.cases else "compile",
            seed=self.seed,
            thorough=thorough,
            not_run=list(candidate.not_run),
            trials=run.records,
            seconds=dict(run.seconds),
        )

    def start_sanitizers(self) -> Sanitizers:
        """Starts their workers, which is slow. They end with the judge."""
        # In the first worker's folder, where a module's kernels are already compiled.
        launch = replace(self._session.workers.launch, scratch=self.worker_start.scratch)
        return self._cleanup.enter_context(Sanitizers(self.device, launch))

    def sanitize(
        self, candidate: AnyCandidate, sanitizers: Sanitizers, src: Path | None = None
    ) -> Callable[[], Check]:
        """Gives a function that returns the sanitizers' check. `src` has the sources of a build.

        A small build is sanitized in the background from now on, so hold a share of the lock until the end.
        """
        self._sanitizers.append(sanitizers)
        finish = sanitizers.begin(self.reference, candidate, self.seed, src)

        def check() -> Check:
            with self.lock.shared(), torch.no_grad():
                return finish()

        return check

    def time_steps(self, candidate: Candidate, sizes: Sizes | None = None) -> dict[str, float]:
        """Median microseconds of each step within the whole pipeline, at `sizes` or else the example's."""
        with self.lock.exclusive(), self._timing([candidate]):
            self._session.use_weights(candidate.handle, self._given_weights, shares=True)
            reply = self._session.ask(candidate.handle, "time_steps", inputs=self._timed_inputs(sizes))
            return {str(step): float(us) for step, us in member(reply, "us", dict).items()}

    def compare(self, candidates: Sequence[Candidate], sizes: Sizes | None = None) -> TimeComparison:
        """Times whole calls of several builds in one interleaved run."""
        with self.lock.exclusive(), self._timing(candidates):
            handles = [candidate.handle for candidate in candidates]
            return timing.compare(self._session, handles, self._given_weights, self._timed_inputs(sizes))

    def timed_side(self, candidate: Candidate) -> timing.TimedCandidate:
        """A trusted candidate, ready for the rounds of another judge's stopwatch. A turn raises Stopped."""
        with self._judging([candidate], "timing"):
            inputs = list(self.reference.inputs)
            return timing.TimedCandidate(self._session, candidate.handle, self._given_weights, inputs)

    def time_briefly(
        self,
        candidate: AnyCandidate,
        audit: bool,
        stopwatch: Callable[[timing.TimedCandidate], float] = brief_time,
    ) -> tuple[float | None, list[Check]]:
        """Microseconds a call, with no baseline and quickly enough for training, and the checks on them.

        `audit` looks for false times, which only a candidate with host code of its own can make.
        """
        with self._judging([candidate], "timing"):
            try:
                trials = self._trials(candidate)
                return timing.time_briefly(trials, self._given_weights, candidate.floor_us, audit, stopwatch)
            except Stopped as stopped:
                return None, [stopped.check]

    def time_against_peers(
        self, candidate: AnyCandidate, extras: Sequence[str] = (), pace: timing.Pace = timing.FULL
    ) -> Timing:
        """Times a candidate beside eager PyTorch and `torch.compile`, and confirms that its time is true.

        A judge without `peers` times it alone, and never starts `torch.compile` or the baselines' process.
        """
        if self._baselines is None:
            raise UsageError("The peers need the program.", "Pass --program.")
        self._baselines.wait()
        with self._timing([candidate]):
            trials, weights = self._trials(candidate), self._given_weights
            return timing.time_against_peers(
                trials, weights, self._baselines, candidate.floor_us, extras, pace, self.has_peers
            )

    def warm_peers(self, extras: Sequence[str] = ()) -> None:
        """Starts `torch.compile` in the background, if there is a GPU with room, and a program file.

        That process takes the GPU lock too, so the caller must hold none of it when it waits for the process.
        """
        if self._baselines and self.has_peers and self.device.type == "cuda" and not self._baselines.are_huge:
            self._baselines.start(self.lock.path, extras)

    def wait_for_peers(self) -> None:
        if self._baselines:
            self._baselines.wait()

    def settle(self, extras: Sequence[str] = ()) -> None:
        """Gives the GPU's memory back, and returns once the peers are idle.

        Peers that had no room before start now, so that they compile while this holds no lock.
        """
        self._release_memory()
        if self._baselines and self.has_peers:
            self._baselines.start(self.lock.path, extras)
        self.wait_for_peers()

    def profile_reference(self) -> list[ReferenceKernel]:
        """The eager model's kernels, or nothing without a GPU."""
        if self._baselines is None or self.device.type != "cuda":
            return []
        with self.lock.exclusive(), explaining_memory("profiling the model"):
            return self._baselines.eager_kernels()

    @property
    def _given_weights(self) -> WeightSet:
        return self._weight_sets.get("given", self.reference.graph.example_sizes)

    def _timed_inputs(self, sizes: Sizes | None) -> list[torch.Tensor]:
        if sizes is None:
            return list(self.reference.inputs)
        return timing.inputs_at(self.reference, sizes, Randomness(self.device, self.seed, "timed"))

    def _trials(self, candidate: AnyCandidate) -> Trials:
        return Trials(self.reference, self._session, candidate.handle, self._new_stream(), candidate.plan)

    def _new_stream(self) -> Randomness:
        """Random values that no candidate has seen."""
        self._streams += 1
        return Randomness(self.device, self.seed, self._streams)

    def _release_memory(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
            torch.cuda.empty_cache()

    @contextmanager
    def _judging(self, candidates: Sequence[AnyCandidate], doing: str) -> Iterator[None]:
        self._session.allowance = self._timeout
        with self.lock.shared(), torch.no_grad(), explaining_memory(doing):
            try:
                self._session.keep_only([candidate.handle for candidate in candidates])
                yield
            except Stopped as stopped:
                raise CandidateError(str(stopped.check), stopped.check.advice) from None

    @contextmanager
    def _timing(self, candidates: Sequence[AnyCandidate]) -> Iterator[None]:
        if self.device.type != "cuda":
            raise UsageError("Nothing is timed without a GPU.", "Run with --device cuda.")
        self._release_memory()
        with self._judging(candidates, "timing"):
            yield
