"""The whole way from a program to a verified build in a folder."""

import math
import os
import shutil
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import torch

from stitch.agents.coder import Coder
from stitch.agents.planner import Planner
from stitch.agents.recall import remember
from stitch.agents.state import BuildState
from stitch.agents.verifier import Verifier
from stitch.agents.written.folder import check_folder
from stitch.artifact.documents import EXCHANGES
from stitch.artifact.folder import SOURCES
from stitch.artifact.manifest import Manifest, Mode, ProgramFile, describe
from stitch.artifact.publish import check_replaceable, staging
from stitch.driver import placement, write
from stitch.driver.memory import check_fit
from stitch.driver.options import BuildOptions
from stitch.driver.store import Store, StoredResult, build_key, keeping_failure, open_store
from stitch.driver.summary import summarise
from stitch.errors import CandidateError, HarnessError, UsageError
from stitch.frontend.capture import Capture, capture
from stitch.frontend.check import check_capture
from stitch.frontend.program.load import Program
from stitch.ir.constant_values import with_live_weights
from stitch.passes.manager import check_pass_names
from stitch.planning.planner import replans
from stitch.profile.results import Profile
from stitch.profile.session import profile_call
from stitch.progress import Progress
from stitch.report import wording
from stitch.report.fallbacks import unwritten_error
from stitch.report.model import Report
from stitch.runtime.deferred import WeightCache
from stitch.runtime.extension import resolve_device
from stitch.runtime.module import check_gpu
from stitch.target.measure import planning_target
from stitch.toolchain.find import find_nvcc
from stitch.toolchain.library import preparing
from stitch.toolchain.recipes import Platform, toolchain_for
from stitch.tuning.compile_session import CompileSession
from stitch.tuning.database import TuningDatabase
from stitch.tuning.design import Design, Tuning
from stitch.verify.client.prespawn import Workers
from stitch.verify.client.session import explaining_memory
from stitch.verify.inputs.schedule import make_schedule
from stitch.verify.results import Timing, verdict_of
from stitch.verify.timing import FULL, QUICK
from stitch.verify.verifier import Candidate, Judge
from stitch.workers.gpu_lock import GpuLock


def build(
    program: Program,
    output: Path | None,
    options: BuildOptions,
    progress: Progress,
    workers: Workers | None = None,
    start: Tuning | None = None,
) -> Report:
    """Writes `output`, if there is one, unless the verdict is `fail`. An earlier build stays whole."""
    with open_job(program, output, options, progress, workers, start) as job:
        return job.run()


@contextmanager
def open_job(
    program: Program,
    output: Path | None,
    options: BuildOptions,
    progress: Progress,
    workers: Workers | None = None,
    start: Tuning | None = None,
    waits_for_memory: bool = False,
    cache: WeightCache | None = None,
) -> Iterator["BuildJob"]:
    """Captures the program, and gives its build, ready to run.

    A build that cannot fit is refused. If the caller `waits_for_memory`, what others hold counts as free.
    With a `cache`, the program is on the host, and is built for the cache's device.
    """
    if output and options.quick:
        raise UsageError("The quick checks alone are too few for a build to be kept.", "Leave out `quick`.")
    check_pass_names(options.disable_passes)
    start = start or Tuning()
    start = start.model_copy(update={"choices": start.choices.without(*options.disable_passes)})
    if output:
        check_replaceable(output)
    check_folder(options.kernels, output, may_be_new=options.has_model_coder)
    device = cache.device if cache else resolve_device(program.device)
    lock = GpuLock.of(device, progress.clock)
    runs_on: Platform = "gpu" if device.type == "cuda" else "host"
    with explaining_memory("building"), ExitStack() as background:
        with progress.stage("find tools"), lock.shared():
            target = planning_target(device, options.arch)
            toolchain_for(target.arch, "gpu", sanitize=False)
            background.enter_context(preparing(target.arch, runs_on))
        with progress.stage("capture"):
            captured = capture(program, options.allows_foreign_ops)
        if cache:
            captured = placement.moved(captured, cache)
        elif program.path and not placement.has_room(captured.graph, device):
            with progress.stage("offload", "the weights wait on the host"):
                cache = placement.offload(captured, device)
        options, notes = placement.affordable(options, captured, device)
        if not options.freezing:
            captured = replace(captured, graph=with_live_weights(captured.graph))
        manifest = _manifest(captured, target.arch, output)
        if device.type == "cuda":
            check_gpu(manifest, torch.version.cuda, torch.cuda.get_device_capability(device))
        with (
            open_store(build_key(captured.graph, target, device), progress) as store,
            Judge(captured, device, workers=workers, lock=lock, peers=options.peers) as judge,
        ):
            compiler = CompileSession(captured.graph, manifest, target, runs_on, store.scratch)
            job = BuildJob(captured, device, options, progress, store, compiler, judge, start, output, notes)
            # Before the baselines start, since they take memory for a while and can do without.
            check_fit(compiler.plan(job.first_design), device, waits_for_memory, cache)
            job.start_baselines()
            yield job


