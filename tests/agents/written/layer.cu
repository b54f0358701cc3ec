// Strategy: a warp a row, on a transposed weight
// stitch workspace: sizes[0] * 32 * 4
// stitch packed: 32 * 32 * 4
#include <stitch/step.cuh>

namespace {

__global__ void transpose(const float* weight, float* packed) {
  packed[threadIdx.x * 32 + blockIdx.x] = weight[blockIdx.x * 32 + threadIdx.x];
}

__global__ void multiply(const float* x, const float* packed, float* hidden) {
  float sum = 0;
  for (int k = 0; k < 32; ++k) sum += x[blockIdx.x * 32 + k] * packed[k * 32 + threadIdx.x];
  hidden[blockIdx.x * 32 + threadIdx.x] = sum;
}

__global__ void scale(const float* hidden, float* y) {
  const float h = hidden[blockIdx.x * 32 + threadIdx.x];
  float squares = h * h;
  for (int step = 16; step > 0; step /= 2) squares += __shfl_xor_sync(~0u, squares, step);
  y[blockIdx.x * 32 + threadIdx.x] = h / sqrtf(1 + squares);
}

struct Pack : stitch::Step {
  float *weight, *packed;
  void prepare(const stitch::Binding& binding) override {
    weight = binding.buffer<float>(0), packed = binding.buffer<float>(1);
  }
  void launch(cudaStream_t stream) const override { stitch::launch(transpose, {32, 32}, stream, weight, packed); }
};

struct Layer : stitch::Step {
  float *x, *packed, *y, *hidden;
  unsigned rows;
  void prepare(const stitch::Binding& binding) override {
    x = binding.buffer<float>(0), packed = binding.buffer<float>(2), y = binding.buffer<float>(3);
    hidden = static_cast<float*>(binding.workspace);
    rows = binding.sizes[0];
  }
  void launch(cudaStream_t stream) const override {
    stitch::launch(multiply, {rows, 32}, stream, x, packed, hidden);
    stitch::launch(scale, {rows, 32}, stream, hidden, y);
  }
};

}  // namespace

STITCH_STEP(pack, Pack)
STITCH_STEP(layer, Layer)
