// The warp-specialised main loop of the sm_90 GEMMs and implicit-GEMM convolutions.
//
// A producer warp fills a pipeline of k-tiles by TMA, and a consumer warpgroup for each 64 rows multiplies
// them by wgmma. A k-tile is 128 bytes of K. A pair is the 2-CTA cluster that multicasts one operand; without
// multicast it is a single block.
#pragma once

#include <stitch/conv/sm90_im2col.cuh>
#include <stitch/gemm/epilogue.cuh>
#include <stitch/ptx/pipeline.cuh>
#include <stitch/ptx/wgmma.cuh>

namespace stitch::sm90 {

// The corner of an output tile, and the k-tiles that one block multiplies for it.
struct Work {
  int row, col;
  int first_k_tile, end_k_tile;
};

// The main loop, laid out as its shared memory.
//
// A tile of fewer than 64 rows loads only those; wgmma still reads 64, and the junk rows that result are
// dropped. A 256 by 64 tile uses swap-AB, as 64 by 256, since a wgmma with N = 64 is bound by shared memory
// and one with N = 128 is not. A loop that keeps A elsewhere sets `kStagedRows` to 0. In one with two
// `kPartsOfB`, B has that many rows for each column of the output.
template <class T, int kTileM, int kTileN, int kStages, Multicast kMulticast, class Window = NoWindow,
          int kStagedRows = kTileM, int kPartsOfB = 1>
struct MainLoop {
  using Element = T;
  using Output = T;
  static constexpr bool kIsIm2col = Window::kRank > 0;
  static_assert(!kIsIm2col || kMulticast != Multicast::kA, "an im2col load is not multicast");
  static constexpr int kRows = kTileM, kCols = kTileN;
  static constexpr bool kNeedsManyRegisters = false;
  static constexpr bool kSwapAB = kTileM == 256;
  static_assert(!kSwapAB || kTileN == 64);
  static constexpr int kConsumerRows = kSwapAB ? 128 : 64, kConsumers = ceil_div(kTileM, kConsumerRows);
  // The producer is one warp. The rest of its warpgroup is there only where an epilogue is large.
  static constexpr int kThreads = kConsumers * kWarpgroup + (kTileM < 64 ? 32 : kWarpgroup);
  static constexpr int kMulticastBlocks = kMulticast == Multicast::kNone ? 1 : 2;
  // A pair of blocks covers this much of the output.
  static constexpr int kPairRows = kTileM * (kMulticast == Multicast::kB ? 2 : 1);
  static constexpr int kPairCols = kTileN * (kMulticast == Multicast::kA ? 2 : 1);
  static constexpr int kLoadRowsA = kTileM / (kMulticast == Multicast::kA ? 2 : 1);
  static constexpr int kRowsB = kTileN * kPartsOfB;
  static constexpr int kLoadRowsB = kRowsB / (kMulticast == Multicast::kB ? 2 : 1);

  struct Operands {
    CUtensorMap a, b;
    int m, n;
    int k_tiles;
    bool b_is_weight;
    Window window;
    BlockScales scales;
  };
  struct Stage {
    char bytes[(kStagedRows + kRowsB) * kTileRowBytes];

    STITCH_DEVICE char* a() { return bytes; }
    STITCH_DEVICE char* b() { return bytes + kStagedRows * kTileRowBytes; }
  };
  using State = PipelineState<kStages>;
  using Accumulator = float[kConsumerRows * kTileN / kWarpgroup];

  Stage stages[kStages];
  char read_as_junk_rows[max_of(16, (64 - kTileM - kTileN) * kTileRowBytes)];
  Pipeline<kStages> pipeline;

  static Operands describe(const Matmul<T>& matmul, const Window& window = {}) {
    if (matmul.m > INT32_MAX || matmul.n > INT32_MAX) throw Error("the matmul has too many rows or columns");
    Operands operands{.b = tensor_map(matmul.b.data, {matmul.k, matmul.n}, {matmul.b.pitch}, kLoadRowsB),
                      .m = int(matmul.m),
                      .n = int(matmul.n),
                      .b_is_weight = matmul.b_is_weight,
                      .window = window,
                      .scales = matmul.scales};
    if constexpr (kIsIm2col) {
      operands.a = im2col_map(matmul.a.data, window, matmul.m, kTileM);
      operands.k_tiles = Window::kTaps * k_tiles_per_tap();
    } else {
      operands.a = tensor_map(matmul.a.data, {matmul.k, matmul.m}, {matmul.a.pitch}, kLoadRowsA);
      operands.k_tiles = int(ceil_div(matmul.k, kTileRowElements<T>));
    }
    return operands;
  }

  // This block's tile, within the pair's at (`pair_row`, `pair_col`).
  STITCH_DEVICE static Work tile_of_pair(int pair_row, int pair_col, int first_k_tile, int end_k_tile) {
    const int side = kMulticastBlocks == 2 ? cluster_rank() % 2 : 0;
    return {pair_row * kPairRows + (kMulticast == Multicast::kB ? side * kTileM : 0),
            pair_col * kPairCols + (kMulticast == Multicast::kA ? side * kTileN : 0), first_k_tile,
            end_k_tile};
  }

