"""Makes eager `topk` settle ties as a graph does. PyTorch leaves that open, so either way is the model's."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from stitch.ir import ops
from stitch.ir.graph import Graph


def ties_settled_as_in(graph: Graph) -> AbstractContextManager[Any]:
    ranks = any(
        isinstance(x.op, ops.Argsort) or getattr(x.op, "function", "") == "argmax" for x in graph.nodes
    )
    return _StableTopK() if ranks else nullcontext()


class _StableTopK(TorchFunctionMode):
    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in (torch.topk, Tensor.topk) and result.values.dim():
            given = dict(zip(("input", "k", "dim", "largest"), args, strict=False)) | dict(kwargs or {})
            dim = given.get("dim", given.get("axis", -1))
            in_order = given["input"].sort(dim=dim, descending=given.get("largest", True), stable=True)
            for part, whole in zip(result, in_order, strict=True):
                part.copy_(whole.narrow(dim, 0, part.shape[dim]))
        return result
