// attention: attention in one kernel, so that the scores stay on chip.
// Strategy: hopper_attention(tile_queries=64, tile_keys=128, maps_mask=False).
#include <stitch/hopper/attention.cuh>

namespace {

using namespace stitch;

struct Body {
  using Index = int;

  const fp16* tanh_ptr;  // [length, 64], strides [64, 1]
  fp16* attention_ptr;  // [1, 1, length, 64], strides [length * 64, 64, 64, 1]
  Index length_2;  // 1 to 192

  static Body bind(const Binding& binding) {
    return {
      binding.buffer<const fp16>(0),
      binding.buffer<fp16>(1),
      Index(binding.sizes[0]),
    };
  }

  using Element = fp16;
  static constexpr int kWidth = 64;
  static constexpr float kScale = 0.125f;
  static constexpr bool kCausal = true, kSoftmax = true;
  static constexpr bool kShapesScores = false;
  static constexpr Mask kMask = Mask::kNone;
  static constexpr bool kMaskedRowsAreNan = false;

  STITCH_INLINE Attention<Element> attention() const {
    return {
      .q = {tanh_ptr, 0, 0, 64},
      .k = {tanh_ptr, 0, 0, 64},
      .v = {tanh_ptr, 0, 0, 64},
      .output = {attention_ptr, length_2 * 64, 64, 64},
      .batch = int(1), .heads = int(1), .kv_heads = int(1),
      .queries = int(length_2), .keys = int(length_2),
    };
  }
};

using ThisStep = hopper::TiledAttention<Body, 64, 128, false>;

}  // namespace

STITCH_STEP(attention, ThisStep)
