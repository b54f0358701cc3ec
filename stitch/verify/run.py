"""One verification of one candidate: its trials, steps and controls, and the checks that they add up to."""

import math
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import groupby

import torch

from stitch.ir.signature import bind_sizes
from stitch.reference import chunked
from stitch.schedule.plan import Plan
from stitch.verify import guards, structure
from stitch.verify.candidates import AnyCandidate
from stitch.verify.client.replies import read_findings
from stitch.verify.client.session import Session
from stitch.verify.exact.contrasts import Contrasts, sizes_for_contrasts
from stitch.verify.exact.independence import check_independence
from stitch.verify.exact.routing import check_routing
from stitch.verify.exact.storage import check_storage
from stitch.verify.guards import Stopped
from stitch.verify.inputs.randomness import Randomness, rms
from stitch.verify.inputs.schedule import LIMITS, Case, Schedule, Sizes
from stitch.verify.inputs.weights import WeightSet, WeightSets
from stitch.verify.integrity import own_work
from stitch.verify.numerics.tails import check_tails
from stitch.verify.reference import Reference
from stitch.verify.results import Check, Trial
from stitch.verify.steps import CAPTURED, StepWalk
from stitch.verify.trials import TrialCall, Trials

# Passes may fold constants in float32.
SAME_GRAPH_TOLERANCE = 1e-5
BURSTS, LONGEST_BURST = 3, 40


