"""A judge whose verdicts and times are made up by the test."""

import re
from dataclasses import dataclass, field

from stitch.errors import CandidateError
from stitch.timing.results import TimeComparison
from stitch.timing.rounds import ratio
from stitch.verify.results import Check, Verification
from stitch.workers.gpu_lock import GpuLock


@dataclass
class FakeJudge:
    """A step takes 100 µs unless `us` has its (source, strategy). `overlap` is saved in whole calls only."""

    us: dict = field(default_factory=dict)
    overlap: dict = field(default_factory=dict)
    wrong: set = field(default_factory=set)
    wrong_when_thorough: set = field(default_factory=set)
    inconclusive: set = field(default_factory=set)
    crashing: set = field(default_factory=set)
    uncompilable: set = field(default_factory=set)
    names_the_step: bool = True
    noise: float = 0.001
    replan_us: float | None = None
    seed: int = 0
    lock: GpuLock = field(default_factory=GpuLock)
    verified: list = field(default_factory=list)

    def verify(self, candidate, thorough=True):
        self.verified.append(thorough)
        faults = self.wrong | self.crashing | (self.wrong_when_thorough if thorough else set())
        bad = next(
            (step.name for step in candidate.plan.steps if (step.source, step.strategy) in faults), None
        )
        step = bad if self.names_the_step else None
        doubtful = any((each.source, each.strategy) in self.inconclusive for each in candidate.plan.steps)
        status = "fail" if bad else "inconclusive" if doubtful else "pass"
        check = Check(id="numerics", status=status, reason="scripted", step=step)
        return Verification(
            verdict=check.status,
            level="gpu",
            seed=0,
            thorough=thorough,
            checks=[check],
            first_wrong_step=step,
        )

    def time_steps(self, candidate):
        steps = candidate.plan.steps
        if any((step.source, step.strategy) in self.crashing for step in steps):
            raise CandidateError("an illegal address")
        if candidate.plan.choices.with_merges() != type(candidate.plan.choices)():
            return dict.fromkeys((step.name for step in steps), self.replan_us or 1000.0)
        return {step.name: self.us.get((step.source, step.strategy), 100.0) for step in steps}

    def compare(self, candidates):
        us = [
            sum(self.time_steps(c).values())
            - sum(self.overlap.get((s.source, s.strategy), 0) for s in c.plan.steps)
            for c in candidates
        ]
        samples = [
            [us[0]] * 9,
            *([each * (1 + self.noise * sign) for sign in (-1, 0, 1) * 3] for each in us[1:]),
        ]
        return TimeComparison(
            us=us, speedups=[ratio(samples[0], times) for times in samples], samples=samples
        )


class ReadingJudge(FakeJudge):
    """A file that says `us=N` takes that long."""

    def time_steps(self, candidate):
        times = super().time_steps(candidate)
        for step in candidate.plan.steps:
            if stated := re.search(r"us=(\d+)", (candidate.library / f"steps/{step.source}.cu").read_text()):
                times[step.name] = float(stated[1])
        return times


def fake_verify_sources(src, plan):
    wrong = any("bug" in file.read_text() for file in src.glob("steps/*.cu"))
    check = Check(
        id="numbers",
        status="fail" if wrong else "pass",
        reason="a scripted finding: 0.1234 is secret",
        gist="a scripted finding",
    )
    return Verification(verdict=check.status, level="gpu", seed=0, checks=[check])
