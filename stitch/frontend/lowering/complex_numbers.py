"""Complex tensors. The IR holds one as `view_as_real` shows it, and a lowering here takes it as a `Pair`."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, fx
from torch.utils._pytree import tree_leaves

from stitch.frontend.lowering import pointwise, products
from stitch.frontend.lowering.context import LOWERINGS, Lowering, UnsupportedError, aten, lowers, prims
from stitch.ir import ops
from stitch.ir.graph import Node
from stitch.ir.types import DType, TensorType

_ON_COMPLEX: dict[Any, Callable[..., Any]] = {}


class Pair(NamedTuple):
    """The real and imaginary parts of a tensor, or of a number."""

    re: Any
    im: Any


def lowering_of(call: fx.Node) -> Callable[..., Any] | None:
    """The function that lowers a call, if there is one."""
    values = tree_leaves([x.meta.get("val") for x in (call, *call.all_input_nodes)])
    if not any(map(is_complex, values)):
        return LOWERINGS.get(call.target)
    function = _ON_COMPLEX.get(getattr(call.target, "overloadpacket", None))
    is_cast = call.target is aten.view.dtype
    return partial(_packed, function) if function and not is_cast else None


def is_complex(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_complex()


def as_operand(b: Lowering, traced: object, node: Node) -> Node | Pair:
    """A value as a lowering takes it."""
    if not is_complex(traced):
        return node
    is_joined = node.op == ops.Concat(len(node.shape) - 1) and len(node.inputs) == 2
    parts = b.operands(node) if is_joined else [b.slice(node, len(node.shape) - 1, at, 1) for at in (0, 1)]
    return Pair(*(b.reshape(part, node.shape[:-1]) for part in parts))


def lowers_complex(*packets: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Registers a function for calls that take or give a complex tensor. `b.result` is one part's type."""

    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        _ON_COMPLEX.update(dict.fromkeys(packets, function))
        return function

    return register


def _packed(function: Callable[..., Any], b: Lowering, *args: Any, **kwargs: Any) -> Any:
    if is_complex(tree_leaves(b.call.meta["val"])[0]):
        b.result = TensorType(b.result.shape[:-1], b.result.dtype)
    result = function(b, *args, **kwargs)
    if isinstance(result, list):
        return [_joined(b, each) for each in result]
    return _joined(b, Pair(*(_fitted(b, part) for part in result))) if isinstance(result, Pair) else result


def _fitted(b: Lowering, part: Any) -> Node:
    shape, dtype = b.result.shape, b.result.dtype
    if 0 in shape:
        return b.tensor(0, shape, dtype)
    is_whole = isinstance(part, Node) and b.example(part.type.numel) == b.example(b.result.numel)
    return b.tensor(b.reshape(part, shape) if is_whole else part, shape, dtype)


def _joined(b: Lowering, z: Pair) -> Node:
    return b.concat([b.reshape(part, (*part.shape, 1)) for part in z], len(z.re.shape))


def pair(b: Lowering, value: Any) -> Pair:
    if isinstance(value, Pair):
        return value
    if isinstance(value, list):
        return Pair(*map(list, zip(*(pair(b, item) for item in value), strict=True)))
    if isinstance(value, Node):
        return Pair(value, b.tensor(0, value.shape, value.dtype))
    return Pair(value.real, value.imag) if isinstance(value, complex) else Pair(value, 0)


def _linear(positions: Sequence[int], b: Lowering, *args: Any, **kwargs: Any) -> Any:
    """An op that treats both parts alike. The arguments at `positions` are values, and the rest settings."""
    settings = [*(x for at, x in enumerate(args) if at not in positions), *kwargs.values()]
    if b.call.target not in LOWERINGS or any(isinstance(x, Pair | complex) for x in settings):
        raise UnsupportedError("on a complex tensor")
    pairs = [pair(b, x) if at in positions else (x, x) for at, x in enumerate(args)]
    re, im = (LOWERINGS[b.call.target](b, *part, **kwargs) for part in zip(*pairs, strict=True))
    return list(map(Pair, re, im)) if isinstance(re, list) else Pair(re, im)


_LINEAR = {
    (): "empty empty_strided empty_permuted",
    (
        0,
    ): "view _unsafe_view squeeze unsqueeze permute expand slice select diagonal split_with_sizes cat flip "
    "roll repeat unfold index index_select gather embedding clone alias detach lift_fresh_copy neg sum mean "
    "cumsum scalar_tensor empty_like new_empty",
    (1,): "full",
    (0, 1): "add sub slice_scatter select_scatter diagonal_scatter full_like fill",
    (1, 2): "where",
    (0, 2): "masked_fill index_put constant_pad_nd",
    (0, 3): "index_copy pad",
}
for _positions, _names in _LINEAR.items():
    lowers_complex(*(getattr(aten, name) for name in _names.split()))(partial(_linear, _positions))


