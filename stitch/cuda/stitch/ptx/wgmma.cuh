// wgmma, the warpgroup MMA of sm_90: m64nN over 32 bytes of K, with a float accumulator in registers, or an
// int32 one for int8.
//
// ptx/mma_sync.cuh gives the accumulator's layout.
#pragma once

#include <stitch/ptx/tma.cuh>

namespace stitch::sm90 {

// The matrix descriptor of a 128-byte-swizzled tile in shared memory. Adding `bytes / 16` advances it.
// `k_block_bytes` is the leading byte offset between its 128-byte-wide blocks, which only an MN-major operand
// uses, and `group_bytes` the stride byte offset between its groups of 8 rows.
STITCH_DEVICE uint64_t smem_descriptor(const void* tile, int k_block_bytes = 16,
                                       int group_bytes = 8 * kTileRowBytes) {
  constexpr uint64_t kSwizzle128 = 1;
  return (shared_address(tile) & 0x3ffff) / 16 | uint64_t(k_block_bytes / 16) << 16 |
         uint64_t(group_bytes / 16) << 32 | kSwizzle128 << 62;
}

// Lets wgmma and TMA see what this thread has stored in shared memory.
STITCH_DEVICE void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

STITCH_DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
STITCH_DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int kPending>
STITCH_DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Keeps the compiler from moving uses of registers across the start or the end of a wgmma.
template <int N>
STITCH_DEVICE void fence_operands(float (&registers)[N]) {
#pragma unroll
  for (int i = 0; i < N; ++i) asm volatile("" : "+f"(registers[i])::"memory");
}

template <int N>
STITCH_DEVICE void fence_operands(uint32_t (&registers)[N]) {
#pragma unroll
  for (int i = 0; i < N; ++i) asm volatile("" : "+r"(registers[i])::"memory");
}

template <int kBlocks, int N>
STITCH_DEVICE void fence_operands(float (&registers)[kBlocks][N]) {
#pragma unroll
  for (auto& block : registers) fence_operands(block);
}

// The inverse of `ldmatrix_x4`.
STITCH_DEVICE void stmatrix_x4(void* row, const uint32_t* words) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1,%2,%3,%4};" ::"r"(shared_address(row)),
               "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])
               : "memory");
}

// PTX wants every accumulator register spelled out.
#define STITCH_SLOTS_4 "%0,%1,%2,%3"
#define STITCH_SLOTS_8 STITCH_SLOTS_4 ",%4,%5,%6,%7"
#define STITCH_SLOTS_16 STITCH_SLOTS_8 ",%8,%9,%10,%11,%12,%13,%14,%15"
#define STITCH_SLOTS_32 STITCH_SLOTS_16 ",%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define STITCH_SLOTS_24 STITCH_SLOTS_16 ",%16,%17,%18,%19,%20,%21,%22,%23"
#define STITCH_SLOTS_40 STITCH_SLOTS_32 ",%32,%33,%34,%35,%36,%37,%38,%39"
#define STITCH_SLOTS_48 STITCH_SLOTS_32 ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47"
#define STITCH_SLOTS_64 STITCH_SLOTS_48 ",%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define STITCH_SLOTS_80 STITCH_SLOTS_64 ",%64,%65,%66,%67,%68,%69,%70,%71,%72,%73,%74,%75,%76,%77,%78,%79"
#define STITCH_SLOTS_96 STITCH_SLOTS_80 ",%80,%81,%82,%83,%84,%85,%86,%87,%88,%89,%90,%91,%92,%93,%94,%95"
#define STITCH_SLOTS_56 STITCH_SLOTS_48 ",%48,%49,%50,%51,%52,%53,%54,%55"
#define STITCH_SLOTS_72 STITCH_SLOTS_64 ",%64,%65,%66,%67,%68,%69,%70,%71"
#define STITCH_SLOTS_88 STITCH_SLOTS_80 ",%80,%81,%82,%83,%84,%85,%86,%87"
#define STITCH_SLOTS_104 STITCH_SLOTS_96 ",%96,%97,%98,%99,%100,%101,%102,%103"
#define STITCH_SLOTS_112 \
  STITCH_SLOTS_96 ",%96,%97,%98,%99,%100,%101,%102,%103,%104,%105,%106,%107,%108,%109,%110,%111"
#define STITCH_SLOTS_120 STITCH_SLOTS_112 ",%112,%113,%114,%115,%116,%117,%118,%119"
#define STITCH_SLOTS_128 \
  STITCH_SLOTS_112 ",%112,%113,%114,%115,%116,%117,%118,%119,%120,%121,%122,%123,%124,%125,%126,%127"
