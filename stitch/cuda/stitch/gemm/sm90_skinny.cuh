// A matmul of a few rows with a large weight. Its time is that of reading the weight, and of its two ends.
//
// The weights are the tall operand of wgmma, so no junk rows are multiplied, and a ring that filled while
// the kernel before was running drains far faster than memory delivers. A stage is `kSlabs` tiles deep.
// The blocks of a cluster divide the depth, and send their sums to the first.
//
// For a norm, the rows are also multiplied with themselves, as the end of one more group of 64 columns.
// Their sums of squares are then on a diagonal, and cost no load of their own.
#pragma once

#include <stitch/gemm/sm90_awaited_tile.cuh>
#include <stitch/ptx/wgmma.cuh>

namespace stitch::sm90 {

// With `kLatePdl`, the next kernel may start only as the last weights are asked for. Its own then fill the
// gap between the two, and hold up nothing before that.
template <class Body, int kTileM, int kTileN, int kSlabs, int kStages, int kSplitK, bool kLatePdl>
struct SkinnyGemmKernel {
  using T = typename Body::Element;
  static constexpr bool kNorm = HasNorm<Body>;
  static_assert(!kNorm || kSlabs * kTileN + kTileM >= 64, "the norm's group must start inside the stage");
  static constexpr int kWeightGroups = ceil_div(kTileN, 64), kGroups = kWeightGroups + kNorm;
  static constexpr int kQuads = kGroups * kTileM / 8, kPitch = kTileN + 4;
  static constexpr int kEpilogueThreads = 8 * kTileM, kProducer = kWarpgroup + kEpilogueThreads;
  static constexpr int kThreads = kProducer + 32, kStageK = kSlabs * kTileRowElements<T>, kPdlLead = 3;

  struct Stage {
    char weights[kSlabs][kTileN][kTileRowBytes], rows[kSlabs][kTileM][kTileRowBytes];
  };
  using Fragments = float[kGroups][kTileM / 2];
  struct Storage {
    Stage stages[kStages];
    // The last group of 64 may reach past the tile. Its junk columns are dropped.
    union {
      char read_as_junk[max_of(16, (64 * kWeightGroups - kTileN) * kTileRowBytes)];
      alignas(16) float product[kTileM][kPitch];
    };
    alignas(16) float inbox[max_of((kSplitK - 1) * kQuads, 1)][kSplitK > 1 ? kWarpgroup : 1][4];
    Pipeline<kStages> pipeline;
    Barrier arrived, ready, scaled;
    float scales[kTileM];
  };
  struct Work {
    int row, col, rows, first_step, steps;
  };

  CUtensorMap rows_map, weights_map;
  Body body;
  int m, k_tiles;
  bool b_is_weight;

  STITCH_DEVICE void run(Storage& shared) const {
    const int warp = warp_index(), part = blockIdx.x % kSplitK, row = blockIdx.y * kTileM;
    const int first_step = k_tiles * part / kSplitK, steps = k_tiles * (part + 1) / kSplitK - first_step;
    const Work work{row, int(blockIdx.x / kSplitK * kTileN), min_of(kTileM, m - row), first_step, steps};
    if (threadIdx.x == kProducer) {
      prefetch_map(weights_map);
      prefetch_map(rows_map);
      shared.pipeline.init(1, kWarpgroup / 32);
      shared.ready.init(kWarpgroup);
      shared.arrived.init(1);
      if constexpr (kNorm) shared.scaled.init(kWarpgroup);
      if (kSplitK > 1 && part == 0) shared.arrived.arrive_expect_tx(sizeof(shared.inbox));
    }
    publish_barriers<(kSplitK > 1)>();
    if constexpr (!kLatePdl) pdl_launch_dependents();
    if (warp < kWarpgroup / 32) {
      Fragments sum = {};
      multiply(sum, shared, steps);
      if (kSplitK > 1 && part > 0)
        send(shared, sum, part);
      else
        add_up(shared, sum);
    } else if (warp < kProducer / 32 && part == 0) {
      pdl_wait();
      const AwaitedTile<kTileN, typename Body::Index> tile{
          {shared.product[0], kPitch, row, work.col, work.rows}, &shared.ready};
      run_awaited_epilogue<kTileM, kEpilogueThreads>(body, tile, threadIdx.x - kWarpgroup);
    } else if (warp == kProducer / 32 && elect_one()) {
      produce(shared, work);
    }
  }

 private:
  template <int kRows>
  STITCH_DEVICE static void load_slabs(char (*slabs)[kRows][kTileRowBytes], const CUtensorMap& map,
                                       Barrier& full, int step, int row, bool read_once) {
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      const int depth = step * kStageK + slab * kTileRowElements<T>;
      tma_load(slabs[slab], map, full, depth, row, read_once);
    }
  }

  STITCH_DEVICE void produce(Storage& shared, const Work& work) const {
    const auto load_weights = [&](int step, int slot) {
      Barrier& full = shared.pipeline.full[slot];
      full.arrive_expect_tx(sizeof(Stage));
      load_slabs(shared.stages[slot].weights, weights_map, full, work.first_step + step, work.col, true);
    };
    const int early = b_is_weight ? min_of(kStages, work.steps) : 0;
    for (int step = 0; step < early; ++step) load_weights(step, step);
    pdl_wait();
    PipelineState<kStages> at;
    for (int step = 0; step < work.steps; ++step, at.advance()) {
      if (step >= early) {
        shared.pipeline.producer_acquire(at);
        load_weights(step, at.slot);
      }
      load_slabs(shared.stages[at.slot].rows, rows_map, shared.pipeline.full[at.slot], work.first_step + step,
                 work.row, false);
      if (kLatePdl && step == max_of(work.steps - 1 - kPdlLead, 0)) pdl_launch_dependents();
    }
  }

