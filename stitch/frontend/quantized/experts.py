"""The quantised experts of a transformers model, in plain PyTorch.

Every format comes to one form: for each projection, codes and scales that are stacked over the experts.
"""

from collections.abc import Mapping
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch._subclasses import FakeTensor

from stitch.frontend.quantized.formulas import spread
from stitch.frontend.quantized.layers import Grid
from stitch.ir.packed_weights import DOUBLED_E2M1
from stitch.runtime.quantization import unpacked

Coding = Literal["bytes", "int4", "e2m1"]

# A table of eight nibbles, as a signed word.
_E2M1_WORD = sum(value << 4 * code for code, value in enumerate(DOUBLED_E2M1)) - 2**32


class ExpertProjection(nn.Module):
    """Each row times its expert's weight, `(codes - zeros) * scales + offsets`, in the type of the rows.

    The `parts` all start with the experts. The codes are `[out, in]` of FP8 or int8, or nibbles: int4 that
    counts from -8, or E2M1 that counts twice its value. The other three are `[out, groups]`, for `group`
    inputs each or, if that is 0, for all. `order` puts the inputs in their groups. `input_scale` and
    `input_zero_point` are those of `activations` that are not dynamic.
    """

    def __init__(
        self, parts: Mapping[str, Tensor], coding: Coding, group: int, activations: Grid | None = None
    ) -> None:
        super().__init__()
        self.coding, self.group, self.activations = coding, group, activations
        self._codes_name = next(name for name in parts if name.endswith("codes"))
        for name, part in parts.items():
            self.register_parameter(name, nn.Parameter(part, requires_grad=False))

    @property
    def shape(self) -> tuple[int, int, int]:
        count, rows, depth = self.get_parameter(self._codes_name).shape
        return count, rows, depth * (1 if self.coding == "bytes" else 2)

    def weights(self, dtype: torch.dtype, chosen: int | slice = slice(None)) -> Tensor:
        codes, scales = self.get_parameter(self._codes_name)[chosen], self.get_parameter("scales")[chosen]
        if self.coding == "int4":
            codes = unpacked(codes, 4).to(torch.int8) - 8
        elif self.coding == "e2m1":
            nibbles = unpacked(codes, 4).int()
            codes = ((torch.full_like(nibbles, _E2M1_WORD) >> (nibbles & 7) * 4) & 15) * (
                1 - (nibbles >> 3) * 2
            )
        wide = dtype if scales.dtype == dtype else torch.float32

        def by_input(x: Tensor) -> Tensor:
            return spread(x.to(wide), (*(1,) * (x.dim() - 1), self.group), codes.shape)

        values = codes.to(wide)
        if (zeros := self._parameters.get("zeros")) is not None:
            # The clamp only shows their range, for the kernel to subtract them exactly.
            values = values - by_input(zeros[chosen].clamp(-8, 7) if self.coding == "int4" else zeros[chosen])
        values = values * by_input(scales)
        if (offsets := self._parameters.get("offsets")) is not None:
            values = values + by_input(offsets[chosen])
        return values.to(dtype)

    def forward(self, x: Tensor, experts: Tensor, repeat: int = 1) -> Tensor:
        """Each row of `x` serves `repeat` rows of the result, and `experts` has one for each of those."""
        order, grid = self._parameters.get("order"), self.activations
        if order is not None or (grid and not grid.is_dynamic):
            x, repeat = x.repeat_interleave(repeat, 0), 1
        x = x if order is None else x.gather(1, order[experts].long())
        rows = (self._rounded(x, experts, grid) if grid else x).repeat_interleave(repeat, 0)
        if isinstance(rows, FakeTensor) or torch.compiler.is_exporting():
            return torch.bmm(rows[:, None], self.weights(x.dtype).mT[experts])[:, 0]
        result = rows.new_empty(len(rows), self.shape[1])
        for expert in experts.unique().tolist():
            members = (experts == expert).nonzero()[:, 0]
            result[members] = rows[members] @ self.weights(x.dtype, expert).mT
        return result

    def extra_repr(self) -> str:
        return f"{list(self.shape)}, {self.coding}, group={self.group}, activations={self.activations}"

    def _rounded(self, x: Tensor, experts: Tensor, grid: Grid) -> Tensor:
        if grid.is_dynamic:
            scales, zeros = grid.fit(x.float())
        else:
            scales, zeros = (
                self.get_parameter("input_scale")[experts, None],
                self._parameters.get("input_zero_point"),
            )
            zeros = None if zeros is None else zeros[experts, None]
        return grid.values_of(grid.codes_of(x.float(), scales, zeros), scales, zeros).to(x.dtype)


def is_experts(module: nn.Module) -> bool:
    """Whether it holds all the experts of a layer, in the way that transformers' models share."""
    return "has_gate" in vars(module) and hasattr(module, "down_proj") and hasattr(module, "_apply_gate")


def projections_of(module: Any) -> tuple[str, str]:
    return "gate_up_proj" if module.has_gate else "up_proj", "down_proj"


def install(module: nn.Module, projections: Mapping[str, ExpertProjection]) -> None:
    """Puts these in the place of the module's two weights. It keeps its biases and its activation."""
    for name, projection in projections.items():
        for own in [key for key in module._parameters if key.startswith(name) and key != f"{name}_bias"]:
            delattr(module, own)
        module.add_module(name, projection.train(module.training))
    base = type(module)
    module.__class__ = type(base.__name__, (base,), {"forward": _forward, "__module__": __name__})


def _forward(self: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    (first, second), experts, top = projections_of(self), top_k_index.reshape(-1), top_k_index.shape[-1]

    def projected(name: str, x: Tensor, repeat: int) -> Tensor:
        y: Tensor = getattr(self, name)(x, experts, repeat)
        return y + getattr(self, f"{name}_bias")[experts] if self.has_bias else y

    hidden = projected(first, hidden_states, top)
    y = projected(second, self._apply_gate(hidden) if self.has_gate else self.act_fn(hidden), 1)
    if getattr(self, "has_post_expert_norm", False):
        y = self._apply_post_expert_norm(y, experts)
    shares = top_k_weights.reshape(-1, top, 1)
    return (y.view(-1, top, y.shape[1]) * shares).sum(1).to(hidden_states.dtype)
