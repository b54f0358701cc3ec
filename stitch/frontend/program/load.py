"""A model with its example inputs, from a program file or from Python."""

from __future__ import annotations

import copy
import difflib
import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import ModuleType
from typing import Any, Literal

import torch
from pydantic import BaseModel, ConfigDict, Field, field_validator
from torch import Tensor, nn
from torch._subclasses import FakeTensorMode
from torch.utils._pytree import tree_leaves, tree_map_only

from stitch.artifact.manifest import WeightSpec
from stitch.errors import HarnessError, ProgramError
from stitch.frontend.blame import blaming, is_out_of_memory
from stitch.frontend.names import CONSTANT_PREFIX
from stitch.frontend.program.source import read_source, run_source
from stitch.frontend.program.state import held_tensors
from stitch.frontend.quantized.plain import plain_model, runnable, sharing_tensors
from stitch.frontend.quantized.recipes import narrowed, quantize
from stitch.frontend.quantized.summary import Quantization
from stitch.ir.graph import Precision
from stitch.ir.precision import current_precision, using_precision
from stitch.ir.tensors import dtype_of
from stitch.runtime.quantization import Recipes, codes_name, is_torchao, part_key
from stitch.runtime.weight_files import Weight, open_weights, values_of
from stitch.runtime.weights import match_weights, missing_weights_error

CallArguments = tuple[tuple[Any, ...], dict[str, Any]]

_HOOKS = ("get_inputs", "get_init_inputs", "get_dynamic_shapes", "get_test_inputs")
_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


class ProgramOptions(BaseModel):
    """How to load a program.

    `overrides` holds module-level constants, as values or as text to read by the constant's type.
    """

    model_config = ConfigDict(frozen=True, extra="forbid")

    device: Literal["cuda", "cpu"] = Field(default=None, validate_default=True)
    dtype: Literal["bf16", "fp16", "fp32"] | None = None
    tf32: bool | None = None
    mode: Literal["eval", "as-is"] = "eval"
    overrides: dict[str, Any] = {}
    weights: Path | None = None
    quantize: str | None = None

    @classmethod
    def of(cls, tf32: bool | None, quantize: str | None) -> ProgramOptions:
        """The options that `stitch.compile` takes."""
        return cls(tf32=tf32, quantize=quantize)

    @property
    def recipes(self) -> Recipes:
        return Recipes.parse(self.quantize)

    @field_validator("quantize", mode="before")
    @classmethod
    def _check_recipes(cls, text: object) -> object:
        Recipes.parse(text)
        return text

    @field_validator("device", mode="before")
    @classmethod
    def _choose_device(cls, device: object) -> object:
        return device or ("cuda" if torch.cuda.is_available() else "cpu")


@dataclass(frozen=True)
class Program:
    """A model, with an example call and its dynamic shapes.

    `test_cases` are more valid calls, each as `(args, kwargs)`. A module from Python has no `path`.
    One that `is_fake` has tensors without values, and serves only for its graph.

    `model` holds only plain tensors. If it is the plain form of a quantised model, `original` is that model.
    """

    model: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    options: ProgramOptions
    precision: Precision
    dynamic_shapes: Any = None
    test_cases: list[CallArguments] = field(default_factory=list)
    init_inputs: Any = ()
    path: Path | None = None
    sha256: str = ""
    is_fake: bool = False
    original: nn.Module | None = None
    quantization: Quantization | None = None

    @classmethod
    def from_module(
        cls,
        model: nn.Module,
        args: Sequence[Any] | Tensor = (),
        kwargs: Mapping[str, Any] | None = None,
        dynamic_shapes: Any = None,
        options: ProgramOptions | None = None,
    ) -> Program:
        """A program from a live module.

        Keeps the model's mode. Another device, dtype, recipe or set of weights is given to a copy.
        """
        if not isinstance(model, nn.Module):
            raise ProgramError(f"Cannot compile a {type(model).__name__}.", "Wrap it in a torch.nn.Module.")
        model = runnable(model)
        call = ((args,) if isinstance(args, Tensor) else tuple(args), dict(kwargs or {}))
        tensors = [x for x in (*tree_leaves(call), *model.parameters()) if isinstance(x, Tensor)]
        home = "cuda" if any(x.is_cuda for x in tensors) else "cpu"
        options = options or ProgramOptions()
        device = options.device if "device" in options.model_fields_set else home
        options = options.model_copy(update={"device": device, "mode": "as-is"})
        require_device(options)
        if device != home or options.dtype or options.weights:
            with blaming("copying the model"):
                model, call = _prepared(copy.deepcopy(model), options), _converted(call, options)
        elif options.quantize:
            model = sharing_tensors(model)
        return _with_weights(cls(model, *call, options, _precision(options), dynamic_shapes))

    @property
    def peer(self) -> nn.Module:
        """The model that a build is timed against."""
        return self.model if self.original is None else self.original

    @property
    def device(self) -> torch.device:
        tensors = (x for x in (*tree_leaves((self.args, self.kwargs)), *self.model.parameters()))
        gpus = (x.device for x in tensors if isinstance(x, Tensor) and x.is_cuda)
        return next(gpus, torch.device(self.options.device))


