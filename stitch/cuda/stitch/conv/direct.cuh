// A direct convolution for few channels, with pooling fused into its epilogue.
//
// A block stages a spatial tile of the input in shared memory, whatever its layout, multiplies it by the
// filters with mma.sync, and runs the epilogue on the tile of outputs. Each position of a result may pool a
// window of outputs, and the epilogue's rows are those positions.
//
// Dimensions are the batch, then the spatial ones. Besides what gemm/epilogue.cuh asks for, `Body` has:
//   using Pool = Convolution<1, WindowDim<...>...>;    the window of outputs under each position
//   kFilters, kGroups          a tile has one group's filters, and the window has that group's channels
//   kResultCols                the results' columns are the tile's if that is 0, and else read all filters
//   kPitch                     between the tile's rows; a section is handed the first row of its window
//   kFiltersAreWeights;  const Element* filters() const;
//   Index pooled_extent(int dim) const;            how many positions there are along `dim`
//   kInputVector;  auto input(Index chunk, Index image, Index position...) const;      that many channels
#pragma once

#include <stitch/conv/direct_mma.cuh>
#include <stitch/conv/weight_stationary.cuh>
#include <stitch/gemm/epilogue.cuh>

namespace stitch {

// The extents of a spatial tile, whose last dimension is the fastest.
template <int kDims>
struct Extents {
  int of[kDims];

  STITCH_INLINE constexpr int count(int from = 0) const {
    int total = 1;
    for (int dim = from; dim < kDims; ++dim) total *= of[dim];
    return total;
  }
  STITCH_INLINE constexpr int coordinate(unsigned position, int dim) const {
    return dim == 0 ? position / count(1) : position / count(dim + 1) % of[dim];
  }
};

// The tile that the windows of a tile of `positions` cover: its receptive field.
template <class Window, int kDims>
STITCH_INLINE constexpr Extents<kDims> receptive_field(Extents<kDims> positions) {
  for (int dim = 1; dim < kDims; ++dim)
    positions.of[dim] = (positions.of[dim] - 1) * Window::stride(dim - 1) + Window::span(dim - 1);
  return positions;
}

// One block's tile. `kTile` is its extents, in pooled positions.
template <class Body, int kTileN, int kWarps, int... kTile>
struct DirectTile {
  using Index = typename Body::Index;
  using Element = typename Body::Element;
  using Window = typename Body::Window;
  using Pool = typename Body::Pool;
  static constexpr int kDims = sizeof...(kTile), kThreads = 32 * kWarps;
  static constexpr int kFilters = Body::kGroups > 1 ? Body::kFilters / Body::kGroups : kTileN;

  STITCH_INLINE static constexpr Extents<kDims> positions() { return {kTile...}; }
  STITCH_INLINE static constexpr Extents<kDims> outputs() { return receptive_field<Pool>(positions()); }
  STITCH_INLINE static constexpr Extents<kDims> inputs() { return receptive_field<Window>(outputs()); }

  static constexpr int kRowTiles = ceil_div(outputs().count(), 16 * kWarps);
  // K counts words, each of which has one channel, or two of 16 bits.
  static constexpr int kPerWord = 4 / sizeof(Element), kWords = ceil_div(Window::kChannels, kPerWord);
  static constexpr int kK = Window::kTaps * kWords, kKSteps = ceil_div(kK, 8);
  // A warp reads 8 pixels of 4 words at once. This far apart, the words lie in different banks.
  static constexpr int kStride = Window::Innermost::kStride;
  static constexpr int kBank = kStride % 4 == 0 ? 1 : kStride == 2 ? 17 : kWords % 4 ? 11 : 8;
  static constexpr int kPlane = (inputs().count() - kBank + 31) / 32 * 32 + kBank;

  struct Staged {
    using Operand = Element;
    static constexpr int kK = DirectTile::kK;

    // A thread's B fragments for a k-step of 16 filters, and its two taps, are one load each.
    alignas(16) uint32_t filters[kKSteps][kTileN / 16][32][4];
    alignas(16) Element output[outputs().count()][Body::kPitch];
    alignas(8) int taps[kKSteps][4][2];
    uint32_t image[kWords * kPlane];

    template <class Self>
    STITCH_DEVICE static auto& filter_in(Self& staged, int filter, int k) {
      return staged.filters[k / 8][filter / 16][filter % 8 * 4 + k % 4][filter / 8 % 2 * 2 + k / 4 % 2];
    }
    template <class Self>
    STITCH_DEVICE static auto& tap_in(Self& staged, int k) {
      return staged.taps[k / 8][k % 4][k / 4 % 2];
    }
  };

