"""Reads the ops of graphs that format 1 stored, where a lowered op was a plain one with a flag."""

from typing import Any

_FLAGS = frozenset({"stored", "rms_epsilon", "is_bias", "direct", "end_padding", "has_gaps"})


def upgrade_op(stored: Any) -> Any:
    """A stored op under today's kind and fields. Any other value comes back as it is."""
    match stored:
        case {"kind": "matmul", "rms_epsilon": epsilon} if epsilon is not None:
            return {"kind": "rmsnorm_matmul", "epsilon": epsilon}
        case {"kind": "attention", "is_bias": True, "score": score}:
            return {"kind": "b2b_gemm", "score": score}
        case {"kind": "convolution", "end_padding": [_, *_]}:
            kind = "direct_convolution" if stored.get("direct") else "implicit_gemm"
            dropped = ("direct", "transposed", "output_padding")
            return {key: value for key, value in stored.items() if key not in dropped} | {"kind": kind}
        case {"kind": "cast" | "matmul" | "attention" | "convolution"}:
            return {key: value for key, value in stored.items() if key not in _FLAGS}
    return stored
