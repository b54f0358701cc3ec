// A weight-only quantised GEMM for sm_90, from one row to many.
//
// A producer warp fills a pipeline by TMA, and under PDL starts on the weights while the previous kernel
// still runs. Up to 16 rows are multiplied by mma.sync, and more by wgmma, where one warpgroup unpacks while
// the other's wgmmas run. With split-K, each block of a cluster gets all the partial sums of some of the
// rows.
#pragma once

#include <stitch/gemm/sm90_awaited_tile.cuh>
#include <stitch/gemm/sm90_packed_wgmma.cuh>
#include <stitch/ptx/pipeline.cuh>

namespace stitch::sm90 {

// With `kLatePdl`, the next kernel starts only as this one's last weights are requested.
template <class Body, int kTileM, int kTileN, int kWarpsN, int kWarpsK, int kStages, int kSplitK,
          bool kLatePdl>
struct PackedGemmKernel {
  using Format = typename Body::Format;
  using Tile = PackedTile<Format, kTileM, kTileN, kWarpsN, kWarpsK>;
  using Accumulators = typename Tile::Accumulators;
  static constexpr bool kUsesWgmma = kTileM > 16,
                        kUsesSetmaxnreg = kUsesWgmma && sizeof(Accumulators) > 4 * 64;
  static_assert(!kUsesWgmma || (kWarpsN % 4 == 0 && kWarpsN * kWarpsK == 8));
  static constexpr int kConsumers = Tile::kThreads, kOwnRows = ceil_div(kTileM, kSplitK);
  // Few rows have warps of their own for the epilogue, whose loads are then back before the sums are.
  static constexpr int kEpilogueThreads = kUsesWgmma ? 0 : kOwnRows * kTileN > 1024 ? 96 : 32;
  static constexpr int kProducer = kConsumers + kEpilogueThreads;
  static constexpr int kThreads = kProducer + (kUsesSetmaxnreg ? kWarpgroup : 32);
  static constexpr int kStageBytes =
      kWarpsK * (2 * kTileM * kTileRowBytes + Tile::kTileStrips * (Format::kCodeBytes + Format::kTableBytes));

  struct Storage {
    union {
      struct {
        typename Tile::Rows rows[kStages];
        typename Tile::Weights weights[kStages];
      } stages;
      typename Tile::Partials partials;
    };
    float inbox[kSplitK][kSplitK > 1 ? kOwnRows : 1][Tile::kPitch];
    Pipeline<kStages> pipeline;
    Mbarrier arrived, ready;
  };
  struct Work {
    int row, col, rows, part, first_stage, stage_count;

    STITCH_DEVICE int own_rows() const { return min_of(kOwnRows, rows - part * kOwnRows); }
  };

  CUtensorMap rows_map, codes_map, table_map;
  Body body;
  int m, all_stages;
  bool b_is_weight;

  STITCH_DEVICE void run(Storage& shared) const {
    const int warp = warp_index(), part = blockIdx.x % kSplitK, tile = blockIdx.x / kSplitK;
    const int down = ceil_div(m, kTileM), row = tile % down * kTileM, first = all_stages * part / kSplitK;
    const Work work{row,
                    tile / down * kTileN,
                    min_of(kTileM, m - row),
                    part,
                    first,
                    all_stages * (part + 1) / kSplitK - first};
    if (threadIdx.x == kProducer) {
      prefetch_tensor_map(codes_map);
      if constexpr (Format::kTableBytes > 0) prefetch_tensor_map(table_map);
      prefetch_tensor_map(rows_map);
      shared.pipeline.init(1, kConsumers / 32);
      shared.ready.init(kConsumers);
      shared.arrived.init(1);
      if (kSplitK > 1) shared.arrived.arrive_expect_tx(max_of(work.own_rows(), 0) * kSplitK * kTileN * 4);
    }
    fence_mbarrier_init_and_sync<(kSplitK > 1)>();
    if constexpr (!kLatePdl) pdl_launch_dependents();
    if (warp < kConsumers / 32) {
      if constexpr (kUsesSetmaxnreg) setmaxnreg_inc<232>();
      Accumulators acc = {};
      consume(acc, shared, work.stage_count, warp);
      reduce(shared, acc, work, warp);
      if constexpr (kEpilogueThreads == 0) finish<kConsumers>(shared, work, threadIdx.x);
    } else {
      if constexpr (kUsesSetmaxnreg) setmaxnreg_dec<40>();
      if (warp == kProducer / 32) {
        if (elect_one()) produce(shared, work);
      } else if constexpr (kEpilogueThreads > 0) {
        finish<kEpilogueThreads>(shared, work, threadIdx.x - kConsumers);
      }
    }
  }

 private:
  STITCH_DEVICE void produce(Storage& shared, const Work& work) const {
    constexpr int kPdlLead = 3;
    const int strip = work.col / kStripCols;
    const auto k_tile = [&](int stage) { return (work.first_stage + stage) * kWarpsK; };
    const auto load_weights = [&](int stage, int slot) {
      Mbarrier& full = shared.pipeline.full[slot];
      auto& to = shared.stages.weights[slot];
      full.arrive_expect_tx(kStageBytes);
      tma_load(to.codes, codes_map, full, int3{0, strip, k_tile(stage)}, m <= kTileM);
      if constexpr (Format::kTableBytes > 0)
        tma_load(to.table, table_map, full, int3{0, strip, k_tile(stage)}, m <= kTileM);
    };
    const int prefilled = b_is_weight ? min_of(kStages, work.stage_count) : 0;
#pragma unroll 1
    for (int stage = 0; stage < prefilled; ++stage) load_weights(stage, stage);
    pdl_wait();
    PipelineState<kStages> state;
#pragma unroll 1
    for (int stage = 0; stage < work.stage_count; ++stage, state.advance()) {
      if (stage >= prefilled) {
        shared.pipeline.producer_acquire(state);
        load_weights(stage, state.slot);
      }
      tma_load(&shared.stages.rows[state.slot], rows_map, shared.pipeline.full[state.slot],
               int3{0, work.row, 2 * k_tile(stage)}, false);
      if (kLatePdl && stage == max_of(work.stage_count - 1 - kPdlLead, 0)) pdl_launch_dependents();
    }
  }

