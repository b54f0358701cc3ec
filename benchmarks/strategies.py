"""GRPO against SFT, the cost model and exhaustive search, on the held-out families of a table of times.

    python benchmarks/strategies.py OUT [--seeds 3] [--pretrained] [--set grpo.steps=60] [--plot FILE]
    python benchmarks/strategies.py OUT --retime

The policy is a Llama of 0.4 M random weights, which trains in minutes on one core. With `--pretrained` it is
that of the recipe `strategy`.

GRPO starts from SFT on every strategy, fast or slow. Each SFT rival gets the CPU time of both stages. One
learns the plain strategies, and the other the fastest of as many measured samples as GRPO drew. Replies are
greedy, and one that names no strategy of its step leaves the plain one. What is finished in OUT is kept.

The table stands in for the GPU. `--retime` times the final choices and the table's fastest on this GPU.
"""

import argparse
import json
import math
import os
import statistics
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from stitch.llm.replies import BadReply
from stitch.rubrics.reward import Reward
from stitch.rubrics.strategies import spelling_in
from stitch.rubrics.tasks import Task, read_tasks
from stitch.settings import read_jsonl
from stitch.training.data import TEST, TRAIN, Sources, write_data
from stitch.training.recipe import Recipe, read_recipe
from stitch.training.table import Row, Table, read_table
from stitch.workers.executors import Job, LocalExecutor

GRPO, PLAIN, BEST = "GRPO", "SFT on the plain strategies", "SFT on the best of as many samples"
START = "SFT on every strategy, where GRPO starts"
RESULTS = "results.json"
FROM_SCRATCH = (
    "precision=fp32",
    "lora={rank: 64, alpha: 64}",
    "sft={every_strategy: true, steps: 200, batch: 16, micro_batch: 16, learning_rate: 0.002}",
    "sft.save_every=999",
    "grpo={steps: 200, prompts: 8, rollouts: 8, micro_batch: 64, learning_rate: 0.0007, save_every: 999}",
)


def quiet(_: str) -> None:
    pass


def write_blank_model(tasks: Sequence[Task], folder: Path, seed: int) -> None:
    """A tiny chat model with random weights, whose tokenizer is fitted to `tasks`."""
    import torch
    from tokenizers import ByteLevelBPETokenizer
    from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

    bpe = ByteLevelBPETokenizer()
    texts = [message["content"] for task in tasks for message in task.prompt]
    texts += [name for task in tasks if task.table for name in task.table.us]
    bpe.train_from_iterator(texts, vocab_size=640, special_tokens=["<end>"], show_progress=False)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=bpe._tokenizer, eos_token="<end>")
    tokenizer.chat_template = "{% for message in messages %}{{ message.content }}<end>{% endfor %}"
    torch.manual_seed(seed)
    sizes = {"hidden_size": 128, "intermediate_size": 192, "num_hidden_layers": 2, "num_attention_heads": 4}
    # LoRA leaves the embeddings as they are, so they start large enough for confident replies.
    config = LlamaConfig(
        vocab_size=len(tokenizer), eos_token_id=0, bos_token_id=0, initializer_range=0.1, **sizes
    )
    for part in (LlamaForCausalLM(config), tokenizer):
        part.save_pretrained(folder)


class Experiment:
    """One seed's runs. `results` has each one's CPU seconds and its reply to each held-out problem."""

    def __init__(self, out: Path, seed: int, assignments: Sequence[str], pretrained: bool) -> None:
        self.folder, self.seed = out / str(seed), seed
        self.blank = None if pretrained else self.folder / "blank"
        self.assignments = [*(() if pretrained else (*FROM_SCRATCH, f"model={self.blank}")), *assignments]
        path = self.folder / RESULTS
        self.results: dict[str, Any] = json.loads(path.read_text()) if path.exists() else {}

    def recipe(self, *more: str, **flags: object) -> Recipe:
        return read_recipe("strategy", [*self.assignments, *more], seed=self.seed, **flags)

    def run_grpo(self) -> None:
        self._train(START, "start", "sft", self.recipe())
        self._train(GRPO, "grpo", "grpo", self.recipe(model=str(self.folder / "start")))

    def run_rival(self, name: str) -> None:
        recipe, start = self.recipe(), self.results[START]["seconds"]
        steps = math.ceil((recipe.sft.steps or 0) * (start + self.results[GRPO]["seconds"]) / start)
        rows = sum(task.skill == "task to code" for task in read_tasks(self.folder / "start-data" / TRAIN))
        samples = math.ceil((recipe.grpo.steps or 0) * recipe.grpo.prompts * recipe.grpo.rollouts / rows)
        answer = "plain" if name == PLAIN else "sampled"
        data = (f"data.answer={answer}", f"data.samples={samples}")
        self._train(name, answer, "sft", self.recipe(f"sft.steps={steps}", "sft.every_strategy=false", *data))

    def _train(self, name: str, folder: str, stage: str, recipe: Recipe) -> None:
        if name in self.results:
            return
        from stitch.training.evaluation import sample_replies
        from stitch.training.grpo import train_grpo
        from stitch.training.run import Run
        from stitch.training.sft import train_sft

        data, out = self.folder / f"{folder}-data", self.folder / folder
        with Reward(device="cpu") as reward:
            write_data(data, Sources(), recipe.data, self.seed, reward, quiet)
            if self.blank and not self.blank.exists():
                write_blank_model(read_tasks(data / TRAIN), self.blank, self.seed)
            # Each line of the log is a step, so this leaves out loading and saving the model.
            marks: list[float] = []
            run = Run(
                stage,
                recipe,
                read_tasks(data / TRAIN),
                out,
                "cpu",
                False,
                lambda _: marks.append(time.process_time()),
            )
            train_grpo(run, reward) if stage == "grpo" else train_sft(run)
        seconds = (marks[-1] - marks[0]) * len(marks) / (len(marks) - 1)
        tasks = [task for task in read_tasks(data / TEST) if task.skill == "task to code"]
        replies = sample_replies(recipe.model_copy(update={"model": str(out)}), tasks, "cpu", quiet)
        named = {problem_of(task): choice_in(reply) for task, reply in zip(tasks, replies, strict=True)}
        self.results[name] = {"seconds": seconds, "choices": named}
        (self.folder / RESULTS).write_text(json.dumps(self.results, indent=1))


