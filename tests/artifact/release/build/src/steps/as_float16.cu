// as_float16: add, sum, div, sub, mul, rsqrt in one kernel, so that nothing between them is stored.
// Strategy: loops(vector=8, team=8, block=128, windows=1).
#include <stitch/loops.cuh>

namespace {

using namespace stitch;

struct Body {
  using Index = int;

  const fp16* attention_ptr;  // [1, 1, length, 64], strides [length * 64, 64, 64, 1]
  const fp16* x_ptr;  // [length, 64], strides [64, 1]
  fp16* as_float16_ptr;  // [length, 64], strides [64, 1]
  Index length_2;  // 1 to 192

  static Body bind(const Binding& binding) {
    return {
      binding.buffer<const fp16>(0),
      binding.buffer<const fp16>(1),
      binding.buffer<fp16>(2),
      Index(binding.sizes[0]),
    };
  }

  static constexpr int kBlock = 128;
  using Threads = Team<kBlock, 8, true>;
  STITCH_INLINE int64_t teams() const { return length_2; }

  STITCH_DEVICE void operator()(const Threads& team) const {
    [[maybe_unused]] const Index row = natural<Index>(team.row);
    const Index chunk = team.rank;
    Partial<Sum<float>, 8> sum_partial;
    const auto attention_2 = load<8>(attention_ptr + (chunk * 8 + row * 64));
    const auto x = load<8>(x_ptr + (chunk * 8 + row * 64));
    // block.py:15: return nn.functional.layer_norm(mixed[0, 0] + x, [64])
    const auto add = attention_2 + x;
    sum_partial.add(add);
    const auto sum = sum_partial.total(team);
    const auto div = sum / 64.0f;
    Partial<Sum<float>, 8> sum_2_partial;
    const auto sub = add - div;
    const auto mul = sub * sub;
    sum_2_partial.add(mul);
    const auto sum_2 = sum_2_partial.total(team);
    const auto div_2 = sum_2 / 64.0f;
    const auto add_2 = div_2 + 1e-05f;
    const auto rsqrt = op::rsqrt(add_2);
    const auto mul_2 = sub * rsqrt;
    const auto as_float16 = op::cast<fp16>(mul_2);
    if (team.live) {
      store<8>(as_float16_ptr + (chunk * 8 + row * 64), as_float16);
    }
  }
};

using ThisStep = LoopsStep<Body>;

}  // namespace

STITCH_STEP(as_float16, ThisStep)
