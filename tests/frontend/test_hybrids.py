"""State-space models and gated delta nets, whose graphs do not grow with their loops."""

import importlib

import pytest
import torch
from torch.export import Dim

import stitch
from stitch.frontend.check import check_capture
from stitch.ir import ops
from tests.frontend.helpers import assert_matches_eager, captured, nodes_of
from tests.hybrids import SETTINGS, hybrid
from tests.support import DEVICES

scans = importlib.import_module("torch._higher_order_ops.associative_scan")
CLOSE = {"atol": 1e-4, "rtol": 1e-4}


def linear_scans(graph):
    return [node for node in nodes_of(graph, ops.Scan) if node.op.function == "linear"]


@pytest.mark.parametrize(
    ("combine", "reverse", "count"),
    [
        (lambda x, y: (x[0] * y[0], y[0] * x[1] + y[1]), False, 1),
        (lambda x, y: (torch.addcmul(y[0], x[0], y[1]), x[1] * y[1]), True, 1),
        (lambda x, y: (x[0] * y[0], (y[0] * x[1] + y[1]).clamp(max=1e9)), False, 0),
        (lambda x, y: (x[0] * y[0], x[1] + y[1]), False, 0),
    ],
)
def test_an_associative_scan_is_kept_whole_if_it_composes_affine_maps(combine, reverse, count):
    def model(a, b):
        return scans.associative_scan(combine, (a, b), 1, reverse, combine_mode="generic")

    capture = captured(model, torch.randn(2, 5), torch.randn(2, 5))
    assert len(linear_scans(assert_matches_eager(capture, **CLOSE))) == count


def test_the_operator_as_dynamo_leaves_it():
    def model(a, b):
        return scans.associative_scan_op(lambda a, b, c, d: (a * c, c * b + d), [a, b], additional_inputs=())

    assert len(linear_scans(assert_matches_eager(captured(model, *torch.randn(2, 5, 3)), **CLOSE))) == 1


@pytest.mark.slow
@pytest.mark.parametrize("name", SETTINGS)
def test_one_small_graph_serves_each_length(name):
    shapes = ({1: Dim("length", max=200)},)
    capture = captured(hybrid(name), torch.randint(64, (2, 11)), dynamic_shapes=shapes)
    check_capture(capture)
    for length in (1, 16, 50, 200):
        graph = assert_matches_eager(capture, {"length": length}, **CLOSE)
    assert len(nodes_of(graph, ops.LinearAttention)) == len(nodes_of(graph, ops.ShortConvolution)) == 1


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", ["mamba", "mamba2", "qwen3_5_text"])
def test_a_hybrid_builds_and_verifies(device, dtype, name):
    model, tokens = hybrid(name).to(device, dtype), torch.randint(64, (1, 70), device=device)
    fast = stitch.compile(model, (tokens,), budget=0, timing=False, profile=False)
    assert fast.report["verdict"] == "pass"
