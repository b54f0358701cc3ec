"""Groups the materialised values into steps.

Each value, in order, joins a group that it reads from if one can take it, and otherwise starts its own.
A group is a loop nest, or a heavy op with its epilogue:

    y = x @ w;  h = relu(y);  m = h.amax(1);  z = h - m         gives {y, h} and {m, z}
"""

from __future__ import annotations

from dataclasses import dataclass, field
from itertools import islice

import networkx as nx

from stitch.ir import ops
from stitch.ir.access import is_direct, is_heavy_op, is_product, is_source, reach, stateful_twin, work_shape
from stitch.ir.choices import discrete_choices
from stitch.ir.graph import Node
from stitch.ir.symbolic.expr import evaluate
from stitch.schedule.fusion import direct_convolution
from stitch.schedule.fusion.epilogue import find_epilogue
from stitch.schedule.fusion.loop_nest import find_loop_nest
from stitch.schedule.fusion.pooled_epilogue import find_pooled_epilogue
from stitch.schedule.fusion.reducing_epilogue import find_reducing_epilogue, reduced_in_vain
from stitch.schedule.fusion.scan_epilogue import find_scan_epilogue, is_fusing_scan
from stitch.schedule.fusion.summed_epilogue import find_grouped_epilogue
from stitch.schedule.layout.assign import Placement
from stitch.schedule.plan import Domain, Epilogue, PassOptions
from stitch.target.spec import Target

_MAX_MEMBERS = 12
# An update in place of at most this many elements costs nothing but its launch.
_TINY_UPDATE = 4096


@dataclass(eq=False)
class Group:
    """The materialised values that one step computes. The first of its `members` leads it."""

    number: int
    members: list[Node]
    # A bit for the `number` of every group that must run earlier.
    ancestors: int = 0
    parents: set[Group] = field(default_factory=set)
    # The rest is as in `Step`, and is filled in once all groups are whole.
    nodes: list[str] = field(default_factory=list)
    reads: list[str] = field(default_factory=list)
    writes: list[str] = field(default_factory=list)
    domain: Domain | None = None

    def runs_after(self, other: Group) -> bool:
        return bool(self.ancestors >> other.number & 1)


def fuse(placement: Placement, materialized: set[str], choices: PassOptions, target: Target) -> list[Group]:
    """The groups in an order in which they can run. Values that `placement` forces count as materialised."""
    kept_apart: set[str] = set()
    while True:
        groups = _Fuser(placement, materialized | placement.forced, choices, target, kept_apart).run()
        # A reduction joins a GEMM before it is known whether its readers will.
        in_vain = {name for x in groups for name in reduced_in_vain(placement.graph, x.members, x.writes)}
        if not in_vain:
            return groups
        kept_apart |= in_vain


