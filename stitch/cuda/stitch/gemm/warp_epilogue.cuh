// An epilogue in which a warp's lanes work together.
//
// They may reduce across neighbouring chunks of a row. And what depends on the row alone, such as a norm's
// factor, is computed by one lane for all of the row's chunks: that is the body's `row_values`.
//
// So every lane must compute, even one that is out of range, and a section has three parts. The first loads.
// It returns the second, which takes the row of the GEMM's output and its `RowValues`, and computes. That
// returns the third, which stores. The body's `kMostInFlight` says how many chunks fit in the registers at
// once.
#pragma once

#include <stitch/common/reduce.cuh>

#include <utility>

namespace stitch {

template <class Body>
concept WorksInWarps = requires { typename Body::RowValues; };

template <class Body, class Tile>
constexpr int kChunksIn = Tile::kCols / (Body::kVector * Body::kRatio);

// The `RowValues` of a body that has none.
struct NoRowValues {};

STITCH_DEVICE NoRowValues of_lane(NoRowValues, int) { return {}; }

template <int N>
STITCH_DEVICE Vec<float, N> of_lane(const Vec<float, N>& values, int lane) {
  return per_element<N>([&](int element) { return __shfl_sync(0xffffffffu, values[element], lane); });
}

// A reduction over `kLanes` neighbouring chunks of a row, of which each lane has one. All get the result.
template <class Combiner, int kLanes, int N>
STITCH_DEVICE auto total_of_lanes(const Vec<typename Combiner::Value, N>& terms) {
  auto total = terms[0];
#pragma unroll
  for (int element = 1; element < N; ++element) total = Combiner::combine(total, terms[element]);
#pragma unroll
  for (int distance = 1; distance < kLanes; distance *= 2)
    total = Combiner::combine(total, shuffle_xor(total, distance));
  return total;
}

// Runs a section, whose chunks are those from `first` to `end`, on a tile whose own start at `tile_first`.
//
// An item is a chunk of one of the tile's rows, counted row by row. Each warp has a range of them, and takes
// that in batches that lie within 32 rows, so that a lane can hold the values of each.
template <int kInFlight, class Body, class Tile, class Index, class Section>
STITCH_DEVICE void along_rows_in_warps(const Body& body, const Tile& tile, Index tile_first, Index first,
                                       Index end, Section section, int thread, int threads) {
  constexpr unsigned kChunks = kChunksIn<Body, Tile>;
  constexpr int kWithinReach = (31 * kChunks + 1) / 32;
  constexpr int kAtOnce = min_of(min_of(kInFlight, Body::kMostInFlight), kWithinReach);
  constexpr int kRound = 32 * kAtOnce, kBatch = kWithinReach / kAtOnce * kRound;
  // The shuffle tells the compiler that the lanes stay together.
  const unsigned warp = __shfl_sync(0xffffffffu, thread / 32, 0), lane = thread % 32;
  const unsigned items = max_of(tile.rows, 0) * kChunks, each = ceil_div(items, threads) * 32;
  const unsigned warp_end = min_of((warp + 1) * each, items);
#pragma unroll 1
  for (unsigned batch = warp * each; batch < warp_end; batch += kBatch) {
    const unsigned batch_end = min_of(batch + kBatch, warp_end);
    const int top = batch / kChunks, last = (batch_end - 1) / kChunks;
    const auto row_in_gemm = [&](int row) { return assume_nonnegative<Index>(tile.nearest_row(row)); };
    typename Body::RowValues values;
    const auto round = [&]<int... kStep>(unsigned from, auto after_loads,
                                         std::integer_sequence<int, kStep...>) {
      // Where a row's chunks divide a warp, a lane keeps its columns, and so loads a bias only once.
      const Index own[] = {tile_first + Index((32 % kChunks ? from + 32 * kStep + lane : lane) % kChunks)...};
      const Index chunks[] = {assume_nonnegative<Index>(min_of(max_of(own[kStep], first), end - 1))...};
      const int rows[] = {min_of(int((from + 32 * kStep + lane) / kChunks), last)...};
      const decltype(section(first, first)) loaded[] = {section(row_in_gemm(rows[kStep]), chunks[kStep])...};
      after_loads();
      const decltype(loaded[0](tile.output_row(0), values)) computed[] = {
          loaded[kStep](tile.output_row(rows[kStep]), of_lane(values, rows[kStep] - top))...};
      ((own[kStep] == chunks[kStep] && from + 32 * kStep + lane < batch_end ? computed[kStep]() : void()),
       ...);
    };
    constexpr auto kSteps = std::make_integer_sequence<int, kAtOnce>();
    constexpr bool kHasValues = kVectorWidth<typename Body::RowValues> > 0;
    // The rows' loads go with the first round's, since behind TMA's each takes about a microsecond.
    const auto load_values = [&] { values = body.row_values(row_in_gemm(min_of(top + int(lane), last))); };
    if constexpr (kHasValues) round(batch, load_values, kSteps);
#pragma unroll 1
    for (unsigned from = batch + kHasValues * kRound; from < batch_end; from += kRound)
      round(from, [] {}, kSteps);
  }
}

}  // namespace stitch
