"""Names that can be identifiers, and that differ from those already given."""

import re
from collections.abc import Callable


def identifier(wish: str, default: str) -> str:
    """`wish` as a C identifier, or `default` if nothing of it is left."""
    stem = re.sub(r"[^A-Za-z0-9]+", "_", wish).strip("_") or default
    return f"n{stem}" if stem[0].isdigit() else stem


class Numbering:
    """Hands out unique names. It remembers each stem's last number, so deep models take linear time."""

    def __init__(self) -> None:
        self._last: dict[str, int] = {}

    def free(self, stem: str, is_taken: Callable[[str], bool]) -> str:
        """The stem itself, or else the next of `stem_2`, `stem_3` and so on that is not taken."""
        name = stem
        while is_taken(name):
            self._last[stem] = number = self._last.get(stem, 1) + 1
            name = f"{stem}_{number}"
        return name
