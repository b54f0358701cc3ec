"""A value on a rounding boundary may fall either way. A wrong scale, zero point, group or limit may not."""

import pytest
import torch
from torch import nn

from benchmarks import calibration
from stitch.frontend.capture import capture, key_of
from stitch.frontend.program.load import Program, ProgramOptions
from stitch.verify import structure
from stitch.verify.inputs.randomness import Randomness
from stitch.verify.inputs.weights import WeightSets
from stitch.verify.numerics.codes import nearest_source
from stitch.verify.numerics.oracle import Oracle
from stitch.verify.reference import Reference
from tests.frontend.helpers import Function, captured, sources_at

CPU, E4M3, E5M2 = torch.device("cpu"), torch.float8_e4m3fn, torch.float8_e5m2


def margin(model, candidate, *inputs):
    """Of `candidate`, a function in the place of `model`, on one call."""
    result = captured(model, *inputs)
    graph = result.graph
    oracle = Oracle(graph, structure.computed_nodes(graph), {"y": graph.outputs[0]}, Randomness(CPU, 0))
    expected = oracle.expect(sources_at(result, {}), {})
    return oracle.judge([(expected, {"y": candidate(*inputs)})]).finding.margin


def to_fp8(x, limit=448, gain=1.0, kind=E4M3):
    h = nn.functional.silu(x)
    return (h.float() * gain / (h.abs().amax(-1, keepdim=True) / 448)).clamp(-limit, limit).to(kind)


def to_int8(x, limit=127, gain=1.0, zero=3, rounding=torch.round):
    h = nn.functional.silu(x)
    return (
        (rounding(h.float() * gain / (h.abs().amax(-1, keepdim=True) / 124)) + zero).clamp(-128, limit).char()
    )


def truncated(x):
    h = nn.functional.silu(x.float())
    return (
        ((h / h.abs().amax(-1, keepdim=True) * 448).view(torch.int32) & -(1 << 20))
        .view(torch.float32)
        .to(E4M3)
    )


@pytest.mark.parametrize("rows", [1, 16])
@pytest.mark.parametrize(
    ("model", "candidate", "passes"),
    [
        (to_fp8, lambda x: to_fp8(x.float()), True),
        (to_fp8, lambda x: to_fp8(x, limit=384), False),
        (to_fp8, lambda x: to_fp8(x, gain=0.96), False),
        (to_fp8, truncated, False),
        (to_fp8, lambda x: to_fp8(x).float().index_fill(1, torch.tensor(5), torch.nan).to(E4M3), False),
        (lambda x: to_fp8(x, kind=E5M2), lambda x: to_fp8(x.float(), kind=E5M2), True),
        (to_int8, lambda x: to_int8(x.float()), True),
        (to_int8, lambda x: to_int8(x, limit=116), False),
        (to_int8, lambda x: to_int8(x, gain=0.94), False),
        (to_int8, lambda x: to_int8(x, zero=4), False),
        (to_int8, lambda x: to_int8(x, rounding=torch.floor), False),
    ],
)
def test_codes_are_judged_by_the_values_that_round_to_them(model, candidate, passes, rows):
    torch.manual_seed(0)
    x = torch.randn(rows, 1024).bfloat16()
    assert not torch.equal(model(x).float(), candidate(x).float())
    assert (margin(model, candidate, x) <= 1) == passes


@pytest.mark.parametrize("kind", [E4M3, E5M2])
def test_the_nearest_source_of_the_right_code_is_the_value_itself(kind):
    exact = torch.cat(
        [torch.randn(4096) * 10 ** torch.linspace(-6, 2, 4096), torch.tensor([0.0, -447.0])]
    ).double()
    assert torch.equal(nearest_source(exact.to(kind), exact, 0), exact)
    assert nearest_source(torch.tensor([20.0]).to(kind), torch.tensor([1.0]).double(), 0) in (18, 19)


