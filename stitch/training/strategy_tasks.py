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
            starts = [(row.plain, False)]
            if rng.random() < settings.feedback_share:
                starts.append((rng.choice(row.menu), True))
            for _ in range(math.ceil(settings.starts / rows_of[row.step])):
                starts.append((rng.choice(row.menu), rng.random() < settings.feedback_share))
            sampled = answers.sample(row.menu, min(settings.samples, len(row.menu)))
            for current, has_feedback in starts:
                prompt = prompt_of(row, current, has_feedback)
                completion, label = _answer(row, settings, sampled, answers)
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
                    table=Times(gpu=table.gpu, us=row.us),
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


def _answer(
    row: Row, settings: DataSettings, sampled: Sequence[str], rng: random.Random
) -> tuple[str, Label]:
    if settings.answer == "sampled":
        return min(sampled, key=row.us.__getitem__), "measured"
    return rng.choice(row.menu) if settings.answer == "any" else getattr(row, settings.answer), "generated"