  STITCH_DEVICE void init(const Operands& operands) {
    prefetch_tensor_map(operands.a);
    prefetch_tensor_map(operands.b);
    pipeline.init(1, 4 * kConsumers * kMulticastBlocks);
    pdl_launch_dependents();
  }

  // Loads a block's first tile. Weights do not depend on the previous kernel, so under PDL they load while it
  // finishes: a pipeline full of them, and `kPrefetch` k-tiles more into L2.
  //
  // The whole warp produces, so that its loop runs on the uniform registers that TMA reads. With small tiles,
  // that loop sets the pace.
  template <int kPrefetch = 0>
  STITCH_DEVICE void produce_first(const Operands& operands, Work work, PipelineState<kStages>& state) {
    const Loader loader{operands};
    const int prefilled = operands.b_is_weight ? min_of(kStages, work.end_k_tile - work.first_k_tile) : 0;
#pragma unroll 1
    for (int slot = 0; slot < prefilled; ++slot) {
      if (!elect_one()) continue;
      pipeline.full[slot].arrive_expect_tx(sizeof(Stage));
      load_b(loader, work, work.first_k_tile + slot, slot);
    }
    for (int k_tile = work.first_k_tile + prefilled;
         k_tile < min_of(work.end_k_tile, work.first_k_tile + prefilled + kPrefetch); ++k_tile) {
      if (elect_one())
        tma_prefetch(operands.b, k_offset_of(k_tile),
                     work.col + loader.template own_rows<kLoadRowsB, kTileN>());
    }
    const auto corner = corner_of(operands, work);
    pdl_wait();
#pragma unroll 1
    for (int slot = 0; slot < prefilled; ++slot, state.advance()) {
      if (elect_one()) load_a(loader, corner, work.first_k_tile + slot, slot);
    }
    work.first_k_tile += prefilled;
    produce(operands, work, state);
  }

  STITCH_DEVICE void produce(const Operands& operands, const Work& work, PipelineState<kStages>& state) {
    const Loader loader{operands};
    const auto corner = corner_of(operands, work);
#pragma unroll 1
    for (int k_tile = work.first_k_tile, end = warp_uniform(work.end_k_tile); k_tile < end;
         ++k_tile, state.advance()) {
      pipeline.producer_acquire(state);
      if (!elect_one()) continue;
      pipeline.full[state.slot].arrive_expect_tx(sizeof(Stage));
      load_b(loader, work, k_tile, state.slot);
      load_a(loader, corner, k_tile, state.slot);
    }
  }

  // Multiplies the k-tiles of `work`, at least 1. `overlapped(i)` runs while the i-th one's wgmmas do.
  template <class Sums, class Overlapped>
  STITCH_DEVICE void consume(Sums& acc, int consumer, const Operands&, const Work& work,
                             PipelineState<kStages>& state, Overlapped overlapped) {
    multiply(acc, consumer, work.end_k_tile - work.first_k_tile, state, overlapped,
             [&] { return stages[state.slot].a(); });
  }

  // `a_tile()` is where A lies for the k-tile that `state` stands on.
  template <bool kAfterCpAsync = false, class Sums, class LoopState, class Overlapped, class ATile>
  STITCH_DEVICE void multiply(Sums& acc, int consumer, int k_tile_count, LoopState& state,
                              Overlapped overlapped, ATile a_tile) {
    int previous = 0;
    for (int k_tile = 0; k_tile < k_tile_count; ++k_tile, state.advance()) {
      const uint64_t rows = smem_descriptor(a_tile() + consumer * kConsumerRows * kTileRowBytes);
      const uint64_t cols = smem_descriptor(stages[state.slot].b());
      const uint64_t a = kSwapAB ? cols : rows, b = kSwapAB ? rows : cols;
      pipeline.consumer_wait(state);
      if constexpr (kAfterCpAsync) fence_async_proxy();
      fence_operands(acc);
      wgmma_fence();
#pragma unroll
      for (int k_step = 0; k_step < 4; ++k_step)
        wgmma_ss<T>(acc, a + 2 * k_step, b + 2 * k_step, k_tile > 0 || k_step > 0);
      wgmma_commit();
      wgmma_wait<1>();
      if (k_tile > 0) release(previous);
      previous = state.slot;
      overlapped(k_tile);
    }
    wgmma_wait<0>();
    fence_operands(acc);
    release(previous);
  }

  // Stores a consumer warp's 16 rows of the accumulator in `tile`, as far as the first `rows` rows reach.
  template <int kPitch>
  STITCH_DEVICE static void store_tile(float (*tile)[kPitch], const Accumulator& acc, int warp, int rows) {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int pair = 0; pair < kTileN / 4; ++pair) {
      const int row = 16 * warp + lane / 4 + pair % 2 * 8;
      if (row >= rows) continue;
      *reinterpret_cast<float2*>(&tile[row][pair / 2 * 8 + lane % 4 * 2]) = {acc[2 * pair],
                                                                             acc[2 * pair + 1]};
    }
  }

