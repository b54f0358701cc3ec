// FlashAttention with TMA and wgmma for short sequences, in 16 bits.
//
// With a tile or two of keys, sm90_flash.cuh's pipeline never fills. Here a warpgroup does one thing at a
// time and takes few registers, so that several share an SM and hide each other's waits. A block takes one
// head. If all its keys fit in the stages, they are loaded once, and each warpgroup takes `rounds` tiles of
// queries.
#pragma once

#include <stitch/attention/mask_map.cuh>
#include <stitch/attention/online_softmax.cuh>
#include <stitch/attention/sm90_tiles.cuh>

namespace stitch::sm90 {

enum class MaskAccess {
  kByScore,
  kScanned,  // as key_mask.cuh describes
  kStaged,   // an additive mask in 16 bits: read along its rows, and handed on through shared memory
};

template <class Body, int kTileKeys, int kStages, int kWarpgroups, MaskAccess kMaskAccess>
struct ShortFlashKernel : AttentionTiles<Body> {
  using Tiles = AttentionTiles<Body>;
  using T = typename Tiles::T;
  using Softmax = OnlineSoftmax<Body>;
  static constexpr bool kScansMask = kMaskAccess == MaskAccess::kScanned,
                        kStagesMask = kMaskAccess == MaskAccess::kStaged;
  using Map = std::conditional_t<kScansMask, KeyMask<Body, 64, kTileKeys>, NoMaskMap>;
  static constexpr int kThreads = kWarpgroups * kWarpgroup, kRoundQueries = 64 * kWarpgroups;
  static_assert(kIsHalf<T>);

  struct Storage {
    typename Tiles::template Tile<64> q[kWarpgroups];
    typename Tiles::template Tile<kTileKeys> k[kStages], v[kStages];
    typename Tiles::OutputStage staged[4 * kWarpgroups];
    Mbarrier q_full[kWarpgroups], k_full[kStages], v_full[kStages];
  };
  // A thread's part of a staged mask, in pairs.
  using Bias = uint32_t[kTileKeys / 16][4];
  struct Block {
    int batch, head, first_query, end_query;
    typename Map::Span keys;
  };

  Body body;
  int rounds;

  STITCH_INLINE int blocks_per_head() const {
    return ceil_div(body.attention().queries, rounds * kRoundQueries);
  }

  STITCH_DEVICE void attend(Storage& shared) const {
    const int warpgroup = kWarpgroups > 1 ? warp_index() / 4 : 0;
    Block block = own_block();
    if (threadIdx.x == 0) {
      this->prefetch_maps();
      for (Mbarrier& full : shared.q_full) full.init(1);
      for (int slot = 0; slot < kStages; ++slot) shared.k_full[slot].init(1), shared.v_full[slot].init(1);
    }
    fence_mbarrier_init_and_sync<false>();
    pdl_launch_dependents_and_wait();
    int first_query = block.first_query + 64 * warpgroup;
    fetch_queries(shared, block, warpgroup, first_query);
    if constexpr (kScansMask)
      block.keys = Map::within_band(Map::scan(body, block.batch, block.head), block.first_query,
                                    block.end_query - block.first_query);
    for (int turn = 0; turn < kStages; ++turn) fetch_keys(shared, block, block.keys.first + turn, turn);
    // A warpgroup without queries still runs the first round, whose barriers are the whole block's.
    int round = 0;
    do {
      shared.q_full[warpgroup].wait(round++ % 2);
      attend_tile(shared, block, warpgroup, first_query);
    } while ((first_query += kRoundQueries) < block.end_query);
  }

 private:
  // Under a causal mask the last queries of every head go first, because they have the most keys.
  STITCH_DEVICE Block own_block() const {
    const auto problem = body.attention();
    const unsigned pairs = problem.batch * problem.heads, parts = blocks_per_head();
    const unsigned pair = Body::kCausal ? blockIdx.x % pairs : blockIdx.x / parts;
    const unsigned part = Body::kCausal ? parts - 1 - blockIdx.x / pairs : blockIdx.x % parts;
    const int first_query = part * rounds * kRoundQueries;
    const int end_query = min_of(problem.queries, first_query + rounds * kRoundQueries);
    const int keys = Body::kCausal ? min_of(problem.keys, end_query) : problem.keys;
    const int last = problem.keys <= kTileKeys ? 0 : (keys - 1) / kTileKeys;
    return {int(pair / problem.heads), int(pair % problem.heads), first_query, end_query, {0, last}};
  }