@lowers(aten.view_as_complex, aten.view_as_real)
@lowers_complex(aten.view_as_complex, aten.view_as_real)
def same_memory(b: Lowering, x: Node | Pair) -> Node:
    return _joined(b, x) if isinstance(x, Pair) else x


@lowers_complex(aten._to_copy, prims.convert_element_type)
def convert(b: Lowering, x: Node | Pair, *_: object) -> Node | Pair:
    z = pair(b, x)
    if is_complex(b.call.meta["val"]):
        return z
    return b.apply("bitwise_or", *z, dtype=DType.BOOL) if b.result.dtype == DType.BOOL else z.re


@lowers_complex(aten.copy)
def copy(b: Lowering, target: Node | Pair, source: Any) -> Any:
    return _linear((0, 1), b, target, source) if isinstance(target, Pair) else convert(b, source)


@lowers(aten.complex.default)
@lowers_complex(aten.complex)
def from_parts(b: Lowering, re: Node, im: Node) -> Pair:
    return Pair(re, im)


@lowers(aten.polar.default)
@lowers_complex(aten.polar)
def polar(b: Lowering, radius: Node, angle: Node) -> Pair:
    return Pair(*(b.apply("mul", radius, b.apply(function, angle)) for function in ("cos", "sin")))


@lowers_complex(aten._conj, aten._conj_physical, aten.conj_physical)
def conjugate(b: Lowering, z: Pair) -> Pair:
    return Pair(z.re, b.apply("neg", z.im))


@lowers(aten._neg_view)
def negated(b: Lowering, x: Node) -> Node:
    return b.apply("neg", x)


def bilinear(b: Lowering, times: Callable[[Any, Any], Node], left: Any, right: Any) -> Pair:
    """The complex form of the real product `times`. A real operand takes half the work."""
    if not isinstance(right, Pair | complex):
        return Pair(*(times(part, right) for part in pair(b, left)))
    if not isinstance(left, Pair | complex):
        return Pair(*(times(left, part) for part in pair(b, right)))
    x, y = pair(b, left), pair(b, right)
    return Pair(
        b.apply("sub", times(x.re, y.re), times(x.im, y.im)),
        b.apply("add", times(x.re, y.im), times(x.im, y.re)),
    )


@lowers_complex(aten.mul)
def multiply(b: Lowering, left: Any, right: Any) -> Pair:
    return bilinear(b, partial(pointwise.binary, "mul", b), left, right)


@lowers_complex(aten.matmul, aten.mm, aten.bmm, aten.mv)
def matmul(b: Lowering, left: Pair, right: Pair) -> Pair:
    return bilinear(b, partial(products.matmul, b), left, right)


@lowers_complex(aten.div)
def divide(b: Lowering, left: Any, right: Any) -> Pair:
    if isinstance(right, complex):
        return multiply(b, left, 1 / right)
    if not isinstance(right, Pair):
        return Pair(*(pointwise.binary("div", b, part, right) for part in pair(b, left)))
    # Dividing by the magnitude twice keeps its square from overflowing.
    size = b.cast(magnitude(b, right), right.re.dtype)
    turned = multiply(b, left, Pair(*(b.apply("div", part, size) for part in conjugate(b, right))))
    return divide(b, turned, size)


@lowers_complex(aten.reciprocal)
def reciprocal(b: Lowering, z: Pair) -> Pair:
    return divide(b, 1.0, z)


@lowers_complex(aten.abs)
def magnitude(b: Lowering, z: Pair) -> Node:
    return pointwise.hypot(b, *z)


@lowers_complex(aten.angle)
def angle(b: Lowering, z: Pair) -> Node:
    return b.apply("atan2", z.im, z.re)


@lowers_complex(aten.exp)
def exponential(b: Lowering, z: Pair) -> Pair:
    return polar(b, b.apply("exp", z.re), z.im)


@lowers_complex(aten.log)
def logarithm(b: Lowering, z: Pair) -> Pair:
    return Pair(b.apply("log", magnitude(b, z)), angle(b, z))


@lowers_complex(aten.eq, aten.ne)
def compare(b: Lowering, left: Any, right: Any) -> Node:
    parts = zip(pair(b, left), pair(b, right), strict=True)
    is_equal = b.apply("bitwise_and", *(pointwise.compare("eq", b, *both) for both in parts))
    return is_equal if b.call.target in (aten.eq.Tensor, aten.eq.Scalar) else b.apply("bitwise_not", is_equal)
