"""The back end under code that was written for `torch.compile`: generation, pipelines, autocast, training.

Unless a test takes `builds`, the interpreter runs each captured graph in the place of its library.
"""

import copy
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from stitch import backend
from stitch.backend import FallbackWarning
from stitch.frontend.capture import capture
from stitch.frontend.check import check_capture
from stitch.frontend.dynamo.arguments import GraphAsModule
from stitch.frontend.program.load import Program
from stitch.ir import ops
from stitch.ir.signature import bind_sizes
from stitch.ir.types import DType
from stitch.reference import interpreter
from tests.frontend.helpers import Function, nodes_of
from tests.frontend.test_experts import MIXTURES, mixture
from tests.frontend.test_hybrids import hybrid
from tests.support import DEVICES
from tests.test_backend import builds, compiled  # noqa: F401

pytestmark = pytest.mark.filterwarnings("error::stitch.backend.FallbackWarning")
QUICK = {"budget": 0, "timing": False, "profile": False}


@pytest.fixture
def graphs(monkeypatch):
    """The graphs that the back end has asked to build."""
    made = []

    def interpreted(self, args):
        arguments = self._arguments.for_call(args)
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            module = GraphAsModule(self._graph, arguments, args, self._autocast)
            example = ([x.clone() for x in arguments.tensors(args)],)
            captured = capture(Program.from_module(module, example, None, arguments.dynamic_shapes(args)))
            check_capture(captured)
        made.append(graph := captured.graph)

        @torch.autocast("cpu", enabled=False)
        def run(inputs):
            sources = captured.weight_sources() | {
                n.name: x for n, x in zip(graph.inputs, inputs, strict=True)
            }
            results = interpreter.run(graph, sources, bind_sizes(graph, inputs))
            for target, value in graph.mutations.items():
                sources[target].copy_(results[value])
            return [results[name] for name in graph.outputs]

        extension = SimpleNamespace(run=run, manifest=captured)
        return SimpleNamespace(arguments=arguments, extension_for=lambda args: extension)

    monkeypatch.setattr(backend._CompiledGraph, "_build", interpreted)
    torch.compiler.reset()
    return made


def test_a_script_that_trains_and_evaluates_is_told_once(graphs):
    backend._warn_of_gradients.cache_clear()
    model, x = nn.Linear(4, 3), torch.randn(5, 4)
    twin, fast = copy.deepcopy(model), compiled(model)
    with pytest.warns(FallbackWarning, match="needs gradients") as told:
        for each in (fast, twin):
            optimizer = torch.optim.SGD(each.parameters(), lr=0.1)
            for rows in (5, 4, 3):
                each(x[:rows]).square().sum().backward()
                optimizer.step()
    assert len(told) == 1 and not graphs
    with torch.no_grad():
        torch.testing.assert_close(fast(x), twin(x))
    assert len(graphs) == 1


def test_a_frozen_model_is_built_under_autograd(graphs):
    model, x = nn.Linear(4, 3).requires_grad_(False), torch.randn(5, 4)
    torch.testing.assert_close(compiled(model)(x), model(x))
    assert len(graphs) == 1


def test_autocast_decides_the_types_of_a_build(graphs):
    model, x = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.Linear(8, 4)), torch.randn(5, 8)
    fast = compiled(model)
    for dtype in (torch.bfloat16, torch.float16, None):
        with torch.no_grad(), torch.autocast("cpu", dtype, enabled=dtype is not None):
            torch.testing.assert_close(fast(x), model(x), atol=0.03, rtol=0.02)
    types = [{node.dtype for node in nodes_of(graph, ops.Matmul)} for graph in graphs]
    assert types == [{DType.BFLOAT16}, {DType.FLOAT16}, {DType.FLOAT32}]


def test_results_share_memory_as_in_eager(graphs):
    def model(x, count):
        y = x.t().sin()
        return count.add_(1), y, y[1:].t(), x.chunk(2)[1], x.cos()

    x, count = torch.randn(4, 6), torch.zeros(2)
    results = compiled(model)(x, count)
    torch.testing.assert_close(results, model(x, torch.zeros(2)), check_stride=True)
    assert results[0] is count and results[3].data_ptr() == x[2].data_ptr()
    assert results[2].data_ptr() == results[1][1].data_ptr()
    assert [len(graph.outputs) for graph in graphs] == [2]


def test_complex_tensors_cross_a_build(graphs):
    model = Function(lambda self, x: (torch.fft.fft(x) * self.turns).t())
    model.register_buffer("turns", torch.randn(6, dtype=torch.complex64))
    x = torch.randn(4, 6)
    torch.testing.assert_close(compiled(model)(x), model(x), check_stride=True, atol=1e-5, rtol=1e-5)
    assert len(graphs) == 1


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_operators_that_hold_graphs_of_their_own(graphs):
    def model(x, slopes):
        y = flex_attention(x, x, x, lambda s, b, h, i, j: s + slopes[h] * (j - i), mask)
        return torch.cond(y.sum() > 0, torch.sin, torch.cos, (y,))

    mask = create_block_mask(lambda b, h, i, j: i >= j, None, None, 8, 8, device="cpu")
    args = (torch.randn(1, 2, 8, 16), torch.rand(2))
    torch.testing.assert_close(compiled(model)(*args), model(*args))
    assert len(graphs) == 1


