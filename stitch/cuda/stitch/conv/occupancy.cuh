// How many blocks a persistent convolution may have on each SM.
#pragma once

#include <stitch/step.cuh>

namespace stitch {

// It also allows `kernel` its `shared_bytes`.
template <class Kernel>
int resident_blocks(Kernel* kernel, int threads, size_t shared_bytes) {
  int blocks = 0;
  allow_shared_bytes(kernel, shared_bytes);
  check(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&blocks, kernel, threads, shared_bytes),
        "asking for the occupancy");
  return blocks;
}

}  // namespace stitch
