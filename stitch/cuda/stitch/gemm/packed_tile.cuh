// What the weight-only GEMMs share: a stage in shared memory, and each warp's part in multiplying it.
//
// The weights are the MMA's A operand (swap-AB), so they go from their packed form straight into registers
// and are never widened in memory. `kWarpsN` warps divide a tile's columns, and `kWarpsK` take a k-tile each.
#pragma once

#include <stitch/gemm/packed_weights.cuh>
#include <stitch/ptx/mma_sync.cuh>

namespace stitch {

template <class Format, int kTileM, int kTileN, int kWarpsN, int kWarpsK>
struct PackedTile {
  using T = typename Format::Element;
  using Fragments = typename Format::Fragments;
  static constexpr int kRows = kTileM;
  static constexpr int kThreads = 32 * kWarpsN * kWarpsK, kTileStrips = kTileN / kStripCols;
  static constexpr int kStrips = kTileStrips / kWarpsN, kOctets = ceil_div(kTileM, 8);
  static_assert(kStrips * kWarpsN * kStripCols == kTileN);
  // The padding spreads a fragment's rows over the banks.
  static constexpr int kPitch = kTileN + 4;

  // A stage's three parts. A is in blocks of 128 bytes of K, with the 128-byte swizzle.
  struct alignas(1024) Rows {
    char lines[2 * kWarpsK * kTileM][128];
  };
  struct alignas(128) Weights {
    char codes[kWarpsK][kTileStrips][Format::kCodeBytes];
    char table[kWarpsK][kTileStrips][max_of(Format::kTableBytes, 1)];
  };
  using Accumulators = float[kStrips][4 * kOctets];
  using Partials = float[kWarpsK][kTileM][kPitch];

  // Where 16 bytes of a row of A lie. A stage has 16 such chunks for each k-tile.
  STITCH_DEVICE static int swizzled(int row, int chunk) {
    const int line = chunk / 8 * kTileM + row;
    return 128 * line + 16 * ((chunk ^ line) % 8u);
  }

  STITCH_DEVICE static int k_tile_of(int warp) { return warp / kWarpsN; }

  STITCH_DEVICE static void load(Fragments& fragments, const Weights& weights, int warp, int strip) {
    const int k_tile = warp / kWarpsN, own = warp % kWarpsN * kStrips + strip;
    fragments.load(weights.codes[k_tile][own], weights.table[k_tile][own], threadIdx.x % 32);
  }

  // Adds a warp's part of a stage by mma.sync. A tile of fewer than eight rows repeats them.
  STITCH_DEVICE static void multiply(Accumulators& acc, const Rows& rows, const Weights& weights, int warp) {
    if constexpr (Format::kCanScaleSums && kOctets == 1) {
      if (__builtin_expect(multiply_raw(acc, rows, weights, warp), true)) return;
      // Or the compiler would share the two paths' unpacking, and hold it all in registers.
      warp = __shfl_sync(0xffffffffu, warp, 1);
    }
    Fragments fragments[kStrips];
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) load(fragments[strip], weights, warp, strip);
    for_each_mma<kStrips>(acc, rows, warp,
                          [&](int strip, int i, uint32_t* a) { fragments[strip].unpack(i, a); });
  }

  STITCH_DEVICE static void store_partial(Partials& partials, const Accumulators& acc, int warp) {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int at = 0; at < 4 * kStrips * kOctets; ++at) {
      const int strip = at / (4 * kOctets), i = at % (4 * kOctets), row = i / 4 * 8 + lane % 4 * 2 + i % 2;
      const int col = kStripCols * (warp % kWarpsN * kStrips + strip) + lane / 4 + i / 2 % 2 * 8;
      if (kTileM >= 8 || row < kTileM) partials[warp / kWarpsN][row][col] = acc[strip][i];
    }
  }

  // Adds up `parts` in a fixed order, over their first `rows` rows, and calls `use(row, col, four sums)`.
  template <int kParts, int kHeight, class Use>
  STITCH_DEVICE static void for_each_sum(const float (&parts)[kParts][kHeight][kPitch], int rows, Use use) {
    for (int item = threadIdx.x; item < rows * (kTileN / 4); item += kThreads) {
      const int row = item / (kTileN / 4), col = item % (kTileN / 4) * 4;
      auto total = stitch::load<4>(&parts[0][row][col]);
#pragma unroll
      for (int part = 1; part < kParts; ++part) total = total + stitch::load<4>(&parts[part][row][col]);
      use(row, col, total);
    }
  }

  // The same, into the first part.
  template <int kParts, int kHeight>
  STITCH_DEVICE static void add_up(float (&parts)[kParts][kHeight][kPitch], int rows) {
    for_each_sum(parts, rows, [&](int row, int col, auto total) { store<4>(&parts[0][row][col], total); });
  }

 private:
  // Multiplies the warp's k-tile of A with `kCount` strips, whose fragments `unpack(strip, mma, a)` gives.
  template <int kCount, class Unpack>
  STITCH_DEVICE static void for_each_mma(float (&acc)[kCount][4 * kOctets], const Rows& rows, int warp,
                                         Unpack unpack) {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int pair = 0; pair < 4; ++pair) {
      uint32_t b[kOctets][4];
#pragma unroll
      for (int octet = 0; octet < kOctets; ++octet) {
        const int row = 8 * octet + lane % min_of(8, kTileM),
                  chunk = 16 * (warp / kWarpsN) + 4 * pair + lane / 8;
        ldmatrix_x4<false>(b[octet], rows.lines[0] + swizzled(row, chunk));
      }
#pragma unroll
      for (int i = 0; i < 2 * kCount; ++i) {
        const int strip = i % kCount, side = i / kCount;
        uint32_t a[4];
        unpack(strip, 2 * pair + side, a);
#pragma unroll
        for (int octet = 0; octet < kOctets; ++octet)
          mma<T>(acc[strip] + 4 * octet, a, b[octet][2 * side], b[octet][2 * side + 1]);
      }
    }
  }

  // With few rows, unpacking sets the pace. So the codes are multiplied unscaled, beside a strip of ones that
  // sums A for their shifts. An infinity in A would turn into a NaN that way: then nothing is added.
  STITCH_DEVICE static bool multiply_raw(Accumulators& acc, const Rows& rows, const Weights& weights,
                                         int warp) {
    Fragments fragments[kStrips];
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) load(fragments[strip], weights, warp, strip);
    constexpr uint32_t kOnes = std::is_same_v<T, bf16> ? 0x3f803f80 : 0x3c003c00;
    float sums[kStrips + 1][4] = {}, all = 0;
    for_each_mma<kStrips + 1>(sums, rows, warp, [&](int strip, int i, uint32_t* a) {
      if (strip < kStrips)
        fragments[strip].unpack_raw(i, a);
      else
        a[0] = a[1] = a[2] = a[3] = kOnes;
    });
#pragma unroll
    for (int at = 0; at < 4 * kStrips; ++at) {
      const int strip = at / 4, i = at % 4;
      if (kTileM == 1 && i % 2) continue;
      const float2 affine = fragments[strip].affine(i / 2);
      all += sums[strip][i] = affine.x * sums[strip][i] + affine.y * sums[kStrips][i];
    }
    if (!__all_sync(0xffffffffu, fabsf(all) < INFINITY)) return false;
#pragma unroll
    for (int at = 0; at < 4 * kStrips; ++at) acc[at / 4][at % 4] += sums[at / 4][at % 4];
    return true;
  }
};

}  // namespace stitch
