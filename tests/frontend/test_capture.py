"""The ways in which `torch.export` goes wrong, and what the capture check catches."""

import random
from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.nn import functional as F

from stitch.errors import ProgramError
from stitch.frontend.check import check_capture
from stitch.ir import ops
from stitch.reference import interpreter
from tests.frontend.helpers import Function, assert_matches_eager, captured, nodes_of, sources_at

N = Dim("n", min=1, max=100)


def checked(*args, **kwargs):
    capture = captured(*args, **kwargs)
    check_capture(capture, [capture.graph.example_sizes])
    return capture


def accumulate(self, x):
    self.total = self.total + x
    self.last_seen = x[:1]
    return self.total * self.scale


def test_an_assigned_attribute_is_state_and_the_module_is_left_alone():
    total = torch.zeros(3)
    inner = Function(accumulate, total=total, last_seen=torch.zeros(3), scale=torch.ones(3))
    capture = checked(nn.Sequential(inner), torch.ones(3))
    roles = {
        node.op.key: (node.op.role, node.name in capture.graph.mutations) for node in capture.graph.weights
    }
    assert roles == {"0.total": ("buffer", True), "0.scale": ("constant", False)}
    assert_matches_eager(capture)
    assert inner.total is total and not total.any() and not inner._buffers


def test_an_attribute_that_is_overwritten_and_then_assigned_is_not_state():
    def restart(self, x):
        self.hidden.copy_(x)
        self.hidden = self.hidden.tanh()
        return self.hidden

    assert not checked(Function(restart, hidden=torch.zeros(3)), torch.ones(3)).graph.mutations


def test_buffers_that_swap_are_read_before_either_is_written():
    def swap(self, x):
        self.a, self.b = self.b, self.a + x
        return self.a

    capture = checked(Function(swap, a=nn.Buffer(torch.ones(2)), b=nn.Buffer(torch.zeros(2))), torch.ones(2))
    assert capture.graph.mutations["a"] == "b"


def test_one_tensor_passed_twice_is_two_inputs():
    x = torch.ones(3)
    graph = captured(torch.sub, x, x).graph
    sources = {node.name: x * factor for node, factor in zip(graph.inputs, (5, 2), strict=True)}
    assert interpreter.run(graph, sources, {})[graph.outputs[0]].tolist() == [3, 3, 3]


def test_tied_weights_are_one_node_and_unsaved_buffers_are_kept():
    model = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 5, bias=False))
    model[1].weight = model[0].weight
    model.register_buffer("positions", torch.arange(4), persistent=False)
    capture = checked(model, torch.tensor([1, 4]))
    assert [(n.op.key, n.op.tied_keys) for n in capture.graph.weights] == [
        ("0.weight", ("1.weight",)),
        ("positions", ()),
    ]


def test_keywords_and_nests_reach_the_model_and_nodes_are_named_after_it():
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.q_proj = nn.Linear(3, 3)

        def forward(self, pair, *, gain, float=None):
            y = self.q_proj(pair["x"]) * gain
            return {"y": y + float, "more": [None, pair["x"]]}

    capture = checked(
        Net(), {"x": torch.ones(2, 3)}, gain=2.0, float=torch.ones(3), dynamic_shapes={"pair": {"x": {0: N}}}
    )
    assert [node.name for node in capture.graph.inputs] == ["pair_x", "float_2"]
    origin = capture.graph["q_proj"].origin
    assert (origin.module, origin.file, origin.code) == (
        "q_proj",
        "test_capture.py",
        'y = self.q_proj(pair["x"]) * gain',
    )
    assert capture.signature.result(["y", "x"]) == {"y": "y", "more": [None, "x"]}


def test_run_eager_changes_none_of_its_sources():
    capture = captured(
        Function(lambda self, x: self.norm(x.mul_(2)), norm=nn.BatchNorm1d(3)), torch.randn(4, 3)
    )
    sources = sources_at(capture, {})
    before = {name: x.clone() for name, x in sources.items()}
    assert_matches_eager(capture)
    assert len(capture.graph.mutations) == 4
    torch.testing.assert_close(sources, before, rtol=0, atol=0)


def test_an_example_size_of_1_stays_dynamic():
    capture = checked(
        lambda x: x[1:].sum(0) + x.mean(0) * x.shape[0] ** 0.5, torch.randn(1, 3), dynamic_shapes=[{0: N}]
    )
    (symbol,) = capture.graph.symbols
    assert (symbol.name, symbol.low, symbol.high, symbol.example) == ("n", 1, 100, 1)
    for n in (1, 2, 37):
        assert_matches_eager(capture, {"n": n})


