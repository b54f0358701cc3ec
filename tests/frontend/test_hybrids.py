"""State-space models and gated delta nets, whose graphs do not grow with their loops."""

import importlib

import pytest
import torch
from torch.export import Dim

import stitch
from stitch.frontend.check import check_capture
from stitch.ir import ops
from stitch.planning.planner import make_plan
from stitch.target.spec import Target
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


class Continued(torch.nn.Module):
    """A recurrent layer that goes on from a cache, whose tensors are its buffers."""

    def __init__(self, model):
        super().__init__()
        self.config, self.layer = model.config, next(x for x in model.modules() if hasattr(x, "A_log"))
        with torch.no_grad():
            self.layer(torch.randn(2, 6, 32), cache := self.empty_cache())
        self.register_buffer("inputs", cache.layers[0].conv_states[0])
        self.register_buffer("states", cache.layers[0].recurrent_states[0])

    def empty_cache(self):
        return pytest.importorskip("transformers").DynamicCache(config=self.config)

    def forward(self, x):
        cache = self.empty_cache()
        held = cache.layers[0]
        held.conv_states[0], held.recurrent_states[0], held.conv_kernel_size[0] = self.inputs, self.states, 4
        held.has_previous_state[0] = True
        held.is_conv_states_initialized[0] = held.is_recurrent_states_initialized[0] = True
        return self.layer(x, cache)


@pytest.mark.parametrize(
    ("name", "tokens"),
    [
        ("mamba2", 1),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                ("mamba", 1),
                ("qwen3_5_text", 1),
                ("mamba2", 11),
                ("qwen3_5_text", 11),
            ]
        ),
    ],
)
def test_a_layer_goes_on_from_its_cache_and_updates_that_in_place(name, tokens):
    capture = captured(Continued(hybrid(name)), torch.randn(2, tokens, 32))
    assert_matches_eager(capture, **CLOSE)
    graph = make_plan(capture.graph, Target()).graph
    assert isinstance(graph[graph.mutations["states"]].op, ops.LinearAttention)


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", ["mamba", "mamba2", "qwen3_5_text"])
def test_a_hybrid_builds_and_verifies(device, dtype, name):
    model, tokens = hybrid(name).to(device, dtype), torch.randint(64, (1, 70), device=device)
    fast = stitch.compile(model, (tokens,), budget=0, timing=False, profile=False)
    assert fast.report["verdict"] == "pass"
