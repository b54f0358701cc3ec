"""Strategies for attention and recurrent layers."""

from typing import Literal, TypeAlias

from stitch.kernels.base import KernelConfig


class Sm80FlashAttention(KernelConfig):
    """Four warps take 64 query rows or, with `few_rows`, share 16. `splits` blocks divide the keys.

    On Hopper up to 16 of those may be `clustered`, which merges their results without a second kernel.
    """

    name: Literal["warp_attention"] = "warp_attention"
    few_rows: bool = False
    stages: int = 2
    splits: int = 1
    clustered: bool = False


class Sm90FlashAttention(KernelConfig):
    """Hopper: persistent blocks whose warpgroups take 64 queries each, and overlap softmax with matmul.

    With `maps_mask`, a first kernel turns a bool mask into bits, and tiles that it hides are skipped.
    """

    name: Literal["hopper_attention"] = "hopper_attention"
    tile_queries: int = 128
    tile_keys: int = 128
    maps_mask: bool = False


class ShortAttention(KernelConfig):
    """For a handful of keys: a few threads take a query, without tensor cores."""

    name: Literal["short_attention"] = "short_attention"


class ResidentRecurrent(KernelConfig):
    """Hopper: `cluster` blocks hold a recurrent layer's weights in registers, `team` threads a unit."""

    name: Literal["resident_recurrent"] = "resident_recurrent"
    cluster: int
    team: int


class TensorRecurrent(KernelConfig):
    """Hopper: a cluster takes `groups` of `sequences` on the tensor cores, `units` of the state a block.

    Stacked layers run at once, and tell each other how far they are every `run` steps.
    """

    name: Literal["tensor_recurrent"] = "tensor_recurrent"
    units: int = 32
    sequences: int = 8
    groups: int = 1
    run: int = 4


AttentionStrategy: TypeAlias = Sm80FlashAttention | Sm90FlashAttention | ShortAttention
RecurrentStrategy: TypeAlias = ResidentRecurrent | TensorRecurrent
