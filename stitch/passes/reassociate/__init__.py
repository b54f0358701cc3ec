"""Identities of the real numbers that leave less to compute."""

from stitch.ir.graph import Graph
from stitch.passes import simplify
from stitch.passes.canonical.constant_fold import fold_constants
from stitch.passes.canonical.cse import merge_common_subexpressions
from stitch.passes.canonical.dce import remove_dead_code
from stitch.passes.reassociate.compositions import ComposedWeights
from stitch.passes.reassociate.extremes import ExtremeFirst
from stitch.passes.reassociate.fold_affine import OneScaleAndShift
from stitch.passes.reassociate.functions import CheaperFunctions
from stitch.passes.reassociate.moments import FinerMoments, MomentsOfParts, ScaledSquares
from stitch.passes.reassociate.slice_pushdown import NeededSlices
from stitch.passes.reassociate.sums import SumFirst
from stitch.target.spec import Target

IDENTITIES = (
    NeededSlices,
    SumFirst,
    FinerMoments,
    MomentsOfParts,
    ScaledSquares,
    ExtremeFirst,
    ComposedWeights,
    OneScaleAndShift,
    CheaperFunctions,
)


def remove_work(graph: Graph, target: Target) -> Graph:
    for identity in IDENTITIES:
        rewritten = identity(graph, target).apply()
        if rewritten.by_name.keys() != graph.by_name.keys():
            graph = simplify(rewritten, (fold_constants, merge_common_subexpressions, remove_dead_code))
    return graph
