// The plain GEMM that stands in, on the CPU, for cuBLASLt and for the tensor-core main loops.
#pragma once

#include <shim/scheduler.h>
#include <stitch/gemm/emulated.cuh>

#include <algorithm>
#include <vector>

namespace stitch::plain {

template <class T>
using Real = std::conditional_t<std::is_same_v<T, double>, double, float>;

// Widens `count` rows of one matrix of a batch, from `first`, into dense rows of length `k`.
template <class T>
void widen_rows(std::vector<Real<T>>& dense, const T* data, int64_t row_stride, int64_t k_stride,
                int64_t first, int64_t count, int64_t k) {
  dense.resize(count * k);
  for (int64_t row = 0; row < count; ++row) {
    const T* from = data + (first + row) * row_stride;
    Real<T>* to = dense.data() + row * k;
    if (k_stride == 1) {
      for (int64_t i = 0; i < k; ++i) to[i] = widen(from[i]);
    } else {
      for (int64_t i = 0; i < k; ++i) to[i] = widen(from[i * k_stride]);
    }
  }
}

// One matrix of the batch's output, dense and row-major.
template <class T>
std::vector<Real<T>> multiply(const Matmul<T>& matmul, int64_t batch) {
  constexpr int kCols = 4;
  const auto [a, b] = std::pair(matmul.a, matmul.b);
  const int64_t k = matmul.k;
  std::vector<Real<T>> result(matmul.m * matmul.n), left, right;
  widen_rows(left, a.data + batch * a.batch_stride, a.transposed ? 1 : a.pitch, a.transposed ? a.pitch : 1, 0,
             matmul.m, k);
  const BlockScales& scales = matmul.scales;
  for (int64_t i = 0; scales.a && i < matmul.m * k; ++i) left[i] *= scales.of_row(i / k, i % k / kScaleBlock);
  for (int64_t col = 0; col < matmul.n; col += kCols) {
    const int64_t cols = min_of(kCols, matmul.n - col);
    widen_rows(right, b.data + batch * b.batch_stride, b.transposed ? b.pitch : 1, b.transposed ? 1 : b.pitch,
               col, cols, k);
    for (int64_t i = 0; scales.b && i < cols * k; ++i)
      right[i] *= scales.of_col(col + i / k, i % k / kScaleBlock);
    right.resize(kCols * k);
    for (int64_t row = 0; row < matmul.m; ++row) {
      const Real<T>*x = left.data() + row * k, *y = right.data();
      Real<T> s0 = 0, s1 = 0, s2 = 0, s3 = 0;
#pragma omp simd reduction(+ : s0, s1, s2, s3)
      for (int64_t i = 0; i < k; ++i) {
        s0 += x[i] * y[i];
        s1 += x[i] * y[k + i];
        s2 += x[i] * y[2 * k + i];
        s3 += x[i] * y[3 * k + i];
      }
      const Real<T> sums[kCols] = {s0, s1, s2, s3};
      for (int j = 0; j < cols; ++j) result[row * matmul.n + col + j] = sums[j];
    }
  }
  return result;
}

// A convolution's A operand, written out.
template <class T, class Window>
std::vector<T> im2col(const Matmul<T>& matmul, const Window& window) {
  std::vector<T> stored(matmul.m * matmul.k, narrow<T>(0));
  for (int64_t run = 0; run < matmul.m * Window::kTaps; ++run) {
    const auto corner = window.corner(run / Window::kTaps),
               tap_offset = Window::tap_offset(run % Window::kTaps);
    int64_t pixel = corner.image;
    bool inside = true;
    for (int dim = 0; dim < Window::kRank; ++dim) {
      const int at = corner.at[dim] + tap_offset.at[dim];
      inside &= at >= 0 && at < window.input[dim];
      pixel = pixel * window.input[dim] + at;
    }
    if (inside)
      std::copy_n(matmul.a.data + pixel * Window::kChannels, Window::kChannels,
                  &stored[run * Window::kChannels]);
  }
  return stored;
}

template <class Body, class T>
void scale_rows(std::vector<float>& result, const Matmul<T>& matmul) {
  std::vector<float> values;
  for (int64_t row = 0; row < matmul.m; ++row) {
    widen_rows(values, matmul.a.data, matmul.a.pitch, 1, row, 1, matmul.k);
    float squares = 0;
    for (const float value : values) squares += value * value;
    for (int64_t col = 0; col < matmul.n; ++col) result[row * matmul.n + col] *= Body::row_scale(squares);
  }
}

// The factors that the tensor cores take from split floats: one high part, and two for the cross terms.
template <CrossTerms kCrossTerms, Side kSide>
struct SplitRows {
  std::vector<float> high, cross;

  explicit SplitRows(int64_t count) : high(count), cross(2 * count) {}

