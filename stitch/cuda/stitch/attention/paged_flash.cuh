// FlashAttention over a paged KV cache, with mma.sync. A tile of keys lies in one page.
// The body also has `kKeyPitch` and `kValuePitch`, the strides of the caches' slots.
//
// A block takes one KV head of a run: neighbouring tokens of one cache row. Its rows are their (token, head)
// pairs. Among few tokens, as in decoding, each is a run, and several blocks take its tiles in turn. Among
// many, runs are as long as a block's rows allow. The work follows the positions, and not the cache's size.
#pragma once

#include <stitch/attention/paged.cuh>
#include <stitch/attention/sm80_tiles.cuh>

namespace stitch {

template <class Body, bool kFewRows, int kStages, int kMostSplits, bool kClustered>
struct PagedFlashKernel {
  using Problem = PagedProblem<Body>;
  using Tiles = FlashTiles<PagedScores<Body>, kFewRows, kStages, kMostSplits, kClustered,
                           typename Body::Cached, kFewRows ? Problem::kGroup : 64>;
  using Softmax = typename Tiles::Softmax;
  using Stage = typename Tiles::Stage;
  using Merged = typename Tiles::Merged;
  static constexpr int kThreads = Tiles::kThreads, kTileKeys = Tiles::kTileKeys, kQuads = Tiles::kQuads;
  static constexpr int kGroup = Problem::kGroup, kRunTokens = kFewRows ? 1 : Tiles::kRows / kGroup;
  static constexpr int kItems = kGroup * kQuads;  // of a token
  static constexpr bool kHasWindow = Body::kWindow < Problem::kMostKeys;
  static_assert(kGroup <= Tiles::kRows && Body::kPageSize % kTileKeys == 0 &&
                Body::kValueDim == Body::kHeadDim);
  static_assert((kMostSplits & (kMostSplits - 1)) == 0, "the splits must be a power of two");

  Problem problem;
  int splits;
  typename Tiles::PartialRow* parts;  // [token, head, split]
  Prefetch ahead;

  // Every `kRunTokens`-th token starts a run. So does one where the cache row changes; a packed batch has at
  // most as many of those as there are spare blocks.
  STITCH_INLINE int regular_runs() const { return ceil_div(problem.tokens, kRunTokens); }
  STITCH_INLINE int spare_blocks() const {
    return kRunTokens == 1 ? 0 : min_of(problem.tokens, Body::kCacheRows) - 1;
  }
  unsigned blocks() const { return (regular_runs() + spare_blocks()) * Body::kKvHeads * splits; }

  STITCH_DEVICE void attend(Stage* stages) const {
    const int split = blockIdx.x % split_count(), kv_head = blockIdx.x / split_count() % Body::kKvHeads;
    // The last tokens go first, because they have the most keys.
    const int number = regular_runs() - 1 - int(blockIdx.x / split_count() / Body::kKvHeads);
    Guess guess{};
    if constexpr (kFewRows) guess = prefetch(number, kv_head, split);
    if constexpr (kClustered) {
      if (splits > 1) Tiles::open_inbox(stages);
    }
    if constexpr (kFewRows) prefetch_ahead();
    pdl_launch_dependents_and_wait();
    if constexpr (kFewRows) return attend_run(stages, run_at(number), guess, kv_head, split);
    int token = number >= 0 ? number * kRunTokens : next_change(0, -number);
    while (token < problem.tokens) {
      attend_run(stages, run_at(token), guess, kv_head, split);
      if (number >= 0) break;
      __syncthreads();
      token = next_change(token + 1, spare_blocks());
    }
  }

  STITCH_DEVICE void merge_splits() const {
    pdl_launch_dependents_and_wait();
    const int item = blockIdx.x * kThreads + threadIdx.x, row = item / kQuads, col = item % kQuads * 4;
    if (row < problem.tokens * Body::kHeads)
      write(row / Body::kHeads, row % Body::kHeads, col, Tiles::merge(parts + row * splits, splits, 1, col));
  }

 private:
  struct Run {
    int token, tokens, row, lowest, highest;  // the last two are positions
  };
  // A token's first tile, by the indices as they were before the PDL wait. They are nearly always final, so
  // the tile's copy starts at once, beside the loads that confirm them, and not two loads later.
  struct Guess {
    Run run;
    int key;
    int64_t slot;
  };

  // Before the PDL wait. Any later, it holds up the loads of this kernel.
  STITCH_DEVICE void prefetch_ahead() const {
#if STITCH_ARCH >= 90
    constexpr int kPiece = 4096;
    for (int at = (threadIdx.x * gridDim.x + blockIdx.x) * kPiece; at + kPiece <= ahead.bytes;
         at += kThreads * gridDim.x * kPiece) {
      const char* piece = static_cast<const char*>(ahead.data) + at;
      asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(piece), "n"(kPiece));
    }
#endif
  }

