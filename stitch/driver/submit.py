"""`stitch submit`: judges a kernel for some steps of a build, races it against them, and keeps a winner."""

import contextlib
import re
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from stitch.agents.feedback import Feedback
from stitch.agents.planner import inherited_strategies
from stitch.agents.written.briefing import merged
from stitch.agents.written.contest import Contest, Entry, gate_verifier, with_checks
from stitch.agents.written.designs import unnamed
from stitch.agents.written.folder import check_folder, keep, read_folder
from stitch.agents.written.log import Submitted, append, check_log
from stitch.artifact.documents import read_graph
from stitch.artifact.manifest import describe
from stitch.driver.task import FinishedBuild, stale
from stitch.errors import CandidateError
from stitch.frontend.capture import capture
from stitch.frontend.check import check_capture
from stitch.frontend.program.load import ProgramOptions, load_program
from stitch.ir.graph import Graph
from stitch.planning.kernel_file import KernelFile
from stitch.planning.merges import listed
from stitch.profile import confined, ncu
from stitch.profile.roofline import locate
from stitch.profile.tools import ProfilerError
from stitch.progress import Progress
from stitch.report import wording
from stitch.report.fallbacks import has_foreign_ops
from stitch.report.model import Report, Round
from stitch.runtime.extension import resolve_device
from stitch.runtime.module import check_gpu
from stitch.schedule.plan import Plan
from stitch.settings import read_text, validated
from stitch.tuning.compile_session import CompileSession
from stitch.tuning.design import Design, Tuning
from stitch.verify import alone, guards
from stitch.verify.client.prespawn import Workers
from stitch.verify.reference import Reference
from stitch.verify.results import Verification
from stitch.verify.verifier import Judge
from stitch.workers.gpu_lock import GpuLock

_WORTH_A_NOTE = ("model", "sanitizer", "sizes")
_METRICS = [
    name for name in ncu.METRICS if re.search("duration|pct_of_peak|per_thread|scoreboard|barrier", name)
]


@dataclass(frozen=True)
class Submission:
    """A candidate for the `steps` of the build in `directory`. With `keep`, only a failure is not kept."""

    directory: Path
    steps: Sequence[str]
    candidate: Path
    kernels: Path
    program: Path | None = None
    device: str | None = None
    author: str = ""
    profile: bool = True
    keep: bool = False
    log: Path | None = None


class Answer(Report):
    """The report on a submission. `speedup` is of a whole call, over the best design before it.

    `us`, `incumbent_us` and `step_floor_us` are for all `copies` of the step. `kept` is its new path.
    """

    kept: str | None = None
    copies: int = 0
    us: float | None = None
    incumbent_us: float | None = None
    step_floor_us: float | None = None
    metrics: tuple[str, ...] = ()

    def text(self, is_shared: bool = False) -> str:
        """The answer in words. One that `is_shared` with a model's server quotes no tensor's elements."""
        lines = [wording.headline(self)]
        lines += [f"{x.shareable() if is_shared else x} {x.advice}".rstrip() for x in self.problems]
        if self.us is not None:
            copies = f", in all {self.copies} places" if self.copies > 1 else ""
            against = (
                f" The steps that it replaces take {wording.time(self.incumbent_us)}."
                if self.incumbent_us
                else ""
            )
            own, floor = wording.time(self.us), wording.time(self.step_floor_us)
            lines.append(f"It takes {own}{copies}, and its floor is {floor}.{against}")
        lines += self.metrics
        lines += [wording.outcome(round_) for round_ in self.rounds if not self.problems]
        lines.append(f"Kept as {self.kept}." if self.kept else "Not kept.")
        return "\n".join([*lines, *self.notes]) + "\n"


