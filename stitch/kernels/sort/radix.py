"""The sort and the top-k of long lines, such as a vocabulary's logits."""

import math

from stitch.codegen.cpp import boolean, power_of_two
from stitch.codegen.step_struct import Body
from stitch.ir.symbolic.expr import Size, ceil_div
from stitch.ir.types import DType
from stitch.kernels.kernel import Kernel, KernelCandidate, Priority, register
from stitch.kernels.lines import LineAccess, line_count, line_length
from stitch.kernels.sort.sort import SHORT_LINE, SortProblem, slot_of

# A select keeps at most a quarter of its tile, so that each one gains.
_SELECT_TILE, _MOST_SELECTED = 8192, 2048
# Threads, and items for each, by the size of their tile.
_TILES = {256: (64, 4), 512: (128, 4), 1024: (256, 4), 2048: (256, 8), 4096: (256, 16), 8192: (512, 16)}
# Positions have 32 bits, and a search adds two.
_LONGEST_LINE = 2**30


@register
class RadixSort(Kernel[SortProblem]):
    """Blocks sort tiles of `tile` elements with CUB, and then runs are merged, `merged` items a thread."""

    name: str = "radix_sort"
    tile: int
    merged: int = 8

    problem_type = SortProblem
    header = "sort/radix.cuh"
    member_names = ("lines", "length", "count", "room", "read", "slot")

    @classmethod
    def supports(cls, problem: SortProblem) -> bool:
        return super().supports(problem) and problem.highest(line_length(problem)) <= _LONGEST_LINE

    @classmethod
    def candidates(cls, problem: SortProblem) -> list[KernelCandidate]:
        if problem.is_whole and problem.highest(line_length(problem)) <= SHORT_LINE:
            return []
        lines, length, count = problem.at_example((line_count(problem), line_length(problem), problem.count))
        # CUB's shared memory is static.
        largest = 4096 if _key_bits(problem) == 64 else 8192
        if _selects(problem):
            kept = min(math.ceil(length / _SELECT_TILE) * count, _MOST_SELECTED)
            found = [cls(tile=max(power_of_two(max(kept, problem.highest(problem.count))), min(_TILES)))]
        elif length <= largest:
            found = [cls(tile=max(power_of_two(length), min(_TILES)))]
        else:
            # Until the tiles fill the GPU, the time of one counts, and after that the number of merges.
            found = [cls(tile=2048, merged=4), cls(tile=4096, merged=4)]
            if lines * length > 4096 * problem.target.sm_count:
                found = [cls(tile=largest), cls(tile=4096)]
        return [KernelCandidate(x, "latency", f"tiles of {x.tile}", Priority.FIRST) for x in found]

    def reason(self, problem: SortProblem) -> str:
        return "a radix select, and a sort of what it keeps" if _selects(problem) else "a radix sort of tiles"

    def workspace(self, problem: SortProblem) -> Size:
        return self._room(problem) * (24 if _key_bits(problem) == 64 else 16)

    def emit(self, problem: SortProblem, body: Body) -> str:
        access, bits = LineAccess(problem, body), _key_bits(problem)
        members = [
            f"using Key = uint{max(bits, 32)}_t;",
            f"static constexpr int kBits = {bits};",
            f"static constexpr bool kDescending = {boolean(problem.op.descending)};",
            f"STITCH_INLINE int count() const {{ return {body.size(problem.count)}; }}",
            f"STITCH_INLINE int64_t room() const {{ return {body.size(self._room(problem))}; }}",
            *access.members("lines"),
            slot_of(problem, access.accessors, access.index),
        ]
        (block, items), selects = _TILES[self.tile], boolean(_selects(problem))
        return body.source(
            [self.header], members, f"RadixSortStep<Body, {block}, {items}, {self.merged}, {selects}>"
        )

    def _room(self, problem: SortProblem) -> Size:
        """The most items that one kernel hands to the next."""
        length = line_length(problem)
        if problem.highest(length) <= self.tile:
            return 0
        kept = ceil_div(length, _SELECT_TILE) * problem.highest(problem.count)
        return line_count(problem) * (kept if _selects(problem) else length)


def _selects(problem: SortProblem) -> bool:
    return not problem.is_whole and problem.highest(problem.count) <= _MOST_SELECTED


def _key_bits(problem: SortProblem) -> int:
    """Whole bytes. A float16 or an FP8 is read as a float32, with more bits of exponent."""
    dtype = problem.operands[0].dtype
    return 8 * (dtype.itemsize + (dtype == DType.FLOAT16 or dtype.is_fp8))
