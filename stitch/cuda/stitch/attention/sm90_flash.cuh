// Fused attention with the copy engine and wgmma, for many queries, in 16 bits or TF32.
//
// Blocks stay on their SMs and work through tiles of queries. A consumer warpgroup takes 64 of them. It
// computes one tile's softmax while the tensor cores multiply the tile before by its values, and the
// consumers take turns, so that one's softmax also hides behind another's matmuls.
//
// In TF32 the tensor cores want the keys of a tile of values side by side, so three spare warps turn it.
#pragma once

#include <stitch/attention/online_softmax.cuh>
#include <stitch/attention/sm90_mask_map.cuh>
#include <stitch/ptx/wgmma.cuh>

namespace stitch::sm90 {

template <class Body, int kTileQueries, int kTileKeys, bool kMapsMask>
struct Sm90FlashKernel {
  using T = typename Body::Element;
  using Softmax = OnlineSoftmax<Body>;
  using Map = MaskMap<Body, kTileQueries, kTileKeys>;
  static constexpr int kConsumers = kTileQueries / 64, kThreads = (kConsumers + 1) * kWarpgroup;
  static constexpr int kSlab = kTileRowElements<T>, kSlabs = ceil_div(Body::kWidth, kSlab);
  static constexpr int kWidth = kSlabs * kSlab, kDepth = kSlab / 4, kParts = ceil_div(Body::kWidth, kDepth);
  static constexpr bool kTransposesV = !kIsHalf<T>;
  // Queries in registers spare shared memory's bandwidth, and let the next ones arrive early.
  static constexpr bool kHoldsQueries = kTransposesV || (kSlabs == 1 && kConsumers < 3);
  static constexpr int kStages = 2, kValueStages = kTransposesV && kSlabs == 4 ? 1 : 2, kTransposingWarps = 3;

  template <int kRows>
  using Tile = T[kSlabs][kRows][kSlab];
  using Transposed = float[kTileKeys / 32][kWidth][32];
  using Outgoing = T[16][64 + 8];
  struct Storage {
    Tile<kTileQueries> q;
    Tile<kTileKeys> k[kStages], v[kValueStages];
    std::conditional_t<kTransposesV, Transposed[kStages], Outgoing[4 * kConsumers]> staged;
    Pipeline<1> q_pipeline;
    Pipeline<kStages> k_pipeline, transposed_pipeline;
    Pipeline<kValueStages> v_pipeline;
  };
  struct Work {
    int batch, head, first_query, first_tile, last_tile, map_row;
  };

  CUtensorMap q_map, k_map, v_map;
  Body body;
  Attention<T> problem;
  Map mask_map;
  int heads_together;  // how many heads' keys and values fit in L2 at once

  STITCH_INLINE int query_tiles() const { return ceil_div(problem.queries, kTileQueries); }
  STITCH_INLINE int tile_count() const { return query_tiles() * problem.heads * problem.batch; }

  // Tiles are dealt out back and forth, the longest first, which evens out the work under a causal mask.
  STITCH_DEVICE int tile_in_round(int round) const {
    return round * gridDim.x + (round % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x);
  }

  // The whole warp calls it.
  STITCH_DEVICE Work work_of(int tile) const {
    const int first_head = tile / (heads_together * query_tiles()) * heads_together;
    const int count = min_of(heads_together, problem.heads * problem.batch - first_head);
    const int inside = tile - first_head * query_tiles(), head = first_head + inside % count;
    const int query_tile = query_tiles() - 1 - inside / count, first_query = query_tile * kTileQueries;
    const int keys = Body::kCausal ? min_of(problem.keys, first_query + kTileQueries) : problem.keys;
    Work work{head / problem.heads, head % problem.heads, first_query, 0, (keys - 1) / kTileKeys, 0};
    if constexpr (kMapsMask) {
      work.map_row = mask_map.row_of(work.batch, work.head, query_tile);
      const auto span = mask_map.visible_span(work.map_row);
      work.first_tile = span.first;
      work.last_tile = span.last;
    }
    return work;
  }

