// Strategy: flash attention; four warps make scores on the float64 tensor cores while four do P V with float32 FMAs
#include <stitch/ptx/mma_sync.cuh>
namespace {
using namespace stitch;
STITCH_DEVICE float ex2(float x) { float y; asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x)); return y; }
STITCH_DEVICE float shx(float v, int d) { return __shfl_xor_sync(0xffffffffu, v, d); }
STITCH_DEVICE void dmma(double* c, const double* a, const double* b) {
  asm("mma.sync.aligned.m16n8k16.row.col.f64.f64.f64.f64 {%0,%1,%2,%3}, {%4,%5,%6,%7,%8,%9,%10,%11}, {%12,%13,%14,%15}, {%0,%1,%2,%3};"
      : "+d"(c[0]), "+d"(c[1]), "+d"(c[2]), "+d"(c[3])
      : "d"(a[0]), "d"(a[1]), "d"(a[2]), "d"(a[3]), "d"(a[4]), "d"(a[5]), "d"(a[6]), "d"(a[7]), "d"(b[0]), "d"(b[1]), "d"(b[2]), "d"(b[3]));
}
STITCH_DEVICE void meet() {
  asm volatile("bar.sync 0;" ::: "memory");
}
struct Shared {
  float k[4][32][80], v[4][32][64], q[128][80], p[2][4][32][36], alpha[2][4][32], inv[2][4][32];
};
// The query tiles of a head, longest first, are dealt to its two blocks in snake order.
STITCH_DEVICE int tile_of(int i, int tiles) { return tiles - 1 - (2 * i + ((i ^ blockIdx.x) & 1)); }
STITCH_DEVICE int steps_of(int tile, int n) { return min(4 * tile + 4, (n + 31) / 32); }

