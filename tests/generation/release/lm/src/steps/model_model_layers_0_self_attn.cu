// model_model_layers_0_self_attn: max, sub, exp, sum, div, ne, where in one kernel, so that nothing between them is stored.
// Strategy: loops(vector=1, team=1, block=256, windows=1).
#include <stitch/loops.cuh>

namespace {

using namespace stitch;

struct Body {
  using Index = int;

  const float* model_model_layers_0_self_attn_attention_6_ptr;  // [2, 1, length, 12], strides [length * 12, length * 12, 12, 1]
  float* model_model_layers_0_self_attn_attention_18_ptr;  // [2, 1, length, 12], strides [length * 12, length * 12, 12, 1]
  Index length_2;  // 1 to 12

  static Body bind(const Binding& binding) {
    return {
      binding.buffer<const float>(0),
      binding.buffer<float>(1),
      Index(binding.sizes[0]),
    };
  }

  static constexpr int kBlock = 256;
  using Threads = Team<kBlock, 1, false>;
  STITCH_INLINE int64_t teams() const { return length_2 * 2; }

  STITCH_DEVICE void operator()(const Threads& team) const {
    if (!team.live) return;
    [[maybe_unused]] const Index chunk = natural<Index>(team.row);
    Partial<Max<float>, 1> model_model_layers_0_self_attn_attention_7_partial;
#pragma unroll
    for (Index col = team.rank; col < 12; col += 1) {
      const auto model_model_layers_0_self_attn_attention = load(model_model_layers_0_self_attn_attention_6_ptr + (col + chunk * 12));
      // modeling_llama.py:258: attn_output, attn_weights = attention_interface(
      model_model_layers_0_self_attn_attention_7_partial.add(model_model_layers_0_self_attn_attention);
    }
    const auto model_model_layers_0_self_attn_attention_2 = model_model_layers_0_self_attn_attention_7_partial.total(team);
    Partial<Sum<float>, 1> model_model_layers_0_self_attn_attention_11_partial;
#pragma unroll
    for (Index col = team.rank; col < 12; col += 1) {
      const auto model_model_layers_0_self_attn_attention_3 = load(model_model_layers_0_self_attn_attention_6_ptr + (col + chunk * 12));
      const auto model_model_layers_0_self_attn_attention_4 = model_model_layers_0_self_attn_attention_3 - model_model_layers_0_self_attn_attention_2;
      const auto model_model_layers_0_self_attn_attention_5 = op::exp(model_model_layers_0_self_attn_attention_4);
      model_model_layers_0_self_attn_attention_11_partial.add(model_model_layers_0_self_attn_attention_5);
    }
    const auto model_model_layers_0_self_attn_attention_6 = model_model_layers_0_self_attn_attention_11_partial.total(team);
#pragma unroll
    for (Index col = team.rank; col < 12; col += 1) {
      const auto model_model_layers_0_self_attn_attention_7 = op::ne(model_model_layers_0_self_attn_attention_2, -INFINITY);
      const auto model_model_layers_0_self_attn_attention_8 = load(model_model_layers_0_self_attn_attention_6_ptr + (col + chunk * 12));
      const auto model_model_layers_0_self_attn_attention_9 = model_model_layers_0_self_attn_attention_8 - model_model_layers_0_self_attn_attention_2;
      const auto model_model_layers_0_self_attn_attention_10 = op::exp(model_model_layers_0_self_attn_attention_9);
      const auto model_model_layers_0_self_attn_attention_11 = model_model_layers_0_self_attn_attention_10 / model_model_layers_0_self_attn_attention_6;
      const auto model_model_layers_0_self_attn_attention_12 = op::where(model_model_layers_0_self_attn_attention_7, model_model_layers_0_self_attn_attention_11, 0.0f);
      store(model_model_layers_0_self_attn_attention_18_ptr + (col + chunk * 12), model_model_layers_0_self_attn_attention_12);
    }
  }
};

using ThisStep = LoopsStep<Body>;

}  // namespace

STITCH_STEP(model_model_layers_0_self_attn, ThisStep)
