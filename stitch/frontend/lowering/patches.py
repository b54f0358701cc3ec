"""An image's patches as the columns of a matrix, and back: `F.unfold` and `F.fold`."""

from collections.abc import Sequence
from typing import NamedTuple, Self

from stitch.frontend.lowering.context import Lowering, aten, for_each_dim, lowers
from stitch.ir.graph import Node
from stitch.ir.symbolic.expr import Shape
from stitch.ir.symbolic.index import axes
from stitch.passes.canonical.constant_fold import converted

_IMAGE_DIMS = (-2, -1)


class _Patches(NamedTuple):
    kernel: tuple[int, ...]
    dilation: tuple[int, ...]
    padding: tuple[int, ...]
    stride: tuple[int, ...]

    @classmethod
    def of(cls, settings: Sequence[Sequence[int]]) -> Self:
        return cls(*(for_each_dim(setting, 2, "window") for setting in settings))

    def reach(self, dim: int) -> int:
        """From the first tap to the last."""
        return (self.kernel[dim] - 1) * self.dilation[dim]

    def shape_over(self, image: Shape) -> Shape:
        """That of the image's patches: by channel, then tap, then place."""
        counts = (
            (image[d] + 2 * self.padding[d] - self.reach(d) - 1) // self.stride[d] + 1 for d in _IMAGE_DIMS
        )
        return (*image[:-2], *self.kernel, *counts)


@lowers(aten.im2col)
def unfold_patches(b: Lowering, x: Node, *settings: Sequence[int]) -> Node:
    _, dilation, padding, stride = patches = _Patches.of(settings)
    index = axes(shape := patches.shape_over(x.shape))
    places = [index[d] * stride[d] + index[d - 2] * dilation[d] - padding[d] for d in _IMAGE_DIMS]
    return b.view(x, shape, [*index[:-4], *places], converted(0, x.dtype))


@lowers(aten.col2im)
def fold_patches(b: Lowering, x: Node, sizes: object, *settings: Sequence[int]) -> Node:
    """Each pixel sums the few patches that reach it. Where they do not overlap, that is a view."""
    kernel, dilation, padding, stride = patches = _Patches.of(settings)
    image = b.result.shape
    index = axes(shape := (*image, *(patches.reach(d) // stride[d] + 1 for d in _IMAGE_DIMS)))
    taps, places = [], []
    for d in _IMAGE_DIMS:
        position, earlier = index[d - 2] + padding[d], index[d]
        offset = position % stride[d] + earlier * stride[d]
        # An offset between two taps moves out of range.
        taps.append(offset // dilation[d] + offset % dilation[d] * kernel[d])
        places.append(position // stride[d] - earlier)
    by_tap = b.reshape(x, patches.shape_over(image))
    terms = b.view(by_tap, shape, [*index[:-4], *taps, *places], converted(0, x.dtype))
    return b.reduced("sum", terms, range(len(image), len(shape)))
