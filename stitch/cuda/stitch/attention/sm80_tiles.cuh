// The parts of FlashAttention with mma.sync and cp.async, in 16 bits, TF32 or 3xTF32, that do not depend on
// where the keys lie: a block's tiles, its two matmuls, and the merging of partial results.
//
// Four warps take 64 rows. With `kFewRows`, as in decoding, they share 16 and divide each tile's keys.
// An item is four columns of one row's result. Up to `kMostSplits` blocks may divide the keys (split-KV).
// Only the first `kLiveRows` rows have results. With so few warps, every instruction adds to the latency.
//
// Keys and values may be `Cached` as E4M3, and are widened in registers. ldmatrix then gives a thread four
// neighbouring columns, so Q is loaded, and O is stored, in that order.
#pragma once

#include <stitch/attention/emulated.cuh>
#include <stitch/attention/online_softmax.cuh>
#include <stitch/ptx/mbarrier.cuh>
#include <stitch/ptx/mma_sync.cuh>

namespace stitch {

template <class Body, bool kFewRows, int kStages, int kMostSplits, bool kClustered,
          class Cached = typename Body::Element, int kLiveRows = kFewRows ? 16 : 64>
struct FlashTiles {
  using T = typename Body::Element;
  using Softmax = OnlineSoftmax<Body>;
  static constexpr int kThreads = 128, kChunk = 16 / sizeof(Cached);
  static constexpr bool kNarrow = std::is_same_v<Cached, e4m3>;
  static_assert(!kNarrow || kIsHalf<T>);
  // Wide rows take shorter tiles, so that several blocks still share an SM.
  static constexpr int kTileKeys = kFewRows || Body::kHeadDim <= (kIsHalf<T> ? 128 : 32) ? 64 : 32;
  static constexpr int kRows = kFewRows ? 16 : 64, kWarpKeys = kFewRows ? 16 : kTileKeys;
  static constexpr int kPaddedHeadDim = ceil_div(Body::kHeadDim, 2 * kChunk) * 2 * kChunk,
                       kQuads = Body::kHeadDim / 4;
  static constexpr int kChunks = kPaddedHeadDim / kChunk, kPitch = kPaddedHeadDim + kChunk;
  static constexpr int kQueryWords = kPaddedHeadDim * sizeof(T) / 8;
  // How many of a thread's two rows may be live.
  static constexpr int kHalves = kLiveRows > 8 ? 2 : 1;

  // The padding spreads a column over the banks.
  using Tile = Cached[kTileKeys][kPitch];
  struct Stage {
    Tile k, v;
  };
  // A row's partial result, over some of the keys.
  struct alignas(8) PartialRow {
    float acc_o[Body::kHeadDim];
    float row_max, row_sum;
  };
  struct Merged {
    Vec<float, 4> acc_o = 0.0f;
    float row_max = -INFINITY, row_sum = 0;
  };
  // The items that each block of the cluster sends to this one, then their `row_max` and `row_sum`.
  struct Inbox {
    static constexpr int kItems = kMostSplits * ceil_div(kLiveRows * kQuads, kMostSplits);
    alignas(16) float acc_o[kItems][4];
    float statistics[kItems][4];
    sm90::Mbarrier arrived;
  };
  static constexpr size_t kInboxAt = max_of(kStages * sizeof(Stage), 64 * sizeof(PartialRow));
  static constexpr size_t kSharedBytes = kInboxAt + kClustered * sizeof(Inbox);

  // A thread holds this row of the block, and the one 8 after it.
  STITCH_DEVICE static int own_row() { return (kFewRows ? 0 : threadIdx.x / 32 * 16) + threadIdx.x % 32 / 4; }
  // The first of a tile's keys that this warp takes.
  STITCH_DEVICE static int warp_key() { return kFewRows ? threadIdx.x / 32 * 16 : 0; }

  STITCH_DEVICE static void load_queries(uint32_t (&q)[kQueryWords], const T* const (&rows)[2]) {
#pragma unroll
    for (int word = 0; word < kQueryWords; ++word) {
      const int own = threadIdx.x % 4, chunk = word / 2;
      const int at = kNarrow ? chunk / 2 * 8 + 2 * own + chunk % 2 : 4 * chunk + own;
      const auto* from = reinterpret_cast<const uint32_t*>(rows[word % 2]);
      const uint32_t loaded = word % 2 < kHalves && chunk * 16 < Body::kHeadDim * sizeof(T) ? from[at] : 0;
      q[word] = kIsEmulated<Body> ? loaded : operand<T>(loaded);
    }
  }

