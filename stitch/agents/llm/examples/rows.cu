// Strategy: a warp a row, which stays in registers
// y = x * rsqrt(mean(x * x) + 1e-6) * weight. Buffers: x bf16[rows, 512], weight bf16[512], y.
#include <stitch/common/reduce.cuh>

namespace {

using namespace stitch;
constexpr int kWidth = 512, kBlock = 128, kVectors = kWidth / (32 * 8);
using Group = RowGroup<kBlock, 32, true>;

__global__ void __launch_bounds__(kBlock) normalise(const bf16* x, const bf16* weight, bf16* y, int rows) {
  const Group group(rows);
  Vec<float, 8> values[kVectors], scales[kVectors];
  for (int i = 0; i < kVectors; ++i) scales[i] = load<8>(weight + (i * 32 + group.rank) * 8);
  pdl_launch_dependents_and_wait();
  Partial<Sum<float>, 8> squares;
  for (int i = 0; i < kVectors; ++i) {
    values[i] = load<8>(x + group.row * kWidth + (i * 32 + group.rank) * 8);
    squares.add(values[i] * values[i]);
  }
  const float factor = op::rsqrt(squares.total(group) / kWidth + 1e-6f);
  for (int i = 0; i < kVectors && group.live; ++i)
    store<8>(y + group.row * kWidth + (i * 32 + group.rank) * 8, values[i] * factor * scales[i]);
}

struct Normalise : Step {
  bf16 *x, *weight, *y;
  int rows;
  void prepare(const Binding& binding) override {
    x = binding.buffer<bf16>(0), weight = binding.buffer<bf16>(1), y = binding.buffer<bf16>(2);
    rows = binding.sizes[0];
  }
  void launch(cudaStream_t stream) const override {
    launch_pdl(normalise, {dim3(ceil_div(rows, Group::kPerBlock)), kBlock}, stream, x, weight, y, rows);
  }
};

}  // namespace

STITCH_STEP(example, Normalise)
