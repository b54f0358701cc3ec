// model_model_rotary_emb_sin: sub, maximum, minimum, mul, concat, sin in one kernel, so that nothing between them is stored.
// Strategy: loops(vector=4, team=1, block=256, windows=1).
#include <stitch/loops.cuh>

namespace {

using namespace stitch;

struct Body {
  using Index = int;

  const int64_t* remainder_ptr;  // [length], strides [1]
  const int64_t* padding_ptr;  // [2], strides [1]
  const float* model_model_rotary_emb_inv_freq_ptr;  // [4], strides [1]
  float* model_model_rotary_emb_sin_ptr;  // [2, length, 8], strides [length * 8, 8, 1]
  Index length_2;  // 1 to 12

  static Body bind(const Binding& binding) {
    return {
      binding.buffer<const int64_t>(0),
      binding.buffer<const int64_t>(1),
      binding.buffer<const float>(2),
      binding.buffer<float>(3),
      Index(binding.sizes[0]),
    };
  }

  static constexpr int kBlock = 256;
  using Threads = Team<kBlock, 1, false>;
  STITCH_INLINE int64_t teams() const { return length_2 * 4; }

  STITCH_DEVICE void operator()(const Threads& team) const {
    if (!team.live) return;
    [[maybe_unused]] const Index chunk = natural<Index>(team.row);
    Vec<float, 4> model_model_rotary_emb_concat;
    if ((chunk % 2) * 4 < 4) {
      const auto remainder = load(remainder_ptr + (((chunk / 2) % length_2)));
      const auto padding = load(padding_ptr + ((chunk / (length_2 * 2))));
      const auto sub = op::sub(remainder, padding);
      const auto maximum = op::maximum(sub, int64_t(0));
      const auto minimum = op::minimum(maximum, int64_t(11));
      const auto model_model_rotary_emb_as_float32 = op::cast<float>(minimum);
      const auto model_model_rotary_emb_inv_freq = load<4>(model_model_rotary_emb_inv_freq_ptr);
      // modeling_llama.py:111: freqs = position_ids[..., None].float() * self.inv_freq.to(device=x.device, dtype=torch.float)
      const auto model_model_rotary_emb_mul = model_model_rotary_emb_as_float32 * model_model_rotary_emb_inv_freq;
      model_model_rotary_emb_concat = model_model_rotary_emb_mul;
    } else {
      const auto remainder_2 = load(remainder_ptr + (((chunk / 2) % length_2)));
      const auto padding_2 = load(padding_ptr + ((chunk / (length_2 * 2))));
      const auto sub_2 = op::sub(remainder_2, padding_2);
      const auto maximum_2 = op::maximum(sub_2, int64_t(0));
      const auto minimum_2 = op::minimum(maximum_2, int64_t(11));
      const auto model_model_rotary_emb_as_float32_2 = op::cast<float>(minimum_2);
      const auto model_model_rotary_emb_inv_freq_2 = load<4>(model_model_rotary_emb_inv_freq_ptr);
      const auto model_model_rotary_emb_mul_2 = model_model_rotary_emb_as_float32_2 * model_model_rotary_emb_inv_freq_2;
      model_model_rotary_emb_concat = model_model_rotary_emb_mul_2;
    }
    // modeling_llama.py:114: sin = emb.sin() * self.attention_scaling
    const auto model_model_rotary_emb_sin = op::sin(model_model_rotary_emb_concat);
    store<4>(model_model_rotary_emb_sin_ptr + (chunk * 4), model_model_rotary_emb_sin);
  }
};

using ThisStep = LoopsStep<Body>;

}  // namespace

STITCH_STEP(model_model_rotary_emb_sin, ThisStep)
