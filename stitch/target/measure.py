"""Measures the rates that floors are made from, once for each kind of GPU."""

import re
from collections.abc import Callable
from pathlib import Path

import torch
from filelock import FileLock

from stitch.ir.graph import Precision
from stitch.ir.precision import using_precision
from stitch.target.spec import Target
from stitch.timing.rounds import median_times, on_one_stream
from stitch.toolchain.cache import cache_root


def planning_target(device: torch.device, arch: str | None = None) -> Target:
    """The GPU as measured. For the CPU, the stand-in. `arch` overrides the target of either."""
    target = _measured_once(device) if device.type == "cuda" else Target()
    return target.model_copy(update={"arch": arch}) if arch else target


def _measured_once(device: torch.device) -> Target:
    properties = torch.cuda.get_device_properties(device)
    name = re.sub(r"\W+", "-", f"{properties.name} {properties.multi_processor_count}")
    path = cache_root() / "machines" / f"{name}.json"
    if stored := _stored(path):
        return stored
    path.parent.mkdir(parents=True, exist_ok=True)
    # Builds that measured at once would slow each other, and each keep other rates, which key the cache.
    with FileLock(path.with_suffix(".lock")):
        target = _stored(path) or measure(device)
        draft = path.with_suffix(".draft")
        draft.write_text(target.model_dump_json())
        draft.replace(path)
    return target


def _stored(path: Path) -> Target | None:
    try:
        return Target.model_validate_json(path.read_text())
    except (OSError, ValueError):
        return None


def measure(device: torch.device) -> Target:
    properties = torch.cuda.get_device_properties(device)
    # A generator of its own, so that a first build leaves the user's random stream as later ones do.
    generator = torch.Generator(device).manual_seed(0)
    with torch.cuda.device(device), torch.no_grad():
        target = Target(
            name=properties.name,
            arch=f"sm_{properties.major}{properties.minor}",
            sm_count=properties.multi_processor_count,
            bandwidth=_bandwidth(device),
            half_flops=_matmul_rate(generator, torch.bfloat16, 8192),
            tf32_flops=_matmul_rate(generator, torch.float32, 8192, tf32=True),
            fp32_flops=_matmul_rate(generator, torch.float32, 4096),
            measured=True,
        )
        torch.cuda.empty_cache()
    return target


def _bandwidth(device: torch.device) -> float:
    # Many times the size of any L2 cache.
    source = torch.ones(2**28, dtype=torch.float32, device=device)
    half, other = source.chunk(2)
    return source.nbytes / min(_seconds(source.sum), _seconds(lambda: other.copy_(half)))


def _matmul_rate(generator: torch.Generator, dtype: torch.dtype, size: int, tf32: bool = False) -> float:
    # Random operands: on zeros a GPU draws less power, and runs faster than any model would.
    left, right = torch.randn(2, size, size, generator=generator, dtype=dtype, device=generator.device)
    with using_precision(Precision(tf32_matmul=tf32)):
        return 2 * size**3 / _seconds(lambda: left @ right.T)


def _seconds(work: Callable[[], object]) -> float:
    return median_times(on_one_stream([work]), calls=[1], rounds=5, warm_up=1)[0] / 1e6
