"""Gives every stored value a buffer."""

import hashlib
from collections.abc import Sequence

from stitch.ir import ops
from stitch.ir.access import is_source
from stitch.ir.constant_values import packing_keys
from stitch.schedule.layout.assign import Placement
from stitch.schedule.plan import Buffer, FusedStep, Storage


def assign_buffers(
    placement: Placement, packing: Sequence[FusedStep], steps: Sequence[FusedStep]
) -> tuple[dict[str, Buffer], dict[str, Storage]]:
    """The buffers by value, and their storages.

    Arena blocks still lack their lifetimes and ranks, which `arrange_arena` adds.
    """
    graph = placement.graph
    keys = packing_keys(graph, placement.constants)
    read_per_call = {name for step in steps for name in step.reads}
    used = {name for step in (*packing, *steps) for name in (*step.reads, *step.writes)}
    used |= {*graph.mutations, *(node.name for node in (*graph.inputs, *graph.draws))}
    used |= placement.eliminated_concats
    buffers: dict[str, Buffer] = {}
    storages: dict[str, Storage] = {}
    for node in (node for node in graph.nodes if node.name in used):
        strides, nbytes = placement.layouts.strides(node), node.type.nbytes
        if node.name in placement.concat_slots:
            whole, offset = placement.concat_slots[node.name]
            buffers[node.name] = Buffer(storage=whole, strides=strides, offset=offset)
            continue
        storage = (
            buffers[placement.overwrites[node.name]].storage
            if node.name in placement.overwrites
            else node.name
        )
        buffers[node.name] = Buffer(storage=storage, strides=strides)
        if isinstance(node.op, ops.Input | ops.Random):
            is_input = isinstance(node.op, ops.Input)
            storages[storage] = Storage(
                kind="input" if is_input else "draw", nbytes=nbytes, position=node.op.position
            )
        elif isinstance(node.op, ops.Weight):
            is_state = node.name in graph.mutations
            storages[storage] = Storage(
                kind="state" if is_state else "weight", nbytes=nbytes, key=node.op.key
            )
        elif node.name in graph.outputs:
            storages[storage] = Storage(kind="output", nbytes=nbytes, position=graph.outputs.index(node.name))
        elif node.name in placement.constants and node.name in read_per_call:
            layout = hashlib.sha256(repr(strides).encode()).hexdigest()[:4]
            storages[storage] = Storage(kind="packed", nbytes=nbytes, key=keys[node.name] + layout)
        elif not is_source(graph[storage]):
            storages.setdefault(storage, Storage(kind="arena", nbytes=nbytes))
    return buffers, storages
