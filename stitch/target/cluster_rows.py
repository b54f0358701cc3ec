"""The ways in which a cluster of blocks can hold the long rows of a reduction, and when that pays.

The kernel asks here, and so does the pass that would otherwise split such a reduction in two. The constants
are fitted to group norms, batch statistics and softmaxes of up to 270 MB on an H100.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from stitch.target.spec import Target

_SIDE_BY_SIDE, _BLOCKS, _PORTABLE_CLUSTERS = (1, 2, 4, 8, 16), (128, 256, 512), (2, 4, 8)
# A smaller GPU may have no GPC that takes a cluster of 16.
_LARGE_CLUSTER, _SMS_FOR_LARGE_CLUSTERS = 16, 120
_WARP_SIZE, _SECTOR_BYTES, _LINE_BYTES = 32, 32, 128
# A thread unrolls this many iterations, and holds this many elements beside its other registers.
_MOST_ITERATIONS, _MOST_HELD, _OTHER_REGISTERS = 16, 64, 32
# Rows are long from this many columns on, if they are read once and if again: where they lie side by side,
# where their runs are short, and otherwise.
_LONG_ACROSS, _LONG_IN_RUNS, _LONG_ALONG = (1024, 384), (8192, 2048), (16385, 16385)
# With more for each SM there are several waves, which keep up with two passes only if they read whole lines.
_ON_CHIP_BYTES_PER_SM = 96 * 1024
# A split norm's three launches. It then goes through its data at one rate in L2, and at another beyond.
_SPLIT_SECONDS, _SPLIT_IN_L2, _SPLIT_BEYOND_L2, _L2_BYTES = 7.3e-6, 1.7e12, 0.98e12, 20e6
# A launch, a wave's wait for each element that a thread holds, and an SM's time for a thread's unit of work.
_START_SECONDS, _HELD_SECONDS, _WORK_SECONDS = 1.8e-6, 2.4e-8, 5.7e-11
# In those units, of which an element takes one: a part of a line, an iteration, and a total.
_LINE_WORK, _ITERATION_WORK, _TOTAL_WORK = 22, 4.4, 21
# A block of this many threads waits twice as long as a small one.
_SLOW_BLOCK = 130


@dataclass(frozen=True)
class LongRows:
    """A reduction of `rows` by `cols`. `run` columns lie side by side, or if `across`, that many rows.

    It `rereads` them if it goes over each row more than once, as a norm and a softmax do.
    """

    rows: int
    cols: int
    run: int
    across: bool
    itemsize: int
    rereads: bool

    @property
    def nbytes(self) -> int:
        return self.rows * self.cols * self.itemsize

    @property
    def is_long(self) -> bool:
        """Whether one block for each row would leave SMs idle, or parts of sectors unused."""
        has_short_runs = self.run * self.itemsize < 2 * _SECTOR_BYTES
        lengths = _LONG_ACROSS if self.across else _LONG_IN_RUNS if has_short_runs else _LONG_ALONG
        return self.cols >= lengths[self.rereads]

    def suits_a_cluster(self, target: Target) -> bool:
        if not self.across:
            reads_lines = self.run * self.itemsize >= _LINE_BYTES
        else:
            ranked = rank_cluster_mappings(self, target)
            reads_lines = bool(ranked) and ranked[0].run_bytes(self) >= _LINE_BYTES
        return fits_on_chip(self.nbytes, target) or (self.rereads and reads_lines)


class ClusterMapping(NamedTuple):
    """A `cluster` of blocks takes `rows_per_block` rows, or vectors of rows where those lie side by side."""

    vector_width: int
    rows_per_block: int
    block_size: int
    cluster: int

    @property
    def threads_per_row(self) -> int:
        return self.block_size // self.rows_per_block * self.cluster

    def rows_per_thread(self, sizes: LongRows) -> int:
        return self.vector_width if sizes.across else 1

    def iterations(self, sizes: LongRows) -> int:
        return math.ceil(sizes.cols * self.rows_per_thread(sizes) / self.vector_width / self.threads_per_row)

    def blocks(self, sizes: LongRows) -> int:
        return math.ceil(sizes.rows / self.rows_per_thread(sizes) / self.rows_per_block) * self.cluster

    def run_bytes(self, sizes: LongRows) -> int:
        """Those that a block reads side by side."""
        return (self.vector_width if sizes.across else sizes.run) * sizes.itemsize * self.rows_per_block

    def resident(self, sizes: LongRows, target: Target) -> int:
        """How many blocks share an SM. A thread has a mean, a gain and a bias for each of its rows."""
        held = min(self.iterations(sizes) * self.vector_width, _MOST_HELD)
        registers = held + _OTHER_REGISTERS + 3 * self.rows_per_thread(sizes)
        return max(1, target.limits.registers // (self.block_size * registers))

    def seconds(self, sizes: LongRows, target: Target) -> float:
        """The estimate for a norm: the waves' latency overlaps with the SM's work, and with DRAM's."""
        each_sm = math.ceil(self.blocks(sizes) / target.sm_count)
        iterations, width = self.iterations(sizes), self.vector_width
        element = 1 + _LINE_WORK * sizes.itemsize / min(self.run_bytes(sizes), _LINE_BYTES)
        work = iterations * (width * element + _ITERATION_WORK) + _TOTAL_WORK * self.rows_per_thread(sizes)
        waves = max(1, each_sm / self.resident(sizes, target))
        waiting = waves * iterations * width * _HELD_SECONDS * (1 + self.block_size / _SLOW_BLOCK)
        dram = 2 * sizes.nbytes / target.bandwidth if sizes.nbytes > _L2_BYTES else 0
        return _START_SECONDS + math.hypot(each_sm * self.block_size * work * _WORK_SECONDS, waiting, dram)


