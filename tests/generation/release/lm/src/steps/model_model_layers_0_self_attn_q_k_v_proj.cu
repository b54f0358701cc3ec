// model_model_layers_0_self_attn_q_k_v_proj: matmul, with mul, neg, concat, add, scatter done while the product is on chip.
// Strategy: cublaslt(algorithm=0).
#include <stitch/library_matmul.cuh>

namespace {

using namespace stitch;

struct Body {
  using Index = int;

  const float* model_model_layers_0_input_layernorm_mul_3_ptr;  // [2, length, 8], strides [length * 8, 8, 1]
  const float* model_model_layers_0_self_attn_q_k_v_proj_weight_ptr;  // [24, 8], strides [8, 1]
  const float* model_model_rotary_emb_cos_ptr;  // [2, length, 8], strides [length * 8, 8, 1]
  const float* model_model_rotary_emb_sin_ptr;  // [2, length, 8], strides [length * 8, 8, 1]
  const float* keys_0_ptr;  // [2, 1, 12, 8], strides [96, 96, 8, 1]
  const int64_t* remainder_ptr;  // [length], strides [1]
  const float* values_0_ptr;  // [2, 1, 12, 8], strides [96, 96, 8, 1]
  float* model_model_layers_0_self_attn_add_ptr;  // [2, 1, length, 8], strides [length * 8, length * 8, 8, 1]
  float* model_model_layers_0_self_attn_scatter_ptr;  // [2, 1, 12, 8], strides [96, 96, 8, 1]
  float* model_model_layers_0_self_attn_scatter_2_ptr;  // [2, 1, 12, 8], strides [96, 96, 8, 1]
  Index length_2;  // 1 to 12
  int32_t* fault;

  static Body bind(const Binding& binding) {
    return {
      binding.buffer<const float>(0),
      binding.buffer<const float>(1),
      binding.buffer<const float>(2),
      binding.buffer<const float>(3),
      binding.buffer<const float>(4),
      binding.buffer<const int64_t>(5),
      binding.buffer<const float>(6),
      binding.buffer<float>(7),
      binding.buffer<float>(8),
      binding.buffer<float>(9),
      Index(binding.sizes[0]),
      binding.fault,
    };
  }

  using Element = float;
  Matmul<Element> matmul() const {
    return {.a = {model_model_layers_0_input_layernorm_mul_3_ptr, 8, false, 0},
            .b = {model_model_layers_0_self_attn_q_k_v_proj_weight_ptr, 8, true, 0},
            .batch = 1, .m = length_2 * 2, .n = 24, .k = 8,
            .b_is_weight = true, .allow_tf32 = false};
  }

  STITCH_DEVICE auto write_model_model_layers_0_self_attn_add(Index row, Index chunk) const {
    const auto model_model_rotary_emb_cos = load<4>(model_model_rotary_emb_cos_ptr + (chunk * 4 + row * 8));
    const auto model_model_rotary_emb_sin = load<4>(model_model_rotary_emb_sin_ptr + (chunk * 4 + row * 8));
    return [=, this](const auto* product) {
      const auto model_model_layers_0_self_attn_q_k_v_proj = load<4>(product + (chunk * 4));
      // layer.py:856: return func(*args, **kwargs)
      const auto model_model_layers_0_self_attn_mul = model_model_layers_0_self_attn_q_k_v_proj * model_model_rotary_emb_cos;
      Vec<float, 4> model_model_layers_0_self_attn_concat;
      if (chunk * 4 < 4) {
        const auto model_model_layers_0_self_attn_q_k_v_proj_2 = load<4>(product + 4);
        const auto model_model_layers_0_self_attn_neg = op::neg(model_model_layers_0_self_attn_q_k_v_proj_2);
        model_model_layers_0_self_attn_concat = model_model_layers_0_self_attn_neg;
      } else {
        const auto model_model_layers_0_self_attn_q_k_v_proj_3 = load<4>(product);
        model_model_layers_0_self_attn_concat = model_model_layers_0_self_attn_q_k_v_proj_3;
      }
      const auto model_model_layers_0_self_attn_mul_2 = model_model_layers_0_self_attn_concat * model_model_rotary_emb_sin;
      const auto model_model_layers_0_self_attn_add = model_model_layers_0_self_attn_mul + model_model_layers_0_self_attn_mul_2;
      store<4>(model_model_layers_0_self_attn_add_ptr + (chunk * 4 + row * 8), model_model_layers_0_self_attn_add);
    };
  }

