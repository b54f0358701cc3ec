"""The tuning database: each problem's winner, by GPU and version of the kernels, in SQLite in the cache."""

import functools
import os
import shutil
import sqlite3
import sys
from collections.abc import Callable, Collection, Mapping
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from stitch.errors import HarnessError
from stitch.kernels.registry import kernels
from stitch.progress import Progress
from stitch.target.spec import Target
from stitch.toolchain import cache
from stitch.toolchain.find import find_cuda_libraries, find_nvcc
from stitch.tuning.winners import Winner

_PACKAGE = Path(__file__).parents[1]
_KERNEL_FOLDERS = ("cuda", "codegen", "kernels", "target")
_SECTION = "tuning"
_SCHEMA = """CREATE TABLE IF NOT EXISTS winners (
    gpu TEXT, version TEXT, problem TEXT, winner BLOB, PRIMARY KEY (gpu, version, problem)
)"""
_ROW = "gpu = ? AND version = ? AND problem = ?"
# With these errors the file may well be whole.
_NOT_DAMAGE = ("SQLITE_BUSY", "SQLITE_FULL", "SQLITE_IOERR")

_Work = Callable[[sqlite3.Connection], dict[str, Winner]]


def kernels_version() -> str:
    """A hash of the compiler, the libraries, and every kernel's headers and emitter.

    It covers all kernels, since a change to a rival outdates a winner too.
    """
    files = set()
    for kernel in kernels().values():
        named = (getattr(sys.modules.get(kernel.__module__), "__file__", None), getattr(kernel, "header", ""))
        files |= {path for path in map(Path, filter(None, named)) if path.is_file()}
    contents = sorted(path.read_bytes() for path in files)
    tools = (find_nvcc().identity, find_cuda_libraries().identity)
    return cache.key_of(_built_in_version(), *kernels(), *contents, *tools)


@functools.cache
def _built_in_version() -> str:
    return cache.key_of(*(cache.key_of_sources(_PACKAGE / folder) for folder in _KERNEL_FOLDERS))


@dataclass(frozen=True)
class TuningDatabase:
    """The winners on one kind of `gpu`, with one `version` of the kernels. No trouble here fails a build."""

    gpu: str
    version: str
    progress: Progress

    @classmethod
    def of(cls, target: Target, device_type: str, progress: Progress) -> "TuningDatabase":
        # Without a GPU the target is a stand-in, which has a real one's name.
        gpu = f"{device_type}: {target.name}, {target.sm_count} SMs, {target.arch}"
        return cls(gpu, kernels_version(), progress)

    def find(self, problems: Collection[str]) -> dict[str, Winner]:
        """The winners of those `problems` that have one."""
        if not (cache.cache_root() / _SECTION).exists():
            return {}
        return self._transact(lambda database: self._read(database, problems))

    def keep(self, winners: Mapping[str, Winner], wrong: Collection[str] = ()) -> None:
        """Forgets the winners of the problems in `wrong`, then adds `winners` to what is known."""

        def write(database: sqlite3.Connection) -> dict[str, Winner]:
            database.executemany(f"DELETE FROM winners WHERE {_ROW}", map(self._key, wrong))
            known = self._read(database, winners)
            merged = {problem: winner.after(known.get(problem)) for problem, winner in winners.items()}
            rows = [(*self._key(problem), each.model_dump_json()) for problem, each in merged.items()]
            database.executemany("INSERT OR REPLACE INTO winners VALUES (?, ?, ?, ?)", rows)
            return merged

        if winners or wrong:
            self._transact(write)

    def _key(self, problem: str) -> tuple[str, str, str]:
        return self.gpu, self.version, problem

    def _read(self, database: sqlite3.Connection, problems: Collection[str]) -> dict[str, Winner]:
        found = {}
        for problem in problems:
            query = f"SELECT CAST(winner AS BLOB) FROM winners WHERE {_ROW}"
            for (stored,) in database.execute(query, self._key(problem)).fetchall():
                try:
                    found[problem] = Winner.model_validate_json(stored)
                except ValueError:
                    database.execute(f"DELETE FROM winners WHERE {_ROW}", self._key(problem))
        return found

    def _transact(self, work: _Work) -> dict[str, Winner]:
        try:
            # A folder, so that the file and its journal are only ever removed together.
            folder = cache.workspace(cache.section(_SECTION)) / "winners"
            # Under this lock, no build removes the file that another has just made again.
            with cache.making(folder, gives_up=lambda: False):
                try:
                    return _in_transaction(folder, work)
                except sqlite3.DatabaseError as error:
                    if getattr(error, "sqlite_errorname", "").startswith(_NOT_DAMAGE):
                        raise
                    self.progress.say(f"The tuning database is damaged, so it is made again: {error}.")
                    shutil.rmtree(folder, ignore_errors=True)
                    return _in_transaction(folder, work)
        except (sqlite3.DatabaseError, HarnessError) as error:
            cause = error.cause if isinstance(error, HarnessError) else f"{error}."
            self.progress.say(f"The build goes on without the tuning database: {cause}")
            return {}


def _in_transaction(folder: Path, work: _Work) -> dict[str, Winner]:
    folder.mkdir(exist_ok=True)
    # The cache drops what was used least recently.
    os.utime(folder)
    with closing(sqlite3.connect(folder / "winners.sqlite", isolation_level=None)) as database, database:
        database.execute("BEGIN IMMEDIATE")
        database.execute(_SCHEMA)
        return work(database)
