"""A plan that contradicts itself cannot exist, and one that format 1 stored is completed as it is read."""

from functools import cache

import pytest
import torch
from torch import nn
from torch.export import Dim

from stitch.kernels.gemm import tiled
from stitch.kernels.scan.scan import ScanKernel
from stitch.planning.planner import make_plan, with_strategies
from stitch.planning.sources import source_files
from stitch.schedule.memory import streams
from stitch.schedule.plan import Plan
from stitch.schedule.strategy import read_strategy
from stitch.target.spec import Target
from tests.schedule.stored_forms import domain_in_format_1
from tests.support import capture_module


class Forked(nn.Module):
    """Has variants, steps that share a source, steps side by side, and all that `loops` once stood for."""

    def __init__(self):
        super().__init__()
        self.linear, self.rnn = nn.Linear(64, 64).half(), nn.GRU(64, 8).double()

    def forward(self, x):
        y = self.linear(x).tanh()
        return y.cumsum(1).cumsum(1).cumsum(1), y.double().argsort(1), self.rnn(x.double()[:, None])[0]


@cache
def forked():
    dynamic = ({0: Dim("rows", min=2, max=1000)},)
    return make_plan(capture_module(Forked(), [torch.randn(4, 64).half()], dynamic).graph, Target())


def step_named(stored, name):
    return next(step for step in stored["steps"] if step["name"] == name)


def shorten_a_lifetime(stored):
    block = next(x for x in stored["storages"].values() if x["kind"] == "arena" and x["last"] > x["first"])
    block["last"] = block["first"]


def change_a_sharers_strategy(stored):
    next(step for step in stored["steps"] if step["source"] != step["name"])["strategy"]["block_size"] = 512


@pytest.mark.parametrize(
    ("spoil", "fault"),
    [
        (lambda x: x["steps"].append(x["steps"][0]), "two steps have one name"),
        (lambda x: x["steps"].append(x["steps"][0] | {"name": "again"}), "two steps write"),
        (lambda x: x["steps"].reverse(), "before it is written"),
        (lambda x: x["steps"][0]["nodes"].append("ghost"), "the graph lacks ghost"),
        (lambda x: x["buffers"].pop("x"), "has no buffer"),
        (lambda x: x["storages"].pop("x"), "x has no storage"),
        (lambda x: x["steps"][0].update(workspace="ghost"), "the workspace of"),
        (lambda x: step_named(x, "linear")["variants"].reverse(), "ascending"),
        (lambda x: step_named(x, "linear")["variants"].pop(0), "leave out its strategy"),
        (lambda x: x["waits"].update({x["steps"][1]["name"]: [x["steps"][2]["name"]]}), "earlier steps"),
        (lambda x: x["steps"][0]["strategy"].update(colour="red"), "colour"),
        (shorten_a_lifetime, "outside its lifetime"),
        (change_a_sharers_strategy, "but not its strategy"),
    ],
)
def test_a_plan_that_contradicts_itself_is_refused(spoil, fault):
    stored = forked().model_dump(mode="json")
    assert Plan.model_validate(stored).steps == forked().steps
    spoil(stored)
    with pytest.raises(ValueError, match=fault):
        Plan.model_validate(stored)


def test_code_is_generated_from_the_plan_alone(monkeypatch):
    stored, expected = forked().model_dump_json(), source_files(forked())
    assert "DispatchByRows" in expected["steps/linear.cu"] and forked().waits
    monkeypatch.delattr(tiled, "_fastest")
    monkeypatch.delattr(streams, "propose_streams")
    assert source_files(Plan.model_validate_json(stored)) == expected


def test_a_plan_of_format_1_gains_its_variants_its_waits_and_todays_kernels():
    stored = forked().model_dump(mode="json")
    stored["machine"] = stored.pop("target")
    del stored["waits"]
    renamed = set()
    for step in (*stored["packing"], *stored["steps"]):
        del step["variants"]
        step["domain"] = domain_in_format_1(step["domain"])
        if (new := step["strategy"])["name"] in ("scan", "sort", "generic_recurrent"):
            threads = {"team": new["threads_per_row"], "block": new["block_size"]}
            step["strategy"] = {"name": "loops", "vector": 1, **threads, "windows": 1}
            renamed.add(new["name"])
    opened = Plan.model_validate(stored)
    assert len(renamed) == 3 and (opened.steps, opened.waits) == (forked().steps, forked().waits)


def test_a_tuning_of_format_1_still_tunes_a_scan():
    stored = read_strategy({"name": "loops", "vector": 1, "team": 2, "block": 64, "windows": 1})
    source = next(step.source for step in forked().steps if step.strategy.name == "scan")
    plan = with_strategies(forked(), {source: stored})
    assert plan.by_name[source].strategy == ScanKernel(threads_per_row=2, block_size=64)


@pytest.mark.parametrize(
    ("stored", "today"),
    [
        (
            {
                "name": "persistent",
                "tile_m": 64,
                "tile_n": 32,
                "stages": 4,
                "share": "b",
                "band": 2,
                "parts": 2,
                "warps": 11,
            },
            "persistent(tile_m=64, tile_n=32, stages=4, multicast=b, epilogue_warps=11, group_m=2,"
            " epilogue_subtiles=2)",
        ),
        (
            {
                "name": "streaming",
                "tile_m": 8,
                "tile_n": 32,
                "stages": 4,
                "share": "a",
                "split": 2,
                "prefetch": 1,
            },
            "cluster_split_k(tile_m=8, tile_n=32, stages=4, multicast=a, split_k=2, prefetch=1)",
        ),
        (
            {"name": "split", "tile_m": 64, "tile_n": 64, "stages": 4, "share": "b", "split": 3},
            "split_k(tile_m=64, tile_n=64, stages=4, multicast=b, split_k=3)",
        ),
        (
            {
                "name": "few_rows",
                "tile_m": 8,
                "tile_n": 64,
                "slabs": 2,
                "stages": 4,
                "split": 2,
                "late": True,
            },
            "skinny(tile_m=8, tile_n=64, k_tiles_per_stage=2, stages=4, split_k=2, late_pdl=True)",
        ),
        (
            {"name": "sliding", "tile_m": 128, "tile_n": 64, "stages": 5, "share": "b", "warps": 11},
            "sliding(tile_m=128, tile_n=64, stages=5, multicast=b, epilogue_warps=11)",
        ),
        (
            {"name": "direct", "box": [1, 4], "tile_n": 16, "warps": 8},
            "direct(tile=(1, 4), tile_n=16, warps=8)",
        ),
        (
            {"name": "warp_attention", "few_rows": True, "stages": 3, "splits": 4, "clustered": True},
            "sm80_flash_attention(decode=True, stages=3, kv_splits=4, clustered=True, maps_mask=False)",
        ),
        (
            {"name": "hopper_attention", "tile_queries": 64, "tile_keys": 64, "maps_mask": True},
            "sm90_flash_attention(tile_queries=64, tile_keys=64, maps_mask=True)",
        ),
        (
            {"name": "resident_recurrent", "cluster": 4, "team": 8},
            "resident_recurrent(cluster_size=4, threads_per_unit=8)",
        ),
        (
            {"name": "tensor_recurrent", "units": 16, "sequences": 2, "groups": 2, "run": 8},
            "tensor_recurrent(units=16, sequences=2, groups=2, sync_steps=8)",
        ),
    ],
    ids=lambda x: x["name"] if isinstance(x, dict) else "",
)
def test_a_strategy_of_format_1_keeps_every_setting(stored, today):
    assert str(read_strategy(stored)) == today
