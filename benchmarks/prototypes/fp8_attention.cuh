// Flash attention in FP8 (E4M3) on sm_90, for heads of width 128 and lengths that are multiples of 256.
//
// FP8 wgmma cannot transpose, so V comes as [head, width, key]. Within each 16 keys it is ordered 0, 1, 8, 9,
// 2, 3, 10, 11 and so on, which makes a thread's scores its own A fragment. The QKV GEMM's epilogue can write
// that order.
#pragma once

#include "fp8_gemm.cuh"

#include <stitch/common/math.cuh>

namespace stitch::sm90 {

STITCH_DEVICE void wgmma_e4m3(float (&acc)[64], const uint32_t* a, uint64_t b) {
  constexpr bool accumulate = true;
  STITCH_WGMMA(128, 64, "k32.f32.e4m3.e4m3", 64, "{%65,%66,%67,%68}, %69, keep, 1, 1", "r"(a[0]), "r"(a[1]),
               "r"(a[2]), "r"(a[3]), "l"(b));
}

STITCH_DEVICE uint32_t pack_e4m3(float a, float b, float c, float d) {
  uint32_t word;
  asm("{\n.reg .b16 low, high;\n"
      "cvt.rn.satfinite.e4m3x2.f32 low, %2, %1;\n"
      "cvt.rn.satfinite.e4m3x2.f32 high, %4, %3;\n"
      "mov.b32 %0, {low, high};\n}"
      : "=r"(word)
      : "f"(a), "f"(b), "f"(c), "f"(d));
  return word;
}

// With `kOverlap`, a warpgroup's softmax runs beside its own product with V, and the warpgroups take turns.
template <int kConsumers, int kTileKeys, bool kOverlap, bool kCausal>
struct Fp8Attention {
  static constexpr int kTileQueries = 64 * kConsumers, kThreads = (kConsumers + 1) * kWarpgroup;
  static constexpr int kStages = kTileKeys == 128 ? 4 : 3;
  // Weights are scaled by 2^kWeightExponent, to use E4M3's range. A row's base is moved only when its
  // maximum has grown by more than 2^kSlack, which spares most rescalings of the output.
  static constexpr float kWeightExponent = 6, kSlack = 2.75f;

  struct Storage {
    char q[kTileQueries * kTileRowBytes], k[kStages][kTileKeys * kTileRowBytes];
    char v[kStages][kTileKeys / 128][128 * kTileRowBytes];
    Pipeline<kStages> k_pipeline, v_pipeline;
    Mbarrier has_q;
  };

  CUtensorMap q_map, k_map, v_map;
  bf16* out;
  int heads, group, length;
  float to_exponent, v_scale;  // the first is log2(e) times the scales of the softmax, Q and K

  // The longest tiles start first.
  STITCH_DEVICE int head() const { return blockIdx.x % heads; }
  STITCH_DEVICE int first_query() const {
    return (ceil_div(length, kTileQueries) - 1 - blockIdx.x / heads) * kTileQueries;
  }
  STITCH_DEVICE int key_tiles() const {
    return ceil_div(kCausal ? min_of(length, first_query() + kTileQueries) : length, kTileKeys);
  }

  STITCH_DEVICE void produce(Storage& shared) const {
    shared.has_q.arrive_expect_tx(sizeof(shared.q));
    tma_load(shared.q, q_map, shared.has_q, 0, head() * length + first_query(), false);
    PipelineState<kStages> at;
    for (int tile = 0; tile < key_tiles(); ++tile, at.advance()) {
      Mbarrier &k_full = shared.k_pipeline.full[at.slot], &v_full = shared.v_pipeline.full[at.slot];
      shared.k_pipeline.producer_acquire(at);
      k_full.arrive_expect_tx(sizeof(shared.k[0]));
      tma_load(shared.k[at.slot], k_map, k_full, 0, head() / group * length + tile * kTileKeys, false);
      shared.v_pipeline.producer_acquire(at);
      v_full.arrive_expect_tx(sizeof(shared.v[0]));
      for (int k_block = 0; k_block < kTileKeys / 128; ++k_block)
        tma_load(shared.v[at.slot][k_block], v_map, v_full, tile * kTileKeys / 2 + 64 * k_block,
                 head() / group * 128, false);
    }
  }

