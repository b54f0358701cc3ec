// FlashAttention with mma.sync and cp.async, from sm_80 on, in 16 bits or TF32.
//
// A block takes one KV head. Its rows are the (query, head) pairs that share it, so grouped-query attention
// reads K and V once. With `kFewRows`, as in decoding, the four warps share 16 rows and divide each tile's
// keys.
//
// With `kSplits` above 1 it is split-KV (flash-decoding): that many blocks divide the keys, and a second
// kernel merges their results. With `kClustered` (sm_90) they are a cluster instead, and merge through DSMEM.
#pragma once

#include <stitch/attention/online_softmax.cuh>
#include <stitch/ptx/mbarrier.cuh>
#include <stitch/ptx/mma_sync.cuh>

namespace stitch {

template <class Body, bool kFewRows, int kStages, int kSplits, bool kClustered>
struct Sm80FlashKernel {
  using T = typename Body::Element;
  using Softmax = OnlineSoftmax<Body>;
  static constexpr int kThreads = 128, kChunk = 16 / sizeof(T);
  // Wide rows take shorter tiles, so that several blocks still share an SM.
  static constexpr int kTileKeys = kFewRows || Body::kHeadDim <= (kIsHalf<T> ? 128 : 32) ? 64 : 32;
  static constexpr int kRows = kFewRows ? 16 : 64, kWarpKeys = kFewRows ? 16 : kTileKeys;
  static constexpr int kPaddedHeadDim = ceil_div(Body::kHeadDim, 2 * kChunk) * 2 * kChunk,
                       kQuads = Body::kHeadDim / 4;
  static constexpr int kChunks = kPaddedHeadDim / kChunk, kPitch = kPaddedHeadDim + kChunk;

  // The padding spreads a column over the banks.
  using Tile = T[kTileKeys][kPitch];
  struct Stage {
    Tile k, v;
  };
  // A row's partial result, over some of the keys.
  struct alignas(8) PartialRow {
    float acc_o[Body::kHeadDim];
    float row_max, row_sum;
  };
  // Four columns of a row's result from each block of the cluster, then that block's `row_max` and `row_sum`.
  struct Inbox {
    alignas(16) float acc_o[kSplits][ceil_div(kRows * kQuads, kSplits)][4];
    float statistics[kSplits][ceil_div(kRows * kQuads, kSplits)][4];
    sm90::Mbarrier arrived;
  };
  static constexpr size_t kInboxAt = max_of(kStages * sizeof(Stage), 64 * sizeof(PartialRow));
  static constexpr size_t kSharedBytes = kInboxAt + kClustered * sizeof(Inbox);

  Body body;
  Attention<T> problem;
  PartialRow* parts;  // [split, batch, head, query]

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
    const int first = ceil_div(keys, kTileKeys) * block.split / kSplits;
    int end = ceil_div(keys, kTileKeys) * (block.split + 1) / kSplits;
    if constexpr (kFewRows)
      prefetch(block, first * kTileKeys, min_of(keys, min_of(end, first + kStages) * kTileKeys));
    if constexpr (kClustered) open_inbox(inbox_behind(stages), block);
    pdl_launch_dependents_and_wait();

    for (int ahead = 0; ahead < kStages - 1; ++ahead) fetch(stages[ahead], block, first + ahead, end);
    const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
    const int row = block.first_row + (kFewRows ? 0 : 16 * warp) + lane / 4,
              warp_key = kFewRows ? 16 * warp : 0;
    const int heads[2] = {head_of(block, row), head_of(block, row + 8)},
              queries[2] = {query_of(row), query_of(row + 8)};
    uint32_t q[2 * kChunks];
#pragma unroll
    for (int word = 0; word < 2 * kChunks; ++word) {
      const T* from = problem.q.row(block.batch, heads[word % 2], queries[word % 2]) + word / 2 * kChunk;
      q[word] = word / 2 * kChunk < Body::kHeadDim
                    ? operand<T>(reinterpret_cast<const uint32_t*>(from)[lane % 4])
                    : 0;
    }
    if constexpr (kFewRows && Body::kMask != Mask::kNone)
      end = end_of_visible(block, first + kStages - 1, end);

