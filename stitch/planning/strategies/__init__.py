"""The named ways to code a step. Changing a step's strategy never changes what it reads or writes."""

from typing import Annotated, TypeAlias

from pydantic import Field

from stitch.planning.strategies.convolution import DirectConvolution, SlidingConvolution
from stitch.planning.strategies.generic import InPyTorch, Loops
from stitch.planning.strategies.matmul import (
    FewRowsMatmul,
    LibraryMatmul,
    PersistentMatmul,
    SplitMatmul,
    StreamingMatmul,
)
from stitch.planning.strategies.sequences import (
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
