"""Splits off the results that a build cannot give: numbers, and views of an input or of another result.

A build returns new tensors. PyTorch takes such views afterwards, which moves no data.
"""

from typing import Any

import torch
from torch import Tensor, fx

from stitch.frontend.dynamo.graph import memory_of, traced, traced_results


class _Entangled(Exception):
    """A result needs a tensor that stays inside the build."""


def split_results(graph: fx.GraphModule) -> tuple[fx.GraphModule, fx.GraphModule] | None:
    """A graph that gives new tensors only, and one that turns the arguments and those into the results.

    None if the results are all new already, or cannot be split so.
    """
    taken = {
        memory_of(x) for node in graph.graph.find_nodes(op="placeholder") if _is_tensor(x := traced(node))
    }
    values = traced_results(graph)
    made = [memory_of(x) for x in values if _is_tensor(x)]
    shared = taken | {memory for memory in made if made.count(memory) > 1}
    if len(made) == len(values) and shared.isdisjoint(made):
        return None
    try:
        return _Splitter(graph, shared).split()
    except _Entangled:
        return None


class _Splitter:
    """Copies into `after` what leads from the arguments and from new tensors to each result."""

    def __init__(self, graph: fx.GraphModule, shared: set[Any]) -> None:
        self.graph, self.shared, self.after = graph, shared, fx.Graph()
        self.copies = {x: self.after.placeholder(x.name) for x in graph.graph.find_nodes(op="placeholder")}
        self.built = self.after.placeholder("built")
        self.new: list[fx.Node] = []

    def split(self) -> tuple[fx.GraphModule, fx.GraphModule]:
        self.after.output(fx.map_arg(self.graph.graph.output_node().args[0], self._result))
        core, copies = fx.Graph(), dict[fx.Node, fx.Node]()
        core.graph_copy(self.graph.graph, copies)
        core.output(tuple(copies[node] for node in self.new))
        return fx.GraphModule(self.graph, core), fx.GraphModule(self.graph, self.after)

    def _result(self, node: fx.Node) -> fx.Node:
        if node in self.copies:
            return self.copies[node]
        value = traced(node)
        if _is_tensor(value) and (memory_of(value) not in self.shared or not _sources(node)):
            self.copies[node] = self.after.call_method("__getitem__", (self.built, len(self.new)))
            self.new.append(node)
        elif same := next(
            (x for x in node.all_input_nodes if _is_tensor(value) and traced(x) is value), None
        ):
            # It wrote to its operand, or passed it on. One that changes a shape in place cannot be left out.
            if node.target in (
                "squeeze_",
                "unsqueeze_",
                "t_",
                "transpose_",
                "resize_",
                "as_strided_",
                "set_",
            ):
                raise _Entangled
            self.copies[node] = self._result(same)
        else:
            sources = _sources(node)
            reads_data = node.target in ("item", "tolist", torch.ops.aten._local_scalar_dense.default)
            if reads_data or not node.op.startswith("call"):
                raise _Entangled
            self.copies[node] = self.after.node_copy(node, lambda x: self._operand(x, x in sources))
        return self.copies[node]

    def _operand(self, node: fx.Node, is_viewed: bool) -> fx.Node:
        if is_viewed or node in self.copies or not _memories(node):
            return self._result(node)
        raise _Entangled


def _sources(node: fx.Node) -> list[fx.Node]:
    """The operands whose memory `node` shows."""
    return [x for x in node.all_input_nodes if _memories(x) & _memories(node)]


def _memories(node: fx.Node) -> set[Any]:
    value = traced(node)
    return {memory_of(x) for x in (value if isinstance(value, tuple | list) else [value]) if _is_tensor(x)}


def _is_tensor(value: object) -> bool:
    return isinstance(value, Tensor) and value.layout == torch.strided
