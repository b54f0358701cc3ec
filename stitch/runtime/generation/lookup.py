"""Prompt lookup: guessing the next tokens from what followed the same ones before."""


class PromptLookup:
    """Drafts up to `count` tokens for one growing sequence, by matches of up to `longest` tokens."""

    def __init__(self, count: int, longest: int) -> None:
        self._count, self._longest = count, longest
        # For each n-gram, the position after its latest occurrence.
        self._after: dict[tuple[int, ...], int] = {}
        self._indexed = 0

    def draft(self, tokens: list[int], most: int) -> list[int]:
        for end in range(self._indexed, len(tokens)):
            for first in range(max(end - self._longest, 0), end):
                self._after[tuple(tokens[first:end])] = end
        self._indexed = len(tokens)
        for length in range(min(self._longest, len(tokens)), 0, -1):
            if start := self._after.get(tuple(tokens[-length:])):
                # A match that runs into the end is a loop, and is guessed to go on.
                return [tokens[start + i % (len(tokens) - start)] for i in range(min(self._count, most))]
        return []
