// Strategy: a thread slides a window of registers along the rows, so that each input is loaded once
// y[t] = tanh(sum over j of x[t + j - 1] * taps[j]), with zeros outside.
// Buffers: x float[rows, 128], taps float[3, 128], y float[rows, 128].
#include <stitch/common/math.cuh>

namespace {

using namespace stitch;
constexpr int kChannels = 128, kTaps = 3, kRun = 8;

__global__ void filter(const float* x, const float* taps, float* y, int rows) {
  const int channel = threadIdx.x * 4, first = blockIdx.x * kRun;
  Vec<float, 4> weights[kTaps], window[kRun + kTaps - 1];
  for (int j = 0; j < kTaps; ++j) weights[j] = load<4>(taps + j * kChannels + channel);
  pdl_launch_dependents_and_wait();
  // All loads are in flight before the first is used. One outside the tensor reads its edge, and gives zero.
#pragma unroll
  for (int i = 0; i < kRun + kTaps - 1; ++i) {
    const int row = first + i - 1, inside = min(max(row, 0), rows - 1);
    window[i] = load<4>(x + inside * kChannels + channel, row == inside);
  }
#pragma unroll
  for (int i = 0; i < kRun; ++i) {
    Vec<float, 4> sum = 0.0f;
    for (int j = 0; j < kTaps; ++j) sum = sum + window[i + j] * weights[j];
    if (first + i < rows) store<4>(y + (first + i) * kChannels + channel, op::tanh(sum));
  }
}

struct Filter : Step {
  float *x, *taps, *y;
  int rows;
  void prepare(const Binding& binding) override {
    x = binding.buffer<float>(0), taps = binding.buffer<float>(1), y = binding.buffer<float>(2);
    rows = binding.sizes[0];
  }
  void launch(cudaStream_t stream) const override {
    launch_pdl(filter, {dim3(ceil_div(rows, kRun)), kChannels / 4}, stream, x, taps, y, rows);
  }
};

}  // namespace

STITCH_STEP(example, Filter)
