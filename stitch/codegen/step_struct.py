"""The frame of every step's source: a struct that holds its pointers and sizes, and the file around it."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from stitch.codegen.cpp import Namer, comment, indent, size_expression, storage_type
from stitch.ir import ops
from stitch.ir.layout import Strided
from stitch.ir.symbolic.bounds import Bounds
from stitch.ir.symbolic.expr import Size, dot
from stitch.schedule.plan import FusedPlan, Plan, Step

# Leaves room for the sums that index arithmetic forms on the way to an address.
_MAX_FOR_INT_INDEX = 2**30
# Leaves room for a loop's counter to pass its end.
MAX_SPELT = 2**31 - 2**16


def step_file_text(
    step: Step, note: str, includes: Iterable[str], definitions: Iterable[str], step_type: str
) -> str:
    """A step's whole file: its `definitions` in an unnamed namespace, and the step that they make."""
    lines = [
        comment(f"{step.name}: {step.reason}."),
        comment(note),
        *includes,
        "",
        "namespace {",
        "",
        *definitions,
        "",
        f"using ThisStep = {step_type};",
        "",
        "}  // namespace",
        "",
        f"STITCH_STEP({step.source}, ThisStep)",
    ]
    return "\n".join(lines) + "\n"


class Body:
    """The struct `Body` of a step's source, which holds its pointers and sizes. A kernel adds the members.

    It also chooses the type of indices. They have 32 bits if all the expressions in `spelt` fit, over the
    whole range of sizes. Unless the source `spells_every_index`, so must any that a header may form over the
    step's tensors.
    """

    def __init__(self, plan: Plan, step: Step, reserved: Sequence[str] = ()) -> None:
        """No pointer, size or value gets one of the `reserved` names."""
        self.spells_every_index = False
        self.spelt: list[tuple[Size, Bounds]] = []
        self.plan, self.step, self.graph = plan, step, plan.graph
        self.namer = Namer(reserved)
        self.pointers = {name: self.namer.fresh(f"{name}_ptr") for name in (*step.reads, *step.writes)}
        self.variables = {symbol.name: self.namer.fresh(symbol.name) for symbol in self.graph.symbols}
        heavy_op = plan.heavy_op(step)
        self.has_gaps = bool(heavy_op and isinstance(heavy_op.op, ops.LoweredConv) and heavy_op.op.has_gaps)
        self.checks_indices = any(
            isinstance(op, ops.Gather | ops.Scatter) and None in op.index
            for op in (self.graph[name].op for name in step.nodes)
        )

    def size(self, size: Size) -> str:
        """`size` as a C++ expression of the dynamic sizes."""
        self.spelt.append((size, self.graph.bounds))
        return size_expression(size, self.variables, self.graph.bounds)

    def address(self, view: Strided) -> str:
        """The pointer to the first element of `view`, in C++."""
        return self.pointers[view.base] + (f" + {self.size(view.offset)}" if view.offset != 0 else "")

    def source(self, headers: Sequence[str | Path], members: Sequence[str], step_type: str) -> str:
        """The whole file. `members` complete the struct, and `step_type` is the `stitch::Step` made from it.

        A header is a name under `stitch/cuda/stitch/`, or else a path. The text at a path is copied in, so
        that a build stands without it.
        """
        includes = [f"#include <stitch/{header}>" for header in headers if isinstance(header, str)]
        if self.has_gaps:
            includes.append("#include <stitch/conv/gaps.cuh>")
        copied = []
        for path in (header for header in headers if isinstance(header, Path)):
            text = path.read_text("utf-8").splitlines()
            includes += [line for line in text if line.startswith("#include")]
            copied += [*(line for line in text if not line.startswith(("#include", "#pragma once"))), ""]
        struct = ["struct Body {", *indent([*self._fields(), "", *members]), "};"]
        definitions = ["using namespace stitch;", "", *copied, *struct]
        return step_file_text(self.step, f"Strategy: {self.step.strategy}.", includes, definitions, step_type)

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
        bounds, domain = self.graph.bounds, self.step.domain
        if any(inside.magnitude(size) > MAX_SPELT for size, inside in self.spelt):
            return "int64_t"
        nodes = [self.graph[name] for name in (*self.step.reads, *self.step.nodes)]
        sizes = [node.type.numel for node in nodes] + [last_offset(self.plan, name) for name in self.pointers]
        if all(bounds.interval(size)[1] <= _MAX_FOR_INT_INDEX for size in sizes):
            return "int"
        if not self.spells_every_index or domain is None:
            return "int64_t"
        return "int" if max(map(bounds.magnitude, (domain.rows, domain.cols))) <= MAX_SPELT else "int64_t"


def last_offset(plan: FusedPlan, name: str) -> Size:
    """The offset of a buffer's last element. A part of a concatenation has the strides of the whole."""
    return dot((extent - 1 for extent in plan.graph[name].shape), plan.buffers[name].strides)
