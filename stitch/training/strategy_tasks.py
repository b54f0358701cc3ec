"""Tasks of the form `strategy`, made from a table of times without loading a program."""

import math
import random
from collections import Counter
from collections.abc import Iterator, Sequence

from stitch.rubrics.outline import INSTRUCTION, profiled, question
from stitch.rubrics.tasks import Label, Task, Times, digest
from stitch.training.recipe import DataSettings
from stitch.training.table import Row, Table


def strategy_tasks(table: Table, settings: DataSettings, seed: int) -> Iterator[Task]:
    """The tasks of every row. Those that give feedback show the profile of their first strategy."""
    # Two streams, so that the kind of answer does not change the prompts.
    rng, answers = random.Random(seed), random.Random(f"answers {seed}")
    for measured in table.programs.values():
        program = measured.model_dump(include={"program", "helpers", "options"})
        rows_of = Counter(row.step for row in measured.rows)
        for row in measured.rows:
            starts = [(row, row.plain, False)]
            if rng.random() < settings.feedback_share:
                starts.append((row, rng.choice(row.menu), True))
            for _ in range(math.ceil(settings.starts / rows_of[row.step])):
                shown = _with_fewer_options(row, settings.listed_share, rng)
                starts.append((shown, rng.choice(shown.menu), rng.random() < settings.feedback_share))
            tried = answers.sample(row.menu, len(row.menu))
            for shown, current, has_feedback in starts:
                prompt = prompt_of(shown, current, has_feedback)
                completion, label = _answer(shown, settings, tried, answers)
                yield Task(
                    id=digest(prompt),
                    form="strategy",
                    skill="feedback to code" if has_feedback else "task to code",
                    prompt=prompt,
                    completion=completion,
                    label=label,
                    **program,
                    arch=table.arch,
                    step=row.step,
                    sizes=row.sizes,
                    current=current,
                    current_us=row.us[current],
                    floor_us=row.floor_us,
                    table=Times(gpu=table.gpu, us=shown.us),
                )


def prompt_of(row: Row, current: str, has_feedback: bool = False) -> list[dict[str, str]]:
    profile = profiled(row.us[current], row.floor_us, row.bound) if has_feedback else ""
    return [
        {"role": "system", "content": INSTRUCTION},
        {"role": "user", "content": question(row.outline, row.menu, current, profile)},
    ]


def without_held_out_steps(train: Sequence[Task], test: Sequence[Task]) -> list[Task]:
    """The training tasks, less those for a step that a held-out family happens to have too."""

    def outline(task: Task) -> str:
        return task.prompt[-1]["content"].partition("\n")[0]

    held_out = set(map(outline, test))
    return [task for task in train if outline(task) not in held_out]


def _with_fewer_options(row: Row, share: float, rng: random.Random) -> Row:
    """The row with its plain strategy, another option, and each of the rest by chance."""
    others = [name for name in row.menu if name != row.plain]
    dropped = {name for name in rng.sample(others, len(others))[1:] if rng.random() > share}
    return row.model_copy(update={"us": {name: us for name, us in row.us.items() if name not in dropped}})


def _answer(row: Row, settings: DataSettings, tried: Sequence[str], rng: random.Random) -> tuple[str, Label]:
    """`tried` has the step's options in the order in which they are sampled."""
    if settings.answer == "sampled":
        sampled = [name for name in tried[: settings.samples] if name in row.us]
        return min(sampled or [row.plain], key=row.us.__getitem__), "measured"
    return rng.choice(row.menu) if settings.answer == "any" else getattr(row, settings.answer), "generated"
