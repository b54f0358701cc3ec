"""Merged steps: any convex group of a plan's steps becomes one step, whose file someone else writes.

    a = x @ w;  b = softmax(a);  y = b @ v         three steps that pass `a` and `b` through the arena
    y = softmax(x @ w) @ v                         one step, which reads x, w and v

What the group reads and writes keeps its layout, so no other step's code changes.
"""

import hashlib
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from functools import cached_property

import networkx as nx

from stitch.errors import UsageError
from stitch.ir import ops
from stitch.ir.access import is_source, reach
from stitch.ir.graph import Node
from stitch.ir.naming import Numbering
from stitch.ir.types import DType, TensorType
from stitch.kernels.fallback.coded import CodedKernel
from stitch.planning.step_names import StepNames
from stitch.schedule.memory.arena import arrange_arena
from stitch.schedule.memory.output_reuse import reuse_outputs
from stitch.schedule.plan import Buffer, FusedPlan, Merge, Plan, Step, Storage
from stitch.schedule.roofline import roofline

Group = tuple[str, ...]

_NAMES_SHOWN = 6


class StepGraph:
    """The dependences between the steps of a plan without merges, and the steps that groups of them make."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.position = {name: position for position, name in enumerate(plan.by_name)}
        self.buffers, self.storages = _without_output_reuse(plan)
        self._node_position = {node.name: position for position, node in enumerate(plan.graph.nodes)}
        self._results = set(self._parts(plan.graph.results))
        self._readers: dict[str, set[str]] = defaultdict(set)
        for step in plan.by_name.values():
            for value in self._parts(step.reads):
                self._readers[value].add(step.name)

    @cached_property
    def dag(self) -> "nx.DiGraph[str]":
        """An edge to each step from the writers of what it reads, and the readers of what it overwrites."""
        dag = self.plan.dag()
        held: dict[str, str] = {}
        for step in self.plan.by_name.values():
            for value in (*step.reads, *step.writes):
                storage = self.buffers[value].storage
                if storage not in self.plan.eliminated_concats and held.get(storage, value) != value:
                    dag.add_edges_from((x, step.name) for x in self._readers[held[storage]] - {step.name})
                held[storage] = value
        return dag

    def group(self, names: Iterable[str]) -> Group:
        """`names` in the plan's order. Raises UsageError unless they can be one step."""
        group = tuple(sorted(set(names), key=self.position.__getitem__))
        packing = [name for name in group if self.position[name] < len(self.plan.packing)]
        if 0 < len(packing) < len(group):
            raise UsageError(
                f"{packing[0]} runs when weights are set, and {group[-1]} in every call.",
                f"Leave out {packing[0]}. A merged step can pack weights by itself.",
            )
        if between := self.between(group):
            raise UsageError(
                f"These steps cannot be one, as others must run between them: {listed(between)}.",
                "Add those, or take a range FIRST..LAST.",
            )
        return group

    def between(self, group: Group) -> list[str]:
        """The steps outside `group` on a path from it back to it. A convex group has none."""
        span = list(self.plan.by_name)[self.position[group[0]] : self.position[group[-1]] + 1]
        after, before = set(group), set(group)
        for name in span:
            if not after.isdisjoint(self.dag.pred[name]):
                after.add(name)
        for name in reversed(span):
            if not before.isdisjoint(self.dag.succ[name]):
                before.add(name)
        return [name for name in span if name in after and name in before and name not in group]

    def order(self, groups: Iterable[Group]) -> list[str] | None:
        """The steps in an order that can run, with each group's first for all of it. None if none can."""
        first = {name: group[0] for group in groups for name in group}
        merged: nx.DiGraph[str] = nx.DiGraph()
        merged.add_nodes_from(first.get(name, name) for name in self.dag)
        edges = ((first.get(a, a), first.get(b, b)) for a, b in self.dag.edges)
        merged.add_edges_from((a, b) for a, b in edges if a != b)
        try:
            return list(nx.lexicographical_topological_sort(merged, key=self.position.__getitem__))
        except nx.NetworkXUnfeasible:
            return None

    def step(self, group: Group) -> Step:
        """`group` as one step, before it has a workspace or packed weights."""
        plan, members = self.plan, [self.plan.by_name[name] for name in group]
        written = dict.fromkeys(value for member in members for value in member.writes)

        def is_read_whole(value: str) -> bool:
            # A concatenation with a part from the group is not whole yet, so the step puts it together.
            return value not in plan.eliminated_concats or written.keys().isdisjoint(self._parts([value]))

        found = reach(plan.graph, (value for member in members for value in member.reads), is_read_whole)[1]
        reads = [value for value in found if value not in written]
        writes = [x for x in written if x in self._results or not self._readers[x].issubset(group)]
        nodes = sorted(
            reach(plan.graph, writes, set(reads).__contains__)[0], key=self._node_position.__getitem__
        )
        cost = roofline(plan.graph, plan.target, nodes, reads, writes)
        name = _name_of(group)
        return Step(
            name=name,
            source=name,
            nodes=tuple(nodes),
            reads=tuple(reads),
            writes=tuple(writes),
            members=group,
            flops=cost.flops,
            bytes=cost.bytes,
            floor_us=cost.floor_us,
            strategy=CodedKernel(),
            reason=f"a written kernel in place of {listed(group)}",
        )

    def _parts(self, values: Iterable[str]) -> list[str]:
        """`values`, with each eliminated concatenation replaced by the parts that steps write."""
        return reach(self.plan.graph, values, lambda x: x not in self.plan.eliminated_concats)[1]


