// A stable argsort of short lines. Each thread holds one element, and counts those that come before it.
// Its `Body` is that of sort.cuh, with elements of at most 32 bits.
#pragma once

#include <stitch/loops.cuh>
#include <stitch/sort/keys.cuh>

namespace stitch {

template <bool kDescending, class Body, int kBlock, int kThreadsPerRow>
STITCH_DEVICE void rank_line(const Body& body, const RowGroup<kBlock, kThreadsPerRow, true>& group) {
  // Each key has its position below it, which settles ties.
  __shared__ __align__(16) uint64_t lines[kBlock / kThreadsPerRow][kThreadsPerRow];
  uint64_t* line = lines[threadIdx.x / kThreadsPerRow];
  const bool has_one = group.rank < body.length();
  const uint32_t key = has_one ? sort_key<kDescending>(body.read(group.row, group.rank)) : ~0u;
  const uint64_t own = line[group.rank] = uint64_t(key) << 32 | group.rank;
  __syncthreads();
  if (!group.live || !has_one) return;
  int place = 0;
#pragma unroll 32
  for (int other = 0; other < kThreadsPerRow; ++other) place += line[other] < own;
  body.slot(group.row, place) = group.rank;
}

}  // namespace stitch
