"""Strategies for attention."""

import math

from stitch.ir import ops
from stitch.ir.access import operand_accesses
from stitch.ir.symbolic.expr import Shape, Size, evaluate_shape, names_in
from stitch.ir.symbolic.index import axes, axis_name, compose, over
from stitch.ir.types import DType
from stitch.kernels.candidate import KernelCandidate
from stitch.kernels.configs import ShortAttention, Sm80FlashAttention, Sm90FlashAttention
from stitch.schedule.operands import heavy_op_of, heavy_operands
from stitch.schedule.plan import Plan, Step
from stitch.target.shared_memory import flash_stages

FEW_QUERY_ROWS = 16
_KEYS_PER_STAGE = 64
_FEW_KEYS = 8
_MANY_KEYS = 512
_LARGEST_CLUSTER = 16
_SHORT_SPLIT = 256
# By the queries in a tile. A lone warpgroup has no other to hide its softmax behind.
_TILE_TIMES = {64: 0.75, 128: 1.0, 192: 1.55}


def attention_options(plan: Plan, step: Step) -> list[KernelCandidate]:
    q, k, _ = heavy_operands(plan, step)
    found = _tensor_core_options(plan, step)
    if plan.graph.bounds.at_most(k.shape[2], 4 * _FEW_KEYS) and plan.graph.bounds.at_most(q.shape[3], 128):
        is_best = plan.graph.bounds.at_most(k.shape[2], _FEW_KEYS)
        found.insert(
            0 if is_best else 1, KernelCandidate(ShortAttention(), "latency", "too few keys to fill a tile")
        )
    return found


def mask_extents(plan: Plan, step: Step) -> Shape:
    """The shape of the mask, with 1 along the dimensions that it does not depend on."""
    graph = plan.graph
    mask = graph.operands(heavy_op_of(plan, step))[3]
    bounds, index = over(graph.bounds, mask.shape), axes(mask.shape)
    reached = [(mask, index)]
    used: set[str] = set()
    for node, at in reached:
        if node.name in step.reads or isinstance(node.op, ops.Concat):
            used |= names_in(*at)
            continue
        if isinstance(node.op, ops.Iota):
            used |= names_in(*compose([node.op.value], at, bounds))
        accesses = operand_accesses(graph, node, at, bounds)
        if isinstance(node.op, ops.View) and node.op.fill is not None:
            used |= names_in(*accesses[0][1])
        reached += [access for access in accesses if access not in reached]
    return tuple(extent if axis_name(dim) in used else 1 for dim, extent in enumerate(mask.shape))


