// FlashAttention with mma.sync and cp.async, from sm_80 on, in 16 bits, TF32 or 3xTF32.
//
// A block takes one KV head. Its rows are the (query, head) pairs that share it, so grouped-query attention
// reads K and V once. sm80_tiles.cuh says how its warps divide them.
//
// With `kSplits` above 1 it is split-KV (flash-decoding): that many blocks divide the keys, and a second
// kernel merges their results. With `kClustered` (sm_90) they are a cluster instead, and merge through DSMEM.
// With `kMapsMask`, it skips tiles (mask_map.cuh). The heads of a block must then have one mask.
#pragma once

#include <stitch/attention/mask_map.cuh>
#include <stitch/attention/sm80_tiles.cuh>

namespace stitch {

template <class Body, bool kFewRows, int kStages, int kSplits, bool kClustered, bool kMapsMask = false>
struct Sm80FlashKernel {
  using Tiles = FlashTiles<Body, kFewRows, kStages, kSplits, kClustered>;
  using T = typename Tiles::T;
  using Softmax = typename Tiles::Softmax;
  using Stage = typename Tiles::Stage;
  using PartialRow = typename Tiles::PartialRow;
  using Merged = typename Tiles::Merged;
  static constexpr int kThreads = Tiles::kThreads, kTileKeys = Tiles::kTileKeys, kRows = Tiles::kRows,
                       kQuads = Tiles::kQuads;
  static constexpr size_t kSharedBytes = Tiles::kSharedBytes;
  using Map = MaskMapOf<Body, kRows, kTileKeys, kMapsMask, false>;
  static_assert(!kMapsMask || !kFewRows);

  Body body;
  Attention<T> problem;
  PartialRow* parts;  // [split, batch, head, query]
  Map mask_map;

  STITCH_INLINE int rows() const { return problem.group() * problem.queries; }
  STITCH_INLINE int row_tiles() const { return ceil_div(rows(), kRows); }
  STITCH_INLINE int64_t all_rows() const { return int64_t(problem.batch) * problem.heads * problem.queries; }

  struct Block {
    int batch, kv_head, first_row, split;
  };

  STITCH_DEVICE int head_of(const Block& block, int row) const {
    return block.kv_head * problem.group() + row % problem.group();
  }
  STITCH_DEVICE int query_of(int row) const { return min_of(row / problem.group(), problem.queries - 1); }

