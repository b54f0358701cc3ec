// GEMM steps that call cuBLASLt. Their workspace starts with the library's own.
#pragma once

#include <stitch/gemm/cublaslt_call.cuh>

namespace stitch {

template <class Body>
using CublasLtCallOf = CublasLtCall<typename Body::Element, OutputOf<Body>,
                                    OutputTraits<Body>::kAccumulation == Accumulation::kDirect>;

// One call, with one of the library's epilogues: `Body` also has `LibraryEpilogue<OutputOf<Body>> epilogue()
// const`.
template <class Body, int kAlgorithm>
class CublasLtGemm : public Step {
 public:
  void prepare(const Binding& binding) override {
    const Body body = Body::bind(binding);
    call_.prepare(body.matmul(), body.epilogue(), kAlgorithm, binding.workspace);
  }
  void launch(cudaStream_t stream) const override { call_.launch(stream); }

 private:
  CublasLtCallOf<Body> call_;
};

constexpr int kEpilogueBlock = 128, kEpilogueCols = 256, kEpilogueRows = 16;

template <class Body>
__global__ void __launch_bounds__(kEpilogueBlock)
    epilogue_kernel(const Body body, const OutputOf<Body>* output, int64_t rows, int64_t cols) {
  using Index = typename Body::Index;
  pdl_launch_dependents_and_wait();
  const unsigned across = ceil_div(cols, kEpilogueCols);
  const Index row = Index(blockIdx.x / across) * kEpilogueRows,
              col = Index(blockIdx.x % across) * kEpilogueCols;
  const OutputTile<OutputOf<Body>, kEpilogueCols, Index> tile{output + row * cols + col, Index(cols), row,
                                                              col, int(min_of(rows - row, kEpilogueRows))};
  run_epilogue<4>(body, tile, threadIdx.x, kEpilogueBlock);
}

// The GEMM's output goes to the workspace, and a second kernel runs the generated epilogue over it.
template <class Body, int kAlgorithm>
class CublasLtGemmThenEpilogue : public Step {
  using T = OutputOf<Body>;

 public:
  void prepare(const Binding& binding) override {
    body_ = Body::bind(binding);
    const auto matmul = body_.matmul();
    output_ = reinterpret_cast<T*>(static_cast<char*>(binding.workspace) + kLibraryWorkspace);
    rows_ = matmul.batch * matmul.m;
    cols_ = matmul.n;
    call_.prepare(matmul, {.output = {output_, cols_, false, matmul.m * cols_}}, kAlgorithm,
                  binding.workspace);
  }

  void launch(cudaStream_t stream) const override {
    call_.launch(stream);
    const auto blocks = unsigned(ceil_div(rows_, kEpilogueRows) * ceil_div(cols_, kEpilogueCols));
    launch_pdl(epilogue_kernel<Body>, {blocks, kEpilogueBlock}, stream, body_, output_, rows_, cols_);
  }

 private:
  Body body_{};
  CublasLtCallOf<Body> call_;
  T* output_ = nullptr;
  int64_t rows_ = 0, cols_ = 0;
};

}  // namespace stitch