class _Fuser:
    def __init__(
        self,
        placement: Placement,
        materialized: set[str],
        choices: PassOptions,
        target: Target,
        kept_apart: set[str],
    ) -> None:
        """The reductions that are `kept_apart` join no GEMM."""
        graph, eliminated = placement.graph, placement.eliminated_concats
        self.placement, self.graph, self.target = placement, graph, target
        self.materialized, self.kept_apart = materialized, kept_apart
        self.fuse_epilogues = choices.fuse_epilogues
        self.requested_group = {name: group for group in choices.groups for name in group}
        self.position = {node.name: position for position, node in enumerate(graph.nodes)}
        self.groups: list[Group] = []
        self.group_of: dict[str, Group] = {}
        computed = [x for x in graph.nodes if x.name in self.materialized and x.name not in eliminated]
        # For each value that a step computes, those in memory that it reads, and the other way round.
        self.reads = {x.name: reach(graph, x.inputs, self._in_memory)[1] for x in computed}
        self.readers: dict[str, list[str]] = {node.name: [] for node in graph.nodes}
        for name, reads in self.reads.items():
            for read in reads:
                self.readers[read].append(name)
        self.concat_parts = {
            name: reach(graph, [name], lambda x: x not in eliminated)[1] for name in eliminated
        }
        self.always_stored = {*graph.results, *placement.concat_slots, *graph.analysis(discrete_choices)}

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
        return name in self.materialized or is_source(self.graph[name])

    def _add(self, node: Node) -> None:
        """Puts `node` in the first group that can take it, or else in a new one."""
        earlier = [*self.reads[node.name], *self._parts_read(node)]
        if overwritten := self.placement.overwrites.get(node.name):
            earlier += self.readers[overwritten]
        parents = {self.group_of[name] for name in earlier if name in self.group_of}
        twin = stateful_twin(self.graph, node)
        group = self.group_of.get(twin.name) if twin else None
        group = group or next(
            (g for g in self._candidates(node, parents) if self._can_join(g, node, parents)), None
        )
        if group is None:
            group = Group(len(self.groups), [])
            self.groups.append(group)
        group.members.append(node)
        self.group_of[node.name] = group
        self._order_after(group, parents - {group})

    def _order_after(self, group: Group, parents: set[Group]) -> None:
        """Makes `group` run after `parents`, and so all that already runs after `group`."""
        group.parents |= parents
        ancestors = group.ancestors
        for parent in parents:
            ancestors |= parent.ancestors | 1 << parent.number
        if ancestors != group.ancestors and len(group.members) > 1:
            for later in self.groups:
                if later.runs_after(group):
                    later.ancestors |= ancestors
        group.ancestors = ancestors

    def _parts_read(self, node: Node) -> list[str]:
        """The values that steps write into the eliminated concatenations that `node` reads."""
        return [part for read in self.reads[node.name] for part in self.concat_parts.get(read, ())]

    def _candidates(self, node: Node, parents: set[Group]) -> list[Group]:
        """The groups that `node` would gain from joining, the likeliest first."""
        if is_heavy_op(node):
            return []
        requested = self.requested_group.get(node.name, ())
        candidates = [self.group_of[name] for name in requested if name in self.group_of]
        candidates += sorted(parents, key=lambda group: -group.number)
        if isinstance(node.op, ops.Reduce):
            # Reductions of the same data share one pass over it.
            siblings = (name for read in self.reads[node.name] for name in self.readers[read][:_MAX_MEMBERS])
            candidates += (
                self.group_of[name]
                for name in siblings
                if name in self.group_of and self._reduce_alike(node, self.graph[name])
            )
        elif self._is_tiny_update(node):
            # Counters and the like share a launch.
            tiny = (g for g in reversed(self.groups) if self._is_tiny_update(g.members[0]))
            candidates += islice((g for g in tiny if g.members[0].type == node.type), 1)
        return candidates

    def _is_tiny_update(self, node: Node) -> bool:
        is_update = isinstance(node.op, ops.Pointwise) and node.name in self.placement.overwrites
        return is_update and evaluate(node.type.numel, self.graph.example_sizes) <= _TINY_UPDATE

    def _reduce_alike(self, node: Node, other: Node) -> bool:
        if not isinstance(node.op, ops.Reduce) or not isinstance(other.op, ops.Reduce):
            return False
        return node.op.dims == other.op.dims and work_shape(self.graph, node) == work_shape(self.graph, other)

    def _can_join(self, group: Group, node: Node, parents: set[Group]) -> bool:
        lead, members, constants = group.members[0], [*group.members, node], self.placement.constants
        is_in_another_phase = (lead.name in constants) != (node.name in constants)
        closes_a_cycle = any(parent.runs_after(group) for parent in parents)
        if (
            len(members) > _MAX_MEMBERS
            or is_in_another_phase
            or closes_a_cycle
            or self._would_race(group, node)
        ):
            return False
        requests = {self.requested_group[x.name] for x in members if x.name in self.requested_group}
        is_kept_out = is_product(lead) and (not self.fuse_epilogues or node.name in self.kept_apart)
        if len(requests) > 1 or is_kept_out:
            return False
        return self._iteration_space(members) is not None

    def _would_race(self, group: Group, node: Node) -> bool:
        """Whether, with `node` in `group`, one thread would write memory that another reads."""
        names, overwrites = {member.name for member in group.members}, self.placement.overwrites
        overwritten = overwrites.get(node.name)
        if overwritten and names & {overwritten, *self.readers[overwritten]}:
            return True
        reads_an_update = any(read in names and read in overwrites for read in self.reads[node.name])
        return reads_an_update or bool(names.intersection(self._parts_read(node)))

    def _stored(self, members: list[Node]) -> list[Node]:
        """The members that something outside them reads."""
        names = {member.name for member in members}
        return [
            x for x in members if x.name in self.always_stored or not names.issuperset(self.readers[x.name])
        ]

    def _iteration_space(self, members: list[Node]) -> Domain | None:
        """The grid on which generated code computes `members`. Only products and scans have epilogues."""
        if is_product(members[0]):
            return self._epilogue(members)
        if is_fusing_scan(self.graph, members[0]):
            return find_scan_epilogue(self.graph, members, self._stored(members), self._in_memory)
        if is_heavy_op(members[0]):
            return None
        layouts, forced = self.placement.layouts, self.placement.forced
        return find_loop_nest(self.graph, layouts, members, lambda x: self._in_memory(x.name), forced)

    def _epilogue(self, members: list[Node]) -> Epilogue | None:
        graph, lead, results = self.graph, members[0], self._stored(members)
        names = {member.name for member in members}

        def is_read(node: Node) -> bool:
            return self._in_memory(node.name) and node.name not in names

        if isinstance(lead.op, ops.LoweredConv) and lead.op.groups > 1 and not is_direct(lead):
            return find_grouped_epilogue(graph, members, results, is_read)
        has_reduction = any(isinstance(member.op, ops.Reduce) for member in members)
        if not is_direct(lead) and has_reduction:
            layouts = self.placement.layouts
            return find_reducing_epilogue(graph, layouts, self.target, members, results, is_read)
        if not is_direct(lead):
            return find_epilogue(graph, lead, results, is_read)
        found: Epilogue | None
        if has_reduction:
            found = find_pooled_epilogue(graph, lead, results[0], is_read) if len(results) == 1 else None
        else:
            plain = find_epilogue(graph, lead, results, is_read)
            found = plain if plain and plain.column_window == 1 else None
        if found is None:
            return None
        problem = direct_convolution.fused_problem(graph, lead, found)
        return found if direct_convolution.fits(problem, self.target.limits) else None

    def _finish(self, group: Group) -> None:
        names = [member.name for member in group.members]
        nodes, group.reads = reach(self.graph, names, lambda x: self._in_memory(x) and x not in names)
        group.nodes = sorted(nodes, key=self.position.__getitem__)
        group.writes = [member.name for member in self._stored(group.members)]
        group.domain = self._iteration_space(group.members)
