"""The arguments of `generate`, as transformers reads them, and the `generation_config` of a build."""

import copy
import inspect
import json
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from stitch.errors import HarnessError, UsageError
from stitch.runtime.generation.sampling import Sampling

try:
    from transformers import (
        EosTokenCriteria,
        GenerationConfig,
        GenerationMixin,
        MaxLengthCriteria,
        PreTrainedConfig,
        PreTrainedModel,
    )
    from transformers.generation import GenerateDecoderOnlyOutput

    from stitch.runtime.generation.processors import as_sampling, unpenalised
except ModuleNotFoundError as error:
    raise HarnessError(f"Generation needs transformers: {error}.", "Install `transformers>=5`.") from error

CONFIG_FILE = "generation_config.json"

_FIELDS = set(vars(GenerationConfig()))
# What `generate` takes besides the fields of a generation config.
_ARGUMENTS = {
    "inputs", "input_ids", "attention_mask", "generation_config", "logits_processor", "stopping_criteria",
    "prefix_allowed_tokens_fn", "tokenizer",
}  # fmt: skip
# Fields that need more of the model than one step's logits, each with the value that turns it off.
_OFF = {
    "num_beams": 1, "guidance_scale": 1, "penalty_alpha": 0, "dola_layers": None, "constraints": None,
    "force_words_ids": None, "assistant_early_exit": None, "use_mtp": False,
    "token_healing": False, "output_attentions": False, "output_hidden_states": False,
}  # fmt: skip


@dataclass(frozen=True)
class Request:
    """One call of `generate`.

    `criteria` are those besides `max_length` and the end tokens. `pad` fills a row that has ended.
    `sampling` stands for `processors`, if the device can run those and the call needs no scores.
    """

    prompts: Tensor
    mask: Tensor | None
    config: Any
    processors: Any
    criteria: list[Any]
    max_length: int
    ends: Tensor | None
    pad: Tensor | None
    sampling: Sampling | None = None

    @property
    def keeps_scores(self) -> bool:
        return bool(self.config.return_dict_in_generate and self.config.output_scores)

    @property
    def keeps_logits(self) -> bool:
        return bool(self.config.return_dict_in_generate and self.config.output_logits)

    @property
    def unpenalised(self) -> list[int]:
        return unpenalised(self.processors, len(self.prompts))

    @property
    def lookup_tokens(self) -> int:
        return int(self.config._lookup_tokens or 0)

    def result(
        self, sequences: Tensor, scores: tuple[Tensor, ...] | None, logits: tuple[Tensor, ...] | None
    ) -> Any:
        if not self.config.return_dict_in_generate:
            return sequences
        return GenerateDecoderOnlyOutput(sequences=sequences, scores=scores, logits=logits)


