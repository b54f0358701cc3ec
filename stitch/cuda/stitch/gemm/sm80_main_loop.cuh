// The main loop of a GEMM or an implicit-GEMM convolution, with cp.async, ldmatrix and mma.sync.
//
// Both operands are K-major. A thread copies the same 16-byte chunk of several rows of each k-tile, so in a
// convolution it works out one tap for them all, and a k-tile may span taps. Full float32 takes the same
// copies and accumulators, with FMAs in place of the tensor cores.
#pragma once

#include <stitch/gemm/sm80_tiles.cuh>
#include <stitch/ptx/mma_sync.cuh>

namespace stitch::sm80 {

// A thread's `kCount` rows of a matrix, `kApart` rows apart from `first` on. Those from `end` on are zeros:
// copies of one row would queue for the same line of L2.
template <class T, class Index, int kCount, int kApart>
struct MatrixRows {
  const T* data;
  Index start, step, left;

  STITCH_DEVICE MatrixRows(const Matrix<const T>& matrix, Index first, Index end)
      : data(matrix.data),
        start(min_of(first, end - 1) * Index(matrix.pitch)),
        step(kApart * Index(matrix.pitch)),
        left(end - first) {}

  // Calls `copy(i, address, whether it exists)` for the chunk at `k` of each row.
  template <class Copy>
  STITCH_DEVICE void each_chunk(int k, bool has_k, Copy copy) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const bool exists = has_k && i * kApart < left;
      copy(i, data + (exists ? start + k + i * step : 0), exists);
    }
  }
};

// The same for the im2col matrix of a channels-last image, whose pixels are `kPitch` apart.
template <class T, class Index, int kCount, int kApart, class Window, int kPitch>
struct Im2colRows {
  using Coordinate = typename Window::Coordinate;
  static constexpr int kNowhere = INT32_MIN;
  const T* data;
  Window window;
  Coordinate corners[kCount];
  Index starts[kCount];

  STITCH_DEVICE Im2colRows(const T* image, const Window& sizes, Index first, Index rows)
      : data(image), window(sizes) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      corners[i] = window.corner(assume_nonnegative<int>(min_of(first + i * kApart, rows - 1)));
      starts[i] = offset(corners[i]);
      if (first + i * kApart >= rows) corners[i].at[0] = kNowhere;
    }
  }

  template <class Copy>
  STITCH_DEVICE void each_chunk(int k, bool has_k, Copy copy) const {
    const Coordinate tap = Window::tap_offset(unsigned(k) / Window::kChannels);
    const Index reach = offset(tap) + unsigned(k) % Window::kChannels;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      bool inside = has_k;
#pragma unroll
      for (int dim = 0; dim < Window::kRank; ++dim)
        inside &= unsigned(corners[i].at[dim] + tap.at[dim]) < unsigned(window.input[dim]);
      copy(i, data + (inside ? starts[i] + reach : 0), inside);
    }
  }

 private:
  STITCH_DEVICE Index offset(const Coordinate& position) const {
    Index pixel = position.image;
#pragma unroll
    for (int dim = 0; dim < Window::kRank; ++dim) pixel = pixel * Index(window.input[dim]) + position.at[dim];
    return pixel * kPitch;
  }
};

// `kWarpsM` by `kWarpsN` warps multiply a tile, `kKBytes` of K at a time.
template <class T, int kTileM, int kTileN, int kWarpsM, int kWarpsN, int kKBytes, int kStages, bool kByFma>
struct MainLoop {
  static constexpr int kRows = kTileM, kCols = kTileN, kThreads = 32 * kWarpsM * kWarpsN;
  static constexpr int kTileK = kKBytes / sizeof(T), kChunks = kKBytes / 16, kKSteps = kKBytes / 32;
  static constexpr int kRowTiles = kTileM / kWarpsM / 16, kColTiles = kTileN / kWarpsN / 16;
  // The rows that the block copies at once, and how many times it does so for each operand.
  static constexpr int kApart = kThreads / kChunks, kCopiesA = ceil_div(kTileM, kApart),
                       kCopiesB = ceil_div(kTileN, kApart);
  static_assert((kKBytes == 64 || kKBytes == 128) && kStages >= 2);
  static_assert(kRowTiles * kWarpsM * 16 == kTileM && kColTiles * kWarpsN * 16 == kTileN);

  using Accumulators = float[kRowTiles][8 * kColTiles];

  // The rows of A, and then those of B.
  alignas(128) char stages[kStages][(kTileM + kTileN) * kKBytes];

  STITCH_DEVICE static int first_copied_row() { return threadIdx.x / kChunks; }

  // Adds the products of the k-tiles from `first` to `end`, of a K of `k` elements.
  template <class A, class B>
  STITCH_DEVICE void multiply(Accumulators& acc, const A& a, const B& b, int first, int end, int k) {
    int next = first, written = 0;
    const auto fetch = [&] {
      if (next < end) copy_k_tile(stages[written], a, b, next * kTileK, k);
      cp_async_commit();
      ++next;
      written = after(written);
    };
#pragma unroll
    for (int stage = 0; stage < kStages; ++stage) fetch();
    cp_async_wait<kStages - 1>();
    __syncthreads();
    if constexpr (kByFma)
      multiply_by_fma(acc, end - first, fetch);
    else
      multiply_by_mma(acc, end - first, fetch);
  }

  // Calls `put(row, col, pair)` for each two neighbouring accumulators.
  template <class Put>
  STITCH_DEVICE static void each_pair(const Accumulators& acc, Put put) {
    const int lane = threadIdx.x % 32, row = warp_row() + lane / 4, col = warp_col() + lane % 4 * 2;
#pragma unroll
    for (int tile = 0; tile < kRowTiles; ++tile) {
#pragma unroll
      for (int pair = 0; pair < 4 * kColTiles; ++pair)
        put(row + 16 * tile + pair % 2 * 8, col + pair / 2 * 8,
            per_element<2>([&](int e) { return acc[tile][2 * pair + e]; }));
    }
  }

