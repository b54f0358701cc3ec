"""Links objects into a cached shared library."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from pathlib import Path

from stitch.artifact.headers import CUDA_ROOT
from stitch.toolchain import cache
from stitch.toolchain.objects import CompileError, CompilerPool
from stitch.toolchain.recipes import Toolchain

_EXPORTS = CUDA_ROOT / "runtime/exports.map"


def link(
    runner: CompilerPool,
    toolchain: Toolchain,
    objects: Mapping[Path, Path],
    step_imports: Mapping[str, Mapping[str, str]],
) -> Path:
    """Gives the library of `objects`, which are by source. `step_imports` are from `undefined_symbols`."""
    command = [*toolchain.link, "-Xlinker", f"--version-script={_EXPORTS}", *map(str, objects.values())]
    if toolchain.platform == "host":
        # In the shim, `extern __shared__` declares a thread-local array that nothing defines.
        arrays = {
            name for symbols in step_imports.values() for name, kind in symbols.items() if kind == "TLS"
        }
        aliases = sorted(name for name in arrays if not name.startswith("_ZSt"))
        command += [f"-Wl,--defsym={name}=stitch_dynamic_shared" for name in aliases]
    command += toolchain.libraries

    entry = cache.section("libraries") / f"{cache.key_of(_EXPORTS.read_bytes(), *command)}.so"
    if not cache.use(entry):
        with cache.scratch(entry.parent) as scratch:
            try:
                runner.run([*command, "-o", scratch / entry.name], "model", scratch, scratch)
            except CompileError as error:
                raise _blame(error.log, objects, step_imports) from None
            cache.publish(scratch / entry.name, entry)
    return entry


def undefined_symbols(runner: CompilerPool, binary: Path) -> dict[str, str]:
    """What a cached object or library takes from elsewhere: each name with its ELF type."""
    entry = binary.with_suffix(".json")
    if not cache.use(entry):
        with cache.scratch(entry.parent) as scratch:
            table = runner.run(["nm", "--undefined-only", "--format=sysv", binary], "model", scratch, scratch)
            rows = [[cell.strip() for cell in line.split("|")] for line in table.splitlines() if "|" in line]
            (scratch / entry.name).write_text(json.dumps({row[0].partition("@")[0]: row[3] for row in rows}))
            cache.publish(scratch / entry.name, entry)
    symbols: dict[str, str] = json.loads(entry.read_text())
    return symbols


def _blame(
    log: str, objects: Mapping[Path, Path], step_imports: Mapping[str, Mapping[str, str]]
) -> CompileError:
    """Traces a linker's error to a step, where it can."""
    for source, each in objects.items():
        log = log.replace(str(each), source.name)
    if factory := re.search(r"undefined reference to `_Z\d+stitch_make_(\w+)v'", log):
        return CompileError(
            factory[1], f"error: steps/{factory[1]}.cu must end with STITCH_STEP({factory[1]}, ...)"
        )
    named = [match for match in re.findall(r"(\w+)\.cu\b", log) if match in step_imports]
    return CompileError(named[0] if named else "model", log)
