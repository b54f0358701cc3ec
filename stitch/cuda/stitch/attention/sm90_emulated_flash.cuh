// FlashAttention with TMA and wgmma in full float32, as 3xTF32.
//
// It has the producer of sm90_flash.cuh. Three spare warps split each tile of K, and split and transpose each
// of V. The parts of Q and P leave no registers for a second tile, so a consumer's softmax hides only behind
// the other's GEMMs. The tensor cores truncate as they add, so each tile's P V is promoted.
#pragma once

#include <stitch/attention/sm90_flash.cuh>

namespace stitch::sm90 {

template <class Body, int kTileQueries, int kTileKeys, bool kMapsMask>
struct Sm90EmulatedFlashKernel : Sm90FlashKernel<Body, kTileQueries, kTileKeys, kMapsMask> {
  using Base = Sm90FlashKernel<Body, kTileQueries, kTileKeys, kMapsMask>;
  using Base::kConsumers, Base::kKBlocks, Base::kKSteps, Base::kPaddedHeadDim, Base::kStages,
      Base::kTransposingWarps;
  using Softmax = typename Base::Softmax;
  using Work = typename Base::Work;
  using Keys = typename Base::template Tile<kTileKeys>;
  using Transposed = typename Base::Transposed;
  // TMA would round floats to TF32.
  using Loaded = uint32_t;
  // The parts of a wide Q do not fit in registers, so it is split anew for each tile, 32 columns at a time.
  static constexpr bool kIsWide = kKBlocks > 2;
  // The columns of the result that one P V covers.
  static constexpr int kStrip = kPaddedHeadDim % 64 == 0 ? 64 : kPaddedHeadDim;
  static_assert(kConsumers <= 2 && kTileKeys == (kIsWide ? 32 : 64));

  // K's high parts replace it in `k`, and V's are in `staged`.
  struct Storage : Base::Storage {
    alignas(1024) Keys k_low[kStages];
    Transposed v_low[kStages];
    Mbarrier k_is_split[kStages];

    STITCH_DEVICE void init() {
      Base::Storage::init();
      for (Mbarrier& barrier : k_is_split) barrier.init(kTransposingWarps);
    }
  };

  STITCH_DEVICE void transpose_values(Storage& shared, int warp) const {
    PipelineState<kStages> state;
    for (int round = 0, tile; (tile = this->tile_in_round(round)) < this->tile_count(); ++round) {
      const Work work = this->await_work(shared, tile, round);
      for (int index = work.keys.first; index <= work.keys.last; ++index, state.advance()) {
        shared.k_pipeline.consumer_wait(state);
        split_keys(shared.k[state.slot][0][0], shared.k_low[state.slot][0][0], warp);
        fence_async_proxy();
        arrive_as_warp(shared.k_is_split[state.slot]);

        shared.v_pipeline.consumer_wait(state);
        shared.transposed_pipeline.producer_acquire(state);
#pragma unroll 1
        for (int piece = warp; piece < kKBlocks * kTileKeys / 16; piece += kTransposingWarps) {
          Base::transpose_piece(shared.v[state.slot], piece, [&](int at, const Vec<float, 4>& values) {
            store_parts(values, shared.staged[state.slot][0][0] + at, shared.v_low[state.slot][0][0] + at);
          });
        }
        fence_async_proxy();
        arrive_as_warp(shared.transposed_pipeline.full[state.slot]);
        if (threadIdx.x % 32 == 0) shared.v_pipeline.empty[state.slot].arrive();
      }
    }
  }

