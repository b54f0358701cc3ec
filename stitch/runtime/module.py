"""A build as an `nn.Module`."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, NoReturn, Self, TypeAlias

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from stitch.artifact import folder
from stitch.artifact.documents import REPORT
from stitch.artifact.folder import Build
from stitch.artifact.manifest import Manifest, Mode
from stitch.artifact.publish import staging
from stitch.errors import HarnessError, UsageError
from stitch.runtime.custom_op import call_as_operator, register
from stitch.runtime.extension import Extension, resolve_device
from stitch.runtime.quantization import as_stored
from stitch.runtime.weight_files import Weight, WeightSource, open_weights, write_weights
from stitch.runtime.weights import match_weights, missing_weights_error

# Compiles a `src` folder for an architecture through the host shim, and gives the library.
HostCompiler: TypeAlias = Callable[[Path, str], Path]

_NO_GRADIENTS = ("A stitch build computes no gradients.", "Train the original model, or detach the output.")


class IncompatibleKeys(NamedTuple):
    missing_keys: list[str]
    unexpected_keys: list[str]


class Snapshot(NamedTuple):
    """A build's files but for the weights, kept in memory since its folder may be replaced or removed."""

    path: Path
    files: dict[str, bytes]
    damage: UsageError | None
    compile_for_host: HostCompiler | None = None

    @classmethod
    def of(cls, build: Build, compile_for_host: HostCompiler | None = None) -> Snapshot:
        names = [
            name for name in build.manifest.files if name != folder.WEIGHTS and (build.path / name).exists()
        ]
        files, damage = {}, None
        for name in names:
            try:
                files[name] = build.checked(name).read_bytes()
            except UsageError as error:
                damage = damage or error.with_traceback(None)
        return cls(build.path, files, damage, compile_for_host)


