"""The log of a trial: every submission, lost ones too, as a line of JSON."""

from pathlib import Path

from pydantic import BaseModel

from stitch.errors import UsageError
from stitch.report import wording
from stitch.settings import read_jsonl, validated
from stitch.verify.results import Verdict


class Submitted(BaseModel):
    """A file for the generator's `steps`, and what came of it. Prompts call the step that they make `step`.

    The `finding` quotes no tensor's elements.
    """

    steps: list[str]
    step: str
    maths: str
    author: str
    title: str
    verdict: Verdict
    finding: str = ""
    us: float | None = None
    incumbent_us: float | None = None
    speedup: float | None = None
    kept: bool = False
    source: str

    def __str__(self) -> str:
        if self.verdict != "pass":
            return f"{self.title}: {self.finding[:200]}"
        outcome = f"{wording.time(self.us)} against {wording.time(self.incumbent_us)}" if self.us else "right"
        return f"{self.title}: {outcome}, {'kept' if self.kept else 'not kept'}"


def check_log(path: Path) -> None:
    """Raises unless `path` is a log, or can become one, so that no other file is appended to."""
    read_log(path)
    append(path, None)


def append(path: Path, entry: Submitted | None) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("a+b") as file:
            file.seek(max(file.tell() - 1, 0))
            # An editor may have saved it without the last newline.
            start = b"" if file.read() in (b"", b"\n") else b"\n"
            file.write(start + entry.model_dump_json().encode() + b"\n" if entry else b"")
    except OSError as error:
        raise UsageError(f"Cannot write {path}: {error.strerror}.", "Pass another --log.") from None


def read_log(path: Path) -> list[Submitted]:
    lines = read_jsonl(path) if path.exists() else ()
    return [validated(Submitted, fields, place) for place, fields in lines]