@dataclass
class BuildJob:
    """One build of a captured model: from the cache if it can be, and otherwise by a search."""

    capture: Capture
    device: torch.device
    options: BuildOptions
    progress: Progress
    store: Store
    compiler: CompileSession
    judge: Judge
    start: Tuning
    output: Path | None
    notes: Sequence[str] = ()

    @property
    def timed(self) -> bool:
        return self.device.type == "cuda" and self.options.timing

    def start_baselines(self) -> None:
        """Starts `torch.compile` in the background, unless the times will be stored ones."""
        if self._stored is None:
            self._warm_peers()

    def run(self, writes_weights: bool = True) -> Report:
        """Builds, and writes the folder unless the verdict is `fail`."""
        stored, output = self._stored, self.output
        with self.compiler.compiling([self.first_design]):
            with self.progress.stage("check the capture"), self.judge.lock.shared():
                check_capture(self.capture, _sizes_to_check(self.capture, self.device))
            result = (stored and self._checked_again(stored)) or self._search()
        report = result.report
        report.program = _name_of(self.capture.program)
        report.quantization = self.capture.program.quantization
        report.notes += [*self.notes, *self._sandbox_notes()]
        if report.verdict == "fail":
            self._keep_for_debugging(result)
        elif report.fallbacks and not self.options.allow_fallback:
            raise unwritten_error(report.fallbacks, self._keep_for_debugging(result))
        elif output:
            with staging(output, self.compiler.manifest, report.notes.append) as staged:
                with self.progress.stage("write"):
                    write.write_contents(
                        staged, output, self.capture, self.compiler, result.design, writes_weights
                    )
                report.seconds = self.progress.seconds
                self._write_reports(staged, result)
            report.folder = str(output)
        self.store.forget_progress()
        report.seconds = self.progress.seconds
        return report

    def _sandbox_notes(self) -> list[str]:
        start = self.judge.worker_start
        lacking = [name for name in ("files", "network") if start.scratch and name not in start.protections]
        unprotected = f"The sandbox could not confine {' or '.join(lacking)}: this Linux lacks the means."
        return wording.sandbox_notes() or ([unprotected] if lacking else [])

    def precompile(self) -> None:
        """Does what needs little of the GPU's memory: compiles the first design, and the baselines."""
        with self.progress.stage("compile", "while other builds have the GPU's memory"):
            self.compiler.candidates([self.first_design])
            self.judge.wait_for_peers()

    @cached_property
    def _stored(self) -> StoredResult | None:
        return self.store.find(self.options) if self.options.cache else None

    @cached_property
    def _database(self) -> TuningDatabase:
        return TuningDatabase.of(self.compiler.target, self.device.type, self.progress)

    @cached_property
    def first_design(self) -> Design:
        """What the build will compile and run first."""
        if self._stored:
            return self._stored.design
        state, silent = BuildState(), Progress()
        with self.progress.stage("draft", "to see whether it fits"):
            self._planner(silent).plan(state)
            Coder(self.compiler, silent).generate(state)
        return state.draft

    def _planner(self, progress: Progress) -> Planner:
        return Planner(self.compiler, progress, self.start, self._database if self.options.cache else None)

    def _checked_again(self, result: StoredResult) -> StoredResult | None:
        """A stored result, if it passes the quick checks with this build's weights."""
        with self.progress.stage("compile", "the stored sources"):
            (candidate,) = self.compiler.candidates([result.design])
        if isinstance(candidate, Candidate):
            with self.progress.stage("verify", "quickly, with these weights"):
                fresh = self.judge.verify(candidate, thorough=False)
            # The stored checks could accept, so the quick ones need only find no fault.
            if fresh.verdict in ("pass", "inconclusive"):
                report = result.report
                for check in report.checks:
                    check.reason = f"Stored: {check.reason}"
                passed = [check for check in fresh.checks if check.status == "pass"]
                report.checks += [check.model_copy(update={"id": f"again.{check.id}"}) for check in passed]
                report.stored = True
                return result
        self.progress.say("The stored build failed its checks, so the model is built afresh.")
        return None

    def _search(self) -> StoredResult:
        """Runs the graph, times its result and stores it."""
        start = BuildState()
        if not placement.has_room(self.capture.graph, self.device, placement.TWO_COPIES):
            # Another plan packs the weights another way, and would have to race beside the first.
            start.tried_choices = [choices for choices, _ in replans(self.compiler.plan(self.first_design))]
        self._warm_peers()
        # Only a search or a language model acts on the reference's kernels.
        is_wanted = self.options.profile or self.options.budget or self.options.llm
        if self.timed and is_wanted and not placement.is_deferred(self.capture):
            with self.progress.stage("profile the reference"), warnings.catch_warnings():
                warnings.filterwarnings("ignore", ".*Profiler clears events")
                start.reference_kernels = self.judge.profile_reference()
        if not self.options.resume:
            self.store.forget_progress()
        elif not self.store.checkpoint(self.options).exists():
            self.progress.say("There is no checkpoint for this model, so the build starts afresh.")
        state = self._run_loop(start)
        timing = self._time_against_peers(state)
        plan = self.compiler.plan(state.current)
        report = summarise(state, plan, timing)
        if report.verdict == "pass":
            remember(state, plan, self._database)
        result = StoredResult(design=state.current, report=report)
        # Whoever names a language model or a folder of kernels wants it asked, so that is never a cache hit.
        is_generated = self.options.llm is None and self.options.kernels is None
        if report.verdict == "pass" and (timing or not self.timed) and is_generated:
            self.store.keep(self.options, result)
        return result

    def _warm_peers(self) -> None:
        if self.timed:
            self.judge.warm_peers(self.options.extra_peers)

    def _run_loop(self, start: BuildState) -> BuildState:
        # LangGraph and the OpenAI client take seconds to import, which builds without them can spare.
        from stitch.agents import graph

        options, compiler, progress = self.options, self.compiler, self.progress
        planner, coder = self._planner(progress), Coder(compiler, progress)
        profiler = self._profile if options.profile else None
        verifier = Verifier(
            compiler, self.judge, progress, self.timed, options.budget, profiler, options.quick
        )
        checkpoint = self.store.checkpoint(options)
        roles = graph.Roles(planner, coder, verifier, kernels=options.kernels)
        if options.llm is None:
            return graph.run(roles, start, checkpoint, self._say_resumed)

        from stitch.agents.llm.session import model_roles, usage_summary

        with model_roles(options.llm, self.store.progress / EXCHANGES, planner, verifier) as models:
            state = graph.run(replace(roles, models=models), start, checkpoint, self._say_resumed)
            state.notes.append(usage_summary(models.panel.chat, state))
        return state

    def _write_reports(self, destination: Path, result: StoredResult) -> None:
        write.write_reports(destination, result.report, self.compiler.plan(result.design), result.design)
        if self.options.llm:
            shutil.copy(self.store.progress / EXCHANGES, destination)

    def _say_resumed(self, state: BuildState) -> None:
        self.progress.say(f"Resuming from the checkpoint, in round {max(len(state.rounds), 1)}.")

    def _profile(self, candidate: Candidate, dominant: list[str], meanwhile: Callable[[], None]) -> Profile:
        steps = [step.name for step in candidate.plan.steps]
        weights, inputs = self.capture.weights, self.capture.inputs
        return profile_call(
            candidate.library, candidate.manifest, weights, inputs, self.device, steps, dominant, meanwhile
        )

    def _time_against_peers(self, state: BuildState) -> Timing | None:
        if not self.timed or state.best is None or not (state.verification and state.verification.passed):
            return None
        candidate = self.compiler.candidate(state.best)
        try:
            if self.options.peers:
                with self.progress.stage("wait", "torch.compile is preparing the peer"):
                    self.judge.settle(self.options.extra_peers)
            with self.progress.stage("time against the peers" if self.options.peers else "time"):
                pace = QUICK if self.options.quick else FULL
                timing = self.judge.time_against_peers(candidate, self.options.extra_peers, pace)
            if verdict_of(timing.checks) != "inconclusive":
                return timing
            why = next(str(check) for check in timing.checks if check.status == "inconclusive")
        except CandidateError as error:
            raise CandidateError(
                f"The build verified, then failed while it was timed: {error.cause}",
                "Build with --budget 0 --no-cache to leave the tuned strategies out, and report this.",
            ) from None
        except HarnessError as error:
            why = f"{error.cause} {error.fix}"
        # The build is verified, and worth having without a time.
        state.notes.append(f"There is no time for the whole call. {why}")
        return None

    def _keep_for_debugging(self, result: StoredResult) -> Path:
        with keeping_failure() as (draft, place):
            self.compiler.write_sources(result.design, draft / SOURCES)
            result.report.notes.append(f"No build was written. Its sources and report are in {place}.")
            self._write_reports(draft, result)
        return place


