"""A graph from `torch.compile`, as a module that stitch can capture.

Dynamo passes a model's weights and its dynamic sizes as arguments, among the real inputs.
"""

import copy
import operator
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.fx.traceback import preserve_node_meta
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._pytree import tree_leaves

from stitch.frontend.blame import origin_in_trace

SMALLEST_RANGE = 8


@dataclass(frozen=True)
class Arguments:
    """What each argument of a graph is, by position.

    `dims` has the symbol of each dynamic size of an input, `sizes` that of each number that is such a size,
    and `fixed` the other numbers that the graph reads. `resized` are the weights whose shapes Dynamo lets
    change.
    """

    names: list[str]
    inputs: list[int]
    weights: list[int]
    dims: dict[tuple[int, int], str]
    sizes: dict[int, str]
    fixed: list[int]
    ranges: dict[str, tuple[int, float]]
    resized: list[int]

    @classmethod
    def of(cls, graph: fx.GraphModule, examples: Sequence[Any], lifted: Sequence[Tensor]) -> "Arguments":
        nodes = graph.graph.find_nodes(op="placeholder")
        examples, first_lifted = [*examples, *lifted], len(examples)
        traced = [node.meta.get("example_value", x) for node, x in zip(nodes, examples, strict=True)]
        tensors = [at for at, x in enumerate(traced) if isinstance(x, Tensor)]
        weights = [at for at in tensors if at >= first_lifted or _is_weight(examples[at])]
        inputs = [at for at in tensors if at not in weights]
        of_weights = {_symbol(size) for at in weights for size in traced[at].shape}
        dims, ranges = {}, {}
        for at in inputs:
            for dim, size in enumerate(traced[at].shape):
                if (symbol := _symbol(size)) and symbol not in of_weights:
                    known = size.node.shape_env.var_to_range[size.node.expr]
                    dims[at, dim], ranges[symbol] = symbol, (int(known.lower), float(known.upper))
        numbers = [at for at, node in enumerate(nodes) if at not in tensors and node.users]
        sizes = {at: _symbol(traced[at]) for at in numbers if _symbol(traced[at]) in ranges}
        fixed = [at for at in numbers if at not in sizes]
        return cls(
            [_short(node.name, at) for at, node in enumerate(nodes)],
            inputs,
            weights,
            dims,
            sizes,
            fixed,
            ranges,
            [at for at in weights if any(isinstance(size, torch.SymInt) for size in traced[at].shape)],
        )

    def static(self) -> "Arguments":
        return replace(self, dims={}, sizes={}, fixed=[*self.fixed, *self.sizes])

    def with_inputs(self, moved: Sequence[int]) -> "Arguments":
        kept = [at for at in self.weights if at not in moved]
        return replace(self, inputs=[*self.inputs, *moved], weights=kept)

    def key(self, args: Sequence[Any]) -> tuple[Any, ...]:
        """What calls must agree in to share a build. Dynamo's guards cover dtypes and devices."""
        extents = [
            self._high(self.dims[at, dim], size) if (at, dim) in self.dims else size
            for at in self.inputs
            for dim, size in enumerate(args[at].shape)
        ]
        return (*extents, *(args[at] for at in self.fixed), *(args[at].shape for at in self.resized))

    def dynamic_shapes(self, args: Sequence[Any]) -> Any:
        if not self.dims:
            return None
        declared = {
            symbol: torch.export.Dim(
                symbol, min=self.ranges[symbol][0], max=self._high(symbol, args[at].shape[dim])
            )
            for (at, dim), symbol in self.dims.items()
        }
        return ([{dim: declared[x] for (of, dim), x in self.dims.items() if of == at} for at in self.inputs],)

    def _high(self, symbol: str, size: int) -> int:
        """The maximum to build for, since Dynamo seldom has one. A size past it brings another build."""
        return int(min(max(1 << (size - 1).bit_length(), SMALLEST_RANGE), self.ranges[symbol][1]))


