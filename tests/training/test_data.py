import json
import shutil
from pathlib import Path

import pytest
from typer.testing import CliRunner

import stitch
from stitch.cli import app
from stitch.rubrics.tasks import read_tasks
from stitch.training.data import split, write_keeping
from tests.agents.llm.conftest import ROLE_BY_OPENING
from tests.rubrics.examples import FUNCTION, PROGRAM, RIGHT, WRONG

SMALL = Path(__file__).parents[1] / "agents/small_program.py"


def run(*arguments):
    result = CliRunner().invoke(app, [*map(str, arguments), "--device", "cpu"])
    assert result.exit_code == 0, result.output
    return result


def data(out, *flags):
    run("train", "data", "-o", out, "--set", "workers=1", *flags)
    return [[] if not (out / x).read_text() else read_tasks(out / x) for x in ("train.jsonl", "test.jsonl")]


def test_a_data_set_that_is_written_again_keeps_the_earlier_files(tmp_path):
    said = []
    for content in (b"curated", b"new", b"new", b"newer"):
        write_keeping(tmp_path / "train.jsonl", content, said.append)
    found = {path.name: path.read_text() for path in tmp_path.iterdir()}
    assert (
        found == {"train-1.jsonl": "curated", "train-2.jsonl": "new", "train.jsonl": "newer"}
        and len(said) == 2
    )


def test_a_programs_tasks_stay_in_one_file_whatever_its_comments():
    tasks = [
        FUNCTION.model_copy(update={"id": f"{number} {twin}", "program": f"x = {number}  # {twin}"})
        for number in range(8)
        for twin in range(4)
    ]
    train, test = ({task.id[0] for task in part} for part in split(tasks, held_out=0.25, seed=0))
    assert (len(train), len(test)) == (6, 2) and not train & test


def test_data_is_seeded_portable_split_by_program_and_without_duplicates(tmp_path):
    folder = tmp_path / "programs"
    folder.mkdir()
    (folder / "factor.py").write_text("FACTOR = 1.1\n")
    (folder / "a.py").write_text("from factor import FACTOR\n" + PROGRAM.replace("1.1", "FACTOR"))
    (folder / "b.py").write_bytes(b"\xef\xbb\xbf" + PROGRAM.replace("\n", "\r\n").encode())
    flags = (
        "--programs",
        folder,
        "--random",
        3,
        "--set",
        "data.feedback_share=0",
        "--set",
        "data.held_out=0.5",
    )
    train, test = data(tmp_path / "one", *flags)
    assert [train, test] == data(tmp_path / "two", *flags)
    assert len(train) == len(test) == 2 and not {x.program for x in train} & {x.program for x in test}
    (ours,) = (task for task in train + test if task.completion == RIGHT)
    assert ours.prompt[1]["content"] == "f(x, y) = tanh(x * 1.1) + y" and ours.helpers == {
        "factor.py": "FACTOR = 1.1\n"
    }
    assert str(tmp_path) not in ours.to_json()


@pytest.mark.slow
@pytest.mark.parametrize("form", ["function", "file", "forward", "module"])
def test_each_form_has_both_skills_and_its_answers_earn_a_reward(form, tmp_path):
    (tmp_path / "programs").mkdir()
    shutil.copy(SMALL, tmp_path / "programs")
    (tmp_path / "quick.yaml").write_text("sanitize: false")
    shares = (
        "--set",
        "data.feedback_share=1",
        "--set",
        "data.held_out=0",
        "--set",
        f"rubric={tmp_path}/quick.yaml",
    )
    count = 2 if form in ("function", "forward") else 0
    tasks, _ = data(
        tmp_path / "data", "--form", form, "--programs", tmp_path / "programs", "--random", count, *shares
    )
    shutil.rmtree(tmp_path / "programs")
    assert {task.skill for task in tasks} == {"task to code", "feedback to code"}
    assert all("inding: " in task.prompt[1]["content"] for task in tasks if task.skill == "feedback to code")
    answered = [task for task in tasks if task.completion]
    assert bool(answered) == (form != "module")
    with stitch.Reward(tmp_path / "quick.yaml", "cpu", workers=1) as reward:
        scores = reward(answered, [task.completion for task in answered])
    least = 0.2 if form == "file" else 1  # Without a GPU, a file shows no gain.
    assert all(score.reward > least for score in scores), [score.feedback for score in scores]


@pytest.mark.slow
def test_a_compact_build_sends_the_data_sets_prompt_and_its_exchanges_become_tasks(
    server, tmp_path, monkeypatch
):
    monkeypatch.setitem(ROLE_BY_OPENING, "Write the body", "coder")
    server.script["coder"] = [WRONG, RIGHT]
    (tmp_path / "model.py").write_text(PROGRAM)
    (tmp_path / "llm.yaml").write_text("planner: built-in\nverifier: built-in\ncoder: {compact: true}")
    llm = ("--llm", "scripted", "--base-url", server.url, "--llm-config", tmp_path / "llm.yaml")
    run("build", tmp_path / "model.py", "-o", tmp_path / ".build", *llm)
    rounds = json.loads((tmp_path / ".build/report.json").read_text())["rounds"]
    assert [bool(round_["measurements"][0]["failure"]) for round_ in rounds[1:]] == [True, False]

    everything = ("--set", "data.held_out=0", "--set", "data.feedback_share=0")
    (made,), _ = data(tmp_path / "made", "--programs", tmp_path, *everything)
    saved, _ = data(tmp_path / "saved", "--builds", tmp_path / ".build", *everything)
    repair, first = sorted(saved, key=lambda task: task.skill)
    assert (first.prompt, first.completion) == (made.prompt, None)
    assert (repair.completion, repair.label) == (RIGHT, "model-labelled") and WRONG in repair.prompt[1][
        "content"
    ]
