"""Weights in safetensors files, which are read and written one tensor at a time."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from stitch.errors import HarnessError, UsageError
from stitch.runtime.deferred import DeferredTensor

WeightSource: TypeAlias = Mapping[str, Tensor] | str | os.PathLike[str]

_DTYPES = {
    "F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn, "F8_E4M3FNUZ": torch.float8_e4m3fnuz, "F8_E8M0": torch.float8_e8m0fnu,
    "F8_E5M2": torch.float8_e5m2, "F8_E5M2FNUZ": torch.float8_e5m2fnuz, "C64": torch.complex64,
    "I64": torch.int64, "I32": torch.int32, "I16": torch.int16, "I8": torch.int8, "BOOL": torch.bool,
    "U64": torch.uint64, "U32": torch.uint32, "U16": torch.uint16, "U8": torch.uint8,
}  # fmt: skip
_CODES = {dtype: code for code, dtype in _DTYPES.items()}
_WRITTEN_BYTES = 1 << 20


@dataclass(frozen=True)
class StoredTensor:
    """A tensor in an open safetensors file. Only its header has been read."""

    path: Path
    file: Any
    key: str
    shape: torch.Size
    dtype: torch.dtype

    def read(self) -> Tensor:
        """Its values, in new memory on the CPU."""
        with _reading(self.path):
            tensor: Tensor = self.file.get_tensor(self.key)
        return tensor

    def to(self, device: torch.device, dtype: torch.dtype) -> Tensor:
        return self.read().to(device, dtype)


Weight: TypeAlias = Tensor | StoredTensor


def values_of(weight: Weight) -> Tensor:
    return weight.read() if isinstance(weight, StoredTensor | DeferredTensor) else weight


def open_weights(source: WeightSource) -> dict[str, Weight]:
    """Opens a `state_dict`, a safetensors file, an index or a folder of shards. Nothing is unpickled.

    A file that is cut off is refused here, since its header says how long it must be.
    """
    if isinstance(source, Mapping):
        return dict(source)
    if not isinstance(source, str | os.PathLike):
        raise UsageError(
            f"Weights cannot be a {type(source).__name__}.", "Pass a state_dict, a file or a folder."
        )
    weights: dict[str, Weight] = {}
    for path in _shards(Path(source)):
        shard = _open_shard(path)
        if twice := weights.keys() & shard.keys():
            raise UsageError(f"{min(twice)} is in several files of {source}.", "Name one file.")
        weights |= shard
    return weights


def write_weights(path: Path, weights: Mapping[str, Tensor]) -> None:
    """Writes a safetensors file. The library's own writer needs every tensor on the CPU at once."""
    # With the widest elements first, every tensor is aligned.
    ordered = sorted(weights.items(), key=lambda item: (-item[1].itemsize, item[0]))
    entries, end = {}, 0
    for key, weight in ordered:
        start, end = end, end + weight.nbytes
        entries[key] = {"dtype": _CODES[weight.dtype], "shape": weight.shape, "data_offsets": (start, end)}
    header = json.dumps(entries, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)
    try:
        with path.open("wb") as file:
            file.write(len(header).to_bytes(8, "little") + header)
            for _, weight in ordered:
                # Copies, since NumPy would make a copy-on-write tensor take memory of its own for good.
                file.writelines(
                    piece.to("cpu", copy=True).numpy().data
                    for piece in bytes_of(values_of(weight)).split(_WRITTEN_BYTES)
                )
    except OSError as error:
        raise HarnessError(f"Cannot write {path}: {error}.", "Free some space there.") from error


def bytes_of(tensor: Tensor) -> Tensor:
    """A tensor's values in row-major order, as bytes. A dense one is not copied."""
    dense = tensor.detach().resolve_neg().contiguous()
    return dense.as_strided((dense.numel(),), (1,)).view(torch.uint8)


def _open_shard(path: Path) -> dict[str, StoredTensor]:
    tensors = {}
    with _reading(path):
        # The pages of a mapped file would stay in the process until its last tensor had gone.
        file = safe_open(path, "pt", backend="pread")
        for key in file.offset_keys():
            entry = file.get_slice(key)
            if (code := entry.get_dtype()) not in _DTYPES:
                raise UsageError(f"{key} in {path} is quantised, as {code}.", "Dequantise it first.")
            tensors[key] = StoredTensor(path, file, key, torch.Size(entry.get_shape()), _DTYPES[code])
    return tensors


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (SafetensorError, OSError) as error:
        raise UsageError(
            f"Cannot read {path} as safetensors: {error}.",
            "Copy it again if it was cut off. Convert a pickle with `safetensors.torch.save_file`.",
        ) from None


def _shards(source: Path) -> list[Path]:
    if not source.exists():
        raise UsageError(
            f"There are no weights at {source}.", "Pass a safetensors file, or a folder of them."
        )
    if not source.is_dir():
        return _indexed_shards(source) if source.suffix == ".json" else [source]
    # Hidden files are not weights: macOS leaves a `._NAME` beside each file that it copies.
    indexes = sorted(source.glob("[!.]*.safetensors.index.json"))
    if len(indexes) > 1:
        names = " and ".join(index.name for index in indexes)
        raise UsageError(f"{source} has several indexes of shards: {names}.", "Name one of them.")
    shards = _indexed_shards(indexes[0]) if indexes else sorted(source.glob("[!.]*.safetensors"))
    if not shards:
        raise UsageError(
            f"{source} has no .safetensors file.", "Convert a pickle with `safetensors.torch.save_file`."
        )
    return shards


def _indexed_shards(index: Path) -> list[Path]:
    try:
        names = json.loads(index.read_text("utf-8-sig"))["weight_map"].values()
        shards = [index.parent / name for name in sorted(set(names))]
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise UsageError(f"Cannot read {index} as an index of shards: {error}.", "Copy it again.") from None
    if absent := [shard for shard in shards if not shard.is_file()]:
        raise UsageError(
            f"{absent[0]} is missing: there are {len(shards) - len(absent)} of the {len(shards)} shards "
            f"that {index.name} lists.",
            "Copy or download the rest.",
        )
    return shards
