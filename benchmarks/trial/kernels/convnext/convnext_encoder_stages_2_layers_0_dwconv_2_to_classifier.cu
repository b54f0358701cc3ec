// Strategy: per layer a depthwise+norm kernel and two wgmma matmuls, which hand the hidden values on as register fragments
// stitch workspace: 9633792 + 3 * 2408448
// stitch packed: 2 * (9 * (589824 + 614400) + 1179648 + 3 * 4718592)
#include <stitch/ptx/mma_sync.cuh>
namespace {
using namespace stitch;
STITCH_DEVICE float ex2(float x) { float y; asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x)); return y; }
STITCH_DEVICE float lo16(uint32_t w) { return __uint_as_float(w << 16); }
STITCH_DEVICE float hi16(uint32_t w) { return __uint_as_float(w & 0xffff0000u); }
STITCH_DEVICE float shx(float v, int d) { return __shfl_xor_sync(0xffffffffu, v, d); }
STITCH_DEVICE uint32_t pk(float a, float b) { return pack_pair<bf16>(a, b); }
// wgmma on unswizzled operands: 8x8 core matrices of 128 bytes, `kstep` bytes apart along K and `mstep` along M or N.
using Desc = uint64_t;
STITCH_DEVICE Desc desc(const void* p, int kstep, int mstep) { return uint64_t(((shared_address(p) & 0x3ffff) >> 4) | (kstep >> 4) << 16) | uint64_t(mstep >> 4) << 32; }
STITCH_DEVICE Desc adv(Desc d, int bytes) { return (d & 0xffffffff00000000ull) | uint32_t(uint32_t(d) + (bytes >> 4)); }
STITCH_DEVICE void wg_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
STITCH_DEVICE void wg_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int N> STITCH_DEVICE void wg_wait() { asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(N) : "memory"); }
STITCH_DEVICE void proxy_fence() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
STITCH_DEVICE void bar(int id, int n) { asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(n) : "memory"); }
template <int N> STITCH_DEVICE void pin(float (&a)[N]) {
#pragma unroll
  for (int i = 0; i < N; ++i) asm volatile("" : "+f"(a[i])::"memory");
}
template <int N> STITCH_DEVICE void pin(uint32_t (&a)[N]) {
#pragma unroll
  for (int i = 0; i < N; ++i) asm volatile("" : "+r"(a[i])::"memory");
}
template <int T = 0> STITCH_DEVICE void wg_rs(float (&d)[16], const uint32_t* a, Desc b, int add) {
  asm volatile("{.reg .pred p; setp.ne.b32 p, %21, 0; wgmma.mma_async.sync.aligned.m64n32k16.f32.bf16.bf16 {%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15}, {%16,%17,%18,%19}, %20, p, 1, 1, %22;}"
    : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]), "+f"(d[4]), "+f"(d[5]), "+f"(d[6]), "+f"(d[7]), "+f"(d[8]), "+f"(d[9]), "+f"(d[10]), "+f"(d[11]), "+f"(d[12]), "+f"(d[13]), "+f"(d[14]), "+f"(d[15]) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(add), "n"(T));
}
template <int T = 0> STITCH_DEVICE void wg_ss(float (&d)[16], Desc a, Desc b, int add) {
  asm volatile("{.reg .pred p; setp.ne.b32 p, %18, 0; wgmma.mma_async.sync.aligned.m64n32k16.f32.bf16.bf16 {%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15}, %16, %17, p, 1, 1, 0, 0;}"
    : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]), "+f"(d[4]), "+f"(d[5]), "+f"(d[6]), "+f"(d[7]), "+f"(d[8]), "+f"(d[9]), "+f"(d[10]), "+f"(d[11]), "+f"(d[12]), "+f"(d[13]), "+f"(d[14]), "+f"(d[15]) : "l"(a), "l"(b), "r"(add));
}
template <int T = 0> STITCH_DEVICE void wg_rs(float (&d)[24], const uint32_t* a, Desc b, int add) {
  asm volatile("{.reg .pred p; setp.ne.b32 p, %29, 0; wgmma.mma_async.sync.aligned.m64n48k16.f32.bf16.bf16 {%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,%16,%17,%18,%19,%20,%21,%22,%23}, {%24,%25,%26,%27}, %28, p, 1, 1, %30;}"
    : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]), "+f"(d[4]), "+f"(d[5]), "+f"(d[6]), "+f"(d[7]), "+f"(d[8]), "+f"(d[9]), "+f"(d[10]), "+f"(d[11]), "+f"(d[12]), "+f"(d[13]), "+f"(d[14]), "+f"(d[15]), "+f"(d[16]), "+f"(d[17]), "+f"(d[18]), "+f"(d[19]), "+f"(d[20]), "+f"(d[21]), "+f"(d[22]), "+f"(d[23]) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(add), "n"(T));
}
template <int T = 0> STITCH_DEVICE void wg_ss(float (&d)[24], Desc a, Desc b, int add) {
  asm volatile("{.reg .pred p; setp.ne.b32 p, %26, 0; wgmma.mma_async.sync.aligned.m64n48k16.f32.bf16.bf16 {%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,%16,%17,%18,%19,%20,%21,%22,%23}, %24, %25, p, 1, 1, 0, 0;}"
    : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]), "+f"(d[4]), "+f"(d[5]), "+f"(d[6]), "+f"(d[7]), "+f"(d[8]), "+f"(d[9]), "+f"(d[10]), "+f"(d[11]), "+f"(d[12]), "+f"(d[13]), "+f"(d[14]), "+f"(d[15]), "+f"(d[16]), "+f"(d[17]), "+f"(d[18]), "+f"(d[19]), "+f"(d[20]), "+f"(d[21]), "+f"(d[22]), "+f"(d[23]) : "l"(a), "l"(b), "r"(add));
}
template <int T = 0> STITCH_DEVICE void wg_rs(float (&d)[28], const uint32_t* a, Desc b, int add) {
  asm volatile("{.reg .pred p; setp.ne.b32 p, %33, 0; wgmma.mma_async.sync.aligned.m64n56k16.f32.bf16.bf16 {%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27}, {%28,%29,%30,%31}, %32, p, 1, 1, %34;}"
    : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]), "+f"(d[4]), "+f"(d[5]), "+f"(d[6]), "+f"(d[7]), "+f"(d[8]), "+f"(d[9]), "+f"(d[10]), "+f"(d[11]), "+f"(d[12]), "+f"(d[13]), "+f"(d[14]), "+f"(d[15]), "+f"(d[16]), "+f"(d[17]), "+f"(d[18]), "+f"(d[19]), "+f"(d[20]), "+f"(d[21]), "+f"(d[22]), "+f"(d[23]), "+f"(d[24]), "+f"(d[25]), "+f"(d[26]), "+f"(d[27]) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(add), "n"(T));
}
template <int T = 0> STITCH_DEVICE void wg_ss(float (&d)[28], Desc a, Desc b, int add) {
  asm volatile("{.reg .pred p; setp.ne.b32 p, %30, 0; wgmma.mma_async.sync.aligned.m64n56k16.f32.bf16.bf16 {%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27}, %28, %29, p, 1, 1, 0, 0;}"
    : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]), "+f"(d[4]), "+f"(d[5]), "+f"(d[6]), "+f"(d[7]), "+f"(d[8]), "+f"(d[9]), "+f"(d[10]), "+f"(d[11]), "+f"(d[12]), "+f"(d[13]), "+f"(d[14]), "+f"(d[15]), "+f"(d[16]), "+f"(d[17]), "+f"(d[18]), "+f"(d[19]), "+f"(d[20]), "+f"(d[21]), "+f"(d[22]), "+f"(d[23]), "+f"(d[24]), "+f"(d[25]), "+f"(d[26]), "+f"(d[27]) : "l"(a), "l"(b), "r"(add));
}
template <int T = 0> STITCH_DEVICE void wg_rs(float (&d)[40], const uint32_t* a, Desc b, int add) {
  asm volatile("{.reg .pred p; setp.ne.b32 p, %45, 0; wgmma.mma_async.sync.aligned.m64n80k16.f32.bf16.bf16 {%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31,%32,%33,%34,%35,%36,%37,%38,%39}, {%40,%41,%42,%43}, %44, p, 1, 1, %46;}"
    : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]), "+f"(d[4]), "+f"(d[5]), "+f"(d[6]), "+f"(d[7]), "+f"(d[8]), "+f"(d[9]), "+f"(d[10]), "+f"(d[11]), "+f"(d[12]), "+f"(d[13]), "+f"(d[14]), "+f"(d[15]), "+f"(d[16]), "+f"(d[17]), "+f"(d[18]), "+f"(d[19]), "+f"(d[20]), "+f"(d[21]), "+f"(d[22]), "+f"(d[23]), "+f"(d[24]), "+f"(d[25]), "+f"(d[26]), "+f"(d[27]), "+f"(d[28]), "+f"(d[29]), "+f"(d[30]), "+f"(d[31]), "+f"(d[32]), "+f"(d[33]), "+f"(d[34]), "+f"(d[35]), "+f"(d[36]), "+f"(d[37]), "+f"(d[38]), "+f"(d[39]) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(add), "n"(T));
}
template <int T = 0> STITCH_DEVICE void wg_ss(float (&d)[40], Desc a, Desc b, int add) {
  asm volatile("{.reg .pred p; setp.ne.b32 p, %42, 0; wgmma.mma_async.sync.aligned.m64n80k16.f32.bf16.bf16 {%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31,%32,%33,%34,%35,%36,%37,%38,%39}, %40, %41, p, 1, 1, 0, 0;}"
    : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]), "+f"(d[4]), "+f"(d[5]), "+f"(d[6]), "+f"(d[7]), "+f"(d[8]), "+f"(d[9]), "+f"(d[10]), "+f"(d[11]), "+f"(d[12]), "+f"(d[13]), "+f"(d[14]), "+f"(d[15]), "+f"(d[16]), "+f"(d[17]), "+f"(d[18]), "+f"(d[19]), "+f"(d[20]), "+f"(d[21]), "+f"(d[22]), "+f"(d[23]), "+f"(d[24]), "+f"(d[25]), "+f"(d[26]), "+f"(d[27]), "+f"(d[28]), "+f"(d[29]), "+f"(d[30]), "+f"(d[31]), "+f"(d[32]), "+f"(d[33]), "+f"(d[34]), "+f"(d[35]), "+f"(d[36]), "+f"(d[37]), "+f"(d[38]), "+f"(d[39]) : "l"(a), "l"(b), "r"(add));
}
template <int T = 0> STITCH_DEVICE void wg_rs(float (&d)[32], const uint32_t* a, Desc b, int add) {
  asm volatile("{.reg .pred p; setp.ne.b32 p, %37, 0; wgmma.mma_async.sync.aligned.m64n64k16.f32.bf16.bf16 {%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31}, {%32,%33,%34,%35}, %36, p, 1, 1, %38;}"
    : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]), "+f"(d[4]), "+f"(d[5]), "+f"(d[6]), "+f"(d[7]), "+f"(d[8]), "+f"(d[9]), "+f"(d[10]), "+f"(d[11]), "+f"(d[12]), "+f"(d[13]), "+f"(d[14]), "+f"(d[15]), "+f"(d[16]), "+f"(d[17]), "+f"(d[18]), "+f"(d[19]), "+f"(d[20]), "+f"(d[21]), "+f"(d[22]), "+f"(d[23]), "+f"(d[24]), "+f"(d[25]), "+f"(d[26]), "+f"(d[27]), "+f"(d[28]), "+f"(d[29]), "+f"(d[30]), "+f"(d[31]) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(add), "n"(T));
}
template <int T = 0> STITCH_DEVICE void wg_ss(float (&d)[32], Desc a, Desc b, int add) {
  asm volatile("{.reg .pred p; setp.ne.b32 p, %34, 0; wgmma.mma_async.sync.aligned.m64n64k16.f32.bf16.bf16 {%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31}, %32, %33, p, 1, 1, 0, 0;}"
    : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]), "+f"(d[4]), "+f"(d[5]), "+f"(d[6]), "+f"(d[7]), "+f"(d[8]), "+f"(d[9]), "+f"(d[10]), "+f"(d[11]), "+f"(d[12]), "+f"(d[13]), "+f"(d[14]), "+f"(d[15]), "+f"(d[16]), "+f"(d[17]), "+f"(d[18]), "+f"(d[19]), "+f"(d[20]), "+f"(d[21]), "+f"(d[22]), "+f"(d[23]), "+f"(d[24]), "+f"(d[25]), "+f"(d[26]), "+f"(d[27]), "+f"(d[28]), "+f"(d[29]), "+f"(d[30]), "+f"(d[31]) : "l"(a), "l"(b), "r"(add));
}
template <int T = 0> STITCH_DEVICE void wg_rs(float (&d)[48], const uint32_t* a, Desc b, int add) {
  asm volatile("{.reg .pred p; setp.ne.b32 p, %53, 0; wgmma.mma_async.sync.aligned.m64n96k16.f32.bf16.bf16 {%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31,%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47}, {%48,%49,%50,%51}, %52, p, 1, 1, %54;}"
    : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]), "+f"(d[4]), "+f"(d[5]), "+f"(d[6]), "+f"(d[7]), "+f"(d[8]), "+f"(d[9]), "+f"(d[10]), "+f"(d[11]), "+f"(d[12]), "+f"(d[13]), "+f"(d[14]), "+f"(d[15]), "+f"(d[16]), "+f"(d[17]), "+f"(d[18]), "+f"(d[19]), "+f"(d[20]), "+f"(d[21]), "+f"(d[22]), "+f"(d[23]), "+f"(d[24]), "+f"(d[25]), "+f"(d[26]), "+f"(d[27]), "+f"(d[28]), "+f"(d[29]), "+f"(d[30]), "+f"(d[31]), "+f"(d[32]), "+f"(d[33]), "+f"(d[34]), "+f"(d[35]), "+f"(d[36]), "+f"(d[37]), "+f"(d[38]), "+f"(d[39]), "+f"(d[40]), "+f"(d[41]), "+f"(d[42]), "+f"(d[43]), "+f"(d[44]), "+f"(d[45]), "+f"(d[46]), "+f"(d[47]) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(add), "n"(T));
}
template <int T = 0> STITCH_DEVICE void wg_ss(float (&d)[48], Desc a, Desc b, int add) {
  asm volatile("{.reg .pred p; setp.ne.b32 p, %50, 0; wgmma.mma_async.sync.aligned.m64n96k16.f32.bf16.bf16 {%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31,%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47}, %48, %49, p, 1, 1, 0, 0;}"
    : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]), "+f"(d[4]), "+f"(d[5]), "+f"(d[6]), "+f"(d[7]), "+f"(d[8]), "+f"(d[9]), "+f"(d[10]), "+f"(d[11]), "+f"(d[12]), "+f"(d[13]), "+f"(d[14]), "+f"(d[15]), "+f"(d[16]), "+f"(d[17]), "+f"(d[18]), "+f"(d[19]), "+f"(d[20]), "+f"(d[21]), "+f"(d[22]), "+f"(d[23]), "+f"(d[24]), "+f"(d[25]), "+f"(d[26]), "+f"(d[27]), "+f"(d[28]), "+f"(d[29]), "+f"(d[30]), "+f"(d[31]), "+f"(d[32]), "+f"(d[33]), "+f"(d[34]), "+f"(d[35]), "+f"(d[36]), "+f"(d[37]), "+f"(d[38]), "+f"(d[39]), "+f"(d[40]), "+f"(d[41]), "+f"(d[42]), "+f"(d[43]), "+f"(d[44]), "+f"(d[45]), "+f"(d[46]), "+f"(d[47]) : "l"(a), "l"(b), "r"(add));
}
template <int T = 0> STITCH_DEVICE void wg_rs(float (&d)[64], const uint32_t* a, Desc b, int add) {
  asm volatile("{.reg .pred p; setp.ne.b32 p, %69, 0; wgmma.mma_async.sync.aligned.m64n128k16.f32.bf16.bf16 {%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31,%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47,%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63}, {%64,%65,%66,%67}, %68, p, 1, 1, %70;}"
    : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]), "+f"(d[4]), "+f"(d[5]), "+f"(d[6]), "+f"(d[7]), "+f"(d[8]), "+f"(d[9]), "+f"(d[10]), "+f"(d[11]), "+f"(d[12]), "+f"(d[13]), "+f"(d[14]), "+f"(d[15]), "+f"(d[16]), "+f"(d[17]), "+f"(d[18]), "+f"(d[19]), "+f"(d[20]), "+f"(d[21]), "+f"(d[22]), "+f"(d[23]), "+f"(d[24]), "+f"(d[25]), "+f"(d[26]), "+f"(d[27]), "+f"(d[28]), "+f"(d[29]), "+f"(d[30]), "+f"(d[31]), "+f"(d[32]), "+f"(d[33]), "+f"(d[34]), "+f"(d[35]), "+f"(d[36]), "+f"(d[37]), "+f"(d[38]), "+f"(d[39]), "+f"(d[40]), "+f"(d[41]), "+f"(d[42]), "+f"(d[43]), "+f"(d[44]), "+f"(d[45]), "+f"(d[46]), "+f"(d[47]), "+f"(d[48]), "+f"(d[49]), "+f"(d[50]), "+f"(d[51]), "+f"(d[52]), "+f"(d[53]), "+f"(d[54]), "+f"(d[55]), "+f"(d[56]), "+f"(d[57]), "+f"(d[58]), "+f"(d[59]), "+f"(d[60]), "+f"(d[61]), "+f"(d[62]), "+f"(d[63]) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(add), "n"(T));
}
template <int T = 0> STITCH_DEVICE void wg_ss(float (&d)[64], Desc a, Desc b, int add) {
  asm volatile("{.reg .pred p; setp.ne.b32 p, %66, 0; wgmma.mma_async.sync.aligned.m64n128k16.f32.bf16.bf16 {%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31,%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47,%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63}, %64, %65, p, 1, 1, 0, 0;}"
    : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]), "+f"(d[4]), "+f"(d[5]), "+f"(d[6]), "+f"(d[7]), "+f"(d[8]), "+f"(d[9]), "+f"(d[10]), "+f"(d[11]), "+f"(d[12]), "+f"(d[13]), "+f"(d[14]), "+f"(d[15]), "+f"(d[16]), "+f"(d[17]), "+f"(d[18]), "+f"(d[19]), "+f"(d[20]), "+f"(d[21]), "+f"(d[22]), "+f"(d[23]), "+f"(d[24]), "+f"(d[25]), "+f"(d[26]), "+f"(d[27]), "+f"(d[28]), "+f"(d[29]), "+f"(d[30]), "+f"(d[31]), "+f"(d[32]), "+f"(d[33]), "+f"(d[34]), "+f"(d[35]), "+f"(d[36]), "+f"(d[37]), "+f"(d[38]), "+f"(d[39]), "+f"(d[40]), "+f"(d[41]), "+f"(d[42]), "+f"(d[43]), "+f"(d[44]), "+f"(d[45]), "+f"(d[46]), "+f"(d[47]), "+f"(d[48]), "+f"(d[49]), "+f"(d[50]), "+f"(d[51]), "+f"(d[52]), "+f"(d[53]), "+f"(d[54]), "+f"(d[55]), "+f"(d[56]), "+f"(d[57]), "+f"(d[58]), "+f"(d[59]), "+f"(d[60]), "+f"(d[61]), "+f"(d[62]), "+f"(d[63]) : "l"(a), "l"(b), "r"(add));
}
template <int T = 0> STITCH_DEVICE void wg_rs(float (&d)[96], const uint32_t* a, Desc b, int add) {
  asm volatile("{.reg .pred p; setp.ne.b32 p, %101, 0; wgmma.mma_async.sync.aligned.m64n192k16.f32.bf16.bf16 {%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31,%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47,%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63,%64,%65,%66,%67,%68,%69,%70,%71,%72,%73,%74,%75,%76,%77,%78,%79,%80,%81,%82,%83,%84,%85,%86,%87,%88,%89,%90,%91,%92,%93,%94,%95}, {%96,%97,%98,%99}, %100, p, 1, 1, %102;}"
    : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]), "+f"(d[4]), "+f"(d[5]), "+f"(d[6]), "+f"(d[7]), "+f"(d[8]), "+f"(d[9]), "+f"(d[10]), "+f"(d[11]), "+f"(d[12]), "+f"(d[13]), "+f"(d[14]), "+f"(d[15]), "+f"(d[16]), "+f"(d[17]), "+f"(d[18]), "+f"(d[19]), "+f"(d[20]), "+f"(d[21]), "+f"(d[22]), "+f"(d[23]), "+f"(d[24]), "+f"(d[25]), "+f"(d[26]), "+f"(d[27]), "+f"(d[28]), "+f"(d[29]), "+f"(d[30]), "+f"(d[31]), "+f"(d[32]), "+f"(d[33]), "+f"(d[34]), "+f"(d[35]), "+f"(d[36]), "+f"(d[37]), "+f"(d[38]), "+f"(d[39]), "+f"(d[40]), "+f"(d[41]), "+f"(d[42]), "+f"(d[43]), "+f"(d[44]), "+f"(d[45]), "+f"(d[46]), "+f"(d[47]), "+f"(d[48]), "+f"(d[49]), "+f"(d[50]), "+f"(d[51]), "+f"(d[52]), "+f"(d[53]), "+f"(d[54]), "+f"(d[55]), "+f"(d[56]), "+f"(d[57]), "+f"(d[58]), "+f"(d[59]), "+f"(d[60]), "+f"(d[61]), "+f"(d[62]), "+f"(d[63]), "+f"(d[64]), "+f"(d[65]), "+f"(d[66]), "+f"(d[67]), "+f"(d[68]), "+f"(d[69]), "+f"(d[70]), "+f"(d[71]), "+f"(d[72]), "+f"(d[73]), "+f"(d[74]), "+f"(d[75]), "+f"(d[76]), "+f"(d[77]), "+f"(d[78]), "+f"(d[79]), "+f"(d[80]), "+f"(d[81]), "+f"(d[82]), "+f"(d[83]), "+f"(d[84]), "+f"(d[85]), "+f"(d[86]), "+f"(d[87]), "+f"(d[88]), "+f"(d[89]), "+f"(d[90]), "+f"(d[91]), "+f"(d[92]), "+f"(d[93]), "+f"(d[94]), "+f"(d[95]) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(add), "n"(T));
}
template <int T = 0> STITCH_DEVICE void wg_ss(float (&d)[96], Desc a, Desc b, int add) {
  asm volatile("{.reg .pred p; setp.ne.b32 p, %98, 0; wgmma.mma_async.sync.aligned.m64n192k16.f32.bf16.bf16 {%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31,%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47,%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63,%64,%65,%66,%67,%68,%69,%70,%71,%72,%73,%74,%75,%76,%77,%78,%79,%80,%81,%82,%83,%84,%85,%86,%87,%88,%89,%90,%91,%92,%93,%94,%95}, %96, %97, p, 1, 1, 0, 0;}"
    : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]), "+f"(d[4]), "+f"(d[5]), "+f"(d[6]), "+f"(d[7]), "+f"(d[8]), "+f"(d[9]), "+f"(d[10]), "+f"(d[11]), "+f"(d[12]), "+f"(d[13]), "+f"(d[14]), "+f"(d[15]), "+f"(d[16]), "+f"(d[17]), "+f"(d[18]), "+f"(d[19]), "+f"(d[20]), "+f"(d[21]), "+f"(d[22]), "+f"(d[23]), "+f"(d[24]), "+f"(d[25]), "+f"(d[26]), "+f"(d[27]), "+f"(d[28]), "+f"(d[29]), "+f"(d[30]), "+f"(d[31]), "+f"(d[32]), "+f"(d[33]), "+f"(d[34]), "+f"(d[35]), "+f"(d[36]), "+f"(d[37]), "+f"(d[38]), "+f"(d[39]), "+f"(d[40]), "+f"(d[41]), "+f"(d[42]), "+f"(d[43]), "+f"(d[44]), "+f"(d[45]), "+f"(d[46]), "+f"(d[47]), "+f"(d[48]), "+f"(d[49]), "+f"(d[50]), "+f"(d[51]), "+f"(d[52]), "+f"(d[53]), "+f"(d[54]), "+f"(d[55]), "+f"(d[56]), "+f"(d[57]), "+f"(d[58]), "+f"(d[59]), "+f"(d[60]), "+f"(d[61]), "+f"(d[62]), "+f"(d[63]), "+f"(d[64]), "+f"(d[65]), "+f"(d[66]), "+f"(d[67]), "+f"(d[68]), "+f"(d[69]), "+f"(d[70]), "+f"(d[71]), "+f"(d[72]), "+f"(d[73]), "+f"(d[74]), "+f"(d[75]), "+f"(d[76]), "+f"(d[77]), "+f"(d[78]), "+f"(d[79]), "+f"(d[80]), "+f"(d[81]), "+f"(d[82]), "+f"(d[83]), "+f"(d[84]), "+f"(d[85]), "+f"(d[86]), "+f"(d[87]), "+f"(d[88]), "+f"(d[89]), "+f"(d[90]), "+f"(d[91]), "+f"(d[92]), "+f"(d[93]), "+f"(d[94]), "+f"(d[95]) : "l"(a), "l"(b), "r"(add));
}
STITCH_DEVICE void mb_init(uint64_t* b, int n) { asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(b)), "r"(n) : "memory"); }
STITCH_DEVICE void mb_expect(uint64_t* b, int bytes) { asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(b)), "r"(bytes) : "memory"); }
STITCH_DEVICE void mb_arrive(uint64_t* b) { asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(b)) : "memory"); }
// A bounded wait.
STITCH_DEVICE void mb_wait(uint64_t* b, int parity) {
  asm volatile("{.reg .pred p, q; .reg .u32 n; mov.u32 n, 0;\nAGAIN: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; add.u32 n, n, 1; setp.lt.and.u32 q, n, 1000000, !p; @q bra AGAIN;}"
               ::"r"(shared_address(b)), "r"(parity) : "memory");
}
STITCH_DEVICE void bulk(void* to, const void* from, int bytes, uint64_t* b) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(shared_address(to)), "l"(from), "r"(bytes), "r"(shared_address(b)) : "memory");
}
STITCH_DEVICE void bulk_prefetch(const void* from, int bytes) { asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes) : "memory"); }
// x Phi(x) = max(x, 0) - |x| erfc(|x| / sqrt 2) / 2, with erfc as 2^polynomial: within 7e-7 of the erf formula everywhere.
STITCH_DEVICE float gelu(float x) {
  const float a = fabsf(x);
  float p = fmaf(a, -0.000500259076f, 0.00728237518f);
  p = fmaf(p, a, -0.0523432345f), p = fmaf(p, a, -0.459414081f), p = fmaf(p, a, -1.15105205f), p = fmaf(p, a, -1.00000186f);
  return fmaf(-a, ex2(p), fmaxf(x, 0.0f));
}
// Depthwise 7x7 and LayerNorm. A thread has one channel of a TH x TW tile. `put(pixel, channel, words)` stores 8 channels.
template <int C, int S, int TH, int TW>
struct Dw {
  static constexpr int PX = TW == S ? 0 : 3, IW = TW + 2 * PX, IH = TH + 6, kTiles = (S / TH) * (S / TW);
  static constexpr int kBytes = IH * IW * C * 2 + 4 * C;
  static constexpr int LP = C == 128 || C == 384 ? 8 : C / 24, NV = C / 8 / LP, PITCH = C + (LP == 4 ? 4 : 0);
  static_assert(TH * TW * PITCH * 4 <= kBytes);
  template <class Put>
  STITCH_DEVICE static void run(unsigned char* raw, const bf16* x, const bf16* wt, const bf16* cb, const bf16* gam, const bf16* bet, Put put) {
    const int c = threadIdx.x, img = blockIdx.x / kTiles, y0 = blockIdx.x % kTiles / (S / TW) * TH, x0 = blockIdx.x % (S / TW) * TW;
    uint16_t* in = (uint16_t*)raw;
    bf16* par = (bf16*)raw + IH * IW * C;
    if (c < C / 4) cp_async(par + c * 8, c < C / 8 ? gam + c * 8 : bet + c * 8 - C, true);
    uint16_t taps[50];
#pragma unroll
    for (int i = 0; i < 50; ++i) taps[i] = ((const uint16_t*)(i < 49 ? wt + i * C : cb))[c];
    pdl_launch_dependents_and_wait();
    {
      const int px = c / (C / 8);
      const bf16* from = x + ((img * S + y0 - 3) * S + x0 - PX) * C + c * 8;
#pragma unroll
      for (int r = 0; r < IH; ++r) {
#pragma unroll
        for (int k = 0; k < IW; k += 8) {
          const bool ok = unsigned(y0 - 3 + r) < S && unsigned(x0 - PX + k + px) < S;
          if (k + px < IW) cp_async(in + (r * IW + k) * C + c * 8, ok ? from + (r * S + k) * C : x, ok);
        }
        if (r == IH / 2 - 1) cp_async_commit();
      }
      cp_async_commit();
    }
    float acc[TH][TW], w[49];
#pragma unroll
    for (int i = 0; i < 49; ++i) w[i] = lo16(taps[i]);
    const float bias = lo16(taps[49]);
#pragma unroll
    for (int i = 0; i < TH * TW; ++i) acc[i / TW][i % TW] = bias;
#pragma unroll
    for (int r = 0; r < IH; ++r) {
      if (r == 0) cp_async_wait<1>(), __syncthreads();
      if (r == IH / 2) cp_async_wait<0>(), __syncthreads();
#pragma unroll
      for (int k = 0; k < IW; ++k) {
        const float v = lo16(in[(r * IW + k) * C + c]);
#pragma unroll
        for (int i = 0; i < TH; ++i)
#pragma unroll
          for (int j = 0; j < TW; ++j) {
            const int dy = r - i, dx = k - PX - j + 3;
            if (dy >= 0 && dy < 7 && dx >= 0 && dx < 7) acc[i][j] = fmaf(v, w[dy * 7 + dx], acc[i][j]);
          }
      }
    }
    const int sub = c % LP;
    __syncthreads();
    float* mid = (float*)raw;
    const int slot = (c >> 2 & 1) * (C / 2) + (c >> 3) * 4 + (c & 3);
#pragma unroll
    for (int i = 0; i < TH * TW; ++i) mid[i * PITCH + slot] = acc[i / TW][i % TW];
    __syncthreads();
#pragma unroll 1
    for (int p0 = c / 32 * (32 / LP); p0 < TH * TW; p0 += C / LP) {
      const int own = p0 + c % 32 / LP, p = min(own, TH * TW - 1);
      float v[NV][8], sum = 0, var = 0;
#pragma unroll
      for (int i = 0; i < NV * 2; ++i) {
        const float4 f = *(const float4*)(mid + p * PITCH + i % 2 * (C / 2) + (i / 2 * LP + sub) * 4);
        float* d = v[i / 2] + i % 2 * 4;
        d[0] = f.x, d[1] = f.y, d[2] = f.z, d[3] = f.w, sum += (f.x + f.y) + (f.z + f.w);
      }
#pragma unroll
      for (int d = 1; d < LP; d *= 2) sum += shx(sum, d);
      sum *= 1.0f / C;
#pragma unroll
      for (int i = 0; i < NV * 8; ++i) v[i / 8][i % 8] -= sum, var = fmaf(v[i / 8][i % 8], v[i / 8][i % 8], var);
#pragma unroll
      for (int d = 1; d < LP; d *= 2) var += shx(var, d);
      const float rs = rsqrtf(var * (1.0f / C) + 1e-6f);
#pragma unroll
      for (int i = 0; i < NV; ++i) {
        float o[8];
        const Vec<float, 8> g = load<8>(par + (i * LP + sub) * 8), b = load<8>(par + C + (i * LP + sub) * 8);
#pragma unroll
        for (int e = 0; e < 8; ++e) o[e] = fmaf(v[i][e] * rs, g[e], b[e]);
        if (own == p) put((img * S + y0 + p / TW) * S + x0 + p % TW, (i * LP + sub) * 8, make_uint4(pk(o[0], o[1]), pk(o[2], o[3]), pk(o[4], o[5]), pk(o[6], o[7])));
      }
    }
  }
};
// Depthwise 7x7 and LayerNorm on tensor cores. An mma takes two channels of one row of sixteen 8x8 patches, and gives their 2x2 outputs.
// A block goes down a strip 28 wide, four rows at a time. Rows lie in a ring, and sums replace the rows that are done with.
template <int C, int S, int W, int NS, int RING, bool kHold>
struct DwMma {
  static constexpr int T = W * 32, CH = C / 8, NG = CH / W, PP = C * 2 + 16, RP = 36 * PP, kBytes = RING * RP + 12 * C, kBlocks = S / 28 * NS;
  static constexpr int LP = C == 96 ? 4 : 8, NV = CH / LP;
  STITCH_DEVICE static void run(unsigned char* raw, const bf16* x, const bf16* wt, const bf16* cb, const bf16* gam, const bf16* bet, bf16* y) {
    const int tid = threadIdx.x, lane = tid & 31, warp = tid >> 5, g = lane >> 2, t = lane & 3;
    const int img = blockIdx.x / kBlocks, strip = blockIdx.x % NS, x0 = blockIdx.x / NS % (S / 28) * 28;
    const int y0 = strip * (S / 4) / NS * 4, iters = (strip + 1) * (S / 4) / NS - y0 / 4;
    float* par = (float*)(raw + RING * RP);
    x += img * S * S * C, y += img * S * S * C;
    uint32_t w[kHold ? NG : 1][16][4];
    auto weights = [&](int grp) {
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        const int dy = i / 2 - (g >> 2), dx = i % 2 * 4 + t - (g >> 1 & 1);
        const bool ok = unsigned(dy) < 7 && unsigned(dx) < 7;
        const uint4 q = *(const uint4*)(wt + (ok ? dy * 7 + dx : 0) * C + (warp * NG + grp) * 8);
        const uint32_t m = !ok ? 0 : g & 1 ? 0xffff0000u : 0xffffu;
        uint32_t* d = w[kHold ? grp : 0][i];
        d[0] = q.x & m, d[1] = q.y & m, d[2] = q.z & m, d[3] = q.w & m;
      }
    };
    auto fetch = [&](int first, int count) {
      if (first < iters * 4 + 6) {
#pragma unroll
        for (int k = 0; k < 34 * CH; k += T) {
          const int px = k / CH + tid / CH, col = x0 - 3 + px;
          if (px < 34) {
            const bf16* from = x + ((y0 - 3 + first) * S + col) * C + tid % CH * 8;
#pragma unroll
            for (int r = 0; r < count; ++r) {
              const bool ok = unsigned(y0 - 3 + first + r) < S && unsigned(col) < S;
              cp_async(raw + (first + r) % RING * RP + px * PP + tid % CH * 16, ok ? from + r * S * C : x, ok);
            }
          }
        }
      }
      cp_async_commit();
    };
    auto setup = [&] {
#pragma unroll
      for (int grp = 0; grp < (kHold ? NG : 1); ++grp) weights(grp);
      if (tid < C) par[tid] = load(cb + tid), par[C + tid] = load(gam + tid), par[2 * C + tid] = load(bet + tid);
    };
    if (C != 128) setup();
    pdl_launch_dependents_and_wait();
    fetch(0, 10);
    if (C == 128) setup();
    fetch(10, 4);
    const int px0 = (g >> 1) * 8 + (g & 1) * 2;
    auto conv = [&](int it) {
#pragma unroll
      for (int grp = 0; grp < NG; ++grp) {
        if (!kHold && (grp > 0 || it > 0)) weights(grp);
        unsigned char* base = raw + (warp * NG + grp) * 16;
        const Vec<float, 8> bias = load<8>(par + (warp * NG + grp) * 8);
        float c[2][4][4];
#pragma unroll
        for (int i = 0; i < 32; ++i) c[i / 16][i / 4 % 4][i % 4] = bias[i / 4 % 4 * 2 + i % 2];
#pragma unroll
        for (int r = 0; r < 10; ++r) {
          const unsigned char* row = base + ((it * 4 + r / 2 * 2) % RING + r % 2) * RP;
          const uint4 u0 = *(const uint4*)(row + (px0 + t) * PP), u1 = *(const uint4*)(row + (px0 + t + 4) * PP), u2 = *(const uint4*)(row + min(px0 + t + 8, 33) * PP);
          const uint32_t a[4][4] = {{u0.x, u1.x, u1.x, u2.x}, {u0.y, u1.y, u1.y, u2.y}, {u0.z, u1.z, u1.z, u2.z}, {u0.w, u1.w, u1.w, u2.w}};
#pragma unroll
          for (int p = 0; p < 4; ++p)
#pragma unroll
            for (int o = 0; o < 2; ++o) {
              const int k = r - 2 * o;
              if (k >= 0 && k < 8) mma<bf16>(c[o][p], a[p], w[kHold ? grp : 0][2 * k][p], w[kHold ? grp : 0][2 * k + 1][p]);
            }
        }
        __syncwarp();
#pragma unroll
        for (int o = 0; o < 2; ++o)
#pragma unroll
          for (int h = 0; h < 2; ++h)
            *(uint4*)(base + ((it * 4 + o * 2) % RING + (t >> 1)) * RP + (px0 + h * 4 + (t & 1)) * PP) =
                make_uint4(pk(c[o][0][2 * h], c[o][0][2 * h + 1]), pk(c[o][1][2 * h], c[o][1][2 * h + 1]), pk(c[o][2][2 * h], c[o][2][2 * h + 1]), pk(c[o][3][2 * h], c[o][3][2 * h + 1]));
      }
    };
    auto norm = [&](int it) {
      const int sub = tid % LP;
      // With four lanes to a pixel, neighbouring groups take neighbouring rows, which lie in other banks.
      const int r = lane / LP % 4, first = warp * (8 / LP) + lane / LP / 4;
      const unsigned char* row = raw + (it * 4 + r) % RING * RP + sub * 16;
      Vec<float, 8> gg[NV], bb[NV];
#pragma unroll
      for (int i = 0; i < NV; ++i) gg[i] = load<8>(par + C + (i * LP + sub) * 8), bb[i] = load<8>(par + 2 * C + (i * LP + sub) * 8);
#pragma unroll 1
      for (int px = first; px < 28; px += W * 8 / LP) {
        const int oy = y0 + it * 4 + r, ox = x0 + px;
        float v[NV * 8], var;
#pragma unroll
        for (int i = 0; i < NV; ++i) {
          const uint4 q = *(const uint4*)(row + px * PP + i * LP * 16);
          float* d = v + 8 * i;
          d[0] = lo16(q.x), d[1] = hi16(q.x), d[2] = lo16(q.y), d[3] = hi16(q.y), d[4] = lo16(q.z), d[5] = hi16(q.z), d[6] = lo16(q.w), d[7] = hi16(q.w);
        }
        auto centre = [&] {
          float s[4] = {v[0], v[1], v[2], v[3]}, q[4] = {0, 0, 0, 0};
#pragma unroll
          for (int i = 4; i < NV * 8; ++i) s[i % 4] += v[i];
          float sum = (s[0] + s[1]) + (s[2] + s[3]);
#pragma unroll
          for (int d = 1; d < LP; d *= 2) sum += shx(sum, d);
          sum *= 1.0f / C;
#pragma unroll
          for (int i = 0; i < NV * 8; ++i) v[i] -= sum, q[i % 4] = fmaf(v[i], v[i], q[i % 4]);
          var = (q[0] + q[1]) + (q[2] + q[3]);
#pragma unroll
          for (int d = 1; d < LP; d *= 2) var += shx(var, d);
        };
        centre();
        if (__any_sync(0xffffffffu, var != var)) {  // A NaN may have come through a padding zero of the taps: sum these pixels plainly.
#pragma unroll
          for (int i = 0; i < NV * 8; ++i) v[i] = par[(i / 8 * LP + sub) * 8 + i % 8];
#pragma unroll 1
          for (int k = 0; k < 49; ++k) {
            const int iy = oy + k / 7 - 3, ix = ox + k % 7 - 3;
            if (unsigned(iy) >= S || unsigned(ix) >= S) continue;
#pragma unroll
            for (int i = 0; i < NV; ++i) {
              const Vec<float, 8> a = load<8>(x + (iy * S + ix) * C + (i * LP + sub) * 8), b = load<8>(wt + k * C + (i * LP + sub) * 8);
#pragma unroll
              for (int e = 0; e < 8; ++e) v[i * 8 + e] = fmaf(a[e], b[e], v[i * 8 + e]);
            }
          }
          centre();
        }
        const float rs = rsqrtf(var * (1.0f / C) + 1e-6f);
#pragma unroll
        for (int i = 0; i < NV; ++i) {
          Vec<float, 8> o;
#pragma unroll
          for (int e = 0; e < 8; ++e) o[e] = fmaf(v[i * 8 + e] * rs, gg[i][e], bb[i][e]);
          store<8>(y + (oy * S + ox) * C + (i * LP + sub) * 8, o);
        }
      }
    };
    if (NS * 4 == S) {
      cp_async_wait<0>(), __syncthreads();
      conv(0), __syncthreads(), norm(0);
      return;
    }
#pragma unroll 1
    for (int it = 0; it <= iters; ++it) {
      cp_async_wait<1>(), __syncthreads();
      fetch(it * 4 + 14, 4);
      // Half of the warps normalise first, so that the two kinds of work overlap.
#pragma unroll 1
      for (int half = 0; half < 2; ++half) {
        if ((half ^ warp >> 2) & 1) { if (it > 0) norm(it - 1); }
        else if (it < iters) conv(it);
      }
    }
  }
};
// Which channel stands at place p of a fragment, so that a thread's eight are neighbours in memory.
STITCH_DEVICE int channel(int p) { return p / 32 * 32 + p % 8 / 2 * 8 + p % 32 / 8 * 2 + p % 2; }
// to[n / BN][k / 8][n % BN][k % 8]
__global__ void pack_matrix(bf16* to, const bf16* from, int N, int K, int sn, int sk, int BN, int pn, int pk_) {
  const int i = blockIdx.x * 256 + threadIdx.x, n = i / (BN * K) * BN + i / 8 % BN, k = i % (BN * K) / (BN * 8) * 8 + i % 8;
  to[i] = from[(pn ? channel(n) : min(n, N - 1)) * sn + (pk_ ? channel(k) : k) * sk];
}
void pack(cudaStream_t s, bf16* to, const bf16* from, int N, int K, int sn, int sk, int BN, int pn, int pk_) {
  stitch::launch(pack_matrix, {dim3((N + BN - 1) / BN * BN * K / 256), 256}, s, to, from, N, K, sn, sk, BN, pn, pk_);
}
// Weights that later kernels need, to be fetched to L2.
struct Ahead {
  const void* p[16];
  int bytes[16], count = 0;
  Ahead& add(const void* q, int n) { p[count] = q, bytes[count++] = n; return *this; }
  Ahead& mixer(bf16* const* w, int c) { return add(w[0], 98 * c).add(w[1], 2 * c).add(w[2], 2 * c).add(w[3], 2 * c); }
  STITCH_DEVICE void fetch() const {
    if (threadIdx.x != blockDim.x - 1) return;
    for (int i = blockIdx.x * 12288; i < bytes[0]; i += gridDim.x * 12288) bulk_prefetch((const char*)p[0] + i, min(12288, bytes[0] - i));
    const int k = gridDim.x - blockIdx.x;
    if (k < count) bulk_prefetch(p[k], bytes[k]);
  }
};
template <int C, int S, int TH, int TW, int OCC>
__global__ void __launch_bounds__(C, OCC) mix(const bf16* x, const bf16* w, const bf16* cb, const bf16* g, const bf16* b, bf16* y, const __grid_constant__ Ahead next) {
  extern __shared__ __align__(128) unsigned char raw[];
  next.fetch();
  Dw<C, S, TH, TW>::run(raw, x, w, cb, g, b, [&](int p, int c, uint4 v) { *(uint4*)(y + p * C + c) = v; });
}
template <int C, int S, int TH, int TW, int OCC>
struct Mix {
  using D = Dw<C, S, TH, TW>;
  static void allow() { allow_shared_bytes(mix<C, S, TH, TW, OCC>, D::kBytes); }
  static void go(cudaStream_t s, const bf16* x, bf16* const* w, bf16* y, const Ahead& next) {
    launch_pdl(mix<C, S, TH, TW, OCC>, {dim3(16 * D::kTiles), C, D::kBytes}, s, x, w[0], w[1], w[2], w[3], y, next);
  }
};
template <class D>
__global__ void __launch_bounds__(D::T, 1) mix_mma(const bf16* x, const bf16* w, const bf16* cb, const bf16* g, const bf16* b, bf16* y, const __grid_constant__ Ahead next) {
  extern __shared__ __align__(128) unsigned char raw[];
  next.fetch();
  D::run(raw, x, w, cb, g, b, y);
}
template <class D>
struct MixMma {
  static void allow() { allow_shared_bytes(mix_mma<D>, D::kBytes); }
  static void go(cudaStream_t s, const bf16* x, bf16* const* w, bf16* y, const Ahead& next) {
    launch_pdl(mix_mma<D>, {dim3(16 * D::kBlocks), D::T, D::kBytes}, s, x, w[0], w[1], w[2], w[3], y, next);
  }
};
template <int K>
STITCH_DEVICE void load_a(uint32_t (&a)[K / 4], const bf16* r0, const bf16* r1) {
#pragma unroll
  for (int j = 0; j < K / 32; ++j)
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const uint4 q = *(const uint4*)((r ? r1 : r0) + j * 32);
      a[8 * j + r] = q.x, a[8 * j + 2 + r] = q.y, a[8 * j + 4 + r] = q.z, a[8 * j + 6 + r] = q.w;
    }
}
// LayerNorm of row r of an accumulator with permuted columns. The pointers are at this thread's first channel.
template <int C>
STITCH_DEVICE void norm_row(float (&c)[C / 2], int r, const bf16* g, const bf16* b, bf16* to) {
  float sum = 0, var = 0;
#pragma unroll
  for (int j = 0; j < C / 8; ++j) sum += c[4 * j + 2 * r] + c[4 * j + 2 * r + 1];
  sum += shx(sum, 1), sum += shx(sum, 2), sum *= 1.0f / C;
#pragma unroll
  for (int j = 0; j < C / 4; ++j) { float& v = c[j / 2 * 4 + 2 * r + j % 2]; v -= sum, var = fmaf(v, v, var); }
  var += shx(var, 1), var += shx(var, 2);
  const float rs = rsqrtf(var * (1.0f / C) + 1e-6f);
#pragma unroll
  for (int j = 0; j < C / 32; ++j) {
    const Vec<float, 8> gg = load<8>(g + j * 32), bb = load<8>(b + j * 32);
    Vec<float, 8> o;
#pragma unroll
    for (int e = 0; e < 8; ++e) o[e] = fmaf(c[16 * j + e / 2 * 4 + 2 * r + e % 2] * rs, gg[e], bb[e]);
    store<8>(to + j * 32, o);
  }
}
// y = x + scale * (gelu(a W1 + b1) W2 + b2). With kNorm, y is that normalised, as rows of 2x2 patches.
template <int C, int G, int ST>
struct MlpShared { bf16 w[ST][2][64 * C]; float b1[4 * C]; bf16 v[4][C]; uint64_t full[ST], empty[ST]; };
template <int C, int S, int G, int ST, bool kNorm>
__global__ void __launch_bounds__(G * 128, 1) mlp(const bf16* in, const bf16* x, const bf16* w, const bf16* b1, const bf16* scale, const bf16* b2,
                                                  const bf16* gam, const bf16* bet, bf16* __restrict__ y) {
  extern __shared__ __align__(128) unsigned char raw[];
  auto& sh = *reinterpret_cast<MlpShared<C, G, ST>*>(raw);
  constexpr int NC = C / 16, kTiles = 16 * S * S / 64;
  const int tid = threadIdx.x, wg = __shfl_sync(0xffffffffu, tid >> 7, 0), lane = tid & 31, t = lane & 3;
  auto fill = [&](int c) {
    mb_expect(&sh.full[c % ST], 256 * C);
    bulk(sh.w[c % ST][0], w + c * 64 * C, 128 * C, &sh.full[c % ST]);
    bulk(sh.w[c % ST][1], w + (NC + c) * 64 * C, 128 * C, &sh.full[c % ST]);
  };
  if (tid == 0) {
    for (int i = 0; i < ST; ++i) mb_init(&sh.full[i], 1), mb_init(&sh.empty[i], G * 4);
    proxy_fence();
    fill(0);
  }
  const uint2 own_b1 = ((const uint2*)b1)[min(tid, C - 1)];
  if (tid < C / 8) {
    cp_async(&sh.v[0][tid * 8], scale + tid * 8, true), cp_async(&sh.v[1][tid * 8], b2 + tid * 8, true);
    if (kNorm) cp_async(&sh.v[2][tid * 8], gam + tid * 8, true), cp_async(&sh.v[3][tid * 8], bet + tid * 8, true);
  }
  cp_async_commit();
  pdl_launch_dependents_and_wait();
  int tile = wg * gridDim.x + blockIdx.x;
  const int own = (tid >> 5 & 3) * 16 + (lane >> 2);
  uint32_t a[C / 4];
  load_a<C>(a, in + (tile * 64 + own) * C + t * 8, in + (tile * 64 + own + 8) * C + t * 8);
  if (tid < C) ((float4*)sh.b1)[tid] = make_float4(lo16(own_b1.x), hi16(own_b1.x), lo16(own_b1.y), hi16(own_b1.y));
  cp_async_wait<0>(), __syncthreads();
  if (tid == 0) for (int i = 1; i < ST; ++i) fill(i);
  __syncwarp();
  const Desc d1 = desc(sh.w[0][0], 1024, 128), d2 = desc(sh.w[0][1], C * 16, 128);
#pragma unroll 1
  while (true) {
    const int row = tile * 64 + own;
    float acc[C / 2], h[32];
    uint32_t p[16];
#pragma unroll
    for (int i = 0; i < C / 2; ++i) acc[i] = 0;
    auto seed = [&](int c) {
#pragma unroll
      for (int j = 0; j < 8; ++j) { const float2 b = *(const float2*)&sh.b1[c * 64 + j * 8 + t * 2]; h[4 * j] = h[4 * j + 2] = b.x, h[4 * j + 1] = h[4 * j + 3] = b.y; }
      mb_wait(&sh.full[c % ST], c / ST & 1);
    };
    auto first = [&](int c) {
      const Desc d = adv(d1, c % ST * 256 * C);
#pragma unroll
      for (int k = 0; k < C / 16; ++k) wg_rs(h, a + 4 * k, adv(d, k * 2048), 1);
    };
    auto second = [&](int c) {
      const Desc d = adv(d2, c % ST * 256 * C);
#pragma unroll
      for (int k = 0; k < 4; ++k) wg_rs(acc, p + 4 * k, adv(d, k * C * 32), 1);
    };
    auto activate = [&] {
#pragma unroll
      for (int i = 0; i < 16; ++i) p[i] = pk(gelu(h[2 * i]), gelu(h[2 * i + 1]));
    };
    seed(0);
    pin(h), pin(a), wg_fence(), first(0), wg_commit(), wg_wait<0>(), pin(h);
#pragma unroll 1
    for (int c = 0; c < NC - 1; ++c) {
      activate(), seed(c + 1);
      pin(h), pin(p), pin(acc), wg_fence(), first(c + 1), second(c), wg_commit(), wg_wait<0>(), pin(h), pin(acc);
      if (ST < NC) {
        if (lane == 0) mb_arrive(&sh.empty[c % ST]);
        if (tid == 0 && c > 0 && c - 1 + ST < NC) mb_wait(&sh.empty[(c - 1) % ST], (c - 1) / ST & 1), fill(c - 1 + ST);
        __syncwarp();
      }
    }
    uint32_t res[C / 4];
    load_a<C>(res, x + row * C + t * 8, x + (row + 8) * C + t * 8);
    tile += G * gridDim.x;
    const bool more = ST == NC && tile < kTiles;
    if (more) load_a<C>(a, in + (tile * 64 + own) * C + t * 8, in + (tile * 64 + own + 8) * C + t * 8);
    activate();
    pin(p), pin(acc), wg_fence(), second(NC - 1), wg_commit(), wg_wait<0>(), pin(acc);
#pragma unroll
    for (int j = 0; j < C / 32; ++j) {
      const Vec<float, 8> s = load<8>(&sh.v[0][j * 32 + t * 8]), b = load<8>(&sh.v[1][j * 32 + t * 8]);
      float* d = acc + 16 * j;
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        d[2 * i] = fmaf(d[2 * i] + b[i / 2 * 2], s[i / 2 * 2], lo16(res[8 * j + i]));
        d[2 * i + 1] = fmaf(d[2 * i + 1] + b[i / 2 * 2 + 1], s[i / 2 * 2 + 1], hi16(res[8 * j + i]));
      }
      if (!kNorm) {
#pragma unroll
        for (int r = 0; r < 2; ++r, d += 2) *(uint4*)(y + (row + 8 * r) * C + j * 32 + t * 8) = make_uint4(pk(d[0], d[1]), pk(d[4], d[5]), pk(d[8], d[9]), pk(d[12], d[13]));
      }
    }
    if (kNorm) {
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        const int py = (row + 8 * r) / S, px = (row + 8 * r) % S;
        norm_row<C>(acc, r, &sh.v[2][t * 8], &sh.v[3][t * 8], y + ((py / 2 * (S / 2) + px / 2) * 4 + py % 2 * 2 + px % 2) * C + t * 8);
      }
    }
    if (!more) break;
  }
}
template <int C, int S, int G, int ST, int kBlocks>
struct Mlp {
  static constexpr size_t kBytes = sizeof(MlpShared<C, G, ST>);
  static void allow() { allow_shared_bytes(mlp<C, S, G, ST, false>, kBytes), allow_shared_bytes(mlp<C, S, G, ST, true>, kBytes); }
  // w: the layer's nine weights, then the next LayerNorm's two
  static void go(cudaStream_t s, const bf16* in, const bf16* x, const bf16* packed, bf16* const* w, bool norm, bf16* y) {
    launch_pdl(norm ? mlp<C, S, G, ST, true> : mlp<C, S, G, ST, false>, {dim3(kBlocks), G * 128, kBytes}, s, in, x, packed, w[6], w[7], w[8], w[9], w[10], y);
  }
  static void prepack(cudaStream_t s, bf16* to, bf16* const* w) { pack(s, to, w[4], 4 * C, C, C, 1, 64, 0, 1), pack(s, to + 4 * C * C, w[5], C, 4 * C, 1, C, C, 1, 0); }
};
// y = a W + b, perhaps with GELU. A warpgroup keeps 64 rows in registers; the block's PER chunks of 64 columns stream by.
struct LinShared { bf16 w[4][64 * 384]; float b[320]; uint64_t full[4], empty[4]; };
template <int M, int N, int K, int PER, bool kGelu>
__global__ void __launch_bounds__(256, 1) lin(const bf16* in, const bf16* w, const bf16* bias, bf16* __restrict__ y) {
  extern __shared__ __align__(128) unsigned char raw[];
  auto& sh = *reinterpret_cast<LinShared*>(raw);
  constexpr int P = K / 384;
  const int tid = threadIdx.x, lane = tid & 31, t = lane & 3, c0 = blockIdx.x * PER, chunks = min(PER, N / 64 - c0), pieces = chunks * P;
  auto fill = [&](int i) { mb_expect(&sh.full[i & 3], 49152), bulk(sh.w[i & 3], w + (c0 * P + i) * 24576, 49152, &sh.full[i & 3]); };
  if (tid == 0) {
    for (int i = 0; i < 4; ++i) mb_init(&sh.full[i], 1), mb_init(&sh.empty[i], 8);
    proxy_fence();
    fill(0);
  }
  const int pair = min(tid, chunks * 32 - 1) * 2;
  const uint32_t own_bias = *(const uint32_t*)(bias + c0 * 64 + (kGelu ? pair : channel(pair)));
  pdl_launch_dependents_and_wait();
  const int row = blockIdx.y * 128 + (tid >> 5) * 16 + (lane >> 2);
  uint32_t a[K / 4];
  load_a<K>(a, in + min(row, M - 1) * K + t * 8, in + min(row + 8, M - 1) * K + t * 8);
  if (P > 1 && tid == 0) fill(1);
  if (tid < chunks * 32) *(float2*)&sh.b[pair] = make_float2(lo16(own_bias), hi16(own_bias));
  __syncthreads();
  if (tid == 0) for (int i = P; i < min(4, pieces); ++i) fill(i);
  __syncwarp();
  const Desc d1 = desc(sh.w, 1024, 128);
  bf16* to = kGelu ? y + row / 16 * 16 * N + c0 * 1024 + lane * 8 : y + row * N + c0 * 64 + t * 8;
#pragma unroll 1
  for (int c = 0; c < chunks; ++c) {
    float h[32];
#pragma unroll
    for (int j = 0; j < 8; ++j) { const float2 b = *(const float2*)&sh.b[c * 64 + j * 8 + t * 2]; h[4 * j] = h[4 * j + 2] = b.x, h[4 * j + 1] = h[4 * j + 3] = b.y; }
#pragma unroll
    for (int i = 0; i < P; ++i) mb_wait(&sh.full[(c * P + i) & 3], (c * P + i) >> 2);
    const Desc d = adv(d1, (c * P & 3) * 49152);
    pin(h), pin(a), wg_fence();
#pragma unroll
    for (int k = 0; k < K / 16; ++k) wg_rs(h, a + 4 * k, adv(d, k * 2048), 1);
    wg_commit(), wg_wait<0>(), pin(h);
    if (PER * P > 4 && c == 0 && lane == 0) mb_arrive(&sh.empty[0]);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      float v[8];
#pragma unroll
      for (int e = 0; e < 8; ++e) v[e] = kGelu ? gelu(h[i * 8 + e]) : h[i / 2 * 16 + i % 2 * 2 + e / 2 * 4 + e % 2];
      // After GELU the result is stored as fragments: [row / 16][column / 16][lane][8].
      if (row < M) *(uint4*)(kGelu ? to + (c * 4 + i) * 256 : to + i % 2 * 8 * N + c * 64 + i / 2 * 32) = make_uint4(pk(v[0], v[1]), pk(v[2], v[3]), pk(v[4], v[5]), pk(v[6], v[7]));
    }
    static_assert(PER * P <= 4 + P);
    if (PER * P > 4) {
      if (tid == 0 && c == 0 && pieces > 4) { mb_wait(&sh.empty[0], 0); for (int i = 4; i < pieces; ++i) fill(i); }
      __syncwarp();
    }
  }
}
template <int M, int N, int K, int PER, bool kGelu>
struct Lin {
  static void allow() { allow_shared_bytes(lin<M, N, K, PER, kGelu>, sizeof(LinShared)); }
  static void go(cudaStream_t s, const bf16* in, const bf16* packed, const bf16* bias, bf16* y) {
    launch_pdl(lin<M, N, K, PER, kGelu>, {dim3((N / 64 + PER - 1) / PER, (M + 127) / 128), 256, sizeof(LinShared)}, s, in, packed, bias, y);
  }
  static void prepack(cudaStream_t s, bf16* to, const bf16* w) { pack(s, to, w, N, K, K, 1, 64, !kGelu, 1); }
};
// The 4x4 patch convolution and its LayerNorm. A warp takes 16 pixels; lane % 4 is the row in the patch.
__global__ void pack_stem(bf16* to, const bf16* w) {
  const int i = blockIdx.x * 256 + threadIdx.x, kw = i % 4, lane = i / 4 % 32, c = i / 128 % 3, j = i / 384;
  to[i] = w[channel(j * 8 + lane / 4) * 48 + c + lane % 4 * 12 + kw * 3];
}
__global__ void __launch_bounds__(128, 6) stem(const bf16* __restrict__ x, const bf16* __restrict__ w, const bf16* __restrict__ bias, const bf16* __restrict__ g, const bf16* __restrict__ b, bf16* __restrict__ y) {
  const int lane = threadIdx.x & 31, t = lane & 3, row = blockIdx.x * 64 + (threadIdx.x >> 5) * 16 + (lane >> 2);
  pdl_launch_dependents_and_wait();
  uint32_t a[3][4];
#pragma unroll
  for (int i = 0; i < 6; ++i) {
    const int p = row + i % 2 * 8;
    const uint2 q = *(const uint2*)(x + (p / 3136 * 3 + i / 2) * 50176 + (p % 3136 / 56 * 4 + t) * 224 + p % 56 * 4);
    a[i / 2][i % 2] = q.x, a[i / 2][2 + i % 2] = q.y;
  }
  float c[48];
#pragma unroll
  for (int j = 0; j < 12; ++j) {
    const uint32_t u = *(const uint32_t*)(bias + j / 4 * 32 + t * 8 + j % 4 * 2);
    c[4 * j] = c[4 * j + 2] = lo16(u), c[4 * j + 1] = c[4 * j + 3] = hi16(u);
#pragma unroll
    for (int k = 0; k < 3; ++k) { const uint2 q = ((const uint2*)w)[(j * 3 + k) * 32 + lane]; mma<bf16>(c + 4 * j, a[k], q.x, q.y); }
  }
#pragma unroll
  for (int r = 0; r < 2; ++r) norm_row<96>(c, r, g + t * 8, b + t * 8, y + (row + 8 * r) * 96 + t * 8);
}
// y = x + scale * (a W + b), or a W + b. A comes as fragments straight into registers; a block has 128 rows, BN columns and 1536 of K.
template <int BN, int KS>
struct WideShared { bf16 w[8][128 * BN]; float4 part[KS > 1 ? BN / 8 : 1][128]; float2 sb[BN]; uint64_t full[12], empty[4]; };
template <int M, int N, int BN, int KS, bool kResidual>
__global__ void __launch_bounds__(256, 1) wide(const bf16* in, const bf16* w, const bf16* scale, const bf16* bias, const bf16* x, bf16* y) {
  extern __shared__ __align__(128) unsigned char raw[];
  auto& sh = *reinterpret_cast<WideShared<BN, KS>*>(raw);
  const int tid = threadIdx.x, lane = tid & 31, t = lane & 3, ks = blockIdx.x % KS, n0 = blockIdx.x / KS * BN, m16 = blockIdx.y * 8 + (tid >> 5);
  auto fill = [&](int i) { mb_expect(&sh.full[i], 256 * BN), bulk(sh.w[i & 7], w + (blockIdx.x * 12 + i) * 128 * BN, 256 * BN, &sh.full[i]); };
  if (tid == 0) {
    for (int i = 0; i < 12; ++i) mb_init(&sh.full[i], 1);
    for (int i = 0; i < 4; ++i) mb_init(&sh.empty[i], 8);
    proxy_fence();
    for (int i = 0; i < 2; ++i) fill(i);
  }
  const int own = min(n0 + min(tid, BN - 1), N - 1);
  const bf16 own_scale = scale[own], own_bias = bias[own];
  __syncthreads();
  if (KS > 1) asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
  pdl_launch_dependents_and_wait();
  const bf16* from = in + (min(m16, M / 16 - 1) * KS + ks) * 96 * 256 + lane * 8;
  uint32_t a[4][32];
  auto fetch = [&](int i) {
#pragma unroll
    for (int k = 0; k < 8; ++k) {
      uint32_t* d = a[i & 3] + 4 * k;
      asm volatile("ld.global.L1::no_allocate.v4.u32 {%0,%1,%2,%3}, [%4];" : "=r"(d[0]), "=r"(d[1]), "=r"(d[2]), "=r"(d[3]) : "l"(from + (i * 8 + k) * 256) : "memory");
    }
  };
  fetch(0), fetch(1);
  if (tid == 0) for (int i = 2; i < 5; ++i) fill(i);
  __syncwarp();
  fetch(2);
  const int row = min(m16, M / 16 - 1) * 16 + (lane >> 2);
  const Desc d = desc(sh.w, BN * 16, 128);
  float acc[BN / 2];
  uint32_t res[BN / 4];
#pragma unroll
  for (int i = 0; i < 12; ++i) {
    mb_wait(&sh.full[i], 0);
    pin(a[i & 3]);
    if (i) pin(acc);
    wg_fence();
#pragma unroll
    for (int k = 0; k < 8; ++k) wg_rs(acc, a[i & 3] + 4 * k, adv(d, (i & 7) * 256 * BN + k * BN * 32), i + k);
    wg_commit();
    if (i + 3 < 12) fetch(i + 3);
    if (i == 9 && tid < BN) sh.sb[tid] = make_float2(widen(own_scale), widen(own_bias));
    if (i == 9 && kResidual) {
#pragma unroll
      for (int j = 0; j < BN / 4; ++j) res[j] = *(const uint32_t*)(x + (row + j % 2 * 8) * N + min(n0 + j / 2 * 8, N - 8) + t * 2);
    }
    wg_wait<0>(), pin(acc), pin(a[i & 3]);
    if (i < 4 && lane == 0) mb_arrive(&sh.empty[i]);
    if (i < 7 && tid == 0) { if (i >= 3) mb_wait(&sh.empty[i - 3], 0); fill(i + 5); }
    __syncwarp();
  }
  if (KS > 1) {  // Each block of the pair finishes the rows of one warpgroup.
    asm volatile("barrier.cluster.wait;" ::: "memory");
    if (tid >> 7 != ks) {
      uint32_t to;
      asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(to) : "r"(shared_address(&sh.part[0][tid & 127])), "r"(ks ^ 1));
#pragma unroll
      for (int j = 0; j < BN / 8; ++j)
        asm volatile("st.shared::cluster.v4.f32 [%0], {%1,%2,%3,%4};" ::"r"(to + j * 2048), "f"(acc[4 * j]), "f"(acc[4 * j + 1]), "f"(acc[4 * j + 2]), "f"(acc[4 * j + 3]) : "memory");
    }
    asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
    if (tid >> 7 != ks) return;
#pragma unroll
    for (int j = 0; j < BN / 8; ++j) { const float4 f = sh.part[j][tid & 127]; acc[4 * j] += f.x, acc[4 * j + 1] += f.y, acc[4 * j + 2] += f.z, acc[4 * j + 3] += f.w; }
  } else {
    __syncthreads();
  }
  if (m16 >= M / 16) return;
