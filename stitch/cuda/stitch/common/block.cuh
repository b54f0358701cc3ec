// Block-wide scans and sorts, from CUB. Every thread of a block of `kBlock` calls them.
#pragma once

#include <stitch/common/reduce.cuh>

// g++ cannot parse CUB. It compiles only a step's host code, and so does without the bodies below.
#ifdef __NVCC__
#include <cub/block/block_radix_sort.cuh>
#include <cub/block/block_scan.cuh>
#endif

namespace stitch {

// The combination of the values of the threads before this one, and in `total` that of all.
template <class Combiner, int kBlock, class T>
STITCH_DEVICE T block_exclusive_scan(T value, T& total) {
#ifdef __NVCC__
  using Scan = cub::BlockScan<T, kBlock, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ typename Scan::TempStorage storage;
  __syncthreads();
  Scan(storage).ExclusiveScan(
      value, value, Combiner::identity(), [](T a, T b) { return Combiner::combine(a, b); }, total);
#endif
  return value;
}

// A stable sort by the low `kBits` of the keys. Item `n` of a thread comes from the place
// `threadIdx.x * kItems + n`, and ends as that of rank `n * kBlock + threadIdx.x`. Once a kernel.
template <int kBlock, int kBits, class Key, int kItems>
STITCH_DEVICE void block_sort(Key (&keys)[kItems], uint32_t (&values)[kItems]) {
#ifdef __NVCC__
  using Sort = cub::BlockRadixSort<Key, kBlock, kItems, uint32_t>;
  __shared__ typename Sort::TempStorage storage;
  Sort(storage).SortBlockedToStriped(keys, values, 0, kBits);
#endif
}

}  // namespace stitch
