"""The Coder's prompt for a step of a finished build, for people who bring their own coding agent."""

import contextlib
from dataclasses import replace
from pathlib import Path

from stitch.agents.llm.prompting import HOW_TO_WRITE, Situation, coder_prompts
from stitch.agents.llm.retrieval import RetrievalIndex
from stitch.artifact.documents import REPORT
from stitch.artifact.folder import SOURCES, open_build
from stitch.artifact.headers import header_root, read_headers
from stitch.errors import UsageError
from stitch.planning.stored import read_plan
from stitch.report.fallbacks import missing_sources
from stitch.report.model import Report
from stitch.suggestions import suggestion


def task_text(directory: Path, name: str) -> str:
    """The prompt for the step `name`. It shows the file as it is now, with any edits."""
    build = open_build(directory)
    plan = read_plan(build.path)
    if name not in plan.by_name:
        raise UsageError(f"{directory} has no step {name}.", suggestion(name, plan.by_name, "Its steps are"))
    step = plan.by_name[name]
    file = Path(SOURCES, "steps", f"{step.source}.cu")
    try:
        source = (build.path / file).read_text(encoding="utf-8", errors="replace")
        with build.sources() as src:
            situation = Situation(
                plan, step, source, headers=read_headers(header_root(build.path / file, src))
            )
    except OSError as error:
        raise UsageError(f"Cannot read {directory / file}: {error.strerror}.", "Rebuild it.") from None
    with contextlib.suppress(OSError, ValueError, StopIteration):
        row = next(
            row
            for row in Report.model_validate_json((build.path / REPORT).read_bytes()).steps
            if row.name == name
        )
        situation = replace(situation, us=row.us, position=row.position)
    if step.source in missing_sources(plan):
        situation = replace(situation, advice=HOW_TO_WRITE)
    prompt = coder_prompts(situation, RetrievalIndex())[0]
    closing = f"Put the file in {directory / file}, and check it with `stitch verify {directory}`."
    return f"{prompt.system}\n\n{prompt.user}\n{closing}\n"
