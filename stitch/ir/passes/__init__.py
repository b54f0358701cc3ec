"""Rewrites that keep a graph's meaning and its sources. Each pass is a pure function from graph to graph."""

import os
import sys
from collections.abc import Callable, Sequence

from stitch.ir.graph import Graph
from stitch.ir.passes.attention import recognise_attention
from stitch.ir.passes.causal_masks import recover_causal_masks
from stitch.ir.passes.common_subexpressions import merge_common_subexpressions
from stitch.ir.passes.constants import fold_constants
from stitch.ir.passes.dead_code import remove_dead_code
from stitch.ir.passes.grouped_heads import recover_grouped_heads
from stitch.ir.passes.recurrences import recognise_recurrences
from stitch.ir.validate import validate

Pass = Callable[[Graph], Graph]

PASSES: tuple[Pass, ...] = (
    fold_constants,
    merge_common_subexpressions,
    remove_dead_code,  # Attention is recognised only where nothing else reads its scores.
    recognise_recurrences,
    recognise_attention,
    recover_grouped_heads,
    recover_causal_masks,
    merge_common_subexpressions,
    remove_dead_code,
)


def simplify(graph: Graph, passes: Sequence[Pass] = PASSES) -> Graph:
    """With STITCH_DEBUG=1, prints and validates the graph after each pass."""
    debug = os.environ.get("STITCH_DEBUG", "0") not in ("", "0")
    for apply in passes:
        graph = apply(graph)
        if debug:
            print(f"--- after {apply.__name__}\n{graph}", file=sys.stderr)
            validate(graph)
    return graph
