"""The cache folder: sections of entries, each a file or a folder that appears by rename and never changes.

Every entry has a receipt with its hash. stitch uses or deletes an entry only if it matches its receipt, so
damage is never trusted, and the cache can share a folder with the user's own files.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import filelock

from stitch.errors import HarnessError, UsageError

DEFAULT_LIMIT_GB = 5.0
# Another process may be about to read an entry that was used this recently.
IN_USE_SECONDS = 3600
MAKING_SECONDS = 60

# Backup tools skip a folder with this tag, so only a section that stitch created gets one.
_TAG = "CACHEDIR.TAG"
_TAG_TEXT = "Signature: 8a477f597d28d172789f06886806bc55\n# A section of stitch's cache.\n"
_PRIVATE = ".stitch-cache"
_RECEIPTS, _WORK = f"{_PRIVATE}/receipts", f"{_PRIVATE}/work"


@dataclass(frozen=True)
class CacheEntry:
    """A published file or folder, or without a `receipt`, one in a section's workspace."""

    section: str
    path: Path
    receipt: Path | None
    nbytes: int
    last_used: float


def cache_root() -> Path:
    if chosen := os.environ.get("STITCH_CACHE"):
        return Path(chosen).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "stitch"


def limit_bytes() -> int:
    text = os.environ.get("STITCH_CACHE_GB") or DEFAULT_LIMIT_GB
    try:
        return int(float(text) * 1e9)
    except (ValueError, OverflowError):
        raise UsageError(f"STITCH_CACHE_GB is {text!r}.", "Set it to a number of gigabytes.") from None


def section(name: str) -> Path:
    """A folder whose entries count towards the limit, and are removed by `trim` and `clear`."""
    folder = cache_root() / name
    if not (folder / _RECEIPTS).is_dir():
        with writing():
            with contextlib.suppress(FileExistsError):
                folder.mkdir(parents=True)
                (folder / _TAG).write_text(_TAG_TEXT)
            (folder / _RECEIPTS).mkdir(parents=True, exist_ok=True)
    return folder


def workspace(folder: Path) -> Path:
    """A section's hidden folder for locks and files that change. All that is in it is stitch's to delete."""
    with writing():
        (folder / _WORK).mkdir(parents=True, exist_ok=True)
    return folder / _WORK


def key_of(*parts: str | bytes) -> str:
    digest = hashlib.sha256()
    for part in parts:
        data = part if isinstance(part, bytes) else part.encode("utf-8", "surrogateescape")
        digest.update(b"%d:" % len(data) + data)
    return digest.hexdigest()[:32]


def key_of_sources(root: Path) -> str:
    """The key of the names and contents of all files under `root`, but for Python's bytecode."""
    files = sorted(path for path in root.rglob("*") if path.is_file() and "__pycache__" not in path.parts)
    return key_of(*(part for path in files for part in (str(path.relative_to(root)), path.read_bytes())))


def use(entry: Path) -> bool:
    """Whether `entry` is there as it was published. If so, it becomes the most recently used."""
    with contextlib.suppress(OSError):
        os.utime(_receipt_of(entry))
    return _is_intact(entry)


@contextlib.contextmanager
def writing() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise HarnessError(
            f"Cannot write to the cache at {cache_root()}: {error.strerror or error}.",
            "Free some space, or point STITCH_CACHE at a writable folder.",
        ) from error


@contextlib.contextmanager
def scratch(folder: Path) -> Iterator[Path]:
    """A private folder in a section, from which `publish` can rename. One left by a kill ages out."""
    with writing(), tempfile.TemporaryDirectory(prefix="partial-", dir=workspace(folder)) as name:
        yield Path(name)


@contextlib.contextmanager
def making(entry: Path, gives_up: Callable[[], bool]) -> Iterator[None]:
    """The lock on making `entry`. It goes ahead without it if the holder seems stuck, or it `gives_up`."""
    deadline = time.monotonic() + MAKING_SECONDS
    claim = filelock.FileLock(workspace(section("stamps")) / entry.name)
    with writing(), contextlib.ExitStack() as stack:
        while not claim.is_locked and time.monotonic() < deadline and not gives_up():
            with contextlib.suppress(filelock.Timeout):
                stack.enter_context(claim.acquire(timeout=0.2))
        yield