  // Starts to copy a tile. `k(i)` and `v(i)` give the rows of its key `i`. One that does not pass
  // `exists` becomes zeros. In a `kWhole` tile it has an address all the same, which saves choosing another.
  template <bool kWhole = false, class Exists, class Keys, class Values>
  STITCH_DEVICE static void copy_tile(Stage& stage, Exists exists, Keys k, Values v) {
#pragma unroll
    for (int iteration = 0; iteration < ceil_div(kTileKeys * kChunks, kThreads); ++iteration) {
      // Apart, so that the compiler sees constant offsets.
      const int before = iteration * kThreads, item = before % kChunks + threadIdx.x;
      const int row = before / kChunks + item / kChunks, col = item % kChunks * kChunk;
      if (kTileKeys * kChunks % kThreads != 0 && row >= kTileKeys) break;
      const bool valid = exists(row) && col < Body::kHeadDim;
      const int key = kWhole || valid ? row : 0, from = col < Body::kHeadDim ? col : 0;
      cp_async(&stage.k[row][col], k(key) + from, valid);
      cp_async(&stage.v[row][col], v(key) + from, valid);
    }
  }

  // Safe before the previous kernel has written the newest keys, since L2 is where its writes go.
  template <class Keys, class Values>
  STITCH_DEVICE static void prefetch(int count, Keys k, Values v) {
    constexpr int kLine = 8 * kChunk, kLines = ceil_div(Body::kHeadDim, kLine);
    for (int item = threadIdx.x; item < count * kLines; item += kThreads) {
      prefetch_to_l2(k(item / kLines) + item % kLines * kLine);
      prefetch_to_l2(v(item / kLines) + item % kLines * kLine);
    }
  }

  STITCH_DEVICE static void multiply_qk(float (&scores)[kWarpKeys / 2], const uint32_t* q,
                                        const Cached (*k)[kPitch])
    requires(!kIsEmulated<Body>)
  {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int chunk = 0; chunk < kChunks; chunk += 2) {
#pragma unroll
      for (int key = 0; key < kWarpKeys; key += 16) {
        uint32_t b[4];
        ldmatrix_x4<false>(b, &k[key + lane / 16 * 8 + lane % 8][(chunk + lane / 8 % 2) * kChunk]);
        if constexpr (kNarrow) {
#pragma unroll
          for (int i = 0; i < 4; ++i)
            mma<T>(scores + key / 2 + i / 2 * 4, q + 4 * (chunk + i % 2), widened(b[i]), widened(b[i] >> 16));
        } else {
          mma<T>(scores + key / 2, q + 2 * chunk, operand<T>(b[0]), operand<T>(b[1]));
          mma<T>(scores + key / 2 + 4, q + 2 * chunk, operand<T>(b[2]), operand<T>(b[3]));
        }
      }
    }
  }

  STITCH_DEVICE static void multiply_qk(float (&scores)[kWarpKeys / 2], const uint32_t* q,
                                        const Cached (*k)[kPitch])
    requires kIsEmulated<Body>
  {
    const int lane = threadIdx.x % 32;
    float cross_terms[kWarpKeys / 2] = {};
#pragma unroll
    for (int chunk = 0; chunk < kChunks; chunk += 2) {
      const auto a = per_element<4>([&](int i) { return __uint_as_float(q[2 * chunk + i]); });
#pragma unroll
      for (int key = 0; key < kWarpKeys; key += 16) {
        uint32_t b[4];
        ldmatrix_x4<false>(b, &k[key + lane / 16 * 8 + lane % 8][(chunk + lane / 8 % 2) * kChunk]);
#pragma unroll
        for (int i = 0; i < 4; i += 2)
          mma_3xtf32(scores + key / 2 + 2 * i, cross_terms + key / 2 + 2 * i, a, __uint_as_float(b[i]),
                     __uint_as_float(b[i + 1]));
      }
    }
#pragma unroll
    for (int i = 0; i < kWarpKeys / 2; ++i) scores[i] += cross_terms[i];
  }

