// A generated epilogue as a kernel of its own, over the output that a library has stored.
#pragma once

#include <stitch/gemm/epilogue.cuh>

namespace stitch {

template <class Pass>
__global__ void __launch_bounds__(Pass::kThreads) epilogue_pass_kernel(const __grid_constant__ Pass pass) {
  pdl_launch_dependents_and_wait();
  pass.run();
}

// `output` is dense, of `rows` by `cols`. A block takes `kCols` of its columns.
template <class Body, int kCols>
struct EpiloguePass {
  static constexpr int kThreads = 128, kRows = 4096 / kCols;

  Body body;
  const OutputOf<Body>* output;
  int64_t rows, cols;

  void launch(cudaStream_t stream) const {
    const auto blocks = unsigned(ceil_div(rows, kRows) * ceil_div(cols, kCols));
    launch_pdl(epilogue_pass_kernel<EpiloguePass>, {blocks, kThreads}, stream, *this);
  }

  STITCH_DEVICE void run() const {
    using Index = typename Body::Index;
    const unsigned across = ceil_div(cols, kCols);
    const Index row = Index(blockIdx.x / across) * kRows, col = Index(blockIdx.x % across) * kCols;
    const OutputTile<OutputOf<Body>, kCols, Index> tile{output + row * cols + col, Index(cols), row, col,
                                                        int(min_of(rows - row, kRows))};
    run_epilogue<4>(body, tile, threadIdx.x, kThreads);
  }
};

}  // namespace stitch
