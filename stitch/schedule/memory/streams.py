"""Which steps of a call run side by side in its CUDA graph."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from stitch.ir import ops
from stitch.ir.symbolic.expr import evaluate
from stitch.schedule.plan import FusedPlan, FusedStep

# A step with a higher floor keeps the whole GPU busy, so two of them gain nothing from each other's company.
LARGE_US = 10.0
# A recurrent layer is bound by latency, which its floor leaves out.
RECURRENT_US = 50.0
# A step that would start less than this much sooner keeps its place, and with it its early launch.
LEAST_HEAD_START_US = 3.0
# For each step, blocks of at most this much outlive their last use, or a quarter of the largest block.
LINGERING_BYTES = 32 << 20


@dataclass(frozen=True)
class Branches:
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

    def lives(self, users: Mapping[str, Sequence[int]]) -> dict[str, tuple[int, int]]:
        """The first step of each block, and the last that may touch the arena while the block is in use."""
        latest_beside = list(range(len(self.before)))
        for position in sorted({position for steps in users.values() for position in steps}):
            for other in _members(~self.before[position] & (1 << position) - 1):
                latest_beside[other] = position
        return {name: (steps[0], max(latest_beside[x] for x in steps)) for name, steps in users.items()}


def in_sequence(count: int) -> Branches:
    return Branches(tuple((1 << position) - 1 for position in range(count)))


def arena_users(plan: FusedPlan, steps: Sequence[FusedStep]) -> dict[str, list[int]]:
    users = defaultdict(list)
    for position, step in enumerate(steps):
        touched = dict.fromkeys(plan.buffers[value].storage for value in (*step.reads, *step.writes))
        for name in (*touched, *filter(None, [step.workspace])):
            if plan.storages[name].kind == "arena":
                users[name].append(position)
    return dict(users)


def propose_branches(plan: FusedPlan) -> Branches:
    """Takes no account of how the arena is packed, which must follow its `lives`."""
    users = arena_users(plan, plan.steps)
    sizes = {name: evaluate(plan.storages[name].nbytes, plan.graph.example_sizes) for name in users}
    allowance = max(LINGERING_BYTES, max(sizes.values(), default=0) // 4)
    freed = [0] * len(plan.steps)
    for name, steps in users.items():
        freed[steps[-1]] += sizes[name]

    before: list[int] = []
    ends: list[float] = []
    last_large: list[int] = []
    for position, (step, needed) in enumerate(zip(plan.steps, _conflicts(plan), strict=True)):
        if step.floor_us > LARGE_US and not _is_recurrent(plan, step):
            needed, last_large = needed | set(last_large), [position]
        earlier = 0
        for other in needed:
            earlier |= before[other] | 1 << other
        lingering = 0
        for other in _members(~earlier & (1 << position) - 1):
            lingering += freed[other]
            if lingering > allowance and freed[other]:
                needed.add(other)
                earlier |= before[other] | 1 << other
        start = max((ends[other] for other in needed), default=0.0)
        if position and ends[-1] - start < LEAST_HEAD_START_US:
            earlier |= before[-1] | 1 << position - 1
            start = max(start, ends[-1])
        before.append(earlier)
        ends.append(start + _duration(plan, step))
    return Branches(tuple(before))


def branches_of(plan: FusedPlan) -> Branches:
    """The plan's `waits`, with all that they imply."""
    positions = {step.name: position for position, step in enumerate(plan.steps)}
    before: list[int] = []
    for position in range(len(plan.steps)):
        earlier = 0
        for other in map(positions.__getitem__, plan.waits_of(position)):
            earlier |= before[other] | 1 << other
        before.append(earlier)
    return Branches(tuple(before))


def _conflicts(plan: FusedPlan) -> Iterator[set[int]]:
    """For each step, earlier ones that touch the same memory, where either of the two writes it."""
    parts = _parts(plan)
    accesses: dict[str, list[tuple[int, object, bool]]] = defaultdict(list)
    for position, step in enumerate(plan.steps):
        found = set()
        for value in (value for value in (*step.reads, *step.writes) if not plan.is_weight(value)):
            earlier, part, writes = (
                accesses[plan.buffers[value].storage],
                parts.get(value),
                value in step.writes,
            )
            for other, other_part, other_writes in earlier:
                if (writes or other_writes) and (part is None or other_part in (None, part)):
                    found.add(other)
            earlier.append((position, part, writes))
        yield found - {position}


def _parts(plan: FusedPlan) -> dict[str, object]:
    """The offset of each value that is an undivided part of a concatenation. Two such never overlap."""
    places = {name: (b.storage, b.offset, plan.graph[name].type.numel) for name, b in plan.buffers.items()}
    wholes = {place for name, place in places.items() if isinstance(plan.graph[name].op, ops.Concat)}
    divided = {storage for storage, _, _ in wholes}
    return {
        name: place[1]
        for name, place in places.items()
        if place[0] in divided
        and place not in wholes
        and plan.graph[name].type.nbytes != plan.storages[place[0]].nbytes
    }


def _is_recurrent(plan: FusedPlan, step: FusedStep) -> bool:
    return any(isinstance(plan.graph[name].op, ops.Recurrent) for name in step.nodes)


def _duration(plan: FusedPlan, step: FusedStep) -> float:
    launch_us = 1e6 * plan.target.calibration.launch.stream_step_seconds
    return launch_us + step.floor_us + RECURRENT_US * _is_recurrent(plan, step)


def _members(steps: int) -> Iterator[int]:
    """The latest first."""
    while steps:
        yield steps.bit_length() - 1
        steps ^= 1 << steps.bit_length() - 1
