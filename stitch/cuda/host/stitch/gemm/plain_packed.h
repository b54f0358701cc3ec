// The plain GEMM that stands in for the weight-only ones. It unpacks the weights with their own code.
#pragma once

#include <stitch/gemm/plain.h>
#include <stitch/gemm/packed_weights.cuh>

namespace stitch::plain {

template <class Format>
std::vector<float> multiply(const PackedMatmul<Format>& packed) {
  using T = typename Format::Element;
  const int64_t pitch = packed.k_tiles() * kPackedTileK;
  std::vector<T> weights(packed.strips() * kStripCols * pitch);
  for (int64_t at = 0; at < packed.k_tiles() * packed.strips(); ++at) {
    T* corner = &weights[at % packed.strips() * kStripCols * pitch + at / packed.strips() * kPackedTileK];
    for (int lane = 0; lane < 32; ++lane) {
      typename Format::Fragments fragments;
      fragments.load(static_cast<const char*>(packed.codes) + at * Format::kCodeBytes,
                     static_cast<const char*>(packed.table) + at * Format::kTableBytes, lane);
      for (int mma = 0; mma < 8; ++mma) {
        uint32_t a[4];
        fragments.unpack(mma, a);
        for (int r = 0; r < 4; ++r) {
          void* to = corner + (lane / 4 + r % 2 * 8) * pitch + 16 * mma + r / 2 * 8 + lane % 4 * 2;
          memcpy(to, &a[r], sizeof a[r]);
        }
      }
    }
  }
  const Matmul<T> matmul{
      {packed.a, packed.pitch}, {weights.data(), pitch, true}, 1, packed.m, packed.n, packed.k};
  return multiply(matmul, 0);
}

struct PackedProduct {
  template <class Body>
  static std::vector<float> of(const Body& body) {
    return multiply(body.matmul());
  }
};

}  // namespace stitch::plain
