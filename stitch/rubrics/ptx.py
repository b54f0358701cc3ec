"""Compiles a step's device code, and reads its PTX."""

import re
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from stitch.artifact.headers import header_root
from stitch.rubrics.evidence import KernelEvidence
from stitch.toolchain import cache
from stitch.toolchain.objects import CompilerPool, Unit, ptx_entry
from stitch.toolchain.recipes import toolchain_for

_FUNCTION = re.compile(
    r"^[^\n;]*\.(?:entry|func)\s+(?:\([^)]*\)\s*)?([\w$]+)[^{;]*\{\n(.*?)^\}$", re.S | re.M
)
_STATEMENT = re.compile(r"^[ \t{]*(?:([\w$]+):|(?:@!?%?\w+\s+)?([a-z][\w.:]*)\s*([\w$]*))")
_FREE = ("mov.", "ld.param", "cvta.", "ret")
# Divisions and roots that round correctly become a sequence, and these units run at a fraction of the rate.
_WEIGHTS = ((r"(div|rcp|sqrt)\.r[nzmp]\.", 8), (r".*\.(approx|f64)\b", 4))


def compile_kernels(file: Path, arch: str, src: Path | None = None) -> list[KernelEvidence]:
    """The device functions of a source file, compiled with the headers that `src` carries, if any.

    It goes through ptxas, so what passes here is valid for the GPU. Raises CompileError.
    """
    recipe = toolchain_for(arch, "gpu", sanitize=False).device
    unit = Unit.of(file, file.parent, recipe.with_headers(header_root(file, src)) if src else recipe)
    entry = ptx_entry(unit)
    if not cache.use(entry):
        with cache.scratch(entry.parent) as scratch:
            command = [*unit.recipe.command, "-cubin", "--keep", f"--keep-dir={scratch}", f"./{file.name}"]
            CompilerPool().run([*command, "-o", scratch / "step.cubin"], file.stem, file.parent, scratch)
            cache.publish(next(scratch.glob("*.ptx")), entry)
    return read_kernels(entry.read_text(errors="replace"))


def read_kernels(ptx: str) -> list[KernelEvidence]:
    """The functions in PTX text, each with its count of instructions."""
    text = re.sub(r"//[^\n]*|/\*.*?\*/", "", ptx, flags=re.S)
    return [_kernel(name, body) for name, body in _FUNCTION.findall(text)]


def _kernel(name: str, body: str) -> KernelEvidence:
    instructions: list[str] = []
    labels: dict[str, int] = {}
    multiplies_in_a_loop = False
    for statement in filter(None, map(_STATEMENT.match, re.split(r"[\n;]", body))):
        label, instruction, operand = statement.groups()
        if label:
            labels[label] = len(instructions)
            continue
        instructions.append(instruction)
        if instruction.startswith("bra") and operand in labels:
            loop = instructions[labels[operand] :]
            multiplies_in_a_loop |= any(re.match(r"(fma|mul)\..*f(16|32|64)", x) for x in loop)
    return KernelEvidence(
        name=name, instructions=Counter(instructions), multiplies_in_a_loop=multiplies_in_a_loop
    )


def working_instructions(kernels: Iterable[KernelEvidence]) -> Counter[str]:
    """The kernels' instructions, less the moves and parameter loads that only name a value."""
    total = sum((Counter(kernel.instructions) for kernel in kernels), Counter[str]())
    return Counter({name: count for name, count in total.items() if not name.startswith(_FREE)})


def cost(kernels: Iterable[KernelEvidence]) -> float:
    """A weighted count of instructions. It compares code only where the launch and the loops are the same."""
    return float(
        sum(
            count * next((weight for pattern, weight in _WEIGHTS if re.match(pattern, name)), 1)
            for name, count in working_instructions(kernels).items()
        )
    )
