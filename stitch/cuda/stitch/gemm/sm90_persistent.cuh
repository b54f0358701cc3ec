// A persistent, warp-specialised GEMM for sm_90, for outputs of many tiles.
//
// Each block stays on its SM and works through tiles. The consumers store a finished tile in shared memory
// and go straight on, while `kEpilogueWarps` other warps run its epilogue.
#pragma once

#include <stitch/gemm/sm90_narrow_loop.cuh>

namespace stitch::sm90 {

// With the producer, the epilogue's warps make whole warpgroups.
template <class Loop, int kEpilogueWarps>
constexpr int kPersistentThreads = Loop::kConsumers * kWarpgroup + 32 * (kEpilogueWarps + 1);

// The kernel's shared memory. With two `kParts`, a tile is handed over half at a time, which leaves room for
// another stage. The right half waits in the consumers' registers, rounded, until the next main loop is half
// done.
template <class Loop, int kParts>
struct PersistentStorage {
  using T = typename Loop::Output;
  static constexpr int kCols = Loop::kCols / kParts;
  // The padding spreads a column over the banks.
  static constexpr int kPitch = kCols + 16 / sizeof(T);
  using Part = T[Loop::kRows][kPitch];
  static_assert(kParts == 1 || kIsHalf<T>);

  Loop loop;
  alignas(16) Part output;
  Pipeline<1> epilogue_pipeline;

  // Where the last tile's right half goes, as no main loop follows.
  STITCH_DEVICE Part& spare() { return *reinterpret_cast<Part*>(loop.stages); }

  STITCH_DEVICE static void store_tile(Part& part, const uint32_t* words, int warp) {
    Loop::template store_packed<kCols>(part, words, warp);
  }
};

// Grouped rasterisation: goes down `kGroupM` tile rows before moving right, so that tiles in flight share L2.
template <class Loop, int kGroupM>
struct TileScheduler {
  static constexpr int kPairsInGroup = ceil_div(kGroupM * Loop::kRows, Loop::kPairRows);
  int m, down, across, k_tiles;

  STITCH_INLINE explicit TileScheduler(const typename Loop::Operands& operands)
      : m(operands.m),
        down(ceil_div(operands.m, Loop::kPairRows)),
        across(ceil_div(operands.n, Loop::kPairCols)),
        k_tiles(operands.k_tiles) {}

  STITCH_INLINE int count() const { return down * across; }

  STITCH_DEVICE Work operator[](int index) const {
    const int top = index / (kPairsInGroup * across) * kPairsInGroup;
    const int height = min_of(kPairsInGroup, down - top), inside = index - top * across;
    return Loop::tile_of_pair(top + inside % height, inside / height, 0, k_tiles);
  }

