// A persistent FP8 (E4M3) WGMMA GEMM for sm_90, with scales by row and column or by block.
//
// TMA moves bytes, so the 16-bit main loop loads the operands as pairs. Hopper's FP8 accumulator keeps about
// 14 bits, so partial sums are promoted to float32 after each k-tile of 128, unless accumulation is fast.
#pragma once

#include <stitch/gemm/sm90_persistent.cuh>

namespace stitch::sm90 {

enum class Accumulation { kFast, kPromoted, kBlockScaled };

#define STITCH_DEFINE_FP8_WGMMA(n, count, p0, p1, p2)                                                  \
  STITCH_DEVICE void wgmma_e4m3(float (&acc)[count], uint64_t a, uint64_t b, bool accumulate) {        \
    STITCH_WGMMA(n, count, "k32.f32.e4m3.e4m3", p0, "%" #p1 ", %" #p2 ", keep, 1, 1", "l"(a), "l"(b)); \
  }
STITCH_DEFINE_FP8_WGMMA(64, 32, 32, 33, 34)
STITCH_DEFINE_FP8_WGMMA(128, 64, 64, 65, 66)
STITCH_DEFINE_FP8_WGMMA(192, 96, 96, 97, 98)
STITCH_DEFINE_FP8_WGMMA(256, 128, 128, 129, 130)

// By row: `a` is [m] and `b` is [n]. By block: `a` is [k / 128, m] and `b` is [n / 128, k / 128], and 4
// divides m.
struct GemmScales {
  const float *a, *b;
};

// A tile is 128 rows by `kParts` wgmmas of `kPartN` columns, which take turns in one partial sum.
template <int kPartN, int kParts, int kStages, Multicast kMulticast, Accumulation kMode>
struct Fp8Loop : MainLoop<bf16, 128, kPartN * kParts, kStages, kMulticast> {
  static_assert(kMode != Accumulation::kBlockScaled || kPartN == 128);
  static_assert(kMode != Accumulation::kFast || kParts == 1);
  static constexpr bool kIsBlockScaled = kMode == Accumulation::kBlockScaled;
  using Accumulators = float[kParts][kPartN / 2];
  using Output = CUtensorMap;

  static Output describe_output(void* out, int64_t m, int64_t n) {
    return tensor_map(static_cast<bf16*>(out), {n, m}, {n}, 16);
  }

  float part_scales[kStages][kParts];
  // Two swizzled slabs of 16 rows by 64 columns for each consumer warp.
  alignas(1024) char outgoing[8][2][16 * kTileRowBytes];
  alignas(16) float row_scales[kIsBlockScaled ? kStages : 1][128];

  // With block scales, a second producer warp also arrives on each stage, once its copies have landed.
  STITCH_DEVICE void expect_scales() {
    for (Mbarrier& full : this->pipeline.full) full.init(1 + 32);
  }

  STITCH_DEVICE void produce_scales(const Work& work, const GemmScales& scales, int m,
                                    PipelineState<kStages>& at) {
    const int lane = threadIdx.x % 32;
    for (int step = 0; step < work.end_k_tile; ++step, at.advance()) {
      this->pipeline.producer_acquire(at);
      cp_async(&row_scales[at.slot][4 * lane], scales.a + step * m + min_of(work.row + 4 * lane, m - 4),
               true);
      if (lane < kParts)
        asm volatile(
            "cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(shared_address(&part_scales[at.slot][lane])),
            "l"(scales.b + (work.col / 128 + lane) * work.end_k_tile + step)
            : "memory");
      asm volatile(
          "cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(this->pipeline.full[at.slot].address())
          : "memory");
    }
  }

  STITCH_DEVICE void accumulate(Accumulators& acc, const Work& work, int warp, PipelineState<kStages>& at) {
    if constexpr (kMode == Accumulation::kFast) {
      int previous = 0;
      for (int step = 0; step < work.end_k_tile; ++step, at.advance()) {
        this->pipeline.consumer_wait(at);
        issue(acc[0], at.slot, warp, 0, step > 0);
        wgmma_wait<1>();
        if (step > 0) this->release(previous);
        previous = at.slot;
      }
      wgmma_wait<0>();
      fence_operands(acc[0]);
      this->release(previous);
    } else {
      for (int step = 0; step < work.end_k_tile; ++step, at.advance()) {
        this->pipeline.consumer_wait(at);
        const auto by_row = per_element<2>([&](int half) {
          return kIsBlockScaled ? row_scales[at.slot][16 * warp + threadIdx.x % 32 / 4 + 8 * half] : 1.f;
        });
        const auto by_part =
            per_element<kParts>([&](int part) { return kIsBlockScaled ? part_scales[at.slot][part] : 1.f; });
#pragma unroll
        for (int part = 0; part < kParts; ++part) {
          float partial[kPartN / 2];
          issue(partial, at.slot, warp, part, false);
          wgmma_wait<0>();
          fence_operands(partial);
          if (part == kParts - 1) this->release(at.slot);
          const float factors[2] = {by_row[0] * by_part[part], by_row[1] * by_part[part]};
#pragma unroll
          for (int i = 0; i < kPartN / 2; ++i) acc[part][i] += partial[i] * factors[i / 2 % 2];
        }
      }
    }
  }

  STITCH_DEVICE void write(const Accumulators& acc, const Work& work, const GemmScales& scales,
                           const CUtensorMap& out, int m, int n, int warp, int& buffer) {
    const int lane = threadIdx.x % 32, row = work.row + 16 * warp;
    float by_row[2] = {1, 1};
    if constexpr (!kIsBlockScaled) {
      by_row[0] = scales.a[min_of(row + lane / 4, m - 1)];
      by_row[1] = scales.a[min_of(row + lane / 4 + 8, m - 1)];
    }
#pragma unroll
    for (int k_block = 0; k_block < kParts * kPartN / 64; ++k_block, buffer ^= 1) {
      const float* own = acc[k_block * 64 / kPartN] + k_block * 64 % kPartN / 2;
      const int col = work.col + 64 * k_block;
      uint32_t words[16];
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        const auto* from = reinterpret_cast<const float2*>(scales.b + min_of(col + i / 2 * 8, n - 8));
        const float2 by_col = kIsBlockScaled ? float2{1, 1} : __ldg(from + lane % 4);
        words[i] =
            pack_pair<bf16>(own[2 * i] * by_row[i % 2] * by_col.x, own[2 * i + 1] * by_row[i % 2] * by_col.y);
      }
      char* staged = outgoing[warp][buffer];
      if (lane == 0) asm volatile("cp.async.bulk.wait_group.read 1;" ::: "memory");
      __syncwarp();
#pragma unroll
      for (int i = 0; i < 4; ++i)
        stmatrix_x4(staged + lane % 16 * kTileRowBytes + ((2 * i + lane / 16) ^ lane % 8) * 16,
                    words + 4 * i);
      asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
      __syncwarp();
      if (lane == 0)
        asm volatile(
            "cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%2, %3}], [%1];\n"
            "cp.async.bulk.commit_group;" ::"l"(&out),
            "r"(shared_address(staged)), "r"(col), "r"(row)
            : "memory");
    }
  }

 private:
  STITCH_DEVICE void issue(float (&to)[kPartN / 2], int slot, int warp, int part, bool keeps) {
    const uint64_t a = smem_descriptor(this->stages[slot].a() + warp / 4 * 64 * kTileRowBytes);
    const uint64_t b = smem_descriptor(this->stages[slot].b() + part * kPartN * kTileRowBytes);
    fence_operands(to);
    wgmma_fence();
#pragma unroll
    for (int i = 0; i < 4; ++i) wgmma_e4m3(to, a + 2 * i, b + 2 * i, keeps || i > 0);
    wgmma_commit();
  }
};

template <class Loop>
__global__ void __launch_bounds__(384, 1)
    scaled_gemm_kernel(const __grid_constant__ typename Loop::Operands operands,
                       const __grid_constant__ typename Loop::Output out, const GemmScales scales) {
  Loop& loop = shared_storage_in_register<Loop>();
  const int warp = warp_index();
  if (threadIdx.x == 0) {
    loop.init(operands);
    if constexpr (Loop::kIsBlockScaled) loop.expect_scales();
  }
  fence_mbarrier_init_and_sync<Loop::kMulticastBlocks == 2>();
  const TileScheduler<Loop, 16> tiles(operands);
  const int first = blockIdx.x / Loop::kMulticastBlocks, stride = gridDim.x / Loop::kMulticastBlocks;
  typename Loop::State stage;
  if (warp < 8) {
    setmaxnreg_inc<232>();
    pdl_wait();
    int buffer = 0;
    for (int index = first; index < tiles.count(); index += stride) {
      typename Loop::Accumulators acc = {};
      const Work work = tiles[index];
      loop.accumulate(acc, work, warp, stage);
      loop.write(acc, work, scales, out, operands.m, operands.n, warp, buffer);
    }
    asm volatile("cp.async.bulk.wait_group 0;" ::: "memory");
  } else {
    setmaxnreg_dec<40>();
    if (warp == 8) {
      loop.produce_first(operands, tiles[first], stage);
      for (int index = first + stride; index < tiles.count(); index += stride)
        loop.produce(operands, tiles[index], stage);
    } else if constexpr (Loop::kIsBlockScaled) {
      pdl_wait();
      for (int index = first; warp == 9 && index < tiles.count(); index += stride)
        loop.produce_scales(tiles[index], scales, operands.m, stage);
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
             Loop::describe_output(out, m, n), scales);
}

}  // namespace stitch::sm90
