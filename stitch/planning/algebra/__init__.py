"""Identities of the real numbers that leave less to compute."""

from stitch.ir.graph import Graph
from stitch.ir.passes.dead_code import remove_dead_code
from stitch.planning.algebra.sums import sum_before_multiplying
from stitch.planning.machine import Machine


def remove_work(graph: Graph, machine: Machine) -> Graph:
    return remove_dead_code(sum_before_multiplying(graph))
