"""A Hugging Face checkpoint folder as a model, through transformers' own loading.

transformers fills in what a checkpoint lacks, with random weights or default settings. Here that is an error.
"""

import contextlib
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn

from stitch.errors import ProgramError, StitchError, UsageError, memory_error, shortened
from stitch.runtime.weight_files import open_weights
from stitch.runtime.weights import listed

_WEIGHT_FILES = ("model.safetensors", "model.safetensors.index.json")  # in transformers' order of preference
_FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
_LOAD_IT_YOURSELF = "Copy the checkpoint again, or load it with transformers yourself and pass the model."


def load_checkpoint(folder: Path) -> nn.Module:
    """The decoder in `folder`, in eval mode, on its mapped shards. Nothing is downloaded or unpickled."""
    from transformers import AutoModelForCausalLM

    config = _read_config(folder)
    generation_config, stored = _read_generation_config(folder), _stored_dtype(folder)
    with _loading(folder):
        model, found = AutoModelForCausalLM.from_pretrained(
            folder,
            config=config,
            generation_config=generation_config,
            # A config that names a narrower type than its weights have would round them.
            dtype=torch.promote_types(config.dtype or stored, stored),
            use_safetensors=True,
            local_files_only=True,
            trust_remote_code=False,
            # A config can name kernels on the Hub, which are remote code too.
            use_kernels=False,
            attn_implementation=None,
            experts_implementation=None,
            # `_require_fit` names these.
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
        _require_fit(folder, found)
    loaded: nn.Module = model
    return loaded


def _read_config(folder: Path) -> Any:
    from transformers import AutoConfig

    path = folder / "config.json"
    if (folder / "adapter_config.json").exists():
        raise UsageError(f"{folder} holds an adapter.", "Merge it into its model, and save that elsewhere.")
    if not path.is_file():
        raise UsageError(
            f"{folder} is not a checkpoint folder: there is no {path}.",
            "Pass a folder that `save_pretrained` wrote. For a model on the Hub, "
            "`huggingface_hub.snapshot_download(NAME)` gives one.",
        )
    with _loading(path):
        config = AutoConfig.from_pretrained(folder, local_files_only=True, trust_remote_code=False)
        parts = (config, config.get_text_config(decoder=True))
    if any(getattr(part, "quantization_config", None) for part in parts):
        raise _quantised(folder, "its config has a quantization_config")
    return config


def _read_generation_config(folder: Path) -> Any:
    from transformers import GenerationConfig

    path = folder / "generation_config.json"
    if not path.exists() and not path.is_symlink():
        return None
    with _loading(path):
        return GenerationConfig.from_pretrained(folder, local_files_only=True)


def _stored_dtype(folder: Path) -> torch.dtype:
    """The type of most of the weights, by their headers. It raises for a shard that is missing or cut off."""
    path = next((folder / name for name in _WEIGHT_FILES if (folder / name).exists()), None)
    if path is None:
        raise UsageError(
            f"{folder} has no {' or '.join(_WEIGHT_FILES)}, and stitch unpickles nothing.",
            "Copy the weights there. If they are pickles that you trust, such as pytorch_model.bin, "
            "load them with transformers and call `save_pretrained`.",
        )
    elements: Counter[torch.dtype] = Counter()
    for weight in open_weights(path).values():
        elements[weight.dtype] += weight.shape.numel()
    if not elements:
        raise UsageError(f"{path} has no weights.", "Copy it again.")
    # uint8 is no sign of quantisation, as old checkpoints store their causal masks in it.
    if narrow := [x for x in elements if x == torch.int8 or (x.is_floating_point and x not in _FLOATS)]:
        raise _quantised(folder, f"it has weights of {narrow[0]}")
    return max(_FLOATS, key=elements.__getitem__)


def _require_fit(folder: Path, found: dict[str, Any]) -> None:
    misshapen = [
        f"{key} is {list(stored)} and not {list(wanted)}" for key, stored, wanted in found["mismatched_keys"]
    ]
    kinds = {"Missing": found["missing_keys"], "Unexpected": found["unexpected_keys"], "Misshapen": misshapen}
    if problems := [f"{kind}: {listed(sorted(names), most=5)}." for kind, names in kinds.items() if names]:
        raise UsageError(
            f"The weights in {folder} do not fit its config.json. {' '.join(problems)}", _LOAD_IT_YOURSELF
        )


def _quantised(folder: Path, sign: str) -> ProgramError:
    return ProgramError(
        f"{folder} is a quantised checkpoint: {sign}.", "Use the model's bfloat16, float16 or float32 one."
    )


@contextlib.contextmanager
def _loading(path: Path) -> Iterator[None]:
    try:
        yield
    except StitchError:
        raise
    except Exception as error:
        if full := memory_error(error, f"loading {path}"):
            raise full from error
        if "trust_remote_code" in str(error):
            raise ProgramError(
                f"{path} names code of its own, which stitch never runs.",
                "If you trust it, load the model with transformers yourself and pass that.",
            ) from None
        reason = shortened(" ".join(str(error).split()), 300)
        raise UsageError(
            f"Cannot load {path}: {type(error).__name__}: {reason}", _LOAD_IT_YOURSELF
        ) from error
