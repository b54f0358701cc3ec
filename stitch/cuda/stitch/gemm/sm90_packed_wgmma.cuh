// A stage of a weight-only GEMM by wgmma, with the unpacked weights as its operand in registers.
#pragma once

#include <stitch/gemm/packed_tile.cuh>
#include <stitch/ptx/wgmma.cuh>

namespace stitch::sm90 {

struct PackedWgmma {
  // For rows that came by cp.async, before the barrier that hands them over.
  STITCH_DEVICE static void publish() { fence_async_proxy(); }

  // Adds a warp's part of a stage, and calls `meanwhile` while the tensor cores work.
  template <class Tile, class Meanwhile>
  STITCH_DEVICE static void multiply(typename Tile::Accumulators& acc, const typename Tile::Rows& rows,
                                     const typename Tile::Weights& weights, int warp, Meanwhile meanwhile) {
    const uint64_t b = smem_descriptor(rows.lines[2 * Tile::kRows * Tile::k_tile_of(warp)]);
    uint32_t a[Tile::kStrips][32];
#pragma unroll
    for (int strip = 0; strip < Tile::kStrips; ++strip) {
      typename Tile::Fragments fragments;
      Tile::load(fragments, weights, warp, strip);
#pragma unroll
      for (int i = 0; i < 8; ++i) fragments.unpack(i, a[strip] + 4 * i);
      fence_operands(a[strip]);
      fence_operands(acc[strip]);
      wgmma_fence();
#pragma unroll
      for (int i = 0; i < 8; ++i)
        wgmma_rs<typename Tile::T>(acc[strip], a[strip] + 4 * i, b + i / 4 * Tile::kRows * 8 + i % 4 * 2,
                                   true);
      wgmma_commit();
    }
    meanwhile();
    wgmma_wait<0>();
#pragma unroll
    for (auto& strip : acc) fence_operands(strip);
  }
};

}  // namespace stitch::sm90