  // The same, rounded, for all 16 rows.
  template <class Half, int kPitch>
  STITCH_DEVICE static void store_tile(Half (*tile)[kPitch], const Accumulator& acc, int warp, int)
    requires kIsHalf<Half>
  {
    uint32_t words[kTileN / 4];
    pack_fragment<Half>(words, acc);
    store_packed<kTileN>(tile, words, warp);
  }

  template <int kCount, class Half, int kPitch>
  STITCH_DEVICE static void store_packed(Half (*tile)[kPitch], const uint32_t* words, int warp) {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int col = 0; col < kCount; col += 16)
      stmatrix_x4(&tile[16 * warp + lane % 16][col + lane / 16 * 8], words + col / 4);
  }

  // Under swap-AB, a warp has 16 columns of its consumer's rows.
  template <int kPitch>
  STITCH_DEVICE static void store_swapped(T (*tile)[kPitch], const Accumulator& acc, int warp) {
    const int lane = threadIdx.x % 32;
    T* corner = &tile[warp / 4 * kConsumerRows + lane % 4 * 2][warp % 4 * 16 + lane / 4];
#pragma unroll
    for (int i = 0; i < kConsumerRows / 2; ++i)
      store(corner + (i / 4 * 8 + i % 2) * kPitch + i / 2 % 2 * 8, acc[i]);
  }

  // Consumers call this before they reuse the stages, which the other consumer may still be reading.
  STITCH_DEVICE static void sync_consumers() { sync_first_threads<kConsumers * kWarpgroup>(); }

 protected:
  STITCH_INLINE static constexpr int k_tiles_per_tap() {
    return ceil_div(Window::kChannels, kTileRowElements<T>);
  }

  // Where a k-tile starts in B. A tap's last one may reach into the next tap's weights, which then meet
  // zeros.
  STITCH_DEVICE static int k_offset_of(int k_tile) {
    if constexpr (kIsIm2col)
      return k_tile / k_tiles_per_tap() * Window::kChannels +
             k_tile % k_tiles_per_tap() * kTileRowElements<T>;
    else
      return k_tile * kTileRowElements<T>;
  }

  // Where A's tile starts. The second block of a pair may lie past the last row.
  STITCH_DEVICE static auto corner_of(const Operands& operands, const Work& work) {
    if constexpr (kIsIm2col)
      return operands.window.corner(min_of(work.row, operands.m - 1));
    else
      return work.row;
  }

  // What each load needs, worked out ahead of the loop.
  struct Loader {
    const Operands& operands;
    const int rank = kMulticastBlocks == 2 ? warp_uniform(cluster_rank()) : 0;
    const bool reads_b_once = kPartsOfB == 1 && warp_uniform(operands.m <= kPairRows);

    // Where this block's share of an operand's tile starts.
    template <int kLoaded, int kWhole>
    STITCH_DEVICE int own_rows() const {
      return kLoaded < kWhole ? (rank & 1) * kLoaded : 0;
    }
  };

  template <int kLoaded, int kWhole>
  STITCH_DEVICE void load(const Loader& loader, char* tile, const CUtensorMap& map, int row, int k_tile,
                          int slot, bool read_once) {
    const int own = loader.template own_rows<kLoaded, kWhole>(), k_offset = k_offset_of(k_tile);
    if constexpr (kLoaded == kWhole) {
      tma_load(tile, map, pipeline.full[slot], k_offset, row, read_once);
    } else {
      const auto pair = uint16_t(3 << (loader.rank & ~1));
      tma_load_multicast(tile + own * kTileRowBytes, map, pipeline.full[slot], k_offset, row + own, read_once,
                         pair);
    }
  }

  template <class Corner>
  STITCH_DEVICE void load_a(const Loader& loader, const Corner& corner, int k_tile, int slot) {
    if constexpr (kIsIm2col) {
      load_im2col<Window::kRank>(stages[slot].a(), loader.operands.a, pipeline.full[slot],
                                 k_tile % k_tiles_per_tap() * kTileRowElements<T>, corner,
                                 Window::tap_offset(k_tile / k_tiles_per_tap()));
    } else {
      load<kLoadRowsA, kTileM>(loader, stages[slot].a(), loader.operands.a, corner, k_tile, slot, false);
    }
  }

  STITCH_DEVICE void load_b(const Loader& loader, const Work& work, int k_tile, int slot) {
    load<kLoadRowsB, kRowsB>(loader, stages[slot].b(), loader.operands.b, work.col * kPartsOfB, k_tile, slot,
                             loader.reads_b_once);
  }

  // Frees a slot. Under multicast both blocks refill it, so both must hear.
  STITCH_DEVICE void release(int slot) {
    const int lane = threadIdx.x % 32;
    if (lane >= kMulticastBlocks) return;
    if constexpr (kMulticastBlocks == 1)
      pipeline.empty[slot].arrive();
    else
      pipeline.empty[slot].arrive_remote((cluster_rank() & ~1) + lane);
  }
};

}  // namespace stitch::sm90