 private:
  struct Fragments {
    uint32_t a[kRowTiles][4], b[kColTiles][4];

    STITCH_DEVICE void load(const char* stage, int a_at, int b_at, int step) {
#pragma unroll
      for (int i = 0; i < kRowTiles; ++i)
        ldmatrix_x4<false>(a[i], stage + (a_at ^ 32 * step) + 16 * i * kKBytes);
#pragma unroll
      for (int j = 0; j < kColTiles; ++j)
        ldmatrix_x4<false>(b[j], stage + (b_at ^ 32 * step) + 16 * j * kKBytes);
    }

    STITCH_DEVICE void multiply(Accumulators& acc) {
#pragma unroll
      for (int i = 0; i < 4 * kRowTiles; ++i) a[i / 4][i % 4] = operand<T>(a[i / 4][i % 4]);
#pragma unroll
      for (int j = 0; j < 2 * kColTiles; ++j) {
        const uint32_t low = operand<T>(b[j / 2][j % 2 * 2]), high = operand<T>(b[j / 2][j % 2 * 2 + 1]);
#pragma unroll
        for (int i = 0; i < kRowTiles; ++i) mma<T>(acc[i] + 4 * j, a[i], low, high);
      }
    }
  };

  STITCH_DEVICE static int after(int stage) { return stage + 1 < kStages ? stage + 1 : 0; }

  // Waits for the stage after the one being read. No warp reads that one any more, so it may be refilled.
  STITCH_DEVICE static void advance(int& read) {
    cp_async_wait<kStages - 2>();
    __syncthreads();
    read = after(read);
  }

  // A step's fragments load while the step before it multiplies, also from one k-tile to the next.
  template <class Fetch>
  STITCH_DEVICE void multiply_by_mma(Accumulators& acc, int k_tiles, Fetch fetch) {
    const int lane = threadIdx.x % 32;
    const int a_at = swizzled(warp_row() + lane % 16, lane / 16);
    const int b_at = swizzled(kTileM + warp_col() + lane % 8 + lane / 16 * 8, lane / 8 % 2);
    Fragments fragments[2];
    fragments[0].load(stages[0], a_at, b_at, 0);
    for (int k_tile = 0, read = 0; k_tile < k_tiles; ++k_tile) {
#pragma unroll
      for (int step = 0; step < kKSteps; ++step) {
        if (step == kKSteps - 1) advance(read);
        fragments[(step + 1) % 2].load(stages[read], a_at, b_at, (step + 1) % kKSteps);
        fragments[step % 2].multiply(acc);
      }
      fetch();
    }
  }

  template <class Fetch>
  STITCH_DEVICE void multiply_by_fma(Accumulators& acc, int k_tiles, Fetch fetch) {
    const int row = warp_row() + threadIdx.x % 32 / 4, col = kTileM + warp_col() + threadIdx.x % 4 * 2;
    for (int k_tile = 0, read = 0; k_tile < k_tiles; ++k_tile) {
#pragma unroll 2
      for (int chunk = 0; chunk < kChunks; ++chunk) {
        const auto quad = [&](int first, int further) {
          return load<4>(
              reinterpret_cast<const float*>(stages[read] + swizzled(first, chunk) + further * kKBytes));
        };
        Vec<float, 4> b[4 * kColTiles];
#pragma unroll
        for (int j = 0; j < 4 * kColTiles; ++j) b[j] = quad(col + j % 2, j / 2 * 8);
#pragma unroll
        for (int i = 0; i < 2 * kRowTiles; ++i) {
          const Vec<float, 4> a = quad(row, 8 * i);
#pragma unroll
          for (int term = 0; term < 16 * kColTiles; ++term) {
            const int j = term % (4 * kColTiles), k = term / (4 * kColTiles);
            float& sum = acc[i / 2][j / 2 * 4 + i % 2 * 2 + j % 2];
            sum = fmaf(a[k], b[j][k], sum);
          }
        }
      }
      advance(read);
      fetch();
    }
  }

  STITCH_DEVICE static int warp_row() { return threadIdx.x / 32 % kWarpsM * (16 * kRowTiles); }
  STITCH_DEVICE static int warp_col() { return threadIdx.x / 32 / kWarpsM * (16 * kColTiles); }

  // Where a chunk lies in a stage. The same chunk of 8 rows then takes all the banks.
  STITCH_DEVICE static int swizzled(unsigned row, unsigned chunk) {
    return row * kKBytes + (chunk ^ row * kKBytes / 128 % kChunks) * 16;
  }

  template <class A, class B>
  STITCH_DEVICE static void copy_k_tile(char* stage, const A& a, const B& b, int first_k, int k) {
    const int row = first_copied_row(), chunk = threadIdx.x % kChunks,
              at = first_k + chunk * (kTileK / kChunks);
    char* to = stage + swizzled(row, chunk);
    a.each_chunk(at, at < k, [&](int i, const T* from, bool exists) {
      if (kTileM % kApart == 0 || row + i * kApart < kTileM)
        cp_async(to + i * kApart * kKBytes, from, exists);
    });
    b.each_chunk(at, at < k, [&](int i, const T* from, bool exists) {
      if (kTileN % kApart == 0 || row + i * kApart < kTileN)
        cp_async(to + (kTileM + i * kApart) * kKBytes, from, exists);
    });
  }
};

}  // namespace stitch::sm80
