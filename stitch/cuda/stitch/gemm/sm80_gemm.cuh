// A GEMM and implicit-GEMM convolution for every GPU from sm_80 on, with cp.async and mma.sync.
//
// A block takes one tile, and several blocks share an SM, so that one's epilogue runs beside another's main
// loop. With split-K, blocks leave float partial sums in the workspace, and a second kernel adds them in a
// fixed order and runs the epilogue.
#pragma once

#include <stitch/gemm/sm80_main_loop.cuh>

namespace stitch::sm80 {

template <class Body, class Loop, int kSplitK>
struct GemmKernel {
  using Index = typename Body::Index;
  using Element = typename Body::Element;
  using Window = WindowOf<Body>;
  using Staged = std::conditional_t<kSplitK == 1, OutputOf<Body>, float>;
  static constexpr int kCols = used_columns<Body, Loop::kCols>(), kPitch = Loop::kCols + 8;
  // Tiles run down bands of this many rows of tiles, so that those in flight share their operands in L2.
  static constexpr unsigned kBand = 8;
  static constexpr int kReduceThreads = 128, kReduceRows = min_of(Loop::kRows, 1024 / Loop::kCols & -4);

  union Storage {
    Loop loop;
    alignas(16) Staged output[kSplitK == 1 ? Loop::kRows : 1][kPitch];
  };

  Body body;
  Matmul<Element> matmul;
  unsigned down, across;
  // [split, column of tiles, row, column]
  float* partials;

  STITCH_DEVICE void multiply(Storage& shared) const {
    const unsigned band = blockIdx.x / (kBand * across), own = blockIdx.x % (kBand * across);
    const unsigned height = min_of(kBand, down - band * kBand), column = own / height;
    const Index row = Index(band * kBand + own % height) * Loop::kRows, col = Index(column) * kCols;
    const int rows = min_of(Loop::kRows, Index(matmul.m) - row), k = matmul.k;
    const unsigned k_tiles = ceil_div(k, Loop::kTileK), split = kSplitK > 1 ? blockIdx.y : 0;
    const auto a = rows_of_a(row + Loop::first_copied_row(), col);
    const MatrixRows<Element, Index, Loop::kCopiesB, Loop::kApart> b(matmul.b, col + Loop::first_copied_row(),
                                                                     min_of(Index(matmul.n), col + kCols));
    typename Loop::Accumulators acc = {};
    prefetch_weights();
    pdl_launch_dependents_and_wait();
    shared.loop.multiply(acc, a, b, k_tiles * split / kSplitK, k_tiles * (split + 1) / kSplitK, k);
    if constexpr (kSplitK > 1) {
      Loop::each_pair(acc, [&](int own_row, int own_col, const Vec<float, 2>& pair) {
        if (own_row < rows) store<2>(partial(split, column, row + own_row) + own_col, pair);
      });
    } else {
      __syncthreads();
      Loop::each_pair(acc, [&](int own_row, int own_col, const Vec<float, 2>& pair) {
        store<2>(&shared.output[own_row][own_col], pair);
      });
      __syncthreads();
      constexpr int kInFlight = min_of(4, ceil_div(Loop::kRows * kCols / Body::kVector, Loop::kThreads));
      run_epilogue<kInFlight>(body,
                              OutputTile<Staged, kCols, Index>{shared.output[0], kPitch, row, col, rows},
                              threadIdx.x, Loop::kThreads);
    }
  }

  STITCH_DEVICE void reduce(float (&sums)[kReduceRows][kPitch]) const {
    constexpr int kQuads = Loop::kCols / 4;
    const unsigned column = blockIdx.x % across;
    const Index row = Index(blockIdx.x / across) * kReduceRows;
    const int rows = min_of(kReduceRows, Index(matmul.m) - row);
    pdl_launch_dependents_and_wait();
#pragma unroll
    for (int first = 0; first < kReduceRows * kQuads; first += kReduceThreads) {
      const unsigned item = min_of(first + threadIdx.x, kReduceRows * kQuads - 1u);
      const int own_row = item / kQuads, own_col = item % kQuads * 4;
      Vec<float, 4> total = 0.0f;
#pragma unroll
      for (int split = 0; split < kSplitK; ++split)
        total = total + load<4>(partial(split, column, row + min_of(own_row, rows - 1)) + own_col);
      if (item == first + threadIdx.x) store<4>(&sums[own_row][own_col], total);
    }
    __syncthreads();
    run_epilogue<1>(body, OutputTile<float, kCols, Index>{sums[0], kPitch, row, Index(column) * kCols, rows},
                    threadIdx.x, kReduceThreads);
  }

