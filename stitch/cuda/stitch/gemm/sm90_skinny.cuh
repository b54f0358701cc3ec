// A skinny GEMM (GEMV) for sm_90: a few rows times a large weight, bound by reading the weight.
//
// It uses swap-AB: the weights are wgmma's 64-row operand, so no junk rows are multiplied, and a pipeline
// that filled under PDL drains far faster than memory delivers. A stage is `kKBlocks` blocks of 128 bytes of
// K. With split-K, the blocks of a cluster send their partial sums to the first.
//
// For a fused RMSNorm, the rows are also multiplied with themselves, as the end of one more group of 64
// columns. Their sums of squares are then on a diagonal, and cost no load of their own.
#pragma once

#include <stitch/gemm/sm90_awaited_tile.cuh>
#include <stitch/ptx/pipeline.cuh>
#include <stitch/ptx/wgmma.cuh>

namespace stitch::sm90 {

// With `kLatePdl`, launch_dependents comes only as the last weights are requested. The next kernel's weight
// loads then fill the gap between the two, and do not compete with this one's before that.
template <class Body, int kTileM, int kTileN, int kKBlocks, int kStages, int kSplitK, bool kLatePdl>
struct SkinnyGemmKernel {
  using T = typename Body::Element;
  static constexpr bool kNorm = HasNorm<Body>;
  static_assert(!kNorm || kKBlocks * kTileN + kTileM >= 64, "the norm's group must start inside the stage");
  static constexpr int kWeightGroups = ceil_div(kTileN, 64), kGroups = kWeightGroups + kNorm;
  static constexpr int kQuads = kGroups * kTileM / 8, kPitch = kTileN + 4;
  static constexpr int kEpilogueThreads = 8 * kTileM, kProducer = kWarpgroup + kEpilogueThreads;
  static constexpr int kThreads = kProducer + 32, kStageK = kKBlocks * kTileRowElements<T>, kPdlLead = 3;

  struct Stage {
    char weights[kKBlocks][kTileN][kTileRowBytes], rows[kKBlocks][kTileM][kTileRowBytes];
  };
  using Accumulators = float[kGroups][kTileM / 2];
  struct Storage {
    Stage stages[kStages];
    // The last group of 64 may reach past the tile. Its junk columns are dropped.
    union {
      char read_as_junk[max_of(16, (64 * kWeightGroups - kTileN) * kTileRowBytes)];
      alignas(16) float output[kTileM][kPitch];
    };
    alignas(16) float inbox[max_of((kSplitK - 1) * kQuads, 1)][kSplitK > 1 ? kWarpgroup : 1][4];
    Pipeline<kStages> pipeline;
    Mbarrier arrived, ready, scaled;
    float scales[kTileM];
  };
  struct Work {
    int row, col, rows, first_k_tile, k_tile_count;
  };

  CUtensorMap rows_map, weights_map;
  Body body;
  int m, k_tiles;
  bool b_is_weight;
  BlockScales scales;

  STITCH_DEVICE void run(Storage& shared) const {
    const int warp = warp_index(), part = blockIdx.x % kSplitK, row = blockIdx.y * kTileM;
    const int first_k_tile = k_tiles * part / kSplitK,
              k_tile_count = k_tiles * (part + 1) / kSplitK - first_k_tile;
    const Work work{row, int(blockIdx.x / kSplitK * kTileN), min_of(kTileM, m - row), first_k_tile,
                    k_tile_count};
    if (threadIdx.x == kProducer) {
      prefetch_tensor_map(weights_map);
      prefetch_tensor_map(rows_map);
      shared.pipeline.init(1, kWarpgroup / 32);
      shared.ready.init(kWarpgroup);
      shared.arrived.init(1);
      if constexpr (kNorm) shared.scaled.init(kWarpgroup);
      if (kSplitK > 1 && part == 0) shared.arrived.arrive_expect_tx(sizeof(shared.inbox));
    }
    fence_mbarrier_init_and_sync<(kSplitK > 1)>();
    if constexpr (!kLatePdl) pdl_launch_dependents();
    if (warp < kWarpgroup / 32) {
      Accumulators acc = {};
      if constexpr (sizeof(T) == 1)
        multiply_narrow(acc, shared, work);
      else
        multiply(acc, shared, k_tile_count);
      if (kSplitK > 1 && part > 0)
        send(shared, acc, part);
      else
        reduce_split_k(shared, acc);
    } else if (warp < kProducer / 32 && part == 0) {
      pdl_wait();
      const AwaitedTile<kTileN, typename Body::Index> tile{
          {shared.output[0], kPitch, row, work.col, work.rows}, &shared.ready};
      run_awaited_epilogue<kTileM, kEpilogueThreads>(body, tile, threadIdx.x - kWarpgroup);
    } else if (warp == kProducer / 32 && elect_one()) {
      produce(shared, work);
    }
  }

