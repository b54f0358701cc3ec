"""`stitch train data`: gathers tasks, drops duplicates, and splits them by family."""

import ast
import json
import random
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import count, islice
from pathlib import Path
from typing import Any

from stitch.agents.feedback import Feedback
from stitch.bench.suite import find_programs
from stitch.errors import ProgramError, UsageError
from stitch.rubrics.reward import Reward
from stitch.rubrics.tasks import Task, constant_in, digest, program_files
from stitch.rubrics.verl import verl_row
from stitch.suggestions import nearest
from stitch.training.authoring import TaskMaker, feedback_task, flawed_reply
from stitch.training.exchanges import tasks_of_build
from stitch.training.random_programs import random_programs
from stitch.training.recipe import DataSettings
from stitch.training.strategy_tasks import strategy_tasks, without_held_out_steps
from stitch.training.table import Row, read_table

TRAIN, TEST = "train.jsonl", "test.jsonl"
# Random programs are drawn until enough differ, or this many times as many have been.
DRAWS_PER_PROGRAM = 10


@dataclass(frozen=True)
class Sources:
    """Where tasks come from: `folders` of programs, loaded with `options`, and `builds` made with --llm."""

    folders: Sequence[Path] = ()
    builds: Sequence[Path] = ()
    options: dict[str, Any] = field(default_factory=dict)


def write_data(
    out: Path,
    sources: Sources,
    settings: DataSettings,
    seed: int,
    reward: Reward,
    say: Callable[[str], None],
    verl: bool = False,
) -> dict[str, dict[str, int]]:
    """Writes the training and the test file, and returns each one's counts by skill and by label.

    With `verl`, each has a twin in the form of verl's data sets.
    """
    rng, tasks = random.Random(seed), dict[str, Task]()

    def add(program: str, helpers: dict[str, str], options: dict[str, Any], rows: Sequence[Row] = ()) -> bool:
        """Adds a program's tasks, and says whether any was new."""
        blank = Task.model_construct(form=settings.form, program=program, helpers=helpers, options=options)
        made = TaskMaker(
            blank, rng, settings.fallback_share, settings.feedback_share, rows, settings.merges, bool(rows)
        ).tasks()
        # A step that a table leaves out takes no longer than a launch.
        is_timed = bool(rows) and settings.form == "file"
        new = {task.id: task for task in made if task.id not in tasks and (task.current_us or not is_timed)}
        tasks.update(new)
        return bool(new)

    table = read_table(settings.table) if settings.table else None
    if table and settings.form == "strategy":
        if sources.folders or sources.builds or settings.random:
            fix = "Measure your programs with `stitch train measure`, and pass its file as --table."
            raise UsageError("The form strategy takes its programs from a table.", fix)
        tasks = {x.id + family_of(x.program): x for x in strategy_tasks(table, settings, seed)}
    elif table:
        for measured in table.programs.values():
            add(measured.program, measured.helpers, measured.options, measured.rows)
    for folder in sources.folders:
        for name, path in find_programs(folder, ()).items():
            try:
                add(*program_files(path), sources.options)
            except ProgramError as error:
                say(f"{name} is left out: {error.cause}")
    is_compact = settings.form in ("function", "forward")
    drawn = random_programs(seed, settings.operations, settings.elements, pointwise=is_compact)
    new_ones = (text for text in islice(drawn, DRAWS_PER_PROGRAM * settings.random) if add(text, {}, {}))
    if (found := len(list(islice(new_ones, settings.random)))) < settings.random:
        say(f"Only {found} random programs differ. A wider range of data.operations gives more.")
    # A table's tasks have their profiles as feedback.
    may_get_a_bug = [x for x in tasks.values() if not x.current_us and x.skill == "task to code"]
    chosen = [task for task in may_get_a_bug if rng.random() < settings.feedback_share]
    saved = [task for build in sources.builds for task in tasks_of_build(build)]
    for task in (*_feedback_tasks(chosen, rng, reward), *_with_right_replies_only(saved, reward)):
        # Of two tasks with one prompt, the one with an answer stays.
        if task.id not in tasks or (task.completion and not tasks[task.id].completion):
            tasks[task.id] = task
    if not tasks:
        raise UsageError(
            f"There are no tasks of the form {settings.form}.",
            "Pass --programs, --builds or --random. The compact forms need pointwise work.",
        )
    parts = split(list(tasks.values()), settings.held_out, seed, settings.held_out_families)
    if settings.form == "strategy":
        parts = without_held_out_steps(*parts), parts[1]
    out.mkdir(parents=True, exist_ok=True)
    counts = {}
    for name, part in zip((TRAIN, TEST), parts, strict=True):
        rng.shuffle(part)
        write_keeping(out / name, "".join(f"{task.to_json()}\n" for task in part).encode(), say)
        if verl:
            rows = "".join(f"{json.dumps(verl_row(task, index))}\n" for index, task in enumerate(part))
            write_keeping((out / name).with_suffix(".verl.json"), rows.encode(), say)
        kinds = Counter[str](
            kind for task in part for kind in (task.skill, task.label or "without an answer")
        )
        counts[name] = {"tasks": len(part), **dict(sorted(kinds.items()))}
    return counts


