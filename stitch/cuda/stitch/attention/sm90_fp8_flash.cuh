// Flash attention in FP8 on sm_90. The softmax's weights are rounded to E4M3 too.
//
// Three warpgroups of 64 queries each run their steps in turn, and so overlap one another. Each tile's
// product with V is promoted to float32, since the tensor cores keep only about 14 bits of a sum of FP8
// products.
#pragma once

#include <stitch/attention/fp8_problem.cuh>
#include <stitch/ptx/pipeline.cuh>
#include <stitch/ptx/wgmma.cuh>

namespace stitch::sm90 {

template <class Body>
struct Fp8FlashKernel {
  static constexpr int kConsumers = 3, kTileQueries = 64 * kConsumers, kTileKeys = 128, kStages = 4;
  static constexpr int kThreads = (kConsumers + 1) * kWarpgroup;
  // A row's largest weight is 2^kTopExponent when its base is set, and the base moves before it passes 448.
  static constexpr float kTopExponent = 6, kMostExponent = 8.75f;

  struct Storage {
    char q[kTileQueries * kTileRowBytes];
    char k[kStages][kTileKeys * kTileRowBytes], v[kStages][kFp8HeadDim * kTileRowBytes];
    Pipeline<kStages> pipeline;
    Mbarrier has_q;
  };
  struct Work {
    int batch, head, first_query, key_tiles;
  };
  // A thread's two rows: what is taken from their scores, the sums of their weights, and the last rescaling.
  struct Rows {
    float base[2] = {-INFINITY, -INFINITY}, sum[2] = {}, factor[2];
  };

  CUtensorMap q_map, k_map, v_map;
  Fp8Attention<typename Body::Output> problem;

  STITCH_DEVICE void run(Storage& shared) const {
    const int warp = warp_index(), heads = problem.batch * problem.heads;
    // The longest tiles start first.
    const int first_query = (ceil_div(problem.queries, kTileQueries) - 1 - blockIdx.x / heads) * kTileQueries;
    const Work work{int(blockIdx.x % heads / problem.heads), int(blockIdx.x % problem.heads), first_query,
                    key_tiles_before(first_query + kTileQueries)};
    if (threadIdx.x == 0) {
      shared.pipeline.init(1, 4 * kConsumers);
      shared.has_q.init(1);
    }
    fence_mbarrier_init_and_sync<false>();
    pdl_launch_dependents_and_wait();
    if (warp < 4 * kConsumers) {
      setmaxnreg_inc<160>();
      consume(shared, work, warp);
    } else {
      setmaxnreg_dec<32>();
      if (warp == 4 * kConsumers && elect_one()) produce(shared, work);
    }
  }

 private:
  STITCH_DEVICE int key_tiles_before(int end_query) const {
    return ceil_div(Body::kCausal ? min_of(problem.keys, end_query) : problem.keys, kTileKeys);
  }

  STITCH_DEVICE void produce(Storage& shared, const Work& work) const {
    const int kv_head = work.head / problem.group();
    shared.has_q.arrive_expect_tx(sizeof(shared.q));
    tma_load(shared.q, q_map, shared.has_q, 0, work.first_query, work.head, work.batch);
    PipelineState<kStages> state;
    for (int tile = 0; tile < work.key_tiles; ++tile, state.advance()) {
      Mbarrier& full = shared.pipeline.full[state.slot];
      shared.pipeline.producer_acquire(state);
      full.arrive_expect_tx(sizeof(shared.k[0]) + sizeof(shared.v[0]));
      tma_load(shared.k[state.slot], k_map, full, 0, tile * kTileKeys, kv_head, work.batch);
      tma_load(shared.v[state.slot], v_map, full, tile * kTileKeys, 0, kv_head, work.batch);
    }
  }

  // A causal warpgroup may stop a tile early. No load waits for that tile's stage, so it need not free it.
  STITCH_DEVICE void consume(Storage& shared, const Work& work, int warp) const {
    const int lane = threadIdx.x % 32, first_query = work.first_query + warp / 4 * 64;
    const int query = work.first_query + 16 * warp + lane / 4;
    const float* scales = problem.scales + 2 * (work.batch * problem.heads + work.head);
    const float to_exponent = scales[0] * (Body::kScale * 1.44269504f);
    const uint64_t q = smem_descriptor(shared.q + warp / 4 * 64 * kTileRowBytes);
    float output[kFp8HeadDim / 2] = {};
    Rows rows;
    PipelineState<kStages> state;
    shared.has_q.wait(0);
    for (int tile = 0, end = key_tiles_before(first_query + 64); tile < end; ++tile, state.advance()) {
      const uint64_t k = smem_descriptor(shared.k[state.slot]), v = smem_descriptor(shared.v[state.slot]);
      // The scores, and then in the same registers their product with V.
      float sums[64];
      uint32_t weights[16];
      shared.pipeline.consumer_wait(state);
      multiply(sums, [&](int i) { wgmma_ss<e4m3>(sums, q + 2 * i, k + 2 * i, i > 0); });
      const int first_key = tile * kTileKeys;
      const bool is_partial =
          first_key + kTileKeys > (Body::kCausal ? min_of(problem.keys, first_query + 1) : problem.keys);
      softmax(sums, rows, to_exponent, is_partial, query, first_key + lane % 4 * 2);
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        const float* from = sums + i / 2 * 8 + i % 2 * 2;
        weights[i] = e4m3::encode(from[0], from[1]) | uint32_t(e4m3::encode(from[4], from[5])) << 16;
      }
      fence_operands(weights);
      multiply(sums, [&](int i) { wgmma_rs<e4m3>(sums, weights + 4 * i, v + 2 * i, i > 0); });
      if (lane == 0) shared.pipeline.empty[state.slot].arrive();
#pragma unroll
      for (int i = 0; i < 64; ++i) output[i] = fmaf(output[i], rows.factor[i / 2 % 2], sums[i]);
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float pair = rows.sum[half] + shuffle_xor(rows.sum[half], 1);
      const float scale = scales[1] / (pair + shuffle_xor(pair, 2));
      if (query + 8 * half >= problem.queries) continue;
      auto* to = problem.output.row(work.batch, work.head, query + 8 * half) + lane % 4 * 2;
#pragma unroll
      for (int j = 0; j < kFp8HeadDim / 8; ++j)
        store<2>(to + 8 * j, per_element<2>([&](int i) { return output[4 * j + 2 * half + i] * scale; }));
    }
  }

