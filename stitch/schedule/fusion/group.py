"""Groups roots into steps. Each root, in order, joins a group that it reads from if one can take it."""

from __future__ import annotations

from dataclasses import dataclass, field
from itertools import islice

import networkx as nx

from stitch.ir import ops
from stitch.ir.access import is_direct, is_heavy_op, is_product, is_source, reach, work_shape
from stitch.ir.graph import Node
from stitch.ir.symbolic.expr import evaluate
from stitch.schedule.fusion.direct_convolution import fits, fused_problem
from stitch.schedule.fusion.epilogue import find_epilogue
from stitch.schedule.fusion.loop_nest import find_nest
from stitch.schedule.fusion.pooled_epilogue import find_pooling
from stitch.schedule.layout.assign import Placement
from stitch.schedule.layout.concat_elimination import written_parts
from stitch.schedule.plan import Domain, PassOptions
from stitch.target.spec import Target

_MAX_MEMBERS = 12
_TINY = 4096


@dataclass(eq=False)
class Group:
    """`ancestors` has a bit for the `number` of every group that must run earlier."""

    number: int
    members: list[Node]
    ancestors: int = 0
    parents: set[Group] = field(default_factory=set)
    nodes: list[str] = field(default_factory=list)
    reads: list[str] = field(default_factory=list)
    writes: list[str] = field(default_factory=list)
    domain: Domain | None = None


def fuse(placement: Placement, roots: set[str], choices: PassOptions, target: Target) -> list[Group]:
    """The groups in an order in which they can run."""
    return _Fuser(placement, roots, choices, target).run()


