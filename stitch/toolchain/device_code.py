"""Joins a step's device code, which nvcc compiled alone, to its host code, which g++ compiles."""

import re
from pathlib import Path

UNNAMED_NAMESPACE = "_GLOBAL__N_"

_ENTRY = re.compile(r"^(?:\.\w+ )*\.entry (\w+)\(", re.MULTILINE)
_UNNAMED = re.compile(rf"(\d+){UNNAMED_NAMESPACE}")


def registration(fat_binary: Path, ptx: str) -> str:
    """C++ that embeds `fat_binary` and registers its kernels, for a file that has `runtime/host_pass.h`."""
    kernels = {name: host_name(name) for name in _ENTRY.findall(ptx)}
    if not kernels:
        return ""
    # The sections are nvcc's, where cuobjdump and the profilers look. The assembler finds the file by -I.
    assembly = [
        '.pushsection .nv_fatbin, \\"a\\"',
        ".balign 8",
        f'stitch_fat_binary: .incbin \\"{fat_binary.name}\\"',
        ".section .rodata",
        *(f"stitch_kernel_{at}: {name}: .byte 0" for at, name in enumerate(kernels.values())),
        ".popsection",
    ]
    symbols = ["stitch_fat_binary", *(f"stitch_kernel_{at}" for at in range(len(kernels)))]
    table = ", ".join(f'{{stitch_kernel_{at}, "{name}"}}' for at, name in enumerate(kernels))
    return "\n".join(
        [
            *(f'__asm__("{line}");' for line in assembly),
            *(f'extern "C" const char {symbol}[];' for symbol in symbols),
            "namespace stitch::host_pass {",
            '[[gnu::section(".nvFatBinSegment"), gnu::aligned(8)]]',
            "static const FatBinary binary{.image = stitch_fat_binary};",
            f"static const Registration registration(&binary, {{{table}}});",
            "}\n",
        ]
    )


def host_name(name: str) -> str:
    """A kernel's mangled name as g++ spells it. nvcc puts a hash of the file in an unnamed namespace's."""
    match = _UNNAMED.search(name)
    if match is None:
        return name
    # A name is preceded by its length, and that may follow a name that ends in a digit. A hash is 8 digits.
    digits = match[1]
    for at in reversed(range(len(digits))):
        end = match.end(1) + int(digits[at:])
        if re.fullmatch(rf"{UNNAMED_NAMESPACE}_\w+_cu_[0-9a-f]{{8}}(_\d+)?", name[match.end(1) : end]):
            return f"{name[: match.start() + at]}12{UNNAMED_NAMESPACE}1{host_name(name[end:])}"
    return name