  STITCH_DEVICE void produce(Storage& shared) const {
    PipelineState<1> q_at;
    PipelineState<kStages> k_at;
    PipelineState<kValueStages> v_at;
    for (int round = 0, tile; (tile = tile_in_round(round)) < tile_count(); ++round) {
      const Work work = work_of(tile);
      const int kv_head = work.head / problem.group();
      // From last to first, as the consumers want them. Keys run one tile ahead of values that go straight
      // there.
      constexpr int kLead = !kTransposesV;
      if (kHoldsQueries && threadIdx.x % 32 == 0)
        fill(&shared.q, shared.q_pipeline, q_at, q_map, work.first_query, work.head, work.batch);
      for (int index = work.last_tile; threadIdx.x % 32 == 0 && index + kLead >= work.first_tile; --index) {
        if (index >= work.first_tile)
          fill(shared.k, shared.k_pipeline, k_at, k_map, index * kTileKeys, kv_head, work.batch);
        if (index + kLead <= work.last_tile)
          fill(shared.v, shared.v_pipeline, v_at, v_map, (index + kLead) * kTileKeys, kv_head, work.batch);
        else if (!kHoldsQueries)
          fill(&shared.q, shared.q_pipeline, q_at, q_map, work.first_query, work.head, work.batch);
      }
      __syncwarp();
    }
  }

  STITCH_DEVICE void transpose_values(Storage& shared, int warp) const {
    PipelineState<kValueStages> from;
    PipelineState<kStages> to;
    for (int round = 0, tile; (tile = tile_in_round(round)) < tile_count(); ++round) {
      const Work work = work_of(tile);
      for (int index = work.first_tile; index <= work.last_tile; ++index, from.advance(), to.advance()) {
        shared.v_pipeline.consumer_wait(from);
        shared.transposed_pipeline.producer_acquire(to);
#pragma unroll 1
        for (int piece = warp; piece < kSlabs * kTileKeys / 16; piece += kTransposingWarps)
          transpose_piece(shared.v[from.slot], shared.staged[to.slot], piece);
        asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
        arrive_as_warp(shared.transposed_pipeline.full[to.slot]);
        if (threadIdx.x % 32 == 0) shared.v_pipeline.empty[from.slot].arrive();
      }
    }
  }

