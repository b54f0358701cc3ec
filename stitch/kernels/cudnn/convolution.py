"""Convolutions by cuDNN."""

from dataclasses import replace
from functools import cached_property
from typing import Self

from stitch.codegen.cpp import boolean, power_of_two
from stitch.codegen.epilogue import generated_epilogue
from stitch.codegen.step_struct import Body
from stitch.ir import ops
from stitch.ir.access import is_direct
from stitch.ir.graph import Node
from stitch.ir.layout import Strided, strided
from stitch.ir.symbolic.expr import Size
from stitch.ir.symbolic.index import dense_strides
from stitch.ir.traits import is_tf32
from stitch.ir.types import DType
from stitch.kernels.cudnn.call import CudnnKernel, braces, call_members
from stitch.kernels.kernel import KernelCandidate, Priority, register
from stitch.kernels.problem import KernelProblem
from stitch.schedule.operands import Operand, heavy_operands
from stitch.schedule.plan import FusedPlan, FusedStep

_MIN_TILE_N, _MAX_TILE_N = 16, 256


class StoredConvolutionProblem(KernelProblem):
    """A convolution whose input is in memory, and whose epilogue has no reduction."""

    @classmethod
    def of(cls, plan: FusedPlan, step: FusedStep) -> Self | None:
        node = plan.heavy_op(step)
        if node is None or not isinstance(node.op, ops.LoweredConv):
            return None
        if any(isinstance(plan.graph[name].op, ops.Reduce) for name in step.nodes):
            return None
        if not is_direct(node):
            return cls(plan, step, heavy_operands(plan, step))
        # A direct convolution may compute its input as it reads it.
        x = plan.graph[node.inputs[0]]
        base = plan.graph[x.inputs[0]] if x.name not in step.reads and isinstance(x.op, ops.View) else x
        if base.name not in step.reads:
            return None
        layout = strided(x, base, plan.buffers[base.name].strides, plan.graph.bounds, matrix=False)
        if layout is None:
            return None
        return cls(plan, step, (Operand.plain(x.dtype, layout), *heavy_operands(plan, step)))

    @property
    def op(self) -> ops.LoweredConv:
        assert isinstance(self.node.op, ops.LoweredConv)
        return self.node.op

    @cached_property
    def is_channels_first(self) -> bool:
        """Whether the input lies channels first. The library then writes its output so too."""
        return not _is_dense(self.operands[0].layout, channels_first=False)

    @cached_property
    def stores_output(self) -> bool:
        """Whether the step does nothing but store the convolution, in the order of its input."""
        is_alone = self.step.writes == (self.node.name,) and not self.op.has_gaps
        return is_alone and _is_dense(self.result.layout, self.is_channels_first)

    @cached_property
    def tensors(self) -> list[Strided]:
        """The image, the filters and the output, with at least the two dimensions that cuDNN wants."""
        output = self.result.layout if self.stores_output else _unstored(self.node)
        layouts = [*(operand.layout for operand in self.operands), output]
        added = (1,) * (len(self.op.stride) == 1)
        wider = (replace(x, shape=(*x.shape[:2], *added, *x.shape[2:])) for x in layouts)
        return [_dense(x, self.is_channels_first) for x in wider]


@register
class CudnnConvolution(CudnnKernel[StoredConvolutionProblem]):
    """Any epilogue is a second kernel, as it is after `torch.compile`'s call of the library."""

    name: str = "cudnn_convolution"

    problem_type = StoredConvolutionProblem
    header = "cudnn/convolution.cuh"
    dtypes = (DType.FLOAT16, DType.BFLOAT16, DType.FLOAT32)

    @classmethod
    def supports(cls, problem: StoredConvolutionProblem) -> bool:
        op = problem.op
        if op.padding != op.end_padding or min(op.padding) < 0 or not super().supports(problem):
            return False
        (x, filters), first = (operand.layout for operand in problem.operands), problem.is_channels_first
        is_dense = _is_dense(x, first) and _is_dense(filters, channels_first=False)
        return (
            is_dense and (problem.stores_output or not first) and cls.can_describe(problem, problem.tensors)
        )

    @classmethod
    def candidates(cls, problem: StoredConvolutionProblem) -> list[KernelCandidate]:
        return cls.suggestions([Priority.EARLY, Priority.LATE, Priority.LATE])

    def workspace(self, problem: StoredConvolutionProblem) -> Size:
        filters = problem.graph[problem.node.inputs[1]].type.nbytes if problem.is_channels_first else 0
        output = 0 if problem.stores_output else problem.node.type.nbytes
        return super().workspace(problem) + filters + output

    def reason(self, problem: StoredConvolutionProblem) -> str:
        if not problem.fused:
            return "convolution"
        return (
            f"convolution, with {problem.fused} done by a second kernel, which reads the output from memory"
        )

    def emit(self, problem: StoredConvolutionProblem, body: Body) -> str:
        op, added = problem.op, len(problem.op.stride) == 1
        settings = [
            f".stride = {braces(body, (1,) * added + op.stride)}",
            f".padding = {braces(body, (0,) * added + op.padding)}",
            f".dilation = {braces(body, (1,) * added + op.dilation)}",
            f".allow_tf32 = {boolean(is_tf32(problem.graph, problem.node))}",
        ]
        members = call_members(body, "Convolution", problem.node.dtype, problem.tensors, settings)
        if problem.stores_output:
            call = "ChannelsFirst" if problem.is_channels_first else "Alone"
            return body.source([self.header], members, f"cudnn::{call}<Body, {self.algorithm}>")
        filters = problem.at_example(problem.node.shape)[1]
        tile_n = max(
            _MIN_TILE_N, problem.step.epilogue.column_window, min(power_of_two(filters), _MAX_TILE_N)
        )
        step_type = f"cudnn::ThenEpilogue<Body, {self.algorithm}, {tile_n}>"
        return body.source([self.header], [*members, "", *generated_epilogue(body)], step_type)


def _unstored(node: Node) -> Strided:
    return Strided("", 0, node.shape, (), node.dtype.itemsize)


def _dense(x: Strided, channels_first: bool) -> Strided:
    order = None if channels_first else (0, *range(2, len(x.shape)), 1)
    return replace(x, strides=dense_strides(x.shape, order))


def _is_dense(x: Strided, channels_first: bool) -> bool:
    moves = zip(x.shape, x.strides, _dense(x, channels_first).strides, strict=True)
    return x.offset == 0 and all(extent == 1 or found == wanted for extent, found, wanted in moves)
