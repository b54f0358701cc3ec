"""GRPO against SFT, the cost model and exhaustive search, on the held-out families of a table of times.

    python benchmarks/strategies.py OUT [--seeds 3] [--validate FAMILY] [--set grpo.steps=60] [--plot FILE]
    python benchmarks/strategies.py OUT --times TABLE

It runs the recipe `strategy`. GRPO starts from SFT on options drawn at random. Each SFT rival gets the CPU
time of both stages. One learns the plain strategies, and the other the fastest of as many measured samples as
GRPO drew. Replies are greedy, and one that names no option leaves the plain strategy. What is finished in OUT
is kept.

Choose settings with `--validate`, which holds out training families, and leaves the recipe's held-out ones
out of the table. The table stands in for the GPU. `--times` asks the trained models about the held-out steps
of another table, and judges them by its times.
"""

import argparse
import json
import math
import os
import statistics
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from stitch.llm.replies import BadReply
from stitch.rubrics.reward import Reward
from stitch.rubrics.strategies import spelling_in
from stitch.rubrics.tasks import Task, read_tasks
from stitch.settings import read_jsonl
from stitch.training.data import TEST, TRAIN, Sources, family_of, write_data
from stitch.training.recipe import Recipe, read_recipe
from stitch.training.strategy_tasks import prompt_of
from stitch.training.table import Row, Table, read_table

GRPO, PLAIN, BEST = "GRPO", "SFT on the plain strategies", "SFT on the best of as many samples"
START = "SFT on any option, where GRPO starts"
RESULTS = "results.json"
KINDS: dict[str, Callable[[Row], bool]] = {
    "all": lambda _: True,
    "GEMM": lambda x: x.outline.sizes.get("M", 0) > 16 and x.outline.types == "bfloat16",
    "FP8": lambda x: x.outline.types.startswith("float8"),
    "decode": lambda x: x.outline.sizes.get("M", math.inf) <= 16,
    "attention": lambda x: "attention" in x.outline.kind,
    "loops": lambda x: x.outline.kind.startswith("loops"),
    "not loops": lambda x: not x.outline.kind.startswith("loops"),
}


def quiet(_: str) -> None:
    pass


class Experiment:
    """One seed's runs. `results` has each one's folder and CPU seconds."""

    def __init__(self, out: Path, seed: int, assignments: Sequence[str]) -> None:
        self.folder, self.seed, self.assignments = out / str(seed), seed, assignments
        path = self.folder / RESULTS
        self.results: dict[str, Any] = json.loads(path.read_text()) if path.exists() else {}

    def recipe(self, *more: str, **flags: object) -> Recipe:
        return read_recipe("strategy", [*self.assignments, *more], seed=self.seed, **flags)

    def run_grpo(self) -> None:
        self._train(START, "start", "sft", self.recipe())
        self._train(GRPO, "grpo", "grpo", self.recipe(model=str(self.folder / "start")))

    def run_rival(self, name: str, training_rows: int) -> None:
        recipe, start = self.recipe(), self.results[START]["seconds"]
        steps = math.ceil((recipe.sft.steps or 0) * (start + self.results[GRPO]["seconds"]) / start)
        replies = (recipe.grpo.steps or 0) * recipe.grpo.prompts * recipe.grpo.rollouts
        answer = "plain" if name == PLAIN else "sampled"
        data = (f"data.answer={answer}", f"data.samples={math.ceil(replies / training_rows)}")
        self._train(
            name,
            answer,
            "sft",
            self.recipe(f"sft.steps={steps}", "sft.decays=true", "sft.save_every=9999", *data),
        )

    def _train(self, name: str, folder: str, stage: str, recipe: Recipe) -> None:
        if name in self.results:
            return
        from stitch.training.grpo import train_grpo
        from stitch.training.run import Run
        from stitch.training.sft import train_sft

        data, out = self.folder / f"data-{recipe.data.answer}", self.folder / folder
        # Each line of the log is a step, so this leaves out loading the data and saving the model.
        marks: list[float] = []
        with Reward(recipe.rubric, device="cpu") as reward:
            if not (data / TEST).exists():
                write_data(data, Sources(), recipe.data, self.seed, reward, quiet)
            tasks = read_tasks(data / TRAIN)
            run = Run(stage, recipe, tasks, out, "cpu", False, lambda _: marks.append(time.process_time()))
            train_grpo(run, reward) if stage == "grpo" else train_sft(run)
        seconds = (marks[-1] - marks[0]) * len(marks) / (len(marks) - 1)
        self.results[name] = {"folder": folder, "seconds": seconds}
        (self.folder / RESULTS).write_text(json.dumps(self.results, indent=1))

    def choices(self, name: str, rows: Sequence[Row]) -> list[str]:
        """The run's reply for each row. The prompt starts from the plain strategy, and shows no time."""
        from stitch.training.evaluation import sample_replies

        asked = [Task.model_construct(prompt=prompt_of(row, row.plain)) for row in rows]
        recipe = self.recipe(model=str(self.folder / self.results[name]["folder"]))
        return [choice_in(reply) for reply in sample_replies(recipe, asked, "cpu", quiet)]


