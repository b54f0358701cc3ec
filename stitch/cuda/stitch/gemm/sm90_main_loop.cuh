// The warp-specialised main loop of the sm_90 GEMMs and implicit-GEMM convolutions.
//
// A producer warp fills a pipeline of k-tiles by TMA, and a consumer warpgroup for each 64 rows multiplies
// them by wgmma. A k-tile is 128 bytes of K. A supertile is the output of the blocks that multicast to
// each other; without multicast it is a single tile.
#pragma once

#include <stitch/conv/sm90_im2col.cuh>
#include <stitch/gemm/epilogue.cuh>
#include <stitch/gemm/sm90_operand_tile.cuh>
#include <stitch/ptx/pipeline.cuh>
#include <stitch/ptx/wgmma.cuh>

namespace stitch::sm90 {

// An SM takes in about 64 bytes a cycle.
constexpr int kCyclesToLoadARow = kTileRowBytes / 64;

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
  static constexpr int kRows = kTileM, kCols = kTileN;
  static constexpr bool kNeedsManyRegisters = false;
  static constexpr bool kSwapAB = kTileM == 256 && kTileN == 64;
  static constexpr int kConsumerRows = kSwapAB ? 128 : 64, kConsumers = ceil_div(kTileM, kConsumerRows);
  // The producer is one warp. The rest of its warpgroup is there only where an epilogue is large.
  static constexpr int kThreads = kConsumers * kWarpgroup + (kTileM < 64 ? 32 : kWarpgroup);
  static constexpr int kBlocksDown = kMulticast == Multicast::kBoth ? 4 : kMulticast == Multicast::kB ? 2 : 1;
  static constexpr int kBlocksAcross = kMulticast == Multicast::kBoth || kMulticast == Multicast::kA ? 2 : 1;
  static constexpr int kMulticastBlocks = kBlocksDown * kBlocksAcross;
  static constexpr int kSupertileRows = kTileM * kBlocksDown, kSupertileCols = kTileN * kBlocksAcross;
  static constexpr int kRowsB = kTileN * kPartsOfB;
  static constexpr int kLoadRowsA = kTileM / kBlocksAcross, kLoadRowsB = kRowsB / kBlocksDown;
  static_assert(kLoadRowsA % 8 == 0 && kLoadRowsB % 8 == 0, "a box starts where the swizzle does");
  static_assert(!kIsIm2col || kBlocksAcross == 1, "an im2col load is not multicast");
  // Rows that an edge leaves out hold junk, which an emulated GEMM would take for overflows.
  static constexpr bool kHasEdgeB = kPartsOfB == 1, kHasEdgeA = kHasEdgeB && !kIsIm2col;

  struct Operands {
    CUtensorMap a, b;
    int m, n;
    int k_tiles;
    bool b_is_weight;
    Window window;
    BlockScales scales;
    CUtensorMap edge_a, edge_b;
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
  Mbarrier previous_kernel_done;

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
    if constexpr (kHasEdgeA) operands.edge_a = edge_map<kLoadRowsA>(matmul.a, matmul.m, matmul.k);
    if constexpr (kHasEdgeB) operands.edge_b = edge_map<kLoadRowsB>(matmul.b, matmul.n, matmul.k);
    return operands;
  }

  // This block's tile, within the supertile at (`super_row`, `super_col`).
  STITCH_DEVICE static Work tile_in_supertile(int super_row, int super_col, int first_k_tile,
                                              int end_k_tile) {
    const int rank = kMulticastBlocks > 1 ? cluster_rank() : 0;
    return {super_row * kSupertileRows + rank % kBlocksDown * kTileM,
            super_col * kSupertileCols + rank / kBlocksDown % kBlocksAcross * kTileN, first_k_tile,
            end_k_tile};
  }

  // `readers` are the warpgroups that multiply each k-tile.
  STITCH_DEVICE void init(const Operands& operands, int readers = kConsumers) {
    prefetch_tensor_map(operands.a);
    prefetch_tensor_map(operands.b);
    pipeline.init(1, 4 * readers * kMulticastBlocks);
  }

