"""Finds the headers that nvcc need not read. It parses each three times, which is most of a step's time."""

import re
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path

from stitch.artifact.headers import CUDA_ROOT

_COMMENT = re.compile(rb"//[^\n]*")
_SWITCHES = CUDA_ROOT / "stitch/step.cuh"

# A header's own guard, or a switch in step.cuh, with the sign that a file needs that header.
_NEEDED_BY_ANY_FILE = {
    "_GLIBCXX_BITS_SPECFUN_H": rb"\bstd::(min|max|numeric_limits)\b",
    "__SM_32_INTRINSICS_H__": rb"\b__(ldg|ldc[agsv]|ldlu|stc[gs]|stw[bt]|funnelshift_\w+)\b",
    "__SM_60_ATOMIC_FUNCTIONS_H__": rb"\batomic\w+_(block|system)\b|\bdouble\*",
    "__TEXTURE_INDIRECT_FUNCTIONS_H__": rb"\btex(\dD|Cubemap)",
    "__SURFACE_INDIRECT_FUNCTIONS_H__": rb"\bsurf(\dD|Cubemap)",
    "STITCH_WITHOUT_STRINGS": rb"\bstd::(string|to_string|\w+_error)\b",
}
# The library's templates name the 16-bit types, and use them only where a step does.
_HALVES_IN_A_STEP = rb"\b(bf16|fp16)\b|__half|__nv_bfloat|__float2\w*(half|bfloat)"
_HALVES_IN_ANY_FILE = rb"<(cublas\w*|mma|cuda_[bf][fp]16)\.h>"


def unused_headers(files: Mapping[Path, bytes]) -> tuple[str, ...]:
    """Flags that leave out what `files` seem not to use. They only remove declarations, never change code."""
    found = [(path, _signs_in(text)) for path, text in files.items() if path != _SWITCHES]
    anywhere = {sign for _, signs in found for sign in signs}
    in_step = {sign for path, signs in found if not path.is_relative_to(CUDA_ROOT) for sign in signs}
    macros = [macro for macro, sign in _NEEDED_BY_ANY_FILE.items() if sign not in anywhere]
    if _HALVES_IN_A_STEP not in in_step and _HALVES_IN_ANY_FILE not in anywhere:
        macros.append("STITCH_WITHOUT_HALVES")
    return tuple(f"-D{macro}" for macro in macros)


@lru_cache(maxsize=256)
def _signs_in(text: bytes) -> frozenset[bytes]:
    code = _COMMENT.sub(b"", text)
    signs = (*_NEEDED_BY_ANY_FILE.values(), _HALVES_IN_A_STEP, _HALVES_IN_ANY_FILE)
    return frozenset(sign for sign in signs if re.search(sign, code))