  STITCH_DEVICE int split_count() const { return kMostSplits == 1 ? 1 : splits; }

  // The `count`-th token from `first` on that starts a run between the regular ones, or else the end.
  STITCH_DEVICE int next_change(int first, int count) const {
    for (; first < problem.tokens; first += 32) {
      const int token = first + threadIdx.x % 32;
      const bool changes = token < problem.tokens && token % kRunTokens != 0 &&
                           problem.row_of(token) != problem.row_of(token - 1);
      for (unsigned found = __ballot_sync(~0u, changes); found; found &= found - 1)
        if (--count == 0) return first + __ffs(found) - 1;
    }
    return problem.tokens;
  }

  STITCH_DEVICE Run run_at(int token) const {
    const int position = problem.position_of(token);
    Run run{token, 1, problem.row_of(token), position, position};
    const int end = min_of(problem.tokens, (token / kRunTokens + 1) * kRunTokens);
#pragma unroll
    for (int first = 1; first < kRunTokens; first += 32) {
      const int lane = threadIdx.x % 32, own = min_of(token + first + lane, end - 1);
      const int own_position = problem.position_of(own);
      const bool ends = token + first + lane >= end || problem.row_of(own) != run.row;
      const unsigned ended = __ballot_sync(~0u, ends);
      const int count = ended ? __ffs(ended) - 1 : 32;
      run.tokens += count;
      run.lowest = __reduce_min_sync(~0u, lane < count ? min_of(own_position, run.lowest) : run.lowest);
      run.highest = __reduce_max_sync(~0u, lane < count ? max_of(own_position, run.highest) : run.highest);
      if (ended) break;
    }
    return run;
  }

  STITCH_DEVICE auto keys_from(int kv_head, int64_t slot) const {
    return [first = problem.k.at(kv_head) + slot * Body::kKeyPitch](int key) {
      return first + key * Body::kKeyPitch;
    };
  }
  STITCH_DEVICE auto values_from(int kv_head, int64_t slot) const {
    return [first = problem.v.at(kv_head) + slot * Body::kValuePitch](int key) {
      return first + key * Body::kValuePitch;
    };
  }

  STITCH_DEVICE int first_tile_key(const Run& run, int split) const {
    return (problem.first_key(run.lowest) / kTileKeys + split) * kTileKeys;
  }

  template <bool kEarly = false>
  STITCH_DEVICE int64_t tile_slot(const Run& run, int tile_key) const {
    return problem.template slot_of<kEarly>(run.row, min_of(tile_key, Problem::kMostKeys - kTileKeys));
  }

  // Only hints, so it does not matter that the indices may not have been written yet.
  STITCH_DEVICE Guess prefetch(int token, int kv_head, int split) const {
    const int last = problem.template position_of<true>(token);
    const Run run{token, 1, problem.template row_of<true>(token), last, last};
    const int first = first_tile_key(run, split);
    for (int stage = 0, key = first; stage < kStages && key <= last;
         ++stage, key += split_count() * kTileKeys) {
      const int64_t slot = tile_slot<true>(run, key);
      Tiles::prefetch(min_of(kTileKeys, last + 1 - key), keys_from(kv_head, slot),
                      values_from(kv_head, slot));
    }
    return {run, first, tile_slot<true>(run, first)};
  }

  // Keys that no token of the run sees become zeros: they are stale, and a NaN there would spread.
  template <class Slot>
  STITCH_DEVICE void fetch(Stage& stage, const Run& run, int kv_head, int tile_key, Slot find_slot) const {
    const int first = problem.first_key(run.lowest) - tile_key, last = run.highest - tile_key;
    if (last >= 0) {
      const int64_t slot = find_slot();
      const auto is_seen = [&](int key) { return (!kHasWindow || first <= key) && key <= last; };
      Tiles::template copy_tile<true>(stage, is_seen, keys_from(kv_head, slot), values_from(kv_head, slot));
    }
    cp_async_commit();
  }

  STITCH_DEVICE void fetch(Stage& stage, const Run& run, int kv_head, int tile_key) const {
    fetch(stage, run, kv_head, tile_key, [&] { return tile_slot(run, tile_key); });
  }