def _name_of(group: Group) -> str:
    """Such as `layers_0_up_to_down`, from `layers_0_up` and `layers_0_down`."""
    if len(group) == 1:
        return group[0]
    first, last = group[0].split("_"), group[-1].split("_")
    shared = next(i for i, word in enumerate(last) if i == len(last) - 1 or first[i : i + 1] != [word])
    return "_".join([*first, "to", *last[shared:]])


def listed(names: Sequence[str]) -> str:
    if len(names) <= _NAMES_SHOWN:
        return ", ".join(names)
    return f"{', '.join(names[: _NAMES_SHOWN - 1])} and {len(names) - _NAMES_SHOWN + 1} more"


def merge_steps(plan: Plan, merges: Sequence[Merge]) -> Plan:
    """`plan`, which has no merged step, with one for each group of `merges`. Others keep their sources."""
    if not merges:
        return plan
    steps = StepGraph(plan)
    groups = [group for merge in merges for group in merge.groups]
    replaced = [name for group in groups for name in group]
    is_sound = len(set(replaced)) == len(replaced) and plan.by_name.keys() >= set(replaced)
    if not is_sound or (order := steps.order(groups)) is None:
        raise UsageError("The merges do not fit the plan.", "Build again without --resume.")
    merger = _Merger(steps, set(replaced))
    for merge in merges:
        merger.add(merge)
    ordered = [merger.steps[name] for name in order]
    packing = [x for name, x in zip(order, ordered, strict=True) if steps.position[name] < len(plan.packing)]
    packing_names = {step.name for step in packing}
    return merger.plan(
        merges, [*packing, *merger.packers], [x for x in ordered if x.name not in packing_names]
    )


