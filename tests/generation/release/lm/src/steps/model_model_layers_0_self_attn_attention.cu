// model_model_layers_0_self_attn_attention: matmul, with le, ge, bitwise_and, eq, bitwise_or, bitwise_not, where, mul, add done while the product is on chip.
// Strategy: cublaslt(algorithm=0).
#include <stitch/library_matmul.cuh>

namespace {

using namespace stitch;

struct Body {
  using Index = int64_t;

  const float* model_model_layers_0_self_attn_add_ptr;  // [2, 1, length, 8], strides [length * 8, length * 8, 8, 1]
  const float* model_model_layers_0_self_attn_scatter_ptr;  // [2, 1, 12, 8], strides [96, 96, 8, 1]
  const int64_t* remainder_ptr;  // [length], strides [1]
  const int64_t* padding_ptr;  // [2], strides [1]
  float* model_model_layers_0_self_attn_attention_6_ptr;  // [2, 1, length, 12], strides [length * 12, length * 12, 12, 1]
  Index length_2;  // 1 to 12

  static Body bind(const Binding& binding) {
    return {
      binding.buffer<const float>(0),
      binding.buffer<const float>(1),
      binding.buffer<const int64_t>(2),
      binding.buffer<const int64_t>(3),
      binding.buffer<float>(4),
      Index(binding.sizes[0]),
    };
  }

  using Element = float;
  Matmul<Element> matmul() const {
    return {.a = {model_model_layers_0_self_attn_add_ptr, 8, false, length_2 * 8},
            .b = {model_model_layers_0_self_attn_scatter_ptr, 8, true, 96},
            .batch = 2, .m = length_2, .n = 12, .k = 8,
            .b_is_weight = false, .allow_tf32 = false};
  }

  STITCH_DEVICE auto write_model_model_layers_0_self_attn_attention(Index row, Index chunk) const {
    const auto view = per_lane<4>([&]([[maybe_unused]] int lane) {
      return int64_t(chunk * 4 + lane);
    });
    const auto remainder = load(remainder_ptr + ((row % length_2)));
    const auto le = op::le(view, remainder);
    const auto view_2 = per_lane<4>([&]([[maybe_unused]] int lane) {
      return int64_t(chunk * 4 + lane);
    });
    const auto padding = load(padding_ptr + ((row / length_2)));
    const auto ge = op::ge(view_2, padding);
    const auto bitwise_and = op::bitwise_and(le, ge);
    const auto eq = op::eq(view, remainder);
    const auto bitwise_or = op::bitwise_or(bitwise_and, eq);
    const auto bitwise_not = op::bitwise_not(bitwise_or);
    const auto where = op::where(bitwise_not, -INFINITY, 0.0f);
    return [=, this](const auto* product) {
      const auto model_model_layers_0_self_attn_attention = load<4>(product + (chunk * 4));
      // modeling_llama.py:258: attn_output, attn_weights = attention_interface(
      const auto model_model_layers_0_self_attn_attention_2 = model_model_layers_0_self_attn_attention * 0.35355338f;
      const auto model_model_layers_0_self_attn_attention_3 = model_model_layers_0_self_attn_attention_2 + where;
      store<4>(model_model_layers_0_self_attn_attention_6_ptr + (chunk * 4 + row * 12), model_model_layers_0_self_attn_attention_3);
    };
  }

  static constexpr int kVector = 4, kRatio = 1;
  template <class Visit>
  STITCH_DEVICE void sections(Visit visit) const {
    visit(0, 3, [this](Index row, Index chunk) { return write_model_model_layers_0_self_attn_attention(row, chunk); });
  }
};

using ThisStep = LibraryMatmulThenEpilogue<Body, 0>;

}  // namespace

STITCH_STEP(model_model_layers_0_self_attn_attention, ThisStep)