def test_a_graph_of_views_needs_no_build(graphs):
    x = torch.randn(4, 6)
    assert compiled(lambda x: x.t()[1:])(x).data_ptr() == x[0, 1].data_ptr() and not graphs


def test_sizes_are_tied_until_a_call_parts_them(graphs):
    def model(x, y):
        return x[:, None] * y

    fast = torch.compile(model, backend=backend.backend, dynamic=True)
    for rows, columns in ((3, 4), (5, 6), (6, 3), (4, 4), (7, 8)):
        x, y = torch.randn(rows), torch.randn(columns)
        torch.testing.assert_close(fast(x, y), model(x, y))
    assert [len(graph.symbols) for graph in graphs] == [1, 2]


def test_an_integer_that_counts_up_shares_a_build(graphs):
    def model(x, step):
        return x * step, step + 1

    fast, x = compiled(model), torch.randn(4)
    for step in (*range(2, 40), -3, 1 << 30):
        torch.testing.assert_close(fast(x, step), model(x, step))
    assert [len(graph.symbols) for graph in graphs] == [0, 1, 0, 0]


def decoder(device, sliding_window=None):
    transformers = pytest.importorskip("transformers")
    config = transformers.MistralConfig(
        vocab_size=64, hidden_size=32, intermediate_size=48, num_hidden_layers=2, num_attention_heads=2,
        num_key_value_heads=1, max_position_embeddings=64, sliding_window=sliding_window, eos_token_id=None,
        pad_token_id=0, initializer_range=0.2,
    )  # fmt: skip
    torch.manual_seed(0)
    return transformers.MistralForCausalLM(config).to(device).eval()


def assert_generates_the_same(model, **settings):
    tokens = torch.randint(1, 64, (2, 5), device=model.device)
    tokens[0, :2] = 0
    settings |= {"attention_mask": (tokens != 0).long(), "max_new_tokens": 20, "disable_compile": True}
    expected = model.generate(tokens, **settings)
    model.compile(backend=backend.backend, options=QUICK)
    assert model.generate(tokens, **settings).tolist() == expected.tolist()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("window", "cache", "most"), [(None, None, 3), (None, "static", 2), (10, None, 6), (10, "static", 5)]
)
def test_generate_needs_few_graphs(graphs, window, cache, most):
    assert_generates_the_same(decoder("cpu", window), cache_implementation=cache)
    assert 0 < len(graphs) <= most


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3_moe", "mamba", "qwen3_next"])
def test_generate_with_experts_and_with_recurrent_state(graphs, name):
    model = mixture(name) if name in MIXTURES else hybrid(name)
    model.generation_config.eos_token_id = None
    assert_generates_the_same(model, use_cache=True)
    assert 0 < len(graphs) <= 3


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("cache", "count"), [(None, 3), ("static", 2)])
def test_generate_runs_on_builds(builds, device, cache, count):  # noqa: F811
    assert_generates_the_same(decoder(device), cache_implementation=cache)
    assert [build.report["fallbacks"] for build in builds] == [[]] * count


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize("device", DEVICES)
def test_a_diffusers_pipeline_runs_on_one_build(builds, device):  # noqa: F811
    diffusers = pytest.importorskip("diffusers")
    unet = diffusers.UNet2DModel(
        sample_size=8, block_out_channels=(8,), layers_per_block=1, norm_num_groups=4,
        down_block_types=("DownBlock2D",), up_block_types=("UpBlock2D",),
    )  # fmt: skip
    pipeline = diffusers.DDPMPipeline(unet.eval(), diffusers.DDPMScheduler()).to(device)

    def image():
        return pipeline(num_inference_steps=3, output_type="np", generator=torch.Generator().manual_seed(0))[
            0
        ]

    expected = image()
    unet.compile(backend=backend.backend, options=QUICK)
    torch.testing.assert_close(image(), expected, atol=0.02, rtol=0)
    assert [build.report["fallbacks"] for build in builds] == [[]]


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
def test_a_build_runs_under_autocast(builds, device):  # noqa: F811
    model = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.Linear(8, 4), nn.Softmax(-1)).to(device)
    x = torch.randn(5, 8, device=device)
    with torch.no_grad(), torch.autocast(device, torch.bfloat16):
        torch.testing.assert_close(compiled(model)(x), model(x), atol=0.02, rtol=0.02)
    assert len(builds) == 1