 private:
  // In a model the weights come from DRAM, and a few stages cannot hide that. So if they are small, the
  // blocks ask for all of them at once.
  STITCH_DEVICE void prefetch_weights() const {
    constexpr int kLine = 128 / sizeof(Element), kMostLines = 4;
    const int64_t threads = int64_t(gridDim.x) * kSplitK * Loop::kThreads, size = matmul.n * matmul.k;
    if (!matmul.b_is_weight || matmul.b.pitch != matmul.k ||
        size > min_of(threads * kMostLines, 1 << 16) * kLine)
      return;
    const int64_t first = (int64_t(blockIdx.y) * gridDim.x + blockIdx.x) * Loop::kThreads + threadIdx.x;
    for (int64_t at = first * kLine; at < size; at += threads * kLine) prefetch_to_l2(matmul.b.data + at);
  }

  STITCH_DEVICE float* partial(unsigned split, unsigned column, Index row) const {
    return partials + ((split * across + column) * matmul.m + row) * Loop::kCols;
  }

  STITCH_DEVICE auto rows_of_a(Index first, Index col) const {
    if constexpr (Window::kRank == 0) {
      return MatrixRows<Element, Index, Loop::kCopiesA, Loop::kApart>(matmul.a, first, matmul.m);
    } else if constexpr (HasGroups<Body>) {
      return Im2colRows<Element, Index, Loop::kCopiesA, Loop::kApart, Window,
                        Body::kGroups * Window::kChannels>(
          matmul.a.data + col / Body::kGroupFilters * Window::kChannels, body.window(), first, matmul.m);
    } else {
      return Im2colRows<Element, Index, Loop::kCopiesA, Loop::kApart, Window, Window::kChannels>(
          matmul.a.data, body.window(), first, matmul.m);
    }
  }
};

template <class Kernel, int kThreads, int kMinBlocks>
__global__ void __launch_bounds__(kThreads, kMinBlocks) gemm_kernel(const __grid_constant__ Kernel kernel) {
  extern __shared__ __align__(128) char gemm_storage[];
  kernel.multiply(*reinterpret_cast<typename Kernel::Storage*>(gemm_storage));
}

template <class Kernel>
__global__ void __launch_bounds__(Kernel::kReduceThreads)
    add_partials_kernel(const __grid_constant__ Kernel kernel) {
  __shared__ __align__(16) float sums[Kernel::kReduceRows][Kernel::kPitch];
  kernel.reduce(sums);
}

// `kMinBlocks` share an SM's registers. `kSettings` are the rest of a `MainLoop`'s.
template <class Body, int kSplitK, int kMinBlocks, int kTileM, int kTileN, int... kSettings>
class Gemm : public Step {
  using Loop = MainLoop<typename Body::Element, kTileM, kTileN, kSettings...>;
  using Kernel = GemmKernel<Body, Loop, kSplitK>;
  static constexpr size_t kSharedBytes = sizeof(typename Kernel::Storage);
  static_assert(kSharedBytes <= kMaxSharedBytes);

 public:
  void prepare(const Binding& binding) override {
    const Body body = Body::bind(binding);
    const auto matmul = body.matmul();
    kernel_ = {body, matmul, unsigned(ceil_div(matmul.m, kTileM)),
               unsigned(ceil_div(matmul.n, Kernel::kCols)), static_cast<float*>(binding.workspace)};
    allow_shared_bytes(gemm_kernel<Kernel, Loop::kThreads, kMinBlocks>, kSharedBytes);
  }

  void launch(cudaStream_t stream) const override {
    launch_pdl(gemm_kernel<Kernel, Loop::kThreads, kMinBlocks>,
               {{kernel_.down * kernel_.across, kSplitK}, Loop::kThreads, kSharedBytes}, stream, kernel_);
    if constexpr (kSplitK > 1) {
      const unsigned blocks = ceil_div(kernel_.matmul.m, Kernel::kReduceRows) * kernel_.across;
      launch_pdl(add_partials_kernel<Kernel>, {blocks, Kernel::kReduceThreads}, stream, kernel_);
    }
  }

 private:
  Kernel kernel_{};
};

}  // namespace stitch::sm80
