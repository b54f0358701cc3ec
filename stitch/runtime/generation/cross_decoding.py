"""A compiled encoder-decoder's logits for whole sequences, with a KV cache that its caller never sees."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from stitch.errors import UsageError
from stitch.ir.symbolic.expr import evaluate
from stitch.runtime.generation.encoder import StoredEncoder
from stitch.runtime.module import CompiledModule


@dataclass(eq=False)
class Source:
    """A batch of the encoder's inputs. It is encoded when a step first needs it."""

    inputs: list[Tensor]
    encoded: Tensor | None = None


@dataclass
class _Cached:
    """What the cache holds: `tokens` for these `rows` of `source`. `inputs` are the decoder's last ones."""

    source: Source
    rows: Tensor
    tokens: Tensor
    inputs: list[Tensor]


class CrossDecoding:
    """Sequences that each continue one of the last step's cost one token, in any order of beams."""

    def __init__(self, module: CompiledModule) -> None:
        self.encoder, self._decoder = StoredEncoder(module), module.extension
        cache = next(spec for spec in module.manifest.weights if spec.mutated)
        self.max_batch, self.max_length = (evaluate(cache.shape[dim], {}) for dim in (0, 2))
        self._lock = threading.Lock()
        self._cached: _Cached | None = None

    @contextlib.contextmanager
    def holding(self) -> Iterator[None]:
        """Gives the cache to one call of `generate` at a time."""
        with self._lock:
            try:
                yield
            finally:
                self._cached = None
                # The next call may be on another stream.
                if self._decoder.device.type == "cuda":
                    torch.cuda.current_stream(self._decoder.device).synchronize()
            self.encoder.check()
            self._decoder.check()

    def logits(self, source: Source, rows: Tensor, tokens: Tensor) -> Tensor:
        """Those after each token that was not cached. Sequence `i` belongs to row `rows[i]` of `source`."""
        if len(tokens) > self.max_batch:
            raise UsageError(
                f"There are {len(tokens)} sequences with their beams, and max_batch is {self.max_batch}.",
                "Split the batch.",
            )
        cached, on_host = self._cached, tokens.to("cpu", copy=True)
        if cached and cached.source is source and self._continue(cached, rows, on_host):
            # The same tensors every time, so that the call replays a graph.
            cached.inputs[0].copy_(tokens[:, -1:])
            cached.inputs[1].fill_(tokens.shape[1] - 1)
            cached.tokens = on_host
            return self._decoder.run(cached.inputs)[0]
        if source.encoded is None:
            source.encoded = self.encoder(source.inputs)
        tokens, places = tokens.long(), rows.to(tokens.device)
        of_source = (*source.encoded.split(2, dim=1), *source.inputs[1:])
        inputs = [tokens.new_zeros(1), *(x[places] for x in of_source)]
        self._decoder.reset()
        self._cached = _Cached(source, rows, on_host, [tokens.new_zeros(len(tokens), 1), *inputs])
        return self._decoder.run([tokens, *inputs])[0]

    def _continue(self, cached: _Cached, rows: Tensor, tokens: Tensor) -> bool:
        """Moves each sequence's parent into its row of the cache, if all have one."""
        if not rows.equal(cached.rows) or tokens.shape[1] != cached.tokens.shape[1] + 1:
            return False
        if tokens[:, :-1].equal(cached.tokens):
            return True
        is_parent = (tokens[:, None, :-1] == cached.tokens).all(2) & (rows[:, None] == rows)
        if not is_parent.any(1).all():
            return False
        parents, length = is_parent.int().argmax(1).to(self._decoder.device), cached.tokens.shape[1]
        for cache in self._decoder.state().values():
            cache[: len(rows), :, :length] = cache[parents, :, :length]
        return True
