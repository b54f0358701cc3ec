"""A quantised model as one that holds only plain tensors."""

import copy
from collections.abc import Mapping

from torch import nn

from stitch.frontend.blame import blaming
from stitch.frontend.program.state import held_tensors
from stitch.frontend.quantized.loaded import is_library_layer, own_layer
from stitch.frontend.quantized.subclasses import take_apart
from stitch.runtime.quantization import is_torchao


def runnable(model: nn.Module) -> nn.Module:
    """`model` itself, or a copy with stitch's layers in the place of other libraries' quantised ones."""
    if not isinstance(model, nn.Module):
        return model
    found = {path: module for path, module in model.named_modules() if is_library_layer(module)}
    if not found:
        return model
    own = sharing_tensors(model, {id(module): own_layer(path, module) for path, module in found.items()})
    for module in own.modules():
        # compressed-tensors would widen every weight on the first call.
        if hook := vars(module).pop("ct_decompress_hook", None):
            del module._forward_pre_hooks[hook.id]
    return own


def plain_model(model: nn.Module) -> nn.Module:
    """`model` itself, or a copy that computes the same from the plain tensors inside its quantised ones."""
    if not any(is_torchao(held.tensor) for held in held_tensors(model)):
        return model
    plain = sharing_tensors(model)
    for held in held_tensors(plain):
        if is_torchao(held.tensor):
            take_apart(held)
    return plain


def sharing_tensors(model: nn.Module, replaced: Mapping[int, nn.Module] | None = None) -> nn.Module:
    """A copy whose modules are its own, and whose tensors are those of `model`. `replaced` goes by `id`."""
    with blaming("copying the model"):
        kept: dict[int, object] = {id(held.tensor): held.tensor for held in held_tensors(model)}
        return copy.deepcopy(model, {**kept, **(replaced or {})})
