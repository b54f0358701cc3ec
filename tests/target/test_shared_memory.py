"""Holds the sizes in shared_memory.py to the C++ structs, through static_asserts that nvcc checks."""

import itertools
import subprocess

from benchmarks.refit import configs_of
from stitch.target import shared_memory
from stitch.target.spec import Target
from stitch.toolchain.recipes import toolchain_for
from tests.target.problems import gemm_step

TARGET = Target()
ELEMENTS = {2: "bf16", 4: "float"}
PRELUDE = """
#include <stitch/attention/sm80_flash.cuh>
#include <stitch/conv/sm90_sliding.cuh>
#include <stitch/gemm/sm90_cluster_split_k.cuh>
#include <stitch/gemm/sm80_packed.cuh>
#include <stitch/gemm/sm90_packed.cuh>
#include <stitch/gemm/sm90_persistent.cuh>
#include <stitch/gemm/sm90_ping_pong.cuh>
#include <stitch/gemm/sm90_skinny.cuh>
#include <stitch/rnn/generic.cuh>
using namespace stitch;
using namespace stitch::sm90;

struct Plain { using Element = bf16; };
template <class T>
struct Of { using Element = T; };
struct WithNorm : Plain { static float row_scale(float); };
template <class F>
struct Packed { using Format = F; };
template <class T, int kHead>
struct FlashBody { using Element = T; static constexpr int kHeadDim = kHead; };
template <class R, Cell kKind, int kUnits, int kDepth>
struct Layers {
  using Real = R;
  static constexpr Cell kCell = kKind;
  static constexpr int kHidden = kUnits, kLayers = kDepth;
};
"""


def covers(struct, nbytes, slack):
    """`nbytes` is enough for `struct`, and at most `slack` more."""
    return f"sizeof({struct}) <= {nbytes} && sizeof({struct}) + {slack} >= {nbytes}"


def gemm_conditions():
    yield covers("MainLoop<bf16, 8, 32, 24, Multicast::kNone>", shared_memory.main_loop_bytes(8, 32, 24), 512)
    for m, k, itemsize in itertools.product((20, 64, 1024), (128, 8192), ELEMENTS):
        for timing in configs_of(*gemm_step(m, 1024, k, itemsize)):
            x = timing.config
            tile, body = (x.tile_m, x.tile_n, x.stages), f"Of<{ELEMENTS[itemsize]}>"
            loop = f"MainLoop<{ELEMENTS[itemsize]}, {x.tile_m}, {x.tile_n}, {x.stages}, Multicast::kNone>"
            if x.name == "persistent":
                nbytes = shared_memory.persistent_bytes(
                    *tile, itemsize=itemsize, subtiles=x.epilogue_subtiles
                )
                yield covers(f"PersistentStorage<{loop}, {x.epilogue_subtiles}>", nbytes, 512)
            elif x.name == "ping_pong":
                storage = loop.replace(f"MainLoop<{ELEMENTS[itemsize]}", f"PingPongStorage<{body}")
                yield covers(storage, shared_memory.ping_pong_bytes(*tile, itemsize=itemsize), 512)
            elif x.name == "cluster_split_k":
                storage = f"ClusterStorage<{body}, {loop}, {x.split_k}>"
                yield covers(storage, shared_memory.main_loop_bytes(*tile), 512)
                yield f"kBlocksPerSm<{loop}> == {x.blocks_per_sm(TARGET.limits)}"
                yield f"{storage}::kIsSmall == {int(x.has_small_tile(timing.problem))}"
            else:
                yield covers(loop, shared_memory.main_loop_bytes(*tile), 512)


def sliding_conditions():
    tiles = [(128, 32, 24), (128, 128, 7), (128, 256, 4), (256, 64, 9)]
    for taps, dilation, itemsize, tile in itertools.product((3, 7), (1, 4), ELEMENTS, tiles):
        window = f"Convolution<64, WindowDim<{taps}, 1, {dilation}, 0>>"
        loop = f"SlidingLoop<{ELEMENTS[itemsize]}, {', '.join(map(str, tile))}, Multicast::kNone, {window}>"
        nbytes = shared_memory.sliding_bytes(*tile, itemsize=itemsize, taps=taps, halo=(taps - 1) * dilation)
        yield covers(f"PersistentStorage<{loop}, 1>", nbytes, 2048)


