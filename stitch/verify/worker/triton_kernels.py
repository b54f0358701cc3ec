"""Follows a candidate's Triton kernels, through the files that Triton reads. It never imports Triton itself.

Their names say nothing of their types, and their binaries are no libraries of the process.
"""

import contextlib
import importlib.util
import os
import re
import sys
from pathlib import Path
from types import CodeType

# In Triton's IR: a scalar, a tensor or a pointer of a type that is narrower than float32.
_NARROW_TYPE = re.compile(r"(\dx|[<\s(])(b?f16|f8E\w+)\b")
_STRING = re.compile(r'"[^"\n]*"')
# Triton's own way to hand a binary to the driver.
_LOADER = "load_binary"
# What Inductor imports to write kernels, and not for the helpers that a written kernel may borrow.
_INDUCTOR = "torch._inductor.graph"


def triton_folders() -> tuple[str, ...]:
    """Where Triton is installed, which need not be beside PyTorch."""
    spec = importlib.util.find_spec("triton")
    return tuple(spec.submodule_search_locations or ()) if spec else ()


class TritonKernels:
    """What Triton has loaded in this process. `ready_made` names binaries that it did not compile here."""

    def __init__(self) -> None:
        self.ready_made: list[str] = []
        self._programs: set[str] = set()
        self._home = os.path.realpath(Path.home()) + os.sep
        self._may_interpret = os.environ.get("TRITON_INTERPRET") == "1"
        self._had_inductor = _INDUCTOR in sys.modules

    @property
    def are_interpreted(self) -> bool:
        """Whether Triton's interpreter stands in for a GPU, as the user has asked."""
        return self._may_interpret and "triton.runtime.interpreter" in sys.modules

    @property
    def are_inductors(self) -> bool:
        """Whether PyTorch's compiler has run, whose kernels are no more the candidate's than ATen's."""
        return not self._had_inductor and _INDUCTOR in sys.modules

    def note_read(self, path: str, by_candidate: bool) -> None:
        """Python reads the file at `path`, which may have been written `by_candidate`."""
        if path.endswith(".ttir"):
            self._programs.add(path)
        # Triton's cache is in the worker's home, which was empty when it started.
        elif path.endswith(".cubin") and (by_candidate or not path.startswith(self._home)):
            self.ready_made.append(os.path.basename(path))

    def note_code(self, code: CodeType) -> None:
        """Python runs `code`, which is the candidate's."""
        if _LOADER in (*code.co_names, *(x for x in code.co_consts if isinstance(x, str))):
            self.ready_made.append(_LOADER)
        for inner in code.co_consts:
            if isinstance(inner, CodeType):
                self.note_code(inner)

    def narrow(self) -> list[str]:
        """The kernels that use a narrower float than float32."""
        names = set()
        for path in map(Path, self._programs):
            with contextlib.suppress(OSError):
                if _NARROW_TYPE.search(_STRING.sub("", path.read_text(errors="replace"))):
                    names.add(path.stem)
        return sorted(names)
