"""From a table of times to a data set, and from a model that names strategies to a build."""

import itertools
import json

import pytest
from typer.testing import CliRunner

from stitch.cli import app
from stitch.errors import HarnessError
from stitch.rubrics.strategies import INSTRUCTION
from stitch.rubrics.tasks import Task
from stitch.runtime.extension import Extension
from stitch.training import table
from stitch.training.data import family_of
from stitch.training.table import MeasuredProgram, Row, Table
from tests.agents.llm.conftest import ROLE_BY_OPENING
from tests.rubrics.examples import PROGRAM
from tests.training.test_data import data, run

NORM = """\
import torch

family = "norms"


class Model(torch.nn.LayerNorm):
    def __init__(self):
        super().__init__(64)


def get_inputs():
    return [torch.randn(8, 64)]


def get_dynamic_shapes():
    return ({0: torch.export.Dim("rows", min=4, max=16)},)
"""


def made_up_table(path):
    """Two programs in each of two families, with times that no GPU measured."""

    def program(family, rows):
        us = {"loops": 30.0, "loops 4": 10.0, "loops 2": 20.0}
        problem = f"loops along rows {rows} 1 float32"
        row = Row(
            step="add", problem=problem, floor_us=5, bound="memory", plain="loops", planned="loops 2", us=us
        )
        return MeasuredProgram(program=f"{PROGRAM}\nfamily = {family!r}\nrows = {rows}\n", rows=[row])

    programs = {str(rows): program(family, rows) for rows, family in enumerate("aabb")}
    path.write_text(Table(gpu="Made-up GPU", arch="sm_90", kernels="old", programs=programs).to_yaml())
    return "--table", path


@pytest.mark.parametrize(
    ("setting", "answer"),
    [("answer=plain", "loops"), ("answer=planned", "loops 2"), ("answer=sampled", "loops 4")],
)
def test_a_table_gives_both_skills_split_by_family(tmp_path, setting, answer):
    settings = [
        x for field in (setting, "feedback_share=1", "held_out=0.5") for x in ("--set", f"data.{field}")
    ]
    train, test = data(
        tmp_path, "--form", "strategy", *made_up_table(tmp_path / "times.yaml"), *settings, "--verl"
    )
    assert sorted("".join(family_of(task.program) for task in part) for part in (train, test)) == [
        "aaaa",
        "bbbb",
    ]
    assert {task.completion for task in train} == {answer}
    for task in train:
        assert (task.current_us, task.floor_us) == (task.table.us[task.current], 5)
        assert ("floor 5, bound by memory" in task.prompt[1]["content"]) == (task.skill == "feedback to code")
    rows = map(json.loads, (tmp_path / "train.verl.json").read_text().splitlines())
    assert [Task.of(row["reward_model"]["ground_truth"]) for row in rows] == train


def test_a_stale_table_and_an_unknown_family_are_named(tmp_path):
    flags = ["train", "data", "-o", tmp_path, "--form", "strategy", *made_up_table(tmp_path / "times.yaml")]
    assert "another version of the kernels" in run(*flags).output
    result = CliRunner().invoke(app, [*map(str, flags), "--set", "data.held_out_families=[c]"])
    assert result.exit_code == 2 and "No program has the family c" in result.output


@pytest.mark.slow
def test_measuring_runs_through_the_shim_and_its_rows_give_files_with_profiles(tmp_path, monkeypatch):
    """A CPU's times stand for nothing. This shows that the code which a GPU needs holds together."""
    monkeypatch.setattr(table, "LEAST_FLOOR_US", 0)
    rows = table.measure_program({"task": {"program": NORM}, "device": "cpu"})
    assert [row["sizes"] for row in rows] == [{}, {"rows": 4}, {"rows": 16}]
    assert all(len(row["us"]) > 3 and row["plain"] == "loops" != row["planned"] for row in rows)
    programs = {"norm": MeasuredProgram(program=NORM, rows=rows)}
    (tmp_path / "times.yaml").write_text(Table(gpu="", arch="sm_90", kernels="", programs=programs).to_yaml())
    everything = ("--set", "data.feedback_share=1", "--set", "data.held_out=0")
    tasks, _ = data(tmp_path, "--form", "file", "--table", tmp_path / "times.yaml", *everything)
    assert {task.current_us for task in tasks} == {rows[0]["us"]["loops"]}
    assert sum("The current code takes" in task.prompt[1]["content"] for task in tasks) == 1

    scales, right = itertools.count(1), Extension.run
    monkeypatch.setattr(Extension, "run", lambda *arguments: [x * next(scales) for x in right(*arguments)])
    with pytest.raises(HarnessError, match="result changes"):
        table.measure_program({"task": {"program": NORM}, "device": "cpu"})


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_build_verifies_the_strategy_that_a_model_names_and_races_it_on_a_gpu(
    server, tmp_path, monkeypatch, device
):
    monkeypatch.setitem(ROLE_BY_OPENING, INSTRUCTION, "coder")
    server.script["coder"] = ["loops"]
    (tmp_path / "model.py").write_text(PROGRAM)
    (tmp_path / "llm.yaml").write_text("planner: built-in\nverifier: built-in\ncoder: {strategies: true}")
    llm = ("--llm", "scripted", "--base-url", server.url, "--llm-config", tmp_path / "llm.yaml")
    flags = ("build", tmp_path / "model.py", "-o", tmp_path / "build", *llm, "--device", device, "--no-peers")
    result = CliRunner().invoke(app, list(map(str, flags)))
    assert result.exit_code == 0, result.output
    (prompt,) = server.prompts("coder")
    assert prompt.startswith("loops along rows 512 1 float32: mul, tanh, add\nNow: loops ")
    rounds = json.loads((tmp_path / "build/report.json").read_text())["rounds"]
    (named,) = (x for round_ in rounds for x in round_["measurements"] if x["author"] == "scripted")
    assert named["strategy"].startswith("loops(vector_width=1") and not named["failure"]
    assert bool(named["us"]) == (device == "cuda")


def test_the_built_in_table_has_real_steps_of_each_kind_and_none_beats_its_floor_by_much():
    built_in = table.read_table("h100")
    rows = [row for program in built_in.programs.values() for row in program.rows]
    assert {row.problem.split()[0] for row in rows} == {"matmul", "attention", "convolution", "loops"}
    assert all(min(row.us.values()) > 0.8 * row.floor_us for row in rows)
    for name, measured in built_in.programs.items():
        assert measured.program == (table.FOLDER.with_name("programs") / f"{name}.py").read_text()