  STITCH_DEVICE auto write_model_model_layers_0_self_attn_scatter(Index row, Index chunk) const {
    const auto model_model_rotary_emb_cos_2 = load<4>(model_model_rotary_emb_cos_ptr + (chunk * 4 + row * 8));
    const auto model_model_rotary_emb_sin_2 = load<4>(model_model_rotary_emb_sin_ptr + (chunk * 4 + row * 8));
    const auto remainder = load(remainder_ptr + ((row % length_2)));
    return [=, this](const auto* product) {
      const auto model_model_layers_0_self_attn_q_k_v_proj_4 = load<4>(product + (chunk * 4 + 8));
      // layer.py:856: return func(*args, **kwargs)
      const auto model_model_layers_0_self_attn_mul_3 = model_model_layers_0_self_attn_q_k_v_proj_4 * model_model_rotary_emb_cos_2;
      Vec<float, 4> model_model_layers_0_self_attn_concat_2;
      if (chunk * 4 < 4) {
        const auto model_model_layers_0_self_attn_q_k_v_proj_5 = load<4>(product + 12);
        const auto model_model_layers_0_self_attn_neg_2 = op::neg(model_model_layers_0_self_attn_q_k_v_proj_5);
        model_model_layers_0_self_attn_concat_2 = model_model_layers_0_self_attn_neg_2;
      } else {
        const auto model_model_layers_0_self_attn_q_k_v_proj_6 = load<4>(product + 8);
        model_model_layers_0_self_attn_concat_2 = model_model_layers_0_self_attn_q_k_v_proj_6;
      }
      const auto model_model_layers_0_self_attn_mul_4 = model_model_layers_0_self_attn_concat_2 * model_model_rotary_emb_sin_2;
      const auto model_model_layers_0_self_attn_add_2 = model_model_layers_0_self_attn_mul_3 + model_model_layers_0_self_attn_mul_4;
      // modeling_llama.py:252: key_states, value_states = cache.update(key_states, value_states, self.layer_idx, kwargs=kwargs)
      const auto at = check_index<false, Index>(remainder, 12, fault);
      if (at.valid) {
        store<4>(model_model_layers_0_self_attn_scatter_ptr + ((row / length_2) * 96 + at.value * 8 + chunk * 4), model_model_layers_0_self_attn_add_2);
      }
    };
  }

  STITCH_DEVICE auto write_model_model_layers_0_self_attn_scatter_2(Index row, Index chunk) const {
    const auto remainder_2 = load(remainder_ptr + ((row % length_2)));
    return [=, this](const auto* product) {
      const auto model_model_layers_0_self_attn_q_k_v_proj_7 = load<4>(product + (chunk * 4 + 16));
      // modeling_llama.py:252: key_states, value_states = cache.update(key_states, value_states, self.layer_idx, kwargs=kwargs)
      const auto at_2 = check_index<false, Index>(remainder_2, 12, fault);
      if (at_2.valid) {
        store<4>(model_model_layers_0_self_attn_scatter_2_ptr + ((row / length_2) * 96 + at_2.value * 8 + chunk * 4), model_model_layers_0_self_attn_q_k_v_proj_7);
      }
    };
  }

  static constexpr int kVector = 4, kRatio = 1;
  template <class Visit>
  STITCH_DEVICE void sections(Visit visit) const {
    visit(0, 2, [this](Index row, Index chunk) { return write_model_model_layers_0_self_attn_add(row, chunk); });
    visit(2, 4, [this](Index row, Index chunk) { return write_model_model_layers_0_self_attn_scatter(row, chunk - 2); });
    visit(4, 6, [this](Index row, Index chunk) { return write_model_model_layers_0_self_attn_scatter_2(row, chunk - 4); });
  }
};

using ThisStep = LibraryMatmulThenEpilogue<Body, 0>;

}  // namespace

STITCH_STEP(model_model_layers_0_self_attn_q_k_v_proj, ThisStep)
