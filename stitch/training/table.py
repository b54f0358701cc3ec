"""A table of every strategy's time for real steps, which stands in for a GPU."""

import ast
from pathlib import Path
from typing import Any, Self, cast

import yaml
from pydantic import Field, PositiveFloat, field_validator, model_validator

from stitch.profile.results import Bound
from stitch.rubrics.outline import Outline
from stitch.rubrics.strategies import spelt
from stitch.settings import StrictModel, named_file, read_yaml, validated

FOLDER = Path(__file__).parent / "tables"


class Row(StrictModel):
    """One step at one size. `us` has each strategy's time, and `planned` is the cost model's first choice.

    A prompt lists that one only if it `is_on_the_menu` anyway.
    """

    step: str
    sizes: dict[str, int] = Field(default_factory=dict)
    outline: Outline
    floor_us: PositiveFloat
    bound: Bound
    plain: str
    planned: str
    is_on_the_menu: bool = True
    us: dict[str, PositiveFloat]

    @model_validator(mode="after")
    def _has_usable_times(self) -> Self:
        if missing := {self.plain, self.planned} - self.us.keys():
            raise ValueError(f"us has no time for {min(missing)}")
        if odd := [name for name in self.us if name != spelt(name)]:
            raise ValueError(f"no reply can name `{odd[0]}`, as a strategy is words in lower case")
        return self

    @property
    def menu(self) -> list[str]:
        """The options that a prompt lists, in its order."""
        listed = (name for name in self.us if self.is_on_the_menu or name != self.planned)
        return sorted(listed, key=lambda name: (name != self.plain, name))


class MeasuredProgram(StrictModel):
    """A program as a task holds it, and the rows of its steps.

    `code` has a hash of all that each step's times depend on.
    """

    program: str
    helpers: dict[str, str] = Field(default_factory=dict)
    options: dict[str, Any] = Field(default_factory=dict)
    code: dict[str, str] = Field(default_factory=dict)
    rows: list[Row] = Field(default_factory=list)

    @field_validator("program")
    @classmethod
    def _is_python(cls, program: str) -> str:
        try:
            ast.parse(program)
        except SyntaxError as error:
            raise ValueError(f"its line {error.lineno} is not Python: {error.msg}") from None
        return program


class Table(StrictModel):
    """Times on one kind of `gpu`. It is a record, which stays of use when the kernels change."""

    gpu: str
    arch: str
    programs: dict[str, MeasuredProgram] = Field(min_length=1)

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


def read_table(name: str | Path) -> Table:
    """Reads a table from a file, or a built-in one by name."""
    fields = read_yaml(named_file(name, FOLDER, "table"), cast(Any, _Loader))
    return validated(Table, fields, f"The table {name}")
