// Strategy: 64 by 64 tiles through shared memory
#include <stitch/common/vec.cuh>

namespace {

using namespace stitch;

constexpr int kSize = 4096, kTile = 64, kBlock = 256, kWidth = 8;
constexpr int kRowsAPass = kBlock * kWidth / kTile;

__global__ void mul_kernel(const bf16* x, bf16* mul) {
  __shared__ float tile[kTile][kTile + 1];  // padded, so that a column is spread over the banks
  const int row = threadIdx.x / (kTile / kWidth), column = threadIdx.x % (kTile / kWidth) * kWidth;
  x += blockIdx.y * kTile * kSize + blockIdx.x * kTile;
  mul += blockIdx.x * kTile * kSize + blockIdx.y * kTile;

#pragma unroll
  for (int first = 0; first < kTile; first += kRowsAPass) {
    const auto values = load<kWidth>(x + (first + row) * kSize + column);
#pragma unroll
    for (int element = 0; element < kWidth; ++element) tile[first + row][column + element] = values[element];
  }
  __syncthreads();
#pragma unroll
  for (int first = 0; first < kTile; first += kRowsAPass) {
    const auto values = per_element<kWidth>([&](int element) { return tile[column + element][first + row] * 0.5f; });
    store<kWidth>(mul + (first + row) * kSize + column, values);
  }
}

struct Tiled : Step {
  const bf16* x;
  bf16* mul;

  void prepare(const Binding& binding) override {
    x = binding.buffer<const bf16>(0);
    mul = binding.buffer<bf16>(1);
  }
  void launch(cudaStream_t stream) const override {
    stitch::launch(mul_kernel, {dim3(kSize / kTile, kSize / kTile), kBlock}, stream, x, mul);
  }
};

}  // namespace

STITCH_STEP(mul, Tiled)
