"""C++ spelling: types, literals, index expressions and names."""

import math
import re
from collections.abc import Iterable, Mapping

import numpy as np

from stitch.ir import ops
from stitch.ir.naming import Numbering
from stitch.ir.symbolic.bounds import Bounds
from stitch.ir.symbolic.expr import Atom, Size, as_atom, divides, format_terms, terms_of
from stitch.ir.types import DType

WARP_SIZE, WARPGROUP_SIZE = 32, 128

_FLOAT_TYPES = {
    DType.FLOAT8_E4M3FN: "e4m3",
    DType.FLOAT8_E5M2: "e5m2",
    DType.FLOAT16: "fp16",
    DType.BFLOAT16: "bf16",
    DType.FLOAT32: "float",
    DType.FLOAT64: "double",
}
_FUNCTIONS = {"//": "floor_div", "%": "floor_mod", "min": "min_of", "max": "max_of"}

# Keywords, lower-case macros, and the names that generated code uses itself.
_TAKEN = frozenset(
    re.findall(
        r"\w+",
        """alignas alignof and and_eq asm auto bitand bitor bool break case catch char class compl concept
        const consteval constexpr constinit const_cast continue co_await co_return co_yield decltype
        default delete do double dynamic_cast else enum explicit export extern false float for
        friend goto if inline int long mutable namespace new noexcept not not_eq nullptr operator or
        or_eq private protected public register reinterpret_cast requires return short signed sizeof
        static static_assert static_cast struct switch template this thread_local throw true try
        typedef typeid typename typeof union unsigned using virtual void volatile while xor xor_eq
        errno linux unix stdin stdout stderr assert offsetof bf16 fp16 e4m3 e5m2 int8_t int16_t int32_t
        int64_t uint8_t op stitch sm90 load store per_element with_index min_of max_of floor_div floor_mod
        scale32 scale64 scaled32 scaled64 scaled_centre32 without_gaps is_gap
        assume_nonnegative iteration input pooled_extent filters window dim row_scale normed_rows
        transpose_rows check_index vectors partial_sums row_values total_of_lanes is_any_infinite
        bind binding fault element group groups live product visit sections matmul epilogue
        attention mask key_mask length read write slot value steps batch projected initial weight bias""",
    )
)


def storage_type(dtype: DType) -> str:
    """The C++ type of an element in memory."""
    return _FLOAT_TYPES.get(dtype) or ("bool" if dtype == DType.BOOL else f"{dtype}_t")


def compute_type(dtype: DType) -> str:
    """The C++ type of an element in registers."""
    return storage_type(dtype.accumulator)


def widest_vector(extents: Iterable[Size], limit: int) -> int:
    """The largest power of two up to `limit` that divides every one of `extents`."""
    sizes = list(extents)
    return next(n for n in (16, 8, 4, 2, 1) if n <= limit and all(divides(n, size) for size in sizes))


def power_of_two(count: float) -> int:
    """The smallest power of two that is at least `count`."""
    return 1 << (max(1, math.ceil(count)) - 1).bit_length()


def boolean(value: object) -> str:
    return "true" if value else "false"


def literal(value: ops.Scalar, dtype: DType) -> str:
    """`value` as a C++ constant of the compute type of `dtype`."""
    if dtype == DType.BOOL:
        return boolean(value)
    if not dtype.is_float:
        return f"{storage_type(dtype)}({'INT64_MIN' if value == -(2**63) else int(value)})"
    is_double = dtype == DType.FLOAT64
    with np.errstate(over="ignore"):
        number = np.float64(value) if is_double else np.float32(value)
    if math.isfinite(number):
        return str(number) + ("" if is_double else "f")
    special = "NAN" if math.isnan(number) else "INFINITY" if number > 0 else "-INFINITY"
    return f"double({special})" if is_double else special


def size_expression(size: Size, names: Mapping[str, str] | None = None, bounds: Bounds | None = None) -> str:
    """`size` in C++, with its variables renamed by `names`.

    With `bounds`, a floor division whose operands cannot be negative is a plain one.
    """

    def operand(part: Size) -> str:
        text = size_expression(part, names, bounds)
        return text if isinstance(part, int) or as_atom(part) else f"({text})"

    def spell(atom: Atom) -> str:
        if isinstance(atom, str):
            return (names or {}).get(atom, atom)
        is_division = atom.function in ("//", "%")
        if is_division and bounds and bounds.at_most(0, atom.left) and bounds.at_most(0, atom.right):
            return f"({operand(atom.left)} {atom.function[0]} {operand(atom.right)})"
        function = _FUNCTIONS.get(atom.function, atom.function)
        arguments = ", ".join(size_expression(part, names, bounds) for part in (atom.left, atom.right))
        return f"{'' if names is not None else 'stitch::'}{function}({arguments})"

    return format_terms(terms_of(size), spell)


def comment(text: str) -> str:
    """A C++ comment of one line, whatever `text` holds. A final backslash would swallow the next line."""
    return "// " + re.sub(r"[\s\x00-\x1f]+", " ", text).rstrip("\\ ")[:160].rstrip("\\ ")


def indent(lines: Iterable[str]) -> list[str]:
    return [f"  {line}" if line and not line.startswith("#") else line for line in lines]


class Namer:
    """Hands out identifiers that are as close to the wish as they can be."""

    def __init__(self, reserved: Iterable[str] = ()) -> None:
        self._taken = {*_TAKEN, *reserved}
        self._numbering = Numbering()

    def fresh(self, wish: str) -> str:
        stem = re.sub(r"_\d+$", "", wish.lower())
        name = self._numbering.free(stem, lambda name: name in self._taken)
        self._taken.add(name)
        return name
