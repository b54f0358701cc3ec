// project: matmul, with add, tanh done while the product is on chip.
// Strategy: streaming(tile_m=64, tile_n=32, stages=18, share=none, split=1, prefetch=0).
#include <stitch/hopper/streaming_matmul.cuh>

namespace {

using namespace stitch;

struct Body {
  using Index = int;

  const fp16* x_ptr;  // [length, 64], strides [64, 1]
  const fp16* project_weight_ptr;  // [64, 64], strides [64, 1]
  const fp16* project_bias_ptr;  // [64], strides [1]
  fp16* tanh_ptr;  // [length, 64], strides [64, 1]
  Index length_2;  // 1 to 192

  static Body bind(const Binding& binding) {
    return {
      binding.buffer<const fp16>(0),
      binding.buffer<const fp16>(1),
      binding.buffer<const fp16>(2),
      binding.buffer<fp16>(3),
      Index(binding.sizes[0]),
    };
  }

  using Element = fp16;
  Matmul<Element> matmul() const {
    return {.a = {x_ptr, 64, false, 0},
            .b = {project_weight_ptr, 64, true, 0},
            .batch = 1, .m = length_2, .n = 64, .k = 64,
            .b_is_weight = true, .allow_tf32 = false};
  }

  STITCH_DEVICE auto write_tanh(Index row, Index chunk) const {
    const auto project_bias = load<8>(project_bias_ptr + (chunk * 8));
    return [=, this](const auto* product) {
      const auto project = load<8>(product + (chunk * 8));
      // block.py:13: heads = torch.tanh(self.project(x))[None, None]
      const auto project_add = project + project_bias;
      const auto tanh = op::tanh(project_add);
      store<8>(tanh_ptr + (chunk * 8 + row * 64), tanh);
    };
  }

  static constexpr int kVector = 8, kRatio = 1;
  template <class Visit>
  STITCH_DEVICE void sections(Visit visit) const {
    visit(0, 8, [this](Index row, Index chunk) { return write_tanh(row, chunk); });
  }
};

using ThisStep = ByRows<Body, 128,
    hopper::StreamingMatmul<Body, 64, 32, 18, Share::kNone, 1, 0>,
    hopper::StreamingMatmul<Body, 64, 32, 18, Share::kNone, 1, 0>>;

}  // namespace

STITCH_STEP(project, ThisStep)
