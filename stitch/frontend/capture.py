"""Captures a program as a graph, and keeps the original module at hand as the reference."""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from stitch.errors import ProgramError, UsageError
from stitch.frontend.program.dynamic import read_dynamic_shapes
from stitch.frontend.program.load import Program
from stitch.frontend.program.state import Held, borrowed, held_tensors, memory_of
from stitch.frontend.tracing.draws import replaying
from stitch.frontend.tracing.encoders import unfused_transformers
from stitch.frontend.tracing.ties import ties_settled_as_in
from stitch.ir import ops
from stitch.ir.graph import Graph, Node
from stitch.ir.precision import using_precision
from stitch.ir.signature import Signature, bind_sizes
from stitch.ir.tensors import dtype_of, require_plain
from stitch.ir.validate import validate

if TYPE_CHECKING:
    from stitch.frontend.tracing.guards import Doubt


@dataclass(frozen=True)
class Capture:
    """A traced program: its graph before any pass, with its weights and example inputs.

    `weights` has a tensor for each `Weight` node, shared with the model. `doubts` are sizes that break an
    assumption of the trace. `check_capture` settles them.
    """

    graph: Graph
    signature: Signature
    weights: dict[str, Tensor]
    inputs: list[Tensor]
    program: Program
    doubts: Sequence["Doubt"] = ()

    def weight_sources(self) -> dict[str, Tensor]:
        """The weights by the names of their nodes."""
        return {node.name: self.weights[key_of(node)] for node in self.graph.weights}

    def run_eager(self, sources: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Runs the original module, at the graph's precision. Changes neither the module nor `sources`."""
        own = {name: x.clone() if name in self.graph.mutations else x for name, x in sources.items()}
        with self.holding(own) as held, using_precision(self.graph.precision):
            outputs, after = self.call_module(held, own)
            # A constant may be an array that the call filled, and that is about to be put back.
            outputs = [
                x.clone() if _shows_a_weight(self.graph, name) else x
                for name, x in zip(self.graph.outputs, outputs, strict=True)
            ]
        results = {value: after[target] for target, value in self.graph.mutations.items()}
        return results | dict(zip(self.graph.outputs, outputs, strict=True))

    @contextmanager
    def holding(self, sources: Mapping[str, Tensor]) -> Iterator[dict[str, Held]]:
        """Lends the module the weights among `sources`, and gives its tensors by the names of their nodes."""
        entries = held_tensors(self.program.model)
        names = {key_of(node): node.name for node in self.graph.weights}
        held = {names[entry.key]: entry for entry in entries if entry.key in names}
        with borrowed(self.program.model):
            for entry in entries:
                name = names.get(entry.key, "")
                if name in sources:
                    entry.install(sources[name].detach().to(entry.tensor.device))
                elif name in self.graph.mutations or entry.kind != "parameter":
                    # The module may write to a buffer that the graph leaves alone.
                    entry.install(entry.tensor.detach().clone())
            yield held

    def call_module(
        self, held: Mapping[str, Held], sources: Mapping[str, Tensor]
    ) -> tuple[list[Tensor], dict[str, Tensor]]:
        """One call, inside `holding`. Gives the outputs, and what each input and weight holds afterwards."""
        model, draws = self.program.model, [sources[node.name] for node in self.graph.draws]
        inputs = {node.name: sources[node.name].contiguous() for node in self.graph.inputs}
        args, kwargs = self.signature.unflatten(list(inputs.values()))
        draws_in_cudnn = any(isinstance(m, nn.RNNBase) and m.training and m.dropout for m in model.modules())
        with (
            torch.no_grad(),
            unfused_transformers(model),
            ties_settled_as_in(self.graph),
            replaying(draws, cudnn=not draws_in_cudnn) if draws else nullcontext(),
        ):
            outputs = self.signature.flatten_result(model(*args, **kwargs))
        after = inputs | {name: entry.slots[0].get() for name, entry in held.items()}
        return [x.detach() for x in outputs], after


def capture(program: Program, allow_foreign: bool = False) -> Capture:
    """Traces a program to a graph. Export can be silently wrong, so pass the result to `check_capture`.

    With `allow_foreign`, an op that has no lowering becomes a `Foreign` node where it can.
    """
    # These bring in Dynamo and SymPy, which a capture from the cache can do without.
    from stitch.frontend.tracing.export import export
    from stitch.frontend.translate import translate

    model = program.model
    signature = Signature.of(program.args, program.kwargs, None, _positional_parameters(model))
    examples = signature.flatten(program.args, program.kwargs)
    held = held_tensors(model)
    _require_plain_tensors(dict(zip(signature.input_names(), examples, strict=True)), held, program.is_fake)
    symbols, shapes = read_dynamic_shapes(program.dynamic_shapes, signature, examples)
    inputs = [x.detach() for x in examples]
    exported = export(model, held, signature, inputs, shapes, symbols)
    for dense in exported.signature.dense_inputs:
        dense.require(examples[dense.position], ProgramError)
    translation = translate(exported, held, shapes, symbols, program.precision, allow_foreign)
    graph = translation.graph
    validate(graph)
    if not graph.results:
        raise ProgramError(
            "The model returns no tensor, and changes none.", "Return the result from forward()."
        )
    tensors = {entry.key: entry.tensor.detach() for entry in held} | translation.constants
    device = program.device
    weights = {key_of(node): tensors[key_of(node)].to(device) for node in graph.weights}
    _refuse_shared_state(graph, weights)
    _check_test_cases(graph, exported.signature, program)
    return Capture(graph, exported.signature, weights, inputs, program, translation.doubts)


def key_of(weight: Node) -> str:
    """A weight's name in the model, such as `layers.0.bias`."""
    assert isinstance(weight.op, ops.Weight)
    return weight.op.key


def _shows_a_weight(graph: Graph, name: str) -> bool:
    node = graph[name]
    return _shows_a_weight(graph, node.inputs[0]) if isinstance(node.op, ops.View) else node in graph.weights


def _positional_parameters(model: nn.Module) -> list[str]:
    try:
        parameters = inspect.signature(model.forward).parameters.values()
    except ValueError:
        return []
    return [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]


def _require_plain_tensors(inputs: Mapping[str, Tensor], held: Sequence[Held], allow_fake: bool) -> None:
    for name, tensor in inputs.items():
        require_plain(tensor, f"The input {name}", ProgramError, allow_fake)
        dtype_of(tensor, f"The input {name}")
    for entry in held:
        require_plain(entry.tensor, f"The tensor {entry.key}", ProgramError, allow_fake)


def _refuse_shared_state(graph: Graph, weights: Mapping[str, Tensor]) -> None:
    for key in (key_of(node) for node in graph.weights if node.name in graph.mutations):
        others = [k for k, x in weights.items() if k != key and _share_memory(x, weights[key])]
        if others:
            raise ProgramError(
                f"forward() changes {key}, which shares memory with {others[0]}.",
                "Give each its own with .clone().",
            )


def _share_memory(first: Tensor, second: Tensor) -> bool:
    one, other = first.untyped_storage(), second.untyped_storage()
    if one.device.type == "meta" or other.device.type == "meta":  # A fake tensor has no address.
        return one.nbytes() > 0 and memory_of(first) == memory_of(second)
    return one.data_ptr() == other.data_ptr() != 0


def _check_test_cases(graph: Graph, signature: Signature, program: Program) -> None:
    for number, (args, kwargs) in enumerate(program.test_cases, 1):
        try:
            bind_sizes(graph, tensors := signature.flatten(args, kwargs))
            for dense in signature.dense_inputs:
                dense.require(tensors[dense.position])
        except UsageError as error:
            raise ProgramError(
                f"Case {number} of get_test_inputs() does not fit: {error.cause}",
                "Give each case the form of get_inputs(), with sizes that get_dynamic_shapes() allows.",
            ) from None