  STITCH_DEVICE void attend_run(Stage* stages, const Run& run, const Guess& guess, int kv_head,
                                int split) const {
    int positions[2];
    const typename Tiles::T* queries[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = Tiles::own_row() + 8 * half;
      const int token = kFewRows ? run.token : run.token + min_of(row / kGroup, run.tokens - 1);
      positions[half] = kFewRows ? run.highest : problem.position_of(token);
      queries[half] = problem.q.at(token, kv_head * kGroup + row % kGroup);
    }
    uint32_t q[Tiles::kQueryWords];
    Tiles::load_queries(q, queries);
    const int64_t true_slot = kFewRows ? tile_slot(guess.run, guess.key) : 0;
    if constexpr (kFewRows) fetch(stages[0], guess.run, kv_head, guess.key, [&] { return guess.slot; });
    // A block that leaves at once makes room for the next kernels, which then ask for their weights.
    const int tiles = run.highest / kTileKeys - problem.first_key(run.lowest) / kTileKeys + 1;
    const int sharers = kClustered ? min_of(splits, 1 << (32 - __clz(tiles - 1))) : split_count();
    if (split >= sharers) return cp_async_wait<0>();
    const int stride = split_count() * kTileKeys;
    int tile_key = first_tile_key(run, split);
    // A thread always copies to the same places, so it can judge its own guess, and needs no barrier.
    if (!kFewRows || true_slot != guess.slot || run.row != guess.run.row ||
        run.highest != guess.run.highest) {
      if constexpr (kFewRows) cp_async_wait<0>();
      fetch(stages[0], run, kv_head, tile_key);
    }
#pragma unroll
    for (int stage = 1; stage < kStages - 1; ++stage)
      fetch(stages[stage], run, kv_head, tile_key + stage * stride);

    // The page of the tile that is fetched next is looked up an iteration before.
    const int lead = (kStages - 1) * stride;
    const auto entry_at = [&](int key) { return key <= run.highest ? problem.entry_of(run.row, key) : 0; };
    int64_t entry = entry_at(tile_key + lead);
    Softmax softmax;
    float acc_o[Tiles::kPaddedHeadDim / 2] = {};
    for (int done = 0; tile_key <= run.highest; ++done, tile_key += stride) {
      cp_async_wait<kStages - 2>();
      __syncthreads();
      fetch(stages[(done + kStages - 1) % kStages], run, kv_head, tile_key + lead,
            [&] { return Problem::slot_in(entry, tile_key + lead); });
      entry = entry_at(tile_key + lead + stride);
      const Stage& stage = stages[done % kStages];
      float scores[Tiles::kWarpKeys / 2] = {}, rescale[2];
      Tiles::multiply_qk(scores, q, stage.k + Tiles::warp_key());
      Softmax::modify_scores(scores);
      if (tile_key + kTileKeys - 1 > run.lowest || tile_key < problem.first_key(run.highest))
        hide_unseen(scores, positions, tile_key + Tiles::warp_key());
      softmax.update(scores, rescale);
      if constexpr (Tiles::kHalves == 1) forget_second_row(scores, rescale);
      scale_rows(acc_o, rescale);
      Tiles::multiply_pv(acc_o, scores, stage.v + Tiles::warp_key());
    }
    if constexpr (kFewRows) {
      Tiles::stage_results(stages, softmax, acc_o);
      finish(stages, run.token, kv_head, split, sharers);
    } else {
      write_rows(softmax, acc_o, run, kv_head);
    }
  }

  // So that the compiler drops the work on it.
  template <int N>
  STITCH_DEVICE static void forget_second_row(float (&probs)[N], float (&rescale)[2]) {
    rescale[1] = 1;
#pragma unroll
    for (int i = 2; i < N; i += 4) probs[i] = probs[i + 1] = 0;
  }

