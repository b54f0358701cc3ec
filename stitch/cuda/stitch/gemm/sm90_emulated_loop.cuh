// The main loop for full float32, which common/split_float.cuh emulates on the tensor cores.
//
// A arrives as it is, and each warp splits its rows in registers. B arrives split. The tensor cores truncate
// as they add, so each k-tile's sums are promoted to float32 accumulators.
#pragma once

#include <stitch/gemm/emulated.cuh>
#include <stitch/gemm/sm90_main_loop.cuh>

namespace stitch::sm90 {

// TMA loads the operands as plain words, since it would round floats to TF32.
template <class Body, int kTileM, int kTileN, int kStages, Multicast kMulticast>
struct EmulatedLoop : MainLoop<uint32_t, kTileM, kTileN, kStages, kMulticast, WindowOf<Body>, kTileM, 2> {
  using Window = WindowOf<Body>;
  using Base = MainLoop<uint32_t, kTileM, kTileN, kStages, kMulticast, Window, kTileM, 2>;
  using Output = float;
  using Accumulator = typename Base::Accumulator;
  static constexpr bool kNeedsManyRegisters = true;
  static constexpr bool kTakesTurns = Base::kConsumers == 2;
  static_assert(kTileM == 64 || kTileM == 128);

  struct Operands : Base::Operands {
    EmulatedOperands emulated;
    // The rows from one matrix of a batch to the next, in A and in each part of B.
    int a_step, b_step;
    bool a_is_weight;
  };
  struct State : PipelineState<kStages> {
    PipelineState<1> turn;
  };

  // Two consumers multiply in turns, so that one splits and promotes while the other's wgmmas run.
  Pipeline<1> turns;

  static Operands describe(const typename Body::Whole& whole, const Window& window = {}) {
    const auto& [matmul, b, batch_rows] = whole.emulated;
    const int a_step = Body::kIsBatched ? whole.emulated.a_rows_between_matrices() : 0;
    if (max_of(max_of(whole.m, whole.n), b.all_rows()) > INT32_MAX)
      throw Error("the matmul has too many rows or columns");
    Operands operands{Base::describe({.a = {reinterpret_cast<const uint32_t*>(matmul.a.data), matmul.a.pitch},
                                      .b = {b.words, b.pitch()},
                                      .m = (matmul.batch - 1) * a_step + matmul.m,
                                      .n = b.all_rows(),
                                      .k = matmul.k},
                                     window),
                      whole.emulated, a_step, b.batch > 1 ? int(b.padded_rows()) : 0,
                      Body::kSwaps && whole.b_is_weight};
    operands.m = int(whole.m), operands.n = int(whole.n);
    return operands;
  }

  STITCH_DEVICE void init(const Operands& operands) {
    turns.init(4, 4);
    Base::init(operands);
  }

  // While the kernel before splits B, a weight in A's place starts on its way to L2.
  template <int kPrefetch = 0>
  STITCH_DEVICE void produce_first(const Operands& operands, const Work& work, State& state) {
    if constexpr (Body::kSwaps) {
      const int end = operands.a_is_weight ? min_of(work.end_k_tile, work.first_k_tile + kStages) : 0;
      const Box a = Base::sources_of({operands}, work).a;
#pragma unroll 1
      for (int k_tile = work.first_k_tile; k_tile < end; ++k_tile) {
        if (elect_one()) tma_prefetch(*a.map, Base::k_offset_of(k_tile), a.row);
      }
    }
    pdl_wait();
    produce(operands, work, state);
  }

  STITCH_DEVICE void produce(const Operands& operands, Work work, State& state) {
    if constexpr (Body::kIsBatched) {
      const int matrix = work.row / operands.emulated.batch_rows;
      work.row += matrix * (operands.a_step - operands.emulated.batch_rows);
      work.col += matrix * operands.b_step;
    }
    Base::produce(operands, work, state);
  }

  template <class Overlapped>
  STITCH_DEVICE void consume(Accumulator& acc, int consumer, const Operands& operands, const Work& work,
                             State& state, Overlapped) {
#pragma unroll
    for (float& sum : acc) sum = 0;
    uint32_t rows[4][4];
    load_rows(rows, state);
#pragma unroll 1
    for (int k_tile = work.first_k_tile; k_tile < work.end_k_tile; ++k_tile) {
      uint32_t high[16], low[16];
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        const auto parts = split<Body::kCrossTerms, Side::kA>(__uint_as_float(rows[i / 4][i % 4]));
        high[i] = parts.high, low[i] = parts.low;
      }
      const int slot = state.slot;
      Accumulator partial;
      fence_operands(high), fence_operands(low), fence_operands(partial);
      if (kTakesTurns) (consumer ? turns.full : turns.empty)->wait(state.turn.phase ^ !consumer);
      multiply(partial, high, low, slot, [&] {
        if (kTakesTurns && threadIdx.x % 32 == 0) (consumer ? turns.empty : turns.full)->arrive();
      });
      state.turn.advance();
      state.advance();
      if (k_tile + 1 < work.end_k_tile) load_rows(rows, state);
      wgmma_wait<0>();
      fence_operands(high), fence_operands(low), fence_operands(partial);
      __syncwarp();  // One lane arrives for all that have read A.
      this->release(slot);
#pragma unroll
      for (int i = 0; i < kTileN / 2; ++i) acc[i] += partial[i];
    }
#pragma unroll
    for (float& sum : acc) sum *= kSplitProductScale;
    redo_overflows(acc, [&](int i) {
      const int lane = threadIdx.x % 32, row = threadIdx.x / 32 * 16 + lane / 4 + i / 2 % 2 * 8;
      return operands.emulated.exact(operands.window, work.row + row,
                                     work.col + i / 4 * 8 + lane % 4 * 2 + i % 2, work.first_k_tile,
                                     work.end_k_tile);
    });
    __syncwarp();
  }

