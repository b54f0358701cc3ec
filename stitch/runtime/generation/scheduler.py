"""Continuous batching: which jobs hold rows and pages, and which of their tokens each step takes."""

import math
from collections import OrderedDict, deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from stitch.runtime.generation.pages import PAGE_SIZE, PagePool, prefix_key
from stitch.runtime.generation.sampling import NO_TOKEN
from stitch.runtime.generation.sequence import Job, Sequence

_REMEMBERED_JOBS = 4096


class Limits(NamedTuple):
    """A paged build's sizes: its cache's, and the most tokens and logits of a step.

    A row's recurrent state cannot be shared or rolled back, so with that each token runs once, in order.
    """

    rows: int
    length: int
    pages: int
    tokens: int
    outputs: int
    is_recurrent: bool = False


class Span(NamedTuple):
    """A step's tokens of one sequence: those from `start` to `end`. The last ones may be a `draft`."""

    job: Job
    sequence: Sequence
    start: int
    end: int
    draft: list[int]


@dataclass
class Step:
    """One call of the decoder. Its spans end in logits, but for the `partial` ones."""

    sampled: list[Span] = field(default_factory=list)
    guided: list[Span] = field(default_factory=list)
    partial: list[Span] = field(default_factory=list)

    @property
    def spans(self) -> list[Span]:
        return [*self.sampled, *self.guided, *self.partial]


def pages_for(sequence: Sequence) -> int:
    """How many it needs at its longest. Its last token is never cached."""
    return math.ceil((sequence.max_length - 1) / PAGE_SIZE)