    Softmax softmax;
    float acc_o[kPaddedHeadDim / 2] = {};
    for (int tile = first; tile < end; ++tile) {
      cp_async_wait<kStages - 2>();
      __syncthreads();
      fetch(stages[(tile - first + kStages - 1) % kStages], block, tile + kStages - 1, end);
      const Stage& stage = stages[(tile - first) % kStages];
      float scores[kWarpKeys / 2] = {}, rescale[2];
      multiply_qk(scores, q, stage.k + warp_key);
      const int end_key = (tile + 1) * kTileKeys;
      const bool at_edge = end_key > problem.keys || (Body::kCausal && end_key > query_of(block.first_row));
      Softmax::modify_scores(scores);
      Softmax::apply_masks(body, scores, at_edge, block.batch, heads, queries, tile * kTileKeys + warp_key,
                           problem.keys);
      softmax.update(scores, rescale);
      scale_rows(acc_o, rescale);
      multiply_pv(acc_o, scores, stage.v + warp_key);
    }
    cp_async_wait<0>();
    __syncthreads();
    softmax.finish();
    finish(reinterpret_cast<PartialRow*>(stages), block, softmax, acc_o);
    if constexpr (kClustered) merge_inbox(inbox_behind(stages), block);
  }

  STITCH_DEVICE void merge_splits() const {
    pdl_launch_dependents_and_wait();
    const int64_t item = int64_t(blockIdx.x) * kThreads + threadIdx.x, row = item / kQuads;
    if (row >= all_rows()) return;
    const int col = item % kQuads * 4, query = row % problem.queries,
              head = row / problem.queries % problem.heads;
    const Merged merged = merge<kSplits>(parts + row, all_rows(), col);
    T* output = problem.output.row(row / problem.queries / problem.heads, head, query);
    store<4>(output + col, merged.acc_o * normaliser<Body>(merged.row_sum));
  }

 private:
  // Safe before the previous kernel has written the newest keys, since L2 is where its writes go.
  STITCH_DEVICE void prefetch(const Block& block, int first_key, int end_key) const {
    constexpr int kLine = 8 * kChunk, kLines = ceil_div(Body::kHeadDim, kLine);
    for (int item = threadIdx.x; item < (end_key - first_key) * kLines; item += kThreads) {
      prefetch_to_l2(problem.k.row(block.batch, block.kv_head, first_key + item / kLines) +
                     item % kLines * kLine);
      prefetch_to_l2(problem.v.row(block.batch, block.kv_head, first_key + item / kLines) +
                     item % kLines * kLine);
    }
  }

  STITCH_DEVICE void fetch(Stage& stage, const Block& block, int tile, int end) const {
    if (tile < end) {
#pragma unroll
      for (int iteration = 0; iteration < ceil_div(kTileKeys * kChunks, kThreads); ++iteration) {
        const int item = iteration * kThreads + threadIdx.x, row = item / kChunks,
                  col = item % kChunks * kChunk;
        if (kTileKeys * kChunks % kThreads != 0 && row >= kTileKeys) break;
        const bool valid = tile * kTileKeys + row < problem.keys && col < Body::kHeadDim;
        const int key = valid ? tile * kTileKeys + row : 0, from = valid ? col : 0;
        cp_async(&stage.k[row][col], problem.k.row(block.batch, block.kv_head, key) + from, valid);
        cp_async(&stage.v[row][col], problem.v.row(block.batch, block.kv_head, key) + from, valid);
      }
    }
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

  STITCH_DEVICE static void multiply_qk(float (&scores)[kWarpKeys / 2], const uint32_t* q,
                                        const T (*k)[kPitch]) {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int chunk = 0; chunk < kChunks; chunk += 2) {
#pragma unroll
      for (int key = 0; key < kWarpKeys; key += 16) {
        uint32_t b[4];
        ldmatrix_x4<false>(b, &k[key + lane / 16 * 8 + lane % 8][(chunk + lane / 8 % 2) * kChunk]);
        mma<T>(scores + key / 2, q + 2 * chunk, operand<T>(b[0]), operand<T>(b[1]));
        mma<T>(scores + key / 2 + 4, q + 2 * chunk, operand<T>(b[2]), operand<T>(b[3]));
      }
    }
  }

