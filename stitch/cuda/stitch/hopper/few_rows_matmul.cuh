// A matmul of a few rows with a large weight. Its time is that of reading the weight, and of its two ends.
//
// The weights are the tall operand of mma.sync, so no junk rows are multiplied, and a ring that filled while
// the kernel before was running drains far faster than memory delivers. A stage is `kSlabs` tiles deep, and
// each has its own warps. The blocks of a cluster divide the depth, and send their sums to the first.
#pragma once

#include <stitch/hopper/awaited_tile.cuh>
#include <stitch/hopper/tma.cuh>

namespace stitch::hopper {

constexpr int largest_divisor(int number, int most) {
  return number % most == 0 ? most : largest_divisor(number, most - 1);
}

// With `kLate`, the next kernel may start only as the last weights are asked for. Its own then fill the gap
// between the two, and hold up nothing before that.
template <class Body, int kTileM, int kTileN, int kSlabs, int kStages, int kSplit, bool kLate>
struct FewRowsKernel {
  using T = typename Body::Element;
  static constexpr int kAcross = largest_divisor(kTileN / 16, 8 / kSlabs), kGroups = kTileN / 16 / kAcross;
  static constexpr int kConsumerWarps = kAcross * kSlabs, kProducerWarp = kConsumerWarps + kTileM / 4;
  static constexpr int kThreads = 32 * (kProducerWarp + 1), kPitch = kTileN + 4, kQuads = kTileN / 4;
  static constexpr int kStageDepth = kSlabs * kTileRowElements<T>, kLateLead = 3;

  struct Stage {
    char weights[kSlabs][kTileN][kTileRowBytes], rows[kSlabs][kTileM][kTileRowBytes];
  };
  using Sums = float[kTileM][kPitch];
  using Fragments = float[kGroups][kTileM / 8][4];
  struct Storage {
    Stage stages[kStages];
    alignas(16) float inbox[greatest((kSplit - 1) * kTileM, 1)][kPitch];
    Ring<kStages> ring;
    Barrier met, arrived, ready;

    // One for each slab.
    STITCH_DEVICE Sums* sums() { return reinterpret_cast<Sums*>(stages); }
  };
  static_assert(kSlabs * sizeof(Sums) <= sizeof(Storage::stages));
  struct Work {
    int row, col, rows, part, first_step, steps;
  };

  CUtensorMap rows_map, weights_map;
  Body body;
  int m, depth_steps;
  bool b_is_weight;

  STITCH_DEVICE void run(Storage& shared) const {
    const int warp = warp_index(), part = blockIdx.x % kSplit, row = blockIdx.y * kTileM;
    const int first_step = depth_steps * part / kSplit,
              steps = depth_steps * (part + 1) / kSplit - first_step;
    const Work work{row, int(blockIdx.x / kSplit * kTileN), least(kTileM, m - row), part, first_step, steps};
    if (threadIdx.x == 32 * kProducerWarp) {
      prefetch_map(weights_map);
      prefetch_map(rows_map);
      shared.ring.init(1, kConsumerWarps);
      shared.met.init(32 * kConsumerWarps);
      shared.ready.init(32 * kConsumerWarps);
      shared.arrived.init(1);
      if (part == 0) shared.arrived.arrive_expecting((kSplit - 1) * work.rows * kTileN * sizeof(float));
    }
    publish_barriers<false>();
    if constexpr (kSplit > 1) cluster_arrive_relaxed();
    if constexpr (!kLate) release_next_kernel();
    if (threadIdx.x == 32 * kProducerWarp) produce(shared, work);
    __syncwarp();
    if constexpr (kSplit > 1) cluster_wait();
    if (warp < kConsumerWarps) {
      Fragments sum = {};
      multiply(sum, shared, steps, warp);
      add_up(shared, work, sum, warp);
    } else if (warp < kProducerWarp && part == 0) {
      await_previous_kernel();
      const AwaitedTile<kTileN, typename Body::Index> tile{
          {shared.sums()[0][0], kPitch, row, work.col, work.rows}, &shared.ready};
      run_awaited_epilogue<kTileM, 8 * kTileM>(body, tile, threadIdx.x - 32 * kConsumerWarps);
    }
  }

 private:
  template <int kRows>
  STITCH_DEVICE static void load_slabs(char (*slabs)[kRows][kTileRowBytes], const CUtensorMap& map,
                                       Barrier& full, int step, int row, bool read_once) {
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      const int depth = step * kStageDepth + slab * kTileRowElements<T>;
      load_tile(slabs[slab], map, full, depth, row, cache_policy(read_once));
    }
  }

  STITCH_DEVICE void produce(Storage& shared, const Work& work) const {
    const auto load_weights = [&](int step, int slot) {
      Barrier& full = shared.ring.full[slot];
      full.arrive_expecting(sizeof(Stage));
      load_slabs(shared.stages[slot].weights, weights_map, full, work.first_step + step, work.col, true);
    };
    const int early = b_is_weight ? least(kStages, work.steps) : 0;
    for (int step = 0; step < early; ++step) load_weights(step, step);
    await_previous_kernel();
    Cursor<kStages> at;
    for (int step = 0; step < work.steps; ++step, at.advance()) {
      if (step >= early) {
        shared.ring.await_empty(at);
        load_weights(step, at.slot);
      }
      load_slabs(shared.stages[at.slot].rows, rows_map, shared.ring.full[at.slot], work.first_step + step,
                 work.row, false);
      if (kLate && step == greatest(work.steps - 1 - kLateLead, 0)) release_next_kernel();
    }
  }