class _Fuser:
    def __init__(self, placement: Placement, roots: set[str], choices: PassOptions, target: Target) -> None:
        self.target = target
        self.placement, self.graph, self.roots = placement, placement.graph, roots
        self.fuse_epilogues = choices.fuse_epilogues
        self.asked = {name: group for group in choices.groups for name in group}
        self.position = {node.name: position for position, node in enumerate(self.graph.nodes)}
        self.groups: list[Group] = []
        self.group_of: dict[str, Group] = {}
        ordered = [
            node for node in self.graph.nodes if node.name in roots and node.name not in placement.assembled
        ]
        self.reads = {x.name: reach(self.graph, x.inputs, self._in_memory)[1] for x in ordered}
        self.parts = {
            name: written_parts(self.graph, placement.assembled, name) for name in placement.assembled
        }
        self.readers: dict[str, list[str]] = {node.name: [] for node in self.graph.nodes}
        for name, reads in self.reads.items():
            for read in reads:
                self.readers[read].append(name)
        self.stored = {*self.graph.results, *placement.within}

    def run(self) -> list[Group]:
        for name in self.reads:
            self._add(self.graph[name])
        order: nx.DiGraph[int] = nx.DiGraph()
        order.add_nodes_from(group.number for group in self.groups)
        for group in self.groups:
            self._finish(group)
            order.add_edges_from((parent.number, group.number) for parent in group.parents)
        return [self.groups[number] for number in nx.lexicographical_topological_sort(order)]

    def _in_memory(self, name: str) -> bool:
        return name in self.roots or is_source(self.graph[name])

    def _add(self, node: Node) -> None:
        overwritten = self.placement.inside.get(node.name)
        earlier = [*self.reads[node.name], *(self.readers[overwritten] if overwritten else [])]
        earlier += self._parts_read(node)
        parents = {self.group_of[name] for name in earlier if name in self.group_of}
        group = next((g for g in self._candidates(node, parents) if self._can_join(g, node, parents)), None)
        if group is None:
            group = Group(len(self.groups), [])
            self.groups.append(group)
        group.members.append(node)
        self.group_of[node.name] = group
        group.parents |= parents - {group}
        ancestors = group.ancestors
        for parent in parents - {group}:
            ancestors |= parent.ancestors | 1 << parent.number
        if ancestors != group.ancestors and len(group.members) > 1:
            for later in self.groups:
                later.ancestors |= ancestors if later.ancestors >> group.number & 1 else 0
        group.ancestors = ancestors

    def _parts_read(self, node: Node) -> list[str]:
        return [part for read in self.reads[node.name] for part in self.parts.get(read, ())]

    def _candidates(self, node: Node, parents: set[Group]) -> list[Group]:
        if is_heavy_op(node):
            return []
        candidates = [self.group_of[name] for name in self.asked.get(node.name, ()) if name in self.group_of]
        candidates += sorted(parents, key=lambda group: -group.number)
        if isinstance(node.op, ops.Reduce):
            # Reductions of the same data share one pass over it.
            for read in self.reads[node.name]:
                for name in self.readers[read][:_MAX_MEMBERS]:
                    other = self.graph[name]
                    alike = isinstance(other.op, ops.Reduce) and other.op.dims == node.op.dims
                    if alike and name in self.group_of and self._same_work(node, other):
                        candidates.append(self.group_of[name])
        elif self._is_tiny_update(node):
            # Counters and the like cost nothing but their launch, so they share one.
            tiny = (g for g in reversed(self.groups) if self._is_tiny_update(g.members[0]))
            candidates += islice((g for g in tiny if g.members[0].type == node.type), 1)
        return candidates

    def _is_tiny_update(self, node: Node) -> bool:
        is_update = isinstance(node.op, ops.Pointwise) and node.name in self.placement.inside
        return is_update and evaluate(node.type.numel, self.graph.example_sizes) <= _TINY

    def _same_work(self, node: Node, other: Node) -> bool:
        return work_shape(self.graph, node) == work_shape(self.graph, other)

    def _can_join(self, group: Group, node: Node, parents: set[Group]) -> bool:
        lead, constants = group.members[0], self.placement.constants
        if len(group.members) >= _MAX_MEMBERS or (lead.name in constants) != (node.name in constants):
            return False
        if any(parent.ancestors >> group.number & 1 for parent in parents):
            return False
        # A write in place must not race with the step's own use of that memory.
        names = {member.name for member in group.members}
        overwritten = self.placement.inside.get(node.name)
        if overwritten and names & {overwritten, *self.readers[overwritten]}:
            return False
        if any(read in names and read in self.placement.inside for read in self.reads[node.name]):
            return False
        if names.intersection(self._parts_read(node)):
            return False
        members = [*group.members, node]
        if len({self.asked[x.name] for x in members if x.name in self.asked}) > 1:
            return False
        if is_product(lead):
            return self.fuse_epilogues and self._epilogue(members, self._needed(members)) is not None
        return not is_heavy_op(lead) and self._nest(members) is not None

    def _needed(self, members: list[Node]) -> list[Node]:
        """The members that something outside them reads."""
        names = {member.name for member in members}
        return [x for x in members if x.name in self.stored or not names.issuperset(self.readers[x.name])]

    def _nest(self, members: list[Node]) -> Domain | None:
        return find_nest(self.graph, self.placement.layouts, members, lambda x: self._in_memory(x.name))

    def _epilogue(self, members: list[Node], results: list[Node]) -> Domain | None:
        names = {member.name for member in members}

        def is_read(node: Node) -> bool:
            return self._in_memory(node.name) and node.name not in names

        lead, graph = members[0], self.graph
        if not any(isinstance(member.op, ops.Reduce) for member in members):
            domain = find_epilogue(graph, lead, results, is_read)
        else:
            domain = (
                find_pooling(graph, lead, results[0], is_read)
                if is_direct(lead) and len(results) == 1
                else None
            )
        if domain and is_direct(lead):
            is_plain = domain.pooled or domain.window == 1
            return (
                domain if is_plain and fits(fused_problem(graph, lead, domain), self.target.limits) else None
            )
        return domain

    def _finish(self, group: Group) -> None:
        names = {member.name for member in group.members}
        nodes, group.reads = reach(
            self.graph, [x.name for x in group.members], lambda x: self._in_memory(x) and x not in names
        )
        group.nodes = sorted(nodes, key=self.position.__getitem__)
        needed = self._needed(group.members)
        group.writes = [member.name for member in needed]
        lead = group.members[0]
        if is_product(lead):
            group.domain = self._epilogue(group.members, needed)
        elif not is_heavy_op(lead):
            group.domain = self._nest(group.members)
