// Warp-level tensor-core instructions, from sm_80 on: mma.sync, ldmatrix and cp.async.
//
// In an accumulator, element `4 * j + 2 * half + e` of a thread is at row `lane / 4 + 8 * half` and column `8
// * j + 2 * (lane % 4) + e`. That holds for mma.sync and, warp by warp, for wgmma.
#pragma once

#include <stitch/common/vec.cuh>

namespace stitch {

STITCH_DEVICE uint32_t shared_address(const void* pointer) {
  return uint32_t(__cvta_generic_to_shared(pointer));
}

// Rounds to the nearest TF32, where the tensor cores would truncate.
STITCH_DEVICE uint32_t round_to_tf32(float value) {
  uint32_t word;
#if STITCH_ARCH >= 90
  asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(word) : "f"(value));
#else
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(word) : "f"(value));
#endif
  return word;
}

// A word as loaded from memory, made ready for `mma`.
template <class T>
STITCH_DEVICE uint32_t operand(uint32_t word) {
  return kIsHalf<T> ? word : round_to_tf32(__uint_as_float(word));
}

// mma.sync m16n8: adds 32 bytes of K to the accumulator. Floats are multiplied as TF32.
template <class T>
STITCH_DEVICE void mma(float* acc, const uint32_t* a, uint32_t b0, uint32_t b1) {
#define STITCH_MMA(shape, type)                                             \
  asm volatile("mma.sync.aligned." shape ".row.col.f32." type "." type      \
               ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
               : "+f"(acc[0]), "+f"(acc[1]), "+f"(acc[2]), "+f"(acc[3])     \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (std::is_same_v<T, bf16>)
    STITCH_MMA("m16n8k16", "bf16");
  else if constexpr (std::is_same_v<T, fp16>)
    STITCH_MMA("m16n8k16", "f16");
  else
    STITCH_MMA("m16n8k8", "tf32");
#undef STITCH_MMA
}

// Loads four 8 by 8 matrices. Lane `8 * i + r` gives the address of row `r` of matrix `i`.
template <bool kTransposed>
STITCH_DEVICE void ldmatrix_x4(uint32_t (&words)[4], const void* row) {
#define STITCH_LDMATRIX(mode)                                                          \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" mode ".shared.b16 {%0,%1,%2,%3}, [%4];" \
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])        \
               : "r"(shared_address(row))                                              \
               : "memory")
  if constexpr (kTransposed)
    STITCH_LDMATRIX(".trans");
  else
    STITCH_LDMATRIX("");
#undef STITCH_LDMATRIX
}

// Rounds an accumulator to 16 bits. Each four words are then the A operand for 16 of its columns.
template <class T, int N>
STITCH_DEVICE void pack_fragment(uint32_t (&words)[N / 2], const float (&values)[N]) {
#pragma unroll
  for (int word = 0; word < N / 2; ++word) words[word] = pack_pair<T>(values[2 * word], values[2 * word + 1]);
}

// Starts a copy of 16 bytes to shared memory, or of zeros unless `valid`.
STITCH_DEVICE void cp_async(void* to, const void* from, bool valid) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from),
               "r"(valid ? 16 : 0)
               : "memory");
}

STITCH_DEVICE void cp_async_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int kPending>
STITCH_DEVICE void cp_async_wait() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

STITCH_DEVICE void prefetch_to_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

}  // namespace stitch
