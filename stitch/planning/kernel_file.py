"""A kernel file: one step's source, with lines of the form `// stitch KEY: VALUE` that describe it.

Its author writes `workspace` and `packed`. The rest is the stamp, which stitch appends to a kept file.
"""

import re
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from pydantic import ValidationError

from stitch.errors import CandidateError
from stitch.ir.graph import Graph
from stitch.ir.symbolic.expr import Size, evaluate, names_in, parse, substitute, var
from stitch.llm.replies import without_comments
from stitch.schedule.plan import PassOptions, Plan
from stitch.suggestions import suggestion

# The name in STITCH_STEP of the class that packs the weights.
PACK = "pack"
MAX_BYTES = 1 << 37

_LINE = re.compile(r"^[^\S\n]*//[^\S\n]*stitch[^\S\n]+(\w+):(.*)\n?", re.MULTILINE)
_STEP = re.compile(r"(?<=\bSTITCH_STEP)(\s*\(\s*)(\w+)")
# By itself, or through the header of one of our kernels.
_MAY_USE_WORKSPACE = re.compile(r"\.workspace\b|<stitch/(?!step\.cuh|common/|ptx/)")
_OF_THE_AUTHOR = ("workspace", "packed")
_OF_THE_STAMP = ("for", "author", "speedup", "maths", "steps", "options")
# Short enough that no formatter folds a line.
_STAMP_WIDTH = 60


@dataclass(frozen=True)
class Pattern:
    """How a group is found in a plan. `maths` identifies the merged step, and `links` each of its members.

    `options` gave the plan that it was taken from.
    """

    maths: str
    links: tuple[str, ...]
    options: PassOptions


