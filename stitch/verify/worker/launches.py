"""Reads the trace of one call on a GPU: whose kernels ran, on which streams, and what went to the host."""

import json
import re
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

Event = Mapping[str, Any]

CALL = "stitch.call"

_JOINS = re.compile(
    r"cu(da)?(StreamWaitEvent|StreamSynchronize|DeviceSynchronize|CtxSynchronize|EventSynchronize)"
)
_MOVES_DATA = re.compile(r"at::native::.*(FillFunctor|direct_copy_kernel|distribution_)")
_SIXTEEN_BITS = re.compile(
    r"__half|bfloat16|c10::Half|BFloat16|(?<![a-z0-9])(b?f16|fp16|hgemm|h16816|h1688)", re.I
)


@dataclass(frozen=True)
class Launches:
    """What one call launched. The lists name kernels, and all leave out PyTorch's fills and copies."""

    own_us: float
    pytorch_us: float
    pytorch: list[str]
    unjoined: list[str]
    sixteen_bit: list[str]
    bytes_to_host: int


def trace(call: Callable[[], object]) -> list[Event]:
    """Profiles a call, then launches a marker on the current stream, where a user's next work would start."""
    marker = torch.empty(1, device="cuda")
    activities = [torch.profiler.ProfilerActivity.CPU, torch.profiler.ProfilerActivity.CUDA]
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=activities) as profile:
        with torch.profiler.record_function(CALL):
            call()
        marker.fill_(1)
        torch.cuda.synchronize()
    with tempfile.TemporaryDirectory() as folder:
        profile.export_chrome_trace(f"{folder}/trace.json")
        events: list[Event] = json.loads(Path(folder, "trace.json").read_text(errors="replace"))[
            "traceEvents"
        ]
    return events


def read(events: Sequence[Event]) -> Launches | None:
    """Reads a trace. None if it lacks the marker, as it does where CUPTI is not allowed."""

    def of(*categories: str) -> list[Event]:
        return [event for event in events if event.get("cat") in categories]

    api = {event["args"].get("correlation"): event for event in of("cuda_runtime", "cuda_driver")}
    calls = [event for event in of("user_annotation") if event["name"] == CALL]
    kernels = [(kernel, api.get(kernel["args"].get("correlation"))) for kernel in of("kernel")]
    after = [kernel for kernel, launch in kernels if calls and launch and launch["ts"] >= _end(calls[0])]
    marker = next((kernel for kernel in after if "FillFunctor" in kernel["name"]), None)
    if marker is None:
        return None
    operators = [event for event in of("cpu_op") if event["name"].startswith("aten::")]
    joins = [x["ts"] for x in api.values() if _JOINS.match(x["name"]) and x["ts"] < _end(calls[0])]
    own: list[Event] = []
    pytorch: list[Event] = []
    unjoined: list[Event] = []
    for kernel, launch in kernels:
        if _MOVES_DATA.search(kernel["name"]):
            continue
        in_operator = launch and any(x["ts"] <= launch["ts"] <= _end(x) for x in operators)
        (pytorch if in_operator or "at::native::" in kernel["name"] else own).append(kernel)
        # A graph's kernels report streams of the driver's choosing.
        if launch and "Graph" not in launch["name"] and kernel["args"]["stream"] != marker["args"]["stream"]:
            is_joined = any(joined > launch["ts"] for joined in joins) and _end(kernel) <= _end(marker)
            unjoined += [] if is_joined else [kernel]
    return Launches(
        own_us=float(sum(kernel["dur"] for kernel in own)),
        pytorch_us=float(sum(kernel["dur"] for kernel in pytorch)),
        pytorch=_names(pytorch),
        unjoined=_names(unjoined),
        sixteen_bit=[name for name in _names(own) if _SIXTEEN_BITS.search(name)],
        bytes_to_host=sum(x["args"].get("bytes", 0) for x in of("gpu_memcpy") if "DtoH" in x["name"]),
    )


def _end(event: Event) -> float:
    return float(event["ts"] + event["dur"])


def _names(kernels: Sequence[Event]) -> list[str]:
    return list(dict.fromkeys(kernel["name"][:200] for kernel in kernels))
