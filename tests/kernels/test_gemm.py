import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.nn import functional as F

from stitch.ir.graph import Precision
from stitch.ir.precision import using_precision
from stitch.kernels.gemm.cublaslt import CublasLtGemm
from stitch.kernels.gemm.sm90_cluster_split_k import ClusterSplitKGemm
from stitch.kernels.gemm.sm90_persistent import PersistentGemm
from stitch.kernels.gemm.sm90_ping_pong import PingPongGemm
from stitch.kernels.gemm.sm90_skinny import SkinnyGemm
from stitch.kernels.gemm.sm90_split_k import SplitKGemm
from stitch.kernels.registry import step_source
from tests.kernels.checks import Function, check, everywhere
from tests.support import DEVICES, target_for

pytestmark = pytest.mark.parametrize("device", DEVICES)

STRATEGIES = [
    CublasLtGemm(algorithm=2),
    SkinnyGemm(tile_m=8, tile_n=64, k_tiles_per_stage=2, stages=4, split_k=2, late_pdl=True),
    SplitKGemm(tile_m=128, tile_n=128, stages=4, multicast="b", split_k=3),
    ClusterSplitKGemm(tile_m=16, tile_n=64, stages=4, split_k=2, prefetch=2),
    PingPongGemm(tile_m=128, tile_n=192, stages=5, multicast="b"),
    *(
        pytest.param(strategy, marks=pytest.mark.slow)
        for strategy in [
            PersistentGemm(tile_m=128, tile_n=256, stages=4, multicast="b", group_m=2, epilogue_subtiles=2),
            PersistentGemm(tile_m=64, tile_n=192, stages=4, multicast="a"),
            SkinnyGemm(tile_m=16, tile_n=32, k_tiles_per_stage=4, stages=2, split_k=4),
            SkinnyGemm(tile_m=16, tile_n=224, stages=2),
            SplitKGemm(tile_m=64, tile_n=192, stages=4, multicast="a", split_k=7),
            PersistentGemm(tile_m=128, tile_n=256, stages=3, multicast="b"),
            PersistentGemm(tile_m=128, tile_n=64, stages=5),
            ClusterSplitKGemm(tile_m=128, tile_n=128, stages=4, multicast="a", split_k=4),
            ClusterSplitKGemm(tile_m=64, tile_n=32, stages=6, multicast="b"),
            ClusterSplitKGemm(tile_m=192, tile_n=144, stages=5, multicast="a"),
            ClusterSplitKGemm(tile_m=64, tile_n=80, stages=8, multicast="a"),
            ClusterSplitKGemm(tile_m=128, tile_n=96, stages=8, split_k=2),
            ClusterSplitKGemm(tile_m=64, tile_n=128, stages=9, multicast="both"),
            PersistentGemm(tile_m=128, tile_n=160, stages=5, epilogue_warps=7),
            PersistentGemm(tile_m=128, tile_n=224, stages=4, multicast="a", epilogue_subtiles=2),
            PingPongGemm(tile_m=64, tile_n=256, stages=4),
            ClusterSplitKGemm(tile_m=32, tile_n=48, stages=12, split_k=2),
            ClusterSplitKGemm(tile_m=8, tile_n=32, stages=12, split_k=8),
        ]
    ),
]


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def needs_kernel(device, strategy):
    if not isinstance(strategy, CublasLtGemm) and not target_for(device).has("wgmma"):
        pytest.skip("needs a Hopper GPU")


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up, self.down = nn.Linear(200, 328), nn.Linear(200, 328), nn.Linear(328, 200)

    def forward(self, x):
        return x + self.down(F.silu(self.gate(x)) * self.up(x))


@pytest.mark.parametrize("strategy", STRATEGIES, ids=str)
def test_a_gated_mlp_is_two_matmuls_at_any_row_count(device, strategy):
    needs_kernel(device, strategy)
    example = 5 if getattr(strategy, "tile_m", 64) < 64 else 131
    counts = (example, 1, 17, 128, 300, *[20_011] * (device == "cuda"))
    calls = [[torch.randn(rows, 200).bfloat16()] for rows in counts]
    dynamic = [{0: Dim("rows", min=1, max=30_000)}]
    plan = check(Gated().bfloat16(), *calls, device=device, dynamic=dynamic, strategies=everywhere(strategy))
    assert [step.epilogue.column_ratio for step in plan.steps] == [2, 1]


@pytest.mark.parametrize(
    "strategy",
    [
        PersistentGemm(tile_m=128, tile_n=128, stages=4, multicast="b"),
        pytest.param(ClusterSplitKGemm(tile_m=64, tile_n=64, stages=4, split_k=2), marks=pytest.mark.slow),
        pytest.param(SkinnyGemm(tile_m=16, tile_n=48, k_tiles_per_stage=2, stages=2), marks=pytest.mark.slow),
    ],
    ids=str,
)
@pytest.mark.parametrize("dtype", [torch.float32, pytest.param(torch.float16, marks=pytest.mark.slow)])
def test_a_weight_stored_by_columns_and_an_odd_width(device, strategy, dtype):
    needs_kernel(device, strategy)
    model = Function(lambda x, w: (x @ w).tanh().T, w=(torch.randn(72, 199) / 9).to(dtype))
    with using_precision(Precision(tf32_matmul=True)):
        check(
            model,
            [torch.randn(150, 72).to(dtype)],
            device=device,
            strategies=everywhere(strategy),
            tolerance=4e-3,
        )


def test_library_epilogues(device):
    def layers(x, y, w0, w1, w2, w3, b):
        return (
            F.linear(x, w0, b).relu(),
            F.gelu(F.linear(x[3:], w1, b), approximate="tanh"),
            F.linear(x[1:], w2) * 0.25 + b + y,
            F.gelu(F.linear(x[2:], w3, b)),  # The library lacks GELU by erf.
        )

    weights = {f"w{number}": torch.randn(48, 40).half() / 6 for number in range(4)}
    model = Function(layers, b=torch.randn(48).half(), **weights)
    x, y = torch.randn(33, 40).half(), torch.randn(32, 48).half()
    poisoned = x.clone()
    poisoned[3, 5] = torch.nan
    plan = check(model, [x, y], [poisoned, y], device=device, strategies=everywhere(CublasLtGemm()))
    signs = ["kRelu", "kGeluTanh", ".scale = 0.25", ".residual", ".bias", "ThenEpilogue"]
    assert [[sign for sign in signs if sign in step_source(plan, step)] for step in plan.steps] == [
        ["kRelu", ".bias"],
        ["kGeluTanh", ".bias"],
        [".scale = 0.25", ".residual", ".bias"],
        ["ThenEpilogue"],
    ]


@pytest.mark.parametrize(
    "dtype", [torch.float32, pytest.param(torch.float64, marks=pytest.mark.slow), torch.int32]
)
def test_batched_transposed_and_sliced_operands(device, dtype):
    if device == "cuda" and not dtype.is_floating_point:
        pytest.skip("PyTorch has no integer matmul on a GPU to compare with")
    model = Function(lambda a, b: a.transpose(2, 3)[..., 1:] @ b[:, :, 2:9].expand(2, 3, 7, 5))
    check(
        model,
        [torch.randint(9, (2, 3, 8, 6)).to(dtype), torch.randint(9, (1, 3, 9, 5)).to(dtype)],
        device=device,
    )
