"""The two kinds of candidate: a library that stitch built, and any tool's `ModelNew`."""

import ast
import base64
import hashlib
import io
import os
import pickle
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Self

import torch

from stitch.artifact.manifest import Manifest, describe
from stitch.errors import ProgramError, UsageError
from stitch.frontend.capture import key_of
from stitch.ir import ops
from stitch.runtime.module import check_gpu
from stitch.schedule.plan import Plan
from stitch.toolchain.library import Library
from stitch.verify import guards
from stitch.verify.client.handle import Handle, ModuleSpec
from stitch.verify.reference import Reference
from stitch.verify.results import Check

_DEVICE_CODE = re.compile(
    r"__global__|<<<.+>>>|#include\s*[<\"](cublas|cudnn|cuda_runtime)|libcublas|\.(cu|ptx)$|\.target\s+sm_\d"
)


@dataclass(frozen=True)
class Candidate:
    """A compiled library. `not_run` names the device code that host versions replace in it."""

    library: Path
    manifest: Manifest
    plan: Plan
    not_run: Sequence[str] = ()

    @classmethod
    def of(cls, library: Library, plan: Plan, reference: Reference, arch: str, device: torch.device) -> Self:
        """Raises if `device` is a GPU that cannot run code for `arch`."""
        manifest = describe(reference.graph, reference.signature, arch)
        if device.type == "cuda":
            check_gpu(manifest, torch.version.cuda, torch.cuda.get_device_capability(device))
        return cls(library.path, manifest, plan, library.not_run)

    @cached_property
    def handle(self) -> Handle:
        name = hashlib.sha256(Path(self.library).read_bytes()).hexdigest()[:24]
        arguments = {"path": str(Path(self.library).absolute()), "manifest": self.manifest.model_dump_json()}
        return Handle(name, "library", arguments)

    @property
    def floor_us(self) -> float:
        return self.plan.floor_us


@dataclass(frozen=True)
class ModuleCandidate:
    """A Python file with a `ModelNew`. `floor_us` is the least time that the model can take."""

    spec: ModuleSpec
    floor_us: float = 0.0
    plan: None = None
    not_run: Sequence[str] = ()

    @property
    def handle(self) -> Handle:
        return Handle(self.spec.path, "module", {"spec": self.spec.model_dump_json()})


AnyCandidate = Candidate | ModuleCandidate


def screen_module(path: Path, can_run_kernels: bool) -> Check | None:
    """The check that decides on a `ModelNew` from its source alone, if one does."""
    try:
        source = ast.parse(path.read_bytes(), path.name)
    except OSError as error:
        cause = f"Cannot read {path}: {error.strerror}."
        raise UsageError(cause, "Pass a Python file with a ModelNew.") from None
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        return guards.failed("compile", f"{path.name}: {error}")
    if not can_run_kernels and _has_device_code(source):
        return guards.undecided("gpu", "the candidate has GPU kernels")
    return None


def describe_module(path: Path, reference: Reference, allow_fallback: bool) -> tuple[ModuleSpec, Reference]:
    """How to load the `ModelNew` at `path`, and the reference with the weights fixed that it cannot load."""
    graph, program = reference.graph, reference.program
    assert program is not None
    saved = program.model.state_dict().keys()
    weights = [node.op for node in graph.weights if isinstance(node.op, ops.Weight)]
    names = {name: op.key for op in weights for name in (op.key, *op.tied_keys) if name in saved}
    dtypes = {name: str(reference.weights[key].dtype).removeprefix("torch.") for name, key in names.items()}
    spec = ModuleSpec(
        path=str(path.absolute()),
        init_arguments=_pickled(program.init_inputs, type(program.model).__module__),
        signature=reference.signature,
        precision=graph.precision,
        evaluate=not program.model.training,
        allow_fallback=allow_fallback,
        dtypes=dtypes,
        state_dict_names=names,
        state_keys=[key_of(node) for node in graph.weights if node.name in graph.mutations],
    )
    return spec, replace(reference, fixed=frozenset(op.key for op in weights) - set(names.values()))


def _has_device_code(source: ast.Module) -> bool:
    """Whether a candidate holds CUDA or Triton kernels. Comments and docstrings do not count."""
    unused = {id(node.value) for node in ast.walk(source) if isinstance(node, ast.Expr)}
    for node in ast.walk(source):
        if isinstance(node, ast.Constant) and isinstance(node.value, str) and id(node) not in unused:
            if _DEVICE_CODE.search(re.sub(r"//.*|/\*[\s\S]*?\*/", "", node.value)):
                return True
        elif isinstance(node, ast.Import | ast.ImportFrom) and os.environ.get("TRITON_INTERPRET") != "1":
            modules = (
                [node.module or ""] if isinstance(node, ast.ImportFrom) else [x.name for x in node.names]
            )
            if any(module.partition(".")[0] in ("triton", "cupy") for module in modules):
                return True
    return False


def _pickled(arguments: object, program_module: str) -> str:
    class WithoutProgram(pickle.Pickler):
        def reducer_override(self, item: Any) -> Any:
            # The worker never sees the program, so an object of one of its classes goes as its attributes.
            if type(item).__module__ == program_module:
                return SimpleNamespace, (), {x: getattr(item, x) for x in dir(item) if _is_data(item, x)}
            return NotImplemented

    buffer = io.BytesIO()
    try:
        WithoutProgram(buffer).dump(arguments)
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise ProgramError(
            f"The result of get_init_inputs() cannot be sent to the candidate: {error}.",
            "Return numbers, strings, tensors and containers of them.",
        ) from None
    return base64.b64encode(buffer.getvalue()).decode()


def _is_data(item: object, name: str) -> bool:
    return not name.startswith("_") and not callable(getattr(item, name))
