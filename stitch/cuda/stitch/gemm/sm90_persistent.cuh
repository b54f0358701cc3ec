// A persistent, warp-specialised GEMM for sm_90, for outputs of many tiles.
//
// Each block stays on its SM and works through tiles. The consumers store a finished tile in shared memory
// and go straight on, while `kEpilogueWarps` other warps run its epilogue.
#pragma once

#include <stitch/gemm/sm90_narrow_loop.cuh>
#include <stitch/gemm/sm90_tile_scheduler.cuh>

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

// Each thread's registers: at the launch, and in the consumers and the other warps once they have traded.
template <class Loop, int kParts, int kEpilogueWarps>
struct PersistentRegisters {
  static constexpr int kGroups = kPersistentThreads<Loop, kEpilogueWarps> / kWarpgroup;
  static constexpr int kAtLaunch = 512 / kGroups / 8 * 8;
  static constexpr int kHeld = sizeof(typename Loop::Accumulator) / 4 + (kParts == 2 ? Loop::kCols / 8 : 0);
  static constexpr int kConsumer = Loop::kNeedsManyRegisters ? 200 : ceil_div(kHeld, 8) * 8 + 32;
  static constexpr bool kAreTraded = Loop::kConsumers == 2 && kConsumer > kAtLaunch;
  static constexpr int kOther =
      kAreTraded ? (kGroups * kAtLaunch - 2 * kConsumer) / (kGroups - 2) / 8 * 8 : kAtLaunch;
};

template <class Body, class Loop, int kGroupM, int kParts, int kEpilogueWarps>
__global__ void __launch_bounds__((kPersistentThreads<Loop, kEpilogueWarps>), 1)
    persistent_gemm_kernel(const __grid_constant__ typename Loop::Operands operands, const Body body) {
  using T = typename Loop::Output;
  using Storage = PersistentStorage<Loop, kParts>;
  constexpr int kConsumerWarps = 4 * Loop::kConsumers, kProducerWarp = kConsumerWarps + kEpilogueWarps;
  using Registers = PersistentRegisters<Loop, kParts, kEpilogueWarps>;
  static_assert(kEpilogueWarps % 4 == 3 && Registers::kOther >= 64);
  Storage& shared = shared_storage_in_register<Storage>();
  const int warp = warp_index();
  if (threadIdx.x == 0) {
    init_main_loop(shared.loop, operands);
    shared.epilogue_pipeline.init(32 * kConsumerWarps, 32 * kEpilogueWarps);
  }
  fence_mbarrier_init_and_sync<(Loop::kMulticastBlocks > 1)>();

  const TileScheduler<Loop, kGroupM> tiles(operands);
  const int first = blockIdx.x / Loop::kMulticastBlocks, stride = gridDim.x / Loop::kMulticastBlocks;
  if (first >= tiles.count()) return;
  const int last = tiles.count() - 1 - unsigned(tiles.count() - 1 - first) % stride;
  typename Loop::State stage;
  PipelineState<1> epilogue_state;
  const auto output_of = [&](const typename Storage::Part& held, int index, int part) {
    return tiles.template output<Storage::kCols, typename Body::Index>(index, held[0], Storage::kPitch,
                                                                       part * Storage::kCols);
  };
  constexpr int kInFlight = Registers::kOther > 104 ? 4 : Registers::kOther > 96 ? 3 : 2;
  // Nothing is left to hide the last epilogue behind, so the consumers help with it.
  const auto finish_last_tile = [&] {
    shared.epilogue_pipeline.consumer_wait(epilogue_state);
#pragma unroll 1
    for (int part = 0; part < kParts; ++part) {
      run_epilogue<kInFlight>(body, output_of(part ? shared.spare() : shared.output, last, part), threadIdx.x,
                              32 * kProducerWarp);
    }
  };

  if (warp < kConsumerWarps) {
    if constexpr (Registers::kAreTraded) setmaxnreg_inc<Registers::kConsumer>();
    shared.loop.wait_for_previous_kernel();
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
    if constexpr (Registers::kAreTraded) setmaxnreg_dec<Registers::kOther>();
    if (warp != kProducerWarp) {
      const bool prefetches = warp == kConsumerWarps;
      if (prefetches) prefetch_columns(body, tiles[first].col, Loop::kCols);
      pdl_wait();
      for (int index = first; index <= last; index += stride) {
        if (prefetches) {
          const auto tile = output_of(shared.output, index, 0);
          if (index > first) prefetch_columns(body, tile.col, Loop::kCols);
          prefetch_rows(body, tile.row, tile.rows);
        }
#pragma unroll 1
        for (int part = 0; index < last && part < kParts; ++part, epilogue_state.advance()) {
          shared.epilogue_pipeline.consumer_wait(epilogue_state);
          run_epilogue<kInFlight>(body, output_of(shared.output, index, part),
                                  threadIdx.x - 32 * kConsumerWarps, 32 * kEpilogueWarps);
          shared.epilogue_pipeline.empty[0].arrive();
        }
      }
      finish_last_tile();
    } else {
      shared.loop.produce_first(operands, tiles[first], stage);
      for (int index = first + stride; index <= last; index += stride)
        shared.loop.produce(operands, tiles[index], stage);
      shared.loop.drain(stage);
    }
  }
}

template <class Body, class Loop, int kGroupM, int kParts, int kEpilogueWarps>
class PersistentStep : public ScheduledStep<Body, Loop, kGroupM> {
  static constexpr size_t kSharedBytes = sizeof(PersistentStorage<Loop, kParts>);

 public:
  void prepare(const Binding& binding) override {
    if (this->schedule(binding))
      allow_shared_bytes(persistent_gemm_kernel<Body, Loop, kGroupM, kParts, kEpilogueWarps>, kSharedBytes);
  }

  void launch(cudaStream_t stream) const override {
    launch_pdl(
        persistent_gemm_kernel<Body, Loop, kGroupM, kParts, kEpilogueWarps>,
        {this->blocks_, kPersistentThreads<Loop, kEpilogueWarps>, kSharedBytes, Loop::kMulticastBlocks},
        stream, this->operands_, this->body_);
  }
};

template <class Body, int kTileM, int kTileN, int kStages, Multicast kMulticast, int kGroupM, int kParts,
          int kEpilogueWarps = 3>
using PersistentGemm =
    PersistentStep<Body, LoopOf<Body, kTileM, kTileN, kStages, kMulticast>, kGroupM, kParts, kEpilogueWarps>;

}  // namespace stitch::sm90
