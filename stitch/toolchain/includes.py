"""Follows `#include` lines, so that a cached object depends only on the headers that it uses."""

from __future__ import annotations

import codecs
import re
from collections.abc import Sequence
from pathlib import Path

_INCLUDE = re.compile(rb'^[ \t]*#[ \t]*include(_next)?\b[ \t]*(?:"([^"\n]+)"|<([^>\n]+)>)?', re.MULTILINE)


class IncludeScanner:
    """Finds the headers that a source reaches. It reads each file once, so does not see later edits."""

    def __init__(self) -> None:
        self._scanned: dict[tuple[Path, tuple[Path, ...]], tuple[bytes, list[Path]]] = {}

    def files_of(self, source: Path, search: tuple[Path, ...]) -> dict[Path, bytes]:
        """`source` and each header under `search` or beside its includer that it reaches, with their text.

        Conditions are ignored, so this may list more than the compiler reads. The order is repeatable.
        """
        found: dict[Path, bytes] = {}
        pending = [source.resolve()]
        while pending:
            if (path := pending.pop()) not in found:
                found[path], headers = self._scan(path, search)
                pending += headers
        return found

    def _scan(self, path: Path, search: tuple[Path, ...]) -> tuple[bytes, list[Path]]:
        if (path, search) not in self._scanned:
            text = path.read_bytes()
            lines = _INCLUDE.finditer(text.removeprefix(codecs.BOM_UTF8))
            headers = [header.resolve() for line in lines for header in _resolve(line, path, search)]
            self._scanned[path, search] = text, headers
        return self._scanned[path, search]


def _resolve(match: re.Match[bytes], includer: Path, search: Sequence[Path]) -> list[Path]:
    is_next, quoted, angled = match.groups()
    if not quoted and not angled:
        # A macro names the header, which could be any.
        return sorted(
            path for root in (includer.parent, *search) for path in root.rglob("*") if path.is_file()
        )
    name = (quoted or angled).decode(errors="replace")
    folders = (includer.parent, *search) if quoted else search
    matches = [folder / name for folder in folders if (folder / name).is_file()]
    return matches if is_next else matches[:1]