  STITCH_DEVICE void attend(Stage* stages) const {
    // The last rows go first, because under a causal mask they have the most keys.
    const int pairs = problem.batch * problem.kv_heads, pair = blockIdx.x / kSplits % pairs;
    const Block block{pair / problem.kv_heads, pair % problem.kv_heads,
                      int(row_tiles() - 1 - blockIdx.x / kSplits / pairs) * kRows, int(blockIdx.x % kSplits)};
    const int keys =
        Body::kCausal ? min_of(problem.keys, query_of(block.first_row + kRows - 1) + 1) : problem.keys;
    int first, end;
    const auto take_share = [&](int from, int to) {
      first = from + (to - from) * block.split / kSplits,
      end = from + (to - from) * (block.split + 1) / kSplits;
    };
    take_share(0, ceil_div(keys, kTileKeys));
    if constexpr (kFewRows) {
      Tiles::prefetch(min_of(keys, min_of(end, first + kStages) * kTileKeys) - first * kTileKeys,
                      rows_of(problem.k, block, first), rows_of(problem.v, block, first));
    }
    if constexpr (kClustered) Tiles::open_inbox(stages);
    pdl_launch_dependents_and_wait();
    // With grouped heads, the block's queries may lie in two of the map's tiles.
    [[maybe_unused]] typename Map::Span upper{}, lower{};
    if constexpr (kMapsMask) {
      const int top = query_of(block.first_row) / kRows,
                bottom = query_of(block.first_row + kRows - 1) / kRows;
      upper = mask_map.visible_span(body, block.batch, block.kv_head, top);
      lower = bottom == top ? upper : mask_map.visible_span(body, block.batch, block.kv_head, bottom);
      const int to = min_of(max_of(upper.last, lower.last) + 1, ceil_div(keys, kTileKeys));
      take_share(min_of(min_of(upper.first, lower.first), to), to);
    }

    for (int ahead = 0; ahead < kStages - 1; ++ahead) fetch(stages[ahead], block, first + ahead, end);
    const int row = block.first_row + Tiles::own_row(), warp_key = Tiles::warp_key();
    const int heads[2] = {head_of(block, row), head_of(block, row + 8)},
              queries[2] = {query_of(row), query_of(row + 8)};
    uint32_t q[Tiles::kQueryWords];
    Tiles::load_queries(q, {problem.q.row(block.batch, heads[0], queries[0]),
                            problem.q.row(block.batch, heads[1], queries[1])});
    if constexpr (kFewRows && Body::kMask != Mask::kNone)
      end = end_of_visible(block, first + kStages - 1, end);

    Softmax softmax;
    [[maybe_unused]] OverflowGuard guard;
    float acc_o[Tiles::kPaddedHeadDim / 2] = {};
    for (int tile = first; tile < end; ++tile) {
      bool needs_mask = true;
      if constexpr (kMapsMask) needs_mask = mask_map.own(upper, tile) | mask_map.own(lower, tile);
      cp_async_wait<kStages - 2>();
      __syncthreads();
      fetch(stages[(tile - first + kStages - 1) % kStages], block, tile + kStages - 1, end);
      const Stage& stage = stages[(tile - first) % kStages];
      float scores[Tiles::kWarpKeys / 2] = {}, rescale[2];
      Tiles::multiply_qk(scores, q, stage.k + warp_key);
      if constexpr (kIsEmulated<Body>) guard.unscale_scores(scores);
      const int end_key = (tile + 1) * kTileKeys;
      const bool at_edge = end_key > problem.keys || (Body::kCausal && end_key > query_of(block.first_row));
      Softmax::modify_scores(scores);
      if (!Map::try_to_mask(scores, upper, needs_mask, queries, tile * kTileKeys))
        Softmax::apply_masks(body, scores, at_edge, block.batch, heads, queries, tile * kTileKeys + warp_key,
                             problem.keys);
      softmax.update(scores, rescale);
      scale_rows(acc_o, rescale);
      Tiles::multiply_pv(acc_o, scores, stage.v + warp_key);
    }
    if constexpr (kIsEmulated<Body>) guard.unscale_results(acc_o);
    Tiles::stage_results(stages, softmax, acc_o);
    finish(stages, block);
  }

  STITCH_DEVICE void merge_splits() const {
    pdl_launch_dependents_and_wait();
    const int64_t item = int64_t(blockIdx.x) * kThreads + threadIdx.x, row = item / kQuads;
    if (row >= all_rows()) return;
    const int col = item % kQuads * 4, query = row % problem.queries,
              head = row / problem.queries % problem.heads;
    const Merged merged = Tiles::merge(parts + row, kSplits, all_rows(), col);
    write_output(row / problem.queries / problem.heads, head, query, col, merged);
  }

 private:
  STITCH_DEVICE void write_output(int batch, int head, int query, int col, const Merged& merged) const {
    Vec<float, 4> result = merged.acc_o * normaliser<Body>(merged.row_sum);
    if constexpr (kIsEmulated<Body>) {
      if (!is_finite(merged.acc_o[0])) result = attend_exactly(body, problem, batch, head, query, col);
    }
    store<4>(problem.output.row(batch, head, query) + col, result);
  }

  STITCH_DEVICE static auto rows_of(const Heads<const T>& heads, const Block& block, int tile) {
    return [&, tile](int key) { return heads.row(block.batch, block.kv_head, tile * kTileKeys + key); };
  }

