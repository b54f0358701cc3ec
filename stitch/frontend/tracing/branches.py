"""Turns `torch.cond` into both of its branches and a choice between their results."""

import operator
from typing import Any

import torch
from torch import Tensor, fx
from torch.export import ExportedProgram
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

aten = torch.ops.aten

_COMPARISONS = {
    getattr(operator, name): getattr(aten, name).Scalar for name in ("eq", "ne", "lt", "le", "gt", "ge")
}
_DIVISIONS = (aten.div, aten.floor_divide, aten.remainder, aten.fmod)


def inline_branches(program: ExportedProgram) -> None:
    """Leaves alone a `cond` that cannot run both ways, which is then refused like any op."""
    graph, root = program.graph, program.graph_module
    with root._set_replace_hook(program.graph_signature.get_replace_hook()):
        _inline_all(graph, root)


def _inline_all(graph: fx.Graph, root: Any) -> None:
    for call in graph.find_nodes(op="call_function", target=torch.ops.higher_order.cond):
        predicate, *names, operands = call.args
        branches = [root.get_submodule(name.target) for name in names]
        for branch in branches:
            _inline_all(branch.graph, branch)
        if not all(_is_safe(branch.graph) for branch in branches) or has_free_unbacked_symbols(
            call.meta["val"]
        ):
            continue
        with graph.inserting_before(call):
            if (condition := _condition(call, predicate)) is None:
                continue
            opposite = _add(call, aten.logical_not.default, (condition,), condition.meta["val"])
            taken = zip(branches, (condition, opposite), strict=True)
            results = [_inline(call, branch.graph, operands, is_taken) for branch, is_taken in taken]
            for part in list(call.users):
                choices = (condition, *(result[part.args[1]] for result in results))
                part.replace_all_uses_with(_add(call, aten.where.self, choices, part.meta["val"]))
        for dead in (*call.users, call):
            graph.erase_node(dead)


def _is_safe(branch: fx.Graph) -> bool:
    """Whether running it changes nothing and cannot fail, and gives only tensors."""
    for node in branch.nodes:
        is_random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
        if is_random or node.target is torch.ops.higher_order.cond or _may_fail(node):
            return False
    results: Any = branch.output_node().args[0]
    return all(isinstance(x, fx.Node) and isinstance(x.meta.get("val"), Tensor) for x in results)


def _may_fail(node: fx.Node) -> bool:
    """Whether it divides integers by a tensor, or reads a number that may serve as an index."""
    packet = getattr(node.target, "overloadpacket", None)
    is_division = packet in _DIVISIONS and isinstance(node.args[1], fx.Node)
    return packet is aten._local_scalar_dense or (is_division and not node.meta["val"].is_floating_point())


def _condition(call: fx.Node, predicate: Any) -> fx.Node | None:
    """The predicate as a tensor of rank 0, if it is a tensor or a comparison of numbers."""
    value, like = predicate.meta["val"], call.meta["val"][0]
    with like.fake_mode:
        if isinstance(value, Tensor):
            scalar = _add(call, aten.view.default, (predicate, []), value.new_empty(()))
            return _add(call, aten.ne.Scalar, (scalar, 0), value.new_empty((), dtype=torch.bool))
        if predicate.target not in _COMPARISONS:
            return None
        left, right = predicate.args
        number = _add(call, aten.scalar_tensor.default, (left,), like.new_empty((), dtype=torch.float64))
        return _add(
            call, _COMPARISONS[predicate.target], (number, right), like.new_empty((), dtype=torch.bool)
        )


def _inline(call: fx.Node, branch: fx.Graph, operands: Any, is_taken: fx.Node) -> Any:
    """Copies a branch. Its indices may be out of range unless it is taken, and so are otherwise zeros."""
    copies = dict(zip(branch.find_nodes(op="placeholder"), operands, strict=True))
    results = call.graph.graph_copy(branch, copies)

    def guarded(index: fx.Node) -> fx.Node:
        return _add(call, aten.mul.Tensor, (index, is_taken), index.meta["val"])

    for node in (copies[x] for x in branch.nodes if isinstance(x.target, torch._ops.OpOverload)):
        for position, (parameter, given) in enumerate(
            zip(node.target._schema.arguments, node.args, strict=False)
        ):
            if parameter.name in ("index", "indices") and "Tensor" in str(parameter.type):
                with call.graph.inserting_before(node):
                    node.update_arg(position, fx.map_arg(given, guarded))
    return results


def _add(call: fx.Node, target: Any, args: tuple[Any, ...], value: Tensor) -> fx.Node:
    node = call.graph.call_function(target, args)
    node.meta = {key: call.meta[key] for key in ("nn_module_stack", "stack_trace") if key in call.meta}
    node.meta["val"] = value
    return node
