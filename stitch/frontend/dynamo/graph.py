"""What Dynamo's trace says about a graph, and about the Python around it."""

import copy
import operator
from typing import Any

import torch
from torch import Tensor, fx
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._pytree import tree_leaves

from stitch.frontend.blame import origin_in_trace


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


def traced(node: fx.Node) -> Any:
    """A node's value as Dynamo traced it, such as a fake tensor."""
    return node.meta.get("example_value")


def traced_results(graph: fx.GraphModule) -> list[Any]:
    return [traced(x) if isinstance(x, fx.Node) else x for x in tree_leaves(graph.graph.output_node().args)]


def memory_of(tensor: Tensor) -> StorageWeakRef:
    return StorageWeakRef(tensor.untyped_storage())


def is_written(tensor: Tensor) -> bool:
    """Whether the trace wrote to a fake tensor. A batch norm's updates leave no such sign."""
    return hasattr(tensor, "fake_mode") and not tensor.is_inference() and tensor._version > 0


def device_of(graph: fx.GraphModule) -> torch.device:
    tensors = (*_traced_inputs(graph), *traced_results(graph))
    return next((x.device for x in tensors if isinstance(x, Tensor) and not x.is_cpu), torch.device("cpu"))


def has_work(graph: fx.GraphModule) -> bool:
    """Whether a graph computes a tensor, and does not only take views or work out numbers."""
    inputs = _traced_inputs(graph)
    taken = {memory_of(x) for x in inputs if x.layout == torch.strided}
    made = (x for x in tree_leaves([traced(node) for node in graph.graph.nodes]) if isinstance(x, Tensor))
    return any(map(is_written, inputs)) or any(
        x.layout != torch.strided or memory_of(x) not in taken for x in made
    )


def needs_gradients(graph: fx.GraphModule) -> bool:
    """Whether autograd records an op of the graph. Dynamo's guards keep that so for all its calls."""
    calls = [node for node in graph.graph.nodes if node.op.startswith("call")]
    switches_on = any(node.target is torch._C._set_grad_enabled and node.args[0] for node in calls)
    return (torch.is_grad_enabled() or switches_on) and any(
        isinstance(x, Tensor) and x.grad_fn is not None for x in tree_leaves([traced(node) for node in calls])
    )


def obstacle(graph: fx.GraphModule) -> str:
    """What a build would silently get wrong about the Python around this graph. Empty if nothing."""
    inputs, outputs = _traced_inputs(graph), [x for x in traced_results(graph) if isinstance(x, Tensor)]
    # A number that the CPU holds as a tensor, such as a scheduler's time step, is sent along with a call.
    placed = [x for x in inputs if x.dim() or not x.is_cpu or is_written(x)]
    if {x.device for x in (*placed, *outputs)} - {device_of(graph)}:
        return "It uses several devices."
    if any(x.layout != torch.strided for x in (*inputs, *outputs)):
        return "It has a sparse tensor."
    if any(x.is_complex() and is_written(x) for x in inputs):
        return "It writes to a complex input."
    called = (graph.get_submodule(node.target) for node in graph.graph.nodes if node.op == "call_module")
    if any(module.state_dict() for module in called):
        return "It calls a module that Dynamo does not trace, and a build would not follow its weights."
    if len(set(map(memory_of, outputs)) - set(map(memory_of, inputs))) < len(outputs):
        return "A result is a view of an input or of another result, and a build returns new tensors."
    switches = graph.graph.find_nodes(op="call_function", target=torch._C._set_grad_enabled)
    if len(switches) % 2:
        return "It leaves autograd switched on or off."
    return ""


def place_of(graph: fx.GraphModule) -> str:
    traces = (node.meta.get("stack_trace") for node in graph.graph.nodes if node.op.startswith("call"))
    return str(origin_in_trace(next(filter(None, traces), "")))


def _traced_inputs(graph: fx.GraphModule) -> list[Tensor]:
    return [x for node in graph.graph.find_nodes(op="placeholder") if isinstance(x := traced(node), Tensor)]
