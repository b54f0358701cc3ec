"""The Verifier's work with language models: it audits their files, and a model advises on what is next."""

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from stitch.agents.feedback import Feedback
from stitch.agents.llm.coder import situation_of
from stitch.agents.llm.panel import Panel
from stitch.agents.llm.planner import untried_tuning
from stitch.agents.llm.prompting import HOW_TO_WRITE, Situation, verifier_prompts
from stitch.agents.llm.retrieval import remember_winner
from stitch.agents.llm.subjects import Subject, history, subjects
from stitch.agents.planner import untried_replans
from stitch.agents.state import BuildState, RewriteRecord
from stitch.agents.written.contest import Contest, Entry
from stitch.agents.written.folder import keep
from stitch.agents.written.lasting import accept
from stitch.errors import CandidateError
from stitch.kernels.fallback.coded import CodedKernel
from stitch.kernels.loops.frame import step_formula
from stitch.kernels.registry import alternatives, can_generate
from stitch.llm.replies import BadReply, json_in
from stitch.planning.kernel_file import PACK, KernelFile
from stitch.planning.merges import listed
from stitch.report.fallbacks import has_foreign_ops
from stitch.report.model import Round
from stitch.tuning.compile_session import CompileSession
from stitch.tuning.design import Attempt, CodingTask

MAX_REPLANS = 2


class Advice(BaseModel):
    """A model's diagnosis of one step."""

    cause: str
    fix: str
    metrics: list[str] = []
    strategy: str | None = None
    route: Literal["retry", "next", "replan", "finish"] = "retry"

    def __str__(self) -> str:
        cited = f" ({', '.join(self.metrics[:4])})" if self.metrics else ""
        return f"{self.cause.rstrip('.')}{cited}. {self.fix}"[:800]


