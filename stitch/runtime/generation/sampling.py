"""Choosing tokens from logits: the settings, their meaning in PyTorch, and the kernel that runs them."""

import math
import struct
from array import array
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stitch.errors import ProgramError
from stitch.runtime.generation.library import GenerationLibrary

SAMPLER_FILE = "libsampler.so"
# A seed passes through a float64.
SEEDS = 2**53
# What a sequence gets in place of a token when its logits have no distribution.
NO_TOKEN = -1

_SEEN, _ENDS = 1, 2
_WORD = 2**32 - 1
_CALL = struct.Struct("8P4q")
_DTYPES = (torch.float32, torch.float16, torch.bfloat16)


class Sampling(NamedTuple):
    """How one sequence's tokens are chosen, in transformers' terms and order. Temperature 0 is greedy.

    Top-k and top-p keep all the tokens that tie with the last one that they need.
    """

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    # No end token is chosen until the sequence is this long.
    min_length: int = 0
    seed: int = 0


class StepInputs(NamedTuple):
    """The decoder's inputs that change with every step. `outputs` are the tokens that get logits."""

    rows: Tensor
    positions: Tensor
    slots: Tensor
    outputs: Tensor


class Sampler:
    """Appends the next token to rows of `history`, on its device. Without a `library` it runs in PyTorch."""

    def __init__(self, history: Tensor, vocabulary: int, library: bytes | None) -> None:
        self._history = history
        self._settings = history.new_zeros(len(history), len(Sampling._fields), dtype=torch.float64)
        self._marks = history.new_zeros(len(history), vocabulary, dtype=torch.uint8)
        self._sent: dict[int, Sampling] = {}
        self.library = GenerationLibrary(library) if library else None

    def start(self, row: int, sampling: Sampling, seen: list[int], ends: frozenset[int]) -> None:
        """Gives `row` to a new sequence. The repetition penalty applies to `seen`."""
        if self._sent.get(row) != sampling:
            values = torch.frombuffer(array("d", sampling), dtype=torch.float64)
            self._settings[row].copy_(values, non_blocking=True)
            self._sent[row] = sampling
        if sampling.repetition_penalty != 1 or sampling.min_length:
            marks = torch.zeros(self._marks.shape[1], dtype=torch.uint8, device="cpu")
            marks[seen] = _SEEN
            marks[[token for token in ends if 0 <= token < len(marks)]] |= _ENDS
            self._marks[row].copy_(marks, non_blocking=True)

    def sample(self, logits: Tensor, inputs: StepInputs, count: int, results: Tensor, stream: int) -> None:
        """Enqueues the choices for the first `count` logits. They also go to `results`, in pinned memory."""
        if self.library is None:
            return self._sample_in_pytorch(logits, inputs, count, results)
        tensors = (logits, inputs.outputs, inputs.rows, inputs.positions, self._settings, self._marks)
        call = _CALL.pack(
            *map(Tensor.data_ptr, (*tensors, self._history, results)),
            *(count, logits.shape[1], self._history.shape[1], _DTYPES.index(logits.dtype)),
        )
        self.library.sample(call, stream)

    def _sample_in_pytorch(self, logits: Tensor, inputs: StepInputs, count: int, results: Tensor) -> None:
        for number, output in enumerate(inputs.outputs[:count].tolist()):
            row, position = int(inputs.rows[output]), int(inputs.positions[output])
            sampling, scores, marks = (
                Sampling(*self._settings[row].tolist()),
                logits[number].float(),
                self._marks[row],
            )
            penalty = sampling.repetition_penalty
            scores = torch.where(
                marks & _SEEN != 0, torch.where(scores < 0, scores * penalty, scores / penalty), scores
            )
            if position + 1 < sampling.min_length:
                scores = scores.masked_fill(marks & _ENDS != 0, -math.inf)
            is_drawn = sampling.temperature > 0 and bool(scores.max().isfinite())
            token = (
                race(_weights(scores, sampling), int(sampling.seed), position)
                if is_drawn
                else scores.argmax()
            )
            self._history[row, position + 1] = token
            marks[token] |= _SEEN
            results[number] = token if is_drawn or sampling.temperature == 0 else NO_TOKEN


def race(weights: Tensor, seed: int | Tensor, position: int | Tensor) -> Tensor:
    """A token for each row, drawn in proportion to `weights`. Its noise depends on the other two alone."""
    first = _mix((_mix(position) + seed) & _WORD)
    second = _mix((first + (seed >> 32)) & _WORD)
    tokens = torch.arange(weights.shape[-1], device=weights.device)
    uniform = (_mix((_mix(tokens ^ first) + second) & _WORD).double() + 0.5) * 2.0**-32
    return (weights / -(-uniform).log1p()).argmax(-1)


def no_distribution() -> ProgramError:
    return ProgramError(
        "No token can be drawn: a row's scores have a NaN or an infinity, or rule out every token.",
        "Check the weights and the logits processors. In float16, try bfloat16.",
    )


def _weights(scores: Tensor, sampling: Sampling) -> Tensor:
    ranked = scores.sort(descending=True).values
    if 0 < sampling.top_k < len(scores):
        ranked = ranked[ranked >= ranked[int(sampling.top_k) - 1]]
    if sampling.top_p < 1:
        chances = ((ranked - ranked[0]) / sampling.temperature).softmax(0)
        ranked = ranked[: 1 + int((chances.cumsum(0) < sampling.top_p).sum())]
    weights = ((scores - ranked[0]) / sampling.temperature).exp()
    return weights.masked_fill((scores < ranked[-1]) | (weights < sampling.min_p), 0)


def _mix(word: Any) -> Any:
    """MurmurHash3's finaliser, for an integer or a tensor of them."""
    word = (word ^ word >> 16) * 0x85EBCA6B & _WORD
    word = (word ^ word >> 13) * 0xC2B2AE35 & _WORD
    return word ^ word >> 16