  STITCH_DEVICE void consume(Storage& shared, int warp) const {
    const auto& problem = this->problem;
    PipelineState<1> q_state;
    PipelineState<kStages> k_state, v_state;
    for (int round = 0, tile; (tile = this->tile_in_round(round)) < this->tile_count();
         ++round, q_state.advance()) {
      const Work work = this->await_work(shared, tile, round);
      const int row = work.first_query + 16 * warp + threadIdx.x % 32 / 4;
      uint32_t q[kKSteps][4];
      shared.q_pipeline.consumer_wait(q_state);
      Base::load_q_fragments(q, shared, warp);
      Parts<4 * kKSteps> queries;
      if constexpr (!kIsWide) queries.split([&](int i) { return __uint_as_float(q[i / 4][i % 4]); });

      Softmax softmax;
      OverflowGuard guard;
      float acc_o[kPaddedHeadDim / 2] = {};
#pragma unroll 1
      for (int index = work.keys.last; index >= work.keys.first; --index) {
        typename Base::Map::Own mapped{};
        if constexpr (kMapsMask) mapped = this->mask_map.own(work.keys, index);
        float scores[kTileKeys / 2], rescale[2];
        shared.k_is_split[k_state.slot].wait(k_state.phase);
        if constexpr (kIsWide)
          multiply_wide(scores, q, shared.k[k_state.slot], shared.k_low[k_state.slot]);
        else
          multiply<kTileKeys>(scores, queries, shared.k[k_state.slot], shared.k_low[k_state.slot]);
        Base::release(shared.k_pipeline, k_state);
        guard.unscale_scores(scores);
        this->mask_scores(scores, mapped, work, index, warp);
        softmax.update(scores, rescale);

        Parts<kTileKeys / 2> probs;
        probs.split([&](int i) { return scores[Base::tf32_place(i)]; });
        shared.transposed_pipeline.consumer_wait(v_state);
#pragma unroll
        for (int col = 0; col < kPaddedHeadDim; col += kStrip) {
          float partial[kStrip / 2];
          multiply<kPaddedHeadDim>(partial, probs, shared.staged[v_state.slot][0][col],
                                   shared.v_low[v_state.slot][0][col]);
          if (col + kStrip == kPaddedHeadDim) Base::release(shared.transposed_pipeline, v_state);
#pragma unroll
          for (int i = 0; i < kStrip / 2; ++i)
            acc_o[col / 2 + i] = fmaf(acc_o[col / 2 + i], rescale[i / 2 % 2], partial[i]);
        }
      }
      softmax.finish();
      guard.unscale_results(acc_o);
      scale_rows(acc_o, {normaliser<Body>(softmax.row_sum[0]), normaliser<Body>(softmax.row_sum[1])});
      this->write_floats(acc_o, work, row);
      if (guard.nan_or_zero[0] != 0 || guard.nan_or_zero[1] != 0) {
#pragma unroll 1
        for (int item = threadIdx.x % 4; item < Body::kHeadDim / 2; item += 4) {
          const int half = item / (Body::kHeadDim / 4), col = item % (Body::kHeadDim / 4) * 4,
                    query = row + 8 * half;
          if ((half ? guard.nan_or_zero[1] : guard.nan_or_zero[0]) != 0 && query < problem.queries)
            store<4>(problem.output.row(work.batch, work.head, query) + col,
                     attend_exactly(this->body, problem, work.batch, work.head, query, col));
        }
      }
      __syncwarp();
    }
  }

 private:
  // wgmma's A operand, split.
  template <int N>
  struct Parts {
    uint32_t high[N], low[N];

    template <class Value>
    STITCH_DEVICE void split(Value value) {
#pragma unroll
      for (int i = 0; i < N; ++i) {
        const SplitFloat parts = split_3xtf32(value(i));
        high[i] = parts.high, low[i] = parts.low;
      }
    }
  };

