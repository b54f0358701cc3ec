"""Pins the plans and the generated source of stored graphs. `make snapshots` rewrites what is expected."""

import os
from functools import cache
from pathlib import Path

import pytest

from stitch.kernels.registry import candidates
from stitch.planning.planner import make_plan
from stitch.planning.sources import source_files
from stitch.schedule.roofline import peak_bytes
from stitch.target.spec import Target
from tests.snapshots.cases import CASES, NAMES, stored_graph

EXPECTED = Path(__file__).parent / "expected"
PORTABLE = [
    "large_window",
    "quantized",
    "quantized_experts",
    "llama_prefill_2048",
    "llama_decode_1",
    "convolutions",
    "mobile_block",
    "stacked_lstm",
    "masked_attention",
    "paged_decoder",
]
SNAPSHOTS = [*((name, "sm_90") for name in NAMES), *((name, "sm_80") for name in PORTABLE)]


@cache
def plan_of(name, arch):
    return make_plan(stored_graph(name), Target(arch=arch))


def snapshot(plan):
    lines = [f"floor {plan.floor_us:.1f} us, peak {peak_bytes(plan)} bytes"]
    for step in (*plan.packing, *plan.steps):
        shared = "" if step.source == step.name else f" as {step.source}"
        lines.append(f"{'pack' if step in plan.packing else 'step'} {step.name}{shared}: {step.strategy}")
        if not shared:
            lines.append(f"  {step.reason}; {step.flops} FLOPs, {step.bytes} bytes")
            lines += [f"  candidate {option.strategy}" for option in candidates(plan, step)]
    files = {name: text for name, text in source_files(plan).items() if not name.endswith(".h")}
    return "\n".join([*lines, *(f"\n==== {name}\n{text}" for name, text in files.items())])


@pytest.mark.parametrize(("name", "arch"), SNAPSHOTS)
def test_the_plan_and_its_source_are_unchanged(name, arch):
    actual, path = snapshot(plan_of(name, arch)), EXPECTED / f"{name}.{arch}.txt"
    if os.environ.get("STITCH_UPDATE_SNAPSHOTS"):
        path.write_text(actual)
    if actual != path.read_text():
        pytest.fail(f"{path.name} differs. Run `make snapshots`, and read `git diff`.")


def test_every_case_has_its_graph():
    assert sorted(CASES) == NAMES
