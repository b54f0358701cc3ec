// A block mask: attention's bool mask, evaluated once for all the heads and samples that share it.
//
// Each score gets a bit, stored for the thread that will hold it, and each tile a flag that says whether any
// of its scores is visible. `Body` has kMaskByBatch and kMaskByHead.
#pragma once

#include <stitch/attention/problem.cuh>

namespace stitch::sm90 {

template <class Body, int kTileQueries, int kTileKeys>
struct MaskMap {
  static constexpr int kThreads = 2 * kTileQueries, kWords = kTileKeys / 64;
  struct Bits {
    uint32_t words[kWords];
  };
  struct Span {
    int first, last;
  };

  Bits* bits;      // [tile, thread]
  uint8_t* flags;  // [batch, head, query tile, key tile]
  int batch, heads, query_tiles, key_tiles;

  template <class T>
  static MaskMap over(const Attention<T>& problem, void* workspace) {
    MaskMap map{static_cast<Bits*>(workspace),           nullptr,
                Body::kMaskByBatch ? problem.batch : 1,  Body::kMaskByHead ? problem.heads : 1,
                ceil_div(problem.queries, kTileQueries), ceil_div(problem.keys, kTileKeys)};
    map.flags = reinterpret_cast<uint8_t*>(map.bits + int64_t(map.tile_count()) * kThreads);
    return map;
  }

  STITCH_INLINE int tile_count() const { return batch * heads * query_tiles * key_tiles; }

  // The first of the tiles that these queries meet.
  STITCH_DEVICE int row_of(int sample, int head, int query_tile) const {
    const int pair = (Body::kMaskByBatch ? sample : 0) * heads + (Body::kMaskByHead ? head : 0);
    return (pair * query_tiles + query_tile) * key_tiles;
  }

  // The key tiles between which all that is visible lies, or the first alone. The whole warp calls it.
  STITCH_DEVICE Span visible_span(int row) const {
    int first = key_tiles, last = 0;
    for (int tile = threadIdx.x % 32; tile < key_tiles; tile += 32) {
      if (flags[row + tile]) first = min_of(first, tile), last = tile;
    }
    last = __reduce_max_sync(0xffffffffu, last);
    return {min_of(__reduce_min_sync(0xffffffffu, first), last), last};
  }

  STITCH_DEVICE Bits own_bits(int tile) const { return bits[int64_t(tile) * kThreads + threadIdx.x]; }

  STITCH_DEVICE static void hide(float (&scores)[kTileKeys / 2], const Bits& own) {
#pragma unroll
    for (int word = 0; word < kWords; ++word) {
      if (__all_sync(0xffffffffu, own.words[word] == ~0u)) continue;
#pragma unroll
      for (int bit = 0; bit < 32; ++bit) {
        if (!(own.words[word] & 1u << bit)) scores[32 * word + bit] = kHiddenScore<Body>;
      }
    }
  }

  // A block for each tile.
  STITCH_DEVICE void fill(const Body& body) const {
    const auto problem = body.attention();
    const int tile = blockIdx.x, pair = tile / key_tiles / query_tiles;
    const int row =
        tile / key_tiles % query_tiles * kTileQueries + threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4;
    const int own_key = tile % key_tiles * kTileKeys + threadIdx.x % 4 * 2;
    Bits own{};
    bool any = false;
#pragma unroll
    for (int i = 0; i < kTileKeys / 2; ++i) {
      const int query = min_of(row + i / 2 % 2 * 8, problem.queries - 1), key = own_key + i / 4 * 8 + i % 2;
      const bool allowed = body.mask(pair / heads, pair % heads, query, min_of(key, problem.keys - 1));
      const bool visible = allowed & (key < problem.keys) & (!Body::kCausal || key <= query);
      own.words[i / 32] |= uint32_t(visible) << i % 32;
      any |= visible;
    }
    bits[int64_t(tile) * kThreads + threadIdx.x] = own;
    any = __syncthreads_or(any);
    if (threadIdx.x == 0) flags[tile] = any;
  }
};

template <class Map, class Body>
__global__ void __launch_bounds__(Map::kThreads) mask_map_kernel(const Map map, const Body body) {
  pdl_launch_dependents_and_wait();
  map.fill(body);
}

}  // namespace stitch::sm90
