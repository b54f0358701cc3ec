"""A graph: nodes in dependency order, each named after the one tensor that it gives."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Protocol, TypeVar

from stitch.ir import ops
from stitch.ir.symbolic.bounds import Bounds
from stitch.ir.symbolic.expr import Shape
from stitch.ir.types import DType, Symbol, TensorType

Result = TypeVar("Result")


@dataclass(frozen=True)
class Origin:
    """Where in the user's model a node came from. `file` is a base name, so builds hold no paths."""

    module: str = ""
    file: str = ""
    line: int = 0
    code: str = ""

    def __str__(self) -> str:
        return f"{self.file}:{self.line}: {self.code}" if self.file else self.module


@dataclass(frozen=True)
class Node:
    """One op and the tensor that it gives. `name` is a C identifier, unique in its graph."""

    name: str
    op: ops.Op
    inputs: tuple[str, ...]
    type: TensorType
    origin: Origin = Origin()

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    def __str__(self) -> str:
        return f"{self.name}: {self.type} = {self.op}({', '.join(self.inputs)})"


class Nodes(Protocol):
    """A graph, or a builder that is making one."""

    def operands(self, node: Node) -> list[Node]: ...


@dataclass(frozen=True)
class Precision:
    """Where float32 operands may be rounded to TF32, as the user declared."""

    tf32_matmul: bool = False
    tf32_convolution: bool = False

    def allows_tf32(self, op: type[ops.Op], dtype: DType) -> bool:
        """Whether an op of this class may round its operands, of type `dtype`, to TF32."""
        if dtype != DType.FLOAT32 or not issubclass(op, ops.Contraction):
            return False
        return self.tf32_convolution if issubclass(op, ops.ConvolutionLike) else self.tf32_matmul

    def allows_tensor_cores(self, op: type[ops.Op], dtype: DType) -> bool:
        """Whether such an op runs in 16 bits or may use TF32."""
        return dtype.is_half or self.allows_tf32(op, dtype)


@dataclass(frozen=True)
class Graph:
    """A model as pure ops in dependency order, with its outputs and its in-place updates.

    `mutations` maps an `Input` or `Weight` node to the node whose value it holds after a call. Readers of a
    mutated source always see its value from before the call.
    """

    nodes: tuple[Node, ...]
    outputs: tuple[str, ...]
    mutations: dict[str, str] = field(default_factory=dict)
    symbols: tuple[Symbol, ...] = ()
    precision: Precision = Precision()

    def __getitem__(self, name: str) -> Node:
        return self.by_name[name]

    def __str__(self) -> str:
        updates = [f"{target} <- {value}" for target, value in self.mutations.items()]
        return "\n".join([*map(str, self.nodes), *updates, f"return {', '.join(self.outputs)}"])

    @cached_property
    def by_name(self) -> dict[str, Node]:
        return {node.name: node for node in self.nodes}

    @cached_property
    def users(self) -> dict[str, list[Node]]:
        """For each node, the nodes that read it, each once."""
        users: dict[str, list[Node]] = {node.name: [] for node in self.nodes}
        for node in self.nodes:
            for name in dict.fromkeys(node.inputs):
                users[name].append(node)
        return users

    @cached_property
    def bounds(self) -> Bounds:
        return Bounds({symbol.name: (symbol.low, symbol.high) for symbol in self.symbols})

    @cached_property
    def example_sizes(self) -> dict[str, int]:
        return {symbol.name: symbol.example for symbol in self.symbols}

    def analysis(self, analyse: Callable[[Graph], Result]) -> Result:
        """`analyse(self)`, computed once for this graph. Callers share the result, and must not change it."""
        if analyse not in self._analyses:
            self._analyses[analyse] = analyse(self)
        result: Result = self._analyses[analyse]
        return result

    @cached_property
    def _analyses(self) -> dict[object, Any]:
        return {}

    @property
    def results(self) -> tuple[str, ...]:
        """Every value that outlives a call."""
        return (*self.outputs, *self.mutations.values())

    @property
    def inputs(self) -> list[Node]:
        """The inputs in the order of their positions. Passes keep them, used or not."""
        return [node for node in self.nodes if isinstance(node.op, ops.Input)]

    @property
    def weights(self) -> list[Node]:
        return [node for node in self.nodes if isinstance(node.op, ops.Weight)]

    @property
    def draws(self) -> list[Node]:
        """The RNG inputs in the order of their positions. Passes keep them, used or not."""
        return [node for node in self.nodes if isinstance(node.op, ops.Random)]

    def operands(self, node: Node) -> list[Node]:
        return [self[name] for name in node.inputs]
