"""Names for nodes and symbols. They become identifiers in generated CUDA."""

from collections.abc import Container

from stitch.ir.naming import Numbering, identifier

_KEYWORDS = """
    alignas alignof and asm auto bitand bitor bool break case catch char class compl concept const constexpr
    continue decltype default delete do double else enum explicit export extern false float for friend goto
    half if inline int long mutable namespace new noexcept not nullptr operator or private protected public
    register requires return short signed sizeof static struct switch template this throw true try typedef
    typeid typename union unsigned using virtual void volatile while xor
"""
# The keys of tensors that no attribute holds start with this, as no attribute's name can.
CONSTANT_PREFIX = "<constant"
RESERVED = frozenset(_KEYWORDS.split()) | {f"i{dim}" for dim in range(100)}


def fresh_identifier(wish: str, taken: Container[str]) -> str:
    return Numbering().free(identifier(wish, "size"), lambda name: name in taken or name in RESERVED)
