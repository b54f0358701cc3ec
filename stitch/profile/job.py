"""Writes down a call, for the driver to make under a profiler."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor

from stitch.artifact.manifest import Manifest
from stitch.ir.signature import bind_sizes
from stitch.ir.symbolic.expr import evaluate_shape
from stitch.profile.driver import DATA, JOB
from stitch.runtime.weights import match_weights
from stitch.toolchain.find import find_cuda_libraries


def write_job(
    folder: Path,
    library: Path,
    manifest: Manifest,
    weights: Mapping[str, Tensor],
    inputs: Sequence[Tensor],
    device: torch.device,
) -> None:
    """Writes the library's path and the sizes as JSON, and the raw bytes of every tensor in one file."""
    sizes = bind_sizes(manifest.input_graph(), inputs)
    generator = torch.Generator(device).manual_seed(0)
    draws = [
        (torch.rand if draw.distribution == "uniform" else torch.randn)(
            evaluate_shape(draw.shape, sizes), generator=generator, dtype=draw.dtype.as_torch, device=device
        )
        for draw in manifest.draws
    ]
    matched, _ = match_weights(manifest.weights, weights)
    cuda = find_cuda_libraries() if device.type == "cuda" else None
    with (folder / DATA).open("wb") as data:

        def offset_of(tensor: Tensor) -> int:
            offset = data.tell()
            dense = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor.detach())
            data.write(dense.reshape(-1).view(torch.uint8).numpy().data)
            return offset

        job = {
            "library": str(library.absolute()),
            "cuda_libraries": [str(cuda.cudart), str(cuda.cublaslt)] if cuda else [],
            "gpu": device.index or 0,
            "sizes": sizes,
            "arguments": {position: offset_of(x) for position, x in enumerate((*inputs, *draws))},
            "weights": {
                spec.key: offset_of(matched[spec.key].to(spec.dtype.as_torch))
                for spec in manifest.weights
                if spec.key in matched
            },
        }
    (folder / JOB).write_text(json.dumps(job))
