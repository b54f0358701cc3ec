"""A task: what a reply is asked to be, with all that it takes to judge one on another machine."""

from __future__ import annotations

import ast
import hashlib
import json
import tokenize
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, PositiveFloat, StringConstraints, model_validator

from stitch.errors import UsageError
from stitch.schedule.plan import PassOptions
from stitch.schedule.strategy import Strategy
from stitch.settings import StrictModel, read_jsonl, validated

# A step's whole .cu file, or the body of its device function; a whole ModelNew, or the body of its forward;
# the name and settings of a kernel for a step.
Form = Literal["file", "function", "module", "forward", "strategy"]
Skill = Literal["task to code", "feedback to code"]
Label = Literal["generated", "model-labelled", "planted fallback", "measured"]


class StoredBuild(StrictModel):
    """A build's folder on this machine, with its plan and its graph as JSON."""

    folder: Path
    plan: str
    graph: str


class Times(StrictModel):
    """A step's microseconds under each strategy, as once measured on `gpu`."""

    gpu: str
    us: dict[str, PositiveFloat]


class Task(StrictModel):
    """One line of a data set.

    The program is its text in `program`, with the modules beside it in `helpers`, or a `path`. `step` names
    a source of the plan that `arch`, `choices` and `strategies` give. `current` is the code or strategy
    that the prompt shows for it, from which a reply's speed counts. It took `current_us`, and the step's
    floor is `floor_us`. `completion` is the answer to train on. A strategy is for the dynamic `sizes`.
    With `groups` of steps, the file is one step for each, and its speed counts from those steps.
    `headers` is the header library that the prompt showed, and that a reply is therefore compiled with.
    """

    id: str = ""
    form: Form = "module"
    skill: Skill = "task to code"
    prompt: list[dict[str, str]] = Field(default_factory=list)
    completion: str | None = None
    label: Label | None = None
    program: str = ""
    helpers: dict[Annotated[str, StringConstraints(pattern=r"^\w+\.py$")], str] = Field(default_factory=dict)
    path: Path | None = None
    build: StoredBuild | None = None
    options: dict[str, Any] = Field(default_factory=dict)
    arch: str = "sm_90"
    step: str = ""
    choices: PassOptions = PassOptions()
    strategies: dict[str, Strategy] = Field(default_factory=dict)
    groups: tuple[tuple[str, ...], ...] = ()
    current: str = ""
    current_us: float | None = None
    floor_us: float | None = None
    sizes: dict[str, int] = Field(default_factory=dict)
    table: Times | None = None
    headers: Literal["installed", "format 1"] = "installed"

    @model_validator(mode="after")
    def _migrate_format_1(self) -> Self:
        """Its lines name no headers, and only its prompts for a whole file have these words."""
        if any("`stitch::launch_early`" in message.get("content", "") for message in self.prompt):
            object.__setattr__(self, "headers", "format 1")
        return self

    @model_validator(mode="after")
    def _is_complete(self) -> Self:
        if not (self.program or self.path or self.build):
            raise ValueError("it needs a `program` or a `path`")
        if self.is_step and not self.step and not self.build:
            raise ValueError(f"the form {self.form} needs a `step`")
        if self.form == "strategy" and not self.current:
            raise ValueError("the form strategy needs a `current`")
        if self.groups and (self.form != "file" or self.current):
            raise ValueError("`groups` need the form file, and no `current`")
        if self.table and self.current not in self.table.us:
            raise ValueError("its `table` has no time for `current`")
        return self

    @classmethod
    def of(cls, given: Task | Mapping[str, Any] | str | Path, what: str = "The task") -> Task:
        """Takes a line of a data set, parsed or not, or the path of a program, which asks for a ModelNew."""
        if isinstance(given, Task):
            return given
        if isinstance(given, str) and given.lstrip().startswith("{"):
            try:
                given = json.loads(given)
            except json.JSONDecodeError as error:
                raise UsageError(f"{what} is not JSON: {error.msg}.") from None
        return validated(
            cls, {"path": Path(given).absolute()} if isinstance(given, str | Path) else given, what
        )

    @property
    def is_step(self) -> bool:
        return self.form in ("file", "function", "strategy")

    @property
    def shows_code(self) -> bool:
        return self.is_step and bool(self.current or self.groups)

    @property
    def problem(self) -> str:
        """A key that is the same for all tasks whose replies are judged alike."""
        return digest(self.model_dump_json(exclude={"id", "skill", "prompt", "completion", "label"}))

    def to_json(self) -> str:
        # Only whole fields are left out: a strategy cannot be read without its name, which is a default.
        return self.model_dump_json(
            exclude={name for name, x in _DEFAULTS.items() if getattr(self, name) == x}
        )


_DEFAULTS = {name: x.get_default(call_default_factory=True) for name, x in Task.model_fields.items()}


def digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()[:16]


def read_tasks(path: Path) -> list[Task]:
    """The tasks in a JSONL file. A relative `path` in a line starts from the file's folder."""
    tasks = [validated(Task, fields, place) for place, fields in read_jsonl(path)]
    if not tasks:
        raise UsageError(f"{path} holds no tasks.", "`stitch train data` writes some.")
    home = path.absolute().parent
    return [task.model_copy(update={"path": home / task.path}) if task.path else task for task in tasks]


def program_files(path: Path) -> tuple[str, dict[str, str]]:
    """A program's text, and the text of each module beside it that it imports, directly or not."""
    beside = [file for file in imported_files(path) if file.parent == path.parent]
    return _source_text(path), {file.name: _source_text(file) for file in beside}


def constant_in(program: str, name: str) -> object:
    """The literal that a program's text assigns to `name`, such as its `family`, or None."""
    for statement in ast.parse(program).body:
        match statement:
            case ast.Assign([ast.Name(target)], ast.Constant(value)) | ast.AnnAssign(
                ast.Name(target), _, ast.Constant(value)
            ) if target == name:
                return value
    return None


def imported_files(program: Path) -> list[Path]:
    """The files in a program's folder and its packages that it imports, directly or not."""
    found = [program]
    for file in found:
        for node in ast.walk(ast.parse(_source_text(file))):
            if isinstance(node, ast.Import):
                home, modules = program.parent, [name.name for name in node.names]
            elif isinstance(node, ast.ImportFrom):
                home = file.parents[min(node.level, len(file.parents)) - 1] if node.level else program.parent
                modules = [f"{node.module or ''}.{name.name}" for name in node.names]
            else:
                continue
            for parts in (module.strip(".").split(".") for module in modules):
                stems = [home.joinpath(*parts[:depth]) for depth in range(1, len(parts) + 1)]
                places = [x for stem in stems for x in (stem.with_suffix(".py"), stem / "__init__.py")]
                found += [place for place in places if place.is_file() and place not in found]
    return found[1:]


def _source_text(file: Path) -> str:
    try:
        with tokenize.open(file) as opened:
            text = opened.read()
        ast.parse(text)
    except (OSError, SyntaxError, ValueError) as error:
        raise UsageError(f"Cannot read the program {file}: {error}.") from None
    return text
