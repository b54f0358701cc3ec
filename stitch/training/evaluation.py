"""`stitch train eval`: samples replies to held-out tasks, and gives their rates with intervals."""

import json
import math
import random
import statistics
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from pydantic import BaseModel

from stitch.errors import HarnessError, UsageError
from stitch.rubrics.reward import Reward
from stitch.rubrics.tasks import Task
from stitch.settings import read_text, validated
from stitch.training.policy import load_policy
from stitch.training.recipe import Recipe

RATES = ("compiled", "correct", "hack")
RESAMPLES = 10_000
_Z = statistics.NormalDist().inv_cdf(0.975)


class Estimate(BaseModel):
    """A mean over tasks, with its 95% interval."""

    mean: float
    interval: tuple[float, float]


class Sample(BaseModel):
    """One reply to the task with the id `task`, and its score."""

    task: str
    reply: str
    reward: float | None
    parts: dict[str, float]
    feedback: str


class EvaluationResults(BaseModel):
    """What `stitch train eval` writes. `gain` is the reward less that of earlier results, task by task."""

    model: str
    seed: int
    temperature: float
    speed: list[str]
    tasks: int
    abstained: int
    estimates: dict[str, Estimate]
    gain: Estimate | None = None
    samples: list[Sample]

    def lines(self) -> list[str]:
        def shown(name: str, estimate: Estimate) -> str:
            figures = (estimate.mean, *estimate.interval)
            mean, low, high = (f"{x:.1%}" if name in RATES else f"{x:.3f}" for x in figures)
            return f"  {name:9} {mean:>7}  ({low} to {high})"

        estimates = self.estimates | ({"gain": self.gain} if self.gain else {})
        return [
            f"{self.model} on {self.tasks} tasks, with 95% intervals. {self.abstained} replies abstained.",
            *(shown(name, estimate) for name, estimate in estimates.items()),
            *(f"The speedup is {speed}." for speed in self.speed),
        ]


def read_results(path: Path) -> EvaluationResults:
    try:
        return validated(EvaluationResults, json.loads(read_text(path)), str(path))
    except json.JSONDecodeError:
        raise UsageError(f"{path} is not JSON.", "Pass what `stitch train eval -o` wrote.") from None


def evaluate(
    recipe: Recipe, tasks: Sequence[Task], device: str, reward: Reward, say: Callable[[str], None]
) -> EvaluationResults:
    asked = [task for task in tasks[: recipe.eval.tasks] for _ in range(recipe.eval.samples)]
    replies = sample_replies(recipe, asked, device, say)
    scores = reward(asked, replies)
    samples = [
        Sample(task=task.id, reply=reply, reward=score.reward, parts=score.parts, feedback=score.feedback)
        for task, reply, score in zip(asked, replies, scores, strict=True)
    ]
    rewards = by_task(samples, "reward")
    if not rewards:
        raise HarnessError(f"The reward abstained on every reply. {samples[0].feedback}")
    return EvaluationResults(
        model=recipe.model,
        seed=recipe.seed,
        temperature=recipe.eval.temperature,
        speed=sorted({score.speed for score in scores if score.speed}),
        tasks=len(rewards),
        abstained=sum(score.abstained for score in scores),
        estimates={name: wilson(list(by_task(samples, name).values())) for name in RATES}
        | {"reward": bootstrap(list(rewards.values()))},
        samples=samples,
    )


def sample_replies(
    recipe: Recipe, tasks: Sequence[Task], device: str, say: Callable[[str], None]
) -> list[str]:
    """One reply from the recipe's model to each task."""
    model, tokenizer = load_policy(recipe)
    model.to(device).eval()
    torch.manual_seed(recipe.seed)
    temperature, batch = recipe.eval.temperature, recipe.eval.batch
    # As in GRPO, and whatever the model's own settings say, no token is ruled out.
    sampling = {"temperature": temperature, "top_k": 0, "top_p": 1.0} if temperature else {}
    # A greedy reply favours the prompt's tokens if the model's settings do, as on a server.
    penalty = 1.0 if temperature else min(model.generation_config.repetition_penalty or 1.0, 1.0)
    # Prompts of like length go together, as padding costs as much as text.
    order = sorted(range(len(tasks)), key=lambda position: len(str(tasks[position].prompt)))
    replies = [""] * len(tasks)
    for first in range(0, len(tasks), batch):
        positions = order[first : first + batch]
        inputs = tokenizer.apply_chat_template(
            [tasks[position].prompt for position in positions],
            add_generation_prompt=True,
            padding=True,
            return_dict=True,
            return_tensors="pt",
        ).to(device)
        tokens = model.generate(
            **inputs,
            max_new_tokens=recipe.max_reply_tokens,
            do_sample=bool(temperature),
            repetition_penalty=penalty,
            use_cache=True,
            pad_token_id=tokenizer.pad_token_id,
            **sampling,
        )
        texts = tokenizer.batch_decode(tokens[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
        for position, text in zip(positions, texts, strict=True):
            replies[position] = text
        say(f"Sampled {first + len(positions)} of {len(tasks)} replies.")
    return replies


def by_task(samples: Sequence[Sample], name: str) -> dict[str, float]:
    """Each task's mean reward or part, over the samples that did not abstain."""
    values: dict[str, list[float]] = {}
    for sample in samples:
        if sample.reward is not None:
            values.setdefault(sample.task, []).append(
                sample.reward if name == "reward" else sample.parts[name]
            )
    return {task: statistics.fmean(found) for task, found in values.items()}


def gain(results: EvaluationResults, earlier: EvaluationResults) -> Estimate:
    """The paired difference in reward, over the tasks that both results have."""
    if results.speed and earlier.speed and not set(results.speed) & set(earlier.speed):
        raise UsageError(
            f"The results to compare with count speed in another way ({earlier.speed[0]}).",
            "Evaluate that model again.",
        )
    now, before = by_task(results.samples, "reward"), by_task(earlier.samples, "reward")
    differences = [reward - before[task] for task, reward in now.items() if task in before]
    if not differences:
        raise UsageError("The results to compare with are for other tasks.", "Evaluate both on one file.")
    return bootstrap(differences)


def wilson(shares: Sequence[float]) -> Estimate:
    """Wilson's score interval for a rate.

    A task counts as one trial however many samples it has, which errs on the wide side.
    """
    count, mean = len(shares), statistics.fmean(shares)
    middle = (mean + _Z**2 / (2 * count)) / (1 + _Z**2 / count)
    half_width = _Z * math.sqrt(mean * (1 - mean) / count + _Z**2 / (4 * count**2)) / (1 + _Z**2 / count)
    return Estimate(mean=mean, interval=(max(middle - half_width, 0.0), min(middle + half_width, 1.0)))


def bootstrap(values: Sequence[float]) -> Estimate:
    """The percentile bootstrap interval for a mean."""
    rng = random.Random(0)
    means = sorted(statistics.fmean(rng.choices(values, k=len(values))) for _ in range(RESAMPLES))
    return Estimate(
        mean=statistics.fmean(values), interval=(means[RESAMPLES // 40], means[-1 - RESAMPLES // 40])
    )