  template <class Issue>
  STITCH_DEVICE static void multiply(float (&sums)[64], Issue issue) {
    fence_operands(sums);
    wgmma_fence();
#pragma unroll
    for (int i = 0; i < 4; ++i) issue(i);
    wgmma_commit();
    wgmma_wait<0>();
    fence_operands(sums);
  }

  // Turns a tile's scores into weights. `key` is that of the thread's first.
  STITCH_DEVICE void softmax(float (&scores)[64], Rows& rows, float to_exponent, bool is_partial, int query,
                             int key) const {
    const auto scale_first = [&] {
#pragma unroll
      for (float& score : scores) score = __fmul_rn(score, to_exponent);
      to_exponent = 1;
    };
    // The largest score must stay the largest, and a hidden one hidden.
    if (!(to_exponent > 1e-30f)) scale_first();
    if (is_partial) {
      const auto last = per_element<2>([&](int half) {
        return (Body::kCausal ? min_of(problem.keys - 1, query + 8 * half) : problem.keys - 1) - key;
      });
#pragma unroll
      for (int i = 0; i < 64; ++i) {
        if (i / 4 * 8 + i % 2 > last[i / 2 % 2]) scores[i] = -INFINITY;
      }
    }
    const auto peaks = per_element<2>([&](int half) {
      float peak = -INFINITY;
#pragma unroll
      for (int i = 2 * half; i < 64; i += 4) peak = fmaxf(peak, fmaxf(scores[i], scores[i + 1]));
      peak = fmaxf(peak, shuffle_xor(peak, 1));
      return __fmul_rn(fmaxf(peak, shuffle_xor(peak, 2)), to_exponent);
    });
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float base =
          peaks[half] - rows.base[half] > kMostExponent ? peaks[half] - kTopExponent : rows.base[half];
      rows.factor[half] = fast_exp2(rows.base[half] - base);
      rows.base[half] = base;
      rows.sum[half] *= rows.factor[half];
    }
    // A huge score's unrounded product would not cancel the rounded one in its base.
    if (fmaxf(fabsf(rows.base[0]), fabsf(rows.base[1])) > 0x1p18f) scale_first();
#pragma unroll
    for (int i = 0; i < 64; ++i) {
      scores[i] = fast_exp2(fmaf(scores[i], to_exponent, -rows.base[i / 2 % 2]));
      rows.sum[i / 2 % 2] += scores[i];
    }
  }
};

template <class Kernel>
__global__ void __launch_bounds__(Kernel::kThreads, 1)
    fp8_flash_kernel(const __grid_constant__ Kernel kernel) {
  kernel.run(shared_storage_in_register<typename Kernel::Storage>());
}

template <class Body>
class Fp8FlashAttention : public Step {
  using Kernel = Fp8FlashKernel<Body>;
  static constexpr size_t kSharedBytes = sizeof(typename Kernel::Storage);

 public:
  void prepare(const Binding& binding) override {
    const auto problem = Body::bind(binding).attention();
    blocks_ = problem.batch * problem.heads * ceil_div(problem.queries, Kernel::kTileQueries);
    if (blocks_ == 0) return;
    const auto map = [&](const Heads<const e4m3>& x, int width, int rows, int heads, int tile_rows) {
      return tensor_map(x.data, {width, rows, heads, problem.batch},
                        {x.position_stride, x.head_stride, x.batch_stride}, tile_rows);
    };
    kernel_ = {map(problem.q, kFp8HeadDim, problem.queries, problem.heads, Kernel::kTileQueries),
               map(problem.k, kFp8HeadDim, problem.keys, problem.kv_heads, Kernel::kTileKeys),
               map(problem.v, ceil_div(problem.keys, 16) * 16, kFp8HeadDim, problem.kv_heads, kFp8HeadDim),
               problem};
    allow_shared_bytes(fp8_flash_kernel<Kernel>, kSharedBytes);
  }

  void launch(cudaStream_t stream) const override {
    launch_pdl(fp8_flash_kernel<Kernel>, {blocks_, Kernel::kThreads, kSharedBytes}, stream, kernel_);
  }

 private:
  Kernel kernel_{};
  unsigned blocks_ = 0;
};

}  // namespace stitch::sm90
