"""A build's folder, which appears whole or not at all."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import fcntl
import glob
import hashlib
import itertools
import json
import os
import shutil
import tempfile
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from stitch.artifact.headers import INCLUDE, format_1_headers, write_headers
from stitch.artifact.manifest import Manifest, read_manifest
from stitch.errors import HarnessError, UsageError

MANIFEST = "manifest.json"
LIBRARY = "libmodel.so"
HEADER = "stitch.h"
WEIGHTS = "weights.safetensors"
SOURCES = "src"

_AT_FDCWD = -100
_RENAME_EXCHANGE = 2


@dataclass(frozen=True)
class Build:
    path: Path
    manifest: Manifest

    def checked(self, name: str) -> Path:
        """The path of one of its files, which is as it was when the build was published."""
        path = self.path / name
        if name not in self.manifest.files or not path.is_file():
            raise UsageError(f"{path} is missing.", "Copy the build again, or rebuild it.")
        if sha256_of(path) != self.manifest.files[name]:
            raise UsageError(
                f"{path} is damaged, cut off or edited: its hash is not the one in {MANIFEST}.",
                "Copy the build again, or rebuild it.",
            )
        return path

    @contextlib.contextmanager
    def sources(self) -> Iterator[Path]:
        """A private copy of `src` as it is now, edits included, with the headers that it is compiled with."""
        if not (self.path / SOURCES).is_dir():
            raise UsageError(f"{self.path / SOURCES} is missing.", "Copy the build again, or rebuild it.")
        with tempfile.TemporaryDirectory(prefix="stitch-sources-") as scratch:
            src = Path(scratch, SOURCES)
            shutil.copytree(self.path / SOURCES, src, symlinks=True)
            if self.manifest.format_version == 1 and not os.path.lexists(src / INCLUDE):
                src.chmod(0o700)  # The build may be read-only.
                write_headers(format_1_headers(), src)
            yield src

    def check_sources(self) -> None:
        """Raises unless all that would be compiled is as it was when the build was published."""
        folder = self.path / SOURCES
        listed = {name for name in self.manifest.files if name.startswith(f"{SOURCES}/")}
        present = {
            f"{SOURCES}/{name}"
            for name in _files_in(folder)
            if name.endswith((".cu", ".cpp")) or name.startswith(f"{INCLUDE}/")
        }
        if extra := present - listed:
            raise UsageError(f"{self.path / min(extra)} is no part of this build.", "Remove it, or rebuild.")
        for name in sorted(listed):
            self.checked(name)


@dataclass(frozen=True)
class _Kept:
    """The user's files in a build that is replaced: those that stay `in_place`, and those now in `folder`."""

    folder: Path
    in_place: list[Path]
    moved: list[Path]


def open_build(folder: str | os.PathLike[str]) -> Build:
    path = Path(folder).expanduser().absolute()
    if not path.exists() and _set_aside(path).is_dir():
        path = _set_aside(path)
    manifest = read_manifest(path / MANIFEST)
    for name in manifest.files:
        if PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts:
            raise UsageError(f"{path / MANIFEST} is damaged: it lists {name}, which is outside the build.")
    return Build(path, manifest)


def is_build(folder: Path) -> bool:
    try:
        return bool(json.loads((folder / MANIFEST).read_text("utf-8-sig"))["generator"] == "stitch")
    except (OSError, ValueError, KeyError, TypeError):
        return False


def check_replaceable(target: Path) -> None:
    """Raises unless `target` is absent, an empty folder or a build. Worth calling before a long build."""
    target = Path(target).expanduser().resolve()
    with _writing(target):
        parent = next(parent for parent in (*target.parents, target) if parent.exists())
        if not parent.is_dir() or not os.access(parent, os.W_OK):
            raise UsageError(
                f"Cannot create {target}: {parent} is not a writable folder.", "Choose another folder."
            )
        with _locked(parent):
            _refuse_foreign(target)


@contextlib.contextmanager
def staging(target: Path, manifest: Manifest, say: Callable[[str], None] | None = None) -> Iterator[Path]:
    """An empty folder to write a build into. If the block ends well, it takes the place of `target`.

    The manifest is added then, with the hash of every file. Whatever someone added to the old build or
    changed in it goes into the new one, and `say` is told. Without it, a file that had to move is a warning.
    """
    target = Path(target).expanduser().resolve()
    check_replaceable(target)
    with _writing(target), _private_folder(target) as staged:
        yield staged
        with ThreadPoolExecutor(1) as disk:
            # Large weights take as long to reach the disk as to hash.
            flushed = disk.map(_flush, list(staged.rglob("*")))
            hashes = {name: sha256_of(staged / name) for name in _files_in(staged) if name != MANIFEST}
            list(flushed)
        text = manifest.model_copy(update={"files": hashes}).model_dump_json(indent=2)
        (staged / MANIFEST).write_text(text + "\n", "utf-8")
        for path in (staged / MANIFEST, staged):
            _flush(path)
        with _locked(target.parent):
            if not target.exists() and _set_aside(target).is_dir():
                _set_aside(target).rename(target)
            _refuse_foreign(target)
            kept = _keep_users_files(target, staged)
            _swap(staged, target)
        _flush(target.parent)
    if say and kept.in_place:
        say(f"Kept what was added to {target}: {_listed(kept.in_place)}.")
    if kept.moved:
        words = (
            f"The new build does not use your edits. They are kept in {kept.folder}: {_listed(kept.moved)}."
        )
        (say or warnings.warn)(words)


