"""A GEMM's variants for the ranges of a dynamic M, and the choice among them at run time."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeVar, cast

from stitch.ir.symbolic.bounds import Interval
from stitch.kernels.gemm.tiles import FEW_ROWS
from stitch.kernels.kernel import Kernel
from stitch.schedule.plan import StepVariant

K = TypeVar("K", bound=Kernel[Any])

MANY_ROWS = 2048


def variants_by_rows(
    tuned: Kernel[Any],
    tile_m: int,
    rows: int,
    bounds: Interval,
    fastest: Callable[[int], Kernel[Any]],
    also: Sequence[int] = (),
    many: int = MANY_ROWS,
) -> tuple[StepVariant, ...]:
    """`tuned` serves the range around the example's `rows`, and the `fastest` estimate each other one.

    For example, a decode step tuned at 1 row of up to 2048 has variants for 8, 128 and 2048 rows. A range
    `also` ends at each of those numbers, and beyond `many` rows the best tile no longer changes.
    """
    low, high = bounds
    limits = {*also, FEW_ROWS, max(high, FEW_ROWS + 1), *([tile_m] if rows <= tile_m < FEW_ROWS else [])}
    variants = []
    for above, limit in itertools.pairwise([0, *sorted(limits)]):
        if above < rows <= limit:
            variants.append(StepVariant(up_to=limit, strategy=tuned))
        elif max(low, above + 1) <= min(high, limit):
            variants.append(StepVariant(up_to=limit, strategy=fastest(min(high, limit, many))))
    return tuple(variants) if len(variants) > 1 else ()


def fastest_at_rows(kernel: Kernel[Any], problem: Any, rows: int) -> Kernel[Any]:
    """The config of `kernel` with the lowest estimate for `problem`, with `rows` as its `assumed_rows`."""
    typical = replace(problem, assumed_rows=rows)
    return min((x.strategy for x in kernel.candidates(typical)), key=lambda x: x.estimate(typical))


def dispatched_by_rows(tuned: K, variants: Sequence[StepVariant], type_of: Callable[[K], str]) -> str:
    """The C++ type of a step that runs `tuned`, or else one of `variants`."""
    step_type = ""
    for rows, kernel in reversed([(x.up_to, cast(K, x.strategy)) for x in variants] or [(0, tuned)]):
        own = type_of(kernel)
        step_type = f"DispatchByRows<Body, {rows},\n    {own},\n    {step_type}>" if step_type else own
    return step_type
