// A skinny GEMM (1 to 64 rows) with int4, int8 or FP8 weights, which are unpacked in registers. sm_80 and up.
//
// The weights are the tall operand of mma.sync (swap-AB). They are packed so that each warp streams one
// contiguous run through a cp.async pipeline of its own, which fills while the previous kernel still runs.
// A strip is 16 output columns, and a k-tile is 128 deep. The warps of a block divide its strips and its K;
// on sm_90 the blocks of a cluster can divide K further.
#pragma once

#include <stitch/hopper/tma.cuh>
#include <stitch/math.cuh>

namespace stitch {

constexpr int kGemvTileK = 128;

STITCH_DEVICE __nv_bfloat162 as_pair(uint32_t word) { return reinterpret_cast<__nv_bfloat162&>(word); }
STITCH_DEVICE uint32_t as_word(__nv_bfloat162 pair) { return reinterpret_cast<uint32_t&>(pair); }

// `128 + (word & kMask)` in each bf16 half.
template <uint32_t kMask>
STITCH_DEVICE __nv_bfloat162 over_128(uint32_t word) {
  asm("lop3.b32 %0, %0, %1, 0x43004300, 0xea;" : "+r"(word) : "r"(kMask));
  return as_pair(word);
}

STITCH_DEVICE uint4 lane_chunk(const char* strip, int chunk) {
  return reinterpret_cast<const uint4*>(strip)[32 * chunk + threadIdx.x % 32];
}

// A format has the bytes of one strip's k-tile, and `unpack`, which calls `use(i, a)` with the A fragment of
// each mma in turn.

// (q - 8) * scale + zero, rounded to bf16, with a scale and a zero for each 128 of K.
struct Int4Groups {
  using Activation = bf16;
  static constexpr int kStripBytes = 1024 + 64;

  template <class Use>
  STITCH_DEVICE static void unpack(const char* strip, Use use) {
    const uint2 both = reinterpret_cast<const uint2*>(strip + 1024)[threadIdx.x % 32 / 4];
    const __nv_bfloat162 rows[2] = {as_pair(both.x), as_pair(both.y)};
#pragma unroll
    for (int chunk = 0; chunk < 2; ++chunk) {
      const uint4 loaded = lane_chunk(strip, chunk);
      const uint32_t words[4] = {loaded.x, loaded.y, loaded.z, loaded.w};
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        uint32_t a[4];
#pragma unroll
        for (int r = 0; r < 4; ++r) {
          const auto centred = __hsub2(over_128<0x000f000f>(words[i] >> 4 * r), as_pair(0x43084308));
          a[r] = as_word(__hfma2(centred, __low2bfloat162(rows[r % 2]), __high2bfloat162(rows[r % 2])));
        }
        use(4 * chunk + i, a);
      }
    }
  }
};

// Two's complement, scaled in the epilogue.
struct Int8Rows {
  using Activation = bf16;
  static constexpr int kStripBytes = 2048;

  template <class Use>
  STITCH_DEVICE static void unpack(const char* strip, Use use) {
#pragma unroll
    for (int chunk = 0; chunk < 4; ++chunk) {
      const uint4 loaded = lane_chunk(strip, chunk);
      const uint32_t words[4] = {loaded.x, loaded.y, loaded.z, loaded.w};
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        uint32_t a[4];
#pragma unroll
        for (int r = 0; r < 4; ++r) {
          // The sign bit lands in the exponent, and makes the subtrahend 256.
          const uint32_t word = words[2 * i + r / 2] >> 8 * (r % 2);
          a[r] = as_word(__hsub2(over_128<0x007f007f>(word), over_128<0x00800080>(word)));
        }
        use(2 * chunk + i, a);
      }
    }
  }
};

// E4M3 weights and activations, both scaled in the epilogue. sm_89 and up.
struct Fp8Rows {
  using Activation = uint8_t;
  static constexpr int kStripBytes = 2048;

  template <class Use>
  STITCH_DEVICE static void unpack(const char* strip, Use use) {
#pragma unroll
    for (int chunk = 0; chunk < 4; ++chunk) {
      const uint4 loaded = lane_chunk(strip, chunk);
      const uint32_t a[4] = {loaded.x, loaded.y, loaded.z, loaded.w};
      use(chunk, a);
    }
  }
};