  STITCH_DEVICE void consume(Storage& shared, int warp) const {
    const int consumer = warp / 4;
    auto& v_pipeline = pipeline_of_values(shared);
    PipelineState<1> q_at;
    PipelineState<kStages> k_at, v_at;
    if (consumer == kConsumers - 1) pass_turn(consumer);
    for (int round = 0, tile; (tile = tile_in_round(round)) < tile_count(); ++round, q_at.advance()) {
      const Work work = work_of(tile);
      const int row = work.first_query + 16 * warp + threadIdx.x % 32 / 4;
      const int heads[2] = {work.head, work.head};
      const int queries[2] = {min_of(row, problem.queries - 1), min_of(row + 8, problem.queries - 1)};
      Softmax softmax;
      typename Map::Bits visible;
      float scores[kTileKeys / 2], mixed[kWidth / 2] = {}, factor[2];
      uint32_t held[kParts][4], weights[4 * kTileKeys / kDepth];

      const auto start_scores = [&](int index) {
        const uint64_t q = tile_descriptor(shared.q[0][64 * consumer]),
                       k = tile_descriptor(shared.k[k_at.slot]);
        if constexpr (kMapsMask) visible = mask_map.own_bits(work.map_row + index);
        fence_operands(scores);
        wgmma_fence();
#pragma unroll
        for (int part = 0; part < kParts; ++part) {
          if constexpr (kHoldsQueries)
            wgmma_held<T>(scores, held[part], k + offset_of<kTileKeys>(part), part > 0);
          else
            wgmma<T>(scores, q + offset_of<kTileQueries>(part), k + offset_of<kTileKeys>(part), part > 0);
        }
        wgmma_commit();
      };
      const auto start_mixing = [&] {
        fence_operands(mixed);
        fence_operands(weights);
        wgmma_fence();
#pragma unroll
        for (int part = 0; part < kTileKeys / kDepth; ++part) {
          if constexpr (kTransposesV) {
            const uint64_t v = tile_descriptor(shared.staged[v_at.slot]);
            wgmma_held<T>(mixed, weights + 4 * part, v + offset_of<kWidth>(part), true);
          } else {
            const uint64_t v = tile_descriptor(shared.v[v_at.slot], kTileKeys * kTileRowBytes);
            wgmma_from_registers<T>(mixed, weights + 4 * part, v + part * 128, true);
          }
        }
        wgmma_commit();
      };
      const auto absorb_scores = [&](int index) {
        fence_operands(scores);
        release(shared.k_pipeline, k_at);
        if (!kHoldsQueries && index == work.first_tile && threadIdx.x % 32 == 0)
          shared.q_pipeline.empty[0].arrive();
        Softmax::shape(scores);
        if constexpr (kMapsMask) {
          Map::hide(scores, visible);
        } else {
          const int end_key = (index + 1) * kTileKeys;
          const bool at_edge =
              end_key > problem.keys || (Body::kCausal && end_key > work.first_query + 64 * consumer);
          Softmax::apply_masks(body, scores, at_edge, work.batch, heads, queries, index * kTileKeys,
                               problem.keys);
        }
        softmax.absorb(scores, factor);
      };
      const auto end_mixing = [&] {
        wgmma_wait<0>();
        fence_operands(mixed);
        fence_operands(weights);
        release(v_pipeline, v_at);
      };

      shared.q_pipeline.consumer_wait(q_at);
      if constexpr (kHoldsQueries) take_queries(held, shared, warp);
      shared.k_pipeline.consumer_wait(k_at);
      start_scores(work.last_tile);
      wgmma_wait<0>();
      absorb_scores(work.last_tile);
      as_operand(weights, scores);
      v_pipeline.consumer_wait(v_at);
      for (int index = work.last_tile - 1; index >= work.first_tile; --index) {
        shared.k_pipeline.consumer_wait(k_at);
        await_turn(consumer);
        start_scores(index);
        start_mixing();
        pass_turn(consumer);
        wgmma_wait<1>();
        absorb_scores(index);
        // This wait's branch also keeps the assembler from moving the end of the mixing ahead of the softmax.
        fence_operands(scores);
        auto next_values = v_at;
        next_values.advance();
        v_pipeline.consumer_wait(next_values);
        end_mixing();
        as_operand(weights, scores);
        scale_rows(mixed, factor);
      }
      start_mixing();
      softmax.finish();
      end_mixing();
      scale_rows(mixed, {normaliser<Body>(softmax.sum[0]), normaliser<Body>(softmax.sum[1])});
      if constexpr (kTransposesV)
        write_floats(mixed, work, row);
      else
        write_halves(shared.staged[warp], mixed, work, work.first_query + 16 * warp);
    }
  }

 private:
  STITCH_DEVICE static Pipeline<kStages>& pipeline_of_values(Storage& shared) {
    if constexpr (kTransposesV)
      return shared.transposed_pipeline;
    else
      return shared.v_pipeline;
  }

  // What a descriptor of a tile of `kRows` moves by to reach its `part`-th 32 bytes of depth.
  template <int kRows>
  STITCH_DEVICE static int offset_of(int part) {
    return part / 4 * kRows * 8 + part % 4 * 2;
  }

  template <int kRows, int kSlots>
  STITCH_DEVICE static void fill(Tile<kRows>* tiles, Pipeline<kSlots>& pipeline, PipelineState<kSlots>& at,
                                 const CUtensorMap& map, int position, int head, int batch) {
    pipeline.producer_acquire(at);
    pipeline.full[at.slot].arrive_expect_tx(sizeof(Tile<kRows>));
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      tma_load(tiles[at.slot][slab], map, pipeline.full[at.slot], kSlab * slab, position, head, batch);
    }
    at.advance();
  }

  STITCH_DEVICE static void release(Pipeline<kStages>& pipeline, PipelineState<kStages>& at) {
    if (threadIdx.x % 32 == 0) pipeline.empty[at.slot].arrive();
    at.advance();
  }

  STITCH_DEVICE static void await_turn(int consumer) {
    if constexpr (kConsumers > 1) asm volatile("bar.sync %0, 256;" ::"r"(1 + consumer) : "memory");
  }

