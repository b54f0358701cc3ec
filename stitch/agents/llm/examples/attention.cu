// Strategy: an online softmax over tiles of keys, so that no score reaches memory
// y = softmax(q @ k^T / 4) @ v. Buffers: q, k, v and y, each float[2, length, 16].
#include <stitch/common/reduce.cuh>

namespace {

using namespace stitch;
constexpr int kWidth = 16, kTile = 32;
using Row = Vec<float, kWidth>;

__global__ void attend(const float* q, const float* k, const float* v, float* y, int length) {
  __shared__ __align__(16) float keys[kTile][kWidth], values[kTile][kWidth];
  const int own = blockIdx.x * kTile + threadIdx.x, head = blockIdx.y * length;
  // A thread past the end repeats the last row, since it must reach every barrier.
  const Row query = load<kWidth>(q + (head + min(own, length - 1)) * kWidth) * 0.25f;
  float largest = lowest<float>(), total = 0;
  Row sum = 0.0f;
  for (int first = 0; first < length; first += kTile) {
    const int at = (head + min(first + int(threadIdx.x), length - 1)) * kWidth;
    __syncthreads();
    store<kWidth>(keys[threadIdx.x], load<kWidth>(k + at));
    store<kWidth>(values[threadIdx.x], load<kWidth>(v + at));
    __syncthreads();
    float scores[kTile], next = largest;
#pragma unroll
    for (int j = 0; j < kTile; ++j) {
      scores[j] = first + j < length ? 0.0f : lowest<float>();
      for (int d = 0; d < kWidth; ++d) scores[j] += query[d] * keys[j][d];
      next = op::maximum(next, scores[j]);
    }
    const float rescale = op::exp(largest - next);
    largest = next, total *= rescale, sum = sum * rescale;
#pragma unroll
    for (int j = 0; j < kTile; ++j) {
      const float weight = op::exp(scores[j] - largest);
      total += weight, sum = sum + load<kWidth>(values[j]) * weight;
    }
  }
  if (own < length) store<kWidth>(y + (head + own) * kWidth, sum / total);
}

struct Attend : Step {
  float* buffers[4];
  int length;
  void prepare(const Binding& binding) override {
    for (int i = 0; i < 4; ++i) buffers[i] = binding.buffer<float>(i);
    length = binding.sizes[0];
  }
  void launch(cudaStream_t stream) const override {
    const auto [q, k, v, y] = buffers;
    stitch::launch(attend, {dim3(ceil_div(length, kTile), 2), kTile}, stream, q, k, v, y, length);
  }
};

}  // namespace

STITCH_STEP(example, Attend)
