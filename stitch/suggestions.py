"""The fix for a name that is not known."""

import difflib
from collections.abc import Iterable, Sequence

MOST_LISTED = 30


def suggestion(wrong: object, known: Iterable[str], label: str) -> str:
    """The nearest of `known`, if one is near, and then all of them after `label`."""
    names = list(known)
    rest = f" and {len(names) - MOST_LISTED} more" if len(names) > MOST_LISTED else ""
    return f"{_guess(str(wrong), names)} {label} {', '.join(names[:MOST_LISTED]) or 'none'}{rest}.".lstrip()


def nearest(wrong: str, known: Sequence[str]) -> str:
    """The nearest of `known`, or all of them if none is near."""
    return _guess(wrong, known) or suggestion(wrong, known, "Choose from")


def _guess(wrong: str, known: Sequence[str]) -> str:
    spellings = {name.lower(): name for name in known}
    close = difflib.get_close_matches(wrong.lower(), spellings, n=1)
    return f"Did you mean {spellings[close[0]]}?" if close else ""
