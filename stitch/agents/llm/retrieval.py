"""Finds the passages that suit a step, by BM25 in SQLite. No embedding service is involved."""

import re
import sqlite3
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from stitch.toolchain import cache

PASSAGE_CHARS = 1500
MAX_FILE_BYTES = 2 << 20
SUFFIXES = {".md", ".txt", ".rst", ".cu", ".cuh", ".h", ".hpp", ".cpp"}


@dataclass(frozen=True)
class Passage:
    """A piece of reference text for a prompt."""

    title: str
    text: str


def remember_winner(heading: str, text: str) -> None:
    """Keeps a step that a model wrote and that was accepted, as an example for later builds."""
    winners = cache.section("winners")
    with cache.scratch(winners) as scratch:
        (scratch / "step").write_text(f"// An earlier winner: {heading}\n{text}", encoding="utf-8")
        cache.publish(scratch / "step", winners / f"{cache.key_of(text)}.cu")


class RetrievalIndex:
    """A full-text index of our notes, the user's `documents` and, on request, earlier `winners`."""

    def __init__(self, documents: Sequence[Path] = (), winners: bool = False) -> None:
        self._index = sqlite3.connect(":memory:", check_same_thread=False)
        self._index.execute(
            "CREATE VIRTUAL TABLE passages USING fts5(collection UNINDEXED, title, text, tokenize=porter)"
        )
        rows = [("notes", *part) for part in _passages(Path(__file__).parent / "notes", whole=True)]
        if winners:
            kept = cache.section("winners")
            rows += [
                ("winners", "", text) for name, text in _passages(kept, whole=True) if cache.use(kept / name)
            ]
        rows += [("documents", *part) for folder in documents for part in _passages(folder, whole=False)]
        self._index.executemany("INSERT INTO passages VALUES (?, ?, ?)", rows)

    def search(self, query: str) -> list[Passage]:
        """The best few passages of each collection, so that no large one crowds out the others."""
        words = dict.fromkeys(re.findall(r"[a-z]{3,}", query.lower()))
        match = " OR ".join(f'"{word}"' for word in words) or '""'
        statement = (
            "SELECT title, text FROM passages WHERE passages MATCH ? AND collection = ? ORDER BY rank LIMIT ?"
        )
        return [
            Passage(title or "an earlier winning step", text)
            for collection, count in (("notes", 1), ("winners", 1), ("documents", 3))
            for title, text in self._index.execute(statement, (match, collection, count))
        ]


def _passages(folder: Path, whole: bool) -> Iterator[tuple[str, str]]:
    for path in sorted(folder.rglob("*")):
        name = path.relative_to(folder)
        hidden = any(part.startswith(".") for part in name.parts)
        if (
            hidden
            or path.suffix not in SUFFIXES
            or not path.is_file()
            or path.stat().st_size > MAX_FILE_BYTES
        ):
            continue
        text = path.read_text(encoding="utf-8", errors="replace")
        for piece in [text] if whole else _pieces(text):
            yield name.as_posix(), piece.strip()


def _pieces(text: str) -> Iterator[str]:
    """Cuts `text` into passages, between paragraphs where it can."""
    start = 0
    while start < len(text):
        end = start + PASSAGE_CHARS
        gap = text.rfind("\n\n", start + PASSAGE_CHARS // 3, end)
        end = gap if gap > 0 and end < len(text) else end
        yield text[start:end]
        start = end