  STITCH_DEVICE static void pass_turn(int consumer) {
    if constexpr (kConsumers > 1)
      asm volatile("bar.arrive %0, 256;" ::"r"(consumer == kConsumers - 1 ? 1 : 2 + consumer) : "memory");
  }

  STITCH_DEVICE static void take_queries(uint32_t (&held)[kParts][4], Storage& shared, int warp) {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      const int chunk = (part % 4 * 2 + lane / 16) ^ lane % 8;
      ldmatrix_x4<false>(held[part], &shared.q[part / 4][16 * warp + lane % 16][chunk * kSlab / 8]);
    }
    arrive_as_warp(shared.q_pipeline.empty[0]);
  }

  // In TF32 a thread holds the weights of two neighbouring keys, where wgmma expects them four apart. The
  // values are turned into the same order: of eight keys, first the even ones and then the odd ones.
  template <int N>
  STITCH_DEVICE static void as_operand(uint32_t (&words)[N], const float (&weights)[kTileKeys / 2]) {
    if constexpr (kTransposesV) {
#pragma unroll
      for (int i = 0; i < N; ++i) words[i] = round_to_tf32(weights[i / 4 * 4 + i % 2 * 2 + i / 2 % 2]);
    } else {
      pack_fragment<T>(words, weights);
    }
  }

  // A piece is half of 32 keys by 32 columns, and a thread turns 4 by 4. Eight neighbouring threads meet
  // eight different banks both as they read and as they write.
  STITCH_DEVICE static void transpose_piece(const Tile<kTileKeys>& from, Transposed& to, int piece) {
    const int lane = threadIdx.x % 32, slab = piece / 2 % kSlabs, key_slab = piece / 2 / kSlabs;
    const int col_chunk = lane % 8, key_chunk = (col_chunk / 2) ^ (lane / 8 + piece % 2 * 4);
    Vec<float, 4> rows[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int key = key_chunk % 2 + 2 * i;
      rows[i] = load<4>(&from[slab][32 * key_slab + key_chunk / 2 * 8 + key][4 * (col_chunk ^ key)]);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int col = 4 * col_chunk + i;
      *reinterpret_cast<float4*>(&to[key_slab][32 * slab + col][4 * (key_chunk ^ col % 8)]) = {
          rows[0][i], rows[1][i], rows[2][i], rows[3][i]};
    }
  }

  STITCH_DEVICE void write_floats(const float (&mixed)[kWidth / 2], const Work& work, int row) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (row + 8 * half >= problem.queries) break;
      T* to = problem.output.row(work.batch, work.head, row + 8 * half) + threadIdx.x % 4 * 2;
#pragma unroll
      for (int j = 0; j < Body::kWidth / 8; ++j)
        *reinterpret_cast<float2*>(to + 8 * j) = {mixed[4 * j + 2 * half], mixed[4 * j + 2 * half + 1]};
    }
    __syncwarp();
  }

  // A warp's 16 rows go through shared memory, 64 columns at a time, to leave in 16-byte pieces.
  STITCH_DEVICE void write_halves(Outgoing& outgoing, const float (&mixed)[kWidth / 2], const Work& work,
                                  int first_query) const {
    const int lane = threadIdx.x % 32;
    uint32_t words[kWidth / 4];
    pack_fragment<T>(words, mixed);
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
#pragma unroll
      for (int part = 0; part < 4; ++part) {
        stmatrix_x4(&outgoing[lane % 16][16 * part + lane / 16 * 8], words + 16 * slab + 4 * part);
      }
      __syncwarp();
#pragma unroll
      for (int turn = 0; turn < 4; ++turn) {
        const int row = 4 * turn + lane / 8, col = lane % 8 * 8;
        const uint4 piece = *reinterpret_cast<const uint4*>(&outgoing[row][col]);
        T* to = problem.output.row(work.batch, work.head, first_query + row) + 64 * slab + col;
        if (first_query + row < problem.queries && 64 * slab + col < Body::kWidth)
          *reinterpret_cast<uint4*>(to) = piece;
      }
      __syncwarp();
    }
  }
};

