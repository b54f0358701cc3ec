// Packed int4, int8 and FP8 weights, and their unpacking into mma.sync's A fragments (swap-AB).
//
// A strip is 16 output columns, and a k-tile is 128 deep. K is permuted in the packed weights, so that a
// lane's B fragments are 16 contiguous bytes of x.
#pragma once

#include <stitch/common/math.cuh>
#include <stitch/ptx/pipeline.cuh>
#include <stitch/ptx/tma.cuh>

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

// The `i`-th mma of a k-tile. `b` is the 16 bytes of x that it shares with one other.
template <class X>
STITCH_DEVICE void multiply_fragment(float* acc, const uint32_t* a, uint4 b, int i) {
  if constexpr (sizeof(X) == 1)
    mma_e4m3(acc, a, i % 2 ? b.z : b.x, i % 2 ? b.w : b.y);
  else
    mma<X>(acc, a, i % 2 ? b.z : b.x, i % 2 ? b.w : b.y);
}

// A TMA copy of contiguous bytes that are read once.
STITCH_DEVICE void stream_bytes(void* to, const void* from, int bytes, sm90::Mbarrier& full) {
  full.arrive_expect_tx(bytes);
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1], %2, [%3], %4;" ::"r"(shared_address(to)),
      "l"(from), "r"(bytes), "r"(full.address()), "l"(sm90::evict_first())
      : "memory");
}

// out[m, n] = (x[m, k] @ weights[n, k].T) * row_scales[m] * col_scales[n]. The scales may be null.
struct QuantizedGemm {
  const void* x;
  const char* weights;
  const float *row_scales, *col_scales;
  bf16* out;
  int m, n, k;
  // The next kernel may start (PDL) once a warp has this many stages left. Its loads then keep memory busy
  // through this kernel's tail.
  int release_lead;

  STITCH_DEVICE void write(int row, int col, Vec<float, 4> total) const {
    if (col_scales) total = total * load<4>(col_scales + col);
    if (row_scales) total = total * row_scales[row];
    store<4>(out + row * n + col, total);
  }
};

}  // namespace stitch
