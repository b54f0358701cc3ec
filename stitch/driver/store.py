"""What a build leaves in the cache: its checkpoint while it runs, and its result once it has verified."""

from __future__ import annotations

import contextlib
import fcntl
import functools
import os
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
from pydantic import BaseModel, TypeAdapter

from stitch.driver.options import BuildOptions
from stitch.ir.graph import Graph
from stitch.progress import Progress
from stitch.report.model import Report
from stitch.target.spec import Target
from stitch.toolchain import cache
from stitch.toolchain.find import find_cuda_libraries, find_cxx, find_nvcc
from stitch.tuning.design import Design


class StoredResult(BaseModel):
    """A finished search, as the cache keeps it."""

    design: Design
    report: Report


def build_key(graph: Graph, target: Target, device: torch.device) -> str:
    """The key of a model in the cache. Weights are no part of it, as no code depends on their values."""
    tools = (find_nvcc().identity, find_cxx().identity, find_cuda_libraries().identity, torch.__version__)
    graph_json = TypeAdapter(Graph).dump_json(graph)
    return cache.key_of(graph_json, target.model_dump_json(), device.type, *tools, own_sources_key())


@functools.cache
def own_sources_key() -> str:
    return cache.key_of_sources(Path(__file__).parents[1])


@dataclass(frozen=True)
class Store:
    """One model's share of the cache, with its working `folder`. A resumed build may have other options."""

    folder: Path

    @property
    def progress(self) -> Path:
        return self.folder / "progress"

    def checkpoint(self, options: BuildOptions) -> Path:
        """A build resumes only with the same language-model roles and passes, and with kernels or without."""
        roles = [*(options.llm.roles if options.llm else ()), *(["kernels"] if options.kernels else [])]
        return self.progress / f"{'-'.join(['checkpoint', *roles, *sorted(options.disable_passes)])}.sqlite"

    @property
    def scratch(self) -> Path:
        return self.folder / "scratch"

    def forget_progress(self) -> None:
        _emptied(self.progress)

    def find(self, options: BuildOptions) -> StoredResult | None:
        entry = self._result_path(options)
        try:
            return StoredResult.model_validate_json(entry.read_bytes()) if cache.use(entry) else None
        except (OSError, ValueError):
            return None

    def keep(self, options: BuildOptions, result: StoredResult) -> None:
        with cache.writing():
            draft = self.scratch / "result.json"
            draft.write_text(result.model_dump_json(), encoding="utf-8")
            cache.publish(draft, self._result_path(options))

    def _result_path(self, options: BuildOptions) -> Path:
        key = cache.key_of(self.folder.name, options.model_dump_json(exclude={"cache", "resume"}))
        return cache.section("builds") / f"{key}.json"


@contextlib.contextmanager
def keeping_failure() -> Iterator[tuple[Path, Path]]:
    """A folder to write a failed build into, and its place afterwards: a new one, since people edit these."""
    entry = cache.section("failed") / os.urandom(6).hex()
    with cache.scratch(entry.parent) as scratch:
        (draft := scratch / entry.name).mkdir()
        yield draft, entry
        cache.publish(draft, entry)


@contextlib.contextmanager
def open_store(key: str, progress: Progress) -> Iterator[Store]:
    """Opens and locks a model's store, so that a second build waits and then finds the first's result."""
    store = Store(cache.workspace(cache.section("builds")) / key)
    with cache.writing():
        store.progress.mkdir(parents=True, exist_ok=True)
        lock = (store.folder / "lock").open("w")
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            with progress.stage("wait", "another build of this model is running"):
                fcntl.flock(lock, fcntl.LOCK_EX)
        _emptied(store.scratch)
        try:
            yield store
        finally:
            shutil.rmtree(store.scratch, ignore_errors=True)


def _emptied(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    with cache.writing():
        folder.mkdir(exist_ok=True)
