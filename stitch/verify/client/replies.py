"""Reads a worker's replies. A candidate shares that process, so a reply may hold anything."""

import math
from collections import Counter
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from stitch.verify import guards
from stitch.verify.guards import GUARDS, Stopped

_MOST_OPERATORS, _LISTED_OPERATORS = 1000, 8


def member(reply: object, key: str, kind: Any) -> Any:
    value = reply.get(key) if isinstance(reply, dict) else None
    if not isinstance(value, kind):
        raise Stopped(guards.failed("runs", f"the worker's reply has no valid {key}"))
    return value


def read_duration(reply: object, key: str) -> float:
    value = float(member(reply, key, float))
    if not 0 < value < math.inf:
        raise Stopped(guards.failed("runs", f"the worker's reply has no valid {key}"))
    return value


def read_operators(reply: object, key: str) -> dict[str, int]:
    """Counts of PyTorch's operators, by name."""
    counts = member(reply, key, dict)
    return {name[:100]: max(member(counts, name, int), 1) for name in list(counts)[:_MOST_OPERATORS]}


def computed_by_pytorch(operators: Mapping[str, int]) -> str:
    """Names the most frequent, as in "PyTorch computes aten::mm ×2, aten::relu"."""
    names = [name if count == 1 else f"{name} ×{count}" for name, count in Counter(operators).most_common()]
    more = ", ..." if len(names) > _LISTED_OPERATORS else ""
    return f"PyTorch computes {', '.join(names[:_LISTED_OPERATORS])}{more}"


def read_findings(reply: object, where: str) -> None:
    """Raises Stopped with the first thing that the worker's own guards saw."""
    findings = member(reply, "findings", dict)
    for guard, finding in findings.items():
        if guard == "fallback":
            operators = read_operators(findings, guard)
            check = guards.failed(guard, computed_by_pytorch(operators), detail=where)
            raise Stopped(check.model_copy(update={"operators": operators}))
        words, quotation = finding if isinstance(finding, list) and len(finding) == 2 else (finding, "")
        known = guard if guard in GUARDS else "runs"
        raise Stopped(guards.failed(known, str(words)[:1000], detail=where, private=str(quotation)[:1000]))


def read_tensors(reply: object, like: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The results, if they have the shapes and types of those in `like`."""
    results = member(reply, "results", list)
    if len(results) != len(like) or not all(isinstance(result, Tensor) for result in results):
        raise Stopped(
            guards.failed("structure", f"{len(results)} results came back, and the model has {len(like)}")
        )
    for got, (label, wanted) in zip(results, like.items(), strict=True):
        if (got.shape, got.dtype) != (wanted.shape, wanted.dtype):
            raise Stopped(
                guards.failed("structure", f"{label} is {_type(got)}, and should be {_type(wanted)}")
            )
    return dict(zip(like, results, strict=True))


def _type(tensor: Tensor) -> str:
    return f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"
