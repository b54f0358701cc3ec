// TMA's im2col mode, which loads one tap's channels for a run of output pixels.
//
// It fills what lies outside the image, or past its channels, with zeros.
#pragma once

#include <stitch/conv/window.cuh>
#include <stitch/ptx/tma.cuh>

namespace stitch::sm90 {

template <class T, class Window>
CUtensorMap im2col_map(const T* image, const Window& window, int64_t rows, int tile_rows) {
  static const auto encode = driver_function<decltype(cuTensorMapEncodeIm2col)>("cuTensorMapEncodeIm2col");
  constexpr int kRank = Window::kRank;
  cuuint64_t sizes[kRank + 2] = {Window::kChannels}, pitches[kRank + 1] = {Window::kChannels * sizeof(T)};
  cuuint32_t element_strides[kRank + 2] = {1};
  int first[kRank], last[kRank];
  // TMA counts dimensions from the innermost. First taps lie in a bounding box, whose corners it takes as
  // offsets from the image's own.
  const auto start = window.corner(0);
  for (int axis = 0; axis < kRank; ++axis) {
    const int dim = kRank - 1 - axis;
    sizes[axis + 1] = window.input[dim];
    pitches[axis + 1] = pitches[axis] * window.input[dim];
    element_strides[axis + 1] = Window::stride(dim);
    first[axis] = start.at[dim];
    last[axis] = int(start.at[dim] + (window.output[dim] - 1) * Window::stride(dim) - window.input[dim] + 1);
    rows /= window.output[dim];
  }
  sizes[kRank + 1] = rows;
  element_strides[kRank + 1] = 1;
  CUtensorMap map;
  const CUresult status = encode(&map, kTensorMapType<T>, kRank + 2, const_cast<T*>(image), sizes, pitches,
                                 first, last, kTileRowElements<T>, tile_rows, element_strides,
                                 CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                                 CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) throw Error("cuTensorMapEncodeIm2col", status);
  return map;
}

// The pixels from `corner` on, each moved by `tap_offset`.
template <int kRank, class Coordinate>
STITCH_DEVICE void load_im2col(void* to, const CUtensorMap& map, Mbarrier& full, int channel,
                               const Coordinate& corner, const Coordinate& tap_offset) {
#define STITCH_IM2COL(rank, coordinates, ...)                                               \
  asm volatile("cp.async.bulk.tensor." #rank                                                \
               "d.shared::cluster.global.im2col.mbarrier::complete_tx::bytes"               \
               " [%0], [%1, " coordinates ";" ::"r"(shared_address(to)),                    \
               "l"(&map), "r"(full.address()), "r"(channel), "r"(corner.image), __VA_ARGS__ \
               : "memory")
#define STITCH_ALONG(dim) "r"(corner.at[dim]), "h"(uint16_t(tap_offset.at[dim]))
  if constexpr (kRank == 1)
    STITCH_IM2COL(3, "{%3, %5, %4}], [%2], {%6}", STITCH_ALONG(0));
  else if constexpr (kRank == 2)
    STITCH_IM2COL(4, "{%3, %5, %7, %4}], [%2], {%6, %8}", STITCH_ALONG(1), STITCH_ALONG(0));
  else
    STITCH_IM2COL(5, "{%3, %5, %7, %9, %4}], [%2], {%6, %8, %10}", STITCH_ALONG(2), STITCH_ALONG(1),
                  STITCH_ALONG(0));
#undef STITCH_ALONG
#undef STITCH_IM2COL
}

}  // namespace stitch::sm90
