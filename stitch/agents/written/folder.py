"""The user's folder of kernels. stitch adds files to it, and never changes or removes one."""

import os
import tempfile
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from stitch.artifact.folder import is_build
from stitch.errors import CandidateError, UsageError
from stitch.planning.kernel_file import KernelFile, Pattern
from stitch.settings import read_text


@dataclass(frozen=True)
class Kept:
    """A file of the folder, by its path within it."""

    name: str
    file: KernelFile
    pattern: Pattern


def check_folder(folder: Path | None, build: Path | None, may_be_new: bool) -> None:
    """Raises unless `folder` can hold kernels for `build`, which the next build replaces whole."""
    if folder is None:
        return
    folder = folder.expanduser()
    if build and folder.resolve().is_relative_to(build.expanduser().resolve()):
        raise UsageError(
            f"{folder} is inside the build {build}, which the next build replaces.",
            "Keep the kernels in a folder outside it.",
        )
    if not folder.is_dir() and (os.path.lexists(folder) or not may_be_new):
        raise UsageError(f"There is no folder {folder}.", "Pass --kernels the folder that holds the kernels.")


def read_folder(folder: Path) -> tuple[list[Kept], list[str]]:
    """The stamped files, the likeliest to win first, and a sentence on each other `.cu` file."""
    kept, notes = [], []
    folder = folder.expanduser()
    for path in sorted(folder.rglob("*.cu")):
        name = path.relative_to(folder).as_posix()
        is_hidden = any(part.startswith(".") for part in Path(name).parts)
        # A link that leads nowhere gets a note, and a build's own sources do not.
        is_special = path.exists() and not path.is_file()
        if is_hidden or is_special or any(is_build(folder / parent) for parent in Path(name).parents):
            continue
        try:
            file = KernelFile.of(read_text(path))
        except (UsageError, CandidateError) as error:
            notes.append(f"The kernel {name} is not used. {error.cause} {error.fix}")
            continue
        if file.pattern is None:
            notes.append(f"The kernel {name} is not used, as it has no stamp. `stitch submit` gives it one.")
        else:
            kept.append(Kept(name, file, file.pattern))
    # Without a race to go by, a larger merge comes first, and of several versions the last.
    kept.sort(key=lambda x: (x.file.speedup or 0, len(x.pattern.links), len(x.name), x.name))
    return kept[::-1], notes


def keep(folder: Path, stem: str, file: KernelFile) -> Path:
    """Adds `file` under a new name, unless the folder has its text for the same maths. Gives its path."""
    folder = folder.expanduser()
    for other in read_folder(folder)[0]:
        if (other.file.text, other.pattern) == (file.text, file.pattern):
            return folder / other.name
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=folder) as scratch:
            draft = Path(scratch, "kernel")
            draft.write_text(file.stamped(), encoding="utf-8")
            for number in count(1):
                path = folder / (f"{stem}_v{number}.cu" if number > 1 else f"{stem}.cu")
                try:
                    # Claims the name, which two commands may want at once.
                    path.touch(exist_ok=False)
                except FileExistsError:
                    continue
                return draft.replace(path)
    except OSError as error:
        raise UsageError(f"Cannot write to {folder}: {error.strerror}.", "Pass another --kernels.") from None
    raise AssertionError