  // The columns of a tile from `first_col`, which lie at `data`.
  template <int kCols, class Index, class T>
  STITCH_DEVICE OutputTile<T, kCols, Index> output(int index, const T* data, int pitch, int first_col) const {
    const Work work = (*this)[index];
    return {data, pitch, work.row, work.col + first_col, min_of(Loop::kRows, m - work.row)};
  }
};

template <class Body, class Loop, int kGroupM, int kParts, int kEpilogueWarps>
__global__ void __launch_bounds__((kPersistentThreads<Loop, kEpilogueWarps>), 1)
    persistent_gemm_kernel(const __grid_constant__ typename Loop::Operands operands, const Body body) {
  using T = typename Loop::Output;
  using Storage = PersistentStorage<Loop, kParts>;
  constexpr int kConsumerWarps = 4 * Loop::kConsumers, kProducerWarp = kConsumerWarps + kEpilogueWarps;
  constexpr bool kUsesSetmaxnreg = (kParts == 2 || Loop::kNeedsManyRegisters) && Loop::kConsumers == 2;
  static_assert(kEpilogueWarps % 4 == 3 && (kEpilogueWarps == 3 || !kUsesSetmaxnreg));
  Storage& shared = shared_storage_in_register<Storage>();
  const int warp = warp_index();
  if (threadIdx.x == 0) {
    shared.loop.init(operands);
    shared.epilogue_pipeline.init(32 * kConsumerWarps, 32 * kEpilogueWarps);
  }
  fence_mbarrier_init_and_sync<Loop::kMulticastBlocks == 2>();

  const TileScheduler<Loop, kGroupM> tiles(operands);
  const int first = blockIdx.x / Loop::kMulticastBlocks, stride = gridDim.x / Loop::kMulticastBlocks;
  if (first >= tiles.count()) return;
  const int last = first + (tiles.count() - 1 - first) / stride * stride;
  typename Loop::State stage;
  PipelineState<1> epilogue_state;
  const auto finish = [&](const typename Storage::Part& held, int index, int part, int thread, int threads) {
    const auto tile = tiles.template output<Storage::kCols, typename Body::Index>(
        index, held[0], Storage::kPitch, part * Storage::kCols);
    run_epilogue<kEpilogueWarps == 3 ? 4 - kUsesSetmaxnreg : 2>(body, tile, thread, threads);
  };
  // Nothing is left to hide the last epilogue behind, so the consumers help with it.
  const auto finish_last_tile = [&] {
    if (warp != kProducerWarp) {
      shared.epilogue_pipeline.consumer_wait(epilogue_state);
#pragma unroll 1
      for (int part = 0; part < kParts; ++part)
        finish(part ? shared.spare() : shared.output, last, part, threadIdx.x, 32 * kProducerWarp);
    }
    if constexpr (Loop::kMulticastBlocks == 2) sync_cluster_before_exit();
  };

  if (warp < kConsumerWarps) {
    if constexpr (kUsesSetmaxnreg) setmaxnreg_inc<200>();
    pdl_wait();
    uint32_t words[Loop::kCols / 4];
    const uint32_t* right_half = words + Loop::kCols / 8;
    for (int index = first; index <= last; index += stride) {
      typename Loop::Accumulator acc;
      shared.loop.consume(acc, warp / 4, operands, tiles[index], stage, [&](int k_tile) {
        if (kParts == 1 || index == first || k_tile != operands.k_tiles / 2) return;
        shared.epilogue_pipeline.producer_acquire(epilogue_state);
        Storage::store_tile(shared.output, right_half, warp);
        shared.epilogue_pipeline.full[0].arrive();
        epilogue_state.advance();
      });
      shared.epilogue_pipeline.producer_acquire(epilogue_state);
      if constexpr (Loop::kSwapAB) {
        Loop::store_swapped(shared.output, acc, warp);
      } else if constexpr (kIsHalf<T>) {
        pack_fragment<T>(words, acc);
        Storage::store_tile(shared.output, words, warp);
      } else {
        Loop::store_tile(shared.output, acc, warp, Loop::kRows);
      }
      if (kParts == 2 && index == last) {
        Loop::sync_consumers();
        Storage::store_tile(shared.spare(), right_half, warp);
      }
      shared.epilogue_pipeline.full[0].arrive();
      if (index < last) epilogue_state.advance();
    }
    finish_last_tile();
  } else {
    if constexpr (kUsesSetmaxnreg) setmaxnreg_dec<104>();
    if (warp != kProducerWarp) {
      pdl_wait();
      for (int iteration = 0; iteration < (last - first) / stride * kParts;
           ++iteration, epilogue_state.advance()) {
        shared.epilogue_pipeline.consumer_wait(epilogue_state);
        finish(shared.output, first + iteration / kParts * stride, iteration % kParts,
               threadIdx.x - 32 * kConsumerWarps, 32 * kEpilogueWarps);
        shared.epilogue_pipeline.empty[0].arrive();
      }
    } else {
      shared.loop.produce_first(operands, tiles[first], stage);
      for (int index = first + stride; index <= last; index += stride)
        shared.loop.produce(operands, tiles[index], stage);
    }
    __syncwarp();
    finish_last_tile();
  }
}

template <class Body, class Loop, int kGroupM, int kParts, int kEpilogueWarps>
class PersistentStep : public Step {
  static constexpr size_t kSharedBytes = sizeof(PersistentStorage<Loop, kParts>);

 public:
  void prepare(const Binding& binding) override {
    body_ = Body::bind(binding);
    const auto matmul = body_.matmul();
    blocks_ = 0;
    if (matmul.m == 0 || matmul.n == 0) return;
    operands_ = Loop::describe(matmul, window_of(body_));
    blocks_ =
        min_of(TileScheduler<Loop, kGroupM>(operands_).count(), binding.sm_count / Loop::kMulticastBlocks) *
        Loop::kMulticastBlocks;
    allow_shared_bytes(persistent_gemm_kernel<Body, Loop, kGroupM, kParts, kEpilogueWarps>, kSharedBytes);
  }

  void launch(cudaStream_t stream) const override {
    launch_pdl(persistent_gemm_kernel<Body, Loop, kGroupM, kParts, kEpilogueWarps>,
               {blocks_, kPersistentThreads<Loop, kEpilogueWarps>, kSharedBytes, Loop::kMulticastBlocks},
               stream, operands_, body_);
  }

 private:
  typename Loop::Operands operands_{};
  Body body_{};
  unsigned blocks_ = 0;
};

template <class Body, int kTileM, int kTileN, int kStages, Multicast kMulticast, int kGroupM, int kParts,
          int kEpilogueWarps = 3>
using PersistentGemm =
    PersistentStep<Body, LoopOf<Body, kTileM, kTileN, kStages, kMulticast>, kGroupM, kParts, kEpilogueWarps>;

}  // namespace stitch::sm90
