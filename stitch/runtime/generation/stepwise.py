"""transformers' decoding loop: its processors, criteria and streamer run in the caller's thread."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Protocol

import torch
from torch import Tensor

if TYPE_CHECKING:
    from stitch.runtime.generation.request import Request


class Streamer(Protocol):
    """transformers' streamer: `put` gets the prompt and then each step's tokens, on the CPU."""

    def put(self, value: Tensor) -> None: ...
    def end(self) -> None: ...


class TokenSource(Protocol):
    """Gives each row's next token. `scores` and `logits` are those so far, if the call asks for them."""

    scores: tuple[Tensor, ...] | None
    logits: tuple[Tensor, ...] | None

    def next_tokens(self, history: Tensor, ended: Tensor) -> Tensor: ...


class ProcessedLogits:
    """Chooses tokens in PyTorch. `logits_after(history)` runs the model, and `draw` samples from chances."""

    def __init__(
        self, request: Request, logits_after: Callable[[Tensor], Tensor], draw: Callable[[Tensor], Tensor]
    ) -> None:
        self._request, self._logits_after, self._draw = request, logits_after, draw
        self.scores: tuple[Tensor, ...] | None = () if request.keeps_scores else None
        self.logits: tuple[Tensor, ...] | None = () if request.keeps_logits else None

    def next_tokens(self, history: Tensor, ended: Tensor) -> Tensor:
        logits = self._logits_after(history)
        if self.logits is not None:
            self.logits += (logits.to(torch.float32, copy=True),)
        scores = self._request.processors(history, logits.float())
        if self.scores is not None:
            self.scores += (scores,)
        return self._draw(scores.softmax(1)) if self._request.config.do_sample else scores.argmax(1)


def decode(request: Request, source: TokenSource, streamer: Streamer | None) -> Any:
    """The result of `generate`."""
    history = request.prompts
    ended = torch.zeros(len(history), dtype=torch.bool, device=history.device)
    if streamer is not None:
        streamer.put(history.cpu())
    while history.shape[1] < request.max_length:
        tokens = source.next_tokens(history, ended)
        if request.pad is not None:
            tokens = torch.where(ended, request.pad, tokens)
        if streamer is not None:
            streamer.put(tokens.cpu())
        if request.ends is not None:
            ended |= torch.isin(tokens, request.ends)
        history = torch.cat([history, tokens[:, None]], dim=1)
        for criterion in request.criteria:
            ended |= criterion(history, source.scores)
        if (request.ends is not None or request.criteria) and ended.all():
            break
    if streamer is not None:
        streamer.end()
    return request.result(history, source.scores, source.logits)