 private:
  template <int kRows>
  STITCH_DEVICE static void load_k_blocks(char (*k_blocks)[kRows][kTileRowBytes], const CUtensorMap& map,
                                          Mbarrier& full, int k_tile, int row, bool read_once) {
#pragma unroll
    for (int k_block = 0; k_block < kKBlocks; ++k_block) {
      const int k_offset = k_tile * kStageK + k_block * kTileRowElements<T>;
      tma_load(k_blocks[k_block], map, full, k_offset, row, read_once);
    }
  }

  STITCH_DEVICE void produce(Storage& shared, const Work& work) const {
    const auto load_weights = [&](int k_tile, int slot) {
      Mbarrier& full = shared.pipeline.full[slot];
      full.arrive_expect_tx(sizeof(Stage));
      load_k_blocks(shared.stages[slot].weights, weights_map, full, work.first_k_tile + k_tile, work.col,
                    true);
    };
    const int prefilled = b_is_weight ? min_of(kStages, work.k_tile_count) : 0;
    for (int k_tile = 0; k_tile < prefilled; ++k_tile) load_weights(k_tile, k_tile);
    pdl_wait();
    PipelineState<kStages> state;
    for (int k_tile = 0; k_tile < work.k_tile_count; ++k_tile, state.advance()) {
      if (k_tile >= prefilled) {
        shared.pipeline.producer_acquire(state);
        load_weights(k_tile, state.slot);
      }
      load_k_blocks(shared.stages[state.slot].rows, rows_map, shared.pipeline.full[state.slot],
                    work.first_k_tile + k_tile, work.row, false);
      if (kLatePdl && k_tile == max_of(work.k_tile_count - 1 - kPdlLead, 0)) pdl_launch_dependents();
    }
  }

  STITCH_DEVICE static void multiply(Accumulators& acc, Storage& shared, int k_tile_count) {
    PipelineState<kStages> state;
    for (int k_tile = 0; k_tile < k_tile_count; ++k_tile, state.advance()) {
      const Stage& stage = shared.stages[state.slot];
      const uint64_t weights = smem_descriptor(stage.weights), rows = smem_descriptor(stage.rows);
      shared.pipeline.consumer_wait(state);
#pragma unroll
      for (auto& group : acc) fence_operands(group);
      wgmma_fence();
#pragma unroll
      for (int part = 0; part < 4 * kKBlocks; ++part) {
#pragma unroll
        for (int group = 0; group < kGroups; ++group) {
          const int k_block = part / 4, rows_end = kKBlocks * kTileN + (k_block + 1) * kTileM;
          const int line = group < kWeightGroups ? k_block * kTileN + 64 * group : rows_end - 64;
          wgmma_ss<T>(acc[group], weights + line * 8 + part % 4 * 2,
                      rows + k_block * kTileM * 8 + part % 4 * 2, true);
        }
      }
      wgmma_commit();
      wgmma_wait<0>();
      if (threadIdx.x % 32 == 0) shared.pipeline.empty[state.slot].arrive();
    }
#pragma unroll
    for (auto& group : acc) fence_operands(group);
  }