#define STITCH_ACC_4(c, i) c(acc[i]), c(acc[i + 1]), c(acc[i + 2]), c(acc[i + 3])
#define STITCH_ACC_8(c, i) STITCH_ACC_4(c, i), STITCH_ACC_4(c, i + 4)
#define STITCH_ACC_16(c, i) STITCH_ACC_8(c, i), STITCH_ACC_8(c, i + 8)
#define STITCH_ACC_24(c, i) STITCH_ACC_16(c, i), STITCH_ACC_8(c, i + 16)
#define STITCH_ACC_32(c, i) STITCH_ACC_16(c, i), STITCH_ACC_16(c, i + 16)
#define STITCH_ACC_40(c, i) STITCH_ACC_32(c, i), STITCH_ACC_8(c, i + 32)
#define STITCH_ACC_48(c, i) STITCH_ACC_32(c, i), STITCH_ACC_16(c, i + 32)
#define STITCH_ACC_56(c, i) STITCH_ACC_48(c, i), STITCH_ACC_8(c, i + 48)
#define STITCH_ACC_64(c, i) STITCH_ACC_32(c, i), STITCH_ACC_32(c, i + 32)
#define STITCH_ACC_72(c, i) STITCH_ACC_64(c, i), STITCH_ACC_8(c, i + 64)
#define STITCH_ACC_80(c, i) STITCH_ACC_64(c, i), STITCH_ACC_16(c, i + 64)
#define STITCH_ACC_88(c, i) STITCH_ACC_80(c, i), STITCH_ACC_8(c, i + 80)
#define STITCH_ACC_96(c, i) STITCH_ACC_64(c, i), STITCH_ACC_32(c, i + 64)
#define STITCH_ACC_104(c, i) STITCH_ACC_96(c, i), STITCH_ACC_8(c, i + 96)
#define STITCH_ACC_112(c, i) STITCH_ACC_96(c, i), STITCH_ACC_16(c, i + 96)
#define STITCH_ACC_120(c, i) STITCH_ACC_112(c, i), STITCH_ACC_8(c, i + 112)
#define STITCH_ACC_128(c, i) STITCH_ACC_64(c, i), STITCH_ACC_64(c, i + 64)

#define STITCH_WGMMA(...) STITCH_WGMMA_INTO("+f", __VA_ARGS__)
#define STITCH_WGMMA_INTO(constraint, n, count, types, flag, operands, ...)                                 \
  asm volatile("{\n.reg .pred keep;\nsetp.ne.b32 keep, %" #flag                                             \
               ", 0;\n"                                                                                     \
               "wgmma.mma_async.sync.aligned.m64n" #n types " {" STITCH_SLOTS_##count "}, " operands ";\n}" \
               : STITCH_ACC_##count(constraint, 0)                                                          \
               : "r"(int(accumulate)), __VA_ARGS__)

