// The one main loop under every Hopper matmul: a producer warp fills a ring of stages through the copy
// engine, and a consumer warpgroup for each 64 rows multiplies them.
#pragma once

#include <stitch/conv/sm90_im2col.cuh>
#include <stitch/gemm/epilogue.cuh>
#include <stitch/ptx/wgmma.cuh>

namespace stitch::sm90 {

// The corner of a tile of the product, and the steps of depth that one block multiplies for it.
struct Work {
  int row, col;
  int first_step, end_step;
};

// A tile of fewer than 64 rows loads only those. wgmma still reads 64, and the junk rows that result are
// dropped. A loop that keeps the first operand elsewhere has no `kStagedRows` of it.
// A tile of 256 rows by 64 is multiplied turned, as 64 by 256. A wgmma that is only 64 wide waits for shared
// memory, and one that is 128 wide does not.
template <class T, int kTileM, int kTileN, int kStages, Multicast kMulticast, class Window = NoWindow,
          int kStagedRows = kTileM>
struct MainLoop {
  using Element = T;
  static constexpr bool kIsIm2col = Window::kRank > 0;
  static_assert(!kIsIm2col || kMulticast != Multicast::kA, "patches are not shared");
  static constexpr int kRows = kTileM, kCols = kTileN;
  static constexpr bool kSwapAB = kTileM == 256;
  static_assert(!kSwapAB || kTileN == 64);
  static constexpr int kConsumerRows = kSwapAB ? 128 : 64, kConsumers = ceil_div(kTileM, kConsumerRows);
  // The producer is one warp. The rest of its warpgroup is there only where an epilogue is large.
  static constexpr int kThreads = kConsumers * kWarpgroup + (kTileM < 64 ? 32 : kWarpgroup);
  static constexpr int kPair = kMulticast == Multicast::kNone ? 1 : 2;
  // A pair of blocks covers this much of the product.
  static constexpr int kPairRows = kTileM * (kMulticast == Multicast::kB ? 2 : 1);
  static constexpr int kPairCols = kTileN * (kMulticast == Multicast::kA ? 2 : 1);
  static constexpr int kLoadRowsA = kTileM / (kMulticast == Multicast::kA ? 2 : 1);
  static constexpr int kLoadRowsB = kTileN / (kMulticast == Multicast::kB ? 2 : 1);

  struct Operands {
    CUtensorMap a, b;
    int m, n;
    int k_tiles;
    bool b_is_weight;
    Window window;
  };
  struct Stage {
    char bytes[(kStagedRows + kTileN) * kTileRowBytes];

    STITCH_DEVICE char* a() { return bytes; }
    STITCH_DEVICE char* b() { return bytes + kStagedRows * kTileRowBytes; }
  };
  using Position = PipelineState<kStages>;
  using Sum = float[kConsumerRows * kTileN / kWarpgroup];

  Stage stages[kStages];
  char read_as_junk_rows[max_of(16, (64 - kTileM - kTileN) * kTileRowBytes)];
  Pipeline<kStages> pipeline;

  static Operands describe(const Matmul<T>& matmul, const Window& window = {}) {
    if (matmul.m > INT32_MAX || matmul.n > INT32_MAX) throw Error("the matmul has too many rows or columns");
    Operands operands{.b = tensor_map(matmul.b.data, {matmul.k, matmul.n}, {matmul.b.pitch}, kLoadRowsB),
                      .m = int(matmul.m),
                      .n = int(matmul.n),
                      .b_is_weight = matmul.b_is_weight,
                      .window = window};
    if constexpr (kIsIm2col) {
      operands.a = im2col_map(matmul.a.data, window, matmul.m, kTileM);
      operands.k_tiles = Window::kTaps * steps_a_tap();
    } else {
      operands.a = tensor_map(matmul.a.data, {matmul.k, matmul.m}, {matmul.a.pitch}, kLoadRowsA);
      operands.k_tiles = int(ceil_div(matmul.k, kTileRowElements<T>));
    }
    return operands;
  }

  // This block's tile in the part of the product at (`pair_row`, `pair_col`).
  STITCH_DEVICE static Work tile_of_pair(int pair_row, int pair_col, int first_step, int end_step) {
    const int side = kPair == 2 ? cluster_rank() % 2 : 0;
    return {pair_row * kPairRows + (kMulticast == Multicast::kB ? side * kTileM : 0),
            pair_col * kPairCols + (kMulticast == Multicast::kA ? side * kTileN : 0), first_step, end_step};
  }

