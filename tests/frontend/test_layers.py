"""Repeated layers are traced and decomposed once, and give the graph that plain export gives."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

from stitch.frontend.check import check_capture
from stitch.frontend.tracing import export, folding, memo
from tests.frontend.helpers import Function, captured

ROWS = ({0: Dim("rows", min=1, max=32)},)


class Block(nn.Module):
    """Does `body(self, x)` between enough ops to be worth folding."""

    def __init__(self, index, body):
        super().__init__()
        self.index, self.body = index, body
        self.linear, self.norm = nn.Linear(8, 8), nn.BatchNorm1d(8)
        self.register_buffer("state", torch.randn(4, 8))

    def forward(self, x):
        return self.body(self, (self.linear(x.sin().cos()).tanh() * 2 + 1).abs())


def stack(body, count=3):
    torch.manual_seed(0)
    return nn.Sequential(*(Block(index, body) for index in range(count))).eval()


@pytest.fixture
def folded(monkeypatch):
    """Captures a model with and without reuse, compares the two, and gives the paths that were folded."""

    def run(model, *args, **options):
        found, find = [], folding.repeated_layers
        monkeypatch.setattr(folding, "repeated_layers", lambda graph: found.extend(x := find(graph)) or x)
        monkeypatch.setattr(export, "_reusing_if_possible", lambda trace: trace(True))
        ours = captured(model, *args, **options)
        monkeypatch.setattr(export, "_reusing_if_possible", lambda trace: trace(False))
        plain = captured(model, *args, **options)
        assert list(map(repr, ours.graph.nodes)) == list(map(repr, plain.graph.nodes))
        assert (ours.graph.outputs, ours.graph.mutations) == (plain.graph.outputs, plain.graph.mutations)
        assert ours.doubts == plain.doubts
        check_capture(ours)
        return [[layer.path.removeprefix("model.") for layer in group] for group in found]

    return run


def write_a_row(self, x):
    self.state[1] = x[0]
    return x + self.state.sum(0)


def write_then_read_a_number(self, x):
    self.state[0] += 1
    return x * self.state[0, 0].item()


@pytest.mark.parametrize(
    "body",
    [
        lambda self, x: x.relu_().add_(1),
        lambda self, x: x * [2, 2, 2][self.index],
        lambda self, x: x + torch.tensor([float(self.index)]),
        lambda self, x: F.dropout(x, 0.5),
        lambda self, x: torch.cat(x.chunk(2, 1)[::-1], 1)[:, None].expand(-1, 2, -1).sum(1),
        write_a_row,
    ],
    ids=["in place", "index", "constant", "draws", "views", "state"],
)
def test_layers_that_do_the_same_are_folded(folded, body):
    assert folded(stack(body), torch.randn(4, 8)) == [["0", "1", "2"]]


def test_layers_with_a_dynamic_size_are_folded(folded):
    model = stack(lambda self, x: (x.reshape(x.shape[0] * 2, 4).flip(0) / x.numel()).view(-1, 8))
    assert folded(model, torch.randn(4, 8), dynamic_shapes=ROWS) == [["0", "1", "2"]]


def test_running_statistics_are_updated_in_every_layer(folded):
    assert folded(stack(lambda self, x: self.norm(x)).train(), torch.randn(4, 8)) == [["0", "1", "2"]]


@pytest.mark.parametrize(
    "body",
    [
        lambda self, x: x * (3 if self.index == 1 else 2),
        lambda self, x: 1 / (x * (-0.0 if self.index == 1 else 0.0)).sub(0).clamp(max=-1),
        lambda self, x: x.triu(-2 if self.index == 1 else -1),
        lambda self, x: x - self.state if self.index == 1 else self.state - x,
    ],
    ids=["scale", "signed zero", "window", "order"],
)
def test_a_layer_that_only_looks_alike_is_left_out(folded, body):
    assert folded(stack(body), torch.randn(4, 8)) == [["0", "2"]]


def test_a_hook_on_one_layer_counts(folded):
    model = stack(lambda self, x: x)
    model[1].linear.register_forward_hook(lambda module, args, result: result + 1)
    assert folded(model, torch.randn(4, 8)) == [["0", "2"]]


def test_a_number_that_is_read_from_a_tensor_is_read_in_each_layer(folded):
    assert folded(stack(write_then_read_a_number), torch.randn(4, 8)) == []


def test_a_write_through_a_layer_s_result_reaches_its_buffer(folded):
    def forward(self, x):
        for layer in self.layers:
            y, row = layer(x)
            x = y + row.add_(1) + layer.state
        return x

    assert (
        folded(Function(forward, layers=stack(lambda self, x: (x, self.state[0]))), torch.randn(4, 8)) == []
    )


def test_an_unused_layer_and_an_unused_result_change_nothing(folded):
    def forward(self, x):
        self.layers[0](x)
        return self.layers[2](self.layers[1](x)[1])[0]

    model = Function(forward, layers=stack(lambda self, x: (x.exp(), F.dropout(x, 0.5))))
    assert len(folded(model, torch.randn(4, 8))) == 1


def test_a_repeated_view_stays_a_view_and_a_repeated_copy_a_copy(folded):
    def forward(self, x):
        first, second = x * 2, x * 2
        for y in (first, second):
            y.t()[0].add_(1)
            y.t().reshape(-1).add_(1)
        second.unsqueeze_(0)
        return first, second.neg_(), x * 2

    folded(Function(forward), torch.randn(4, 8))


def test_the_work_of_a_trace_follows_the_distinct_ops(monkeypatch):
    def work(layers):
        recorded, decomposed = [], []
        record, decompose = memo.Memoized._record, torch.export.ExportedProgram.run_decompositions

        def counting(program, table):
            decomposed.extend(x for x in program.graph.nodes if x.target is torch.ops.aten.linear.default)
            return decompose(program, table)

        with monkeypatch.context() as patch:
            patch.setattr(memo.Memoized, "_record", lambda *args: recorded.append(1) or record(*args))
            patch.setattr(torch.export.ExportedProgram, "run_decompositions", counting)
            captured(stack(lambda self, x: x, layers), torch.randn(4, 8))
        return len(recorded), len(decomposed)

    assert work(2) == work(8)


def test_plain_export_takes_over_when_reuse_fails(monkeypatch):
    monkeypatch.setattr(folding, "_unfold", None)
    check_capture(captured(stack(write_a_row), torch.randn(4, 8)))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "settings", "sizes"),
    [
        ("Gemma2", {"sliding_window": 4}, [4]),
        ("SmolLM3", {"no_rope_layer_interval": 2}, [2, 2]),
    ],
)
def test_transformers_models(folded, kind, settings, sizes):
    transformers = pytest.importorskip("transformers")
    config = getattr(transformers, f"{kind}Config")(
        hidden_size=32, intermediate_size=64, num_hidden_layers=4, num_attention_heads=2, head_dim=16,
        num_key_value_heads=1, vocab_size=64, pad_token_id=0, bos_token_id=1, eos_token_id=2, **settings,
    )  # fmt: skip
    lm = transformers.AutoModelForCausalLM.from_config(config).eval()
    model = Function(lambda self, tokens: self.lm(tokens, use_cache=False).logits, lm=lm)
    groups = folded(model, torch.randint(64, (2, 8)), dynamic_shapes=(({1: Dim("n", min=1, max=16)},),))
    assert list(map(len, groups)) == sizes
