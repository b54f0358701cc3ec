// What every matmul shares: its operands, and running a generated epilogue over a tile of the product.
//
// A matmul's `Body` holds the step's pointers and sizes, and has:
//   using Element;  static Body bind(const Binding&);  Matmul<Element> matmul() const;
//   kVector, kRatio     a chunk is kVector columns of a result, made from kVector * kRatio of the product
//   template <class Visit> void sections(Visit visit) const;
// `sections` calls `visit(first chunk, end chunk, section)` for each result, and adds `DownColumns` for one
// that lies so. `section(row, chunk)` issues the loads that do not depend on the product, and returns a
// function that takes the product's row and finishes. The two halves let a thread keep several chunks' loads
// in flight. It may also have:
//   using Window;  Window window() const;      the product is a convolution (see conv/window.cuh)
//   static float row_scale(float squares);     each row of `a` counts times this of its sum of squares. Only
//                                              SkinnyGemm applies it; others go in RmsNormThen
//                                              (gemm/rmsnorm_prologue.cuh)
#pragma once

#include <stitch/common/reduce.cuh>
#include <stitch/conv/window.cuh>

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

// [batch, m, k] times [batch, k, n].
template <class T>
struct Matmul {
  Matrix<const T> a, b;
  int64_t batch, m, n, k;
  bool b_is_weight;
  bool allow_tf32;
};

template <class Body>
concept HasNorm = requires { &Body::row_scale; };

// The part of the product that is at hand: `rows` by `kCols` from (`row`, `col`), with `data` at that corner.
template <class T, int kWidth, class Index>
struct ProductTile {
  static constexpr int kCols = kWidth;
  const T* data;
  Index pitch;
  Index row, col;
  int rows;

  // These take a row of the tile.
  STITCH_DEVICE bool has(int own) const { return own < rows; }
  STITCH_DEVICE Index nearest_row(int own) const { return row + min_of(own, rows - 1); }
  STITCH_DEVICE const T* product_of(int own) const { return data + own * pitch - col; }
};

// Neighbouring threads take neighbouring chunks.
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
      rest(tile.product_of(row));
  };
  for (int item = thread; item < tile.rows * kChunks; item += kInFlight * threads) {
    [&]<int... kTurn>(std::integer_sequence<int, kTurn...>) {
      const decltype(start(0)) started[] = {start(item + kTurn * threads)...};
      (finish(item + kTurn * threads, started[kTurn]), ...);
    }(std::make_integer_sequence<int, kInFlight>());
  }
}

// A warp writes one run of memory. A thread takes `kSpan` chunks of its row, which share their index sums.
template <int kSpan, int kBetween, int kChunks, class Tile, class Index, class Section>
STITCH_DEVICE void down_columns(const Tile& tile, Index tile_first, Index first, Index end, Section section,
                                int thread, int threads) {
  constexpr unsigned kRun = 32 / kBetween, kGroup = kSpan * kBetween, kGroups = kChunks / kGroup;
  for (unsigned item = thread; item < ceil_div(max_of(tile.rows, 0), kRun) * kGroups * 32; item += threads) {
    const int own_row = item / (32 * kGroups) * kRun + item % 32 / kBetween;
    if (!tile.has(own_row)) continue;
    const Index row = assume_nonnegative<Index>(tile.nearest_row(own_row)), phase = item % kBetween;
    const Index base = assume_nonnegative<Index>((tile_first / Index(kGroup) + item / 32 % kGroups) * kGroup);
    const auto* product = tile.product_of(own_row);
    if (base >= first && base + Index(kGroup) <= end) {
      [&]<int... kTurn>(std::integer_sequence<int, kTurn...>) {
        const decltype(section(row, base)) started[] = {section(row, base | kTurn * kBetween | phase)...};
        (started[kTurn](product), ...);
      }(std::make_integer_sequence<int, kSpan>());
    } else if (first % kGroup != 0 || end % kGroup != 0) {
#pragma unroll 1
      for (Index chunk = base + phase; chunk < min_of(base + Index(kGroup), end); chunk += kBetween) {
        if (chunk >= first) section(row, chunk)(product);
      }
    }
  }
}

// A result runs down the columns, and `kChunks` lie between two of its rows.
template <int kChunks>
struct DownColumns {
  static constexpr int kBetweenRows = kChunks;
};

template <int kInFlight, class Body, class Tile>
STITCH_DEVICE void run_epilogue(const Body& body, const Tile& tile, int thread, int threads) {
  using Index = typename Body::Index;
  constexpr int kChunks = Tile::kCols / (Body::kVector * Body::kRatio);
  const Index tile_first = assume_nonnegative<Index>(tile.col) / (Body::kVector * Body::kRatio);
  body.sections([&](Index first, Index end, auto section, auto... order) {
    if (end <= tile_first || first >= tile_first + kChunks) return;
    if constexpr (sizeof...(order) > 0) {
      constexpr int kEven = kChunks & -kChunks,
                    kBetween = min_of((decltype(order)::kBetweenRows + ...), kEven);
      constexpr int kSpan = min_of(min_of(8, 16 / Body::kVector), kEven / kBetween);
      down_columns<kSpan, kBetween, kChunks>(tile, tile_first, first, end, section, thread, threads);
    } else {
      along_rows<kInFlight, kChunks>(tile, tile_first, first, end, section, thread, threads);
    }
  });
}

constexpr size_t kLibraryWorkspace = 32 << 20;

enum class Activation { kNone, kRelu, kGeluTanh };

// output = activation(scale * product + bias + residual), where `residual` is laid out as `output` is.
template <class T>
struct LibraryEpilogue {
  Matrix<T> output;
  double scale = 1;
  const T* bias = nullptr;
  const T* residual = nullptr;
  Activation activation = Activation::kNone;
};

// Two blocks of a cluster may load half of one operand each, and share it.
enum class Multicast { kNone, kA, kB };

// How the streaming matmul hands its tile to the epilogue. A large one is rounded first, as eager rounds its
// product, since reading floats back would take longer than the epilogue's own work.
template <class T, int kTileM, int kSplitK>
using HeldProduct = std::conditional_t<kTileM >= 64 && kSplitK == 1, T, float>;

// `Few` while the product has at most `kRows` rows, and `Many` above that.
template <class Body, int kRows, class Few, class Many>
class DispatchByRows : public Step {
 public:
  void prepare(const Binding& binding) override {
    chosen_ = Body::bind(binding).matmul().m <= kRows ? static_cast<Step*>(&few_) : &many_;
    chosen_->prepare(binding);
  }
  void launch(cudaStream_t stream) const override { chosen_->launch(stream); }

 private:
  Few few_;
  Many many_;
  Step* chosen_ = nullptr;
};

}  // namespace stitch
