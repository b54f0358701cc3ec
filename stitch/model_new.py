"""What a build's `model_new.py` derives its `ModelNew` from."""

import operator
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from stitch import _compile_for_host
from stitch.artifact import folder
from stitch.artifact.manifest import Mode
from stitch.errors import UsageError
from stitch.frontend.program.constructor import check_arguments
from stitch.frontend.program.load import ProgramOptions, as_built
from stitch.frontend.program.source import read_source, run_source
from stitch.frontend.program.state import Held, held_tensors
from stitch.runtime.extension import Extension, resolve_device
from stitch.runtime.live import Binding
from stitch.runtime.module import CompiledModule, check_mode, open_extension
from stitch.runtime.quantization import as_stored
from stitch.runtime.weight_files import open_weights, values_of
from stitch.runtime.weights import is_usable


class BuiltModel(nn.Module):
    """A build that makes and holds its weights as the program's `Model` does, from the same seed.

    All computing is the library's. Nothing shows every write to a tensor, so each call packs the weights
    again. With `freezing`, that happens only after one is replaced or loaded.
    """

    stitch_build: ClassVar[Path]
    stitch_arguments: ClassVar[str]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()
        build = folder.open_build(self.stitch_build)
        manifest = build.manifest
        assert manifest.program is not None
        path = build.path / manifest.program.path
        program = run_source(path, read_source(path), manifest.options["overrides"])
        model = program.Model(*args, **kwargs)
        weights = [held.tensor for held in held_tensors(model)]
        check_arguments(program.Model, self.stitch_arguments, args, kwargs, weights)
        if manifest.options["mode"] == "eval":
            model.eval()
        before = {held.key for held in held_tensors(model)}
        # The device is that of the first call, and here it may be any that the caller has made the default.
        home = "cuda" if any(x.is_cuda for x in weights) else "cpu"
        model = as_built(model, ProgramOptions.model_validate(manifest.options | {"device": home}))
        vars(self).update(vars(model))
        self._stitch_manifest = manifest
        self._stitch_narrow = {
            key for key, x in model.named_parameters() if key not in before or x.itemsize == 1
        }
        self._stitch_mode, self._stitch_form = Mode.of(model), _form_of(model)
        self._stitch_scalars = _scalars_of(model)
        self._stitch_runner: _BoundLibrary | None = None
        self.freezing = os.environ.get("STITCH_FREEZING") == "1"

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        runner = self._stitch_runner
        if runner is None or not runner.is_current():
            runner = self._stitch_runner = self._new_runner((*args, *kwargs.values()))
        elif runner.is_stale or not self.freezing:
            runner.reread()
        return runner.module.forward(*args, **kwargs)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        if self._stitch_runner:
            self._stitch_runner.is_stale = True
        if self._stitch_narrow:  # PyTorch passes a copy, and gives each child its part of it afterwards.
            own = {
                key.removeprefix(prefix): state_dict.pop(key)
                for key in list(state_dict)
                if key.startswith(prefix)
            }
            state_dict.update({prefix + key: x for key, x in as_stored(own, self._stitch_manifest).items()})
        super()._load_from_state_dict(state_dict, prefix, *args)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """`to(dtype)` and the like come here. Codes and their scales move, and keep their types."""
        kept = {id(x) for key, x in self.named_parameters() if key in self._stitch_narrow}
        super()._apply(lambda x: x.to(fn(x.new_empty(0)).device) if id(x) in kept else fn(x), recurse)
        return self

    def train(self, mode: bool = True) -> Self:
        check_mode(self._stitch_mode, mode)
        return super().train(mode)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_stitch_runner": None}

    def _new_runner(self, arguments: Sequence[Any]) -> "_BoundLibrary":
        if changed := _form_of(self).items() ^ self._stitch_form.items():
            raise UsageError(
                f"The submodule {min(changed)[0]} has another class, size or mode than in the build.",
                "Only weights can change. Change the program and rebuild.",
            )
        if edited := self._stitch_scalars.items() - _scalars_of(self).items():
            raise UsageError(
                f"The attribute {min(key for key, _ in edited)} has changed, and its value is compiled in.",
                "Only weights can change. Change the program and rebuild.",
            )
        given = (*arguments, *self.parameters(), *self.buffers())
        device = resolve_device(next((x.device for x in given if isinstance(x, Tensor)), None))
        if (old := self._stitch_runner) and old.template.device == device:
            return _BoundLibrary(self, old.build, old.template)
        build = folder.open_build(self.stitch_build)
        return _BoundLibrary(self, build, open_extension(build, device, _compile_for_host))


class _BoundLibrary:
    """The library, bound to the tensors that `model` holds now."""

    def __init__(self, model: nn.Module, build: folder.Build, template: Extension) -> None:
        self.build, self.template = build, template
        specs = {spec.key: spec for spec in build.manifest.weights}
        # By slot, so that tensors which were tied or untied since the build are found and compared.
        slots = {slot.key: (held, slot) for held in held_tensors(model) for slot in held.slots}
        for key in (key for key, spec in specs.items() if spec.mutated and key in slots):
            _make_usable(slots[key][0], specs[key].dtype.as_torch, template.device)
        names = [name for spec in specs.values() for name in (spec.key, *spec.tied_keys) if name in slots]
        tensors = {name: slots[name][1].get() for name in names}
        constants = {}
        if absent := {key for key, spec in specs.items() if not spec.persistent} - tensors.keys():
            stored = open_weights(build.checked(folder.WEIGHTS))
            constants = {key: values_of(stored[key]) for key in absent}

        self._binding = Binding(template, tensors, constants)
        self.module, self.is_stale = CompiledModule(self._binding.extension), False
        self._tensors = list(tensors.values())
        places: list[tuple[dict[str, Any], str]] = []
        for module in model.modules():
            places += [(vars(module), name) for name in _scalar_names(module)]
            places += [(module._modules, name) for name in module._modules]
        for slot in (slots[name][1] for name in names):
            owners: list[dict[str, Any]] = [slot.module._parameters, slot.module._buffers, vars(slot.module)]
            places.append((next(owner for owner in owners if slot.name in owner), slot.name))
        self._owners, self._names = [owner for owner, _ in places], [name for _, name in places]
        self._held = [owner[name] for owner, name in places]

    def is_current(self) -> bool:
        # This is part of every call, so each loop runs in C.
        held = map(dict.get, self._owners, self._names)
        return all(map(operator.is_, held, self._held)) and self._binding.is_for(self._tensors)

    def reread(self) -> None:
        self._binding.repack()
        self.is_stale = False


def _scalar_names(module: nn.Module) -> list[str]:
    """The module's public attributes that hold a number, a flag or a string, `training` among them."""
    return [key for key, x in vars(module).items() if key[0] != "_" and isinstance(x, int | float | str)]


def _scalars_of(model: nn.Module) -> dict[str, str]:
    modules = model.named_modules()
    return {
        f"{name}.{key}".lstrip("."): repr(vars(x)[key]) for name, x in modules for key in _scalar_names(x)
    }


def _form_of(model: nn.Module) -> dict[str, tuple[str, str, bool]]:
    modules = model.named_modules()
    return {name: (type(x).__name__, x.extra_repr(), x.training) for name, x in modules if name}


def _make_usable(state: Held, dtype: torch.dtype, device: torch.device) -> None:
    """Replaces state that a kernel could not update in place with a dense, aligned copy."""
    tensor = state.tensor.detach()
    if not (is_usable(tensor) and (tensor.dtype, tensor.device) == (dtype, device)):
        state.install(torch.empty(tensor.shape, dtype=dtype, device=device).copy_(tensor))
