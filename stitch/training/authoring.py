"""Makes the tasks of one program, with the prompts that `stitch build` would send."""

import random
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from stitch.agents.feedback import Feedback
from stitch.agents.llm.prompting import Prompt, Situation, coder_prompts, compact_prompt, module_prompt
from stitch.agents.llm.retrieval import RetrievalIndex
from stitch.agents.written.briefing import situate
from stitch.agents.written.matching import Matcher
from stitch.agents.written.ranking import rank
from stitch.kernels.loops.frame import step_formula
from stitch.kernels.registry import safest, step_source
from stitch.llm.replies import code_in
from stitch.planning.planner import with_strategies
from stitch.planning.sources import step_file
from stitch.profile.roofline import locate
from stitch.rubrics.evaluation.loading import LoadedTask, load
from stitch.rubrics.forward import fallback_body, model_formula, own_body
from stitch.rubrics.strategies import name_of, options
from stitch.rubrics.tasks import Task, digest
from stitch.schedule.plan import Plan, Step
from stitch.schedule.strategy import Strategy
from stitch.training.table import Row

# Bugs to plant in right code, as patterns and their replacements.
_MUTATIONS = (
    (r" \+ ", " - "), (r" - ", " + "), (r" \* ", " + "), (r" / ", " * "), (r"\bop::", ""),
    (r"\btanhf\b", "expf"), (r"\bfabsf\b", ""), (r"(?<![\w.])\d+\.\d+f", "9.0f"),
    (r"\b(sigmoid|silu|gelu)(?=\()", "relu"),
)  # fmt: skip


@dataclass
class TaskMaker:
    """Makes one program's tasks. `blank` has the program, its options and the form of the tasks.

    `fallback_share` of the `forward` tasks get an answer that leaves the work to PyTorch. Where `rows`
    have the time of a file that is shown, `feedback_share` of those come again with its profile as feedback.
    """

    blank: Task
    rng: random.Random
    fallback_share: float = 0.0
    feedback_share: float = 0.0
    rows: Sequence[Row] = ()
    merges: int = 0
    # Then a step's tasks need no weights, and no check of the capture.
    is_known_to_run: bool = False

    def tasks(self) -> Iterator[Task]:
        """A task for each step or for the whole model, and for some steps another with a profile."""
        loaded = LoadedTask(self.blank, torch.device("cpu"), is_only_planned=self.is_known_to_run)
        if self.blank.is_step:
            steps = (step for step in loaded.plan.by_source.values() if step not in loaded.plan.packing)
            yield from (task for step in steps for task in self._for_step(loaded.plan, step))
            if self.blank.form == "file" and self.merges:
                yield from self._for_groups(loaded)
        elif self.blank.form == "module" and loaded.reference:
            yield _with_prompt(
                self.blank, module_prompt(self.blank.program, self.blank.helpers, self.blank.options)
            )
        elif formula := model_formula(loaded.reference.graph):
            falls_back = self.rng.random() < self.fallback_share
            yield _with_prompt(
                self.blank,
                compact_prompt("forward", "ModelNew", formula),
                completion=fallback_body(formula) if falls_back else own_body(formula),
                label="planted fallback" if falls_back else "generated",
            )

    def _for_groups(self, loaded: LoadedTask) -> Iterator[Task]:
        """Tasks for one step in place of several. They have no answer."""
        plan, matcher = loaded.plan, Matcher(loaded.plan)
        times = {step.name: us for step in plan.steps if (us := self._time_of(plan, step, step.strategy))}
        for merge in rank(plan, {}).merges[: self.merges]:
            group = matcher.steps.group(merge.steps)
            situation = situate(matcher, group, plan, lambda source: loaded.files[step_file(source)], times)
            yield _with_prompt(
                self.blank,
                coder_prompts(situation, RetrievalIndex())[0],
                step=group[0],
                groups=tuple(matcher.find(matcher.pattern(group))),
                current_us=situation.us,
                floor_us=situation.step.floor_us,
            )

    def _time_of(self, plan: Plan, step: Step, strategy: Strategy) -> float | None:
        rows = (row for row in self.rows if row.step == step.source and not row.sizes)
        return next((row.us.get(name_of(strategy, options(plan, step))) for row in rows), None)

    def _for_step(self, plan: Plan, step: Step) -> Iterator[Task]:
        blank, generated = self.blank.model_copy(update={"step": step.source}), step_source(plan, step)
        if blank.form == "function":
            if formula := step_formula(plan, step):
                prompt = coder_prompts(Situation(plan, step, generated), RetrievalIndex(), compact=True)[0]
                yield _with_prompt(blank, prompt, completion=formula.body, label="generated")
            return
        # The prompt shows the plainest code, so that the planned strategy is an answer worth learning.
        plain = with_strategies(plan, {step.source: safest(plan, step)})
        fits = plain.storages == plan.storages
        current = step_source(plain, plain.by_source[step.source]) if fits else generated
        answer = {"completion": _fenced(generated), "label": "generated"} if current != generated else {}
        us = self._time_of(plan, step, (plain if fits else plan).by_source[step.source].strategy)
        situations = [Situation(plan, step, current)]
        if us and self.rng.random() < self.feedback_share:
            words = f"The current source is right, and takes {us / step.floor_us:.1f} times its floor."
            position = locate(step, us, plan.target)
            situations.append(Situation(plan, step, current, us, position, finding=Feedback(text=words)))
        for situation in situations:
            prompt = coder_prompts(situation, RetrievalIndex())[0]
            yield _with_prompt(
                blank, prompt, current=current, current_us=us, floor_us=step.floor_us, **answer
            )


def flawed_reply(task: Task, rng: random.Random) -> str | None:
    """A reply with one planted bug, or None. Whether it really fails is for the Verifier to say."""
    if task.form == "module":
        return f"```python\n{task.program}\n\nModelNew = Model\n```"
    right = task.completion or _fenced(task.current)
    # Comments are masked, as a change there would be no bug.
    code = re.sub(r"//.*|#.*", lambda comment: "\0" * len(comment[0]), right)
    places = [(found, new) for pattern, new in _MUTATIONS for found in re.finditer(pattern, code)]
    if not places or task.label == "planted fallback":
        return None
    found, new = rng.choice(places)
    return right[: found.start()] + new + right[found.end() :]


def feedback_task(task: Task, rejected: str, finding: Feedback) -> Task:
    """The task of the skill `feedback to code` that follows once the code `rejected` got `finding`."""
    loaded = _loaded(task)
    if task.form == "module":
        prompt = module_prompt(task.program, task.helpers, task.options, rejected, finding)
    elif task.form == "forward":
        prompt = compact_prompt("forward", "ModelNew", loaded.formula, rejected, finding)
    else:
        file = loaded.framed(rejected) if task.form == "function" else code_in(rejected)[0]
        situation = Situation(loaded.plan, loaded.step, task.current, rejected=file, finding=finding)
        prompt = coder_prompts(situation, RetrievalIndex(), compact=task.form == "function")[0]
    return _with_prompt(task, prompt)


def _with_prompt(task: Task, prompt: Prompt, **fields: Any) -> Task:
    """The task with this prompt, and the id that follows from it."""
    return task.model_copy(
        update={"id": digest(prompt.messages), "prompt": prompt.messages, "skill": prompt.skill, **fields}
    )


def _loaded(task: Task) -> LoadedTask:
    return load(task, torch.device("cpu"))


def _fenced(source: str) -> str:
    return f"```cuda\n{source}```"
