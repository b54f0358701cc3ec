"""Tasks of the form `strategy`, made from a table of times without loading a program."""

import random
from collections.abc import Iterator

from stitch.rubrics.strategies import INSTRUCTION, profiled, question
from stitch.rubrics.tasks import Label, Task, Times, digest
from stitch.training.recipe import DataSettings
from stitch.training.table import Row, Table


def strategy_tasks(table: Table, settings: DataSettings, seed: int) -> Iterator[Task]:
    """A task for each row that starts from the plain strategy, and for some, one from another's profile."""
    # Two streams, so that the kind of answer does not change the prompts.
    rng, answers = random.Random(seed), random.Random(f"answers {seed}")
    for measured in table.programs.values():
        for row in measured.rows:
            starts = [(row.plain, "")]
            slower = [name for name, us in row.us.items() if us > min(row.us.values())]
            if slower and rng.random() < settings.feedback_share:
                shown = rng.choice(slower)
                starts.append((shown, profiled(row.us[shown], row.floor_us, row.bound)))
            for current, profile in starts:
                prompt = [
                    {"role": "system", "content": INSTRUCTION},
                    {"role": "user", "content": question(row.problem, current, profile)},
                ]
                completion, label = _answer(row, settings, answers)
                yield Task(
                    id=digest(prompt),
                    form="strategy",
                    skill="feedback to code" if profile else "task to code",
                    prompt=prompt,
                    completion=completion,
                    label=label,
                    **measured.model_dump(exclude={"rows"}),
                    arch=table.arch,
                    step=row.step,
                    sizes=row.sizes,
                    current=current,
                    current_us=row.us[current],
                    floor_us=row.floor_us,
                    table=Times(gpu=table.gpu, kernels=table.kernels, us=row.us),
                )


def _answer(row: Row, settings: DataSettings, rng: random.Random) -> tuple[str, Label]:
    if settings.answer != "sampled":
        return getattr(row, settings.answer), "generated"
    drawn = rng.sample(list(row.us), min(settings.samples, len(row.us)))
    return min(drawn, key=row.us.__getitem__), "measured"
