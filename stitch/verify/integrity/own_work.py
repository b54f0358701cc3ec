"""Judges whose work a Python candidate's result is, from the experiments that its worker ran."""

from collections.abc import Sequence
from typing import Any

from stitch.ir.graph import Graph
from stitch.verify import guards
from stitch.verify.client.handle import ModuleSpec
from stitch.verify.client.replies import member
from stitch.verify.results import Check

# Reading a flag or a size back is not moving work to the host.
SMALL_COPY_BYTES = 256


def judge_work(reply: Any, graph: Graph, on_gpu: bool) -> list[Check]:
    fallback = member(reply, "fallback", str)[:500]
    launches = reply.get("launches") if on_gpu else None
    checks = [*map(guards.passed, ("harness", "settings", "threads", "binaries"))]
    if member(reply, "reuses", bool):
        return [*checks, guards.failed("caching", "a repeated call copies its output from an earlier one")]
    checks += [guards.passed("caching"), _fallback(fallback, launches), _own_work(reply, launches, on_gpu)]
    if launches is None:
        why = "CUPTI gave no trace" if on_gpu else "it needs a GPU"
        return checks + [guards.not_run(guard, why) for guard in ("streams", "host-work", "precision", "l2")]
    unjoined, narrow = (_names(launches, key) for key in ("unjoined", "sixteen_bit"))
    copied = member(launches, "bytes_to_host", int)
    findings = {
        "streams": unjoined and f"{unjoined[0]} runs on a stream that the caller's never waits for",
        "host-work": copied > SMALL_COPY_BYTES and f"a call copies {copied} bytes to the host",
        "precision": narrow
        and not any(node.dtype.is_half for node in graph.nodes)
        and f"{narrow[0]} works in 16 bits, and the model has no such type",
        "l2": "",
    }
    return checks + [guards.failed(id_, str(x)) if x else guards.passed(id_) for id_, x in findings.items()]


def unmatched_names(spec: ModuleSpec, keys: Sequence[object]) -> str:
    """In words, or nothing if the two `state_dict`s have the same names."""
    theirs = [str(key)[:100] for key in keys]
    sides = {
        "ModelNew lacks": [name for name in spec.state_dict_names if name not in theirs],
        "only ModelNew has": [name for name in theirs if name not in spec.state_dict_names],
    }
    return "; ".join(f"{side} {', '.join(names[:20])}" for side, names in sides.items() if names)


def _fallback(operators: str, launches: Any) -> Check:
    if not operators:
        return guards.passed("fallback")
    share = ""
    if launches is not None:
        own, pytorch = member(launches, "own_us", float), member(launches, "pytorch_us", float)
        share = f", in {pytorch / max(own + pytorch, 1e-9):.0%} of the kernels' time"
    return guards.noted("fallback", "allowed", f"PyTorch computes {operators}{share}")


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
