"""A Hugging Face checkpoint folder as a model, through transformers' own loading.

transformers fills in what a checkpoint lacks, with random weights or default settings. Here that is an error.
"""

import contextlib
import copy
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from stitch.errors import ProgramError, StitchError, UsageError, memory_error, shortened
from stitch.frontend.quantized.checkpoints import QuantizedCheckpoint
from stitch.frontend.quantized.configs import Format, read_format
from stitch.frontend.quantized.experts import is_experts
from stitch.frontend.tracing.settings import without_logging
from stitch.runtime.weight_files import StoredTensor, Weight, open_weights
from stitch.runtime.weights import listed

_WEIGHT_FILES = ("model.safetensors", "model.safetensors.index.json")  # in transformers' order of preference
_FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
_LOADING: dict[str, Any] = {
    "local_files_only": True,
    "trust_remote_code": False,
    # A config can name kernels on the Hub, which are remote code too.
    "use_kernels": False,
    "attn_implementation": None,
    "experts_implementation": None,
    # `_require_fit` names these.
    "ignore_mismatched_sizes": True,
    "output_loading_info": True,
}
_LOAD_IT_YOURSELF = "Copy the checkpoint again, or load it with transformers yourself and pass the model."


def load_checkpoint(folder: Path) -> nn.Module:
    """The model in `folder`, in eval mode, on its mapped shards. Nothing is downloaded or unpickled."""
    config = _read_config(folder)
    stored_as = _take_quantization(config, folder)
    options = _LOADING | {"config": config, "generation_config": _read_generation_config(folder)}
    weights = _open_weights(folder)
    if stored_as:
        return _load_quantized(folder, stored_as, weights, options)
    stored = _stored_dtype(folder, weights, "its config.json has no quantization_config")
    with _loading(folder):
        # A config that names a narrower type than its weights have would round them.
        dtype = torch.promote_types(config.dtype or stored, stored)
        model, found = _auto_class(config).from_pretrained(
            folder, dtype=dtype, use_safetensors=True, **options
        )
        _require_fit(folder, found)
    loaded: nn.Module = model
    return loaded


def _auto_class(config: Any) -> Any:
    import transformers

    if not config.is_encoder_decoder:
        return transformers.AutoModelForCausalLM
    is_speech = type(config) in transformers.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING
    return transformers.AutoModelForSpeechSeq2Seq if is_speech else transformers.AutoModelForSeq2SeqLM


def _load_quantized(
    folder: Path, stored_as: Format, weights: Mapping[str, Weight], options: dict[str, Any]
) -> nn.Module:
    config = options["config"]
    # transformers would report the spare biases.
    with _loading(folder), without_logging():
        checkpoint = QuantizedCheckpoint(folder, stored_as, _mapped(weights))
        # A config's wider type would only slow it down: the other weights say what the scales were made for.
        dtype = _stored_dtype(folder, checkpoint.rest, f"it has no {' or '.join(stored_as.MARKS)} beside it")
        kind = _auto_class(config)._model_mapping[type(config)]
        if not isinstance(config, kind.config_class):
            options = options | {"config": config.get_text_config(decoder=True)}
        with torch.device("meta"):
            outline = kind(copy.deepcopy(options["config"]))
        state = checkpoint.state_dict(
            dtype, any(is_experts(x) and x.is_transposed for x in outline.modules())
        )
        model, found = kind.from_pretrained(None, state_dict=state, dtype=dtype, **options)
        unexpected = [key for key in found["unexpected_keys"] if not checkpoint.is_spare(key)]
        _require_fit(folder, found | {"unexpected_keys": unexpected})
        checkpoint.install(model)
    loaded: nn.Module = model
    return loaded


def _mapped(weights: Mapping[str, Weight]) -> dict[str, Tensor]:
    shards = {weight.path for weight in weights.values() if isinstance(weight, StoredTensor)}
    return {key: tensor for shard in sorted(shards) for key, tensor in load_file(shard).items()}


def _take_quantization(config: Any, folder: Path) -> Format | None:
    """Takes the `quantization_config` out, so that transformers loads none of the libraries that it names."""
    parts = (config, config.get_text_config(decoder=True))
    given = [x for part in parts if (x := vars(part).pop("quantization_config", None)) not in (None, {})]
    return read_format(given[0], folder / "config.json") if given else None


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
        return AutoConfig.from_pretrained(folder, local_files_only=True, trust_remote_code=False)


def _read_generation_config(folder: Path) -> Any:
    from transformers import GenerationConfig

    path = folder / "generation_config.json"
    if not path.exists() and not path.is_symlink():
        return None
    with _loading(path):
        return GenerationConfig.from_pretrained(folder, local_files_only=True)


def _open_weights(folder: Path) -> dict[str, Weight]:
    """The weights' headers. It raises for a shard that is missing or cut off."""
    path = next((folder / name for name in _WEIGHT_FILES if (folder / name).exists()), None)
    if path is None:
        raise UsageError(
            f"{folder} has no {' or '.join(_WEIGHT_FILES)}, and stitch unpickles nothing.",
            "Copy the weights there. If they are pickles that you trust, such as pytorch_model.bin, "
            "load them with transformers and call `save_pretrained`.",
        )
    if not (weights := open_weights(path)):
        raise UsageError(f"{path} has no weights.", "Copy it again.")
    return weights


def _stored_dtype(folder: Path, weights: Mapping[str, Weight], lack: str) -> torch.dtype:
    """The type of most of these weights, of which none may be quantised, for the reason `lack`."""
    elements: Counter[torch.dtype] = Counter()
    for key, weight in weights.items():
        # uint8 is no sign of quantisation, as old checkpoints store their causal masks in it.
        is_narrow = weight.dtype == torch.int8 or (
            weight.dtype.is_floating_point and weight.dtype not in _FLOATS
        )
        if is_narrow or key.endswith((".qweight", ".weight_packed")):
            raise ProgramError(
                f"In {folder}, {key} is quantised ({weight.dtype}), and {lack}.", "Copy the checkpoint again."
            )
        elements[weight.dtype] += weight.shape.numel()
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