  STITCH_DEVICE void consume(Storage& shared, int warp) const {
    const int lane = threadIdx.x % 32, consumer = warp / 4, row = first_query() + 16 * warp + lane / 4;
    float scores[kTileKeys / 2], mixed[64] = {}, base[2] = {-INFINITY, -INFINITY}, row_sum[2] = {}, factor[2];
    uint32_t weights[kTileKeys / 8];
    bool has_moved;
    PipelineState<kStages> k_at, v_at;
    const auto release = [&](Pipeline<kStages>& pipeline, PipelineState<kStages>& at) {
      if (lane == 0) pipeline.empty[at.slot].arrive();
      at.advance();
    };
    const auto start_scores = [&] {
      const uint64_t q = smem_descriptor(shared.q + consumer * 64 * kTileRowBytes),
                     k = smem_descriptor(shared.k[k_at.slot]);
      fence_operands(scores);
      wgmma_fence();
#pragma unroll
      for (int i = 0; i < 4; ++i) wgmma_e4m3(scores, q + 2 * i, k + 2 * i, i > 0);
      wgmma_commit();
    };
    const auto start_mixing = [&] {
      const uint64_t v = smem_descriptor(shared.v[v_at.slot]);
      fence_operands(mixed);
      fence_operands(weights);
      wgmma_fence();
#pragma unroll
      for (int i = 0; i < kTileKeys / 32; ++i)
        wgmma_e4m3(mixed, weights + 4 * i, v + i / 4 * 1024 + i % 4 * 2);
      wgmma_commit();
    };
    const auto end_mixing = [&] {
      wgmma_wait<0>();
      fence_operands(mixed);
      fence_operands(weights);
      release(shared.v_pipeline, v_at);
    };
    const auto softmax = [&](int tile) {
      fence_operands(scores);
      release(shared.k_pipeline, k_at);
      if (kCausal && (tile + 1) * kTileKeys > first_query() + 64 * consumer) {
#pragma unroll
        for (int i = 0; i < kTileKeys / 2; ++i) {
          if (i / 4 * 8 + i % 2 - i / 2 % 2 * 8 > row - tile * kTileKeys - lane % 4 * 2)
            scores[i] = -INFINITY;
        }
      }
      has_moved = false;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        float peak = -INFINITY;
#pragma unroll
        for (int i = 2 * half; i < kTileKeys / 2; i += 4) peak = fmaxf(peak, fmaxf(scores[i], scores[i + 1]));
        peak = fmaxf(peak, shuffle_xor(peak, 1));
        peak = fmaxf(peak, shuffle_xor(peak, 2)) * to_exponent;
        const bool moves = peak > base[half] + kSlack;
        factor[half] = moves ? fast_exp2(base[half] - peak) : 1;
        base[half] = moves ? peak : base[half];
        has_moved |= moves;
        row_sum[half] *= factor[half];
      }
#pragma unroll
      for (int i = 0; i < kTileKeys / 2; ++i) {
        scores[i] = fast_exp2(fmaf(scores[i], to_exponent, kWeightExponent - base[i / 2 % 2]));
        row_sum[i / 2 % 2] += scores[i];
      }
    };
    const auto hand_over = [&] {
#pragma unroll
      for (int i = 0; i < kTileKeys / 8; ++i) {
        const float* from = scores + i / 2 * 8 + i % 2 * 2;
        weights[i] = pack_e4m3(from[0], from[1], from[4], from[5]);
      }
      if (!__any_sync(0xffffffffu, has_moved)) return;
#pragma unroll
      for (int i = 0; i < 64; ++i) mixed[i] *= factor[i / 2 % 2];
    };
    const auto score_alone = [&](int tile) {
      shared.k_pipeline.consumer_wait(k_at);
      start_scores();
      wgmma_wait<0>();
      softmax(tile);
      hand_over();
      shared.v_pipeline.consumer_wait(v_at);
    };
    const auto pass_turn = [&] {
      asm volatile("bar.arrive %0, 256;" ::"r"(1 + (consumer + 1) % kConsumers) : "memory");
    };

