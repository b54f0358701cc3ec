"""What a language model is told of its last file."""

from collections.abc import Sequence
from typing import Self

from pydantic import BaseModel, ConfigDict

from stitch.verify.results import Check

MAX_CHECKS = 3


class Feedback(BaseModel):
    """Findings in full, and the `gist` of the first for a compact prompt. It is false if there are none."""

    model_config = ConfigDict(frozen=True)

    text: str = ""
    gist: str = ""

    @classmethod
    def of(cls, problems: Sequence[Check]) -> Self:
        """Takes only the checks' shareable parts: the rest can quote values that give weights away."""
        text = "\n".join(check.shareable() for check in problems[:MAX_CHECKS])
        return cls(text=text, gist=_gist(problems[0]) if problems else "")

    def __bool__(self) -> bool:
        return bool(self.text)


def _gist(check: Check) -> str:
    # That of a failed compile is the compiler's log, whose first error is enough.
    first_error = check.gist.partition("error: ")[2] if check.id == "compile" else ""
    return (first_error or check.gist or check.id).partition("\n")[0]
