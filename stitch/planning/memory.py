"""Lets short-lived buffers share the arena."""

from collections.abc import Mapping
from typing import Literal

from stitch.ir.expr import Size, evaluate
from stitch.planning.plan import Plan, Step, Storage

ARENA_ALIGNMENT = 256
Phase = Literal["pack", "run"]


def arrange_arena(plan: Plan, workspaces: Mapping[str, Size]) -> Plan:
    """Adds each step's workspace, by source, and packs the arena at the example sizes, largest first."""
    storages = {name: storage for name, storage in plan.storages.items() if name in plan.buffers}
    phases: dict[Phase, list[Step]] = {"pack": list(plan.packing), "run": list(plan.steps)}
    for phase, steps in phases.items():
        lives: dict[str, tuple[int, int]] = {}
        for position, step in enumerate(steps):
            workspace = f"{step.name}.workspace" if workspaces[step.source] != 0 else None
            steps[position] = step.model_copy(update={"workspace": workspace})
            touched = [plan.buffers[value].storage for value in (*step.reads, *step.writes)]
            if workspace:
                storages[workspace] = Storage(kind="arena", nbytes=workspaces[step.source])
                touched.append(workspace)
            for name in (name for name in touched if storages[name].kind == "arena"):
                lives[name] = (lives.get(name, (position, position))[0], position)
        sizes = {name: _aligned(evaluate(storages[name].nbytes, plan.graph.example_sizes)) for name in lives}
        offsets = _first_fit(lives, sizes, len(steps))
        for rank, name in enumerate(sorted(lives, key=offsets.__getitem__)):
            timing = {"phase": phase, "first": lives[name][0], "last": lives[name][1], "rank": rank}
            storages[name] = storages[name].model_copy(update=timing)
    return plan.changed(packing=tuple(phases["pack"]), steps=tuple(phases["run"]), storages=storages)


def arena_offsets(plan: Plan, sizes: Mapping[str, int]) -> dict[str, tuple[int, int]]:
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


def _aligned(nbytes: int) -> int:
    return -(-nbytes // ARENA_ALIGNMENT) * ARENA_ALIGNMENT


def _first_fit(lives: Mapping[str, tuple[int, int]], sizes: Mapping[str, int], steps: int) -> dict[str, int]:
    taken: list[list[tuple[int, int]]] = [[] for _ in range(steps)]
    offsets = {}
    for name in sorted(lives, key=lambda name: -sizes[name]):
        during = taken[lives[name][0] : lives[name][1] + 1]
        offset = 0
        for start, end in sorted({span for spans in during for span in spans}):
            if offset + sizes[name] <= start:
                break
            offset = max(offset, end)
        offsets[name] = offset
        for spans in during:
            spans.append((offset, offset + sizes[name]))
    return offsets
