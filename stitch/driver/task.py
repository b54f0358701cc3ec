"""The tasks in a finished build, for a coding agent: their ranking and their prompts."""

import contextlib
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from stitch.agents.llm.prompting import coder_prompts
from stitch.agents.llm.retrieval import RetrievalIndex
from stitch.agents.written.briefing import situate
from stitch.agents.written.designs import replaced_steps
from stitch.agents.written.folder import read_folder
from stitch.agents.written.log import read_log
from stitch.agents.written.matching import Matcher
from stitch.agents.written.ranking import Opportunity, Ranking, rank
from stitch.artifact.documents import PLAN, REPORT, read_graph
from stitch.artifact.folder import SOURCES, open_build
from stitch.artifact.headers import INCLUDE, header_root, read_headers
from stitch.errors import UsageError
from stitch.planning.merges import Group
from stitch.planning.planner import make_plan
from stitch.planning.sources import step_file
from stitch.planning.stored import read_plan
from stitch.profile.roofline import locate
from stitch.report import wording
from stitch.report.model import Report
from stitch.suggestions import suggestion

RANGE = ".."
MAX_TRIED = 8
_TIMED_APART = (
    "Each step was timed apart, which adds about 3 µs to it, so a whole call takes less than their sum."
)


class FinishedBuild:
    """A build's folder, as the source of tasks. Nothing here changes it."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.build = open_build(directory)
        self.plan = read_plan(self.build.path)
        self.report = Report(verdict="pass")
        with contextlib.suppress(OSError, ValueError):
            self.report = Report.model_validate_json((self.build.path / REPORT).read_bytes())
        times = {row.name: row.us for row in self.report.steps if row.us is not None}
        self.times = times if times.keys() == {step.name for step in self.plan.steps} else {}

    @cached_property
    def matcher(self) -> Matcher:
        """For the generator's plan, which has the steps that merged ones replaced."""
        plan = self.plan
        if plan.choices.merges:
            plan = make_plan(read_graph(self.build.path), plan.target, plan.choices.with_merges())
        return Matcher(plan)

    def group(self, names: Sequence[str]) -> Group:
        """The generator's steps that `names` stand for. FIRST..LAST is those two and all between them."""
        members: list[str] = []
        for name in names:
            first, is_range, last = name.partition(RANGE)
            ends = [*self._members(first), *(self._members(last) if is_range else ())]
            positions = sorted(self.matcher.steps.position[end] for end in ends)
            members += list(self.matcher.plan.by_name)[positions[0] : positions[-1] + 1] if is_range else ends
        return self.matcher.steps.group(members)

    def text_of(self, source: str) -> str:
        """A step's file as it is now, with any edits."""
        file = Path(SOURCES, step_file(source))
        try:
            return (self.build.path / file).read_text(encoding="utf-8", errors="replace")
        except OSError as error:
            raise UsageError(
                f"Cannot read {self.directory / file}: {error.strerror}.", "Rebuild it."
            ) from None

    def _members(self, name: str) -> Sequence[str]:
        step = self.plan.by_name.get(name)
        members = step.members if step and step.members else (name,)
        if self.matcher.plan.by_name.keys() >= set(members):
            return members
        if step:
            raise stale(self.directory)
        raise UsageError(
            f"{self.directory} has no step {name}.", suggestion(name, self.plan.by_name, "Its steps are")
        )


def stale(directory: Path) -> UsageError:
    return UsageError(f"This version of stitch plans the model of {directory} differently.", "Rebuild it.")


def ranking(directory: Path) -> Ranking:
    built = FinishedBuild(directory)
    ranked = rank(built.plan, built.times)
    order = [step.name for step in built.plan.steps]
    for merge in ranked.merges if not built.plan.choices.merges else ():
        first = order.index(merge.steps[0])
        if len(merge.steps) > 3 and merge.steps == order[first : first + len(merge.steps)]:
            merge.steps = [f"{merge.steps[0]}{RANGE}{merge.steps[-1]}"]
    return ranked


def ranking_text(directory: Path) -> str:
    """The ranked list. Each line starts with the steps to pass to `stitch task`."""
    ranked = ranking(directory)

    def line(row: Opportunity) -> str:
        copies = f" (×{row.copies})" if row.copies > 1 else ""
        figures = f"floor {wording.time(row.floor_us)}"
        if row.us is not None:
            figures = f"takes {wording.time(row.us)}, {wording.time(row.room_us)} above the {figures}"
        if row.merging_us:
            figures = f"saves {wording.time(row.merging_us)} of traffic and launches; {figures}"
        return f"- {' '.join(row.steps)}{copies}: {figures}. {row.what}"

    total = "Nothing was timed" if ranked.us is None else f"The steps take {wording.time(ranked.us)}"
    lines = [
        f"{total}, and the whole model's floor is {wording.time(ranked.floor_us)}. Times are for all copies.",
        *([_TIMED_APART] if ranked.us else []),
        "",
        "Steps, by their floors:" if ranked.us is None else "Steps, by their time above the floor:",
        *map(line, ranked.steps),
        "",
        "Merges, by what merging saves:" if ranked.merges else "No merge of neighbouring steps saves much.",
        *map(line, ranked.merges),
        "",
        f"Any convex group can be one step, also a range FIRST{RANGE}LAST. {directory / PLAN} lists all.",
    ]
    return "\n".join(lines) + "\n"


def task_text(directory: Path, *names: str, kernels: Path | None = None, log: Path | None = None) -> str:
    """The prompt for one step that replaces the steps `names`. It lists what `kernels` and `log` have."""
    built = FinishedBuild(directory)
    group = built.group(names)
    situation = situate(built.matcher, group, built.plan, built.text_of, built.times)
    with built.build.sources() as src:
        first = replaced_steps(built.plan, group)[0]
        headers = read_headers(header_root(src / step_file(first.source), src))
    situation = replace(situation, headers=headers, tried=_tried(built, group, kernels, log), submits=True)
    if situation.us is not None:
        rows = [row.position for row in built.report.steps if (row.name,) == group]
        where = rows[0] if rows else locate(situation.step, situation.us, built.plan.target)
        situation = replace(situation, position=where)
    prompt = coder_prompts(situation, RetrievalIndex())[0]
    submit = (
        f"stitch submit {directory} {' '.join(names)} --candidate FILE.cu --kernels {kernels or 'FOLDER'}"
    )
    closing = f"`{submit}` judges it. The whole headers are in {directory / SOURCES / INCLUDE}."
    return f"{prompt.system}\n\n{prompt.user}\n{closing}\n"


def _tried(built: FinishedBuild, group: Group, kernels: Path | None, log: Path | None) -> list[str]:
    """The fastest strategies that the build measured for this one step, and the files for its maths."""
    step = built.plan.by_name.get(group[0]) if len(group) == 1 else None
    rows = [row for round_ in built.report.rounds for row in round_.measurements]
    timed = {row.strategy: row.us for row in rows if step and row.source == step.source and row.us}
    tried = [
        f"{strategy}: {wording.time(timed[strategy])}" for strategy in sorted(timed, key=timed.__getitem__)
    ]
    maths = built.matcher.pattern(group).maths
    files = [
        f"{x.file.title}, kept as {x.name}"
        + (f": {x.file.speedup:.3f}× on the whole call" if x.file.speedup else "")
        for x in (read_folder(kernels)[0] if kernels else ())
        if x.pattern.maths == maths
    ]
    files += [
        str(x)
        for x in reversed(read_log(log) if log else ())
        if x.maths == maths and not (kernels and x.kept)
    ]
    return [*files[:MAX_TRIED], *tried[: MAX_TRIED // 2]]
