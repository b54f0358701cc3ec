"""What the attention kernels share: the description of the problem, and the body that hands it to them."""

from functools import cached_property

from stitch.codegen.cpp import boolean, indent, literal, storage_type
from stitch.codegen.expression import Values
from stitch.codegen.scalar import cpp_call
from stitch.codegen.step_struct import Body
from stitch.ir import ops
from stitch.ir.access import operand_accesses
from stitch.ir.graph import Node
from stitch.ir.symbolic.expr import Shape, Size, ceil_div, names_in, var
from stitch.ir.symbolic.index import axes, axis_name, compose, over
from stitch.ir.traits import is_tf32
from stitch.ir.types import DType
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
        return self.rows_per_kv_head <= DECODE_ROWS and self.most_stages(decode=True) >= 2

    def most_stages(self, *, decode: bool) -> int:
        """How many tiles of keys and values fit in a block of the `mma.sync` kernel."""
        return flash_stages(self.target.limits, self.head_bytes, decode)

    @property
    def mask(self) -> Node | None:
        return next(iter(self.graph.operands(self.node)[3:]), None)

    @cached_property
    def mask_extents(self) -> Shape:
        """The shape of the mask, with 1 along the dimensions that it does not depend on."""
        graph, mask = self.graph, self.mask
        assert mask is not None
        bounds = over(graph.bounds, mask.shape)
        reached = [(mask, axes(mask.shape))]
        used: set[str] = set()
        for node, index in reached:
            if node.name in self.step.reads or isinstance(node.op, ops.Concat):
                used |= names_in(*index)
                continue
            if isinstance(node.op, ops.Iota):
                used |= names_in(*compose([node.op.value], index, bounds))
            accesses = operand_accesses(graph, node, index, bounds)
            if isinstance(node.op, ops.View) and node.op.fill is not None:
                used |= names_in(*accesses[0][1])
            reached += [access for access in accesses if access not in reached]
        return tuple(extent if axis_name(dim) in used else 1 for dim, extent in enumerate(mask.shape))

    @property
    def can_map_mask(self) -> bool:
        """Whether it has a mask that can hide keys, for `attention/mask_map.cuh`."""
        return self.mask is not None and (self.mask.dtype == DType.BOOL or self.op.softmax)

    @property
    def ways_to_mask(self) -> tuple[bool, ...]:
        """Whether to map the mask, the likelier way first. It pays where tiles may be skipped or share it."""
        if self.mask is None or not self.can_map_mask:
            return (False,)
        _, heads, _, keys = self.at_example(self.mask_extents)
        # A float mask for each head is a bias, which has neither hidden tiles nor tiles of zeros.
        is_bias = self.mask.dtype != DType.BOOL and heads > 1
        pays = not is_bias and keys > _MOST_KEYS_IN_A_TILE
        return pays, not pays

    @property
    def masks_by_query(self) -> bool:
        return self.op.causal or self.mask_extents[2] != 1

    def mapped_tiles(self, tile_queries: int, tile_keys: int) -> Size:
        """How many the map stores. A mask that no query changes needs none."""
        if not self.masks_by_query:
            return 0
        (batch, heads, *_), queries = self.mask_extents, self.q.shape[2]
        return batch * heads * ceil_div(queries, tile_queries) * ceil_div(self.k.shape[2], tile_keys)


class AttentionKernel(Kernel[AttentionProblem]):
    """A kernel that keeps the scores on chip. Its body is the one that `attention/problem.cuh` describes."""

    problem_type = AttentionProblem
    dtypes = (DType.FLOAT16, DType.BFLOAT16, DType.FLOAT32)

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
            *(_mask_function(body, mask) if mask else []),
            *(_map_members(problem) if maps_mask else []),
        ]


def _map_members(problem: AttentionProblem) -> list[str]:
    if not problem.masks_by_query:
        return ["static constexpr bool kMaskByQuery = false;"]
    by_batch, by_head = (boolean(extent != 1) for extent in problem.mask_extents[:2])
    return [f"static constexpr bool kMaskByQuery = true, kMaskByBatch = {by_batch}, kMaskByHead = {by_head};"]


def _mask_kind(problem: AttentionProblem) -> str:
    if problem.mask is None:
        return "None"
    if isinstance(problem.op, ops.BackToBackGemm):
        return "Bias"
    return "Bool" if problem.mask.dtype == DType.BOOL else "Float"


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


def _mask_function(body: Body, mask: Node) -> list[str]:
    names = {f"_{name}": body.namer.fresh(name) for name in ("batch", "head", "query", "key")}
    values = Values(body, 1, body.graph.bounds.with_indices(dict(zip(names, mask.shape, strict=True))), names)
    code = values.value(mask, tuple(values.bounds.simplify(var(name)) for name in names)).code
    values.emit(f"return {code};")
    result = "bool" if mask.dtype == DType.BOOL else "float"
    parameters = ", ".join(f"Index {name}" for name in names.values())
    return ["", f"STITCH_DEVICE {result} mask({parameters}) const {{", *indent(values.scope.lines), "}"]
