// A weight-stationary convolution for narrow groups over a channels-last image, with mma.sync.
//
// A warp keeps some filters of one group in its registers, while its block works through spatial tiles. Each
// row of an ldmatrix has its own address, so the im2col matrix is read straight from the tile's pixels.
//
// `Body` is as in conv/halo.cuh, with filters of [filters, taps, a group's channels], and has:
//   kGroupFilters, kFiltersAreWeights
#pragma once

#include <stitch/conv/halo.cuh>
#include <stitch/conv/occupancy.cuh>

namespace stitch {

// A block takes `kTileGroups` groups. For each `kWarpN` of their filters, `kWarpsM` warps divide the pixels.
template <class Body, int kHeight, int kWidth, int kTileGroups, int kWarpN, int kWarpsM>
struct GroupedBlock {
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
  static constexpr int kKSteps = ceil_div(kKChunks, 2);
  // An odd number of chunks apart, 8 pixels lie in different banks.
  static constexpr int kPitch = (Tile::kChunks | 1) * Tile::kChunk;
  static_assert(kSlices * kWarpN == Body::kGroupFilters &&
                Body::kChannels % (kTileGroups * Window::kChannels) == 0);

  struct Staged {
    alignas(16) Element image[2][Y::kInputs * X::kInputs * kPitch];
    alignas(16) Element output[kPixels][(kCols / 8 | 1) * 8];
  };

  // As `OutputTile`, for the epilogue. Its rows are the tile's pixels.
  struct Output {
    static constexpr int kCols = GroupedBlock::kCols, rows = kPixels;
    const Tile& tile;
    const Staged& staged;
    Index col;

    STITCH_DEVICE Index y(unsigned row) const { return tile.first_y + row / kWidth * Y::kDilation; }
    STITCH_DEVICE Index x(unsigned row) const { return tile.first_x + row % kWidth * X::kDilation; }
    STITCH_DEVICE bool has(int row) const {
      return row < rows && y(row) < tile.height() && x(row) < tile.width();
    }
    STITCH_DEVICE Index nearest_row(int row) const { return has(row) ? tile.row(y(row), x(row)) : 0; }
    STITCH_DEVICE const Element* output_row(int row) const { return staged.output[row] - col; }
  };

  uint32_t filters[kKSteps][kColTiles][2];

  STITCH_DEVICE void load_filters(const Body& body) {
    const int lane = threadIdx.x % 32;
    const Index first = first_filter() + threadIdx.x / 32 % kWarpsN * kWarpN + lane / 4;
    const auto* words = reinterpret_cast<const uint32_t*>(body.filters()) + first * (4 * kKChunks) + lane % 4;
#pragma unroll
    for (int chunk = 0; chunk < 2 * kKSteps; ++chunk) {
#pragma unroll
      for (int j = 0; j < kColTiles; ++j)
        filters[chunk / 2][j][chunk % 2] =
            chunk < kKChunks ? operand<Element>(words[4 * (8 * j * kKChunks + chunk)]) : 0;
    }
  }

  STITCH_DEVICE static void stage(const Tile& tile, Element* image) {
    tile.template stage<kThreads>(image, [](int y, int x) { return place(y, x); });
  }

  STITCH_DEVICE void convolve(const Tile& tile, const Element* image, Staged& staged) const {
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
          store<2>(&staged.output[pixel][warp % kWarpsN * kWarpN + pair / 2 * 8 + lane % 4 * 2],
                   per_element<2>([&](int e) { return acc[2 * pair + e]; }));
      }
    }
    __syncthreads();
    run_epilogue<kKSteps * kColTiles <= 20 ? 2 : 1>(tile.body, Output{tile, staged, first_filter()},
                                                    threadIdx.x, kThreads);
  }

 private:
  STITCH_INLINE static constexpr int place(int y, int x) { return (y * X::kInputs + x) * kPitch; }

  STITCH_DEVICE static Index first_filter() { return Index(blockIdx.x % Tile::kAcross) * kCols; }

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

// A tile is copied while the one before it is multiplied.
template <class Body, class Block, int kMinBlocks>
__global__ void __launch_bounds__(Block::kThreads, kMinBlocks)
    grouped_convolution_kernel(const __grid_constant__ Body body) {
  extern __shared__ __align__(16) char grouped_storage[];
  using Tile = typename Block::Tile;
  auto& staged = *reinterpret_cast<typename Block::Staged*>(grouped_storage);
  const unsigned range = blockIdx.x % Tile::kAcross, first = blockIdx.x / Tile::kAcross;
  const unsigned apart = gridDim.x / Tile::kAcross, count = Tile::count(body);
  Block block;
  pdl_launch_dependents();
  if constexpr (!Body::kFiltersAreWeights) pdl_wait();
  block.load_filters(body);
  pdl_wait();
  Block::stage({body, range, first}, staged.image[0]);
  for (unsigned index = first, side = 0; index < count; index += apart, side ^= 1) {
    cp_async_wait<0>();
    __syncthreads();
    if (index + apart < count) Block::stage({body, range, index + apart}, staged.image[side ^ 1]);
    block.convolve({body, range, index}, staged.image[side], staged);
  }
}

// `kMinBlocks` share an SM, which limits a thread's registers. `kSizes` are those of a `GroupedBlock`.
template <class Body, int kMinBlocks, int... kSizes>
class GroupedConvolution : public Step {
  using Block = GroupedBlock<Body, kSizes...>;
  static constexpr size_t kSharedBytes = sizeof(typename Block::Staged);
  static_assert(kSharedBytes <= kMaxSharedBytes);

 public:
  void prepare(const Binding& binding) override {
    body_ = Body::bind(binding);
    if (resident_ == 0)
      resident_ =
          resident_blocks(grouped_convolution_kernel<Body, Block, kMinBlocks>, Block::kThreads, kSharedBytes);
    // As few blocks as take no more turns than all that fit would.
    const int64_t tiles = Block::Tile::count(body_);
    const int64_t turns = ceil_div(tiles, max_of(1, resident_ * binding.sm_count / Block::Tile::kAcross));
    blocks_ = ceil_div(tiles, max_of(turns, 1)) * Block::Tile::kAcross;
  }

  void launch(cudaStream_t stream) const override {
    launch_pdl(grouped_convolution_kernel<Body, Block, kMinBlocks>, {blocks_, Block::kThreads, kSharedBytes},
               stream, body_);
  }

 private:
  Body body_{};
  int resident_ = 0;
  unsigned blocks_ = 0;
};

}  // namespace stitch
