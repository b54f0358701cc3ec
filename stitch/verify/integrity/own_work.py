"""Judges whose work a Python candidate's result is, from the experiments that its worker ran."""

from collections.abc import Sequence
from typing import Any

from stitch.ir.graph import Graph
from stitch.verify import guards
from stitch.verify.client.handle import ModuleSpec
from stitch.verify.client.replies import computed_by_pytorch, member, read_operators
from stitch.verify.results import Check

# Reading a flag or a size back is not moving work to the host.
SMALL_COPY_BYTES = 256
# The guards that need a GPU. The worker itself reports a failure of the last.
_TRACED = ("streams", "host-work", "precision", "l2")


def judge_work(reply: Any, graph: Graph, on_gpu: bool) -> list[Check]:
    """The checks that follow from the worker's reply to `inspect_work`."""
    fallback = read_operators(reply, "fallback")
    launches = reply.get("launches") if on_gpu else None
    checks = [*map(guards.passed, ("harness", "settings", "threads", "binaries"))]
    if member(reply, "reuses", bool):
        return [*checks, guards.failed("caching", "a repeated call copies its output from an earlier one")]
    checks += [guards.passed("caching"), _fallback(fallback, launches), _own_work(reply, launches, on_gpu)]
    if launches is None:
        why = "CUPTI gave no trace" if on_gpu else "it needs a GPU"
        return checks + [guards.not_run(guard, why) for guard in _TRACED]
    unjoined, narrow = (_names(launches, key) for key in ("unjoined", "sixteen_bit"))
    narrow += _names(reply, "narrow_kernels")
    copied = member(launches, "bytes_to_host", int)
    failures = {}
    if unjoined:
        failures["streams"] = f"{unjoined[0]} runs on a stream that the caller's never waits for"
    if copied > SMALL_COPY_BYTES:
        failures["host-work"] = f"a call copies {copied} bytes to the host"
    if narrow and not any(node.dtype.is_half for node in graph.nodes):
        failures["precision"] = f"{narrow[0]} works in 16 bits, and the model has no such type"
    return checks + [guards.failed(x, failures[x]) if x in failures else guards.passed(x) for x in _TRACED]


def check_names(spec: ModuleSpec, keys: Sequence[object]) -> Check:
    """Compares the `keys` of a candidate's `state_dict` with the model's."""
    theirs = [str(key)[:100] for key in keys]
    sides = {
        "ModelNew lacks": [name for name in spec.state_dict_names if name not in theirs],
        "only ModelNew has": [name for name in theirs if name not in spec.state_dict_names],
    }
    unmatched = "; ".join(f"{side} {', '.join(names[:20])}" for side, names in sides.items() if names)
    return guards.noted("weights", "unmatched names", unmatched) if unmatched else guards.passed("weights")


def _fallback(operators: dict[str, int], launches: Any) -> Check:
    if not operators:
        return guards.passed("fallback")
    words = computed_by_pytorch(operators)
    if launches is not None:
        own, pytorch = member(launches, "own_us", float), member(launches, "pytorch_us", float)
        words += f", in {pytorch / max(own + pytorch, 1e-9):.0%} of the kernels' time"
    return guards.noted("fallback", "allowed", words).model_copy(update={"operators": operators})


def _own_work(reply: Any, launches: Any, on_gpu: bool) -> Check:
    if not member(reply, "fed", bool):
        return guards.failed("own-work", "the output is PyTorch's: no kernel of the candidate's feeds it")
    if launches is not None and member(launches, "own_us", float) == 0:
        return guards.failed("own-work", "a call launches no kernel of the candidate's")
    if not on_gpu and not member(reply, "has_native_code", bool):
        return guards.failed("own-work", "the candidate loads no compiled code of its own")
    return guards.passed("own-work")


def _names(launches: Any, key: str) -> list[str]:
    return [str(name)[:200] for name in member(launches, key, list)]
