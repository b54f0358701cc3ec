// model_model_layers_0_mlp_gate_up_proj: matmul, with silu, mul done while the product is on chip.
// Strategy: cublaslt(algorithm=0).
#include <stitch/library_matmul.cuh>

namespace {

using namespace stitch;

struct Body {
  using Index = int;

  const float* model_model_layers_0_post_attention_layernorm_mul_3_ptr;  // [2, length, 8], strides [length * 8, 8, 1]
  const float* model_model_layers_0_mlp_gate_up_proj_weight_3_ptr;  // [1, 16, 8], strides [128, 8, 1]
  float* model_model_layers_0_mlp_mul_ptr;  // [2, length, 8], strides [length * 8, 8, 1]
  Index length_2;  // 1 to 12

  static Body bind(const Binding& binding) {
    return {
      binding.buffer<const float>(0),
      binding.buffer<const float>(1),
      binding.buffer<float>(2),
      Index(binding.sizes[0]),
    };
  }

  using Element = float;
  Matmul<Element> matmul() const {
    return {.a = {model_model_layers_0_post_attention_layernorm_mul_3_ptr, 8, false, 0},
            .b = {model_model_layers_0_mlp_gate_up_proj_weight_3_ptr, 8, true, 0},
            .batch = 1, .m = length_2 * 2, .n = 16, .k = 8,
            .b_is_weight = true, .allow_tf32 = false};
  }

  STITCH_DEVICE auto write_model_model_layers_0_mlp_mul(Index row, Index chunk) const {
    return [=, this](const auto* product) {
      const auto model_model_layers_0_mlp_gate_up_proj = load<4>(product + (chunk * 4));
      // activations.py:103: return nn.functional.silu(input)
      const auto model_model_layers_0_mlp_act_fn_silu = op::silu(model_model_layers_0_mlp_gate_up_proj);
      const auto model_model_layers_0_mlp_gate_up_proj_2 = load<4>(product + (chunk * 4 + 8));
      // modeling_llama.py:164: down_proj = self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x))
      const auto model_model_layers_0_mlp_mul = model_model_layers_0_mlp_act_fn_silu * model_model_layers_0_mlp_gate_up_proj_2;
      store<4>(model_model_layers_0_mlp_mul_ptr + (chunk * 4 + row * 8), model_model_layers_0_mlp_mul);
    };
  }

  static constexpr int kVector = 4, kRatio = 1;
  template <class Visit>
  STITCH_DEVICE void sections(Visit visit) const {
    visit(0, 2, [this](Index row, Index chunk) { return write_model_model_layers_0_mlp_mul(row, chunk); });
  }
};

using ThisStep = LibraryMatmulThenEpilogue<Body, 0>;

}  // namespace

STITCH_STEP(model_model_layers_0_mlp_gate_up_proj, ThisStep)
