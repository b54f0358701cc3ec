"""Decomposes each set of equal layers once, which is most of an export's time.

traced      x = layer_0(x, w0); x = layer_1(x, w1)
folded      a, b = enter(x, w0); y = layer_0(a, b); x = leave(y); x = repeat(x, w1)
unfolded    the decomposed ops between `enter` and `leave`, in their place and again for each `repeat`
"""

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.export import ExportedProgram

from stitch.frontend.tracing.layers import Layer, repeated_layers

aten = torch.ops.aten

_ORIGIN_FIELDS = ("nn_module_stack", "stack_trace", "torch_fn")
# A stand-in's role, the number of its set of layers, and that of the layer in the set.
_Tag = tuple[str, int, int]


@torch.library.custom_op("stitch::stand_in", mutates_args=())
def _stand_in(like: list[Tensor], reads: list[Tensor], role: str, group: int, member: int) -> list[Tensor]:
    """Tensors laid out as `like`, whose values the tracer cannot see through."""
    raise NotImplementedError("It is only ever traced.")


@_stand_in.register_fake
def _(like: list[Tensor], reads: list[Tensor], role: str, group: int, member: int) -> list[Tensor]:
    def laid_out_as(x: Tensor) -> Tensor:
        offset = x.storage_offset()
        if isinstance(offset, int) and offset == 0:
            return x.new_empty_strided(x.shape, x.stride())
        memory = x.new_empty(x.untyped_storage().nbytes() // x.itemsize)
        return memory.as_strided(x.shape, x.stride(), offset)

    return [laid_out_as(x) for x in like]


_STAND_IN = torch.ops.stitch.stand_in.default


def decompose_folded(traced: ExportedProgram, table: dict[Any, Callable[..., Any]]) -> ExportedProgram:
    """`traced.run_decompositions(table)`, in time that follows the distinct layers. It uses `traced` up."""
    groups = repeated_layers(traced.graph)
    if groups:
        _fold(traced, groups)
    program = traced.run_decompositions(table)
    if groups:
        _unfold(program.graph, groups)
    return program


def _fold(traced: ExportedProgram, groups: Sequence[Sequence[Layer]]) -> None:
    folder = _Folder(traced.graph, groups)
    members = {layer.ops[0]: (g, m) for g, group in enumerate(groups) for m, layer in enumerate(group)}
    # The signature names the outputs' nodes, and has to follow when they are replaced.
    with traced.graph_module._set_replace_hook(traced.graph_signature.get_replace_hook()):
        for group, member in [members[node] for node in traced.graph.nodes if node in members]:
            folder.fold(group, member)
    for layer in (layer for group in groups for layer in group[1:]):
        for op in reversed(layer.ops):
            traced.graph.erase_node(op)
    traced.graph_module.recompile()


class _Folder:
    """Puts stand-ins in a graph, a layer at a time and in the graph's order.

    A stand-in for a layer gives the results that any layer of its set exposes, then each written input.
    """

    def __init__(self, graph: fx.Graph, groups: Sequence[Sequence[Layer]]) -> None:
        self.graph, self.groups = graph, groups
        self.exposed = [
            sorted({at for layer in group for at in layer.results if layer.input_behind(at) is None})
            for group in groups
        ]
        self.templates: dict[int, list[fx.Node]] = {}
        # A layer's `inputs` date from before any result was replaced.
        self.replaced: dict[fx.Node, fx.Node] = {}

    def fold(self, group: int, member: int) -> None:
        layer, exposed = self.groups[group][member], self.exposed[group]
        inputs = [self.replaced.get(x, x) for x in layer.inputs]
        readers = {at: set(layer.ops[at].users) - set(layer.ops) for at in layer.results}
        role, reads = ("repeat", inputs) if member else ("leave", self._enter(group, inputs))
        with self.graph.inserting_before(layer.ops[-1].next):
            values = _add_stand_in(layer, self.templates[group], reads, (role, group, member))
            stored = {
                at: _add(layer, aten.copy_.default, (inputs[at], new), inputs[at].meta["val"])
                for at, new in zip(layer.written, values[len(exposed) :], strict=True)
            }
        for at in layer.results:
            old, behind = layer.ops[at], layer.input_behind(at)
            self.replaced[old] = new = values[exposed.index(at)] if behind is None else stored[behind]
            old.replace_all_uses_with(new, readers[at].__contains__)

    def _enter(self, group: int, inputs: list[fx.Node]) -> list[fx.Node]:
        """Cuts the first layer of a set off from its inputs, and gives what it reads in their place."""
        layer = self.groups[group][0]
        with self.graph.inserting_before(layer.ops[0]):
            entered = _add_stand_in(layer, inputs, [], ("enter", group, 0))
        for old, new in zip(inputs, entered, strict=True):
            old.replace_all_uses_with(new, set(layer.ops).__contains__)
        results = [layer.ops[at] for at in self.exposed[group]]
        self.templates[group] = [*results, *(entered[at] for at in layer.written)]
        return entered


def _add_stand_in(layer: Layer, like: list[fx.Node], reads: list[fx.Node], tag: _Tag) -> list[fx.Node]:
    values = [x.meta["val"] for x in like]
    call = _add(layer, _STAND_IN, (like, reads, *tag), values)
    parts = [_add(layer, operator.getitem, (call, at), value) for at, value in enumerate(values)]
    # A reader, so that an unused layer stays: it may draw random numbers, or be the first of its set.
    _add(layer, aten._assert_tensor_metadata.default, (parts[0],), None)
    return parts


def _add(layer: Layer, target: Any, args: tuple[Any, ...], value: object) -> fx.Node:
    last = layer.ops[-1]
    node = last.graph.call_function(target, args)
    node.meta = {key: last.meta[key] for key in _ORIGIN_FIELDS if key in last.meta} | {"val": value}
    return node


def _unfold(graph: fx.Graph, groups: Sequence[Sequence[Layer]]) -> None:
    calls: dict[Any, Any] = {x.args[2:]: x for x in graph.find_nodes(op="call_function", target=_STAND_IN)}
    for number, (first, *others) in enumerate(groups):
        enter, leave = calls["enter", number, 0], calls["leave", number, 0]
        entered = _parts(enter)
        body = [node for node in _between(enter, leave) if node not in entered]
        results, afterwards = leave.args[:2]
        if any(entered.get(x) != at for at, x in enumerate(afterwards) if at not in first.written):
            raise RuntimeError(f"{first.path} changes an input through an op whose schema hides that.")
        for member, layer in enumerate(others, 1):
            repeat = calls["repeat", number, member]
            inputs = {x: repeat.args[1][at] for x, at in entered.items()}
            with graph.inserting_before(repeat):
                copies = _copy(body, inputs, first.path, layer.path)
            _dissolve(repeat, [copies.get(x, x) for x in results])
        _dissolve(leave, results)
        _dissolve(enter, enter.args[0])
    graph.eliminate_dead_code()


def _between(first: fx.Node, last: fx.Node) -> Iterator[fx.Node]:
    node = first
    while (node := node.next) is not last:
        yield node


def _parts(call: fx.Node) -> dict[fx.Node, Any]:
    return {part: part.args[1] for part in call.users}


def _copy(
    body: Sequence[fx.Node], inputs: Mapping[fx.Node, fx.Node], old: str, new: str
) -> dict[fx.Node, fx.Node]:
    """Copies the ops of the module at the path `old` for the one at `new`."""
    copies = dict(inputs)
    for node in body:
        copies[node] = node.graph.node_copy(node, lambda x: copies.get(x, x))
        copies[node].meta["nn_module_stack"] = {
            key: (new + path.removeprefix(old) if f"{path}.".startswith(f"{old}.") else path, kind)
            for key, (path, kind) in node.meta.get("nn_module_stack", {}).items()
        }
    return copies


def _dissolve(call: fx.Node, values: Sequence[fx.Node]) -> None:
    """Removes a stand-in, whose readers then read `values`."""
    for part, at in _parts(call).items():
        part.replace_all_uses_with(values[at])
        call.graph.erase_node(part)
    call.graph.erase_node(call)
