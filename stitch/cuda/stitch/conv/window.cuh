// A convolution as an implicit GEMM: the geometry of its window.
//
// A row of A is the im2col of one output pixel, filter tap after filter tap. The image is channels-last, and
// the im2col matrix is never stored.
#pragma once

#include <stitch/common/vec.cuh>

#include <utility>

namespace stitch {

// The window along one dimension: size, stride, dilation and the padding before the image.
template <int kWindowSize, int kWindowStride, int kWindowDilation, int kWindowPadding>
struct WindowDim {
  static constexpr int kTaps = kWindowSize, kStride = kWindowStride, kDilation = kWindowDilation,
                       kPadding = kWindowPadding;
};

// A convolution's window. Dimensions run from the outermost to the innermost.
template <int kChannelCount, class... Dims>
struct Convolution {
  static constexpr int kRank = sizeof...(Dims), kChannels = kChannelCount;
  static constexpr int kTaps = (Dims::kTaps * ...);
  using Innermost = decltype((Dims{}, ...));
  // How many more pixels than outputs a line's windows cover, at a stride of 1.
  static constexpr int kHalo = (Innermost::kTaps - 1) * Innermost::kDilation;

  int64_t input[kRank], output[kRank];

  struct Coordinate {
    int image;
    int at[kRank];
  };

  // Where the first tap of a row lies in the input.
  STITCH_INLINE Coordinate corner(int row) const {
    constexpr int kStrides[] = {Dims::kStride...}, kPaddings[] = {Dims::kPadding...};
    Coordinate position;
#pragma unroll
    for (int dim = kRank - 1; dim >= 0; --dim) {
      position.at[dim] = row % int(output[dim]) * kStrides[dim] - kPaddings[dim];
      row /= int(output[dim]);
    }
    position.image = row;
    return position;
  }

  // How far a tap lies from the first.
  STITCH_INLINE static Coordinate tap_offset(int tap) {
    constexpr int kCounts[] = {Dims::kTaps...}, kDilations[] = {Dims::kDilation...};
    Coordinate position{};
#pragma unroll
    for (int dim = kRank - 1; dim >= 0; --dim) {
      position.at[dim] = tap % kCounts[dim] * kDilations[dim];
      tap /= kCounts[dim];
    }
    return position;
  }

  STITCH_INLINE static constexpr int stride(int dim) {
    constexpr int kStrides[] = {Dims::kStride...};
    return kStrides[dim];
  }

  STITCH_INLINE static constexpr int taps(int dim) {
    constexpr int kCounts[] = {Dims::kTaps...};
    return kCounts[dim];
  }

  STITCH_INLINE static constexpr int dilation(int dim) {
    constexpr int kDilations[] = {Dims::kDilation...};
    return kDilations[dim];
  }

  // From a window's first tap to its last.
  STITCH_INLINE static constexpr int span(int dim) {
    constexpr int kSpans[] = {(Dims::kTaps - 1) * Dims::kDilation + 1 ...};
    return kSpans[dim];
  }

  // Where the window of the output at `position` starts.
  template <class Index>
  STITCH_INLINE static constexpr Index start(int dim, Index position) {
    constexpr int kPaddings[] = {Dims::kPadding...};
    return position * stride(dim) - kPaddings[dim];
  }
};

// The window of a plain GEMM.
struct NoWindow {
  static constexpr int kRank = 0;
};

// A convolution with `kHalo` more outputs in each line, which are dropped. For every row that is kept, the
// next tap along a line then reads the next row of the im2col matrix.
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
