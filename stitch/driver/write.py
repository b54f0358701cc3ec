"""The files of a build's folder that the runtime does not write itself."""

import shutil
from pathlib import Path

import jinja2
import yaml
from pydantic import TypeAdapter

from stitch.agents.compile_session import CompileSession
from stitch.agents.state import Design
from stitch.artifact import folder
from stitch.artifact.reader import GRAPH, PLAN
from stitch.frontend.capture import Capture
from stitch.frontend.program.constructor import record_arguments
from stitch.ir.graph import Graph
from stitch.report import html
from stitch.report.model import Report
from stitch.runtime.weights import write_weights
from stitch.schedule.plan import Plan
from stitch.toolchain.library import compile_library

MODEL_NEW = "model_new.py"
EXCHANGES = "exchanges.jsonl"
REPORT = "report.json"
REPORT_PAGE = "report.html"

# The C version is ten times as fast, which a plan of thousands of nodes needs.
_DUMPER = getattr(yaml, "CSafeDumper", yaml.SafeDumper)


def write_contents(
    staged: Path, target: Path, capture: Capture, compiler: CompileSession, design: Design
) -> None:
    """Everything but the reports, for a folder that will be renamed to `target`."""
    src = compiler.write_sources(design, staged / folder.SOURCES)
    compile_library(src, staged / folder.LIBRARY, compiler.target.arch, "gpu")
    shutil.copyfile(src / folder.HEADER, staged / folder.HEADER)
    # The library's mode is from the cache, and so from whatever the umask was then.
    shutil.copymode(staged / folder.HEADER, staged / folder.LIBRARY)
    write_weights(staged / folder.WEIGHTS, capture.weights)
    (staged / GRAPH).write_bytes(TypeAdapter(Graph).dump_json(capture.graph) + b"\n")
    (staged / PLAN).write_text(plan_yaml(compiler.plan(design)), encoding="utf-8")
    (staged / MODEL_NEW).write_text(_model_new(capture, target), encoding="utf-8")


def write_reports(staged: Path, report: Report, plan: Plan, design: Design) -> None:
    sources = {step.source: design.code[step.source].text for step in (*plan.steps, *plan.packing)}
    (staged / REPORT).write_text(report.to_json(), encoding="utf-8")
    (staged / REPORT_PAGE).write_text(html.render(report, plan, sources), encoding="utf-8")


def plan_yaml(plan: Plan) -> str:
    fields = plan.model_dump(mode="json")
    return yaml.dump(fields, Dumper=_DUMPER, sort_keys=False, default_flow_style=None, width=110)


def _model_new(capture: Capture, target: Path) -> str:
    template = jinja2.Template(
        (Path(__file__).parent / f"{MODEL_NEW}.j2").read_text(encoding="utf-8"),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    return template.render(
        folder=repr(str(target.resolve())),
        has_program=capture.program.path is not None,
        arguments=repr(record_arguments(capture.program.init_inputs)),
    )