def publish(finished: Path, entry: Path) -> None:
    """Renames a file or a folder to `entry`. A file replaces a damaged one."""
    if finished.is_file():
        with finished.open("rb") as file:
            os.fsync(file.fileno())
    # Appended, since processes that make one entry at once may each get other bytes, and any may land last.
    with _receipt_of(entry).open("ab") as receipt:
        receipt.write(_digest(finished) + b"\n")
    finished.replace(entry)


def entries() -> list[CacheEntry]:
    """Every entry, the least recently used first."""
    found = []
    for folder in _sections():
        published = [(folder / receipt.name, receipt) for receipt in (folder / _RECEIPTS).glob("*")]
        for path, receipt in (*published, *((path, None) for path in (folder / _WORK).glob("*"))):
            with contextlib.suppress(FileNotFoundError):
                found.append(_measure(folder.name, path, receipt))
    return sorted(found, key=lambda entry: entry.last_used)


def foreign_paths() -> list[Path]:
    """What lies in the sections and has no receipt. stitch neither counts nor deletes it."""
    paths = (path for folder in _sections() for path in folder.iterdir() if path.name not in (_TAG, _PRIVATE))
    return sorted(path for path in paths if not _receipt_of(path).exists())


def trim(limit: int | None = None) -> int:
    """Removes the least recently used entries until the rest fit, and returns the bytes freed."""
    present = entries()
    excess = sum(entry.nbytes for entry in present) - (limit_bytes() if limit is None else limit)
    freed = 0
    for entry in present:
        if freed >= excess or entry.last_used > time.time() - IN_USE_SECONDS:
            break
        freed += _remove(entry)
    return freed


def trim_when_due() -> None:
    """Keeps the walk over the whole cache to once in a few minutes."""
    stamp = workspace(section("stamps")) / "trimmed"
    with writing():
        if not stamp.exists() or stamp.stat().st_mtime < time.time() - 300:
            stamp.touch()
            trim()


def clear() -> int:
    """Removes every entry that is as stitch wrote it, and returns the bytes freed."""
    with writing():
        return sum(map(_remove, entries()))


def _sections() -> list[Path]:
    return [private.parent for private in cache_root().glob(f"*/{_PRIVATE}")]


def _receipt_of(entry: Path) -> Path:
    return entry.parent / _RECEIPTS / entry.name


def _is_intact(entry: Path) -> bool:
    try:
        published = _receipt_of(entry).read_bytes()
        return _digest(entry) in published
    except OSError:
        return False


def _digest(path: Path) -> bytes:
    if path.is_symlink():
        return key_of("link", str(path.readlink())).encode()
    if path.is_dir():
        parts = (part for inner in sorted(path.iterdir()) for part in (inner.name, _digest(inner)))
        return key_of("folder", *parts).encode()
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest().encode()


def _measure(section: str, path: Path, receipt: Path | None) -> CacheEntry:
    stats = [each.lstat() for each in (path, *path.rglob("*"))] if os.path.lexists(path) else []
    last_used = receipt.stat().st_mtime if receipt else max((stat.st_mtime for stat in stats), default=0)
    return CacheEntry(section, path, receipt, sum(stat.st_size for stat in stats), last_used)


def _remove(entry: CacheEntry) -> int:
    """Gives the bytes freed. An entry that was changed loses only its receipt, and becomes the user's."""
    freed = 0
    if entry.receipt is None or _is_intact(entry.path):
        with contextlib.suppress(FileNotFoundError):
            if entry.path.is_symlink() or not entry.path.is_dir():
                entry.path.unlink()
            else:
                # Renamed first, so that a kill leaves no half of an entry under its own name.
                doomed = workspace(cache_root() / entry.section) / f"removed-{os.urandom(8).hex()}"
                entry.path.rename(doomed)
                shutil.rmtree(doomed, ignore_errors=True)
            freed = entry.nbytes
    if entry.receipt:
        entry.receipt.unlink(missing_ok=True)
    return freed
