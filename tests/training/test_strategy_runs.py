"""From a table of times to a data set, and from a model that names strategies to a build."""

import itertools
import json

import pytest
from typer.testing import CliRunner

from stitch.cli import app
from stitch.errors import HarnessError, UsageError
from stitch.rubrics.outline import INSTRUCTION, Outline
from stitch.rubrics.tasks import Task
from stitch.runtime.extension import Extension
from stitch.training import measuring, table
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


def made_up_table(path, sizes=(1, 2, 3, 4)):
    """Two programs in each of two families, with times that no GPU measured."""

    def program(family, rows):
        us = {"loops": 30.0, "loops 4": 10.0, "loops 2": 20.0}
        outline = Outline(kind="loops along rows", sizes={"rows": rows, "cols": 1}, types="float32", sms=132)
        row = Row(
            step="add", outline=outline, floor_us=5, bound="memory", plain="loops", planned="loops 2", us=us
        )
        text = f"{PROGRAM}\nfamily = {family!r}\nrows = {rows}\n"
        return MeasuredProgram(program=text, rows=[row])

    programs = {f"{x}{rows}": program(x, rows) for x, rows in zip("aabb", sizes, strict=True)}
    path.write_text(Table(gpu="Made-up GPU", arch="sm_90", programs=programs).to_yaml())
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
        assert (" us" in task.prompt[1]["content"]) == (task.skill == "feedback to code")
        assert (task.current_us, task.floor_us) == (task.table.us[task.current], 5)
        assert ("times its floor, bound by memory" in task.prompt[1]["content"]) == (
            task.skill == "feedback to code"
        )
    rows = map(json.loads, (tmp_path / "train.verl.json").read_text().splitlines())
    assert [Task.of(row["reward_model"]["ground_truth"]) for row in rows] == train


def test_a_step_that_a_held_out_family_has_too_is_not_trained_on(tmp_path):
    flags = (
        *made_up_table(tmp_path / "times.yaml", sizes=(1, 2, 2, 3)),
        "--set",
        "data.held_out_families=[b]",
    )
    parts = data(tmp_path, "--form", "strategy", *flags, "--set", "data.starts=3")
    assert [{task.prompt[1]["content"][:7] for task in part} for part in parts] == [
        {"Step: 1"},
        {"Step: 2", "Step: 3"},
    ]


def test_a_task_that_lists_fewer_options_pays_and_teaches_only_those(tmp_path):
    settings = ("starts=30", "listed_share=0.3", "answer=sampled", "held_out=0")
    flags = (x for field in settings for x in ("--set", f"data.{field}"))
    tasks, _ = data(tmp_path, "--form", "strategy", *made_up_table(tmp_path / "times.yaml"), *flags)
    assert {len(task.table.us) for task in tasks} == {2, 3}
    for task in tasks:
        assert f"\nOptions: {', '.join(sorted(task.table.us))}\n" in task.prompt[1]["content"]
        assert task.completion == min(task.table.us, key=task.table.us.get)


def test_an_unknown_family_is_refused(tmp_path):
    flags = ["train", "data", "-o", tmp_path, "--form", "strategy", *made_up_table(tmp_path / "times.yaml")]
    result = CliRunner().invoke(app, [*map(str, flags), "--set", "data.held_out_families=[c]"])
    assert result.exit_code == 2 and "No program has the family c" in result.output


def test_a_program_that_is_also_quantized_is_measured_twice(tmp_path):
    (tmp_path / "norm.py").write_text(f"{NORM}also_quantized = 'fp8'\n")
    found = measuring.programs_in([tmp_path], {"tf32": True}, ["*_fp8", "norm"])
    assert [(name, x.options) for name, x in found.items()] == [
        ("norm_fp8", {"tf32": True, "quantize": "fp8"}),
        ("norm", {"tf32": True}),
    ]
    assert list(measuring.programs_in([tmp_path], {"quantize": "int4"}, [])) == ["norm"]
    (tmp_path / "norm_fp8.py").write_text(NORM)
    with pytest.raises(UsageError, match="Two programs have the name norm_fp8"):
        measuring.programs_in([tmp_path], {}, [])


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("import torch", "import (", "is not Python"),
        ("floor_us: 5.0", "floor_us: 0", "floor_us: Input should be greater than 0"),
        ("{rows: 1,", "{M: 1,", "has M and no N"),
        ("loops 4:", "Loops-4:", "no reply can name `Loops-4`"),
    ],
)
def test_a_table_with_a_slip_is_refused_by_its_place(tmp_path, old, new, words):
    _, path = made_up_table(tmp_path / "times.yaml")
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(UsageError, match=f"programs.a1.*{words}"):
        table.read_table(path)


def test_two_tables_in_one_file_are_refused(tmp_path):
    _, path = made_up_table(tmp_path / "times.yaml")
    path.write_text(2 * path.read_text())
    with pytest.raises(UsageError, match="set twice"):
        table.read_table(path)


