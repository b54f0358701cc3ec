"""`generate` for an encoder-decoder: the model's own, on a copy with no weights that calls the build."""

import json
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.modeling_outputs import BaseModelOutput, Seq2SeqLMOutput

from stitch.errors import HarnessError, ProgramError, UsageError
from stitch.ir.signature import bind_sizes
from stitch.runtime.generation.cross_decoding import CrossDecoding, Source
from stitch.runtime.generation.request import refuse

# Those that need more of the model than its logits.
_REFUSED = (
    "encoder_outputs", "inputs_embeds", "decoder_inputs_embeds", "past_key_values", "cache", "generator",
    "return_token_timestamps", "assistant_model", "custom_generate",
)  # fmt: skip


def encode_model_config(model: Any) -> bytes:
    """It names the class of transformers whose `generate` the model has."""
    own: Any = next(kind for kind in type(model).__mro__ if kind.__module__.startswith("transformers."))
    if not own.__module__.startswith("transformers.models.") or own.generate is not type(model).generate:
        raise ProgramError(
            f"{type(model).__name__} is not one of transformers' own encoder-decoders.",
            "Call `stitch.compile` on its parts.",
        )
    config = json.loads(model.config.to_json_string(use_diff=False)) | {"architectures": [own.__name__]}
    config.pop("_name_or_path", None)
    return json.dumps(config, indent=2).encode()


class EncoderDecoder:
    """transformers runs the search, with its own cache turned off, so that it passes whole sequences."""

    def __init__(self, decoding: CrossDecoding, config: bytes, device: torch.device, defaults: Any) -> None:
        self._decoding = decoding
        settings = json.loads(config)
        if (kind := getattr(transformers, name := settings["architectures"][0], None)) is None:
            raise HarnessError(f"This transformers has no {name}.", "Install a later one.")
        with torch.device("meta"):
            self._model = kind(kind.config_class.from_dict(settings)).eval()
        self._model.__class__ = type(
            name, (_Compiled, kind), {"device": device, "__module__": kind.__module__}
        )
        self._model.built_encoder, self._model.decoding = _Encoder(decoding, device), decoding
        self.generation_config = defaults

    def generate(self, arguments: dict[str, Any]) -> Any:
        given = [
            name for name in _REFUSED if arguments.get(name) is not None and arguments[name] is not False
        ]
        refuse(given, "Leave it out, or use the model's own `generate`.")
        model = self._model
        arguments = {
            name: value.to(model.device) if isinstance(value, Tensor) else value
            for name, value in arguments.items()
            if value is not None or name not in ("inputs", "attention_mask", "streamer", *_REFUSED)
        }
        if "inputs" in arguments:
            arguments[model.main_input_name] = arguments.pop("inputs")
        with self._decoding.holding():
            model.generation_config, model.has_stepped = self.generation_config, False
            try:
                return model.generate(**arguments | {"use_cache": False, "cache_implementation": None})
            except (ValueError, TypeError) as error:
                if model.has_stepped or isinstance(error, UsageError):
                    raise
                raise UsageError(str(error), "Correct that argument, or `lm.generation_config`.") from error
            finally:
                model.built_encoder.latest = None


class _Encoder(nn.Module):
    """Notes its inputs, and gives row numbers as their states. transformers repeats those for beams."""

    def __init__(self, decoding: CrossDecoding, device: torch.device) -> None:
        super().__init__()
        self._manifest, self._device = decoding.encoder.manifest, device
        self.main_input_name = "input_ids" if len(self._manifest.inputs) == 2 else "input_features"
        self.latest: Source | None = None

    def forward(
        self, input_ids: Tensor | None = None, input_features: Tensor | None = None,
        attention_mask: Tensor | None = None, output_attentions: bool = False,
        output_hidden_states: bool = False, return_dict: bool = True,
    ) -> Any:  # fmt: skip
        asked = {"output_attentions": output_attentions, "output_hidden_states": output_hidden_states}
        refuse(
            [name for name, value in asked.items() if value],
            "Leave it out, or use the model's own `generate`.",
        )
        self.latest = self.source(input_ids if input_features is None else input_features, attention_mask)
        return BaseModelOutput(last_hidden_state=torch.arange(len(self.latest.inputs[0]))[:, None, None])

    def source(self, inputs: Tensor | None, mask: Tensor | None) -> Source:
        specs = self._manifest.inputs
        if not isinstance(inputs, Tensor) or inputs.is_floating_point() != specs[0].dtype.is_float:
            raise UsageError(f"The encoder takes a tensor of {self.main_input_name}.")
        tensors = [inputs.to(self._device, specs[0].dtype.as_torch)]
        if len(specs) == 2:
            tensors.append(torch.ones_like(tensors[0]) if mask is None else (mask != 0).to(tensors[0]))
        bind_sizes(self._manifest.input_graph(), tensors)
        return Source(tensors)


class _Compiled:
    """What replaces the methods of a transformers model."""

    built_encoder: _Encoder
    decoding: CrossDecoding
    has_stepped: bool

    def get_encoder(self, *args: object, **kwargs: object) -> _Encoder:
        return self.built_encoder

    def forward(
        self, input_ids: Tensor | None = None, input_features: Tensor | None = None,
        attention_mask: Tensor | None = None, decoder_input_ids: Any = None,
        decoder_attention_mask: Tensor | None = None, encoder_outputs: Any = None, **others: Any,
    ) -> Any:  # fmt: skip
        if decoder_attention_mask is not None and not decoder_attention_mask.all():
            refuse(["padding in the decoder's prompts"], "Pass prompts of one length, or one at a time.")
        if encoder_outputs is None:
            source = self.built_encoder.source(
                input_ids if input_features is None else input_features, attention_mask
            )
            rows = torch.arange(len(decoder_input_ids))
        else:
            assert self.built_encoder.latest is not None
            source, rows = self.built_encoder.latest, encoder_outputs[0].view(-1).cpu()
        self.has_stepped = True
        return Seq2SeqLMOutput(logits=self.decoding.logits(source, rows, decoder_input_ids))

    def _validate_generated_length(self, generation_config: Any, *args: Any, **kwargs: Any) -> None:
        super()._validate_generated_length(generation_config, *args, **kwargs)  # type: ignore[misc]
        if generation_config.max_length > self.decoding.max_length:
            raise UsageError(
                f"{generation_config.max_length} tokens do not fit in max_length {self.decoding.max_length}.",
                "Pass a lower max_new_tokens, or compile with a larger max_length.",
            )
