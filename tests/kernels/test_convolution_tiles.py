"""Holds the shared memory that the tiled convolutions are planned with to their C++ structs."""

import itertools
import subprocess

from stitch.kernels.conv import depthwise_tiles, grouped
from stitch.kernels.conv.halo import HaloSizes
from stitch.target.spec import Target
from stitch.toolchain.recipes import toolchain_for

TARGET = Target(arch="sm_80")
PRELUDE = """
#include <stitch/conv/depthwise.cuh>
#include <stitch/conv/grouped.cuh>
using namespace stitch;
template <class T, int kGroup, int kTaps, int kStride>
struct Plain {
  using Index = int;
  using Element = T;
  using Window = Convolution<kGroup, WindowDim<kTaps, kStride, 1, 0>, WindowDim<kTaps, kStride, 1, 0>>;
  static constexpr int kChannels = 96, kGroupFilters = kGroup, kOutputMultiple[] = {1, 1};
};
template <class Body>
struct Squeezed : Body { void finish_sum(int, int, float) const; };
"""


def sizes_of(group, taps, stride, itemsize, has_squeeze=False):
    return HaloSizes(
        8, (29, 30), 96, 96, 96 // group, (taps,) * 2, (stride,) * 2, (1, 1), itemsize, 0, has_squeeze
    )


def blocks():
    for taps, stride, (itemsize, element) in itertools.product(
        (3, 7), (1, 2), {2: "bf16", 4: "float"}.items()
    ):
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
                f"GroupedBlock<Plain<{element}, 8, {taps}, {stride}>, {settings}>",
                grouped.block_bytes(sizes, tile),
            )


def test_the_sizes_in_python_are_those_of_the_structs(tmp_path):
    checks = [f"static_assert(sizeof({block}::Staged) == {nbytes});" for block, nbytes in blocks()]
    assert sum("Grouped" in check for check in checks) > 10 < sum("Depthwise" in check for check in checks)
    (tmp_path / "sizes.cpp").write_text(PRELUDE + "\n".join(checks))
    recipe = toolchain_for(TARGET.arch, "host", sanitize=False).device
    command = [*recipe.command, "-include", recipe.prelude, "-fsyntax-only", tmp_path / "sizes.cpp"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_a_window_that_only_one_pixel_fits_has_a_tile():
    sizes = sizes_of(1, 22, 1000, 2)
    (tile, *_) = depthwise_tiles.rank_depthwise_tiles(sizes, TARGET)
    assert depthwise_tiles.block_bytes(sizes, tile) <= TARGET.limits.shared_bytes
