// The host twin of CUB's block-wide scans and sorts. One thread does the work.
#pragma once

#include <stitch/common/reduce.cuh>

#include <algorithm>
#include <utility>

namespace stitch {

template <class Combiner, int kBlock, class T>
T block_exclusive_scan(T value, T& total) {
  __shared__ T running[kBlock + 1];
  __syncthreads();
  running[threadIdx.x + 1] = value;
  __syncthreads();
  if (threadIdx.x == 0) {
    running[0] = Combiner::identity();
    for (int n = 0; n < kBlock; ++n) running[n + 1] = Combiner::combine(running[n], running[n + 1]);
  }
  __syncthreads();
  total = running[kBlock];
  return running[threadIdx.x];
}

template <int kBlock, int kBits, class Key, int kItems>
void block_sort(Key (&keys)[kItems], uint32_t (&values)[kItems]) {
  static std::pair<Key, uint32_t> all[kBlock * kItems];
  for (int n = 0; n < kItems; ++n) all[threadIdx.x * kItems + n] = {keys[n], values[n]};
  __syncthreads();
  const auto low_bits = [](const auto& item) { return Key(item.first << (8 * sizeof(Key) - kBits)); };
  if (threadIdx.x == 0) std::ranges::stable_sort(all, {}, low_bits);
  __syncthreads();
  for (int n = 0; n < kItems; ++n) {
    const auto& [key, value] = all[n * kBlock + threadIdx.x];
    keys[n] = key, values[n] = value;
  }
}

}  // namespace stitch
