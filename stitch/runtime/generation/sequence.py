"""One sequence that is being generated, and the job of a call's sequences."""

import queue
from collections.abc import Callable
from dataclasses import dataclass, field

from torch import Tensor

from stitch.runtime.generation.lookup import PromptLookup
from stitch.runtime.generation.sampling import Sampling


@dataclass(eq=False)
class Sequence:
    """A prompt without its padding, and the tokens so far. It ends at `max_length`, or with one of `ends`.

    Without `sampling` it is *guided*: its caller gets each step's `logits`, and chooses the token.
    """

    tokens: list[int]
    max_length: int
    sampling: Sampling | None = None
    ends: frozenset[int] = frozenset()
    # What the repetition penalty applies to at first.
    seen: list[int] = field(default_factory=list)
    lookup: PromptLookup | None = None

    logits: list[Tensor] = field(default_factory=list)
    is_done: bool = False

    # The rest is the scheduler's. The device runs ahead of `tokens`: once the steps in flight have ended,
    # `written` tokens are in its history, and `cached` of those in its KV cache.
    row: int = -1
    written: int = 0
    cached: int = 0
    pages: list[int] = field(default_factory=list)
    # The key of the empty prefix, and then one for each full page.
    keys: list[bytes] = field(default_factory=list)
    published: int = 0

    def __post_init__(self) -> None:
        self.prompt_length = len(self.tokens)

    def new_token(self, number: int) -> int | None:
        position = self.prompt_length + number
        return self.tokens[position] if position < len(self.tokens) else None


class Job:
    """The sequences of one call, which start together. One that `streams` is woken after each step."""

    def __init__(self, sequences: list[Sequence], streams: bool) -> None:
        self.sequences, self.streams = sequences, streams
        # The scheduler's hash of its prompts.
        self.key = 0
        self._wakeups: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._error: Exception | None = None

    @property
    def is_done(self) -> bool:
        return all(sequence.is_done for sequence in self.sequences)

    @property
    def has_news(self) -> bool:
        """Whether a step has given it a token, logits or an error."""
        return self._error is not None or any(x.logits or x.new_token(0) is not None for x in self.sequences)

    def wake(self) -> None:
        self._wakeups.put(None)

    def fail(self, error: Exception) -> None:
        self._error = error
        self.wake()

    def wait_until(self, condition: Callable[[], bool]) -> None:
        """Raises the error that ended the job, if one did."""
        while not condition() and not self._error:
            self._wakeups.get()
        if self._error:
            raise self._error