  // O += P V. A thread holds the probabilities of two neighbouring keys, where mma expects them four apart. V
  // is read in the same order, so the sum is the same.
  STITCH_DEVICE static void multiply_pv(float (&acc_o)[kPaddedHeadDim / 2],
                                        const float (&probs)[kWarpKeys / 2], const T (*v)[kPitch])
    requires(!kIsHalf<T> && !kIsEmulated<Body>)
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

  // The tensor cores truncate as they add, so each tile's sums are promoted.
  STITCH_DEVICE static void multiply_pv(float (&acc_o)[kPaddedHeadDim / 2],
                                        const float (&probs)[kWarpKeys / 2], const T (*v)[kPitch])
    requires kIsEmulated<Body>
  {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int col = 0; col < kPaddedHeadDim; col += 8) {
      float sums[4] = {}, cross_terms[4] = {};
#pragma unroll
      for (int key = 0; key < kWarpKeys; key += 8) {
        const auto a = per_element<4>([&](int i) { return probs[key / 2 + i % 2 * 2 + i / 2]; });
        const T* first = &v[key + lane % 4 * 2][col + lane / 4];
        mma_3xtf32(sums, cross_terms, a, first[0], first[kPitch]);
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) acc_o[col / 2 + i] += sums[i] + cross_terms[i];
    }
  }

  STITCH_DEVICE static void multiply_pv(float (&acc_o)[kPaddedHeadDim / 2],
                                        const float (&probs)[kWarpKeys / 2], const Cached (*v)[kPitch])
    requires kIsHalf<T>
  {
    const int lane = threadIdx.x % 32;
    uint32_t a[kWarpKeys / 4];
    pack_fragment<T>(a, probs);
#pragma unroll
    for (int key = 0; key < kWarpKeys; key += 16) {
#pragma unroll
      for (int col = 0; col < kPaddedHeadDim; col += 2 * kChunk) {
        uint32_t b[4];
        ldmatrix_x4<true>(b, &v[key + lane % 16][col + lane / 16 * kChunk]);
        if constexpr (kNarrow) {
          // A word has two columns of two keys. One mma takes the even columns of 16, and one the odd.
#pragma unroll
          for (int i = 0; i < 4; ++i) {
            const uint32_t* words = b + i / 2 * 2;
            const int bytes = i % 2 ? 0x31 : 0x20;
            mma<T>(acc_o + col / 2 + 4 * i, a + key / 4, widened(__byte_perm(words[0], 0, bytes)),
                   widened(__byte_perm(words[1], 0, bytes)));
          }
        } else {
          mma<T>(acc_o + col / 2, a + key / 4, b[0], b[1]);
          mma<T>(acc_o + col / 2 + 4, a + key / 4, b[2], b[3]);
        }
      }
    }
  }

  STITCH_DEVICE static Merged merge(const PartialRow* first, int count, int64_t stride, int col) {
    Merged merged;
#pragma unroll
    for (int part = 0; part < count; ++part)
      merged.row_max = fmaxf(merged.row_max, first[part * stride].row_max);
#pragma unroll
    for (int part = 0; part < count; ++part) {
      const PartialRow& other = first[part * stride];
      const float rescale = Softmax::rescale_factor(other.row_max, merged.row_max);
      merged.row_sum += other.row_sum * rescale;
      merged.acc_o = merged.acc_o + load<4, 2>(other.acc_o + col) * rescale;
    }
    return merged;
  }

  // In each of its rows, a thread has a pair of neighbouring results for every eight columns.
  STITCH_DEVICE static int pair_column(int j) {
    const int pair = threadIdx.x % 4;
    return kNarrow ? j / 2 * 16 + 4 * pair + j % 2 * 2 : 8 * j + 2 * pair;
  }
  STITCH_DEVICE static Vec<float, 2> pair_of(const float (&acc_o)[kPaddedHeadDim / 2], int j, int half) {
    const int first = (kNarrow ? j / 2 * 8 + j % 2 : 4 * j) + 2 * half;
    return per_element<2>([&](int i) { return acc_o[first + i * (kNarrow ? 4 : 1)]; });
  }

  // Puts each warp's results in shared memory, in place of the stages, for `merge_warps`.
  STITCH_DEVICE static void stage_results(Stage* stages, Softmax& softmax,
                                          const float (&acc_o)[kPaddedHeadDim / 2]) {
    cp_async_wait<0>();
    __syncthreads();
    softmax.finish();
#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
      PartialRow& own =
          reinterpret_cast<PartialRow*>(stages)[threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4 + 8 * half];
      own.row_max = softmax.row_max[half];
      own.row_sum = softmax.row_sum[half];
#pragma unroll
      for (int j = 0; j < Body::kHeadDim / 8; ++j)
        store<2>(own.acc_o + pair_column(j), pair_of(acc_o, j, half));
    }
    __syncthreads();
  }

  STITCH_DEVICE static Merged merge_warps(const Stage* stages, unsigned item) {
    const auto* staged = reinterpret_cast<const PartialRow*>(stages);
    return merge(staged + item / kQuads, 64 / kRows, kRows, item % kQuads * 4);
  }

  // For a second kernel to `merge`.
  STITCH_DEVICE static void store_part(PartialRow& part, int col, const Merged& merged) {
    store<4, 2>(part.acc_o + col, merged.acc_o);
    if (col == 0) {
      part.row_max = merged.row_max;
      part.row_sum = merged.row_sum;
    }
  }

  // Every block of a cluster calls this at its start.
  STITCH_DEVICE static void open_inbox(Stage* stages) {
    if (threadIdx.x == 0) {
      inbox_behind(stages).arrived.init(1);
      asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
    }
    __syncwarp();
    sm90::cluster_arrive_relaxed();
  }

  // Merges the staged results of a cluster's first `splits` blocks through DSMEM. Item `i` goes to block
  // `i % splits`, which calls `write(i, merged)`.
  template <class Write>
  STITCH_DEVICE static void merge_cluster(Stage* stages, int items, int split, int splits, Write write) {
    Inbox& inbox = inbox_behind(stages);
    const int pitch = Inbox::kItems / splits;
    if (threadIdx.x == 0) inbox.arrived.arrive_expect_tx(ceil_div(items - split, splits) * splits * 32);
    sm90::cluster_wait();
    for (unsigned item = threadIdx.x; item < items; item += kThreads) {
      const Merged merged = merge_warps(stages, item);
      const auto acc_o = per_element<4>([&](int i) { return __float_as_uint(merged.acc_o[i]); });
      const uint32_t statistics[4] = {__float_as_uint(merged.row_max), __float_as_uint(merged.row_sum)};
      const int place = split * pitch + item / splits;
      sm90::st_async(inbox.acc_o[place], acc_o.elements, inbox.arrived, item % splits);
      sm90::st_async(inbox.statistics[place], statistics, inbox.arrived, item % splits);
    }
    inbox.arrived.wait(0);
    for (int own = threadIdx.x, item; (item = own * splits + split) < items; own += kThreads) {
      Merged merged;
#pragma unroll
      for (int other = 0; other < kMostSplits; ++other)
        if (other < splits) merged.row_max = fmaxf(merged.row_max, inbox.statistics[other * pitch + own][0]);
#pragma unroll
      for (int other = 0; other < kMostSplits; ++other) {
        if (other >= splits) continue;
        const float* statistics = inbox.statistics[other * pitch + own];
        const float rescale = Softmax::rescale_factor(statistics[0], merged.row_max);
        merged.row_sum += statistics[1] * rescale;
        merged.acc_o = merged.acc_o + load<4>(inbox.acc_o[other * pitch + own]) * rescale;
      }
      write(item, merged);
    }
  }

 private:
  // Two E4M3 as two T, which is exact.
  STITCH_DEVICE static uint32_t widened(uint16_t pair) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 890
    uint32_t word;
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(word) : "h"(pair));
    if constexpr (std::is_same_v<T, fp16>) return word;
    return pack_pair<T>(widen(__ushort_as_half(word)), widen(__ushort_as_half(word >> 16)));
#else
    return pack_pair<T>(e4m3{uint8_t(pair)}.decode(), e4m3{uint8_t(pair >> 8)}.decode());
#endif
  }

  STITCH_DEVICE static Inbox& inbox_behind(Stage* stages) {
    return *reinterpret_cast<Inbox*>(reinterpret_cast<char*>(stages) + kInboxAt);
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

}  // namespace stitch
