"""Strategies for attention."""

import math

from stitch.ir.expr import evaluate_shape
from stitch.planning.operands import anchor_operands
from stitch.planning.options.option import Option
from stitch.planning.plan import Plan, Step
from stitch.planning.strategies import (
    HopperAttention,
    WarpAttention,
)

FEW_QUERY_ROWS = 16
_KEYS_PER_STAGE = 64


def attention_options(plan: Plan, step: Step) -> list[Option]:
    q, k, v = anchor_operands(plan, step)
    sizes = plan.graph.example_sizes
    (batch, heads, queries, width), (_, kv_heads, keys, _) = (evaluate_shape(x.shape, sizes) for x in (q, k))
    rows = heads // kv_heads * queries
    few_rows = rows <= FEW_QUERY_ROWS
    blocks = max(1, batch * kv_heads * math.ceil(rows / (FEW_QUERY_ROWS if few_rows else 64)))
    most = max(1, keys // (2 * _KEYS_PER_STAGE))
    splits = max(1, min(most, plan.machine.sm_count // blocks))
    deep = min(4, plan.machine.attention_stages(width * q.itemsize))
    if few_rows:
        tried = [
            (splits, deep),
            (2 * splits, min(3, deep)),
            (2 * splits, 2),
            (splits // 2, deep),
            (splits, 2),
        ]
        return [
            Option(
                WarpAttention(few_rows=True, stages=stages, splits=max(1, count)), "memory", "splits the keys"
            )
            for count, stages in tried
        ]
    found = [
        Option(WarpAttention(), "latency", "small tiles, for more blocks"),
        Option(WarpAttention(splits=splits), "latency", "splits the keys, for more blocks"),
        Option(WarpAttention(stages=min(3, deep)), "memory", "more keys in flight"),
    ]
    # TMA cannot repeat an operand, which a stride of zero would ask of it.
    repeats = any(s == 0 and n != 1 for x in (q, k, v) for n, s in zip(x.shape, x.strides, strict=True))
    if (
        plan.machine.is_hopper
        and q.itemsize == 2
        and width in (64, 128, 256)
        and not repeats
        and plan.graph.bounds.at_most(1, k.shape[2])
    ):
        is_large = batch * heads * math.ceil(queries / 128) >= 0.7 * plan.machine.sm_count
        found[:0] = [
            Option(
                HopperAttention(tile_queries=tall, tile_keys=wide), "compute", "overlaps softmax with matmul"
            )
            for tall in ((128, 64) if is_large else (64, 128))
            for wide in ((128, 64) if width <= 128 else (64,))
        ]
    return found