  STITCH_DEVICE void init(const Operands& operands) {
    prefetch_map(operands.a);
    prefetch_map(operands.b);
    pipeline.init(1, 4 * kConsumers * kPair);
    pdl_launch_dependents();
  }

  // The whole warp produces, so that its loop runs on the uniform registers which the copy engine reads. With
  // small tiles, that loop sets the pace.
  //
  // Loads a block's first tile. Weights do not depend on the kernel before, so they are on their way while it
  // finishes: a ring full of them, and `kPrefetch` steps more into L2.
  template <int kPrefetch = 0>
  STITCH_DEVICE void produce_first(const Operands& operands, Work work, PipelineState<kStages>& at) {
    const Loader loader{operands};
    const int early = operands.b_is_weight ? min_of(kStages, work.end_step - work.first_step) : 0;
#pragma unroll 1
    for (int slot = 0; slot < early; ++slot) {
      if (!elect_one()) continue;
      pipeline.full[slot].arrive_expect_tx(sizeof(Stage));
      load_b(loader, work, work.first_step + slot, slot);
    }
    for (int step = work.first_step + early;
         step < min_of(work.end_step, work.first_step + early + kPrefetch); ++step) {
      if (elect_one())
        tma_prefetch(operands.b, k_offset_of(step),
                     work.col + loader.template own_rows<kLoadRowsB, kTileN>());
    }
    const auto corner = corner_of(operands, work);
    pdl_wait();
#pragma unroll 1
    for (int slot = 0; slot < early; ++slot, at.advance()) {
      if (elect_one()) load_a(loader, corner, work.first_step + slot, slot);
    }
    work.first_step += early;
    produce(operands, work, at);
  }

  STITCH_DEVICE void produce(const Operands& operands, const Work& work, PipelineState<kStages>& at) {
    const Loader loader{operands};
    const auto corner = corner_of(operands, work);
#pragma unroll 1
    for (int step = work.first_step, end = uniform(work.end_step); step < end; ++step, at.advance()) {
      pipeline.producer_acquire(at);
      if (!elect_one()) continue;
      pipeline.full[at.slot].arrive_expect_tx(sizeof(Stage));
      load_b(loader, work, step, at.slot);
      load_a(loader, corner, step, at.slot);
    }
  }

  // `steps` is at least 1. `meanwhile(step)` runs while that step's matmuls do.
  template <class Meanwhile>
  STITCH_DEVICE void consume(Sum& sum, int consumer, int steps, PipelineState<kStages>& at,
                             Meanwhile meanwhile) {
    multiply(sum, consumer, steps, at, meanwhile, [&] { return stages[at.slot].a(); });
  }

  // `first_operand()` is where the tile's rows lie for the step that `at` stands on.
  template <class At, class Meanwhile, class FirstOperand>
  STITCH_DEVICE void multiply(Sum& sum, int consumer, int steps, At& at, Meanwhile meanwhile,
                              FirstOperand first_operand) {
    int previous = 0;
    for (int step = 0; step < steps; ++step, at.advance()) {
      const uint64_t rows = tile_descriptor(first_operand() + consumer * kConsumerRows * kTileRowBytes);
      const uint64_t cols = tile_descriptor(stages[at.slot].b());
      const uint64_t a = kSwapAB ? cols : rows, b = kSwapAB ? rows : cols;
      pipeline.consumer_wait(at);
      fence_operands(sum);
      wgmma_fence();
#pragma unroll
      for (int part = 0; part < 4; ++part) wgmma<T>(sum, a + 2 * part, b + 2 * part, step > 0 || part > 0);
      wgmma_commit();
      wgmma_wait<1>();
      if (step > 0) release(previous);
      previous = at.slot;
      meanwhile(step);
    }
    wgmma_wait<0>();
    fence_operands(sum);
    release(previous);
  }

  // Writes a consumer warp's 16 rows of the product into `tile`, as far as the first `rows` rows reach.
  template <int kPitch>
  STITCH_DEVICE static void put(float (*tile)[kPitch], const Sum& sum, int warp, int rows) {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int pair = 0; pair < kTileN / 4; ++pair) {
      const int row = 16 * warp + lane / 4 + pair % 2 * 8;
      if (row >= rows) continue;
      *reinterpret_cast<float2*>(&tile[row][pair / 2 * 8 + lane % 4 * 2]) = {sum[2 * pair],
                                                                             sum[2 * pair + 1]};
    }
  }

