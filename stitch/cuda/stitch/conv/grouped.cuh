// A weight-stationary convolution for narrow groups over a channels-last image, with mma.sync.
//
// A warp keeps some filters of one group in its registers, while its block works through spatial tiles. Each
// row of an ldmatrix has its own address, so the im2col matrix is read straight from the tile's pixels.
//
// `Body` is as in conv/halo_pipeline.cuh, with filters of [filters, taps, a group's channels], and has
// kGroupFilters.
#pragma once

#include <stitch/conv/halo_pipeline.cuh>

namespace stitch {

// A block takes `kTileGroups` groups. For each `kWarpN` of their filters, `kWarpsM` warps divide the pixels.
template <class StepBody, int kHeight, int kWidth, int kTileGroups, int kWarpN, int kWarpsM>
struct GroupedBlock {
  using Body = StepBody;
  using Index = typename Body::Index;
  using Element = typename Body::Element;
  using Window = typename Body::Window;
  using Tile = HaloTile<Body, kHeight, kWidth, kTileGroups * Window::kChannels>;
  using Y = typename Tile::Y;
  using X = typename Tile::X;

  static constexpr int kSlices = Body::kGroupFilters / kWarpN, kWarpsN = kTileGroups * kSlices,
                       kCols = kWarpsN * kWarpN;
  static constexpr int kThreads = 32 * kWarpsN * kWarpsM, kPixels = kHeight * kWidth, kColTiles = kWarpN / 8;
  // K in chunks of 16 bytes, of which an MMA takes two.
  static constexpr int kTapChunks = Window::kChannels / Tile::kChunk, kKChunks = Window::kTaps * kTapChunks;
  static constexpr int kKSteps = ceil_div(kKChunks, 2), kInFlight = kKSteps * kColTiles <= 20 ? 2 : 1;
  // An odd number of chunks apart, 8 pixels lie in different banks.
  static constexpr int kPitch = (Tile::kChunks | 1) * Tile::kChunk;
  static_assert(kSlices * kWarpN == Body::kGroupFilters &&
                Body::kChannels % (kTileGroups * Window::kChannels) == 0);

  uint32_t filters[kKSteps][kColTiles][2];

  STITCH_DEVICE void load_filters(const Body& body, unsigned range) {
    const int lane = threadIdx.x % 32;
    const Index first = range * kCols + threadIdx.x / 32 % kWarpsN * kWarpN + lane / 4;
    const auto* words = reinterpret_cast<const uint32_t*>(body.filters()) + first * (4 * kKChunks) + lane % 4;
#pragma unroll
    for (int chunk = 0; chunk < 2 * kKSteps; ++chunk) {
#pragma unroll
      for (int j = 0; j < kColTiles; ++j)
        filters[chunk / 2][j][chunk % 2] =
            chunk < kKChunks ? operand<Element>(words[4 * (8 * j * kKChunks + chunk)]) : 0;
    }
  }

  template <class Output>
  STITCH_DEVICE void convolve(const Tile&, const Element* image, Output& output) const {
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    const Element* group = image + warp % kWarpsN / kSlices * Window::kChannels;
#pragma unroll 1
    for (unsigned first = warp / kWarpsN * 16; first < kPixels; first += 16 * kWarpsM) {
      const unsigned read = min_of(first + lane % 16, kPixels - 1u);
      float acc[4 * kColTiles] = {};
      multiply(acc, group + place(read / kWidth * Y::kStride, read % kWidth * X::kStride));
#pragma unroll
      for (int pair = 0; pair < 2 * kColTiles; ++pair) {
        const int pixel = first + lane / 4 + pair % 2 * 8;
        if (pixel < kPixels)
          store<2>(&output[pixel][warp % kWarpsN * kWarpN + pair / 2 * 8 + lane % 4 * 2],
                   per_element<2>([&](int e) { return acc[2 * pair + e]; }));
      }
    }
  }

 private:
  STITCH_INLINE static constexpr int place(int y, int x) { return (y * X::kInputs + x) * kPitch; }

  // How far a chunk of K lies from a window's first pixel.
  STITCH_INLINE static constexpr int reach(int chunk) {
    const int tap = chunk / kTapChunks;
    return place(tap / X::kTaps, tap % X::kTaps) + chunk % kTapChunks * Tile::kChunk;
  }

  STITCH_DEVICE void multiply(float (&acc)[4 * kColTiles], const Element* window) const {
    const int is_second = threadIdx.x % 32 / 16;
#pragma unroll
    for (int step = 0; step < kKSteps; ++step) {
      const bool has_second = 2 * step + 1 < kKChunks;
      const int to_second = has_second ? reach(2 * step + 1) - reach(2 * step) : 0;
      uint32_t a[4];
      ldmatrix_x4<false>(a, window + is_second * to_second + reach(2 * step));
      // Zeros on both sides, since an infinity times zero would be NaN.
#pragma unroll
      for (int i = 0; i < 4; ++i) a[i] = i < 2 || has_second ? operand<Element>(a[i]) : 0;
#pragma unroll
      for (int j = 0; j < kColTiles; ++j)
        mma<Element>(acc + 4 * j, a, filters[step][j][0], filters[step][j][1]);
    }
  }
};

// `kMinBlocks` share an SM. `kSizes` are those of a `GroupedBlock`.
template <class Body, int kMinBlocks, int... kSizes>
using GroupedConvolution = WeightStationaryStep<HaloPipeline<GroupedBlock<Body, kSizes...>, kMinBlocks>>;

}  // namespace stitch
