"""Measures the rates that floors are made from, once for each kind of GPU."""

import re
from collections.abc import Callable
from pathlib import Path

import torch
from filelock import FileLock

from stitch.ir.graph import Precision
from stitch.ir.precision import using_precision
from stitch.target.spec import Target
from stitch.timing.clock import time_turns
from stitch.toolchain.cache import cache_root

_ROUNDS, _PROBES, _MOST_UNEVEN = 6, 40, 3


def planning_target(device: torch.device, arch: str | None = None) -> Target:
    """The GPU as measured. For the CPU, the stand-in. `arch` overrides the target of either.

    A GPU that others keep busy has the stand-in's rates, until it is found idle.
    """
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
        if stored := _stored(path):
            return stored
        # Rates from a busy GPU would spoil this plan, and those of all later builds.
        target = measure(device) if _is_idle(device) else None
        if target is None or not _is_idle(device):
            return _described(device)
        draft = path.with_suffix(".draft")
        draft.write_text(target.model_dump_json())
        draft.replace(path)
    return target


def _stored(path: Path) -> Target | None:
    try:
        return Target.model_validate_json(path.read_text())
    except (OSError, ValueError):
        return None


def _described(device: torch.device) -> Target:
    gpu = torch.cuda.get_device_properties(device)
    return Target(name=gpu.name, arch=f"sm_{gpu.major}{gpu.minor}", sm_count=gpu.multi_processor_count)


def _is_idle(device: torch.device) -> bool:
    """Whether short kernels all take about as long. Beside another process, some wait for its time slice."""
    with torch.cuda.device(device):
        times = time_turns([(torch.ones(2**26, device=device).sum, 2)] * _PROBES)
        torch.cuda.empty_cache()
    return max(times) < _MOST_UNEVEN * min(times)


def measure(device: torch.device) -> Target:
    # A generator of its own, so that a first build leaves the user's random stream as later ones do.
    generator = torch.Generator(device).manual_seed(0)
    with torch.cuda.device(device), torch.no_grad():
        rates = {
            "bandwidth": _bandwidth(device),
            "half_flops": _matmul_rate(generator, torch.bfloat16, 8192),
            "tf32_flops": _matmul_rate(generator, torch.float32, 8192, tf32=True),
            "fp32_flops": _matmul_rate(generator, torch.float32, 4096),
        }
        torch.cuda.empty_cache()
    return _described(device).model_copy(update={**rates, "measured": True})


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
    """The best time, which a burst of other work leaves alone."""
    return min(time_turns([(work, 1)] * _ROUNDS)) / 1e6
