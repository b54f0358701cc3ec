"""Which tensors a build can take: those whose memory holds their values, and whose ops are PyTorch's own."""

import torch
from pydantic import BaseModel, ConfigDict
from torch import Tensor, nn
from torch._subclasses import FakeTensor

from stitch.errors import ProgramError, UsageError
from stitch.ir.types import DType


class DenseInput(BaseModel):
    """An input whose strides matter to the model at `place`. With `offset_matters`, so does its start."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    position: int
    name: str
    place: str
    offset_matters: bool = False

    def fits(self, tensor: Tensor) -> bool:
        return tensor.is_contiguous() and not (self.offset_matters and tensor.storage_offset())

    def require(self, tensor: Tensor, error: type[UsageError] = UsageError) -> None:
        if not self.fits(tensor):
            fault = "starts inside its storage" if tensor.is_contiguous() else "is not contiguous"
            raise error(
                f"Input {self.name} {fault}, and what the model does depends on that.\n  {self.place}",
                "Pass `.clone(memory_format=torch.contiguous_format)` of it, or make that line "
                "independent of strides.",
            )


def require_plain(
    tensor: Tensor, subject: str, error: type[UsageError] = UsageError, allow_fake: bool = False
) -> None:
    """Raises unless `tensor` is dense and real. A subclass that only adds attributes passes."""
    kind = Tensor if allow_fake and type(tensor) is FakeTensor else type(tensor)
    if nn.parameter.is_lazy(tensor):
        raise error(f"{subject} is not initialised.", "Call the model once before you compile it.")
    if _overrides(kind, "__torch_dispatch__") or _overrides(kind, "__torch_function__"):
        raise error(
            f"{subject} is a {kind.__name__}, a tensor subclass that defines its own ops.",
            "Use a plain torch.Tensor: call `.dequantize()` on a quantised one, `.full_tensor()` on a "
            "distributed one, and `.as_subclass(torch.Tensor)` on a wrapper.",
        )
    if tensor.is_quantized:
        raise error(f"{subject} is quantised ({tensor.dtype}).", "Use `.dequantize()` of it.")
    if tensor.is_nested:
        raise error(f"{subject} is a nested tensor.", "Pad it, and pass a mask.")
    if tensor.layout != torch.strided:
        raise error(f"{subject} is {tensor.layout}.", "Use `.to_dense()` of it.")
    if tensor.is_meta:
        raise error(f"{subject} is on the meta device, and has no values.", "Load it onto a real device.")


def dtype_of(tensor: Tensor, subject: str) -> DType:
    try:
        return DType.of(tensor.dtype)
    except ValueError:
        raise ProgramError(
            f"{subject} is a {tensor.dtype}, which a build cannot hold.",
            f"Convert it to one of: {', '.join(DType)}.",
        ) from None


def _overrides(kind: type, method: str) -> bool:
    return next(base for base in kind.__mro__ if method in vars(base)) not in (Tensor, nn.Parameter)