  // The same, rounded, for all 16 rows.
  template <int kPitch>
  STITCH_DEVICE static void put(T (*tile)[kPitch], const Sum& sum, int warp, int)
    requires kIsHalf<T>
  {
    uint32_t words[kTileN / 4];
    pack_fragment<T>(words, sum);
    put_words<kTileN>(tile, words, warp);
  }

  template <int kCount, int kPitch>
  STITCH_DEVICE static void put_words(T (*tile)[kPitch], const uint32_t* words, int warp) {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int col = 0; col < kCount; col += 16)
      stmatrix_x4(&tile[16 * warp + lane % 16][col + lane / 16 * 8], words + col / 4);
  }

  // A turned tile's warp has 16 columns of its consumer's rows.
  template <int kPitch>
  STITCH_DEVICE static void put_swapped(T (*tile)[kPitch], const Sum& sum, int warp) {
    const int lane = threadIdx.x % 32;
    T* corner = &tile[warp / 4 * kConsumerRows + lane % 4 * 2][warp % 4 * 16 + lane / 4];
#pragma unroll
    for (int i = 0; i < kConsumerRows / 2; ++i)
      store(corner + (i / 4 * 8 + i % 2) * kPitch + i / 2 % 2 * 8, sum[i]);
  }

  // Consumers call this before they reuse the stages, which the other consumer may still be reading.
  STITCH_DEVICE static void sync_consumers() {
    asm volatile("bar.sync 1, %0;" ::"n"(kConsumers * kWarpgroup) : "memory");
  }

 protected:
  STITCH_INLINE static constexpr int steps_a_tap() {
    return ceil_div(Window::kChannels, kTileRowElements<T>);
  }

  // A tap's last step may reach into the next tap's weights, which then meet zeros.
  STITCH_DEVICE static int k_offset_of(int step) {
    if constexpr (kIsIm2col)
      return step / steps_a_tap() * Window::kChannels + step % steps_a_tap() * kTileRowElements<T>;
    else
      return step * kTileRowElements<T>;
  }

  // Where the first operand's tile starts. The second block of a pair may lie past the last row.
  STITCH_DEVICE static auto corner_of(const Operands& operands, const Work& work) {
    if constexpr (kIsIm2col)
      return operands.window.corner(min_of(work.row, operands.m - 1));
    else
      return work.row;
  }

  // What each load needs, worked out ahead of the loop.
  struct Loader {
    const Operands& operands;
    const int rank = kPair == 2 ? uniform(cluster_rank()) : 0;
    const bool reads_b_once = uniform(operands.m <= kPairRows);

    // Where this block's share of an operand's tile starts.
    template <int kLoaded, int kWhole>
    STITCH_DEVICE int own_rows() const {
      return kLoaded < kWhole ? (rank & 1) * kLoaded : 0;
    }
  };

  template <int kLoaded, int kWhole>
  STITCH_DEVICE void load(const Loader& loader, char* tile, const CUtensorMap& map, int row, int step,
                          int slot, bool read_once) {
    const int own = loader.template own_rows<kLoaded, kWhole>(), depth = k_offset_of(step);
    if constexpr (kLoaded == kWhole) {
      tma_load(tile, map, pipeline.full[slot], depth, row, read_once);
    } else {
      const auto pair = uint16_t(3 << (loader.rank & ~1));
      tma_load_multicast(tile + own * kTileRowBytes, map, pipeline.full[slot], depth, row + own, read_once,
                         pair);
    }
  }

  template <class Corner>
  STITCH_DEVICE void load_a(const Loader& loader, const Corner& corner, int step, int slot) {
    if constexpr (kIsIm2col) {
      load_im2col<Window::kRank>(stages[slot].a(), loader.operands.a, pipeline.full[slot],
                                 step % steps_a_tap() * kTileRowElements<T>, corner,
                                 Window::reach(step / steps_a_tap()));
    } else {
      load<kLoadRowsA, kTileM>(loader, stages[slot].a(), loader.operands.a, corner, step, slot, false);
    }
  }

  STITCH_DEVICE void load_b(const Loader& loader, const Work& work, int step, int slot) {
    load<kLoadRowsB, kTileN>(loader, stages[slot].b(), loader.operands.b, work.col, step, slot,
                             loader.reads_b_once);
  }

  // A shared stage is refilled by both blocks, so both must hear that it is free.
  STITCH_DEVICE void release(int slot) {
    const int lane = threadIdx.x % 32;
    if (lane >= kPair) return;
    if constexpr (kPair == 1)
      pipeline.empty[slot].arrive();
    else
      pipeline.empty[slot].arrive_in_block((cluster_rank() & ~1) + lane);
  }
};

}  // namespace stitch::sm90
