"""Runs a build on a model's own tensors, which the model's owner may change between calls."""

import copy
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from stitch.errors import UsageError
from stitch.runtime.extension import Extension
from stitch.runtime.weights import match_weights


class Binding:
    """A copy of `template` that reads `tensors`, and updates those that are state, where they lie.

    `constants` are the build's other weights. A weight that is not dense and aligned is read from a copy.
    """

    def __init__(
        self, template: Extension, tensors: Mapping[str, Tensor], constants: Mapping[str, Tensor]
    ) -> None:
        # An alias keeps its memory and layout when the tensor is given others, as by `weight.data = ...`.
        aliases = {key: tensor.detach() for key, tensor in tensors.items()}
        self._aliases, self._weights = list(aliases.values()), {**constants, **aliases}
        self.extension = copy.copy(template)
        self.extension.set_weights(self._weights, share_state=True)
        self._addresses = _addresses_of(self._aliases)
        self._packs = self.extension.store.packs
        with torch.inference_mode(False):
            self._fence = torch.empty(1, device=template.device)
        self._copies = [
            (resident, aliases[key])
            for key, resident in self.extension.store.resident.items()
            if key in aliases and resident.data_ptr() != aliases[key].data_ptr()
        ]

    def is_for(self, tensors: Sequence[Tensor]) -> bool:
        """Whether `tensors`, in the order first given, still have the same memory and layout."""
        is_same = all(map(Tensor.is_set_to, tensors, self._aliases))
        return is_same and _addresses_of(tensors) == self._addresses

    def refresh_copies(self) -> None:
        """Copies again the weights that cannot be read in place. It does not wait for the device."""
        for resident, tensor in self._copies:
            resident.copy_(tensor)

    def repack(self) -> None:
        """Brings copied and packed weights up to date. Packing waits for the device."""
        is_on_gpu = self.extension.device.type == "cuda"
        if not self._packs:
            self.refresh_copies()
            if is_on_gpu and self._aliases:
                # Our kernels prefetch weights under PDL. An ordinary kernel makes earlier writes end first.
                self._fence.zero_()
        elif is_on_gpu and torch.cuda.is_current_stream_capturing():
            raise UsageError(
                "The weights may have changed, and cannot be packed inside a CUDA graph.",
                "If they stay as they are, set `freezing = True` on the model.",
            )
        else:
            matched, _ = match_weights(self.extension.manifest.weights, self._weights)
            self.extension.store.reread(matched)


def _addresses_of(tensors: Sequence[Tensor]) -> list[int]:
    return list(map(Tensor.data_ptr, tensors))
