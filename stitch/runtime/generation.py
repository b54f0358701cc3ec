"""Text generation on a compiled decoder."""

from __future__ import annotations

import contextlib
import os
import threading
import weakref
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, Protocol

import torch
from torch import Tensor

from stitch.errors import UsageError
from stitch.ir.symbolic.expr import evaluate
from stitch.runtime.module import CompiledModule

if TYPE_CHECKING:
    from stitch.runtime.generation_settings import Request


class Streamer(Protocol):
    """transformers' streamer: `put` gets the prompt and then each step's tokens, on the CPU."""

    def put(self, value: Tensor) -> None: ...
    def end(self) -> None: ...


class _CacheLock:
    """Gives a module's KV cache to one call of `generate` at a time."""

    def __init__(self) -> None:
        self._lock, self._depth = threading.RLock(), 0

    @contextlib.contextmanager
    def holding(self, module: CompiledModule) -> Iterator[CompiledModule]:
        with self._lock:
            self._depth += 1
            try:
                # A streamer or a processor may call `generate` while its own caller holds the cache.
                yield module if self._depth == 1 else module.fork()
            finally:
                self._depth -= 1
                # The next holder may be on another stream.
                if module.device.type == "cuda":
                    torch.cuda.current_stream(module.device).synchronize()


_LOCKS: weakref.WeakKeyDictionary[CompiledModule, _CacheLock] = weakref.WeakKeyDictionary()


