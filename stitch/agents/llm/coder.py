"""A language model as the Coder: each round it writes several candidates for one step or merge."""

from dataclasses import dataclass, replace

from stitch.agents.feedback import Feedback
from stitch.agents.llm.panel import Panel
from stitch.agents.llm.prompting import Situation, coder_prompts
from stitch.agents.llm.retrieval import RetrievalIndex
from stitch.agents.llm.strategies import ask_for_strategy
from stitch.agents.llm.subjects import history
from stitch.agents.state import BuildState, RewriteRecord
from stitch.agents.written.briefing import situate
from stitch.agents.written.designs import Designer
from stitch.kernels.fallback.coded import CodedKernel
from stitch.kernels.loops.frame import framed, step_formula
from stitch.llm.replies import BadReply, code_in, function_body_in
from stitch.planning.merges import Group
from stitch.profile.roofline import locate
from stitch.report.model import BUILT_IN
from stitch.tuning.design import Attempt, Code

# Unless the config says how many, a round has one candidate until one has been right, and then this many.
CANDIDATES = 3


@dataclass(frozen=True)
class ModelCoder:
    """The node in which a model writes files. `index` supplies the references in its prompts."""

    panel: Panel
    designer: Designer
    index: RetrievalIndex

    def rewrite(self, state: BuildState) -> None:
        """Asks for the round's files, all at once. A reply without code is a proposal that has failed."""
        rewrite, panel = state.rewrites[-1], self.panel
        earlier = history(state, rewrite.group)[:-1]
        is_plain = panel.is_compact or panel.names_strategies
        situation = situation_of(state, self.designer, rewrite.group, earlier, is_plain)
        situation = replace(situation, advice=f"{situation.advice} {rewrite.advice}".strip())
        if panel.names_strategies:
            try:
                code = ask_for_strategy(panel, self.designer.compiler, state, situation)
                state.proposals = [Attempt(source=rewrite.source, code=code)]
            except BadReply as error:
                state.proposals = [self._proposal(rewrite, situation, error)]
            return
        population = _population(situation)
        count = panel.chat.config.roles["coder"].candidates or (CANDIDATES if population else 1)
        count = min(count, panel.chat.turns_left(state))
        requests = [
            coder_prompts(each, self.index, panel.is_compact)
            for each in _offspring(situation, population, count, len(earlier))
        ]
        answers = panel.chat.ask_together("coder", requests, state)
        state.proposals = [self._proposal(rewrite, situation, answer) for answer in answers]

    def _proposal(self, rewrite: RewriteRecord, situation: Situation, answer: str | BadReply) -> Attempt:
        code = Code(strategy=CodedKernel(), text="", author=self.panel.model("coder"), title="no code")
        try:
            if isinstance(answer, BadReply):
                raise answer
            if self.panel.is_compact and (formula := step_formula(situation.plan, situation.step)):
                code.text = framed(situation.plan, situation.step, formula, function_body_in(answer))
                code.title = "device function"
            else:
                code.text, code.title = code_in(answer)
        except BadReply as error:
            return Attempt(source=rewrite.source, code=code, failure=str(error))
        return Attempt(source=rewrite.source, code=code)


def _population(situation: Situation) -> list[Attempt]:
    """The fastest right file of each strategy that a model has named for this step, the fastest first."""
    right = (x for x in situation.attempts if x.code.author != BUILT_IN and x.us and not x.failure)
    best: dict[str, Attempt] = {}
    for attempt in sorted(right, key=lambda x: x.us or 0.0):
        best.setdefault(attempt.code.label, attempt)
    return list(best.values())


def _offspring(
    situation: Situation, population: list[Attempt], count: int, generation: int
) -> list[Situation]:
    """What each of `count` candidates is asked for: a repair, a crossover, a mutation, or a new strategy."""
    clean = replace(situation, rejected="", finding=Feedback()) if situation.rejected else situation
    wanted = [situation] if situation.rejected else []
    if len(population) > 1:
        # The best meets each of the others in turn.
        mate = population[1 + generation % (len(population) - 1)]
        wanted.append(replace(clean, parents=(population[0], mate)))
    if population:
        wanted.append(replace(clean, parents=population[:1]))
    for place in range(1, count - len(wanted) + 1):
        hint = f"Of the strategies that have not been tried, take number {place} by their promise."
        wanted.append(replace(clean, advice=f"{clean.advice} {hint}".strip()) if count > 1 else clean)
    return wanted[:count]


def situation_of(
    state: BuildState, designer: Designer, group: Group, earlier: list[RewriteRecord], is_plain: bool = False
) -> Situation:
    """What a model is shown of `group`, with the feedback of the last of the `earlier` rounds.

    With `is_plain`, the group is one of the generator's steps, and is shown with that one's strategy.
    """
    design, matcher = state.current, designer.matcher(state.current.choices)
    plan, times = designer.compiler.plan(design), state.times if state.best else {}
    situation = situate(matcher, group, plan, lambda source: design.code[source].text, times)
    own = plan.by_name.get(group[0]) if len(group) == 1 else None
    if is_plain:
        plan = plan if own and not own.members else matcher.plan
        situation = replace(situation, plan=plan, step=plan.by_name[group[0]])
    situation = replace(situation, attempts=state.attempts_at(situation.step.source))
    if situation.us is not None:
        counters = state.profile.current_counters(own.name) if state.profile and own else None
        where = locate(situation.step, situation.us, plan.target, counters)
        situation = replace(situation, position=where, counters=counters)
    if earlier:
        return replace(situation, rejected=earlier[-1].rejected, finding=earlier[-1].finding)
    if state.best is None and state.verification:
        found = Feedback.of(state.verification.problems)
        return replace(situation, finding=Feedback(text=f"The current source is wrong. {found.text}"))
    return situation
