"""Programs whose indices round and clamp, against eager at every size of their ranges."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim

from stitch.errors import ProgramError
from stitch.frontend.check import check_capture
from stitch.ir.symbolic.bounds import Bounds
from stitch.ir.symbolic.expr import evaluate, parse
from stitch.reference import interpreter
from stitch.verify.inputs.schedule import make_schedule
from tests.frontend.helpers import plain
from tests.models.random_sizes import SizedProgram, draw_program
from tests.support import DEVICES, build_module, capture_module

slow = pytest.mark.slow


def seeds(quick, stop):
    return [*quick, *(pytest.param(seed, marks=slow) for seed in range(stop) if seed not in quick)]


def interpreted(model, example, shapes, device="cpu"):
    capture = capture_module(model, [example], shapes, device)
    check_capture(capture)
    graph = capture.graph

    def run(x):
        sources = capture.weight_sources() | {graph.inputs[0].name: x}
        results = interpreter.run(graph, sources, {"n": x.shape[2]})
        return [results[name] for name in graph.outputs]

    return run


def compiled(model, example, shapes, device="cpu"):
    return build_module(model, [example], shapes, device=device)


def assert_right_at_every_size(program, make, device="cpu"):
    model = program.model()
    ours = make(
        plain(lambda x: [model(x)]), program.input(program.example, device), program.dynamic_shapes, device
    )
    for rows in program.rows:
        x = program.input(rows, device)
        label = f"{program} at {rows}"
        torch.testing.assert_close({label: ours(x)}, {label: [model(x)]}, rtol=1e-4, atol=2e-4)


@pytest.mark.parametrize("seed", seeds(range(6), 240))
def test_a_random_program_is_captured_for_its_whole_range(seed):
    assert_right_at_every_size(draw_program(seed), interpreted)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("seed", seeds([13], 36))
def test_a_random_program_is_compiled_for_its_whole_range(seed, device):
    assert_right_at_every_size(draw_program(seed), compiled, device)


def resized(x):
    """To sizes on both sides of the CPU's choice of kernel, and by factors that floats do not hold."""
    settings = [{"size": (rows, 3)} for rows in (41, 123, 224)]
    settings += [{"scale_factor": factors} for factors in ((0.7, 1), (1.1, 1), (1.1, 2), (2.1, 3))]
    return [F.interpolate(x, mode=mode, **each) for each in settings for mode in ("nearest", "nearest-exact")]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("make", [interpreted, pytest.param(compiled, marks=slow)])
@pytest.mark.parametrize(
    ("dtype", "high"),
    [(torch.float32, 92), *(pytest.param(x, 400, marks=slow) for x in (torch.float32, torch.float64))],
)
def test_nearest_resizing_picks_the_pixels_that_pytorch_picks(make, dtype, high, device):
    def image(rows):
        return torch.arange(rows * 3, dtype=dtype, device=device).view(1, 1, rows, 3)

    ours = make(plain(resized), image(9), ({2: Dim("n", min=2, max=high)},), device)
    for rows in range(2, high + 1):
        torch.testing.assert_close(ours(image(rows)), resized(image(rows)), rtol=0, atol=0)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("lines", "example"),
    [
        (["x[:, :, -4:].mean(2) + x[:, :, :6].sum(2) + x[:, :, 7:].sum(2)"], 9),
        (["x[:, :, 1:-1].softmax(2)"], 3),
        (["F.interpolate(x, scale_factor=(1.1, 1), mode='bilinear')"], 12),
        (["F.max_pool2d(x, 2, 2, 1, ceil_mode=True, return_indices=True)[1]"], 9),
        pytest.param(["F.interpolate(x, scale_factor=(1.1, 2), mode='bilinear')"], 12, marks=slow),
        pytest.param(
            ["F.interpolate(x, (x.shape[2], 5), mode='bilinear', align_corners=True)"], 5, marks=slow
        ),
        pytest.param(["F.interpolate(x[0].mT, 41, mode='nearest-exact')"], 5, marks=slow),
        pytest.param(["x.tensor_split([4, -2], 2)[1]"], 9, marks=slow),
        pytest.param(
            ["x[:, :, n - 6:]", "torch.cat([x[:, :, -6:], x], 2)", "x[:, :, :n // 2]"], 4, marks=slow
        ),
    ],
)
def test_clamps_hold_on_both_sides(lines, example, device):
    assert_right_at_every_size(SizedProgram(lines, range(1, 15), example), interpreted, device)


def test_a_size_that_rounds_in_a_way_that_we_cannot_follow_is_refused():
    model = plain(lambda x: x.new_ones(math.floor(x.shape[0] * 0.7 + 0.5)))
    with pytest.raises(ProgramError, match="rounding at n = 45"):
        capture_module(model, [torch.ones(9)], ({0: Dim("n", max=100)},))


def test_the_verifier_judges_where_rounding_and_clamping_change():
    model = plain(lambda x: (F.interpolate(x, 224), x[..., :300] * 2))
    graph = capture_module(model, [torch.ones(1, 1, 448)], ({2: Dim("n", min=112, max=1024)},)).graph
    judged = {case.sizes["n"] for case in make_schedule(graph, "cpu", True, "key").cases}
    assert {299, 300, 301} <= judged

    def is_rounded(n):
        return not F.interpolate(torch.arange(float(n))[None, None], 224)[0, 0].equal(
            torch.arange(224) * n // 224
        )

    assert sum(map(is_rounded, judged)) >= 2


@pytest.mark.parametrize("high", [40, 10**7])
def test_bounds_compare_a_size_with_a_clamped_or_divided_self(high):
    bounds = Bounds({"n": (1, high)})
    sizes = [
        parse(text) for text in ("n", "min(n, 6)", "n - min(n, 4)", "n // 2 * 2", "max(n - 3, 1)", "n - 1")
    ]
    for left in sizes:
        for right in sizes:
            holds = all(evaluate(left - right, {"n": n}) <= 0 for n in range(1, 41))
            assert holds or not bounds.at_most(left, right)
        assert bounds.at_most(left, sizes[0])


def test_elements_of_one_vector_combine():
    def rescaled(x, v):
        return (x - v[0]) / (v[1] - v[0])

    call = torch.randn(4, 8), torch.tensor([0.5, 3.0])
    torch.testing.assert_close(build_module(plain(rescaled), call)(*call), rescaled(*call))