@pytest.mark.parametrize("shapes", [[{0: N}], [(N,)], (({0: N},),), (((N,),),), {"args": [{0: N}]}])
def test_the_shapes_of_star_args_may_be_nested_or_flat(shapes):
    assert str(captured(torch.neg, torch.ones(3), dynamic_shapes=shapes).graph.inputs[0].shape) == "(n,)"


def test_derived_and_shared_sizes():
    shapes = [{0: 2 * N + 1}, (N, None), {0: Dim.DYNAMIC(min=2, max=9)}]
    capture = checked(
        lambda x, y, z: x[1:].view(-1, 2) * y + z.sum(),
        torch.randn(7),
        torch.randn(3, 2),
        torch.randn(4),
        dynamic_shapes=shapes,
    )
    assert [str(node.shape) for node in capture.graph.inputs] == ["(n * 2 + 1,)", "(n, 2)", "(arg2_size0,)"]
    assert_matches_eager(capture, {"n": 10, "arg2_size0": 9})


@pytest.mark.parametrize(
    ("function", "shapes", "message"),
    [
        (torch.add, [{0: Dim("n")}, None], "n has no maximum"),
        (torch.add, [{0: Dim("n", max=3)}, None], "n runs from 1 to 3"),
        (torch.add, [{2: N}, None], "does not fit arg0"),
        (torch.add, {"typo": {0: N}}, "name 'typo'"),
        (torch.add, [{0: N}, None], "the model fixes it at 6"),
        (torch.add, [{0: N}, {0: Dim("m", max=100)}], "the same Dim"),
    ],
)
def test_wrong_dynamic_shapes_are_explained(function, shapes, message):
    with pytest.raises(ProgramError, match=message):
        captured(function, torch.ones(6), torch.ones(6), dynamic_shapes=shapes)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x * 2 if x.shape[0] == 1 else x + 1, "at n = 1"),
        (lambda x: x * 2 if x.shape[0] == 41 else x + 1, "at n = 41.*assumes n != 41"),
        (lambda x: x * 2 if x.shape[0] % 7 == 3 else x + 1, "at n = 3"),
        (lambda x: x.squeeze() + 1, r"at n = 1: output 0 has the shape \[1\], not \[\]"),
        (lambda x: x + torch.ones(50)[: x.shape[0]], r"running forward\(\) at n = 51"),
    ],
)
def test_a_branch_on_a_size_is_caught(function, message):
    with pytest.raises(ProgramError, match=message):
        checked(function, torch.arange(6.0), dynamic_shapes=[{0: N}])


def count_calls(self, x):
    self.calls += 1
    return x * self.calls


def remember_first(self, x):
    self.memory = x if self.memory is None else self.memory
    return x + self.memory


@pytest.mark.parametrize(
    ("model", "call"),
    [
        (Function(count_calls, calls=0), 2),
        (Function(remember_first, memory=None), 2),
        (Function(lambda self, x: x * self.random.uniform(1, 9), random=random.Random(0)), 2),
    ],
)
def test_state_that_tracing_cannot_see_is_caught(model, call):
    with pytest.raises(ProgramError, match=f"differ on call {call}"):
        checked(model, torch.ones(3))


def test_a_model_that_amplifies_one_rounding_is_not_refused_by_luck():
    capture = captured(lambda x: torch.sin(torch.layer_norm(x, (8,))[:1] * 1e5), torch.rand(8))
    for seed in range(40):
        capture.inputs[0].uniform_(generator=torch.Generator().manual_seed(seed))
        check_capture(capture)


def test_the_check_catches_a_lost_mutation_and_a_nan():
    capture = captured(lambda x: x.add_(1).log(), torch.tensor([1.0, 2.0]))
    check_capture(capture)
    with pytest.raises(ProgramError, match="arg0 afterwards is off"):
        check_capture(replace(capture, graph=replace(capture.graph, mutations={})))
    nodes = [replace(n, op=ops.Pointwise("asin")) if n.name == "log" else n for n in capture.graph.nodes]
    with pytest.raises(ProgramError, match="output 0 is off by inf"):
        check_capture(replace(capture, graph=replace(capture.graph, nodes=tuple(nodes))))


def test_the_check_accepts_a_result_that_cancels_to_zero():
    x = torch.randn(64, 1, generator=torch.Generator().manual_seed(0))
    capture = checked(lambda x: F.group_norm(x, 1, torch.full((1,), 0.3), eps=0.1), x)
    assert capture.run_eager(sources_at(capture, {}))[capture.graph.outputs[0]].abs().max() < 1e-6


