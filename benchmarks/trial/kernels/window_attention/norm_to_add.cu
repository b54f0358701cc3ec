// Strategy: one warpgroup a window, all in registers with wgmma; a block keeps the weights and one window position's bias in shared memory
// stitch packed: 74496 + 64 * 43008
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
constexpr int G = 4;
constexpr float kLog2e = 1.4426950408889634f, kScale = 0.1767766952966369f * kLog2e;
struct Weights { bf16 w[4][12][12][8][8]; float qb[96], ob[96]; };  // [head, or the output][n / 8][k / 8]
struct Table { float4 t[3][7][128]; };
struct Shared { Weights w; Table t; uint32_t kv[G][2][2][8][4][32]; };
// Which channel stands at place p of a fragment, so that a thread's eight are neighbours in memory.
STITCH_DEVICE int channel(int p) { return p / 32 * 32 + p % 8 / 2 * 8 + p % 32 / 8 * 2 + p % 2; }
__global__ void pack_all(const bf16* gam, const bf16* bet, const bf16* w, const bf16* wb, const bf16* mask, const bf16* bias, const bf16* ow, const bf16* ob, Weights* out) {
  const int i = blockIdx.x * 256 + threadIdx.x;
  if (i < 4 * 9216) {
    const int h = i / 9216, n = i % 9216 / 768 * 8 + i / 8 % 8, k = i % 768 / 64 * 8 + i % 8;
    const float v = h < 3 ? load(w + (n / 32 * 96 + h * 32 + n % 32) * 96 + channel(k)) * load(gam + channel(k)) * (n < 32 ? kScale : 1.0f) : load(ow + channel(n) * 96 + k);
    store((bf16*)out + i, v);
  }
  if (i < 96) {
    auto full = [&](int r) { float s = load(wb + r); for (int k = 0; k < 96; ++k) s += load(w + r * 96 + k) * load(bet + k); return s; };
    out->qb[i] = full(i) * kScale;
    // The keys' bias cancels in the softmax, and the values' passes through it.
    float s = load(ob + channel(i));
    for (int k = 0; k < 96; ++k) s += load(ow + channel(i) * 96 + k) * full(192 + k);
    out->ob[i] = s;
  }
  const int e = i % 4, t = i / 4 % 128, j = i / 512 % 7, h = i / 3584 % 3, win = i / 10752;
  const int row = min(t / 32 * 16 + t % 32 / 4 + e / 2 * 8, 48), col = j * 8 + t % 4 * 2 + e % 2;
  ((float*)(out + 1))[i] = col < 49 ? (load(mask + win * 2401 + row * 49 + col) + load(bias + h * 2401 + row * 49 + col)) * kLog2e : -INFINITY;
}
__global__ void __launch_bounds__(G * 128, 1) swin(const bf16* __restrict__ x, const Weights* __restrict__ packed, bf16* __restrict__ y) {
  extern __shared__ __align__(128) unsigned char raw[];
  Shared& sh = *reinterpret_cast<Shared*>(raw);
  const int tid = threadIdx.x, wg = __shfl_sync(0xffffffffu, tid >> 7, 0), lane = tid & 31, warp = tid >> 5 & 3, t = lane & 3, win = blockIdx.x >> 1;
  int at[2];
  bool live[2];
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    const int own = warp * 16 + r * 8 + (lane >> 2), p = min(own, 48);
    live[r] = own < 49;
    at[r] = (((blockIdx.x & 1) * 16 + wg) * 3136 + (win / 8 * 7 + p / 7 + 3) % 56 * 56 + (win % 8 * 7 + p % 7 + 3) % 56) * 96 + t * 8;
  }
  pdl_launch_dependents_and_wait();
  uint4 in[2][3];
  auto fetch = [&](int step) {
#pragma unroll
    for (int i = 0; i < 6; ++i) in[i / 3][i % 3] = *(const uint4*)(x + at[i / 3] + step + i % 3 * 32);
  };
  fetch(0);
  for (int i = tid; i < int(sizeof(Weights)) / 16; i += G * 128) cp_async((uint4*)&sh.w + i, (const uint4*)packed + i, true);
  for (int i = tid; i < int(sizeof(Table)) / 16; i += G * 128) cp_async((uint4*)&sh.t + i, (const uint4*)((const Table*)(packed + 1) + win) + i, true);
  cp_async_commit();
  const Desc dw = desc(&sh.w, 128, 1536);
  int flip = 0;
