"""What the attention kernels share: the description of the problem, and the body that hands it to them."""

import math
from collections.abc import Collection
from functools import cached_property
from typing import ClassVar

import numpy as np

from stitch.codegen.cpp import boolean, indent, literal, storage_type
from stitch.codegen.scalar import cpp_call
from stitch.codegen.step_struct import Body
from stitch.ir import ops
from stitch.ir.symbolic.expr import Size, ceil_div
from stitch.ir.traits import is_tf32
from stitch.ir.types import DType
from stitch.kernels.attention.mask import Band, Mask
from stitch.kernels.kernel import Kernel
from stitch.kernels.problem import KernelProblem
from stitch.schedule.operands import Operand
from stitch.target.shared_memory import flash_stages

# The keys in a tile of the `mma.sync` kernel.
TILE_KEYS = 64
# The query rows of one `mma.sync`.
DECODE_ROWS = 16
_MOST_KEYS_IN_A_TILE = 128


class AttentionProblem(KernelProblem):
    """Attention over `q`, `k` and `v`, each `[batch, heads, positions, head_dim]`.

    A mask is not an operand: it is generated code, which may read buffers of its own.
    """

    op_type = ops.AttentionLike

    @property
    def op(self) -> ops.AttentionLike:
        assert isinstance(self.node.op, ops.AttentionLike)
        return self.node.op

    @property
    def q(self) -> Operand:
        return self.operands[0]

    @property
    def k(self) -> Operand:
        return self.operands[1]

    @property
    def head_dim(self) -> int:
        return self.at_example(self.q.shape)[3]

    @property
    def head_bytes(self) -> int:
        return self.head_dim * self.k.bits // 8

    @property
    def is_emulated(self) -> bool:
        """Whether it is in full float32, which the tensor cores run as 3xTF32."""
        return self.q.dtype == DType.FLOAT32 and not is_tf32(self.graph, self.node)

    @property
    def keys(self) -> int:
        """How many there are at the example sizes."""
        return self.at_example(self.k.shape)[2]

    @property
    def rows_per_kv_head(self) -> int:
        """The queries of all the heads that share their keys, at the example sizes."""
        _, heads, queries, _ = self.at_example(self.q.shape)
        return heads // self.at_example(self.k.shape)[1] * queries

    @property
    def is_decode(self) -> bool:
        """Whether the queries are so few that the warps of a block do better to divide the keys."""
        batch, heads, _, _ = self.at_example(self.q.shape)
        has_one_tile = self.graph.bounds.at_most(self.k.shape[2], TILE_KEYS)
        if has_one_tile and self.q.shape[1] == self.k.shape[1] and batch * heads >= self.target.sm_count:
            return False  # Many small windows.
        return self.rows_per_kv_head <= DECODE_ROWS and self.most_stages(decode=True) >= 2

    @property
    def suits_tma(self) -> bool:
        """TMA cannot broadcast an operand, or describe an empty one."""
        is_broadcast = any(
            stride == 0 and extent != 1
            for operand in self.operands
            for extent, stride in zip(operand.shape, operand.layout.strides, strict=True)
        )
        return self.graph.bounds.at_most(1, self.k.shape[2]) and not is_broadcast

    def most_stages(self, *, decode: bool) -> int:
        """How many tiles of keys and values fit in a block of the `mma.sync` kernel."""
        return flash_stages(self.target.limits, self.head_bytes, decode)

    @cached_property
    def mask(self) -> Mask | None:
        node = next(iter(self.graph.operands(self.node)[3:]), None)
        return Mask(self.graph, node, self.step.reads) if node else None

    @property
    def can_map_mask(self) -> bool:
        """Whether it has a mask that can hide keys, for `attention/mask_map.cuh`."""
        return self.mask is not None and (self.mask.is_bool or self.op.softmax)

    @property
    def ways_to_mask(self) -> tuple[bool, ...]:
        """Whether to map the mask, the likelier way first. It pays where tiles may be skipped or share it."""
        if self.mask is None or not self.can_map_mask:
            return (False,)
        pays = not self.mask.is_bias and self.at_example(self.mask.extents)[3] > _MOST_KEYS_IN_A_TILE
        return pays, not pays

    @property
    def masks_by_query(self) -> bool:
        """Whether the mask needs a map. Under a causal one, the lowest float may be all that a row sees."""
        return self.mask is not None and (
            self.mask.has_terms_by_query or (self.op.causal and not self.mask.is_bool)
        )

    def query_tiles(self, tile_queries: int) -> int:
        """How many all the heads have together, at the example sizes."""
        batch, heads, queries, _ = self.at_example(self.q.shape)
        return batch * heads * math.ceil(queries / tile_queries)

    @property
    def memory_us(self) -> float:
        """What moving Q, K, V and the result takes, at the example sizes."""
        tensors = (*self.operands, self.result)
        return (
            1e6
            * sum(math.prod(self.at_example(x.shape)) * x.bits / 8 for x in tensors)
            / self.target.bandwidth
        )

    def tiles_seen(self, tile_queries: int, tile_keys: int, *, maps_mask: bool) -> tuple[float, int]:
        """The mean and the most tiles of keys that a tile of queries takes, at the example sizes."""
        band = self.mask.band if self.mask and maps_mask else Band()
        after, last_tile = (
            min(band.after, 0 if self.op.causal else band.after),
            max(self.keys - 1, 0) // tile_keys,
        )
        firsts = np.arange(0, max(1, self.at_example(self.q.shape)[2]), tile_queries)
        ends = np.clip(
            [(firsts - band.before) // tile_keys, (firsts + tile_queries - 1 + after) // tile_keys],
            0,
            last_tile,
        )
        counts = np.maximum(ends[1] - ends[0], 0) + 1
        return float(counts.mean()), int(counts.max())

    def mapped_tiles(self, tile_queries: int, tile_keys: int) -> Size:
        """How many the map stores."""
        if self.mask is None or not self.masks_by_query:
            return 0
        (batch, heads, *_), queries = self.mask.extents, self.q.shape[2]
        return batch * heads * ceil_div(queries, tile_queries) * ceil_div(self.k.shape[2], tile_keys)


class AttentionKernel(Kernel[AttentionProblem]):
    """A kernel that keeps the scores on chip. Its body is the one that `attention/problem.cuh` describes."""

    problem_type = AttentionProblem
    dtypes: ClassVar[Collection[DType]] = (DType.FLOAT16, DType.BFLOAT16, DType.FLOAT32)

    def reason(self, problem: AttentionProblem) -> str:
        if problem.op.softmax:
            return "attention in one kernel, so that the scores stay on chip"
        return "two matmuls in one kernel, so that what lies between them stays on chip"

    def members(self, problem: AttentionProblem, body: Body, *, maps_mask: bool = False) -> list[str]:
        op, mask = problem.op, problem.mask
        q, k, v, output = (operand.layout for operand in (*problem.operands, problem.result))
        batch, heads, queries, kv_heads, keys = (
            f"int({body.size(n)})" for n in (*q.shape[:3], *k.shape[1:3])
        )
        return [
            f"using Element = {storage_type(problem.node.dtype)};",
            f"static constexpr int kHeadDim = {problem.head_dim};",
            f"static constexpr float kScale = {literal(op.scale, DType.FLOAT32)};",
            f"static constexpr bool kCausal = {boolean(op.causal)}, kSoftmax = {boolean(op.softmax)};",
            f"static constexpr bool kShapesScores = {boolean(op.score)};",
            f"static constexpr Mask kMask = Mask::k{_mask_kind(problem)};",
            f"static constexpr bool kMaskedRowsAreNan = {boolean(op.masked_rows == 'nan')};",
            *(["static constexpr bool kEmulatesFloat32 = true;"] if problem.is_emulated else []),
            "",
            "STITCH_INLINE Attention<Element> attention() const {",
            "  return {",
            *(
                f"    .{name} = {{{body.address(view)}, {', '.join(map(body.size, view.strides[:3]))}}},"
                for name, view in (("q", q), ("k", k), ("v", v), ("output", output))
            ),
            f"    .batch = {batch}, .heads = {heads}, .kv_heads = {kv_heads},",
            f"    .queries = {queries}, .keys = {keys},",
            "  };",
            "}",
            *(_score_function(op.score) if op.score else []),
            *(mask.function(body) if mask else []),
            *(_map_members(problem, mask, body) if mask and maps_mask else []),
        ]


def _map_members(problem: AttentionProblem, mask: Mask, body: Body) -> list[str]:
    if not problem.masks_by_query:
        band = f"static constexpr int kBefore = {mask.band.before}, kAfter = {mask.band.after};"
        return [*mask.key_function(body), "static constexpr bool kMaskByQuery = false;", band]
    by_batch, by_head = (boolean(extent != 1) for extent in mask.extents[:2])
    return [f"static constexpr bool kMaskByQuery = true, kMaskByBatch = {by_batch}, kMaskByHead = {by_head};"]


def _mask_kind(problem: AttentionProblem) -> str:
    if problem.mask is None:
        return "None"
    if isinstance(problem.op, ops.BackToBackGemm):
        return "Bias"
    return "Bool" if problem.mask.is_bool else "Float"


def _score_function(terms: tuple[ops.Term, ...]) -> list[str]:
    """The function that is applied to each score, such as a soft cap."""
    lines = []
    for number, term in enumerate(terms, 1):
        if term.function == "constant":
            code = literal(term.value, DType.FLOAT32)
        else:
            code = cpp_call(term.function, [f"x{operand}" for operand in term.operands])
        lines.append(f"const auto x{number} = {code};")
    lines.append(f"return x{len(terms)};")
    return ["", "STITCH_DEVICE static float score(float x0) {", *indent(lines), "}"]
