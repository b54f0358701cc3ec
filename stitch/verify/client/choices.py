"""Reads the discrete choices of a build's last call, which stay in its arena."""

from collections.abc import Mapping
from itertools import takewhile

import torch
from torch import Tensor

from stitch.ir.choices import discrete_choices
from stitch.ir.graph import Graph
from stitch.ir.symbolic.expr import evaluate, evaluate_shape
from stitch.schedule.memory.arena import arena_offsets
from stitch.schedule.plan import Plan
from stitch.verify.client.handle import Handle
from stitch.verify.client.replies import read_tensors
from stitch.verify.client.session import Session


def kept_choices(graph: Graph, plan: Plan | None) -> list[str]:
    """The choices of the model's `graph` that `plan` makes too, and that no later step overwrites.

    They end before the first that is not, since a choice can be judged only once the earlier ones are known.
    """

    def is_kept(name: str) -> bool:
        if plan is None or name not in plan.buffers:
            return False
        storage, ours = plan.storages[plan.buffers[name].storage], plan.graph[name]
        is_same = (ours.op, ours.type) == (graph[name].op, graph[name].type)
        return is_same and (storage.kind, storage.phase, storage.last) == (
            "arena",
            "run",
            len(plan.steps) - 1,
        )

    return list(takewhile(is_kept, graph.analysis(discrete_choices)))


def read_choices(
    session: Session, handle: Handle, plan: Plan, names: list[str], sizes: Mapping[str, int]
) -> dict[str, Tensor]:
    shapes = {name: evaluate_shape(plan.graph[name].shape, sizes) for name in names}
    like = {name: torch.empty(shape, dtype=torch.int64, device="meta") for name, shape in shapes.items()}
    spans = arena_offsets(plan, sizes)
    places = [
        {
            "size": shapes[name],
            "stride": evaluate_shape(buffer.strides, sizes),
            "storage_offset": spans[buffer.storage][0] // torch.int64.itemsize
            + evaluate(buffer.offset, sizes),
        }
        for name, buffer in ((name, plan.buffers[name]) for name in like)
    ]
    nbytes = sum(x.nbytes for x in like.values())
    return read_tensors(session.ask(handle, "read_arena", nbytes, places=places), like)
