"""`manifest.json`: what a build takes and gives, where it came from, and the files that it consists of."""

from __future__ import annotations

import json
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, Literal

import torch
from pydantic import BaseModel, ConfigDict, ValidationError

from stitch.errors import UsageError
from stitch.ir import ops
from stitch.ir.graph import Graph, Node
from stitch.ir.signature import Signature
from stitch.ir.symbolic.expr import Shape
from stitch.ir.types import DType, Symbol, TensorType

# Builds of format 1 carry no headers.
FORMAT_VERSION = 2


class Record(BaseModel):
    model_config = ConfigDict(frozen=True)


class TensorSpec(Record):
    """A tensor that crosses the build's boundary. A call overwrites a `mutated` input or weight."""

    name: str
    shape: Shape
    dtype: DType
    mutated: bool = False


class DrawSpec(TensorSpec):
    """An RNG input, which the runtime fills on every call."""

    distribution: Literal["uniform", "normal"]


class WeightSpec(TensorSpec):
    """A weight, under its `state_dict` key. New weights must include every `persistent` one."""

    key: str
    tied_keys: tuple[str, ...] = ()
    role: Literal["parameter", "buffer", "constant"] = "parameter"
    persistent: bool = True


class ProgramFile(Record):
    """The program that a build was made from. `path` is relative to the build's folder."""

    path: str
    sha256: str


class Mode(Record):
    """Train or eval: the model's `training` flag, and whether it is `mixed` with others in submodules."""

    training: bool = False
    mixed: bool = False

    @classmethod
    def of(cls, model: torch.nn.Module) -> Mode:
        mixed = any(module.training != model.training for module in model.modules())
        return cls(training=model.training, mixed=mixed)


class Manifest(Record):
    """A build's description. `files` has the SHA-256 of each path in it, from when it was published."""

    generator: Literal["stitch"] = "stitch"
    format_version: int = FORMAT_VERSION
    arch: str
    cuda_version: str
    signature: Signature
    symbols: tuple[Symbol, ...]
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    draws: tuple[DrawSpec, ...]
    weights: tuple[WeightSpec, ...]
    mode: Mode | None = None
    program: ProgramFile | None = None
    options: dict[str, Any] = {}
    files: dict[str, str] = {}

    def input_graph(self) -> Graph:
        """The inputs and symbols alone, which is all that binding the sizes of a call takes."""
        nodes = tuple(
            Node(spec.name, ops.Input(position), (), TensorType(spec.shape, spec.dtype))
            for position, spec in enumerate(self.inputs)
        )
        return Graph(nodes, outputs=(), symbols=self.symbols)


def describe(
    graph: Graph,
    signature: Signature,
    arch: str,
    program: ProgramFile | None = None,
    options: Mapping[str, Any] | None = None,
    state_dict_keys: Collection[str] | None = None,
    mode: Mode | None = None,
) -> Manifest:
    """The manifest of a captured graph, in which weights that no step reads still have their names.

    Without `state_dict_keys`, every parameter and buffer counts as persistent.
    """

    def common(node: Node) -> dict[str, Any]:
        mutated = node.name in graph.mutations
        return {"name": node.name, "shape": node.shape, "dtype": node.dtype, "mutated": mutated}

    def weight(node: Node, op: ops.Weight) -> WeightSpec:
        names = (op.key, *op.tied_keys)
        persistent = op.role != "constant" and (
            state_dict_keys is None or any(n in state_dict_keys for n in names)
        )
        return WeightSpec(
            **common(node), key=op.key, tied_keys=op.tied_keys, role=op.role, persistent=persistent
        )

    return Manifest(
        arch=arch,
        cuda_version=torch.version.cuda or "",
        signature=signature,
        symbols=graph.symbols,
        inputs=tuple(TensorSpec(**common(node)) for node in graph.inputs),
        outputs=tuple(TensorSpec(name=n, shape=graph[n].shape, dtype=graph[n].dtype) for n in graph.outputs),
        draws=tuple(
            DrawSpec(**common(node), distribution=node.op.distribution)
            for node in graph.nodes
            if isinstance(node.op, ops.Random)
        ),
        weights=tuple(weight(node, node.op) for node in graph.nodes if isinstance(node.op, ops.Weight)),
        mode=mode,
        program=program,
        options=dict(options or {}),
    )


def read_manifest(path: Path) -> Manifest:
    rebuild = "Copy the build again, or rebuild it with `stitch build`."
    try:
        text = path.read_text(encoding="utf-8-sig")
        fields = json.loads(text)
    except (FileNotFoundError, NotADirectoryError):
        raise UsageError(
            f"{path.parent} is not a build: it has no {path.name}.",
            "Pass a folder that `stitch build` or `fast.save` wrote.",
        ) from None
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from None
    except ValueError as error:
        raise UsageError(f"{path} is damaged: {error}.", rebuild) from None

    version = fields.get("format_version") if isinstance(fields, dict) else None
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise UsageError(
            f"{path.parent} has format version {version}, and this stitch reads up to {FORMAT_VERSION}.",
            "Upgrade stitch, or rebuild with this one.",
        )
    try:
        return Manifest.model_validate_json(text)
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"])) or "its top level"
        raise UsageError(f"{path} is damaged at {place}: {first['msg']}.", rebuild) from None
