import pytest
import torch
from torch.export import Dim

from stitch.ir import ops
from stitch.ir.packed_weights import WeightFormat
from stitch.kernels.gemm.cublaslt import CublasLtGemm
from stitch.kernels.gemm.sm80_packed import Sm80PackedGemm
from stitch.kernels.gemm.sm90_cluster_split_k import ClusterSplitKGemm
from stitch.kernels.gemm.sm90_packed import Sm90PackedGemm
from stitch.kernels.gemm.sm90_persistent import PersistentGemm
from stitch.kernels.gemm.sm90_skinny import SkinnyGemm
from stitch.kernels.gemm.sm90_split_k import SplitKGemm
from stitch.planning.planner import make_plan
from stitch.reference import interpreter
from stitch.target.spec import Target
from tests.kernels.checks import Function, assert_close, check, everywhere
from tests.kernels.quantized import Gated, Narrow, Side, WeightOnly
from tests.support import DEVICES, capture_module

BF16, FP16 = torch.bfloat16, torch.float16
slow = pytest.mark.slow

# A layer's settings, and the form that it is packed in.
WEIGHT_ONLY = {
    "int4": ({}, WeightFormat("int4", "offset", 128, 8)),
    "int4 with offsets": ({"shift": "offset", "group": 32}, WeightFormat("int4", "offset", 32, 8)),
    "signed int4": (
        {"codes": "signed_int4", "shift": None, "group": 256},
        WeightFormat("int4", "offset", 128, 8),
    ),
    "int4 in words": (
        {"codes": "int32_nibbles", "shift": "integer_zero", "group": 64, "dtype": FP16},
        WeightFormat("int4", "integer_zero", 64),
    ),
    "int4 with any zero": ({"shift": "zero", "group": 16}, WeightFormat("int4", "zero", 16)),
    "int4 with float32 scales": (
        {"shift": "zero", "scale_dtype": torch.float32},
        WeightFormat("int4", "offset"),
    ),
    "int8": ({"codes": "int8", "shift": None, "group": None}, WeightFormat("int8")),
    "int8 in float16": (
        {"codes": "int8", "shift": None, "group": None, "dtype": FP16},
        WeightFormat("int8", "offset"),
    ),
    "uint8": ({"codes": "uint8"}, WeightFormat("int8", "offset")),
    "int8 with zeros": ({"codes": "int8", "shift": "integer_zero"}, WeightFormat("int8", "integer_zero")),
    "e4m3": ({"codes": "e4m3", "shift": None, "group": None}, WeightFormat("e4m3")),
    "e4m3 by group": (
        {"codes": "e4m3", "shift": None, "scale_dtype": torch.float32},
        WeightFormat("e4m3", "offset"),
    ),
}
NARROW = {
    "FP8 by row": {"bias": True},
    "FP8 by tensor": {"by": "tensor"},
    "FP8 by block": {"by": "block"},
    "FP8 to float16": {"dtype": FP16},
    "int8": {"codes": torch.int8},
}


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def planned(model, args, arch="sm_90"):
    """The plan, once the interpreter has shown that its graph computes what the captured one does."""
    captured = capture_module(model, args)
    plan = make_plan(captured.graph, Target(arch=arch))
    results = []
    for graph in (captured.graph, plan.graph):
        sources = {x.name: captured.weights[x.op.key] for x in graph.weights}
        sources |= {x.name: value for x, value in zip(graph.inputs, args, strict=True)}
        results.append(interpreter.run(graph, sources, {}, exact=True)[graph.outputs[0]])
    assert_close(*results, tolerance=1e-6)
    return plan


def heavy_ops(plan):
    return [node.op for step in plan.steps if (node := plan.heavy_op(step))]


@pytest.mark.parametrize("name", WEIGHT_ONLY)
def test_weights_are_found_by_structure_and_never_widened(name):
    settings, form = WEIGHT_ONLY[name]
    plan = planned(WeightOnly(512, 40, **settings), [torch.randn(3, 512).to(settings.get("dtype", BF16))])
    assert heavy_ops(plan) == [ops.PackedMatmul(form)]
    (step,) = plan.steps
    read = sum(plan.graph[x].type.nbytes for x in step.reads if plan.is_weight(x))
    assert read <= 48 * 512 * (form.bits / 8 + 4 / form.group_size * (1 + ("scale_dtype" in settings))) + 80