def load_program(
    path: Path | str, options: ProgramOptions | None = None, fake_mode: FakeTensorMode | None = None
) -> Program:
    """Runs a program file. Random weights and inputs are seeded, so loading twice gives the same ones.

    With `fake_mode`, the model and the inputs are made of its tensors, which take no memory.
    """
    making = fake_mode or nullcontext()
    path, options = Path(path), options or ProgramOptions()
    source = read_source(path)
    require_device(options)
    with _isolated(options):
        module = run_source(path, source, options.overrides)
        _refuse_misspelt_hooks(module, path, source)
        model_class = _required(module, path, "Model", "Define `class Model(torch.nn.Module)`.")
        get_inputs = _required(module, path, "get_inputs", "Define it to return a list of example inputs.")
        with blaming("running get_init_inputs()"):
            init_inputs: Any = getattr(module, "get_init_inputs", list)()
        with making, blaming("constructing Model"):
            init_args, init_kwargs = _as_call(init_inputs, "get_init_inputs()")
            model = _on_device(lambda: model_class(*init_args, **init_kwargs), options)
            if not isinstance(model, nn.Module):
                raise ProgramError("Model is not a torch.nn.Module.", "Derive it from torch.nn.Module.")
            model = _prepared(runnable(model), options)
        with making, blaming("running get_inputs()"):
            call = _converted(_as_call(_on_device(get_inputs, options), "get_inputs()"), options)
        with making, blaming("running get_test_inputs()"):
            cases = _on_device(lambda: list(getattr(module, "get_test_inputs", list)()), options)
            test_cases = [_converted(_as_call(case, "get_test_inputs()"), options) for case in cases]
        with blaming("running get_dynamic_shapes()"):
            dynamic_shapes = getattr(module, "get_dynamic_shapes", lambda: None)()
        program = Program(model, *call, options, _precision(options), dynamic_shapes, test_cases, init_inputs)
        with making:
            program = _with_weights(replace(program, is_fake=bool(fake_mode)))
    return replace(program, path=path, sha256=hashlib.sha256(source).hexdigest())


def as_built(model: nn.Module, options: ProgramOptions) -> nn.Module:
    """A program's new model with the plain tensors that its build reads, if those are quantised."""
    if recipe := options.recipes.linear:
        return narrowed(_prepared(runnable(model), options), recipe)
    return plain_model(runnable(model))


def require_device(options: ProgramOptions) -> None:
    if options.device == "cuda" and not torch.cuda.is_available():
        raise HarnessError(
            "There is no CUDA GPU that PyTorch can use.",
            "Check the driver with nvidia-smi, or pass --device cpu to run the generated source on the CPU.",
        )


@contextmanager
def _isolated(options: ProgramOptions) -> Iterator[None]:
    """Seeds the generators, and afterwards restores them and the TF32 switches."""
    gpus = [torch.cuda.current_device()] if options.device == "cuda" else []
    with torch.random.fork_rng(gpus), using_precision(current_precision()):
        torch.default_generator.manual_seed(0)
        if gpus:
            torch.cuda.manual_seed(0)
        yield


def _refuse_misspelt_hooks(module: ModuleType, path: Path, source: bytes) -> None:
    """Refuses an unused function named almost like an optional one, which would silently be left out."""
    functions = [name for name, value in vars(module).items() if callable(value) and name not in _HOOKS]
    functions = [name for name in functions if source.count(name.encode()) == 1]
    for hook in (hook for hook in _HOOKS if not hasattr(module, hook)):
        for near in difflib.get_close_matches(hook, functions, n=1, cutoff=0.9):
            raise ProgramError(
                f"{path.name} defines {near}, and not {hook}.", f"Did you mean {hook}? If not, rename it."
            )