template <class Kernel>
__global__ void __launch_bounds__(Kernel::kThreads, 1)
    sm90_flash_kernel(const __grid_constant__ Kernel kernel) {
  constexpr int kConsumers = Kernel::kConsumers;
  auto& shared = shared_storage<typename Kernel::Storage>();
  const int warp = warp_index();
  if (threadIdx.x == 0) {
    prefetch_map(kernel.q_map);
    prefetch_map(kernel.k_map);
    prefetch_map(kernel.v_map);
    shared.q_pipeline.init(1, 4 * kConsumers);
    shared.k_pipeline.init(1, 4 * kConsumers);
    shared.v_pipeline.init(1, Kernel::kTransposesV ? Kernel::kTransposingWarps : 4 * kConsumers);
    if constexpr (Kernel::kTransposesV)
      shared.transposed_pipeline.init(Kernel::kTransposingWarps, 4 * kConsumers);
  }
  publish_barriers<false>();
  pdl_launch_dependents_and_wait();
  // Several consumers need more registers than an even share, and the producer has them to spare.
  if (warp >= 4 * kConsumers) {
    if constexpr (kConsumers > 1) shrink_registers<kConsumers == 2 ? 40 : 32>();
    if (warp == 4 * kConsumers)
      kernel.produce(shared);
    else if constexpr (Kernel::kTransposesV)
      kernel.transpose_values(shared, warp - 4 * kConsumers - 1);
  } else {
    if constexpr (kConsumers > 1) grow_registers<kConsumers == 2 ? 232 : 160>();
    kernel.consume(shared, warp);
  }
}

// There must be at least one key. With `kMapsMask`, a first kernel turns a bool mask into bits in the
// workspace.
template <class Body, int kTileQueries, int kTileKeys, bool kMapsMask>
class Sm90FlashAttention : public Step {
  using Kernel = Sm90FlashKernel<Body, kTileQueries, kTileKeys, kMapsMask>;
  using Map = typename Kernel::Map;
  static constexpr size_t kSharedBytes = sizeof(typename Kernel::Storage);
  static constexpr int64_t kL2Budget = 28 << 20;
  static_assert(kSharedBytes <= 227 * 1024);

 public:
  void prepare(const Binding& binding) override {
    const Body body = Body::bind(binding);
    const auto problem = body.attention();
    blocks_ = 0;
    if (problem.is_empty()) return;
    const auto map = [&](const auto& heads, int count, int length, int tile_rows) {
      return tensor_map(heads.data, {Body::kWidth, length, count, problem.batch},
                        {heads.position_stride, heads.head_stride, heads.batch_stride}, tile_rows);
    };
    kernel_ = {map(problem.q, problem.heads, problem.queries, kTileQueries),
               map(problem.k, problem.kv_heads, problem.keys, kTileKeys),
               map(problem.v, problem.kv_heads, problem.keys, kTileKeys), body, problem};
    if constexpr (kMapsMask) kernel_.mask_map = Map::over(problem, binding.workspace);
    blocks_ = min_of(kernel_.tile_count(), binding.sm_count);
    kernel_.heads_together = heads_together();
    allow_shared_bytes(sm90_flash_kernel<Kernel>, kSharedBytes);
  }

  void launch(cudaStream_t stream) const override {
    if constexpr (kMapsMask) {
      const unsigned tiles = blocks_ ? kernel_.mask_map.tile_count() : 0;
      launch_pdl(mask_map_kernel<Map, Body>, {tiles, Map::kThreads}, stream, kernel_.mask_map, kernel_.body);
    }
    launch_pdl(sm90_flash_kernel<Kernel>, {blocks_, Kernel::kThreads, kSharedBytes}, stream, kernel_);
  }

 private:
  // If it can, a number whose tiles make whole rounds back and forth, so that every block gets the same work.
  int heads_together() const {
    const auto& problem = kernel_.problem;
    const int64_t kv_bytes = 2 * int64_t(problem.keys) * Body::kWidth * sizeof(typename Body::Element);
    const int64_t most = max_of(kL2Budget / kv_bytes, 1) * problem.group();
    if (most >= problem.heads * problem.batch) return problem.heads * problem.batch;
    int even = 1;
    while (int64_t(even) * kernel_.query_tiles() % (2 * blocks_) != 0) ++even;
    return int(most >= even ? most / even * even : most);
  }

  Kernel kernel_{};
  unsigned blocks_ = 0;
};

}  // namespace stitch::sm90
