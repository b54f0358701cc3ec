// A stable argsort of short lines. Each thread holds one element, and counts those that come before it.
// Its `Body` is that of sort.cuh, with elements of at most 32 bits.
#pragma once

#include <stitch/sort.cuh>

namespace stitch {

// An unsigned number that sorts as `value` does. NaN is the largest, and the two zeros are equal.
template <class T>
STITCH_DEVICE uint32_t sort_key(T value) {
  if constexpr (std::is_floating_point_v<T>) {
    const uint32_t bits = value == 0 ? 0 : __float_as_uint(value);
    return value != value ? ~0u : bits >> 31 ? ~bits : bits | 0x80000000;
  } else {
    return uint32_t(int32_t(value)) ^ 0x80000000;
  }
}

template <bool kDescending, class Body, int kBlock, int kThreadsPerRow>
STITCH_DEVICE void rank_line(const Body& body, const RowGroup<kBlock, kThreadsPerRow, true>& group) {
  // Each key has its position below it, which settles ties.
  __shared__ __align__(16) uint64_t lines[kBlock / kThreadsPerRow][kThreadsPerRow];
  uint64_t* line = lines[threadIdx.x / kThreadsPerRow];
  const bool has_one = group.rank < body.length();
  const uint32_t key = has_one ? sort_key(body.read(group.row, group.rank)) ^ -uint32_t(kDescending) : ~0u;
  const uint64_t own = line[group.rank] = uint64_t(key) << 32 | group.rank;
  __syncthreads();
  if (!group.live || !has_one) return;
  int place = 0;
#pragma unroll 32
  for (int other = 0; other < kThreadsPerRow; ++other) place += line[other] < own;
  body.slot(group.row, place) = group.rank;
}

}  // namespace stitch
