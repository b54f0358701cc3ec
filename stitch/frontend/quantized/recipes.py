"""`--quantize`: narrows a model's linear layers, and measures what that changes."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.linear import NonDynamicallyQuantizableLinear
from torch.utils._pytree import tree_leaves, tree_map_only

from stitch.errors import UsageError
from stitch.frontend.blame import blaming
from stitch.frontend.program.state import borrowed, held_tensors
from stitch.frontend.quantized.summary import Quantization
from stitch.ir.signature import Tree
from stitch.runtime.quantization import MULTIPLES, fits, is_torchao, is_wide, quantize_weight


def quantize_layers(model: nn.Module, recipe: str) -> Quantization:
    """Narrows the layers that `torchao.quantize_` would, in place. Other holders of a tied weight keep it."""
    layers = {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear) and not isinstance(module, NonDynamicallyQuantizableLinear)
    }
    skipped = [name for name, module in layers.items() if not _can_narrow(module, recipe)]
    if len(skipped) == len(layers):
        rows, depth = MULTIPLES[recipe]
        needs = [f"a multiple of {n} {side}" for n, side in ((depth, "inputs"), (rows, "outputs")) if n > 1]
        raise UsageError(
            f"The model has no layer that {recipe} can narrow. That takes an nn.Linear with "
            f"{' and '.join(['a weight of 16 or 32 bits', *needs])}.",
            "Leave out `quantize`, which a model that is quantised already does not need.",
        )
    shared_by: dict[int, list[nn.Linear]] = {}
    for name in (name for name in layers if name not in skipped):
        shared_by.setdefault(id(layers[name].weight), []).append(layers[name])
    for modules in shared_by.values():
        narrow = nn.Parameter(quantize_weight(modules[0].weight, recipe), requires_grad=False)
        for module in modules:
            module.weight = narrow
    return Quantization(recipe=recipe, layers=len(layers) - len(skipped), skipped=skipped)


def _can_narrow(layer: nn.Linear, recipe: str) -> bool:
    weight = layer._parameters.get("weight")  # A parametrised weight is not there.
    if weight is None or nn.parameter.is_lazy(weight) or is_torchao(weight):
        return False
    return is_wide(weight.dtype) and fits(recipe, weight.shape)


def float_results(model: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Tensor]:
    """The float results of a call that leaves the model, its arguments and the generators as they were."""
    held = held_tensors(model)
    tensors = [x for x in (*tree_leaves((args, kwargs)), *model.parameters()) if isinstance(x, Tensor)]
    gpus = list({x.device for x in tensors if x.is_cuda})
    with blaming("running forward() on the example inputs"), borrowed(model), torch.no_grad():
        for entry in held:
            if entry.kind != "parameter":
                entry.install(entry.tensor.clone())
        args, kwargs = tree_map_only(Tensor, torch.clone, (args, kwargs))
        with torch.random.fork_rng(gpus):
            result = model(*args, **kwargs)
    outputs: list[Tensor] = []
    Tree.of(result, "the result").collect(result, outputs)
    return [x for x in outputs if x.is_floating_point()]


def relative_error(results: Sequence[Tensor], references: Sequence[Tensor]) -> float | None:
    """The RMS of the difference over that of `references`, where those are finite."""
    difference = size = 0.0
    for result, reference in zip(results, references, strict=True):
        result, reference = result.float(), reference.float()
        is_finite = reference.isfinite()
        difference += float(torch.linalg.vector_norm((result - reference).where(is_finite, 0))) ** 2
        size += float(torch.linalg.vector_norm(reference.where(is_finite, 0))) ** 2
    return math.sqrt(difference / size) if size and math.isfinite(difference + size) else None
