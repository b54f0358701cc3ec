"""Compiles several generated steps as one file, so that their headers are read once.

Steps in a batch share an object and its imports, and one could meddle with another. So a step that anyone
else wrote, or edited, is compiled alone.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from stitch.toolchain import cache
from stitch.toolchain.objects import CompileError, CompilerPool, Unit

# Work is counted in compile times of one small step without its headers, which cost about four.
_TENSOR_CORE_WORK = 4
_LEAST_WORK, _MOST_WORK = 8, 24

_INCLUDE = re.compile(rb"^#include <.*>$", re.MULTILINE)


@dataclass(frozen=True)
class Compiled:
    """A unit's object file. If that is a batch's, `factory` is the name there of the step's factory."""

    path: Path
    factory: str | None = None


def cached(unit: Unit) -> Compiled | None:
    if cache.use(alone := cache.section("objects") / f"{unit.key}.o"):
        return Compiled(alone)
    if cache.use(pointer := alone.with_suffix(".member")):
        name, factory = pointer.read_text().split()
        if cache.use(batch := pointer.with_name(name)):
            return Compiled(batch, factory)
    return None


def divide(units: Iterable[Unit], cores: int) -> list[list[Unit]]:
    """Batches that keep every core busy, the longest first."""
    alone: list[list[Unit]] = []
    kinds: dict[object, list[Unit]] = defaultdict(list)
    for unit in units:
        if unit.is_generated:
            kinds[unit.recipe, *_INCLUDE.findall(unit.text)].append(unit)
        else:
            alone.append([unit])
    share = min(max(sum(map(_work, kinds.values())) // cores, _LEAST_WORK), _MOST_WORK)
    batches = []
    for alike in kinds.values():
        count = min(-(-_work(alike) // share), len(alike))
        batches += [alike[first::count] for first in range(count)]
    return sorted(batches + alone, key=_work, reverse=True)


def compile_batch(runner: CompilerPool, units: Sequence[Unit]) -> dict[str, Compiled | CompileError]:
    """Each unit's object or error, by its key."""
    if len(units) > 1:
        try:
            return dict(_compile_together(runner, units))
        except CompileError:
            pass  # Alone, the step at fault is named and the others are spared.
    results: dict[str, Compiled | CompileError] = {}
    for unit in units:
        try:
            results[unit.key] = Compiled(runner.compile(unit))
        except CompileError as error:
            results[unit.key] = error
    return results


def _work(units: Sequence[Unit]) -> int:
    return sum(_TENSOR_CORE_WORK if any(x.parent.name == "ptx" for x in u.files) else 1 for u in units)


def _compile_together(runner: CompilerPool, units: Sequence[Unit]) -> dict[str, Compiled]:
    """A unity build: the shared includes, then each step in a namespace. A `.member` file points to it."""
    batch_key = cache.key_of(*(unit.key for unit in units))
    factories = [f"stitch_step_{batch_key}_{position}" for position in range(len(units))]
    parts = _INCLUDE.findall(units[0].text)
    for position, (unit, factory) in enumerate(zip(units, factories, strict=True)):
        definition = f'extern "C" stitch::Step* {factory}() {{ return new Type(); }}'
        opening = f"#undef STITCH_STEP\n#define STITCH_STEP(source, Type) {definition}\n"
        opening += f'namespace step_{position} {{\n#line 1 "./{unit.source.relative_to(unit.root)}"'
        parts += [opening.encode(), _INCLUDE.sub(b"", unit.text), b"}\n"]
    with cache.scratch(cache.section("objects")) as scratch:
        (source := scratch / "steps.cu").write_bytes(b"\n".join(parts))
        path = runner.compile(Unit.of(source, scratch, units[0].recipe))
        # After an edit of a header, the keys no longer describe this object.
        if units[0].is_current():
            for unit, factory in zip(units, factories, strict=True):
                (pointer := scratch / f"{unit.key}.member").write_text(f"{path.name} {factory}")
                cache.publish(pointer, path.with_name(pointer.name))
    return {unit.key: Compiled(path, factory) for unit, factory in zip(units, factories, strict=True)}
