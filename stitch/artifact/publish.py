"""Publishes a build: its folder appears whole or not at all, and keeps what the user added to the old one."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import fcntl
import glob
import itertools
import json
import os
import shutil
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from stitch.artifact.folder import MANIFEST, SOURCES, files_in, is_build, set_aside_path, sha256_of
from stitch.artifact.manifest import Manifest
from stitch.errors import HarnessError, UsageError

_AT_FDCWD = -100
_RENAME_EXCHANGE = 2


@dataclass(frozen=True)
class _Kept:
    """The user's files in a build that is replaced: those that stay `in_place`, and those now in `folder`."""

    folder: Path
    in_place: list[Path]
    moved: list[Path]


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
            hashes = {name: sha256_of(staged / name) for name in files_in(staged) if name != MANIFEST}
            list(flushed)
        text = manifest.model_copy(update={"files": hashes}).model_dump_json(indent=2)
        (staged / MANIFEST).write_text(text + "\n", "utf-8")
        for path in (staged / MANIFEST, staged):
            _flush(path)
        with _locked(target.parent):
            if not target.exists() and set_aside_path(target).is_dir():
                set_aside_path(target).rename(target)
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
    """Locks a folder itself, which leaves no file in it, and gives whether it could.

    Some network file systems have none for folders.
    """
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
    """A staging folder beside the target, so that it can be renamed. One not locked was left by a kill."""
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
    """Copies added and edited files to `staged`. Those that would change the new build go to `edits-N`."""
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
    """Moves `staged` to `target`, and leaves the old build, if any, at `staged`."""
    if not is_build(target):
        staged.rename(target)
    elif not _exchange(staged, target):
        # A kill between these two leaves the old build set aside, where `open_build` finds it.
        aside = set_aside_path(target)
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


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