def submit(submission: Submission, progress: Progress, workers: Workers | None = None) -> Answer:
    """Changes nothing in the build. `workers` may have been started ahead."""
    built = FinishedBuild(submission.directory)
    check_folder(submission.kernels, built.build.path, may_be_new=True)
    group, text = built.group(submission.steps), read_text(submission.candidate)
    pattern = built.matcher.pattern(group)
    if submission.log:
        check_log(submission.log)
    try:
        file = KernelFile.of(text).in_place_of(built.plan, group)
    except CandidateError as error:
        answer = _refused(error)
    else:
        written_for = f"{listed(group)} in {built.report.program or built.build.path.name}"
        file = file.for_pattern(pattern, written_for, submission.author or file.author)
        answer = _answer(submission, built, file, progress, workers)
    if submission.log:
        first = next(iter(built.matcher.find(pattern)), group)
        entry = Submitted(
            **answer.model_dump(include={"verdict", "us", "incumbent_us", "speedup"}),
            steps=list(group),
            step=merged(built.matcher, first)[1].source,
            maths=pattern.maths,
            author=submission.author,
            title=KernelFile(text).title,
            finding=Feedback.of(answer.problems[:1]).gist,
            kept=answer.kept is not None,
            source=text,
        )
        append(submission.log, entry)
    if answer.verdict == "inconclusive" and not answer.kept:
        answer.notes.append("With --keep it goes to the folder, for a build on a GPU to judge.")
    answer.seconds = progress.seconds
    return answer


def _answer(
    submission: Submission,
    built: FinishedBuild,
    file: KernelFile,
    progress: Progress,
    workers: Workers | None,
) -> Answer:
    device, graph = resolve_device(submission.device), read_graph(built.build.path)
    timed, lock = is_timed(device), GpuLock.of(device, progress.clock)
    if device.type == "cuda":
        check_gpu(built.build.manifest, torch.version.cuda, torch.cuda.get_device_capability(device))
    with ExitStack() as stack:
        workers = workers or stack.enter_context(Workers(device.type))
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="stitch-submit-")))
        with progress.stage("load"), lock.shared():
            reference = _reference(built, graph, submission.program, device)
        # The race has a worker of its own. Where there is no race, that one is never started.
        judge = stack.enter_context(
            Judge(reference, device, None, None if timed else workers, lock=lock, peers=False)
        )
        manifest = describe(reference.graph, reference.signature, built.plan.target.arch)
        compiler = CompileSession(
            graph, manifest, built.plan.target, "gpu" if device.type == "cuda" else "host", scratch
        )
        contest = Contest(compiler, judge, progress, timed, gate_verifier(judge, progress, timed, workers))
        with progress.stage("plan"):
            incumbent = _design_of(built, contest)
        incumbent, lead = _with_best_kept(contest, incumbent, file, submission.kernels)
        try:
            entry = contest.enter(incumbent, file, submission.candidate.name)
        except CandidateError as error:
            return _refused(error)
        if entry is None:
            raise stale(submission.directory)
        if not timed and alone.is_too_large(graph):
            contest.verify_sources = alone.StepAlone(
                reference, entry.step.name, judge.seed, workers, progress
            ).verify
        answer = _judged(contest, incumbent, entry, submission)
    (round_,) = answer.rounds
    if round_.accepted or (submission.keep and answer.verdict != "fail"):
        file = replace(file, speedup=lead * answer.speedup if answer.speedup else None)
        answer.kept = str(keep(submission.kernels, entry.step.source, file))
    return answer


def is_timed(device: torch.device) -> bool:
    return device.type == "cuda"


def _refused(error: CandidateError) -> Answer:
    return Answer(verdict="fail", checks=[guards.failed("compile", f"{error.cause} {error.fix}".strip())])


def _reference(built: FinishedBuild, graph: Graph, program: Path | None, device: torch.device) -> Reference:
    if program is None:
        return Reference.stored(graph, built.build, device)
    own = {name: value for name, value in built.build.manifest.options.items() if name != "weights"}
    options = validated(ProgramOptions, own | {"device": device.type}, "The build's manifest")
    captured = capture(load_program(program, options), has_foreign_ops(built.plan))
    check_capture(captured)
    return Reference.of(captured)