#pragma unroll 1
  for (int it = wg; it < 16; it += G) {
    const bool more = it + G < 16;
    if (more && t < 3) prefetch_to_l2(x + at[0] + G * 301056 + t * 24), prefetch_to_l2(x + at[1] + G * 301056 + t * 24);
    uint32_t a[24], ao[24];
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      float v[24], sum = 0, var = 0;
#pragma unroll
      for (int j = 0; j < 3; ++j) {
        const uint32_t u[4] = {in[r][j].x, in[r][j].y, in[r][j].z, in[r][j].w};
#pragma unroll
        for (int e = 0; e < 4; ++e) v[j * 8 + e * 2] = lo16(u[e]), v[j * 8 + e * 2 + 1] = hi16(u[e]), sum += v[j * 8 + e * 2] + v[j * 8 + e * 2 + 1];
      }
      sum += shx(sum, 1), sum += shx(sum, 2), sum *= 1.0f / 96;
#pragma unroll
      for (int i = 0; i < 24; ++i) v[i] -= sum, var = fmaf(v[i], v[i], var);
      var += shx(var, 1), var += shx(var, 2);
      const float rs = rsqrtf(var * (1.0f / 96) + 1e-5f);
#pragma unroll
      for (int i = 0; i < 12; ++i) a[i * 2 + r] = pk(v[2 * i] * rs, v[2 * i + 1] * rs);
    }
    if (it == wg) cp_async_wait<0>(), proxy_fence(), __syncthreads();
#pragma unroll
    for (int h = 0; h < 3; ++h) {
      float c[48];
      pin(a), wg_fence();
#pragma unroll
      for (int k = 0; k < 6; ++k) wg_rs(c, a + 4 * k, adv(dw, h * 18432 + k * 256), k);
      wg_commit(), wg_wait<0>(), pin(c);
      auto& kv = sh.kv[wg][flip];
      flip ^= 1;
#pragma unroll
      for (int i = 0; i < 16; ++i) kv[i / 8][warp * 2 + i % 2][i / 2 % 4][lane] = pk(c[16 + 2 * i], c[17 + 2 * i]);
      proxy_fence();
      uint32_t q[8], p[16];
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const float2 b = *(const float2*)&sh.w.qb[h * 32 + j * 8 + t * 2];
        q[2 * j] = pk(c[4 * j] + b.x, c[4 * j + 1] + b.y), q[2 * j + 1] = pk(c[4 * j + 2] + b.x, c[4 * j + 3] + b.y);
      }
      float s[28];
#pragma unroll
      for (int j = 0; j < 7; ++j) { const float4 f = sh.t.t[h][j][tid & 127]; s[4 * j] = f.x, s[4 * j + 1] = f.y, s[4 * j + 2] = f.z, s[4 * j + 3] = f.w; }
      bar(1 + wg, 128);
      const Desc dk = desc(kv[0], 128, 512), dv = desc(kv[1], 512, 128);
      pin(s), pin(q), wg_fence();
      wg_rs(s, q, dk, 1), wg_rs(s, q + 4, adv(dk, 256), 1);
      wg_commit(), wg_wait<0>(), pin(s);
      float l[2];
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        float m = s[24 + 2 * r];
#pragma unroll
        for (int j = 0; j < 6; ++j) m = fmaxf(m, fmaxf(s[4 * j + 2 * r], s[4 * j + 2 * r + 1]));
        m = fmaxf(m, shx(m, 1)), m = fmaxf(m, shx(m, 2));
        l[r] = ex2(s[24 + 2 * r] - m);
        p[12 + r] = pk(l[r], 0.0f), p[14 + r] = 0;
