// model_model_layers_0_post_attention_layernorm: mul, sum, div, add, rsqrt in one kernel, so that nothing between them is stored.
// Strategy: loops(vector=1, team=1, block=256, windows=1).
#include <stitch/loops.cuh>

namespace {

using namespace stitch;

struct Body {
  using Index = int;

  const float* model_model_layers_0_add_ptr;  // [2, length, 8], strides [length * 8, 8, 1]
  const float* model_model_layers_0_post_attention_layernorm_weight_ptr;  // [8], strides [1]
  float* model_model_layers_0_post_attention_layernorm_mul_3_ptr;  // [2, length, 8], strides [length * 8, 8, 1]
  Index length_2;  // 1 to 12

  static Body bind(const Binding& binding) {
    return {
      binding.buffer<const float>(0),
      binding.buffer<const float>(1),
      binding.buffer<float>(2),
      Index(binding.sizes[0]),
    };
  }

  static constexpr int kBlock = 256;
  using Threads = Team<kBlock, 1, false>;
  STITCH_INLINE int64_t teams() const { return length_2 * 2; }

  STITCH_DEVICE void operator()(const Threads& team) const {
    if (!team.live) return;
    [[maybe_unused]] const Index chunk = natural<Index>(team.row);
    Partial<Sum<float>, 1> model_model_layers_0_post_attention_layernorm_sum_partial;
#pragma unroll
    for (Index col = team.rank; col < 8; col += 1) {
      const auto model_model_layers_0_add = load(model_model_layers_0_add_ptr + (col + chunk * 8));
      // modeling_llama.py:65: variance = hidden_states.pow(2).mean(-1, keepdim=True)
      const auto model_model_layers_0_post_attention_layernorm_mul = model_model_layers_0_add * model_model_layers_0_add;
      model_model_layers_0_post_attention_layernorm_sum_partial.add(model_model_layers_0_post_attention_layernorm_mul);
    }
    const auto model_model_layers_0_post_attention_layernorm_sum = model_model_layers_0_post_attention_layernorm_sum_partial.total(team);
    const auto model_model_layers_0_post_attention_layernorm_div = model_model_layers_0_post_attention_layernorm_sum / 8.0f;
    // modeling_llama.py:66: hidden_states = hidden_states * torch.rsqrt(variance + self.variance_epsilon)
    const auto model_model_layers_0_post_attention_layernorm_add = model_model_layers_0_post_attention_layernorm_div + 1e-06f;
    const auto model_model_layers_0_post_attention_layernorm_rsqrt = op::rsqrt(model_model_layers_0_post_attention_layernorm_add);
#pragma unroll
    for (Index col = team.rank; col < 8; col += 1) {
      const auto model_model_layers_0_post_attention_layernorm_weight = load(model_model_layers_0_post_attention_layernorm_weight_ptr + col);
      const auto model_model_layers_0_add_2 = load(model_model_layers_0_add_ptr + (col + chunk * 8));
      const auto model_model_layers_0_post_attention_layernorm_mul_2 = model_model_layers_0_add_2 * model_model_layers_0_post_attention_layernorm_rsqrt;
      // modeling_llama.py:67: return self.weight * hidden_states.to(input_dtype)
      const auto model_model_layers_0_post_attention_layernorm_mul_3 = model_model_layers_0_post_attention_layernorm_weight * model_model_layers_0_post_attention_layernorm_mul_2;
      store(model_model_layers_0_post_attention_layernorm_mul_3_ptr + (col + chunk * 8), model_model_layers_0_post_attention_layernorm_mul_3);
    }
  }
};

using ThisStep = LoopsStep<Body>;

}  // namespace

STITCH_STEP(model_model_layers_0_post_attention_layernorm, ThisStep)
