"""The form `strategy`, and the reward in verl's form. The table's times here are made up."""

import json
import math
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import numpy as np
import pytest
import torch

import stitch
from stitch.errors import OUT_OF_MEMORY_FIX, HarnessError, UsageError
from stitch.rubrics import verl
from stitch.rubrics.evaluation import jobs
from stitch.rubrics.evaluation.loading import load
from stitch.rubrics.evaluation.settings import EvaluationSettings
from stitch.rubrics.evidence import Evidence
from stitch.rubrics.outline import Outline
from stitch.rubrics.scoring import Score
from stitch.rubrics.strategies import menu, options
from stitch.rubrics.tasks import Task, Times

PROGRAM = """\
import torch


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(512, 1024, dtype=torch.bfloat16)

    def forward(self, x):
        return self.linear(x).relu()


def get_inputs():
    return [torch.randn(512, 512, dtype=torch.bfloat16)]


def get_dynamic_shapes():
    return {"x": {0: torch.export.Dim("rows", min=256, max=1024)}}
"""
FAST, SLOW = "persistent 128 128", "cluster_split_k 64 64"
TIMES = Times(gpu="Made-up GPU", us={"cublaslt": 20.4, FAST: 10, SLOW: 41.616})
TASK = Task(form="strategy", program=PROGRAM, step="linear", current="cublaslt", table=TIMES)
DOUBLED = 0.3 + 1.5 * math.log(2)


def test_a_table_stands_in_and_says_so():
    replies = [
        FAST,
        f"<think>no</think>Try:\n```text\n{FAST.upper()}.\n```",
        "cublaslt",
        SLOW,
        "persistent 9",
        "",
    ]
    with stitch.Reward(device="cpu") as reward:
        fast, wrapped, echo, slow, unknown, empty = reward([TASK.to_json()] * 6, replies)
    assert fast.reward == wrapped.reward == pytest.approx(DOUBLED) and not fast.timed
    assert "stand-in" in fast.speed and "table measured on Made-up GPU" in fast.feedback
    assert 0.3 >= echo.reward > slow.reward == pytest.approx(0.15) and unknown.reward == empty.reward == 0
    assert "none of the step's strategies" in unknown.feedback


def test_a_step_is_described_at_the_tasks_sizes_and_each_option_has_its_own_spelling():
    loaded = load(TASK.model_copy(update={"sizes": {"rows": 256}}), torch.device("cpu"))
    assert str(Outline.of(loaded.plan, loaded.step)) == "matmul 256 1024 512 bfloat16: add, relu"
    known = options(loaded.plan, loaded.step)
    assert next(iter(known)) == "cublaslt" and loaded.step.strategy in known.values()
    assert (known[FAST].tile_m, known[FAST].stages) == (128, 6) and len(set(known.values())) == len(
        known
    ) > 10
    with pytest.raises(UsageError, match="rows that can be 9"):
        _ = load(TASK.model_copy(update={"sizes": {"rows": 9}}), torch.device("cpu")).plan


def test_the_menu_is_in_an_order_that_owes_nothing_to_the_estimates():
    loaded = load(TASK, torch.device("cpu"))
    plain, *others = listed = menu(loaded.plan, loaded.step)
    assert plain == "cublaslt" and others == sorted(others)
    assert listed[SLOW].stages > listed[f"{SLOW} stages 4"].stages == 4


@pytest.mark.parametrize(
    ("rows", "filling"),
    [(132 * 128, "100%"), (133 * 128, "50%"), (131 * 128 + 64, "100%"), (33 * 128 - 64, "20%")],
)
def test_an_outline_says_how_well_a_tile_fills_its_waves(rows, filling):
    facts = Outline(kind="matmul", sizes={"M": rows, "N": 128, "K": 700}, types="bfloat16", sms=132).facts()
    assert {f"128x128 fills {filling}", "K near 768"} <= set(facts)


@pytest.mark.parametrize("width", [384, 4096])
def test_norms_of_different_widths_share_options(width):
    norm = PROGRAM.replace("Linear(512, 1024", f"LayerNorm({width}").replace("512, 512", f"512, {width}")
    plan = load(TASK.model_copy(update={"program": norm}), torch.device("cpu")).plan
    assert {"loops 8 32 128", "loops 8 64 128"} <= options(plan, plan.steps[0]).keys()


