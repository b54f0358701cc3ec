"""`stitch train grpo`: learns from the rewards of its own replies."""

import importlib.util
import time
from typing import Any

import torch
from datasets import Dataset
from torch import Tensor
from transformers import set_seed
from trl import GRPOConfig, GRPOTrainer

from stitch.errors import HarnessError, UsageError
from stitch.rubrics.reward import Reward
from stitch.rubrics.scoring import Score
from stitch.training.policy import load_policy
from stitch.training.run import Run

# So many steps in a row without one judged reply mean that the harness is broken, not unlucky.
MAX_ABSTAINED_STEPS = 3
_FEW_LOGITS = 1 << 22


def train_grpo(run: Run, reward: Reward) -> list[dict[str, Any]]:
    """Trains, and returns the run's log."""
    settings = run.recipe.grpo
    if settings.prompts % run.processes or len(run.tasks) < settings.prompts:
        # A group that two processes shared would have two baselines.
        raise UsageError(
            f"The recipe is wrong at grpo.prompts: {settings.prompts} must be a multiple of the "
            f"{run.processes} processes, and at most the {len(run.tasks)} tasks."
        )
    if settings.vllm and importlib.util.find_spec("vllm") is None:
        raise HarnessError("The recipe sets grpo.vllm, which needs vLLM.", "Run `pip install 'trl[vllm]'`.")
    config = GRPOConfig(
        **run.arguments(settings.prompts * settings.rollouts),
        num_generations=settings.rollouts,
        max_completion_length=run.recipe.max_reply_tokens,
        temperature=settings.temperature,
        beta=settings.beta,
        use_vllm=settings.vllm,
        vllm_mode="server" if settings.vllm_server else "colocate",
        vllm_server_base_url=settings.vllm_server,
        vllm_tensor_parallel_size=settings.vllm_tensor_parallel,
    )
    model, tokenizer = load_policy(run.recipe)
    logged = LoggedReward(reward)
    # The adapter's first weights are drawn before the trainer seeds anything.
    set_seed(run.recipe.seed)
    trainer = RowSkippingTrainer(
        model,
        logged.stitch_reward,
        config,
        train_dataset=Dataset.from_list(
            [{"prompt": task.prompt, "task": task.to_json()} for task in run.tasks]
        ),
        processing_class=tokenizer,
        peft_config=run.lora,
    )
    return run.train(trainer, lambda: logged.latest)


class LoggedReward:
    """TRL's reward function. It keeps each step's figures for the log, and stops a broken harness."""

    def __init__(self, reward: Reward) -> None:
        self.latest: dict[str, Any] = {}
        self._reward = reward
        self._abstained_steps = 0

    def stitch_reward(self, completions: list[Any], task: list[str], **_: Any) -> list[float | None]:
        started = time.monotonic()
        scores = self._reward(task, completions)
        ran = {
            (line, score.evidence.code)
            for line, score in zip(task, scores, strict=True)
            if score.evidence.code
        }
        self.latest = self._reward.summary(scores) | {
            "speed": sorted({score.speed for score in scores if score.speed}),
            "candidates": len(ran),
            "reward_seconds": round(time.monotonic() - started, 2),
        }
        self._check_harness(scores)
        return [score.reward for score in scores]

    def _check_harness(self, scores: list[Score]) -> None:
        judged = [score for score in scores if score.evidence.outcome != "malformed"]
        if judged:
            self._abstained_steps = (
                self._abstained_steps + 1 if all(score.abstained for score in judged) else 0
            )
        if self._abstained_steps >= MAX_ABSTAINED_STEPS:
            raise HarnessError(
                f"The reward abstained for {MAX_ABSTAINED_STEPS} whole steps. {judged[0].feedback}",
                "Mend that, and go on with --resume.",
            )


class RowSkippingTrainer(GRPOTrainer):
    """A GRPO trainer that computes the same gradient from fewer rows, where the loss allows it."""

    def compute_loss(self, model: Any, inputs: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        # The loss is then a sum over replies that is linear in each advantage, over a divisor fixed earlier.
        is_linear = self.beta == 0 and self.loss_type == "dapo" and not self.use_vllm
        # TRL gathers some metrics row by row, so several processes must have equally many.
        if is_linear and self.accelerator.num_processes == 1:
            inputs = without_redundant_rows(inputs)
        return super().compute_loss(model, inputs, *args, **kwargs)

    def _get_per_token_logps_and_entropies(
        self, model: Any, input_ids: Tensor, attention_mask: Tensor, logits_to_keep: int, **options: Any
    ) -> Any:
        """For short replies from a small vocabulary, runs equal rows once, and scores only the reply.

        On a CPU, TRL scores the prompt's tokens too, which costs a tiny model more than its layers do.
        """
        is_plain = not any(options.get(x) is not None for x in ("images", "sampling_mask"))
        is_small = len(input_ids) * logits_to_keep * self.model.config.vocab_size <= _FEW_LOGITS
        if not (is_plain and is_small and self.args.use_cpu) or options.get("compute_aux_loss"):
            whole = super()._get_per_token_logps_and_entropies
            return whole(model, input_ids, attention_mask, logits_to_keep, **options)
        distinct, places = torch.stack([input_ids, attention_mask], 1).unique(dim=0, return_inverse=True)
        tokens, mask = distinct.unbind(1)
        logits = model(tokens, mask, logits_to_keep=logits_to_keep + 1, use_cache=False).logits[:, :-1]
        log_shares = (logits.float() / self.temperature).log_softmax(-1)
        chosen = log_shares.gather(2, tokens[:, -logits_to_keep:, None]).squeeze(2)
        entropies = -(log_shares.exp() * log_shares).sum(-1).detach()
        return chosen[places], entropies[places], None

    def _tokenize_prompts(self, prompts: list[Any]) -> Any:
        """Tokenises each group's prompt once."""
        distinct = {str(prompt): prompt for prompt in prompts}
        ids, images = super()._tokenize_prompts(list(distinct.values()))
        by_prompt = dict(zip(distinct, ids, strict=True))
        return [list(by_prompt[str(prompt)]) for prompt in prompts], images


def without_redundant_rows(inputs: dict[str, Any]) -> dict[str, Any]:
    """Drops replies with no advantage, and lets one of several equal replies carry the advantage of all.

    Replies A A A B C with advantages 1, 1, 1, 0 and -3 become A C with 3 and -3.
    """
    advantages = inputs["advantages"]
    tokens = torch.cat([inputs["prompt_ids"], inputs["completion_ids"]], 1).tolist()
    rows: dict[tuple[Any, ...], list[int]] = {}
    for row, advantage in enumerate(advantages.tolist()):
        if advantage:
            rows.setdefault((advantage, *tokens[row]), []).append(row)
    # One row always stays, as the optimiser expects a gradient.
    groups = list(rows.values()) or [[0]]
    kept = [group[0] for group in groups]
    fewer = {
        name: value[kept] if isinstance(value, torch.Tensor) and value.dim() else value
        for name, value in inputs.items()
    }
    return fewer | {"advantages": torch.stack([advantages[group].sum() for group in groups])}
