// A convolution as a matmul. A row of the first operand is the patch under one output pixel, tap after tap.
// The image lies channels last, and the patches are never stored.
#pragma once

#include <stitch/common/vec.cuh>

#include <utility>

namespace stitch {

// How the window moves along one dimension. `kPadding` is that before the image.
template <int kTapCount, int kStep, int kGap, int kMargin>
struct Slide {
  static constexpr int kTaps = kTapCount, kStride = kStep, kDilation = kGap, kPadding = kMargin;
};

// Dimensions run from the outermost to the innermost.
template <int kChannelCount, class... Slides>
struct Convolution {
  static constexpr int kRank = sizeof...(Slides), kChannels = kChannelCount;
  static constexpr int kTaps = (Slides::kTaps * ...);
  using Innermost = decltype((Slides{}, ...));
  // How many more pixels than outputs a line's windows cover, at a stride of 1.
  static constexpr int kHalo = (Innermost::kTaps - 1) * Innermost::kDilation;

  int64_t input[kRank], output[kRank];

  struct Place {
    int image;
    int at[kRank];
  };

  // Where the first tap of a row lies in the input.
  STITCH_INLINE Place corner(int row) const {
    constexpr int kStrides[] = {Slides::kStride...}, kPaddings[] = {Slides::kPadding...};
    Place place;
#pragma unroll
    for (int dim = kRank - 1; dim >= 0; --dim) {
      place.at[dim] = row % int(output[dim]) * kStrides[dim] - kPaddings[dim];
      row /= int(output[dim]);
    }
    place.image = row;
    return place;
  }

  // How far a tap lies from the first.
  STITCH_INLINE static Place reach(int tap) {
    constexpr int kCounts[] = {Slides::kTaps...}, kDilations[] = {Slides::kDilation...};
    Place place{};
#pragma unroll
    for (int dim = kRank - 1; dim >= 0; --dim) {
      place.at[dim] = tap % kCounts[dim] * kDilations[dim];
      tap /= kCounts[dim];
    }
    return place;
  }

  STITCH_INLINE static constexpr int stride(int dim) {
    constexpr int kStrides[] = {Slides::kStride...};
    return kStrides[dim];
  }

  // From a window's first tap to its last.
  STITCH_INLINE static constexpr int span(int dim) {
    constexpr int kSpans[] = {(Slides::kTaps - 1) * Slides::kDilation + 1 ...};
    return kSpans[dim];
  }

  // Where the window of the output at `place` starts.
  template <class Index>
  STITCH_INLINE static constexpr Index start(int dim, Index place) {
    constexpr int kPaddings[] = {Slides::kPadding...};
    return place * stride(dim) - kPaddings[dim];
  }
};

// Stands for the window of a plain matmul.
struct NoWindow {
  static constexpr int kRank = 0;
};

// A convolution with `kHalo` more outputs in each line, which are dropped. The next tap along a line then
// reads the next row's patch, for every row that is kept.
template <class Body>
struct WithHalos : Body {
  using Index = typename Body::Index;
  using Window = typename Body::Window;

  static WithHalos bind(const Binding& binding) { return {Body::bind(binding)}; }

  STITCH_INLINE Index line() const { return Index(Body::window().output[Window::kRank - 1]); }

  auto matmul() const {
    auto matmul = Body::matmul();
    matmul.m = matmul.m / line() * (line() + Window::kHalo);
    return matmul;
  }

  Window window() const {
    Window window = Body::window();
    window.output[Window::kRank - 1] += Window::kHalo;
    return window;
  }

  template <class Visit>
  STITCH_DEVICE void sections(Visit visit) const {
    Body::sections([&](Index first, Index end, auto section, auto... order) {
      const auto without_halos = [=, this](Index row, Index chunk) {
        const Index at = row % (line() + Window::kHalo);
        const auto rest = section(row / (line() + Window::kHalo) * line() + min_of(at, line() - 1), chunk);
        return [rest, kept = at < line()](const auto* product) {
          if (kept) rest(product);
        };
      };
      visit(first, end, without_halos, order...);
    });
  }
};

template <class Body>
auto window_of(const Body& body) {
  if constexpr (requires { body.window(); })
    return body.window();
  else
    return NoWindow{};
}

template <class Body>
using WindowOf = decltype(window_of(std::declval<Body>()));

}  // namespace stitch
