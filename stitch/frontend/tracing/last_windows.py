"""Pooling with `ceil_mode`, which drops a last window that would start past the input.

Where that depends on a dynamic size, the same windows are taken without `ceil_mode`, from a longer input.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from stitch.frontend.lowering.context import for_each_dim

_SHARED = ("input", "kernel_size", "stride", "padding")
_MAX = (*_SHARED, "dilation", "ceil_mode", "return_indices")
_AVERAGE = (*_SHARED, "ceil_mode", "count_include_pad", "divisor_override")

# The rank and the parameters of each.
POOLS = {
    getattr(module, name.format(rank)): (rank, parameters)
    for module, name, parameters in (
        (torch, "max_pool{}d", _MAX),
        (F, "max_pool{}d", _MAX),
        (F, "max_pool{}d_with_indices", _MAX),
        (F, "avg_pool{}d", _AVERAGE),
    )
    for rank in (1, 2, 3)
}


def pooled(pool: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Calls `pool`, with `ceil_mode` written out as padding if the last window hangs on a dynamic size.

    max_pool1d(x, 2, stride=3, ceil_mode=True)  ->  max_pool1d(pad(x, (0, 1), value=-inf), 2, stride=3)
    """
    rank, parameters = POOLS[pool]
    given = dict(zip(parameters, args, strict=False)) | dict(kwargs)
    x = given.pop("input")
    if not given.pop("ceil_mode", False) or all(isinstance(extent, int) for extent in x.shape[-rank:]):
        return pool(*args, **kwargs)

    def setting(name: str, default: Any) -> tuple[int, ...]:
        value = given.get(name) or default
        return for_each_dim(value if isinstance(value, Sequence) else [value], rank, "window")

    kernel, padding = setting("kernel_size", 1), setting("padding", 0)
    lines = zip(kernel, setting("dilation", 1), padding, strict=True)
    # How far a window that starts on the last element reaches beyond the padding.
    overhangs = [(taps - 1) * gap - margin for taps, gap, margin in lines]
    extra = [min(over, stride - 1) for over, stride in zip(overhangs, setting("stride", kernel), strict=True)]
    if extra == [stride - 1 for stride in setting("stride", kernel)]:
        return pool(*args, **kwargs)

    def longer(y: Tensor, fill: float) -> Tensor:
        return F.pad(y, [amount for more in reversed(extra) for amount in (0, more)], value=fill)

    if parameters is _MAX:
        padded = longer(x, -math.inf if x.is_floating_point() else torch.iinfo(x.dtype).min)
        result = pool(padded, **given)
        if isinstance(result, Tensor):
            return result
        return result[0], _renumbered(result[1], padded.shape[-rank:], x.shape[-rank:])
    if given.get("divisor_override"):
        return pool(longer(x, 0), **given)
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    margins = padding if given.get("count_include_pad", True) else (0,) * rank
    counted = wide.new_ones(1, *(n + 2 * margin for n, margin in zip(x.shape[-rank:], margins, strict=True)))
    given["count_include_pad"] = True
    uncounted = [whole - margin for whole, margin in zip(padding, margins, strict=True)]
    share = pool(longer(counted, 0), **given | {"padding": uncounted})
    return (pool(longer(wide, 0), **given) / share).to(x.dtype)


def _renumbered(places: Tensor, old: Sequence[int], new: Sequence[int]) -> Tensor:
    """Row-major places in a shape `old`, as places in `new`."""
    if len(old) == 1:
        return places
    return _renumbered(places // old[-1], old[:-1], new[:-1]) * new[-1] + places % old[-1]
