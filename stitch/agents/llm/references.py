"""What a prompt quotes for a step: the declarations of the headers that fit it, and one worked example."""

import re
from collections.abc import Iterable
from pathlib import Path

from stitch.artifact.headers import TWINS, HeaderSet, included_names
from stitch.ir import ops
from stitch.ir.graph import Graph, Node

_EXAMPLES = Path(__file__).parent / "examples"
_BASIC_HEADERS = ("step.cuh", "vec.cuh", "reduce.cuh")
_TENSOR_CORE_HEADERS = ("mma_sync.cuh",)
_WGMMA_HEADERS = ("wgmma.cuh", "mbarrier.cuh")
_COMMENT_OR_STRING = re.compile(r'//[^\n]*|"(?:\\.|[^"\\\n])*"')
# What stands before the brace that opens a function's body, or a namespace that is not for users.
_OPENS_A_BODY = re.compile(r"(\)(\s*(const|override|noexcept))*|\bnamespace detail)\s*$")


def header_outlines(
    graph: Graph, nodes: Iterable[Node], sources: Iterable[str], headers: HeaderSet, with_wgmma: bool
) -> dict[str, str]:
    """By heading: the headers that all steps use, those for tensor cores, and what `sources` include."""
    multiplies = any(
        isinstance(x.op, ops.Contraction) and graph.precision.allows_tensor_cores(type(x.op), x.dtype)
        for x in nodes
    )
    tensor_cores = (*_TENSOR_CORE_HEADERS, *(_WGMMA_HEADERS if with_wgmma else ()))
    files = (*_BASIC_HEADERS, *(tensor_cores if multiplies else ()))
    names = [name for file in files for name in headers if name.endswith(f"/{file}")]
    names += [name for source in sources for name in included_names(source)]
    outlines = {}
    for name in (name for name in names if name in headers and name.startswith("stitch/")):
        text = headers[name].decode(errors="replace")
        needs_gpu = (
            "asm volatile" in text and f"{TWINS}/{name}" not in headers and "__CUDA_ARCH__" not in text
        )
        outlines[f"<{name}>{' (GPU only)' if needs_gpu else ''}"] = outline(text)
    return outlines


def outline(header: str) -> str:
    """`header` with its comments and signatures as they are, and without the bodies of its functions."""
    code = _COMMENT_OR_STRING.sub(lambda match: " " * len(match[0]), header)
    kept, start, depth = [], 0, 0
    for brace in re.finditer(r"[{}]", code):
        at = brace.start()
        if depth:
            depth += 1 if brace[0] == "{" else -1
            start = at + 1
        elif brace[0] == "{" and _OPENS_A_BODY.search(code, max(at - 40, 0), at):
            line = code[code.rfind("\n", 0, at) + 1 : code.find("\n", at)]
            # A macro's body is what it declares, and a body of one line says more than it costs.
            if not line.rstrip().endswith(("\\", "}")):
                kept.append(f"{header[start:at]}{{ ... }}")
                depth = 1
    text = "".join([*kept, header[start:]])
    return re.sub(
        r"\n{2,}", "\n", re.sub(r"^#(pragma once|include <[^/\n]*>)$", "", text, flags=re.M)
    ).strip()


def worked_example(graph: Graph, nodes: Iterable[Node]) -> str:
    """A whole file for a step of the same family as that of `nodes`."""
    found = {_family(graph, node) for node in nodes}
    if {"matmul", "softmax"} <= found:
        found.add("attention")
    family = next((name for name in ("attention", "window", "matmul") if name in found), "rows")
    return (_EXAMPLES / f"{family}.cu").read_text("utf-8").strip()


def _family(graph: Graph, node: Node) -> str:
    match node.op:
        case ops.AttentionLike(softmax=True):
            return "attention"
        case ops.ConvolutionLike():
            return "window"
        case ops.View(fill=fill) if fill is not None and len(node.shape) > len(graph[node.inputs[0]].shape):
            return "window"
        case ops.Reduce(function="max"):
            return "softmax"
    return "matmul" if isinstance(node.op, ops.Contraction) else "rows"
