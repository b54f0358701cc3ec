"""The rewrites that are in force while a model is traced."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from torch import Tensor, nn

from stitch.frontend.tracing.clamping import Clamping
from stitch.frontend.tracing.draws import DefaultGeneratorOnly
from stitch.frontend.tracing.experts import GroupedMatmuls, batched_experts
from stitch.frontend.tracing.flex import plain_flex_attention
from stitch.frontend.tracing.hybrids import Recurrences, whole_recurrences
from stitch.frontend.tracing.overflow_guards import branchless_overflow_guards
from stitch.frontend.tracing.recurrent import WholeRecurrentLayers
from stitch.frontend.tracing.scalar_indices import ScalarIndices
from stitch.frontend.tracing.scans import whole_scans
from stitch.ir.symbolic.expr import Shape
from stitch.ir.types import Symbol


@contextmanager
def rewrites(
    model: nn.Module, tensors: Sequence[Tensor], shapes: Sequence[Shape], symbols: Sequence[Symbol]
) -> Iterator[None]:
    """`tensors` are the traced inputs, and `shapes` what their sizes stand for."""
    with (
        WholeRecurrentLayers(),
        ScalarIndices(),
        Clamping(tensors, shapes, symbols),
        batched_experts(model),
        GroupedMatmuls(),
        plain_flex_attention(),
        branchless_overflow_guards(model),
        whole_scans(model),
        whole_recurrences(model, Recurrences()),
        DefaultGeneratorOnly(),
    ):
        yield