  // The consumers' `pdl_wait`, which also tells the producer. Only now may the next kernel start: GEMMs that
  // waited several kernels ahead would hold the SMs that the kernels between them need.
  STITCH_DEVICE void wait_for_previous_kernel() {
    pdl_wait();
    if (threadIdx.x == 0) previous_kernel_done.arrive();
    pdl_launch_dependents();
  }

  // Loads a block's first tile. Weights do not depend on the previous kernel, so under PDL they load while it
  // finishes: up to a pipeline full of them, and `kPrefetch` k-tiles more into L2. They are asked for no
  // faster than they arrive, or the first k-tile's A would queue behind them.
  //
  // The whole warp produces, so that its loop runs on the uniform registers that TMA reads. With small tiles,
  // that loop sets the pace.
  template <int kPrefetch = 0>
  STITCH_DEVICE void produce_first(const Operands& operands, Work work, PipelineState<kStages>& state) {
    const Loader loader{operands};
    const auto [a, b, bytes] = sources_of(loader, work);
    const int weight_k_tiles = operands.b_is_weight ? work.end_k_tile - work.first_k_tile : 0;
    int prefilled = 0;
#pragma unroll 1
    while (prefilled < min_of(kStages, weight_k_tiles)) {
      if (elect_one()) {
        pipeline.full[prefilled].arrive_expect_tx(bytes);
        load_b(loader, b, work.first_k_tile + prefilled, prefilled);
      }
      ++prefilled;
      if (previous_kernel_done.completes_within(kRowsB * kCyclesToLoadARow)) break;
    }
    for (int k_tile = kStages; prefilled == kStages && k_tile < min_of(weight_k_tiles, kStages + kPrefetch);
         ++k_tile) {
      if (elect_one()) tma_prefetch(*b.map, k_offset_of(work.first_k_tile + k_tile), b.row);
    }
    pdl_wait();
#pragma unroll 1
    for (int slot = 0; slot < prefilled; ++slot, state.advance()) {
      if (elect_one()) load_a(loader, a, work.first_k_tile + slot, slot);
    }
    work.first_k_tile += prefilled;
    produce(operands, work, state);
  }

  STITCH_DEVICE void produce(const Operands& operands, const Work& work, PipelineState<kStages>& state) {
    const Loader loader{operands};
    const auto [a, b, bytes] = sources_of(loader, work);
#pragma unroll 1
    for (int k_tile = work.first_k_tile, end = warp_uniform(work.end_k_tile); k_tile < end;
         ++k_tile, state.advance()) {
      pipeline.producer_acquire(state);
      if (!elect_one()) continue;
      pipeline.full[state.slot].arrive_expect_tx(bytes);
      load_b(loader, b, k_tile, state.slot);
      load_a(loader, a, k_tile, state.slot);
    }
  }

