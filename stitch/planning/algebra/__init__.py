"""Identities of the real numbers that leave less to compute."""

from stitch.ir.graph import Graph
from stitch.ir.passes import simplify
from stitch.ir.passes.common_subexpressions import merge_common_subexpressions
from stitch.ir.passes.constants import fold_constants
from stitch.ir.passes.dead_code import remove_dead_code
from stitch.planning.algebra.affine import OneScaleAndShift
from stitch.planning.algebra.compositions import ComposedWeights
from stitch.planning.algebra.extremes import ExtremeFirst
from stitch.planning.algebra.functions import CheaperFunctions
from stitch.planning.algebra.moments import FinerMoments, MomentsOfParts, ScaledSquares
from stitch.planning.algebra.slices import NeededSlices
from stitch.planning.algebra.sums import SumFirst
from stitch.planning.machine import Machine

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


def remove_work(graph: Graph, machine: Machine) -> Graph:
    for identity in IDENTITIES:
        rewritten = identity(graph, machine).apply()
        if rewritten.by_name.keys() != graph.by_name.keys():
            graph = simplify(rewritten, (fold_constants, merge_common_subexpressions, remove_dead_code))
    return graph