def test_a_model_from_scratch_learns_from_grpo_alone_which_option_is_fast(tmp_path):
    settings = {"data.held_out_families": "[b]", "sft.steps": 15, "sft.batch": 8, "sft.micro_batch": 8}
    settings |= {"grpo.steps": 12, "grpo.prompts": 2, "grpo.micro_batch": 16, "grpo.learning_rate": 0.003}
    recipe = [
        "--recipe",
        "strategy",
        *(x for name, to in settings.items() for x in ("--set", f"{name}={to}")),
    ]
    _, test = data(tmp_path, *recipe, *made_up_table(tmp_path / "times.yaml"), "--set", "data.starts=40")
    refused = CliRunner().invoke(app, ["train", "grpo", str(tmp_path), "-o", str(tmp_path / "no"), *recipe])
    assert refused.exit_code == 2 and "Only SFT can start" in refused.output
    run("train", "sft", tmp_path, "-o", tmp_path / "sft", *recipe)
    run("train", "grpo", tmp_path, "-o", tmp_path / "grpo", "--model", tmp_path / "sft", *recipe)
    run("train", "eval", tmp_path, "-o", tmp_path / "eval.json", "--model", tmp_path / "grpo", *recipe)
    replies = [x["reply"] for x in json.loads((tmp_path / "eval.json").read_text())["samples"]]
    assert max(replies, key=replies.count) == "loops 4"
    assert "strategies: true" in (tmp_path / "grpo/llm.yaml").read_text()
    assert all(reply in task.table.us for reply, task in zip(replies, test, strict=True))
    assert any("loops 4" not in task.table.us for task in test)
    assert json.loads((tmp_path / "grpo/model/generation_config.json").read_text())["repetition_penalty"] < 1


@pytest.mark.slow
def test_measuring_runs_through_the_shim_and_its_rows_give_files_with_profiles(tmp_path, monkeypatch):
    """A CPU's times stand for nothing. This shows that the code which a GPU needs holds together."""
    monkeypatch.setattr(measuring, "LEAST_FLOOR_US", 0)
    monkeypatch.setattr(measuring, "SCALES", (1, 0.25, 0.5, 2))
    job = {"task": {"program": NORM}, "device": "cpu"}
    measured = measuring.measure_program(job)
    rows = measured["rows"]
    assert [row["sizes"] for row in rows] == [{}, {"rows": 4}, {"rows": 16}]
    assert all(len(row["us"]) > 3 and row["plain"] == "loops" != row["planned"] for row in rows)
    assert measuring.measure_program(job | {"earlier": measured}) == measured
    other = {"task": {"program": NORM.replace("(64)", "(64, 0.1)")}, "earlier": measured}
    assert measuring.measure_program(job | other)["rows"] != rows
    drawn = measuring.cases_of(Task(program=f"{NORM}drawn_sizes = 3\n"))[1]
    assert len({case.sizes.get("rows", 8) for case in drawn} & set(range(4, 9))) == 4
    programs = {"norm": MeasuredProgram(program=NORM, rows=rows)}
    (tmp_path / "times.yaml").write_text(Table(gpu="", arch="sm_90", programs=programs).to_yaml())
    everything = ("--set", "data.feedback_share=1", "--set", "data.held_out=0")
    tasks, _ = data(tmp_path, "--form", "file", "--table", tmp_path / "times.yaml", *everything)
    assert {task.current_us for task in tasks} == {rows[0]["us"]["loops"]}
    assert sum("The current code takes" in task.prompt[1]["content"] for task in tasks) == 1

    scales, right = itertools.count(1), Extension.run
    monkeypatch.setattr(Extension, "run", lambda *arguments: [x * next(scales) for x in right(*arguments)])
    with pytest.raises(HarnessError, match="result changes"):
        measuring.measure_program(job)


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
    assert (
        prompt.startswith("Step: 512 x 1, loops along rows, float32") and "\nOptions: loops, loops " in prompt
    )
    rounds = json.loads((tmp_path / "build/report.json").read_text())["rounds"]
    (named,) = (x for round_ in rounds for x in round_["measurements"] if x["author"] == "scripted")
    assert named["strategy"].startswith("loops(vector_width=1") and not named["failure"]
    assert bool(named["us"]) == (device == "cuda")


def test_the_built_in_table_has_real_steps_of_each_kind_and_none_beats_its_floor_by_much():
    built_in = table.read_table("h100")
    rows = [row for program in built_in.programs.values() for row in program.rows]
    assert {row.outline.kind.split()[0] for row in rows} == {
        "matmul",
        "attention",
        "causal",
        "convolution",
        "loops",
    }
    assert {row.outline.types for row in rows} >= {"bfloat16", "float8_e4m3fn", "bfloat16 by 4 bits"}
    assert any(row.outline.sizes.get("queries") == 1 for row in rows)
    assert all(min(row.us.values()) > 0.8 * row.floor_us for row in rows)
    programs = measuring.programs_in([measuring.PROGRAMS], {}, [])
    for name, measured in built_in.programs.items():
        assert (measured.program, measured.options) == (programs[name].program, programs[name].options)
