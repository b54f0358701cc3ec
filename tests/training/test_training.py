"""Real trainers and real rewards, on a model of a few thousand weights."""

import json
import os
import shutil
import socket
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import pytest
import torch
from typer.testing import CliRunner

from stitch.cli import app
from stitch.errors import UsageError
from stitch.rubrics.evidence import Evidence
from stitch.rubrics.reward import Reward
from stitch.rubrics.scoring import MEASURED, RACED, Score
from stitch.rubrics.strategies import spelling_in
from stitch.rubrics.tasks import Times
from stitch.training.evaluation import EvaluationResults, Sample, bootstrap, gain, wilson
from stitch.training.recipe import FOLDER, read_recipe
from tests.rubrics.examples import FUNCTION, RIGHT


def arguments(stage, folder, *flags):
    return [
        "train",
        stage,
        str(folder),
        "--recipe",
        str(folder / "recipe.yaml"),
        "--device",
        "cpu",
        *map(str, flags),
    ]


def train(stage, folder, *flags):
    result = CliRunner().invoke(app, arguments(stage, folder, *flags, "--json"))
    return result.exit_code, json.loads(result.stdout)


def chances(folder):
    """Of the right reply, and of the wrong one."""
    from transformers import AutoModelForCausalLM

    with torch.no_grad():
        logits = AutoModelForCausalLM.from_pretrained(folder)(torch.tensor([[1]])).logits
    return logits[0, -1].softmax(0)[2:].tolist()


def test_grpo_moves_toward_the_better_reply(tiny, monkeypatch):
    def scripted(reward, tasks, completions):
        rewards = [float(completion[-1]["content"] == RIGHT) for completion in completions]
        evidence = Evidence(outcome="right")
        return [Score(reward=x, parts={"correct": x}, feedback="", evidence=evidence) for x in rewards]

    monkeypatch.setattr(Reward, "__call__", scripted)
    monkeypatch.setattr(Reward, "warm_up", lambda *_: None)
    status, report = train("grpo", tiny, "-o", tiny / "run")
    assert status == 0, report
    assert [line["correct"] for line in report["log"]] == [line["reward"] for line in report["log"]]
    (right, wrong), (right_before, wrong_before) = chances(tiny / "run/model"), chances(tiny / "start")
    assert right > right_before * 1.1 and wrong < wrong_before


@pytest.mark.slow
def test_grpo_survives_a_kill_and_moves_toward_the_better_reply(tiny):
    out = tiny / "run"
    command = [sys.executable, "-m", "stitch", *arguments("grpo", tiny, "-o", out, "--set", "grpo.steps=999")]
    with subprocess.Popen(command, cwd=Path(__file__).parents[2]) as process:
        while not (out / "checkpoint-2/log.jsonl").exists() and process.poll() is None:
            time.sleep(0.005)
        process.kill()
    before = [json.loads(line) for line in (out / "log.jsonl").read_text().splitlines()]
    assert train("grpo", tiny, "-o", out)[0] == 2

    status, report = train("grpo", tiny, "-o", out, "--resume")
    assert status == 0, report
    log = report["log"]
    assert [line["step"] for line in log] == [1, 2, 3, 4, 5] and log[:2] == before[:2]
    assert {"reward", "hack", "operator coverage", "stand-in speedup"} <= log[0].keys()
    (right, wrong), (right_before, wrong_before) = chances(out / "model"), chances(tiny / "start")
    assert right > right_before * 1.1 and wrong < wrong_before
    assert (out / "plot.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_grpo_runs_in_two_processes_as_under_accelerate(tiny):
    """On a CPU, through gloo on loopback. Each process judges its own group."""
    times = Times(gpu="Made-up GPU", us={spelling_in(RIGHT): 1, "plain": 8})
    task = FUNCTION.model_copy(update={"form": "strategy", "current": "plain", "table": times})
    (tiny / "train.jsonl").write_text(f"{task.to_json()}\n" * 2)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    group = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "WORLD_SIZE": "2", "GLOO_SOCKET_IFNAME": "lo"}
    flags = arguments("grpo", tiny, "-o", tiny / "run", "--set", "grpo.prompts=2")
    with ExitStack() as stack:
        ranks = []
        for rank in "01":
            environment = os.environ | group | {"RANK": rank, "LOCAL_RANK": rank}
            ranks.append(
                stack.enter_context(
                    subprocess.Popen([sys.executable, "-m", "stitch", *flags], env=environment)
                )
            )
            stack.callback(ranks[-1].kill)
        assert [process.wait(500) for process in ranks] == [0, 0]
    assert len((tiny / "run/log.jsonl").read_text().splitlines()) == 5
    assert chances(tiny / "run/model")[0] > 1.1 * chances(tiny / "start")[0]
    assert "strategies: true" in (tiny / "run/llm.yaml").read_text()


def test_a_resumed_sft_ends_with_the_weights_of_an_unbroken_one(tiny):
    assert train("sft", tiny, "-o", tiny / "whole")[0] == 0
    assert train("sft", tiny, "-o", tiny / "broken", "--set", "sft.steps=2")[0] == 0
    halfway = chances(tiny / "broken/model")
    (tiny / "broken/checkpoint-3").mkdir()  # As a kill in the middle of saving leaves it.
    status, report = train("sft", tiny, "-o", tiny / "broken", "--resume", "--seed", 1)
    assert status == 2 and "seed" in report["error"]["cause"]
    mine = [tiny / "broken" / name for name in ("model/card.md", "model/generation_config.json", "llm.yaml")]
    for path in mine:
        path.write_text('{"max_length": 77}')
    for _ in ("goes on", "has nothing left to do"):
        assert train("sft", tiny, "-o", tiny / "broken", "--resume")[0] == 0
        assert chances(tiny / "broken/model") == pytest.approx(chances(tiny / "whole/model"), abs=1e-6)
    assert chances(tiny / "whole/model")[0] > halfway[0] > chances(tiny / "start")[0]
    assert all("77" in path.read_text() for path in mine)


