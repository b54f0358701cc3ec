"""Packs the arena: the one allocation that intermediate values and workspaces share, by their lifetimes."""

from collections.abc import Mapping
from typing import Literal

from stitch.ir.choices import discrete_choices
from stitch.ir.symbolic.expr import Size, evaluate
from stitch.schedule.memory.streams import (
    LINGERING_BYTES,
    StreamSchedule,
    arena_users,
    in_sequence,
    propose_streams,
)
from stitch.schedule.plan import FusedPlan, FusedStep, Storage

ARENA_ALIGNMENT = 256
# Of one discrete choice: the experts of 16,384 tokens, out of 128.
_MOST_KEPT_BYTES = 16 << 20
Phase = Literal["pack", "run"]


def arrange_arena(plan: FusedPlan, workspaces: Mapping[str, Size]) -> FusedPlan:
    """Adds each step's workspace, by source, then schedules the streams and packs the arena for them.

    Steps run side by side only if that needs little more memory. Packing is at the example sizes.
    """
    storages = {name: storage for name, storage in plan.storages.items() if name in plan.buffers}

    def with_workspace(step: FusedStep) -> FusedStep:
        name = f"{step.name}.workspace" if workspaces[step.source] != 0 else None
        if name:
            storages[name] = Storage(kind="arena", nbytes=workspaces[step.source])
        return step.model_copy(update={"workspace": name})

    packing, steps = (tuple(map(with_workspace, phase)) for phase in (plan.packing, plan.steps))
    plan = plan.replace(packing=packing, steps=steps, storages=storages)
    packing_blocks, _ = _pack(plan, "pack", in_sequence(len(packing)))
    blocks, least = _pack(plan, "run", in_sequence(len(steps)))
    waits = {}
    if (schedule := propose_streams(plan)) != in_sequence(len(steps)):
        roomy_blocks, needed = _pack(plan, "run", schedule)
        if needed <= least + max(least // 4, 2 * LINGERING_BYTES):
            blocks, waits = roomy_blocks, schedule.by_name(steps)
    return plan.replace(storages=storages | packing_blocks | blocks, waits=waits)


def arena_offsets(plan: FusedPlan, sizes: Mapping[str, int]) -> dict[str, tuple[int, int]]:
    """Where each block of a call's arena starts and ends."""
    blocks = {name: s for name, s in plan.storages.items() if s.kind == "arena" and s.phase == "run"}
    tops = [0] * len(plan.steps)
    spans = {}
    for name, block in sorted(blocks.items(), key=lambda item: item[1].rank):
        alive = slice(block.first, block.last + 1)
        start = max(tops[alive])
        spans[name] = start, start + _aligned(evaluate(block.nbytes, sizes))
        tops[alive] = [spans[name][1]] * len(tops[alive])
    return spans


def _pack(plan: FusedPlan, phase: Phase, schedule: StreamSchedule) -> tuple[dict[str, Storage], int]:
    """The phase's blocks with their lifetimes and ranks, and the bytes that they take."""
    steps = plan.packing if phase == "pack" else plan.steps
    lifetimes = schedule.lifetimes(arena_users(plan, steps))
    sizes = {
        name: _aligned(evaluate(plan.storages[name].nbytes, plan.graph.example_sizes)) for name in lifetimes
    }
    # The Verifier reads a router's choices after the call, to judge what follows them.
    for name in plan.graph.analysis(discrete_choices):
        if name in lifetimes and sizes[name] <= _MOST_KEPT_BYTES:
            lifetimes[name] = (lifetimes[name][0], len(steps) - 1)
    offsets = _first_fit(lifetimes, sizes, len(steps))
    blocks = {}
    for rank, name in enumerate(sorted(lifetimes, key=offsets.__getitem__)):
        timing = {"phase": phase, "first": lifetimes[name][0], "last": lifetimes[name][1], "rank": rank}
        blocks[name] = plan.storages[name].model_copy(update=timing)
    return blocks, max((offsets[name] + sizes[name] for name in lifetimes), default=0)


def _aligned(nbytes: int) -> int:
    return -(-nbytes // ARENA_ALIGNMENT) * ARENA_ALIGNMENT


def _first_fit(
    lifetimes: Mapping[str, tuple[int, int]], sizes: Mapping[str, int], steps: int
) -> dict[str, int]:
    """Gives each block, the largest first, the lowest offset that is free for all its lifetime."""
    taken: list[list[tuple[int, int]]] = [[] for _ in range(steps)]
    offsets = {}
    for name in sorted(lifetimes, key=lambda name: -sizes[name]):
        during = taken[lifetimes[name][0] : lifetimes[name][1] + 1]
        offset = 0
        for start, end in sorted({span for spans in during for span in spans}):
            if offset + sizes[name] <= start:
                break
            offset = max(offset, end)
        offsets[name] = offset
        for spans in during:
            spans.append((offset, offset + sizes[name]))
    return offsets
