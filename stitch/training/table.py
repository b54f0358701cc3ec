"""A table of every strategy's time for real steps, which stands in for a GPU."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, Self, cast

import yaml
from pydantic import Field, PositiveFloat, model_validator

from stitch.artifact.headers import CUDA_ROOT
from stitch.llm.replies import without_comments
from stitch.profile.results import Bound
from stitch.rubrics.outline import Outline
from stitch.rubrics.tasks import digest
from stitch.settings import StrictModel, named_file, read_yaml, validated
from stitch.toolchain.includes import IncludeScanner

FOLDER = Path(__file__).parent / "tables"


class Row(StrictModel):
    """One step at one size. `us` has each strategy's time, and `planned` is the cost model's first choice.

    A prompt lists that one only if it `is_on_the_menu` anyway.
    """

    step: str
    sizes: dict[str, int] = Field(default_factory=dict)
    outline: Outline
    floor_us: float
    bound: Bound
    plain: str
    planned: str
    is_on_the_menu: bool = True
    us: dict[str, PositiveFloat]

    @model_validator(mode="after")
    def _has_both_times(self) -> Self:
        if missing := {self.plain, self.planned} - self.us.keys():
            raise ValueError(f"us has no time for {min(missing)}")
        return self

    @property
    def menu(self) -> list[str]:
        return [name for name in self.us if self.is_on_the_menu or name != self.planned]


class MeasuredProgram(StrictModel):
    """A program as a task holds it, and the rows of its steps.

    `code` has a hash of all that each step's times depend on, and `headers` the `header_versions` of those
    that the timed files include.
    """

    program: str
    helpers: dict[str, str] = Field(default_factory=dict)
    options: dict[str, Any] = Field(default_factory=dict)
    code: dict[str, str] = Field(default_factory=dict)
    headers: dict[str, str] = Field(default_factory=dict)
    rows: list[Row] = Field(default_factory=list)


class Table(StrictModel):
    """Times on one kind of `gpu`."""

    gpu: str
    arch: str
    programs: dict[str, MeasuredProgram]

    def changed_headers(self) -> list[str]:
        """The headers whose installed code is not that which was timed."""
        timed = {entry for program in self.programs.values() for entry in program.headers.items()}
        installed = header_versions(name for name, _ in timed)
        return sorted({name for name, version in timed if installed.get(name) != version})

    def to_yaml(self) -> str:
        fields = self.model_dump(mode="json", exclude_defaults=True)
        return yaml.dump(fields, Dumper=_Dumper, sort_keys=False, default_flow_style=None, width=1000)


class _Loader(yaml.CSafeLoader):
    """Reads ten times as fast as Python's parser, and refuses a repeated key, as in two joined files."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        mapping = super().construct_mapping(node, deep)
        if len(mapping) < len(node.value):
            raise yaml.MarkedYAMLError(problem="a key below is set twice", problem_mark=node.start_mark)
        return mapping


class _Dumper(yaml.SafeDumper):
    def represent_scalar(self, tag: str, value: Any, style: str | None = None) -> yaml.ScalarNode:
        return super().represent_scalar(tag, value, "|" if "\n" in value else style)

    def represent_mapping(self, tag: str, mapping: Any, flow_style: bool | None = None) -> yaml.MappingNode:
        """Gives each row one line."""
        return super().represent_mapping(tag, mapping, "us" in mapping or flow_style)


def header_versions(names: Iterable[str]) -> dict[str, str]:
    """A hash of the code that each installed header reaches. Comments and layout do not count."""
    scanner, versions = IncludeScanner(), {}
    for name in sorted(set(names)):
        if (path := CUDA_ROOT / "stitch" / name).is_file():
            texts = scanner.files_of(path, (CUDA_ROOT,)).values()
            versions[name] = digest(sorted(code_in(text.decode()) for text in texts))
    return versions


def code_in(source: str) -> str:
    """C++ without its comments and white space."""
    return "".join(without_comments(source).split())


def read_table(name: str | Path) -> Table:
    """Reads a table from a file, or a built-in one by name."""
    fields = read_yaml(named_file(name, FOLDER, "table"), cast(Any, _Loader))
    return validated(Table, fields, f"The table {name}")
