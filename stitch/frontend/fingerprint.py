"""A digest of all that one eager call asks of PyTorch. It is far cheaper than a capture."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from types import EllipsisType, NoneType
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

from stitch.frontend.program import Program
from stitch.frontend.state import borrowed, held_tensors
from stitch.ir.signature import Tree

# Their `repr` says all there is to them.
_PLAIN = (
    int,
    float,
    complex,
    str,
    NoneType,
    EllipsisType,
    torch.dtype,
    torch.device,
    torch.layout,
    torch.memory_format,
)


def fingerprint(program: Program) -> str | None:
    """It follows the calls, their arguments and which tensor goes where, but not the weights or the inputs.

    None if the call fails, or passes PyTorch something that a digest cannot stand for.
    """
    held, trace = held_tensors(program.model), _Trace()
    gpus = [program.device] if program.device.type == "cuda" else []
    try:
        with borrowed(program.model), torch.no_grad(), torch.random.fork_rng(gpus):
            for entry in held:
                # A call may update it.
                entry.install(entry.tensor.detach().clone())
                trace.name(entry.slots[0].get(), entry.as_weight)
            args, kwargs = tree_map_only(Tensor, torch.clone, (program.args, program.kwargs))
            for tensor in (x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)):
                trace.name(tensor, Tree.of((args, kwargs), "the inputs"))
            with trace:
                result = program.model(*args, **kwargs)
            tree, outputs = Tree.of(result, "the result"), list[Tensor]()
            tree.collect(result, outputs)
            trace.note(str(tree), outputs, [slot.get() for entry in held for slot in entry.slots])
    except Exception:  # The capture that follows says what is wrong.
        return None
    return trace.digest.hexdigest() if trace.is_whole else None


class _Trace(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.digest, self.is_whole = hashlib.sha256(), True
        self._numbers, self._count = WeakIdKeyDictionary(), 0

    def name(self, tensor: Tensor, origin: object) -> None:
        self._numbers[tensor] = self._count = self._count + 1
        self.digest.update(repr((origin, tensor.shape, tensor.dtype)).encode())

    def note(self, *items: object) -> None:
        leaves, structure = tree_flatten(items)
        self.digest.update(repr((structure, [self._describe(leaf) for leaf in leaves])).encode())

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        # An attribute, such as `x.T`, arrives as the `__get__` of its descriptor.
        owner = getattr(getattr(function, "__self__", None), "__name__", "")
        name = getattr(function, "__qualname__", None) or str(function)
        self.note(getattr(function, "__module__", ""), owner, name, args, kwargs)
        result = function(*args, **kwargs or {})
        for tensor in (x for x in tree_leaves(result) if isinstance(x, Tensor)):
            self.name(tensor, "")
        return result

    def _describe(self, leaf: object) -> object:
        if isinstance(leaf, slice):
            return "slice", *map(self._describe, (leaf.start, leaf.stop, leaf.step))
        if isinstance(leaf, Tensor):
            if leaf not in self._numbers:
                # From outside the model, so a capture holds its values.
                values = leaf.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy()
                self.name(leaf, hashlib.sha256(values.data).digest())
            return "tensor", self._numbers[leaf]
        self.is_whole &= isinstance(leaf, (*_PLAIN, torch.Size))
        return leaf
