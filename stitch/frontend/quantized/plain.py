"""A quantised model as one that holds only plain tensors."""

import copy

from torch import nn

from stitch.frontend.blame import blaming
from stitch.frontend.program.state import held_tensors
from stitch.frontend.quantized.subclasses import take_apart
from stitch.runtime.quantization import is_torchao


def runnable(model: nn.Module) -> nn.Module:
    """`model` in a form that PyTorch can run."""
    return model


def plain_model(model: nn.Module) -> nn.Module:
    """`model` itself, or a copy that computes the same from the plain tensors inside its quantised ones."""
    if not any(is_torchao(held.tensor) for held in held_tensors(model)):
        return model
    plain = sharing_tensors(model)
    for held in held_tensors(plain):
        if is_torchao(held.tensor):
            take_apart(held)
    return plain


def sharing_tensors(model: nn.Module) -> nn.Module:
    """A copy whose modules are its own, and whose tensors are those of `model`."""
    with blaming("copying the model"):
        return copy.deepcopy(model, {id(held.tensor): held.tensor for held in held_tensors(model)})