  STITCH_DEVICE void fetch(Stage& stage, const Block& block, int tile, int end) const {
    const auto exists = [&](int key) { return tile * kTileKeys + key < problem.keys; };
    if (tile < end)
      Tiles::copy_tile(stage, exists, rows_of(problem.k, block, tile), rows_of(problem.v, block, tile));
    cp_async_commit();
  }

  // Drops the tiles after `first` that the mask hides from every row, such as the unfilled end of a cache.
  STITCH_DEVICE int end_of_visible(const Block& block, int first, int end) const {
    for (; end > first; end = max_of(first, end - kThreads / kTileKeys)) {
      const int key = min_of(end * kTileKeys, problem.keys) - 1 - int(threadIdx.x);
      bool visible = false;
      for (int row = block.first_row; row < min_of(rows(), block.first_row + kRows); ++row) {
        visible |= is_visible(body, block.batch, head_of(block, row), query_of(row), max_of(key, 0));
      }
      if (__syncthreads_or(visible)) break;
    }
    return end;
  }

  STITCH_DEVICE int items_of(const Block& block) const {
    return min_of(kRows, rows() - block.first_row) * kQuads;
  }

  // Writes the output, or this split's part.
  STITCH_DEVICE void finish(Stage* stages, const Block& block) const {
    const auto write = [&](int item, const Merged& merged) {
      const int row = block.first_row + item / kQuads, col = item % kQuads * 4;
      const int head = head_of(block, row), query = query_of(row);
      if constexpr (kClustered || kSplits == 1) {
        write_output(block.batch, head, query, col, merged);
      } else {
        const int64_t place = (int64_t(block.batch) * problem.heads + head) * problem.queries + query;
        Tiles::store_part(parts[block.split * all_rows() + place], col, merged);
      }
    };
    if constexpr (kClustered) {
      Tiles::merge_cluster(stages, items_of(block), block.split, kSplits, write);
    } else {
      for (int item = threadIdx.x; item < items_of(block); item += kThreads)
        write(item, Tiles::merge_warps(stages, item));
    }
  }
};

template <class Body, bool kFewRows, int kStages, int kSplits, bool kClustered, bool kMapsMask = false>
class Sm80FlashAttention : public Step {
  using Kernel = Sm80FlashKernel<Body, kFewRows, kStages, kSplits, kClustered, kMapsMask>;
  static constexpr bool kHasMergeKernel = kSplits > 1 && !kClustered;

 public:
  void prepare(const Binding& binding) override {
    const Body body = Body::bind(binding);
    kernel_ = {body, body.attention(), static_cast<typename Kernel::PartialRow*>(binding.workspace)};
    if constexpr (kMapsMask)
      kernel_.mask_map = Kernel::Map::over(
          kernel_.problem, kernel_.parts + (kHasMergeKernel ? kSplits * kernel_.all_rows() : 0));
    allow_shared_bytes(sm80_flash_kernel<Kernel>, Kernel::kSharedBytes);
    if constexpr (kClustered) sm90::allow_cluster_of(sm80_flash_kernel<Kernel>, kSplits);
  }

  void launch(cudaStream_t stream) const override {
    const unsigned blocks = kernel_.problem.batch * kernel_.problem.kv_heads * kernel_.row_tiles() * kSplits;
    if constexpr (kMapsMask) kernel_.mask_map.launch(kernel_.body, stream);
    launch_pdl(sm80_flash_kernel<Kernel>,
               {blocks, Kernel::kThreads, Kernel::kSharedBytes, kClustered ? kSplits : 1}, stream, kernel_);
    if constexpr (kHasMergeKernel) {
      const unsigned merging = ceil_div(kernel_.all_rows() * Kernel::kQuads, Kernel::kThreads);
      launch_pdl(merge_splits_kernel<Kernel>, {merging, Kernel::kThreads}, stream, kernel_);
    }
  }

 private:
  Kernel kernel_{};
};

}  // namespace stitch
