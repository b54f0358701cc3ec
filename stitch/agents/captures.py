"""Remembers the capture of a program file, so that a build from the cache need not import or run the tracer.

It is used again only if no imported file has changed, and an eager call still has the same fingerprint.
"""

import os
import sys
from pathlib import Path

import safetensors.torch
import torch
from pydantic import BaseModel, ConfigDict

from stitch.agents.store import own_sources_key
from stitch.frontend.capture import Capture, key_of
from stitch.frontend.fingerprint import fingerprint
from stitch.frontend.program import Program
from stitch.frontend.state import held_tensors
from stitch.ir.graph import Graph
from stitch.ir.signature import Signature
from stitch.toolchain import cache
from stitch.verify.schedule import LIMITS
from stitch.verify.structure import work

_MOST_CONSTANT_BYTES = 16 << 20


class _Memo(BaseModel):
    """`files` has the time and size of every imported file. `constants` is in the safetensors format."""

    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64", ser_json_inf_nan="strings")

    files: dict[str, tuple[int, int] | None]
    fingerprint: str
    graph: Graph
    signature: Signature
    constants: bytes


def remember(captured: Capture, allow_foreign: bool) -> None:
    """For a capture that has been checked."""
    program, graph = captured.program, captured.graph
    held = {entry.key for entry in held_tensors(program.model)}
    constants = {key: x.cpu().contiguous().clone() for key, x in captured.weights.items() if key not in held}
    is_cheap = work(graph, graph.example_sizes) <= LIMITS[program.device.type].usual
    if (
        program.path is None
        or not is_cheap
        or sum(x.nbytes for x in constants.values()) > _MOST_CONSTANT_BYTES
    ):
        return
    if (digest := fingerprint(program)) is None:
        return
    modules = (vars(module) for module in list(sys.modules.values()) if hasattr(module, "__dict__"))
    files = {file: _stamp(file) for x in modules if isinstance(file := x.get("__file__"), str)}
    stored = safetensors.torch.save(constants)
    memo = _Memo(files=files, fingerprint=digest, graph=graph, signature=captured.signature, constants=stored)
    entry = _entry(program, allow_foreign)
    with cache.scratch(entry.parent) as scratch:
        (scratch / entry.name).write_text(memo.model_dump_json(), encoding="utf-8")
        cache.publish(scratch / entry.name, entry)


def recall(program: Program, allow_foreign: bool) -> Capture | None:
    if program.path is None or not cache.use(entry := _entry(program, allow_foreign)):
        return None
    try:
        memo = _Memo.model_validate_json(entry.read_bytes())
    except (OSError, ValueError):
        return None
    if (
        any(_stamp(file) != stamp for file, stamp in memo.files.items())
        or fingerprint(program) != memo.fingerprint
    ):
        return None
    tensors = {x.key: x.tensor.detach() for x in held_tensors(program.model)} | safetensors.torch.load(
        memo.constants
    )
    weights = {key: tensors[key].to(program.device) for key in map(key_of, memo.graph.weights)}
    inputs = [x.detach() for x in memo.signature.flatten(program.args, program.kwargs)]
    return Capture(memo.graph, memo.signature, weights, inputs, program)


def _entry(program: Program, allow_foreign: bool) -> Path:
    assert program.path is not None
    settings = (
        program.path.resolve(),
        program.precision,
        program.dynamic_shapes,
        allow_foreign,
        torch.__version__,
    )
    key = cache.key_of(program.sha256, program.options.model_dump_json(), repr(settings), own_sources_key())
    return cache.section("captures") / f"{key}.json"


def _stamp(file: str) -> tuple[int, int] | None:
    try:
        status = os.stat(file)
    except OSError:
        return None
    return status.st_mtime_ns, status.st_size