    if (kOverlap && consumer == kConsumers - 1) pass_turn();
    shared.has_q.wait(0);
    score_alone(0);
    for (int tile = 1, end = key_tiles(); tile < end; ++tile) {
      if constexpr (kOverlap) {
        shared.k_pipeline.consumer_wait(k_at);
        asm volatile("bar.sync %0, 256;" ::"r"(1 + consumer) : "memory");
        start_scores();
        start_mixing();
        pass_turn();
        wgmma_wait<1>();
        softmax(tile);
        // This wait's branch also keeps the assembler from moving the end of the mixing ahead of the softmax.
        fence_operands(scores);
        auto next = v_at;
        next.advance();
        shared.v_pipeline.consumer_wait(next);
        end_mixing();
        hand_over();
      } else {
        start_mixing();
        end_mixing();
        score_alone(tile);
      }
    }
    start_mixing();
    end_mixing();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      row_sum[half] += shuffle_xor(row_sum[half], 1);
      const float scale = v_scale / (row_sum[half] + shuffle_xor(row_sum[half], 2));
      auto* to =
          reinterpret_cast<uint32_t*>(out + (int64_t(head()) * length + row + 8 * half) * 128) + lane % 4;
#pragma unroll
      for (int j = 0; j < 16; ++j) {
        if (row + 8 * half < length)
          to[4 * j] = pack_pair<bf16>(mixed[4 * j + 2 * half] * scale, mixed[4 * j + 2 * half + 1] * scale);
      }
    }
  }
};

template <class Kernel>
__global__ void __launch_bounds__(Kernel::kThreads, 1)
    fp8_attention_kernel(const __grid_constant__ Kernel kernel) {
  constexpr int kWarps = Kernel::kTileQueries / 16;
  auto& shared = shared_storage_in_register<typename Kernel::Storage>();
  const int warp = warp_index();
  if (threadIdx.x == 0) {
    shared.k_pipeline.init(1, kWarps);
    shared.v_pipeline.init(1, kWarps);
    shared.has_q.init(1);
  }
  fence_mbarrier_init_and_sync<false>();
  pdl_launch_dependents_and_wait();
  if (warp < kWarps) {
    setmaxnreg_inc<kWarps == 8 ? 232 : 160>();
    kernel.consume(shared, warp);
  } else {
    setmaxnreg_dec<kWarps == 8 ? 40 : 32>();
    if (warp == kWarps && elect_one()) kernel.produce(shared);
  }
}

// `q` and `out` are [heads, length, 128], and `k` is [heads / group, length, 128].
template <class Kernel>
void launch_fp8_attention(const void* q, const void* k, const void* v, bf16* out, int heads, int group,
                          int length, float score_scale, float v_scale, cudaStream_t stream) {
  // As pairs of bytes.
  const auto map = [](const void* data, int64_t bytes, int64_t rows, int tile_rows) {
    return tensor_map(static_cast<const bf16*>(data), {bytes / 2, rows}, {bytes / 2}, tile_rows);
  };
  const Kernel kernel{map(q, 128, heads * length, Kernel::kTileQueries),
                      map(k, 128, heads / group * length, sizeof(Kernel::Storage::k[0]) / kTileRowBytes),
                      map(v, length, heads / group * 128, 128),
                      out,
                      heads,
                      group,
                      length,
                      score_scale * 1.44269504f,
                      v_scale};
  constexpr size_t kBytes = sizeof(typename Kernel::Storage);
  allow_shared_bytes(fp8_attention_kernel<Kernel>, kBytes);
  launch_pdl(fp8_attention_kernel<Kernel>,
             {unsigned(heads * ceil_div(length, Kernel::kTileQueries)), Kernel::kThreads, kBytes}, stream,
             kernel);
}

}  // namespace stitch::sm90
