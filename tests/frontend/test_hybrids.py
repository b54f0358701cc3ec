"""State-space models and gated delta nets, whose graphs do not grow with their loops."""

import importlib

import pytest
import torch
from torch.export import Dim

import stitch
from stitch.frontend.check import check_capture
from stitch.ir import ops
from tests.frontend.helpers import assert_matches_eager, captured, nodes_of
from tests.support import DEVICES

scans = importlib.import_module("torch._higher_order_ops.associative_scan")
CLOSE = {"atol": 1e-4, "rtol": 1e-4}
SETTINGS = {
    "mamba": {"state_size": 4},
    "mamba2": {"state_size": 4, "num_heads": 4, "head_dim": 16, "n_groups": 2, "chunk_size": 8},
    "qwen3_next": {
        "num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"], "head_dim": 16,
        "num_attention_heads": 2, "linear_num_key_heads": 2, "linear_num_value_heads": 4,
        "linear_key_head_dim": 8, "linear_value_head_dim": 8, "num_experts": 4, "num_experts_per_tok": 2,
        "moe_intermediate_size": 16, "shared_expert_intermediate_size": 16,
    },
}  # fmt: skip


def hybrid(name):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    small = {"vocab_size": 64, "hidden_size": 32, "num_hidden_layers": 1, "use_cache": False}
    config = transformers.AutoConfig.for_model(name, **small | SETTINGS[name], initializer_range=0.2)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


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
def test_the_delta_rule_takes_no_step_for_each_row_of_a_chunk():
    graph = assert_matches_eager(captured(hybrid("qwen3_next"), torch.randint(64, (2, 70))), **CLOSE)
    assert len(graph.nodes) < 800


@pytest.mark.slow
@pytest.mark.parametrize("name", ["mamba", "mamba2"])
def test_one_small_graph_serves_each_length(name):
    shapes = ({1: Dim("length", max=200)},)
    capture = captured(hybrid(name), torch.randint(64, (2, 11)), dynamic_shapes=shapes)
    check_capture(capture)
    for length in (1, 16, 50, 200):
        graph = assert_matches_eager(capture, {"length": length}, **CLOSE)
    assert len(graph.nodes) < 500


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["mamba", "mamba2"])
def test_a_hybrid_builds_and_verifies(device, name):
    model, tokens = hybrid(name).to(device), torch.randint(64, (1, 70), device=device)
    fast = stitch.compile(model, (tokens,), budget=0, timing=False, profile=False)
    assert fast.report["verdict"] == "pass"
