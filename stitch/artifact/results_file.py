"""A JSON file of results, which a long command replaces whenever it has one more."""

import os
from pathlib import Path
from typing import Self

from pydantic import BaseModel

from stitch.errors import HarnessError, UsageError


class ResultsFile(BaseModel):
    """The contents of such a file."""

    @classmethod
    def stored(cls, path: Path) -> Self | None:
        """None if there is no file yet. Any other kind of file is an error, so that it is never replaced."""
        try:
            return cls.model_validate_json(path.read_bytes())
        except FileNotFoundError:
            return None
        except (OSError, ValueError):
            raise UsageError(
                f"{path} exists, and is not a file of results.", "Name another file with --results."
            ) from None

    def write(self, path: Path) -> None:
        """Replaces the file atomically."""
        draft = path.with_name(f".{path.name}.{os.getpid()}")
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            draft.write_text(self.model_dump_json(indent=1) + "\n", encoding="utf-8")
            draft.replace(path)
        except OSError as error:
            raise HarnessError(f"Cannot write {path}: {error.strerror}.", "Name another file.") from None