class Scheduler:
    """Jobs start in the order in which they came, each once it can have all the rows and pages it may need.

    So a job that has started never waits for memory. Steps run in order, so a row or a page can go to another
    sequence while steps of its last holder are still in flight.
    """

    def __init__(self, limits: Limits) -> None:
        self.limits, self.pool = limits, PagePool(limits.pages)
        self.waiting: deque[Job] = deque()
        self.running: dict[Sequence, Job] = {}
        self._free_rows = list(reversed(range(limits.rows)))
        # By the hash of a job's prompts, the most pages that each may share if the job comes again. Steps of
        # other sizes round differently, and it should get the same logits.
        self._repeats: OrderedDict[int, list[int]] = OrderedDict()

    def admit(self) -> list[Sequence]:
        """Starts the jobs that fit, and gives their sequences."""
        started: list[Sequence] = []
        while self.waiting and self._reserve(self.waiting[0]):
            job = self.waiting.popleft()
            self.running |= dict.fromkeys(job.sequences, job)
            started += job.sequences
        return started

    def next_step(self) -> Step | None:
        """Every token that is ready to be decoded, and as much of the prompts as fits beside those."""
        ready = sorted(filter(_is_ready, self.running), key=lambda each: each.cached < each.prompt_length)
        step, room, spare_outputs = Step(), self.limits.tokens, self.limits.outputs - len(ready)
        for sequence in ready:
            if room == 0:
                break
            start, draft = sequence.cached, _draft(sequence, spare_outputs)
            sequence.written += len(draft)
            sequence.cached = min(sequence.written, start + room)
            room, spare_outputs = room - (sequence.cached - start), spare_outputs - len(draft)
            span = Span(self.running[sequence], sequence, start, sequence.cached, draft)
            if sequence.cached < sequence.written:
                step.partial.append(span)
            elif sequence.sampling is None:
                step.guided.append(span)
            else:
                step.sampled.append(span)
                sequence.written += 1
        return step if ready else None

    def note(self, step: Step) -> None:
        """Lets later prompts share the pages that `step` fills. It follows the launch, to delay nothing."""
        for job, sequence, start, end, _ in step.spans:
            if start < sequence.prompt_length:
                self._publish(sequence)
            if end == sequence.prompt_length and len(job.sequences) == 1 and start % PAGE_SIZE == 0:
                # Of a lone prompt, only the last step has to be the same.
                self._remember(job, [start // PAGE_SIZE])

    def accept(self, span: Span, tokens: list[int]) -> None:
        """Appends what was sampled for `span`, as far as its draft was right and its sequence goes."""
        sequence, has_ended = span.sequence, False
        for token, guess in zip(tokens, [*span.draft, None], strict=True):
            if token == NO_TOKEN:
                break  # It follows a draft, and the next step meets it again.
            sequence.tokens.append(token)
            has_ended = token in sequence.ends or len(sequence.tokens) == sequence.max_length
            if has_ended or token != guess:
                break
        if span.draft:
            sequence.written, sequence.cached = len(sequence.tokens), len(sequence.tokens) - 1
        if has_ended:
            self.finish(sequence)

    def finish(self, sequence: Sequence) -> None:
        """Frees its row and its pages, which keep their keys for a later prompt, such as a chat's next."""
        if self.running.pop(sequence, None):
            self._publish(sequence)
            self.pool.release(sequence.pages)
            self._free_rows.append(sequence.row)
        sequence.is_done = True

    def cancel(self, job: Job) -> None:
        if job in self.waiting:
            self.waiting.remove(job)
        for sequence in job.sequences:
            self.finish(sequence)

    def _reserve(self, job: Job) -> bool:
        if len(job.sequences) > len(self._free_rows):
            return False
        shared = self._share_prefixes(job)
        if sum(map(pages_for, job.sequences)) - sum(map(len, shared)) > self.pool.available:
            for pages in shared:
                self.pool.release(pages)
            return False
        for sequence, pages in zip(job.sequences, shared, strict=True):
            sequence.row = self._free_rows.pop()
            sequence.pages = pages + self.pool.take(pages_for(sequence) - len(pages))
            sequence.written, sequence.cached = sequence.prompt_length, len(pages) * PAGE_SIZE
            sequence.published = len(pages)
            if self.limits.is_recurrent:
                sequence.lookup = None
        self._remember(job, [len(pages) for pages in shared])
        return True

    def _share_prefixes(self, job: Job) -> list[list[int]]:
        for sequence in job.sequences:
            if sequence.keys[:1] != [self.pool.root]:
                sequence.keys = [self.pool.root]
        # The last token is computed in any case, for its logits.
        most = [(sequence.prompt_length - 1) // PAGE_SIZE for sequence in job.sequences]
        job.key = hash(tuple((each.keys[0], *each.tokens) for each in job.sequences))
        counts = map(min, most, self._repeats.get(job.key, most))
        return [self.pool.share(keys) for keys in map(_page_keys, job.sequences, counts)]

    def _remember(self, job: Job, counts: list[int]) -> None:
        self._repeats[job.key] = counts
        self._repeats.move_to_end(job.key)
        if len(self._repeats) > _REMEMBERED_JOBS:
            self._repeats.popitem(last=False)

    def _publish(self, sequence: Sequence) -> None:
        if self.limits.is_recurrent:
            return
        keys = list(_page_keys(sequence, min(sequence.cached, len(sequence.tokens)) // PAGE_SIZE))
        for number in range(sequence.published, len(keys)):
            self.pool.publish(sequence.pages[number], keys[number])
        sequence.published = len(keys)


def _is_ready(sequence: Sequence) -> bool:
    # A draft is made from the tokens so far, so those must have come back.
    can_draft = sequence.lookup is None or sequence.written == len(sequence.tokens)
    return can_draft and sequence.cached < sequence.written < sequence.max_length


def _draft(sequence: Sequence, most: int) -> list[int]:
    if sequence.lookup is None or sequence.cached < sequence.prompt_length:
        return []
    return sequence.lookup.draft(sequence.tokens, min(most, sequence.max_length - sequence.written - 1))


def _page_keys(sequence: Sequence, count: int) -> Iterator[bytes]:
    """Those of its first `count` pages, each hashed when it is first asked for."""
    for page in range(count):
        if len(sequence.keys) == page + 1:
            tokens = sequence.tokens[page * PAGE_SIZE : (page + 1) * PAGE_SIZE]
            sequence.keys.append(prefix_key(sequence.keys[page], tokens))
        yield sequence.keys[page + 1]
