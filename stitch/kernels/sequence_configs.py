"""Strategies for attention and recurrent layers."""

from typing import Literal, TypeAlias

from stitch.kernels.base import KernelConfig


class Sm80FlashAttention(KernelConfig):
    """Four warps take 64 query rows or, with `decode`, share 16. `kv_splits` blocks divide the keys.

    On Hopper up to 16 of those may be `clustered`, which merges their results without a second kernel.
    """

    name: Literal["sm80_flash_attention"] = "sm80_flash_attention"
    decode: bool = False
    stages: int = 2
    kv_splits: int = 1
    clustered: bool = False


class Sm90FlashAttention(KernelConfig):
    """Hopper: persistent blocks whose warpgroups take 64 queries each, and overlap softmax with matmul.

    With `maps_mask`, a first kernel turns a bool mask into bits, and tiles that it hides are skipped.
    """

    name: Literal["sm90_flash_attention"] = "sm90_flash_attention"
    tile_queries: int = 128
    tile_keys: int = 128
    maps_mask: bool = False


class ShortAttention(KernelConfig):
    """For a handful of keys: a few threads take a query, without tensor cores."""

    name: Literal["short_attention"] = "short_attention"


class ResidentRecurrent(KernelConfig):
    """Hopper: `cluster_size` blocks hold a recurrent layer's weights in registers."""

    name: Literal["resident_recurrent"] = "resident_recurrent"
    cluster_size: int
    threads_per_unit: int


class TensorRecurrent(KernelConfig):
    """Hopper: a cluster takes `groups` of `sequences` on the tensor cores, `units` of the state a block.

    Stacked layers run at once, and tell each other how far they are every `sync_steps` steps.
    """

    name: Literal["tensor_recurrent"] = "tensor_recurrent"
    units: int = 32
    sequences: int = 8
    groups: int = 1
    sync_steps: int = 4


AttentionStrategy: TypeAlias = Sm80FlashAttention | Sm90FlashAttention | ShortAttention
RecurrentStrategy: TypeAlias = ResidentRecurrent | TensorRecurrent
