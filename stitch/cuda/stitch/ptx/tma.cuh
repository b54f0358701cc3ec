// TMA, the Tensor Memory Accelerator of sm_90: tensor maps and tiled loads into shared memory.
//
// A tile is 128 bytes wide with the 128-byte swizzle, as wgmma reads it. Out of bounds it is filled with
// zeros.
#pragma once

#include <cuda.h>
#include <stitch/ptx/mbarrier.cuh>

namespace stitch::sm90 {

constexpr int kTileRowBytes = 128;

template <class T>
constexpr int kTileRowElements = kTileRowBytes / sizeof(T);

// As TFLOAT32, TMA rounds each float, where the tensor cores would truncate it.
template <class T>
constexpr auto kTensorMapType = std::is_same_v<T, float> ? CU_TENSOR_MAP_DATA_TYPE_TFLOAT32
                                : sizeof(T) == 1         ? CU_TENSOR_MAP_DATA_TYPE_UINT8
                                : sizeof(T) == 2         ? CU_TENSOR_MAP_DATA_TYPE_UINT16
                                : sizeof(T) == 4         ? CU_TENSOR_MAP_DATA_TYPE_UINT32
                                                         : CU_TENSOR_MAP_DATA_TYPE_UINT64;

// A function of the driver API, got through the runtime so that the library needs no link to libcuda.
template <class Function>
Function* driver_function(const char* name) {
  void* function = nullptr;
  check(cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableDefault, nullptr), name);
  return reinterpret_cast<Function*>(function);
}

// A tensor map whose loads take a `box`. `extents` runs from the contiguous dimension outwards, and
// `strides`, in elements, starts with the second.
template <class T, int kRank>
CUtensorMap box_map(const T* data, const int64_t (&extents)[kRank], const int64_t (&strides)[kRank - 1],
                    const int (&box)[kRank], CUtensorMapSwizzle swizzle) {
  static const auto encode = driver_function<decltype(cuTensorMapEncodeTiled)>("cuTensorMapEncodeTiled");
  cuuint64_t sizes[kRank], pitches[kRank - 1];
  cuuint32_t box_sizes[kRank], element_strides[kRank];
  for (int dim = 0; dim < kRank; ++dim) {
    sizes[dim] = extents[dim];
    if (dim > 0) pitches[dim - 1] = max_of(strides[dim - 1] * sizeof(T), size_t(16));
    box_sizes[dim] = box[dim];
    element_strides[dim] = 1;
  }
  CUtensorMap map;
  const CUresult status = encode(&map, kTensorMapType<T>, kRank, const_cast<T*>(data), sizes, pitches,
                                 box_sizes, element_strides, CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle,
                                 CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) throw Error("cuTensorMapEncodeTiled", status);
  return map;
}

// The same for tiles of `tile_rows`.
template <class T, int kRank>
CUtensorMap tensor_map(const T* data, const int64_t (&extents)[kRank], const int64_t (&strides)[kRank - 1],
                       int tile_rows) {
  int box[kRank];
  for (int dim = 0; dim < kRank; ++dim) box[dim] = dim == 0 ? kTileRowElements<T> : dim == 1 ? tile_rows : 1;
  return box_map(data, extents, strides, box, CU_TENSOR_MAP_SWIZZLE_128B);
}

STITCH_DEVICE void prefetch_tensor_map(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// An L2 cache policy for data that is read once, and should not evict data that is read again.
STITCH_DEVICE uint64_t evict_first() {
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  return policy;
}

// A load that many blocks make gets no policy at all: even `evict_normal` costs L2 an eighth of its speed.
#define STITCH_TMA_LOAD(modifiers, operands, ...)                                                      \
  asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes" modifiers \
               " [%0], [%1, {%3, %4}], [%2]" operands ";" ::"r"(shared_address(to)),                   \
               "l"(&map), "r"(full.address()), "r"(col), "r"(row)__VA_OPT__(, ) __VA_ARGS__            \
               : "memory")

STITCH_DEVICE void tma_load(void* to, const CUtensorMap& map, Mbarrier& full, int col, int row,
                            bool read_once) {
  if (read_once)
    STITCH_TMA_LOAD(".L2::cache_hint", ", %5", "l"(evict_first()));
  else
    STITCH_TMA_LOAD("", "");
}

// TMA multicast: to the same address and mbarrier in each block of the cluster that has a bit in `blocks`.
STITCH_DEVICE void tma_load_multicast(void* to, const CUtensorMap& map, Mbarrier& full, int col, int row,
                                      bool read_once, uint16_t blocks) {
  if (read_once)
    STITCH_TMA_LOAD(".multicast::cluster.L2::cache_hint", ", %5, %6", "h"(blocks), "l"(evict_first()));
  else
    STITCH_TMA_LOAD(".multicast::cluster", ", %5", "h"(blocks));
}
#undef STITCH_TMA_LOAD

#define STITCH_TMA_LOAD(modifiers, operands, ...)                                                        \
  asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes" modifiers   \
               " [%0], [%1, {%3, %4, %5}], [%2]" operands ";" ::"r"(shared_address(to)),                 \
               "l"(&map), "r"(full.address()), "r"(at.x), "r"(at.y), "r"(at.z)__VA_OPT__(, ) __VA_ARGS__ \
               : "memory")

STITCH_DEVICE void tma_load(void* to, const CUtensorMap& map, Mbarrier& full, int3 at, bool read_once) {
  if (read_once)
    STITCH_TMA_LOAD(".L2::cache_hint", ", %6", "l"(evict_first()));
  else
    STITCH_TMA_LOAD("", "");
}
#undef STITCH_TMA_LOAD

#define STITCH_TMA_LOAD(modifiers, operands, ...)                                                      \
  asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes" modifiers \
               " [%0], [%1, {%3, %4, %5, %6}], [%2]" operands ";" ::"r"(shared_address(to)),           \
               "l"(&map), "r"(full.address()), "r"(at.x), "r"(at.y), "r"(at.z),                        \
               "r"(at.w)__VA_OPT__(, ) __VA_ARGS__                                                     \
               : "memory")

STITCH_DEVICE void tma_load(void* to, const CUtensorMap& map, Mbarrier& full, int4 at, bool read_once) {
  if (read_once)
    STITCH_TMA_LOAD(".L2::cache_hint", ", %7", "l"(evict_first()));
  else
    STITCH_TMA_LOAD("", "");
}
#undef STITCH_TMA_LOAD

STITCH_DEVICE void tma_load(void* to, const CUtensorMap& map, Mbarrier& full, int col, int row, int head,
                            int batch) {
  tma_load(to, map, full, int4{col, row, head, batch}, false);
}

STITCH_DEVICE void tma_prefetch(const CUtensorMap& map, int col, int row) {
  asm volatile("cp.async.bulk.prefetch.tensor.2d.L2.global [%0, {%1, %2}];" ::"l"(&map), "r"(col), "r"(row)
               : "memory");
}

}  // namespace stitch::sm90