def mask_map_bytes(plan: Plan, step: Step, strategy: Sm90FlashAttention) -> Size:
    (batch, heads, *_), (q, k, _) = mask_extents(plan, step), heavy_operands(plan, step)
    tall, wide = strategy.tile_queries, strategy.tile_keys
    tiles = ((q.shape[2] + tall - 1) // tall) * ((k.shape[2] + wide - 1) // wide)
    return batch * heads * tiles * (tall * wide // 8 + 1)


def _tensor_core_options(plan: Plan, step: Step) -> list[KernelCandidate]:
    q, k, _ = heavy_operands(plan, step)
    sizes = plan.graph.example_sizes
    (batch, heads, queries, width), (_, kv_heads, keys, _) = (evaluate_shape(x.shape, sizes) for x in (q, k))
    rows = heads // kv_heads * queries
    few_rows = rows <= FEW_QUERY_ROWS and flash_stages(plan.target.limits, width * q.itemsize, True) >= 2
    blocks = max(1, batch * kv_heads * math.ceil(rows / (FEW_QUERY_ROWS if few_rows else 64)))
    most = max(1, keys // (2 * _KEYS_PER_STAGE))
    splits = max(1, min(most, plan.target.sm_count // blocks))
    deep = min(4, flash_stages(plan.target.limits, width * q.itemsize, few_rows))
    if few_rows:
        tried = [
            (splits, deep),
            (2 * splits, min(3, deep)),
            (2 * splits, 2),
            (splits // 2, deep),
            (splits, 2),
        ]
        plain = [
            Sm80FlashAttention(decode=True, stages=stages, kv_splits=max(1, count)) for count, stages in tried
        ]
        clustered = [
            x.model_copy(update={"clustered": True})
            for x in plain
            if plan.target.has("clusters") and 1 < x.kv_splits <= _LARGEST_CLUSTER and x.stages * width <= 512
        ]
        # A second kernel's loads would queue behind the weights that the next matmul has asked for.
        first = [
            x
            for x in clustered
            if x.kv_splits <= _LARGEST_CLUSTER // 2 and keys <= _SHORT_SPLIT * x.kv_splits
        ][:1]
        return [
            KernelCandidate(strategy, "memory", "splits the keys")
            for strategy in (*first, *plain, *clustered)
        ]
    found = [
        KernelCandidate(Sm80FlashAttention(), "latency", "small tiles, for more blocks"),
        KernelCandidate(Sm80FlashAttention(kv_splits=splits), "latency", "splits the keys, for more blocks"),
        KernelCandidate(Sm80FlashAttention(stages=min(3, deep)), "memory", "more keys in flight"),
    ]
    hopper = [
        KernelCandidate(x, "compute", "overlaps softmax with matmul") for x in _hopper_strategies(plan, step)
    ]
    # With a single tile of keys there is nothing to overlap, and small blocks hide each other's latency.
    return [found[0], *hopper, *found[1:]] if keys <= _KEYS_PER_STAGE else [*hopper, *found]


def _hopper_strategies(plan: Plan, step: Step) -> list[Sm90FlashAttention]:
    q, k, v = heavy_operands(plan, step)
    batch, heads, queries, width = evaluate_shape(q.shape, plan.graph.example_sizes)
    # TMA cannot repeat an operand, which a stride of zero would ask of it.
    repeats = any(s == 0 and n != 1 for x in (q, k, v) for n, s in zip(x.shape, x.strides, strict=True))
    if not plan.target.has("tma", "wgmma") or repeats or not plan.graph.bounds.at_most(1, k.shape[2]):
        return []
    slabs = math.ceil(width * q.itemsize / 128)
    widths = (128, 64) if slabs <= (2 if q.itemsize == 2 else 1) else (64,)
    is_large = batch * heads * math.ceil(queries / 128) >= 0.7 * plan.target.sm_count
    tiles = [(tall, wide) for tall in ((128, 64) if is_large else (64, 128)) for wide in widths]
    if width <= 64:
        tiles.insert(1, (192, 128 if q.itemsize == 2 else 64))
    heavy_op = heavy_op_of(plan, step)
    if is_large and isinstance(heavy_op.op, ops.Attention) and not heavy_op.op.causal:
        # Every tile takes as long as the others, so a last round with few of them costs a whole one.
        def rounds(tall: int) -> int:
            return math.ceil(batch * heads * math.ceil(queries / tall) / plan.target.sm_count)

        tiles.sort(key=lambda tile: rounds(tile[0]) * _TILE_TIMES[tile[0]])
    return [
        Sm90FlashAttention(tile_queries=tall, tile_keys=wide, maps_mask=maps)
        for maps in _ways_to_mask(plan, step)
        for tall, wide in tiles
    ]


def _ways_to_mask(plan: Plan, step: Step) -> tuple[bool, ...]:
    """Whether to map the mask. That costs a launch, and pays where many tiles share it or may be skipped."""
    operands = plan.graph.operands(heavy_op_of(plan, step))
    if len(operands) < 4 or operands[3].dtype != DType.BOOL:
        return (False,)
    *_, queries, keys = evaluate_shape(mask_extents(plan, step), plan.graph.example_sizes)
    pays = keys >= _MANY_KEYS or (queries > 1 and keys > 128)
    return pays, not pays
