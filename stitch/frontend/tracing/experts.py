"""Brings every form of a mixture of experts to one that exports: a `bmm` with gathered matrices.

Only fake tensors meet that form. Lowering turns it into a grouped matmul, which copies no matrix.
"""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from stitch.frontend.tracing.looped_experts import without_loops_over_experts

# transformers' own forms. They compute the same, and the batched one needs no sort and no loop over experts.
_INTERCHANGEABLE = (None, "eager", "auto", "grouped_mm", "deepgemm", "sonicmoe")
_GROUPED = (
    "_grouped_mm",
    "_grouped_mm.default",
    "grouped_mm_fallback",
    "grouped_mm_fallback.default",
)


@contextmanager
def batched_experts(model: nn.Module) -> Iterator[None]:
    """Has the experts of a transformers model take their batched form for a while."""
    switched: dict[Any, Any] = {module: module.config for module in model.modules() if _can_switch(module)}
    for module, config in switched.items():
        module.config = own = copy.copy(config)
        own._experts_implementation_internal = "batched_mm"
    try:
        with without_loops_over_experts(model):
            yield
    finally:
        for module, config in switched.items():
            module.config = config


def _can_switch(module: nn.Module) -> bool:
    """Quantised experts have forms of their own, under the same names."""
    weight, own = getattr(module, "down_proj", None), vars(module)
    is_plain = isinstance(weight, Tensor) and weight.is_floating_point() and weight.itemsize > 1
    if not is_plain or not {"config", "has_gate", "is_transposed"} <= own.keys():
        return False
    return getattr(own["config"], "_experts_implementation", "") in _INTERCHANGEABLE


class GroupedMatmuls(TorchFunctionMode):
    """Rewrites `torch._grouped_mm`, which export takes in bfloat16 only, and transformers' stand-in."""

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        is_grouped = getattr(func, "__name__", "") in _GROUPED
        if is_grouped and str(getattr(func, "__module__", "")).startswith("torch"):
            named = dict(kwargs or {})
            operands = [named.pop(name) for name in ("self", "input", "weight", "mat2") if name in named]
            return _grouped_mm(*args, *operands, **named)
        return func(*args, **(kwargs or {}))


def _grouped_mm(
    left: Tensor,
    right: Tensor,
    offs: Tensor | None = None,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """`offs` has the end of each group. What lies past the last gives zeros, where PyTorch writes nothing."""
    if bias is not None or out_dtype not in (None, left.dtype):
        raise NotImplementedError("grouped_mm takes no bias, and gives the type of its operands.")
    if offs is not None and left.dim() == 3:
        return _grouped_mm(right.mT, left.mT, offs).mT
    with torch.autocast(left.device.type, enabled=False):
        if offs is None:
            return torch.bmm(left, right)
        count, is_by_row = offs.shape[0], right.dim() == 3
        places = torch.arange(left.shape[0 if is_by_row else 1], device=offs.device)
        groups = (offs <= places[:, None]).sum(1)
        if is_by_row:
            products = torch.bmm(left[:, None], right[groups.clamp(max=count - 1)])[:, 0]
            return torch.where(groups[:, None] < count, products, 0)
        is_member = groups == torch.arange(count, device=offs.device)[:, None]
        return torch.where(is_member[:, None], left, 0) @ torch.where(is_member[..., None], right, 0)
