"""Finds the calls of modules that left the same ops in a trace, such as the layers of a transformer.

Only the trace is compared, never the modules. So two layers that look alike and differ in an attribute, a
window or a hook are told apart by what they did, and two that differ in a `layer_idx` alone are the same.
"""

import operator
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby

import torch
from torch import Tensor, fx
from torch.utils._pytree import tree_leaves

from stitch.frontend.blame import origin_in_trace
from stitch.frontend.program.state import memory_of
from stitch.frontend.tracing.keys import NUMBERS, key_of

aten = torch.ops.aten

_READ_SIZES = (
    aten.sym_size.int,
    aten.sym_stride.int,
    aten.sym_numel.default,
    aten.sym_storage_offset.default,
)
# What stands in for a call costs about as much as this many ops.
_FEWEST_OPS = 6


@dataclass(frozen=True)
class Layer:
    """One call of the module at `path`. `ops` leaves out the arithmetic on sizes, which layers share."""

    path: str
    ops: list[fx.Node]

    @cached_property
    def inputs(self) -> list[fx.Node]:
        """The tensors that it takes from outside, weights included, in the order of their first use."""
        own = set(self.ops)
        used = (x for op in self.ops for x in op.all_input_nodes if x not in own and not is_size(x))
        return list(dict.fromkeys(used))

    @cached_property
    def written(self) -> list[int]:
        """The positions of the inputs that it changes in place."""
        memory = {each for op in self.ops for each in memory_written(op)}
        return [at for at, x in enumerate(self.inputs) if _memory(x) in memory]

    @cached_property
    def results(self) -> list[int]:
        """The positions of the ops whose values are read outside."""
        own = set(self.ops)
        return [at for at, op in enumerate(self.ops) if not own.issuperset(op.users)]

    def input_behind(self, result: int) -> int | None:
        """The position of the written input that a result is, as that of `cache.index_copy_(...)` is."""
        op = self.ops[result]
        same = (at for at in self.written if _memory(self.inputs[at]) == _memory(op))
        return next((at for at in same if _value_key(self.inputs[at]) == _value_key(op)), None)


def repeated_layers(graph: fx.Graph) -> list[list[Layer]]:
    """Sets of calls that do the same, each in the graph's order. They are the outermost ones that repeat."""
    ops = [node for node in graph.nodes if node.op == "call_function" and not is_size(node)]
    mutable = {memory for op in ops for memory in memory_written(op)}
    found: list[list[Layer]] = []
    pending, depth = [ops], 0
    while pending:
        calls = [call for ops in pending for call in _calls_at(ops, depth) if len(call.ops) >= _FEWEST_OPS]
        alike = [group for group in _grouped(calls, mutable) if len(group) > 1]
        taken = {id(call) for group in alike for call in group}
        found += alike
        pending, depth = [call.ops for call in calls if id(call) not in taken], depth + 1
    return found


def is_size(node: fx.Node) -> bool:
    """Whether it is a size or arithmetic on numbers, which does not depend on its place in the graph."""
    if not _is_number(node):
        return False
    return node.target in _READ_SIZES or all(map(_is_number, node.all_input_nodes))


def module_of(node: fx.Node) -> str:
    """The path of the innermost module that an op ran in."""
    return str(next(reversed(node.meta.get("nn_module_stack", {}).values()), ("",))[0])


def _calls_at(ops: Sequence[fx.Node], depth: int) -> Iterator[Layer]:
    def call_of(op: fx.Node) -> tuple[str, str] | None:
        stack = list(op.meta.get("nn_module_stack", {}).items())
        return (stack[depth][0], stack[depth][1][0]) if depth < len(stack) else None

    return (Layer(call[1], list(run)) for call, run in groupby(ops, call_of) if call)


def _grouped(calls: Sequence[Layer], mutable: set[object]) -> Iterator[list[Layer]]:
    by_length: dict[int, list[Layer]] = defaultdict(list)
    for call in calls:
        by_length[len(call.ops)].append(call)
    for candidates in (each for each in by_length.values() if len(each) > 1):
        groups: dict[Hashable, list[Layer]] = defaultdict(list)
        for call in candidates:
            if _is_self_contained(call, mutable):
                groups[_structure(call)].append(call)
        yield from groups.values()


def _structure(layer: Layer) -> Hashable:
    """All that decides what the layer's ops become, and where a report says that they are from."""
    places = {node: at for at, node in enumerate([*layer.inputs, *layer.ops])}

    def operand(node: fx.Node) -> Hashable:
        return ("value", places[node]) if node in places else _value_key(node)

    def described(op: fx.Node) -> Hashable:
        origin = origin_in_trace(op.meta.get("stack_trace") or "", module_of(op).removeprefix(layer.path))
        kinds = [kind for _, kind in op.meta["nn_module_stack"].values()]
        return op.target, key_of((op.args, op.kwargs), operand), origin, kinds[-1]

    return tuple(map(_value_key, layer.inputs)), tuple(map(described, layer.ops))


def _is_self_contained(layer: Layer, mutable: set[object]) -> bool:
    """Whether a function of its inputs can stand in for the layer, given the memory that anything writes."""
    if not all(map(is_plain_op, layer.ops)):
        return False
    results = [layer.ops[at] for at in layer.results]
    if not all(isinstance(x.meta.get("val"), Tensor) and _memory(x) for x in (*layer.inputs, *results)):
        return False
    if any(is_size(user) for x in results for user in x.users):
        return False
    # A stand-in has memory of its own, so a write would not reach it through another name.
    fresh = [layer.ops[at] for at in layer.results if layer.input_behind(at) is None]
    shared = [memory for x in (*layer.inputs, *fresh) if (memory := _memory(x)) in mutable]
    return bool(layer.inputs and (results or layer.written)) and len(shared) == len(set(shared))


def is_plain_op(op: fx.Node) -> bool:
    """Whether a copy of the node does the same. A number read from a tensor has a symbol of its own."""
    if _is_number(op):
        return False
    if not isinstance(op.target, torch._ops.OpOverload):
        return op.target is operator.getitem
    # `t_()` changes a tensor's strides, where a copy would change only its values.
    return torch.Tag.inplace_view not in op.target.tags or op.target is aten.detach_.default


def memory_written(op: fx.Node) -> list[object]:
    """What an op changes in place. A higher-order op may change any operand."""
    if isinstance(op.target, torch._ops.HigherOrderOperator):
        return [_memory(x) for x in op.all_input_nodes]
    if not isinstance(op.target, torch._ops.OpOverload) or torch.Tag.inplace_view in op.target.tags:
        return []
    schema = op.target._schema
    given = dict(zip((parameter.name for parameter in schema.arguments), op.args, strict=False)) | op.kwargs
    names = [each.name for each in schema.arguments if each.alias_info and each.alias_info.is_write]
    # The norms' schemas do not admit to these.
    if given.get("training") or given.get("use_input_stats"):
        names += ["running_mean", "running_var"]
    return [_memory(x) for name in names for x in tree_leaves(given.get(name)) if isinstance(x, fx.Node)]


def _is_number(node: fx.Node) -> bool:
    return isinstance(node.meta.get("val"), (*NUMBERS, int, float))


def _memory(node: fx.Node) -> object:
    return memory_of(node.meta.get("val"))


def _value_key(node: fx.Node) -> Hashable:
    return key_of(node.meta["val"])
