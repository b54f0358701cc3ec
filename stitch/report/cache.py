"""A report on the cache: a check for each section, and one for the whole."""

from collections import defaultdict

from stitch.report import wording
from stitch.report.model import Report
from stitch.toolchain import cache
from stitch.verify.results import Check


def cache_report(clear: bool) -> Report:
    notes = [f"Removed {wording.size(cache.clear())}."] if clear else []
    if clear and (left := cache.foreign_paths()):
        notes.append(
            f"Left {wording.count(len(left), 'item')} that stitch has no record of writing, or that changed "
            f"since, such as {left[0]}."
        )
    sections: dict[str, list[int]] = defaultdict(list)
    for entry in cache.entries():
        sections[entry.section].append(entry.nbytes)
    sections.pop("stamps", None)
    checks = [
        Check(
            id=name,
            status="pass",
            reason=f"{wording.size(sum(sizes))} in {wording.count(len(sizes), 'item')}",
        )
        for name, sizes in sorted(sections.items())
    ]
    return Report(
        verdict="pass", checks=[*checks, Check(id="total", status="pass", reason=usage())], notes=notes
    )


def usage() -> str:
    used = sum(entry.nbytes for entry in cache.entries())
    return f"{wording.size(used)} of {wording.size(cache.limit_bytes())}, at {cache.cache_root()}"