 private:
  // Waits for a stage, and loads the warp's 16 rows of A as the fragments of its four k-steps.
  STITCH_DEVICE void load_rows(uint32_t (&rows)[4][4], const State& state) {
    const int lane = threadIdx.x % 32, row = threadIdx.x / 32 * 16 + lane % 16;
    const char* line = this->stages[state.slot].a() + row * kTileRowBytes;
    this->pipeline.consumer_wait(state);
#pragma unroll
    for (int k_step = 0; k_step < 4; ++k_step)
      ldmatrix_x4<false>(rows[k_step], line + ((2 * k_step + lane / 16) ^ lane % 8) * 16);
  }

  // The cross terms come first, while the sum is too small for its truncation to matter. The turn passes
  // a little early, so that the tensor cores never wait.
  template <class PassTurn>
  STITCH_DEVICE void multiply(Accumulator& partial, const uint32_t* high, const uint32_t* low, int slot,
                              PassTurn pass_turn) {
    constexpr int kEightRows = 8 * kTileRowBytes;
    const uint64_t b_high = smem_descriptor(this->stages[slot].b(), 16, 2 * kEightRows),
                   b_low = b_high + kEightRows / 16;
    wgmma_fence();
#pragma unroll
    for (int k_step = 0; k_step < 4; ++k_step) {
      if constexpr (Body::kCrossTerms == CrossTerms::kPaired) {
        wgmma_rs<bf16>(partial, low + 4 * k_step, b_low + 2 * k_step, k_step > 0);
      } else {
        wgmma_rs<float>(partial, low + 4 * k_step, b_high + 2 * k_step, k_step > 0);
        wgmma_rs<float>(partial, high + 4 * k_step, b_low + 2 * k_step, true);
      }
    }
#pragma unroll
    for (int k_step = 0; k_step < 4; ++k_step) {
      if (k_step == 1) pass_turn();
      wgmma_rs<float>(partial, high + 4 * k_step, b_high + 2 * k_step, true);
    }
    wgmma_commit();
  }
};

constexpr Multicast swapped(Multicast multicast) {
  return multicast == Multicast::kA ? Multicast::kB : multicast == Multicast::kB ? Multicast::kA : multicast;
}

// The same under swap-AB. The kernel sees the output's tile, and the main loop its transpose.
template <class Body, int kTileM, int kTileN, int kStages, Multicast kMulticast>
struct SwappedEmulatedLoop : EmulatedLoop<Body, kTileN, kTileM, kStages, swapped(kMulticast)> {
  using Base = EmulatedLoop<Body, kTileN, kTileM, kStages, swapped(kMulticast)>;
  using typename Base::Accumulator, typename Base::Operands, typename Base::State;
  static constexpr int kRows = kTileM, kCols = kTileN, kSupertileRows = Base::kSupertileCols,
                       kSupertileCols = Base::kSupertileRows;

  STITCH_DEVICE static Work tile_in_supertile(int super_row, int super_col, int first_k_tile,
                                              int end_k_tile) {
    return transposed(Base::tile_in_supertile(super_col, super_row, first_k_tile, end_k_tile));
  }

  template <int kPrefetch = 0>
  STITCH_DEVICE void produce_first(const Operands& operands, const Work& work, State& state) {
    Base::produce_first(operands, transposed(work), state);
  }

  STITCH_DEVICE void produce(const Operands& operands, const Work& work, State& state) {
    Base::produce(operands, transposed(work), state);
  }

  template <class Overlapped>
  STITCH_DEVICE void consume(Accumulator& acc, int consumer, const Operands& operands, const Work& work,
                             State& state, Overlapped overlapped) {
    Base::consume(acc, consumer, operands, transposed(work), state, overlapped);
  }

  // A warp has 16 columns of the tile.
  template <int kPitch>
  STITCH_DEVICE static void store_tile(float (*tile)[kPitch], const Accumulator& acc, int warp, int) {
    const int lane = threadIdx.x % 32;
    float* corner = &tile[lane % 4 * 2][16 * warp + lane / 4];
#pragma unroll
    for (int i = 0; i < kTileM / 2; ++i) corner[(i / 4 * 8 + i % 2) * kPitch + i / 2 % 2 * 8] = acc[i];
  }

 private:
  STITCH_DEVICE static Work transposed(const Work& work) {
    return {work.col, work.row, work.first_k_tile, work.end_k_tile};
  }
};

template <class Body>
concept SwapsOperands = Body::kSwaps;

template <class Body, int kTileM, int kTileN, int kStages, Multicast kMulticast>
using EmulatedLoopOf =
    std::conditional_t<SwapsOperands<Body>, SwappedEmulatedLoop<Body, kTileM, kTileN, kStages, kMulticast>,
                       EmulatedLoop<Body, kTileM, kTileN, kStages, kMulticast>>;

}  // namespace stitch::sm90
