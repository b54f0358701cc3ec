// A float32 GEMM on sm_90's fp16 tensor cores, as three products of each operand's high and low halves.
//
// A row is scaled by a power of two, so that its largest element is near 2^15. Each 32 floats then become 32
// high halves and 32 low ones in the same 128 bytes. The tensor cores truncate their sums, so each k-tile's
// is promoted to float32 registers.
#pragma once

#include <stitch/common/math.cuh>
#include <stitch/gemm/sm90_persistent.cuh>

namespace stitch::sm90 {

// A warp splits one row, whose length is a multiple of 32. `scales` undoes the scaling.
template <int kRows>
__global__ void split_halves_kernel(const float* x, fp16* halves, float* scales, int m, int k) {
  pdl_launch_dependents_and_wait();
  const int64_t row = blockIdx.x * kRows + threadIdx.x / 32;
  if (row >= m) return;
  const int first = threadIdx.x % 32 * 4;
  float peak = 0;
#pragma unroll 8
  for (int col = first; col < k; col += 128) {
    const auto v = load<4>(x + row * k + col);
    peak = fmaxf(fmaxf(peak, fmaxf(fabsf(v[0]), fabsf(v[1]))), fmaxf(fabsf(v[2]), fabsf(v[3])));
  }
  const int exponent = max_of(int(__reduce_max_sync(0xffffffffu, __float_as_uint(peak)) >> 23), 15);
  const float up = __uint_as_float((127 + 141 - exponent) << 23);
  if (first == 0) scales[row] = __uint_as_float((exponent - 14) << 23);
#pragma unroll 8
  for (int col = first; col < k; col += 128) {
    const auto v = load<4>(x + row * k + col) * up;
    const auto high = per_element<4>([&](int i) { return __half2float(__float2half_rn(v[i])); });
    fp16* to = halves + 2 * (row * k + col / 32 * 32) + col % 32;
    store<4>(to, high);
    store<4>(to + 32, v - high);
  }
}

inline void launch_split_halves(const float* x, fp16* halves, float* scales, int m, int k,
                                cudaStream_t stream) {
  launch_pdl(split_halves_kernel<4>, {unsigned(ceil_div(m, 4)), 128}, stream, x, halves, scales, m, k);
}

// One for each row of A, and one for each row of B.
struct GemmScales {
  const float *a, *b;
};

// For `launch_scaled_gemm`. A tile is 128 rows by `kParts` wgmmas of `kPartN` columns.
template <int kPartN, int kParts, int kStages, Multicast kMulticast>
struct SplitHalvesLoop : MainLoop<bf16, 128, kPartN * kParts, kStages, kMulticast> {
  using Accumulators = float[kParts][kPartN / 2];

  STITCH_DEVICE void accumulate(Accumulators& acc, const Work& work, int warp, PipelineState<kStages>& at) {
    for (int step = 0; step < work.end_k_tile; ++step, at.advance()) {
      this->pipeline.consumer_wait(at);
      const uint64_t a = smem_descriptor(this->stages[at.slot].a() + warp / 4 * 64 * kTileRowBytes);
#pragma unroll
      for (int part = 0; part < kParts; ++part) {
        const uint64_t b = smem_descriptor(this->stages[at.slot].b() + part * kPartN * kTileRowBytes);
        float partial[kPartN / 2];
        fence_operands(partial);
        wgmma_fence();
        // Low by high and high by low come first, while the sum is small.
#pragma unroll
        for (int i = 0; i < 6; ++i)
          wgmma_ss<fp16>(partial, a + i % 2 * 2 + (i / 2 == 0) * 4, b + i % 2 * 2 + (i / 2 == 1) * 4, i > 0);
        wgmma_commit();
        wgmma_wait<0>();
        fence_operands(partial);
        if (part == kParts - 1) this->release(at.slot);
#pragma unroll
        for (int i = 0; i < kPartN / 2; ++i) acc[part][i] += partial[i];
      }
    }
  }

  STITCH_DEVICE void write(const Accumulators& acc, const Work& work, const GemmScales& scales, float* out,
                           int m, int n, int warp) {
    const int lane = threadIdx.x % 32, row = work.row + 16 * warp + lane / 4;
    const float by_row[2] = {scales.a[min_of(row, m - 1)], scales.a[min_of(row + 8, m - 1)]};
#pragma unroll
    for (int i = 0; i < kParts * kPartN / 4; ++i) {
      const int col = work.col + i / 2 * 8 + lane % 4 * 2, half = i % 2;
      const float2 by_col = __ldg(reinterpret_cast<const float2*>(scales.b + min_of(col, n - 2)));
      const float* own = acc[i / (kPartN / 4)] + i % (kPartN / 4) * 2;
      if (row + 8 * half < m && col < n)
        *reinterpret_cast<float2*>(out + int64_t(row + 8 * half) * n + col) = {
            own[0] * by_row[half] * by_col.x, own[1] * by_row[half] * by_col.y};
    }
  }
};

template <class Loop>
__global__ void __launch_bounds__(384, 1)
    scaled_gemm_kernel(const __grid_constant__ typename Loop::Operands operands,
                       float* out, const GemmScales scales) {
  Loop& loop = shared_storage_in_register<Loop>();
  const int warp = warp_index();
  if (threadIdx.x == 0) loop.init(operands);
  fence_mbarrier_init_and_sync<Loop::kMulticastBlocks == 2>();
  const TileScheduler<Loop, 16> tiles(operands);
  const int first = blockIdx.x / Loop::kMulticastBlocks, stride = gridDim.x / Loop::kMulticastBlocks;
  typename Loop::State stage;
  if (warp < 8) {
    setmaxnreg_inc<232>();
    pdl_wait();
    for (int index = first; index < tiles.count(); index += stride) {
      typename Loop::Accumulators acc = {};
      const Work work = tiles[index];
      loop.accumulate(acc, work, warp, stage);
      loop.write(acc, work, scales, out, operands.m, operands.n, warp);
    }
  } else {
    setmaxnreg_dec<40>();
    if (warp == 8) {
      loop.produce_first(operands, tiles[first], stage);
      for (int index = first + stride; index < tiles.count(); index += stride)
        loop.produce(operands, tiles[index], stage);
    }
  }
  __syncwarp();
  if constexpr (Loop::kMulticastBlocks == 2) sync_cluster_before_exit();
}

// out[m, n] = a[m, k] @ b[n, k].T, scaled. `k` counts bytes.
template <class Loop>
void launch_scaled_gemm(const void* a, const void* b, GemmScales scales, void* out, int m, int n, int k,
                        int sm_count, cudaStream_t stream) {
  const auto operands = Loop::describe({.a = {static_cast<const bf16*>(a), k / 2},
                                        .b = {static_cast<const bf16*>(b), k / 2},
                                        .batch = 1,
                                        .m = m,
                                        .n = n,
                                        .k = k / 2,
                                        .b_is_weight = true});
  static_assert(sizeof(Loop) <= kMaxSharedBytes);
  const unsigned blocks =
      min_of(TileScheduler<Loop, 16>(operands).count(), sm_count / Loop::kMulticastBlocks) *
      Loop::kMulticastBlocks;
  allow_shared_bytes(scaled_gemm_kernel<Loop>, sizeof(Loop));
  launch_pdl(scaled_gemm_kernel<Loop>, {blocks, 384, sizeof(Loop), Loop::kMulticastBlocks}, stream, operands,
             static_cast<float*>(out), scales);
}

}  // namespace stitch::sm90
