"""Attention over a paged KV cache: what its kernels share, and the one for any types and widths."""

from stitch.codegen.cpp import boolean, literal, storage_type
from stitch.codegen.step_struct import Body
from stitch.ir import ops
from stitch.ir.layout import Strided
from stitch.ir.types import DType
from stitch.kernels.kernel import Kernel, KernelCandidate, Priority, register
from stitch.kernels.problem import KernelProblem

_QUERY_TYPES = (DType.FLOAT16, DType.BFLOAT16, DType.FLOAT32)


class PagedProblem(KernelProblem):
    """The operands are those of `ops.PagedAttention`."""

    op_type = ops.PagedAttention

    @property
    def op(self) -> ops.PagedAttention:
        assert isinstance(self.node.op, ops.PagedAttention)
        return self.node.op

    @property
    def heads(self) -> int:
        return self.extent(0, 1)

    @property
    def kv_heads(self) -> int:
        return self.extent(1, 0)

    @property
    def head_dim(self) -> int:
        return self.extent(0, 2)

    @property
    def value_dim(self) -> int:
        return self.extent(2, 2)

    @property
    def most_keys(self) -> int:
        """How many a token can see."""
        in_a_row = self.extent(3, 1) * self.op.page_size
        return min(in_a_row, self.op.window or in_a_row)

    @property
    def tensors(self) -> dict[str, Strided]:
        """The operands that the result depends on."""
        names = ("q", "k", "v", "table", "rows", "positions", "sinks")[
            : len(self.operands) - self.op.prefetches
        ]
        return {name: operand.layout for name, operand in zip(names, self.operands, strict=False)}

    def extent(self, operand: int, dim: int) -> int:
        return self.at_example(self.operands[operand].shape)[dim]


class PagedKernel(Kernel[PagedProblem]):
    """A kernel whose body is the one that `attention/paged.cuh` describes."""

    problem_type = PagedProblem
    member_names = ("paged", "ahead")
    dtypes = (*_QUERY_TYPES, DType.FLOAT8_E4M3FN, DType.INT32, DType.INT64)

    @classmethod
    def supports(cls, problem: PagedProblem) -> bool:
        operands = problem.operands[: -1 if problem.op.prefetches else None]
        return problem.node.dtype in _QUERY_TYPES and all(map(cls.takes, operands))

    def reason(self, problem: PagedProblem) -> str:
        return "attention over the live pages of a KV cache"

    def members(self, problem: PagedProblem, body: Body) -> list[str]:
        op, tensors = problem.op, problem.tensors | {"output": problem.result.layout}
        sizes = {
            "kHeads": problem.heads, "kKvHeads": problem.kv_heads,
            "kHeadDim": problem.head_dim, "kValueDim": problem.value_dim,
            "kCacheRows": problem.extent(3, 0), "kRowPages": problem.extent(3, 1),
            "kPages": problem.extent(1, 1) // op.page_size, "kPageSize": op.page_size,
            "kWindow": problem.most_keys,
        }  # fmt: skip
        scale, soft_cap = (literal(x, DType.FLOAT32) for x in (op.scale, op.soft_cap or 0.0))

        def tensor(layout: Strided) -> str:
            return f"{{{body.address(layout)}, {{{', '.join(map(body.size, layout.strides))}}}}}"

        return [
            f"using Element = {storage_type(problem.node.dtype)};",
            f"using Cached = {storage_type(problem.operands[1].dtype)};",
            *(f"static constexpr int {name} = {size};" for name, size in sizes.items()),
            f"static constexpr float kScale = {scale}, kSoftCap = {soft_cap};",
            f"static constexpr bool kHasSinks = {boolean('sinks' in tensors)};",
            "",
            "PagedProblem<Body> paged() const {",
            "  return {",
            *(f"    .{name} = {tensor(layout)}," for name, layout in tensors.items()),
            f"    .tokens = int({body.size(problem.node.shape[0])}),",
            "  };",
            "}",
        ]


@register
class PagedAttention(PagedKernel):
    """A block of `block_size` threads takes one head of one token, without tensor cores."""

    name: str = "paged_attention"
    block_size: int = 32

    header = "attention/paged.cuh"

    @classmethod
    def candidates(cls, problem: PagedProblem) -> list[KernelCandidate]:
        sizes = (128, 32) if problem.most_keys > 128 else (32,)
        return [KernelCandidate(cls(block_size=n), "latency", "needs no tiles", Priority.LATE) for n in sizes]

    @classmethod
    def safest(cls, problem: PagedProblem) -> "PagedAttention":
        return cls()

    def emit(self, problem: PagedProblem, body: Body) -> str:
        step_type = f"PagedAttention<Body, {self.block_size}>"
        return body.source([self.header], self.members(problem, body), step_type)
