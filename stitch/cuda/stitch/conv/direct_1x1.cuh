// A 1 by 1 convolution that computes its input as it reads it, such as the product of an image and a gate.
//
// Both operands go straight from memory to the fragments of mma.sync. A sum may take K in any order, so a
// thread's share of two MMAs is 16 neighbouring bytes of each row. Warps may also divide K.
//
// Besides what gemm/epilogue.cuh asks for, `Body` has:
//   kChannels, kFilters;  Index pixels() const;  const Element* filters() const;
//   auto input(Index row, Index chunk) const;      the channels of a pixel that make 16 bytes
#pragma once

#include <stitch/gemm/epilogue.cuh>
#include <stitch/ptx/mma_sync.cuh>

namespace stitch {

// Each of `kWarpsM` by `kWarpsK` warps takes `kRowTiles` times 16 pixels, and `kTileN` filters.
template <class Body, int kTileN, int kRowTiles, int kWarpsM, int kWarpsK>
struct Direct1x1Tile {
  using Index = typename Body::Index;
  using Element = typename Body::Element;
  static constexpr int kRows = 16 * kRowTiles * kWarpsM, kCols = kTileN, kThreads = 32 * kWarpsM * kWarpsK;
  static constexpr int kChunk = 16 / sizeof(Element), kChunks = Body::kChannels / kChunk;
  static constexpr int kAcross = ceil_div(Body::kFilters, kTileN), kPitch = kTileN + (kTileN % 16 ? 0 : 8);
  // A warp's steps of 64 bytes of K, and those whose loads are issued together.
  static constexpr int kSteps = ceil_div(kChunks, 4 * kWarpsK);
  static constexpr int kInFlight = ceil_div(kSteps, ceil_div(kSteps, 4 / kRowTiles + 1));

  using Sums = float[kWarpsK][kRows][kPitch];
  using Accumulators = float[kRowTiles][kTileN / 2];

  const Body& body;
  Index row, col;

  STITCH_DEVICE void multiply(Sums& sums) const {
    const int lane = threadIdx.x % 32, part = threadIdx.x / (32 * kWarpsM);
    const int first_row = threadIdx.x / 32 % kWarpsM * 16 * kRowTiles + lane / 4;
    Accumulators acc = {};
#pragma unroll 1
    for (int first = 0; first < kSteps; first += kInFlight) {
      const auto chunk_at = [&](int step) { return ((first + step) * kWarpsK + part) * 4 + lane % 4; };
      uint32_t pixels[kInFlight][2 * kRowTiles][4];
#pragma unroll
      for (int i = 0; i < kInFlight * 2 * kRowTiles; ++i)
        load_pixel(pixels[i / (2 * kRowTiles)][i % (2 * kRowTiles)], first_row + i % (2 * kRowTiles) * 8,
                   chunk_at(i / (2 * kRowTiles)));
#pragma unroll
      for (int step = 0; step < kInFlight; ++step) multiply_step(acc, pixels[step], chunk_at(step));
    }
#pragma unroll
    for (int i = 0; i < 2 * kRowTiles; ++i) {
#pragma unroll
      for (int j = 0; j < kTileN / 8; ++j)
        store<2>(&sums[part][first_row + 8 * i][8 * j + lane % 4 * 2],
                 per_element<2>([&](int e) { return acc[i / 2][4 * j + i % 2 * 2 + e]; }));
    }
  }

  STITCH_DEVICE void finish(Sums& sums) const {
    if constexpr (kWarpsK > 1) {
      for (unsigned item = threadIdx.x; item < kRows * kTileN / 4; item += kThreads) {
        const int own_row = item / (kTileN / 4), own_col = item % (kTileN / 4) * 4;
        auto total = load<4>(&sums[0][own_row][own_col]);
#pragma unroll
        for (int part = 1; part < kWarpsK; ++part) total = total + load<4>(&sums[part][own_row][own_col]);
        store<4>(&sums[0][own_row][own_col], total);
      }
      __syncthreads();
    }
    const int rows = min_of(kRows, body.pixels() - row);
    run_epilogue<min_of(2, ceil_div(kRows * kTileN / Body::kVector, kThreads))>(
        body, OutputTile<float, kTileN, Index>{sums[0][0], kPitch, row, col, rows}, threadIdx.x, kThreads);
  }

