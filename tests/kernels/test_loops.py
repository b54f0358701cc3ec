import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.nn import functional as F

from stitch.ir.graph import Precision
from stitch.ir.precision import using_precision
from stitch.kernels.loops.loops import Loops
from stitch.kernels.registry import step_source
from stitch.planning.planner import make_plan
from stitch.schedule.access_patterns import overlapping_windows
from stitch.target.spec import Target
from tests.kernels.checks import Function, check, everywhere
from tests.support import DEVICES, capture_module, target_for

pytestmark = pytest.mark.parametrize("device", DEVICES)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.mark.parametrize(
    "strategy",
    [
        Loops(vector_width=1, threads_per_row=96, block_size=96),
        pytest.param(Loops(), marks=pytest.mark.slow),
        Loops(vector_width=8, threads_per_row=32, block_size=64),
        pytest.param(Loops(vector_width=4, threads_per_row=8, block_size=32), marks=pytest.mark.slow),
        pytest.param(Loops(vector_width=2, threads_per_row=128, block_size=128), marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_a_residual_and_its_norm_are_one_kernel(device, strategy):
    def residual_norm(x, y, scale):
        return x + y, F.layer_norm(x + y, (200,), scale)

    model = Function(residual_norm, scale=torch.randn(200, dtype=torch.bfloat16))
    calls = [torch.randn(2, rows, 200, dtype=torch.bfloat16).unbind() for rows in (7, 1, 33)]
    rows = {0: Dim("rows", min=1, max=64)}
    plan = check(model, *calls, device=device, dynamic=[rows, rows], strategies=everywhere(strategy))
    assert len(plan.steps) == 1


def test_softmax_over_a_dynamic_length(device):
    calls = [[torch.randn(3, length) * 30] for length in (40, 1, 777)]
    plan = check(
        Function(lambda x: x.softmax(1)), *calls, device=device, dynamic=[{1: Dim("n", min=1, max=999)}]
    )
    assert len(plan.steps) == 1


@pytest.mark.parametrize(
    "strategy",
    [
        Loops(vector_width=4, threads_per_row=16, block_size=128),
        pytest.param(Loops(vector_width=2, threads_per_row=2, block_size=256), marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_reductions_across_memory(device, strategy):
    model = Function(lambda x: (x.log_softmax(1), x.argmax(1), x.amin(1)))
    check(model, [torch.randn(3, 37, 20)], device=device, strategies=everywhere(strategy))


@pytest.mark.parametrize(
    ("dtype", "strategy"),
    [
        (torch.float32, Loops(vector_width=4, threads_per_row=4, block_size=128)),
        pytest.param(
            torch.float32, Loops(vector_width=1, threads_per_row=16, block_size=64), marks=pytest.mark.slow
        ),
        pytest.param(
            torch.bfloat16, Loops(vector_width=8, threads_per_row=2, block_size=256), marks=pytest.mark.slow
        ),
        pytest.param(
            torch.float64, Loops(vector_width=4, threads_per_row=8, block_size=512), marks=pytest.mark.slow
        ),
    ],
    ids=str,
)
def test_a_result_that_runs_down_the_rows_is_handed_across_the_block(device, dtype, strategy):
    model = Function(lambda x: (x.softmax(2).mT.contiguous(), x.amax(2)))
    calls = [[torch.randn(2, rows, 104).to(dtype)] for rows in (75, 3, 129)]
    dynamic = [{1: Dim("rows", min=2, max=256)}]
    plan = check(model, *calls, device=device, dynamic=dynamic, strategies=everywhere(strategy))
    assert any("transpose_rows" in step_source(plan, step) for step in plan.steps)


@pytest.mark.slow
@pytest.mark.parametrize(("arch", "steps"), [("sm_80", 4), ("sm_90", 2)])
def test_long_reductions_are_split_or_shared_by_a_cluster(device, arch, steps):
    model = Function(lambda x, y: (x.square().sum(), y.amax(0)))
    plan = check(model, [torch.randn(70_001), torch.randn(3500, 12)], device=device, target=Target(arch=arch))
    assert len(plan.steps) == steps


def test_a_training_batch_norm_reads_its_data_once_for_both_statistics(device):
    calls = [[torch.randn(rows, 12) + 300] for rows in (3503, 1024, 77)]
    dynamic = [{0: Dim("rows", min=2, max=4096)}]
    plan = check(torch.nn.BatchNorm1d(12), *calls, device=device, dynamic=dynamic, tolerance=1e-4)
    # The counter, the two stages of the statistics with the running ones, and the result.
    assert len(plan.steps) == 4


@pytest.mark.parametrize("arch", ["sm_80", pytest.param("sm_90", marks=pytest.mark.slow)])
def test_a_long_variance_of_shifted_data(device, arch):
    x = torch.randn(3, 70_001) * 0.01 + 100
    x[1, 0] = 150
    check(
        Function(lambda x: (x[::2].var(1), x.var())),
        [x],
        device=device,
        tolerance=1e-4,
        target=Target(arch=arch),
    )


def test_a_transposing_step_is_tiled_at_any_size(device):
    calls = [[torch.randn(2, rows, cols)] for rows, cols in ((52, 37), (4, 2), (36, 101))]
    dynamic = [{1: 4 * Dim("quads", min=1, max=64), 2: Dim("cols", min=2, max=256)}]
    plan = check(Function(lambda x: x.mT.contiguous() * 2), *calls, device=device, dynamic=dynamic)
    assert "pitch()" in step_source(plan, plan.steps[0])


@pytest.mark.slow
def test_counters_that_are_also_results(device):
    def count(a, b, c):
        return a.add_(1).sum() * 0, b.mul_(3), c.sub_(2)

    check(Function(count), [torch.randint(9, (5,)) for _ in range(3)], device=device)


def test_counters_are_updated_in_place_by_one_step(device):
    def silently(a, b, c, x):
        a.add_(1), b.mul_(3), c.sub_(2)
        return -x

    plan = check(Function(silently), [torch.randint(9, (5,)) for _ in range(4)], device=device)
    assert len(plan.steps) == 2


def test_argmax_takes_the_first_tie_and_nan(device):
    x = torch.randint(3, (5, 100)).float()
    x[1, [40, 70]] = torch.nan
    x[2] = -torch.inf
    check(Function(lambda x: (x.argmax(1), x.argmin(1), x.amax(1))), [x], device=device)


def test_padding_concatenation_and_broadcasts_that_split_a_vector(device):
    def ragged(x, y):
        return torch.cat([F.pad(x, (3, 2), value=1.5), x.flip(1) * y, x[:, 1:7]], 1) + y

    check(Function(ragged), [torch.randn(4, 10).half(), torch.randn(4, 1).half()], device=device)


@pytest.mark.slow
def test_pooling_and_convolutions(device):
    def network(x, dense, depthwise, transposed):
        x = F.max_pool2d(F.conv2d(x, dense, padding=1).relu(), 3, 2, 1)
        return F.conv_transpose2d(F.conv2d(x, depthwise, groups=8, dilation=2), transposed, None, 2, 1, 1, 2)

    shapes = {"dense": (8, 3, 3, 3), "depthwise": (8, 1, 2, 2), "transposed": (8, 6, 3, 2)}
    model = Function(network, **{name: torch.randn(shape) for name, shape in shapes.items()})
    with using_precision(Precision()):
        check(model, [torch.randn(2, 3, 11, 9)], device=device)


@pytest.mark.parametrize(
    "dtype",
    [
        torch.float16,
        pytest.param(torch.float32, marks=pytest.mark.slow),
        pytest.param(torch.int64, marks=pytest.mark.slow),
    ],
)
def test_gathers_and_scatters(device, dtype):
    def shuffle(table, index):
        rows = table[index]
        return rows, table.index_add(0, index.abs(), rows), table.gather(1, index.abs().expand(6, 9) % 8)

    table = torch.randint(-9, 9, (6, 8)).to(dtype)
    check(Function(shuffle), [table, torch.tensor([5, -1, 0, 2, 2, -5, 3, 3, 3])], device=device)


def test_inputs_that_swap_their_values(device):
    def swap(a, b):
        old = a.clone()
        a.copy_(b)
        b.copy_(old)
        b[1:] += b[:-1].clone()
        return old * 2

    check(Function(swap), torch.randn(2, 300).unbind(), device=device)


def test_integer_and_float_division_round_as_in_pytorch(device):
    def divide(a, b):
        return a // b, a % b, torch.div(a, b, rounding_mode="trunc"), a.double() // b, (a * 0.5).double() % b

    a, b = torch.cartesian_prod(torch.arange(-7, 8), torch.tensor([-3, -1, 1, 2])).T.contiguous()
    check(Function(divide), [a, b], device=device)


def test_names_that_cpp_reserves(device):
    model = Function(
        lambda x, **w: x * w["default"] + w["element"], default=torch.randn(8), element=torch.randn(8)
    )
    check(model, [torch.randn(3, 8)], device=device, dynamic=[{0: Dim("row", min=1, max=9)}])


def test_a_broadcast_table_lies_as_its_reader_wants_it(device):
    model = Function(lambda x, angles: x * angles.T.cos(), angles=torch.randn(16, 24))
    plan = check(model, [torch.randn(3, 24, 16)], device=device)
    assert [plan.buffers[step.writes[0]].strides for step in plan.packing] == [(16, 1)]


class ChannelsLast(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        return F.silu(self.layer(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1))


@pytest.mark.parametrize(
    ("layer", "strategy"),
    [
        (nn.MaxPool2d(5, (1, 1), 2), Loops(vector_width=4, windows=7)),
        pytest.param(nn.MaxPool2d(3, 2, 1), Loops(vector_width=2, windows=7), marks=pytest.mark.slow),
    ],
    ids=["stride 1", "stride 2"],
)
def test_neighbouring_windows_share_a_thread(device, layer, strategy):
    calls = [[torch.randn(batch, 5, 14, 8)] for batch in (3, 1)]
    dynamic = [{0: Dim("batch", min=1, max=8)}]
    plan = check(
        ChannelsLast(layer),
        *calls,
        device=device,
        dynamic=dynamic,
        strategies=everywhere(strategy),
        tolerance=1e-5,
    )
    assert [overlapping_windows(plan, step) for step in plan.steps] == [
        (8, 14 if layer.stride == (1, 1) else 7)
    ]


@pytest.mark.slow
def test_what_a_window_rereads_is_computed_once_and_an_interpolation_is_one_step(device):
    def model(x, w, taps):
        hidden = (x @ w).clamp(0, 6).permute(0, 3, 1, 2)
        return F.interpolate(
            F.conv2d(F.pad(hidden, (1, 1, 1, 1)), taps, groups=8), scale_factor=2, mode="bilinear"
        )

    weights = {"w": torch.randn(8, 8), "taps": torch.randn(8, 1, 3, 3)}
    product, window, interpolation = check(
        Function(model, **weights), [torch.randn(2, 5, 6, 8)], device=device
    ).steps
    assert "minimum" in product.reason and "minimum" not in window.reason and "gather" in interpolation.reason


@pytest.mark.parametrize(("stride", "steps"), [(1, 1), (2, 2)], ids=["every row once", "half of them twice"])
def test_a_norm_writes_its_rows_into_shifted_windows(device, stride, steps):
    def windows(x, y):
        rows = F.layer_norm(x + y, (32,)).roll((-1, -1), (1, 2))[:, ::stride].repeat(1, stride, 1, 1)
        return x + y, rows.unflatten(2, (2, 3)).unflatten(1, (2, 3)).transpose(2, 3).reshape(-1, 9, 32)

    calls = [torch.randn(2, count, 6, 6, 32).unbind() for count in (2, 1, 5)]
    batch = {0: Dim("batch", min=1, max=8)}
    assert len(check(Function(windows), *calls, device=device, dynamic=[batch, batch]).steps) == steps


def test_a_thread_takes_several_rows_of_a_pool_of_odd_length(device):
    model = Function(lambda x: F.max_pool1d(x, 4, 1, 2, 3) + 1)
    calls = [[torch.randn(count, 4, 38)] for count in (2, 1, 5)]
    batch = {0: Dim("batch", min=1, max=8)}
    check(model, *calls, device=device, dynamic=[batch], strategies=everywhere(Loops(windows=4)))


@pytest.mark.parametrize(("width", "vector_width"), [(4095, 1), (4096, 4)])
def test_long_sums_side_by_side_take_vectors_only_of_whole_lines(device, width, vector_width):
    graph = capture_module(Function(lambda x: x.sum(1)), [torch.empty(40, 512, width)]).graph
    (step,) = make_plan(graph, target_for(device)).steps
    assert step.strategy.vector_width == vector_width
