"""A language model as the Coder: it rewrites one source file a round."""

from dataclasses import dataclass, replace

from stitch.agents.feedback import Feedback
from stitch.agents.llm.panel import Panel
from stitch.agents.llm.prompting import Situation, coder_prompts
from stitch.agents.llm.retrieval import RetrievalIndex
from stitch.agents.llm.strategies import ask_for_strategy
from stitch.agents.state import BuildState, RewriteRecord
from stitch.kernels.fallback.fallback import InPyTorch
from stitch.kernels.loops.frame import framed, step_formula
from stitch.llm.replies import BadReply, code_in, function_body_in
from stitch.tuning.compile_session import CompileSession
from stitch.tuning.design import Attempt, Code
from stitch.tuning.diagnosis import position


@dataclass(frozen=True)
class ModelCoder:
    """The node in which a model writes a file. `index` supplies the references in its prompt."""

    panel: Panel
    compiler: CompileSession
    index: RetrievalIndex

    def rewrite(self, state: BuildState) -> None:
        """Asks for the task's file. A reply without code becomes a proposal that has already failed."""
        (task,), rewrite = state.tasks, state.rewrites[-1]
        situation = replace(
            situation_of(state, self.compiler, task.source, state.rewrites[:-1]), advice=task.why
        )
        code = Code(strategy=task.strategy, text="", author=self.panel.model("coder"), title="no code")
        try:
            if self.panel.names_strategies:
                code = ask_for_strategy(self.panel, self.compiler, state, situation)
                state.proposals = [Attempt(source=task.source, code=code)]
                return
            formula = step_formula(situation.plan, situation.step) if self.panel.is_compact else None
            answer = self.panel.chat.ask(
                "coder", coder_prompts(situation, self.index, self.panel.is_compact), state
            )
            if formula:
                code.text = framed(situation.plan, situation.step, formula, function_body_in(answer))
                code.title = "device function"
            else:
                code.text, code.title = code_in(answer)
        except BadReply as error:
            rewrite.finding = Feedback(text=str(error))
        state.proposals = [Attempt(source=task.source, code=code, failure=rewrite.finding.text)]


def situation_of(
    state: BuildState, compiler: CompileSession, source: str, rewrites: list[RewriteRecord]
) -> Situation:
    """What a model is shown of `source`, with the feedback on its latest file in `rewrites`."""
    plan = compiler.plan(state.current)
    step = next((step for step in plan.steps if step.source == source), plan.by_source[source])
    situation = Situation(plan, step, state.current.code[source].text, attempts=state.attempts_at(source))
    if state.best and step.name in state.times and step.strategy != InPyTorch():
        counters = state.profile.current_counters(step.name) if state.profile else None
        where = position(state.observations, plan, step.name)
        situation = replace(situation, us=state.times[step.name], position=where, counters=counters)
    if last := next((rewrite for rewrite in reversed(rewrites) if rewrite.source == source), None):
        return replace(situation, rejected=last.rejected, finding=last.finding)
    if state.best is None and state.verification:
        found = Feedback.of(state.verification.problems)
        return replace(situation, finding=Feedback(text=f"The current source is wrong. {found.text}"))
    return situation