  template <int N>
  STITCH_DEVICE static void hide_unseen(float (&scores)[N], const int (&positions)[2], int first_key) {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const int distance = positions[i / 2 % 2] - first_key - int(threadIdx.x % 4 * 2) - (i / 4 * 8 + i % 2);
      if (unsigned(distance) >= unsigned(Body::kWindow)) scores[i] = -INFINITY;
    }
  }

  STITCH_DEVICE float normaliser(int head, float row_max, float row_sum) const {
    return problem.normaliser(head, row_max * (Softmax::kFoldsScale ? Body::kScale : 1.0f), row_sum);
  }

  // Where a warp has whole rows, straight from its registers.
  STITCH_DEVICE void write_rows(Softmax& softmax, const float (&acc_o)[Tiles::kPaddedHeadDim / 2],
                                const Run& run, int kv_head) const {
    softmax.finish();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = Tiles::own_row() + 8 * half, head = kv_head * kGroup + row % kGroup;
      if (row >= run.tokens * kGroup) break;
      const float factor = normaliser(head, softmax.row_max[half], softmax.row_sum[half]);
      auto* output = problem.output.at(run.token + row / kGroup, head);
#pragma unroll
      for (int j = 0; j < Body::kHeadDim / 8; ++j)
        store<2>(output + Tiles::pair_column(j), Tiles::pair_of(acc_o, j, half) * factor);
    }
  }

  STITCH_DEVICE void write(int token, int head, int col, const Merged& merged) const {
    store<4>(problem.output.at(token, head) + col,
             merged.acc_o * normaliser(head, merged.row_max, merged.row_sum));
  }

  // Writes a token's output, or this split's part. The first `sharers` splits have results.
  STITCH_DEVICE void finish(Stage* stages, int token, int kv_head, int split, int sharers) const {
    const auto write_item = [&](unsigned item, const Merged& merged) {
      const int head = kv_head * kGroup + item / kQuads, col = item % kQuads * 4;
      if (kClustered || sharers == 1)
        write(token, head, col, merged);
      else
        Tiles::store_part(parts[(token * Body::kHeads + head) * splits + split], col, merged);
    };
    if constexpr (kClustered) {
      if (sharers > 1) return merge_cluster<kMostSplits>(stages, split, sharers, write_item);
    }
    for (int item = threadIdx.x; item < kItems; item += kThreads)
      write_item(item, Tiles::merge_warps(stages, item));
  }

  // Each count of sharers has code of its own, which needs no division.
  template <int kSharers, class Write>
  STITCH_DEVICE static void merge_cluster(Stage* stages, int split, int sharers, Write write) {
    if constexpr (kSharers > 2) {
      if (sharers < kSharers) return merge_cluster<kSharers / 2>(stages, split, sharers, write);
    }
    Tiles::merge_cluster(stages, kItems, split, kSharers, write);
  }
};

// Up to `kFewTokens` tokens are runs of their own, with `kStages` tiles in flight, and up to `kMostSplits`
// blocks for each. A second kernel merges those blocks' results, unless they are a cluster (sm_90).
template <class Body, int kFewTokens, int kStages, int kMostSplits, bool kClustered>
class PagedFlashAttention : public Step {
  using Prefill = PagedFlashKernel<Body, false, 2, 1, false>;
  using Decode = std::conditional_t<(kFewTokens > 0),
                                    PagedFlashKernel<Body, true, kStages, kMostSplits, kClustered>, Prefill>;
  static constexpr int kBlocksPerSm = 2;

 public:
  void prepare(const Binding& binding) override {
    problem_ = Body::bind(binding).paged();
    if constexpr (requires(Body body) { body.ahead(); }) ahead_ = Body::bind(binding).ahead();
    workspace_ = binding.workspace;
    const int blocks = problem_.tokens * Body::kKvHeads;
    for (splits_ = kMostSplits; splits_ > 1 && blocks * splits_ > kBlocksPerSm * binding.sm_count;)
      splits_ /= 2;
    if (problem_.tokens <= kFewTokens)
      allow_shared_bytes(sm80_flash_kernel<Decode>, Decode::Tiles::kSharedBytes);
    else
      allow_shared_bytes(sm80_flash_kernel<Prefill>, Prefill::Tiles::kSharedBytes);
  }

  void launch(cudaStream_t stream) const override {
    if (problem_.tokens > kFewTokens) {
      // Without PDL. With it, the longest blocks crowd onto the SMs that the previous kernel leaves first.
      const Prefill kernel{problem_, 1, nullptr};
      return stitch::launch(sm80_flash_kernel<Prefill>, shape_of(kernel), stream, kernel);
    }
    const Decode kernel{problem_, splits_, static_cast<typename Decode::Tiles::PartialRow*>(workspace_),
                        ahead_};
    launch_pdl(sm80_flash_kernel<Decode>, shape_of(kernel), stream, kernel);
    if constexpr (!kClustered && kMostSplits > 1) {
      const unsigned blocks = ceil_div(problem_.tokens * Body::kHeads * Decode::kQuads, Decode::kThreads);
      if (splits_ > 1) launch_pdl(merge_splits_kernel<Decode>, {blocks, Decode::kThreads}, stream, kernel);
    }
  }

 private:
  template <class Kernel>
  static LaunchShape shape_of(const Kernel& kernel) {
    return {kernel.blocks(), Kernel::kThreads, Kernel::Tiles::kSharedBytes, kClustered ? kernel.splits : 1u};
  }

  PagedProblem<Body> problem_{};
  Prefetch ahead_;
  void* workspace_ = nullptr;
  int splits_ = 1;
};

}  // namespace stitch
