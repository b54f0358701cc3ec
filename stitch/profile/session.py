"""Profiles one call of a library with both profilers."""

import sys
import tempfile
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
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
    with tempfile.TemporaryDirectory(prefix="stitch-profile-") as name, ThreadPoolExecutor(2) as background:
        runner = ToolRunner(Path(name), TIMEOUT_SECONDS)
        command = [sys.executable, "-P", "-m", driver.__name__, name]

        def trace() -> Timeline:
            write_job(runner.folder, library, manifest, weights, inputs, device)
            return nsys.trace(runner, [*command, "timeline"], steps)

        def count() -> dict[str, Counters]:
            # Nsys takes longer to write its report than to trace, and needs no GPU for that.
            while not wait([timeline], 0.05).done and not (runner.folder / driver.FINISHED).exists():
                pass
            return ncu.collect(runner, [*command, "counters"], dominant)

        profile = Profile()
        try:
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


@contextmanager
def _skipping(profile: Profile, tool: str) -> Iterator[None]:
    """Records a profiler's failure in the profile, and goes on."""
    try:
        yield
    except ProfilerError as error:
        profile.skipped[tool] = f"{error.cause} {error.fix}".strip()
