// The host twin of sm80::Gemm.
#pragma once

#include <stitch/gemm/plain.h>

#include <stitch/gemm/sm80_tiles.cuh>

namespace stitch::sm80 {

// The output of a convolution with groups, one group at a time.
struct GroupedProduct {
  template <class Body>
  static std::vector<float> of(const Body& body) {
    constexpr int kChannels = Body::Window::kChannels, kFilters = Body::kGroupFilters;
    const auto whole = body.matmul();
    const auto window = body.window();
    int64_t pixels = whole.m;
    for (int dim = 0; dim < Body::Window::kRank && pixels > 0; ++dim)
      pixels = pixels / window.output[dim] * window.input[dim];
    std::vector<typename Body::Element> image(pixels * kChannels);
    std::vector<float> result(whole.m * whole.n);
    for (int group = 0; group < Body::kGroups; ++group) {
      for (int64_t pixel = 0; pixel < pixels; ++pixel)
        std::copy_n(whole.a.data + (pixel * Body::kGroups + group) * kChannels, kChannels,
                    &image[pixel * kChannels]);
      auto own = whole;
      own.a.data = image.data();
      const auto gathered = plain::im2col(own, window);
      own.a.data = gathered.data();
      own.b.data += group * kFilters * whole.b.pitch;
      own.n = kFilters;
      const auto product = plain::multiply(own, 0);
      for (int64_t row = 0; row < whole.m; ++row)
        std::copy_n(&product[row * kFilters], kFilters, &result[row * whole.n + group * kFilters]);
    }
    return result;
  }
};

template <class Body, int kSplitK, int kMinBlocks, int kTileM, int kTileN, int... kSettings>
using Gemm =
    plain::TiledGemm<Body, std::conditional_t<kSplitK == 1, OutputOf<Body>, float>, kTileM,
                     used_columns<Body, kTileN>(),
                     std::conditional_t<HasGroups<Body>, GroupedProduct, plain::DenseProduct<false>>>;

}  // namespace stitch::sm80
