// A small GEMM in full float32, batched or not and in any layout, whose time is mostly latency.
//
// It is one launch with no pipeline. A thread sums 4 by 4 products over its share of K, straight from global
// memory, and the block adds up those shares in a fixed order.
#pragma once

#include <stitch/gemm/epilogue.cuh>

namespace stitch {

// A thread loads `kVector` of K at a time. More than one needs operands that are K-major and aligned.
template <class Body, int kRows, int kCols, int kVector>
struct SmallGemmKernel {
  using Index = typename Body::Index;
  static constexpr int kThreads = 256, kSide = 4, kOutputs = kRows * kCols;
  static constexpr int kShares = kThreads / (kOutputs / (kSide * kSide));
  // The padding spreads the shares over the banks.
  static constexpr int kPitch = kOutputs + 4;

  Body body;
  Matmul<float> matmul;
  unsigned down, across;

  STITCH_DEVICE void run(float (&sums)[kShares][kPitch]) const {
    const unsigned matrix = blockIdx.x / (down * across), tile = blockIdx.x % (down * across);
    const Index row = Index(tile / across) * kRows, col = Index(tile % across) * kCols;
    const int share = threadIdx.x % kShares, patch = threadIdx.x / kShares;
    const int own_row = patch / (kCols / kSide) * kSide, own_col = patch % (kCols / kSide) * kSide;
    const Lines a(matmul.a, matrix, row + own_row, matmul.m, !matmul.a.transposed);
    const Lines b(matmul.b, matrix, col + own_col, matmul.n, matmul.b.transposed);
    if (matmul.b_is_weight && own_row == 0) b.prefetch(share, matmul.k);
    if (threadIdx.x < 32) prefetch_columns(body, col, kCols);
    pdl_launch_dependents_and_wait();

    float acc[kSide][kSide] = {};
#pragma unroll 2
    for (Index k = share * kVector; k < Index(matmul.k); k += kShares * kVector) {
      Vec<float, kVector> left[kSide], right[kSide];
#pragma unroll
      for (int i = 0; i < kSide; ++i) left[i] = a.at(i, k), right[i] = b.at(i, k);
#pragma unroll
      for (int term = 0; term < kVector * kSide * kSide; ++term) {
        const int e = term / (kSide * kSide), i = term / kSide % kSide, j = term % kSide;
        acc[i][j] = fmaf(left[i][e], right[j][e], acc[i][j]);
      }
    }
#pragma unroll
    for (int i = 0; i < kSide; ++i)
      store<kSide>(&sums[share][(own_row + i) * kCols + own_col],
                   per_element<kSide>([&](int j) { return acc[i][j]; }));
    __syncthreads();
    for (int output = threadIdx.x; output < kOutputs; output += kThreads) {
      float totals[4] = {};
#pragma unroll
      for (int other = 0; other < kShares; ++other) totals[other % 4] += sums[other][output];
      sums[0][output] = totals[0] + totals[1] + (totals[2] + totals[3]);
    }
    __syncthreads();
    const OutputTile<float, kCols, Index> product{sums[0], kCols, Index(matrix * matmul.m + row), col,
                                                  int(min_of(kRows, Index(matmul.m) - row))};
    run_epilogue<1>(body, product, threadIdx.x, kThreads);
  }

 private:
  // A thread's rows of A or columns of B. Those past the end repeat the last.
  struct Lines {
    const float* starts[kSide];
    Index step;

    STITCH_DEVICE Lines(const Matrix<const float>& operand, unsigned matrix, Index first, Index count,
                        bool is_k_major)
        : step(kVector > 1 || is_k_major ? 1 : Index(operand.pitch)) {
#pragma unroll
      for (int i = 0; i < kSide; ++i)
        starts[i] = operand.data + matrix * operand.batch_stride +
                    min_of(first + i, count - 1) * (is_k_major ? operand.pitch : 1);
    }

    STITCH_DEVICE Vec<float, kVector> at(int line, Index k) const {
      return load<kVector>(starts[line] + k * step);
    }

    STITCH_DEVICE void prefetch(int share, Index depth) const {
      constexpr int kMost = 16384 / kCols;
      for (Index k = share * kSectorFloats; k < min_of(depth, kMost); k += kShares * kSectorFloats) {
#pragma unroll
        for (const float* start : starts) prefetch_to_l1(start + k * step);
      }
    }
  };
};

template <class Kernel>
__global__ void __launch_bounds__(Kernel::kThreads, 2)
    small_gemm_kernel(const __grid_constant__ Kernel kernel) {
  __shared__ __align__(16) float sums[Kernel::kShares][Kernel::kPitch];
  kernel.run(sums);
}

template <class Body, int kRows, int kCols, int kVector>
class SmallGemm : public Step {
  using Kernel = SmallGemmKernel<Body, kRows, kCols, kVector>;

 public:
  void prepare(const Binding& binding) override {
    const Body body = Body::bind(binding);
    const auto matmul = body.matmul();
    kernel_ = {body, matmul, unsigned(ceil_div(matmul.m, kRows)), unsigned(ceil_div(matmul.n, kCols))};
  }

  void launch(cudaStream_t stream) const override {
    const auto blocks = unsigned(kernel_.matmul.batch * kernel_.down * kernel_.across);
    launch_pdl(small_gemm_kernel<Kernel>, {blocks, Kernel::kThreads}, stream, kernel_);
  }

 private:
  Kernel kernel_{};
};

}  // namespace stitch