  // FP8 or int8. Each k-block has sums of its own, which are then promoted to float32 with any scales.
  STITCH_DEVICE void multiply_narrow(Accumulators& acc, Storage& shared, const Work& work) const {
    constexpr bool kIsBlockScaled = OutputTraits<Body>::kAccumulation == Accumulation::kBlockScaled;
    struct Scales {
      float of_row[kKBlocks][kTileM / 4], of_col[kKBlocks][kGroups][2];
    } next;
    const auto load_scales = [&](int k_tile) {
#pragma unroll
      for (int k_block = 0; k_block < kKBlocks; ++k_block) {
        const int at = (work.first_k_tile + k_tile) * kKBlocks + k_block;
#pragma unroll
        for (int i = 0; i < kTileM / 4; ++i)
          next.of_row[k_block][i] = scales.of_row(work.row + i / 2 * 8 + threadIdx.x % 4 * 2 + i % 2, at);
#pragma unroll
        for (int i = 0; i < 2 * kGroups; ++i)
          next.of_col[k_block][i / 2][i % 2] =
              scales.of_col(work.col + i / 2 * 64 + threadIdx.x / 32 * 16 + i % 2 * 8, at);
      }
    };
    if constexpr (kIsBlockScaled) {
      pdl_wait();
      load_scales(0);
    }
    PipelineState<kStages> state;
    for (int k_tile = 0; k_tile < work.k_tile_count; ++k_tile, state.advance()) {
      const Stage& stage = shared.stages[state.slot];
      const uint64_t weights = smem_descriptor(stage.weights), rows = smem_descriptor(stage.rows);
      std::conditional_t<kIsFp8<T>, float, uint32_t> sums[kKBlocks * kGroups][kTileM / 2];
      const Scales own = next;
      if constexpr (kIsBlockScaled) load_scales(k_tile + 1);
      shared.pipeline.consumer_wait(state);
#pragma unroll
      for (auto& each : sums) fence_operands(each);
      wgmma_fence();
#pragma unroll
      for (int part = 0; part < 4 * kKBlocks * kGroups; ++part) {
        const int at = part % (kKBlocks * kGroups), k_block = at / kGroups,
                  k_step = part / (kKBlocks * kGroups);
        wgmma_ss<T>(sums[at], weights + (k_block * kTileN + at % kGroups * 64) * 8 + 2 * k_step,
                    rows + k_block * kTileM * 8 + 2 * k_step, k_step > 0);
      }
      wgmma_commit();
      wgmma_wait<0>();
      if (threadIdx.x % 32 == 0) shared.pipeline.empty[state.slot].arrive();
#pragma unroll
      for (int at = 0; at < kKBlocks * kGroups; ++at) {
        const int k_block = at / kGroups, group = at % kGroups;
        fence_operands(sums[at]);
#pragma unroll
        for (int i = 0; i < kTileM / 2; ++i) {
          const float sum = kIsFp8<T> ? float(sums[at][i]) : float(int32_t(sums[at][i]));
          acc[group][i] += kIsBlockScaled ? sum * own.of_row[k_block][i / 4 * 2 + i % 2] *
                                                own.of_col[k_block][group][i / 2 % 2]
                                          : sum;
        }
      }
    }
  }

  STITCH_DEVICE static void send(Storage& shared, const Accumulators& acc, int part) {
#pragma unroll
    for (int quad = 0; quad < kQuads; ++quad) {
      const float* own = &acc[quad / (kTileM / 8)][quad % (kTileM / 8) * 4];
      const auto words = per_element<4>([&](int i) { return __float_as_uint(own[i]); });
      st_async(shared.inbox[(part - 1) * kQuads + quad][threadIdx.x], words.elements, shared.arrived, 0);
    }
  }

  // The split-K reduction, in a fixed order. The norm's group goes first, as its scales apply to the rest.
  STITCH_DEVICE static void reduce_split_k(Storage& shared, const Accumulators& acc) {
    constexpr int kWeightQuads = kWeightGroups * kTileM / 8;
    const int lane = threadIdx.x % 32;
    if constexpr (kSplitK > 1) shared.arrived.wait_for_cluster(0);
#pragma unroll
    for (int iteration = 0; iteration < kQuads; ++iteration) {
      const int quad = (iteration + kWeightQuads) % kQuads;
      const int group = quad / (kTileM / 8), eighth = quad % (kTileM / 8);
      auto total = per_element<4>([&](int i) { return acc[group][4 * eighth + i]; });
#pragma unroll
      for (int other = 1; other < kSplitK; ++other)
        total = total + load<4>(shared.inbox[(other - 1) * kQuads + quad][threadIdx.x]);
      const int row = 8 * eighth + lane % 4 * 2, col = 64 * group + threadIdx.x / 32 * 16 + lane / 4;
      if constexpr (kNorm) {
        if (quad >= kWeightQuads) {
          share_scales(shared, total, row, col - (64 * kGroups - kTileM), quad == kQuads - 1);
          continue;
        }
        total = total * per_element<4>([&](int i) { return shared.scales[row + i % 2]; });
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (col < kTileN) shared.output[row + i % 2][col + i / 2 * 8] = total[i];
      }
    }
    shared.ready.arrive();
  }

  // Publishes the rows' RMSNorm scales. `products` are a thread's four of A Aᵀ, from (`row`, `other`).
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

template <class Body, int kTileM, int kTileN, int kKBlocks, int kStages, int kSplitK, bool kLatePdl>
class SkinnyGemm : public Step {
  using Kernel = SkinnyGemmKernel<Body, kTileM, kTileN, kKBlocks, kStages, kSplitK, kLatePdl>;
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
               matmul.b_is_weight,
               matmul.scales};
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