  // As `OutputTile`, for the epilogue.
  static constexpr int kCols = Body::kResultCols ? Body::kResultCols : kFilters, rows = positions().count();
  const Body& body;
  Staged& staged;
  Index col, corner[kDims];

  STITCH_DEVICE bool has(int row) const {
    bool inside = row < rows;
#pragma unroll
    for (int dim = 0; dim < kDims; ++dim)
      inside &= corner[dim] + positions().coordinate(row, dim) < body.pooled_extent(dim);
    return inside;
  }

  STITCH_DEVICE Index nearest_row(int row) const {
    Index flat = 0;
#pragma unroll
    for (int dim = 0; dim < kDims; ++dim)
      flat = flat * body.pooled_extent(dim) +
             min_of(corner[dim] + positions().coordinate(row, dim), body.pooled_extent(dim) - 1);
    return flat;
  }

  STITCH_DEVICE const Element* output_row(int row) const {
    return staged.output[window_start<Pool>(positions(), outputs(), row)] - col;
  }

  STITCH_INLINE static Index count(const Body& body) {
    Index tiles = 1;
#pragma unroll
    for (int dim = 0; dim < kDims; ++dim) tiles *= ceil_div(body.pooled_extent(dim), positions().of[dim]);
    return tiles;
  }

  STITCH_DEVICE void move_to(Index tile) {
#pragma unroll
    for (int dim = kDims - 1; dim >= 0; --dim) {
      const Index across = ceil_div(body.pooled_extent(dim), positions().of[dim]);
      corner[dim] = assume_nonnegative<Index>(tile) % across * positions().of[dim];
      tile = assume_nonnegative<Index>(tile) / across;
    }
  }

  STITCH_DEVICE void stage_filters() const {
    constexpr unsigned kItems = kTileN * 8 * kKSteps;
    // In a model the filters come from DRAM, so many loads are in flight.
#pragma unroll 16
    for (unsigned first = 0; first < kItems; first += kThreads) {
      const unsigned item = min_of(first + threadIdx.x, kItems - 1);
      const int filter = item / (8 * kKSteps), k = item % (8 * kKSteps);
      const bool exists = k < kK && filter < kFilters && col + filter < Body::kFilters;
      const Index tap = exists ? (col + filter) * Window::kTaps + k / kWords : 0;
      const uint32_t word = word_of(
          k % kWords, [&](int channel) { return load(body.filters() + tap * Window::kChannels + channel); });
      if (item == first + threadIdx.x) Staged::filter_in(staged, filter, k) = exists ? word : 0;
    }
    for (int k = threadIdx.x; k < 8 * kKSteps; k += kThreads) {
      const auto tap_offset = Window::tap_offset(k / kWords);
      int offset = k % kWords * kPlane;
#pragma unroll
      for (int dim = 1; dim < kDims; ++dim) offset += tap_offset.at[dim - 1] * inputs().count(dim + 1);
      Staged::tap_in(staged, k) = offset;
    }
  }

  STITCH_DEVICE void stage_image() const {
    constexpr int kVectorWidth = Body::kInputVector, kChunks = Window::kChannels / kVectorWidth;
    // All of a round's loads are issued before its first store.
    constexpr int kIterations =
        min_of(ceil_div(inputs().count(), kThreads), max_of(1, 32 / Window::kChannels));
    const auto window = body.window();
#pragma unroll 1
    for (int first = threadIdx.x; first < inputs().count(); first += kIterations * kThreads) {
      Vec<float, kVectorWidth> held[kIterations][kChunks];
#pragma unroll
      for (int iteration = 0; iteration < kIterations; ++iteration) {
        Index at[kDims];
        bool inside = first + iteration * kThreads < inputs().count();
#pragma unroll
        for (int dim = 0; dim < kDims; ++dim) {
          const Index start =
              dim == 0 ? corner[0] : Window::start(dim - 1, Pool::start(dim - 1, corner[dim]));
          at[dim] = start + inputs().coordinate(first + iteration * kThreads, dim);
          inside &=
              at[dim] >= 0 && at[dim] < (dim == 0 ? body.pooled_extent(0) : Index(window.input[dim - 1]));
        }
#pragma unroll
        for (int chunk = 0; chunk < kChunks; ++chunk)
          held[iteration][chunk] = inside ? input(chunk, at, std::make_integer_sequence<int, kDims>()) : 0.0f;
      }
#pragma unroll
      for (int iteration = 0; iteration < kIterations; ++iteration) {
        if (first + iteration * kThreads >= inputs().count()) break;
#pragma unroll
        for (int word = 0; word < kWords; ++word)
          staged.image[word * kPlane + first + iteration * kThreads] = word_of(word, [&](int channel) {
            return held[iteration][channel / kVectorWidth][channel % kVectorWidth];
          });
      }
    }
  }