class RequestReader(PreTrainedModel, GenerationMixin):
    """A model with no layers. transformers' `generate` prepares a call on it, and gives the `Request`."""

    def __init__(self, vocabulary: int, device: torch.device, defaults: GenerationConfig) -> None:
        super().__init__(PreTrainedConfig(vocab_size=vocabulary))
        self._device, self.generation_config = device, defaults

    @property
    def device(self) -> torch.device:
        return self._device

    def forward(self, input_ids: Tensor, attention_mask: Tensor | None = None) -> None:
        """Never called: its signature tells transformers which inputs there are."""

    def read(self, arguments: dict[str, Any]) -> Request:
        known = {name: value for name, value in arguments.items() if name in _ARGUMENTS or name in _FIELDS}
        refuse(
            [name for name, value in arguments.items() if name not in known and _is_given(name, value)],
            "Check the spelling, leave it out, or use the model's own `generate`.",
        )
        if known.get("cache_implementation") == "paged":
            known["cache_implementation"] = None  # Or transformers would start a server of its own.
        try:
            request: Request = self.generate(**known)
        except (ValueError, TypeError) as error:
            raise UsageError(str(error), "Correct that argument, or `lm.generation_config`.") from error
        if known.get("logits_processor") or request.keeps_scores or request.keeps_logits:
            return request
        return replace(
            request, sampling=as_sampling(request.processors, request.config.do_sample, request.ends)
        )

    def _prepare_generation_config(self, *args: Any, **kwargs: Any) -> Any:
        config, inputs = super()._prepare_generation_config(*args, **kwargs)
        on = [name for name, off in _OFF.items() if getattr(config, name, None) not in (None, off)]
        refuse(
            [f"{name}={getattr(config, name)!r}" for name in on],
            f"Pass {', '.join(f'{name}={_OFF[name]}' for name in on)}, or use the model's own `generate`.",
        )
        if config.cache_implementation == "quantized":
            refuse(['cache_implementation="quantized"'], "Pass cache_implementation=None.")
        # With this set, transformers would go into its own assisted decoding.
        config._lookup_tokens, config.prompt_lookup_num_tokens = config.prompt_lookup_num_tokens, None
        for count in (config._lookup_tokens, config.max_matching_ngram_size):
            if count is not None and (not isinstance(count, int) or count < 1):
                raise ValueError(
                    "prompt_lookup_num_tokens and max_matching_ngram_size must be positive integers."
                )
        if isinstance(config.eos_token_id, list | tuple) and not config.eos_token_id:
            config.eos_token_id = None
        return config, inputs

    def _prepare_cache_for_generation(self, *args: Any, **kwargs: Any) -> None:
        """The build has its own."""

    def _sample(
        self, input_ids: Tensor, logits_processor: Any, stopping_criteria: Any, generation_config: Any,
        attention_mask: Tensor | None = None, **unused: Any,
    ) -> Request:  # fmt: skip
        lengths = [each.max_length for each in stopping_criteria if type(each) is MaxLengthCriteria]
        ends = [each.eos_token_id for each in stopping_criteria if type(each) is EosTokenCriteria]
        others = [
            each for each in stopping_criteria if type(each) not in (MaxLengthCriteria, EosTokenCriteria)
        ]
        end_tokens = torch.cat([end.to(self.device).view(-1) for end in ends]) if ends else None
        pad = None
        if stoppers := [each for each in stopping_criteria if hasattr(each, "eos_token_id")]:
            given = generation_config.pad_token_id
            pad = torch.as_tensor(stoppers[0].eos_token_id if given is None else given, device=self.device)
        return Request(
            prompts=input_ids,
            mask=attention_mask,
            config=generation_config,
            processors=logits_processor,
            criteria=others,
            max_length=min(lengths),
            ends=end_tokens,
            pad=None if pad is None else pad.view(-1)[0],
        )


def encode_config(config: GenerationConfig) -> bytes:
    config = copy.copy(config)
    config.compile_config = None
    if isinstance(config.sequence_bias, dict):
        # JSON has no tuples as keys, and transformers takes this form too.
        config.sequence_bias = [[list(tokens), bias] for tokens, bias in config.sequence_bias.items()]
    try:
        return str(config.to_json_string()).encode()
    except TypeError as error:
        raise UsageError(
            f"The generation_config cannot be saved: {error}.", "Use plain numbers, strings and lists in it."
        ) from error


def decode_config(content: bytes) -> GenerationConfig:
    try:
        return GenerationConfig.from_dict(json.loads(content))
    except (ValueError, TypeError) as error:
        raise UsageError(f"The generation_config is invalid: {error}", "Correct it in the model.") from error


def _is_given(name: str, value: object) -> bool:
    """Wrappers pass on the defaults of transformers' other arguments, which ask for nothing."""
    is_transformers = name in inspect.signature(GenerationMixin.generate).parameters
    return not (is_transformers and (value is None or value is False))


def refuse(what: list[str], fix: str) -> None:
    if what:
        raise UsageError(f"stitch's `generate` does not support {', '.join(what)}.", fix)
