// A convolution by cuDNN. One without an epilogue is a call `Alone`.
#pragma once

#include <stitch/cudnn/call.cuh>
#include <stitch/gemm/epilogue_pass.cuh>

namespace stitch::cudnn {

// A convolution's output goes to the workspace, channels last, and a second kernel runs the generated
// epilogue over it in tiles of `kCols` filters.
template <class Body, int kAlgorithm, int kCols>
class ThenEpilogue : public Step {
 public:
  void prepare(const Binding& binding) override {
    const Body body = Body::bind(binding);
    const Problem problem = body.problem();
    const Tensor& output = problem.tensors[2];
    const auto* stored =
        reinterpret_cast<OutputOf<Body>*>(static_cast<char*>(binding.workspace) + kWorkspaceBytes);
    Addresses addresses = body.addresses();
    addresses.tensors[2] = stored;
    call_.prepare(problem, addresses, binding.workspace);
    epilogue_ = {body, stored, output.shape[0] * output.strides[0] / output.shape[1], output.shape[1]};
  }

  void launch(cudaStream_t stream) const override {
    call_.launch(stream);
    epilogue_.launch(stream);
  }

 private:
  Call<kAlgorithm> call_;
  EpiloguePass<Body, kCols> epilogue_{};
};

}  // namespace stitch::cudnn
