"""One candidate before the judge: its verification, and a timing short enough for training."""

from dataclasses import dataclass

import torch

from stitch.settings import StrictModel
from stitch.timing.rounds import brief_time
from stitch.verify import timing
from stitch.verify.candidates import Candidate, ModuleCandidate
from stitch.verify.client.prespawn import SERVICE
from stitch.verify.client.session import Session, explaining_memory
from stitch.verify.guards import Stopped
from stitch.verify.inputs.randomness import Randomness
from stitch.verify.inputs.schedule import Case, make_schedule
from stitch.verify.inputs.weights import WeightSets
from stitch.verify.integrity.confirmation import confirm
from stitch.verify.reference import Reference
from stitch.verify.results import Check, Level
from stitch.verify.run import VerificationRun
from stitch.verify.trials import Trials
from stitch.workers.gpu_lock import GpuLock
from stitch.workers.process import Launch


class EvaluationSettings(StrictModel):
    """What all candidates of a group are judged under. `lenient` looks only at a module's output."""

    device: str
    seed: int
    timeout: float
    timed: bool
    sanitize: bool
    lenient: bool = False
    memory_bytes: int | None = None

    def launch(self, scratch: str | None = None) -> Launch:
        return Launch(SERVICE, memory_bytes=self.memory_bytes, scratch=scratch)


def gpu_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else ""


@dataclass
class RewardEvaluation:
    """Every draw follows from the seed in `terms`, so two candidates with one seed meet the same ones."""

    reference: Reference
    session: Session
    candidate: Candidate | ModuleCandidate
    terms: EvaluationSettings

    def __post_init__(self) -> None:
        self._device = self.session.device
        self._weight_sets = WeightSets(self.reference, self._device, self.terms.seed)

    @property
    def level(self) -> Level:
        return "gpu" if self._device.type == "cuda" else "host"

    def verify(self) -> list[Check]:
        seed, candidate = self.terms.seed, self.candidate
        schedule = make_schedule(self.reference.graph, self._device.type, True, str(seed))
        random = Randomness(self._device, seed, "trials")
        self.session.start()
        self.session.forget_weights()
        self.session.allowance = self.terms.timeout
        try:
            # Outside the turn, as a module compiles while it loads, and would keep others from timing.
            self.session.open(candidate.subject)
        except Stopped as stopped:
            return [stopped.check]
        with GpuLock.of(self._device).shared(), torch.no_grad(), explaining_memory("verifying"):
            self.session.allowance = self.terms.timeout
            examination = VerificationRun(
                self.reference, self.session, candidate.subject, candidate.plan, self._weight_sets, random
            )
            return examination.run(schedule, thorough=True)

    def time(self, audit: bool) -> tuple[float | None, list[Check]]:
        """`audit` looks for false times, which only code that runs on the host can make."""
        graph, subject = self.reference.graph, self.candidate.subject
        weights = self._weight_sets.get("given", graph.example_sizes)
        self.session.allowance = self.terms.timeout
        try:
            with GpuLock.of(self._device).exclusive(), torch.no_grad(), explaining_memory("timing"):
                contestant = timing.TimedCandidate(
                    self.session, subject, weights, list(self.reference.inputs)
                )
                us = brief_time(contestant)
                if not audit:
                    return us, []
                random = Randomness(self._device, self.terms.seed, "timing")
                trials = Trials(self.reference, self.session, subject, random)
                given = trials.expect(Case("given", "given", graph.example_sizes), weights, {})
                checks = confirm(trials, weights, given, us, self.candidate.floor_us)
                return us, [contestant.check_clock(), *checks]
        except Stopped as stopped:
            return None, [stopped.check]
