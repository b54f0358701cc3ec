"""A model's plan: checking that it is one, and finding the choices that make it."""

from collections import Counter
from typing import Self

import networkx as nx
from pydantic import BaseModel, Field, model_validator

from stitch.agents.state import PlanProposal, ProposedMerge
from stitch.agents.written.designs import Designer
from stitch.agents.written.matching import Matcher
from stitch.errors import UsageError
from stitch.ir import ops
from stitch.kernels.registry import candidates
from stitch.llm.replies import BadReply
from stitch.schedule.plan import PassOptions, Plan, Step
from stitch.tuning.design import Tuning


class PlannedStep(BaseModel):
    """One step of a model's plan: its nodes, and a strategy or an idea for the Coder."""

    nodes: list[str] = Field(min_length=1)
    strategy: str | None = None
    idea: str | None = None


class PlannedMerge(BaseModel):
    """Steps of the plan that was shown, by name, for the Coder to write as one."""

    steps: list[str] = Field(min_length=1)
    idea: str | None = None


class PlanReply(BaseModel):
    """The JSON that a model gives as its plan. What it does not mention stays as it is."""

    steps: list[PlannedStep] = []
    merges: list[PlannedMerge] = []

    @model_validator(mode="after")
    def _says_something(self) -> Self:
        if not self.model_fields_set:
            raise ValueError("it has neither steps nor merges")
        return self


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


def accept(reply: PlanReply, shown: Plan, designer: Designer) -> PlanProposal:
    """The proposal in `reply`. Raises BadReply unless it regroups `shown` into steps that can be coded.

    A group that the code generator cannot make as one step becomes a merge of those that it does make.
    """
    named = {name for step in reply.steps for name in step.nodes}
    untouched = [nodes for step in shown.steps if named.isdisjoint(nodes := key_nodes(shown, step))]
    groups = [*(step.nodes for step in reply.steps), *untouched]
    _check_cover(groups, shown)
    _check_order(groups, shown)
    fitting, misfit = [], groups[0]
    for choices in _options_to_try(groups, shown.choices)[: 1 if reply.merges else None]:
        plan = designer.matcher(choices).plan
        home = {name: step.name for step in plan.steps for name in key_nodes(plan, step)}
        homes = [{home[name] for name in group if name in home} for group in groups]
        shared = Counter(name for names in homes for name in names)
        # A group fits if it is made of whole steps, which no other group has a part of.
        misfits = [
            x
            for x, names in zip(groups, homes, strict=True)
            if not names or max(map(shared.__getitem__, names)) > 1
        ]
        if not misfits and all(len(names) == 1 for names in homes):
            return _proposal(reply, designer.matcher(choices), homes)
        fitting += [] if misfits else [(choices, homes)]
        misfit = misfits[0] if misfits else misfit
    if not fitting:
        raise BadReply(f"the code generator cannot make steps of exactly {', '.join(misfit)}")
    return _proposal(reply, designer.matcher(fitting[0][0]), fitting[0][1])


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


def _proposal(reply: PlanReply, matcher: Matcher, homes: list[set[str]]) -> PlanProposal:
    """`homes` has the steps that each of the reply's groups is made of."""
    plan, merges = matcher.plan, list(reply.merges)
    proposal = PlanProposal(tuning=Tuning(choices=plan.choices))
    for asked, names in zip(reply.steps, homes, strict=False):
        if len(names) > 1:
            merges.append(PlannedMerge(steps=list(names), idea=asked.idea))
            continue
        step = plan.by_name[min(names)]
        known = {str(option.strategy): option.strategy for option in candidates(plan, step)}
        if asked.strategy in known:
            proposal.tuning.strategies.setdefault(step.source, known[asked.strategy])
        # A strategy that the generator lacks is still an idea for the Coder.
        words = [asked.idea, None if asked.strategy in known else asked.strategy]
        proposal.ideas.setdefault(step.source, " ".join(filter(None, words))[:400])
    for merge in merges:
        if unknown := set(merge.steps) - {step.name for step in plan.steps}:
            raise BadReply(f"the plan has no step {min(unknown)[:40]}")
        try:
            group = matcher.steps.group(merge.steps)
        except UsageError as error:
            raise BadReply(error.cause.rstrip(".")) from None
        # One file serves every layer, so the first stands for them all.
        group = next(iter(matcher.find(matcher.pattern(group))), group)
        if all(group != other.group for other in proposal.merges):
            proposal.merges.append(ProposedMerge(group=group, idea=(merge.idea or "")[:400]))
    return proposal
