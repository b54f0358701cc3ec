"""Holds calls until their tiny results are judged together, without the bulk of all but the last."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace

from torch import Tensor

from stitch.ir.graph import Graph
from stitch.ir.symbolic.expr import evaluate
from stitch.reference import chunked
from stitch.reference.chunked import Result
from stitch.verify.numerics.oracle import Judgement, NamedTensors, ObservedCall, Oracle, is_pooled


class Pool:
    """Calls that are judged together.

    Where a call takes much memory, its large results are judged before the next call comes.
    """

    def __init__(self, oracle: Oracle) -> None:
        self.calls: list[ObservedCall] = []
        self._oracle = oracle
        self._of_large_results: list[Judgement] = []
        self._has_huge = False

    def add(self, call: ObservedCall) -> None:
        self.make_room()
        self.calls.append(call)
        self._has_huge = call[0].is_recomputed

    def make_room(self) -> None:
        """Judges the large results of the last call, if it takes much memory, and lets go of them."""
        if len(self._of_large_results) == len(self.calls):
            return
        bulky, graph = self.calls[-1], self._oracle.graph
        sizes = bulky[0].sizes
        if elements_of_call(graph, sizes) <= chunked.HUGE and not chunked.are_bulky(
            graph, graph.results, sizes
        ):
            return
        of_tiny, of_large = self._split()
        judgement = _judged(of_large, bulky)
        expected, got = _lightened(_part(bulky, of_tiny), of_tiny)
        if not of_tiny.results and not judgement.finding.fails:
            # Only more samples, or the search for a wrong step, would read the state that it began with.
            expected = replace(expected, values={})
        self.calls[-1] = (expected, got)
        self._of_large_results.append(replace(judgement, call=expected, tolerances={}))

    def judge(self) -> Judgement:
        """The worst result, as `Oracle.judge` would give it for all the calls."""
        if not self._of_large_results:
            is_alone = len(self.calls) == 1
            return _judged(self._oracle, self.calls[0]) if is_alone else self._oracle.judge(self.calls)
        of_tiny, of_large = self._split()
        tiny = of_tiny.judge([_part(call, of_tiny) for call in self.calls], self._has_huge)
        if len(self._of_large_results) == len(self.calls):
            return max(tiny, *self._of_large_results, key=lambda judgement: judgement.finding.margin)
        large = _judged(of_large, self.calls[-1])
        worst = max(tiny, *self._of_large_results, large, key=lambda judgement: judgement.finding.margin)
        return replace(worst, tolerances=tiny.tolerances | large.tolerances)

    def _split(self) -> tuple[Oracle, Oracle]:
        """Oracles for the results that are pooled, and for the others."""
        oracle, exact = self._oracle, self.calls[-1][0].exact
        tiny = {
            label: name for label, name in oracle.results.items() if name in exact and is_pooled(exact[name])
        }
        large = {label: name for label, name in oracle.results.items() if label not in tiny}
        return replace(oracle, results=tiny), replace(oracle, results=large)


@dataclass(frozen=True, eq=False)
class _Redrawn(Mapping[str, Tensor]):
    """A call's sources. Those that are not `kept` are drawn again whenever they are read."""

    names: tuple[str, ...]
    kept: NamedTensors
    redraw: Callable[[], NamedTensors]

    def __getitem__(self, name: str) -> Tensor:
        return self.kept[name] if name in self.kept else self.redraw()[name]

    def __contains__(self, name: object) -> bool:
        return name in self.names

    def __iter__(self) -> Iterator[str]:
        return iter(self.names)

    def __len__(self) -> int:
        return len(self.names)


def elements_of_call(graph: Graph, sizes: Mapping[str, int]) -> int:
    """The elements in a call's inputs, random draws and results."""
    held = (*graph.inputs, *graph.draws, *map(graph.__getitem__, graph.results))
    return sum(evaluate(node.type.numel, sizes) for node in held)


def _judged(oracle: Oracle, call: ObservedCall) -> Judgement:
    """The judgement of one call. Of bulky results, only those that need more samples get them.

    No sample can narrow a bound, so a result that is within its first one has passed.
    """
    expected, got = call = _part(call, oracle)
    if expected.is_recomputed or not chunked.are_bulky(oracle.graph, expected.exact, expected.sizes):
        return oracle.judge([call])
    first = oracle.judge([call], beside_huge=True)  # which takes no more samples
    if not first.finding.fails:
        return first
    passed = {label: x.judge(got[label]) for label, x in first.tolerances.items()}
    passed = {label: finding for label, finding in passed.items() if not finding.fails}
    doubted = replace(oracle, results={x: name for x, name in oracle.results.items() if x not in passed})
    again = doubted.judge([_part(call, doubted)])
    others = (replace(first, label=label, finding=finding) for label, finding in passed.items())
    worst = max([again, *others], key=lambda judgement: judgement.finding.margin)
    return replace(worst, tolerances=first.tolerances | again.tolerances)


def _part(call: ObservedCall, oracle: Oracle) -> ObservedCall:
    """`call` with only the results of `oracle`."""
    expected, got = call
    exact = {name: expected.exact[name] for name in oracle.results.values()}
    samples = {name: expected.samples[name] for name in exact}
    return replace(expected, exact=exact, samples=samples), {label: got[label] for label in oracle.results}


def _lightened(call: ObservedCall, oracle: Oracle) -> ObservedCall:
    """`call` without its inputs, and with copies of its references, which may be views of huge tensors."""
    expected, got = call
    exact = {name: Result.of(x.whole().clone()) for name, x in expected.exact.items()}
    samples = {
        name: [replace(x, values=Result.of(x.values.whole().clone())) for x in results]
        for name, results in expected.samples.items()
    }
    values = expected.values
    if expected.redraw:
        drawn = {node.name for node in (*oracle.graph.inputs, *oracle.graph.draws)}
        kept = {name: x for name, x in values.items() if name not in drawn}
        values = _Redrawn(tuple(values), kept, expected.redraw)
    return replace(expected, values=values, exact=exact, samples=samples), got