def choice_in(reply: str) -> str:
    try:
        return spelling_in(reply)
    except BadReply:
        return ""


def distinct(rows: Sequence[Row]) -> list[Row]:
    """One row for each outline, since a model's variants share some steps."""
    return list({str(row.outline): row for row in rows}.values())


def print_table(rows: Sequence[Row], experiments: Sequence[Experiment]) -> None:
    counts = {kind: count for kind, test in KINDS.items() if (count := sum(map(test, rows)))}

    def line(name: str, runs: Sequence[Sequence[str]], remark: str = "") -> None:
        """Each of the `runs` has a choice for each row."""
        pairs = [pair for choices in runs for pair in zip(rows, choices, strict=True)]
        ratios = [(x, x.us.get(choice, x.us[x.plain]) / min(x.us.values())) for x, choice in pairs]
        figures = (statistics.geometric_mean(r for x, r in ratios if KINDS[kind](x)) for kind in counts)
        valid = statistics.fmean(choice in x.us for x, choice in pairs)
        print(name.ljust(38), *(f"{x:13.3f}" for x in figures), f" {valid:4.0%} valid {remark}", flush=True)

    print("Time over the fastest".ljust(38), *(f"{n} {kind}".rjust(13) for kind, n in counts.items()))
    line("Plain", [[x.plain for x in rows]])
    line("The cost model's first choice", [[x.planned for x in rows]])
    for name in (START, PLAIN, BEST, GRPO):
        if runs := {x: x.choices(name, rows) for x in experiments if name in x.results}:
            line(name, list(runs.values()))
        for experiment, choices in runs.items():
            line(f"  seed {experiment.seed}", [choices], f"{experiment.results[name]['seconds']:.0f} CPU s")


def plot(experiments: Sequence[Experiment], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 2.8), layout="constrained")
    for axes, (key, title) in zip(
        figure.subplots(1, 2), (("reward", "Mean reward"), ("correct", "Valid strategies")), strict=True
    ):
        for experiment in experiments:
            values = [line[key] for _, line in read_jsonl(experiment.folder / "grpo/log.jsonl")]
            smooth = [statistics.fmean(values[last - 100 : last]) for last in range(100, len(values) + 1)]
            axes.plot(range(100, len(values) + 1), smooth, label=f"seed {experiment.seed}")
        axes.set(title=f"{title}, over the last 100 steps", xlabel="GRPO step")
    axes.legend()
    figure.savefig(path, dpi=90)


def without_families(table: Table, families: Sequence[str]) -> Table:
    kept = {name: x for name, x in table.programs.items() if family_of(x.program) not in families}
    return table.model_copy(update={"programs": kept})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--set", action="append", default=[], dest="assignments")
    parser.add_argument("--validate", action="append", metavar="FAMILY")
    parser.add_argument("--no-rivals", action="store_true")
    parser.add_argument("--plot", type=Path)
    parser.add_argument("--times", metavar="TABLE")
    arguments = parser.parse_args()
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    out, assignments = arguments.out, arguments.assignments
    settings = read_recipe("strategy", assignments).data
    table, held_out = read_table(settings.table or ""), settings.held_out_families
    if arguments.validate:
        table, held_out = without_families(table, held_out), arguments.validate
        out.mkdir(parents=True, exist_ok=True)
        (out / "table.yaml").write_text(table.to_yaml(), encoding="utf-8")
        assignments += [f"data.table={out / 'table.yaml'}", f"data.held_out_families={json.dumps(held_out)}"]
    programs = (read_table(arguments.times) if arguments.times else table).programs.values()
    rows = distinct([row for x in programs if family_of(x.program) in held_out for row in x.rows])
    experiments = [Experiment(out, seed, assignments) for seed in range(arguments.seeds)]
    training_rows = sum(len(x.rows) for x in without_families(table, held_out).programs.values())
    for experiment in experiments:
        experiment.run_grpo()
    for name in () if arguments.no_rivals else (BEST, PLAIN):
        for experiment in experiments:
            experiment.run_rival(name, training_rows)
    print_table(rows, experiments)
    if arguments.plot:
        plot(experiments, arguments.plot)


if __name__ == "__main__":
    main()