  // The producer's last act. Under multicast it waits for the other blocks' last arrivals, which would fault
  // if this block had left. A relaxed cluster barrier can overtake them.
  STITCH_DEVICE void drain(PipelineState<kStages> state) const {
#pragma unroll 1
    for (int slot = 0; kMulticastBlocks > 1 && slot < kStages; ++slot, state.advance())
      pipeline.producer_acquire(state);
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

  // Where an im2col tile starts. A cluster's later blocks may lie past the last row.
  STITCH_DEVICE static auto corner_of(const Operands& operands, const Work& work) {
    return operands.window.corner(min_of(work.row, operands.m - 1));
  }

  // What each load needs, worked out ahead of the loop.
  struct Loader {
    const Operands& operands;
    const int rank = kMulticastBlocks > 1 ? warp_uniform(cluster_rank()) : 0;
    const bool reads_b_once = kPartsOfB == 1 && warp_uniform(operands.m <= kSupertileRows);

    // Which share of each operand's tile this block loads.
    STITCH_DEVICE int share_of_a() const { return rank / kBlocksDown % kBlocksAcross; }
    STITCH_DEVICE int share_of_b() const { return rank % kBlocksDown; }
  };

  // The loads of a tile's k-tiles, and the bytes that arrive for each.
  STITCH_DEVICE static auto sources_of(const Loader& loader, const Work& work) {
    const Operands& operands = loader.operands;
    const auto b = OperandTile<kLoadRowsB, kBlocksDown, kHasEdgeB>{work.col * kPartsOfB, operands.n};
    const auto a = OperandTile<kLoadRowsA, kBlocksAcross, kHasEdgeA>{work.row, operands.m};
    const auto from_a = [&] {
      if constexpr (kIsIm2col)
        return corner_of(operands, work);
      else
        return a.box(loader.share_of_a(), operands.a, operands.edge_a);
    }();
    struct Sources {
      decltype(from_a) a;
      Box b;
      int bytes;
    };
    return Sources{from_a, b.box(loader.share_of_b(), operands.b, operands.edge_b), a.bytes() + b.bytes()};
  }

  // `share` is this block's among the `kShares` that multicast the tile, whose ranks are `kApart`.
  template <int kLoaded, int kShares, int kApart>
  STITCH_DEVICE void load(const Loader& loader, char* tile, const Box& box, int share, int k_tile, int slot,
                          bool read_once) {
    if constexpr (kShares == 1) {
      tma_load(tile, *box.map, pipeline.full[slot], k_offset_of(k_tile), box.row, read_once);
    } else {
      constexpr int kBlocks = ((1 << kShares * kApart) - 1) / ((1 << kApart) - 1);
      tma_load_multicast(tile + share * kLoaded * kTileRowBytes, *box.map, pipeline.full[slot],
                         k_offset_of(k_tile), box.row, read_once, kBlocks << (loader.rank - share * kApart));
    }
  }

  template <class Source>
  STITCH_DEVICE void load_a(const Loader& loader, const Source& from, int k_tile, int slot) {
    if constexpr (kIsIm2col) {
      load_im2col<Window::kRank>(stages[slot].a(), loader.operands.a, pipeline.full[slot],
                                 k_tile % k_tiles_per_tap() * kTileRowElements<T>, from,
                                 Window::tap_offset(k_tile / k_tiles_per_tap()));
    } else {
      load<kLoadRowsA, kBlocksAcross, kBlocksDown>(loader, stages[slot].a(), from, loader.share_of_a(),
                                                   k_tile, slot, false);
    }
  }

  STITCH_DEVICE void load_b(const Loader& loader, const Box& box, int k_tile, int slot) {
    load<kLoadRowsB, kBlocksDown, 1>(loader, stages[slot].b(), box, loader.share_of_b(), k_tile, slot,
                                     loader.reads_b_once);
  }

  // The same in whole boxes, for a loop that counts on all of a stage's bytes.
  STITCH_DEVICE void load_b(const Loader& loader, const Work& work, int k_tile, int slot) {
    load_b(loader, Box{&loader.operands.b, work.col + loader.share_of_b() * kLoadRowsB}, k_tile, slot);
  }

  // Frees a slot. Under multicast other blocks refill it too, so they must hear.
  STITCH_DEVICE void release(int slot) {
    const int lane = threadIdx.x % 32;
    if (lane >= kMulticastBlocks) return;
    if constexpr (kMulticastBlocks == 1)
      pipeline.empty[slot].arrive();
    else
      pipeline.empty[slot].arrive_remote((cluster_rank() & -kMulticastBlocks) + lane);
  }
};

// One thread calls this, for any of the main loops.
template <class Loop, class... Settings>
STITCH_DEVICE void init_main_loop(Loop& loop, const typename Loop::Operands& operands, Settings... settings) {
  loop.previous_kernel_done.init(1);
  loop.init(operands, settings...);
}

}  // namespace stitch::sm90
