"""References past a discrete choice, such as a router's top-k.

A near tie may fall either way, and all that follows differs with it. So the references take the candidate's
choices as given, once each is shown to be as good as float64's, within the error of honest arithmetic.

A build's choices are read from its arena. Others are found from the results, by trying the near ties.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from stitch.ir import ops
from stitch.ir.access import ancestors
from stitch.ir.graph import Graph, Node
from stitch.ir.symbolic.expr import evaluate_shape
from stitch.reference import interpreter
from stitch.reference.last_of_equals import ranked_dims
from stitch.verify import guards
from stitch.verify.guards import Stopped
from stitch.verify.numerics.oracle import Expected, NamedTensors, Oracle
from stitch.verify.numerics.tolerance import Finding

# How many of its largest sampled errors a score may be off by, as in the numeric rule.
PEAK_FACTOR = 5
# The float64 passes of one search.
MOST_TRIES = 64


def given_choices(
    oracle: Oracle, expected: Expected, got: NamedTensors, made: NamedTensors, where: str
) -> Expected:
    """The references for the choices behind the results `got`, of which those in `made` are known.

    Raises Stopped if one of those is wrong.
    """
    if made:
        expected = _with_choices(oracle, expected, made, where)
    unknown = _unknown_choices(oracle, expected)
    if not unknown or expected.is_recomputed:
        return expected

    def passes(references: Expected) -> bool:
        return not oracle.judge([(references, got)]).finding.fails

    # Eager's own choices are in its error, so the bound without the candidate's is the wider one.
    if len(unknown) > 1 and passes(expected):
        return expected
    search = _Search(oracle, expected, got)
    for choice in unknown:
        search.settle(choice)
    found = replace(oracle.expect(search.values, expected.sizes), redraw=expected.redraw)
    return found if passes(found) or (len(unknown) == 1 and search.was_exhaustive(*unknown)) else expected


@dataclass(frozen=True)
class _Scores:
    """What a choice ranks, in float64 and a line a row, and how far honest arithmetic may move each."""

    values: Tensor
    slack: Tensor

    @classmethod
    def of(cls, graph: Graph, choice: Node, expected: Expected) -> "_Scores":
        (name,) = choice.inputs
        exact, info = expected.exact[name].whole().double(), torch.finfo(graph[name].dtype.as_torch)
        errors = torch.stack([(x.values.whole().to(exact) - exact).abs() for x in expected.samples[name]])
        error, size = errors.nan_to_num(0, 0, 0).amax(0), exact.nan_to_num(0, 0, 0)
        slack = (PEAK_FACTOR * error.max() + info.eps * size.square().mean().sqrt()).expand(exact.shape)
        # Probabilities err in proportion, and the largest one's error would excuse any of the small ones.
        in_proportion = (PEAK_FACTOR * (error / size).max() + info.eps) * size + info.tiny
        slack = torch.where((size > 0).all(), slack.minimum(in_proportion), slack)
        return cls(_lines(choice, exact), _lines(choice, slack))

    def order(self, choice: Node) -> Tensor:
        is_descending = (
            getattr(choice.op, "descending", False) or getattr(choice.op, "function", "") == "argmax"
        )
        return self.values.argsort(stable=True, dim=1, descending=is_descending)

    def are_tied(self, left: Tensor, right: Tensor) -> Tensor:
        a, b = self.values.gather(1, left), self.values.gather(1, right)
        slack = self.slack.gather(1, left) + self.slack.gather(1, right)
        return (a == b) | (a.isnan() & b.isnan()) | ((a - b).abs() <= slack)

    def wrong_lines(self, choice: Node, made: Tensor) -> Tensor:
        """The lines in which a place of `made` has a worse score than float64's, or a repeated one."""
        made = _lines(choice, made)
        is_right = self.are_tied(made, self.order(choice)[:, : made.shape[1]]).all(1)
        return ~is_right | (made.sort(1).values.diff(dim=1) == 0).any(1)


