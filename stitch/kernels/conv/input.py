"""The generated input of a direct convolution."""

from collections.abc import Mapping

from stitch.codegen.cpp import indent
from stitch.codegen.expression import Values
from stitch.codegen.step_struct import Body
from stitch.ir.graph import Node
from stitch.ir.symbolic.expr import Size
from stitch.ir.symbolic.index import Index


def input_function(
    body: Body, x: Node, width: int, parameters: Mapping[str, Size], index: Index
) -> list[str]:
    """The function that gives a vector of `x` at `index`. `parameters` has its variables' extents."""
    names = {variable: body.namer.fresh(variable.lstrip("_")) for variable in parameters}
    values = Values(body, width, body.graph.bounds.with_indices(parameters), names, reads_anywhere=True)
    result = values.value(x, tuple(map(values.bounds.simplify, index)))
    return [
        f"STITCH_DEVICE auto input({', '.join(f'Index {name}' for name in names.values())}) const {{",
        *indent([*values.scope.lines, f"return {result.code};"]),
        "}",
        "",
    ]
