"""The names of a plan's steps."""

from collections.abc import Iterable

from stitch.ir.naming import Numbering


class StepNames:
    """Hands out names beside those `taken`. They name files too, so they differ in more than case."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._taken = {name.lower() for name in taken}
        self._numbering = Numbering()

    def take(self, stem: str) -> str:
        name = self._numbering.free(stem, lambda name: name.lower() in self._taken)
        self._taken.add(name.lower())
        return name
