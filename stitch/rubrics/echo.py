"""Recognises C++ that is other C++ with new names, comments and layout."""

import re

from stitch.llm.replies import without_comments

_TOKEN = re.compile(r'"(?:\\.|[^"\\\n])*"|::\s*\w+|\d[\w.]*|\w+|\S')


def is_renamed(source: str, original: str) -> bool:
    """Whether the tokens are the same, but for a one-to-one change of unqualified names.

    `expf` for `__expf` is such a change too, so only equal device code makes it an echo.
    """
    return _canonical(source) == _canonical(original)


def _canonical(source: str) -> list[str | int]:
    """The tokens, with each name as the order of its first use."""
    numbers: dict[str, int] = {}
    return [
        numbers.setdefault(token, len(numbers))
        if token.isidentifier() and token not in ("true", "false")
        else "".join(token.split())
        for token in _TOKEN.findall(without_comments(source))
    ]
