"""The named ways to code a step. Changing a step's strategy never changes what it reads or writes."""

from typing import Annotated, TypeAlias

from pydantic import Field

from stitch.kernels.conv.configs import DirectConvolution, SlidingConvolution
from stitch.kernels.gemm.configs import (
    FewRowsMatmul,
    LibraryMatmul,
    PersistentMatmul,
    SplitMatmul,
    StreamingMatmul,
)
from stitch.kernels.generic_configs import InPyTorch, Loops
from stitch.kernels.sequence_configs import (
    AttentionStrategy,
    HopperAttention,
    RecurrentStrategy,
    ResidentRecurrent,
    ShortAttention,
    TensorRecurrent,
    WarpAttention,
)

__all__ = [
    "DirectConvolution",
    "FewRowsMatmul",
    "HopperAttention",
    "InPyTorch",
    "LibraryMatmul",
    "Loops",
    "PersistentMatmul",
    "ResidentRecurrent",
    "ShortAttention",
    "SlidingConvolution",
    "SplitMatmul",
    "Strategy",
    "StreamingMatmul",
    "TensorRecurrent",
    "TiledMatmul",
    "WarpAttention",
]  # fmt: skip

TiledMatmul: TypeAlias = PersistentMatmul | StreamingMatmul | SplitMatmul | SlidingConvolution | FewRowsMatmul
Strategy: TypeAlias = Annotated[
    Loops
    | DirectConvolution
    | LibraryMatmul
    | TiledMatmul
    | AttentionStrategy
    | RecurrentStrategy
    | InPyTorch,
    Field(discriminator="name"),
]