@dataclass(frozen=True)
class KernelFile:
    """The `text` without its stamp, and what that says. `speedup` is of a whole call, when it was kept."""

    text: str
    pattern: Pattern | None = None
    author: str = ""
    written_for: str = ""
    speedup: float | None = None

    @classmethod
    def of(cls, text: str) -> Self:
        """Raises CandidateError for text that cannot be a step, whatever the plan."""
        lines = _lines(text)
        if unknown := lines.keys() - {*_OF_THE_AUTHOR, *_OF_THE_STAMP}:
            fix = suggestion(min(unknown), _OF_THE_AUTHOR, "A file may declare")
            raise CandidateError(f"There is no line `// stitch {min(unknown)}:`.", fix)
        names = [match[2] for match in _STEP.finditer(without_comments(text))]
        if len(names) != 1 + ("packed" in lines) or (len(names) == 2 and names.count(PACK) != 1):
            raise CandidateError(
                "The file must end in one STITCH_STEP(name, Class).",
                f"A second one, STITCH_STEP({PACK}, Class), goes together with `// stitch packed: BYTES`.",
            )
        body = _LINE.sub(lambda match: match[0] if match[1] in _OF_THE_AUTHOR else "", text).rstrip() + "\n"
        try:
            options = PassOptions.model_validate_json(lines.get("options", "{}")).with_merges()
            speedup = float(lines["speedup"]) if "speedup" in lines else None
        except (ValidationError, ValueError):
            raise CandidateError("The file's stamp is damaged.", "Submit it again without it.") from None
        links = tuple(lines.get("steps", "").split())
        pattern = Pattern(lines["maths"], links, options) if links and "maths" in lines else None
        return cls(body, pattern, lines.get("author", ""), lines.get("for", ""), speedup)

    @classmethod
    def from_build(cls, text: str, packing_source: str) -> Self:
        """The file that `named` has given `text` for."""
        return cls.of(
            _STEP.sub(lambda match: match[1] + PACK if match[2] == packing_source else match[0], text)
        )

    @property
    def title(self) -> str:
        """The name that the author gave its strategy."""
        found = re.search(r"^//\s*Strategy:(.+?)\.?$", self.text, re.MULTILINE)
        return found[1].strip()[:80] if found else "unnamed"

    @property
    def packs(self) -> bool:
        return "packed" in _lines(self.text)

    def named(self, source: str, packing_source: str = "") -> str:
        """The text as the file of `source`, whatever its author called the step."""

        def renamed(match: re.Match[str]) -> str:
            return match[1] + (packing_source if self.packs and match[2] == PACK else source)

        return _STEP.sub(renamed, self.text)

    def bytes_of(self, key: str, graph: Graph) -> Size:
        """The `workspace` or the `packed` bytes, in terms of the dynamic sizes of `graph`."""
        declared = _lines(self.text).get(key, "0")
        symbols = graph.symbols if key == "workspace" else ()
        spelt = re.sub(r"/+", "//", re.sub(r"(?:binding\.)?sizes\[(\d+)\]", r"_size\1", declared))
        try:
            size = substitute(parse(spelt), {f"_size{i}": var(x.name) for i, x in enumerate(symbols)})
            ends = [{x.name: getattr(x, end) for x in symbols} for end in ("low", "example", "high")]
            is_valid = names_in(size) <= ends[0].keys() and all(
                0 <= evaluate(size, x) <= MAX_BYTES for x in ends
            )
        except (ValueError, ZeroDivisionError, RecursionError):
            is_valid = False
        if not is_valid or (key == "packed" and self.packs and size == 0):
            names = "".join(f", sizes[{position}]" for position in range(len(symbols)))
            raise CandidateError(
                f"`// stitch {key}: {declared[:80]}` is not a number of bytes.",
                f"Write it once, with nothing but integers{names}, + - * / %, min and max.",
            )
        return size

    def in_place_of(self, plan: Plan, group: Sequence[str]) -> Self:
        """The file with the workspace of the step of `plan` that it edits, unless it declares one.

        Raises CandidateError if it uses a workspace, and has none.
        """
        code = without_comments(self.text)
        if "workspace" in _lines(self.text) or not _MAY_USE_WORKSPACE.search(code):
            return self
        step = next((x for x in plan.steps if (x.members or (x.name,)) == tuple(group)), None)
        if step and step.workspace:
            line = declaration("workspace", plan.storages[step.workspace].nbytes, plan.graph)
            return replace(self, text=self.text + line)
        if re.search(r"\bbinding\.workspace\b", code):
            raise CandidateError(
                "The file uses a workspace, and has none.", "Add `// stitch workspace: BYTES`."
            )
        return self

    def for_pattern(self, pattern: Pattern, written_for: str, author: str) -> Self:
        return replace(self, pattern=pattern, written_for=written_for, author=author, speedup=None)

    def stamped(self) -> str:
        """The text to keep. The stamp comes last, so that a compiler's line numbers stay the author's."""
        assert self.pattern is not None
        options = self.pattern.options.model_dump_json(exclude_defaults=True)
        values = {
            "for": self.written_for,
            "author": self.author,
            "speedup": f"{self.speedup:.4f}" if self.speedup else "",
            "maths": self.pattern.maths,
            "steps": " ".join(self.pattern.links),
            "options": "" if options == "{}" else options.replace(",", ", "),
        }
        stamp = [
            f"// stitch {key}: {line}\n"
            for key, value in values.items()
            for line in textwrap.wrap(value, _STAMP_WIDTH, break_long_words=False, break_on_hyphens=False)
        ]
        return f"{self.text}\n{''.join(stamp)}"


def declaration(key: str, size: Size, graph: Graph) -> str:
    """The line that declares `size` bytes, with each dynamic size by its position."""
    positions = {symbol.name: var(f"sizes[{position}]") for position, symbol in enumerate(graph.symbols)}
    return f"// stitch {key}: {str(substitute(size, positions)).replace('//', '/')}\n"


def _lines(text: str) -> dict[str, str]:
    """The value of each key. A long one goes on in further lines of that key."""
    values: dict[str, str] = {}
    for key, value in _LINE.findall(text):
        values[key] = " ".join(f"{values.get(key, '')} {value}".split())
    return values
