"""The stitched host code of a plan: the tables that `stitch/cuda/runtime/model.h` declares."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from stitch.artifact.folder import HEADER
from stitch.artifact.headers import CUDA_ROOT
from stitch.codegen.cpp import size_expression
from stitch.ir import ops
from stitch.ir.graph import Node
from stitch.ir.symbolic.expr import Size
from stitch.ir.types import DType, TensorType
from stitch.kernels.registry import can_generate, step_source
from stitch.schedule.plan import Plan, Step

_PREAMBLE = """\
// What the model takes and gives, and the steps that compute it. <runtime/model.h> explains the tables.
#include <runtime/model.h>

#include <stitch/common/index.cuh>
"""


@dataclass(frozen=True)
class _Tensor:
    """A row of the table of tensors. `storage` is None for an argument that no step touches."""

    name: str
    kind: str
    type: TensorType
    storage: str | None
    mutated: bool = False


class GeneratedSource(str):
    """The text of a step, just as the code generator wrote it. Any edit of it gives a plain `str`."""


def generated_files(files: Mapping[str, str]) -> frozenset[str]:
    """The names to hand to the toolchain as `generated`."""
    return frozenset(name for name, text in files.items() if isinstance(text, GeneratedSource))


def step_file(source: str) -> str:
    return f"steps/{source}.cu"


def write_sources(plan: Plan, steps: Mapping[str, str], src: Path) -> Path:
    return write_files(source_files(plan, steps), src)


def source_files(plan: Plan, steps: Mapping[str, str] | None = None) -> dict[str, str]:
    """A whole `src` folder. `steps` has texts by source, and the code generator writes any that it lacks."""
    files, given = host_sources(plan), steps or {}
    for source, step in plan.by_source.items():
        text = given.get(source)
        if text is None or (can_generate(step) and not isinstance(text, GeneratedSource)):
            generated = GeneratedSource(step_source(plan, step))
            text = generated if text is None or text == generated else text
        files[step_file(source)] = text
    return files


def write_files(files: Mapping[str, str], src: Path) -> Path:
    for name, text in files.items():
        (src / name).parent.mkdir(parents=True, exist_ok=True)
        (src / name).write_text(text, encoding="utf-8", errors="replace")
    return src


def host_sources(plan: Plan) -> dict[str, str]:
    """The files of `src/` that are not steps."""
    return {"model.cpp": _model_source(plan), HEADER: (CUDA_ROOT / "runtime" / HEADER).read_text("utf-8")}


def _model_source(plan: Plan) -> str:
    """`model.cpp`: the tensors, the arena's blocks, the steps, their waits, and functions of the sizes."""
    steps = (*plan.packing, *plan.steps)
    tensors = [*_arguments(plan), *_constants(plan)]
    blocks = {name: storage for name, storage in plan.storages.items() if storage.kind == "arena"}
    blocks = dict(sorted(blocks.items(), key=lambda block: block[1].rank))
    numbers = {name: i for i, name in enumerate([*(tensor.storage for tensor in tensors), *blocks]) if name}
    used_in_calls = {plan.buffers[value].storage for step in plan.steps for value in _values(step)}

    def tensor_row(tensor: _Tensor) -> str:
        packing_only = tensor.kind in ("WEIGHT", "PACKED") and tensor.storage not in used_in_calls
        described = f'{_quoted(tensor.name)}, STITCH_{tensor.kind}, "{tensor.type.dtype}"'
        return f"{{{described}, {len(tensor.type.shape)}, {int(tensor.mutated)}, {int(packing_only)}}},"

    def byte_offset(value: str) -> Size:
        return plan.buffers[value].offset * plan.graph[value].dtype.itemsize

    step_rows, first_buffer = [], 0
    for step in steps:
        workspace = "kNoStorage" if step.workspace is None else numbers[step.workspace]
        row = f"{{stitch_make_{step.source}, {first_buffer}, {len(_values(step))}, {workspace}}},"
        step_rows.append(_labelled(row, step.name))
        first_buffer += len(_values(step))

    symbols = (f'{{"{s.name}", {s.low}, {s.high}, {s.example}}},' for s in plan.graph.symbols)
    block_rows = (
        _labelled(
            f"{{Phase::k{block.phase.title()}, {block.first}, {block.last}}},", f"{numbers[name]}: {name}"
        )
        for name, block in blocks.items()
    )
    storages = (_row([numbers[plan.buffers[v].storage] for v in _values(step)], step.name) for step in steps)
    storage_bytes = [
        *(_row([tensor.type.nbytes], tensor.name) for tensor in tensors),
        *(_row([block.nbytes], name) for name, block in blocks.items()),
    ]
    sections = [
        _PREAMBLE,
        "".join(f"stitch::Step* stitch_make_{source}();\n" for source in plan.by_source),
        "namespace stitch::model {\n",
        f'const char kArch[] = "{plan.target.arch}";\nconst int kPackingStepCount = {len(plan.packing)};\n',
        _table("stitch_symbol", "kSymbols", symbols),
        _table(
            "stitch_tensor", "kTensors", (_labelled(tensor_row(t), str(i)) for i, t in enumerate(tensors))
        ),
        _table("Block", "kBlocks", block_rows),
        _table("const char*", "kStepNames", (f"{_quoted(step.name)}," for step in steps)),
        _table("StepRow", "kSteps", step_rows),
        _table("int", "kBufferStorages", storages),
        _table("Wait", "kWaits", _waits(plan)),
        _function(plan, "extents", (_row(t.type.shape, t.name) for t in tensors if t.type.shape)),
        _function(plan, "storage_bytes", storage_bytes),
        _function(plan, "buffer_offsets", (_row(map(byte_offset, _values(s)), s.name) for s in steps)),
        "}  // namespace stitch::model\n",
    ]
    return "\n".join(sections)


