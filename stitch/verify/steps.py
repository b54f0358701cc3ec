"""Checks each step of a plan alone, on the reference's own activations, so that errors do not travel."""

import time
import weakref
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from stitch.errors import UsageError
from stitch.ir import ops
from stitch.ir.access import reach
from stitch.ir.symbolic.expr import evaluate, evaluate_shape
from stitch.reference import chunked
from stitch.runtime.weight_files import bytes_of
from stitch.schedule.plan import Plan, Step
from stitch.verify.client.handle import Handle
from stitch.verify.client.replies import read_findings, read_tensors
from stitch.verify.client.session import Session
from stitch.verify.guards import Stopped
from stitch.verify.inputs.probes import Probe, Prober, without_zeros
from stitch.verify.inputs.randomness import Randomness, rms
from stitch.verify.inputs.schedule import Case
from stitch.verify.inputs.weights import WeightSet
from stitch.verify.numerics.choices import given_choices
from stitch.verify.numerics.negative_controls import TENFOLD, miss_of_zeros
from stitch.verify.numerics.oracle import Expected, NamedTensors, Oracle
from stitch.verify.results import Trial
from stitch.verify.trials import on_meta

CAPTURED = "captured inputs"


class StepWalk:
    """One pass over a plan. `weak` lists the steps for which zeros would not have missed tenfold."""

    def __init__(self, plan: Plan, session: Session, handle: Handle, case: Case, random: Randomness) -> None:
        self.trials: list[Trial] = []
        self.weak: list[str] = []
        self._plan = plan
        self._session = session
        self._handle = handle
        self._case = case
        self._random = random
        self._packing = {step.name for step in plan.packing}
        # The values that the worker has from its last step.
        self._sent: Mapping[str, Tensor] = {}

    def run(self, sources: NamedTensors, probe: bool, weights: WeightSet | None = None) -> None:
        """Checks the steps in order, and raises Stopped at the first wrong one.

        Steps that share a source are probed once. `weights` is the set that `sources` has its weights from.
        """
        plan = self._plan
        needs = {
            name: reach(plan.graph, step.reads, lambda x: x not in plan.eliminated_concats)[1]
            for name, step in plan.by_name.items()
        }
        steps = _packing_late(plan, needs)
        last_reader = {name: step.name for step in steps for name in needs[step.name]}
        values = dict(sources)
        self._session.open(self._handle)
        self._session.drop_weights(self._handle)
        if weights and weights.is_streamed:
            self._session.stream(self._handle, weights)
        for step in steps:
            reads = {name: self._whole(name, values) for name in step.reads}
            probed = probe and self._plan.by_source[step.source] is step and step.name not in self._packing
            try:
                values |= self._check(step, reads, probed)
            except Stopped as stopped:
                stopped.check.step = step.name
                raise
            for name in needs[step.name]:
                if last_reader[name] == step.name:
                    values.pop(name, None)

    def _whole(self, name: str, values: NamedTensors) -> Tensor:
        node = self._plan.graph[name]
        if name not in self._plan.eliminated_concats or not isinstance(node.op, ops.Concat):
            return values[name]
        return torch.cat([self._whole(part, values) for part in node.inputs], node.op.dim)

    def _check(self, step: Step, reads: NamedTensors, probed: bool) -> dict[str, Tensor]:
        """Checks one step. Gives its reference results, which later steps read."""
        if step.name in self._plan.packers:
            # Its bytes have no reference. The step that reads them is judged with it, and packs them itself.
            return {name: torch.empty(0) for name in step.writes}
        started = time.monotonic()
        oracle = Oracle(self._plan.graph, step.nodes, {name: name for name in step.writes}, self._random)
        if (results := self._if_equal(step, oracle, reads)) is not None:
            self._record(step, CAPTURED, 0.0, None, started)
            return results
        captured = oracle.expect(reads, self._case.sizes)
        control = self._compare(step, oracle, captured, CAPTURED, "steps")
        if probed:
            prober = Prober(self._plan.graph, step, reads, self._random)
            probes = prober.probes(rms(captured.exact[step.writes[-1]].sample()))
            control = max(control, self._probe(step, oracle, captured, probes))
        if control < TENFOLD:
            control = max(control, self._probe(step, oracle, captured, without_zeros(reads, self._random)))
        if control < TENFOLD and step.reads:
            self.weak.append(step.name)
        return {name: captured.eager(name).whole() for name in step.writes}

    def _probe(self, step: Step, oracle: Oracle, captured: Expected, probes: Iterable[Probe]) -> float:
        """Runs the step on each probe. Gives the widest margin by which zeros would miss."""
        control = 0.0
        for name, changes in probes:
            try:
                expected = oracle.expect({**captured.values, **changes}, self._case.sizes)
            except UsageError:
                # PyTorch has no answer, as for the inverse of a singular matrix, or a divisor of zero.
                continue
            if expected.is_finite or not captured.is_finite:
                control = max(control, self._compare(step, oracle, expected, name, "probes"))
            del changes, expected
        return control

    def _if_equal(self, step: Step, oracle: Oracle, reads: NamedTensors) -> dict[str, Tensor] | None:
        """The results of a step that moves or packs values, if they equal PyTorch's and so meet its bound.

        That spares widening whole weights. Arithmetic that gives only zeros shows nothing.
        """
        moves = all(isinstance(self._plan.graph[name].op, ops.View | ops.Concat) for name in step.nodes)
        if not moves and step.name not in self._packing:
            return None
        own = {name: x.whole() for name, x in oracle.in_own_types(reads, self._case.sizes).items()}
        if not moves and not all(bool(bytes_of(x).any()) for x in own.values()):
            return None
        got = self._run(step, reads, own, keeps=step.name in self._packing)
        if not all(torch.equal(got[name], own[name]) for name in own):
            return None
        if step.name in self._packing:
            self._sent = weakref.WeakValueDictionary(own)
        return own

    def _compare(self, step: Step, oracle: Oracle, expected: Expected, draw: str, guard: str) -> float:
        """Runs the step on the values of `expected`. Gives the margin by which zeros would miss."""
        started = time.monotonic()
        like = {name: expected.eager(name).on_meta() for name in step.writes}
        got = self._run(step, expected.values, like)
        judgement = oracle.judge([(given_choices(oracle, expected, got, {}, draw), got)])
        margin = judgement.finding.margin
        if judgement.finding.fails:
            gist = f"{judgement.label} is wrong on {draw}"
            raise Stopped(judgement.finding.as_failure(guard, gist, self._case))
        misses = [
            miss_of_zeros(exact, judgement.tolerances.get(name))
            for name, exact in expected.exact.items()
            if exact.numel()
        ]
        control = min(max(misses, default=TENFOLD), 1e30)
        self._record(step, draw, margin, control, started)
        return control

    def _record(self, step: Step, draw: str, margin: float, control: float | None, started: float) -> None:
        self.trials.append(
            Trial(
                draw=draw,
                weights=self._case.weights,
                sizes=self._case.sizes,
                step=step.name,
                margin=margin,
                control=control,
                seconds=time.monotonic() - started,
            )
        )

    def _run(
        self, step: Step, reads: NamedTensors, like: Mapping[str, Tensor], keeps: bool = False
    ) -> dict[str, Tensor]:
        """Gives the candidate's results. If the worker `keeps` them, the next step can read them there."""
        if packer := self._plan.by_name.get(step.packer):
            packed = {name: on_meta(self._plan.graph[name], {}) for name in packer.writes}
            reads = {**reads, **self._run(packer, {name: reads[name] for name in packer.reads}, packed)}
        changed = {name: x for name, x in reads.items() if self._sent.get(name) is not x}
        self._sent = weakref.WeakValueDictionary(reads)
        sizes = self._case.sizes
        with self._session.making_room(self._handle, chunked.has_huge(self._plan.graph, sizes, step.nodes)):
            reply = self._session.ask(
                self._handle,
                "run_step",
                sum(x.nbytes for x in like.values()),
                step=step.name,
                sizes=sizes,
                reads=[_placed(self._plan, name, sizes) for name in step.reads],
                writes=[_placed(self._plan, name, sizes) for name in step.writes],
                changed=self._session.by_reference(changed),
                keeps=keeps,
            )
            read_findings(reply, str(self._case))
        return read_tensors(reply, like)


