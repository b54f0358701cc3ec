"""`stitch train sft`: learns the answers that a data set holds."""

from typing import Any

from datasets import Dataset
from transformers import set_seed
from trl import SFTConfig, SFTTrainer

from stitch.errors import UsageError
from stitch.training.blank import blank_policy
from stitch.training.policy import load_policy
from stitch.training.recipe import FROM_SCRATCH
from stitch.training.run import Run


def train_sft(run: Run) -> list[dict[str, Any]]:
    """Trains, and returns the run's log."""
    rows = [
        {"prompt": task.prompt, "completion": [{"role": "assistant", "content": task.completion}]}
        for task in run.tasks
        if task.completion
    ]
    if not rows:
        raise UsageError("No task has a completion to learn.", "Use a form that has answers, or GRPO.")
    arguments = run.arguments(run.recipe.sft.batch)
    is_blank = run.recipe.model == FROM_SCRATCH
    if is_blank and any(task.form != "strategy" for task in run.tasks):
        raise UsageError(f"The model {FROM_SCRATCH} can only name strategies.", "Pass --model.")
    model, tokenizer = blank_policy(run.tasks, run.recipe.seed) if is_blank else load_policy(run.recipe)
    tokenizer.padding_side = "right"
    # The adapter's first weights are drawn before the trainer seeds anything.
    set_seed(run.recipe.seed)
    trainer = SFTTrainer(
        model,
        SFTConfig(**arguments, max_length=None, completion_only_loss=True),
        train_dataset=Dataset.from_list(rows),
        processing_class=tokenizer,
        peft_config=run.lora,
    )
    return run.train(trainer)
