"""The Verifier's work with language models: it audits their files, and a model advises on what is next."""

import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from stitch.agents.feedback import Feedback
from stitch.agents.llm.coder import situation_of
from stitch.agents.llm.panel import Panel
from stitch.agents.llm.planner import untried_tuning
from stitch.agents.llm.prompting import HOW_TO_WRITE, Situation, verifier_prompts
from stitch.agents.llm.retrieval import remember_winner
from stitch.agents.planner import untried_replans
from stitch.agents.state import BuildState, RewriteRecord
from stitch.kernels.fallback.coded import CodedKernel
from stitch.kernels.fallback.fallback import InPyTorch
from stitch.kernels.loops.frame import step_formula
from stitch.kernels.registry import alternatives, can_generate
from stitch.llm.replies import BadReply, json_in
from stitch.report.fallbacks import has_foreign_ops, missing_sources
from stitch.report.model import Change, Round
from stitch.schedule.plan import Plan
from stitch.tuning.compile_session import CompileSession
from stitch.tuning.design import CodingTask, Design
from stitch.tuning.diagnosis import hot_sources
from stitch.verify.results import Verification

MAX_REPLANS = 2
# A step is left after this many rounds in a row that kept nothing.
MAX_MISSES = 4

# Gives a folder of sources every check that `stitch verify` has.
SourceVerifier = Callable[[Path, Plan], Verification]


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
    """The nodes around a model's work. Advice steers the search, but only measurements accept a file."""

    panel: Panel
    compiler: CompileSession
    verify_sources: SourceVerifier
    timed: bool

    def audit(self, state: BuildState) -> None:
        """Gives a model's file every check. A right one races, or just replaces a wrong or missing step."""
        (attempt,), rewrite, round_ = state.proposals, state.rewrites[-1], state.round
        design, before = state.current.with_attempts([attempt]), state.current.code[attempt.source]
        verification = None if attempt.failure else self._verify(design)
        if verification and not verification.passed:
            attempt.failure = "; ".join(map(str, verification.problems[:2]))[:600]
            rewrite.finding, rewrite.rejected = Feedback.of(verification.problems), attempt.code.text
        was_missing = before.strategy == InPyTorch()
        rewrite.races = not attempt.failure and state.best is not None and self.timed and not was_missing
        if rewrite.races:
            return
        state.proposals, round_.measurements = [], [attempt.measurement()]
        state.attempts.append(attempt)
        if attempt.failure:
            round_.outcome = f"The reply of {attempt.code.author} was rejected."
        elif state.best is None or was_missing:
            state.best, state.verification = design, verification
            round_.changes = [Change(source=attempt.source, before=before.label, after=attempt.code.label)]
            fault = "missing" if was_missing else "wrong"
            round_.accepted, round_.outcome = True, f"Verified, and it replaces a step that was {fault}."
        else:
            round_.outcome = "Verified, but without timing it cannot replace a step that works."

    def debrief(self, state: BuildState) -> None:
        """Records what came of a model's file, as feedback for its next one."""
        attempt, rewrite, round_ = state.attempts[-1], state.rewrites[-1], state.round
        if rewrite.races:
            took = f" It took {attempt.us:.1f} µs." if attempt.us else ""
            words = f"Your last file, `{attempt.code.label}`, was right.{took} {round_.outcome}"
            rewrite.finding = Feedback(text=words)
        rewrite.failed, rewrite.kept = bool(attempt.failure), round_.accepted
        # Without timing, nothing more can be learnt about a step once a file for it is right.
        rewrite.closed = not self.timed and not attempt.failure
        if round_.accepted:
            step = self.compiler.plan(state.current).by_source[attempt.source]
            remember_winner(f"{step.reason}, on {self.compiler.target.name}", attempt.code.text)

    def review(self, state: BuildState) -> None:
        """Sets the route where the built-in search has ended: a model's plan first, then one step a round."""
        state.searching = False
        if untried_tuning(state, self.compiler):
            state.route = "adopt_plan"
            return
        while self.panel.has("coder") and (source := self._next_source(state)):
            if not self.panel.may_ask("coder", state):
                return
            situation = situation_of(state, self.compiler, source, state.rewrites)
            advice = self._advice(state, situation)
            is_optional = state.best is not None and situation.step.strategy != InPyTorch()
            if advice and advice.route == "finish" and is_optional:
                self.panel.note(state, f"{self.panel.model('verifier')} ended the search: {advice}")
                return
            if advice and advice.route == "replan" and self._replan(state, str(advice)):
                return
            if advice and advice.route == "next" and is_optional:
                state.rewrites.append(RewriteRecord(source=source, closed=True))
                self.panel.progress.say(f"{self.panel.model('verifier')} leaves {source} as it is: {advice}")
            elif self.panel.may_ask("coder", state):
                self._order_rewrite(state, situation, advice)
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
        if advice := self._advice(state, situation_of(state, self.compiler, source, []), tuple(known)):
            state.round.diagnosis += f" {self.panel.model('verifier')}: {advice}"
            if strategy := known.get(advice.strategy or ""):
                others = [task for task in state.tasks if (task.source, task.strategy) != (source, strategy)]
                state.tasks = [CodingTask(source=source, strategy=strategy, why=advice.fix), *others]

    def _verify(self, design: Design) -> Verification:
        src = self.compiler.write_sources(design, Path(tempfile.mkdtemp(dir=self.compiler.folder)))
        return self.verify_sources(src, self.compiler.plan(design))

    def _order_rewrite(self, state: BuildState, situation: Situation, advice: Advice | None) -> None:
        source = situation.step.source
        ideas = state.proposal.ideas if state.proposal else {}
        why = str(advice) if advice else ideas.get(source, "")
        is_repair = state.best is None or bool(situation.rejected)
        state.route = "rewrite"
        task = CodingTask(source=source, strategy=situation.step.strategy, why=why)
        verb = "repair" if is_repair else "speed up"
        if task.strategy == InPyTorch():
            task = CodingTask(source=source, strategy=CodedKernel(), why=f"{HOW_TO_WRITE} {why}".strip())
            verb = "write"
        state.tasks = [task]
        state.rewrites.append(RewriteRecord(source=source))
        asked = f"{self.panel.model('coder')} is asked to {verb} {source}."
        state.begin_round(Round(kind="rewrite", diagnosis=f"{asked} {why}".strip()), self.panel.progress)

    def _replan(self, state: BuildState, why: str) -> bool:
        """Routes to a new plan, by a model or by the built-in Planner. Returns whether there can be one."""
        if has_foreign_ops(self.compiler.plan(state.current)):
            return False  # A new plan would lose the files that were written for them.
        if self.panel.has("planner") and state.replans_asked < MAX_REPLANS:
            state.route, state.plan_feedback = "ask_for_plan", why
            state.replans_asked += 1
        elif self.timed and untried_replans(state, self.compiler):
            state.route = "replan"
        return state.route != "finish"

    def _next_source(self, state: BuildState) -> str | None:
        """The file to ask for: a wrong or missing one, else by the Planner's order, else the hottest."""
        plan = self.compiler.plan(state.current)
        if state.best is None:
            wrong = plan.by_name.get((state.verification and state.verification.first_wrong_step) or "")
            sources = [wrong.source] if wrong else []
        else:
            hot = hot_sources(plan, state.times or {step.name: step.floor_us for step in plan.steps})
            sources = [
                *missing_sources(plan),
                *(source for source in (state.proposal.ideas if state.proposal else ()) if source in hot),
                *hot,
            ]
        for source in sources:
            if self.panel.is_compact and step_formula(plan, plan.by_source[source]) is None:
                continue
            history = [rewrite for rewrite in state.rewrites if rewrite.source == source]
            if self.panel.names_strategies and (history or not can_generate(plan.by_source[source])):
                continue
            latest = history[-MAX_MISSES:]
            is_stuck = len(latest) == MAX_MISSES and not any(rewrite.kept for rewrite in latest)
            if not is_stuck and not (history and history[-1].closed):
                return source
        return None

    def _advice(
        self, state: BuildState, situation: Situation, strategies: tuple[str, ...] = ()
    ) -> Advice | None:
        mode = "correct" if situation.rejected or state.best is None else "optimise"
        last = state.rewrites[-1] if state.rewrites else None
        # There is nothing to diagnose in a reply without code, or in a step without a time.
        has_no_code = last and last.source == situation.step.source and last.failed and not last.rejected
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