  STITCH_DEVICE void fetch_queries(Storage& shared, const Block& block, int warpgroup,
                                   int first_query) const {
    if (warp_index() % 4 == 0 && elect_one()) {
      Tiles::template load_tile<64>(shared.q[warpgroup], shared.q_full[warpgroup], this->q_map, first_query,
                                    block.head, block.batch);
    }
  }

  STITCH_DEVICE void fetch_keys(Storage& shared, const Block& block, int index, int slot) const {
    if (index <= block.keys.last && warp_index() == 0 && elect_one()) {
      const int head = block.head / body.attention().group(), first_key = index * kTileKeys;
      Tiles::template load_tile<kTileKeys>(shared.k[slot], shared.k_full[slot], this->k_map, first_key, head,
                                           block.batch);
      Tiles::template load_tile<kTileKeys>(shared.v[slot], shared.v_full[slot], this->v_map, first_key, head,
                                           block.batch);
    }
  }

  STITCH_DEVICE void attend_tile(Storage& shared, const Block& block, int warpgroup, int first_query) const {
    const auto problem = body.attention();
    const int count = problem.keys <= kTileKeys ? 1 : block.keys.last - block.keys.first + 1;
    auto own = block.keys;
    if constexpr (kScansMask)
      own = Map::within_band(own, first_query, 64);
    else if constexpr (Body::kCausal)
      own.last = min_of(own.last, (first_query + 63) / kTileKeys);
    const int warp_query = first_query + threadIdx.x / 32 % 4 * 16;
    Softmax softmax;
    float acc_o[Tiles::kResultCols / 2] = {};
#pragma unroll 1
    for (int turn = 0; turn < count; ++turn) {
      const int slot = turn % kStages, parity = turn / kStages % 2, index = block.keys.first + turn;
      if (count == 1 || (own.first <= index && index <= own.last)) {
        float scores[kTileKeys / 2], rescale[2];
        [[maybe_unused]] Bias bias;
        if constexpr (kStagesMask) load_bias(bias, shared.staged[threadIdx.x / 32], block, index, warp_query);
        shared.k_full[slot].wait(parity);
        multiply_qk(scores, shared.q[warpgroup], shared.k[slot]);
        if (index == own.last && first_query + kRoundQueries < block.end_query) {
          asm volatile("bar.sync %0, %1;" ::"r"(kWarpgroups > 1 ? 1 + warpgroup : 0), "n"(kWarpgroup)
                       : "memory");
          fetch_queries(shared, block, warpgroup, first_query + kRoundQueries);
        }
        mask_scores(scores, bias, block, index, warp_query);
        softmax.update(scores, rescale);
        if (turn > 0) scale_rows(acc_o, rescale);
        shared.v_full[slot].wait(parity);
        multiply_pv(acc_o, scores, shared.v[slot]);
      } else if (kScansMask) {
        // Perhaps no warpgroup reads this tile, and its load must end before the slot is used again.
        shared.k_full[slot].wait(parity), shared.v_full[slot].wait(parity);
      }
      if (problem.keys > kStages * kTileKeys && turn + kStages < count) {
        __syncthreads();
        fetch_keys(shared, block, index + kStages, slot);
      }
    }
    softmax.finish();
    scale_rows(acc_o, {normaliser<Body>(softmax.row_sum[0]), normaliser<Body>(softmax.row_sum[1])});
    Tiles::write_halves(shared.staged[threadIdx.x / 32], acc_o, problem, block.batch, block.head, warp_query);
  }

  STITCH_DEVICE void load_bias(Bias& bias, typename Tiles::OutputStage& stage, const Block& block, int index,
                               int warp_query) const {
    const auto problem = body.attention();
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int first = 0; first < kTileKeys; first += 64) {
      const auto pairs = per_element<16>([&](int row) {
        const auto at = [&](int key) {
          return body.mask(block.batch, block.head, min_of(warp_query + row, problem.queries - 1),
                           min_of(index * kTileKeys + first + key, problem.keys - 1));
        };
        return pack_pair<T>(at(2 * lane), at(2 * lane + 1));
      });
#pragma unroll
      for (int row = 0; row < 16; ++row)
        reinterpret_cast<uint32_t*>(Tiles::piece_of(stage, row, lane / 4))[lane % 4] = pairs[row];
      __syncwarp();
#pragma unroll
      for (int key = 0; key < min_of(64, kTileKeys - first); key += 16)
        ldmatrix_x4<false>(bias[(first + key) / 16], Tiles::piece_of(stage, lane % 16, key / 8 + lane / 16));
      __syncwarp();
    }
  }

