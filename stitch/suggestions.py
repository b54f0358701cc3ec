"""The fix for a name that is not known."""

import difflib
from collections.abc import Iterable

MOST_LISTED = 30


def suggestion(wrong: object, known: Iterable[str], label: str) -> str:
    """The nearest of `known`, if one is near, and then all of them after `label`."""
    names = list(known)
    nearest = difflib.get_close_matches(str(wrong), names, n=1)
    rest = f" and {len(names) - MOST_LISTED} more" if len(names) > MOST_LISTED else ""
    guess = f"Did you mean {nearest[0]}? " if nearest else ""
    return f"{guess}{label} {', '.join(names[:MOST_LISTED]) or 'none'}{rest}."
