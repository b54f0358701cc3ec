"""Runs the sanitizers on many right files at once, since starting them costs far more than a file does."""

import atexit
import tempfile
from collections.abc import Sequence
from pathlib import Path

import torch

from stitch.rubrics.evaluation.loading import LoadedTask
from stitch.rubrics.evaluation.settings import EvaluationSettings
from stitch.rubrics.evaluation.sources import sources_with
from stitch.verify.candidates import Candidate
from stitch.verify.integrity.sanitizers import Sanitizers, Subject
from stitch.verify.results import Check
from stitch.workers.gpu_lock import GpuLock

_started: dict[tuple[torch.device, int | None], Sanitizers] = {}


def start_sanitizers(device: torch.device, settings: EvaluationSettings) -> None:
    """Starts the workers for this process's next batch, unless they wait already."""
    if (key := (device, settings.memory_bytes)) not in _started:
        _started[key] = Sanitizers(device, settings.launch)


def sanitize_files(files: Sequence[tuple[LoadedTask, str | None]], settings: EvaluationSettings) -> Check:
    """One check for them all: each is a task, with the text for its step."""
    device = files[0][0].device
    start_sanitizers(device, settings)
    with (
        _started.pop((device, settings.memory_bytes)) as sanitizers,
        tempfile.TemporaryDirectory(prefix="stitch-reward-") as folder,
    ):
        subjects = [_subject(*file, Path(folder, str(position))) for position, file in enumerate(files)]
        with GpuLock.of(device).shared():
            return sanitizers.check_together(subjects, settings.seed)


def _subject(loaded: LoadedTask, code: str | None, src: Path) -> Subject:
    sources, device = sources_with(loaded, code), loaded.device
    library = sources.compile(sources.write(src), device, sanitize=device.type != "cuda")
    candidate = Candidate.of(library, sources.plan, loaded.reference, sources.plan.target.arch, device)
    return Subject(loaded.reference, candidate, src)


@atexit.register
def _end_unused() -> None:
    while _started:
        with _started.popitem()[1]:
            pass
