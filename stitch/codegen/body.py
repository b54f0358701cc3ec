"""The frame of every step's source: a struct that holds its pointers and sizes, and the file around it."""

from collections.abc import Sequence

from stitch.codegen.cpp import Namer, comment, indent, size_expression, storage_type
from stitch.ir import ops
from stitch.ir.bounds import Bounds
from stitch.ir.expr import Call, Size, from_terms, terms_of
from stitch.planning.layout import Strided
from stitch.planning.plan import Plan, Step

# Leaves room for the sums that index arithmetic forms on the way to an address.
_MAX_FOR_INT_INDEX = 2**30
# Leaves room for a loop's counter to pass its end.
_MAX_SPELT = 2**31 - 2**16


class Body:
    """If the source `spells_every_index`, and no header forms any, those in `spelt` decide their type."""

    def __init__(self, plan: Plan, step: Step, spells_every_index: bool = False) -> None:
        self._spells_every_index = spells_every_index
        self.spelt: list[tuple[Size, Bounds]] = []
        self.plan, self.step, self.graph = plan, step, plan.graph
        self.namer = Namer()
        self.pointers = {name: self.namer.fresh(f"{name}_ptr") for name in (*step.reads, *step.writes)}
        self.variables = {symbol.name: self.namer.fresh(symbol.name) for symbol in self.graph.symbols}
        self.checks_indices = any(
            isinstance(op, ops.Gather | ops.Scatter) and None in op.index
            for op in (self.graph[name].op for name in step.nodes)
        )

    def size(self, size: Size) -> str:
        return size_expression(size, self.variables, self.graph.bounds)

    def address(self, view: Strided) -> str:
        return self.pointers[view.base] + (f" + {self.size(view.offset)}" if view.offset != 0 else "")

    def source(self, includes: Sequence[str], members: Sequence[str], step_type: str) -> str:
        """`members` complete the struct `Body`, and `step_type` is the `stitch::Step` made from it."""
        step = self.step
        lines = [
            comment(f"{step.name}: {step.reason}."),
            comment(f"Strategy: {step.strategy}."),
            *(f"#include <stitch/{header}>" for header in includes),
            "",
            "namespace {",
            "",
            "using namespace stitch;",
            "",
            "struct Body {",
            *indent([*self._fields(), "", *members]),
            "};",
            "",
            f"using ThisStep = {step_type};",
            "",
            "}  // namespace",
            "",
            f"STITCH_STEP({step.source}, ThisStep)",
        ]
        return "\n".join(lines) + "\n"

    def _fields(self) -> list[str]:
        fields, bound = [f"using Index = {self._index_type()};", ""], []
        for position, (name, pointer) in enumerate(self.pointers.items()):
            node = self.graph[name]
            element = ("const " if name in self.step.reads else "") + storage_type(node.dtype)
            shape, strides = (
                ", ".join(map(str, sizes)) for sizes in (node.shape, self.plan.buffers[name].strides)
            )
            fields.append(f"{element}* {pointer};  // [{shape}], strides [{strides}]")
            bound.append(f"binding.buffer<{element}>({position}),")
        for position, symbol in enumerate(self.graph.symbols):
            fields.append(f"Index {self.variables[symbol.name]};  // {symbol.low} to {symbol.high}")
            bound.append(f"Index(binding.sizes[{position}]),")
        if self.checks_indices:
            fields.append("int32_t* fault;")
            bound.append("binding.fault,")
        bind = [
            "static Body bind(const Binding& binding) {",
            "  return {",
            *indent(indent(bound)),
            "  };",
            "}",
        ]
        return [*fields, "", *bind]

    def _index_type(self) -> str:
        nodes = [self.graph[name] for name in (*self.step.reads, *self.step.nodes)]
        sizes = [node.type.numel for node in nodes] + [
            x.op.value for x in nodes if isinstance(x.op, ops.Iota)
        ]
        largest = max(abs(end) for size in sizes for end in self.graph.bounds.interval(size))
        return "int" if largest <= _MAX_FOR_INT_INDEX or self._spelt_indices_fit() else "int64_t"

    def _spelt_indices_fit(self) -> bool:
        domain = self.step.domain
        if not self._spells_every_index or domain is None:
            return False
        extents = [(extent, self.graph.bounds) for extent in (domain.rows, domain.cols)]
        return all(_magnitude(size, bounds) <= _MAX_SPELT for size, bounds in (*extents, *self.spelt))


def _magnitude(size: Size, bounds: Bounds) -> int:
    """A bound on every value that is formed on the way to `size`."""
    total, inner = 0, 0
    for monomial, factor in terms_of(size).items():
        term = abs(factor)
        for atom in monomial:
            term *= max(1, *map(abs, bounds.interval(from_terms({(atom,): 1}))))
            if isinstance(atom, Call):
                inner = max(inner, _magnitude(atom.left, bounds), _magnitude(atom.right, bounds))
        total += term
    return max(total, inner)
