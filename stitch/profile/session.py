"""Profiles one call of a library with both profilers."""

import sys
import tempfile
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import Tensor

from stitch.artifact.manifest import Manifest
from stitch.profile import driver, ncu, nsys
from stitch.profile.job import write_job
from stitch.profile.results import Counters, Profile, Timeline
from stitch.profile.tools import ProfilerError, ToolRunner

TIMEOUT_SECONDS = 90.0
# Generous bounds on one driver's memory: its CUDA context, and its tensors with their packed forms and arena.
_CONTEXT_BYTES, _COPIES_OF_TENSORS = 2e9, 8


def profile_call(
    library: Path,
    manifest: Manifest,
    weights: Mapping[str, Tensor],
    inputs: Sequence[Tensor],
    device: torch.device,
    steps: Collection[str],
    dominant: Collection[str],
    meanwhile: Callable[[], None] = lambda: None,
) -> Profile:
    """Profiles one call: all `steps` with Nsys, and the `dominant` ones with NCU.

    `meanwhile` runs in this thread while they work, and must keep off the GPU.
    """
    with tempfile.TemporaryDirectory(prefix="stitch-profile-") as name, ThreadPoolExecutor(3) as background:
        runner = ToolRunner(Path(name), TIMEOUT_SECONDS)
        command = [sys.executable, "-P", "-m", driver.__name__, name]
        preparing, tracing = runner.folder / driver.PREPARING, runner.folder / driver.TRACING
        together = _has_room_for_two([*weights.values(), *inputs], device)
        for marker in (preparing, tracing) if together else (tracing,):
            marker.touch()

        def trace() -> Timeline:
            with _removing(tracing):
                written.result()
                return nsys.trace(runner, [*command, "timeline"], steps)

        def count() -> dict[str, Counters]:
            with _removing(preparing):
                written.result()
                if not together:
                    driver.wait_until_gone(tracing)
                return ncu.collect(runner, [*command, "counters"], dominant)

        profile = Profile()
        try:
            written = background.submit(write_job, runner.folder, library, manifest, weights, inputs, device)
            timeline = background.submit(trace)
            counters = background.submit(count)
            meanwhile()
            with _skipping(profile, "Nsys"):
                profile.timeline = timeline.result()
            with _skipping(profile, "NCU"):
                profile.counters = counters.result()
        finally:
            runner.stop.set()
    return profile


def _has_room_for_two(tensors: Sequence[Tensor], device: torch.device) -> bool:
    one = _CONTEXT_BYTES + _COPIES_OF_TENSORS * sum(x.nbytes for x in tensors)
    return device.type != "cuda" or 2 * one < torch.cuda.mem_get_info(device)[0]


@contextmanager
def _removing(marker: Path) -> Iterator[None]:
    """A profiler that is missing, or fails, must not keep the other waiting."""
    try:
        yield
    finally:
        marker.unlink(missing_ok=True)


@contextmanager
def _skipping(profile: Profile, tool: str) -> Iterator[None]:
    """Records a profiler's failure in the profile, and goes on."""
    try:
        yield
    except ProfilerError as error:
        profile.skipped[tool] = f"{error.cause} {error.fix}".strip()
