"""Holds the shared memory that the tiled convolutions are planned with to their C++ structs."""

import itertools
import subprocess
from dataclasses import replace

from stitch.ir import ops
from stitch.kernels.conv import depthwise_tiles, grouped
from stitch.kernels.conv.halo import HaloSizes
from stitch.schedule.fusion import direct_convolution as direct
from stitch.target.spec import Target
from stitch.toolchain.recipes import toolchain_for

TARGET = Target(arch="sm_80")
ELEMENTS = {2: "bf16", 4: "float"}
PRELUDE = """
#include <stitch/conv/depthwise.cuh>
#include <stitch/conv/direct.cuh>
#include <stitch/conv/grouped.cuh>
using namespace stitch;
template <class T, int kGroup, int kTaps, int kStride>
struct Plain {
  using Index = int;
  using Element = T;
  using Window = Convolution<kGroup, WindowDim<kTaps, kStride, 1, 0>, WindowDim<kTaps, kStride, 1, 0>>;
  static constexpr int kChannels = 96, kGroupFilters = kGroup, kOutputMultiple[] = {1, 1};
};
template <class T, int kGroup, int kTaps, int kStride, int kRowPitch>
struct Pooled : Plain<T, kGroup, kTaps, kStride> {
  using Pool = Convolution<1, WindowDim<2, 2, 1, 0>, WindowDim<2, 2, 1, 0>>;
  static constexpr int kFilters = 64, kGroups = 1, kResultCols = 0, kInputVector = 1, kPitch = kRowPitch;
};
template <class Body>
struct Squeezed : Body { void finish_sum(int, int, float) const; };
"""


def sizes_of(group, taps, stride, itemsize, has_squeeze=False):
    return HaloSizes(
        8, (29, 30), 96, 96, 96 // group, (taps,) * 2, (stride,) * 2, (1, 1), itemsize, 0, has_squeeze
    )


def blocks():
    for taps, stride, (itemsize, element) in itertools.product((3, 7), (1, 2), ELEMENTS.items()):
        sizes, body = (
            sizes_of(1, taps, stride, itemsize, stride == 2),
            f"Plain<{element}, 1, {taps}, {stride}>",
        )
        body = f"Squeezed<{body}>" if sizes.has_squeeze else body
        for tile in depthwise_tiles.rank_depthwise_tiles(sizes, TARGET):
            settings = ", ".join(map(str, (tile.channels, tile.held, *tile.patch, *tile.patches)))
            yield f"DepthwiseBlock<{body}, {settings}>", depthwise_tiles.block_bytes(sizes, tile)
        sizes = sizes_of(8, taps, stride, itemsize)
        for tile in grouped.rank_tiles(sizes, TARGET):
            settings = ", ".join(map(str, (*tile.outputs, *tile[1:])))
            yield (
                f"HaloPipeline<GroupedBlock<Plain<{element}, 8, {taps}, {stride}>, {settings}>, 1>",
                grouped.block_bytes(sizes, tile),
            )


def direct_checks():
    """Python pads each word's plane to the full."""
    for channels, taps, stride, itemsize, (tile_n, *tile) in itertools.product(
        (1, 3, 8), (3, 7), (1, 2), ELEMENTS, ((16, 1, 1), (64, 3, 16))
    ):
        op = ops.Convolution((stride,) * 2, (0, 0), (1, 1))
        problem = direct.plain_problem(op, (64, channels, taps, taps), (1, 32, 32), itemsize)
        nbytes = direct.block_bytes(replace(problem, pool=((1, 1, 0), *[(2, 2, 0)] * 2)), (1, *tile), tile_n)
        pitch = tile_n + direct.ROW_PADDING_BYTES // itemsize
        body = f"Pooled<{ELEMENTS[itemsize]}, {channels}, {taps}, {stride}, {pitch}>"
        size = f"sizeof(DirectTile<{body}, {tile_n}, 8, 1, {tile[0]}, {tile[1]}>::Staged)"
        yield f"static_assert({size} <= {nbytes} && {size} + {128 * channels} >= {nbytes});"


def test_the_sizes_in_python_are_those_of_the_structs(tmp_path):
    checks = [f"static_assert(sizeof({block}::Staged) == {nbytes});" for block, nbytes in blocks()]
    assert sum("Grouped" in check for check in checks) > 10 < sum("Depthwise" in check for check in checks)
    (tmp_path / "sizes.cpp").write_text(PRELUDE + "\n".join([*checks, *direct_checks()]))
    recipe = toolchain_for(TARGET.arch, "host", sanitize=False).device
    command = [*recipe.command, "-include", recipe.prelude, "-fsyntax-only", tmp_path / "sizes.cpp"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_a_window_that_only_one_pixel_fits_has_a_tile():
    sizes = sizes_of(1, 22, 1000, 2)
    (tile, *_) = depthwise_tiles.rank_depthwise_tiles(sizes, TARGET)
    assert depthwise_tiles.block_bytes(sizes, tile) <= TARGET.limits.shared_bytes
