// What every GEMM kernel shares: its operands, and running a generated, fused epilogue over an output tile.
//
// A GEMM's `Body` holds the step's pointers and sizes, and has:
//   using Element;  static Body bind(const Binding&);  Matmul<Element> matmul() const;
//   kVector, kRatio     a chunk is kVector columns of a result, from kVector * kRatio of the GEMM's output
//   template <class Visit> void sections(Visit visit) const;
//
// A section is the range of chunks that makes one result, such as q, k or v. `sections` calls `visit(first
// chunk, end chunk, section)` for each, and adds `DownColumns` if the result is column-major. `section(row,
// chunk)` issues the loads that do not depend on the GEMM, and returns a function that takes the row of the
// GEMM's output and finishes. The two halves let a thread keep several chunks' loads in flight.
//
// It may also have:
//   using Window;  Window window() const;      it is an implicit-GEMM convolution (conv/window.cuh)
//   static float row_scale(float squares);     an RMSNorm of A: each row's scale, from its sum of squares.
//                                              SkinnyGemm fuses it; other kernels go in RmsNormThen
//   using Output;  kAccumulation               Element is FP8 or int8, and the product is bf16 or float
//   using RowValues;  RowValues row_values(Index row) const;    its epilogue is that of warp_epilogue.cuh
//   vectors(visit);  partial_sums(visit)        see epilogue_prefetch.cuh
#pragma once

#include <stitch/common/reduce.cuh>
#include <stitch/conv/window.cuh>
#include <stitch/dispatch.cuh>
#include <stitch/gemm/epilogue_prefetch.cuh>
#include <stitch/gemm/warp_epilogue.cuh>

#include <utility>

namespace stitch {

// A batch of matrices whose rows, or with `transposed` whose columns, are contiguous and `pitch` apart.
template <class T>
struct Matrix {
  T* data = nullptr;
  int64_t pitch = 0;
  bool transposed = false;
  int64_t batch_stride = 0;
};

// How sums of FP8 products reach float32: at the end, or after each 128 of K, there perhaps times scales.
enum class Accumulation { kDirect, kPromoted, kBlockScaled };

constexpr int kScaleBlock = 128;

// Scales for each 128 of K. `a` is [m, k blocks]. `b` is [n blocks, 2, k blocks], with one scale for the even
// runs of 8 columns in a block of 128, and one for the odd. A place outside reads the nearest one inside.
struct BlockScales {
  const float *a = nullptr, *b = nullptr;
  int m = 0, n_blocks = 0, k_blocks = 0;
  struct Strides {
    int64_t row, a_k_block, n_block, run;
  } strides = {k_blocks, 1, 2 * k_blocks, k_blocks};

  STITCH_DEVICE float of_row(int row, int k_block) const {
    return a[min_of(row, m - 1) * strides.row + min_of(k_block, k_blocks - 1) * strides.a_k_block];
  }
  STITCH_DEVICE float of_col(int col, int k_block) const {
    const int64_t line =
        min_of(col / kScaleBlock, n_blocks - 1) * strides.n_block + col / 8 % 2 * strides.run;
    return b[line + min_of(k_block, k_blocks - 1)];
  }
};

// A GEMM problem: A [batch, m, k] times B [batch, k, n].
template <class T>
struct Matmul {
  Matrix<const T> a, b;
  int64_t batch, m, n, k;
  bool b_is_weight;
  bool allow_tf32;
  BlockScales scales = {};
};

// The type to which a kernel may round its product before the epilogue.
template <class Body>
struct OutputTraits {
  using Type = typename Body::Element;
  static constexpr Accumulation kAccumulation = Accumulation::kDirect;
};
template <class Body>
  requires requires { Body::kAccumulation; }
struct OutputTraits<Body> {
  using Type = typename Body::Output;
  static constexpr Accumulation kAccumulation = Body::kAccumulation;
};
template <class Body>
using OutputOf = typename OutputTraits<Body>::Type;

template <class Body>
concept HasNorm = requires { &Body::row_scale; };

// A tile of the GEMM's output: `rows` by `kCols` from (`row`, `col`), with `data` at that corner.
template <class T, int kWidth, class Index>
struct OutputTile {
  static constexpr int kCols = kWidth;
  const T* data;
  Index pitch;
  Index row, col;
  int rows;