def test_no_command_writes_over_a_model_or_another_file(tiny):
    assert train("sft", tiny, "-o", tiny / "run", "--set", "sft.steps=1")[0] == 0
    shutil.rmtree(tiny / "run/checkpoint-1")
    assert "holds a trained model" in train("sft", tiny, "-o", tiny / "run")[1]["error"]["cause"]
    (tiny / "run/recipe.json").write_text('{"flour": 500}')
    assert "holds other files" in train("sft", tiny, "-o", tiny / "run")[1]["error"]["cause"]
    assert "not a file of results" in train("eval", tiny, "-o", tiny / "test.jsonl")[1]["error"]["cause"]


def test_an_abstention_stays_out_of_its_group_and_idle_rows_change_no_gradient(tiny, monkeypatch):
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    from stitch.training.grpo import RowSkippingTrainer, without_redundant_rows
    from stitch.training.policy import load_policy

    def scripted(completions, **_):
        return [None, 4.0, 4.0, 4.0, 1.0, 1.0, 1.0, 2.5]

    model, tokenizer = load_policy(read_recipe(tiny / "recipe.yaml"))
    config = GRPOConfig(
        str(tiny / "run"),
        use_cpu=True,
        bf16=False,
        max_completion_length=1,
        scale_rewards="none",
        report_to="none",
    )
    rows = [{"prompt": "task"}] * 8
    trainer = RowSkippingTrainer(model, scripted, config, Dataset.from_list(rows), processing_class=tokenizer)
    trainer.current_gradient_accumulation_steps = 1
    model.train()
    inputs = trainer._generate_and_score_completions(rows)
    assert inputs["advantages"].tolist() == [0, 1.5, 1.5, 1.5, -1.5, -1.5, -1.5, 0]
    assert len(without_redundant_rows(inputs)["advantages"]) < 6
    (thrifty,) = torch.autograd.grad(trainer.compute_loss(model, inputs), model.lm_head.weight)
    monkeypatch.delattr(RowSkippingTrainer, "_get_per_token_logps_and_entropies")
    (plain,) = torch.autograd.grad(GRPOTrainer.compute_loss(trainer, model, inputs), model.lm_head.weight)
    assert plain.abs().max() > 1e-3 and torch.allclose(thrifty, plain, atol=1e-6)


@pytest.mark.slow
def test_eval_shows_what_sft_gained(tiny):
    many = ("--set", "eval.samples=64")
    assert train("sft", tiny, "-o", tiny / "run", "--set", "sft.steps=20")[0] == 0
    _, before = train("eval", tiny, *many, "-o", tiny / "before.json")
    _, after = train("eval", tiny, *many, "--model", tiny / "run", "--against", tiny / "before.json")
    rewards = [results["estimates"]["reward"]["mean"] for results in (before, after)]
    assert after["gain"]["mean"] == pytest.approx(rewards[1] - rewards[0]) and rewards[1] > rewards[0]
    assert "stand-in" in after["speed"][0]


def test_a_gain_is_paired_by_task_and_skips_abstentions():
    def results(speed=(), **rewards):
        samples = [
            Sample(task=task, reply="", reward=x, parts={}, feedback="") for task, x in rewards.items()
        ]
        return EvaluationResults.model_construct(samples=samples, speed=speed)

    found = gain(results(a=3, b=2, c=None, d=50), results(a=2, b=1, c=9))
    assert (found.mean, found.interval) == (1, (1, 1))
    with pytest.raises(UsageError, match="another way"):
        gain(results([RACED], a=0.3), results([MEASURED], a=1.6))


def test_intervals():
    assert wilson([1] * 50 + [0] * 50).interval == pytest.approx((0.4038, 0.5962), abs=1e-4)
    assert wilson([0] * 100).interval == pytest.approx((0, 0.037), abs=1e-3)
    assert bootstrap([1] * 50 + [0] * 50).interval == pytest.approx((0.4, 0.6), abs=0.011)


@pytest.mark.parametrize(
    ("assignment", "words"),
    [
        ("grpo.rolouts=4", "grpo.rolouts.*\nDid you mean rollouts"),
        ("grpo.rollouts=1", "grpo.rollouts"),
        ("sft.learning_rate=fast", "sft.learning_rate"),
        ("data.form=kernel", "data.form"),
        ("data.fallback_share=0.5", "fallback_share needs"),
        ("grpo.vllm_server=http://127.0.0.1:1", "vllm_server needs"),
        ("data.form=strategy", "needs a table"),
        ("lora", "not an assignment"),
    ],
)
def test_a_bad_recipe_names_its_field(assignment, words):
    with pytest.raises(UsageError, match=words):
        read_recipe("cpu", [assignment])


@pytest.mark.parametrize("path", sorted(FOLDER.glob("*.yaml")), ids=lambda path: path.stem)
def test_a_recipe_reads_the_same_with_a_bom_and_crlf(path, tmp_path):
    (tmp_path / "windows.yaml").write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert read_recipe(tmp_path / "windows.yaml") == read_recipe(path.stem)
