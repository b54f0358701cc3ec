"""Finds the line of the user's code behind a node or an exception."""

import linecache
import re
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from stitch.errors import HarnessError, ProgramError, StitchError, tells_of_no_memory, without_statistics
from stitch.ir.graph import Origin

_FRAMEWORKS = tuple(f"{folder}/" for folder in (Path(torch.__file__).parent, Path(__file__).parents[1]))
_FRAME = re.compile(r'File "([^"]+)", line (\d+)')


def origin_in_trace(stack_trace: str, module: str = "") -> Origin:
    return _innermost([(file, int(line)) for file, line in _FRAME.findall(stack_trace)], module)


def origin_of_error(error: BaseException) -> Origin:
    return _innermost(
        (frame.filename, frame.lineno or 0) for frame in traceback.extract_tb(error.__traceback__)
    )


def origin_of_call() -> Origin:
    return _innermost(reversed([(f.f_code.co_filename, line) for f, line in traceback.walk_stack(None)]))


def pointing_at(origin: Origin) -> str:
    """A line to end a message with."""
    return f"\n  {origin}" if str(origin) else ""


def summary(error: BaseException) -> str:
    first_line = next(iter(str(error).strip().splitlines()), "")
    return f"{type(error).__name__}: {first_line[:400]}".removesuffix(": ")


@contextmanager
def blaming(activity: str, fix: str = "Fix the program so that it runs in plain PyTorch.") -> Iterator[None]:
    """Turns whatever the user's code raises into a short error that points at their line."""
    try:
        yield
    except StitchError:
        raise
    except (Exception, SystemExit) as error:
        if is_out_of_memory(error):
            raise HarnessError(
                f"Ran out of memory while {activity}: {without_statistics(summary(error))}",
                "Free the device, or shrink the model with --set NAME=VALUE or --dtype bf16.",
            ) from error
        if isinstance(error, ModuleNotFoundError):
            fix = f"Install the package that provides {error.name}, or put the module beside the program."
        place = pointing_at(origin_of_error(error))
        raise ProgramError(f"The program failed while {activity}: {summary(error)}{place}", fix) from error


def is_out_of_memory(error: BaseException) -> bool:
    words = str(error) if isinstance(error, RuntimeError) else ""
    is_reported = tells_of_no_memory(words) or "can't allocate memory" in words
    return is_reported or isinstance(error, MemoryError | torch.OutOfMemoryError)


def _innermost(frames: Iterable[tuple[str, int]], module: str = "") -> Origin:
    for file, line in reversed(list(frames)):
        if not file.startswith((*_FRAMEWORKS, "<")) and not file.endswith("/contextlib.py"):
            return Origin(module, Path(file).name, line, linecache.getline(file, line).strip())
    return Origin(module)
