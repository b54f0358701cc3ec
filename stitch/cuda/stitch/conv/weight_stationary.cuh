// The step of a persistent kernel, whose blocks load their filters once and then take tile after tile.
//
// A `Kernel` has:
//   using Body;  kThreads, kMinBlocks, kSharedBytes
//   kAcross                               the ranges of filters, each of which has its own blocks
//   static auto tiles(const Body&);       how many there are for each range
//   __device__ static void run(const Body&, char* shared, TileTurns);
#pragma once

#include <stitch/common/vec.cuh>

namespace stitch {

// A block takes one `range` of filters, and the tiles from `first` on that lie `apart`.
struct TileTurns {
  unsigned range, first, apart;
};

template <class Kernel>
__global__ void __launch_bounds__(Kernel::kThreads, Kernel::kMinBlocks)
    weight_stationary_kernel(const __grid_constant__ typename Kernel::Body body) {
  extern __shared__ __align__(16) char weight_stationary_storage[];
  constexpr unsigned kAcross = Kernel::kAcross;
  Kernel::run(body, weight_stationary_storage,
              {blockIdx.x % kAcross, blockIdx.x / kAcross, gridDim.x / kAcross});
}

template <class Kernel>
class WeightStationaryStep : public Step {
  static_assert(Kernel::kSharedBytes <= kMaxSharedBytes);

 public:
  void prepare(const Binding& binding) override {
    body_ = Kernel::Body::bind(binding);
    if (resident_ == 0) {
      allow_shared_bytes(weight_stationary_kernel<Kernel>, Kernel::kSharedBytes);
      check(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&resident_, weight_stationary_kernel<Kernel>,
                                                          Kernel::kThreads, Kernel::kSharedBytes),
            "asking for the occupancy");
    }
    // As few blocks as take no more turns than all that fit would.
    const int64_t tiles = Kernel::tiles(body_);
    const int64_t turns = ceil_div(tiles, max_of(1, resident_ * binding.sm_count / Kernel::kAcross));
    blocks_ = ceil_div(tiles, max_of(turns, 1)) * Kernel::kAcross;
  }

  void launch(cudaStream_t stream) const override {
    launch_pdl(weight_stationary_kernel<Kernel>, {blocks_, Kernel::kThreads, Kernel::kSharedBytes}, stream,
               body_);
  }

 private:
  typename Kernel::Body body_{};
  int resident_ = 0;
  unsigned blocks_ = 0;
};

}  // namespace stitch
