// Strategy: whole encoder. For one short sequence, one persistent kernel whose blocks hand 16-row tiles on through L2, waiting on the data itself; else the same phases as separate launches
// stitch workspace: (sizes[0] * sizes[1] + 7 * 64) * 9216
// stitch packed: 2 * (6 * 1769472 + 147456)
#include <stitch/ptx/mma_sync.cuh>
namespace {
using namespace stitch;
STITCH_DEVICE float ex2(float x) { float y; asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x)); return y; }
STITCH_DEVICE float lo16(uint32_t w) { return __uint_as_float(w << 16); }
STITCH_DEVICE float hi16(uint32_t w) { return __uint_as_float(w & 0xffff0000u); }
STITCH_DEVICE float shx(float v, int d) { return __shfl_xor_sync(0xffffffffu, v, d); }
STITCH_DEVICE uint32_t pk(float a, float b) { return pack_pair<bf16>(a, b); }
// x Phi(x) = max(x, 0) - |x| erfc(|x| / sqrt 2) / 2, with erfc as 2^polynomial: within 7e-7 of the erf formula everywhere.
STITCH_DEVICE float gelu(float x) {
  const float a = fabsf(x);
  float p = fmaf(a, -0.000500259076f, 0.00728237518f);
  p = fmaf(p, a, -0.0523432345f), p = fmaf(p, a, -0.459414081f), p = fmaf(p, a, -1.15105205f), p = fmaf(p, a, -1.00000186f);
  return fmaf(-a, ex2(p), fmaxf(x, 0.0f));
}
constexpr int kLayer = 1769472, kWo = 442368, kW1 = kWo + 147456, kW2 = kW1 + 589824;
// A layer's values, in columns of `pitch` rows: the sum before the first norm, and so on.
constexpr int kS0 = 0, kH0 = 384, kQkv = 768, kAtt = 1920, kS1 = 2304, kH1 = 2688, kFf = 3072, kAll = 4608;
constexpr uint32_t kEmpty = 0xffffffffu;  // no conversion to bf16 gives this pair
constexpr int kPatience = 1 << 19;
struct Args {
  const bf16* p[83];
  const bf16* packed;
  bf16 *ws, *out, *pooled;
  int32_t* fault;
  int rows, seq, pitch, layer_step;
  STITCH_DEVICE bf16* at(int layer, int what) const { return ws + size_t(layer) * layer_step + size_t(what) * pitch; }
};
STITCH_DEVICE void get(uint4& v, const bf16* p) { asm volatile("ld.relaxed.gpu.global.v4.u32 {%0,%1,%2,%3}, [%4];" : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w) : "l"(p) : "memory"); }
STITCH_DEVICE void get(uint2& v, const bf16* p) { asm volatile("ld.relaxed.gpu.global.v2.u32 {%0,%1}, [%2];" : "=r"(v.x), "=r"(v.y) : "l"(p) : "memory"); }
STITCH_DEVICE void get(uint32_t& v, const bf16* p) { asm volatile("ld.relaxed.gpu.global.u32 %0, [%1];" : "=r"(v) : "l"(p) : "memory"); }
STITCH_DEVICE void put(bf16* p, uint32_t v) { asm volatile("st.relaxed.gpu.global.u32 [%0], %1;" ::"l"(p), "r"(v) : "memory"); }
STITCH_DEVICE void put(bf16* p, uint2 v) { asm volatile("st.relaxed.gpu.global.v2.u32 [%0], {%1,%2};" ::"l"(p), "r"(v.x), "r"(v.y) : "memory"); }
STITCH_DEVICE void put(bf16* p, uint4 v) { asm volatile("st.relaxed.gpu.global.v4.u32 [%0], {%1,%2,%3,%4};" ::"l"(p), "r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w) : "memory"); }
STITCH_DEVICE void early(uint4& v, const void* p) { asm volatile("ld.global.L1::no_allocate.v4.u32 {%0,%1,%2,%3}, [%4];" : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w) : "l"(p) : "memory"); }
STITCH_DEVICE uint32_t top(uint32_t v) { return v; }
STITCH_DEVICE uint32_t top(uint2 v) { return max(v.x, v.y); }
STITCH_DEVICE uint32_t top(uint4 v) { return max(max(v.x, v.y), max(v.z, v.w)); }
template <bool kPoll, class T, int N, class F>
STITCH_DEVICE void receive(T (&v)[N], F where) {
#pragma unroll 1
  for (int n = 0; n < kPatience; ++n) {
    uint32_t m = 0;
#pragma unroll
    for (int i = 0; i < N; ++i) get(v[i], where(i));
#pragma unroll
    for (int i = 0; i < N; ++i) m = max(m, top(v[i]));
    if (!kPoll || !__any_sync(0xffffffffu, m == kEmpty)) break;
  }
}
struct Shared {
  alignas(16) bf16 a[16][392];
  alignas(16) float red[12 * 16 * 24 + 512];
  alignas(16) float att[4][16][40];
};
// Weights as fragments: [n / 8][k / 32][lane][8]. With `plain`, k is in the order of ldmatrix; else a lane has eight neighbours.
__global__ void pack_matrix(bf16* to, const bf16* from, int K, int plain) {
  const int i = blockIdx.x * 256 + threadIdx.x, e = i % 8, t = i / 8 % 4, n = i / (8 * K) * 8 + i / 32 % 8, j = i % (8 * K) / 256;
  to[i] = from[n * K + j * 32 + (plain ? e / 2 * 8 + t * 2 + e % 2 : t * 8 + e)];
}
// LayerNorm of 16 rows, then 24 * NG of the product's columns. kKind: 0 qkv, 1 GELU, 2 the pooler.
template <bool kPoll, int kKind>
STITCH_DEVICE void up(const Args& A, Shared& sh, int l, int tile, int slice, bool wait) {
  constexpr int NG = kKind == 0 ? 3 : kKind == 1 ? 4 : 1, NB = 24 * NG, N = 16 * NB, RP = NB + (NG == 4 ? 8 : 0);
  const int tid = threadIdx.x, lane = tid & 31, warp = tid >> 5, ng = warp / 3, ks = warp % 3, sub = tid & 15;
  const bf16* const* p = A.p + 8 + 12 * l + (l > 0 || kKind == 1);  // the mask stands among layer 0's
  const bf16 *gam = kKind == 1 ? p[4] : p[-2], *bet = kKind == 1 ? p[5] : p[-1], *bias = kKind == 1 ? p[7] : p[1];
  uint4 w[12], g[3], b[3];
  const bf16* wp = A.packed + l * kLayer + (kKind == 1 ? kW1 : 0) + ((slice * NG + min(ng, NG - 1)) * 36 + ks * 4) * 256 + lane * 8;
  if (ng < NG) {
#pragma unroll
    for (int i = 0; i < 12; ++i) early(w[i], wp + (i / 4 * 12 + i % 4) * 256);
  }
#pragma unroll
  for (int i = 0; i < 3; ++i) g[i] = *(const uint4*)(gam + i * 128 + sub * 8), b[i] = *(const uint4*)(bet + i * 128 + sub * 8);
  const int er = tid / (NB / 4), ec = tid % (NB / 4) * 4;
  const uint2 bb = *(const uint2*)(bias + slice * NB + ec);
  if (wait) pdl_launch_dependents_and_wait();
  if (kPoll && kKind == 1 && l < 5 && tid >= 256) {
    for (int i = tid - 256; i < 432; i += 128) prefetch_to_l2(A.packed + (l + 1) * kLayer + (i * 64 + tile * 16 + slice) * 64);
  }
  if (tid < 256) {
    const int row = tile * 16 + (tid >> 4);
    const bf16* from = A.at(l, kKind == 1 ? kS1 : kS0) + min(row, A.rows - 1) * 384 + sub * 8;
    uint4 in[3];
    receive<kPoll>(in, [&](int i) { return from + i * 128; });
    float v[24], s[3], q[3];
#pragma unroll
    for (int i = 0; i < 3; ++i) {
      float* d = v + 8 * i;
      d[0] = lo16(in[i].x), d[1] = hi16(in[i].x), d[2] = lo16(in[i].y), d[3] = hi16(in[i].y), d[4] = lo16(in[i].z), d[5] = hi16(in[i].z), d[6] = lo16(in[i].w), d[7] = hi16(in[i].w);
      s[i] = ((d[0] + d[1]) + (d[2] + d[3])) + ((d[4] + d[5]) + (d[6] + d[7])), q[i] = 0;
    }
    auto total = [](float x) { x = (x + shx(x, 1)) + (shx(x, 2) + shx(x, 3)); return (x + shx(x, 4)) + (shx(x, 8) + shx(x, 12)); };
    const float mean = total(s[0] + s[1] + s[2]) * (1.0f / 384);
#pragma unroll
    for (int i = 0; i < 24; ++i) v[i] -= mean, q[i % 3] = fmaf(v[i], v[i], q[i % 3]);
    const float rs = rsqrtf(total(q[0] + q[1] + q[2]) * (1.0f / 384) + 1e-12f);
    bf16* h = (kKind == 2 ? A.out : A.at(l, kKind == 1 ? kH1 : kH0)) + row * 384 + sub * 8;
#pragma unroll
    for (int i = 0; i < 3; ++i) {
      auto two = [&](int e, uint32_t gg, uint32_t be) { return pk(fmaf(v[8 * i + e] * rs, lo16(gg), lo16(be)), fmaf(v[8 * i + e + 1] * rs, hi16(gg), hi16(be))); };
      const uint4 o = make_uint4(two(0, g[i].x, b[i].x), two(2, g[i].y, b[i].y), two(4, g[i].z, b[i].z), two(6, g[i].w, b[i].w));
      *(uint4*)&sh.a[tid >> 4][i * 128 + sub * 8] = o;
      if ((tid >> 4) == slice && row < A.rows) put(h + i * 128, o);
    }
  }
  __syncthreads();
  if (ng < NG) {
    float c[3][4] = {};
    uint32_t a[8][4];
#pragma unroll
    for (int k = 0; k < 8; ++k) ldmatrix_x4<false>(a[k], &sh.a[lane & 15][ks * 128 + k * 16 + (lane >> 4) * 8]);
#pragma unroll
    for (int k = 0; k < 8; ++k)
#pragma unroll
      for (int j = 0; j < 3; ++j) { const uint4 f = w[j * 4 + k / 2]; mma<bf16>(c[j], a[k], k % 2 ? f.z : f.x, k % 2 ? f.w : f.y); }
#pragma unroll
    for (int i = 0; i < 6; ++i) *(float2*)&sh.red[(ks * 16 + i % 2 * 8 + (lane >> 2)) * RP + ng * 24 + i / 2 * 8 + (lane & 3) * 2] = make_float2(c[i / 2][i % 2 * 2], c[i / 2][i % 2 * 2 + 1]);
  }
  __syncthreads();
  const int row = tile * 16 + er;
  if (er < 16 && row < A.rows) {
    float o[4] = {lo16(bb.x), hi16(bb.x), lo16(bb.y), hi16(bb.y)};
#pragma unroll
    for (int k = 0; k < 3; ++k) { const float4 f = *(const float4*)&sh.red[(k * 16 + er) * RP + ec]; o[0] += f.x, o[1] += f.y, o[2] += f.z, o[3] += f.w; }
    if (kKind == 2 && row % A.seq) return;
#pragma unroll
    for (int e = 0; e < 4; ++e) o[e] = kKind == 1 ? gelu(o[e]) : kKind == 2 ? tanhf(o[e]) : o[e];
    put((kKind == 2 ? A.pooled + row / A.seq * N : A.at(l, kKind ? kFf : kQkv) + row * N) + slice * NB + ec, make_uint2(pk(o[0], o[1]), pk(o[2], o[3])));
  }
}
// 24 columns of a product with bias and residual. The warps divide K = 384 * J.
template <int J>
struct Down {
  uint4 w[3 * J];
  uint32_t bias;
  STITCH_DEVICE void fetch(const Args& A, int l, int slice) {
    const int tid = threadIdx.x;
    const bf16* wp = A.packed + l * kLayer + (J == 1 ? kWo : kW2) + (slice * 36 + (tid >> 5)) * J * 256 + (tid & 31) * 8;
#pragma unroll
    for (int i = 0; i < 3 * J; ++i) early(w[i], wp + (i / J * 12 * J + i % J) * 256);
    bias = *(const uint32_t*)(A.p[9 + 12 * l + (J == 1 ? 3 : 9)] + slice * 24 + tid % 12 * 2);
  }
  template <bool kPoll>
  STITCH_DEVICE void run(const Args& A, Shared& sh, int l, int tile, int slice) {
    const int tid = threadIdx.x, lane = tid & 31, warp = tid >> 5, row = tile * 16 + tid % 192 / 12, col = slice * 24 + tid % 12 * 2;
    uint32_t res[1];
    const bf16* rp = A.at(l, J == 1 ? kH0 : kH1) + min(row, A.rows - 1) * 384 + col;
    receive<kPoll>(res, [&](int) { return rp; });
    const bf16* from = A.at(l, J == 1 ? kAtt : kFf) + warp * 32 * J + (lane & 3) * 8;
    const bf16 *r0 = from + min(tile * 16 + (lane >> 2), A.rows - 1) * 384 * J, *r1 = from + min(tile * 16 + 8 + (lane >> 2), A.rows - 1) * 384 * J;
    if (kPoll && J > 1 && true) { uint32_t gate[1]; receive<true>(gate, [&](int) { return r1 + (lane & 3) * 32 - (lane & 3) * 8; }); }
    uint4 in[2 * J];
    receive<kPoll>(in, [&](int i) { return (i % 2 ? r1 : r0) + i / 2 * 32; });
    float c[3][4] = {};
#pragma unroll
    for (int k = 0; k < J; ++k) {
      const uint32_t a0[4] = {in[2 * k].x, in[2 * k + 1].x, in[2 * k].y, in[2 * k + 1].y}, a1[4] = {in[2 * k].z, in[2 * k + 1].z, in[2 * k].w, in[2 * k + 1].w};
#pragma unroll
      for (int j = 0; j < 3; ++j) mma<bf16>(c[j], a0, w[j * J + k].x, w[j * J + k].y);
#pragma unroll
      for (int j = 0; j < 3; ++j) mma<bf16>(c[j], a1, w[j * J + k].z, w[j * J + k].w);
    }
#pragma unroll
    for (int i = 0; i < 6; ++i) *(float2*)&sh.red[(warp * 16 + i % 2 * 8 + (lane >> 2)) * 24 + i / 2 * 8 + (lane & 3) * 2] = make_float2(c[i / 2][i % 2 * 2], c[i / 2][i % 2 * 2 + 1]);
    __syncthreads();
    if (tid < 192 && row < A.rows) {
      float x[2] = {lo16(res[0]), lo16(bias)}, y[2] = {hi16(res[0]), hi16(bias)};
#pragma unroll
      for (int k = 0; k < 12; ++k) { const float2 f = *(const float2*)&sh.red[k * 384 + tid * 2]; x[k % 2] += f.x, y[k % 2] += f.y; }
      put((J == 1 ? A.at(l, kS1) : A.at(l + 1, kS0)) + row * 384 + col, pk(x[0] + x[1], y[0] + y[1]));
    }
    __syncthreads();
  }
};
// One head and 16 queries. Four warps divide the keys.
template <bool kPoll>
STITCH_DEVICE void attend(const Args& A, Shared& sh, int l, int batch, int tile, int head) {
  const int tid = threadIdx.x, lane = tid & 31, warp = tid >> 5, g = lane >> 2, t = lane & 3, last = A.seq - 1;
  if (warp < 4) {
    const bf16* base = A.at(l, kQkv) + batch * A.seq * 1152 + head * 32;
    const int64_t* mask = (const int64_t*)A.p[10] + batch * A.seq;
    float o[4][4] = {}, m[2] = {-3e38f, -3e38f}, sum[2] = {0, 0};
#pragma unroll 1
    for (int k0 = warp * 16; k0 < A.seq; k0 += 64) {
      bool seen[4];
      const bf16 *vp[4], *qp[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int key = k0 + i / 2 * 8 + 2 * t + i % 2;
        seen[i] = (mask[min(key, last)] != 0) & (key <= last), vp[i] = base + min(key, last) * 1152 + 768 + g * 4;
        qp[i] = base + min((i < 2 ? tile * 16 : k0) + i % 2 * 8 + g, last) * 1152 + i / 2 * 384 + t * 8;
      }
      uint4 q[4];
      uint2 v[4];
#pragma unroll 1
      for (int n = 0; n < kPatience; ++n) {
        uint32_t x = 0;
#pragma unroll
        for (int i = 0; i < 4; ++i) get(q[i], qp[i]), get(v[i], vp[i]);
#pragma unroll
        for (int i = 0; i < 4; ++i) x = max(x, max(top(q[i]), top(v[i])));
        if (!kPoll || !__any_sync(0xffffffffu, x == kEmpty)) break;
      }
      const uint32_t a0[4] = {q[0].x, q[1].x, q[0].y, q[1].y}, a1[4] = {q[0].z, q[1].z, q[0].w, q[1].w};
      float s[2][4] = {};
#pragma unroll
      for (int j = 0; j < 2; ++j) mma<bf16>(s[j], a0, q[2 + j].x, q[2 + j].y), mma<bf16>(s[j], a1, q[2 + j].z, q[2 + j].w);
      uint32_t p[4];
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        float e[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) e[i] = seen[i] ? s[i / 2][2 * r + i % 2] * (0.1767766952966369f * 1.4426950408889634f) : -INFINITY;
        float x = fmaxf(fmaxf(e[0], e[1]), fmaxf(e[2], e[3]));
        x = fmaxf(fmaxf(fmaxf(x, m[r]), shx(x, 1)), fmaxf(shx(x, 2), shx(x, 3)));
        const float al = kPoll ? 0.0f : ex2(m[r] - x);
        m[r] = x;
#pragma unroll
        for (int i = 0; i < 4; ++i) e[i] = ex2(e[i] - x), o[i][2 * r] *= al, o[i][2 * r + 1] *= al;
        sum[r] = sum[r] * al + (e[0] + e[1]) + (e[2] + e[3]);
        p[r] = pk(e[0], e[1]), p[2 + r] = pk(e[2], e[3]);
      }
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        auto pair = [&](uint2 a, uint2 b) { const uint32_t x = j < 2 ? a.x : a.y, y = j < 2 ? b.x : b.y; return j % 2 ? x >> 16 | (y & 0xffff0000u) : (x & 0xffffu) | y << 16; };
        mma<bf16>(o[j], p, pair(v[0], v[1]), pair(v[2], v[3]));
      }
      if (kPoll) break;
    }
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      float* d = sh.att[warp][r * 8 + g];
      const float x = (sum[r] + shx(sum[r], 1)) + (shx(sum[r], 2) + shx(sum[r], 3));
#pragma unroll
      for (int e = 0; e < 2; ++e) *(float4*)(d + t * 8 + e * 4) = make_float4(o[0][2 * r + e], o[1][2 * r + e], o[2][2 * r + e], o[3][2 * r + e]);
      if (t == 0) *(float2*)(d + 32) = make_float2(m[r], x);
    }
  }
  __syncthreads();
  const int r = tid >> 3, c = (tid & 7) * 4;
  if (tid < 128 && tile * 16 + r <= last) {
    float2 ms[4];
#pragma unroll
    for (int k = 0; k < 4; ++k) ms[k] = *(const float2*)&sh.att[k][r][32];
    const float m = fmaxf(fmaxf(ms[0].x, ms[1].x), fmaxf(ms[2].x, ms[3].x));
    float o[4] = {0, 0, 0, 0}, sum = 0;
#pragma unroll
    for (int k = 0; k < 4; ++k) {
      const float e = ex2(ms[k].x - m);
      const float4 f = *(const float4*)&sh.att[k][r][c];
      sum += e * ms[k].y, o[0] += e * f.x, o[1] += e * f.y, o[2] += e * f.z, o[3] += e * f.w;
    }
    const float inv = sum == 0 ? 0.0f : __fdividef(1.0f, sum);
    put(A.at(l, kAtt) + (batch * A.seq + tile * 16 + r) * 384 + head * 32 + c, make_uint2(pk(o[0] * inv, o[1] * inv), pk(o[2] * inv, o[3] * inv)));
  }
}
// The sum of the embeddings, a row to a block. Blocks past the rows mark `clear` pieces of 16 bytes as empty.
__global__ void __launch_bounds__(192) embed(const __grid_constant__ Args A, int clear) {
  const int row = blockIdx.x, c = threadIdx.x * 2;
  if (row >= A.rows) {
    const int first = (row - A.rows) * 192 + threadIdx.x, step = (gridDim.x - A.rows) * 192;
    pdl_launch_dependents_and_wait();
    for (int i = first; i < clear; i += step) ((uint4*)A.at(0, kH0))[i] = make_uint4(kEmpty, kEmpty, kEmpty, kEmpty);
    return;
  }
  int64_t pos = ((const int64_t*)A.p[1])[row % A.seq];
  pdl_launch_dependents_and_wait();
  int64_t id = ((const int64_t*)A.p[3])[row];
  if (uint64_t(pos) >= 512) pos = 0, *A.fault = 1;
  int64_t type = ((const int64_t*)A.p[0])[pos];
  const uint32_t z = *(const uint32_t*)(A.p[5] + pos * 384 + c), y0 = *(const uint32_t*)(A.p[4] + c), y1 = *(const uint32_t*)(A.p[4] + 384 + c);
  if (uint64_t(id) >= 30522) id = 0, *A.fault = 1;
  const uint32_t x = *(const uint32_t*)(A.p[2] + id * 384 + c), y = type ? y1 : y0;
  if (uint64_t(type) >= 2) *A.fault = 1;
  *(uint32_t*)(A.ws + row * 384 + c) = pk(lo16(x) + lo16(y) + lo16(z), hi16(x) + hi16(y) + hi16(z));
}
__global__ void __launch_bounds__(384, 1) encoder(const __grid_constant__ Args A) {
  __shared__ Shared sh;
  const int slice = blockIdx.x, tile = blockIdx.z;
  if (blockIdx.y == 0) {
#pragma unroll 1
    for (int l = 0; l < 6; ++l) up<true, 0>(A, sh, l, tile, slice, l == 0), up<true, 1>(A, sh, l, tile, slice, false);
    up<true, 2>(A, sh, 6, tile, slice, false);
  } else {
#pragma unroll 1
    for (int l = 0; l < 6; ++l) {
      Down<1> out;
      Down<4> ff;
      out.fetch(A, l, slice), ff.fetch(A, l, slice);
      if (l == 0) {
        for (int i = threadIdx.x; i < 144; i += 384) prefetch_to_l2(A.packed + kW1 + (i * 64 + tile * 16 + slice) * 64);
        pdl_launch_dependents_and_wait();
      }
      if (slice < 12) attend<true>(A, sh, l, 0, tile, slice);
      out.run<true>(A, sh, l, tile, slice);
      ff.run<true>(A, sh, l, tile, slice);
    }
  }
}
template <int kKind>
__global__ void __launch_bounds__(384) up_kernel(const __grid_constant__ Args A, int l) {
  __shared__ Shared sh;
  up<false, kKind>(A, sh, l, blockIdx.y, blockIdx.x, true);
}
template <int J>
__global__ void __launch_bounds__(384) down_kernel(const __grid_constant__ Args A, int l) {
  __shared__ Shared sh;
  Down<J> d;
  d.fetch(A, l, blockIdx.x);
  pdl_launch_dependents_and_wait();
  d.template run<false>(A, sh, l, blockIdx.y, blockIdx.x);
}
__global__ void __launch_bounds__(128) attend_kernel(const __grid_constant__ Args A, int l) {
  __shared__ Shared sh;
  pdl_launch_dependents_and_wait();
  attend<false>(A, sh, l, blockIdx.z, blockIdx.y, blockIdx.x);
}
struct Pack : Step {
  bf16* p[82];
  void prepare(const Binding& b) override { for (int i = 0; i < 82; ++i) p[i] = b.buffer<bf16>(i); }
  void launch(cudaStream_t s) const override {
    auto go = [&](int at, const bf16* from, int N, int K, int plain) { stitch::launch(pack_matrix, {dim3(N * K / 256), 256}, s, p[81] + at, from, K, plain); };
    for (int l = 0; l < 6; ++l) {
      bf16* const* w = p + 7 + 12 * l;
      go(l * kLayer, w[0], 1152, 384, 1), go(l * kLayer + kWo, w[2], 384, 384, 0), go(l * kLayer + kW1, w[6], 1536, 384, 1), go(l * kLayer + kW2, w[8], 384, 1536, 0);
    }
    go(6 * kLayer, p[79], 384, 384, 1);
  }
};
struct Bert : Step {
  Args a;
  int batch;
  bool fused;
  void prepare(const Binding& b) override {
    for (int i = 0; i < 83; ++i) a.p[i] = b.buffer<bf16>(i);
    a.packed = b.buffer<bf16>(83), a.out = b.buffer<bf16>(84), a.pooled = b.buffer<bf16>(85), a.ws = (bf16*)b.workspace, a.fault = b.fault;
    batch = b.sizes[0], a.seq = b.sizes[1], a.rows = batch * a.seq;
    fused = true && batch == 1 && a.seq <= 64 && b.sm_count >= 128;
    a.pitch = fused ? 64 : a.rows, a.layer_step = fused ? 64 * kAll : 0;
  }
  void launch(cudaStream_t s) const override {
    const int tiles = (a.rows + 15) / 16;
    launch_pdl(embed, {dim3(a.rows + (fused ? 192 : 0)), 192}, s, a, fused ? 6 * 64 * kAll / 8 : 0);
    if (fused) return launch_pdl(encoder, {dim3(16, 2, tiles), 384}, s, a);
    const LaunchShape shape{dim3(16, tiles), 384};
    for (int l = 0; l < 6; ++l) {
      launch_pdl(up_kernel<0>, shape, s, a, l);
      launch_pdl(attend_kernel, {dim3(12, (a.seq + 15) / 16, batch), 128}, s, a, l);
      launch_pdl(down_kernel<1>, shape, s, a, l);
      launch_pdl(up_kernel<1>, shape, s, a, l);
      launch_pdl(down_kernel<4>, shape, s, a, l);
    }
    launch_pdl(up_kernel<2>, shape, s, a, 6);
  }
};
}  // namespace
STITCH_STEP(pack, Pack)
STITCH_STEP(embeddings_to_pooler_dense, Bert)