def _arguments(plan: Plan) -> list[_Tensor]:
    """Inputs, random draws and outputs, in the order of a call's pointers."""
    graph = plan.graph
    storages = {(storage.kind, storage.position): name for name, storage in plan.storages.items()}
    inputs = [
        _Tensor(node.name, "INPUT", node.type, storages.get(("input", i)), node.name in graph.mutations)
        for i, node in enumerate(graph.inputs)
    ]
    draws = [
        _Tensor(
            node.name,
            f"{node.op.distribution.upper()}_DRAW",
            node.type,
            storages.get(("draw", node.op.position)),
        )
        for node in graph.nodes
        if isinstance(node.op, ops.Random)
    ]
    outputs = [
        _Tensor(name, "OUTPUT", graph[name].type, storages["output", i])
        for i, name in enumerate(graph.outputs)
    ]
    return [*inputs, *draws, *outputs]


def _constants(plan: Plan) -> list[_Tensor]:
    """Weights, state and packed weights."""
    nodes: dict[str, Node] = {n.op.key: n for n in plan.graph.nodes if isinstance(n.op, ops.Weight)}
    tensors = []
    for name, storage in plan.storages.items():
        if storage.kind == "packed":
            tensors.append(_Tensor(storage.key, "PACKED", TensorType((storage.nbytes,), DType.UINT8), name))
        elif storage.kind in ("weight", "state"):
            kind = storage.kind.upper()
            tensors.append(_Tensor(storage.key, kind, nodes[storage.key].type, name, mutated=kind == "STATE"))
    return tensors


def _waits(plan: Plan) -> Iterator[str]:
    """The rows of the multi-stream schedule: pairs of a step and one that it waits for."""
    positions = {step.name: position for position, step in enumerate(plan.steps)}
    for name in sorted(plan.waits, key=positions.__getitem__):
        earlier = [str(positions[other]) for other in plan.waits[name]] or ["kStartOfCall"]
        yield _labelled(" ".join(f"{{{positions[name]}, {other}}}," for other in earlier), name)


def _values(step: Step) -> tuple[str, ...]:
    return (*step.reads, *step.writes)


def _table(row_type: str, name: str, rows: Iterable[str]) -> str:
    return f"const Table<{row_type}> {name} = {_braced(rows, '')};\n"


def _function(plan: Plan, name: str, rows: Iterable[str]) -> str:
    """A C++ function that gives `rows` at any values of the dynamic sizes."""
    symbols = "".join(
        f"  [[maybe_unused]] const int64_t {symbol.name} = symbol_values[{i}];\n"
        for i, symbol in enumerate(plan.graph.symbols)
    )
    head = f"std::vector<int64_t> {name}([[maybe_unused]] const int64_t* symbol_values)"
    return f"{head} {{\n{symbols}  return {_braced(rows, '  ')};\n}}\n"


def _braced(rows: Iterable[str], indent: str) -> str:
    body = "".join(f"{indent}    {row}\n" for row in rows)
    return f"{{\n{body}{indent}}}" if body else "{}"


def _row(sizes: Iterable[Size], label: str) -> str:
    return _labelled(" ".join(f"{size_expression(size)}," for size in sizes), label)


def _labelled(row: str, label: str) -> str:
    # A newline or a final backslash in a weight's name would end or extend the comment.
    plain = "".join(c if c.isprintable() and c != "\\" else "?" for c in label)
    return f"{row}  // {plain}"


def _quoted(text: str) -> str:
    """A C string. Octal escapes have a fixed length, so the next character cannot join one."""
    escaped = (chr(b) if 32 <= b < 127 and chr(b) not in '"\\?' else f"\\{b:03o}" for b in text.encode())
    return f'"{"".join(escaped)}"'
