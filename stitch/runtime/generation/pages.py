"""The pages of a KV cache: who holds them, and which prefix of tokens each has the keys of."""

import hashlib
from array import array
from collections import Counter, OrderedDict
from collections.abc import Iterable, Sequence

# In tokens. It is part of a paged build's format.
PAGE_SIZE = 64


def prefix_key(before: bytes, tokens: Sequence[int]) -> bytes:
    """The key of a prefix: that which has the key `before`, and then `tokens`."""
    return hashlib.blake2b(before + array("q", tokens).tobytes(), digest_size=20).digest()


class PagePool:
    """Hands out pages. A full page can be published under its prefix's key, for other sequences to share.

    A published page that nobody holds stays until its memory is needed, the least recently used first.
    """

    def __init__(self, count: int) -> None:
        self.count = count
        # The key of the empty prefix.
        self.root = b""
        self._holders: Counter[int] = Counter()
        self._blank = list(reversed(range(count)))
        self._unheld: OrderedDict[int, None] = OrderedDict()
        self._pages: dict[bytes, int] = {}
        self._keys: dict[int, bytes] = {}

    @property
    def available(self) -> int:
        return len(self._blank) + len(self._unheld)

    def share(self, keys: Iterable[bytes]) -> list[int]:
        """Holds the published pages of `keys`, up to the first that is missing."""
        pages = []
        for key in keys:
            if (page := self._pages.get(key)) is None:
                break
            self._unheld.pop(page, None)
            pages.append(page)
        self._holders.update(pages)
        return pages

    def take(self, count: int) -> list[int]:
        """Holds `count` of the available pages, for one sequence to write."""
        while len(self._blank) < count:
            page, _ = self._unheld.popitem(last=False)
            del self._pages[self._keys.pop(page)]
            self._blank.append(page)
        pages = [self._blank.pop() for _ in range(count)]
        self._holders.update(pages)
        return pages

    def publish(self, page: int, key: bytes) -> None:
        if key not in self._pages:
            self._pages[key], self._keys[page] = page, key

    def release(self, pages: Sequence[int]) -> None:
        # A sequence's later pages are evicted first, since they are of no use without the earlier ones.
        for page in reversed(pages):
            self._holders[page] -= 1
            if self._holders[page] == 0 and page in self._keys:
                self._unheld[page] = None
            elif self._holders[page] == 0:
                self._blank.append(page)

    def forget(self) -> None:
        """Makes every key so far match no later sequence's."""
        self.root = prefix_key(self.root, ())