class CompiledModule(nn.Module):
    """A build as a module with the model's arguments and result. Its mode, device and dtypes are fixed."""

    def __init__(self, extension: Extension, snapshot: Snapshot | None = None) -> None:
        super().__init__()
        self.extension = extension
        self.training = _mode_of(extension.manifest).training
        self._signature = extension.manifest.signature
        # Most calls are a few tensors in and one out, and need no walk through the signature.
        arguments = self._signature.args.children
        takes_tensors = all(tree.kind == "tensor" for tree in arguments) and not self._signature.kwargs.keys
        self._plain_arity = len(arguments) if takes_tensors else None
        self._gives_one_tensor = self._signature.output.kind == "tensor"
        self._snapshot = snapshot
        self._operator_handle = register(extension)
        stored = snapshot.files.get(REPORT) if snapshot else None
        self.report: Any = json.loads(stored) if stored else None

    @property
    def manifest(self) -> Manifest:
        return self.extension.manifest

    @property
    def device(self) -> torch.device:
        return self.extension.device

    @property
    def files(self) -> dict[str, bytes]:
        """The build's intact files but for the weights, by name. Forks share them, and `save` writes them."""
        return self._snapshot.files if self._snapshot else {}

    @property
    def compile_for_host(self) -> HostCompiler | None:
        """What it was loaded with, for a build that is stored among its `files`."""
        return self._snapshot.compile_for_host if self._snapshot else None

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        is_plain = len(args) == self._plain_arity and not kwargs
        for argument in args:
            is_plain = is_plain and isinstance(argument, Tensor) and not argument.requires_grad
        if is_plain and not is_compiling():
            outputs = self.extension.run(args)
        else:
            outputs = self._run_in_any_mode(self._signature.flatten(args, kwargs))
        return outputs[0] if self._gives_one_tensor else self._signature.result(outputs)

    def reset(self) -> None:
        """Restores the mutated buffers, on the current stream."""
        self.extension.reset()

    def fork(self) -> CompiledModule:
        """A module that shares these weights, later ones too, and has fresh state of its own."""
        forked = CompiledModule(self.extension.fork(), self._snapshot)
        forked.report = self.report
        return forked

    def check(self) -> None:
        """Waits for the device, and raises if a call met an index out of range."""
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
        self.extension.check()

    def save(self, directory: str | os.PathLike[str], extra_files: Mapping[str, bytes] | None = None) -> None:
        """Writes the build with its present weights. Mutated buffers are saved as `reset` leaves them."""
        if self._snapshot is None:
            raise UsageError(
                "This module did not come from a build's folder.", "Make it with `stitch.compile`."
            )
        if damage := self._snapshot.damage:
            raise UsageError(f"Cannot save this build. {damage.cause}", damage.fix)
        target, manifest = Path(directory).expanduser().resolve(), self.manifest
        if manifest.program:
            path = os.path.relpath(self._snapshot.path.resolve() / manifest.program.path, target)
            manifest = manifest.model_copy(
                update={"program": manifest.program.model_copy(update={"path": path})}
            )
        with staging(target, manifest) as staged:
            for name, content in {**self._snapshot.files, **(extra_files or {})}.items():
                (staged / name).parent.mkdir(parents=True, exist_ok=True)
                (staged / name).write_bytes(content)
            write_weights(staged / folder.WEIGHTS, self.extension.store.values())

    def load_state_dict(
        self, state_dict: WeightSource, strict: bool = True, assign: bool = False
    ) -> IncompatibleKeys:
        """Takes a `state_dict`, a safetensors file or a folder of shards. A bad one changes nothing."""
        matched, keys = self._match(open_weights(state_dict))
        if strict and any(keys):
            raise missing_weights_error(*keys)
        self._update(matched)
        return keys

    def train(self, mode: bool = True) -> Self:
        """`eval` comes here too. They pass if they would change nothing."""
        check_mode(_mode_of(self.manifest), mode)
        return self

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        if requires_grad:
            raise UsageError(*_NO_GRADIENTS)
        return self

    def extra_repr(self) -> str:
        return f"{self.manifest.arch}, {len(self.extension.step_names)} steps, on {self.device}"

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        raise UsageError(
            "A stitch build cannot be pickled or copied.", "Use `save` and `stitch.load`, or `fork`."
        )

    def _run_in_any_mode(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        if is_compiling():
            return call_as_operator(self._operator_handle, self.extension, inputs)
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs):
            return list(WithoutGradient.apply(lambda: self.extension.run(inputs), *inputs))
        return self.extension.run(inputs)

    def _match(self, weights: Mapping[str, Weight]) -> tuple[dict[str, Weight], IncompatibleKeys]:
        matched, unexpected = match_weights(self.manifest.weights, as_stored(weights, self.manifest))
        return matched, IncompatibleKeys(_missing(self.manifest, matched), unexpected)

    def _update(self, matched: Mapping[str, Weight]) -> None:
        store = self.extension.store
        store.update(matched)
        store.restore({key: tensor for key, tensor in self.extension.state().items() if key in matched})

    def _save_to_state_dict(self, destination: dict[str, Tensor], prefix: str, keep_vars: bool) -> None:
        """Copies, as a write to a weight would miss its packed form. Only state stays on the device."""
        weights, state = self.extension.store.values(), self.extension.state()
        for spec in self.manifest.weights:
            if spec.persistent:
                value = state[spec.key].clone() if spec.mutated else weights[spec.key].to("cpu", copy=True)
                destination.update({prefix + name: value for name in (spec.key, *spec.tied_keys)})

    def _load_from_state_dict(
        self, state_dict: Mapping[str, Tensor], prefix: str, local_metadata: object, strict: bool,
        missing_keys: list[str], unexpected_keys: list[str], error_msgs: list[str],
    ) -> None:  # fmt: skip
        """How a parent module's `load_state_dict` reaches this one."""
        own = {
            name.removeprefix(prefix): tensor
            for name, tensor in state_dict.items()
            if name.startswith(prefix)
        }
        matched, keys = self._match(own)
        missing_keys += [prefix + name for name in keys.missing_keys]
        unexpected_keys += [prefix + name for name in keys.unexpected_keys]
        self._update(matched)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """`to`, `cuda`, `half` and the like come here. They pass if they would change nothing."""
        specs = [spec for spec in self.manifest.weights if spec.role == "parameter"] or self.manifest.inputs
        for dtype in {spec.dtype.as_torch for spec in specs} or {torch.bool}:
            moved = fn(torch.empty(0, dtype=dtype, device=self.device))
            if (moved.dtype, moved.device) != (dtype, self.device):
                raise UsageError(
                    f"A build for {dtype} on {self.device} cannot move to {moved.dtype} on {moved.device}.",
                    "Use `stitch.load(DIR, device=...)` for another device, and rebuild for another dtype.",
                )
        return self


