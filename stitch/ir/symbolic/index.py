"""Index maps: for each dimension of a source, an expression in the result's axes `i0, i1, ...`."""

from collections.abc import Sequence

from stitch.ir.symbolic.bounds import Bounds, remembered
from stitch.ir.symbolic.expr import Shape, Size, dot, names_in, product, split_multiples, var

Index = tuple[Size, ...]


def axis_name(dim: int) -> str:
    return f"i{dim}"


def axes(shape: Shape) -> Index:
    """The identity map. An axis of extent 1 is the constant 0."""
    return tuple(0 if extent == 1 else var(axis_name(dim)) for dim, extent in enumerate(shape))


def over(bounds: Bounds, shape: Shape) -> Bounds:
    """`bounds`, with the axes ranging over `shape`."""
    return bounds.with_indices({axis_name(dim): extent for dim, extent in enumerate(shape)})


def compose(mapping: Sequence[Size], index: Index, bounds: Bounds) -> Index:
    """Where `mapping` points when its axes stand at `index`."""
    values = {axis_name(dim): position for dim, position in enumerate(index)}
    return tuple(bounds.simplify(size, values) for size in mapping)


def dense_strides(shape: Shape, order: Sequence[int] | None = None) -> Index:
    """Strides without gaps. `order` lists the dimensions from outermost to innermost."""
    order = range(len(shape)) if order is None else order
    inner = {dim: product(shape[d] for d in order[position + 1 :]) for position, dim in enumerate(order)}
    return tuple(inner[dim] for dim in range(len(shape)))


def flatten(index: Index, shape: Shape, bounds: Bounds) -> Size:
    return bounds.simplify(dot(index, dense_strides(shape)))


@remembered
def unflatten(position: Size, shape: Shape, bounds: Bounds) -> Index:
    """The row-major index of `position`, which must lie inside `shape`."""
    if 0 in shape:
        return (0,) * len(shape)
    digits = []
    for dim, stride in enumerate(dense_strides(shape)):
        digit = position // stride
        is_outermost = all(extent == 1 for extent in shape[:dim]) and shape[dim] != 1
        digits.append(bounds.simplify(digit if is_outermost else digit % shape[dim]))
    return tuple(digits)


@remembered
def reshaped(source: Shape, shape: Shape, bounds: Bounds) -> Index:
    """The map of a reshape from `source` to `shape`. `bounds` must range over `shape`.

    Each run of dimensions that the two shapes share is mapped by itself. That needs no algebra on the other
    sizes, which matters when they are sums such as `n + 1`.
    """
    if 0 in shape:
        return (0,) * len(source)
    ends = {product(shape[:end]): end for end in range(len(shape) + 1)}
    index: list[Size] = []
    start = 0
    for stop in range(1, len(source) + 1):
        end = len(shape) if stop == len(source) else ends.get(product(source[:stop]))
        if end is not None:
            position = flatten(axes(shape)[start:end], shape[start:end], bounds)
            index += unflatten(position, source[len(index) : stop], bounds)
            start = end
    return tuple(index)


@remembered
def linear_form(address: Size, shape: Shape) -> tuple[Size, Index] | None:
    """`(offset, strides)` if `address` is linear in the axes of `shape`."""
    strides = []
    for dim in range(len(shape)):
        stride, address = split_multiples(address, var(axis_name(dim)))
        strides.append(stride)
    if names_in(address, *strides) & {axis_name(dim) for dim in range(len(shape))}:
        return None
    return address, tuple(strides)
