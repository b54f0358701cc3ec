"""The three roles with a model behind them. Each wraps the built-in role, which is its fallback.

The built-in search runs to its end first. Then the Planner's plan races the result, and the Coder takes one
step a round.
"""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from stitch.agents.coder import Coder
from stitch.agents.compile_session import CompileSession
from stitch.agents.llm import grouping
from stitch.agents.llm.chat import Chat
from stitch.agents.llm.config import RoleName
from stitch.agents.llm.prompting import (
    Situation,
    coder_prompts,
    describe_node,
    finding_for_a_model,
    render,
    verifier_prompts,
)
from stitch.agents.llm.retrieval import RetrievalIndex, remember_winner
from stitch.agents.planner import Planner, untried_replans
from stitch.agents.state import Attempt, BuildState, Code, CodingTask, Design, Rewrite, Tuning
from stitch.agents.verifier import Verifier
from stitch.driver.fallbacks import HOW_TO_WRITE, has_foreign_ops, missing_sources
from stitch.kernels.candidates import alternatives
from stitch.kernels.configs import InPyTorch, Loops
from stitch.kernels.frame import framed, step_formula
from stitch.llm.replies import BadReply, code_in, function_body_in, json_in
from stitch.report.model import Change, Round
from stitch.schedule.plan import Plan
from stitch.tuning.diagnosis import hot_sources, position
from stitch.verify.results import Verification

PLAN_TRIES = 2
MAX_REPLANS = 2
# A step is left after this many rounds in a row that kept nothing.
MAX_MISSES = 4

# Gives a folder of sources every guard that `stitch verify` has.
Judge = Callable[[Path, Plan], Verification]


class Advice(BaseModel):
    cause: str
    fix: str
    metrics: list[str] = []
    strategy: str | None = None
    route: Literal["retry", "next", "replan", "finish"] = "retry"

    def __str__(self) -> str:
        cited = f" ({', '.join(self.metrics[:4])})" if self.metrics else ""
        return f"{self.cause.rstrip('.')}{cited}. {self.fix}"[:800]


