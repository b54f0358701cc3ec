"""Sees the PyTorch operators that a candidate calls, from Python or from C++."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey, DispatchKeySet
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from stitch.verify.worker.redzones import RedzoneBuffer

ALLOCATIONS = frozenset(
    {"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"}
)
COPIES = frozenset({"clone", "copy_", "_to_copy"})
_HARMLESS = ALLOCATIONS | {
    "zeros", "zeros_like", "new_zeros", "ones", "ones_like", "new_ones", "full", "full_like", "new_full",
    "fill_", "zero_", "scalar_tensor", "lift_fresh", "lift_fresh_copy", "resize_", "set_", "_unsafe_view",
    "_local_scalar_dense", "record_stream", "is_pinned", "_pin_memory", "is_same_size", "_lazy_clone",
    "is_set_to",
}  # fmt: skip
_DRAWS = frozenset({
    "rand", "randn", "rand_like", "randn_like", "randint", "randint_like", "uniform_", "normal_", "bernoulli",
    "bernoulli_", "exponential_", "randperm",
})  # fmt: skip
_HEAVY = (
    "mm", "addmm", "bmm", "baddbmm", "mv", "addmv", "dot", "_addmm_activation", "_scaled_mm", "convolution",
    "_convolution", "cudnn_convolution", "cudnn_convolution_transpose", "_cudnn_rnn", "_softmax",
    "native_layer_norm", "native_group_norm", "native_batch_norm", "cudnn_batch_norm", "gelu", "silu", "relu",
    "sigmoid", "tanh", "cumsum", "sum.dim_IntList", "mean.dim", "max_pool2d_with_indices", "avg_pool2d",
    "_scaled_dot_product_flash_attention", "_scaled_dot_product_flash_attention_for_cpu",
    "_scaled_dot_product_efficient_attention", "_scaled_dot_product_cudnn_attention", "_log_softmax",
)  # fmt: skip


def name_of(op: Any) -> str:
    return str(op.overloadpacket.__name__)


def tensors_in(*nests: object) -> list[Tensor]:
    return [leaf for leaf in pytree.tree_leaves(nests) if isinstance(leaf, Tensor)]


def is_compute(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Whether it is anything but a view, an allocation, a fill, a draw or a copy that keeps the type."""
    name = name_of(op)
    if name in COPIES:
        dtypes = {x.dtype for x in tensors_in(args)} | ({kwargs["dtype"]} if kwargs.get("dtype") else set())
        return len(dtypes) > 1
    return not (name in _HARMLESS or name in _DRAWS or op.is_view or torch.Tag.inplace_view in op.tags)


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


class Watch(TorchDispatchMode):
    """Counts PyTorch's compute. With `redzones`, each `empty` tensor holds junk between redzones."""

    def __init__(self, device: torch.device, redzones: bool = True) -> None:
        super().__init__()
        self.device = device
        self.compute: Counter[str] = Counter()
        self.draws = 0
        self.buffers: list[RedzoneBuffer] = []
        self._adds_redzones = redzones

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Saves importing Dynamo, which takes seconds."""
        return False

    def __torch_dispatch__(
        self, func: Any, types: object, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func.namespace not in ("aten", "prims", "mkldnn", "quantized"):
            return self._run_custom(func, args, kwargs)
        if is_compute(func, args, kwargs):
            self.compute[f"{func.namespace}::{name_of(func)}"] += 1
        self.draws += name_of(func) in _DRAWS
        return self.run(func, args, kwargs)

    def run(self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        result = op(*args, **kwargs)
        if self._adds_redzones and name_of(op) in ALLOCATIONS and not is_capturing(self.device):
            return self._with_redzones(result)
        return result

    def _with_redzones(self, tensor: Tensor) -> Tensor:
        if tensor.device != self.device or tensor.numel() == 0 or tensor.layout != torch.strided:
            return tensor
        self.buffers.append(RedzoneBuffer(tensor.untyped_storage().nbytes(), self.device))
        return tensor.set_(self.buffers[-1].storage(), 0, tensor.shape, tensor.stride())

    def _run_custom(self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Runs a candidate's own operator with the watch still on, or it could hide PyTorch's inside."""
        tensors = tensors_in(args, kwargs)
        if not tensors:
            return op(*args, **kwargs)
        backend = DispatchKey.CUDA if any(x.is_cuda for x in tensors) else DispatchKey.CPU
        with self:
            return op.redispatch(DispatchKeySet(backend), *args, **kwargs)


class Tripwires:
    """Counts the heavy operators in every thread and in timed calls, at no cost to a candidate with none.

    A `Watch` can be seen and stepped around. These kernels stay in the dispatcher for good.
    """

    def __init__(self) -> None:
        self.tripped: Counter[str] = Counter()
        self._library = torch.library.Library("aten", "IMPL")
        for name in _HEAVY:
            packet, _, overload = name.partition(".")
            op = getattr(getattr(torch.ops.aten, packet, None), overload or "default", None)
            if op is not None and not op.has_kernel_for_dispatch_key(DispatchKey.BackendSelect):
                kernel: Callable[..., Any] = partial(self._trip, op)
                self._library.impl(op, kernel, "BackendSelect", with_keyset=True)

    def _trip(self, op: Any, keys: DispatchKeySet, *args: Any, **kwargs: Any) -> Any:
        self.tripped[f"aten::{name_of(op)}"] += 1
        return op.redispatch(keys.remove(DispatchKey.BackendSelect), *args, **kwargs)
