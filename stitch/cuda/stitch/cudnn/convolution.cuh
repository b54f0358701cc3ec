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

// From [filters, taps, channels] to [filters, channels, taps].
template <class T>
__global__ void channels_first_kernel(const T* from, T* to, int count, int channels, int taps) {
  pdl_launch_dependents_and_wait();
  if (const int at = blockIdx.x * blockDim.x + threadIdx.x; at < count)
    to[at] = from[(at / (channels * taps) * taps + at % taps) * channels + at / taps % channels];
}

// A convolution whose image and result lie channels first. The library wants its filters so too, and they are
// packed channels last, so the workspace gets a copy.
template <class Body, int kAlgorithm>
class ChannelsFirst : public Step {
  using T = typename Body::Element;
  static constexpr int kThreads = 256;

 public:
  void prepare(const Binding& binding) override {
    const Body body = Body::bind(binding);
    Addresses addresses = body.addresses();
    filters_ = body.problem().tensors[1];
    packed_ = static_cast<const T*>(addresses.tensors[1]);
    addresses.tensors[1] = copy_ =
        reinterpret_cast<T*>(static_cast<char*>(binding.workspace) + kWorkspaceBytes);
    call_.prepare(body.problem(), addresses, binding.workspace);
  }

  void launch(cudaStream_t stream) const override {
    const int count = filters_.shape[0] * filters_.strides[0];
    launch_pdl(channels_first_kernel<T>, {unsigned(ceil_div(count, kThreads)), kThreads}, stream, packed_,
               copy_, count, int(filters_.shape[1]), int(filters_.strides[1]));
    call_.launch(stream);
  }

 private:
  Call<kAlgorithm> call_;
  Tensor filters_{};
  const T* packed_ = nullptr;
  T* copy_ = nullptr;
};

}  // namespace stitch::cudnn
