// model_model_layers_0_self_attn_attention_2: matmul.
// Strategy: cublaslt(algorithm=0).
#include <stitch/library_matmul.cuh>

namespace {

using namespace stitch;

struct Body {
  using Index = int;

  const float* model_model_layers_0_self_attn_attention_18_ptr;  // [2, 1, length, 12], strides [length * 12, length * 12, 12, 1]
  const float* model_model_layers_0_self_attn_scatter_2_ptr;  // [2, 1, 12, 8], strides [96, 96, 8, 1]
  float* model_model_layers_0_self_attn_attention_19_ptr;  // [2, 1, length, 8], strides [length * 8, length * 8, 8, 1]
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
    return {.a = {model_model_layers_0_self_attn_attention_18_ptr, 12, false, length_2 * 12},
            .b = {model_model_layers_0_self_attn_scatter_2_ptr, 8, false, 96},
            .batch = 2, .m = length_2, .n = 8, .k = 12,
            .b_is_weight = false, .allow_tf32 = false};
  }

  LibraryEpilogue<Element> epilogue() const {
    return {
      .output = {model_model_layers_0_self_attn_attention_19_ptr, 8, false, length_2 * 8},
    };
  }
};

using ThisStep = LibraryMatmul<Body, 0>;

}  // namespace

STITCH_STEP(model_model_layers_0_self_attn_attention_2, ThisStep)