#pragma unroll
  for (int j = 0; j < BN / 4; ++j) {
    const float4 f = *(const float4*)&sh.sb[j / 2 * 8 + t * 2];
    float u = acc[2 * j] + f.y, v = acc[2 * j + 1] + f.w;
    if (kResidual) u = fmaf(u, f.x, lo16(res[j])), v = fmaf(v, f.z, hi16(res[j]));
    if (n0 + j / 2 * 8 < N) *(uint32_t*)(y + (row + j % 2 * 8) * N + n0 + j / 2 * 8 + t * 2) = pk(u, v);
  }
}
template <int M, int N, int BN, int KS, bool kResidual>
struct Wide2 {
  static constexpr int kTiles = (N + BN - 1) / BN, kPacked = kTiles * BN * KS * 1536;
  static void allow() { allow_shared_bytes(wide<M, N, BN, KS, kResidual>, sizeof(WideShared<BN, KS>)); }
  static void go(cudaStream_t s, const bf16* in, const bf16* w, const bf16* scale, const bf16* bias, const bf16* x, bf16* y) {
    launch_pdl(wide<M, N, BN, KS, kResidual>, {dim3(kTiles * KS, (M + 127) / 128), 256, sizeof(WideShared<BN, KS>), KS}, s, in, w, scale, bias, x, y);
  }
  static void prepack(cudaStream_t s, bf16* to, const bf16* w) { pack(s, to, w, N, KS * 1536, KS * 1536, 1, BN, 0, !kResidual); }
};
// The last downsampling's LayerNorm, stored as fragments of 2x2 patches. Sixteen lanes take one pixel of two patches 8 apart.
__global__ void __launch_bounds__(128) patch_norm(const bf16* x, const bf16* gam, const bf16* bet, bf16* y) {
  const int id = blockIdx.x * 8 + (threadIdx.x >> 4), sub = threadIdx.x & 15, g = id & 7, q = id >> 3 & 3, m16 = id >> 5;
  Vec<float, 8> gg[3], bb[3], v[2][3];
#pragma unroll
  for (int i = 0; i < 3; ++i) gg[i] = load<8>(gam + i * 128 + sub * 8), bb[i] = load<8>(bet + i * 128 + sub * 8);
  pdl_launch_dependents_and_wait();
#pragma unroll
  for (int i = 0; i < 6; ++i) {
    const int p = m16 * 16 + i / 3 * 8 + g;
    v[i / 3][i % 3] = load<8>(x + ((p / 7 * 2 + q / 2) * 14 + p % 7 * 2 + q % 2) * 384 + i % 3 * 128 + sub * 8);
  }
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    float sum = 0, var = 0;
#pragma unroll
    for (int i = 0; i < 24; ++i) sum += v[r][i / 8][i % 8];
#pragma unroll
    for (int d = 1; d < 16; d *= 2) sum += shx(sum, d);
#pragma unroll
    for (int i = 0; i < 24; ++i) { float& e = v[r][i / 8][i % 8]; e -= sum * (1.0f / 384), var = fmaf(e, e, var); }
#pragma unroll
    for (int d = 1; d < 16; d *= 2) var += shx(var, d);
    const float rs = rsqrtf(var * (1.0f / 384) + 1e-6f);
#pragma unroll
    for (int i = 0; i < 24; ++i) v[r][i / 8][i % 8] = fmaf(v[r][i / 8][i % 8] * rs, gg[i / 8][i % 8], bb[i / 8][i % 8]);
  }