STITCH_DEVICE void mma_e4m3(float* acc, const uint32_t* a, uint32_t b0, uint32_t b1) {
  asm volatile(
      "mma.sync.aligned.m16n8k32.row.col.f32.e4m3.e4m3.f32"
      " {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(acc[0]), "+f"(acc[1]), "+f"(acc[2]), "+f"(acc[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// out[m, n] = (x[m, k] @ weights[n, k].T) * row_scales[m] * col_scales[n]. The scales may be null.
struct QuantizedGemm {
  const void* x;
  const char* weights;
  const float *row_scales, *col_scales;
  bf16* out;
  int m, n, k;
};

// `weights` is [n / 16 / kStrips, k / 128, kStrips] strips. With `kBulk`, TMA loads them (sm_90).
template <class Format, int kTileM, int kStrips, int kWarpsN, int kWarpsK, int kStages, int kSplitK,
          bool kBulk>
struct QuantizedGemv {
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
    hopper::Barrier full[kWarps][kStages];
  };

  STITCH_DEVICE static void run(const QuantizedGemm& gemm, Storage& shared) {
    const int warp = hopper::warp_index(), warp_n = warp % kWarpsN, warp_k = warp / kWarpsN;
    const int k_tiles = gemm.k / kGemvTileK, part = blockIdx.x % kSplitK * kWarpsK + warp_k;
    const int first = k_tiles * part / (kSplitK * kWarpsK), end = k_tiles * (part + 1) / (kSplitK * kWarpsK);
    const char* stream =
        gemm.weights + int64_t(blockIdx.x / kSplitK * kWarpsN + warp_n) * k_tiles * kStageBytes;
    const auto fetch = [&](int tile, int stage) {
      if (tile < end)
        load_stage(shared.stages[warp][stage], stream + tile * kStageBytes, shared.full[warp][stage]);
      if constexpr (!kBulk) commit_copies();
    };
    if constexpr (kBulk) {
      if (threadIdx.x % 32 < kStages) shared.full[warp][threadIdx.x % 32].init(1);
      asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
      __syncwarp();
    }
    for (int stage = 0; stage < kStages; ++stage) fetch(first + stage, stage);
    await_inputs();

    Accumulators acc = {};
    Activations even = {}, odd = {};
    hopper::Cursor<kStages> at;
    const auto step = [&](int tile, const Activations& x, Activations& next) {
      if (tile + 1 < end) load_activations(next, gemm, tile + 1);
      if constexpr (kBulk)
        shared.full[warp][at.slot].wait(at.lap);
      else
        await_copies<kStages - 1>();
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
    put(shared.partials[warp_k], acc, warp_n);
    finish(gemm, shared);
  }

 private:
  STITCH_DEVICE static void load_stage(char* to, const char* from, hopper::Barrier& full) {
    if constexpr (kBulk) {
      if (!hopper::is_elected()) return;
      full.arrive_expecting(kStageBytes);
      asm volatile(
          "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
          " [%0], [%1], %2, [%3], %4;" ::"r"(shared_address(to)),
          "l"(from), "n"(kStageBytes), "r"(full.address()), "l"(hopper::evict_first())
          : "memory");
    } else {
#pragma unroll
      for (int line = 0; line < kStageBytes; line += 512) {
        if (const int at = line + threadIdx.x % 32 * 16; at < kStageBytes)
          copy_async(to + at, from + at, true);
      }
    }
  }

  // K is permuted in the packed weights, so that a lane's B fragments are 16 contiguous bytes of x.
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
          const uint4 b = x[octet][i / 2];
          float* to = acc[i % kChains][strip][octet];
          if constexpr (sizeof(X) == 1)
            mma_e4m3(to, a, i % 2 ? b.z : b.x, i % 2 ? b.w : b.y);
          else
            mma<X>(to, a, i % 2 ? b.z : b.x, i % 2 ? b.w : b.y);
        }
      });
    }
  }

  STITCH_DEVICE static void put(float (*partial)[kPitch], const Accumulators& acc, int warp_n) {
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
      const int row = item / kQuads, col = blockIdx.x / kSplitK * kTileN + item % kQuads * 4;
      if (gemm.col_scales) total = total * load<4>(gemm.col_scales + col);
      if (gemm.row_scales) total = total * gemm.row_scales[row];
      store<4>(gemm.out + row * gemm.n + col, total);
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
      hopper::sync_cluster();
      for (int item = threadIdx.x * kSplitK + blockIdx.x % kSplitK; item < gemm.m * kQuads;
           item += kThreads * kSplitK) {
        auto total = hopper::load_from_block(quad(0, item), 0);
#pragma unroll
        for (int rank = 1; rank < kSplitK; ++rank)
          total = total + hopper::load_from_block(quad(0, item), rank);
        write(item, total);
      }
      hopper::leave_with_cluster();
    }
  }
};

// Two blocks fit an SM, so that the next kernel's pipeline can fill beside this one's.
template <class Kernel>
__global__ void __launch_bounds__(Kernel::kThreads, 2) quantized_gemv_kernel(const QuantizedGemm gemm) {
  extern __shared__ uint4 gemv_storage[];
  Kernel::run(gemm, *reinterpret_cast<typename Kernel::Storage*>(gemv_storage));
}

template <class Kernel>
void launch_quantized_gemv(const QuantizedGemm& gemm, unsigned split_k, cudaStream_t stream) {
  constexpr size_t kBytes = sizeof(typename Kernel::Storage);
  allow_shared_bytes(quantized_gemv_kernel<Kernel>, kBytes);
  launch_early(quantized_gemv_kernel<Kernel>,
               {gemm.n / Kernel::kTileN * split_k, Kernel::kThreads, kBytes, split_k}, stream, gemm);
}

}  // namespace stitch
