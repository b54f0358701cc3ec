// A tiled depthwise convolution over a channels-last image, without tensor cores.
//
// A thread sums a patch of outputs for a few channels, so that it uses each input many times. `Body` is as in
// conv/halo.cuh, with filters of [taps, channels], and has:
//   kOutputMultiple[2]      a known factor of each extent of the output
// Its epilogue is as in gemm/register_epilogue.cuh. It may also sum a result over each image, as in
// conv/squeeze.cuh.
#pragma once

#include <stitch/conv/squeeze.cuh>
#include <stitch/gemm/register_epilogue.cuh>

namespace stitch {

// A block takes `kTileChannels` channels of some patches, and a thread `kHeld` of one.
template <class Body, int kTileChannels, int kHeld, int kPatchY, int kPatchX, int kPatchesY, int kPatchesX>
struct DepthwiseBlock {
  using Index = typename Body::Index;
  using Element = typename Body::Element;
  using Window = typename Body::Window;
  using Tile = HaloTile<Body, kPatchY * kPatchesY, kPatchX * kPatchesX, kTileChannels>;
  using Y = typename Tile::Y;
  using X = typename Tile::X;
  using Sums = Vec<float, kHeld>[kPatchY][kPatchX];

  static constexpr int kLanes = kTileChannels / kHeld, kThreads = kLanes * kPatchesY * kPatchesX;
  // Gaps between the patches put each thread's inputs in the banks after those of the thread before it.
  static constexpr int kBanks = 128 / sizeof(Element), kStepY = kPatchY * Y::kStride,
                       kStepX = kPatchX * X::kStride;
  static constexpr int kGapX = floor_mod(kTileChannels * (1 - kStepX), kBanks);
  static constexpr int kLine = X::kInputs * kTileChannels + (X::kInputs - 1) / kStepX * kGapX;
  static constexpr int kGapY = floor_mod(kPatchesX * kTileChannels - kStepY * kLine, kBanks);

  struct Staged {
    alignas(16) Element image[Y::kInputs * kLine + (Y::kInputs - 1) / kStepY * kGapY];
    alignas(16) float filters[Window::kTaps][kTileChannels];
    alignas(16) float squeezed[HasSqueeze<Body> ? kPatchesY * kPatchesX : 1][kTileChannels];
  };

  Tile tile;
  Staged& staged;

  STITCH_DEVICE void stage() const {
    tile.template stage<kThreads>(staged.image, [](int y, int x) { return place(y, x); });
    for (unsigned item = threadIdx.x; item < Window::kTaps * Tile::kChunks; item += kThreads) {
      const int tap = item / Tile::kChunks, own = item % Tile::kChunks * Tile::kChunk;
      const Index channel = tile.has_channel(own) ? tile.channel + own : 0;
      store<Tile::kChunk>(&staged.filters[tap][own],
                          load<Tile::kChunk>(tile.body.filters() + tap * Body::kChannels + channel));
    }
    cp_async_wait<0>();
    __syncthreads();
  }

  // Gives the thread's share of a squeeze.
  STITCH_DEVICE Vec<float, kHeld> convolve() const {
    Vec<float, kHeld> squeezed = 0.0f;
    const int own = threadIdx.x % kLanes * kHeld, patch = threadIdx.x / kLanes;
    const int down = patch / kPatchesX * kPatchY, along = patch % kPatchesX * kPatchX;
    const Index top = tile.first_y + down * Y::kDilation, left = tile.first_x + along * X::kDilation;
    if (!tile.has_channel(own) || top >= tile.height() || left >= tile.width()) return squeezed;
    Sums sums;
    sum_patch(sums, staged.image + place(down * Y::kStride, along * X::kStride) + own, own);
    const auto exists = [&](int at) { return kFillsX || left + at * X::kDilation < tile.width(); };
#pragma unroll
    for (int line = 0; line < kPatchY; ++line) {
      const Index y = top + line * Y::kDilation;
      const auto row_of = [&](int at) { return tile.row(y, left) + (exists(at) ? at * X::kDilation : 0); };
      if (!kFillsY && y >= tile.height()) break;
      run_epilogue_in_registers(tile.body, sums[line], tile.channel + own, row_of, exists);
      if constexpr (HasSqueeze<Body>) {
        const Index chunk = assume_nonnegative<Index>(tile.channel + own) / kHeld;
#pragma unroll
        for (int at = 0; at < kPatchX; ++at) {
          if (exists(at)) squeezed = squeezed + tile.body.terms(row_of(at), chunk);
        }
      }
    }
    return squeezed;
  }

