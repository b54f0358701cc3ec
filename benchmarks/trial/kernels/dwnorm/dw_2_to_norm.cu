// Strategy: depthwise taps as tensor-core products over 8x8 patches, rows streamed through a ring, LayerNorm in the same block
#include <stitch/ptx/mma_sync.cuh>
namespace {
using namespace stitch;
STITCH_DEVICE float ex2(float x) { return exp2f(x); }
STITCH_DEVICE float lo16(uint32_t w) { return __uint_as_float(w << 16); }
STITCH_DEVICE float hi16(uint32_t w) { return __uint_as_float(w & 0xffff0000u); }
STITCH_DEVICE float shx(float v, int d) { return __shfl_xor_sync(0xffffffffu, v, d); }
STITCH_DEVICE uint32_t pk(float a, float b) { return pack_pair<bf16>(a, b); }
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
using D = DwMma<128, 56, 8, 2, 22, true>;
__global__ void __launch_bounds__(D::T, 1) mix(const bf16* x, const bf16* w, const bf16* cb, const bf16* g, const bf16* b, bf16* y) {
  extern __shared__ __align__(16) unsigned char raw[];
  D::run(raw, x, w, cb, g, b, y);
}
struct Mix : Step {
  bf16* p[6];
  int n;
  void prepare(const Binding& b) override {
    for (int i = 0; i < 6; ++i) p[i] = b.buffer<bf16>(i);
    n = b.sizes[0];
    allow_shared_bytes(mix, D::kBytes);
  }
  void launch(cudaStream_t s) const override { launch_pdl(mix, {dim3(n * D::kBlocks), D::T, D::kBytes}, s, p[0], p[1], p[2], p[3], p[4], p[5]); }
};
}  // namespace
STITCH_STEP(dw_2_to_norm, Mix)

// stitch for: dw_2, norm in dwnorm.py
// stitch author: claude
// stitch speedup: 3.1361
// stitch maths: 2b759473908cac4b4432636c
// stitch steps: f141b448c 19701a699
