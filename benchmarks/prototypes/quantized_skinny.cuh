// A skinny GEMM (up to 16 rows) with int4, int8 or FP8 weights, which are unpacked in registers.
//
// Each warp streams one contiguous run of weights through a pipeline of its own, which fills while the
// previous kernel still runs. The warps of a block divide its strips and its K; on sm_90 the blocks of a
// cluster can divide K further.
#pragma once

#include "quantized_formats.cuh"

namespace stitch {

// `weights` is [n / 16 / kStrips, k / 128, kStrips] strips. With `kBulk`, TMA loads them (sm_90).
template <class Format, int kTileM, int kStrips, int kWarpsN, int kWarpsK, int kStages, int kSplitK,
          bool kBulk>
struct QuantizedSkinny {
  using X = typename Format::Activation;
  static constexpr int kWarps = kWarpsN * kWarpsK, kThreads = 32 * kWarps, kTileN = 16 * kStrips * kWarpsN;
  static constexpr int kStageBytes = kStrips * Format::kStripBytes, kOctets = kTileM / 8;
  static constexpr int kLoadsOfX = kGemvTileK * sizeof(X) / 64, kPitch = kTileN + 4;
  // A warp with one accumulator would wait for each mma in turn.
  static constexpr int kChains = kStrips * kOctets >= 4 ? 1 : 2;
  using Activations = uint4[kOctets][kLoadsOfX];
  using Accumulators = float[kChains][kStrips][kOctets][4];

  struct Storage {
    union {
      alignas(16) char stages[kWarps][kStages][kStageBytes];
      float partials[kWarpsK][kTileM][kPitch];
    };
    sm90::Mbarrier full[kWarps][kStages];
  };

  STITCH_DEVICE static void run(const QuantizedGemm& gemm, Storage& shared) {
    const int warp = sm90::warp_index(), warp_n = warp % kWarpsN, warp_k = warp / kWarpsN;
    const int k_tiles = gemm.k / kGemvTileK, part = blockIdx.x % kSplitK * kWarpsK + warp_k;
    const int first = k_tiles * part / (kSplitK * kWarpsK), end = k_tiles * (part + 1) / (kSplitK * kWarpsK);
    const char* stream =
        gemm.weights + int64_t(blockIdx.x / kSplitK * kWarpsN + warp_n) * k_tiles * kStageBytes;
    const auto fetch = [&](int tile, int stage) {
      if (tile < end)
        load_stage(shared.stages[warp][stage], stream + tile * kStageBytes, shared.full[warp][stage]);
      if constexpr (!kBulk) cp_async_commit();
    };
    if constexpr (kBulk) {
      if (threadIdx.x % 32 < kStages) shared.full[warp][threadIdx.x % 32].init(1);
      asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
      __syncwarp();
    }
    for (int stage = 0; stage < kStages; ++stage) fetch(first + stage, stage);
    if (end - first < gemm.release_lead) pdl_launch_dependents();
    pdl_wait();

    Accumulators acc = {};
    Activations even = {}, odd = {};
    sm90::PipelineState<kStages> at;
    const auto step = [&](int tile, const Activations& x, Activations& next) {
      if (end - tile == gemm.release_lead) pdl_launch_dependents();
      if (tile + 1 < end) load_activations(next, gemm, tile + 1);
      if constexpr (kBulk)
        shared.full[warp][at.slot].wait(at.phase);
      else
        cp_async_wait<kStages - 1>();
      __syncwarp();
      multiply(acc, shared.stages[warp][at.slot], x);
      __syncwarp();
      fetch(tile + kStages, at.slot);
      at.advance();
    };
    if (first < end) load_activations(even, gemm, first);
    for (int tile = first; tile < end; tile += 2) {
      step(tile, even, odd);
      if (tile + 1 < end) step(tile + 1, odd, even);
    }
    __syncthreads();
    store_tile(shared.partials[warp_k], acc, warp_n);
    finish(gemm, shared);
  }

 private:
  STITCH_DEVICE static void load_stage(char* to, const char* from, sm90::Mbarrier& full) {
    if constexpr (kBulk) {
      if (sm90::elect_one()) stream_bytes(to, from, kStageBytes, full);
    } else {
#pragma unroll
      for (int line = 0; line < kStageBytes; line += 512) {
        if (const int at = line + threadIdx.x % 32 * 16; at < kStageBytes) cp_async(to + at, from + at, true);
      }
    }
  }

