"""Attention's mask: what it depends on, and the generated functions that evaluate it."""

from dataclasses import dataclass
from functools import cached_property

from stitch.codegen.cpp import indent
from stitch.codegen.expression import Values
from stitch.codegen.step_struct import Body
from stitch.ir import ops
from stitch.ir.access import Access, is_plain_view, look_through, operand_accesses
from stitch.ir.graph import Graph, Node
from stitch.ir.symbolic.expr import Shape, Size, names_in, var
from stitch.ir.symbolic.index import axes, axis_name, compose, over
from stitch.ir.types import DType
from stitch.passes.canonical.constant_fold import position_of

# A band's side that hides nothing. A position plus this still fits in an int.
UNBOUNDED = 2**30
_AXES = ("batch", "head", "query", "key")


@dataclass(frozen=True)
class Band:
    """The keys from `before` places before a query to `after` places after it."""

    before: int = UNBOUNDED
    after: int = UNBOUNDED

    def __and__(self, other: "Band") -> "Band":
        return Band(min(self.before, other.before), min(self.after, other.after))


class Mask:
    """The mask `node` of a step that `reads` some values from memory: a `band`, and its other `terms`."""

    def __init__(self, graph: Graph, node: Node, reads: tuple[str, ...]) -> None:
        self._graph, self._reads, self.node = graph, reads, node
        self._bounds = over(graph.bounds, node.shape)
        self.band = Band()
        self.terms: list[Access] = []
        self._split(node, axes(node.shape))

    @property
    def is_bool(self) -> bool:
        return self.node.dtype == DType.BOOL

    @cached_property
    def extents(self) -> Shape:
        """Its shape, with 1 along the dimensions that it does not depend on."""
        used = self._axes_of([(self.node, axes(self.node.shape))])
        return tuple(extent if axis_name(dim) in used else 1 for dim, extent in enumerate(self.node.shape))

    @property
    def is_bias(self) -> bool:
        """Whether it adds to each head's scores, and so has neither hidden tiles nor tiles of zeros."""
        return not self.is_bool and self.extents[1] != 1

    @cached_property
    def has_terms_by_query(self) -> bool:
        return axis_name(2) in self._axes_of(self.terms)

    def function(self, body: Body) -> list[str]:
        return self._function(body, "mask", _AXES, [(self.node, axes(self.node.shape))])

    def key_function(self, body: Body) -> list[str]:
        """The same without the band, for a mask whose other terms no query changes."""
        return self._function(body, "key_mask", ("batch", "head", "key"), self.terms)

    def _function(self, body: Body, name: str, wanted: tuple[str, ...], terms: list[Access]) -> list[str]:
        names = {f"_{axis}": body.namer.fresh(axis) for axis in wanted}
        extents = {f"_{axis}": n for axis, n in zip(_AXES, self.node.shape, strict=True) if axis in wanted}
        values = Values(body, 1, self._graph.bounds.with_indices(extents), names)
        place = tuple(var(f"_{axis}") if axis in wanted else 0 for axis in _AXES)
        codes = [values.value(node, compose(index, place, values.bounds)).code for node, index in terms]
        values.emit(f"return {' & '.join(codes) or 'true'};")
        result = "bool" if self.is_bool else "float"
        parameters = ", ".join(f"Index {name}" for name in names.values())
        return ["", f"STITCH_DEVICE {result} {name}({parameters}) const {{", *indent(values.scope.lines), "}"]

    def _computed(self, node: Node, index: tuple[Size, ...]) -> Access:
        """The element behind the views that the step evaluates."""
        return look_through(
            self._graph, node, index, self._bounds, lambda x: is_plain_view(x) and x.name not in self._reads
        )

    def _split(self, node: Node, index: tuple[Size, ...]) -> None:
        node, index = self._computed(node, index)
        is_condition = node.dtype == DType.BOOL and node.name not in self._reads
        if is_condition and node.op == ops.Pointwise("bitwise_and"):
            for part in self._graph.operands(node):
                self._split(part, index)
        elif is_condition and (band := self._band_of(node, index)):
            self.band &= band
        else:
            self.terms.append((node, index))

    def _band_of(self, node: Node, index: tuple[Size, ...]) -> Band | None:
        """The band in which `node` holds, if it compares positions, or the distance between them."""
        if not isinstance(node.op, ops.Pointwise) or node.op.function not in ("lt", "le", "gt", "ge"):
            return None
        operands = self._graph.operands(node)
        small, large = (
            self._computed(x, index) for x in (operands if node.op.function[0] == "l" else operands[::-1])
        )
        is_distance = small[0].op == ops.Pointwise("abs") and small[0].name not in self._reads
        if is_distance:
            small = self._computed(self._graph.operands(small[0])[0], small[1])
        low, high = (position_of(x) for x, _ in (small, large))
        if low is None or high is None:
            return None
        (low,), (high,) = compose([low], small[1], self._bounds), compose([high], large[1], self._bounds)
        (query, key), band = axes(self.node.shape)[2:], Band()
        # It holds where each of these is not negative.
        for slack in (high - low, high + low) if is_distance else (high - low,):
            slack -= int(node.op.function[1] == "t")
            before, after = slack - (key - query), slack + (key - query)
            if isinstance(before, int) and abs(before) < UNBOUNDED:
                band &= Band(before=before)
            elif isinstance(after, int) and abs(after) < UNBOUNDED:
                band &= Band(after=after)
            else:
                return None
        return band

    def _axes_of(self, terms: list[Access]) -> set[str]:
        reached, used = list(terms), set[str]()
        for node, index in reached:
            if node.name in self._reads or isinstance(node.op, ops.Concat):
                used |= names_in(*index)
                continue
            if isinstance(node.op, ops.Iota):
                used |= names_in(*compose([node.op.value], index, self._bounds))
            accesses = operand_accesses(self._graph, node, index, self._bounds)
            if isinstance(node.op, ops.View) and node.op.fill is not None:
                used |= names_in(*accesses[0][1])
            reached += [access for access in accesses if access not in reached]
        return used
