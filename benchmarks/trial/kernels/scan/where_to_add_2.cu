// Strategy: whole scan in registers, four states a thread, inputs staged in chunks of 16 steps
#include <stitch/common/math.cuh>
namespace {
using namespace stitch;
STITCH_DEVICE float ex2(float x) { float y; asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x)); return y; }
STITCH_DEVICE float shx(float v, int d) { return __shfl_xor_sync(0xffffffffu, v, d); }
// softplus(x) = max(x, 0) + log1p(e), e = exp(-|x|); log1p(e) = 2 atanh(e / (2 + e)), to float accuracy
STITCH_DEVICE float softplus(float x) {
  const float e = ex2(-1.4426950408889634f * fabsf(x));
  const float z = __fdividef(e, 2.0f + e), w = z * z;
  float p = 2.0f / 13 + 0.0165f;
  p = fmaf(p, w, 2.0f / 11 - 0.0004f); p = fmaf(p, w, 2.0f / 9); p = fmaf(p, w, 2.0f / 7); p = fmaf(p, w, 2.0f / 5);
  p = fmaf(p, w, 2.0f / 3); p = fmaf(p, w, 2.0f);
  return fmaf(p, z, fmaxf(x, 0.0f));
}
__global__ void __launch_bounds__(256) scan(const float* __restrict__ dt, const float* __restrict__ A, const float* __restrict__ u,
    const float* __restrict__ B, const float* __restrict__ C, const float* __restrict__ D, float* __restrict__ y) {
  __shared__ __align__(16) float sd[64][128], sb[64][16], sc[64][16];
  const int tid = threadIdx.x, lane = tid & 31, b = blockIdx.y, c0 = blockIdx.x * 64;
  // lanes 1 apart share B and C, lanes 2 apart share the channel
  const int s = (lane >> 1 & 1) | (lane >> 4 << 1), c = (tid >> 5) * 8 + (lane & 1) + (lane >> 2 & 3) * 2;
  const float4 a4 = *(const float4*)(A + (c0 + c) * 16 + s * 4);
  const float dd = D[c0 + c];
  pdl_launch_dependents_and_wait();
  const float4 b4 = ((const float4*)(B + b * 1024))[tid], c4 = ((const float4*)(C + b * 1024))[tid];
  float rd[16], ru[16];
  const int base = b * 65536 + s * 1024 + c0 + c;
#pragma unroll
  for (int i = 0; i < 16; ++i) rd[i] = dt[base + i * 4096], ru[i] = u[base + i * 4096];
  ((float4*)sb)[tid] = b4, ((float4*)sc)[tid] = c4;
  const float L = 1.4426950408889634f;
  const float a[4] = {a4.x * L, a4.y * L, a4.z * L, a4.w * L};
  float h[4] = {0, 0, 0, 0};
  // [group of 4 steps][channel][step] as (dt, dt * u)
  float2* mine = (float2*)sd + c * 4;
  auto stage = [&](int i) { const float d = softplus(rd[i]); mine[i * 256 + s] = make_float2(d, d * ru[i]); };
#pragma unroll
  for (int i = 0; i < 4; ++i) stage(i);
  __syncthreads();
#pragma unroll
  for (int k = 0; k < 4; ++k) {
    float4 dv[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) dv[i] = ((const float4*)(mine + (k * 4 + i / 2) * 256))[i & 1];
    float r[16];
#pragma unroll
    for (int j = 0; j < 16; ++j) {
      const float d = j & 1 ? dv[j / 2].z : dv[j / 2].x, du = j & 1 ? dv[j / 2].w : dv[j / 2].y;
      const float4 bb = *(const float4*)&sb[k * 16 + j][s * 4], cc = *(const float4*)&sc[k * 16 + j][s * 4];
      h[0] = fmaf(ex2(d * a[0]), h[0], du * bb.x); h[1] = fmaf(ex2(d * a[1]), h[1], du * bb.y);
      h[2] = fmaf(ex2(d * a[2]), h[2], du * bb.z); h[3] = fmaf(ex2(d * a[3]), h[3], du * bb.w);
      r[j] = fmaf(h[3], cc.w, fmaf(h[2], cc.z, fmaf(h[1], cc.y, h[0] * cc.x)));
    }
    if (k < 3) {
#pragma unroll
      for (int i = 0; i < 4; ++i) stage(k * 4 + 4 + i);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float* q = r + i * 4;
      const float p0 = (s & 1 ? q[1] : q[0]) + shx(s & 1 ? q[0] : q[1], 2), p1 = (s & 1 ? q[3] : q[2]) + shx(s & 1 ? q[2] : q[3], 2);
      const float t = (s & 2 ? p1 : p0) + shx(s & 2 ? p0 : p1, 16);
      y[base + (k * 4 + i) * 4096] = fmaf(ru[k * 4 + i], dd, t);
    }
    __syncwarp();
  }
}
struct Scan : Step {
  float* p[7];
  void prepare(const Binding& b) override { for (int i = 0; i < 7; ++i) p[i] = b.buffer<float>(i); }
  void launch(cudaStream_t s) const override { launch_pdl(scan, {dim3(16, 8), 256}, s, p[0], p[1], p[2], p[3], p[4], p[5], p[6]); }
};
}  // namespace
STITCH_STEP(where_to_add_2, Scan)

// stitch for: where, add, states, add_2 in scan.py
// stitch author: claude
// stitch speedup: 9.4103
// stitch maths: 95df348a46ffcc523f44f3ef
// stitch steps: ae7d04778 027eed574 d32632805 fd8cec27c
