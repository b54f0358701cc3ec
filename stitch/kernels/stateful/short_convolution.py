"""The kernel of a causal depthwise convolution along tokens."""

from typing import Self

from stitch.codegen.cpp import widest_vector
from stitch.codegen.step_struct import Body
from stitch.ir import ops
from stitch.kernels.kernel import Kernel, KernelCandidate, Priority, register
from stitch.kernels.stateful.problem import DTYPES, MEMBER_NAMES, StatefulProblem, flags_of


class ShortConvolutionProblem(StatefulProblem):
    """The convolution before a recurrence, with the inputs that it keeps for the next call."""

    op_type = ops.ShortConvolution


@register
class ShortConvolution(Kernel[ShortConvolutionProblem]):
    """A thread slides over `tokens` tokens of up to `width` channels."""

    name: str = "short_convolution"
    width: int = 1
    tokens: int = 8

    problem_type = ShortConvolutionProblem
    header = "stateful/short_convolution.cuh"
    dtypes = DTYPES
    member_names = MEMBER_NAMES

    @classmethod
    def candidates(cls, problem: ShortConvolutionProblem) -> list[KernelCandidate]:
        is_decoding = problem.at_example((problem.tokens,))[0] == 1
        return [
            KernelCandidate(
                cls(width=width, tokens=tokens), "memory", f"{tokens} tokens a thread", Priority.FIRST
            )
            for width, tokens in ((4, 16), (4, 8), (8, 8))[: 1 if is_decoding else None]
        ]

    @classmethod
    def safest(cls, problem: ShortConvolutionProblem) -> Self:
        return cls()

    def reason(self, problem: ShortConvolutionProblem) -> str:
        return "a causal convolution in one kernel"

    def emit(self, problem: ShortConvolutionProblem, body: Body) -> str:
        op, (x, weight, bias) = problem.node.op, (operand.layout for operand in problem.operands[:3])
        assert isinstance(op, ops.ShortConvolution)
        channels, taps = problem.at_example(weight.shape)
        states = problem.written(states=True) or next(iter(problem.carried), None)
        kept = states.shape[2] if states else taps
        starts = (channels, x.offset, *x.strides[:2])
        width = widest_vector(starts, self.width) if x.strides[2] == 1 else 1
        flags = {
            "Silu": op.silu,
            "WeightsAreFixed": all(body.plan.is_weight(each.base) for each in (weight, bias)),
            "WeightsAreDense": (weight.offset, *weight.strides) == (0, taps, 1),
        }
        indices = {"x": "batch token channel", "weight": "channel tap", "bias": "channel"}
        members = [
            f"static constexpr int kChannels = {channels}, kTaps = {taps}, kKept = {kept};",
            flags_of(flags),
            *problem.members(body, indices, indices["x"]),
        ]
        return body.source(
            [self.header], members, f"ShortConvolutionStep<Body, {width}, {max(self.tokens, taps)}>"
        )
