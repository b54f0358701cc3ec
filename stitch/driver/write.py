"""The files of a build's folder that the runtime does not write itself."""

import shutil
from pathlib import Path

import jinja2

from stitch.artifact import folder
from stitch.artifact.documents import MODEL_NEW, PLAN, REPORT, REPORT_PAGE, plan_yaml, write_graph
from stitch.artifact.headers import installed_headers, write_headers
from stitch.frontend.capture import Capture
from stitch.frontend.program.constructor import record_arguments
from stitch.report import html
from stitch.report.model import Report
from stitch.runtime.weight_files import write_weights
from stitch.schedule.plan import Plan
from stitch.toolchain.library import compile_library
from stitch.tuning.compile_session import CompileSession
from stitch.tuning.design import Design


def write_contents(
    staged: Path, output: Path, capture: Capture, compiler: CompileSession, design: Design, with_weights: bool
) -> None:
    """Writes everything but the reports, for a folder that will be renamed to `output`."""
    src = compiler.write_sources(design, staged / folder.SOURCES)
    write_headers(installed_headers(), src)
    compile_library(src, staged / folder.LIBRARY, compiler.target.arch, "gpu")
    shutil.copyfile(src / folder.HEADER, staged / folder.HEADER)
    # The library's mode is from the cache, and so from whatever the umask was then.
    shutil.copymode(staged / folder.HEADER, staged / folder.LIBRARY)
    if with_weights:
        write_weights(staged / folder.WEIGHTS, capture.weights)
    write_graph(capture.graph, staged)
    (staged / PLAN).write_text(plan_yaml(compiler.plan(design)), encoding="utf-8")
    (staged / MODEL_NEW).write_text(_model_new(capture, output), encoding="utf-8")


def write_reports(staged: Path, report: Report, plan: Plan, design: Design) -> None:
    sources = {step.source: design.code[step.source].text for step in (*plan.steps, *plan.packing)}
    (staged / REPORT).write_text(report.to_json(), encoding="utf-8")
    (staged / REPORT_PAGE).write_text(html.render(report, plan, sources), encoding="utf-8")


def _model_new(capture: Capture, output: Path) -> str:
    template = jinja2.Template(
        (Path(__file__).parent / f"{MODEL_NEW}.j2").read_text(encoding="utf-8"),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    return template.render(
        folder=repr(str(output.resolve())),
        has_program=capture.program.path is not None,
        arguments=repr(record_arguments(capture.program.init_inputs)),
    )
