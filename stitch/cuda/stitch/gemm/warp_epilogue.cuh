// An epilogue in which a warp's lanes work together.
//
// They may reduce across neighbouring chunks of a row. And what depends on the row alone, such as a norm's
// factor, is computed by one lane for all of the row's chunks: that is the body's `row_values`.
//
// So every lane must compute, even one that is out of range, and a section has three parts. The first loads.
// It returns the second, which takes the row of the GEMM's output and its `RowValues`, and computes. That
// returns the third, which stores. The body's `kMostRows` says how many of those fit in the registers.
#pragma once

#include <stitch/common/reduce.cuh>
#include <stitch/gemm/epilogue_prefetch.cuh>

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

// A warp's share of a tile that is `kChunks` wide.
//
// A period is the fewest rows whose chunks fill whole warps, and a phase is 32 of its chunks. With 24 chunks,
// a period has 4 rows and 3 phases. A lane that goes from period to period keeps its columns, so it loads a
// bias only once for several rows. A warp has a band of rows, and either one phase or all of them.
template <int kChunks>
struct WarpShare {
  static constexpr int kCommon = min_of(kChunks & -kChunks, 32);
  static constexpr int kPeriod = 32 / kCommon, kPhases = kChunks / kCommon;

  int first_row, end_row, first_phase, phase_stride;

  STITCH_DEVICE WarpShare(int rows, int thread, int threads) {
    // The shuffle tells the compiler that the lanes stay together.
    const int warp = __shfl_sync(0xffffffffu, thread / 32, 0), warps = threads / 32;
    phase_stride = warps % kPhases == 0 && warps > kPhases ? kPhases : 1;
    first_phase = warp % phase_stride;
    const int band = ceil_div(max_of(rows, 0), warps / phase_stride * kPeriod) * kPeriod;
    first_row = warp / phase_stride * band;
    end_row = min_of(first_row + band, rows);
  }
};

// Runs a section, whose chunks are those from `first` to `end`, on a tile whose own start at `tile_first`.
template <int kInFlight, class Body, class Tile, class Index, class Section, class... Values>
STITCH_DEVICE void along_rows_in_warps(const Body& body, const Tile& tile, Index tile_first, Index first,
                                       Index end, Section section, int thread, int threads) {
  constexpr int kChunks = kChunksIn<Body, Tile>, kPeriod = WarpShare<kChunks>::kPeriod;
  constexpr int kMost = min_of(min_of(kInFlight, Body::kMostRows), 32 / kPeriod);
  const WarpShare<kChunks> share(tile.rows, thread, threads);
  const unsigned lane = thread % 32;
  // The sections' loads would otherwise wait for those of the row values.
  if constexpr (kVectorWidth<typename Body::RowValues> > 0) prefetch_columns(body, tile.col, Tile::kCols);
#pragma unroll 1
  for (int top = share.first_row; top < share.end_row; top += 32) {
    const int bottom = min_of(top + 32, share.end_row);
    // Each lane computes the values of one of these rows.
    const auto values =
        body.row_values(assume_nonnegative<Index>(tile.nearest_row(min_of(top + int(lane), bottom - 1))));
    const unsigned phases = min_of(WarpShare<kChunks>::kPhases, ceil_div((bottom - top) * kChunks, 32));
#pragma unroll 1
    for (unsigned phase = share.first_phase; phase < phases; phase += share.phase_stride) {
      const Index own = tile_first + Index((phase * 32 + lane) % kChunks);
      const Index chunk = assume_nonnegative<Index>(min_of(max_of(own, first), end - 1));
      const auto finish = [&]<int... kStep>(int from, std::integer_sequence<int, kStep...>) {
        const int row = from + (phase * 32 + lane) / kChunks;
        const int rows[] = {min_of(row + kStep * kPeriod, bottom - 1)...};
        const decltype(section(chunk, chunk)) loaded[] = {
            section(assume_nonnegative<Index>(tile.nearest_row(rows[kStep])), chunk)...};
        const decltype(loaded[0](tile.output_row(0), values)) computed[] = {
            loaded[kStep](tile.output_row(rows[kStep]), of_lane(values, rows[kStep] - top))...};
        ((own == chunk && row + kStep * kPeriod < bottom ? computed[kStep]() : void()), ...);
      };
#pragma unroll 1
      for (int row = top; row < bottom; row += kMost * kPeriod) {
        if (kMost == 1 || bottom - row > kMost / 2 * kPeriod)
          finish(row, std::make_integer_sequence<int, kMost>());
        else
          finish(row, std::make_integer_sequence<int, max_of(kMost / 2, 1)>());
      }
    }
  }
}

}  // namespace stitch
