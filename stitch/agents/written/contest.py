"""Judges written files, and races the fastest right one against the steps that it replaces.

`stitch submit`, `--kernels` and a language model's Coder all go through here.
"""

import tempfile
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from stitch.agents.feedback import Feedback
from stitch.agents.verifier import Verifier
from stitch.agents.written.designs import Designer, replaced_steps
from stitch.errors import CandidateError
from stitch.kernels.fallback.fallback import InPyTorch
from stitch.kernels.registry import can_generate
from stitch.planning.kernel_file import KernelFile
from stitch.planning.sources import step_file
from stitch.progress import Progress
from stitch.report.model import Change, Measurement, Round
from stitch.report.wording import count
from stitch.schedule.plan import Plan, Step
from stitch.tuning.compile_session import CompileSession
from stitch.tuning.design import Design
from stitch.tuning.race import may_race, run_race
from stitch.verify import guards
from stitch.verify.client.prespawn import Workers
from stitch.verify.gate import Gate, GateSettings
from stitch.verify.integrity.audit import audit_sources
from stitch.verify.integrity.rebuild import Rebuild
from stitch.verify.results import Check, Verification
from stitch.verify.verifier import Candidate, Judge

# A candidate's time in the worker. One that hangs holds the build for this long.
CANDIDATE_SECONDS = {"cuda": 60.0, "cpu": 300.0}

# Gives a folder of sources every check that `stitch verify` has. Only its merged steps are written ones.
SourceVerifier = Callable[[Path, Plan], Verification]


@dataclass
class Entry:
    """A file in its design, with what the contest has found. `times` are by step, and `us` is the file's."""

    file: KernelFile
    author: str
    design: Design
    step: Step
    verification: Verification | None = None
    times: dict[str, float] = field(default_factory=dict)
    us: float | None = None
    failure: str = ""

    @property
    def finding(self) -> Feedback:
        """What its author may be told of a failure."""
        return Feedback.of(self.verification.problems if self.verification else [])

    def measurement(self) -> Measurement:
        return Measurement(
            source=self.step.source,
            strategy=self.file.title,
            author=self.author,
            us=self.us,
            failure=self.failure,
        )


def gate_verifier(
    judge: Judge, progress: Progress, timed: bool, ready: Workers | None = None
) -> SourceVerifier:
    """Verifies in a worker of its own, so that nothing a file does can touch the one that times the build."""

    def verify_sources(src: Path, plan: Plan) -> Verification:
        device = judge.device
        # Other steps may still be in PyTorch. The plan never says so of a written file.
        settings = GateSettings(
            judge.seed, CANDIDATE_SECONDS[device.type], timed=timed, peers=False, allow_fallback=True
        )
        generated = [step_file(source) for source, step in plan.by_source.items() if can_generate(step)]
        with ready or Workers(device.type) as workers:
            gate = Gate(judge.reference, device, workers, settings, progress, judge.lock)
            with Rebuild(src, plan, plan.target.arch, device, True, workers.launch, generated) as rebuild:
                verification, timing = gate.verify_build(rebuild)
        # Timing has guards of its own, which must not be the first to object at the end of the build.
        return with_checks(verification, timing.checks if timing else [])

    return verify_sources


def spare_judge(judge: Judge) -> AbstractContextManager[Judge]:
    """One with a worker of its own, for files that have not passed every guard."""
    return Judge(judge.reference, judge.device, judge.seed, lock=judge.lock, peers=False)


def with_checks(verification: Verification, checks: Sequence[Check]) -> Verification:
    return Verification.of(**dict(verification) | {"checks": [*verification.checks, *checks]})