def _sizes_to_check(captured: Capture, device: torch.device) -> list[dict[str, int]]:
    """The sizes for the capture's check, which adds the low ends: the example, and the largest that fit."""
    schedule = make_schedule(captured.graph, device.type, thorough=True, key="")
    by_size = sorted((case.sizes for case in schedule.cases), key=lambda sizes: math.prod(sizes.values()))
    return [schedule.main, *by_size[-1:]]


def _manifest(captured: Capture, arch: str, output: Path | None) -> Manifest:
    program, file = captured.program, None
    if program.path and output:
        relative = os.path.relpath(program.path.resolve(), output.expanduser().resolve())
        file = ProgramFile(path=relative, sha256=program.sha256)
    # The weights are in the folder, and the device is chosen by whoever loads it.
    options = program.options.model_dump(mode="json", exclude={"weights", "device"})
    keys = program.model.state_dict().keys()
    manifest = describe(captured.graph, captured.signature, arch, file, options, keys, Mode.of(program.model))
    # The compiler's, since a torch for the CPU has none, and the library needs that CUDA all the same.
    return manifest.model_copy(update={"cuda_version": ".".join(find_nvcc().version.split(".")[:2])})


def _name_of(program: Program) -> str:
    return program.path.name if program.path else type(program.model).__name__
