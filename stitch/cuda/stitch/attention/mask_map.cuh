// A block mask: attention's mask, evaluated once for all the heads and samples that share it.
//
// Each tile of scores gets flags, by which a kernel skips the hidden tiles at either end, and leaves the mask
// out where it changes nothing. With `kStoresBits`, each score of a bool mask also gets a bit, stored for the
// thread that will hold it. `Body` has kMaskByQuery. If that is true it also has kMaskByBatch and
// kMaskByHead, and else what key_mask.cuh asks for.
#pragma once

#include <stitch/attention/key_mask.cuh>

namespace stitch {

template <class Map, class Body>
__global__ void __launch_bounds__(Map::kThreads) mask_map_kernel(const Map map, const Body body) {
  pdl_launch_dependents_and_wait();
  map.fill(body);
}

template <class Body, int kTileQueries, int kTileKeys, bool kStoresBits>
struct MaskMap {
  static constexpr bool kHasBits = kStoresBits && Body::kMask == Mask::kBool;
  static constexpr int kThreads = 2 * kTileQueries, kWords = ceil_div(kTileKeys, 64);
  enum Flags : uint8_t {
    kHasFinite = 1,   // the mask leaves a score above -∞
    kHasVisible = 2,  // and above `kLowestMask`
    kCoversRows = 4,  // every row has an ordinary key
    kChangesScores = 8,
  };
  struct Bits {
    uint32_t words[kWords];
  };
  // The key tiles between which all that some queries see lies, or the first alone.
  struct Span {
    int first, last;
    int row;  // where the queries' tiles start in the map
  };

  Bits* bits;      // [tile, thread]
  uint8_t* flags;  // [batch, head, query tile, key tile]
  int batch, heads, query_tiles, key_tiles;

  template <class T>
  static MaskMap over(const Attention<T>& problem, void* workspace) {
    MaskMap map{static_cast<Bits*>(workspace),           nullptr,
                Body::kMaskByBatch ? problem.batch : 1,  Body::kMaskByHead ? problem.heads : 1,
                ceil_div(problem.queries, kTileQueries), ceil_div(problem.keys, kTileKeys)};
    map.flags = reinterpret_cast<uint8_t*>(map.bits + int64_t(map.tile_count()) * kThreads * kHasBits);
    return map;
  }

  STITCH_INLINE int tile_count() const { return batch * heads * query_tiles * key_tiles; }

  // The whole warp calls it.
  STITCH_DEVICE Span visible_span(const Body&, int sample, int head, int query_tile) const {
    const int pair = (Body::kMaskByBatch ? sample : 0) * heads + (Body::kMaskByHead ? head : 0);
    const int row = (pair * query_tiles + query_tile) * key_tiles;
    int wanted = kHasFinite;
    if constexpr (Body::kMask == Mask::kFloat) {
      bool covers = false;
      for (int tile = threadIdx.x % 32; tile < key_tiles; tile += 32)
        covers |= flags[row + tile] & kCoversRows;
      if (__any_sync(0xffffffffu, covers)) wanted = kHasVisible;
    }
    int first = key_tiles, last = 0;
    for (int tile = threadIdx.x % 32; tile < key_tiles; tile += 32) {
      if (flags[row + tile] & wanted) first = min_of(first, tile), last = tile;
    }
    last = __reduce_max_sync(0xffffffffu, last);
    return {min_of(__reduce_min_sync(0xffffffffu, first), last), last, row};
  }

  // What a thread needs to mask a tile: its bits, or else whether there is anything to do.
  using Own = std::conditional_t<kHasBits, Bits, bool>;

  STITCH_DEVICE Own own(const Span& span, int key_tile) const {
    const int tile = span.row + key_tile;
    if constexpr (kHasBits)
      return bits[int64_t(tile) * kThreads + threadIdx.x];
    else
      return flags[tile] & kChangesScores;
  }

  // Masks a thread's part of a tile, or says that the mask has to be evaluated.
  template <int N>
  STITCH_DEVICE static bool try_to_mask(float (&scores)[N], const Span&, const Own& own, const int (&)[2],
                                        int) {
    if constexpr (kHasBits) {
      hide_scores<Body>(scores, own.words);
      return true;
    } else {
      return !own;
    }
  }

  void launch(const Body& body, cudaStream_t stream) const {
    const unsigned tiles = body.attention().is_empty() ? 0 : tile_count();
    launch_pdl(mask_map_kernel<MaskMap, Body>, {tiles, kThreads}, stream, *this, body);
  }

  // A block for each tile.
  STITCH_DEVICE void fill(const Body& body) const {
    const auto problem = body.attention();
    const int tile = blockIdx.x, pair = tile / key_tiles / query_tiles;
    const int row =
        tile / key_tiles % query_tiles * kTileQueries + threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4;
    const int own_key = tile % key_tiles * kTileKeys + threadIdx.x % 4 * 2;
    Bits own{};
    bool has_finite = false, has_visible = false, changes_scores = false;
    int covered_rows = 0;
#pragma unroll
    for (int i = 0; i < kTileKeys / 2; ++i) {
      const int query = min_of(row + i / 2 % 2 * 8, problem.queries - 1), key = own_key + i / 4 * 8 + i % 2;
      const auto mask = body.mask(pair / heads, pair % heads, query, min_of(key, problem.keys - 1));
      const bool in_range = (key < problem.keys) & (!Body::kCausal || key <= query);
      if constexpr (Body::kMask == Mask::kBool) {
        own.words[i / 32] |= uint32_t(mask & in_range) << i % 32;
        has_finite |= mask & in_range;
        changes_scores |= !(mask & in_range);
      } else {
        const float added = in_range ? mask : -INFINITY;
        has_finite |= added != -INFINITY;
        has_visible |= !(added <= kLowestMask);
        changes_scores |= added != 0;
        covered_rows |= (added > kOrdinaryMask) << i / 2 % 2;
      }
    }
    int found = __syncthreads_or(has_finite) ? kHasFinite : 0;
    if constexpr (kHasBits)
      bits[int64_t(tile) * kThreads + threadIdx.x] = own;
    else if (__syncthreads_or(changes_scores))
      found |= kChangesScores;
    if constexpr (Body::kMask == Mask::kFloat) {
      covered_rows |= shuffle_xor(covered_rows, 1);
      covered_rows |= shuffle_xor(covered_rows, 2);
      if (__syncthreads_or(has_visible)) found |= kHasVisible;
      if (!__syncthreads_or(covered_rows != 3)) found |= kCoversRows;
    }
    if (threadIdx.x == 0) flags[tile] = found;
  }
};

// What a kernel has where it evaluates the mask for every score.
struct NoMaskMap {
  using Own = bool;
  struct Span {
    int first, last;
  };

  template <int N>
  STITCH_DEVICE static bool try_to_mask(float (&)[N], const Span&, Own, const int (&)[2], int) {
    return false;
  }
};

template <class Body, int kTileQueries, int kTileKeys, bool kMapsMask, bool kStoresBits>
auto choose_mask_map() {
  if constexpr (!kMapsMask)
    return NoMaskMap{};
  else if constexpr (Body::kMaskByQuery)
    return MaskMap<Body, kTileQueries, kTileKeys, kStoresBits>{};
  else
    return KeyMask<Body, kTileQueries, kTileKeys>{};
}

template <class Body, int kTileQueries, int kTileKeys, bool kMapsMask, bool kStoresBits>
using MaskMapOf = decltype(choose_mask_map<Body, kTileQueries, kTileKeys, kMapsMask, kStoresBits>());

}  // namespace stitch