def write_keeping(path: Path, content: bytes, say: Callable[[str], None], is_own: bool = False) -> None:
    """Writes a file whole. People curate data sets, so an earlier one with other content is renamed first.

    One that `is_own`, from earlier in the same command, is replaced.
    """
    partial = path.with_name(f".{path.name}.partial")
    partial.write_bytes(content)
    if not is_own and path.exists() and path.read_bytes() != content:
        numbered = (path.with_stem(f"{path.stem}-{n}") for n in count(1))
        earlier = next(name for name in numbered if not name.exists())
        path.rename(earlier)
        say(f"The earlier {path.name} is kept as {earlier}.")
    partial.replace(path)


def split(
    tasks: Sequence[Task], held_out: float, seed: int, named: Sequence[str] = ()
) -> tuple[list[Task], list[Task]]:
    """The training and the test tasks. A family's tasks stay together, and those `named` are the test."""
    families = [family_of(task.program) for task in tasks]
    distinct = sorted(set(families), key=lambda family: digest(seed, family))
    if unknown := set(named) - set(distinct):
        known = [family for family in distinct if not family.startswith("Module(")]
        raise UsageError(f"No program has the family {min(unknown)}.", nearest(min(unknown), known))
    test = set(named or distinct[: round(held_out * len(distinct))])
    return (
        [task for task, family in zip(tasks, families, strict=True) if family not in test],
        [task for task, family in zip(tasks, families, strict=True) if family in test],
    )


@lru_cache
def family_of(program: str) -> str:
    """The program's constant `family`. Without one, its syntax tree: comments make no other program."""
    name = constant_in(program, "family")
    return name if isinstance(name, str) else ast.dump(ast.parse(program))


def _feedback_tasks(tasks: Sequence[Task], rng: random.Random, reward: Reward) -> Iterator[Task]:
    """Tasks to repair a planted bug. Each has the Verifier's own finding on a reply that really failed."""
    flawed = [(task, reply) for task in tasks if (reply := flawed_reply(task, rng))]
    scores = reward([task for task, _ in flawed], [reply for _, reply in flawed])
    for (task, _), score in zip(flawed, scores, strict=True):
        if score.evidence.outcome in ("wrong", "hack"):
            yield feedback_task(task, score.evidence.code, Feedback.of(score.evidence.problems))


def _with_right_replies_only(tasks: Sequence[Task], reward: Reward) -> Iterator[Task]:
    """The tasks, less the replies that fail. A prompt without a reply is still a task for GRPO."""
    for task, score in zip(tasks, reward(tasks, [task.completion or "" for task in tasks]), strict=True):
        is_right = score.evidence.outcome == "right"
        yield task if is_right else task.model_copy(update={"completion": None, "label": None})
