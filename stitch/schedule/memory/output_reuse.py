"""Output-buffer reuse: a large value lies in an output's memory, until the step that writes that output."""

from collections import Counter

from stitch.ir.symbolic.expr import evaluate
from stitch.schedule.memory.streams import arena_users
from stitch.schedule.plan import FusedPlan

# A step that touches an output is prepared again whenever that moves, which only a large saving is worth.
_LEAST_BYTES = 128 << 20


def reuse_outputs(plan: FusedPlan) -> FusedPlan:
    """Each output takes the largest values that fit, one after another in time."""
    sharers = Counter(buffer.storage for buffer in plan.buffers.values())
    users = arena_users(plan, plan.steps)
    sizes = {name: evaluate(plan.storages[name].nbytes, plan.graph.example_sizes) for name in users}
    large = [name for name in users if sizes[name] >= _LEAST_BYTES and sharers[name] == 1]
    buffers, storages = dict(plan.buffers), dict(plan.storages)
    for position, step in enumerate(plan.steps):
        for output in (x for x in step.writes if x in plan.graph.outputs and sharers[x] == 1):
            free = set(range(position))
            for name in sorted(large, key=lambda name: -sizes[name]):
                alive = set(range(users[name][0], users[name][-1] + 1))
                fits = plan.graph.bounds.at_most(plan.storages[name].nbytes, storages[output].nbytes)
                if name in storages and fits and alive <= free:
                    free -= alive
                    buffers[name] = buffers[name].model_copy(update={"storage": output})
                    del storages[name]
    reusing = plan.replace(buffers=buffers, storages=storages)
    return reusing if _peak_arena_bytes(reusing) + _LEAST_BYTES <= _peak_arena_bytes(plan) else plan


def _peak_arena_bytes(plan: FusedPlan) -> int:
    """The most bytes of the arena that are alive at one step."""
    alive = [0] * len(plan.steps)
    for name, steps in arena_users(plan, plan.steps).items():
        nbytes = evaluate(plan.storages[name].nbytes, plan.graph.example_sizes)
        for position in range(steps[0], steps[-1] + 1):
            alive[position] += nbytes
    return max(alive, default=0)
