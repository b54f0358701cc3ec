"""The device's side of a paged decoder: its inputs, its stream, and the launch of a step."""

import contextlib
import ctypes
import itertools
import math
from array import array
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from stitch.artifact.manifest import Manifest
from stitch.ir.symbolic.expr import evaluate, evaluate_shape
from stitch.runtime.extension import Extension
from stitch.runtime.generation.pages import PAGE_SIZE
from stitch.runtime.generation.sampling import Sampler, StepInputs
from stitch.runtime.generation.scheduler import Limits, Step
from stitch.runtime.generation.sequence import Sequence

INPUTS = ["history", "table", "rows", "positions", "slots", "outputs"]
# How the names of a decoder's recurrent states begin. Its other state is keys and values.
RECURRENT = "recurrent_"
# One step runs while the next is queued behind it, so the device never waits for the host.
STEPS_IN_FLIGHT = 2

_ITEM_BYTES = 8


def limits_of(manifest: Manifest) -> Limits:
    highest = {symbol.name: symbol.high for symbol in manifest.symbols}
    history, table, tokens, *_, outputs = (evaluate_shape(spec.shape, highest) for spec in manifest.inputs)
    state = [spec for spec in manifest.weights if spec.mutated]
    caches = [spec for spec in state if not spec.name.startswith(RECURRENT)]
    pages = evaluate(caches[0].shape[1], {}) // PAGE_SIZE if caches else math.prod(table)
    return Limits(history[0], history[1], pages, tokens[0], outputs[0], len(caches) < len(state))


class _Mailbox:
    """The host memory of one step in flight, and the event that says when it is the host's again."""

    def __init__(self, inputs: int, outputs: int, on_gpu: bool) -> None:
        self.inputs, self.results = (
            torch.zeros(count, dtype=torch.int64, device="cpu", pin_memory=on_gpu)
            for count in (inputs, outputs)
        )
        self.values, self.tokens = (x.numpy().data.cast("B").cast("q") for x in (self.inputs, self.results))
        self.done = torch.cuda.Event() if on_gpu else None


@dataclass(frozen=True)
class Launched:
    """A step in flight. `logits` has a row for each of its guided spans."""

    step: Step
    mailbox: _Mailbox
    logits: Tensor | None

    def tokens(self) -> Iterator[int]:
        """Waits for the step, and gives what it sampled."""
        if self.mailbox.done:
            self.mailbox.done.synchronize()
        return iter(self.mailbox.tokens.tolist())