// `wgmma_ss` takes A [64, K] and B [N, K] from shared memory. The other two take A from four registers:
// `wgmma_rs_mn_major` with B as [K, N], and `wgmma_rs` with B as [N, K], the only order of TF32 and FP8. p0
// to p5 number the asm operands after the accumulator.
#define STITCH_DEFINE_WGMMA(n, count, p0, p1, p2, p3, p4, p5)                                                \
  template <class T>                                                                                         \
  STITCH_DEVICE void wgmma_ss(float (&acc)[count], uint64_t a, uint64_t b, bool accumulate) {                \
    if constexpr (std::is_same_v<T, bf16>)                                                                   \
      STITCH_WGMMA(n, count, "k16.f32.bf16.bf16", p0, "%" #p1 ", %" #p2 ", keep, 1, 1, 0, 0", "l"(a),        \
                   "l"(b));                                                                                  \
    else if constexpr (std::is_same_v<T, fp16>)                                                              \
      STITCH_WGMMA(n, count, "k16.f32.f16.f16", p0, "%" #p1 ", %" #p2 ", keep, 1, 1, 0, 0", "l"(a), "l"(b)); \
    else if constexpr (std::is_same_v<T, e4m3>)                                                              \
      STITCH_WGMMA(n, count, "k32.f32.e4m3.e4m3", p0, "%" #p1 ", %" #p2 ", keep, 1, 1", "l"(a), "l"(b));     \
    else                                                                                                     \
      STITCH_WGMMA(n, count, "k8.f32.tf32.tf32", p0, "%" #p1 ", %" #p2 ", keep, 1, 1", "l"(a), "l"(b));      \
  }                                                                                                          \
  template <class T>                                                                                         \
  STITCH_DEVICE void wgmma_ss(uint32_t (&acc)[count], uint64_t a, uint64_t b, bool accumulate) {             \
    static_assert(std::is_same_v<T, int8_t>);                                                                \
    STITCH_WGMMA_INTO("+r", n, count, "k32.s32.s8.s8", p0, "%" #p1 ", %" #p2 ", keep", "l"(a), "l"(b));      \
  }                                                                                                          \
  template <class T>                                                                                         \
  STITCH_DEVICE void wgmma_rs_mn_major(float (&acc)[count], const uint32_t* a, uint64_t b,                   \
                                       bool accumulate) {                                                    \
    if constexpr (std::is_same_v<T, bf16>)                                                                   \
      STITCH_WGMMA(n, count, "k16.f32.bf16.bf16", p0,                                                        \
                   "{%" #p1 ",%" #p2 ",%" #p3 ",%" #p4 "}, %" #p5 ", keep, 1, 1, 1", "r"(a[0]), "r"(a[1]),   \
                   "r"(a[2]), "r"(a[3]), "l"(b));                                                            \
    else                                                                                                     \
      STITCH_WGMMA(n, count, "k16.f32.f16.f16", p0,                                                          \
                   "{%" #p1 ",%" #p2 ",%" #p3 ",%" #p4 "}, %" #p5 ", keep, 1, 1, 1", "r"(a[0]), "r"(a[1]),   \
                   "r"(a[2]), "r"(a[3]), "l"(b));                                                            \
  }                                                                                                          \
  template <class T>                                                                                         \
  STITCH_DEVICE void wgmma_rs(float (&acc)[count], const uint32_t* a, uint64_t b, bool accumulate) {         \
    if constexpr (std::is_same_v<T, bf16>)                                                                   \
      STITCH_WGMMA(n, count, "k16.f32.bf16.bf16", p0,                                                        \
                   "{%" #p1 ",%" #p2 ",%" #p3 ",%" #p4 "}, %" #p5 ", keep, 1, 1, 0", "r"(a[0]), "r"(a[1]),   \
                   "r"(a[2]), "r"(a[3]), "l"(b));                                                            \
    else if constexpr (std::is_same_v<T, fp16>)                                                              \
      STITCH_WGMMA(n, count, "k16.f32.f16.f16", p0,                                                          \
                   "{%" #p1 ",%" #p2 ",%" #p3 ",%" #p4 "}, %" #p5 ", keep, 1, 1, 0", "r"(a[0]), "r"(a[1]),   \
                   "r"(a[2]), "r"(a[3]), "l"(b));                                                            \
    else if constexpr (std::is_same_v<T, e4m3>)                                                              \
      STITCH_WGMMA(n, count, "k32.f32.e4m3.e4m3", p0,                                                        \
                   "{%" #p1 ",%" #p2 ",%" #p3 ",%" #p4 "}, %" #p5 ", keep, 1, 1", "r"(a[0]), "r"(a[1]),      \
                   "r"(a[2]), "r"(a[3]), "l"(b));                                                            \
    else                                                                                                     \
      STITCH_WGMMA(n, count, "k8.f32.tf32.tf32", p0,                                                         \
                   "{%" #p1 ",%" #p2 ",%" #p3 ",%" #p4 "}, %" #p5 ", keep, 1, 1", "r"(a[0]), "r"(a[1]),      \
                   "r"(a[2]), "r"(a[3]), "l"(b));                                                            \
  }

STITCH_DEFINE_WGMMA(8, 4, 4, 5, 6, 7, 8, 9)
STITCH_DEFINE_WGMMA(16, 8, 8, 9, 10, 11, 12, 13)
STITCH_DEFINE_WGMMA(32, 16, 16, 17, 18, 19, 20, 21)
STITCH_DEFINE_WGMMA(48, 24, 24, 25, 26, 27, 28, 29)
STITCH_DEFINE_WGMMA(64, 32, 32, 33, 34, 35, 36, 37)
STITCH_DEFINE_WGMMA(80, 40, 40, 41, 42, 43, 44, 45)
STITCH_DEFINE_WGMMA(96, 48, 48, 49, 50, 51, 52, 53)
STITCH_DEFINE_WGMMA(112, 56, 56, 57, 58, 59, 60, 61)
STITCH_DEFINE_WGMMA(128, 64, 64, 65, 66, 67, 68, 69)
STITCH_DEFINE_WGMMA(144, 72, 72, 73, 74, 75, 76, 77)
STITCH_DEFINE_WGMMA(160, 80, 80, 81, 82, 83, 84, 85)
STITCH_DEFINE_WGMMA(176, 88, 88, 89, 90, 91, 92, 93)
STITCH_DEFINE_WGMMA(192, 96, 96, 97, 98, 99, 100, 101)
STITCH_DEFINE_WGMMA(208, 104, 104, 105, 106, 107, 108, 109)
STITCH_DEFINE_WGMMA(224, 112, 112, 113, 114, 115, 116, 117)
STITCH_DEFINE_WGMMA(240, 120, 120, 121, 122, 123, 124, 125)
STITCH_DEFINE_WGMMA(256, 128, 128, 129, 130, 131, 132, 133)

// The same for an A of several blocks of 64 rows, each with an accumulator of its own.
template <class T, int kBlocks, int N>
STITCH_DEVICE void wgmma_ss(float (&acc)[kBlocks][N], uint64_t a, uint64_t b, bool accumulate) {
#pragma unroll
  for (int block = 0; block < kBlocks; ++block)
    wgmma_ss<T>(acc[block], a + block * 64 * kTileRowBytes / 16, b, accumulate);
}

}  // namespace stitch::sm90
