"""Reads YAML and JSONL files that people write, and names the field that is wrong."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar, get_args

import yaml
from pydantic import BaseModel, ConfigDict, ValidationError

from stitch.errors import UsageError
from stitch.suggestions import nearest


class StrictModel(BaseModel):
    """A base for settings that people write: immutable, and with no unknown field."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


_Model = TypeVar("_Model", bound=BaseModel)


class StrictLoader(yaml.SafeLoader):
    """Refuses a repeated key. PyYAML would keep the last, and drop a whole section without a word."""

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        keys = [key for key, _ in node.value if isinstance(key, yaml.ScalarNode)]
        for position, key in enumerate(keys):
            if any(key.value == earlier.value for earlier in keys[:position]):
                raise yaml.MarkedYAMLError(problem=f"{key.value} is set twice", problem_mark=key.start_mark)
        return node


def named_file(name: str | Path, folder: Path, kind: str) -> Path:
    """The file that `name` stands for: one of the YAML files in `folder`, or else a path."""
    built_in = {path.stem: path for path in sorted(folder.glob("*.yaml"))}
    if str(name) in built_in:
        return built_in[str(name)]
    if not Path(name).is_file():
        raise UsageError(f"There is no {kind} {name}.", f"Pass a YAML file, or one of {', '.join(built_in)}.")
    return Path(name)


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.", "Check the path.") from None
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not UTF-8 text.", "Save it as UTF-8.") from None


def read_yaml(path: Path, loader: type[StrictLoader] = StrictLoader) -> dict[str, Any]:
    text = read_text(path)
    try:
        fields = yaml.load(text, loader)
    except yaml.YAMLError as error:
        mark, problem = getattr(error, "problem_mark", None), getattr(error, "problem", None)
        place = f" at line {mark.line + 1}: {problem}" if mark else ""
        # The parser meets this one as an ordinary letter, and stumbles further on.
        pasted = [number for number, line in enumerate(text.split("\n"), 1) if "\xa0" in line]
        fix = f"Line {pasted[0]} has a no-break space. Type a plain one." if pasted else ""
        raise UsageError(f"{path} is not valid YAML{place}.", fix) from None
    if not isinstance(fields, dict):
        raise UsageError(f"{path} holds no settings.", "Write them as `name: value`.")
    return fields


def read_jsonl(path: Path) -> Iterator[tuple[str, Any]]:
    """Yields each line's place in words, and its value."""
    for number, line in enumerate(read_text(path).split("\n"), 1):
        try:
            if line.strip():
                yield f"Line {number} of {path}", json.loads(line)
        except json.JSONDecodeError as error:
            raise UsageError(f"Line {number} of {path} is not JSON: {error.msg}.") from None


def validated(model: type[_Model], fields: object, what: str) -> _Model:
    """Validates `fields`. An error names `what`, and the field at fault."""
    try:
        return model.model_validate(fields)
    except ValidationError as error:
        # A misspelt key also makes the right one missing, and is the more useful of the two.
        first = min(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
        place = ".".join(map(str, first["loc"]))
        if first["type"] != "extra_forbidden":
            reason = first["msg"].removeprefix("Value error, ")
            stop = "" if reason.endswith((".", "?")) else "."
            raise UsageError(f"{what} is wrong{f' at {place}' if place else ''}: {reason}{stop}") from None
        known = _fields_at(model, first["loc"][:-1])
        raise UsageError(
            f"{what} has an unknown field, {place}.", nearest(str(first["loc"][-1]), known)
        ) from None


def _fields_at(model: type[BaseModel], place: Sequence[str | int]) -> list[str]:
    for part in place:
        if part in model.model_fields:
            model = next(_models_in(model.model_fields[str(part)].annotation), model)
    return list(model.model_fields)


def _models_in(annotation: Any) -> Iterator[type[BaseModel]]:
    if not get_args(annotation) and isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for argument in get_args(annotation):
        yield from _models_in(argument)