 private:
  // Whether no patch overhangs the image.
  static constexpr bool kFillsY = Body::kOutputMultiple[0] % (kPatchY * Y::kDilation) == 0,
                        kFillsX = Body::kOutputMultiple[1] % (kPatchX * X::kDilation) == 0;

  STITCH_INLINE static constexpr int place(unsigned y, unsigned x) {
    return y * kLine + y / kStepY * kGapY + x * kTileChannels + x / kStepX * kGapX;
  }

  // Within what is unrolled, the compiler loads and widens each input once, for all the taps that meet it.
  STITCH_DEVICE void sum_patch(Sums& sums, const Element* corner, int own) const {
    constexpr int kUnrollY = Window::kTaps <= 49 ? Y::kTaps : 1, kUnrollX = X::kTaps <= 64 ? X::kTaps : 16;
#pragma unroll
    for (int i = 0; i < kPatchY * kPatchX; ++i) sums[i / kPatchX][i % kPatchX] = 0.0f;
#pragma unroll kUnrollY
    for (int tap_y = 0; tap_y < Y::kTaps; ++tap_y) {
#pragma unroll kUnrollX
      for (int tap_x = 0; tap_x < X::kTaps; ++tap_x) {
        const auto weight = load<kHeld>(&staged.filters[tap_y * X::kTaps + tap_x][own]);
#pragma unroll
        for (int i = 0; i < kPatchY * kPatchX; ++i) {
          const int y = i / kPatchX, x = i % kPatchX;
          const auto input = load<kHeld>(corner + place(y * Y::kStride + tap_y, x * X::kStride + tap_x));
#pragma unroll
          for (int e = 0; e < kHeld; ++e) sums[y][x][e] = fmaf(input[e], weight[e], sums[y][x][e]);
        }
      }
    }
#ifdef __CUDA_ARCH__
    // Or the compiler moves each sum into the branch that stores it, and spills all the inputs.
#pragma unroll
    for (int i = 0; i < kPatchY * kPatchX * kHeld; ++i)
      asm volatile("" : "+f"(sums[i / kHeld / kPatchX][i / kHeld % kPatchX][i % kHeld]));
#endif
  }
};

template <class Body, class Block, int kMinBlocks>
__global__ void __launch_bounds__(Block::kThreads, kMinBlocks)
    depthwise_convolution_kernel(const __grid_constant__ Body body, const TileSums<Body> sums) {
  extern __shared__ __align__(16) char depthwise_storage[];
  constexpr int kAcross = Block::Tile::kAcross;
  const Block block{{body, blockIdx.x % kAcross, blockIdx.x / kAcross},
                    *reinterpret_cast<typename Block::Staged*>(depthwise_storage)};
  pdl_launch_dependents_and_wait();
  block.stage();
  const auto squeezed = block.convolve();
  if constexpr (HasSqueeze<Body>) {
    constexpr int kHeld = kVectorWidth<std::remove_const_t<decltype(squeezed)>>;
    store<kHeld>(&block.staged.squeezed[threadIdx.x / Block::kLanes][threadIdx.x % Block::kLanes * kHeld],
                 squeezed);
    __syncthreads();
    sums.add_block(block.tile, blockIdx.x / kAcross, block.staged.squeezed);
  }
}

// `kMinBlocks` share an SM, which limits a thread's registers. `kSizes` are those of a `DepthwiseBlock`.
template <class Body, int kMinBlocks, int... kSizes>
class DepthwiseConvolution : public Step {
  using Block = DepthwiseBlock<Body, kSizes...>;
  static constexpr size_t kSharedBytes = sizeof(typename Block::Staged);
  static_assert(kSharedBytes <= kMaxSharedBytes);

 public:
  void prepare(const Binding& binding) override {
    body_ = Body::bind(binding);
    sums_ = {static_cast<float*>(binding.workspace), int(Block::Tile::in_an_image(body_))};
    allow_shared_bytes(depthwise_convolution_kernel<Body, Block, kMinBlocks>, kSharedBytes);
  }

  void launch(cudaStream_t stream) const override {
    const unsigned blocks = Block::Tile::count(body_) * Block::Tile::kAcross;
    launch_pdl(depthwise_convolution_kernel<Body, Block, kMinBlocks>, {blocks, Block::kThreads, kSharedBytes},
               stream, body_, sums_);
    if constexpr (HasSqueeze<Body>) sums_.launch(body_, stream);
  }

 private:
  Body body_{};
  TileSums<Body> sums_{};
};

}  // namespace stitch
