"""Softmax and the normalisations, as reductions and pointwise ops in float32."""

import math
from collections.abc import Sequence

import torch

from stitch.frontend.lowering.context import Lowering, aten, dims_of, lowers
from stitch.ir.graph import Node
from stitch.ir.symbolic.expr import Size, product


def _shifted(b: Lowering, x: Node, dim: int) -> Node:
    x = b.wide(x)
    return b.apply("sub", x, b.reduced("max", x, dims_of(x, dim)))


@lowers(aten._softmax)
def softmax(b: Lowering, x: Node, dim: int, half_to_float: bool = False) -> Node:
    exponential = b.apply("exp", _shifted(b, x, dim))
    return b.apply("div", exponential, b.reduced("sum", exponential, dims_of(x, dim)))


@lowers(aten._log_softmax)
def log_softmax(b: Lowering, x: Node, dim: int, half_to_float: bool) -> Node:
    shifted = _shifted(b, x, dim)
    return b.apply("sub", shifted, b.apply("log", b.reduced("sum", b.apply("exp", shifted), dims_of(x, dim))))


def softmax_or_zeros(b: Lowering, x: Node) -> Node:
    """Softmax over the last dimension, where a row of -inf gives zeros."""
    is_hidden = b.apply("eq", b.reduced("max", x, dims_of(x, -1)), -math.inf)
    return b.where(is_hidden, 0, softmax(b, x, -1))


def _standardise(b: Lowering, x: Node, dims: Sequence[int], eps: float) -> tuple[Node, Node, Node, Node]:
    """The standardised tensor, its mean, the reciprocal of its standard deviation, and its variance."""
    x = b.wide(x)
    mean = b.mean(x, dims)
    deviation = b.apply("sub", x, mean)
    variance = b.mean(b.apply("mul", deviation, deviation), dims)
    scale = b.apply("rsqrt", b.apply("add", variance, eps))
    return b.apply("mul", deviation, scale), mean, scale, variance


def _affine(b: Lowering, x: Node, weight: Node | None, bias: Node | None) -> Node:
    if weight:
        x = b.apply("mul", x, weight)
    return b.apply("add", x, bias) if bias else x


def _per_channel(b: Lowering, x: Node, *vectors: Node | None) -> list[Node | None]:
    return [b.along(vector, 1, len(x.shape)) if vector else None for vector in vectors]


@lowers(aten.native_layer_norm)
def layer_norm(
    b: Lowering, x: Node, shape: Sequence[Size], weight: Node | None, bias: Node | None, eps: float
) -> tuple[Node, ...]:
    standard, mean, scale, _ = _standardise(b, x, dims_of(x, range(-len(shape), 0)), eps)
    return _affine(b, standard, weight, bias), mean, scale


@lowers(aten.rms_norm)
def rms_norm(b: Lowering, x: Node, shape: Sequence[Size], weight: Node | None, eps: float | None) -> Node:
    x = b.wide(x)
    eps = torch.finfo(x.dtype.as_torch).eps if eps is None else eps
    power = b.mean(b.apply("mul", x, x), dims_of(x, range(-len(shape), 0)))
    return _affine(b, b.apply("mul", x, b.apply("rsqrt", b.apply("add", power, eps))), weight, None)


@lowers(aten.native_group_norm)
def group_norm(
    b: Lowering,
    x: Node,
    weight: Node | None,
    bias: Node | None,
    batch: Size,
    channels: Size,
    area: Size,
    groups: int,
    eps: float,
) -> tuple[Node, ...]:
    grouped = b.reshape(x, (x.shape[0], groups, x.shape[1] // groups, *x.shape[2:]))
    standard, mean, scale, _ = _standardise(b, grouped, range(2, len(grouped.shape)), eps)
    return _affine(b, b.reshape(standard, x.shape), *_per_channel(b, x, weight, bias)), mean, scale


@lowers(aten._native_batch_norm_legit_no_training, aten._batch_norm_no_update)
def batch_norm_with_running_statistics(
    b: Lowering,
    x: Node,
    weight: Node | None,
    bias: Node | None,
    mean: Node,
    variance: Node,
    _: float,
    eps: float,
) -> tuple[Node]:
    x = b.wide(x)
    scale = _affine(b, b.apply("rsqrt", b.apply("add", variance, eps, dtype=x.dtype)), weight, None)
    deviation = b.apply("sub", x, b.along(mean, 1, len(x.shape)))
    return (_affine(b, deviation, *_per_channel(b, x, scale, bias)),)


@lowers(aten._native_batch_norm_legit_functional, aten.native_batch_norm)
def batch_norm(
    b: Lowering,
    x: Node,
    weight: Node | None,
    bias: Node | None,
    running_mean: Node | None,
    running_variance: Node | None,
    training: bool,
    momentum: float,
    eps: float,
) -> tuple[Node | None, ...]:
    """A batch norm, whose last two results are the new running statistics."""
    if running_mean and running_variance and not training:
        (y,) = batch_norm_with_running_statistics(b, x, weight, bias, running_mean, running_variance, 0, eps)
        return y, None, None, running_mean, running_variance
    dims = [0, *range(2, len(x.shape))]
    standard, mean, scale, variance = _standardise(b, x, dims, eps)
    y = _affine(b, standard, *_per_channel(b, x, weight, bias))
    if not running_mean or not running_variance:
        return y, mean, scale
    count = product(x.shape[dim] for dim in dims)
    unbiased = b.apply("div", b.apply("mul", variance, count), count - 1)

    def blend(running: Node, current: Node) -> Node:
        kept = b.apply("mul", b.wide(running), 1 - momentum)
        return b.apply("add", kept, b.apply("mul", b.reshape(current, running.shape), momentum))

    return y, mean, scale, blend(running_mean, mean), blend(running_variance, unbiased)


@lowers(aten._native_batch_norm_legit.no_stats)
def batch_norm_without_statistics(
    b: Lowering, x: Node, weight: Node | None, bias: Node | None, training: bool, momentum: float, eps: float
) -> tuple[Node | None, ...]:
    return batch_norm(b, x, weight, bias, None, None, True, momentum, eps)
