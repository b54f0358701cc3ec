"""Pointwise work as a few lines of scalar code: as maths, as C++ or as PyTorch."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from stitch.codegen.cpp import literal
from stitch.codegen.scalar import Printed, Spelling, print_call
from stitch.ir import ops
from stitch.ir.graph import Graph, Node
from stitch.ir.types import DType

PARAMETERS = ("x", "y", "z", "u", "v", "w")
# So that a prompt and its answer stay short.
MAX_OPERATIONS = 12


@dataclass(frozen=True)
class Formula:
    """A pointwise function of a few `operands` and constants. Its last operation gives the result."""

    graph: Graph
    operands: tuple[Node, ...]
    operations: tuple[Node, ...]

    @classmethod
    def of(cls, graph: Graph, names: Sequence[str], result: str) -> "Formula | None":
        """The nodes `names` as a formula, if they are only views of inputs and then float arithmetic."""
        nodes = [graph[name] for name in names]
        operations = [node for node in nodes if isinstance(node.op, ops.Pointwise)]
        computed = {node.name for node in operations}
        others = [node for node in nodes if node.name not in computed]
        feeding = dict.fromkeys(name for node in operations for name in node.inputs if name not in computed)
        order = {node.name: position for position, node in enumerate(graph.nodes)}
        operands = [graph[x] for x in sorted(feeding, key=order.__getitem__) if _constant(graph[x]) is None]
        fits = (
            0 < len(operations) <= MAX_OPERATIONS
            and 0 < len(operands) <= len(PARAMETERS)
            and operations[-1].name == result
            and all(isinstance(x.op, ops.Full | ops.View) and computed.isdisjoint(x.inputs) for x in others)
            and all(x.dtype.is_half or x.dtype == DType.FLOAT32 for x in (*operands, *operations))
        )
        return cls(graph, tuple(operands), tuple(operations)) if fits else None

    @property
    def parameters(self) -> tuple[str, ...]:
        return PARAMETERS[: len(self.operands)]

    def spelled(self, spelling: Spelling, inline: bool = False) -> tuple[list[tuple[str, str]], str]:
        """The subexpressions that are used twice, with their names, and the result. `inline` names none."""
        uses = Counter(name for node in self.operations for name in node.inputs)
        terms = {node.name: Printed(name) for node, name in zip(self.operands, PARAMETERS, strict=False)}
        named: list[tuple[str, str]] = []
        for node in self.operations:
            operands = [terms.get(x.name) or Printed(_number(x, spelling)) for x in self.graph.operands(node)]
            assert isinstance(node.op, ops.Pointwise)
            terms[node.name] = print_call(node.op.function, operands, spelling)
            if uses[node.name] > 1 and not inline:
                named.append((f"t{len(named) + 1}", terms[node.name].text))
                terms[node.name] = Printed(named[-1][0])
        return named, terms[self.operations[-1].name].text

    @property
    def maths(self) -> str:
        """As in a prompt: `t1 * t1, where t1 = x + 1`."""
        named, result = self.spelled("maths")
        return result + "".join(f", where {name} = {text}" for name, text in reversed(named))

    @property
    def body(self) -> str:
        """The statements of the C++ function."""
        named, result = self.spelled("c++")
        return "".join(f"float {name} = {text};\n" for name, text in named) + f"return {result};"


def _constant(node: Node) -> ops.Scalar | None:
    return node.op.value if isinstance(node.op, ops.Full) else None


def _number(node: Node, spelling: Spelling) -> str:
    value = float(_constant(node) or 0)
    if spelling == "c++":
        return literal(value, DType.FLOAT32)
    return str(int(value) if math.isfinite(value) and value.is_integer() and abs(value) < 1e9 else value)
