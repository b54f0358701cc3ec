// A weight-stationary GEMM for a short K and many rows, such as a 1 by 1 convolution that widens an image.
//
// Its time goes into the epilogue and the stores, so it has no shared memory and no barrier. A warp keeps
// some columns of B in registers, and loads A straight into the fragments of mma.sync. K and the columns
// are permuted so that a thread loads and stores 16 neighbouring bytes of each row.
//
// `Body` is as in gemm/register_epilogue.cuh, and has:
//   kK, kN, kBIsWeight;  Index rows() const;
//   const Element* row_of_a(Index row) const;  const Element* column_of_b(Index col) const;
#pragma once

#include <stitch/conv/weight_stationary.cuh>
#include <stitch/gemm/register_epilogue.cuh>
#include <stitch/ptx/mma_sync.cuh>

namespace stitch {

// Each of `kWarpsM` by `kWarpsN` warps takes `kRowTiles` times 16 rows, and 64 bytes of each.
template <class StepBody, int kBlocks, int kRowTiles, int kWarpsM, int kWarpsN>
struct ShortKKernel {
  using Body = StepBody;
  using Index = typename Body::Index;
  using Element = typename Body::Element;
  static constexpr int kThreads = 32 * kWarpsM * kWarpsN, kMinBlocks = kBlocks, kSharedBytes = 0;
  static constexpr int kChunk = 16 / sizeof(Element), kSlab = 4 * kChunk, kSteps = ceil_div(Body::kK, kSlab);
  static constexpr int kRows = 16 * kRowTiles * kWarpsM, kAcross = ceil_div(Body::kN, kSlab* kWarpsN);

  // A thread's 16 bytes of each 64 of K.
  using Fragments = uint4[kSteps];
  using Rows = Fragments[2 * kRowTiles];
  using Columns = Fragments[kChunk / 2];

  STITCH_INLINE static Index tiles(const Body& body) { return ceil_div(body.rows(), kRows); }

  STITCH_DEVICE static void run(const Body& body, char*, TileTurns turns) {
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    const Index col = (turns.range * kWarpsN + warp % kWarpsN) * kSlab;
    const auto first_row = [&](Index tile) {
      return tile * kRows + warp / kWarpsN * 16 * kRowTiles + lane / 4;
    };
    pdl_launch_dependents();
    if constexpr (!Body::kBIsWeight) pdl_wait();
    Columns b;
    load_columns(b, body, col);
    pdl_wait();
    if (col >= Body::kN) return;
    Rows a;
    load_rows(a, body, first_row(turns.first));
    for (Index tile = turns.first; tile < tiles(body); tile += turns.apart) {
      Vec<float, kChunk> sums[2 * kRowTiles];
      multiply(sums, a, b);
      // The next tile's rows arrive while this one's are stored.
      if (tile + turns.apart < tiles(body)) load_rows(a, body, first_row(tile + turns.apart));
      const auto exists = [&](int i) { return first_row(tile) + 8 * i < body.rows(); };
      const auto row_of = [&](int i) { return nearest(body, first_row(tile) + 8 * i); };
      run_epilogue_in_registers(body, sums, col + lane % 4 * kChunk, row_of, exists);
    }
  }

 private:
  STITCH_DEVICE static Index nearest(const Body& body, Index row) {
    return assume_nonnegative<Index>(min_of(row, body.rows() - 1));
  }

  // Past the end of K both operands are zeros, since an infinity times zero would be NaN.
  STITCH_DEVICE static void load_line(Fragments& fragments, const Element* line) {
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const int k = step * kSlab + threadIdx.x % 4 * kChunk;
      fragments[step] = {};
      if ((step + 1) * kSlab <= Body::kK || k < Body::kK)
        fragments[step] = *reinterpret_cast<const uint4*>(line + k);
    }
  }

  STITCH_DEVICE static void load_rows(Rows& a, const Body& body, Index first) {
#pragma unroll
    for (int i = 0; i < 2 * kRowTiles; ++i) load_line(a[i], body.row_of_a(nearest(body, first + 8 * i)));
  }

  // The MMA's column `n` of tile `j` stands for the column that makes its owner's sums neighbours.
  STITCH_DEVICE static void load_columns(Columns& b, const Body& body, Index first) {
    const int n = threadIdx.x % 32 / 4;
#pragma unroll
    for (int j = 0; j < kChunk / 2; ++j) {
      load_line(b[j], body.column_of_b(min_of(first + n / 2 * kChunk + 2 * j + n % 2, Body::kN - 1)));
#pragma unroll
      for (uint4& words : b[j]) words = operands(words);
    }
  }

  STITCH_DEVICE static uint4 operands(uint4 words) {
    return {operand<Element>(words.x), operand<Element>(words.y), operand<Element>(words.z),
            operand<Element>(words.w)};
  }

  STITCH_DEVICE static void multiply(Vec<float, kChunk> (&sums)[2 * kRowTiles], const Rows& a,
                                     const Columns& b) {
#pragma unroll
    for (int tile = 0; tile < kRowTiles; ++tile) {
      float acc[kChunk / 2][4] = {};
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        const uint4 upper = operands(a[2 * tile][step]), lower = operands(a[2 * tile + 1][step]);
        const uint32_t first[] = {upper.x, lower.x, upper.y, lower.y};
        const uint32_t second[] = {upper.z, lower.z, upper.w, lower.w};
#pragma unroll
        for (int j = 0; j < kChunk / 2; ++j) mma<Element>(acc[j], first, b[j][step].x, b[j][step].y);
#pragma unroll
        for (int j = 0; j < kChunk / 2; ++j) mma<Element>(acc[j], second, b[j][step].z, b[j][step].w);
      }
#pragma unroll
      for (int half = 0; half < 2; ++half)
        sums[2 * tile + half] = per_element<kChunk>([&](int e) { return acc[e / 2][2 * half + e % 2]; });
    }
  }
};

// `kSettings` are those of a `ShortKKernel`.
template <class Body, int... kSettings>
using ShortKGemm = WeightStationaryStep<ShortKKernel<Body, kSettings...>>;

}  // namespace stitch
