"""NCU's counters for a library that holds someone else's code, which runs only in a worker's sandbox."""

import tempfile
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor

from stitch.artifact.manifest import Manifest
from stitch.profile import driver, ncu
from stitch.profile.job import write_job
from stitch.profile.results import Counters
from stitch.profile.tools import ToolRunner
from stitch.workers.process import Launch, Process

TIMEOUT_SECONDS = 60.0


class _ConfinedRunner(ToolRunner):
    """Runs the driver under the profiler `command`. Both can write only to the folder."""

    def run(self, *command: str | Path) -> tuple[int, str]:
        launch = Launch(
            driver.__name__,
            (str(self.folder), "counters"),
            scratch=str(self.folder),
            wrapper=tuple(map(str, command)),
            environment={"LC_ALL": "C"},
        )
        ending = Process(launch).stop(self.timeout)
        return 0, f"{ending.output}\nncu {ending.words}"


def count(
    library: Path,
    manifest: Manifest,
    weights: Mapping[str, Tensor],
    inputs: Sequence[Tensor],
    device: torch.device,
    steps: Collection[str],
) -> dict[str, Counters]:
    """The counters of the longest kernel of each of `steps`. Raises ProfilerError if there are none."""
    with tempfile.TemporaryDirectory(prefix="stitch-profile-") as name:
        write_job(Path(name), library, manifest, weights, inputs, device)
        return ncu.collect(_ConfinedRunner(Path(name), TIMEOUT_SECONDS), (), steps)
