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
from stitch.frontend.quantized.layers import MisfitError, QuantizedLinear

# A layer reads these when it is made, or transformers does.
_NOT_KEPT = ("g_idx", "weight_g_idx", "weight_shape", "bias")
_ONLY_LINEAR = "stitch takes only layers that transformers loads as an nn.Linear. Use the unquantised model."


class QuantizedCheckpoint:
    """Sorts a checkpoint's tensors into quantised `layers` and the `rest`.

    transformers loads the rest, with a placeholder for each layer's weight that takes no memory. Where one
    ends up shows which module is that layer, whatever transformers has renamed.
    """

    def __init__(self, folder: Path, stored_as: Format, tensors: Mapping[str, Tensor]) -> None:
        self._folder = folder
        by_module: dict[str, dict[str, Tensor]] = defaultdict(dict)
        for key, tensor in tensors.items():
            path, _, name = key.rpartition(".")
            by_module[path][name] = tensor
        self.layers: dict[str, QuantizedLinear] = {}
        self.rest = dict(tensors)
        for path, own in by_module.items():
            if own.keys() & set(stored_as.MARKS):
                self.layers[path] = self._layer(stored_as, path, own)
                for name in own.keys() - {"bias"}:
                    del self.rest[f"{path}.{name}"]
        if not self.layers:
            raise ProgramError(
                f"By its quantization_config.quant_method, {folder} should have tensors named "
                f"{' or '.join(stored_as.MARKS)}, and has none.",
                "Copy the checkpoint again.",
            )
        self._placeholders: dict[str, Tensor] = {}

    def state_dict(self, dtype: torch.dtype) -> dict[str, Tensor]:
        for path, layer in self.layers.items():
            self._placeholders[path] = torch.zeros((), dtype=dtype).expand(layer.shape)
        return self.rest | {f"{path}.weight": x for path, x in self._placeholders.items()}

    def is_spare(self, key: str) -> bool:
        """Whether it is a bias of zeros, as AutoGPTQ stored for layers that have none."""
        path, _, name = key.rpartition(".")
        return name == "bias" and path in self.layers and key in self.rest and not self.rest[key].any()

    def install(self, model: nn.Module) -> None:
        """Puts each layer in the place of the module that got its placeholder."""
        holders = defaultdict(list)
        for name, parameter in model.named_parameters(remove_duplicate=False):
            holders[parameter.data_ptr()].append(name.rpartition(".")[0])
        for path, layer in self.layers.items():
            places = holders[self._placeholders[path].data_ptr()]
            modules: list[Any] = [model.get_submodule(place) for place in places]
            if len(modules) != 1 or type(modules[0]).forward is not nn.Linear.forward:
                kinds = " and ".join(type(module).__name__ for module in modules) or "merged or split weights"
                raise ProgramError(
                    f"In {self._folder}, {path} is quantised, and transformers loads it into {kinds}.",
                    _ONLY_LINEAR,
                )
            layer.bias = modules[0].bias
            model.set_submodule(places[0], layer.eval())

    def _layer(self, stored_as: Format, path: str, tensors: Mapping[str, Tensor]) -> QuantizedLinear:
        # Before loading, since transformers would stack the placeholders into weights of full size.
        if re.search(r"\.experts\.", f"{path}."):
            raise ProgramError(f"In {self._folder}, {path} is a quantised expert.", _ONLY_LINEAR)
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
