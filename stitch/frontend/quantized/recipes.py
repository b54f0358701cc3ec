"""`--quantize`: narrows a model, and measures what that changes."""

import math
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from typing import Any, TypeGuard

import torch
from torch import Tensor, nn
from torch.nn.modules.linear import NonDynamicallyQuantizableLinear
from torch.utils._pytree import tree_leaves, tree_map_only

from stitch.errors import UsageError
from stitch.frontend.blame import blaming
from stitch.frontend.program.state import borrowed, held_tensors
from stitch.frontend.quantized.attention import HEAD_WIDTH, NarrowAttention, narrow_attention
from stitch.frontend.quantized.experts import Coding, ExpertProjection, install, is_experts, projections_of
from stitch.frontend.quantized.layers import Grid
from stitch.frontend.quantized.plain import plain_model, sharing_tensors
from stitch.frontend.quantized.summary import Quantization
from stitch.ir.signature import Tree
from stitch.runtime.quantization import (
    INT4_GROUP,
    MULTIPLES,
    Recipes,
    fits,
    is_torchao,
    is_wide,
    narrowed_experts,
    quantize_weight,
)

Call = tuple[Sequence[Any], Mapping[str, Any]]


def quantize(model: nn.Module, text: str, example: Call | None) -> tuple[nn.Module, Quantization]:
    """Narrows the linear layers of `model` itself, and gives a plain form that follows all of `text`.

    With an `example` call, it measures the error.
    """
    recipes, summary = Recipes.parse(text), Quantization(recipe=text)
    if recipes.kv_cache and not any(x.dtype == torch.float8_e4m3fn for x in model.buffers()):
        raise UsageError(
            "fp8-kv-cache narrows the paged cache of `stitch.compile_causal_lm`, and this model has none.",
            "Leave it out. A model of your own can keep its cache in a buffer of torch.float8_e4m3fn.",
        )
    example = example if recipes.linear or recipes.attention else None
    before = _float_results(plain_model(model), *example) if example else []
    plain = narrowed(model, recipes.linear, summary) if recipes.linear else plain_model(model)
    counting = NarrowAttention()
    if example:
        with counting if recipes.attention else nullcontext():
            summary.error = _relative_error(_float_results(plain, *example), before)
    if recipes.attention:
        if example and not counting.calls:
            raise UsageError(
                "The model has no attention that fp8-attention can narrow. That takes "
                f"F.scaled_dot_product_attention in 16 bits, with heads of {HEAD_WIDTH} and no dropout.",
                "Leave it out.",
            )
        summary.attention_calls = counting.calls
        narrow_attention(plain := sharing_tensors(plain))
    return plain, summary


def narrowed(model: nn.Module, recipe: str, summary: Quantization | None = None) -> nn.Module:
    """Narrows the linear layers of `model` itself, and its experts only in the plain form that this gives.

    So the model stays one that torchao could have made, and that `torch.compile` runs at its best.
    """
    layers, skipped = _narrow_linear_layers(model, recipe)
    plain = plain_model(model)
    if any(map(is_experts, plain.modules())):
        experts, wide = _narrow_experts(plain := sharing_tensors(plain), recipe)
        layers, skipped = layers + experts, skipped + wide
    if not layers:
        rows, depth = MULTIPLES[recipe]
        needs = [f"a multiple of {n} {side}" for n, side in ((depth, "inputs"), (rows, "outputs")) if n > 1]
        raise UsageError(
            f"The model has no layer that {recipe} can narrow. That takes an nn.Linear, or experts, "
            f"with {' and '.join(['a weight of 16 or 32 bits', *needs])}.",
            "Leave out `quantize`, which a model that is quantised already does not need.",
        )
    if summary:
        summary.layers, summary.skipped = layers, skipped
    return plain


def _narrow_experts(model: nn.Module, recipe: str) -> tuple[int, list[str]]:
    """A module's two projections count as two layers, and are narrowed together or not at all."""
    count, skipped = 0, []
    activations = Grid(True, is_dynamic=True) if recipe == "fp8" else None
    coding: Coding = "int4" if recipe == "int4" else "bytes"
    group = INT4_GROUP if recipe == "int4" else 0
    for path, module in [(path, module) for path, module in model.named_modules() if is_experts(module)]:
        weights = {name: module._parameters.get(name) for name in projections_of(module)}
        is_transposed = bool(module.is_transposed)
        if all(
            _is_plain_and_wide(x) and fits(recipe, (x.mT if is_transposed else x).shape[1:])
            for x in weights.values()
        ):
            parts = {name: narrowed_experts(x, recipe, is_transposed) for name, x in weights.items()}
            install(
                module, {name: ExpertProjection(x, coding, group, activations) for name, x in parts.items()}
            )
            count += len(weights)
        else:
            skipped += [f"{path}.{name}".lstrip(".") for name in weights]
    return count, skipped


def _narrow_linear_layers(model: nn.Module, recipe: str) -> tuple[int, list[str]]:
    """Narrows the layers that `torchao.quantize_` would. Gives their number, and the names of the others.

    Whatever else holds a tied weight, such as an embedding, keeps it as it is.
    """
    layers = {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear) and not isinstance(module, NonDynamicallyQuantizableLinear)
    }
    skipped = [name for name, module in layers.items() if not _can_narrow(module, recipe)]
    shared_by: dict[int, list[nn.Linear]] = {}
    for name in (name for name in layers if name not in skipped):
        shared_by.setdefault(id(layers[name].weight), []).append(layers[name])
    for modules in shared_by.values():
        narrow = nn.Parameter(quantize_weight(modules[0].weight, recipe), requires_grad=False)
        for module in modules:
            module.weight = narrow
    return len(layers) - len(skipped), skipped


def _can_narrow(layer: nn.Linear, recipe: str) -> bool:
    weight = layer._parameters.get("weight")  # A parametrised weight is not there.
    return _is_plain_and_wide(weight) and fits(recipe, weight.shape)


def _is_plain_and_wide(weight: Tensor | None) -> TypeGuard[Tensor]:
    return not (weight is None or nn.parameter.is_lazy(weight) or is_torchao(weight)) and is_wide(
        weight.dtype
    )


def _float_results(model: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Tensor]:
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


def _relative_error(results: Sequence[Tensor], references: Sequence[Tensor]) -> float | None:
    """The RMS of the difference over that of `references`, where those are finite."""
    difference = size = 0.0
    for result, reference in zip(results, references, strict=True):
        result, reference = result.float(), reference.float()
        is_finite = reference.isfinite()
        difference += float(torch.linalg.vector_norm((result - reference).where(is_finite, 0))) ** 2
        size += float(torch.linalg.vector_norm(reference.where(is_finite, 0))) ** 2
    return math.sqrt(difference / size) if size and math.isfinite(difference + size) else None
