"""Names the fault in an error message or a sanitizer's report, without quoting it.

Such a text can hold a tensor's values. What comes out of here is a phrase from a fixed list and a line
number, so it may be shown to a language model.
"""

import re

_FAULTS = (
    # The runtime and the host shim.
    "an index from a tensor was out of range",
    "deadlock",
    "not in the mask of its own shuffle or vote",
    "__trap() was called",
    "array index out of bounds",
    "misaligned address",
    # CUDA.
    "illegal memory access",
    "illegal instruction",
    "device-side assert",
    "unspecified launch failure",
    "invalid configuration argument",
    "too many resources requested for launch",
    "invalid argument",
    "out of memory",
    # AddressSanitizer and compute-sanitizer.
    *(f"{memory}-buffer-overflow" for memory in ("heap", "stack", "global")),
    *(f"invalid __{x}__ {access}" for x in ("global", "shared", "local") for access in ("read", "write")),
    *(f"uninitialized __{x}__ memory read" for x in ("global", "shared")),
    "race reported",
)
_CUDA_LINE = re.compile(r"\.cu:(\d{1,5})\b")


def name_fault(text: str, python_file: str = "") -> str:
    """Such as "misaligned address, at line 12", or nothing if `text` tells of no known fault or place.

    The line is the first that `text` names in a .cu file, or else the last in a traceback of `python_file`.
    """
    fault = next((fault for fault in _FAULTS if fault in text.lower()), "")
    in_python = re.findall(rf'File "{re.escape(python_file)}", line (\d{{1,5}})\b', text)
    lines = _CUDA_LINE.findall(text)[:1] or in_python[-1:]
    return ", ".join(filter(None, [fault, *(f"at line {line}" for line in lines)]))
