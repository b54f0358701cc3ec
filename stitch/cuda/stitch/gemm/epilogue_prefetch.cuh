// Brings the small things that an epilogue reads into L1 while the main loop runs.
//
// A bias comes from DRAM at each call, and while TMA fills a deep pipeline, even a load from L2 takes over a
// microsecond. A body may list them, by calling `visit(pointer, length)` for each:
//   vectors(visit)        weights with an element for each column, or for each column of a head
//   partial_sums(visit)   what its `row_values` reads: `length` floats for each row
// One whole warp calls each function here.
#pragma once

#include <stitch/common/vec.cuh>

namespace stitch {

// The floats in a sector, which is what one prefetch brings.
constexpr int kSectorFloats = 8;

STITCH_DEVICE void prefetch_to_l1([[maybe_unused]] const void* address) {
#ifdef __CUDA_ARCH__
  asm volatile("prefetch.global.L1 [%0];" ::"l"(address));
#endif
}

// For a tile of up to 256 columns from `col`. It reads only weights, so it may come before `pdl_wait`.
template <class Body>
STITCH_DEVICE void prefetch_columns(const Body& body, int col, int cols) {
  const unsigned own = col + min_of(int(threadIdx.x % 32) * kSectorFloats, cols - 1);
  const auto visit = [&](const auto* vector, unsigned length) { prefetch_to_l1(vector + own % length); };
  if constexpr (requires { body.vectors(visit); }) body.vectors(visit);
}

// For a tile of `rows` from `row`. It must come after `pdl_wait`.
template <class Body>
STITCH_DEVICE void prefetch_rows(const Body& body, int64_t row, int rows) {
  const auto visit = [&](const float* sums, int length) {
#pragma unroll 1
    for (int at = threadIdx.x % 32 * kSectorFloats; at < rows * length; at += 32 * kSectorFloats)
      prefetch_to_l1(sums + row * length + at);
  };
  if constexpr (requires { body.partial_sums(visit); }) body.partial_sums(visit);
}

}  // namespace stitch