@pytest.mark.parametrize("name", NARROW)
@pytest.mark.parametrize("arch", ["sm_90", "sm_80"])
def test_8_bit_operands_reach_the_tensor_cores(name, arch):
    layer = Narrow(272, 136, **NARROW[name])
    plan = planned(layer, layer.inputs(5), arch)
    (op,) = heavy_ops(plan)
    expected = ops.NarrowMatmul if arch == "sm_90" else ops.Matmul if "block" in name else ops.PackedMatmul
    assert type(op) is expected
    assert all(x.nbytes < 2 * 272 * 136 for x in plan.storages.values() if x.kind == "packed")


@pytest.mark.parametrize(
    "make", [lambda: WeightOnly(256, 128), lambda: Narrow(256, 256), lambda: Narrow(256, 256, "block")]
)
def test_a_gated_pair_is_one_step(make):
    model = Gated(make)
    args = model.up.inputs(4) if isinstance(model.up, Narrow) else [torch.randn(4, 256).bfloat16()]
    plan = planned(model, args)
    assert [type(op) for op in heavy_ops(plan)] in ([ops.PackedMatmul], [ops.NarrowMatmul])
    assert plan.steps[-1].epilogue.column_ratio == 2


def test_scales_that_vary_inside_16_rows_stay_plain_maths():
    plan = planned(WeightOnly(64, 24, group=8), [torch.randn(3, 64).bfloat16()])
    assert heavy_ops(plan) == [ops.Matmul()]


UNMATCHED = {
    "float32 activations": ({"codes": "int8", "shift": None, "group": None}, torch.float32),
    "float32 with nibbles": ({"shift": "zero"}, torch.float32),
    "short groups": ({"group": 8}, BF16),
}


@pytest.mark.parametrize("name", UNMATCHED)
@pytest.mark.parametrize("rows", [1, 5])
def test_weights_that_no_kernel_reads_are_stored_narrow(name, rows):
    settings, dtype = UNMATCHED[name]
    model = WeightOnly(256, 256, dtype=dtype, **settings)
    plan = planned(model, [torch.randn(rows, 256).to(dtype)])
    stored = sum(x.nbytes for x in plan.storages.values() if x.kind in ("weight", "packed"))
    assert stored <= sum(x.nbytes for x in model.buffers())
    assert len(plan.steps) == (1 if rows == 1 else 2)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("rows", [1, pytest.param(5, marks=slow)])
def test_weights_that_no_kernel_reads_run(device, rows):
    model = Side((WeightOnly(256, 72, dtype=dtype, **x) for x, dtype in UNMATCHED.values()), 1)
    check(model, [torch.randn(rows, 256).to(dtype) for _, dtype in UNMATCHED.values()], device=device)


def test_a_difference_that_wraps_is_no_zero_point():
    class Wrapping(WeightOnly):
        def forward(self, x):
            return x @ ((self.stored - self.second * 8).bfloat16() * self.scale).T

    model = Wrapping(128, 16, "int8", "integer_zero", None)
    assert heavy_ops(planned(model, [torch.randn(3, 128).bfloat16()])) == [
        ops.PackedMatmul(WeightFormat("int8"))
    ]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("rows", [3, pytest.param(40, marks=slow), pytest.param(300, marks=slow)])
def test_every_weight_format_runs(device, rows):
    settings = [x for x, _ in WEIGHT_ONLY.values()]
    model = Side((WeightOnly(784 - 16 * (at % 2), 72, **x) for at, x in enumerate(settings)), 1)
    check(
        model,
        [
            torch.randn(rows, x.k).to(y.get("dtype", BF16))
            for x, y in zip(model.layers, settings, strict=True)
        ],
        device=device,
    )


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("rows", [3, pytest.param(40, marks=slow), pytest.param(300, marks=slow)])
def test_every_narrow_gemm_runs(device, rows):
    model = Side([Narrow(784, 264, **x) for x in NARROW.values()], 2)
    check(model, [x for layer in model.layers for x in layer.inputs(rows)], device=device)


@slow
@pytest.mark.parametrize("device", DEVICES)
def test_one_packing_serves_every_number_of_rows(device):
    calls = [[torch.randn(rows, 512).bfloat16()] for rows in (2, 1, 9, 17, 130, 600)]
    plan = check(
        Gated(lambda: WeightOnly(512, 128)), *calls, device=device, dynamic=[{0: Dim("rows", max=1024)}]
    )
    assert [x.up_to for x in plan.steps[0].variants] == [2, 16, 128, 1024]


