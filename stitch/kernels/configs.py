"""The named ways to code a step. Changing a step's strategy never changes what it reads or writes."""

from typing import Annotated, TypeAlias

from pydantic import BeforeValidator, Field

from stitch.kernels.conv.configs import DirectConvolution, SlidingConvolution
from stitch.kernels.gemm.configs import (
    ClusterSplitKGemm,
    CublasLtGemm,
    PersistentGemm,
    SkinnyGemm,
    SplitKGemm,
)
from stitch.kernels.generic_configs import InPyTorch, Loops
from stitch.kernels.sequence_configs import (
    AttentionStrategy,
    RecurrentStrategy,
    ResidentRecurrent,
    ShortAttention,
    Sm80FlashAttention,
    Sm90FlashAttention,
    TensorRecurrent,
)
from stitch.schedule.upgrade import upgrade_strategy

__all__ = [
    "ClusterSplitKGemm",
    "CublasLtGemm",
    "DirectConvolution",
    "InPyTorch",
    "Loops",
    "PersistentGemm",
    "ResidentRecurrent",
    "ShortAttention",
    "SkinnyGemm",
    "SlidingConvolution",
    "Sm80FlashAttention",
    "Sm90FlashAttention",
    "SplitKGemm",
    "Strategy",
    "TensorRecurrent",
    "TiledGemm",
]  # fmt: skip

TiledGemm: TypeAlias = PersistentGemm | ClusterSplitKGemm | SplitKGemm | SlidingConvolution | SkinnyGemm
Strategy: TypeAlias = Annotated[
    Loops | DirectConvolution | CublasLtGemm | TiledGemm | AttentionStrategy | RecurrentStrategy | InPyTorch,
    Field(discriminator="name"),
    BeforeValidator(upgrade_strategy),
]
