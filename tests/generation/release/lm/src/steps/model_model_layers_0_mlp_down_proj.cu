// model_model_layers_0_mlp_down_proj: matmul, with add done while the product is on chip.
// Strategy: cublaslt(algorithm=0).
#include <stitch/library_matmul.cuh>

namespace {

using namespace stitch;

struct Body {
  using Index = int;

  const float* model_model_layers_0_mlp_mul_ptr;  // [2, length, 8], strides [length * 8, 8, 1]
  const float* model_model_layers_0_mlp_down_proj_weight_ptr;  // [8, 8], strides [8, 1]
  const float* model_model_layers_0_add_ptr;  // [2, length, 8], strides [length * 8, 8, 1]
  float* model_model_layers_0_add_2_ptr;  // [2, length, 8], strides [length * 8, 8, 1]
  Index length_2;  // 1 to 12

  static Body bind(const Binding& binding) {
    return {
      binding.buffer<const float>(0),
      binding.buffer<const float>(1),
      binding.buffer<const float>(2),
      binding.buffer<float>(3),
      Index(binding.sizes[0]),
    };
  }

  using Element = float;
  Matmul<Element> matmul() const {
    return {.a = {model_model_layers_0_mlp_mul_ptr, 8, false, 0},
            .b = {model_model_layers_0_mlp_down_proj_weight_ptr, 8, true, 0},
            .batch = 1, .m = length_2 * 2, .n = 8, .k = 8,
            .b_is_weight = true, .allow_tf32 = false};
  }

  LibraryEpilogue<Element> epilogue() const {
    return {
      .output = {model_model_layers_0_add_2_ptr, 8, false, 0},
      .residual = model_model_layers_0_add_ptr,
    };
  }
};

using ThisStep = LibraryMatmul<Body, 0>;

}  // namespace

STITCH_STEP(model_model_layers_0_mlp_down_proj, ThisStep)
