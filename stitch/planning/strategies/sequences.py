"""Strategies for attention and recurrent layers."""

from typing import Literal

from stitch.planning.strategies.base import BaseStrategy


class WarpAttention(BaseStrategy):
    """Four warps take 64 query rows or, with `few_rows`, share 16. `splits` blocks divide the keys."""

    name: Literal["warp_attention"] = "warp_attention"
    few_rows: bool = False
    stages: int = 2
    splits: int = 1


class HopperAttention(BaseStrategy):
    """Hopper: persistent blocks whose warpgroups take 64 queries each, and overlap softmax with matmul."""

    name: Literal["hopper_attention"] = "hopper_attention"
    tile_queries: int = 128
    tile_keys: int = 128


class ResidentRecurrent(BaseStrategy):
    """Hopper: `cluster` blocks hold a recurrent layer's weights in registers, `team` threads a unit."""

    name: Literal["resident_recurrent"] = "resident_recurrent"
    cluster: int
    team: int
