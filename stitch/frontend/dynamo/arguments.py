"""A graph's arguments. Dynamo passes a model's weights and its dynamic sizes among the real inputs."""

import re
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.fx.traceback import preserve_node_meta
from torch.utils._pytree import tree_leaves

from stitch.frontend.dynamo.graph import device_of, is_written, traced_results
from stitch.frontend.dynamo.sizes import STATIC, DynamicSizes, Form, Place


@dataclass(frozen=True)
class Arguments:
    """What each argument of a graph is, by position.

    `varying` are the sizes and numbers that Dynamo's guards let change. Those among `sizes` are dynamic in a
    build, and each other value brings a build of its own.
    """

    names: list[str]
    inputs: list[int]
    weights: list[int]
    varying: list[Place]
    sizes: DynamicSizes
    device: torch.device

    @classmethod
    def of(cls, graph: fx.GraphModule, examples: Sequence[Any], lifted: Sequence[Tensor]) -> "Arguments":
        nodes, device = graph.graph.find_nodes(op="placeholder"), device_of(graph)
        examples, first_lifted = [*examples, *lifted], len(examples)
        traced = [node.meta.get("example_value", x) for node, x in zip(nodes, examples, strict=True)]
        tensors = [at for at, x in enumerate(traced) if isinstance(x, Tensor)]
        weights = [
            at
            for at in tensors
            if at >= first_lifted or _is_weight(examples[at])
            if traced[at].device == device and not is_written(traced[at]) and not traced[at].is_complex()
        ]
        inputs = [at for at in tensors if at not in weights]
        dims = {
            Place(at, dim): size
            for at in tensors
            for dim, size in enumerate(traced[at].shape)
            if isinstance(size, torch.SymInt)
        }
        numbers = {Place(at): traced[at] for at, node in enumerate(nodes) if at not in tensors and node.users}
        of_weights = {
            str(symbol)
            for at, size in dims.items()
            if at.argument in weights
            for symbol in size.node.expr.free_symbols
        }
        results = tree_leaves([list(x.shape) for x in traced_results(graph) if isinstance(x, Tensor)])
        return cls(
            [_short(node.name, at) for at, node in enumerate(nodes)],
            inputs,
            weights,
            [*dims, *numbers],
            DynamicSizes.of(dims | numbers, results, of_weights),
            device,
        )

    def with_sizes(self, sizes: DynamicSizes) -> "Arguments":
        return replace(self, sizes=sizes)

    def for_call(self, args: Sequence[Any]) -> "Arguments":
        """These arguments, with static sizes for a call that lies outside every range."""
        return self if self.sizes.ranges(args) is not None else self.with_sizes(STATIC)

    def with_inputs(self, moved: Sequence[int]) -> "Arguments":
        kept = [at for at in self.weights if at not in moved]
        return replace(self, inputs=[*self.inputs, *moved], weights=kept)

    def key(self, args: Sequence[Any]) -> tuple[Any, ...]:
        """What calls must agree in to share a build. Dynamo's guards cover all else."""
        ranges = self.sizes.ranges(args)
        return ranges, *(at.read(args) for at in (self._fixed if ranges is not None else self.varying))

    def tensors(self, args: Sequence[Any]) -> list[Tensor]:
        """A build's inputs: the graph's, real and on one device, and then one for each carried symbol."""
        lengths = (self.sizes.variables[symbol].place.read(args) for symbol in self.sizes.carried)
        return [
            *(_as_real(args[at]).to(self.device) for at in self.inputs),
            *(torch.zeros(length, dtype=torch.uint8, device=self.device) for length in lengths),
        ]

    def dynamic_shapes(self, args: Sequence[Any]) -> Any:
        if not (ranges := self.sizes.ranges(args)):
            return None
        declared = {
            symbol: torch.export.Dim(symbol, min=low, max=high) for symbol, low, high in ranges if low < high
        }

        def size(form: Form) -> Any:
            if form.symbol not in declared or form == Form(form.symbol):
                return declared.get(form.symbol)
            return form.scale * declared[form.symbol] + form.offset

        forms = self.sizes.tied_forms.items()
        shapes = [{at.dim: size(form) for at, form in forms if at.argument == of} for of in self.inputs]
        return ([*shapes, *({0: declared.get(symbol)} for symbol in self.sizes.carried)],)

    @cached_property
    def _fixed(self) -> list[Place]:
        return [at for at in self.varying if at not in self.sizes.forms]


class GraphAsModule(nn.Module):
    """Holds the weights among `args`, and takes `Arguments.tensors`. It keeps the caller's autocast."""

    def __init__(
        self, graph: fx.GraphModule, arguments: Arguments, args: Sequence[Any], autocast: torch.dtype | None
    ) -> None:
        super().__init__()
        self.graph, self.arguments, self.autocast = graph, arguments, autocast
        self.complex_inputs = [at for at in arguments.inputs if args[at].is_complex()]
        self.numbers = [None if isinstance(x, Tensor) else x for x in args]
        for at in arguments.weights:
            weight = args[at].clone() if args[at].is_inference() else args[at].detach()
            if isinstance(args[at], nn.Parameter):
                self.register_parameter(arguments.names[at], nn.Parameter(weight, requires_grad=False))
            else:
                self.register_buffer(arguments.names[at], weight)

    def forward(self, inputs: list[Tensor]) -> Any:
        arguments, sizes = self.arguments, self.arguments.sizes
        given: dict[int, Any] = dict(zip(arguments.inputs, inputs, strict=False))
        given |= {at: torch.view_as_complex(given[at].contiguous()) for at in self.complex_inputs}
        symbols = {s: x.shape[0] for s, x in zip(sizes.carried, inputs[len(given) :], strict=True)}
        symbols |= {
            s: at.read(given) for s, *_ in sizes.ties if (at := sizes.variables[s].place).dim is not None
        }
        for at, form in sizes.tied_forms.items():
            if at.dim is None:
                given[at.argument] = form.scale * symbols[form.symbol] + form.offset
        given |= {at: getattr(self, arguments.names[at]) for at in arguments.weights}
        casting = torch.autocast(arguments.device.type, self.autocast) if self.autocast else nullcontext()
        # Node by node, so that each op keeps the line of the model that it came from.
        with casting, preserve_node_meta():
            return fx.Interpreter(self.graph).run(*(given.get(at, x) for at, x in enumerate(self.numbers)))


def _as_real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def _is_weight(tensor: Tensor) -> bool:
    return isinstance(tensor, nn.Parameter) or hasattr(tensor, "_dynamo_static_input_type")


def _short(name: str, position: int) -> str:
    """`l_self_modules_fc_parameters_bias_` becomes `w3_fc_bias`."""
    return f"w{position}_" + re.sub(r"^l_(self_)?|modules_|parameters_|buffers_", "", name).strip("_")
