"""A model's plan: checking that it is one, and finding the choices that make it."""

from collections import Counter

import networkx as nx
from pydantic import BaseModel, Field

from stitch.agents.state import PlanProposal
from stitch.ir import ops
from stitch.kernels.registry import candidates
from stitch.llm.replies import BadReply
from stitch.schedule.plan import PassOptions, Plan, Step
from stitch.tuning.compile_session import CompileSession
from stitch.tuning.design import Design, Tuning


class PlannedStep(BaseModel):
    """One step of a model's plan: its nodes, and a strategy or an idea for the Coder."""

    nodes: list[str] = Field(min_length=1)
    strategy: str | None = None
    idea: str | None = None


class PlanReply(BaseModel):
    """The JSON that a model gives as its plan."""

    steps: list[PlannedStep] = Field(min_length=1)


def key_nodes(plan: Plan, step: Step) -> list[str]:
    """The nodes that belong to this step alone. The others are computed again wherever they are used."""
    heavy_op = plan.heavy_op(step)
    return [
        name
        for name in step.nodes
        if name in step.writes
        or isinstance(plan.graph[name].op, ops.Reduce)
        or (heavy_op and name == heavy_op.name)
    ]


def accept(reply: PlanReply, shown: Plan, compiler: CompileSession) -> PlanProposal:
    """The proposal in `reply`. Raises BadReply unless it regroups `shown` into steps that can be coded."""
    groups = [step.nodes for step in reply.steps]
    _check_cover(groups, shown)
    _check_order(groups, shown)
    for choices in _options_to_try(groups, shown.choices):
        plan = compiler.plan(Design(choices=choices))
        home = {name: step for step in plan.steps for name in key_nodes(plan, step)}
        homes = [{home[name].name for name in group if name in home} for group in groups]
        shared = Counter(name for names in homes for name in names)
        # A group fits if all of it lies in one step, which no other group has a part of.
        misfits = [
            group
            for group, names in zip(groups, homes, strict=True)
            if len(names) != 1 or any(shared[name] > 1 for name in names)
        ]
        if not misfits:
            return _proposal(reply, plan, [plan.by_name[names.pop()] for names in homes])
    raise BadReply(f"the code generator cannot make one step of exactly {', '.join(misfits[0])}")


def _options_to_try(groups: list[list[str]], shown: PassOptions) -> list[PassOptions]:
    return [shown, shown.model_copy(update={"groups": tuple(map(tuple, groups))})]


def _check_cover(groups: list[list[str]], plan: Plan) -> None:
    wanted = [name for step in plan.steps for name in key_nodes(plan, step)]
    named = Counter(name for group in groups for name in group)
    problems = {
        "are not among the listed nodes": [name[:40] for name in named.keys() - set(wanted)],
        "are in more than one step": [name for name, count in named.items() if count > 1],
        "are in no step": [name for name in wanted if name not in named],
    }
    for words, names in problems.items():
        if names:
            raise BadReply(f"these {words}: {', '.join(sorted(names)[:8])}")


def _check_order(groups: list[list[str]], plan: Plan) -> None:
    group_of = {name: number for number, group in enumerate(groups) for name in group}
    dag: nx.DiGraph[int] = nx.DiGraph()
    upstream: dict[str, set[int]] = {}
    for node in plan.graph.nodes:
        upstream[node.name] = set().union(*(upstream[name] for name in node.inputs))
        if (own := group_of.get(node.name)) is not None:
            dag.add_edges_from((earlier, own) for earlier in upstream[node.name] - {own})
            upstream[node.name] = {own}
    if not nx.is_directed_acyclic_graph(dag):
        cycle = " → ".join(groups[edge[0]][0] for edge in nx.find_cycle(dag))
        raise BadReply(f"the steps of these nodes form a cycle: {cycle}")


def _proposal(reply: PlanReply, plan: Plan, steps: list[Step]) -> PlanProposal:
    proposal = PlanProposal(tuning=Tuning(choices=plan.choices))
    for asked, step in zip(reply.steps, steps, strict=True):
        known = {str(option.strategy): option.strategy for option in candidates(plan, step)}
        if asked.strategy in known:
            proposal.tuning.strategies.setdefault(step.source, known[asked.strategy])
        # A strategy that the generator lacks is still an idea for the Coder.
        words = [asked.idea, None if asked.strategy in known else asked.strategy]
        proposal.ideas.setdefault(step.source, " ".join(filter(None, words))[:400])
    return proposal
