// model_lm_head: matmul.
// Strategy: cublaslt(algorithm=0).
#include <stitch/library_matmul.cuh>

namespace {

using namespace stitch;

struct Body {
  using Index = int;

  const float* model_model_norm_mul_3_ptr;  // [2, length, 8], strides [length * 8, 8, 1]
  const float* model_lm_head_weight_ptr;  // [32, 8], strides [8, 1]
  float* model_lm_head_ptr;  // [2, 32], strides [32, 1]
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
    return {.a = {model_model_norm_mul_3_ptr + length_2 * 8 - 8, length_2 * 8, false, 0},
            .b = {model_lm_head_weight_ptr, 8, true, 0},
            .batch = 1, .m = 2, .n = 32, .k = 8,
            .b_is_weight = true, .allow_tf32 = false};
  }

  LibraryEpilogue<Element> epilogue() const {
    return {
      .output = {model_lm_head_ptr, 32, false, 0},
    };
  }
};

using ThisStep = LibraryMatmul<Body, 0>;

}  // namespace

STITCH_STEP(model_lm_head, ThisStep)
