// A full-float32 GEMM or convolution that is emulated on the tensor cores: what comes before its main loop.
//
// The main loop splits A in registers, but reads B's parts from shared memory. So a kernel first splits B
// into the workspace, from any layout. The same kernel copies an A that TMA cannot read where it lies.
//
// Where A is much the smaller, the two change places (swap-AB): the main loop computes the transposed
// product, and reads B once, as it is.
#pragma once

#include <stitch/common/split_float.cuh>
#include <stitch/gemm/epilogue.cuh>

#include <tuple>

namespace stitch {

// The floats of a k-tile.
constexpr int kEmulatedKTile = 32;

inline Matrix<const float> transpose(Matrix<const float> matrix) {
  matrix.transposed = !matrix.transposed;
  return matrix;
}

// A batch of K-major matrices in the workspace, as the GEMM reads them. With two `parts`, each 8 rows of high
// parts are followed by those rows' low parts.
struct PackedRows {
  uint32_t* words;
  int64_t batch, rows, k;
  int parts;

  STITCH_INLINE int64_t pitch() const { return ceil_div(k, kEmulatedKTile) * kEmulatedKTile; }
  STITCH_INLINE int64_t padded_rows() const { return ceil_div(rows, 8) * 8; }
  STITCH_INLINE int64_t all_rows() const { return batch * padded_rows() * parts; }
  STITCH_INLINE uint32_t* end() const { return words + all_rows() * pitch(); }
  STITCH_INLINE uint32_t* row(int64_t matrix, int64_t row, int part) const {
    return words + ((matrix * padded_rows() + row / 8 * 8) * parts + part * 8 + row % 8) * pitch();
  }
};

// The operands of an emulated GEMM. A batch runs as one GEMM, in which each matrix has `batch_rows` rows: its
// `matmul.m`, padded to whole tiles.
struct EmulatedOperands {
  Matmul<float> matmul;
  PackedRows b;
  int batch_rows;

  STITCH_INLINE int a_rows_between_matrices() const { return int(matmul.a.batch_stride / matmul.a.pitch); }

  // An element of the product over the k-tiles from `first` to `end`, by float32 FMAs. It is zero outside.
  template <class Window>
  STITCH_DEVICE float exact(const Window& window, int row, int col, int first, int end) const {
    const int matrix = row / batch_rows;
    row -= matrix * batch_rows;
    if (matrix >= matmul.batch || row >= matmul.m || col >= matmul.n) return 0;
    const int64_t b_step = matmul.b.transposed ? 1 : matmul.b.pitch;
    const float* column =
        matmul.b.data + matrix * matmul.b.batch_stride + col * (matmul.b.transposed ? matmul.b.pitch : 1);
    float sum = 0;
#pragma unroll 1
    for (int k_tile = first; k_tile < end && sum == sum; ++k_tile) {
      const Run run = run_of(window, matrix, row, k_tile);
#pragma unroll 4
      for (int i = 0; i < run.count; ++i) sum = fmaf(run.a ? run.a[i] : 0, column[(run.k + i) * b_step], sum);
    }
    return sum;
  }

  // A row's `count` elements of one k-tile, which starts at `k`. `a` is null in a convolution's padding.
  struct Run {
    const float* a;
    int k, count;
  };

