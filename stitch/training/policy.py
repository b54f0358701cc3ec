"""Loads a policy by name or path, and saves one that a server can load."""

import shutil
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
import yaml

from stitch.errors import UsageError
from stitch.training.recipe import FROM_SCRATCH, Recipe

MODEL, ADAPTER, LLM_CONFIG = "model", "adapter", "llm.yaml"


def model_path(name: str) -> str:
    """The name or path to load. A run's folder stands for the model in it."""
    return str(Path(name, MODEL)) if Path(name, MODEL, "config.json").is_file() else name


def load_policy(recipe: Recipe) -> tuple[Any, Any]:
    """The model and its tokenizer."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    if recipe.model == FROM_SCRATCH:
        raise UsageError(f"Only SFT can start {FROM_SCRATCH}.", "Pass the folder of that run as --model.")
    name, dtype = model_path(recipe.model), torch.bfloat16 if recipe.precision == "bf16" else torch.float32
    try:
        tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
        model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
    except (OSError, ValueError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise UsageError(
            f"Cannot load the model {recipe.model}: {reason}", "Check the field model."
        ) from None
    if not tokenizer.chat_template:
        raise UsageError(f"The model {recipe.model} has no chat template.", "Choose a chat model.")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return model, tokenizer


def save_policy(recipe: Recipe, trained: Path, out: Path, forms: Collection[str]) -> None:
    """Saves the model that is in `trained`, or has that adapter, and a config that makes it the Coder.

    It loads a fresh copy of the model, since the trainer's may be sharded over many GPUs.
    """
    from peft import PeftModel

    model, tokenizer = load_policy(
        recipe if recipe.lora else recipe.model_copy(update={"model": str(trained)})
    )
    if recipe.lora:
        model = PeftModel.from_pretrained(model, trained, torch_device="cpu").merge_and_unload()
    partial = out / f".{MODEL}.partial"
    model.save_pretrained(partial)
    tokenizer.save_pretrained(partial)
    if not (out / MODEL).exists():
        partial.rename(out / MODEL)
    else:
        # A resumed run changes only the weights. The other files are as the user left them.
        for file in list(partial.iterdir()):
            if ".safetensors" in file.suffixes or not (out / MODEL / file.name).exists():
                file.replace(out / MODEL / file.name)
        shutil.rmtree(partial)
    form = {"strategies": True} if "strategy" in forms else {"compact": "function" in forms}
    coder = form | {"max_tokens": recipe.max_reply_tokens}
    config = {"planner": "built-in", "verifier": "built-in", "coder": coder}
    if not (out / LLM_CONFIG).exists():
        (out / LLM_CONFIG).write_text(yaml.safe_dump(config), encoding="utf-8")