#pragma unroll
  for (int i = 0; i < 6; ++i) {
    const Vec<float, 8>&u = v[0][i / 2], &w = v[1][i / 2];
    const int e = i % 2 * 4;
    *(uint4*)(y + (m16 * 96 + q * 24 + (i / 2 * 4 + sub / 4) * 2 + i % 2) * 256 + (g * 4 + sub % 4) * 8) = make_uint4(pk(u[e], u[e + 1]), pk(w[e], w[e + 1]), pk(u[e + 2], u[e + 3]), pk(w[e + 2], w[e + 3]));
  }
}
// The mean over an image and its LayerNorm.
__global__ void __launch_bounds__(384) pool(const bf16* x, const bf16* gam, const bf16* bet, bf16* y) {
  __shared__ float part[2][12];
  const int c = threadIdx.x * 2;
  const uint32_t g = *(const uint32_t*)(gam + c), b = *(const uint32_t*)(bet + c);
  pdl_launch_dependents_and_wait();
  uint32_t in[49];
#pragma unroll
  for (int i = 0; i < 49; ++i) in[i] = *(const uint32_t*)(x + (blockIdx.x * 49 + i) * 768 + c);
  float u = 0, v = 0;
#pragma unroll
  for (int i = 0; i < 49; ++i) u += lo16(in[i]), v += hi16(in[i]);
  u *= 1.0f / 49, v *= 1.0f / 49;
  auto mean = [&](float s, int k) {
#pragma unroll
    for (int d = 1; d < 32; d *= 2) s += shx(s, d);
    if (threadIdx.x % 32 == 0) part[k][threadIdx.x / 32] = s;
    __syncthreads();
    s = 0;
#pragma unroll
    for (int i = 0; i < 12; ++i) s += part[k][i];
    return s * (1.0f / 768);
  };
  const float m = mean(u + v, 0);
  u -= m, v -= m;
  const float rs = rsqrtf(mean(u * u + v * v, 1) + 1e-12f);
  *(uint32_t*)(y + blockIdx.x * 768 + c) = pk(fmaf(u * rs, lo16(g), lo16(b)), fmaf(v * rs, hi16(g), hi16(b)));
}
__global__ void __launch_bounds__(256) classify(const bf16* x, const bf16* w, const bf16* bias, bf16* y) {
  __shared__ float part[8][128];
  const int tid = threadIdx.x, g = tid >> 2 & 7, t = tid & 3, at = g * 768 + (tid >> 5) * 96 + t * 8;
  uint4 b[3];
#pragma unroll
  for (int k = 0; k < 3; ++k) b[k] = *(const uint4*)(w + blockIdx.x * 8 * 768 + at + k * 32);
  float s = load(bias + blockIdx.x * 8 + tid % 8), c[4] = {};
  pdl_launch_dependents_and_wait();
  uint32_t a[24];
  load_a<96>(a, x + at, x + at + 8 * 768);
#pragma unroll
  for (int k = 0; k < 3; ++k) mma<bf16>(c, a + 8 * k, b[k].x, b[k].y), mma<bf16>(c, a + 8 * k + 4, b[k].z, b[k].w);
#pragma unroll
  for (int e = 0; e < 4; ++e) part[tid >> 5][(g + e / 2 * 8) * 8 + t * 2 + e % 2] = c[e];
  __syncthreads();
  if (tid < 128) {
#pragma unroll
    for (int k = 0; k < 8; ++k) s += part[k][tid];
    store(y + tid / 8 * 1000 + blockIdx.x * 8 + tid % 8, s);
  }
}
using Mix2 = Mix<384, 14, 2, 14, 1>;
using Mix3 = Mix<768, 7, 1, 7, 1>;
using Up2 = Lin<3136, 1536, 384, 5, true>;
using Up3 = Lin<784, 3072, 768, 3, true>;
using Out2 = Wide2<3136, 384, 80, 1, true>;
using Out3 = Wide2<784, 768, 96, 2, true>;
using Down3 = Wide2<784, 768, 48, 1, false>;
constexpr int kL2 = 589824 + Out2::kPacked, kD3 = 9 * kL2, kW3 = kD3 + 1179648, kL3 = 4718592;
struct Pack : Step {
  bf16* p[118];
  void prepare(const Binding& b) override { for (int i = 0; i < 117; ++i) p[i + 1] = b.buffer<bf16>(i); }
  void launch(cudaStream_t s) const override {
    bf16* w = p[117];
    for (int l = 0; l < 9; ++l) Up2::prepack(s, w + l * kL2, p[5 + 9 * l]), Out2::prepack(s, w + l * kL2 + 589824, p[7 + 9 * l]);
    Down3::prepack(s, w + kD3, p[84]);
    for (int l = 0; l < 3; ++l) Up3::prepack(s, w + kW3 + l * kL3, p[90 + 9 * l]), Out3::prepack(s, w + kW3 + l * kL3 + kL3 / 2, p[92 + 9 * l]);
  }
};
struct Back : Step {
  bf16 *p[119], *ws;
  void prepare(const Binding& b) override {
    for (int i = 0; i < 119; ++i) p[i] = b.buffer<bf16>(i);
    ws = (bf16*)b.workspace;
    Mix2::allow(), Mix3::allow(), Up2::allow(), Up3::allow(), Out2::allow(), Out3::allow(), Down3::allow();
  }
  void launch(cudaStream_t s) const override {
    bf16 *w = p[117], *h = ws, *n = ws + 4816896, *x = p[0], *y[2] = {n + 1204224, n + 2 * 1204224};
    for (int l = 0; l < 9; ++l) {
      bf16* const* q = p + 1 + 9 * l;
      Ahead a;
      a.add(w + l * kL2, 2 * kL2 + (l == 8 ? 2359296 : 0)).add(q[5], 3072).add(q[7], 768).add(q[8], 768);
      if (l < 8) a.mixer(q + 9, 384);
      else a.mixer(q + 13, 768).add(q[9], 768).add(q[10], 768).add(q[12], 1536);
      Mix2::go(s, x, q, n, a);
      Up2::go(s, n, w + l * kL2, q[5], h);
      Out2::go(s, h, w + l * kL2 + 589824, q[7], q[8], x, y[l & 1]);
      x = y[l & 1];
    }
    launch_pdl(patch_norm, {dim3(196), 128}, s, x, p[82], p[83], n);
    Down3::go(s, n, w + kD3, p[85], p[85], n, x = y[1]);
    for (int l = 0; l < 3; ++l) {
      bf16* const* q = p + 86 + 9 * l;
      Ahead a;
      a.add(w + kW3 + l * kL3, 2 * kL3).add(q[5], 6144).add(q[7], 1536).add(q[8], 1536);
      if (l < 2) a.mixer(q + 9, 768);
      else a.add(q[9], 1536).add(q[10], 1536);
      Mix3::go(s, x, q, n, a);
      Up3::go(s, n, w + kW3 + l * kL3, q[5], h);
      Out3::go(s, h, w + kW3 + l * kL3 + kL3 / 2, q[7], q[8], x, y[l & 1]);
      x = y[l & 1];
    }
    launch_pdl(pool, {dim3(16), 384}, s, x, p[113], p[114], n);
    launch_pdl(classify, {dim3(125), 256}, s, n, p[115], p[116], p[118]);
  }
};
}  // namespace
STITCH_STEP(pack, Pack)
STITCH_STEP(convnext_encoder_stages_2_layers_0_dwconv_2_to_classifier, Back)