def _with_choices(oracle: Oracle, expected: Expected, made: NamedTensors, where: str) -> Expected:
    graph = oracle.graph
    made = {name: x.to(oracle.random.device) for name, x in made.items()}
    for name, places in made.items():
        if bool(((places < 0) | (places >= line_length(graph, graph[name], expected.sizes))).any()):
            raise Stopped(guards.failed("numbers", f"the choice {name} is out of range", detail=where))
    scores = {graph[name].inputs[0]: graph[name].inputs[0] for name in made}
    with_scores = replace(oracle, results={**oracle.results, **scores})
    given = with_scores.expect({**expected.values, **made}, expected.sizes)
    if _first_wrong(graph, given, made):
        # Few scores are a small sample of their error.
        of_scores = replace(oracle, results=scores, random=oracle.random.twin())
        sampled = of_scores.resampled(of_scores.expect(given.values, given.sizes))
        if wrong := _first_wrong(graph, sampled, made):
            raise Stopped(wrong[1].as_failure("numbers", f"the choice {wrong[0]} is wrong", where))
    results = set(oracle.results.values())
    return replace(
        given,
        exact={name: x for name, x in given.exact.items() if name in results},
        samples={name: x for name, x in given.samples.items() if name in results},
        redraw=expected.redraw,
    )


def _first_wrong(graph: Graph, expected: Expected, made: NamedTensors) -> tuple[str, Finding] | None:
    for name, places in made.items():
        wrong = _Scores.of(graph, graph[name], expected).wrong_lines(graph[name], places)
        if count := int(wrong.sum()):
            first = int(wrong.byte().argmax())
            return name, Finding(
                math.inf, f"no tie explains {count} of {len(wrong)} lines, first line {first}"
            )
    return None


def _unknown_choices(oracle: Oracle, expected: Expected) -> list[Node]:
    graph, unknown = oracle.graph, [name for name in oracle.choices if name not in expected.values]
    floats = filter(oracle.has_tolerance, oracle.results.values())
    deciding = ancestors(graph, floats, stop=expected.values) if unknown else ()
    return [graph[x] for x in unknown if x in deciding and line_length(graph, graph[x], expected.sizes)]


