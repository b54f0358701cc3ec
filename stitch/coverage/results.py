"""What `stitch coverage` found, as JSON and in the terminal."""

from collections import Counter
from pathlib import Path
from typing import Literal, TypeAlias, get_args

from pydantic import BaseModel
from rich.console import Console
from rich.table import Table

from stitch.artifact.results_file import ResultsFile
from stitch.errors import UsageError

Outcome: TypeAlias = Literal["right", "refused", "wrong", "crashed", "unfinished", "no instance"]


class Result(BaseModel):
    """One architecture, named `library/name`. `reason` is empty if it is right."""

    name: str
    outcome: Outcome
    reason: str
    seconds: float

    def __str__(self) -> str:
        return f"{self.name}: {self.outcome}" + (f". {self.reason}" if self.reason else "")


class CoverageReport(ResultsFile):
    """`level` says how far each architecture was taken, and `versions` has those of the libraries."""

    schema_version: int = 1
    level: Literal["plan", "build"]
    device: str = "cpu"
    versions: dict[str, str]
    results: list[Result]

    def earlier(self, path: Path) -> list[Result]:
        """The results at `path`, which must come from a run like this one."""
        if (stored := self.stored(path)) is None:
            return []
        theirs = {"level": stored.level, "device": stored.device, **stored.versions}
        for name, ours in {"level": self.level, "device": self.device, **self.versions}.items():
            if theirs.get(name, ours) != ours:
                raise UsageError(
                    f"{path} has results for the {name} {theirs[name]}, and this run has {ours}.",
                    "Name another file with --results.",
                )
        self.versions = stored.versions | self.versions
        return stored.results

    @property
    def exit_status(self) -> int:
        """A refusal is an answer. Only a wrong result or a crash is a failure."""
        return int(any(result.outcome in ("wrong", "crashed") for result in self.results))


def show(report: CoverageReport, console: Console) -> None:
    for result in report.results:
        if result.outcome not in ("right", "no instance"):
            console.print(str(result), markup=False, highlight=False, soft_wrap=True)
    outcomes = get_args(Outcome)
    table = Table(
        "Library", *(outcome.capitalize() for outcome in outcomes), "Right, of those tried", box=None
    )
    for library in dict.fromkeys(result.name.partition("/")[0] for result in report.results):
        counts = Counter(r.outcome for r in report.results if r.name.startswith(f"{library}/"))
        tried = counts.total() - counts["no instance"]
        share = f"{counts['right'] / tried:.1%}" if tried else ""
        table.add_row(f"{library} {report.versions[library]}", *(str(counts[x]) for x in outcomes), share)
    console.print(table)