def test_state_that_grows_is_refused():
    def grow(self, x):
        self.cache = torch.cat([self.cache, x])
        return self.cache.sum()

    with pytest.raises(ProgramError, match=r"replaces cache, a float32\[2\], with a float32\[5\]"):
        captured(Function(grow, cache=torch.ones(2)), torch.ones(3))


def test_every_unsupported_op_is_listed_with_its_line():
    class Net(nn.Module):
        def forward(self, x):
            a = torch.linalg.pinv(x).relu()
            b = torch.special.bessel_j0(a).abs()
            return b.sum() + x[x > 0].exp().sum()

    with pytest.raises(ProgramError) as caught:
        captured(Net(), torch.eye(4))
    lines = [line.strip() for line in caught.value.cause.splitlines()[1:]]
    assert [line.split()[0] for line in lines[::2]] == [
        "aten.linalg_pinv",
        "aten.special_bessel_j0",
        "aten.index",
    ]
    assert [line.split(": ")[1][:5] for line in lines[1::2]] == ["a = t", "b = t", "retur"]


@pytest.mark.slow
def test_an_op_that_is_not_aten_is_named_too():
    with pytest.raises(ProgramError, match="cannot compile:\n  cond\n"):
        captured(lambda x: torch.cond(x.sum() > 0, lambda: x + torch.rand(3), lambda: x - 1), torch.ones(3))


@pytest.mark.parametrize(
    "layer",
    [
        nn.LSTM(3, 4, 2, batch_first=True, bidirectional=True, dropout=0.3),
        nn.GRU(3, 4, bias=False, batch_first=True),
        nn.RNN(3, 4, nonlinearity="relu", batch_first=True, bidirectional=True),
    ],
    ids=lambda layer: type(layer).__name__,
)
def test_a_recurrent_layer_stays_whole_at_any_length(layer):
    capture = checked(layer, torch.randn(2, 5, 3), dynamic_shapes=[{1: N}])
    assert len(nodes_of(capture.graph, ops.Recurrent)) == layer.num_layers * (1 + layer.bidirectional)
    assert_matches_eager(capture, {"n": 17})


def test_a_write_into_one_layer_of_a_cache_touches_only_that_place():
    def write(self, k, position):
        self.cache[1, :, position] = k
        return self.cache[1].sum(1)

    capture = checked(
        Function(write, cache=nn.Buffer(torch.randn(3, 2, 8, 4))), torch.randn(2, 1, 4), torch.tensor([5])
    )
    (scatter,) = nodes_of(assert_matches_eager(capture), ops.Scatter)
    assert scatter.inputs[0] == "cache" and capture.graph[scatter.inputs[1]].shape == (2, 1, 4)


@pytest.mark.parametrize("position", [0, 3, -1])
def test_a_tensor_of_rank_0_is_an_index_for_reads_and_writes(position):
    def update(cache, k, position):
        cache[:, position] = k
        cache[..., position, 1:] += 1
        return cache[None, 1, position, position]

    capture = captured(update, torch.randn(2, 5, 4), torch.randn(2, 4), torch.tensor(1))
    graph = assert_matches_eager(replace(capture, inputs=[*capture.inputs[:2], torch.tensor(position)]))
    assert all(graph[node.inputs[1]].type.numel <= 8 for node in nodes_of(graph, ops.Scatter))


def test_draws_are_replayed_in_order_and_follow_their_distributions():
    def noisy(x):
        torch.rand(3)  # Unused, but it takes its turn.
        q = x[:32].view(1, 2, 4, 4)
        return {
            "dropout": F.dropout(x, 0.25),
            "channels": F.dropout1d(x.view(1, -1, 1), 0.25),
            "none": F.dropout(x, 0.0),
            "normal": torch.empty_like(x).normal_(3, 2),
            "bernoulli": torch.bernoulli(x * 0.2),
            "exponential": torch.empty_like(x).exponential_(4),
            "integers": torch.randint(2, 6, x.shape).float(),
            "choice": torch.multinomial(x[:2] * torch.tensor([1.0, 3.0]), len(x), True).float(),
            "attention": F.scaled_dot_product_attention(q, q, q, dropout_p=0.5),
            "permutation": torch.randperm(9),
        }

    capture = checked(noisy, torch.ones(20_000))
    assert_matches_eager(capture)
    results = interpreter.run(capture.graph, sources_at(capture, {}), {})
    drawn = capture.signature.result([results[name] for name in capture.graph.outputs])
    for name, real in noisy(torch.ones(20_000)).items():
        if real.numel() > 100:
            torch.testing.assert_close(
                torch.std_mean(drawn[name]), torch.std_mean(real), rtol=0.05, atol=0.01
            )
    assert sorted(drawn["permutation"].tolist()) == list(range(9))
