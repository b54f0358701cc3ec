"""The cache folder: sections of entries, each a file or a folder that appears by rename and never changes."""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from stitch.errors import HarnessError, UsageError

DEFAULT_LIMIT_GB = 5.0
# Another process may be about to read an entry that was used this recently.
IN_USE_SECONDS = 3600
MAKING_SECONDS = 60

# Backup tools skip a folder with this tag, and stitch deletes from no folder without it.
_TAG = "CACHEDIR.TAG"
_TAG_TEXT = "Signature: 8a477f597d28d172789f06886806bc55\n# A section of stitch's cache.\n"


@dataclass(frozen=True)
class Entry:
    path: Path
    nbytes: int
    last_used: float

    @property
    def section(self) -> str:
        return self.path.parent.name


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
    if not _is_section(folder):
        with writing():
            folder.mkdir(parents=True, exist_ok=True)
            (folder / _TAG).write_text(_TAG_TEXT)
    return folder


def key_of(*parts: str | bytes) -> str:
    digest = hashlib.sha256()
    for part in parts:
        data = part if isinstance(part, bytes) else part.encode("utf-8", "surrogateescape")
        digest.update(b"%d:" % len(data) + data)
    return digest.hexdigest()[:32]


def use(entry: Path) -> bool:
    """Whether `entry` exists. If so, it becomes the most recently used."""
    with contextlib.suppress(OSError):
        os.utime(entry)
    return entry.exists()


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
    with writing(), tempfile.TemporaryDirectory(prefix=".partial-", dir=folder) as name:
        yield Path(name)


@contextlib.contextmanager
def making(entry: Path, gives_up: Callable[[], bool]) -> Iterator[None]:
    """First waits for another process that is making `entry`, though not for one that seems stuck."""
    deadline = time.monotonic() + MAKING_SECONDS
    with writing(), (section("stamps") / entry.name).open("a") as claim:
        while time.monotonic() < deadline and not gives_up():
            try:
                fcntl.flock(claim, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                time.sleep(0.05)
            except OSError:  # A file system without locks.
                break
        yield


def publish(finished: Path, entry: Path) -> None:
    with finished.open("rb") as file:
        os.fsync(file.fileno())
    finished.replace(entry)


def entries() -> list[Entry]:
    """The least recently used first."""
    found = []
    for folder in filter(_is_section, cache_root().glob("*")):
        for path in folder.iterdir():
            if path.name != _TAG:
                with contextlib.suppress(FileNotFoundError):
                    found.append(_measure(path))
    return sorted(found, key=lambda entry: entry.last_used)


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
    stamp = section("stamps") / "trimmed"
    with writing():
        if not stamp.exists() or stamp.stat().st_mtime < time.time() - 300:
            stamp.touch()
            trim()


def clear() -> int:
    """Removes every entry, and returns the bytes freed."""
    with writing():
        return sum(map(_remove, entries()))


def _is_section(folder: Path) -> bool:
    try:
        return (folder / _TAG).read_bytes() == _TAG_TEXT.encode()
    except OSError:
        return False


def _measure(path: Path) -> Entry:
    stats = [path.lstat(), *(inner.lstat() for inner in path.rglob("*"))]
    return Entry(path, sum(stat.st_size for stat in stats), max(stat.st_mtime for stat in stats))


def _remove(entry: Entry) -> int:
    with contextlib.suppress(FileNotFoundError):
        if entry.path.is_symlink() or not entry.path.is_dir():
            entry.path.unlink()
        else:
            # Renamed first, so that a kill leaves no half of an entry under its own name.
            doomed = entry.path.with_name(f".removed-{os.urandom(8).hex()}")
            entry.path.rename(doomed)
            shutil.rmtree(doomed, ignore_errors=True)
        return entry.nbytes
    return 0
