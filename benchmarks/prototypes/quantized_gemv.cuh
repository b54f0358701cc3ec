// A GEMV with int4, int8 or FP8 weights on sm_90, whose one row of activations stays in shared memory.
//
// There is one block for each SM, with a contiguous run of strips. Its warps take the run's chunks in turn,
// each through a TMA pipeline of its own.
#pragma once

#include "quantized_formats.cuh"

namespace stitch {

// `weights` is [n / 16, k / 128] strips, and a chunk is `kTiles` of them. A block has at most 16 strips.
template <class Format, int kWarps, int kTiles>
struct QuantizedGemv {
  using X = typename Format::Activation;
  static constexpr int kThreads = 32 * kWarps, kChunkBytes = kTiles * Format::kStripBytes, kMaxStages = 16;
  // Half of an SM's, so that the next kernel's pipeline can fill beside this one's.
  static constexpr int kSharedBytes = 113 * 1024;

  // The row of x follows, and then the warps' stages.
  struct alignas(128) Header {
    sm90::Mbarrier full[kWarps][kMaxStages], has_x;
  };

  STITCH_DEVICE static void run(const QuantizedGemm& gemm, Header& shared) {
    const int warp = sm90::warp_index(), lane = threadIdx.x % 32;
    const int first_strip = gemm.n / 16 * blockIdx.x / gridDim.x;
    const int strips = gemm.n / 16 * (blockIdx.x + 1) / gridDim.x - first_strip;
    const int chunks_a_strip = gemm.k / kGemvTileK / kTiles, x_bytes = gemm.k * sizeof(X);
    const int count = (strips * chunks_a_strip - warp + kWarps - 1) / kWarps;
    char* x = reinterpret_cast<char*>(&shared + 1);
    const auto partials = reinterpret_cast<float (*)[kWarps][16]>(x + x_bytes);
    char* all_stages = reinterpret_cast<char*>(partials + strips);
    const int room = kSharedBytes - (all_stages - reinterpret_cast<char*>(&shared));
    const int stages = min_of(kMaxStages, room / (kWarps * kChunkBytes));
    char* own = all_stages + warp * stages * kChunkBytes;
    const char* stream = gemm.weights + (int64_t(first_strip) * chunks_a_strip + warp) * kChunkBytes;
    const auto fetch = [&](int iteration, int stage) {
      stream_bytes(own + stage * kChunkBytes, stream + iteration * (kWarps * kChunkBytes), kChunkBytes,
                   shared.full[warp][stage]);
    };

    if (lane < stages) shared.full[warp][lane].init(1);
    if (threadIdx.x == 0) shared.has_x.init(1);
    for (int i = threadIdx.x; i < strips * kWarps * 16; i += kThreads) (&partials[0][0][0])[i] = 0;
    sm90::fence_mbarrier_init_and_sync<false>();
    for (int stage = 0; stage < min_of(stages, count); ++stage) {
      if (sm90::elect_one()) fetch(stage, stage);
    }
    if (count < gemm.release_lead) pdl_launch_dependents();
    pdl_wait();
    if (threadIdx.x == 0) {
      shared.has_x.arrive_expect_tx(x_bytes);
      asm volatile(
          "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(
              shared_address(x)),
          "l"(gemm.x), "r"(x_bytes), "r"(shared.has_x.address())
          : "memory");
    }
    shared.has_x.wait(0);

    int strip = warp / chunks_a_strip, chunk = warp % chunks_a_strip;
    for (int iteration = 0, stage = 0, phase = 0; iteration < count; ++iteration) {
      if (count - iteration == gemm.release_lead) pdl_launch_dependents();
      shared.full[warp][stage].wait(phase);
      multiply(partials[strip][warp], own + stage * kChunkBytes, x + chunk * kTiles * kGemvTileK * sizeof(X));
      __syncwarp();
      if (iteration + stages < count && sm90::elect_one()) fetch(iteration + stages, stage);
      if (++stage == stages) stage = 0, phase ^= 1;
      for (chunk += kWarps; chunk >= chunks_a_strip; chunk -= chunks_a_strip) ++strip;
    }
    __syncthreads();
    if (threadIdx.x >= 4 * strips) return;
    const auto part = [&](int from) {
      return load<4>(&partials[threadIdx.x / 4][from][threadIdx.x % 4 * 4]);
    };
    auto total = part(0);
#pragma unroll
    for (int from = 1; from < kWarps; ++from) total = total + part(from);
    gemm.write(0, 16 * first_strip + 4 * threadIdx.x, total);
  }

 private:
  STITCH_DEVICE static void multiply(float* partial, const char* weights, const char* x) {
    constexpr int kLoadsOfX = kGemvTileK * sizeof(X) / 64;
    const int lane = threadIdx.x % 32;
    float acc[2][4] = {};
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      uint4 b[kLoadsOfX];
#pragma unroll
      for (int i = 0; i < kLoadsOfX; ++i)
        b[i] = reinterpret_cast<const uint4*>(x)[4 * (tile * kLoadsOfX + i) + lane % 4];
      Format::unpack(weights + tile * Format::kStripBytes,
                     [&](int i, const uint32_t* a) { multiply_fragment<X>(acc[i % 2], a, b[i / 2], i); });
    }
    // All eight columns of the product are the same.
    if (lane % 4 < 2)
      partial[lane / 4 + lane % 4 * 8] += lane % 4 ? acc[0][2] + acc[1][2] : acc[0][0] + acc[1][0];
  }
};

template <class Kernel>
__global__ void __launch_bounds__(Kernel::kThreads, 2) quantized_gemv_kernel(const QuantizedGemm gemm) {
  extern __shared__ __align__(128) char gemv_storage[];
  Kernel::run(gemm, *reinterpret_cast<typename Kernel::Header*>(gemv_storage));
}

template <class Kernel>
void launch_quantized_gemv(const QuantizedGemm& gemm, unsigned sm_count, cudaStream_t stream) {
  allow_shared_bytes(quantized_gemv_kernel<Kernel>, Kernel::kSharedBytes);
  launch_pdl(quantized_gemv_kernel<Kernel>, {sm_count, Kernel::kThreads, Kernel::kSharedBytes}, stream, gemm);
}

}  // namespace stitch