def problem_of(task: Task) -> str:
    return task.prompt[-1]["content"].partition("\n")[0]


def choice_in(reply: str) -> str:
    try:
        return spelling_in(reply)
    except BadReply:
        return ""


def print_table(rows: dict[str, Row], experiments: Sequence[Experiment]) -> None:
    def slowdown(choose: Callable[[Row], str], among: Sequence[Row]) -> float:
        return statistics.geometric_mean(
            x.us.get(choose(x), x.us[x.plain]) / min(x.us.values()) for x in among
        )

    every = list(rows.values())
    heavy = [row for row in every if not row.problem.startswith("loops")]
    print(f"Geometric means of time over the fastest: {len(every)} steps, {len(heavy)} with a heavy op.")
    for name, choose in (
        ("Plain", lambda x: x.plain),
        ("The cost model's first choice", lambda x: x.planned),
    ):
        print(f"  {name:45} {slowdown(choose, every):.2f}  {slowdown(choose, heavy):.2f}")
    for name in (START, PLAIN, BEST, GRPO):
        for experiment in (x for x in experiments if name in x.results):
            result = experiment.results[name]
            choices = result["choices"]
            valid = statistics.fmean(choices[x.problem] in x.us for x in every)
            figures = "  ".join(
                f"{slowdown(lambda x, c=choices: c[x.problem], among):.2f}" for among in (every, heavy)
            )
            run = f"seed {experiment.seed}, {valid:.0%} valid, {result['seconds']:.0f} CPU s"
            print(f"  {name:45} {figures}  {run}", flush=True)


def retimed(table: Table, families: Sequence[str], experiments: Sequence[Experiment]) -> dict[str, Row]:
    """The families' rows, measured again on this GPU for the strategies that anyone chose."""
    chosen = [result["choices"] for experiment in experiments for result in experiment.results.values()]
    jobs = []
    for measured in (table.programs[name] for name in families):
        only = {
            x.problem: [min(x.us, key=x.us.__getitem__), *(c[x.problem] for c in chosen)]
            for x in measured.rows
        }
        task = measured.model_dump(exclude={"rows"}) | {"arch": table.arch}
        jobs.append(
            Job("stitch.training.table:measure_program", {"task": task, "device": "cuda", "only": only})
        )
    with closing(LocalExecutor()) as executor:
        running = [executor.submit(job) for job in jobs]
        return {row["problem"]: Row.model_validate(row) for future in running for row in future.result()}


def plot(experiments: Sequence[Experiment], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 2.8), layout="constrained")
    for axes, (key, title) in zip(
        figure.subplots(1, 2), (("reward", "Mean reward"), ("correct", "Valid strategies")), strict=True
    ):
        for experiment in experiments:
            values = [line[key] for _, line in read_jsonl(experiment.folder / "grpo/log.jsonl")]
            smooth = [statistics.fmean(values[last - 10 : last]) for last in range(10, len(values) + 1)]
            axes.plot(range(10, len(values) + 1), smooth, label=f"seed {experiment.seed}")
        axes.set(title=f"{title}, over the last 10 steps", xlabel="GRPO step")
    axes.legend()
    figure.savefig(path, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--set", action="append", default=[], dest="assignments")
    parser.add_argument("--pretrained", action="store_true")
    parser.add_argument("--plot", type=Path)
    parser.add_argument("--retime", action="store_true")
    arguments = parser.parse_args()
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    experiments = [
        Experiment(arguments.out, seed, arguments.assignments, arguments.pretrained)
        for seed in range(arguments.seeds)
    ]
    settings = experiments[0].recipe().data
    table = read_table(settings.table or "")
    rows = {row.problem: row for name in settings.held_out_families for row in table.programs[name].rows}
    if arguments.retime:
        fresh = retimed(table, settings.held_out_families, experiments)
        print_table({problem: row for problem, row in fresh.items() if problem in rows}, experiments)
        return
    for experiment in experiments:
        experiment.run_grpo()
        print_table(rows, [experiment])
    for name in (BEST, PLAIN):
        for experiment in experiments:
            experiment.run_rival(name)
    print_table(rows, experiments)
    if arguments.plot:
        plot(experiments, arguments.plot)


if __name__ == "__main__":
    main()
