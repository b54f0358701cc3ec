"""Generation on a decoder with a static KV cache, which serves one call at a time."""

from __future__ import annotations

import threading
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from stitch.ir.symbolic.expr import evaluate
from stitch.runtime.extension import Extension
from stitch.runtime.generation.stepwise import ProcessedLogits, Streamer, decode

if TYPE_CHECKING:
    from stitch.runtime.generation.request import Request

INPUTS = ["tokens", "start", "padding"]


class StaticGenerator:
    """Every step runs all `max_batch` rows, and PyTorch chooses the tokens."""

    def __init__(self, extension: Extension) -> None:
        cache = next(spec for spec in extension.manifest.weights if spec.mutated)
        self.max_batch, self.max_length = (evaluate(cache.shape[dim], {}) for dim in (0, 2))
        self._extension, self._lock = extension, threading.Lock()

    def works_on_cpu(self, request: Request) -> bool:
        return False

    def generate(
        self,
        request: Request,
        padding: list[int],
        generator: torch.Generator | None,
        streamer: Streamer | None,
    ) -> Any:
        extension, rows = self._extension, len(request.prompts)
        # Spare rows of the batch repeat the prompts.
        source = torch.arange(self.max_batch, device=extension.device) % rows
        paddings, start, cached = source.new_tensor(padding)[source], source.new_zeros(1), 0

        def logits_after(history: Tensor) -> Tensor:
            nonlocal cached
            (logits,) = extension.run([history[source, cached:], start, paddings])
            start.fill_(cached := history.shape[1])
            return logits[:rows]

        with self._lock:
            try:
                extension.reset()
                result = decode(
                    request, ProcessedLogits(request, logits_after, partial(_draw, generator)), streamer
                )
            finally:
                # The next call may be on another stream.
                if extension.device.type == "cuda":
                    torch.cuda.current_stream(extension.device).synchronize()
        extension.check()
        return result


def _draw(generator: torch.Generator | None, chances: Tensor) -> Tensor:
    return torch.multinomial(chances, 1, generator=generator)[:, 0]