  // These take a row of the tile.
  STITCH_DEVICE bool has(int own) const { return own < rows; }
  STITCH_DEVICE Index nearest_row(int own) const { return row + min_of(own, rows - 1); }
  STITCH_DEVICE const T* output_row(int own) const { return data + own * pitch - col; }
};

// The epilogue of a row-major result: neighbouring threads take neighbouring chunks.
template <int kInFlight, int kChunks, class Tile, class Index, class Section>
STITCH_DEVICE void along_rows(const Tile& tile, Index tile_first, Index first, Index end, Section section,
                              int thread, int threads) {
  const auto chunk_of = [&](unsigned item) { return tile_first + Index(item % kChunks); };
  // An item out of range loads what a valid one does, so that no branch separates the loads.
  const auto start = [&](unsigned item) {
    const Index row = tile.nearest_row(item / kChunks);
    return section(assume_nonnegative<Index>(row),
                   assume_nonnegative<Index>(min_of(max_of(chunk_of(item), first), end - 1)));
  };
  const auto finish = [&](unsigned item, const auto& rest) {
    if (const int row = item / kChunks; tile.has(row) && chunk_of(item) >= first && chunk_of(item) < end)
      rest(tile.output_row(row));
  };
  for (int item = thread; item < tile.rows * kChunks; item += kInFlight * threads) {
    [&]<int... kIteration>(std::integer_sequence<int, kIteration...>) {
      const decltype(start(0)) started[] = {start(item + kIteration * threads)...};
      (finish(item + kIteration * threads, started[kIteration]), ...);
    }(std::make_integer_sequence<int, kInFlight>());
  }
}

// The epilogue of a column-major result. A warp's stores are coalesced, and a thread takes `kSpan` chunks of
// its row, which share their index arithmetic.
template <int kSpan, int kBetween, int kChunks, class Tile, class Index, class Section>
STITCH_DEVICE void down_columns(const Tile& tile, Index tile_first, Index first, Index end, Section section,
                                int thread, int threads) {
  constexpr unsigned kRun = 32 / kBetween, kGroup = kSpan * kBetween, kGroups = kChunks / kGroup;
  for (unsigned item = thread; item < ceil_div(max_of(tile.rows, 0), kRun) * kGroups * 32; item += threads) {
    const int own_row = item / (32 * kGroups) * kRun + item % 32 / kBetween;
    if (!tile.has(own_row)) continue;
    const Index row = assume_nonnegative<Index>(tile.nearest_row(own_row)), phase = item % kBetween;
    const Index base = assume_nonnegative<Index>((tile_first / Index(kGroup) + item / 32 % kGroups) * kGroup);
    const auto* product = tile.output_row(own_row);
    if (base >= first && base + Index(kGroup) <= end) {
      [&]<int... kIteration>(std::integer_sequence<int, kIteration...>) {
        const decltype(section(row, base)) started[] = {
            section(row, base | kIteration * kBetween | phase)...};
        (started[kIteration](product), ...);
      }(std::make_integer_sequence<int, kSpan>());
    } else if (first % kGroup != 0 || end % kGroup != 0) {
#pragma unroll 1
      for (Index chunk = base + phase; chunk < min_of(base + Index(kGroup), end); chunk += kBetween) {
        if (chunk >= first) section(row, chunk)(product);
      }
    }
  }
}

// Marks a result as column-major, with `kChunks` chunks between two of its rows.
template <int kChunks>
struct DownColumns {
  static constexpr int kBetweenRows = kChunks;
};

// Runs the epilogue on `tile`, as one of `threads`, with the loads of `kInFlight` chunks under way at once.
// The threads are whole warps.
template <int kInFlight, class Body, class Tile>
STITCH_DEVICE void run_epilogue(const Body& body, const Tile& tile, int thread, int threads) {
  using Index = typename Body::Index;
  constexpr int kChunks = kChunksIn<Body, Tile>;
  const Index tile_first = assume_nonnegative<Index>(tile.col) / (Body::kVector * Body::kRatio);
  body.sections([&](Index first, Index end, auto section, auto... order) {
    if (end <= tile_first || first >= tile_first + kChunks) return;
    if constexpr (sizeof...(order) > 0) {
      constexpr int kEven = kChunks & -kChunks,
                    kBetween = min_of((decltype(order)::kBetweenRows + ...), kEven);
      constexpr int kSpan = min_of(min_of(8, 16 / Body::kVector), kEven / kBetween);
      down_columns<kSpan, kBetween, kChunks>(tile, tile_first, first, end, section, thread, threads);
    } else if constexpr (WorksInWarps<Body>) {
      along_rows_in_warps<kInFlight>(body, tile, tile_first, first, end, section, thread, threads);
    } else {
      along_rows<kInFlight, kChunks>(tile, tile_first, first, end, section, thread, threads);
    }
  });
}

// For a product that was rounded to fp16 before it was scaled.
template <class Values>
STITCH_DEVICE bool is_any_infinite(const Values& values) {
  float largest = 0;
#pragma unroll
  for (int element = 0; element < max_of(kVectorWidth<Values>, 1); ++element)
    largest = fmaxf(largest, fabsf(element_of(values, element)));
  return __builtin_expect(largest == INFINITY, false);
}

// The bytes of workspace that cuBLASLt gets.
constexpr size_t kLibraryWorkspace = 32 << 20;

enum class Activation { kNone, kRelu, kGeluTanh };

// An epilogue that cuBLASLt has: output = activation(scale * A B + bias + residual), where `residual` is laid
// out as `output` is. An FP8 product may also have scales in memory: two numbers, or with
// `scales_are_vectors` one for each row and each column.
template <class T>
struct LibraryEpilogue {
  Matrix<T> output;
  double scale = 1;
  const T* bias = nullptr;
  const T* residual = nullptr;
  Activation activation = Activation::kNone;
  const float *row_scales = nullptr, *col_scales = nullptr;
  bool scales_are_vectors = false;
};

// TMA multicast: blocks that need the same tile of an operand each load a share of it, for all. Two blocks
// share A or B. For both, a cluster is four blocks down and two across.
enum class Multicast { kNone, kA, kB, kBoth };

// The type in which ClusterSplitKGemm stages its tile for the epilogue. A large one is rounded first, as
// eager rounds its GEMM's output, since reading floats back would take longer than the epilogue's own work.
template <class T, int kTileM, int kSplitK>
using StagedOutput = std::conditional_t<kTileM >= 64 && kSplitK == 1, T, float>;

template <class Body>
struct RowsOf {
  static int64_t of(const Binding& binding) { return Body::bind(binding).matmul().m; }
};

// Chooses a kernel at run time: `Few` while M is at most `kRows`, and `Many` above that.
template <class Body, int kRows, class Few, class Many>
using DispatchByRows = DispatchBySize<RowsOf<Body>, kRows, Few, Many>;

}  // namespace stitch