  // `sums` = A Bᵀ, where B lies in a tile of `kRows`. The cross terms come first, while the sums are small.
  template <int kRows, int kSums, int N>
  STITCH_DEVICE static void multiply(float (&sums)[kSums], Parts<N>& a, const void* b_high,
                                     const void* b_low) {
    const uint64_t high = smem_descriptor(b_high), low = smem_descriptor(b_low);
    fence_operands(a.high), fence_operands(a.low), fence_operands(sums);
    wgmma_fence();
#pragma unroll
    for (int k_step = 0; k_step < N / 4; ++k_step) {
      const int offset = Base::template offset_of<kRows>(k_step);
      wgmma_rs<float>(sums, a.low + 4 * k_step, high + offset, k_step > 0);
      wgmma_rs<float>(sums, a.high + 4 * k_step, low + offset, true);
    }
#pragma unroll
    for (int k_step = 0; k_step < N / 4; ++k_step)
      wgmma_rs<float>(sums, a.high + 4 * k_step, high + Base::template offset_of<kRows>(k_step), true);
    wgmma_commit();
    wgmma_wait<0>();
    fence_operands(a.high), fence_operands(a.low), fence_operands(sums);
  }

  // Q Kᵀ, in which the wgmmas of 32 columns run while the next 32 are split.
  STITCH_DEVICE static void multiply_wide(float (&scores)[kTileKeys / 2], uint32_t (&q)[kKSteps][4],
                                          const void* k_high, const void* k_low) {
    const uint64_t high = smem_descriptor(k_high), low = smem_descriptor(k_low);
    float cross_terms[kTileKeys / 2];
    Parts<16> parts[2];
    fence_operands(scores), fence_operands(cross_terms);
#pragma unroll
    for (int first = 0; first < kKSteps; first += 4) {
      Parts<16>& a = parts[first / 4 % 2];
      const int steps = min_of(4, kKSteps - first);
      if (first >= 8) wgmma_wait<1>();
#pragma unroll
      for (int k_step = 0; k_step < steps; ++k_step) fence_operands(q[first + k_step]);
      a.split([&](int i) { return i / 4 < steps ? __uint_as_float(q[first + i / 4][i % 4]) : 0.0f; });
      fence_operands(a.high), fence_operands(a.low);
      wgmma_fence();
#pragma unroll
      for (int k_step = 0; k_step < steps; ++k_step) {
        const int offset = Base::template offset_of<kTileKeys>(first + k_step);
        wgmma_rs<float>(cross_terms, a.low + 4 * k_step, high + offset, first + k_step > 0);
        wgmma_rs<float>(scores, a.high + 4 * k_step, high + offset, first + k_step > 0);
        wgmma_rs<float>(cross_terms, a.high + 4 * k_step, low + offset, true);
      }
      wgmma_commit();
    }
    wgmma_wait<0>();
    fence_operands(scores), fence_operands(cross_terms);
#pragma unroll
    for (int i = 0; i < kTileKeys / 2; ++i) scores[i] += cross_terms[i];
  }

  STITCH_DEVICE static void store_parts(const Vec<float, 4>& values, float* high, float* low) {
    const auto parts = per_element<4>([&](int i) { return split_3xtf32(values[i]); });
    *reinterpret_cast<uint4*>(high) = {parts[0].high, parts[1].high, parts[2].high, parts[3].high};
    *reinterpret_cast<uint4*>(low) = {parts[0].low, parts[1].low, parts[2].low, parts[3].low};
  }

  // Element by element, so the swizzle does not matter. A thread has two loads in flight.
  STITCH_DEVICE static void split_keys(float* keys, float* low, int warp) {
    constexpr int kHalf = kTileKeys * kPaddedHeadDim / 2;
#pragma unroll 1
    for (int at = 4 * (32 * warp + threadIdx.x % 32); at < kHalf; at += 4 * 32 * kTransposingWarps) {
      const auto first = load<4>(keys + at), second = load<4>(keys + at + kHalf);
      store_parts(first, keys + at, low + at);
      store_parts(second, keys + at + kHalf, low + at + kHalf);
    }
  }
};

template <class Body, int kTileQueries, int kTileKeys, bool kMapsMask>
using Sm90EmulatedFlashAttention =
    FlashStep<Body, Sm90EmulatedFlashKernel<Body, kTileQueries, kTileKeys, kMapsMask>, kTileQueries,
              kTileKeys, kMapsMask>;

}  // namespace stitch::sm90