  template <class Window>
  STITCH_DEVICE Run run_of(const Window& window, int matrix, int row, int k_tile) const {
    if constexpr (Window::kRank == 0) {
      const int k = k_tile * kEmulatedKTile;
      return {matmul.a.data + matrix * matmul.a.batch_stride + row * matmul.a.pitch + k, k,
              min_of(kEmulatedKTile, int(matmul.k) - k)};
    } else {
      constexpr int kTilesPerTap = ceil_div(Window::kChannels, kEmulatedKTile);
      const int tap = k_tile / kTilesPerTap, channel = k_tile % kTilesPerTap * kEmulatedKTile;
      const auto corner = window.corner(row), tap_offset = Window::tap_offset(tap);
      int64_t pixel = corner.image;
      bool inside = true;
#pragma unroll
      for (int dim = 0; dim < Window::kRank; ++dim) {
        const int at = corner.at[dim] + tap_offset.at[dim];
        inside &= at >= 0 && at < window.input[dim];
        pixel = pixel * window.input[dim] + at;
      }
      return {inside ? matmul.a.data + pixel * Window::kChannels + channel : nullptr,
              tap * Window::kChannels + channel, min_of(kEmulatedKTile, Window::kChannels - channel)};
    }
  }
};

constexpr int kPackTile = 64, kPackThreads = 256;

// Writes `from`, a batch of [rows, k], to `to`: split if `kSplits`. Under PDL, a weight is read early.
template <CrossTerms kCrossTerms, bool kSplits>
__global__ void __launch_bounds__(kPackThreads)
    pack_rows_kernel(const Matrix<const float> from, const PackedRows to, bool is_weight) {
  constexpr int kStep = kPackThreads / kPackTile, kEach = kPackTile / kStep;
  __shared__ float tile[kPackTile][kPackTile + 1];
  pdl_launch_dependents();
  if (!is_weight) pdl_wait();
  const unsigned across = ceil_div(to.k, kPackTile), down = ceil_div(to.rows, kPackTile);
  const int64_t matrix = blockIdx.x / across / down, top = int64_t(blockIdx.x / across % down) * kPackTile,
                left = int64_t(blockIdx.x % across) * kPackTile;
  const int inner = threadIdx.x % kPackTile, outer = threadIdx.x / kPackTile;

  // A line is a row, or if the matrix is transposed a column.
  const int64_t line = (from.transposed ? left : top) + outer, at = (from.transposed ? top : left) + inner;
  const int64_t lines = from.transposed ? to.k : to.rows, length = from.transposed ? to.rows : to.k;
  const float* source = from.data + matrix * from.batch_stride + line * from.pitch + at;
  const int own_lines = at < length ? int(min_of(lines - line, kPackTile)) : 0;
  auto values =
      per_element<kEach>([&](int i) { return i * kStep < own_lines ? source[i * kStep * from.pitch] : 0.f; });
  if (from.transposed) {
#pragma unroll
    for (int i = 0; i < kEach; ++i) tile[inner][outer + i * kStep] = values[i];
    __syncthreads();
    values = per_element<kEach>([&](int i) { return tile[outer + i * kStep][inner]; });
  }

  pdl_wait();
  const int64_t pitch = to.pitch();
  const int rows = left + inner < pitch ? int(min_of(to.padded_rows() - top, kPackTile)) : 0;
  uint32_t* corner = to.row(matrix, top + outer, 0) + left + inner;
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
    const int group = i * kStep / 8 * 8;
    if (group >= rows) break;
    uint32_t* word = corner + (i * kStep + kSplits * group) * pitch;
    if constexpr (kSplits) {
      const SplitFloat parts = split<kCrossTerms, Side::kB>(values[i]);
      word[0] = parts.high, word[8 * pitch] = parts.low;
    } else {
      word[0] = __float_as_uint(values[i]);
    }
  }
}

// The body that the GEMM gets. `kBatchTile` is the multiple to which a batch's matrices are padded, or 0
// without a batch.
template <class Body, CrossTerms kTerms, bool kCopiesA, int kBatchTile, bool kSwapAB = false>
struct Emulated : Body {
  using Index = typename Body::Index;
  static constexpr CrossTerms kCrossTerms = kTerms;
  static constexpr bool kIsBatched = kBatchTile > 0, kSwaps = kSwapAB;
  static_assert(!kSwaps || !kIsBatched);

  // The GEMM's own workspace, which the packed operands precede.
  uint32_t* workspace;
  Index matrix_rows, padded_matrix_rows;

  static Emulated bind(const Binding& binding) {
    const Body body = Body::bind(binding);
    const int64_t rows = body.matmul().m, tile = max_of(kBatchTile, 1);
    return {body, static_cast<uint32_t*>(binding.workspace), Index(rows), Index(ceil_div(rows, tile) * tile)};
  }

