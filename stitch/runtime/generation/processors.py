"""Which of transformers' logits processors the device runs, and with what settings."""

from collections.abc import Sequence
from typing import Any

import torch
import transformers
from torch import Tensor

from stitch.runtime.generation.sampling import Sampling

_FIELDS = {
    transformers.RepetitionPenaltyLogitsProcessor: ("repetition_penalty", "penalty"),
    transformers.TemperatureLogitsWarper: ("temperature", "temperature"),
    transformers.TopKLogitsWarper: ("top_k", "top_k"),
    transformers.TopPLogitsWarper: ("top_p", "top_p"),
    transformers.MinPLogitsWarper: ("min_p", "min_p"),
}


def as_sampling(processors: Sequence[Any], do_sample: bool, ends: Tensor | None) -> Sampling | None:
    """The settings that do what `processors` do, if there are any. They must be a generation config's own."""
    settings: dict[str, Any] = {"temperature": float(do_sample), "min_length": 0}
    for each in processors:
        if type(each) in _FIELDS:
            field, attribute = _FIELDS[type(each)]
            settings[field] = getattr(each, attribute)
        elif (length := _min_length(each)) is not None and _same_tokens(each.eos_token_id, ends):
            settings["min_length"] = max(settings["min_length"], length)
        else:
            return None
    return Sampling(**settings)


def unpenalised(processors: Sequence[Any], rows: int) -> list[int]:
    """How many tokens at the start of each row the repetition penalty leaves out, such as its padding."""
    penalty = next((x for x in processors if type(x) is transformers.RepetitionPenaltyLogitsProcessor), None)
    count = getattr(penalty, "prompt_ignore_length", None)
    return torch.as_tensor(0 if count is None else count).expand(rows).tolist()


def _min_length(processor: Any) -> int | None:
    if type(processor) is transformers.MinNewTokensLengthLogitsProcessor:
        return int(processor.prompt_length_to_skip + processor.min_new_tokens)
    return int(processor.min_length) if type(processor) is transformers.MinLengthLogitsProcessor else None


def _same_tokens(tokens: Tensor, others: Tensor | None) -> bool:
    return others is not None and set(tokens.view(-1).tolist()) == set(others.tolist())
