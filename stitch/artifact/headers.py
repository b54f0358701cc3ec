"""The header library that a build carries in `src/include`, so that later versions cannot break it.

A set of headers maps names to bytes: `stitch/...` for the device's, and `host/stitch/...` for their twins.
The C runtime and the host shim are not carried; they always come from the installed stitch.

`python -m stitch.artifact.headers` records the installed headers as shipped.
"""

from __future__ import annotations

import functools
import hashlib
import re
import tarfile
from collections.abc import Mapping
from pathlib import Path
from typing import TypeAlias

HeaderSet: TypeAlias = Mapping[str, bytes]

CUDA_ROOT = Path(__file__).resolve().parent.parent / "cuda"
INCLUDE = "include"
TWINS = "host"

_FOLDERS = ("stitch", f"{TWINS}/stitch")
_SHIPPED = Path(__file__).parent / "shipped"
_LEDGER = _SHIPPED / "headers.sha256"
_LIBRARY_INCLUDE = re.compile(r'^[ \t]*#[ \t]*include[ \t]*[<"](stitch/[^>"\n]+)', re.MULTILINE)


def read_headers(root: Path) -> HeaderSet:
    """The set under `root`, which is CUDA_ROOT or a build's `src/include`."""
    paths = sorted(path for folder in _FOLDERS for path in (root / folder).rglob("*") if path.is_file())
    return {path.relative_to(root).as_posix(): path.read_bytes() for path in paths}


def installed_headers() -> HeaderSet:
    return read_headers(CUDA_ROOT)


@functools.cache
def format_1_headers() -> HeaderSet:
    """Those that every build of format 1 was compiled with. It carries none itself."""
    with tarfile.open(_SHIPPED / "format_1_headers.tar.gz") as archive:
        return {member.name: file.read() for member in archive if (file := archive.extractfile(member))}


def write_headers(headers: HeaderSet, src: Path) -> None:
    for name, content in headers.items():
        (src / INCLUDE / name).parent.mkdir(parents=True, exist_ok=True)
        (src / INCLUDE / name).write_bytes(content)


def included_names(source: str) -> list[str]:
    """The library's headers that `source` names itself, such as `stitch/step.cuh`."""
    return _LIBRARY_INCLUDE.findall(source)


def header_root(source: Path, src: Path) -> Path:
    """The folder of the set that one file of `src` is compiled with.

    That is the carried set, unless the file was written for the installed one: it includes a header that was
    not carried, and none that is not installed. The two sets define the same things, so cannot be mixed.
    """
    names = included_names(source.read_text("utf-8-sig", errors="replace"))
    carried = src / INCLUDE

    def all_in(root: Path) -> bool:
        return all((root / name).is_file() for name in names)

    return carried if carried.is_dir() and (all_in(carried) or not all_in(CUDA_ROOT)) else CUDA_ROOT


def is_header_name(name: str) -> bool:
    """Whether a file of this name, under `src/include`, can be part of a set."""
    return name.startswith(tuple(f"{folder}/" for folder in _FOLDERS))


def edited_headers(src: Path) -> list[str]:
    """The carried headers that no version of stitch has shipped, byte for byte, under that name."""
    shipped = {*_LEDGER.read_text("utf-8").splitlines(), *_ledger_lines(installed_headers())}
    carried = read_headers(src / INCLUDE)
    return [name for name, line in zip(carried, _ledger_lines(carried), strict=True) if line not in shipped]


def unrecorded_headers() -> list[str]:
    """The lines that the ledger of shipped headers lacks."""
    recorded = set(_LEDGER.read_text("utf-8").splitlines())
    lines = [*_ledger_lines(format_1_headers()), *_ledger_lines(installed_headers())]
    return [line for line in dict.fromkeys(lines) if line not in recorded]


def _ledger_lines(headers: HeaderSet) -> list[str]:
    return [f"{hashlib.sha256(content).hexdigest()}  {name}" for name, content in headers.items()]


if __name__ == "__main__":
    new = unrecorded_headers()
    with _LEDGER.open("a", encoding="utf-8") as ledger:
        ledger.writelines(f"{line}\n" for line in new)
    print(f"Recorded {len(new)} headers in {_LEDGER.name}.")
