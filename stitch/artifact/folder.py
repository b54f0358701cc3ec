"""Opens a build's folder, and checks its files against the manifest."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from stitch.artifact.headers import INCLUDE, format_1_headers, write_headers
from stitch.artifact.manifest import Manifest, read_manifest
from stitch.errors import UsageError

MANIFEST = "manifest.json"
LIBRARY = "libmodel.so"
HEADER = "stitch.h"
WEIGHTS = "weights.safetensors"
SOURCES = "src"


@dataclass(frozen=True)
class Build:
    """A build's folder, with its manifest."""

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
            for name in files_in(folder)
            if name.endswith((".cu", ".cpp")) or name.startswith(f"{INCLUDE}/")
        }
        if extra := present - listed:
            raise UsageError(f"{self.path / min(extra)} is no part of this build.", "Remove it, or rebuild.")
        for name in sorted(listed):
            self.checked(name)


def open_build(folder: str | os.PathLike[str]) -> Build:
    path = Path(folder).expanduser().absolute()
    if not path.exists() and set_aside_path(path).is_dir():
        path = set_aside_path(path)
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


def sha256_of(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from None


def files_in(folder: Path) -> list[str]:
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())


def set_aside_path(target: Path) -> Path:
    """Where the old build lies while it is replaced, on a file system that cannot swap two folders."""
    return target.with_name(f".{target.name}.stitch-previous")