  STITCH_DEVICE static void multiply(Fragments& sum, Storage& shared, int steps, int warp) {
    const int lane = threadIdx.x % 32, slab = warp / kAcross, own_col = warp % kAcross * kGroups * 16;
    const auto swizzled = [&](int chunk) { return 16 * (chunk ^ lane % 8); };
    Cursor<kStages> at;
    for (int step = 0; step < steps; ++step, at.advance()) {
      shared.ring.await_full(at);
      const Stage& stage = shared.stages[at.slot];
#pragma unroll
      for (int chunk = 0; chunk < 8; chunk += 4) {
        uint32_t rows[kTileM / 8][4];
#pragma unroll
        for (int i = 0; i < kTileM / 8; ++i)
          load_matrices<false>(rows[i], &stage.rows[slab][8 * i + lane % 8][swizzled(chunk + lane / 8)]);
#pragma unroll
        for (int piece = 0; piece < 2 * kGroups; ++piece) {
          const int group = piece / 2, word = piece % 2 * 2, col = own_col + 16 * group + lane % 16;
          uint32_t weights[4];
          load_matrices<false>(weights, &stage.weights[slab][col][swizzled(chunk + word + lane / 16)]);
#pragma unroll
          for (int i = 0; i < kTileM / 8; ++i)
            mma<T>(sum[group][i], weights, rows[i][word], rows[i][word + 1]);
        }
      }
      arrive_as_warp(shared.ring.empty[at.slot]);
    }
  }

  STITCH_DEVICE static void sync_consumers(Storage& shared, int parity) {
    shared.met.arrive();
    shared.met.wait(parity);
  }

  // In a fixed order: the slabs, and then the blocks.
  STITCH_DEVICE static void add_up(Storage& shared, const Work& work, const Fragments& sum, int warp) {
    const int lane = threadIdx.x % 32, own_col = warp % kAcross * kGroups * 16 + lane / 4;
    Sums* sums = shared.sums();
    sync_consumers(shared, 0);
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
#pragma unroll
      for (int i = 0; i < kTileM / 2; ++i) {
        const int row = i / 4 * 8 + lane % 4 * 2 + i % 2, col = own_col + 16 * group + i / 2 % 2 * 8;
        sums[warp / kAcross][row][col] = sum[group][i / 4][i % 4];
      }
    }
    if constexpr (kSlabs > 1 || kSplit > 1) {
      sync_consumers(shared, 1);
      if (kSplit > 1 && work.part == 0) shared.arrived.wait_for_cluster(0);
      for (int item = threadIdx.x; item < work.rows * kQuads; item += 32 * kConsumerWarps) {
        const int row = item / kQuads, col = item % kQuads * 4;
        auto total = load<4>(&sums[0][row][col]);
#pragma unroll
        for (int slab = 1; slab < kSlabs; ++slab) total = total + load<4>(&sums[slab][row][col]);
        if (work.part > 0) {
          const auto words = per_lane<4>([&](int i) { return __float_as_uint(total[i]); });
          send_to_block(&shared.inbox[(work.part - 1) * kTileM + row][col], words.lanes, shared.arrived, 0);
          continue;
        }
#pragma unroll
        for (int other = 1; other < kSplit; ++other)
          total = total + load<4>(&shared.inbox[(other - 1) * kTileM + row][col]);
        store<4>(&sums[0][row][col], total);
      }
    }
    shared.ready.arrive();
  }
};

template <class Kernel>
__global__ void __launch_bounds__(Kernel::kThreads, 2)
    few_rows_matmul_kernel(const __grid_constant__ Kernel kernel) {
  kernel.run(shared_storage<typename Kernel::Storage>());
}

template <class Body, int kTileM, int kTileN, int kSlabs, int kStages, int kSplit, bool kLate>
class FewRowsMatmul : public Step {
  using Kernel = FewRowsKernel<Body, kTileM, kTileN, kSlabs, kStages, kSplit, kLate>;
  static constexpr size_t kSharedBytes = sizeof(typename Kernel::Storage);

 public:
  void prepare(const Binding& binding) override {
    const Body body = Body::bind(binding);
    const auto matmul = body.matmul();
    grid_ = dim3(ceil_div(matmul.n, kTileN) * kSplit, ceil_div(matmul.m, kTileM));
    if (matmul.m == 0 || matmul.n == 0) return;
    kernel_ = {tensor_map(matmul.a.data, {matmul.k, matmul.m}, {matmul.a.pitch}, kTileM),
               tensor_map(matmul.b.data, {matmul.k, matmul.n}, {matmul.b.pitch}, kTileN),
               body,
               int(matmul.m),
               int(ceil_div(matmul.k, Kernel::kStageDepth)),
               matmul.b_is_weight};
    allow_shared_bytes(few_rows_matmul_kernel<Kernel>, kSharedBytes);
  }

  void launch(cudaStream_t stream) const override {
    launch_early(few_rows_matmul_kernel<Kernel>, {grid_, Kernel::kThreads, kSharedBytes, kSplit}, stream,
                 kernel_);
  }

 private:
  Kernel kernel_{};
  dim3 grid_;
};

}  // namespace stitch::hopper