  STITCH_DEVICE void mask_scores(float (&scores)[kTileKeys / 2], const Bias& bias, const Block& block,
                                 int index, int warp_query) const {
    Softmax::modify_scores(scores);
    const auto problem = body.attention();
    const int row = warp_query + threadIdx.x % 32 / 4, end_key = (index + 1) * kTileKeys;
    const int queries[2] = {min_of(row, problem.queries - 1), min_of(row + 8, problem.queries - 1)};
    if (Map::try_to_mask(scores, block.keys, true, queries, index * kTileKeys)) return;
    const bool at_edge = end_key > problem.keys || (Body::kCausal && end_key > warp_query);
    if constexpr (kStagesMask) {
#pragma unroll
      for (int i = 0; i < kTileKeys / 2; ++i) {
        T pair[2];
        memcpy(pair, &bias[i / 8][i / 2 % 4], sizeof pair);
        scores[i] += widen(pair[i % 2]);
      }
      if (at_edge) Softmax::hide_past_edge(scores, queries, index * kTileKeys, problem.keys);
    } else {
      Softmax::apply_masks(body, scores, at_edge, block.batch, {block.head, block.head}, queries,
                           index * kTileKeys, problem.keys);
    }
  }

  STITCH_DEVICE static void multiply_qk(float (&scores)[kTileKeys / 2], const void* q, const void* k) {
    fence_operands(scores);
    wgmma_fence();
#pragma unroll
    for (int k_step = 0; k_step < Tiles::kKSteps; ++k_step) {
      wgmma_ss<T>(scores, smem_descriptor(q) + Tiles::template offset_of<64>(k_step),
                  smem_descriptor(k) + Tiles::template offset_of<kTileKeys>(k_step), k_step > 0);
    }
    wgmma_commit();
    wgmma_wait<0>();
    fence_operands(scores);
  }

  STITCH_DEVICE static void multiply_pv(float (&acc_o)[Tiles::kResultCols / 2],
                                        const float (&probs)[kTileKeys / 2], const void* v) {
    uint32_t words[kTileKeys / 4];
    pack_fragment<T>(words, probs);
    fence_operands(acc_o);
    fence_operands(words);
    wgmma_fence();
#pragma unroll
    for (int k_step = 0; k_step < kTileKeys / 16; ++k_step) {
      wgmma_rs_mn_major<T>(acc_o, words + 4 * k_step,
                           smem_descriptor(v, kTileKeys * kTileRowBytes) + k_step * 128, true);
    }
    wgmma_commit();
    wgmma_wait<0>();
    fence_operands(acc_o);
    fence_operands(words);
  }
};

template <class Kernel, int kBlocksPerSm>
__global__ void __launch_bounds__(Kernel::kThreads, kBlocksPerSm)
    short_flash_kernel(const __grid_constant__ Kernel kernel) {
  kernel.attend(shared_storage<typename Kernel::Storage>());
}

// There must be at least one key.
template <class Body, int kTileKeys, int kStages, int kWarpgroups, int kBlocksPerSm, MaskAccess kMaskAccess>
class Sm90ShortFlashAttention : public Step {
  using Kernel = ShortFlashKernel<Body, kTileKeys, kStages, kWarpgroups, kMaskAccess>;
  static constexpr size_t kSharedBytes = sizeof(typename Kernel::Storage);

 public:
  void prepare(const Binding& binding) override {
    kernel_.body = Body::bind(binding);
    const auto problem = kernel_.body.attention();
    blocks_ = 0;
    if (problem.is_empty()) return;
    kernel_.template describe<typename Kernel::T>(problem, 64, kTileKeys);
    // As many blocks as run at once, unless there are more heads than that.
    const int heads = problem.batch * problem.heads;
    const int blocks_per_head = max_of(1, kBlocksPerSm * binding.sm_count / heads);
    const bool keys_stay = problem.keys <= kStages * kTileKeys;
    kernel_.rounds = keys_stay ? ceil_div(problem.queries, blocks_per_head * Kernel::kRoundQueries) : 1;
    blocks_ = heads * kernel_.blocks_per_head();
    allow_shared_bytes(short_flash_kernel<Kernel, kBlocksPerSm>, kSharedBytes);
  }

  void launch(cudaStream_t stream) const override {
    launch_pdl(short_flash_kernel<Kernel, kBlocksPerSm>, {blocks_, Kernel::kThreads, kSharedBytes}, stream,
               kernel_);
  }

 private:
  Kernel kernel_{};
  unsigned blocks_ = 0;
};

}  // namespace stitch::sm90
