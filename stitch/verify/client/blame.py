"""Decides whose fault it is when a worker fails: the candidate's, or the harness's."""

from stitch.errors import OUT_OF_MEMORY_FIX, HarnessError, tells_of_no_memory, without_statistics
from stitch.verify import guards
from stitch.verify.client.faults import name_fault
from stitch.verify.client.handle import Handle
from stitch.verify.guards import Stopped
from stitch.workers.rpc import WorkerFailure

# The supervisor and the channel report these. Any other kind is the type of an exception in the worker.
_ENDINGS = ("crash", "hang", "memory", "flood", "protocol")
_LIBRARY_ERRORS = ("CandidateError", "IndexFault", "UsageError")
# From Python, a compiler's process and Triton. PyTorch's extension builder raises a plain RuntimeError.
_BUILD_ERRORS = ("SyntaxError", "IndentationError", "TabError", "CalledProcessError", "CompilationError")
_EXTENSION_FAILED = "Error building extension"
_UNDECIDED = {
    "NeedsGpu": ("gpu", "the candidate needs a GPU"),
    "OwnGenerator": ("random", "the model draws random numbers, and the candidate drew none through torch"),
    "InconclusiveError": ("random", "the candidate's random draws cannot be replayed"),
}


def blame(handle: Handle, failure: WorkerFailure, has_tensors: bool) -> Exception:
    """A `Stopped` that holds the candidate's failed check, or a `HarnessError`.

    Once the worker `has_tensors`, an exception's message may quote them, and is private.
    """
    # A library allocates nothing and runs no Python, so only a module can be at fault for those.
    if handle.kind == "library":
        if lacks_memory(failure):
            cause = f"The GPU ran out of memory in the worker: {without_statistics(failure.words[:300])}"
            return HarnessError(cause, OUT_OF_MEMORY_FIX)
        if failure.kind not in (*_ENDINGS, *_LIBRARY_ERRORS) and "CUDA error" not in failure.words:
            return HarnessError(
                f"The worker failed: {failure.kind}: {failure.words}\n{failure.output[-2000:]}"
            )
    if failure.kind in _UNDECIDED:
        return Stopped(guards.undecided(*_UNDECIDED[failure.kind], private=failure.words))
    if failure.kind in _ENDINGS:
        printed = failure.output.strip() if failure.kind == "crash" else ""
        gist, fault = f"the candidate {failure.words}", name_fault(printed)
        check = guards.failed("runs", gist, detail=fault, private=printed[:1500])
        return Stopped(check, hung=failure.kind == "hang")
    if has_tensors:
        fault = name_fault(f"{failure.words}\n{failure.output}", python_file=handle.name)
        check = guards.failed("runs", failure.kind, detail=fault, private=failure.words)
    else:
        check = guards.failed("runs", failure.kind, detail=failure.words)
    check.did_not_build = failure.kind in _BUILD_ERRORS or failure.words.startswith(_EXTENSION_FAILED)
    return Stopped(check)


def lacks_memory(failure: WorkerFailure) -> bool:
    last_lines = failure.output.splitlines()[-10:] if failure.kind == "crash" else []
    return any(map(tells_of_no_memory, (failure.words, *last_lines)))