  STITCH_DEVICE static void load_activations(Activations& x, const QuantizedGemm& gemm, int tile) {
#pragma unroll
    for (int octet = 0; octet < kOctets; ++octet) {
      const int row = 8 * octet + threadIdx.x % 32 / 4;
      const X* from = static_cast<const X*>(gemm.x) + row * gemm.k + tile * kGemvTileK;
#pragma unroll
      for (int i = 0; i < kLoadsOfX; ++i) {
        if (row < gemm.m)
          x[octet][i] = __ldca(reinterpret_cast<const uint4*>(from) + 4 * i + threadIdx.x % 4);
      }
    }
  }

  STITCH_DEVICE static void multiply(Accumulators& acc, const char* stage, const Activations& x) {
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) {
      Format::unpack(stage + strip * Format::kStripBytes, [&](int i, const uint32_t* a) {
#pragma unroll
        for (int octet = 0; octet < kOctets; ++octet) {
          multiply_fragment<X>(acc[i % kChains][strip][octet], a, x[octet][i / 2], i);
        }
      });
    }
  }

  STITCH_DEVICE static void store_tile(float (*partial)[kPitch], const Accumulators& acc, int warp_n) {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int at = 0; at < 4 * kStrips * kOctets; ++at) {
      const int i = at % 4, octet = at / 4 % kOctets, strip = at / 4 / kOctets;
      partial[8 * octet + lane % 4 * 2 + i % 2][16 * (warp_n * kStrips + strip) + lane / 4 + i / 2 * 8] =
          acc[0][strip][octet][i] + (kChains == 2 ? acc[kChains - 1][strip][octet][i] : 0);
    }
  }

  // Adds the warps' partial sums, and then the blocks', in a fixed order.
  STITCH_DEVICE static void finish(const QuantizedGemm& gemm, Storage& shared) {
    constexpr int kQuads = kTileN / 4;
    const auto quad = [&](int warp_k, int item) {
      return &shared.partials[warp_k][item / kQuads][item % kQuads * 4];
    };
    const auto write = [&](int item, Vec<float, 4> total) {
      gemm.write(item / kQuads, blockIdx.x / kSplitK * kTileN + item % kQuads * 4, total);
    };
    __syncthreads();
    for (int item = threadIdx.x; item < gemm.m * kQuads; item += kThreads) {
      auto total = load<4>(quad(0, item));
#pragma unroll
      for (int warp_k = 1; warp_k < kWarpsK; ++warp_k) total = total + load<4>(quad(warp_k, item));
      if constexpr (kSplitK == 1)
        write(item, total);
      else
        store<4>(quad(0, item), total);
    }
    if constexpr (kSplitK > 1) {
      sm90::sync_cluster();
      for (int item = threadIdx.x * kSplitK + blockIdx.x % kSplitK; item < gemm.m * kQuads;
           item += kThreads * kSplitK) {
        auto total = sm90::load_dsmem(quad(0, item), 0);
#pragma unroll
        for (int rank = 1; rank < kSplitK; ++rank) total = total + sm90::load_dsmem(quad(0, item), rank);
        write(item, total);
      }
      sm90::sync_cluster_before_exit();
    }
  }
};

// Two blocks fit an SM, so that the next kernel's pipeline can fill beside this one's.
template <class Kernel>
__global__ void __launch_bounds__(Kernel::kThreads, 2) quantized_skinny_kernel(const QuantizedGemm gemm) {
  extern __shared__ uint4 skinny_storage[];
  Kernel::run(gemm, *reinterpret_cast<typename Kernel::Storage*>(skinny_storage));
}

template <class Kernel>
void launch_quantized_skinny(const QuantizedGemm& gemm, unsigned split_k, cudaStream_t stream) {
  constexpr size_t kBytes = sizeof(typename Kernel::Storage);
  allow_shared_bytes(quantized_skinny_kernel<Kernel>, kBytes);
  launch_pdl(quantized_skinny_kernel<Kernel>,
             {gemm.n / Kernel::kTileN * split_k, Kernel::kThreads, kBytes, split_k}, stream, gemm);
}

}  // namespace stitch