  // O += P V. A thread holds the probabilities of two neighbouring keys, where mma expects them four apart. V
  // is read in the same order, so the sum is the same.
  STITCH_DEVICE static void multiply_pv(float (&acc_o)[kPaddedHeadDim / 2],
                                        const float (&probs)[kWarpKeys / 2], const T (*v)[kPitch])
    requires(!kIsHalf<T>)
  {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int key = 0; key < kWarpKeys; key += 8) {
      const float* own = probs + key / 2;
      const uint32_t a[4] = {round_to_tf32(own[0]), round_to_tf32(own[2]), round_to_tf32(own[1]),
                             round_to_tf32(own[3])};
#pragma unroll
      for (int col = 0; col < kPaddedHeadDim; col += 8) {
        const T* first = &v[key + lane % 4 * 2][col + lane / 4];
        mma<T>(acc_o + col / 2, a, round_to_tf32(first[0]), round_to_tf32(first[kPitch]));
      }
    }
  }

  STITCH_DEVICE static void multiply_pv(float (&acc_o)[kPaddedHeadDim / 2],
                                        const float (&probs)[kWarpKeys / 2], const T (*v)[kPitch])
    requires kIsHalf<T>
  {
    const int lane = threadIdx.x % 32;
    uint32_t a[kWarpKeys / 4];
    pack_fragment<T>(a, probs);
#pragma unroll
    for (int key = 0; key < kWarpKeys; key += 16) {
#pragma unroll
      for (int col = 0; col < kPaddedHeadDim; col += 16) {
        uint32_t b[4];
        ldmatrix_x4<true>(b, &v[key + lane % 16][col + lane / 16 * 8]);
        mma<T>(acc_o + col / 2, a + key / 4, b[0], b[1]);
        mma<T>(acc_o + col / 2 + 4, a + key / 4, b[2], b[3]);
      }
    }
  }

  struct Merged {
    Vec<float, 4> acc_o = 0.0f;
    float row_max = -INFINITY, row_sum = 0;
  };

  template <int kCount>
  STITCH_DEVICE static Merged merge(const PartialRow* first, int64_t stride, int col) {
    Merged merged;
#pragma unroll
    for (int part = 0; part < kCount; ++part)
      merged.row_max = fmaxf(merged.row_max, first[part * stride].row_max);
#pragma unroll
    for (int part = 0; part < kCount; ++part) {
      const PartialRow& other = first[part * stride];
      const float rescale = Softmax::rescale_factor(other.row_max, merged.row_max);
      merged.row_sum += other.row_sum * rescale;
      merged.acc_o = merged.acc_o + load<4, 2>(other.acc_o + col) * rescale;
    }
    return merged;
  }

  STITCH_DEVICE int items_of(const Block& block) const {
    return min_of(kRows, rows() - block.first_row) * kQuads;
  }

  STITCH_DEVICE static Inbox& inbox_behind(void* stages) {
    return *reinterpret_cast<Inbox*>(static_cast<char*>(stages) + kInboxAt);
  }

  // Item `i` goes to block `i % kSplits`.
  STITCH_DEVICE void open_inbox(Inbox& inbox, const Block& block) const {
    if (threadIdx.x == 0) {
      inbox.arrived.init(1);
      inbox.arrived.arrive_expect_tx(ceil_div(items_of(block) - block.split, kSplits) * kSplits * 32);
      asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
    }
    __syncwarp();
    sm90::cluster_arrive_relaxed();
  }

  STITCH_DEVICE static void send(Inbox& inbox, int split, int item, const Merged& merged) {
    const auto acc_o = per_element<4>([&](int i) { return __float_as_uint(merged.acc_o[i]); });
    const uint32_t statistics[4] = {__float_as_uint(merged.row_max), __float_as_uint(merged.row_sum)};
    sm90::st_async(inbox.acc_o[split][item / kSplits], acc_o.elements, inbox.arrived, item % kSplits);
    sm90::st_async(inbox.statistics[split][item / kSplits], statistics, inbox.arrived, item % kSplits);
  }

  STITCH_DEVICE void merge_inbox(Inbox& inbox, const Block& block) const {
    inbox.arrived.wait(0);
    for (int own = threadIdx.x, item; (item = own * kSplits + block.split) < items_of(block);
         own += kThreads) {
      Merged merged;
#pragma unroll
      for (int split = 0; split < kSplits; ++split)
        merged.row_max = fmaxf(merged.row_max, inbox.statistics[split][own][0]);
#pragma unroll
      for (int split = 0; split < kSplits; ++split) {
        const float rescale = Softmax::rescale_factor(inbox.statistics[split][own][0], merged.row_max);
        merged.row_sum += inbox.statistics[split][own][1] * rescale;
        merged.acc_o = merged.acc_o + load<4>(inbox.acc_o[split][own]) * rescale;
      }
      const int row = block.first_row + item / kQuads;
      store<4>(problem.output.row(block.batch, head_of(block, row), query_of(row)) + item % kQuads * 4,
               merged.acc_o * normaliser<Body>(merged.row_sum));
    }
  }

  // Merges the warps' results through shared memory, and writes the output or this split's part.
  STITCH_DEVICE void finish(PartialRow* staged, const Block& block, const Softmax& softmax,
                            const float (&acc_o)[kPaddedHeadDim / 2]) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      PartialRow& own = staged[threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4 + 8 * half];
      own.row_max = softmax.row_max[half];
      own.row_sum = softmax.row_sum[half];
