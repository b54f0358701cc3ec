"""ATen to IR: a small function for each op, in a file for each family. Importing a family registers it."""

from stitch.frontend.lowering import (
    factories,
    fourier,
    indexing,
    norms,
    ordering,
    patches,
    pointwise,
    products,
    reductions,
    resizing,
    stateful,
    views,
    windows,
)
from stitch.frontend.lowering.context import LOWERINGS, Lowering, UnsupportedError

__all__ = [
    "LOWERINGS",
    "Lowering",
    "UnsupportedError",
    "factories",
    "fourier",
    "indexing",
    "norms",
    "ordering",
    "patches",
    "pointwise",
    "products",
    "reductions",
    "resizing",
    "stateful",
    "views",
    "windows",
]