@dataclass(frozen=True)
class ModelVerifier:
    """The nodes around a model's work. Advice steers the search, but only measurements accept a file.

    Winners are written to the folder `kernels`, if there is one.
    """

    panel: Panel
    contest: Contest
    kernels: Path | None = None

    @property
    def compiler(self) -> CompileSession:
        return self.contest.compiler

    def audit(self, state: BuildState) -> None:
        """Gives a model's files every check, races the best, and records the feedback for its next ones."""
        proposals, state.proposals = state.proposals, []
        rewrite, round_, contest = state.rewrites[-1], state.round, self.contest
        entered = [(x, entry) for x in proposals if not x.failure and (entry := self._enter(state, x))]
        round_.measurements = [x.measurement() for x in proposals if x.failure]
        entries = [entry for _, entry in entered]
        standing = state.verification if state.best else None
        winner = contest.run(round_, state.current, standing, entries) if entries else None
        round_.outcome = round_.outcome or f"The reply of {self.panel.model('coder')} was rejected."
        for proposal, entry in entered:
            proposal.us, proposal.failure = entry.us, entry.failure
        state.attempts += proposals
        right = [entry for entry in entries if not entry.failure]
        _debrief(rewrite, proposals, entered, round_)
        # Without timing, nothing more can be learnt about a step once a file for it is right.
        rewrite.kept, rewrite.closed = winner is not None, bool(right) and not contest.timed
        if winner:
            accept(state, winner)
            remember_winner(f"{winner.step.reason}, on {self.compiler.target.name}", winner.file.text)
        # A file that could not race may do so in a later build.
        for entry in filter(None, [winner]) if contest.timed else right:
            self._keep(state, entry)

    def review(self, state: BuildState) -> None:
        """Sets the route where the built-in search has ended: a model's plan, then one subject a round."""
        state.searching = False
        if untried_tuning(state, self.compiler):
            state.route = "adopt_plan"
            return
        while self.panel.has("coder") and (subject := self._next_subject(state)):
            if not self.panel.may_ask("coder", state):
                return
            situation = situation_of(
                state, self.contest.designer, subject.group, history(state, subject.group)
            )
            record = RewriteRecord(source=situation.step.source, group=subject.group)
            advice = self._advice(state, situation, history(state, subject.group))
            is_missing = situation.advice == HOW_TO_WRITE
            is_optional = state.best is not None and not is_missing
            if advice and advice.route == "finish" and is_optional:
                self.panel.note(state, f"{self.panel.model('verifier')} ended the search: {advice}")
                return
            if advice and advice.route == "replan" and self._replan(state, str(advice)):
                return
            if advice and advice.route == "next" and is_optional:
                state.rewrites.append(record.model_copy(update={"closed": True}))
                self.panel.progress.say(
                    f"{self.panel.model('verifier')} leaves {record.source} as it is: {advice}"
                )
            elif self.panel.may_ask("coder", state):
                record.advice = f"{subject.idea} {advice or ''}".strip()
                verb = (
                    "write"
                    if is_missing
                    else "repair"
                    if not state.best or situation.rejected
                    else "speed up"
                )
                asked = f"{self.panel.model('coder')} is asked to {verb} {record.source}. {record.advice}"
                state.route, state.rewrites = "rewrite", [*state.rewrites, record]
                state.begin_round(Round(kind="rewrite", diagnosis=asked.strip()), self.panel.progress)
                return

    def advise(self, state: BuildState) -> None:
        """Lets a model pick the strategy that the built-in Coder's tuning round measures first."""
        source, plan = state.tasks[0].source, self.compiler.plan(state.current)
        tried = {attempt.code.strategy for attempt in state.attempts_at(source)}
        known = {
            str(o.strategy): o.strategy
            for o in alternatives(plan, plan.by_source[source])
            if o.strategy not in tried
        }
        group = (next(step.name for step in plan.steps if step.source == source),)
        situation = situation_of(state, self.contest.designer, group, [], is_plain=True)
        if advice := self._advice(state, situation, [], tuple(known)):
            state.round.diagnosis += f" {self.panel.model('verifier')}: {advice}"
            if strategy := known.get(advice.strategy or ""):
                others = [task for task in state.tasks if (task.source, task.strategy) != (source, strategy)]
                state.tasks = [CodingTask(source=source, strategy=strategy, why=advice.fix), *others]

    def _enter(self, state: BuildState, proposal: Attempt) -> Entry | None:
        """The proposal in the current design. One that cannot be put there gets a failure."""
        code, group = proposal.code, state.rewrites[-1].group
        if not isinstance(code.strategy, CodedKernel):
            # The model only named a strategy, so the step stays the generator's.
            design = state.current.with_attempts([proposal])
            return Entry(
                KernelFile(code.text), code.author, design, self.compiler.plan(design).by_name[group[0]]
            )
        pattern = self.contest.designer.matcher(state.current.choices).pattern(group)
        try:
            file = KernelFile.of(code.text).in_place_of(self.compiler.plan(state.current), group)
            file = file.for_pattern(pattern, listed(group), code.author)
            if entry := self.contest.enter(state.current, file, code.author):
                code.text = file.named(entry.step.source, PACK)
                return entry
            proposal.failure = "its steps are not in the plan"
        except CandidateError as error:
            proposal.failure = f"{error.cause} {error.fix}".strip()
        return None

    def _keep(self, state: BuildState, entry: Entry) -> None:
        if self.kernels and entry.file.pattern:
            # Over the generator's steps, and so times the gains of the winners that it has beaten.
            won = (x for x in state.rounds if x.accepted and x.kind == "rewrite")
            gains = [x.speedup.median for x in won if x.speedup and x.changes[0].source == entry.step.source]
            speedup = math.prod(gains) if gains else None
            path = keep(self.kernels, entry.step.source, replace(entry.file, speedup=speedup))
            self.panel.note(state, f"A file of {entry.author} is kept as {path}.")

    def _replan(self, state: BuildState, why: str) -> bool:
        """Routes to a new plan, by a model or by the built-in Planner. Returns whether there can be one."""
        if has_foreign_ops(self.compiler.plan(state.current)):
            return False  # A new plan would lose the files that were written for them.
        if self.panel.has("planner") and state.replans_asked < MAX_REPLANS:
            state.route, state.plan_feedback = "ask_for_plan", why
            state.replans_asked += 1
        elif self.contest.timed and untried_replans(state, self.compiler):
            state.route = "replan"
        return state.route != "finish"

    def _next_subject(self, state: BuildState) -> Subject | None:
        """The first open one that this Coder can take."""
        plan, matcher = (
            self.compiler.plan(state.current),
            self.contest.designer.matcher(state.current.choices),
        )
        for subject in subjects(state, plan, matcher):
            name = subject.group[0] if len(subject.group) == 1 else ""
            if self.panel.is_compact and not (
                name and step_formula(matcher.plan, matcher.plan.by_name[name])
            ):
                continue
            is_generated = name in plan.by_name and can_generate(plan.by_name[name])
            if not self.panel.names_strategies or (is_generated and not history(state, subject.group)):
                return subject
        return None

    def _advice(
        self,
        state: BuildState,
        situation: Situation,
        earlier: list[RewriteRecord],
        strategies: tuple[str, ...] = (),
    ) -> Advice | None:
        mode = "correct" if situation.rejected or state.best is None else "optimise"
        # There is nothing to diagnose in a reply without code, or in a step without a time.
        has_no_code = earlier and not earlier[-1].had_code
        if (
            has_no_code
            or (mode == "optimise" and situation.us is None)
            or not self.panel.may_ask("verifier", state)
        ):
            return None
        try:
            return json_in(
                self.panel.chat.ask("verifier", verifier_prompts(situation, mode, strategies), state), Advice
            )
        except BadReply as error:
            self.panel.note(
                state, f"The built-in diagnosis stood in for {self.panel.model('verifier')}, as {error}."
            )
            return None


def _debrief(
    rewrite: RewriteRecord, proposals: list[Attempt], entered: list[tuple[Attempt, Entry]], round_: Round
) -> None:
    """Records the round's feedback: on a wrong file, which the next round repairs, or else on the fastest."""
    rewrite.had_code = any(proposal.code.text for proposal in proposals)
    right = [proposal for proposal in proposals if not proposal.failure]
    rewrite.was_right = bool(right)
    wrong = next((x for x in proposals if x.failure and x.code.text), None)
    if wrong:
        # The failure of a file that ran may quote tensors, so only its shareable finding is passed on.
        found = next((entry.finding for x, entry in entered if x is wrong), Feedback(text=wrong.failure))
        rewrite.finding, rewrite.rejected = found, wrong.code.text
    elif right:
        best = min(right, key=lambda proposal: proposal.us or 0.0)
        took = f" It took {best.us:.1f} µs." if best.us else ""
        outcome = "It is kept." if round_.accepted else "It is not faster beyond noise."
        rewrite.finding = Feedback(text=f"Your last file, `{best.code.label}`, was right.{took} {outcome}")
    else:
        rewrite.finding = Feedback(text=proposals[0].failure)