class CausalLM:
    """A language model with `generate`, on a module from `stitch.compile_causal_lm` or its saved folder.

    `eos_token_id` replaces that of the build's `generation_config`.
    """

    def __init__(self, module: CompiledModule, eos_token_id: int | Sequence[int] | None = None) -> None:
        from stitch.runtime.generation_settings import CONFIG_FILE, RequestReader, decode_config

        manifest = module.manifest
        caches = [spec for spec in manifest.weights if spec.mutated and len(spec.shape) == 4]
        if [spec.name for spec in manifest.inputs] != ["tokens", "start", "padding"] or not caches:
            raise UsageError(
                "This build is not a language model.", "Make one with `stitch.compile_causal_lm`."
            )
        if CONFIG_FILE in manifest.files and CONFIG_FILE not in module.files:
            raise UsageError(
                f"The build's {CONFIG_FILE} is missing, damaged or edited.",
                "Copy the build again. To change settings, set `lm.generation_config` and call `lm.save`.",
            )
        self.module = module
        self.max_batch, self.max_length = (evaluate(caches[0].shape[dim], {}) for dim in (0, 2))
        self._vocabulary = evaluate(manifest.outputs[0].shape[1], {})
        self._reader = RequestReader(
            self._vocabulary, module.device, decode_config(module.files.get(CONFIG_FILE, b"{}"))
        )
        self._lock = _LOCKS.setdefault(module, _CacheLock())
        if eos_token_id is not None:
            self.generation_config.eos_token_id = torch.as_tensor(eos_token_id).tolist()

    @property
    def generation_config(self) -> Any:
        """The defaults of `generate`, as a `transformers.GenerationConfig`. `save` stores them."""
        return self._reader.generation_config

    @generation_config.setter
    def generation_config(self, config: Any) -> None:
        self._reader.generation_config = config

    def save(self, directory: str | os.PathLike[str]) -> None:
        from stitch.runtime.generation_settings import CONFIG_FILE, encode_config

        self.module.save(directory, {CONFIG_FILE: encode_config(self.generation_config)})

    @torch.no_grad()
    def generate(
        self,
        inputs: Tensor | None = None,
        attention_mask: Any = None,
        *,
        generator: torch.Generator | None = None,
        streamer: Streamer | None = None,
        **arguments: Any,
    ) -> Any:
        """transformers' `generate`, for greedy search and sampling. `generator` makes the random draws.

        The second argument by position is the attention mask or, as in transformers, a `GenerationConfig`.
        """
        second = "generation_config" if hasattr(attention_mask, "max_new_tokens") else "attention_mask"
        arguments = {"inputs": inputs, second: attention_mask, **arguments}
        for name in ("inputs", "input_ids", "attention_mask"):
            if (given := arguments.pop(name, None)) is not None:
                arguments[name] = self._as_integers(name, given)
        request = self._reader.read(arguments)
        padding = self._check(request)
        with self._lock.holding(self.module) as module:
            result = self._decode(module, request, padding, generator, streamer)
        module.extension.check()
        return result

    def _decode(
        self, module: CompiledModule, request: Request, padding: Tensor, generator: torch.Generator | None,
        streamer: Streamer | None,
    ) -> Any:  # fmt: skip
        config, ends, pad, criteria = request.config, request.ends, request.pad, request.criteria
        rows, length = request.prompts.shape
        keeps_scores = config.return_dict_in_generate and config.output_scores
        keeps_logits = config.return_dict_in_generate and config.output_logits
        # Plain greedy search needs no float32 copy and no history, and waits only if a row can end.
        is_plain = not (request.processors or criteria or config.do_sample or keeps_scores or keeps_logits)
        can_end = ends is not None or bool(criteria)
        # Spare rows of the batch repeat the prompts.
        source = torch.arange(self.max_batch, device=module.device) % rows
        padding, start = padding[source], source.new_zeros(1)
        history, parts = request.prompts, [request.prompts]
        all_scores: tuple[Tensor, ...] | None = () if keeps_scores else None
        all_logits: tuple[Tensor, ...] | None = () if keeps_logits else None
        ended = torch.zeros(rows, dtype=torch.bool, device=module.device)
        module.reset()
        if streamer is not None:
            streamer.put(history.cpu())
        for slot in range(length, request.max_length):
            scores = module(parts[-1][source], start, padding)[:rows]
            start.fill_(slot)
            if not is_plain:
                if all_logits is not None:
                    all_logits += (scores.to(torch.float32, copy=True),)
                scores = request.processors(history, scores.float())
                if all_scores is not None:
                    all_scores += (scores,)
            if config.do_sample:
                token = torch.multinomial(scores.softmax(1), 1, generator=generator)[:, 0]
            else:
                token = scores.argmax(1)
            if pad is not None:
                token = torch.where(ended, pad, token)
            if ends is not None:
                ended |= torch.isin(token, ends)
            parts.append(token[:, None])
            if not is_plain:
                history = torch.cat([history, parts[-1]], dim=1)
                for criterion in criteria:
                    ended |= criterion(history, all_scores)
            if streamer is not None:
                streamer.put(token.cpu())
            if can_end and ended.all():
                break
        if streamer is not None:
            streamer.end()
        return request.result(torch.cat(parts, dim=1), all_scores, all_logits)

    def _as_integers(self, name: str, given: object) -> Tensor:
        is_mask = name == "attention_mask"
        if not isinstance(given, Tensor):
            raise UsageError(f"{name} is a {type(given).__name__}.", 'Tokenize with return_tensors="pt".')
        if given.ndim != 2 or 0 in given.shape or (given.is_floating_point() and not is_mask):
            raise UsageError(
                f"{name} is {given.dtype}{list(given.shape)}.", "Pass integers, [batch, length]."
            )
        return (given != 0 if is_mask else given).to(self.module.device, torch.int64)

    def _check(self, request: Request) -> Tensor:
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
        fed = prompts.flatten()
        can_end = request.criteria or (request.ends is not None and (request.ends < self._vocabulary).any())
        if request.pad is not None and rows > 1 and can_end:
            fed = torch.cat([fed, request.pad[None]])
        if len(outside := fed[(fed < 0) | (fed >= self._vocabulary)]):
            raise UsageError(
                f"Token {int(outside[0])} is outside the vocabulary of {self._vocabulary}.",
                "Use the model's own tokenizer, and a pad_token_id that the model has.",
            )
        real = torch.ones_like(prompts, dtype=torch.bool) if request.mask is None else request.mask != 0
        if real.shape != prompts.shape or not real[:, -1].all() or (real[:, :-1] & ~real[:, 1:]).any():
            raise UsageError(
                "attention_mask must be shaped as input_ids, with each row's zeros before its ones. "
                "Where none is given, it hides each pad_token_id.",
                'Tokenize with padding_side="left", and pass the attention_mask.',
            )
        return (~real).sum(1)