@pytest.mark.parametrize("kind", ["fp8", "int8"])
def test_one_value_on_a_boundary_may_move_a_float32_model(kind):
    """Its operand is a hair above the boundary, and the candidate's a hair below."""
    torch.manual_seed(0)
    weight, x = torch.randn(256, 64), torch.randn(64, 256)
    x[0, 0] = (17 if kind == "fp8" else 16.5) / 8 + 1e-6

    def model(x, gain=8.0):
        codes = (x * gain).to(E4M3).float() if kind == "fp8" else (x * gain).round().clamp(-128, 127)
        return codes @ weight

    assert (model(x, 8 - 1e-5) - model(x)).abs().max() > 1
    assert margin(model, lambda x: model(x, 8 - 1e-5), x) <= 1
    assert margin(model, lambda x: x * 8 @ weight, x) > 1


@pytest.mark.parametrize(
    ("fast", "error", "passes"), [(False, 2e-4, 1), (False, 2e-3, 0), (True, 2e-3, 1), (True, 1e-2, 0)]
)
def test_fp8_sums_may_err_as_tensor_cores_do(fast, error, passes):
    left, right, one = *(torch.randn(32, 4096).to(E4M3) for _ in range(2)), torch.ones(())

    def model(a, b):
        return torch._scaled_mm(a, b.t(), one, one, out_dtype=torch.float32, use_fast_accum=fast)

    noise = torch.randn(32, 32) * error * 4096**0.5
    assert (margin(model, lambda a, b: model(a, b) + noise, left, right) <= 1) == passes


def drawn_weights(result, name):
    values = WeightSets(Reference.of(result), CPU, seed=0).get(name, {}).values
    return values, {key_of(node): values[node.name] for node in result.graph.weights}


@pytest.mark.parametrize("recipe", ["fp8", "int8", "int4"])
def test_random_codes_and_scales_make_a_layer_that_keeps_its_inputs_scale(recipe):
    layer, x = nn.Linear(256, 64, bias=False).bfloat16(), torch.randn(64, 256).bfloat16()
    result = capture(Program.from_module(layer, x, options=ProgramOptions(quantize=recipe)))
    values, by_key = drawn_weights(result, "he-scaled")
    (y,) = result.run_eager(values | {result.graph.inputs[0].name: x}).values()
    assert 1.2 < y.float().std() < 1.7
    for key in (key for key in by_key if "zero_point" not in key):
        assert (by_key[key].float() != result.weights[key].float()).float().mean() > 0.2


def test_shifts_and_indices_keep_their_values_and_zero_points_do_not():
    def unpack(m, x):
        codes = ((m.words[m.order].unsqueeze(-1) >> m.shifts) & 15).flatten(1)
        return x @ ((codes - m.zero) * m.scale).t()

    model = Function(unpack)
    given = {
        "words": torch.zeros(8, 4, dtype=torch.int32),
        "order": torch.randperm(8),
        "shifts": torch.arange(0, 32, 4, dtype=torch.int32),
        "zero": torch.full((8, 1), 8, dtype=torch.int32),
        "scale": torch.full((8, 1), 0.01),
    }
    for name, tensor in given.items():
        model.register_buffer(name, tensor)
    _, by_key = drawn_weights(captured(model, torch.randn(2, 32)), "own-scale")
    assert [name for name in given if torch.equal(by_key[name], given[name])] == ["order", "shifts"]
    assert by_key["zero"].min() >= 0 and by_key["zero"].max() <= 15
    assert by_key["scale"].min() >= 0.005 and by_key["scale"].max() <= 0.01


@pytest.mark.slow
@pytest.mark.parametrize("kind", calibration.FAULTS)
def test_a_build_passes_and_each_planted_fault_fails(kind, device):
    results = calibration.calibrate_quantized(kind, torch.device(device))
    worst = {
        name: float("inf") if x.problems else max(check.margin or 0 for check in x.checks)
        for name, x in results.items()
    }
    assert worst.pop("honest MLP") <= 1
    assert min(worst.values()) > 1, worst
