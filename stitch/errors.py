"""The errors that a user can act on. Each carries its cause, its fix and the command's exit status."""

OUT_OF_MEMORY_FIX = "Free the GPU of other work, or lower a size with --set NAME=VALUE."
# As PyTorch's allocator, the driver, cuBLAS and cuDNN say it.
_OUT_OF_MEMORY_WORDS = ("out of memory", "ALLOC_FAILED", "ALLOCATION_FAILED", "resource allocation failed")


class StitchError(Exception):
    exit_status = 4

    def __init__(self, cause: str, fix: str = "") -> None:
        super().__init__(f"{cause}\n{fix}" if fix else cause)
        self.cause = cause
        self.fix = fix


class CandidateError(StitchError):
    """The candidate is wrong, or does not compile."""

    exit_status = 1


class UsageError(StitchError):
    """A bad argument, flag, file or call."""

    exit_status = 2


class ProgramError(UsageError):
    """The user's program is broken, or uses something that stitch does not support."""


class InconclusiveError(StitchError):
    """The checks that could run neither accept nor reject the candidate."""

    exit_status = 3


class HarnessError(StitchError):
    """The environment or stitch itself failed. Never a verdict on a candidate."""


def tells_of_no_memory(words: str) -> bool:
    return any(known in words for known in _OUT_OF_MEMORY_WORDS)


def without_statistics(words: str) -> str:
    """What was asked for and what was free. PyTorch's allocator goes on for many more sentences."""
    first_line = next(iter(words.strip().splitlines()), "")
    return ". ".join(first_line.split(". ")[:3]).rstrip(".") + "."


def memory_error(error: BaseException, doing: str) -> HarnessError | None:
    """A short error, if this one says that the GPU is full. Only the allocator's has a type of its own."""
    if not isinstance(error, RuntimeError) or not tells_of_no_memory(str(error)):
        return None
    cause = f"The GPU ran out of memory while {doing}: {without_statistics(str(error))}"
    return HarnessError(cause, OUT_OF_MEMORY_FIX)


def shortened(words: str, limit: int) -> str:
    """Keeps both ends: PyTorch names the cause first, and a compiler or a traceback last."""
    if len(words) <= limit:
        return words
    start = words[: min(200, limit // 2)] + " … "
    return start + words[len(start) - limit :]