def _design_of(built: FinishedBuild, contest: Contest) -> Design:
    """The build as it was tuned, with today's generated code, and with the files of its merged steps."""
    plan, designer = built.plan, contest.designer
    tuned = Tuning.model_validate(built.report.tuning or {}).strategies
    tuned |= {source: step.strategy for source, step in plan.by_source.items() if not step.members}
    base = designer.matcher(plan.choices).plan
    design = designer.generated(base.choices, inherited_strategies(base, Tuning(strategies=tuned)))
    for source, step in plan.by_source.items():
        if step.members and step.name not in plan.packers:
            pattern = built.matcher.pattern(built.group([step.name]))
            file = unnamed(plan, step, built.text_of(source)).for_pattern(pattern, "", "")
            design = _with_rival(contest, design, file, source) or design
    return design


def _with_best_kept(
    contest: Contest, design: Design, file: KernelFile, kernels: Path
) -> tuple[Design, float]:
    """`design` with the fastest other file that has won for the same steps, and that file's speedup."""
    assert file.pattern is not None
    for other in read_folder(kernels)[0] if contest.timed else ():
        has_won = other.pattern.maths == file.pattern.maths and (other.file.speedup or 0) > 1
        if (
            has_won
            and other.file.text != file.text
            and (better := _with_rival(contest, design, other.file, other.name))
        ):
            return better, other.file.speedup or 1.0
    return design, 1.0


def _with_rival(contest: Contest, design: Design, file: KernelFile, name: str) -> Design | None:
    """`design` with a file that was verified earlier, unless it fails the audit or the quick checks now."""
    with contextlib.suppress(CandidateError):
        entry = contest.enter(design, file, name)
        return entry.design if entry and contest.still_holds(entry) else None
    return None


def _judged(contest: Contest, incumbent: Design, entry: Entry, submission: Submission) -> Answer:
    round_ = Round(kind="rewrite", diagnosis=f"{submission.candidate.name} was submitted.")
    standing = Verification(verdict="pass", level=contest.judge.level, seed=contest.judge.seed, checks=[])
    contest.run(round_, incumbent, standing, [entry], trusts_untimed=True)
    verification, plan = entry.verification, contest.compiler.plan(entry.design)
    assert verification is not None
    if round_.accepted and contest.timed and submission.program is None:
        # With a program, the verification has looked for false times already.
        with contest.progress.stage("confirm the time"):
            checks = contest.judge.time_briefly(contest.compiler.candidate(entry.design), audit=True)[1]
        verification = with_checks(verification, checks)
        round_.accepted = verification.passed
    steps = [step for step in plan.by_name.values() if step.source == entry.step.source]
    answer = Answer(
        **dict(Report.of(verification, rounds=[round_], program=submission.candidate.name)),
        copies=len(steps),
        step_floor_us=sum(step.floor_us for step in steps),
    )
    if answer.verdict == "pass" and entry.us:
        answer.us, answer.speedup = entry.us, round_.speedup.median if round_.speedup else None
        answer.incumbent_us = round_.changes[0].before_us
        answer.metrics = tuple(_metrics(contest, entry, plan, submission.profile))
    skipped = (x for x in answer.checks if x.status == "not_run" and x.id in _WORTH_A_NOTE)
    answer.notes = [f"Not run: {x.id} ({x.reason})." for x in skipped if answer.verdict == "pass"]
    answer.notes += wording.sandbox_notes()
    return answer


def _metrics(contest: Contest, entry: Entry, plan: Plan, profile: bool) -> list[str]:
    """What bounds the step, with NCU's counters for its longest kernel where there are any."""
    step, judge, counters, lines = entry.step, contest.judge, None, []
    if profile:
        candidate, reference = contest.compiler.candidate(entry.design), judge.reference
        call = (candidate.library, candidate.manifest, reference.weights, reference.inputs, judge.device)
        try:
            with contest.progress.stage("profile", "NCU"), judge.lock.exclusive():
                counters = confined.count(*call, [step.name])[step.name]
        except ProfilerError as error:
            lines.append(f"No NCU counters: {error.cause}")
    where = locate(step, entry.times[step.name], plan.target, counters)
    lines.append(f"It is bound by {where.bound}: {', '.join(where.evidence)}.")
    if counters:
        rest = [x for x in ncu.describe(counters, *_METRICS) if x not in where.evidence]
        kernel = f"{counters.kernel[:80]}, grid {counters.grid}, block {counters.block}"
        lines.append(f"Its longest kernel is {kernel}: {', '.join(rest)}.")
    return lines