class GraphAsModule(nn.Module):
    """Holds the weights among `args`, and takes a list of the inputs."""

    def __init__(self, graph: fx.GraphModule, arguments: Arguments, args: Sequence[Any]) -> None:
        super().__init__()
        self.graph, self.arguments = graph, arguments
        self.numbers = [None if isinstance(x, Tensor) else x for x in args]
        for at in arguments.weights:
            weight = args[at].clone() if args[at].is_inference() else args[at].detach()
            if isinstance(args[at], nn.Parameter):
                self.register_parameter(arguments.names[at], nn.Parameter(weight, requires_grad=False))
            else:
                self.register_buffer(arguments.names[at], weight)

    def forward(self, inputs: list[Tensor]) -> Any:
        arguments = self.arguments
        given: dict[int, Any] = dict(zip(arguments.inputs, inputs, strict=True))
        sizes = {symbol: given[at].shape[dim] for (at, dim), symbol in arguments.dims.items()}
        given |= {at: sizes[symbol] for at, symbol in arguments.sizes.items()}
        given |= {at: getattr(self, arguments.names[at]) for at in arguments.weights}
        # Node by node, so that each op keeps the line of the model that it came from.
        with preserve_node_meta():
            return fx.Interpreter(self.graph).run(*(given.get(at, x) for at, x in enumerate(self.numbers)))


def lift_tensors(graph: fx.GraphModule) -> tuple[fx.GraphModule, list[Tensor]]:
    """The graph with the tensors that it holds as its last arguments, and those tensors.

    Dynamo puts a tensor inside the graph if its address is marked static, and under Inductor's `freezing`.
    """
    lifted = copy.deepcopy(graph.graph)
    body = next(node for node in lifted.nodes if node.op != "placeholder")
    reads = [
        (node, value)
        for node in lifted.find_nodes(op="get_attr")
        if isinstance(value := operator.attrgetter(node.target)(graph), Tensor)
    ]
    arguments: dict[Tensor, fx.Node] = {}
    for node, tensor in reads:
        if tensor not in arguments:
            with lifted.inserting_before(body):
                arguments[tensor] = lifted.placeholder(f"{node.name}_")
            arguments[tensor].meta = {"example_value": tensor, **node.meta}
    for node, tensor in reads:
        node.replace_all_uses_with(arguments[tensor])
        lifted.erase_node(node)
    return (fx.GraphModule(graph, lifted) if reads else graph), list(arguments)


def traced_outputs(graph: fx.GraphModule) -> list[Tensor]:
    results = tree_leaves(graph.graph.output_node().args)
    values = (node.meta.get("example_value") for node in results if isinstance(node, fx.Node))
    return [x for x in values if isinstance(x, Tensor)]


def obstacle(graph: fx.GraphModule) -> str:
    """What a build would silently get wrong about the Python around this graph. Empty if nothing."""
    traced = (node.meta.get("example_value") for node in graph.graph.find_nodes(op="placeholder"))
    inputs, outputs = [x for x in traced if isinstance(x, Tensor)], traced_outputs(graph)
    if len({x.device for x in (*inputs, *outputs)}) > 1:
        return "It uses several devices."
    if any(x.layout != torch.strided for x in (*inputs, *outputs)):
        return "It has a sparse tensor."
    called = (graph.get_submodule(node.target) for node in graph.graph.nodes if node.op == "call_module")
    if any(module.state_dict() for module in called):
        return "It calls a module that Dynamo does not trace, and a build would not follow its weights."
    taken = {StorageWeakRef(x.untyped_storage()) for x in inputs}
    made = [StorageWeakRef(x.untyped_storage()) for x in outputs]
    if len(set(made) - taken) < len(made):
        return "A result is a view of an input or of another result, and a build returns new tensors."
    if any(torch.is_autocast_enabled(x.device.type) for x in inputs):
        return "It runs under autocast. Convert the model's dtype instead."
    switches = graph.graph.find_nodes(op="call_function", target=torch._C._set_grad_enabled)
    if len(switches) % 2:
        return "It leaves autograd switched on or off."
    return ""


def place_of(graph: fx.GraphModule) -> str:
    traces = (node.meta.get("stack_trace") for node in graph.graph.nodes if node.op.startswith("call"))
    return str(origin_in_trace(next(filter(None, traces), "")))


def _is_weight(tensor: Tensor) -> bool:
    return isinstance(tensor, nn.Parameter) or hasattr(tensor, "_dynamo_static_input_type")


def _symbol(size: object) -> str:
    return str(size.node.expr) if isinstance(size, torch.SymInt) and size.node.expr.is_Symbol else ""


def _short(name: str, position: int) -> str:
    """`l_self_modules_fc_parameters_bias_` becomes `w3_fc_bias`."""
    return f"w{position}_" + re.sub(r"^l_(self_)?|modules_|parameters_|buffers_", "", name).strip("_")