class _Merger:
    """A plan's parts while merged steps are added. `steps` has a merged one under its first member's name."""

    def __init__(self, base: StepGraph, replaced: Collection[str]) -> None:
        self.steps = {name: step for name, step in base.plan.by_name.items() if name not in replaced}
        self.packers: list[Step] = []
        self._base = base
        self._nodes = {node.name: node for node in base.plan.graph.nodes}
        self._buffers, self._storages = dict(base.buffers), dict(base.storages)
        # Names of steps are names of files too, so they differ in more than case.
        self._names = StepNames(name for step in self.steps.values() for name in (step.name, step.source))

    def add(self, merge: Merge) -> None:
        source = packing_source = ""
        for group in merge.groups:
            step = self._base.step(group)
            name = self._names.take(step.name)
            source = source or name
            kernel = CodedKernel(workspace_bytes=merge.workspace)
            step = step.model_copy(update={"name": name, "source": source, "strategy": kernel})
            if merge.packed_bytes:
                packer = self._packer(step, merge)
                packing_source = packing_source or packer.name
                self.packers.append(packer.model_copy(update={"source": packing_source}))
                step = step.model_copy(update={"reads": step.reads + packer.writes, "packer": packer.name})
            self.steps[group[0]] = step

    def plan(self, merges: Sequence[Merge], packing: Sequence[Step], steps: Sequence[Step]) -> Plan:
        base = self._base.plan
        self._drop_internal_values([*packing, *steps])
        parts = {
            "choices": base.choices.with_merges(*merges),
            "graph": replace(base.graph, nodes=tuple(self._nodes.values())),
            # As in any plan, outputs are reused before there are workspaces.
            "packing": [step.model_copy(update={"workspace": None}) for step in packing],
            "steps": [step.model_copy(update={"workspace": None}) for step in steps],
            "waits": {},
            "buffers": self._buffers,
            "storages": self._storages,
        }
        workspaces = {
            step.source: step.strategy.workspace_bytes
            if isinstance(step.strategy, CodedKernel)
            else (base.storages[step.workspace].nbytes if step.workspace else 0)
            for step in (*packing, *steps)
        }
        fused = reuse_outputs(FusedPlan.model_validate(base.fields() | parts))
        return Plan.model_validate(arrange_arena(fused, workspaces).fields())

    def _packer(self, step: Step, merge: Merge) -> Step:
        """The packing step that reads every weight of `step`, and the value that it writes."""
        plan = self._base.plan
        weights = tuple(filter(plan.is_weight, step.reads))
        keys = [plan.storages[plan.buffers[value].storage].key for value in weights]
        recipe = repr((merge.packing, keys, [plan.buffers[value] for value in weights]))
        key = f"{keys[0].partition('@')[0]}@{hashlib.sha256(recipe.encode()).hexdigest()[:16]}"
        packed = Numbering().free(f"{step.name}_packed", self._nodes.__contains__)
        # The graph cannot say what the bytes are, and no node reads them.
        self._nodes[packed] = Node(packed, ops.Full(0), (), TensorType((merge.packed_bytes,), DType.UINT8))
        self._buffers[packed] = Buffer(storage=packed, strides=(1,))
        self._storages[packed] = Storage(kind="packed", nbytes=merge.packed_bytes, key=key)
        name = self._names.take(f"{step.name}_pack")
        return Step(
            name=name,
            source=name,
            nodes=(packed,),
            reads=weights,
            writes=(packed,),
            members=step.members,
            flops=0,
            bytes=merge.packed_bytes,
            floor_us=0.0,
            strategy=CodedKernel(),
            reason=f"packs the weights of {step.name}",
        )

    def _drop_internal_values(self, steps: Sequence[Step]) -> None:
        """Takes the buffers from values that no step touches any more."""
        base = self._base.plan
        touched = [value for step in steps for value in (*step.reads, *step.writes)]
        wholes, parts = reach(
            base.graph, [*touched, *base.graph.results], lambda x: x not in base.eliminated_concats
        )
        kept = {*wholes, *parts}
        kept |= {name for name in base.buffers if is_source(base.graph[name])}
        kept |= {self._buffers[name].storage for name in kept} & base.eliminated_concats
        # A storage is named after a value in it. Where that has gone, one that overwrote it takes over.
        heirs: dict[str, str] = {}
        buffers = {}
        for name, buffer in self._buffers.items():
            if name in kept:
                heir = heirs.setdefault(buffer.storage, buffer.storage if buffer.storage in kept else name)
                buffers[name] = buffer.model_copy(update={"storage": heir})
        self._buffers = buffers
        self._storages = {heirs[name]: storage for name, storage in self._storages.items() if name in heirs}


def _without_output_reuse(plan: Plan) -> tuple[dict[str, Buffer], dict[str, Storage]]:
    """The buffers and storages, with each value that lay in an output's memory back in the arena."""
    buffers, storages = dict(plan.buffers), dict(plan.storages)
    outputs = set(plan.graph.outputs) - plan.eliminated_concats
    for name, buffer in plan.buffers.items():
        if buffer.storage in outputs and buffer.storage != name:
            buffers[name] = buffer.model_copy(update={"storage": name})
            storages[name] = Storage(kind="arena", nbytes=plan.graph[name].type.nbytes)
    return buffers, storages
