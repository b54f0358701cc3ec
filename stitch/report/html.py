"""A report as one HTML page that needs no other file, and runs no script."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import jinja2

from stitch.ir.graph import Origin
from stitch.report import figures, wording
from stitch.report.model import Report
from stitch.schedule.plan import Plan


@dataclass(frozen=True)
class Source:
    """A file of `src/steps/`, the steps that use it, and the lines of the model behind the first of them."""

    name: str
    text: str
    steps: list[str]
    origins: list[Origin]


def render(report: Report, plan: Plan | None = None, sources: Mapping[str, str] | None = None) -> str:
    """The page. `sources` has the text of each of the plan's source files."""
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return environment.get_template("report.html.j2").render(
        report=report,
        wording=wording,
        graph=figures.step_graph(plan, report.steps) if plan and report.steps else None,
        timeline=figures.timeline(report),
        roofline=figures.roofline(report.steps, report.machine) if report.machine else None,
        sources=[_source(plan, name, text) for name, text in (sources or {}).items()] if plan else [],
    )


def _source(plan: Plan, name: str, text: str) -> Source:
    origins = (plan.graph[node].origin for node in plan.by_source[name].nodes)
    lines = {(origin.file, origin.line, origin.module): origin for origin in origins if str(origin)}
    steps = [step.name for step in plan.by_name.values() if step.source == name]
    return Source(name, text, steps, list(lines.values()))
