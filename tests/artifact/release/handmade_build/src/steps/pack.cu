#include <stitch/step.cuh>

namespace {

__global__ void twice(const float* scale, float* doubled) { doubled[threadIdx.x] = 2 * scale[threadIdx.x]; }

struct Pack : stitch::Step {
  float *scale, *doubled;

  void prepare(const stitch::Binding& binding) override {
    scale = binding.buffer<float>(0);
    doubled = binding.buffer<float>(1);
  }

  void launch(cudaStream_t stream) const override { stitch::launch(twice, {1, 8}, stream, scale, doubled); }
};

}  // namespace

STITCH_STEP(pack, Pack)