class _Search:
    """Lets near ties fall the other way, wherever that brings float64 nearer to the candidate's results.

    Where those have a row for each line of a choice, as for each token, one pass tries a tie in every line.
    """

    def __init__(self, oracle: Oracle, expected: Expected, got: NamedTensors) -> None:
        self.values = dict(expected.values)
        self._oracle, self._graph, self._sizes = oracle, oracle.graph, expected.sizes
        self._got = {name: got[label] for label, name in oracle.results.items() if oracle.has_tolerance(name)}
        self._exact = {name: expected.exact[name].whole() for name in self._got}
        self._tries = 0

    def settle(self, choice: Node) -> None:
        """Adds the choice to `values`."""
        (name,) = choice.inputs
        of_scores = replace(self._oracle, results={name: name}, eager=None)
        scores = _Scores.of(self._graph, choice, of_scores.expect(self.values, self._sizes))
        best = order = scores.order(choice)
        self.values[choice.name] = self._as_value(choice, order)
        lines, rows = len(order), self._rows(len(order))
        distance = self._distance(self._exact, self._got, rows)
        own = {x: y.whole() for x, y in self._oracle.in_own_types(self.values, self._sizes).items()}
        honest = self._distance(self._exact, own, rows)
        for pair in _exchanges(self._ranks_read(choice), order.shape[1]):
            exchanged = order.clone()
            exchanged[:, pair] = order[:, pair[::-1]]
            is_tied = scores.are_tied(exchanged[:, pair], best[:, pair]).all(1)
            worth = (is_tied & (distance > 2 * honest)).nonzero()[:, 0]
            for tried in worth.split(lines if rows == lines else 1) if len(worth) else ():
                if self._tries == MOST_TRIES:
                    return
                self._tries += 1
                nearer = self._distance(
                    self._run(choice, _with_lines(order, tried, exchanged)), self._got, rows
                )
                if len(kept := tried[(nearer < distance).expand(lines)[tried]]):
                    order = _with_lines(order, kept, exchanged)
                    self.values[choice.name], self._exact = (
                        self._as_value(choice, order),
                        self._run(choice, order),
                    )
                    distance = self._distance(self._exact, self._got, rows)

    def was_exhaustive(self, choice: Node) -> bool:
        """Whether it tried every tie, and each line decides only its own row, so that none hid another."""
        made = _lines(choice, self.values[choice.name])
        lines, length = len(made), line_length(self._graph, choice, self._sizes)
        if self._tries == MOST_TRIES or self._rows(lines) != lines:
            return False
        is_changed = self._oracle.random.twin().integers((lines, 1), 0, 1).bool()
        changed = self._run(choice, torch.where(is_changed, (made + 1) % length, made))
        return not bool(self._distance(self._exact, changed, lines)[~is_changed[:, 0]].any())

    def _rows(self, lines: int) -> int:
        """`lines` if the leading dimensions of each result make as many rows, and otherwise one."""
        shapes = [x.shape for x in self._exact.values()]
        return lines if all(any(x[:n].numel() == lines for n in range(len(x))) for x in shapes) else 1

    def _distance(self, exact: NamedTensors, other: NamedTensors, rows: int) -> Tensor:
        """For each row, the norm of the results' differences, each relative to its result's size."""
        total = torch.zeros(rows, dtype=torch.float64, device=self._oracle.random.device)
        for name, x in exact.items():
            size = self._exact[name].nan_to_num(0, 0, 0).square().mean().sqrt().clamp_min(1e-300)
            difference = ((other[name].to(x) - x) / size).nan_to_num(0, 0, 0)
            total += difference.reshape(rows, -1).square().sum(1).to(total.device)
        # float64's own noise is no difference.
        return total.sqrt().where(total > 1e-24, 0)

    def _run(self, choice: Node, order: Tensor) -> dict[str, Tensor]:
        values = {**self.values, choice.name: self._as_value(choice, order)}
        results = self._oracle.in_float64(values, self._sizes)
        return {name: results[name].whole() for name in self._got}

    def _as_value(self, choice: Node, order: Tensor) -> Tensor:
        shape = list(evaluate_shape(choice.shape, self._sizes))
        if not isinstance(choice.op, ops.Argsort):
            return order[:, 0].reshape(shape)
        count = shape.pop(choice.op.dim)
        return order[:, :count].reshape(*shape, count).movedim(-1, choice.op.dim)

    def _ranks_read(self, choice: Node) -> int:
        """The k of a top-k."""
        length = line_length(self._graph, choice, self._sizes)
        lines = len(_lines(choice, self.values[choice.name]))
        ranks = self._as_value(choice, torch.arange(length).expand(lines, length))
        views = [x.name for x in self._graph.users[choice.name] if isinstance(x.op, ops.View)]
        if len(views) == len(self._graph.users[choice.name]):
            shown = interpreter.run_nodes(self._graph, views, {choice.name: ranks}, views, self._sizes)
            ranks = torch.cat([x.flatten() for x in shown.values()])
        return min(int(ranks.max()) + 1, length)


def _exchanges(read: int, length: int) -> Iterator[list[int]]:
    """Pairs of ranks: across the end of those that are `read`, the nearest first, and then within them."""
    for apart in range(1, min(length, MOST_TRIES)):
        yield from ([rank, rank + apart] for rank in range(max(read - apart, 0), min(read, length - apart)))
    yield from ([rank, rank + 1] for rank in range(read - 1))


def _with_lines(order: Tensor, lines: Tensor, other: Tensor) -> Tensor:
    return order.index_copy(0, lines, other[lines])


def line_length(graph: Graph, choice: Node, sizes: Mapping[str, int]) -> int:
    """How many scores a line has, or zero if there is no line."""
    shape = evaluate_shape(graph[choice.inputs[0]].shape, sizes)
    return math.prod(shape[dim] for dim in ranked_dims(choice)) if all(shape) else 0


def _lines(choice: Node, x: Tensor) -> Tensor:
    """The scores or the result of `choice`, with a row for each line that it ranks."""
    dims = ranked_dims(choice)
    return x.movedim(dims, tuple(range(-len(dims), 0))).reshape(-1, math.prod(x.shape[dim] for dim in dims))
