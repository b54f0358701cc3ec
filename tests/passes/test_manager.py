"""Passes are listed, dumped, disabled and validated by name."""

import re
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from typer.testing import CliRunner

from stitch.cli import app
from stitch.driver.build import open_job
from stitch.driver.options import BuildOptions
from stitch.errors import UsageError
from stitch.frontend.program.load import Program, ProgramOptions
from stitch.ir import ops
from stitch.ir.builder import Builder
from stitch.ir.types import DType
from stitch.ir.validate import InvalidGraphError
from stitch.passes.manager import run_passes
from stitch.passes.pipeline import BY_NAME, PASSES, Pass
from stitch.planning.planner import make_plan, replans
from stitch.progress import Progress
from stitch.schedule.plan import PassOptions
from stitch.target.spec import Target
from tests.snapshots.cases import stored_graph

PROGRAM = """
import torch

class Model(torch.nn.Module):
    def forward(self, x):
        return (x @ x.mT).softmax(-1) @ x

def get_inputs():
    return [torch.randn(2, 2, 16, 8, dtype=torch.bfloat16)]

def get_init_inputs():
    return []
"""


def test_the_command_lists_every_pass_without_a_program():
    result = CliRunner().invoke(app, ["plan", "--list-passes"])
    assert [line.split()[0] for line in result.stdout.splitlines()] == [each.name for each in PASSES]


def test_the_command_dumps_and_disables_a_pass(tmp_path):
    (path := tmp_path / "attend.py").write_text(PROGRAM)

    def dump(*flags):
        command = ["plan", str(path), "--device", "cpu", "--dump-after", "attention", *flags]
        result = CliRunner().invoke(app, command)
        assert result.exit_code == 0 and result.stderr.count("--- after") == 1
        return result.stderr

    fused, apart = dump(), dump("--disable-pass", "attention")
    assert "after attention (changed)" in fused and "Attention(" in fused
    assert "after attention (disabled)" in apart and "Attention(" not in apart


def test_a_build_starts_from_a_plan_without_its_disabled_passes():
    program = Program.from_module(torch.nn.ReLU(), (torch.randn(4),), options=ProgramOptions(device="cpu"))
    options = BuildOptions.of(disable_passes=["gqa"])
    with open_job(program, None, options, Progress()) as job:
        assert job.start.choices.disabled == ("gqa",)
        assert job.store.checkpoint(options) != job.store.checkpoint(BuildOptions())


@pytest.mark.parametrize(
    ("name", "words"), [("atention", "Did you mean attention"), ("decompose", "cannot be disabled")]
)
def test_only_an_optional_pass_can_be_disabled(name, words):
    with pytest.raises(UsageError) as raised:
        make_plan(stored_graph("convolutions"), Target(), PassOptions(disabled=[name]))
    assert words in f"{raised.value.cause} {raised.value.fix}"


def test_a_pass_that_breaks_the_graph_is_named():
    def careless(graph):
        swapped = (replace(x, op=ops.Matmul()) if x.op == ops.Pointwise("relu") else x for x in graph.nodes)
        return replace(graph, nodes=tuple(swapped))

    with pytest.raises(InvalidGraphError, match="after the pass careless"):
        run_passes(stored_graph("convolutions"), None, passes=[Pass("careless", "lower", careless, "")])


@pytest.mark.parametrize("case", ["llama_decode_1", "convolutions", "stacked_lstm"])
def test_each_replan_gives_another_plan_and_is_not_offered_again(case):
    graph = stored_graph(case)
    plan = make_plan(graph, Target())
    offered = [choices for choices, _ in replans(plan) if choices.disabled]
    expected = {(name,) for name in plan.passes if BY_NAME[name].gain_without}
    assert offered and {choices.disabled for choices in offered} == expected
    for choices in offered:
        other = make_plan(graph, Target(), choices)
        assert other.graph != plan.graph and choices.disabled[0] not in other.passes


def test_the_switches_of_released_files_become_names():
    stored = {"merge_projections": True, "fuse_epilogues": False, "algebra": False, "fuse_norms": False}
    algebra = ["slice_pushdown", "concat_moments", "pool_first", "fold_affine", "cheaper_functions"]
    assert PassOptions.model_validate(stored) == PassOptions(
        disabled=["rmsnorm_gemm", *algebra], fuse_epilogues=False
    )


def test_the_manual_lists_the_passes_and_its_example_works():
    text = (Path(__file__).parents[2] / "docs" / "passes.md").read_text()
    rows = dict(re.findall(r"(?m)^\| `(\w+)`([^|]*)\|", text))
    assert list(rows) == list(BY_NAME)
    for name, marks in rows.items():
        each = BY_NAME[name]
        assert ("required" in marks, "replan" in marks) == (not each.optional, bool(each.gain_without))

    example = {}
    exec(re.search(r"(?s)```python\n(.*?)```", text)[1], example)
    builder = Builder()
    x = builder.add(ops.Input(0), [], (4,), DType.FLOAT32)
    graph = builder.finish([builder.pointwise("mul", builder.pointwise("sigmoid", x), x)])
    fused = run_passes(graph, None, passes=[Pass("silu", "canonical", example["fuse_silu"], "")]).graph
    assert [node.op for node in fused.nodes] == [ops.Input(0), ops.Pointwise("silu")]
