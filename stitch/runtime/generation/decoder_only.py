"""`generate` for a decoder alone: reads and checks a call, and hands it to the generator of its cache."""

from typing import Any

import torch
from torch import Tensor

from stitch.errors import UsageError
from stitch.runtime.generation.paged import PagedGenerator
from stitch.runtime.generation.recent import RecentRequests
from stitch.runtime.generation.request import Request, RequestReader
from stitch.runtime.generation.static import StaticGenerator

_TENSORS = ("inputs", "input_ids", "attention_mask")
_CPU = torch.device("cpu")


class DecoderOnly:
    """A call is first read on the CPU. On a GPU, each of transformers' checks would wait for a launch."""

    def __init__(
        self,
        generator: PagedGenerator | StaticGenerator,
        vocabulary: int,
        device: torch.device,
        defaults: Any,
    ) -> None:
        self._generator, self._vocabulary, self._device = generator, vocabulary, device
        self.max_batch, self.max_length = generator.max_batch, generator.max_length
        is_paged = isinstance(generator, PagedGenerator)
        self._readers = {each: RequestReader(vocabulary, each, defaults) for each in {_CPU, device}}
        self._read = (RecentRequests(self._readers[_CPU]) if is_paged else self._readers[_CPU]).read

    @property
    def generation_config(self) -> Any:
        return self._readers[_CPU].generation_config

    @generation_config.setter
    def generation_config(self, config: Any) -> None:
        for reader in self._readers.values():
            reader.generation_config = config

    def generate(self, arguments: dict[str, Any]) -> Any:
        generator, streamer, device = arguments.pop("generator"), arguments.pop("streamer"), self._device
        has_waited = device.type != "cuda"
        for name in _TENSORS:
            if (given := arguments.pop(name, None)) is not None:
                arguments[name] = self._as_integers(name, given)
                has_waited |= given.device == device
        # The engine has a stream of its own, and the caller may just have set the weights. A copy waits too.
        if not has_waited:
            torch.cuda.current_stream(device).synchronize()
        request = self._read(arguments)
        padding = self._check(request)
        if device != _CPU and not self._generator.works_on_cpu(request):
            moved = {name: arguments[name].to(device) for name in _TENSORS if name in arguments}
            request = self._readers[device].read(arguments | moved)
        result = self._generator.generate(request, padding, generator, streamer)
        if isinstance(result, Tensor):
            return result.to(device)
        result.sequences = result.sequences.to(device)
        return result

    @staticmethod
    def _as_integers(name: str, given: object) -> Tensor:
        is_mask = name == "attention_mask"
        if not isinstance(given, Tensor):
            raise UsageError(f"{name} is a {type(given).__name__}.", 'Tokenize with return_tensors="pt".')
        if given.ndim != 2 or 0 in given.shape or (given.is_floating_point() and not is_mask):
            raise UsageError(
                f"{name} is {given.dtype}{list(given.shape)}.", "Pass integers, [batch, length]."
            )
        return (given.cpu() != 0 if is_mask else given.cpu()).long()

    def _check(self, request: Request) -> list[int]:
        """Raises unless the build can serve `request`, and gives the length of each row's padding."""
        prompts, (rows, length) = request.prompts, request.prompts.shape
        if rows > self.max_batch:
            raise UsageError(
                f"There are {rows} sequences, and max_batch is {self.max_batch}.", "Split the batch."
            )
        if request.max_length > self.max_length:
            raise UsageError(
                f"{length} tokens and {request.max_length - length} new ones do not fit in "
                f"max_length {self.max_length}.",
                "Pass a lower max_new_tokens, or compile with a larger max_length.",
            )
        # A logits processor indexes with these, and on a GPU a bad index ends the CUDA context.
        fed = prompts.numpy()
        bounds = [int(fed.min()), int(fed.max())]
        if request.pad is not None and rows > 1:
            can_end = request.criteria or (
                request.ends is not None and (request.ends < self._vocabulary).any()
            )
            bounds += [int(request.pad)] if can_end else []
        if outside := [token for token in bounds if not 0 <= token < self._vocabulary]:
            raise UsageError(
                f"Token {outside[0]} is outside the vocabulary of {self._vocabulary}.",
                "Use the model's own tokenizer, and a pad_token_id that the model has.",
            )
        if request.mask is None:
            return [0] * rows
        real = request.mask != 0
        if real.shape != prompts.shape or not real[:, -1].all() or (real[:, :-1] & ~real[:, 1:]).any():
            raise UsageError(
                "attention_mask must be shaped as input_ids, with each row's zeros before its ones. "
                "Where none is given, it hides each pad_token_id.",
                'Tokenize with padding_side="left", and pass the attention_mask.',
            )
        return (~real).sum(1).tolist()
