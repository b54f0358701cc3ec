// A loop nest that scatters into few bins. Each block combines in shared memory, and then once into the
// result. The `Body` is that of loops.cuh, and also has:
//   using Combiner = Sum<float>;  and  kBins, kCopies
//   Combiner::Value* bins;            where its scatter goes, which the kernel sets
//   T* result() const;
#pragma once

#include <stitch/loops.cuh>

namespace stitch {

template <class Combiner, class T>
STITCH_DEVICE void combine_in_shared(T* bin, std::type_identity_t<T> value) {
  if constexpr (std::is_same_v<Combiner, Sum<int64_t>>) {
    // Shared memory adds only 32 bits in one instruction. Whoever wraps the low half adds the carry.
    unsigned* halves = reinterpret_cast<unsigned*>(bin);
    const unsigned low = unsigned(value), before = atomicAdd(halves, low);
    if (const unsigned high = unsigned(uint64_t(value) >> 32) + (before + low < low))
      atomicAdd(halves + 1, high);
  } else {
    combine_atomically<Combiner>(bin, value);
  }
}

template <class Body>
__global__ void __launch_bounds__(Body::kBlock) histogram_kernel(Body body, unsigned blocks) {
  using Combiner = typename Body::Combiner;
  // The lanes of a warp use different copies, and an odd pitch puts one bin's copies in different banks.
  constexpr int kPitch = Body::kBins | 1;
  __shared__ typename Combiner::Value bins[Body::kCopies * kPitch];
  for (int at = threadIdx.x; at < Body::kCopies * kPitch; at += Body::kBlock) bins[at] = Combiner::identity();
  body.bins = bins + threadIdx.x % Body::kCopies * kPitch;
  __syncthreads();
  pdl_launch_dependents_and_wait();
  for (unsigned block = blockIdx.x; block < blocks; block += gridDim.x) run_block(body, block);
  __syncthreads();
  for (int bin = threadIdx.x; bin < Body::kBins; bin += Body::kBlock) {
    auto total = bins[bin];
    for (int copy = 1; copy < Body::kCopies; ++copy)
      total = Combiner::combine(total, bins[copy * kPitch + bin]);
    if (total != Combiner::identity()) combine_atomically<Combiner>(body.result() + bin, total);
  }
}

template <class Body, int kBlocksPerSm>
class HistogramStep : public Step {
 public:
  void prepare(const Binding& binding) override {
    body_ = Body::bind(binding);
    resident_ = binding.sm_count * kBlocksPerSm;
  }

  void launch(cudaStream_t stream) const override {
    const unsigned blocks = blocks_of(body_);
    launch_pdl(histogram_kernel<Body>, {min_of(blocks, resident_), Body::kBlock}, stream, body_, blocks);
  }

 private:
  Body body_{};
  unsigned resident_ = 0;
};

}  // namespace stitch
