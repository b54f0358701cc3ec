"""Member functions through which a header reads and writes single elements of strided operands."""

from collections.abc import Mapping

from stitch.codegen.cpp import size_expression
from stitch.codegen.step_struct import Body
from stitch.ir.symbolic.expr import Size, dot, var
from stitch.ir.symbolic.index import Index
from stitch.schedule.operands import Operand


class Accessors:
    """Writes functions whose parameters are the indices named in `extents`, such as

        STITCH_DEVICE auto weight(Index row, Index unit) const { return load(weight_ptr + (64*row + unit)); }

    The parameters are the element's index, unless `index` gives that in terms of them (`row` as `_row`).
    """

    def __init__(self, body: Body, extents: Mapping[str, Size]) -> None:
        self.body = body
        self.names = {f"_{name}": f"{name}_at" if name in body.variables else name for name in extents}
        self.bounds = body.graph.bounds.with_indices(dict(zip(self.names, extents.values(), strict=True)))
        self.parameters = ", ".join(f"Index {name}" for name in self.names.values())

    def address(self, operand: Operand, index: Index | None) -> str:
        offset = self.bounds.simplify(dot(index or map(var, self.names), operand.layout.strides))
        self.body.spelt.append((offset, self.bounds))
        text = size_expression(offset, self.body.variables | self.names, self.bounds)
        return f"{self.body.address(operand.layout)} + ({text})"

    def pointer(self, name: str, operand: Operand) -> str:
        return (
            f"STITCH_INLINE auto* {name}({self.parameters}) const {{ return {self.address(operand, None)}; }}"
        )

    def reader(self, name: str, operand: Operand, index: Index | None = None) -> str:
        load = f"load({self.address(operand, index)})"
        return f"STITCH_DEVICE auto {name}({self.parameters}) const {{ return {load}; }}"

    def writer(self, operand: Operand, element: str, index: Index | None = None) -> str:
        store = f"store({self.address(operand, index)}, value);"
        return f"STITCH_DEVICE void write({self.parameters}, {element} value) const {{ {store} }}"
