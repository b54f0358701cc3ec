"""The numeric rule for quantised values. A code is right if a value within the bound rounds to it."""

import math
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from stitch.ir import ops
from stitch.ir.graph import Graph
from stitch.reference.quantizers import fp8_products
from stitch.verify import structure

# FP8 tensor cores cut each product and the running sum to 14 bits of the largest of them. That errs by
# less than this share of a sum, times the root of its terms: `_scaled_mm` on an H100 reaches 0.44 of it.
FP8_SUM_ERROR = 2.0**-14
# The least share by which a value may miss a boundary, and still round either way.
LEAST_TIP = 2.0**-12


def nearest_source(codes: Tensor, exact: Tensor, roundings: int) -> Tensor:
    """Of the values that round to `codes`, those nearest to `exact`. Integers went through `roundings`."""
    if not codes.is_floating_point():
        return exact.clamp(codes.double() - roundings / 2, codes.double() + roundings / 2)
    values = torch.arange(256, dtype=torch.uint8, device=codes.device).view(codes.dtype).double()
    grid = values[values.isfinite()].unique()
    # E4M3 saturates, and E5M2 overflows half a step past its last value.
    end = math.inf if codes.dtype == torch.float8_e4m3fn else float(grid[-1] + (grid[-1] - grid[-2]) / 2)
    edges = torch.cat([grid.new_tensor([-end]), (grid[1:] + grid[:-1]) / 2, grid.new_tensor([end])])
    place = torch.searchsorted(grid, values).clamp_max(len(grid) - 1)
    low, high = edges[place], edges[place + 1]
    low = torch.where(values.isfinite(), low, torch.where(values > 0, end, values))
    high = torch.where(values.isfinite(), high, torch.where(values < 0, -end, values))
    index = codes.view(torch.uint8).int()
    nearest = exact.clamp(low[index], high[index])
    # A number is no code for NaN, so it has to stay one.
    return torch.where(exact.isnan(), values[index], nearest)


def summing_error(graph: Graph, names: Iterable[str], sizes: Mapping[str, int]) -> float:
    """The relative error that FP8 tensor cores may add. Without fast accumulation they sum 128 terms."""
    error = 0.0
    for node in fp8_products(graph, names):
        terms = structure.terms_summed(graph, node, sizes)
        terms = terms if getattr(node.op, "fast_accumulation", False) else min(terms, ops.SCALE_BLOCK)
        error = max(error, FP8_SUM_ERROR * math.sqrt(terms))
    return error


def unit_roundoff(graph: Graph, names: Iterable[str]) -> float:
    """That of the narrowest arithmetic among these nodes and their operands."""
    names = list(names)
    dtypes = {graph[x].dtype for name in names for x in (name, *graph[name].inputs)}
    units = [torch.finfo(x.as_torch).eps / 2 for x in dtypes if x.is_float and not x.is_fp8]
    return max([2.0**-11 if structure.allows_tf32(graph, names) else 0.0, *units])
