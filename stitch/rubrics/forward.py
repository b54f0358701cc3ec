"""The short form of a ModelNew: a reply is the body of `forward`, and may call PyTorch or its own kernel."""

import textwrap
from pathlib import Path

import jinja2
import torch

from stitch.codegen.formula import Formula
from stitch.ir.graph import Graph
from stitch.ir.types import DType
from stitch.toolchain.find import find_cuda_libraries, find_cxx, find_nvcc
from stitch.verify.structure import computed_nodes

# What the frame's `kernel` can spell.
FUNCTIONS = frozenset({
    "add", "sub", "mul", "div", "abs", "exp", "log", "log1p", "sqrt", "tanh", "erf", "sin", "cos", "pow",
    "sigmoid", "silu", "gelu", "relu", "maximum", "minimum",
})  # fmt: skip


def model_formula(graph: Graph) -> Formula | None:
    """The model as a formula. None unless it is one pointwise function of all its float32 inputs."""
    if len(graph.results) != 1 or graph.mutations or any(x.dtype != DType.FLOAT32 for x in graph.nodes):
        return None
    formula = Formula.of(graph, computed_nodes(graph), graph.outputs[0])
    if formula is None or list(formula.operands) != graph.inputs:
        return None
    return formula if all(getattr(x.op, "function", "") in FUNCTIONS for x in formula.operations) else None


def own_body(formula: Formula) -> str:
    """The reply that computes the formula in a kernel of its own."""
    return f'return kernel("{formula.spelled("c++", inline=True)[1]}", {", ".join(formula.parameters)})'


def fallback_body(formula: Formula) -> str:
    """The reply that leaves the formula to PyTorch."""
    return f"return {formula.spelled('pytorch', inline=True)[1]}"


def module_around(formula: Formula, body: str, device: torch.device) -> str:
    """The source of a whole ModelNew whose `forward` has this body."""
    template = jinja2.Template(Path(__file__).with_suffix(".py.j2").read_text(encoding="utf-8"))
    return template.render(
        compiler=_compiler(device),
        parameters=", ".join(formula.parameters),
        body=textwrap.indent(body, " " * 8),
    )


def _compiler(device: torch.device) -> list[str]:
    """The command with which that module compiles a kernel into a shared library."""
    if device.type != "cuda":
        return [str(find_cxx().path), "-O1", "-shared", "-fPIC"]
    cuda, (major, minor) = find_cuda_libraries(), torch.cuda.get_device_capability(device)
    command = [
        str(find_nvcc().path),
        f"-arch=sm_{major}{minor}",
        "-shared",
        "-Xcompiler=-fPIC",
        "-cudart=none",
    ]
    return [*command, *(f"-I{folder}" for folder in cuda.include_dirs), "-Xlinker", str(cuda.cudart)]
