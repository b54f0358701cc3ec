// A persistent GEMM for a mixture of experts on sm_90. It reads only the matrices that some row has chosen.
//
// The producer warp gathers a tile's rows by cp.async while TMA loads its weights, and the epilogue writes
// each row to its own place. So no sorted copy of the rows, or of the result, is ever stored.
#pragma once

#include <stitch/gemm/routing.cuh>
#include <stitch/gemm/sm90_persistent.cuh>

namespace stitch::sm90 {

struct RoutedWork : Work {
  int group, rows;
};

template <class Body, int kTileM, int kTileN, int kStages>
struct RoutedLoop : MainLoop<typename Body::Element, kTileM, kTileN, kStages, Multicast::kNone> {
  using T = typename Body::Element;
  using Base = MainLoop<T, kTileM, kTileN, kStages, Multicast::kNone>;
  using State = PipelineState<kStages>;
  using Routes = RoutingOf<Body, kTileM>;

  struct Operands {
    CUtensorMap b;
    Routes routing;
    int k_tiles;
  };

  // B as [runs][2][8][k], so that one box holds a tile's columns in the output's order.
  static Operands describe(const Routes& routing) {
    const auto& matmul = routing.matmul;
    const int64_t pair = matmul.interleaves ? matmul.n / 2 : 8, run = matmul.interleaves ? 8 : 16;
    const int64_t runs = (Body::kGroups * matmul.n - pair - 8) / run + 1;
    return {box_map(matmul.b, {matmul.k, 8, 2, runs},
                    {matmul.b_pitch, pair * matmul.b_pitch, run * matmul.b_pitch},
                    {kTileRowElements<T>, 8, 2, kTileN / 16}, CU_TENSOR_MAP_SWIZZLE_128B),
            routing, int(ceil_div(matmul.k, kTileRowElements<T>))};
  }

  // Each lane of the producer arrives for its copies, and one more arrival expects TMA's bytes.
  STITCH_DEVICE void init(const Operands& operands) {
    prefetch_tensor_map(operands.b);
    this->pipeline.init(32 + 1, 4 * Base::kConsumers);
    pdl_launch_dependents();
  }

  STITCH_DEVICE void produce_first(const Operands& operands, const RoutedWork& work, State& state) {
    produce(operands, work, state);
  }

  STITCH_DEVICE void produce(const Operands& operands, const RoutedWork& work, State& state) {
    const auto& matmul = operands.routing.matmul;
    const int lane = threadIdx.x % 32, rows = warp_uniform(work.rows), chunk = lane % 8;
    const int run = warp_uniform(int(work.group * matmul.n / (matmul.interleaves ? 8 : 16)) + work.col / 16);
    const bool is_read_once = matmul.m <= Body::kGroups * kTileM / 2;
    // Eight lanes copy a row, and a lane has every fourth. Rows past the tile's end keep their junk.
    unsigned sources[kTileM / 4];
#pragma unroll
    for (int i = 0; i < kTileM / 4; ++i) {
      if (i % 4 == 0 && 4 * i >= rows) break;
      sources[i] =
          unsigned(operands.routing.row_at(work.row + min_of(4 * i + lane / 8, rows - 1))) / Body::kRepeat;
    }
#pragma unroll 1
    for (int k_tile = 0; k_tile < operands.k_tiles; ++k_tile, state.advance()) {
      Mbarrier& full = this->pipeline.full[state.slot];
      auto& stage = this->stages[state.slot];
      this->pipeline.producer_acquire(state);
      if (elect_one()) {
        full.arrive_expect_tx(kTileN * kTileRowBytes);
        tma_load(stage.b(), operands.b, full, int4{k_tile * kTileRowElements<T>, 0, 0, run}, is_read_once);
      }
      const int k = k_tile * kTileRowElements<T> + chunk * 16 / sizeof(T);
      const T* from = matmul.a + (k < matmul.k ? k : 0);
#pragma unroll
      for (int i = 0; i < kTileM / 4; ++i) {
        if (i % 4 == 0 && 4 * i >= rows) break;
        const int row = 4 * i + lane / 8;
        cp_async(stage.a() + row * kTileRowBytes + (chunk ^ row % 8) * 16,
                 from + uint64_t(sources[i]) * unsigned(matmul.a_pitch), k < matmul.k);
      }
      full.arrive_after_cp_async();
    }
  }

