"""A convolution's window, as `conv/window.cuh` takes it."""

from stitch.codegen.step_struct import Body
from stitch.ir import ops
from stitch.ir.graph import Node


def window_members(body: Body, convolution: Node, rank: int = 0) -> list[str]:
    """The window's type, with its size, stride, dilation and padding, and the extents that it moves over.

    One of fewer dimensions than `rank` gets outer ones of extent 1.
    """
    op, (x, weight) = convolution.op, body.graph.operands(convolution)
    assert isinstance(op, ops.ConvolutionLike)
    added = max(0, rank - len(op.stride))
    settings = [(1, 1, 1, 0)] * added + [
        *zip(weight.shape[2:], op.stride, op.dilation, op.padding, strict=True)
    ]
    slides = ", ".join(f"WindowDim<{', '.join(map(str, slide))}>" for slide in settings)
    inputs, outputs = (
        ", ".join(map(body.size, (1,) * added + sizes[2:])) for sizes in (x.shape, convolution.shape)
    )
    return [
        f"using Window = Convolution<{weight.shape[1]}, {slides}>;",
        "STITCH_INLINE Window window() const {",
        f"  return {{.input = {{{inputs}}}, .output = {{{outputs}}}}};",
        "}",
        "",
    ]