template <int M0, bool kMask>
STITCH_DEVICE void scores(const double (&q)[2][4][8], float (&m)[4], float (&l)[4], const float* ks, float* ps, float* as, int diff) {
  float s[4][2][4];  // key group, key, row
#pragma unroll
  for (int j = 0; j < 4; ++j) {
    double c[2][4] = {};
#pragma unroll
    for (int kk = 0; kk < 4; ++kk) {
      const float4 f = *(const float4*)(ks + j * 640 + kk * 16);
      const double b[4] = {f.x, f.y, f.z, f.w};
#pragma unroll
      for (int mt = M0; mt < 2; ++mt) dmma(c[mt], q[mt][kk], b);
    }
#pragma unroll
    for (int r = 2 * M0; r < 4; ++r)
#pragma unroll
      for (int e = 0; e < 2; ++e) {
        s[j][e][r] = float(c[r / 2][r % 2 * 2 + e]);
        if (kMask && 8 * j + e - (r / 2 * 64 + r % 2 * 8) > diff) s[j][e][r] = -INFINITY;
      }
  }
  float top[4], al[4] = {1, 1, 1, 1};
  bool grow = false;
#pragma unroll
  for (int r = 2 * M0; r < 4; ++r) {
    top[r] = fmaxf(s[0][0][r], s[0][1][r]);
#pragma unroll
    for (int j = 1; j < 4; ++j) top[r] = fmaxf(fmaxf(top[r], s[j][0][r]), s[j][1][r]);
    grow |= top[r] > m[r] + 6.0f;
  }
  // The running maximum is renewed only when a score passes it by a factor of 64.
  if (__any_sync(0xffffffffu, grow)) {
#pragma unroll
    for (int r = 2 * M0; r < 4; ++r) {
      float x = fmaxf(top[r], shx(top[r], 1));
      x = fmaxf(fmaxf(x, shx(x, 2)), m[r]);
      al[r] = ex2(m[r] - x), m[r] = x, l[r] *= al[r];
    }
  }
  if ((threadIdx.x & 3) == 0) *(float4*)as = make_float4(al[0], al[1], al[2], al[3]);
#pragma unroll
  for (int j = 0; j < 4; ++j)
#pragma unroll
    for (int e = 0; e < 2; ++e) {
      float p[4] = {0, 0, 0, 0};
#pragma unroll
      for (int r = 2 * M0; r < 4; ++r) p[r] = ex2(s[j][e][r] - m[r]), l[r] += p[r];
      *(float4*)(ps + (8 * j + e) * 36) = make_float4(p[0], p[1], p[2], p[3]);
    }
}
template <int M0>
STITCH_DEVICE void weigh(float (&o)[8][8], const float* ps, const float* vs) {
#pragma unroll 8
  for (int j = 0; j < 32; ++j) {
    const float4 p0 = *(const float4*)(ps + j * 36), p1 = *(const float4*)(ps + j * 36 + 4);
    const float4 v0 = *(const float4*)(vs + j * 64), v1 = *(const float4*)(vs + j * 64 + 32);
    const float p[8] = {p0.x, p0.y, p0.z, p0.w, p1.x, p1.y, p1.z, p1.w}, v[8] = {v0.x, v0.y, v0.z, v0.w, v1.x, v1.y, v1.z, v1.w};
#pragma unroll
    for (int r = 0; r < 8; ++r)
      if (r % 4 >= 2 * M0) {
#pragma unroll
        for (int c = 0; c < 8; ++c) { const int d = r & 1 ? 7 - c : c; o[r][d] = fmaf(p[r], v[d], o[r][d]); }
      }
  }
}
__global__ void __launch_bounds__(256, 1) attend(const float* __restrict__ Q, const float* __restrict__ K, const float* __restrict__ V, float* __restrict__ O, int n) {
  extern __shared__ __align__(16) unsigned char raw[];
  Shared& sh = *reinterpret_cast<Shared*>(raw);
  const int tid = threadIdx.x, lane = tid & 31, w = tid >> 5 & 3, tiles = (n + 127) / 128;
  const size_t head = size_t(blockIdx.y) * n * 64;
  pdl_launch_dependents_and_wait();
  if (tile_of(0, tiles) < 0) return;
  if (tid < 128) {
    const int g = lane >> 2, t = lane & 3;
    Q += head, K += head, V += head;
    int fi = 0, fj = 0, fs = 0, fend = steps_of(tile_of(0, tiles), n);
    auto fetch = [&] {
      if (fend > 0) {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const int r = i * 8 + (tid >> 4), c = (tid & 15) * 4, at = min(fj * 32 + r, n - 1) * 64 + c;
          cp_async(&sh.k[fs & 3][r][c], K + at, true);
          cp_async(&sh.v[fs & 3][r][c], V + at, true);
        }
        ++fs;
        if (++fj == fend) fj = 0, fend = steps_of(tile_of(++fi, tiles), n);
      }
      cp_async_commit();
    };
    auto fetch_q = [&](int tile) {  // each thread fetches just what it reads
      if (tile < 0) return;
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        const int r = (i >> 3) * 64 + w * 16 + (i >> 2 & 1) * 8 + g, c = (i & 3) * 16 + t * 4;
        cp_async(&sh.q[r][c], Q + min(tile * 128 + r, n - 1) * 64 + c, true);
      }
    };
    fetch_q(tile_of(0, tiles));
    fetch(), fetch();
    cp_async_wait<1>();
    meet();
    int step = 0;
    for (int it = 0, tile; (tile = tile_of(it, tiles)) >= 0; ++it) {
      double q[2][4][8];
      if (it) cp_async_wait<0>();
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        const float4 f = *(const float4*)&sh.q[(i >> 3) * 64 + w * 16 + (i >> 2 & 1) * 8 + g][(i & 3) * 16 + t * 4];
        double* d = q[i >> 3][i & 3] + (i >> 2 & 1);
        const double c = 0.125 * 1.4426950408889634;
        d[0] = f.x * c, d[2] = f.y * c, d[4] = f.z * c, d[6] = f.w * c;
      }
      fetch_q(tile_of(it + 1, tiles));
      float m[4] = {-3e38f, -3e38f, -3e38f, -3e38f}, l[4] = {0, 0, 0, 0};
      const int steps = steps_of(tile, n);
      for (int j = 0; j < steps; ++j, ++step) {
        fetch();
        const float* ks = &sh.k[step & 3][g][t * 4];
        float *ps = &sh.p[step & 1][w][2 * t][4 * g], *as = &sh.alpha[step & 1][w][4 * g];
        const int d = j - 4 * tile, diff = w * 16 + g - 32 * d - 2 * t;
        if (d < 0) scores<0, false>(q, m, l, ks, ps, as, diff);
        else if (d < 2) scores<0, true>(q, m, l, ks, ps, as, diff);
        else scores<1, true>(q, m, l, ks, ps, as, diff);
        if (j == steps - 1) {
#pragma unroll
          for (int r = 0; r < 4; ++r) l[r] += shx(l[r], 1), l[r] += shx(l[r], 2);
          sh.inv[step & 1][w][lane] = 1.0f / (t == 0 ? l[0] : t == 1 ? l[1] : t == 2 ? l[2] : l[3]);
        }
        cp_async_wait<1>();
        meet();
      }
    }
  } else {
    const int ra = (lane >> 1 & 1) | (lane >> 4 << 1), cb = (lane & 1) | (lane >> 2 & 3) << 1;
    meet();
    int step = 0;
    for (int it = 0, tile; (tile = tile_of(it, tiles)) >= 0; ++it) {
      float o[8][8] = {};
      const int steps = steps_of(tile, n);
      for (int j = 0; j < steps; ++j, ++step) {
        meet();
        const Vec<float, 8> al = load<8>(&sh.alpha[step & 1][w][8 * ra]);
        bool any = false;
#pragma unroll
        for (int r = 0; r < 8; ++r) any |= al[r] != 1.0f;
        if (__any_sync(0xffffffffu, any)) {
#pragma unroll
          for (int r = 0; r < 64; ++r) o[r / 8][r % 8] *= al[r / 8];
        }
        const float *ps = &sh.p[step & 1][w][0][8 * ra], *vs = &sh.v[step & 3][0][4 * cb];
        if (j - 4 * tile < 2) weigh<0>(o, ps, vs);
        else weigh<1>(o, ps, vs);
      }
      const Vec<float, 8> inv = load<8>(&sh.inv[(step - 1) & 1][w][8 * ra]);
#pragma unroll
      for (int r = 0; r < 8; ++r) {
        const int row = tile * 128 + (r >> 1 & 1) * 64 + w * 16 + (r & 1) * 8 + 2 * ra + (r >> 2);
        if (row < n) {
#pragma unroll
          for (int c = 0; c < 8; c += 4)
            *(float4*)(O + head + row * 64 + c * 8 + 4 * cb) = make_float4(o[r][c] * inv[r], o[r][c + 1] * inv[r], o[r][c + 2] * inv[r], o[r][c + 3] * inv[r]);
        }
      }
    }
  }
}
struct Attend : Step {
  float* p[4];
  int n;
  void prepare(const Binding& b) override {
    for (int i = 0; i < 4; ++i) p[i] = b.buffer<float>(i);
    n = b.sizes[0];
    allow_shared_bytes(attend, sizeof(Shared));
  }
  void launch(cudaStream_t s) const override { launch_pdl(attend, {dim3(2, 64), 256, sizeof(Shared)}, s, p[0], p[1], p[2], p[3], n); }
};
}  // namespace
STITCH_STEP(attention_to_3, Attend)

// stitch for: attention, attention_2, attention_3 in attn32.py
// stitch author: claude
// stitch speedup: 3.8155
// stitch maths: 4b10d233f83eabaedea0fbfe
// stitch steps: bd12a448c d03c12038 8a68a262b
