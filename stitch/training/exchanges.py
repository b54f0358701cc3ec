"""Tasks from the exchanges that `stitch build --llm` saved, each with the model's reply."""

import re
from collections.abc import Iterator
from pathlib import Path

from stitch.agents.llm.chat import Exchange
from stitch.artifact.documents import EXCHANGES
from stitch.artifact.folder import open_build
from stitch.errors import UsageError
from stitch.planning.stored import read_plan
from stitch.rubrics.outline import INSTRUCTION
from stitch.rubrics.tasks import Task, digest, program_files
from stitch.settings import read_jsonl, validated

_COMPACT_START = "Write the body of"
# It need not be the source that the build ended with.
_SHOWN_SOURCE = re.compile(r"^## The current source\n\n```cuda\n(.*?)\n```$", re.DOTALL | re.MULTILINE)


def tasks_of_build(folder: Path) -> Iterator[Task]:
    """The replies are not judged yet."""
    build = open_build(folder)
    manifest, plan = build.manifest, read_plan(build.path)
    if not (build.path / EXCHANGES).is_file():
        raise UsageError(f"{folder} has no {EXCHANGES}.", "Pass a build that was made with --llm.")
    if manifest.program is None:
        raise UsageError(f"{folder} names no program.", "Pass a build that was made from a program file.")
    program, helpers = program_files(build.path / manifest.program.path)
    options = {name: value for name, value in manifest.options.items() if name not in ("device", "weights")}
    for place, fields in read_jsonl(build.path / EXCHANGES):
        exchange = validated(Exchange, fields, place)
        step = plan.by_source.get(exchange.subject)
        if step and len(step.members) > 1:
            continue  # A task is for one of the generator's steps.
        if exchange.role != "coder" or step is None or not exchange.messages:
            continue
        if exchange.messages[0]["content"] == INSTRUCTION:
            continue  # Tasks for strategies come from a table.
        shown = _SHOWN_SOURCE.search(exchange.messages[-1]["content"])
        is_compact = exchange.messages[0]["content"].startswith(_COMPACT_START)
        yield Task(
            id=digest(exchange.messages),
            form="function" if is_compact else "file",
            skill="feedback to code" if exchange.skill == "feedback to code" else "task to code",
            prompt=exchange.messages,
            completion=exchange.reply,
            label="model-labelled",
            program=program,
            helpers=helpers,
            options=options,
            arch=plan.target.arch,
            step=step.source,
            choices=plan.choices.with_merges(),
            strategies={source: x.strategy for source, x in plan.by_source.items() if not x.members},
            current=f"{shown[1]}\n" if shown else "",
        )
