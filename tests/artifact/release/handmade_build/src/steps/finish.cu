#include <stitch/step.cuh>

namespace {

struct Arguments {
  float *scaled, *picked, *draw, *y, *total, *calls, *count, *noise;
  int elements;
};

__global__ void __launch_bounds__(64) finish(const __grid_constant__ Arguments a) {
  stitch::await_inputs();
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < a.elements) a.total[i] += a.y[i] = a.scaled[i] + *a.picked;
  if (i < 4) a.noise[i] = a.draw[i];
  if (i == 0) *a.count = *a.calls += 1;
}

struct Finish : stitch::Step {
  Arguments arguments;

  void prepare(const stitch::Binding& binding) override {
    const auto at = [&](int position) { return binding.buffer<float>(position); };
    arguments = {at(0), at(1), at(2), at(3), at(4), at(5), at(6), at(7), int(binding.sizes[0] * 8)};
  }

  void launch(cudaStream_t stream) const override {
    stitch::launch_early(finish, {unsigned(arguments.elements) / 64 + 1, 64}, stream, arguments);
  }
};

}  // namespace

STITCH_STEP(finish, Finish)
