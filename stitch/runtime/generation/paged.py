"""A call of `generate` on a paged decoder: its job for the engine, and the caller's side of that."""

from __future__ import annotations

import itertools
from array import array
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from stitch.runtime.extension import Extension
from stitch.runtime.generation.engine import Engine
from stitch.runtime.generation.lookup import PromptLookup
from stitch.runtime.generation.sampling import SEEDS, no_distribution, race
from stitch.runtime.generation.sequence import Job, Sequence
from stitch.runtime.generation.stepwise import ProcessedLogits, Streamer, decode

if TYPE_CHECKING:
    from stitch.runtime.generation.request import Request


class PagedGenerator:
    """Calls share the engine's steps. The device chooses the tokens, unless a call needs the logits."""

    def __init__(self, extension: Extension, sampler: bytes | None) -> None:
        self.engine, self._device = Engine(extension, sampler), extension.device
        self.max_batch, self.max_length = self.engine.scheduler.limits[:2]

    def works_on_cpu(self, request: Request) -> bool:
        """Whether the call runs no code that expects the model's device."""
        return request.sampling is not None and not request.criteria

    def generate(
        self,
        request: Request,
        padding: list[int],
        generator: torch.Generator | None,
        streamer: Streamer | None,
    ) -> Any:
        prompts, seeds = request.prompts.tolist(), [0] * len(padding)
        if request.config.do_sample:
            device = generator.device if generator else self._device
            seeds = torch.randint(SEEDS, (len(prompts),), generator=generator, device=device).tolist()
        rows = zip(prompts, padding, request.unpenalised, seeds, strict=True)
        sequences = [_sequence(request, *row) for row in rows]
        job = Job(sequences, streams=streamer is not None or not self.works_on_cpu(request))
        with self.engine.running(job):
            if request.sampling is None:
                guide = _Guide(self.engine, job, request.prompts.new_tensor(seeds))
                return decode(request, ProcessedLogits(request, guide.logits_after, guide.draw), streamer)
            if request.criteria:
                return decode(request, _SampledTokens(self.engine, job, request), streamer)
            pad = 0 if request.pad is None else int(request.pad)
            if streamer is not None:
                _stream(job, request.prompts, pad, streamer)
            job.wait_until(lambda: job.is_done)
        new = [sequence.tokens[sequence.prompt_length :] for sequence in sequences]
        longest, whole = max(map(len, new)), array("q")
        for prompt, tokens in zip(prompts, new, strict=True):
            whole.fromlist(prompt + tokens + [pad] * (longest - len(tokens)))
        result = torch.frombuffer(whole, dtype=torch.int64).view(len(new), -1)
        return request.result(result.to(self._device, copy=True), None, None)


def _sequence(request: Request, prompt: list[int], padding: int, unpenalised: int, seed: int) -> Sequence:
    sequence = Sequence(prompt[padding:], request.max_length - padding)
    if sampling := request.sampling:
        sequence.sampling = sampling._replace(min_length=max(sampling.min_length - padding, 0), seed=seed)
        sequence.ends = frozenset(() if request.ends is None else request.ends.tolist())
        # The penalty would also count the tokens that follow a wrong draft.
        if sampling.repetition_penalty != 1:
            sequence.seen = prompt[unpenalised:]
        elif request.lookup_tokens:
            sequence.lookup = PromptLookup(request.lookup_tokens, request.config.max_matching_ngram_size or 2)
    return sequence


def _stream(job: Job, prompts: Tensor, pad: int, streamer: Streamer) -> None:
    """`decode` for a streamer alone. It calls no op, since each would hand the GIL round all the callers."""
    streamer.put(prompts)
    for count in itertools.count():
        job.wait_until(partial(_have_token, job.sequences, count))
        tokens = [each.new_token(count) for each in job.sequences]
        if tokens.count(None) == len(tokens):
            break
        streamer.put(
            torch.frombuffer(array("q", [pad if x is None else x for x in tokens]), dtype=torch.int64)
        )
    streamer.end()


def _have_token(sequences: list[Sequence], count: int) -> bool:
    """Whether each has its new token of that number, or will never have."""
    return all(each.is_done or each.new_token(count) is not None for each in sequences)


class _SampledTokens:
    """Reads the tokens that the device has chosen, which may be many steps ahead."""

    scores: tuple[Tensor, ...] | None = None
    logits: tuple[Tensor, ...] | None = None

    def __init__(self, engine: Engine, job: Job, request: Request) -> None:
        self._engine, self._job, self._request = engine, job, request
        self._live = list(job.sequences)

    def next_tokens(self, history: Tensor, ended: Tensor) -> Tensor:
        sequences, count = self._job.sequences, history.shape[1] - self._request.prompts.shape[1]
        # Without a pad token, transformers lets a row that has ended go on.
        if self._request.pad is not None:
            for sequence, has_ended in zip(sequences, ended.tolist(), strict=True):
                if has_ended and sequence in self._live:
                    self._live.remove(sequence)
                    self._engine.stop(sequence)
        self._job.wait_until(partial(_have_token, self._live, count))
        return history.new_tensor([each.new_token(count) or 0 for each in sequences])


class _Guide:
    """Takes a guided job through its steps. Other jobs' steps go on while its caller is busy."""

    def __init__(self, engine: Engine, job: Job, seeds: Tensor) -> None:
        self._engine, self._job, self._seeds = engine, job, seeds
        self._steps = 0

    def logits_after(self, history: Tensor) -> Tensor:
        sequences = self._job.sequences
        if self._steps:
            self._engine.guide(self._job, history[:, -1].tolist())
        self._steps += 1
        self._job.wait_until(lambda: all(sequence.logits for sequence in sequences))
        rows = [sequence.logits.pop() for sequence in sequences]
        for row in rows if history.is_cuda else ():
            row.record_stream(torch.cuda.current_stream(row.device))
        return torch.stack(rows)

    def draw(self, chances: Tensor) -> Tensor:
        """With the noise that the device would use."""
        if chances.isnan().any():
            raise no_distribution()
        positions = [sequence.prompt_length + self._steps - 2 for sequence in self._job.sequences]
        return race(chances, self._seeds[:, None], self._seeds.new_tensor(positions)[:, None])
