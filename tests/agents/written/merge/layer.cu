// Strategy: a thread a row, so that the projection never leaves its registers
// A language model wrote this file, for the steps `layers` and `div` of model.py.
#include <stitch/common/math.cuh>

namespace {

using namespace stitch;
constexpr int kWidth = 32, kBlock = 128, kPitch = kWidth + 4;

__global__ void __launch_bounds__(kBlock) layer(const float* x, const float* weight, float* y, int rows) {
  // Rows pass through the padded tile, so that global accesses coalesce and no two threads share a bank.
  __shared__ __align__(16) float matrix[kWidth * kWidth], tile[kBlock * kPitch];
  const int first = blockIdx.x * kBlock, col = threadIdx.x % 8 * 4;
  store<8>(matrix + threadIdx.x * 8, load<8>(weight + threadIdx.x * 8));
  pdl_launch_dependents_and_wait();
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const int row = i * 16 + threadIdx.x / 8;
    store<4>(tile + row * kPitch + col, load<4>(x + min(first + row, rows - 1) * kWidth + col));
  }
  __syncthreads();
  const auto own = load<kWidth>(tile + threadIdx.x * kPitch);
  Vec<float, kWidth> projected = 0.0f;
  float squares = 1;
#pragma unroll
  for (int j = 0; j < kWidth; ++j) {
    const auto line = load<kWidth>(matrix + j * kWidth);
#pragma unroll
    for (int k = 0; k < kWidth; ++k) projected[j] += own[k] * line[k];
    squares += projected[j] * projected[j];
  }
  store<kWidth>(tile + threadIdx.x * kPitch, projected * (1 / sqrtf(squares)));
  __syncthreads();
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const int row = i * 16 + threadIdx.x / 8;
    if (first + row < rows) store<4>(y + (first + row) * kWidth + col, load<4>(tile + row * kPitch + col));
  }
}

struct Layer : Step {
  float *x, *weight, *y;
  int rows;
  void prepare(const Binding& binding) override {
    x = binding.buffer<float>(0), weight = binding.buffer<float>(1), y = binding.buffer<float>(2);
    rows = binding.sizes[0];
  }
  void launch(cudaStream_t stream) const override {
    launch_pdl(layer, {dim3(ceil_div(rows, kBlock)), kBlock}, stream, x, weight, y, rows);
  }
};

}  // namespace

STITCH_STEP(layer, Layer)
