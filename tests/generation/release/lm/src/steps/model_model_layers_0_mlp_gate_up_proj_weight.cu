// model_model_layers_0_mlp_gate_up_proj_weight: concat in one kernel, so that nothing between them is stored.
// Strategy: loops(vector=4, team=1, block=256, windows=1).
#include <stitch/loops.cuh>

namespace {

using namespace stitch;

struct Body {
  using Index = int;

  const float* model_model_layers_0_mlp_gate_proj_weight_ptr;  // [8, 8], strides [8, 1]
  const float* model_model_layers_0_mlp_up_proj_weight_ptr;  // [8, 8], strides [8, 1]
  float* model_model_layers_0_mlp_gate_up_proj_weight_3_ptr;  // [1, 16, 8], strides [128, 8, 1]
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
  STITCH_INLINE int64_t teams() const { return 32; }

  STITCH_DEVICE void operator()(const Threads& team) const {
    if (!team.live) return;
    [[maybe_unused]] const Index chunk = natural<Index>(team.row);
    Vec<float, 4> model_model_layers_0_mlp_gate_up_proj_weight;
    if ((chunk / 2) < 8) {
      const auto model_model_layers_0_mlp_gate_proj_weight = load<4>(model_model_layers_0_mlp_gate_proj_weight_ptr + ((chunk % 16) * 4));
      model_model_layers_0_mlp_gate_up_proj_weight = model_model_layers_0_mlp_gate_proj_weight;
    } else {
      const auto model_model_layers_0_mlp_up_proj_weight = load<4>(model_model_layers_0_mlp_up_proj_weight_ptr + ((chunk % 16) * 4));
      model_model_layers_0_mlp_gate_up_proj_weight = model_model_layers_0_mlp_up_proj_weight;
    }
    store<4>(model_model_layers_0_mlp_gate_up_proj_weight_3_ptr + (chunk * 4), model_model_layers_0_mlp_gate_up_proj_weight);
  }
};

using ThisStep = LoopsStep<Body>;

}  // namespace

STITCH_STEP(model_model_layers_0_mlp_gate_up_proj_weight, ThisStep)
