"""A language model as the Planner: it proposes a plan, which races the built-in search's result."""

from dataclasses import dataclass

from stitch.agents.llm import grouping
from stitch.agents.llm.panel import Panel
from stitch.agents.llm.prompting import describe_node, render
from stitch.agents.planner import Planner
from stitch.agents.state import BuildState
from stitch.agents.written.designs import Designer
from stitch.agents.written.ranking import rank
from stitch.kernels.registry import alternatives
from stitch.llm.replies import BadReply, json_in
from stitch.report.model import Round
from stitch.tuning.compile_session import CompileSession
from stitch.tuning.design import Design, Tuning

PLAN_TRIES = 2


@dataclass(frozen=True)
class ModelPlanner:
    """The nodes that ask a model for a plan, and make it the draft through the `built_in` Planner."""

    panel: Panel
    designer: Designer
    built_in: Planner
    timed: bool

    @property
    def compiler(self) -> CompileSession:
        return self.designer.compiler

    def has_untried_plan(self, state: BuildState) -> bool:
        return untried_tuning(state, self.compiler) is not None

    def ask_for_plan(self, state: BuildState) -> None:
        """Keeps the first valid reply as the proposal. An invalid one is told why, and asked again."""
        design, feedback = state.current, state.plan_feedback
        # The Planner groups the generator's steps, whatever has been merged since.
        plan = (
            self.designer.matcher(design.choices).plan
            if design.choices.merges
            else self.compiler.plan(design)
        )
        for _ in range(PLAN_TRIES):
            if not self.panel.may_ask("planner", state):
                return
            prompts = render(
                "planner",
                "plan",
                "",
                plan=plan,
                graph=list(map(describe_node, plan.graph.nodes)),
                nodes={step.name: grouping.key_nodes(plan, step) for step in plan.steps},
                strategies={
                    s.name: [str(o.strategy) for o in alternatives(plan, s)] for s in plan.by_source.values()
                },
                kernels=state.reference_kernels,
                times={} if design.choices.merges else state.times,
                merges=rank(plan, {}).merges,
                feedback=feedback,
            )
            try:
                reply = json_in(self.panel.chat.ask("planner", prompts, state), grouping.PlanReply)
                state.proposal = grouping.accept(reply, plan, self.designer)
                return
            except BadReply as error:
                feedback = f"It was refused: {error}."
                self.panel.note(state, f"A plan from {self.panel.model('planner')} was refused: {error}.")
        self.panel.note(state, "The built-in Planner's plan stands.")

    def adopt_plan(self, state: BuildState) -> None:
        """Begins a round with the proposal as its draft. The round has no tasks if that is of no use."""
        why, state.plan_feedback = state.plan_feedback, ""
        model, tuning = self.panel.model("planner"), untried_tuning(state, self.compiler)
        if state.proposal:
            state.proposal.tried = True
        if tuning and (self.timed or state.best is None):
            self.built_in.adopt(state, tuning, f"{why} {model} proposed this plan.".strip())
            return
        unused = "It is valid, but without timing it cannot replace a plan that works."
        outcome = unused if tuning else "No new plan came, so the current one stands."
        state.tasks = []
        state.begin_round(
            Round(kind="replan", diagnosis=why or f"{model} proposed a plan.", outcome=outcome),
            self.panel.progress,
        )


def untried_tuning(state: BuildState, compiler: CompileSession) -> Tuning | None:
    """The model's plan on top of what tuning has found, if that is anything new."""
    if state.proposal is None or state.proposal.tried or state.current.choices.merges:
        return None
    asked, current = state.proposal.tuning, state.current.tuning
    planned = compiler.plan(Design(choices=asked.choices)).by_source
    # Naming the strategy that it was shown says nothing against one that was measured to be faster.
    named = {source: s for source, s in asked.strategies.items() if s != planned[source].strategy}
    tuning = Tuning(choices=asked.choices, strategies=current.strategies | named)
    return None if tuning == current else tuning
