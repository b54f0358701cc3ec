"""The judge's front door: verifies and times candidates for one captured model."""

import secrets
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import TracebackType
from typing import Self

import torch
from torch import Tensor

from stitch.baselines.client import BaselineClient
from stitch.errors import CandidateError, UsageError
from stitch.frontend.capture import Capture
from stitch.timing.results import Comparison, ReferenceKernel
from stitch.verify import guards, timing
from stitch.verify.candidates import Candidate, ModuleCandidate
from stitch.verify.client.prespawn import Workers
from stitch.verify.client.replies import member
from stitch.verify.client.session import Session, explaining_memory
from stitch.verify.guards import Stopped
from stitch.verify.inputs.randomness import Randomness
from stitch.verify.inputs.schedule import make_schedule
from stitch.verify.inputs.weights import WeightSet, WeightSets
from stitch.verify.integrity.own_work import unmatched_names
from stitch.verify.reference import Reference
from stitch.verify.results import Check, Timing, Verification, verdict_of
from stitch.verify.run import VerificationRun
from stitch.verify.trials import Trials
from stitch.workers.gpu_lock import GpuLock
from stitch.workers.process import Start

__all__ = ["Candidate", "Judge"]

DEFAULT_TIMEOUT = {"cuda": 60.0, "cpu": 600.0}