 private:
  // Past the end of K both operands are zeros, since an infinity times zero would be NaN.
  STITCH_DEVICE static bool exists(int chunk) {
    return kChunks % (4 * kWarpsK * kInFlight) == 0 || chunk < kChunks;
  }

  STITCH_DEVICE void load_pixel(uint32_t (&words)[4], int own_row, int chunk) const {
    const Vec<float, kChunk> values =
        body.input(assume_nonnegative<Index>(min_of(row + own_row, body.pixels() - 1)),
                   assume_nonnegative<Index>(exists(chunk) ? chunk : 0));
#pragma unroll
    for (int word = 0; word < 4; ++word) {
      if constexpr (kIsHalf<Element>)
        words[word] = pack_pair<Element>(values[2 * word], values[2 * word + 1]);
      else
        words[word] = round_to_tf32(values[word]);
      if (!exists(chunk)) words[word] = 0;
    }
  }

  STITCH_DEVICE void multiply_step(Accumulators& acc, const uint32_t (&pixels)[2 * kRowTiles][4],
                                   int chunk) const {
#pragma unroll
    for (int j = 0; j < kTileN / 8; ++j) {
      const Index filter = col + 8 * j + threadIdx.x % 32 / 4;
      uint4 weights = {};
      if (exists(chunk) && (Body::kFilters % kTileN == 0 || filter < Body::kFilters))
        weights = *reinterpret_cast<const uint4*>(body.filters() + (filter * kChunks + chunk) * kChunk);
      const uint32_t b[] = {operand<Element>(weights.x), operand<Element>(weights.y),
                            operand<Element>(weights.z), operand<Element>(weights.w)};
#pragma unroll
      for (int i = 0; i < 2 * kRowTiles; ++i) {
        const int tile = i % kRowTiles, word = i / kRowTiles * 2;
        const uint32_t *upper = pixels[2 * tile] + word, *lower = pixels[2 * tile + 1] + word;
        const uint32_t a[] = {upper[0], lower[0], upper[1], lower[1]};
        mma<Element>(acc[tile] + 4 * j, a, b[word], b[word + 1]);
      }
    }
  }
};

template <class Body, class Tile>
__global__ void __launch_bounds__(Tile::kThreads) direct_1x1_kernel(const __grid_constant__ Body body) {
  extern __shared__ __align__(16) char direct_1x1_storage[];
  using Index = typename Body::Index;
  auto& sums = *reinterpret_cast<typename Tile::Sums*>(direct_1x1_storage);
  const Tile tile{body, Index(blockIdx.x / Tile::kAcross) * Tile::kRows,
                  Index(blockIdx.x % Tile::kAcross) * Tile::kCols};
  pdl_launch_dependents_and_wait();
  tile.multiply(sums);
  __syncthreads();
  tile.finish(sums);
}

template <class Body, int... kSizes>
class Direct1x1 : public Step {
  using Tile = Direct1x1Tile<Body, kSizes...>;
  static constexpr size_t kSharedBytes = sizeof(typename Tile::Sums);
  static_assert(kSharedBytes <= kMaxSharedBytes);

 public:
  void prepare(const Binding& binding) override {
    body_ = Body::bind(binding);
    allow_shared_bytes(direct_1x1_kernel<Body, Tile>, kSharedBytes);
  }

  void launch(cudaStream_t stream) const override {
    const unsigned blocks = ceil_div(body_.pixels(), Tile::kRows) * Tile::kAcross;
    launch_pdl(direct_1x1_kernel<Body, Tile>, {blocks, Tile::kThreads, kSharedBytes}, stream, body_);
  }

 private:
  Body body_{};
};

}  // namespace stitch