class VerificationRun:
    """The state of one `Judge.verify`. A candidate with no plan has no steps to check."""

    def __init__(
        self,
        reference: Reference,
        session: Session,
        candidate: AnyCandidate,
        weight_sets: WeightSets,
        random: Randomness,
    ) -> None:
        self.trials = Trials(reference, session, candidate.handle, random, candidate.plan)
        self.seconds: dict[str, float] = defaultdict(float)
        self._reference = reference
        self._session = session
        self._handle = candidate.handle
        self._plan = candidate.plan
        self._weight_sets = weight_sets
        self._random = random
        self._walks: list[StepWalk] = []
        self._for_steps: TrialCall | None = None

    @property
    def records(self) -> list[Trial]:
        return [*self.trials.records, *(trial for walk in self._walks for trial in walk.trials)]

    def checks(self, schedule: Schedule, thorough: bool, locates_crashes: bool = True) -> list[Check]:
        """Runs the trials, the contrasts, and the steps or a module's own work, up to the first failure."""
        if not schedule.cases:
            operations = structure.work(self._reference.graph, schedule.main)
            return [
                guards.undecided("sizes", f"a call takes {operations:.1e} operations: too many for a CPU")
            ]
        try:
            weights = self._run_trials(schedule, thorough)
        except Stopped as stopped:
            return self._locate(stopped) if locates_crashes or self._session.is_alive else [stopped.check]
        checks = [*map(guards.passed, ("runs", "structure", "bounds", "inputs")), self._numbers()]
        try:
            for check in self._check_dependence(weights, schedule) if thorough else ():
                checks.append(check)
            del weights
            checks += self._check_steps(thorough) if self._plan else self._check_work()
        except Stopped as stopped:
            return [*(check for check in checks if check.id != stopped.check.id), stopped.check]
        if thorough and {case.draw for case in schedule.cases} <= {"given", "signed", "fresh"}:
            checks.append(guards.not_run("hard-draws", "a call is too much work for this device"))
        return [*checks, self._controls(), *([self._sizes(schedule)] if thorough else [])]

    @contextmanager
    def stage(self, name: str) -> Iterator[None]:
        started = time.monotonic()
        try:
            yield
        finally:
            self.seconds[name] += time.monotonic() - started

    def _run_trials(self, schedule: Schedule, thorough: bool) -> WeightSet:
        """Runs the schedule's cases. Gives the weights that the candidate is left with."""
        with self.stage("worker"):
            self._session.open(self._handle)
        weights = None
        for name, cases in groupby(schedule.cases, lambda case: case.weights):
            # The set before goes first, so that at most one random set is alive.
            if weights and weights.is_streamed:
                self._session.drop_weights(self._handle)
            weights = None
            self.trials.latest = self.trials.latest and self.trials.latest.without(self._weight_sets.large)
            with self.stage("weights"):
                weights = self._weight_sets.get(name, schedule.main)
                # A trial loads them too, but after its references, which can use what the judge has cached.
                if weights.is_streamed and name == "given":
                    # Their results would otherwise pin blocks that the capture's check has left.
                    torch.cuda.empty_cache()
                else:
                    self._session.use_weights(self._handle, weights)
            with self.stage("trials"):
                for case in cases:
                    self.trials.run(case, weights)
                    self._keep_for_steps(case)
                if name == "given" and thorough:
                    self._run_test_cases(weights)
        assert weights is not None
        if thorough:
            with self.stage("trials"):
                self._run_bursts(Case("fresh", weights.name, schedule.main), weights)
        return weights

    def _check_dependence(self, weights: WeightSet, schedule: Schedule) -> Iterator[Check]:
        """Calls on chosen weights and inputs, which show what the bound is too wide for on drawn ones."""
        graph = self._reference.graph
        sizes = sizes_for_contrasts(graph, schedule.main)
        routing = ["routing"] if self.trials.has_unread_choices else []
        if sizes is None:
            reason = "a call's tensors are too large"
            yield from (guards.not_run(x, reason) for x in ("storage", "independence", *routing))
            return
        drawn = self._weight_sets.drawn
        contrasts = Contrasts(self.trials, weights, drawn, sizes)
        with self.stage("storage"):
            yield check_storage(contrasts, is_build=self._plan is not None)
        with self.stage("independence"):
            yield check_independence(contrasts)
        if routing:
            with self.stage("routing"):
                yield check_routing(contrasts)
        if self._plan is None and structure.has_narrow_floats(graph):
            with self.stage("probes"):
                yield from filter(None, [check_tails(contrasts)])
        contrasts.restore()

    def _keep_for_steps(self, case: Case) -> None:
        """Keeps the call that the steps are checked on: signed inputs and He-scaled weights, if any."""
        latest, large = self.trials.latest, self._weight_sets.large
        if self._plan and latest and (case.draw, case.weights) == ("signed", "he-scaled"):
            self._for_steps = latest.without(large).with_huge_on(torch.device("cpu"))
        elif latest and not self._for_steps:
            self._for_steps = latest.without(large)

    def _completed(self, call: TrialCall) -> tuple[TrialCall, WeightSet | None]:
        """`call` with its large weights, and their set if they had to be drawn again."""
        if all(name in call.sources for name in self._weight_sets.large):
            return call, None
        weights = self._weight_sets.get(call.case.weights, call.case.sizes)
        return TrialCall(call.case, {**weights.values, **call.sources}), weights

    def _run_bursts(self, case: Case, weights: WeightSet) -> None:
        """Calls as the stopwatch makes them: unwatched, and in a run of a length that cannot be guessed."""
        graph = self._reference.graph
        if graph.draws:
            return
        affordable = LIMITS[self._session.device.type].usual // max(structure.work(graph, case.sizes), 1)
        longest = 0 if graph.mutations else int(min(affordable, LONGEST_BURST))
        for _ in range(BURSTS if longest > 1 else 1):
            self.trials.run(case, weights, burst=self._random.integer(longest // 2, longest))

    def _check_work(self) -> list[Check]:
        assert self.trials.latest is not None
        with self.stage("own work"):
            arguments = self.trials.arguments(self.trials.latest.sources)
            reply = self._session.ask(self._handle, "inspect_work", **arguments)
        read_findings(reply, "on repeated calls")
        return own_work.judge_work(reply, self._reference.graph, self._session.device.type == "cuda")

    def _run_test_cases(self, weights: WeightSet) -> None:
        graph, program, device = self._reference.graph, self._reference.program, self._session.device
        for args, kwargs in program.test_cases if program else ():
            tensors = [x.to(device) for x in self._reference.signature.flatten(args, kwargs)]
            sizes = bind_sizes(graph, tensors)
            if structure.work(graph, sizes) <= LIMITS[device.type].few:
                inputs = {node.name: x for node, x in zip(graph.inputs, tensors, strict=True)}
                self.trials.run(Case("given", "given", sizes), weights, inputs)

    def _locate(self, stopped: Stopped) -> list[Check]:
        """The failed check and, for a build, that of the first step that is wrong on the same call."""
        call = self.trials.latest
        if self._plan is None or stopped.hung or stopped.check.status != "fail":
            return [stopped.check]
        if call is None:
            # The library failed while it packed the given weights.
            sizes = self._reference.graph.example_sizes
            weights = self._weight_sets.get("given", sizes).values
            call, self._plan = (
                TrialCall(Case("given", "given", sizes), weights),
                self._plan.replace(steps=(), waits={}),
            )
        try:
            self._walk(self._plan, *self._completed(call), probe=False)
        except Stopped as wrong_step:
            stopped.check.step = wrong_step.check.step
            return [stopped.check, *([wrong_step.check] if wrong_step.check.id != stopped.check.id else [])]
        return [stopped.check]

    def _walk(self, plan: Plan, call: TrialCall, weights: WeightSet | None, probe: bool) -> StepWalk:
        self._walks.append(StepWalk(plan, self._session, self._handle, call.case, self._random))
        with self.stage("steps"):
            self._walks[-1].run(call.sources, probe, weights)
        return self._walks[-1]

    def _check_steps(self, thorough: bool) -> list[Check]:
        if self._plan is None or self._for_steps is None or not (thorough or self.trials.controls.weak):
            return []
        self.trials.latest = None
        self._session.drop_weights(self._handle)
        call, weights = self._completed(self._for_steps)
        self._for_steps = call.with_huge_on(self._session.device)
        del call
        trials = self._walk(self._plan, self._for_steps, weights, probe=thorough).trials
        captured = [trial for trial in trials if trial.draw == CAPTURED]
        probes = [trial for trial in trials if trial.draw != CAPTURED]
        checks = [guards.passed("steps", f"{len(captured)} steps", _worst(captured))]
        return checks + ([guards.passed("probes", f"{len(probes)} probes", _worst(probes))] if probes else [])

    def _numbers(self) -> Check:
        judged = [trial for trial in self.trials.records if not trial.dropped]
        dropped = len(self.trials.records) - len(judged)
        if self._reference.graph.weights and all(trial.weights == "given" for trial in judged):
            return guards.undecided("numbers", "the reference is undefined for every set of random weights")
        detail = f"{len(judged)} draws" + (
            f", and {dropped} that the reference has no answer for" if dropped else ""
        )
        if any(chunked.has_huge(self._reference.graph, trial.sizes) for trial in judged):
            detail += "; float64 ran in chunks, over every element"
        return guards.passed("numbers", detail, _worst(judged))

    def _controls(self) -> Check:
        """Whether a wrong answer would have failed: of the whole model, or else of every step."""
        controls = self.trials.controls
        if not controls.weak:
            return guards.passed("controls", controls.describe())
        if not self._walks:
            return guards.undecided("controls", controls.describe())
        if weak := self._walks[-1].weak:
            return guards.undecided("controls", f"{controls.describe()}; zeros pass in step {weak[0]} too")
        if not self._plan_matches_capture():
            return guards.failed("steps", "the plan's graph does not compute what the model does")
        return guards.passed(
            "controls", f"only for the steps, on which acceptance rests ({controls.describe()})"
        )

    def _plan_matches_capture(self) -> bool:
        """Whether the plan's graph is the model's in float64, which steps alone cannot show."""
        assert self._plan is not None and self._for_steps is not None
        sources, sizes = self._for_steps.sources, self._for_steps.case.sizes
        results = []
        for graph in (self._reference.graph, structure.with_weights_late(self._plan.graph)):
            values = chunked.run(graph, sources, sizes, exact=True)
            names = (*graph.outputs, *(graph.mutations[source] for source in sorted(graph.mutations)))
            results.append([values[name] for name in names])
        return all(_nearly_equal(*pair) for pair in zip(*results, strict=True))

    def _sizes(self, schedule: Schedule) -> Check:
        unfit = [
            trial.sizes for trial in self.trials.records if trial.dropped and trial.sizes != schedule.main
        ]
        ran = [trial.sizes for trial in self.trials.records if not trial.dropped]
        missing = [sizes for sizes in (*schedule.left_out, *unfit) if sizes not in ran]
        if missing:
            return guards.not_run(
                "sizes", f"ran {_listed(ran)}; too much for this device: {_listed(missing)}"
            )
        return guards.passed("sizes", _listed(ran))


def _worst(trials: Sequence[Trial]) -> float | None:
    return max((trial.margin for trial in trials if trial.margin is not None), default=None)


def _nearly_equal(left: chunked.Result, right: chunked.Result) -> bool:
    if left.shape != right.shape:
        return False
    error = size = 0.0
    for pair in zip(left.pieces(), right.pieces(), strict=True):
        ours, theirs = (x.to(left.device).double().nan_to_num(0, 0, 0) for x in pair)
        error, size = math.hypot(error, rms(ours - theirs)), math.hypot(size, rms(ours))
    return error <= SAME_GRAPH_TOLERANCE * size


def _listed(all_sizes: Sequence[Sizes]) -> str:
    distinct = sorted({tuple(sizes.items()) for sizes in all_sizes})
    return ", ".join(" ".join(f"{name}={size}" for name, size in sizes) for sizes in distinct)