// stitch for: convnext_encoder_stages_2_layers_0_dwconv_2,
// stitch for: convnext_encoder_stages_2_layers_0_layernorm,
// stitch for: convnext_encoder_stages_2_layers_0_pwconv1,
// stitch for: convnext_encoder_stages_2_layers_0_pwconv2,
// stitch for: convnext_encoder_stages_2_layers_1_dwconv_2 and 48 more in
// stitch for: convnext.py
// stitch author: claude
// stitch speedup: 1.1766
// stitch maths: 2d6555fe5cd369cb8a2db178
// stitch steps: 81b7e248c beffaa699 ecbf0dc8d 5d85cb6a1 81b7e2b47 beffaa623
// stitch steps: ecbf0dde0 5d85cbbb1 81b7e2d7c beffaaf4d ecbf0df68 5d85cb8a9
// stitch steps: 81b7e2236 beffaae9d ecbf0df83 5d85cb8a7 81b7e20f5 beffaa30e
// stitch steps: ecbf0dca0 5d85cb093 81b7e24ef beffaa9f0 ecbf0d331 5d85cbb5f
// stitch steps: 81b7e29a4 beffaabda ecbf0ddf7 5d85cb725 81b7e2a17 beffaad8d
// stitch steps: ecbf0d45d 5d85cbb06 81b7e2ace beffaae32 ecbf0d06c 5d85cbd26
// stitch steps: fab2bf436 1d0a8008f 84385efe9 a26c6f6ab 50fe32773 2cb54bae4
// stitch steps: 84385e9cb a26c6fa8d 50fe32634 2cb54bb66 84385e893 a26c6fa5c
// stitch steps: 50fe3275a 5acded150 f3963a07e 65a6d2cc9 109c77775