def skinny_conditions():
    for x, tile_m, has_norm in itertools.product(
        configs_of(*gemm_step(1, 4096, 8192, 2)), (8, 16), (False, True)
    ):
        tile_n, per_stage, stages, split_k = (
            x.config.tile_n,
            x.config.k_tiles_per_stage,
            x.config.stages,
            x.config.split_k,
        )
        sizes = f"{tile_m}, {tile_n}, {per_stage}, {stages}, {split_k}"
        nbytes = shared_memory.skinny_bytes(
            tile_m, tile_n, stages, k_tiles_per_stage=per_stage, split_k=split_k, has_norm=has_norm
        )
        yield covers(
            f"SkinnyGemmKernel<{'WithNorm' if has_norm else 'Plain'}, {sizes}, false>::Storage", nbytes, 8192
        )


def packed_conditions():
    formats = {"Codes::kInt8": 2048, "Codes::kInt4, Shift::kOffset, float, 32": 1536}
    tiles = [
        (1, 32, 1, 8, 9),
        (2, 224, 7, 2, 1),
        (16, 112, 7, 1, 5),
        (128, 256, 8, 1, 2),
        (256, 128, 8, 1, 1),
    ]
    for (form, strip_bytes), tile, split_k in itertools.product(formats.items(), tiles, (1, 4)):
        (tile_m, tile_n, _, warps_k, stages), body = tile, f"Packed<WeightFormat<bf16, {form}>>"
        nbytes = shared_memory.packed_bytes(tile_m, tile_n, warps_k, strip_bytes, stages, split_k)
        sizes = ", ".join(map(str, tile))
        yield covers(f"PackedGemmKernel<{body}, {sizes}, {split_k}, false>::Storage", nbytes, 3072)
        if split_k == 1:
            yield covers(f"sm80::PackedGemmKernel<{body}, {sizes}>::Storage", nbytes, 4096)


def flash_conditions():
    for width, itemsize, few_rows in itertools.product((8, 32, 40, 128, 136, 256), ELEMENTS, (False, True)):
        heads = f"FlashBody<{ELEMENTS[itemsize]}, {width}>"
        stage = f"Sm80FlashKernel<{heads}, {str(few_rows).lower()}, 2, 1, false>::Stage"
        nbytes = shared_memory.flash_stage_bytes(width * itemsize, few_rows)
        takes_half_the_keys = itemsize == 4 and 32 < width <= 64 and not few_rows
        yield covers(stage, nbytes, 2048 + takes_half_the_keys * nbytes // 2)


def recurrent_conditions():
    cells, reals = {"kTanh": 1, "kGru": 3, "kLstm": 4}, {2: "float", 8: "double"}
    for cell, itemsize, layers in itertools.product(cells, reals, (1, 3)):
        block = f"RecurrentBlock<Layers<{reals[itemsize]}, Cell::{cell}, 37, {layers}>, 256, 1>"
        yield covers(block, shared_memory.recurrent_bytes(37, cells[cell], layers, itemsize), 0)


def test_the_sizes_in_python_cover_the_structs_in_cpp(tmp_path):
    families = [gemm_conditions, sliding_conditions, skinny_conditions]
    families += [packed_conditions, flash_conditions, recurrent_conditions]
    conditions = [dict.fromkeys(family()) for family in families]
    assert all(len(family) > 10 for family in conditions)
    checks = [f'static_assert({x}, "{x}");' for family in conditions for x in family]
    checks.append(f"static_assert(kMaxSharedBytes == {TARGET.limits.shared_bytes});")
    source = tmp_path / "sizes.cu"
    source.write_text(PRELUDE + "\n".join(checks))
    command = [*toolchain_for(TARGET.arch, "gpu", sanitize=False).device.command, "-ptx", source]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