def sha256_of(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from None


def _refuse_foreign(target: Path) -> None:
    if not target.exists():
        return
    if not target.is_dir() or (any(target.iterdir()) and not is_build(target)):
        raise UsageError(
            f"{target} exists, and stitch did not write it.", "Choose another folder, or remove it."
        )
    if Path.cwd().is_relative_to(target):
        raise UsageError(
            f"{target} holds the current folder, so it cannot be replaced.", "Choose another folder."
        )


def _files_in(folder: Path) -> list[str]:
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())


@contextlib.contextmanager
def _writing(target: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise HarnessError(
            f"Cannot write {target}: {error.strerror or error}.",
            "Free some space there, or choose another folder. An earlier build is unchanged.",
        ) from error


@contextlib.contextmanager
def _locked(folder: Path, wait: bool = True) -> Iterator[bool]:
    """Gives whether it got the lock. Some network file systems have none for folders."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        has_lock = False
        with contextlib.suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            has_lock = True
        yield has_lock
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def _private_folder(target: Path) -> Iterator[Path]:
    """Beside the target, so that it can be renamed. One that is not locked was left by a kill."""
    target.parent.mkdir(parents=True, exist_ok=True)
    prefix = f".{target.name}.stitch-partial-"
    staged = target.with_name(prefix + os.urandom(6).hex())
    with contextlib.ExitStack() as stack:
        with _locked(target.parent):
            for other in target.parent.glob(f"{glob.escape(prefix)}*"):
                with contextlib.suppress(OSError), _locked(other, wait=False) as is_abandoned:
                    if is_abandoned:
                        shutil.rmtree(other)
            staged.mkdir()
            stack.callback(shutil.rmtree, staged, ignore_errors=True)
            stack.enter_context(_locked(staged))
        yield staged


def _keep_users_files(old: Path, staged: Path) -> _Kept:
    """Copies them to `staged`. Those that would change the new build go to a folder of their own in it."""
    names = (f"edits-{number}" for number in itertools.count(1))
    aside = next(name for name in names if not os.path.lexists(old / name))
    kept = _Kept(old / aside, [], [])
    if not is_build(old):
        return kept
    hashes = json.loads((old / MANIFEST).read_text("utf-8-sig")).get("files") or {}
    written = {path.name for path in staged.iterdir()} | {SOURCES}
    for path in _leaves(old):
        name = path.relative_to(old)
        is_listed = name.as_posix() in hashes
        is_untouched = (
            is_listed
            and path.is_file()
            and not path.is_symlink()
            and sha256_of(path) == hashes[name.as_posix()]
        )
        if is_untouched or name == Path(MANIFEST) or name.match("__pycache__/*.pyc"):
            continue
        moves = is_listed or name.parts[0] in written
        copy = staged / aside / name if moves else staged / name
        if path.is_dir() and not path.is_symlink():
            if not moves:
                copy.mkdir(parents=True)
            continue
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy2(path, copy, follow_symlinks=False)
        if not copy.is_symlink():
            _flush(copy)
        (kept.moved if moves else kept.in_place).append(name)
    return kept


def _leaves(folder: Path) -> Iterator[Path]:
    """Files, links and empty folders. Unlike `rglob`, it raises at a folder that it cannot read."""
    for path in sorted(folder.iterdir()):
        if path.is_dir() and not path.is_symlink() and any(path.iterdir()):
            yield from _leaves(path)
        else:
            yield path


def _listed(names: list[Path]) -> str:
    return ", ".join(map(str, names[:5])) + (f" and {len(names) - 5} more" if names[5:] else "")


def _swap(staged: Path, target: Path) -> None:
    """Leaves the old build, if any, at `staged`."""
    if not is_build(target):
        staged.rename(target)
    elif not _exchange(staged, target):
        # A kill between these two leaves the old build set aside, where `open_build` finds it.
        aside = _set_aside(target)
        shutil.rmtree(aside, ignore_errors=True)
        target.rename(aside)
        try:
            staged.rename(target)
        except BaseException:
            aside.rename(target)
            raise
        aside.rename(staged)


def _exchange(first: Path, second: Path) -> bool:
    """Swaps two folders at once. False where the system or the file system cannot."""
    renameat2 = getattr(ctypes.CDLL(None, use_errno=True), "renameat2", None)
    if renameat2 is None:
        return False
    if renameat2(_AT_FDCWD, os.fsencode(first), _AT_FDCWD, os.fsencode(second), _RENAME_EXCHANGE) == 0:
        return True
    if (code := ctypes.get_errno()) in (errno.EINVAL, errno.ENOSYS, errno.EOPNOTSUPP):
        return False
    raise OSError(code, os.strerror(code))


def _set_aside(target: Path) -> Path:
    return target.with_name(f".{target.name}.stitch-previous")


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