@pytest.mark.slow
@pytest.mark.parametrize(("recipe", "words"), [("fp8", "float8_e4m3fn"), ("int4", "bfloat16 by 4 bits")])
def test_a_narrow_step_says_how_narrow(recipe, words):
    plan = load(TASK.model_copy(update={"options": {"quantize": recipe}}), torch.device("cpu")).plan
    assert str(Outline.of(plan, plan.steps[-1])).startswith(f"matmul 512 1024 512 {words}:")
    assert len(options(plan, plan.steps[-1])) > 3


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_strategy_is_raced_against_the_shown_one(device):
    """The reward never times on a CPU. There, this shows that the code which a GPU needs holds together."""
    settings = EvaluationSettings(device=device, seed=1, timeout=60, timed=True, sanitize=False)
    task = TASK.model_copy(
        update={"program": PROGRAM.replace("512, 1024", "64, 128").replace("512, 512", "256, 64")}
    )
    choice = list(options((loaded := load(task, torch.device("cpu"))).plan, loaded.step))[-1]
    task = task.model_copy(update={"table": None})
    evidence = jobs.examine(
        jobs.EvaluationOrder(task=task, settings=settings, code=choice).model_dump(mode="json")
    )
    assert evidence["outcome"] == "right" and evidence["speedup"]["interval"][0] > 0, evidence


def test_a_listed_strategy_that_is_gone_abstains_and_an_invented_one_does_not():
    settings = EvaluationSettings(device="cpu", seed=1, timeout=60, timed=True, sanitize=False)
    task = TASK.model_copy(update={"table": Times(gpu="", us=TIMES.us | {"retired 64": 1})})
    orders = (jobs.EvaluationOrder(task=task, settings=settings, code=x) for x in ("retired 64", "new 64"))
    gone, invented = (jobs.examine(order.model_dump(mode="json")) for order in orders)
    assert gone["outcome"] == "abstained" and "no longer offers" in str(gone)
    assert invented["outcome"] == "wrong"


@pytest.mark.parametrize(("failures", "outcome"), [(2, "right"), (9, "abstained")])
def test_a_candidate_that_finds_the_gpu_full_is_tried_again(monkeypatch, failures, outcome):
    full = [HarnessError("The GPU ran out of memory.", OUT_OF_MEMORY_FIX)] * failures
    monkeypatch.setattr(jobs, "_examine", Mock(side_effect=[*full, Evidence(outcome="right")]))
    monkeypatch.setattr(jobs, "_WAITS_FOR_MEMORY", (0, 0))
    settings = EvaluationSettings(device="cpu", seed=1, timeout=60, timed=True, sanitize=False)
    order = jobs.EvaluationOrder(task=TASK, settings=settings, code=FAST)
    assert jobs.examine(order.model_dump(mode="json"))["outcome"] == outcome


def test_verls_managers_get_a_score_and_the_same_numbers_for_every_reply():
    """The calls are those of verl 0.8's `naive` and `batch` managers, on a row that went through JSON."""
    row = json.loads(json.dumps(verl.verl_row(TASK, 0)))
    truth, replies = row["reward_model"]["ground_truth"], [FAST, "Sorry!", "", "cublaslt"] * 8

    def one(reply):
        added = {"reward_router_address": "unused", "reward_model_tokenizer": None, "device": "cpu"}
        return verl.compute_score(
            data_source=row["data_source"], solution_str=reply, ground_truth=truth, extra_info={}, **added
        )

    with ThreadPoolExecutor(8) as threads:
        singly = list(threads.map(one, replies))
    together = verl.compute_scores(
        data_sources=np.array(["stitch"] * 32, dtype=object),
        solution_strs=replies,
        ground_truths=[truth] * 32,
        extra_infos=np.array([{}] * 32),
        device="cpu",
    )
    assert singly == together and [x["score"] for x in singly[:3]] == pytest.approx([DOUBLED, 0, 0])
    assert all(x.keys() == singly[0].keys() and all(map(math.isfinite, x.values())) for x in singly)


def test_for_verl_an_abstention_has_no_advantage_and_many_stop_the_run(monkeypatch):
    def scripted(reward, tasks, replies):
        return [
            Score(
                reward=x, parts={}, feedback="lost", abstained=x is None, evidence=Evidence(outcome="right")
            )
            for x in map(json.loads, replies)
        ]

    monkeypatch.setattr(stitch.Reward, "__call__", scripted)
    monkeypatch.setattr(verl, "_scorers", {})
    found = verl.compute_scores([], ["1", "null", "3"], [TASK.to_json()] * 3, device="cpu")
    assert [(x["score"], x["abstained"]) for x in found] == [(1, 0), (2, 1), (3, 0)]
    with pytest.raises(HarnessError, match="in a row"):
        for _ in range(verl.MAX_ABSTENTIONS):
            verl.compute_score("stitch", "null", TASK.to_json(), device="cpu")