// stitch for: embeddings, embeddings_LayerNorm_as_bfloat16,
// stitch for: encoder_layer_0_attention_self_query_key_value,
// stitch for: encoder_layer_0_attention_self_attention,
// stitch for: encoder_layer_0_attention_output_dense and 40 more in
// stitch for: minilm.py
// stitch author: claude
// stitch speedup: 1.7251
// stitch maths: 61de0d017e47d534b6f2a439
// stitch steps: 512da348c 4c066bf1d 09a92542c bc639c752 d55d05104 4234c05fb
// stitch steps: 66f0306a3 d409337b8 4234c00b2 09a925de7 bc639cb81 d55d05435
// stitch steps: 4234c0551 66f0303f0 d40933884 4234c0f83 09a925e76 bc639cf53
// stitch steps: d55d05251 4234c0b6f 66f030ca0 d40933978 4234c02e2 09a925e47
// stitch steps: bc639ce47 d55d05275 4234c06f4 66f03001c d40933930 4234c0d7f
// stitch steps: 09a925995 bc639cbee d55d05430 4234c0ab0 66f030c3e d409333a6
// stitch steps: 4234c0495 09a925200 bc639c2e2 d55d0591a 4234c060b 66f0301ab
// stitch steps: d409330dd 4234c0b49 13bc23077