  // A warpgroup that has none of the tile's rows only frees the stages.
  template <class Overlapped>
  STITCH_DEVICE void consume(typename Base::Accumulator& acc, int consumer, const Operands& operands,
                             const RoutedWork& work, State& state, Overlapped overlapped) {
    if (64 * consumer < warp_uniform(work.rows)) {
      this->template multiply<true>(acc, consumer, operands.k_tiles, state, overlapped,
                                    [&] { return this->stages[state.slot].a(); });
      return;
    }
    for (int k_tile = 0; k_tile < operands.k_tiles; ++k_tile, state.advance()) {
      this->pipeline.consumer_wait(state);
      __syncwarp();
      this->release(state.slot);
      overlapped(k_tile);
    }
  }
};

// The tiles that the routing has made.
template <class Body, int kTileM, int kTileN, int kStages, int kGroupM>
struct TileScheduler<RoutedLoop<Body, kTileM, kTileN, kStages>, kGroupM> {
  using Loop = RoutedLoop<Body, kTileM, kTileN, kStages>;
  const typename Loop::Operands& operands;
  int down, across;

  STITCH_DEVICE explicit TileScheduler(const typename Loop::Operands& operands)
      : operands(operands), across(ceil_div(operands.routing.matmul.n, kTileN)) {
    pdl_wait();
    down = operands.routing.tile_count();
  }

  STITCH_DEVICE int count() const { return down * across; }

  STITCH_DEVICE RoutedWork operator[](int index) const {
    const RowTile tile = operands.routing.tile(index, across);
    return {{tile.first, tile.column * kTileN, 0, operands.k_tiles}, tile.group, tile.rows};
  }

  template <int kCols, class Index, class T>
  STITCH_DEVICE auto output(int index, const T* data, int pitch, int first_col) const {
    const RoutedWork work = (*this)[index];
    return RoutedTile<T, kCols, Index, typename Loop::Routes>{
        {data, pitch, work.row, work.col + first_col, work.rows}, operands.routing};
  }
};

template <class Body, int kTileM, int kTileN, int kStages, int kParts, int kEpilogueWarps>
class RoutedGemm : public Step {
  using Loop = RoutedLoop<Body, kTileM, kTileN, kStages>;
  static constexpr size_t kSharedBytes = sizeof(PersistentStorage<Loop, kParts>);

 public:
  void prepare(const Binding& binding) override {
    body_ = Body::bind(binding);
    const auto matmul = body_.matmul(binding.fault);
    blocks_ = min_of(min_of(Loop::Routes::most_tiles(matmul.m), matmul.m) * ceil_div(matmul.n, kTileN),
                     binding.sm_count);
    if (blocks_ == 0) return;
    operands_ = Loop::describe(Loop::Routes::in(binding.workspace, matmul));
    allow_shared_bytes(persistent_gemm_kernel<Body, Loop, 1, kParts, kEpilogueWarps>, kSharedBytes);
  }

  void launch(cudaStream_t stream) const override {
    if (blocks_ == 0) return;
    launch_routing(operands_.routing, stream);
    launch_pdl(persistent_gemm_kernel<Body, Loop, 1, kParts, kEpilogueWarps>,
               {blocks_, kPersistentThreads<Loop, kEpilogueWarps>, kSharedBytes}, stream, operands_, body_);
  }

 private:
  typename Loop::Operands operands_{};
  Body body_{};
  unsigned blocks_ = 0;
};

}  // namespace stitch::sm90
