// A mask that needs no map: a band of positions, such as a causal or a sliding window, and a mask of the keys
// alone, such as padding. One warp scans the keys, and a row then sees a range of them.
//
// `Body` has kBefore and kAfter, the most by which a visible key lies before or after its query, and
// `key_mask(batch, head, key)`. Together they are its `mask`. A band goes only with a bool mask.
#pragma once

#include <stitch/attention/problem.cuh>

namespace stitch {

// Models also hide a key by adding the lowest float. That works only in a row with an ordinary key: any other
// gets the mean of its values.
constexpr float kLowestMask = -3e38f, kOrdinaryMask = -1e30f;

// Hides those of a thread's scores that lack their bit.
template <class Body, int N>
STITCH_DEVICE void hide_scores(float (&scores)[N], const uint32_t (&visible)[ceil_div(N, 32)]) {
#pragma unroll
  for (int word = 0; word < ceil_div(N, 32); ++word) {
    const int count = min_of(32, N - 32 * word);
    if (__all_sync(0xffffffffu, ~visible[word] << (32 - count) == 0)) continue;
#pragma unroll
    for (int bit = 0; bit < count; ++bit) {
      if (!(visible[word] & 1u << bit)) scores[32 * word + bit] = kHiddenScore<Body>;
    }
  }
}

template <class Body, int kTileQueries, int kTileKeys>
struct KeyMask {
  static constexpr int kBefore = Body::kBefore,
                       kAfter = Body::kCausal ? min_of(0, Body::kAfter) : Body::kAfter;
  using Own = bool;
  struct Span {
    int first, last;              // the tiles that the queries see, or one in any case
    int first_clear, last_clear;  // a run of keys whose scores the mask leaves as they are
    bool hides_others;
  };

  template <class T>
  static KeyMask over(const Attention<T>&, void*) {
    return {};
  }
  void launch(const Body&, cudaStream_t) const {}
  STITCH_DEVICE Own own(const Span&, int) const { return true; }

  // The whole warp calls it.
  STITCH_DEVICE Span visible_span(const Body& body, int sample, int head, int query_tile) const {
    return within_band(scan(body, sample, head), query_tile * kTileQueries, kTileQueries);
  }

  // The part of `span` that `count` queries see.
  STITCH_DEVICE static Span within_band(Span span, int first_query, int count) {
    span.last = max_of(span.first, min_of(span.last, (first_query + count - 1 + kAfter) / kTileKeys));
    span.first = min_of(span.last, max_of(span.first, (first_query - kBefore) / kTileKeys));
    return span;
  }

  STITCH_DEVICE static Span scan(const Body& body, int sample, int head) {
    const int keys = body.attention().keys;
    Range finite, visible, clear;
    unsigned clear_keys = 0;
    bool has_ordinary = false;
#pragma unroll 1
    for (int first = threadIdx.x % 32; first < keys; first += 32 * kInFlight) {
      const auto masks = per_element<kInFlight>([&](int i) {
        const auto mask = body.key_mask(sample, head, min_of(first + 32 * i, keys - 1));
        return Body::kMask == Mask::kBool ? (mask ? 0.0f : -INFINITY) : float(mask);
      });
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const int key = first + 32 * i;
        const float added = key < keys ? masks[i] : -INFINITY;
        if (added == 0) clear.add(key), ++clear_keys;
        if constexpr (Body::kMask == Mask::kFloat) {
          if (added != -INFINITY) finite.add(key);
          if (!(added <= kLowestMask)) visible.add(key);
          has_ordinary |= added > kOrdinaryMask;
        }
      }
    }
    clear = clear.of_warp();
    Range wanted = clear;
    if constexpr (Body::kMask == Mask::kFloat)
      wanted = __any_sync(0xffffffffu, has_ordinary) ? visible.of_warp() : finite.of_warp();
    Span span{min_of(wanted.first, wanted.last) / kTileKeys, wanted.last / kTileKeys, 0, -1, false};
    if (int(__reduce_add_sync(0xffffffffu, clear_keys)) == clear.last - clear.first + 1) {
      span.first_clear = clear.first, span.last_clear = clear.last;
      span.hides_others = wanted.first == clear.first && wanted.last == clear.last;
    }
    return span;
  }

  // Masks a thread's two rows of a tile, or says that the mask has to be evaluated.
  template <int N>
  STITCH_DEVICE static bool try_to_mask(float (&scores)[N], const Span& span, Own, const int (&queries)[2],
                                        int first_key) {
    const int last_key = first_key + 2 * N - 1;
    if (!span.hides_others && (first_key < span.first_clear || last_key > span.last_clear)) return false;
    const int low[2] = {max_of(span.first_clear, queries[0] - kBefore),
                        max_of(span.first_clear, queries[1] - kBefore)};
    const int high[2] = {min_of(span.last_clear, queries[0] + kAfter),
                         min_of(span.last_clear, queries[1] + kAfter)};
    if (__all_sync(0xffffffffu, low[1] <= first_key && last_key <= high[0])) return true;
    uint32_t visible[ceil_div(N, 32)];
#pragma unroll
    for (int word = 0; word < ceil_div(N, 32); ++word) {
      const int own_key = first_key + 64 * word + threadIdx.x % 4 * 2;
      const auto of_row = [&](int row) {
        return below(high[row] + 1 - own_key) & ~below(low[row] - own_key);
      };
      visible[word] = of_row(0) | of_row(1) << 2;
    }
    hide_scores<Body>(scores, visible);
    return true;
  }

 private:
  static constexpr int kInFlight = 8;

  // The bits of a thread's upper row whose keys lie less than `distance` after its first.
  STITCH_DEVICE static uint32_t below(int distance) {
    const int keys = min_of(max_of(distance, 0), 63);
    return ((1u << (keys / 8 * 4 + min_of(keys % 8, 2))) - 1) & 0x33333333u;
  }

  // Of keys that are added in ascending order.
  struct Range {
    int first = INT32_MAX, last = 0;

    STITCH_DEVICE void add(int key) { first = min_of(first, key), last = key; }
    STITCH_DEVICE Range of_warp() const {
      return {__reduce_min_sync(0xffffffffu, first), __reduce_max_sync(0xffffffffu, last)};
    }
  };
};

}  // namespace stitch
