// The sum of a convolution's result over each image's pixels, as squeeze-and-excite takes it.
//
// A block adds up its own tile. Unless that is the whole image, it leaves its sums in the workspace, and a
// second kernel adds those in a fixed order. `Body` is as in conv/halo.cuh, and has:
//   auto terms(Index row, Index chunk) const;        once the same thread has run the epilogue there
//   void finish_sum(Index image, Index channel, float sum) const;
#pragma once

#include <stitch/conv/halo.cuh>

namespace stitch {

template <class Body>
concept HasSqueeze = requires { &Body::finish_sum; };

// The sums of each tile, as [image, tile, channel]. There are none where an image is one tile.
template <class Body>
struct TileSums {
  using Index = typename Body::Index;
  static constexpr int kParts = 16, kAcross = ceil_div(Body::kChannels, 32);
  float* data;
  int tiles;

  // `sums` has those of `kThreadRows` rows of threads, which a barrier has followed.
  template <class Tile, int kThreadRows, int kTileChannels>
  STITCH_DEVICE void add_block(const Tile& tile, unsigned number,
                               const float (&sums)[kThreadRows][kTileChannels]) const {
    for (int own = threadIdx.x; own < kTileChannels && tile.has_channel(own); own += blockDim.x) {
      float total = 0;
#pragma unroll
      for (int row = 0; row < kThreadRows; ++row) total += sums[row][own];
      if (tiles == 1)
        tile.body.finish_sum(tile.image, tile.channel + own, total);
      else
        data[int64_t(number) * Body::kChannels + tile.channel + own] = total;
    }
  }

  // A warp takes 32 channels of one image, and every `kParts`-th tile.
  STITCH_DEVICE void add_tiles(const Body& body, float (&parts)[kParts][32]) const {
    const int lane = threadIdx.x % 32, part = threadIdx.x / 32;
    const Index image = blockIdx.x / kAcross, channel = blockIdx.x % kAcross * 32 + lane;
    float total = 0;
#pragma unroll 4
    for (int tile = part; tile < tiles && channel < Body::kChannels; tile += kParts)
      total += data[(int64_t(image) * tiles + tile) * Body::kChannels + channel];
    parts[part][lane] = total;
    __syncthreads();
    if (part > 0 || channel >= Body::kChannels) return;
#pragma unroll
    for (int other = 1; other < kParts; ++other) total += parts[other][lane];
    body.finish_sum(image, channel, total);
  }

  void launch(const Body& body, cudaStream_t stream) const;
};

template <class Body>
__global__ void __launch_bounds__(32 * TileSums<Body>::kParts)
    squeeze_kernel(const __grid_constant__ Body body, const TileSums<Body> sums) {
  __shared__ float parts[TileSums<Body>::kParts][32];
  pdl_launch_dependents_and_wait();
  sums.add_tiles(body, parts);
}

template <class Body>
void TileSums<Body>::launch(const Body& body, cudaStream_t stream) const {
  if (tiles > 1)
    launch_pdl(squeeze_kernel<Body>, {unsigned(body.images() * kAcross), 32 * kParts}, stream, body, *this);
}

}  // namespace stitch
