// A weight-stationary convolution: a block keeps its filters in registers while it works through halo tiles.
// Each tile is copied while the one before it is multiplied.
//
// `Body` is as in conv/halo.cuh, and has kFiltersAreWeights. A `Block` has:
//   using Body;  using Tile;  kThreads;  kCols         a tile's filters
//   kPitch                                             between the pixels of the staged image
//   void load_filters(const Body&, unsigned range);
//   kInFlight                                          as `run_epilogue` takes it
//   void convolve(const Tile&, const Element* image, auto& output) const;     gives sums by pixel and filter
#pragma once

#include <stitch/conv/halo.cuh>
#include <stitch/conv/weight_stationary.cuh>

namespace stitch {

// `kBlocks` share an SM, which limits a thread's registers.
template <class Block, int kBlocks>
struct HaloPipeline {
  using Body = typename Block::Body;
  using Tile = typename Block::Tile;
  using Index = typename Body::Index;
  using Element = typename Body::Element;
  using Y = typename Tile::Y;
  using X = typename Tile::X;

  struct Staged {
    alignas(16) Element image[2][Y::kInputs * X::kInputs * Block::kPitch];
    alignas(16) Element output[Y::kOutputs * X::kOutputs][(Block::kCols / 8 | 1) * 8];
  };

  // As `OutputTile`, for the epilogue. Its rows are the tile's pixels.
  struct Output {
    static constexpr int kCols = Block::kCols, rows = Y::kOutputs * X::kOutputs;
    Tile tile;
    const Staged& staged;
    Index col;

    STITCH_DEVICE Index y(unsigned row) const { return tile.first_y + row / X::kOutputs * Y::kDilation; }
    STITCH_DEVICE Index x(unsigned row) const { return tile.first_x + row % X::kOutputs * X::kDilation; }
    STITCH_DEVICE bool has(int row) const {
      return row < rows && y(row) < tile.height() && x(row) < tile.width();
    }
    STITCH_DEVICE Index nearest_row(int row) const { return has(row) ? tile.row(y(row), x(row)) : 0; }
    STITCH_DEVICE const Element* output_row(int row) const { return staged.output[row] - col; }
  };

  static constexpr int kThreads = Block::kThreads, kMinBlocks = kBlocks, kAcross = Tile::kAcross;
  static constexpr size_t kSharedBytes = sizeof(Staged);

  STITCH_INLINE static unsigned tiles(const Body& body) { return Tile::count(body); }

  STITCH_DEVICE static void run(const Body& body, char* shared, TileTurns turns) {
    auto& staged = *reinterpret_cast<Staged*>(shared);
    const auto [range, first, apart] = turns;
    Block block;
    pdl_launch_dependents();
    if constexpr (!Body::kFiltersAreWeights) pdl_wait();
    block.load_filters(body, range);
    pdl_wait();
    stage({body, range, first}, staged.image[0]);
    for (unsigned index = first, side = 0; index < tiles(body); index += apart, side ^= 1) {
      cp_async_wait<0>();
      __syncthreads();
      if (index + apart < tiles(body)) stage({body, range, index + apart}, staged.image[side ^ 1]);
      block.convolve({body, range, index}, staged.image[side], staged.output);
      __syncthreads();
      run_epilogue<Block::kInFlight>(body, Output{{body, range, index}, staged, Index(range) * Block::kCols},
                                     threadIdx.x, kThreads);
    }
  }

 private:
  STITCH_DEVICE static void stage(const Tile& tile, Element* image) {
    tile.template stage<kThreads>(image, [](int y, int x) { return (y * X::kInputs + x) * Block::kPitch; });
  }
};

}  // namespace stitch