class Judge:
    """Keeps a worker, and the weights in it, from one candidate to the next.

    `timeout` is the time that a candidate may spend in the worker during one of these methods.
    Each method holds what it needs of `lock`: a share to verify, and all of it to time.
    """

    def __init__(
        self,
        capture: Capture | Reference,
        device: torch.device | str,
        seed: int | None = None,
        workers: Workers | None = None,
        timeout: float | None = None,
        lock: GpuLock | None = None,
    ) -> None:
        self.reference = capture if isinstance(capture, Reference) else Reference.of(capture)
        self.device = torch.empty(0, device=device).device
        self.seed = secrets.randbits(48) if seed is None else seed
        self._workers = workers or Workers(self.device.type)
        self._timeout = timeout or DEFAULT_TIMEOUT[self.device.type]
        self.lock = lock or GpuLock()
        self._session = Session(self._workers, self.device, lock=self.lock)
        self._weight_sets = WeightSets(self.reference, self.device, self.seed)
        program = self.reference.program
        self._rivals = (
            BaselineClient(program, self.reference.graph, self.device, self._workers.take_for_peers)
            if program
            else None
        )
        self._draws_made = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self.close()

    def close(self) -> None:
        self._session.close()
        self._workers.close()
        if self._rivals:
            self._rivals.close()
        if self.device.type == "cuda":
            torch.cuda.empty_cache()

    @property
    def worker_start(self) -> Start:
        """The latest worker's folder and protections."""
        return self._session.started or Start()

    def load(self, candidate: ModuleCandidate) -> list[Check]:
        """Imports and constructs a `ModelNew`, which is when most of them compile their kernels."""
        with self._judging([candidate], "loading the candidate"):
            try:
                keys = member(self._session.open(candidate.subject), "keys", list)
            except Stopped as stopped:
                return [stopped.check]
        unmatched = unmatched_names(candidate.spec, keys)
        names = guards.noted("weights", "unmatched names", unmatched)
        return [guards.passed("compile"), names if unmatched else guards.passed("weights")]

    def verify(self, candidate: Candidate | ModuleCandidate, thorough: bool = True) -> Verification:
        """A quick verification has a few draws, and looks at the steps only to find a wrong one."""
        random = self._fresh_randomness()
        schedule = make_schedule(
            self.reference.graph, self.device.type, thorough, f"{self.seed}/{self._draws_made}"
        )
        with self._judging([candidate], "verifying"):
            examination = VerificationRun(
                self.reference, self._session, candidate.subject, candidate.plan, self._weight_sets, random
            )
            checks = examination.run(schedule, thorough)
            if candidate.plan and self.device.type == "cuda" and verdict_of(checks) == "pass":
                # Other builds may be waiting for this memory.
                self._session.ask(candidate.subject, "release_memory")
                self._release_memory()
        if verdict_of(checks) == "fail":
            self._session.discard_worker()
        return Verification(
            verdict=verdict_of(checks),
            level="gpu" if self.device.type == "cuda" else "host" if schedule.cases else "compile",
            seed=self.seed,
            thorough=thorough,
            checks=checks,
            first_wrong_step=next((check.step for check in checks if check.step), None),
            not_run=list(candidate.not_run),
            trials=examination.records,
            seconds=dict(examination.seconds),
        )

    def time_steps(self, candidate: Candidate) -> dict[str, float]:
        """Median microseconds of each step, within the whole pipeline."""
        with self.lock.exclusive(), self._timing([candidate]):
            self._session.use_weights(candidate.subject, self._given_weights)
            reply = self._session.ask(candidate.subject, "time_steps", inputs=self._inputs)
            return {str(step): float(us) for step, us in member(reply, "us", dict).items()}

    def compare(self, candidates: Sequence[Candidate]) -> Comparison:
        with self.lock.exclusive(), self._timing(candidates):
            subjects = [candidate.subject for candidate in candidates]
            return timing.compare(self._session, subjects, self._given_weights, self._inputs)

    def time_against_peers(
        self,
        candidate: Candidate | ModuleCandidate,
        max_autotune: bool = False,
        pace: timing.Pace = timing.FULL,
    ) -> Timing:
        subject, floor_us = candidate.subject, candidate.floor_us
        if self._rivals is None:
            raise UsageError("The peers need the program.", "Pass --program.")
        self._rivals.wait()
        with self._timing([candidate]):
            trials = Trials(self.reference, self._session, subject, self._fresh_randomness())
            return timing.time_against_peers(
                self._session,
                subject,
                trials,
                self._given_weights,
                self._rivals,
                floor_us,
                max_autotune,
                pace,
            )

    def warm_peers(self, max_autotune: bool = False) -> None:
        """Starts `torch.compile` in the background, if there is a GPU with room, and a program file.

        That process takes the GPU lock too, so the caller must hold none of it when it waits for the process.
        """
        if self._rivals and self.device.type == "cuda" and not self._rivals.are_huge:
            self._rivals.start(self.lock.path, max_autotune)

    def wait_for_peers(self) -> None:
        if self._rivals:
            self._rivals.wait()

    def settle(self, max_autotune: bool = False) -> None:
        """Gives the GPU's memory back, and returns once the peers are idle.

        Peers that had no room before start now, so that they compile while this holds no lock.
        """
        self._release_memory()
        if self._rivals:
            self._rivals.start(self.lock.path, max_autotune)
        self.wait_for_peers()

    def _release_memory(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
            torch.cuda.empty_cache()

    def profile_reference(self) -> list[ReferenceKernel]:
        """Empty without a GPU."""
        if self._rivals is None or self.device.type != "cuda":
            return []
        with self.lock.exclusive(), explaining_memory("profiling the model"):
            return self._rivals.eager_kernels()

    @property
    def _given_weights(self) -> WeightSet:
        return self._weight_sets.get("given", self.reference.graph.example_sizes)

    @property
    def _inputs(self) -> list[Tensor]:
        return list(self.reference.inputs)

    def _fresh_randomness(self) -> Randomness:
        self._draws_made += 1
        return Randomness(self.device, self.seed, self._draws_made)

    @contextmanager
    def _judging(self, candidates: Sequence[Candidate | ModuleCandidate], doing: str) -> Iterator[None]:
        self._session.allowance = self._timeout
        with self.lock.shared(), torch.no_grad(), explaining_memory(doing):
            try:
                self._session.keep_only([candidate.subject for candidate in candidates])
                yield
            except Stopped as stopped:
                raise CandidateError(str(stopped.check), stopped.check.advice) from None

    @contextmanager
    def _timing(self, candidates: Sequence[Candidate | ModuleCandidate]) -> Iterator[None]:
        if self.device.type != "cuda":
            raise UsageError("Nothing is timed without a GPU.", "Run with --device cuda.")
        self._release_memory()
        with self._judging(candidates, "timing"):
            yield
