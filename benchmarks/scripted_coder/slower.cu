// Strategy: a thread an element, with scattered writes
#include <stitch/common/vec.cuh>

namespace {

using namespace stitch;

constexpr int kSize = 4096, kBlock = 256;

__global__ void mul_kernel(const bf16* x, bf16* mul) {
  const int row = blockIdx.y, column = blockIdx.x * kBlock + threadIdx.x;
  store(mul + column * kSize + row, load(x + row * kSize + column) * 0.5f);
}

struct Scattered : Step {
  const bf16* x;
  bf16* mul;

  void prepare(const Binding& binding) override {
    x = binding.buffer<const bf16>(0);
    mul = binding.buffer<bf16>(1);
  }
  void launch(cudaStream_t stream) const override {
    stitch::launch(mul_kernel, {dim3(kSize / kBlock, kSize), kBlock}, stream, x, mul);
  }
};

}  // namespace

STITCH_STEP(mul, Scattered)
