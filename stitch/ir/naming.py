"""Names that can be identifiers, and that differ from those already given."""

import re
from collections.abc import Callable


def identifier(wish: str, default: str) -> str:
    stem = re.sub(r"[^A-Za-z0-9]+", "_", wish).strip("_") or default
    return f"n{stem}" if stem[0].isdigit() else stem


class Numbering:
    """Remembers each stem's last number: searching from 2 would take the square of a model's depth."""

    def __init__(self) -> None:
        self._last: dict[str, int] = {}

    def free(self, stem: str, is_taken: Callable[[str], bool]) -> str:
        """The stem itself, or else the next of `stem_2`, `stem_3` and so on that is not taken."""
        name = stem
        while is_taken(name):
            self._last[stem] = number = self._last.get(stem, 1) + 1
            name = f"{stem}_{number}"
        return name