  STITCH_DEVICE static void consume(Accumulators& acc, Storage& shared, int stage_count, int warp) {
    PipelineState<kStages> state;
#pragma unroll 1
    for (int stage = 0; stage < stage_count; ++stage, state.advance()) {
      shared.pipeline.consumer_wait(state);
      const auto& rows = shared.stages.rows[state.slot];
      const auto& weights = shared.stages.weights[state.slot];
      if constexpr (kUsesWgmma)
        PackedWgmma::multiply<Tile>(acc, rows, weights, warp, [] {});
      else
        Tile::multiply(acc, rows, weights, warp);
      arrive_as_warp(shared.pipeline.empty[state.slot]);
    }
  }

  // Adds the warps' partial sums, and then the blocks'.
  STITCH_DEVICE static void reduce(Storage& shared, const Accumulators& acc, const Work& work, int warp) {
    sync_first_threads<kConsumers>();
    Tile::store_partial(shared.partials, acc, warp);
    if constexpr (kWarpsK * kSplitK > 1) sync_first_threads<kConsumers>();
    if constexpr (kSplitK > 1) {
      Tile::for_each_sum(shared.partials, work.rows, [&](int row, int col, auto total) {
        const auto words = per_element<4>([&](int i) { return __float_as_uint(total[i]); });
        st_async(&shared.inbox[work.part][row % kOwnRows][col], words.elements, shared.arrived,
                 row / kOwnRows);
      });
      shared.arrived.wait_for_cluster(0);
      Tile::add_up(shared.inbox, work.own_rows());
    } else if constexpr (kWarpsK > 1) {
      Tile::add_up(shared.partials, work.rows);
    }
    shared.ready.arrive();
  }

  template <int kCount>
  STITCH_DEVICE void finish(Storage& shared, const Work& work, int thread) const {
    pdl_wait();
    const float* sums = kSplitK > 1 ? shared.inbox[0][0] : shared.partials[0][0];
    const AwaitedTile<kTileN, typename Body::Index> tile{
        {sums, Tile::kPitch, work.row + work.part * kOwnRows, work.col, work.own_rows()}, &shared.ready};
    run_awaited_epilogue<kOwnRows, kCount>(body, tile, thread);
  }
};

// Two blocks that fit in an SM's shared memory should also fit in its registers.
template <class Kernel>
constexpr int kPackedBlocksPerSm =
    !Kernel::kUsesWgmma && 2 * sizeof(typename Kernel::Storage) < kMaxSharedBytes ? 2 : 1;

template <class Kernel>
__global__ void __launch_bounds__(Kernel::kThreads, kPackedBlocksPerSm<Kernel>)
    packed_gemm_kernel(const __grid_constant__ Kernel kernel) {
  kernel.run(shared_storage_in_register<typename Kernel::Storage>());
}

template <class Body, int kTileM, int kTileN, int kWarpsN, int kWarpsK, int kStages, int kSplitK,
          bool kLatePdl>
class PackedGemm : public Step {
  using Kernel = PackedGemmKernel<Body, kTileM, kTileN, kWarpsN, kWarpsK, kStages, kSplitK, kLatePdl>;
  using Format = typename Body::Format;
  static constexpr size_t kSharedBytes = sizeof(typename Kernel::Storage);
  static_assert(kSharedBytes <= kMaxSharedBytes);

 public:
  void prepare(const Binding& binding) override {
    const Body body = Body::bind(binding);
    const auto matmul = body.matmul();
    if (matmul.m > INT32_MAX) throw Error("the matmul has too many rows");
    blocks_ = ceil_div(matmul.m, kTileM) * ceil_div(matmul.n, kTileN) * kSplitK;
    if (blocks_ == 0) return;
    kernel_ = {
        box_map(matmul.a, {64, matmul.m, matmul.k / 64}, {matmul.pitch, 64}, {64, kTileM, 2 * kWarpsK},
                CU_TENSOR_MAP_SWIZZLE_128B),
        strips_map(matmul, matmul.codes, Format::kCodeBytes),
        Format::kTableBytes > 0 ? strips_map(matmul, matmul.table, Format::kTableBytes) : CUtensorMap{},
        body,
        int(matmul.m),
        int(ceil_div(matmul.k_tiles(), kWarpsK)),
        matmul.b_is_weight};
    allow_shared_bytes(packed_gemm_kernel<Kernel>, kSharedBytes);
  }

  void launch(cudaStream_t stream) const override {
    launch_pdl(packed_gemm_kernel<Kernel>, {blocks_, Kernel::kThreads, kSharedBytes, kSplitK}, stream,
               kernel_);
  }

 private:
  // In elements of eight bytes, since a box has at most 256 along a dimension.
  static CUtensorMap strips_map(const PackedMatmul<Format>& matmul, const void* data, int bytes) {
    const int words = bytes / 8;
    return box_map(static_cast<const uint64_t*>(data), {words, matmul.strips(), matmul.k_tiles()},
                   {words, words * matmul.strips()}, {words, kTileN / kStripCols, kWarpsK},
                   CU_TENSOR_MAP_SWIZZLE_NONE);
  }

  Kernel kernel_{};
  unsigned blocks_ = 0;
};

}  // namespace stitch::sm90
