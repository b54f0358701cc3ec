// A ping-pong GEMM for sm_90: persistent, with two consumer warpgroups that take every other tile.
//
// Each runs its tile's epilogue while the other multiplies. No whole output tile lies in shared memory, which
// leaves more stages than the persistent GEMM has, above all in TF32.
#pragma once

#include <stitch/gemm/sm90_tile_scheduler.cuh>

namespace stitch::sm90 {

// The kernel's shared memory.
template <class Body, int kTileM, int kTileN, int kStages, Multicast kMulticast>
struct PingPongStorage {
  using T = typename Body::Element;
  using Loop = MainLoop<T, kTileM, kTileN, kStages, kMulticast, WindowOf<Body>>;
  // A tile's blocks of 64 rows.
  static constexpr int kBlocks = kTileM / 64;
  static_assert(kTileM == 64 || kTileM == 128);
  using Accumulator = float[kBlocks][kTileN / 2];
  // The padding spreads a column over the banks.
  static constexpr int kPitch = kTileN + 8, kSliceRows = kTileN * sizeof(T) <= 256 ? 16 : 8;

  Loop loop;
  // Each warp passes its rows to the epilogue through its own slice.
  alignas(16) T slices[8][kSliceRows][kPitch];
  Pipeline<1> turns;

  // Runs the epilogue on a warp's rows: 16 of each block, from `top`.
  STITCH_DEVICE void finish(const Body& body, const Accumulator& acc, int warp, int top, int col, int m) {
    using Pair = Word<2 * sizeof(T)>;
    Pair pairs[kBlocks][kTileN / 4];
#pragma unroll
    for (int i = 0; i < kBlocks * kTileN / 4; ++i) {
      const float* from = &acc[i / (kTileN / 4)][i % (kTileN / 4) * 2];
      store<2>(reinterpret_cast<T*>(&pairs[i / (kTileN / 4)][i % (kTileN / 4)]),
               per_element<2>([&](int element) { return from[element]; }));
    }
    const int lane = threadIdx.x % 32;
#pragma unroll 1
    for (int first = 0; first < 16 * kBlocks; first += kSliceRows) {
      const int row = top + first / 16 * 64 + first % 16;
      if (row >= m) break;
      __syncwarp();
#pragma unroll
      for (int group = 0; group < 2 * kBlocks; ++group) {
        const unsigned own = 8 * group + lane / 4 - first;
        if (own >= kSliceRows) continue;
        Pair* to = reinterpret_cast<Pair*>(slices[warp][own]) + lane % 4;
#pragma unroll
        for (int j = 0; j < kTileN / 8; ++j) to[4 * j] = pairs[group / 2][2 * j + group % 2];
      }
      __syncwarp();
      const OutputTile<T, kTileN, typename Body::Index> slice{slices[warp][0], kPitch, row, col,
                                                              min_of(kSliceRows, m - row)};
      constexpr int kEach = ceil_div(kSliceRows * kTileN / (Body::kVector * Body::kRatio), 32);
      run_epilogue<ceil_div(kEach, ceil_div(kEach, 4))>(body, slice, lane, 32);
    }
  }
};

template <class Body, class Storage, int kGroupM>
__global__ void __launch_bounds__(3 * kWarpgroup, 1)
    ping_pong_gemm_kernel(const __grid_constant__ typename Storage::Loop::Operands operands,
                          const Body body) {
  using Loop = typename Storage::Loop;
  Storage& shared = shared_storage_in_register<Storage>();
  const int warp = warp_index();
  if (threadIdx.x == 0) {
    init_main_loop(shared.loop, operands, 1);
    shared.turns.init(4, 4);
  }
  fence_mbarrier_init_and_sync<(Loop::kMulticastBlocks > 1)>();

  const TileScheduler<Loop, kGroupM> tiles(operands);
  const int first = blockIdx.x / Loop::kMulticastBlocks, stride = gridDim.x / Loop::kMulticastBlocks;
  typename Loop::State stage;
  if (warp < 8) {
    setmaxnreg_inc<232>();
    const int consumer = warp / 4;
    PipelineState<1> turn;
    // The turn passes with the last k-tile's wgmmas under way, so that the tensor cores never wait.
    const auto pass_turn = [&](int k_tile) {
      if (k_tile == operands.k_tiles - 1 && threadIdx.x % 32 == 0)
        (consumer ? shared.turns.empty : shared.turns.full)->arrive();
    };
    stage.skip(consumer * operands.k_tiles);
    shared.loop.wait_for_previous_kernel();
    for (int index = first + consumer * stride; index < tiles.count(); index += 2 * stride, turn.advance()) {
      const Work work = tiles[index];
      if (warp % 4 == 0) prefetch_columns(body, work.col, Loop::kCols);
      if (warp % 4 == 1) prefetch_rows(body, work.row, min_of(Loop::kRows, operands.m - work.row));
      (consumer ? shared.turns.full : shared.turns.empty)->wait(turn.phase ^ !consumer);
      // Left unset, it would keep its registers through the epilogue.
      typename Storage::Accumulator acc = {};
      shared.loop.consume(acc, 0, operands, work, stage, pass_turn);
      stage.skip(operands.k_tiles);
      shared.finish(body, acc, warp, work.row + warp % 4 * 16, work.col, operands.m);
    }
  } else {
    setmaxnreg_dec<40>();
    if (warp == 8) {
      shared.loop.produce_first(operands, tiles[first], stage);
      for (int index = first + stride; index < tiles.count(); index += stride)
        shared.loop.produce(operands, tiles[index], stage);
      shared.loop.drain(stage);
    }
  }
}

template <class Body, int kTileM, int kTileN, int kStages, Multicast kMulticast, int kGroupM>
class PingPongGemm
    : public ScheduledStep<Body, typename PingPongStorage<Body, kTileM, kTileN, kStages, kMulticast>::Loop,
                           kGroupM> {
  using Storage = PingPongStorage<Body, kTileM, kTileN, kStages, kMulticast>;
  using Loop = typename Storage::Loop;
  static constexpr auto kKernel = ping_pong_gemm_kernel<Body, Storage, kGroupM>;

 public:
  void prepare(const Binding& binding) override {
    if (this->schedule(binding)) allow_shared_bytes(kKernel, sizeof(Storage));
  }

  void launch(cudaStream_t stream) const override {
    launch_pdl(kKernel, {this->blocks_, 3 * kWarpgroup, sizeof(Storage), Loop::kMulticastBlocks}, stream,
               this->operands_, this->body_);
  }
};

}  // namespace stitch::sm90
