"""The pass manager: runs the pipeline, leaves out disabled passes, and validates and dumps the graph."""

import os
import sys
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from stitch.errors import UsageError
from stitch.ir.graph import Graph
from stitch.ir.validate import validate
from stitch.passes.canonical.constant_fold import fold_constants
from stitch.passes.canonical.cse import merge_common_subexpressions
from stitch.passes.canonical.dce import remove_dead_code
from stitch.passes.context import PassContext
from stitch.passes.pipeline import BY_NAME, PASSES, Pass
from stitch.suggestions import suggestion

_PORTABLE_STAGES = ("canonical", "recognize")


@dataclass(frozen=True)
class PassResults:
    """`graph` is the last pass's, and `simplified` the last that is the same for every target.

    `applied` names the optional passes that changed the graph.
    """

    graph: Graph
    simplified: Graph
    applied: tuple[str, ...]


def run_passes(
    graph: Graph,
    context: PassContext | None,
    disabled: Collection[str] = (),
    dump_after: Collection[str] = (),
    passes: Sequence[Pass] = PASSES,
) -> PassResults:
    """Runs `passes` in order. Dumps go to stderr, and STITCH_DEBUG=1 dumps after every pass."""
    check_pass_names(disabled, dump_after)
    dumps_all = os.environ.get("STITCH_DEBUG", "0") not in ("", "0")
    simplified, applied = graph, []
    for each in passes:
        outcome = "disabled"
        if each.name not in disabled:
            before, graph = graph, _run(each, graph, context)
            outcome = "unchanged" if graph is before else "changed"
        if outcome == "changed" and each.optional:
            applied.append(each.name)
        if each.stage in _PORTABLE_STAGES:
            simplified = graph
        if dumps_all or each.name in dump_after:
            print(f"--- after {each.name} ({outcome})\n{graph}", file=sys.stderr)
    return PassResults(graph, simplified, tuple(applied))


def simplify(graph: Graph) -> Graph:
    """The graph after the passes that need no target."""
    return run_passes(graph, None, passes=[each for each in PASSES if each.stage in _PORTABLE_STAGES]).graph


def check_pass_names(disabled: Collection[str], dumped: Collection[str] = ()) -> None:
    for name in (*disabled, *dumped):
        if name not in BY_NAME:
            raise UsageError(f"There is no pass {name}.", suggestion(name, list(BY_NAME), "The passes are"))
    for name in disabled:
        if not BY_NAME[name].optional:
            raise UsageError(
                f"The pass {name} cannot be disabled, since later stages need its result.",
                "`stitch plan --list-passes` shows which are optional.",
            )


def _run(each: Pass, graph: Graph, context: PassContext | None) -> Graph:
    """The valid graph that `each` gives, without dead code. It is `graph` itself if nothing changed."""
    result = remove_dead_code(each.apply(graph, context))
    if result == graph:
        return graph
    if each.stage == "reassociate":
        result = remove_dead_code(merge_common_subexpressions(fold_constants(result)))
    validate(result, f" after the pass {each.name}")
    return result
