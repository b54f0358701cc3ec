"""The quantised layers of a checkpoint, which transformers would give to libraries of opaque kernels."""

import re
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from stitch.errors import ProgramError
from stitch.frontend.quantized.configs import Format
from stitch.frontend.quantized.experts import ExpertProjection, install, is_experts
from stitch.frontend.quantized.layers import MisfitError, QuantizedLinear
from stitch.frontend.quantized.stored_experts import stacked

# A layer reads these when it is made, or transformers does.
_NOT_KEPT = ("g_idx", "weight_g_idx", "weight_shape", "bias")
_ONLY_LINEAR = (
    "stitch takes only what transformers loads as an nn.Linear or as experts. Use the unquantised model."
)
_PROJECTIONS = ("gate_up_proj", "up_proj", "down_proj")
# An expert's own layer, and the names that checkpoints give to its gate, up and down projections.
_OF_AN_EXPERT = re.compile(r"(?P<experts>.*\.experts)\.(?P<number>\d+)\.(?P<name>\w+)")
_NAMES = (("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2"))


class QuantizedCheckpoint:
    """Sorts a checkpoint's tensors into quantised `layers`, quantised experts and the `rest`.

    transformers loads the rest, with a placeholder for each quantised weight that takes no memory. Where one
    ends up shows which module is that layer, whatever transformers has renamed.
    """

    def __init__(self, folder: Path, stored_as: Format, tensors: Mapping[str, Tensor]) -> None:
        self._folder, self._stored_as = folder, stored_as
        by_module: dict[str, dict[str, Tensor]] = defaultdict(dict)
        for key, tensor in tensors.items():
            path, _, name = key.rpartition(".")
            by_module[path][name] = tensor
        self.layers: dict[str, QuantizedLinear] = {}
        self.rest = dict(tensors)
        # By the path of a layer's experts: their own layers by number and name, or their stacked tensors.
        self._apart: dict[str, dict[tuple[int, str], QuantizedLinear]] = defaultdict(dict)
        self._stacked: dict[str, dict[str, Tensor]] = {}
        for path, own in by_module.items():
            if own.keys() & {"down_proj_blocks", "down_proj_scale_inv"}:
                self._stacked[path] = {name: x for name, x in own.items() if not name.endswith("_bias")}
                taken = set(self._stacked[path])
            elif own.keys() & set(stored_as.MARKS):
                layer, taken = self._layer(stored_as, path, own), own.keys() - {"bias"}
                if expert := _OF_AN_EXPERT.fullmatch(path):
                    self._apart[expert["experts"]][int(expert["number"]), expert["name"]] = layer
                    taken |= {"bias"} if "bias" in own and not own["bias"].any() else set()
                else:
                    self.layers[path] = layer
            else:
                continue
            for name in taken:
                del self.rest[f"{path}.{name}"]
        if not (self.layers or self._apart or self._stacked):
            raise ProgramError(
                f"By its quantization_config.quant_method, {folder} should have tensors named "
                f"{' or '.join(stored_as.MARKS)}, and has none.",
                "Copy the checkpoint again.",
            )
        self._experts: dict[str, ExpertProjection] = {}
        self._placeholders: dict[str, Tensor] = {}

    def state_dict(self, dtype: torch.dtype, are_transposed: bool) -> dict[str, Tensor]:
        """For a model whose experts' weights `are_transposed`, and so `[experts, in, out]`, or are not."""
        for path in (*self._apart, *self._stacked):
            self._experts |= {f"{path}.{name}": x for name, x in self._projections(path, dtype).items()}
        for path, layer in self.layers.items():
            self._placeholders[f"{path}.weight"] = torch.zeros((), dtype=dtype).expand(layer.shape)
        for key, projection in self._experts.items():
            placeholder = torch.zeros((), dtype=dtype).expand(projection.shape)
            self._placeholders[key] = placeholder.mT if are_transposed else placeholder
        return self.rest | self._placeholders

    def is_spare(self, key: str) -> bool:
        """Whether it is a bias of zeros, as AutoGPTQ stored for layers that have none."""
        path, _, name = key.rpartition(".")
        return name == "bias" and path in self.layers and key in self.rest and not self.rest[key].any()

    def install(self, model: Any) -> None:
        """Puts each layer in the place of the module or the experts' weight that got its placeholder."""
        holders = defaultdict(list)
        for name, parameter in model.named_parameters(remove_duplicate=False):
            holders[parameter.data_ptr()].append(name.rpartition(".")[::2])
        experts: dict[nn.Module, dict[str, ExpertProjection]] = defaultdict(dict)
        for key, placeholder in self._placeholders.items():
            places, path = holders[placeholder.data_ptr()], key.removesuffix(".weight")
            modules: list[Any] = [model.get_submodule(place) for place, _ in places]
            # Such as DeepSeek-V3's layer for predicting several tokens.
            if not modules and any(re.search(x, key) for x in model._keys_to_ignore_on_load_unexpected or ()):
                continue
            if len(modules) == 1 and key in self._experts and is_experts(modules[0]):
                experts[modules[0]][places[0][1]] = self._experts[key]
            elif len(modules) == 1 and path in self.layers and type(modules[0]).forward is nn.Linear.forward:
                self.layers[path].bias = modules[0].bias
                model.set_submodule(places[0][0], self.layers[path].eval())
            else:
                kinds = " and ".join(type(module).__name__ for module in modules) or "merged or split weights"
                raise ProgramError(
                    f"In {self._folder}, {path} is quantised, and transformers loads it into {kinds}.",
                    _ONLY_LINEAR,
                )
        for module, projections in experts.items():
            install(module, projections)

    def _projections(self, path: str, dtype: torch.dtype) -> dict[str, ExpertProjection]:
        try:
            if path in self._apart:
                return _stacked_layers(self._apart[path])
            found = {name: self._stored_as.experts(self._stacked[path], name, dtype) for name in _PROJECTIONS}
            if sum(map(bool, found.values())) != 2:
                raise MisfitError("only some of the projections have codes and scales")
            return {name: projection for name, projection in found.items() if projection}
        except MisfitError as error:
            raise ProgramError(
                f"In {self._folder}, {path} cannot be read: {error}.",
                "Copy the checkpoint again, or use the unquantised model.",
            ) from None

    def _layer(self, stored_as: Format, path: str, tensors: Mapping[str, Tensor]) -> QuantizedLinear:
        try:
            layer = stored_as.layer(path, tensors)
            for name in sorted(tensors.keys() - {*layer._parameters, *_NOT_KEPT}):
                # Some writers store the zero points of symmetric values.
                if not name.endswith("zero_point") or tensors[name].float().any():
                    raise MisfitError(f"{name} has no use")
            return layer
        except MisfitError as error:
            raise ProgramError(
                f"In {self._folder}, {path}.{error}, by quantization_config's {stored_as.SIZES}.",
                "Copy the checkpoint again: its config and its weights do not agree.",
            ) from None


def _stacked_layers(layers: Mapping[tuple[int, str], QuantizedLinear]) -> dict[str, ExpertProjection]:
    """The two projections of experts that are stored one by one."""
    numbers, found = range(max(number for number, _ in layers) + 1), {name for _, name in layers}
    if not (fitting := [names for names in _NAMES if found <= set(names)]):
        raise MisfitError(f"its layers are named {', '.join(sorted(found))}")
    gate, up, down = fitting[0]
    sources: dict[str, tuple[str, ...]] = (
        {"gate_up_proj": (gate, up)} if gate in found else {"up_proj": (up,)}
    )
    sources["down_proj"] = (down,)
    for place in ((number, name) for number in numbers for names in sources.values() for name in names):
        if place not in layers:
            raise MisfitError("expert {}'s {} is missing, or is not quantised".format(*place))
    return {
        key: stacked([[layers[n, name] for name in names] for n in numbers]) for key, names in sources.items()
    }