  // What the main loop multiplies.
  Matmul<float> multiplied() const {
    const Matmul<float> plain = Body::matmul();
    if (!kSwaps) return plain;
    return {.a = transpose(plain.b),
            .b = transpose(plain.a),
            .batch = 1,
            .m = plain.n,
            .n = plain.m,
            .k = plain.k};
  }

  // Where A's copy and B's parts lie, from `start`. A matrix that the whole batch shares is packed once.
  static std::pair<PackedRows, PackedRows> packed(const Matmul<float>& matmul, uint32_t* start) {
    const auto count = [&](const Matrix<const float>& matrix) {
      return matrix.batch_stride ? matmul.batch : 1;
    };
    const PackedRows a{start, kCopiesA ? count(matmul.a) : 0, matmul.m, matmul.k, 1};
    return {a, {start ? a.end() : nullptr, count(matmul.b), matmul.n, matmul.k, 2}};
  }

  static int64_t packed_words(const Matmul<float>& matmul) {
    const auto [a, b] = packed(matmul, nullptr);
    return (a.all_rows() + b.all_rows()) * a.pitch();
  }

  EmulatedOperands emulated() const {
    Matmul<float> matmul = multiplied();
    const auto [a, b] = packed(matmul, workspace - packed_words(matmul));
    if (kCopiesA)
      matmul.a = {reinterpret_cast<const float*>(a.words), a.pitch(), false,
                  a.batch > 1 ? a.padded_rows() * a.pitch() : 0};
    return {matmul, b, int(kIsBatched ? padded_matrix_rows : matmul.m)};
  }

  // The batch as one GEMM.
  struct Whole : Matmul<float> {
    EmulatedOperands emulated;
  };

  Whole matmul() const {
    Whole whole{Body::matmul(), emulated()};
    whole.m = whole.batch * padded_matrix_rows;
    whole.batch = 1;
    return whole;
  }

  template <class Visit>
  STITCH_DEVICE void sections(Visit visit) const {
    if constexpr (!kIsBatched) {
      Body::sections(visit);
    } else {
      Body::sections([&](Index first, Index end, auto section, auto... order) {
        const auto without_padding = [=, this](Index row, Index chunk) {
          const Index matrix = unsigned(row) / unsigned(padded_matrix_rows),
                      at = row - matrix * padded_matrix_rows;
          const auto rest = section(matrix * matrix_rows + min_of(at, matrix_rows - 1), chunk);
          return [rest, kept = at < matrix_rows](const auto* product) {
            if (kept) rest(product);
          };
        };
        visit(first, end, without_padding, order...);
      });
    }
  }
};

template <class Body>
concept IsEmulated = requires { Body::kCrossTerms; };

// Packs the operands, and then runs `Gemm`, a GEMM step of the `Emulated` body.
template <class Body, class Gemm>
class PackThen : public Step {
 public:
  void prepare(const Binding& binding) override {
    matmul_ = Body::bind(binding).multiplied();
    std::tie(a_, b_) = Body::packed(matmul_, static_cast<uint32_t*>(binding.workspace));
    Binding rest = binding;
    rest.workspace = b_.end();
    gemm_.prepare(rest);
  }

  void launch(cudaStream_t stream) const override {
    pack<true>(transpose(matmul_.b), b_, matmul_.b_is_weight, stream);
    pack<false>(matmul_.a, a_, false, stream);
    gemm_.launch(stream);
  }

 private:
  template <bool kSplits>
  static void pack(const Matrix<const float>& from, const PackedRows& to, bool is_weight,
                   cudaStream_t stream) {
    const auto blocks = unsigned(to.batch * ceil_div(to.rows, kPackTile) * ceil_div(to.k, kPackTile));
    launch_pdl(pack_rows_kernel<Body::kCrossTerms, kSplits>, {blocks, kPackThreads}, stream, from, to,
               is_weight);
  }

  Matmul<float> matmul_{};
  PackedRows a_{}, b_{};
  Gemm gemm_;
};

}  // namespace stitch
