"""Rewrites that keep a graph's meaning and its sources. Each pass is a pure function from graph to graph."""

import os
import sys
from collections.abc import Callable, Sequence

from stitch.ir.graph import Graph
from stitch.ir.validate import validate
from stitch.passes.canonical.constant_fold import fold_constants
from stitch.passes.canonical.cse import merge_common_subexpressions
from stitch.passes.canonical.dce import remove_dead_code
from stitch.passes.recognize.attention import recognise_attention
from stitch.passes.recognize.causal_mask import recover_causal_masks
from stitch.passes.recognize.gqa import recover_grouped_heads
from stitch.passes.recognize.rnn import recognise_recurrences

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
