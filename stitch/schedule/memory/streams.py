"""The multi-stream schedule: which steps of a call run side by side in its CUDA graph.

Small steps that share no data, such as the branches of an Inception block, may overlap. That has two costs: a
step that does not follow the one before it loses PDL, and steps that overlap cannot share arena blocks.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from stitch.ir import ops
from stitch.ir.symbolic.expr import Size, evaluate
from stitch.schedule.plan import FusedPlan, FusedStep

# A step with a higher floor keeps the whole GPU busy, so two of them gain nothing from each other's company.
LARGE_US = 10.0
# A recurrent layer is bound by latency, which its floor leaves out.
RECURRENT_US = 50.0
# A step that would start less than this much sooner keeps its place, and with it PDL.
LEAST_HEAD_START_US = 3.0
# For each step, blocks of at most this much outlive their last use, or a quarter of the largest block.
LINGERING_BYTES = 32 << 20


@dataclass(frozen=True)
class StreamSchedule:
    """For each step, the steps that end before it starts, with bit i for step i."""

    before: tuple[int, ...]

    def waits(self, position: int) -> list[int]:
        """The fewest steps that imply all the others."""
        left, found = self.before[position], []
        while left:
            found.append(left.bit_length() - 1)
            left &= ~(self.before[found[-1]] | 1 << found[-1])
        return found[::-1]

    def by_name(self, steps: Sequence[FusedStep]) -> dict[str, tuple[str, ...]]:
        """As a plan's `waits`, which leave out every step that simply follows the one before it."""
        return {
            step.name: tuple(steps[other].name for other in waits)
            for position, step in enumerate(steps)
            if position and (waits := self.waits(position)) != [position - 1]
        }

    def lifetimes(self, users: Mapping[str, Sequence[int]]) -> dict[str, tuple[int, int]]:
        """The first step of each block, and the last that may touch the arena while the block is in use."""
        latest_beside = list(range(len(self.before)))
        for position in sorted({position for steps in users.values() for position in steps}):
            for other in _unordered(self.before[position], position):
                latest_beside[other] = position
        return {name: (steps[0], max(latest_beside[x] for x in steps)) for name, steps in users.items()}


def in_sequence(count: int) -> StreamSchedule:
    """The schedule in which each of `count` steps follows the one before it."""
    return StreamSchedule(tuple((1 << position) - 1 for position in range(count)))


def arena_users(plan: FusedPlan, steps: Sequence[FusedStep]) -> dict[str, list[int]]:
    """For each block of the arena, the positions of the `steps` that touch it."""
    users = defaultdict(list)
    for position, step in enumerate(steps):
        touched = dict.fromkeys(plan.buffers[value].storage for value in (*step.reads, *step.writes))
        for name in (*touched, *filter(None, [step.workspace])):
            if plan.storages[name].kind == "arena":
                users[name].append(position)
    return dict(users)


def propose_streams(plan: FusedPlan) -> StreamSchedule:
    """Lets each step start as early as its data allows, where that gains time and costs little memory.

    It takes no account of how the arena is packed: that must follow the schedule's `lifetimes`.
    """
    users = arena_users(plan, plan.steps)
    sizes = {name: evaluate(plan.storages[name].nbytes, plan.graph.example_sizes) for name in users}
    allowance = max(LINGERING_BYTES, max(sizes.values(), default=0) // 4)
    freed = [0] * len(plan.steps)
    for name, steps in users.items():
        freed[steps[-1]] += sizes[name]

    before: list[int] = []
    end_us: list[float] = []
    last_large: set[int] = set()
    for position, (step, waits) in enumerate(zip(plan.steps, _conflicts(plan), strict=True)):
        if step.floor_us > LARGE_US and not _is_recurrent(plan, step):
            waits, last_large = waits | last_large, {position}
        # The blocks of the steps that it overtakes stay alive beside its own. Past the allowance, it waits.
        earlier, lingering = _implied(before, waits), 0
        for other in _unordered(earlier, position):
            lingering += freed[other]
            if lingering > allowance and freed[other]:
                waits.add(other)
        start_us = max((end_us[other] for other in waits), default=0.0)
        if position and end_us[-1] - start_us < LEAST_HEAD_START_US:
            waits.add(position - 1)
            start_us = max(start_us, end_us[-1])
        before.append(_implied(before, waits))
        end_us.append(start_us + _duration_us(plan, step))
    return StreamSchedule(tuple(before))


def streams_of(plan: FusedPlan) -> StreamSchedule:
    """The plan's `waits`, with all that they imply."""
    positions = {step.name: position for position, step in enumerate(plan.steps)}
    before: list[int] = []
    for position in range(len(plan.steps)):
        before.append(_implied(before, (positions[name] for name in plan.waits_of(position))))
    return StreamSchedule(tuple(before))


def _implied(before: Sequence[int], waits: Iterable[int]) -> int:
    """The steps that have ended once those in `waits` have, as bits."""
    ended = 0
    for step in waits:
        ended |= before[step] | 1 << step
    return ended


def _unordered(ended: int, position: int) -> Iterator[int]:
    """The steps listed before `position` that are not among the bits of `ended`, the latest first."""
    left = ~ended & (1 << position) - 1
    while left:
        step = left.bit_length() - 1
        yield step
        left ^= 1 << step


class _Access(NamedTuple):
    step: int
    # The offset of the part of a concatenation that it touches. None is the whole storage.
    part: Size | None
    writes: bool

    def conflicts_with(self, other: "_Access") -> bool:
        overlaps = self.part is None or other.part is None or self.part == other.part
        return overlaps and (self.writes or other.writes)


def _conflicts(plan: FusedPlan) -> Iterator[set[int]]:
    """For each step, earlier ones that touch the same memory, where either of the two writes it."""
    parts = _concat_parts(plan)
    accesses: dict[str, list[_Access]] = defaultdict(list)
    for position, step in enumerate(plan.steps):
        found: set[int] = set()
        for value in (value for value in (*step.reads, *step.writes) if not plan.is_weight(value)):
            access = _Access(position, parts.get(value), value in step.writes)
            earlier = accesses[plan.buffers[value].storage]
            found.update(other.step for other in earlier if access.conflicts_with(other))
            earlier.append(access)
        yield found - {position}


def _concat_parts(plan: FusedPlan) -> dict[str, Size]:
    """The offset of each value that is an undivided part of a concatenation. Two such never overlap."""
    regions = {name: (b.storage, b.offset, plan.graph[name].type.numel) for name, b in plan.buffers.items()}
    wholes = {region for name, region in regions.items() if isinstance(plan.graph[name].op, ops.Concat)}
    divided = {storage for storage, _, _ in wholes}
    return {
        name: buffer.offset
        for name, buffer in plan.buffers.items()
        if buffer.storage in divided
        and regions[name] not in wholes
        and plan.graph[name].type.nbytes != plan.storages[buffer.storage].nbytes
    }


def _is_recurrent(plan: FusedPlan, step: FusedStep) -> bool:
    return any(isinstance(plan.graph[name].op, ops.Recurrent) for name in step.nodes)


def _duration_us(plan: FusedPlan, step: FusedStep) -> float:
    launch_us = 1e6 * plan.target.calibration.launch.stream_step_seconds
    return launch_us + step.floor_us + RECURRENT_US * _is_recurrent(plan, step)
