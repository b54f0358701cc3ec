"""What scans and sorts share: a group of threads takes each line of a tensor along one dimension."""

from abc import abstractmethod

from stitch.codegen.cpp import power_of_two
from stitch.codegen.step_struct import Body
from stitch.ir import ops
from stitch.ir.layout import unflatten_dims
from stitch.ir.symbolic.expr import Size, product, var
from stitch.ir.symbolic.index import Index
from stitch.kernels.accessors import Accessors
from stitch.kernels.kernel import Kernel, KernelCandidate
from stitch.kernels.problem import KernelProblem

_ELEMENTS_PER_THREAD = 4
_SMALLEST_BLOCK, _USUAL_BLOCK = 128, 256


class LineKernel(Kernel[KernelProblem]):
    """A kernel in which `threads_per_row` threads share each line along the op's dimension."""

    threads_per_row: int = 1
    block_size: int = _USUAL_BLOCK

    @classmethod
    def candidates(cls, problem: KernelProblem) -> list[KernelCandidate]:
        length = problem.at_example(problem.node.shape)[line_dim(problem)]
        most = min(problem.target.limits.threads, power_of_two(length / _ELEMENTS_PER_THREAD))
        fewest = 1 if cls.suits_a_thread_per_line(problem) else min(most, _USUAL_BLOCK)
        return [
            KernelCandidate(
                cls.model_validate({"threads_per_row": count, "block_size": max(count, _SMALLEST_BLOCK)}),
                "memory",
                f"{count} threads a line",
            )
            for count in (fewest, most)
        ]

    @classmethod
    def suits_a_thread_per_line(cls, problem: KernelProblem) -> bool:
        return False

    @classmethod
    def safest(cls, problem: KernelProblem) -> "LineKernel":
        return cls.model_validate({})

    def reason(self, problem: KernelProblem) -> str:
        return f"{problem.node.op.kind} in one launch"

    @abstractmethod
    def line_function(self, problem: KernelProblem) -> str:
        """The header's function that takes one line."""

    @abstractmethod
    def output(self, problem: KernelProblem, accessors: Accessors, index: Index) -> str:
        """The member function through which that reaches the result's element at `index`."""

    def line_members(self, problem: KernelProblem, body: Body) -> list[str]:
        """The body's sizes, and the functions that read and write a line."""
        access = LineAccess(problem, body)
        return [*access.members("groups"), self.output(problem, access.accessors, access.index)]

    def emit(self, problem: KernelProblem, body: Body) -> str:
        call = self.line_function(problem)
        members = [
            f"static constexpr int kBlock = {self.block_size};",
            f"using Threads = RowGroup<kBlock, {self.threads_per_row}, true>;",
            *self.line_members(problem, body),
            f"STITCH_DEVICE void operator()(const Threads& group) const {{ {call}(*this, group); }}",
        ]
        return body.source([self.header], members, "LoopsStep<Body>")


class LineAccess:
    """Accessors by line and position, and the `index` of that element."""

    def __init__(self, problem: KernelProblem, body: Body) -> None:
        self.problem, self.body = problem, body
        shape, dim = problem.operands[0].shape, line_dim(problem)
        self.accessors = Accessors(body, {"line": line_count(problem), "position": shape[dim]})
        others = [d for d in range(len(shape)) if d != dim]
        by_dim = unflatten_dims(var("_line"), others, shape, self.accessors.bounds) | {dim: var("_position")}
        self.index = tuple(by_dim[d] for d in range(len(shape)))

    def members(self, count_name: str) -> list[str]:
        """The number of lines, their length, and a reader of the first operand."""
        sizes = {count_name: line_count(self.problem), "length": line_length(self.problem)}
        return [
            *(
                f"STITCH_INLINE int64_t {name}() const {{ return {self.body.size(x)}; }}"
                for name, x in sizes.items()
            ),
            self.accessors.reader("read", self.problem.operands[0], self.index),
        ]


def line_count(problem: KernelProblem) -> Size:
    return product(extent for dim, extent in enumerate(problem.node.shape) if dim != line_dim(problem))


def line_length(problem: KernelProblem) -> Size:
    return problem.graph[problem.node.inputs[0]].shape[line_dim(problem)]


def line_dim(problem: KernelProblem) -> int:
    assert isinstance(problem.node.op, ops.Scan | ops.Argsort)
    return problem.node.op.dim