def fits_on_chip(nbytes: int, target: Target) -> bool:
    """Whether clusters hold so much at once."""
    return target.has("clusters") and nbytes <= _ON_CHIP_BYTES_PER_SM * target.sm_count


@cache
def rank_cluster_mappings(sizes: LongRows, target: Target) -> list[ClusterMapping]:
    """The fastest first. There are none for short rows, or for a target without clusters."""
    if not (target.has("clusters") and sizes.is_long and sizes.rows):
        return []
    return sorted(cluster_mappings(sizes, target), key=lambda mapping: mapping.seconds(sizes, target))


def beats_a_split(sizes: LongRows, target: Target) -> bool:
    ranked = rank_cluster_mappings(sizes, target) if sizes.suits_a_cluster(target) else []
    split = _SPLIT_SECONDS + sizes.nbytes / (_SPLIT_IN_L2 if sizes.nbytes <= _L2_BYTES else _SPLIT_BEYOND_L2)
    return bool(ranked) and ranked[0].seconds(sizes, target) < split


def cluster_mappings(sizes: LongRows, target: Target) -> Iterator[ClusterMapping]:
    """Those in which a warp fills its sectors, and the rows stay in registers."""
    widest = math.gcd(sizes.run, min(8, 16 // sizes.itemsize))
    # Each of a vector's rows has its own totals, so wide ones take long to exchange.
    width = min(widest, 4) if sizes.across else math.gcd(widest, sizes.cols)
    large = (_LARGE_CLUSTER,) if target.sm_count >= _SMS_FOR_LARGE_CLUSTERS else ()
    for settings in itertools.product(_SIDE_BY_SIDE, _BLOCKS, (*_PORTABLE_CLUSTERS, *large)):
        mapping = ClusterMapping(width, *settings)
        run = mapping.run_bytes(sizes)
        is_coalesced = run >= _SECTOR_BYTES and (run <= 2 * _LINE_BYTES or mapping.rows_per_block == 1)
        is_held = mapping.iterations(sizes) <= min(_MOST_ITERATIONS, _MOST_HELD // width)
        has_senders = mapping.block_size // mapping.rows_per_block >= mapping.cluster
        if is_coalesced and is_held and has_senders and mapping.threads_per_row > _WARP_SIZE:
            yield mapping