  STITCH_DEVICE void multiply() const {
    const int lane = threadIdx.x % 32, first_row = threadIdx.x / 32 * 16 * kRowTiles + lane / 4;
    if (first_row - lane / 4 >= outputs().count()) return;
    int window_starts[2 * kRowTiles];
#pragma unroll
    for (int i = 0; i < 2 * kRowTiles; ++i)
      window_starts[i] =
          window_start<Window>(outputs(), inputs(), min_of(first_row + 8 * i, outputs().count() - 1));
    float acc[kRowTiles][kTileN / 2] = {};
    multiply_im2col<kRowTiles, kTileN>(acc, window_starts, staged);
#pragma unroll
    for (int i = 0; i < 2 * kRowTiles; ++i) {
      if (first_row + 8 * i >= outputs().count()) break;
#pragma unroll
      for (int j = 0; j < kTileN / 8; ++j) {
        const float* pair = acc[i / 2] + 4 * j + i % 2 * 2;
        store<2>(&staged.output[first_row + 8 * i][8 * j + lane % 4 * 2],
                 per_element<2>([&](int e) { return pair[e]; }));
      }
    }
  }

 private:
  // One word of a pixel's or a tap's channels. The last has a zero after an odd number of them.
  template <class ValueOf>
  STITCH_DEVICE static uint32_t word_of(int word, ValueOf value_of) {
    if constexpr (kPerWord == 1) {
      return tf32_operand(value_of(word));
    } else {
      const float second = value_of(min_of(2 * word + 1, Window::kChannels - 1));
      return pack_pair<Element>(value_of(2 * word), 2 * word + 1 < Window::kChannels ? second : 0.0f);
    }
  }

  // Where, in the tile `below`, the window of a position in the tile `above` starts.
  template <class Sliding>
  STITCH_DEVICE static int window_start(Extents<kDims> above, Extents<kDims> below, int position) {
    int offset = above.coordinate(position, 0) * below.count(1);
#pragma unroll
    for (int dim = 1; dim < kDims; ++dim)
      offset += above.coordinate(position, dim) * Sliding::stride(dim - 1) * below.count(dim + 1);
    return offset;
  }

  template <int... kDim>
  STITCH_DEVICE Vec<float, Body::kInputVector> input(int chunk, const Index* at,
                                                     std::integer_sequence<int, kDim...>) const {
    const Index first = Body::kGroups > 1 ? col / kFilters * (Window::kChannels / Body::kInputVector) : 0;
    return body.input(first + chunk, assume_nonnegative<Index>(at[kDim])...);
  }
};

// `kSizes` are those of a `DirectTile`.
template <class StepBody, int... kSizes>
struct DirectKernel {
  using Body = StepBody;
  using Index = typename Body::Index;
  using Tile = DirectTile<Body, kSizes...>;
  static constexpr int kThreads = Tile::kThreads, kMinBlocks = 512 / kThreads;
  static constexpr int kAcross = ceil_div(Body::kFilters, Tile::kFilters);
  static constexpr size_t kSharedBytes = sizeof(typename Tile::Staged);

  STITCH_INLINE static Index tiles(const Body& body) { return Tile::count(body); }

  STITCH_DEVICE static void run(const Body& body, char* shared, TileTurns turns) {
    Tile tile{
        body, *reinterpret_cast<typename Tile::Staged*>(shared), Index(turns.range) * Tile::kFilters, {}};
    pdl_launch_dependents();
    if constexpr (!Body::kFiltersAreWeights) pdl_wait();
    tile.stage_filters();
    pdl_wait();
    for (Index index = turns.first; index < tiles(body); index += turns.apart) {
      tile.move_to(index);
      tile.stage_image();
      __syncthreads();
      tile.multiply();
      __syncthreads();
      run_epilogue<Body::kResultCols ? 1 : 2>(body, tile, threadIdx.x, kThreads);
    }
  }
};

template <class Body, int... kSizes>
using DirectConvolution = WeightStationaryStep<DirectKernel<Body, kSizes...>>;

}  // namespace stitch