def _required(module: ModuleType, path: Path, name: str, fix: str) -> Any:
    if not callable(found := getattr(module, name, None)):
        raise ProgramError(f"{path.name} does not define {name}.", fix)
    return found


def _as_call(arguments: object, source: str) -> CallArguments:
    if isinstance(arguments, Mapping):
        return (), dict(arguments)
    if isinstance(arguments, list | tuple):
        return tuple(arguments), {}
    raise ProgramError(
        f"{source} gave a {type(arguments).__name__}.",
        "Give a list of arguments, or a dict of keyword arguments.",
    )


def _on_device(make: Callable[[], Any], options: ProgramOptions) -> Any:
    """Makes new tensors on the device, since a GPU draws them hundreds of times faster than a CPU core."""
    if options.device != "cpu":
        try:
            with torch.device(options.device):
                return make()
        except Exception as error:  # Code that calls .numpy(), say, works only on the CPU.
            if is_out_of_memory(error):
                raise
    return make()


def _prepared(model: nn.Module, options: ProgramOptions) -> nn.Module:
    if options.mode == "eval":
        model.eval()
    model.to(options.device)
    for held in held_tensors(model):
        if is_torchao(held.tensor):
            continue
        # Rounding a float32 buffer such as RoPE's frequencies changes what the model computes. PyTorch's
        # batch norm then wants the parameters beside such statistics in float32 too.
        beside = (
            held.slots[0].module._buffers.get("running_mean") if held.kind == "parameter" else held.tensor
        )
        stays = held.kind != "attribute" and beside is not None and beside.dtype == torch.float32
        dtype = torch.float32 if stays and options.dtype else _DTYPES.get(options.dtype or "")
        converted = _moved(held.tensor.detach(), options.device, dtype)
        if converted.dtype != held.tensor.dtype or converted.device != held.tensor.device:
            held.install(converted)
    return model


def _moved(tensor: Tensor, device: str, dtype: torch.dtype | None) -> Tensor:
    """`tensor` on `device`, and as `dtype` unless it holds integers or FP8 codes."""
    return tensor.to(device, dtype if tensor.is_floating_point() and tensor.itemsize > 1 else None)


def _with_weights(program: Program) -> Program:
    """Gives the model the weights and the recipes that the options name, and puts it in its plain form."""
    model, options = program.model, program.options
    weights = open_weights(options.weights) if options.weights else None
    # A quantised build's own file has the weights as the recipe leaves them.
    are_narrow = options.recipes.linear and any(
        key.endswith((part_key("weight", "qdata"), *(f"_proj.{codes_name(x)}" for x in (False, True))))
        for key in weights or ()
    )
    if weights is not None and not are_narrow:
        _load_weights(plain_model(model), weights)
    example = None if program.is_fake or are_narrow else (program.args, program.kwargs)
    plain, quantization = (
        quantize(model, options.quantize, example) if options.quantize else (plain_model(model), None)
    )
    if weights is not None and are_narrow:
        _load_weights(plain, weights)
    return replace(
        program, model=plain, original=None if plain is model else model, quantization=quantization
    )


def _load_weights(model: nn.Module, weights: Mapping[str, Weight]) -> None:
    held = {entry.key: entry for entry in held_tensors(model)}
    specs = [
        WeightSpec(
            name=key,
            shape=tuple(entry.tensor.shape),
            dtype=dtype_of(entry.tensor, f"The tensor {key}"),
            key=key,
            tied_keys=entry.as_weight.tied_keys,
        )
        for key, entry in held.items()
    ]
    matched, unknown = match_weights(specs, weights)
    missing = [key for key, entry in held.items() if key not in matched and entry.slots[0].is_saved]
    unexpected = [key for key in unknown if not key.startswith(CONSTANT_PREFIX)]  # As in a build's own file.
    if missing or unexpected:
        raise missing_weights_error(missing, unexpected)
    for key, tensor in matched.items():
        held[key].tensor.detach().copy_(values_of(tensor))


def _converted(call: CallArguments, options: ProgramOptions) -> CallArguments:
    dtype = _DTYPES.get(options.dtype or "")
    converted: CallArguments = tree_map_only(Tensor, lambda x: _moved(x, options.device, dtype), call)
    return converted


def _precision(options: ProgramOptions) -> Precision:
    return current_precision() if options.tf32 is None else Precision(options.tf32, options.tf32)
