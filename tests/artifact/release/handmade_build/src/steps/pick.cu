#include <stitch/step.cuh>

namespace {

__global__ void pick(const float* table, const int64_t* index, float* picked, int32_t* fault) {
  if (*index >= 0 && *index < 5) {
    atomicAdd(picked, table[*index]);
  } else {
    *fault = 1;
  }
}

struct Pick : stitch::Step {
  const float* table;
  const int64_t* index;
  float *picked, *scratch;
  int32_t* fault;

  void prepare(const stitch::Binding& binding) override {
    table = binding.buffer<float>(0);
    index = binding.buffer<int64_t>(1);
    picked = binding.buffer<float>(2);
    scratch = static_cast<float*>(binding.workspace);
    fault = binding.fault;
  }

  void launch(cudaStream_t stream) const override {
    stitch::check(cudaMemsetAsync(scratch, 0, 4, stream), "clearing");
    stitch::launch(pick, {1, 1}, stream, table, index, scratch, fault);
    stitch::check(cudaMemcpyAsync(picked, scratch, 4, cudaMemcpyDeviceToDevice, stream), "copying");
  }
};

}  // namespace

STITCH_STEP(pick, Pick)
