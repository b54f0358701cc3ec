// The main loop for FP8 and int8 operands, and the choice among the main loops.
//
// Hopper adds FP8 products in about 14 bits. Unless the model asked for fast accumulation, each k-tile's sums
// are promoted to float32, which is also where scales by block come in. int8 is summed exactly.
#pragma once

#include <stitch/gemm/sm90_emulated_loop.cuh>

namespace stitch::sm90 {

template <class Body, int kTileM, int kTileN, int kStages, Multicast kMulticast>
struct NarrowLoop : MainLoop<typename Body::Element, kTileM, kTileN, kStages, kMulticast> {
  using T = typename Body::Element;
  using Base = MainLoop<T, kTileM, kTileN, kStages, kMulticast>;
  using Output = typename Body::Output;
  static constexpr bool kIsBlockScaled = Body::kAccumulation == Accumulation::kBlockScaled;
  static_assert(!kIsBlockScaled || kScaleBlock % kTileN == 0);

  template <class Overlapped>
  STITCH_DEVICE void consume(typename Base::Accumulator& acc, int consumer,
                             const typename Base::Operands& operands, const Work& work,
                             PipelineState<kStages>& state, Overlapped overlapped) {
    if constexpr (Body::kAccumulation != Accumulation::kDirect) {
      promote(acc, consumer, operands, work, state, overlapped);
    } else if constexpr (kIsFp8<T>) {
      Base::consume(acc, consumer, operands, work, state, overlapped);
    } else {
      uint32_t sums[kTileN / 2];
      Base::consume(sums, consumer, operands, work, state, overlapped);
#pragma unroll
      for (int i = 0; i < kTileN / 2; ++i) acc[i] = float(int32_t(sums[i]));
    }
  }

 private:
  // One warpgroup promotes while the other's wgmmas run.
  template <class Overlapped>
  STITCH_DEVICE void promote(typename Base::Accumulator& acc, int consumer,
                             const typename Base::Operands& operands, const Work& work,
                             PipelineState<kStages>& state, Overlapped overlapped) {
    const int row = work.row + threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4;
    const auto load_scales = [&](int k_tile) {
      return per_element<4>([&](int i) {
        return i < 2 ? operands.scales.of_row(row + 8 * i, k_tile)
                     : operands.scales.of_col(work.col + 8 * (i - 2), k_tile);
      });
    };
    Vec<float, 4> next = kIsBlockScaled ? load_scales(work.first_k_tile) : 1.f;
#pragma unroll
    for (float& sum : acc) sum = 0;
    for (int k_tile = work.first_k_tile; k_tile < work.end_k_tile; ++k_tile, state.advance()) {
      const uint64_t a = smem_descriptor(this->stages[state.slot].a() + consumer * 64 * kTileRowBytes);
      const uint64_t b = smem_descriptor(this->stages[state.slot].b());
      typename Base::Accumulator partial;
      this->pipeline.consumer_wait(state);
      fence_operands(partial);
      wgmma_fence();
#pragma unroll
      for (int k_step = 0; k_step < 4; ++k_step)
        wgmma_ss<T>(partial, a + 2 * k_step, b + 2 * k_step, k_step > 0);
      wgmma_commit();
      // By the half of the warp's rows, and then by the run of eight columns.
      const auto factors = per_element<4>([&](int i) { return next[i % 2] * next[2 + i / 2]; });
      if constexpr (kIsBlockScaled) next = load_scales(k_tile + 1);
      wgmma_wait<0>();
      fence_operands(partial);
      this->release(state.slot);
#pragma unroll
      for (int i = 0; i < kTileN / 2; ++i) acc[i] += partial[i] * factors[i / 2 % 4];
      overlapped(k_tile - work.first_k_tile);
    }
  }
};

template <class Body, int kTileM, int kTileN, int kStages, Multicast kMulticast>
using LoopOf = std::conditional_t<
    IsEmulated<Body>, EmulatedLoopOf<Body, kTileM, kTileN, kStages, kMulticast>,
    std::conditional_t<
        sizeof(typename Body::Element) == 1, NarrowLoop<Body, kTileM, kTileN, kStages, kMulticast>,
        MainLoop<typename Body::Element, kTileM, kTileN, kStages, kMulticast, WindowOf<Body>>>>;

}  // namespace stitch::sm90