#pragma unroll
      for (int j = 0; j < Body::kHeadDim / 8; ++j) {
        *reinterpret_cast<float2*>(own.acc_o + 8 * j + threadIdx.x % 4 * 2) = {acc_o[4 * j + 2 * half],
                                                                               acc_o[4 * j + 2 * half + 1]};
      }
    }
    __syncthreads();
    if constexpr (kClustered) sm90::cluster_wait();
    for (int item = threadIdx.x; item < items_of(block); item += kThreads) {
      const int row = block.first_row + item / kQuads, col = item % kQuads * 4;
      const int head = head_of(block, row), query = query_of(row);
      const Merged merged = merge<64 / kRows>(staged + item / kQuads, kRows, col);
      if constexpr (kClustered) {
        send(inbox_behind(staged), block.split, item, merged);
      } else if constexpr (kSplits == 1) {
        store<4>(problem.output.row(block.batch, head, query) + col,
                 merged.acc_o * normaliser<Body>(merged.row_sum));
      } else {
        PartialRow& part = parts[block.split * all_rows() +
                                 (int64_t(block.batch) * problem.heads + head) * problem.queries + query];
        store<4, 2>(part.acc_o + col, merged.acc_o);
        if (col == 0) {
          part.row_max = merged.row_max;
          part.row_sum = merged.row_sum;
        }
      }
    }
  }
};

template <class Kernel>
__global__ void __launch_bounds__(Kernel::kThreads) sm80_flash_kernel(const __grid_constant__ Kernel kernel) {
  extern __shared__ uint4 attention_stages[];
  kernel.attend(reinterpret_cast<typename Kernel::Stage*>(attention_stages));
}

template <class Kernel>
__global__ void __launch_bounds__(Kernel::kThreads)
    merge_splits_kernel(const __grid_constant__ Kernel kernel) {
  kernel.merge_splits();
}

template <class Body, bool kFewRows, int kStages, int kSplits, bool kClustered>
class Sm80FlashAttention : public Step {
  using Kernel = Sm80FlashKernel<Body, kFewRows, kStages, kSplits, kClustered>;

 public:
  void prepare(const Binding& binding) override {
    const Body body = Body::bind(binding);
    kernel_ = {body, body.attention(), static_cast<typename Kernel::PartialRow*>(binding.workspace)};
    allow_shared_bytes(sm80_flash_kernel<Kernel>, Kernel::kSharedBytes);
    if constexpr (kClustered) sm90::allow_cluster_of(sm80_flash_kernel<Kernel>, kSplits);
  }

  void launch(cudaStream_t stream) const override {
    const unsigned blocks = kernel_.problem.batch * kernel_.problem.kv_heads * kernel_.row_tiles() * kSplits;
    launch_pdl(sm80_flash_kernel<Kernel>,
               {blocks, Kernel::kThreads, Kernel::kSharedBytes, kClustered ? kSplits : 1}, stream, kernel_);
    if constexpr (kSplits > 1 && !kClustered) {
      const unsigned merging = ceil_div(kernel_.all_rows() * Kernel::kQuads, Kernel::kThreads);
      launch_pdl(merge_splits_kernel<Kernel>, {merging, Kernel::kThreads}, stream, kernel_);
    }
  }

 private:
  Kernel kernel_{};
};

}  // namespace stitch
