"""Calls a whole candidate on one draw after another, and compares each call with the references."""

import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from stitch.errors import ProgramError, StitchError, UsageError
from stitch.frontend.capture import key_of
from stitch.ir import ops
from stitch.ir.graph import Graph, Node
from stitch.ir.symbolic.expr import evaluate_shape
from stitch.reference import chunked
from stitch.runtime.deferred import release
from stitch.schedule.plan import Plan
from stitch.verify import structure
from stitch.verify.client.choices import kept_choices, read_choices
from stitch.verify.client.handle import Handle
from stitch.verify.client.replies import read_findings, read_tensors
from stitch.verify.client.session import Session
from stitch.verify.guards import Stopped
from stitch.verify.inputs.draws import Caution, InputDraws
from stitch.verify.inputs.randomness import Randomness
from stitch.verify.inputs.schedule import Case, Sizes
from stitch.verify.inputs.weights import WeightSet
from stitch.verify.numerics.choices import given_choices
from stitch.verify.numerics.negative_controls import NegativeControls
from stitch.verify.numerics.oracle import Expected, NamedTensors, ObservedCall, Oracle, calls_to_pool
from stitch.verify.numerics.pooling import Pool
from stitch.verify.numerics.small_results import on_host
from stitch.verify.reference import Reference
from stitch.verify.results import Trial

CONSECUTIVE_CALLS = 3


class Undefined(Exception):
    """The reference has no answer for a draw."""


@dataclass(frozen=True)
class TrialCall:
    """One call that a candidate was given: its case, and its weights, inputs and draws."""

    case: Case
    sources: NamedTensors

    def without(self, names: Collection[str]) -> "TrialCall":
        return TrialCall(self.case, {name: self.sources[name] for name in self.sources if name not in names})

    def with_huge_on(self, device: torch.device) -> "TrialCall":
        moved = {name: x.to(device) for name, x in self.sources.items() if x.numel() > chunked.HUGE}
        return TrialCall(self.case, {**self.sources, **moved})