def packed(kernel, tile_m, tile_n, warps_n, warps_k, stages, **more):
    return kernel(tile_m=tile_m, tile_n=tile_n, warps_n=warps_n, warps_k=warps_k, stages=stages, **more)


@slow
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("rows", "strategy"),
    [
        (1, packed(Sm90PackedGemm, 1, 32, 2, 4, 2, late_pdl=True)),
        (3, packed(Sm90PackedGemm, 4, 224, 7, 1, 3, split_k=8)),
        (13, packed(Sm90PackedGemm, 16, 128, 4, 2, 2, split_k=4)),
        (50, packed(Sm90PackedGemm, 32, 64, 4, 2, 3, split_k=2)),
        (150, packed(Sm90PackedGemm, 128, 256, 8, 1, 2)),
        (300, packed(Sm90PackedGemm, 256, 128, 8, 1, 2)),
        (1, packed(Sm80PackedGemm, 1, 32, 1, 8, 2)),
        (150, packed(Sm80PackedGemm, 64, 128, 4, 1, 2)),
    ],
    ids=str,
)
def test_every_kind_of_packed_tile(device, rows, strategy):
    model = Side(
        [WeightOnly(1392, 264, shift="offset", group=64), WeightOnly(1392, 264, "int8", None, None)], 1
    )
    target = Target(arch=strategy.name.replace("sm", "sm_")[:5])
    inputs = [torch.randn(rows, 1392).bfloat16() for _ in model.layers]
    check(model, inputs, device=device, strategies=everywhere(strategy), target=target)


@slow
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("rows", "strategy"),
    [
        (5, SkinnyGemm(tile_m=8, tile_n=32, k_tiles_per_stage=4, stages=2, split_k=2)),
        (13, SkinnyGemm(tile_m=16, tile_n=224, stages=3)),
        (30, ClusterSplitKGemm(tile_m=32, tile_n=64, stages=6, split_k=4)),
        (100, ClusterSplitKGemm(tile_m=128, tile_n=128, stages=5, multicast="a")),
        (200, SplitKGemm(tile_m=128, tile_n=64, stages=4, split_k=2)),
        (300, PersistentGemm(tile_m=128, tile_n=128, stages=4, multicast="b")),
        (300, CublasLtGemm()),
    ],
    ids=str,
)
def test_every_kernel_takes_8_bit_operands(device, rows, strategy):
    if strategy == CublasLtGemm():
        layers = [Narrow(1408, 384, **NARROW[name]) for name in NARROW if name.startswith("FP8")]
    else:
        layers = [Narrow(1392, 264, **x) for x in NARROW.values()]
    inputs = [x for layer in layers for x in layer.inputs(rows)]
    check(Side(layers, 2), inputs, device=device, strategies=everywhere(strategy))


@slow
@pytest.mark.parametrize("device", DEVICES)
def test_an_infinity_or_a_large_mean_in_few_rows_of_int4(device):
    model = Side([WeightOnly(512, 64, shift="offset", dtype=dtype) for dtype in (BF16, FP16)], 1)
    x = torch.randn(4, 512) + 100
    spiked = x.index_put((torch.tensor(1), torch.tensor(200)), torch.tensor(torch.inf))
    check(model, *([each.bfloat16(), each.half()] for each in (x, spiked)), device=device)


@pytest.mark.parametrize("device", DEVICES)
def test_int8_sums_that_are_used_as_integers_are_exact(device):
    a, b = (torch.randint(100, 128, (rows, 2064), dtype=torch.int8) for rows in (24, 40))
    plan = check(Function(lambda a, b: torch._int_mm(a, b.T) - 3), [a, b], device=device)
    assert heavy_ops(plan) == [ops.NarrowMatmul()] * 3


def test_a_product_that_a_zero_point_cancels_keeps_its_digits():
    class Asymmetric(Narrow):
        def forward(self, x, x_scale):
            w = self.stored.to(x_scale.dtype)
            return ((x.to(w.dtype) @ w.T + 100 * w.sum(1)) * x_scale).bfloat16()

    for layer, dtype in ((Narrow, "bfloat16"), (Asymmetric, "float32")):
        model = layer(64, 32, codes=torch.int8)
        plan = planned(model, model.inputs(4))
        assert [node.dtype for step in plan.steps if (node := plan.heavy_op(step))] == [dtype]
