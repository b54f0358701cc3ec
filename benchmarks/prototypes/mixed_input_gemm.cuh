// A persistent WGMMA GEMM of bf16 activations and int4 or int8 weights, for many rows on sm_90.
//
// The weights are wgmma's A operand (swap-AB), unpacked in registers, so they are never widened in memory.
// Here K keeps its order in the packed weights, and a strip's rows g and g + 8 are neighbouring columns.
#pragma once

#include <stitch/ptx/pipeline.cuh>
#include <stitch/ptx/wgmma.cuh>

#include "quantized_formats.cuh"

namespace stitch::sm90 {

// `weights` is [n / 128, k / 128, 8] strips. Each of eight consumer warps takes one, for `kTileM` rows.
template <class Format, int kTileM, int kStages>
struct MixedInputGemm {
  static constexpr int kWeightBytes = 8 * Format::kStripBytes;

  struct Storage {
    char x[kStages][2][kTileM * kTileRowBytes];
    char weights[kStages][kWeightBytes];
    Pipeline<kStages> pipeline;
  };

  CUtensorMap x_map;
  QuantizedGemm gemm;

  STITCH_INLINE int row_tiles() const { return ceil_div(gemm.m, kTileM); }
  STITCH_INLINE int tiles() const { return row_tiles() * (gemm.n / 128); }

  STITCH_DEVICE void produce(Storage& shared) const {
    const int k_tiles = gemm.k / kGemvTileK;
    PipelineState<kStages> at;
    for (int tile = blockIdx.x; tile < tiles(); tile += gridDim.x) {
      const char* from = gemm.weights + int64_t(tile / row_tiles()) * k_tiles * kWeightBytes;
#pragma unroll 1
      for (int step = 0; step < k_tiles; ++step, at.advance()) {
        shared.pipeline.producer_acquire(at);
        if (!elect_one()) continue;
        Mbarrier& full = shared.pipeline.full[at.slot];
        full.arrive_expect_tx(sizeof(shared.x[0]));
        for (int half = 0; half < 2; ++half)
          tma_load(shared.x[at.slot][half], x_map, full, 128 * step + 64 * half, tile % row_tiles() * kTileM,
                   false);
        stream_bytes(shared.weights[at.slot], from + step * kWeightBytes, kWeightBytes, full);
      }
    }
  }

  // One warpgroup unpacks while the other's wgmmas run.
  STITCH_DEVICE void consume(Storage& shared, int warp) const {
    PipelineState<kStages> at;
    for (int tile = blockIdx.x; tile < tiles(); tile += gridDim.x) {
      float acc[kTileM / 2] = {};
      for (int step = 0; step < gemm.k / kGemvTileK; ++step, at.advance()) {
        uint32_t a[32];
        shared.pipeline.consumer_wait(at);
        Format::unpack(shared.weights[at.slot] + warp * Format::kStripBytes,
                       [&](int i, const uint32_t* words) {
#pragma unroll
                         for (int r = 0; r < 4; ++r) a[4 * i + r] = words[r];
                       });
        const uint64_t x = smem_descriptor(shared.x[at.slot]);
        fence_operands(a);
        fence_operands(acc);
        wgmma_fence();
#pragma unroll
        for (int i = 0; i < 8; ++i) wgmma_rs<bf16>(acc, a + 4 * i, x + i / 4 * kTileM * 8 + i % 4 * 2, true);
        wgmma_commit();
        wgmma_wait<0>();
        fence_operands(acc);
        arrive_as_warp(shared.pipeline.empty[at.slot]);
      }
      write(acc, tile % row_tiles() * kTileM, tile / row_tiles() * 128 + 16 * warp);
    }
  }

 private:
  STITCH_DEVICE void write(const float (&acc)[kTileM / 2], int first_row, int first_col) const {
    const int lane = threadIdx.x % 32, col = first_col + lane / 4 * 2;
    const float2 scale =
        gemm.col_scales ? *reinterpret_cast<const float2*>(gemm.col_scales + col) : float2{1, 1};
#pragma unroll
    for (int i = 0; i < kTileM / 4; ++i) {
      const int row = first_row + i / 2 * 8 + lane % 4 * 2 + i % 2, at = i / 2 * 4 + i % 2;
      if (row < gemm.m)
        *reinterpret_cast<uint32_t*>(gemm.out + int64_t(row) * gemm.n + col) =
            pack_pair<bf16>(acc[at] * scale.x, acc[at + 2] * scale.y);
    }
  }
};

template <class Kernel>
__global__ void __launch_bounds__(384, 1) mixed_input_gemm_kernel(const __grid_constant__ Kernel kernel) {
  auto& shared = shared_storage_in_register<typename Kernel::Storage>();
  const int warp = warp_index();
  // The activations and the weights each arrive once.
  if (threadIdx.x == 0) shared.pipeline.init(2, 8);
  fence_mbarrier_init_and_sync<false>();
  pdl_launch_dependents_and_wait();
  if (warp < 8) {
    setmaxnreg_inc<232>();
    kernel.consume(shared, warp);
  } else {
    setmaxnreg_dec<40>();
    if (warp == 8) kernel.produce(shared);
  }
}

template <class Format, int kTileM, int kStages>
void launch_mixed_input_gemm(const QuantizedGemm& gemm, int sm_count, cudaStream_t stream) {
  using Kernel = MixedInputGemm<Format, kTileM, kStages>;
  constexpr size_t kBytes = sizeof(typename Kernel::Storage);
  static_assert(kBytes <= kMaxSharedBytes);
  const int64_t m = gemm.m, k = gemm.k;
  const Kernel kernel{tensor_map(static_cast<const bf16*>(gemm.x), {k, m}, {k}, kTileM), gemm};
  allow_shared_bytes(mixed_input_gemm_kernel<Kernel>, kBytes);
  launch_pdl(mixed_input_gemm_kernel<Kernel>, {unsigned(min_of(kernel.tiles(), sm_count)), 384, kBytes},
             stream, kernel);
}

}  // namespace stitch::sm90
