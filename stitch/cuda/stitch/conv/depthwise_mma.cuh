// A depthwise convolution of stride 1 in 16 bits on the tensor cores, for windows of up to 7 by 7.
//
// An MMA's rows are 16 patches of 2 by 2 outputs. Its K is 8 pixels of one line for 2 channels, as they lie
// in a channels-last image, and its columns are a patch's outputs for both. B holds the tap between each such
// pixel and output, or a zero. So a 7 by 7 window takes 8 MMAs for 128 outputs, in place of 196 FMAs a warp.
//
// `Body` is as in conv/halo_pipeline.cuh, with filters of [taps, channels].
#pragma once

#include <stitch/conv/halo_pipeline.cuh>

namespace stitch {

// A warp takes 8 channels of four strips, which are 8 outputs wide and `kStripHeight` high. `kStripsX` of
// them lie side by side. `kWarpsY` warps share the channels, one below the other.
template <class StepBody, int kTileChannels, int kStripHeight, int kStripsX, int kWarpsY>
struct DepthwiseMmaBlock {
  using Body = StepBody;
  using Element = typename Body::Element;
  static constexpr int kStripsY = 4 / kStripsX;
  using Tile = HaloTile<Body, kStripHeight * kStripsY * kWarpsY, 8 * kStripsX, kTileChannels>;
  using Y = typename Tile::Y;
  using X = typename Tile::X;
  static constexpr int kCols = kTileChannels, kThreads = 32 * Tile::kChunks * kWarpsY, kInFlight = 2;
  // An odd number of chunks apart, 8 pixels lie in different banks.
  static constexpr int kPitch = (Tile::kChunks | 1) * 8;
  // The lines under a patch.
  static constexpr int kLines = Y::kTaps + 1;
  static_assert(kIsHalf<Element> && X::kTaps <= 7 && X::kStride == 1 && Y::kStride == 1 &&
                kStripHeight % 2 == 0);

  // By line, half of K and pair of channels.
  uint32_t taps[kLines][2][4];

  STITCH_DEVICE void load_filters(const Body& body, unsigned range) {
    const int column = threadIdx.x % 32 / 4;
    const uint32_t own_channel = column % 2 ? 0xffff0000u : 0xffffu;
    const Element* filters = body.filters() + min_of(range * kCols + first_channel(), Body::kChannels - 8u);
#pragma unroll
    for (int i = 0; i < 2 * kLines; ++i) {
      const unsigned y = i / 2 - column / 4, x = i % 2 * 4 + threadIdx.x % 4 - column / 2 % 2;
      const bool exists = y < Y::kTaps && x < X::kTaps;
      const Words words = words_at(filters + (exists ? y * X::kTaps + x : 0) * Body::kChannels);
#pragma unroll
      for (int pair = 0; pair < 4; ++pair)
        taps[i / 2][i % 2][pair] = words[pair] & (exists ? own_channel : 0);
    }
  }

  // A thread goes down its strip with two patches, 4 pixels apart, which share a third of their loads.
  template <class Output>
  STITCH_DEVICE void convolve(const Tile& tile, const Element* image, Output& output) const {
    const int strip = threadIdx.x % 32 / 8, own = threadIdx.x % 4;
    const int top = (threadIdx.x / 32 / Tile::kChunks * kStripsY + strip / kStripsX) * kStripHeight;
    const int left = strip % kStripsX * 8 + threadIdx.x / 4 % 2 * 2;
    image += first_channel();
    float acc[kStripHeight / 2][4][4] = {};
    bool suspect = false;
#pragma unroll
    for (int line = 0; line < kStripHeight + Y::kTaps - 1; ++line) {
      const auto pixels = per_element<3>([&](int i) {
        return words_at(image + place(top + line, min_of(left + own + 4 * i, X::kInputs - 1)));
      });
#pragma unroll
      for (int patch = 0; patch < kStripHeight / 2; ++patch) {
        const int under = line - 2 * patch;
        if (under < 0 || under >= kLines) continue;
#pragma unroll
        for (int pair = 0; pair < 4; ++pair) {
          const uint32_t a[] = {pixels[0][pair], pixels[1][pair], pixels[1][pair], pixels[2][pair]};
          mma<Element>(acc[patch][pair], a, taps[under][0][pair], taps[under][1][pair]);
        }
        if (under < kLines - 1) continue;
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          const auto sums = per_element<8>([&](int e) { return acc[patch][e / 2][2 * half + e % 2]; });
          store<8>(sums_at(output, top + 2 * patch + own / 2, left + 4 * half + own % 2), sums);
          suspect |= has_nan(sums);
        }
      }
    }
    if (suspect) sum_plainly(tile, image, output, top + own / 2, left + own % 2);
  }

 private:
  using Words = Vec<uint32_t, 4>;

  STITCH_DEVICE static Words words_at(const Element* address) {
    return load<4>(reinterpret_cast<const uint32_t*>(address));
  }

  STITCH_DEVICE static int first_channel() { return threadIdx.x / 32 % Tile::kChunks * 8; }

  STITCH_DEVICE static int place(int y, int x) { return (y * X::kInputs + x) * kPitch; }

  template <class Output>
  STITCH_DEVICE static Element* sums_at(Output& output, int y, int x) {
    return &output[y * X::kOutputs + x][first_channel()];
  }

  STITCH_DEVICE static bool has_nan(const Vec<float, 8>& sums) {
    bool found = false;
#pragma unroll
    for (int e = 0; e < 8; ++e) found |= sums[e] != sums[e];
    return found;
  }

  // A zero of B turns an infinity outside a window into a NaN. So a thread that has one sums all its outputs
  // again, tap by tap.
  template <class Output>
  STITCH_DEVICE static void sum_plainly(const Tile& tile, const Element* image, Output& output, int top,
                                        int left) {
    if (!tile.has_channel(first_channel())) return;
    const Element* filters = tile.body.filters() + tile.channel + first_channel();
#pragma unroll 1
    for (int at = 0; at < kStripHeight; ++at) {
      const int y = top + at / 2 * 2, x = left + at % 2 * 4;
      Vec<float, 8> sums = 0.0f;
#pragma unroll 1
      for (int tap = 0; tap < Y::kTaps * X::kTaps; ++tap)
        sums = sums + load<8>(image + place(y + tap / X::kTaps, x + tap % X::kTaps)) *
                          load<8>(filters + tap * Body::kChannels);
      store<8>(sums_at(output, y, x), sums);
    }
  }
};

// `kMinBlocks` share an SM. `kSizes` are those of a `DepthwiseMmaBlock`.
template <class Body, int kMinBlocks, int... kSizes>
using DepthwiseMma = WeightStationaryStep<HaloPipeline<DepthwiseMmaBlock<Body, kSizes...>, kMinBlocks>>;

}  // namespace stitch