#pragma unroll
        for (int j = 0; j < 6; ++j) {
          const float e0 = ex2(s[4 * j + 2 * r] - m), e1 = ex2(s[4 * j + 2 * r + 1] - m);
          l[r] += e0 + e1, p[2 * j + r] = pk(e0, e1);
        }
      }
      float o[16];
      pin(p), wg_fence();
#pragma unroll
      for (int k = 0; k < 4; ++k) wg_rs<1>(o, p + 4 * k, adv(dv, k * 1024), k);
      wg_commit();
#pragma unroll
      for (int r = 0; r < 2; ++r) l[r] += shx(l[r], 1), l[r] += shx(l[r], 2), l[r] = __fdividef(1.0f, l[r]);
      if (h == 2) fetch(0);
      wg_wait<0>(), pin(o);
#pragma unroll
      for (int i = 0; i < 8; ++i) ao[h * 8 + i] = pk(o[2 * i] * l[i % 2], o[2 * i + 1] * l[i % 2]);
    }
    float c[48];
#pragma unroll
    for (int j = 0; j < 12; ++j) {
      const float2 b = *(const float2*)&sh.w.ob[j * 8 + t * 2];
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        const uint4 q = in[r][j / 4];
        const uint32_t u = j % 4 == 0 ? q.x : j % 4 == 1 ? q.y : j % 4 == 2 ? q.z : q.w;
        c[4 * j + 2 * r] = lo16(u) + b.x, c[4 * j + 2 * r + 1] = hi16(u) + b.y;
      }
    }
    pin(c), pin(ao), wg_fence();
#pragma unroll
    for (int k = 0; k < 6; ++k) wg_rs(c, ao + 4 * k, adv(dw, 3 * 18432 + k * 256), 1);
    wg_commit();
    fetch(more ? G * 301056 : 0);
    wg_wait<0>(), pin(c);
#pragma unroll
    for (int r = 0; r < 2; ++r) {
#pragma unroll
      for (int j = 0; j < 3; ++j) {
        const float* d = c + 16 * j + 2 * r;
        if (live[r]) *(uint4*)(y + at[r] + j * 32) = make_uint4(pk(d[0], d[1]), pk(d[4], d[5]), pk(d[8], d[9]), pk(d[12], d[13]));
      }
      at[r] += G * 301056;
    }
  }
}
struct Pack : Step {
  bf16* p[9];
  void prepare(const Binding& b) override { for (int i = 0; i < 9; ++i) p[i] = b.buffer<bf16>(i); }
  void launch(cudaStream_t s) const override { stitch::launch(pack_all, {dim3(64 * 10752 / 256), 256}, s, p[0], p[1], p[2], p[3], p[4], p[5], p[6], p[7], (Weights*)p[8]); }
};
struct Swin : Step {
  bf16 *x, *y;
  Weights* w;
  void prepare(const Binding& b) override { x = b.buffer<bf16>(0), w = b.buffer<Weights>(9), y = b.buffer<bf16>(10); allow_shared_bytes(swin, sizeof(Shared)); }
  void launch(cudaStream_t s) const override { launch_pdl(swin, {dim3(128), G * 128, sizeof(Shared)}, s, x, w, y); }
};
}  // namespace
STITCH_STEP(pack, Pack)
STITCH_STEP(norm_to_add, Swin)

// stitch for: norm, qkv_view, qkv, attention, out, add in
// stitch for: window_attention.py
// stitch author: claude
// stitch speedup: 5.1516
// stitch maths: a9b4179e162d237c526342b6
// stitch steps: 205a8f778 b567bb795 4f968a1f2 977a1c379 38826ee9b b5ac1d1c6