class Runner:
    """Enqueues work on a stream of its own. Calls are made inside `on_stream`, by one thread at a time.

    A step calls almost no op of PyTorch or NumPy, since a first token would wait for each.
    """

    def __init__(self, extension: Extension, limits: Limits, sampler: bytes | None) -> None:
        self._extension, device, on_gpu = extension, extension.device, extension.device.type == "cuda"
        self._limits = limits
        self._views: dict[tuple[int, int], tuple[StepInputs, Tensor]] = {}
        self._ramp = array("q", range(max(limits.length, limits.pages * PAGE_SIZE, limits.tokens)))
        self._stream = torch.cuda.Stream(device) if on_gpu else None
        self._raw_stream = self._stream.cuda_stream if self._stream else 0
        table, logits = extension.manifest.inputs[1], extension.manifest.outputs[0]
        vocabulary, most = evaluate(logits.shape[1], {}), 3 * _aligned(limits.tokens) + limits.outputs
        with self.on_stream():
            self._inputs = torch.zeros(most, dtype=torch.int64, device=device)
            self._history = self._inputs.new_zeros(limits.rows, limits.length)
            self._table = self._inputs.new_zeros(evaluate_shape(table.shape, {}))
            self._logits = self._inputs.new_empty(limits.outputs, vocabulary, dtype=logits.dtype.as_torch)
            self._sampler = Sampler(self._history, vocabulary, sampler if on_gpu else None)
            mailboxes = [_Mailbox(most, limits.outputs, on_gpu) for _ in range(STEPS_IN_FLIGHT)]
        self._mailboxes = itertools.cycle(mailboxes)

    @contextlib.contextmanager
    def on_stream(self) -> Iterator[None]:
        with torch.inference_mode(False), self._stream or contextlib.nullcontext():
            yield

    def wait(self) -> None:
        if self._stream:
            self._stream.synchronize()

    def start(self, sequence: Sequence) -> None:
        """Gives the device what it needs of a sequence that has just been admitted."""
        self.write(sequence, sequence.cached, sequence.tokens[sequence.cached :])
        self._put(sequence.pages, self._table, sequence.row, 0)
        if sequence.sampling:
            self._sampler.start(sequence.row, sequence.sampling, sequence.seen, sequence.ends)

    def write(self, sequence: Sequence, position: int, tokens: list[int]) -> None:
        self._put(tokens, self._history, sequence.row, position)

    def launch(self, step: Step) -> Launched:
        for span in step.sampled:
            if span.draft:
                self.write(span.sequence, span.end - len(span.draft), span.draft)
        mailbox = next(self._mailboxes)
        inputs, logits = self._send(step, mailbox)
        self._extension.run([self._history, self._table, *inputs], None, [logits])
        if sampled := sum(1 + len(x.draft) for x in step.sampled):
            self._sampler.sample(logits, inputs, sampled, mailbox.results, self._raw_stream)
        guided = logits[sampled : sampled + len(step.guided)].clone() if step.guided else None
        if mailbox.done:
            mailbox.done.record(self._stream)
        return Launched(step, mailbox, guided)

    def _send(self, step: Step, mailbox: _Mailbox) -> tuple[StepInputs, Tensor]:
        """Copies the step's inputs in one transfer. They and its logits lie where its sizes alone decide."""
        spans, limits, ramp = step.spans, self._limits, self._ramp
        count = sum(span.end - span.start for span in spans)
        count = count if limits.is_recurrent else _padded(count, limits.tokens)
        pitch = _aligned(count)
        rows, positions, slots, outputs = array("q"), array("q"), array("q"), array("q")
        for number, (_, sequence, start, stop, draft) in enumerate(spans):
            rows += array("q", [sequence.row]) * (stop - start)
            positions += ramp[start:stop]
            for page in range(start // PAGE_SIZE, (stop - 1) // PAGE_SIZE + 1):
                first, shift = page * PAGE_SIZE, (sequence.pages[page] - page) * PAGE_SIZE
                slots += ramp[max(start, first) + shift : min(stop, first + PAGE_SIZE) + shift]
            if number < len(step.sampled) + len(step.guided):
                outputs += ramp[len(rows) - 1 - len(draft) : len(rows)]
        for number, part in enumerate((rows, positions, slots)):
            # The last token is repeated, and writes the same keys again.
            mailbox.values[number * pitch : (number + 1) * pitch] = part + part[-1:] * (pitch - len(part))
        results = _padded(len(outputs), limits.outputs)
        end = 3 * pitch + results
        mailbox.values[3 * pitch : end] = outputs + ramp[:1] * (results - len(outputs))
        self._upload(self._inputs.data_ptr(), mailbox.inputs.data_ptr(), end)
        if (count, results) not in self._views:
            views = (self._inputs[part * pitch :][:count] for part in range(3))
            inputs = StepInputs._make([*views, self._inputs[3 * pitch : end]])
            self._views[count, results] = inputs, self._logits[:results]
        return self._views[count, results]

    def _put(self, values: list[int], matrix: Tensor, row: int, column: int) -> None:
        height, width = matrix.shape
        assert 0 <= row < height and column + len(values) <= width, "the scheduler keeps to the limits"
        source = array("q", values)
        self._upload(matrix.data_ptr() + (row * width + column) * _ITEM_BYTES, *source.buffer_info())

    def _upload(self, target: int, source: int, count: int) -> None:
        if library := self._sampler.library:
            library.upload(target, source, count * _ITEM_BYTES, self._raw_stream)
        else:
            ctypes.memmove(target, source, count * _ITEM_BYTES)


def _padded(count: int, most: int) -> int:
    """A size that costs about as much as `count`. There are few of them, so that each has its CUDA graph."""
    few = (size for size in (1, 2, 4, 8, 16, 24, 32) if size >= count)
    return min(next(few, math.ceil(count / 64) * 64), most)


def _aligned(count: int) -> int:
    """Rounds a count of int64 up to 16 bytes."""
    return count + count % 2