@dataclass
class ModelRoles:
    chat: Chat
    shelves: RetrievalIndex
    judge: Judge
    built_in_planner: Planner
    built_in_coder: Coder
    built_in_verifier: Verifier

    def __post_init__(self) -> None:
        self.compiler: CompileSession = self.built_in_verifier.compiler
        self.progress = self.built_in_verifier.progress
        self.timed = self.built_in_verifier.timed

    def planner(self, state: BuildState) -> None:
        if not state.rounds:
            self.built_in_planner(state)
            self._greet(state)
            self._ask_for_plan(state, "")
        elif state.replan_for is None:
            self.built_in_planner(state)
        else:
            why, state.replan_for = state.replan_for, None
            if why:
                self._ask_for_plan(state, why)
            self._adopt_plan(state, why)

    def coder(self, state: BuildState) -> None:
        if state.round.kind != "rewrite":
            self.built_in_coder(state)
            return
        (task,), rewrite = state.tasks, state.rewrites[-1]
        situation = replace(self._situation(state, task.source, state.rewrites[:-1]), advice=task.why)
        code = Code(strategy=task.strategy, text="", author=self._model("coder"), title="no code")
        try:
            formula = step_formula(situation.plan, situation.step) if self._is_compact else None
            answer = self.chat.ask("coder", coder_prompts(situation, self.shelves, self._is_compact), state)
            if formula:
                body = function_body_in(answer)
                code.text, code.title = (
                    framed(situation.plan, situation.step, formula, body),
                    "device function",
                )
            else:
                code.text, code.title = code_in(answer)
        except BadReply as error:
            rewrite.finding = str(error)
        state.proposals = [Attempt(source=task.source, code=code, failure=rewrite.finding)]

    def verifier(self, state: BuildState) -> None:
        if state.round.kind == "rewrite":
            with self._on_the_models_time(state):
                self._judge_rewrite(state)
                self.built_in_verifier.conclude(state)
        elif state.round.outcome:  # The Planner had no plan to race.
            self.built_in_verifier.conclude(state)
        else:
            self.built_in_verifier(state)
        if state.route == "finish":
            self._route(state)
        elif state.route == "optimise" and "coder" not in self.chat.config.roles:
            self._advise_generator(state)

    def final_test(self, state: BuildState) -> None:
        was_standing = state.best is not None
        self.built_in_verifier.final_test(state)
        if was_standing and state.best is None and state.route == "finish":
            self._route(state)

    def _greet(self, state: BuildState) -> None:
        """A wrong key or name must show now, and not after the built-in search."""
        roles = self.chat.config.roles
        seen = {(e.model, e.base_url, e.api_key_env) for name, e in roles.items() if name == "planner"}
        for role, endpoint in roles.items():
            identity = (endpoint.model, endpoint.base_url, endpoint.api_key_env)
            if identity not in seen and self._may_ask(role, state):
                seen.add(identity)
                try:
                    self.chat.ask(role, render("greeting", "greeting", ""), state)
                except BadReply as error:
                    self._note(state, f"The {role}, {endpoint.model}, was tried at the start, and {error}.")

    def _ask_for_plan(self, state: BuildState, feedback: str) -> None:
        plan = self.compiler.plan(state.current)
        for _ in range(PLAN_TRIES):
            if not self._may_ask("planner", state):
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
                times=state.times,
                feedback=feedback,
            )
            try:
                reply = json_in(self.chat.ask("planner", prompts, state), grouping.PlanReply)
                state.proposal = grouping.accept(reply, plan, self.compiler)
                return
            except BadReply as error:
                feedback = f"It was refused: {error}."
                self._note(state, f"A plan from {self._model('planner')} was refused: {error}.")
        self._note(state, "The built-in Planner's plan stands.")

    def _adopt_plan(self, state: BuildState, why: str) -> None:
        model, tuning = self._model("planner"), self._untried_tuning(state)
        if state.proposal:
            state.proposal.tried = True
        if tuning and (self.timed or state.best is None):
            self.built_in_planner.adopt(state, tuning, f"{why} {model} proposed this plan.".strip())
            return
        unused = "It is valid, but without timing it cannot replace a plan that works."
        outcome = unused if tuning else "No new plan came, so the current one stands."
        state.tasks = []
        self.built_in_verifier.begin(
            state, Round(kind="replan", diagnosis=why or f"{model} proposed a plan.", outcome=outcome)
        )

    def _untried_tuning(self, state: BuildState) -> Tuning | None:
        """The model's plan on top of what tuning has found, if that is anything new."""
        if state.proposal is None or state.proposal.tried:
            return None
        asked, current = state.proposal.tuning, state.current.tuning
        planned = self.compiler.plan(Design(choices=asked.choices)).by_source
        # Naming the strategy that it was shown says nothing against one that was measured to be faster.
        named = {source: s for source, s in asked.strategies.items() if s != planned[source].strategy}
        tuning = Tuning(choices=asked.choices, strategies=current.strategies | named)
        return None if tuning == current else tuning

    def _judge_rewrite(self, state: BuildState) -> None:
        (attempt,), rewrite, round_ = state.proposals, state.rewrites[-1], state.round
        design, before = (
            state.current.with_code({attempt.source: attempt.code}),
            state.current.code[attempt.source],
        )
        if not attempt.failure:
            src = self.compiler.write_sources(design, Path(tempfile.mkdtemp(dir=self.compiler.folder)))
            verification = self.judge(src, self.compiler.plan(design))
            if not verification.passed:
                attempt.failure = "; ".join(map(str, verification.problems[:2]))[:600]
                rewrite.finding, rewrite.rejected = (
                    finding_for_a_model(verification.problems),
                    attempt.code.text,
                )
        was_missing = before.strategy == InPyTorch()
        if not attempt.failure and state.best and self.timed and not was_missing:
            self.built_in_verifier.tune(state)
            took = f" It took {attempt.us:.1f} µs." if attempt.us else ""
            rewrite.finding = f"Your last file, `{attempt.code.label}`, was right.{took} {round_.outcome}"
        else:
            state.proposals, round_.measurements = [], [attempt.measurement()]
            state.attempts.append(attempt)
            if attempt.failure:
                round_.outcome = f"The reply of {attempt.code.author} was rejected."
            elif state.best is None or was_missing:
                state.best = state.draft = design
                state.verification = verification
                round_.changes = [
                    Change(source=attempt.source, before=before.label, after=attempt.code.label)
                ]
                fault = "missing" if was_missing else "wrong"
                round_.accepted, round_.outcome = True, f"Verified, and it replaces a step that was {fault}."
            else:
                round_.outcome = "Verified, but without timing it cannot replace a step that works."
        rewrite.failed, rewrite.kept = bool(attempt.failure), round_.accepted
        # Without timing, nothing more can be learnt about a step once a file for it is right.
        rewrite.closed = not self.timed and not attempt.failure
        if round_.accepted:
            step = self.compiler.plan(design).by_source[attempt.source]
            remember_winner(f"{step.reason}, on {self.compiler.target.name}", attempt.code.text)

    def _route(self, state: BuildState) -> None:
        """Takes over where the built-in Verifier would finish."""
        state.searching = False
        if self._untried_tuning(state):
            state.route, state.replan_for = "replan", ""
            return
        while "coder" in self.chat.config.roles and (source := self._next_source(state)):
            if not self._may_ask("coder", state):
                return
            situation = self._situation(state, source, state.rewrites)
            advice = self._advice(state, situation)
            is_optional = state.best is not None and situation.step.strategy != InPyTorch()
            if advice and advice.route == "finish" and is_optional:
                self._note(state, f"{self._model('verifier')} ended the search: {advice}")
                return
            if advice and advice.route == "replan" and self._replan(state, str(advice)):
                return
            if advice and advice.route == "next" and is_optional:
                state.rewrites.append(Rewrite(source=source, closed=True))
                self.progress.say(f"{self._model('verifier')} leaves {source} as it is: {advice}")
            elif self._may_ask("coder", state):
                self._order_rewrite(state, situation, advice)
                return

    def _order_rewrite(self, state: BuildState, situation: Situation, advice: Advice | None) -> None:
        source = situation.step.source
        why = str(advice) if advice else state.proposal.ideas.get(source, "") if state.proposal else ""
        is_repair = state.best is None or bool(situation.rejected)
        state.route = "repair" if is_repair else "optimise"
        task = CodingTask(source=source, strategy=situation.step.strategy, why=why)
        verb = "repair" if is_repair else "speed up"
        if task.strategy == InPyTorch():
            task, verb = (
                CodingTask(source=source, strategy=Loops(), why=f"{HOW_TO_WRITE} {why}".strip()),
                "write",
            )
        state.tasks = [task]
        state.rewrites.append(Rewrite(source=source))
        asked = f"{self._model('coder')} is asked to {verb} {source}."
        self.built_in_verifier.begin(state, Round(kind="rewrite", diagnosis=f"{asked} {why}".strip()))

    def _replan(self, state: BuildState, why: str) -> bool:
        if has_foreign_ops(self.compiler.plan(state.current)):
            return False  # A new plan would lose the files that were written for them.
        if "planner" in self.chat.config.roles and state.replans_asked < MAX_REPLANS:
            state.route, state.replan_for = "replan", why
            state.replans_asked += 1
        elif self.timed and untried_replans(state, self.compiler):
            state.route = "replan"
        return state.route == "replan"

    def _next_source(self, state: BuildState) -> str | None:
        """A wrong or missing step first. Otherwise by the Planner's order, then by room above the floor."""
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
            if self._is_compact and step_formula(plan, plan.by_source[source]) is None:
                continue
            history = [rewrite for rewrite in state.rewrites if rewrite.source == source]
            latest = history[-MAX_MISSES:]
            is_stuck = len(latest) == MAX_MISSES and not any(rewrite.kept for rewrite in latest)
            if not is_stuck and not (history and history[-1].closed):
                return source
        return None

    def _situation(self, state: BuildState, source: str, rewrites: list[Rewrite]) -> Situation:
        plan = self.compiler.plan(state.current)
        step = next((step for step in plan.steps if step.source == source), plan.by_source[source])
        situation = Situation(plan, step, state.current.code[source].text, attempts=state.attempts_at(source))
        if state.best and step.name in state.times and step.strategy != InPyTorch():
            counters = state.profile.current_counters(step.name) if state.profile else None
            where = position(state, plan, step.name)
            situation = replace(situation, us=state.times[step.name], position=where, counters=counters)
        if last := next((rewrite for rewrite in reversed(rewrites) if rewrite.source == source), None):
            return replace(situation, rejected=last.rejected, finding=last.finding)
        if state.best is None and state.verification:
            finding = finding_for_a_model(state.verification.problems)
            return replace(situation, finding=f"The current source is wrong. {finding}")
        return situation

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
            or not self._may_ask("verifier", state)
        ):
            return None
        try:
            return json_in(
                self.chat.ask("verifier", verifier_prompts(situation, mode, strategies), state), Advice
            )
        except BadReply as error:
            self._note(state, f"The built-in diagnosis stood in for {self._model('verifier')}, as {error}.")
            return None

    def _advise_generator(self, state: BuildState) -> None:
        """With the built-in Coder, advice picks the strategy that is measured first."""
        source, plan = state.tasks[0].source, self.compiler.plan(state.current)
        tried = {attempt.code.strategy for attempt in state.attempts_at(source)}
        known = {
            str(o.strategy): o.strategy
            for o in alternatives(plan, plan.by_source[source])
            if o.strategy not in tried
        }
        if advice := self._advice(state, self._situation(state, source, []), tuple(known)):
            state.round.diagnosis += f" {self._model('verifier')}: {advice}"
            if strategy := known.get(advice.strategy or ""):
                others = [task for task in state.tasks if (task.source, task.strategy) != (source, strategy)]
                state.tasks = [CodingTask(source=source, strategy=strategy, why=advice.fix), *others]

    def _may_ask(self, role: RoleName, state: BuildState) -> bool:
        if role not in self.chat.config.roles:
            return False
        if why := self.chat.why_not(role, state):
            self._note(state, f"The built-in {role.capitalize()} took over, as {why}.")
        return not why

    @property
    def _is_compact(self) -> bool:
        return self.chat.config.roles["coder"].compact

    def _model(self, role: RoleName) -> str:
        return self.chat.config.roles[role].model

    def _note(self, state: BuildState, text: str) -> None:
        if text not in state.notes:
            state.notes.append(text)
            self.progress.say(text)

    @contextmanager
    def _on_the_models_time(self, state: BuildState) -> Iterator[None]:
        began = self.progress.clock()
        yield
        state.model_seconds += self.progress.clock() - began
