#include <stitch/step.cuh>

namespace {

__global__ void multiply(const float* x, const float* doubled, float* scaled, int first, int end) {
  const int i = first + blockIdx.x * blockDim.x + threadIdx.x;
  const float factor = doubled[i % 8];
  stitch::await_inputs();
  if (i < end) scaled[i] = x[i] * factor;
}

struct Multiply : stitch::Step {
  float *x, *doubled, *scaled;
  int count;

  void prepare(const stitch::Binding& binding) override {
    x = binding.buffer<float>(0);
    doubled = binding.buffer<float>(1);
    scaled = binding.buffer<float>(2);
    count = binding.sizes[0] * 8;
  }

  // The number of kernels depends on an address, so that some updates of a graph are refused.
  void launch(cudaStream_t stream) const override {
    const int middle = reinterpret_cast<uintptr_t>(x) % 32 ? count / 2 : 0;
    stitch::launch_early(multiply, {unsigned(middle + 63) / 64, 64}, stream, x, doubled, scaled, 0, middle);
    stitch::launch_early(multiply, {unsigned(count - middle + 63) / 64, 64}, stream, x, doubled, scaled,
                         middle, count);
  }
};

}  // namespace

STITCH_STEP(multiply, Multiply)
