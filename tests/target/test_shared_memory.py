"""Holds the sizes in shared_memory.py to the C++ structs, through static_asserts that nvcc checks."""

import itertools
import math
import subprocess

from stitch.kernels.configs import PersistentGemm, SlidingConvolution
from stitch.kernels.gemm.skinny_tiles import rank_skinny_tiles, skinny_config
from stitch.kernels.gemm.tiles import Line, Problem, blocks_an_sm, rank_tiles
from stitch.target import shared_memory
from stitch.target.spec import Target
from stitch.toolchain.recipes import toolchain_for

TARGET = Target()
ELEMENTS = {2: "bf16", 4: "float"}
PRELUDE = """
#include <stitch/attention/sm80_flash.cuh>
#include <stitch/conv/direct.cuh>
#include <stitch/conv/sm90_sliding.cuh>
#include <stitch/gemm/sm90_cluster_split_k.cuh>
#include <stitch/gemm/sm90_persistent.cuh>
#include <stitch/gemm/sm90_skinny.cuh>
using namespace stitch;
using namespace stitch::sm90;

struct Plain { using Element = bf16; };
struct WithNorm : Plain { static float row_scale(float); };
template <class T, int kHead>
struct FlashBody { using Element = T; static constexpr int kWidth = kHead; };
template <class W, int kTileN>
struct Direct {
  using Index = int;
  using Window = W;
  using Pool = Convolution<1, Slide<2, 2, 1, 0>, Slide<2, 2, 1, 0>>;
  static constexpr int kFilters = kTileN, kGroups = 1, kResultCols = 0, kInputLanes = 1;
  static constexpr int kPitch = kTileN + PADDING;
};
"""


def covers(struct, nbytes, slack):
    """`nbytes` is enough for `struct`, and at most `slack` more."""
    return f"sizeof({struct}) <= {nbytes} && sizeof({struct}) + {slack} >= {nbytes}"


def gemm_conditions():
    for m, k, itemsize in itertools.product((8, 32, 1024), (128, 8192), ELEMENTS):
        for x in rank_tiles(Problem(m, 1024, k, itemsize, 1), TARGET):
            tile = x.tile_m, x.tile_n, x.stages
            loop = f"MainLoop<{ELEMENTS[itemsize]}, {x.tile_m}, {x.tile_n}, {x.stages}, Multicast::kNone>"
            if isinstance(x, PersistentGemm):
                nbytes = shared_memory.persistent_bytes(
                    *tile, itemsize=itemsize, subtiles=x.epilogue_subtiles
                )
                yield covers(f"PersistentStorage<{loop}, {x.epilogue_subtiles}>", nbytes, 512)
            else:
                yield covers(loop, shared_memory.main_loop_bytes(*tile), 512)
            if x.name == "cluster_split_k":
                yield f"kBlocksPerSm<{loop}> == {blocks_an_sm(x)}"


def sliding_conditions():
    for taps, dilation, itemsize in itertools.product((3, 7), (1, 4), ELEMENTS):
        line = Line(56, taps, (taps - 1) * dilation)
        for x in rank_tiles(Problem(4096, 256, 64 * taps, itemsize, 1, taps, line), TARGET):
            if isinstance(x, SlidingConvolution):
                window = f"Convolution<64, Slide<{taps}, 1, {dilation}, 0>>"
                sizes = f"{x.tile_m}, {x.tile_n}, {x.stages}"
                loop = f"SlidingLoop<{ELEMENTS[itemsize]}, {sizes}, Multicast::kNone, {window}>"
                nbytes = shared_memory.sliding_bytes(
                    x.tile_m, x.tile_n, x.stages, itemsize=itemsize, taps=taps, halo=line.halo
                )
                yield covers(f"PersistentStorage<{loop}, 1>", nbytes, 2048)


def skinny_conditions():
    for m, normed in itertools.product((1, 16), (False, True)):
        problem = Problem(m, 4096, 8192, 2, 1)
        for tile in rank_skinny_tiles(problem, TARGET):
            x = skinny_config(problem, *tile, TARGET.limits.shared_bytes, normed=normed)
            sizes = f"{x.tile_m}, {x.tile_n}, {x.k_tiles_per_stage}, {x.stages}, {x.split_k}"
            nbytes = shared_memory.skinny_bytes(
                x.tile_m, x.tile_n, x.stages,
                k_tiles_per_stage=x.k_tiles_per_stage, split_k=x.split_k, has_norm=normed,
            )  # fmt: skip
            kernel = f"SkinnyGemmKernel<{'WithNorm' if normed else 'Plain'}, {sizes}, false>"
            yield covers(f"{kernel}::Storage", nbytes, 8192)


def direct_conditions():
    for channels, taps, stride, tile_n, tile in itertools.product(
        (1, 3, 8), (3, 7), (1, 2), (16, 64), ((1, 1), (3, 16))
    ):
        slide = f"Slide<{taps}, {stride}, 1, 0>"
        body = f"Direct<Convolution<{channels}, {slide}, {slide}>, {tile_n}>"
        nbytes = shared_memory.direct_convolution_bytes(
            tile_n,
            k=channels * taps**2,
            channels=channels,
            outputs=4 * math.prod(tile),
            inputs=math.prod((2 * side - 1) * stride + taps for side in tile),
        )
        yield covers(
            f"DirectTile<{body}, {tile_n}, 8, 1, {tile[0]}, {tile[1]}>::Staged", nbytes, 128 * channels
        )


def flash_conditions():
    for width, itemsize, few_rows in itertools.product((8, 32, 40, 128, 136, 256), ELEMENTS, (False, True)):
        heads = f"FlashBody<{ELEMENTS[itemsize]}, {width}>"
        stage = f"Sm80FlashKernel<{heads}, {str(few_rows).lower()}, 2, 1, false>::Stage"
        nbytes = shared_memory.flash_stage_bytes(width * itemsize, few_rows)
        takes_half_the_keys = itemsize == 4 and 32 < width <= 64 and not few_rows
        yield covers(stage, nbytes, 2048 + takes_half_the_keys * nbytes // 2)


def test_the_sizes_in_python_cover_the_structs_in_cpp(tmp_path):
    families = [gemm_conditions, sliding_conditions, skinny_conditions, direct_conditions, flash_conditions]
    conditions = [dict.fromkeys(family()) for family in families]
    assert all(len(family) > 10 for family in conditions)
    checks = [f'static_assert({x}, "{x}");' for family in conditions for x in family]
    checks.append(f"static_assert(kMaxSharedBytes == {TARGET.limits.shared_bytes});")
    source = tmp_path / "sizes.cu"
    source.write_text(PRELUDE.replace("PADDING", str(shared_memory.DIRECT_ROW_PADDING)) + "\n".join(checks))
    command = [*toolchain_for(TARGET.arch, "gpu", sanitize=False).device.command, "-ptx", source]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