class WithoutGradient(torch.autograd.Function):
    """Lets a call run under autograd, and objects only when someone asks for a gradient through it."""

    @staticmethod
    def forward(ctx: Any, call: Callable[[], list[Tensor]], *inputs: Tensor) -> tuple[Tensor, ...]:
        return tuple(call())

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> NoReturn:
        raise UsageError(*_NO_GRADIENTS)


def load(
    directory: str | os.PathLike[str],
    weights: WeightSource | None = None,
    device: torch.device | str | int | None = None,
    compile_for_host: HostCompiler | None = None,
) -> CompiledModule:
    """`stitch.load`, which supplies `compile_for_host` so that this package needs no toolchain."""
    build = folder.open_build(directory)
    extension = open_extension(build, device, compile_for_host)
    extension.set_weights(_weights_for(build, weights), borrow=False)
    return CompiledModule(extension, Snapshot.of(build, compile_for_host))


def open_extension(
    build: Build, device: torch.device | str | int | None, compile_for_host: HostCompiler | None
) -> Extension:
    """The build's library, with no weights yet."""
    chosen = resolve_device(device)
    if chosen.type == "cuda":
        check_gpu(build.manifest, torch.version.cuda, torch.cuda.get_device_capability(chosen))
        library = build.checked(folder.LIBRARY)
    elif compile_for_host is None:
        raise UsageError("Running a build on the CPU takes the toolchain.", "Call `stitch.load`.")
    else:
        build.check_sources()
        with build.sources() as src:
            library = compile_for_host(src, build.manifest.arch)
    return Extension(library, build.manifest, chosen)


def check_mode(built: Mode, training: bool) -> None:
    if built != Mode(training=training):
        own = "a mix of train and eval" if built.mixed else "train" if built.training else "eval"
        wanted = "train" if training else "eval"
        raise UsageError(
            f"This build is of a model in {own} mode, and cannot change to {wanted} mode.",
            f"Call `model.{wanted}()`, and then build it again.",
        )


def check_gpu(manifest: Manifest, cuda_version: str | None, capability: tuple[int, int]) -> None:
    """Raises unless this CUDA and GPU can run the build, before the loader says it less clearly."""
    built_with = manifest.cuda_version.partition(".")[0]
    if built_with and built_with != (cuda_version or "").partition(".")[0]:
        raise HarnessError(
            f"This build needs CUDA {built_with}, and torch here has CUDA {cuda_version}.",
            f"Install a torch for CUDA {built_with}, or rebuild here.",
        )
    needed = int(manifest.arch.removeprefix("sm_").removesuffix("a"))
    present = capability[0] * 10 + capability[1]
    if present < needed or (needed == 90 and present != 90):
        raise HarnessError(
            f"This build is for {manifest.arch}, and the GPU is sm_{present}.",
            f"Rebuild with --arch sm_{present}.",
        )


def _mode_of(manifest: Manifest) -> Mode:
    """The build's mode. Format 1 stores none: there, dropout or running statistics show training."""
    if manifest.mode:
        return manifest.mode
    drops = any(draw.distribution == "uniform" for draw in manifest.draws)
    tracks = any(spec.mutated and spec.key.endswith("running_mean") for spec in manifest.weights)
    return Mode(training=manifest.options.get("mode") == "as-is" and (drops or tracks))


def _missing(manifest: Manifest, matched: Mapping[str, Weight]) -> list[str]:
    return [spec.key for spec in manifest.weights if spec.persistent and spec.key not in matched]


def _weights_for(build: Build, source: WeightSource | None) -> dict[str, Weight]:
    if source is None:
        return open_weights(build.checked(folder.WEIGHTS))
    given = as_stored(open_weights(source), build.manifest)
    matched, unexpected = match_weights(build.manifest.weights, given)
    if (missing := _missing(build.manifest, matched)) or unexpected:
        raise missing_weights_error(missing, unexpected)
    if len(matched) == len(build.manifest.weights):
        return matched
    return open_weights(build.checked(folder.WEIGHTS)) | matched