  STITCH_DEVICE static void multiply(Fragments& sum, Storage& shared, int steps) {
    PipelineState<kStages> at;
    for (int step = 0; step < steps; ++step, at.advance()) {
      const Stage& stage = shared.stages[at.slot];
      const uint64_t weights = tile_descriptor(stage.weights), rows = tile_descriptor(stage.rows);
      shared.pipeline.consumer_wait(at);
#pragma unroll
      for (auto& group : sum) fence_operands(group);
      wgmma_fence();
#pragma unroll
      for (int part = 0; part < 4 * kSlabs; ++part) {
#pragma unroll
        for (int group = 0; group < kGroups; ++group) {
          const int slab = part / 4, rows_end = kSlabs * kTileN + (slab + 1) * kTileM;
          const int line = group < kWeightGroups ? slab * kTileN + 64 * group : rows_end - 64;
          wgmma<T>(sum[group], weights + line * 8 + part % 4 * 2, rows + slab * kTileM * 8 + part % 4 * 2,
                   true);
        }
      }
      wgmma_commit();
      wgmma_wait<0>();
      if (threadIdx.x % 32 == 0) shared.pipeline.empty[at.slot].arrive();
    }
#pragma unroll
    for (auto& group : sum) fence_operands(group);
  }

  STITCH_DEVICE static void send(Storage& shared, const Fragments& sum, int part) {
#pragma unroll
    for (int quad = 0; quad < kQuads; ++quad) {
      const float* own = &sum[quad / (kTileM / 8)][quad % (kTileM / 8) * 4];
      const auto words = per_lane<4>([&](int i) { return __float_as_uint(own[i]); });
      send_to_block(shared.inbox[(part - 1) * kQuads + quad][threadIdx.x], words.lanes, shared.arrived, 0);
    }
  }

  // In a fixed order, and the norm's group first.
  STITCH_DEVICE static void add_up(Storage& shared, const Fragments& sum) {
    constexpr int kWeightQuads = kWeightGroups * kTileM / 8;
    const int lane = threadIdx.x % 32;
    if constexpr (kSplitK > 1) shared.arrived.wait_for_cluster(0);
#pragma unroll
    for (int turn = 0; turn < kQuads; ++turn) {
      const int quad = (turn + kWeightQuads) % kQuads;
      const int group = quad / (kTileM / 8), eighth = quad % (kTileM / 8);
      auto total = per_lane<4>([&](int i) { return sum[group][4 * eighth + i]; });
#pragma unroll
      for (int other = 1; other < kSplitK; ++other)
        total = total + load<4>(shared.inbox[(other - 1) * kQuads + quad][threadIdx.x]);
      const int row = 8 * eighth + lane % 4 * 2, col = 64 * group + threadIdx.x / 32 * 16 + lane / 4;
      if constexpr (kNorm) {
        if (quad >= kWeightQuads) {
          share_scales(shared, total, row, col - (64 * kGroups - kTileM), quad == kQuads - 1);
          continue;
        }
        total = total * per_lane<4>([&](int i) { return shared.scales[row + i % 2]; });
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (col < kTileN) shared.product[row + i % 2][col + i / 2 * 8] = total[i];
      }
    }
    shared.ready.arrive();
  }

  // `products` are a thread's four of rows with rows, from (`row`, `other`).
  STITCH_DEVICE static void share_scales(Storage& shared, Vec<float, 4> products, int row, int other,
                                         bool is_last) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (row + i % 2 == other + i / 2 * 8) shared.scales[row + i % 2] = Body::row_scale(products[i]);
    }
    if (!is_last) return;
    shared.scaled.arrive();
    shared.scaled.wait(0);
  }
};

template <class Kernel>
__global__ void __launch_bounds__(Kernel::kThreads, 2)
    skinny_gemm_kernel(const __grid_constant__ Kernel kernel) {
  kernel.run(shared_storage<typename Kernel::Storage>());
}

template <class Body, int kTileM, int kTileN, int kSlabs, int kStages, int kSplitK, bool kLatePdl>
class SkinnyGemm : public Step {
  using Kernel = SkinnyGemmKernel<Body, kTileM, kTileN, kSlabs, kStages, kSplitK, kLatePdl>;
  static constexpr size_t kSharedBytes = sizeof(typename Kernel::Storage);

 public:
  void prepare(const Binding& binding) override {
    const Body body = Body::bind(binding);
    const auto matmul = body.matmul();
    grid_ = dim3(ceil_div(matmul.n, kTileN) * kSplitK, ceil_div(matmul.m, kTileM));
    if (matmul.m == 0 || matmul.n == 0) return;
    kernel_ = {tensor_map(matmul.a.data, {matmul.k, matmul.m}, {matmul.a.pitch}, kTileM),
               tensor_map(matmul.b.data, {matmul.k, matmul.n}, {matmul.b.pitch}, kTileN),
               body,
               int(matmul.m),
               int(ceil_div(matmul.k, Kernel::kStageK)),
               matmul.b_is_weight};
    allow_shared_bytes(skinny_gemm_kernel<Kernel>, kSharedBytes);
  }

  void launch(cudaStream_t stream) const override {
    launch_pdl(skinny_gemm_kernel<Kernel>, {grid_, Kernel::kThreads, kSharedBytes, kSplitK}, stream, kernel_);
  }

 private:
  Kernel kernel_{};
  dim3 grid_;
};

}  // namespace stitch::sm90
