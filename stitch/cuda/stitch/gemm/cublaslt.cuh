// GEMM steps that call cuBLASLt. Their workspace starts with the library's own.
#pragma once

#include <stitch/gemm/cublaslt_call.cuh>
#include <stitch/gemm/epilogue_pass.cuh>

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

// The GEMM's output goes to the workspace, and a second kernel runs the generated epilogue over it.
template <class Body, int kAlgorithm>
class CublasLtGemmThenEpilogue : public Step {
  using T = OutputOf<Body>;

 public:
  void prepare(const Binding& binding) override {
    const Body body = Body::bind(binding);
    const auto matmul = body.matmul();
    T* output = reinterpret_cast<T*>(static_cast<char*>(binding.workspace) + kLibraryWorkspace);
    call_.prepare(matmul, {.output = {output, matmul.n, false, matmul.m * matmul.n}}, kAlgorithm,
                  binding.workspace);
    epilogue_ = {body, output, matmul.batch * matmul.m, matmul.n};
  }

  void launch(cudaStream_t stream) const override {
    call_.launch(stream);
    epilogue_.launch(stream);
  }

 private:
  CublasLtCallOf<Body> call_;
  EpiloguePass<Body, 256> epilogue_{};
};

}  // namespace stitch