class Trials:
    """Runs and records the trials of one candidate.

    `latest` is the last call that the candidate was given, and so the one that failed, if any did. A build
    has a `plan`, which says where to find its discrete choices.
    """

    def __init__(
        self,
        reference: Reference,
        session: Session,
        handle: Handle,
        random: Randomness,
        plan: Plan | None = None,
    ) -> None:
        graph = self._graph = reference.graph
        results = {f"output {position}": name for position, name in enumerate(graph.outputs)}
        self._updates = {f"the updated {source}": source for source in graph.mutations}
        results |= {label: graph.mutations[source] for label, source in self._updates.items()}
        self.oracle = Oracle(
            graph, structure.computed_nodes(graph), results, random, reference.run_eager, session.lock
        )
        self.draws = InputDraws(graph, [x.to(session.device) for x in reference.inputs], random)
        self.controls = NegativeControls(self.oracle)
        self.records: list[Trial] = []
        self.latest: TrialCall | None = None
        self.reference = reference
        self.session = session
        self.handle = handle
        self._plan, self._kept_choices = plan, kept_choices(graph, plan)
        self._special_values_are_normal = False
        self._divisors = structure.integer_divisors(graph)

    def run(
        self, case: Case, weights: WeightSet, inputs: NamedTensors | None = None, burst: int | None = None
    ) -> None:
        """Runs one trial, and raises Stopped if the candidate fails it.

        `inputs` replace the first draw. With `burst`, the call follows so many unwatched ones.
        """
        started = time.monotonic()
        draw = case.draw if burst is None else f"{case.draw}, unwatched after {burst} calls"
        record = Trial(draw=draw, weights=case.weights, sizes=case.sizes)
        try:
            record.margin, record.control = self._judge(case, self._calls(case, weights, inputs, burst))
        except Undefined as undefined:
            record.dropped = str(undefined)
        except torch.OutOfMemoryError:
            if case.sizes == self._graph.example_sizes:
                raise
            record.dropped = "the reference does not fit in the GPU's memory"
        record.seconds = time.monotonic() - started
        self.records.append(record)

    def expect(
        self, case: Case, weights: WeightSet, state: NamedTensors, inputs: NamedTensors | None = None
    ) -> Expected:
        """Draws inputs for `case`, and computes their references. Raises Undefined if there are none.

        A draw that leaves the model's domain is tried again within the example's own range of values.
        """
        before = self.draws.twin()
        sources = {**weights.values, **state, **_drawn(self.draws, case, inputs)}
        is_given = case.draw == "given" and case.sizes == self._graph.example_sizes
        try:
            if not is_given and self.divides_by_zero(sources, case.sizes):
                raise UsageError("An integer is divided by zero.")
            # The references have to wait for a build's choices.
            expected = (self.oracle.outline if self._reads_choices(case.sizes) else self.oracle.expect)(
                sources, case.sizes
            )
            release(sources.values())
        except StitchError as error:
            if is_given:
                raise ProgramError(f"The model fails on its own inputs: {error.cause}") from None
            caution = self.draws.caution
            if inputs is not None or caution == (max(Caution) if self._divisors else Caution.OWN_RANGE):
                raise Undefined(error.cause) from None
            self.draws.caution = Caution(caution + 1)
            try:
                return self.expect(case, weights, state)
            except Undefined:
                # The integers were not at fault, so later draws need not hold them back.
                self.draws.caution = caution
                raise
        if is_given and self.divides_by_zero(sources, case.sizes):
            # Only a GPU gets here, where PyTorch does not object, and the model may well discard the result.
            self._divisors = []
        if case.draw == "given":
            self._special_values_are_normal |= not expected.is_finite
        elif not self._special_values_are_normal and not expected.is_finite:
            if case.draw == "signed" and self.draws.signed and inputs is None:
                self.draws.signed = False
                return self.expect(case, weights, state)
            raise Undefined("the reference is not finite")
        return replace(expected, redraw=lambda: _drawn(before.twin(), case, inputs))

    def divides_by_zero(self, sources: NamedTensors, sizes: Mapping[str, int]) -> bool:
        """Whether the model divides an integer by zero. A GPU does not tell, and gives any result."""
        nodes = self.oracle.nodes
        values = (chunked.run_nodes(self._graph, nodes, sources, [x], sizes)[x] for x in self._divisors)
        return any(not bool(divisor.whole().all()) for divisor in values)

    def arguments(self, sources: NamedTensors) -> dict[str, Any]:
        """A call as the worker takes it."""
        graph = self._graph
        return {
            "inputs": [sources[node.name] for node in graph.inputs],
            "draws": [sources[node.name] for node in graph.draws],
            "updates": [_address(graph[source]) for source in graph.mutations],
        }

    def call(self, method: str, expected: Expected, where: str, **arguments: Any) -> tuple[ObservedCall, Any]:
        """Calls the worker's `method` on the values of `expected`. Gives what to judge, and the reply."""
        like = {label: expected.eager(name).on_meta() for label, name in self.oracle.results.items()}
        got, reply = self._ask(method, expected.values, expected.sizes, like, where, **arguments)
        return self.observed(expected, got, where), reply

    def observed(self, expected: Expected, got: NamedTensors, where: str) -> ObservedCall:
        """The candidate's last call, with the references for the discrete choices that it made."""
        made = {}
        if self._plan and self._reads_choices(expected.sizes):
            made = read_choices(self.session, self.handle, self._plan, self._kept_choices, expected.sizes)
        expected = given_choices(self.oracle, expected, got, made, where)
        release(expected.values.values() if made else ())
        return expected, got

    @property
    def has_unread_choices(self) -> bool:
        return len(self._kept_choices) < len(self.oracle.choices)

    def _reads_choices(self, sizes: Mapping[str, int]) -> bool:
        shapes = (evaluate_shape(self._graph[name].shape, sizes) for name in self._kept_choices)
        return bool(self._kept_choices) and all(map(all, shapes))

    def results_on(self, sources: NamedTensors, sizes: Sizes, where: str) -> NamedTensors:
        """The candidate's results by label, with the weights that it has."""
        like = {label: on_meta(self._graph[name], sizes) for label, name in self.oracle.results.items()}
        return self._ask("call", sources, sizes, like, where, moved=False)[0]

    def _ask(
        self,
        method: str,
        sources: NamedTensors,
        sizes: Mapping[str, int],
        like: Mapping[str, Tensor],
        where: str,
        **arguments: Any,
    ) -> tuple[NamedTensors, Any]:
        graph = self._graph
        with self.session.making_room(self.handle, chunked.has_huge(graph, sizes)):
            reply = self.session.ask(
                self.handle,
                method,
                4 * sum(x.nbytes for x in like.values()),
                outputs=[
                    _layout(graph, position, x)
                    for position, x in zip(range(len(graph.outputs)), like.values(), strict=False)
                ],
                **self.arguments(sources),
                **arguments,
            )
            read_findings(reply, where)
        return read_tensors(reply, like), reply

    def _calls(self, case: Case, weights: WeightSet, inputs: NamedTensors | None, burst: int | None) -> Pool:
        """Makes the calls of one trial. Each starts from the state that the candidate left."""
        states = {label: name for label, name in self._updates.items() if name in weights.values}
        expected = self.expect(case, weights, {}, inputs)
        self.session.use_weights(self.handle, weights)
        consecutive = CONSECUTIVE_CALLS if states and case.draw in ("given", "signed") else 1
        count = max(calls_to_pool(expected), consecutive)
        later = Case("fresh" if case.draw == "given" else case.draw, case.weights, case.sizes)
        pool = Pool(self.oracle)
        while True:
            # Most calls come at the addresses of the one before, and every third at new ones.
            moved = (len(self.records) + len(pool.calls)) % 3 == 2
            self.latest = TrialCall(case, expected.values)
            (expected, got), _ = self.call("call", expected, str(case), moved=moved, burst=burst)
            pool.add(on_host((expected, got), self.oracle.results))
            if len(pool.calls) == count:
                return pool
            state = {name: got[label] for label, name in states.items()}
            del expected, got
            pool.make_room()
            try:
                expected = self.expect(later, weights, state)
            except Undefined:
                return pool

    def _judge(self, case: Case, pool: Pool) -> tuple[float, float | None]:
        judgement = pool.judge()
        margin = judgement.finding.margin
        if judgement.finding.fails:
            self.latest = TrialCall(case, judgement.call.values)
            raise Stopped(judgement.finding.as_failure("numbers", f"{judgement.label} is wrong", case))
        setting = (case.weights, tuple(case.sizes.items()))
        last = pool.calls[-1][0]
        is_whole = last.exact.keys() >= set(self.oracle.results.values())
        control = self.controls.observe(setting, last, judgement.tolerances) if is_whole else None
        return margin, None if control is None else min(control, 1e30)


def on_meta(node: Node, sizes: Mapping[str, int]) -> Tensor:
    """A tensor of the node's shape and type, with no memory."""
    return torch.empty(evaluate_shape(node.shape, sizes), dtype=node.dtype.as_torch, device="meta")


def _drawn(draws: InputDraws, case: Case, inputs: NamedTensors | None) -> NamedTensors:
    return {**(draws.draw(case.draw, case.sizes) if inputs is None else inputs), **draws.hidden(case.sizes)}


def _layout(graph: Graph, position: int, output: Tensor) -> dict[str, Any]:
    """Describes an output to the worker.

    It may share memory if the model's is a view of a source, of an update or of another output.
    """
    others = (*graph.outputs[:position], *graph.mutations.values())
    base = structure.behind_views(graph, graph.outputs[position])
    may_alias = isinstance(base.op, ops.Source) or base in [structure.behind_views(graph, x) for x in others]
    return {
        "shape": list(output.shape),
        "dtype": str(output.dtype).removeprefix("torch."),
        "may_alias": may_alias,
    }


def _address(source: Node) -> int | str:
    """An input's position, or a weight's key."""
    return source.op.position if isinstance(source.op, ops.Input) else key_of(source)