  void set(int64_t i, SplitFloat parts) {
    detail::unpack<float>(parts.high, &high[i]);
    if constexpr (kCrossTerms == CrossTerms::kPaired) return detail::unpack<bf16>(parts.low, &cross[2 * i]);
    detail::unpack<float>(parts.low, &cross[2 * i + (kSide == Side::kB)]);
    cross[2 * i + (kSide == Side::kA)] = high[i];
  }
};

// The output of an emulated GEMM, from the parts that the tensor cores would get.
template <class Body>
std::vector<float> emulate(const Body& body) {
  const EmulatedOperands operands = body.emulated();
  const auto window = window_of(body);
  Matmul<float> matmul = operands.matmul;
  std::vector<float> gathered;
  int k_tiles = ceil_div(matmul.k, kEmulatedKTile);
  if constexpr (WindowOf<Body>::kRank > 0) {
    gathered = im2col(matmul, window);
    matmul.a.data = gathered.data();
    k_tiles = window.kTaps * ceil_div(window.kChannels, kEmulatedKTile);
  }
  const int64_t m = matmul.m, n = matmul.n, k = matmul.k;
  SplitRows<Body::kCrossTerms, Side::kA> left(m * k);
  SplitRows<Body::kCrossTerms, Side::kB> right(n * k);
  const auto product = [&](const std::vector<float>& a, const std::vector<float>& b, int64_t depth) {
    return multiply<float>({{a.data(), depth}, {b.data(), depth, true}, 1, m, n, depth}, 0);
  };
  std::vector<float> result(matmul.batch * operands.batch_rows * n);
  for (int64_t matrix = 0; matrix < matmul.batch; ++matrix) {
    for (int64_t row = 0; row < m; ++row) {
      const float* from = matmul.a.data + matrix * matmul.a.batch_stride + row * matmul.a.pitch;
      for (int64_t i = 0; i < k; ++i) left.set(row * k + i, split<Body::kCrossTerms, Side::kA>(from[i]));
    }
    const int64_t own_b = operands.b.batch > 1 ? matrix : 0, top = matrix * operands.batch_rows;
    for (int64_t col = 0; col < n; ++col) {
      const uint32_t *high = operands.b.row(own_b, col, 0), *low = operands.b.row(own_b, col, 1);
      for (int64_t i = 0; i < k; ++i) right.set(col * k + i, {high[i], low[i]});
    }
    const auto high = product(left.high, right.high, k), cross = product(left.cross, right.cross, 2 * k);
    for (int64_t i = 0; i < m * n; ++i) {
      float sum[] = {(high[i] + cross[i]) * kSplitProductScale};
      redo_overflows(sum, [&](int) { return operands.exact(window, top + i / n, i % n, 0, k_tiles); });
      result[Body::kSwaps ? i % n * m + i / n : top * n + i] = sum[0];
    }
  }
  return result;
}

// The output of a GEMM or a convolution whose operands are plain matrices.
template <bool kAppliesNorm>
struct DenseProduct {
  template <IsEmulated Body>
  static auto of(const Body& body) {
    return emulate(body);
  }

  template <class Body>
  static auto of(const Body& body) {
    auto matmul = body.matmul();
    std::vector<typename Body::Element> gathered;
    if constexpr (WindowOf<Body>::kRank > 0) {
      gathered = im2col(matmul, body.window());
      matmul.a.data = gathered.data();
    }
    auto result = multiply(matmul, 0);
    if constexpr (kAppliesNorm) scale_rows<Body>(result, matmul);
    return result;
  }
};

// Only an epilogue whose lanes work together needs the shim's threads, which are slow.
template <class Body, class Tile>
void finish_tile(const Body& body, const Tile& tile) {
  if constexpr (WorksInWarps<Body>) {
    constexpr int kThreads = 96;
    const auto thread = shim::Work::of([&] { run_epilogue<2>(body, tile, threadIdx.x, kThreads); });
    const std::string failure = shim::run_grid(1, kThreads, 0, thread);
    thread.destroy(thread.closure);
    if (!failure.empty()) shim::fail(failure.c_str());
  } else {
    constexpr int kThreads = 3;
    for (int thread = 0; thread < kThreads; ++thread) run_epilogue<2>(body, tile, thread, kThreads);
  }
}

// Runs the generated epilogue on one tile at a time, held as `Staged`, so that a read outside the tile shows.
template <class Body, class Staged, int kTileM, int kTileN, class Product = DenseProduct<false>>
class TiledGemm : public Step {
 public:
  void prepare(const Binding& binding) override { body_ = Body::bind(binding); }

  void launch(cudaStream_t stream) const override {
    shim::enqueue(stream, [body = body_] {
      using Index = typename Body::Index;
      const auto matmul = body.matmul();
      const auto result = Product::of(body);
      std::vector<Staged> staged(kTileM * kTileN);
      for (Index row = 0; row < matmul.m; row += kTileM) {
        for (Index col = 0; col < matmul.n; col += kTileN) {
          const int rows = int(min_of(kTileM, matmul.m - row));
          for (int i = 0; i < rows * kTileN; ++i) {
            const Index at = col + i % kTileN;
            staged[i] = narrow<Staged>(at < matmul.n ? result[(row + i / kTileN) * matmul.n + at] : 0);
          }
          const OutputTile<Staged, kTileN, Index> tile{staged.data(), kTileN, row, col, rows};
          finish_tile(body, tile);
        }
      }
    });
  }

 private:
  Body body_{};
};

}  // namespace stitch::plain