@dataclass
class Contest:
    """One build's contests. Unless they are `timed`, a file is only verified."""

    compiler: CompileSession
    judge: Judge
    progress: Progress
    timed: bool
    verify_sources: SourceVerifier

    def __post_init__(self) -> None:
        self.designer = Designer(self.compiler)

    @classmethod
    def of(cls, verifier: Verifier) -> Self:
        judge, progress, timed = verifier.judge, verifier.progress, verifier.timed
        return cls(verifier.compiler, judge, progress, timed, gate_verifier(judge, progress, timed))

    def enter(self, incumbent: Design, file: KernelFile, author: str) -> Entry | None:
        """None if the file fits no steps. Raises CandidateError for wrong declarations."""
        placed = self.designer.with_file(incumbent, file, author)
        return Entry(file, author, *placed) if placed else None

    def replaced(self, incumbent: Design, entry: Entry) -> list[Step]:
        """The incumbent's steps whose work the entry's file does, in every layer."""
        steps = self.compiler.plan(entry.design).by_name.values()
        members = [name for x in steps if x.source == entry.step.source for name in x.members or [x.name]]
        return replaced_steps(self.compiler.plan(incumbent), members)

    def verify(self, entries: Sequence[Entry], standing: Verification | None) -> list[Entry]:
        """Gives the entries that are as right as the `standing` design. Of timed ones, only the fastest."""
        if len(entries) > 1:
            audited = [entry for entry in entries if self._passes_audit(entry)]
            with self.progress.stage("compile", count(len(entries), "candidate")):
                compiled = self.compiler.candidates([entry.design for entry in audited])
            if self.timed:
                self._screen([x for x, y in zip(audited, compiled, strict=True) if isinstance(y, Candidate)])
        right = []
        # One without a time did not compile, or was not screened, and is verified for its finding.
        for entry in sorted((x for x in entries if not x.failure), key=lambda entry: entry.us or 0.0):
            self._conclude(entry, self.verify_sources(*self._sources(entry)), standing)
            if not entry.failure and (not self.timed or self._time(entry, self.judge)):
                right.append(entry)
                if self.timed:
                    break
        return right

    def still_holds(self, entry: Entry) -> bool:
        """Whether a file verified earlier passes the audit and, if it will race, the quick checks."""
        if not self._passes_audit(entry):
            return False
        if not self.timed:
            return True
        with self.progress.stage("verify", f"{entry.author}, quickly"):
            (candidate,) = self.compiler.candidates([entry.design])
            return isinstance(candidate, Candidate) and self.judge.verify(candidate, False).verdict != "fail"

    def run(
        self,
        round_: Round,
        incumbent: Design,
        standing: Verification | None,
        entries: Sequence[Entry],
        trusts_untimed: bool = False,
    ) -> Entry | None:
        """Gives the entry that replaces `incumbent`, if one does, and records everything in `round_`.

        The entries are for the same steps. `standing` is the incumbent's verification, or None if it is
        wrong. A right file replaces wrong or missing steps without a race, and if the caller `trusts_untimed`
        files, also working ones where nothing is timed.
        """
        right = self.verify(entries, standing)
        round_.measurements += [entry.measurement() for entry in entries]
        if not right:
            round_.outcome = "No file was right." if len(entries) > 1 else "The file was rejected."
            return None
        best = right[0]
        replaced = self.replaced(incumbent, best)
        labels = dict.fromkeys(incumbent.code[step.source].label for step in replaced)
        before = next(iter(labels)) if len(labels) == 1 else count(len(replaced), "step")
        change = Change(source=best.step.source, before=before, after=best.file.title, after_us=best.us)
        if standing is None or any(step.strategy == InPyTorch() for step in replaced):
            fault = "wrong" if standing is None else "missing"
            round_.accepted, round_.outcome = True, f"Verified, and it replaces a step that was {fault}."
        elif self.timed:
            times = self._time_steps(incumbent, self.judge)
            change.before_us = sum(times.get(step.name, 0.0) for step in replaced)
            self.race(round_, incumbent, best.design)
        elif trusts_untimed:
            round_.accepted, round_.outcome = True, "Nothing is timed, so it is kept without a race."
        else:
            round_.outcome = "Verified, but without timing it cannot replace a step that works."
        round_.changes = [change] if round_.accepted or self.timed else []
        return best if round_.accepted else None

    def race(self, round_: Round, incumbent: Design, challenger: Design) -> None:
        candidates = self.compiler.candidate(incumbent), self.compiler.candidate(challenger)
        with self.progress.stage("compare"), self.judge.lock.exclusive():
            run_race(round_, self.judge, *candidates)

    def _screen(self, entries: Sequence[Entry]) -> None:
        """Gives each entry the quick checks and a time, so that only the fastest needs every guard."""
        with spare_judge(self.judge) as judge:
            for entry in entries:
                with self.progress.stage("verify", f"{entry.file.title}, quickly"):
                    entry.verification = judge.verify(self.compiler.candidate(entry.design), thorough=False)
                if entry.verification.verdict == "fail":
                    self._conclude(entry, entry.verification, None)
                else:
                    self._time(entry, judge)

    def _time_steps(self, design: Design, judge: Judge) -> dict[str, float]:
        candidate = self.compiler.candidate(design)
        with self.progress.stage("time steps"):
            return judge.time_steps(candidate)

    def _sources(self, entry: Entry) -> tuple[Path, Plan]:
        src = self.compiler.write_sources(entry.design, Path(tempfile.mkdtemp(dir=self.compiler.folder)))
        return src, self.compiler.plan(entry.design)

    def _passes_audit(self, entry: Entry) -> bool:
        """A compiler's log can quote any file that a source includes, so this comes before it."""
        return audit_sources(*self._sources(entry)).status != "fail"

    def _time(self, entry: Entry, judge: Judge) -> bool:
        """Times the entry's steps. Says whether it survived that."""
        try:
            entry.times = self._time_steps(entry.design, judge)
        except CandidateError as error:
            assert entry.verification is not None
            crash = guards.failed("timing", "a timed call failed", private=error.cause)
            self._conclude(entry, with_checks(entry.verification, [crash]), None)
            return False
        steps = self.compiler.plan(entry.design).steps
        entry.us = sum(entry.times[step.name] for step in steps if step.source == entry.step.source)
        return True

    @staticmethod
    def _conclude(entry: Entry, verification: Verification, standing: Verification | None) -> None:
        entry.verification = verification
        if not may_race(verification, standing):
            entry.us = None
            entry.failure = "; ".join(map(str, verification.problems[:2]))[:600]