class BlindWalk(StepWalk):
    """For a sanitizer: each step runs on the earlier ones' own results, and no number is judged.

    Steps of the `spared` sources do not run, and made-up values stand in for their results.
    """

    spared: Collection[str] = ()

    def _check(self, step: Step, reads: NamedTensors, probed: bool) -> dict[str, Tensor]:
        self._sent = {}
        like = {name: on_meta(self._plan.graph[name], self._case.sizes) for name in step.writes}
        if step.source not in self.spared:
            return self._run(step, reads, like)
        return {name: self._random.uniform(x.shape, torch.float32).to(x.dtype) for name, x in like.items()}


def _packing_late(plan: Plan, needs: Mapping[str, Iterable[str]]) -> list[Step]:
    """Every step, each of `plan.packing` just before its first reader, so that few packed weights are held.

    `needs` has the values that each step reads.
    """
    packers = {name: step for step in plan.packing for name in step.writes}
    order: dict[str, Step] = {}

    def add(step: Step) -> None:
        if step.name not in order:
            for name in needs[step.name]:
                if name in packers:
                    add(packers[name])
            order[step.name] = step

    for step in (*plan.steps, *plan.packing):
        add(step)
    return list(order.values())


def _placed(plan: Plan, name: str, sizes: Mapping[str, int]) -> dict[str, Any]:
    """Describes a step's buffer to the worker."""
    node, buffer = plan.graph[name], plan.buffers[name]
    return {
        "name": name,
        "dtype": node.dtype.value,
        "shape": evaluate_shape(node.shape, sizes),
        "strides": evaluate_shape(buffer.strides, sizes),
        "offset": evaluate(buffer.offset, sizes),
        # Probes change reads one by one, so the parts of a concatenation must not overlap here.
        "storage": name if buffer.storage in plan.eliminated_concats else buffer.storage,
        "nbytes": evaluate(plan.storages[buffer.storage].nbytes, sizes),
    }
