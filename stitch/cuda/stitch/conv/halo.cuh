// A spatial tile of a convolution's outputs, whose inputs a block copies to shared memory once, with their
// halo.
//
// cp.async also fills in the padding. With a dilation, a tile's outputs are that far apart: its windows are
// then dense in the pixels that it loads.
//
// Besides the epilogue of gemm/epilogue.cuh, `Body` has:
//   using Element;  using Window;  Window window() const;      of two dimensions
//   kChannels;  Index images() const;  const Element* filters() const;
//   const Element* pixel(Index image, Index y, Index x) const;      its channels are contiguous
#pragma once

#include <stitch/gemm/epilogue.cuh>
#include <stitch/ptx/mma_sync.cuh>

namespace stitch {

// A tile of `kSide` outputs along one dimension.
template <class Window, int kDim, int kSide>
struct HaloAxis {
  static constexpr int kOutputs = kSide, kTaps = Window::taps(kDim), kStride = Window::stride(kDim),
                       kDilation = Window::dilation(kDim), kInputs = (kOutputs - 1) * kStride + kTaps;

  template <class Index>
  STITCH_INLINE static Index tiles(Index outputs) {
    return ceil_div(outputs, kOutputs * kDilation) * kDilation;
  }

  // Takes this dimension's part off the number of a tile, and gives the tile's first output.
  template <class Index>
  STITCH_DEVICE static Index take_first_output(unsigned& tile, Index outputs) {
    const unsigned count = tiles(outputs), own = tile % count;
    tile /= count;
    return Index(own / kDilation) * (kOutputs * kDilation) + own % kDilation;
  }
};

// `kHeight` by `kWidth` outputs of one image, with `kTileChannels` of the input from `channel` on.
template <class Body, int kHeight, int kWidth, int kTileChannels>
struct HaloTile {
  using Index = typename Body::Index;
  using Element = typename Body::Element;
  using Window = typename Body::Window;
  using Y = HaloAxis<Window, 0, kHeight>;
  using X = HaloAxis<Window, 1, kWidth>;
  static constexpr int kChunk = 16 / sizeof(Element), kChunks = kTileChannels / kChunk;
  static constexpr int kAcross = ceil_div(Body::kChannels, kTileChannels);

  const Body& body;
  Index channel, image, first_y, first_x;

  STITCH_INLINE static Index in_an_image(const Body& body) {
    const auto window = body.window();
    return Y::tiles(Index(window.output[0])) * X::tiles(Index(window.output[1]));
  }

  // How many there are for each range of channels.
  STITCH_INLINE static Index count(const Body& body) { return body.images() * in_an_image(body); }

  STITCH_DEVICE HaloTile(const Body& step, unsigned range, unsigned tile)
      : body(step), channel(range * kTileChannels) {
    first_x = X::take_first_output(tile, width());
    first_y = Y::take_first_output(tile, height());
    image = tile;
  }

  STITCH_DEVICE Index height() const { return Index(body.window().output[0]); }
  STITCH_DEVICE Index width() const { return Index(body.window().output[1]); }

  // The epilogue's row.
  STITCH_DEVICE Index row(Index y, Index x) const {
    return assume_nonnegative<Index>((image * height() + y) * width() + x);
  }

  STITCH_DEVICE bool has_channel(int own) const {
    return Body::kChannels % kTileChannels == 0 || channel + own < Body::kChannels;
  }

  // Starts to copy each pixel to `staged + place(y, x)`. A thread keeps to one column of chunks, so that only
  // the line changes from one copy to the next.
  template <int kThreads, class Place>
  STITCH_DEVICE void stage(Element* staged, Place place) const {
    constexpr int kColumns = X::kInputs * kChunks, kLinesAtOnce = max_of(1, kThreads / kColumns);
    const auto window = body.window();
    const Index top = Window::start(0, first_y), left = Window::start(1, first_x);
#pragma unroll
    for (int first = 0; first < kColumns * kLinesAtOnce; first += kThreads) {
      const unsigned item = first + threadIdx.x, first_line = item / kColumns;
      if (first_line >= kLinesAtOnce) break;
      const int column = item % kColumns / kChunks, own = item % kChunks * kChunk;
      const Index x = left + column * X::kDilation;
      const bool has_column = x >= 0 && x < Index(window.input[1]) && has_channel(own);
      Element* to = staged + place(0, column) + own;
#pragma unroll
      for (int lines = 0; lines < Y::kInputs; lines += kLinesAtOnce) {
        const int line = lines + (kLinesAtOnce > 1 ? first_line : 0);
        const Index y = top + line * Y::kDilation;
        const bool inside = has_column && y >= 0 && y < Index(window.input[0]);
        if (line < Y::kInputs)
          cp_async(to + place(line, 0), inside ? body.pixel(image, y, x) + channel + own : body.filters(),
                   inside);
      }
    }
    cp_async_commit();
  }
};

}  // namespace stitch
