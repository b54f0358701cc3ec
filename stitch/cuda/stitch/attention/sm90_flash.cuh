// Warp-specialised FlashAttention with TMA and wgmma for sm_90, for many queries, in 16 bits or TF32.
//
// Blocks are persistent, and a consumer warpgroup takes 64 queries of a tile. It computes one key tile's
// softmax while the tensor cores run the P V of the tile before. The consumers ping-pong, so that one's
// softmax also hides behind another's GEMMs.
//
// TF32 wgmma needs V K-major, so three spare warps transpose it.
#pragma once

#include <stitch/attention/emulated.cuh>
#include <stitch/attention/mask_map.cuh>
#include <stitch/attention/online_softmax.cuh>
#include <stitch/attention/sm90_tiles.cuh>
#include <stitch/ptx/pipeline.cuh>

namespace stitch::sm90 {

template <class Body, int kTileQueries, int kTileKeys, bool kMapsMask>
struct Sm90FlashKernel : AttentionTiles<Body> {
  using Tiles = AttentionTiles<Body>;
  using Tiles::kKBlock, Tiles::kKBlocks, Tiles::kKSteps, Tiles::kMmaK, Tiles::kPaddedHeadDim,
      Tiles::kResultCols;
  using Tiles::q_map, Tiles::k_map, Tiles::v_map;
  using T = typename Body::Element;
  using Loaded = T;
  using Softmax = OnlineSoftmax<Body>;
  using Map = MaskMapOf<Body, kTileQueries, kTileKeys, kMapsMask, true>;
  static constexpr int kConsumers = kTileQueries / 64, kThreads = (kConsumers + 1) * kWarpgroup;
  static constexpr bool kTransposesV = !kIsHalf<T>, kFindsSpans = kMapsMask && !kTransposesV;
  // Queries in registers spare shared memory's bandwidth, and let the next ones arrive early.
  static constexpr bool kQInRegisters = kTransposesV || (kKBlocks == 1 && kConsumers < 3);
  static constexpr int kStages = 2, kValueStages = kTransposesV && kKBlocks == 4 && kTileKeys > 32 ? 1 : 2,
                       kTransposingWarps = 3;

  template <int kRows>
  using Tile = typename Tiles::template Tile<kRows>;
  using Transposed = float[kTileKeys / 32][kPaddedHeadDim][32];
  struct Work {
    int batch, head, first_query;
    typename Map::Span keys;
  };
  struct Storage {
    Tile<kTileQueries> q;
    Tile<kTileKeys> k[kStages], v[kValueStages];
    std::conditional_t<kTransposesV, Transposed[kStages], typename Tiles::OutputStage[4 * kConsumers]> staged;
    Pipeline<1> q_pipeline;
    Pipeline<kStages> k_pipeline, transposed_pipeline;
    Pipeline<kValueStages> v_pipeline;
    Pipeline<2> span_pipeline;
    typename Map::Span spans[2];

    STITCH_DEVICE void init() {
      q_pipeline.init(1, 4 * kConsumers);
      if constexpr (kMapsMask) span_pipeline.init(1, 4 * kConsumers + (kTransposesV ? kTransposingWarps : 1));
      k_pipeline.init(1, 4 * kConsumers);
      v_pipeline.init(1, kTransposesV ? kTransposingWarps : 4 * kConsumers);
      if constexpr (kTransposesV) transposed_pipeline.init(kTransposingWarps, 4 * kConsumers);
    }
  };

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

  STITCH_DEVICE Work work_of(int tile) const {
    const int first_head = tile / (heads_together * query_tiles()) * heads_together;
    const int count = min_of(heads_together, problem.heads * problem.batch - first_head);
    const int inside = tile - first_head * query_tiles(), head = first_head + inside % count;
    const int query_tile = query_tiles() - 1 - inside / count, first_query = query_tile * kTileQueries;
    const int keys = Body::kCausal ? min_of(problem.keys, first_query + kTileQueries) : problem.keys;
    return {head / problem.heads, head % problem.heads, first_query, {0, (keys - 1) / kTileKeys}};
  }

  // Which keys a mask leaves takes loads to find. A spare warp, or else the producer, passes that on.
  STITCH_DEVICE void share_span(Storage& shared, Work& work, int round) const {
    work.keys = mask_map.visible_span(body, work.batch, work.head, work.first_query / kTileQueries);
    if (threadIdx.x % 32 != 0) return;
    shared.span_pipeline.producer_acquire({round % 2, round / 2 % 2});
    shared.spans[round % 2] = work.keys;
    shared.span_pipeline.full[round % 2].arrive();
  }

  STITCH_DEVICE void find_spans(Storage& shared) const {
    for (int round = 0, tile; (tile = tile_in_round(round)) < tile_count(); ++round) {
      Work work = work_of(tile);
      share_span(shared, work, round);
      __syncwarp();
    }
  }

  // For any other warp. The whole warp calls it.
  STITCH_DEVICE Work await_work(Storage& shared, int tile, int round) const {
    Work work = work_of(tile);
    if constexpr (kMapsMask) {
      shared.span_pipeline.consumer_wait({round % 2, round / 2 % 2});
      work.keys = shared.spans[round % 2];
      work.keys.first = warp_uniform(work.keys.first), work.keys.last = warp_uniform(work.keys.last);
      arrive_as_warp(shared.span_pipeline.empty[round % 2]);
    }
    return work;
  }

  STITCH_DEVICE void produce(Storage& shared) const {
    PipelineState<1> q_state;
    PipelineState<kStages> k_state;
    PipelineState<kValueStages> v_state;
    for (int round = 0, tile; (tile = tile_in_round(round)) < tile_count(); ++round) {
      Work work = kTransposesV ? work_of(tile) : await_work(shared, tile, round);
      if constexpr (kMapsMask && kTransposesV) share_span(shared, work, round);
      const int kv_head = work.head / problem.group();
      // From last to first, as the consumers want them. Keys run one tile ahead of values that go straight
      // there.
      constexpr int kLead = !kTransposesV;
      if (kQInRegisters && threadIdx.x % 32 == 0)
        fill(&shared.q, shared.q_pipeline, q_state, q_map, work.first_query, work.head, work.batch);
      for (int index = work.keys.last; threadIdx.x % 32 == 0 && index + kLead >= work.keys.first; --index) {
        if (index >= work.keys.first)
          fill(shared.k, shared.k_pipeline, k_state, k_map, index * kTileKeys, kv_head, work.batch);
        if (index + kLead <= work.keys.last)
          fill(shared.v, shared.v_pipeline, v_state, v_map, (index + kLead) * kTileKeys, kv_head, work.batch);
        else if (!kQInRegisters)
          fill(&shared.q, shared.q_pipeline, q_state, q_map, work.first_query, work.head, work.batch);
      }
      __syncwarp();
    }
  }

  STITCH_DEVICE void transpose_values(Storage& shared, int warp) const {
    PipelineState<kValueStages> from;
    PipelineState<kStages> to;
    for (int round = 0, tile; (tile = tile_in_round(round)) < tile_count(); ++round) {
      const Work work = await_work(shared, tile, round);
      for (int index = work.keys.first; index <= work.keys.last; ++index, from.advance(), to.advance()) {
        shared.v_pipeline.consumer_wait(from);
        shared.transposed_pipeline.producer_acquire(to);
#pragma unroll 1
        for (int piece = warp; piece < kKBlocks * kTileKeys / 16; piece += kTransposingWarps) {
          transpose_piece(shared.v[from.slot], piece, [&](int at, const Vec<float, 4>& values) {
            store<4>(shared.staged[to.slot][0][0] + at, values);
          });
        }
        fence_async_proxy();
        arrive_as_warp(shared.transposed_pipeline.full[to.slot]);
        if (threadIdx.x % 32 == 0) shared.v_pipeline.empty[from.slot].arrive();
      }
    }
  }

  STITCH_DEVICE void consume(Storage& shared, int warp) const {
    const int consumer = warp / 4;
    auto& v_pipeline = pipeline_of_values(shared);
    PipelineState<1> q_state;
    PipelineState<kStages> k_state, v_state;
    if (consumer == kConsumers - 1) ping_pong_pass(consumer);
    for (int round = 0, tile; (tile = tile_in_round(round)) < tile_count(); ++round, q_state.advance()) {
      const Work work = await_work(shared, tile, round);
      const int row = work.first_query + 16 * warp + threadIdx.x % 32 / 4;
      Softmax softmax;
      typename Map::Own mapped{};
      float scores[kTileKeys / 2], acc_o[kResultCols / 2] = {}, rescale[2];
      uint32_t q_fragments[kKSteps][4], probs[4 * kTileKeys / kMmaK];

      const auto issue_qk = [&](int index) {
        const uint64_t q = smem_descriptor(shared.q[0][64 * consumer]),
                       k = smem_descriptor(shared.k[k_state.slot]);
        if constexpr (kMapsMask) mapped = mask_map.own(work.keys, index);
        fence_operands(scores);
        wgmma_fence();
#pragma unroll
        for (int k_step = 0; k_step < kKSteps; ++k_step) {
          if constexpr (kQInRegisters)
            wgmma_rs<T>(scores, q_fragments[k_step], k + Tiles::template offset_of<kTileKeys>(k_step),
                        k_step > 0);
          else
            wgmma_ss<T>(scores, q + Tiles::template offset_of<kTileQueries>(k_step),
                        k + Tiles::template offset_of<kTileKeys>(k_step), k_step > 0);
        }
        wgmma_commit();
      };
      const auto issue_pv = [&] {
        fence_operands(acc_o);
        fence_operands(probs);
        wgmma_fence();
#pragma unroll
        for (int k_step = 0; k_step < kTileKeys / kMmaK; ++k_step) {
          if constexpr (kTransposesV) {
            const uint64_t v = smem_descriptor(shared.staged[v_state.slot]);
            wgmma_rs<T>(acc_o, probs + 4 * k_step, v + Tiles::template offset_of<kPaddedHeadDim>(k_step),
                        true);
          } else {
            const uint64_t v = smem_descriptor(shared.v[v_state.slot], kTileKeys * kTileRowBytes);
            wgmma_rs_mn_major<T>(acc_o, probs + 4 * k_step, v + k_step * 128, true);
          }
        }
        wgmma_commit();
      };
      const auto update_softmax = [&](int index) {
        fence_operands(scores);
        release(shared.k_pipeline, k_state);
        if (!kQInRegisters && index == work.keys.first && threadIdx.x % 32 == 0)
          shared.q_pipeline.empty[0].arrive();
        mask_scores(scores, mapped, work, index, warp);
        softmax.update(scores, rescale);
      };
      const auto wait_pv = [&] {
        wgmma_wait<0>();
        fence_operands(acc_o);
        fence_operands(probs);
        release(v_pipeline, v_state);
      };

      shared.q_pipeline.consumer_wait(q_state);
      if constexpr (kQInRegisters) load_q_fragments(q_fragments, shared, warp);
      shared.k_pipeline.consumer_wait(k_state);
      issue_qk(work.keys.last);
      wgmma_wait<0>();
      update_softmax(work.keys.last);
      as_operand(probs, scores);
      v_pipeline.consumer_wait(v_state);
      for (int index = work.keys.last - 1; index >= work.keys.first; --index) {
        shared.k_pipeline.consumer_wait(k_state);
        ping_pong_wait(consumer);
        issue_qk(index);
        issue_pv();
        ping_pong_pass(consumer);
        wgmma_wait<1>();
        update_softmax(index);
        // This wait's branch also keeps ptxas from moving the end of P V ahead of the softmax.
        fence_operands(scores);
        auto next_values = v_state;
        next_values.advance();
        v_pipeline.consumer_wait(next_values);
        wait_pv();
        as_operand(probs, scores);
        scale_rows(acc_o, rescale);
      }
      issue_pv();
      softmax.finish();
      wait_pv();
      scale_rows(acc_o, {normaliser<Body>(softmax.row_sum[0]), normaliser<Body>(softmax.row_sum[1])});
      if constexpr (kTransposesV)
        write_floats(acc_o, work, row);
      else
        Tiles::write_halves(shared.staged[warp], acc_o, problem, work.batch, work.head,
                            work.first_query + 16 * warp);
    }
  }

 protected:
  // Turns the products of key tile `index` into masked scores.
  STITCH_DEVICE void mask_scores(float (&scores)[kTileKeys / 2], const typename Map::Own& mapped,
                                 const Work& work, int index, int warp) const {
    Softmax::modify_scores(scores);
    const int row = work.first_query + 16 * warp + threadIdx.x % 32 / 4, end_key = (index + 1) * kTileKeys;
    const int queries[2] = {min_of(row, problem.queries - 1), min_of(row + 8, problem.queries - 1)};
    if (Map::try_to_mask(scores, work.keys, mapped, queries, index * kTileKeys)) return;
    const bool at_edge =
        end_key > problem.keys || (Body::kCausal && end_key > work.first_query + warp / 4 * 64);
    Softmax::apply_masks(body, scores, at_edge, work.batch, {work.head, work.head}, queries,
                         index * kTileKeys, problem.keys);
  }

  STITCH_DEVICE static Pipeline<kStages>& pipeline_of_values(Storage& shared) {
    if constexpr (kTransposesV)
      return shared.transposed_pipeline;
    else
      return shared.v_pipeline;
  }

  template <int kRows, int kSlots>
  STITCH_DEVICE static void fill(Tile<kRows>* tiles, Pipeline<kSlots>& pipeline, PipelineState<kSlots>& state,
                                 const CUtensorMap& map, int position, int head, int batch) {
    pipeline.producer_acquire(state);
    Tiles::template load_tile<kRows>(tiles[state.slot], pipeline.full[state.slot], map, position, head,
                                     batch);
    state.advance();
  }

  STITCH_DEVICE static void release(Pipeline<kStages>& pipeline, PipelineState<kStages>& state) {
    if (threadIdx.x % 32 == 0) pipeline.empty[state.slot].arrive();
    state.advance();
  }

  // Ping-pong scheduling: named barriers let one consumer at a time issue its wgmmas.
  STITCH_DEVICE static void ping_pong_wait(int consumer) {
    if constexpr (kConsumers > 1) asm volatile("bar.sync %0, 256;" ::"r"(1 + consumer) : "memory");
  }

  STITCH_DEVICE static void ping_pong_pass(int consumer) {
    if constexpr (kConsumers > 1)
      asm volatile("bar.arrive %0, 256;" ::"r"(consumer == kConsumers - 1 ? 1 : 2 + consumer) : "memory");
  }

  STITCH_DEVICE static void load_q_fragments(uint32_t (&q_fragments)[kKSteps][4], Storage& shared, int warp) {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int k_step = 0; k_step < kKSteps; ++k_step) {
      const int chunk = (k_step % 4 * 2 + lane / 16) ^ lane % 8;
      ldmatrix_x4<false>(q_fragments[k_step],
                         &shared.q[k_step / 4][16 * warp + lane % 16][chunk * kKBlock / 8]);
    }
    arrive_as_warp(shared.q_pipeline.empty[0]);
  }

  // The probability that is word `i` of wgmma's A operand in TF32. A thread holds those of two neighbouring
  // keys, where wgmma expects them four apart. V is transposed into the same order: of eight keys, the even
  // ones and then the odd ones.
  STITCH_DEVICE static int tf32_place(int i) { return i / 4 * 4 + i % 2 * 2 + i / 2 % 2; }

  // P as wgmma's A operand.
  template <int N>
  STITCH_DEVICE static void as_operand(uint32_t (&words)[N], const float (&probs)[kTileKeys / 2]) {
    if constexpr (kTransposesV) {
#pragma unroll
      for (int i = 0; i < N; ++i) words[i] = round_to_tf32(probs[tf32_place(i)]);
    } else {
      pack_fragment<T>(words, probs);
    }
  }

  // A piece is half of 32 keys by 32 columns, and a thread transposes 4 by 4. Eight neighbouring threads meet
  // eight different banks both as they read and as they write. `write` gets four values and their offset in
  // a `Transposed`.
  template <class Write>
  STITCH_DEVICE static void transpose_piece(const Tile<kTileKeys>& from, int piece, Write write) {
    const int lane = threadIdx.x % 32, k_block = piece / 2 % kKBlocks, key_block = piece / 2 / kKBlocks;
    const int col_chunk = lane % 8, key_chunk = (col_chunk / 2) ^ (lane / 8 + piece % 2 * 4);
    Vec<float, 4> rows[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int key = key_chunk % 2 + 2 * i;
      rows[i] = load<4>(&from[k_block][32 * key_block + key_chunk / 2 * 8 + key][4 * (col_chunk ^ key)]);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int col = 4 * col_chunk + i;
      write((key_block * kPaddedHeadDim + 32 * k_block + col) * 32 + 4 * (key_chunk ^ col % 8),
            per_element<4>([&](int key) { return rows[key][i]; }));
    }
  }

  STITCH_DEVICE void write_floats(const float (&acc_o)[kResultCols / 2], const Work& work, int row) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (row + 8 * half >= problem.queries) break;
      T* to = problem.output.row(work.batch, work.head, row + 8 * half) + threadIdx.x % 4 * 2;
#pragma unroll
      for (int j = 0; j < Body::kHeadDim / 8; ++j)
        *reinterpret_cast<float2*>(to + 8 * j) = {acc_o[4 * j + 2 * half], acc_o[4 * j + 2 * half + 1]};
    }
    __syncwarp();
  }
};

template <class Kernel>
__global__ void __launch_bounds__(Kernel::kThreads, 1)
    sm90_flash_kernel(const __grid_constant__ Kernel kernel) {
  constexpr int kConsumers = Kernel::kConsumers;
  auto& shared = shared_storage<typename Kernel::Storage>();
  const int warp = warp_index();
  if (threadIdx.x == 0) {
    kernel.prefetch_maps();
    shared.init();
  }
  fence_mbarrier_init_and_sync<false>();
  pdl_launch_dependents_and_wait();
  // Several consumers need more registers than an even share, and the producer has them to spare.
  if (warp >= 4 * kConsumers) {
    if constexpr (kConsumers > 1) setmaxnreg_dec<kConsumers == 2 ? 40 : 32>();
    if (warp == 4 * kConsumers)
      kernel.produce(shared);
    else if constexpr (Kernel::kTransposesV)
      kernel.transpose_values(shared, warp - 4 * kConsumers - 1);
    else if constexpr (Kernel::kFindsSpans) {
      if (warp == 4 * kConsumers + 1) kernel.find_spans(shared);
    }
  } else {
    if constexpr (kConsumers > 1) setmaxnreg_inc<kConsumers == 2 ? 232 : 160>();
    kernel.consume(shared, warp);
  }
}

// There must be at least one key. With `kMapsMask`, it skips tiles as mask_map.cuh describes.
template <class Body, class Kernel, int kTileQueries, int kTileKeys, bool kMapsMask>
class FlashStep : public Step {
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
    kernel_.template describe<typename Kernel::Loaded>(problem, kTileQueries, kTileKeys);
    kernel_.body = body, kernel_.problem = problem;
    if constexpr (kMapsMask) kernel_.mask_map = Map::over(problem, binding.workspace);
    blocks_ = min_of(kernel_.tile_count(), binding.sm_count);
    kernel_.heads_together = heads_together();
    allow_shared_bytes(sm90_flash_kernel<Kernel>, kSharedBytes);
  }

  void launch(cudaStream_t stream) const override {
    if (blocks_ == 0) return;
    if constexpr (kMapsMask) kernel_.mask_map.launch(kernel_.body, stream);
    launch_pdl(sm90_flash_kernel<Kernel>, {blocks_, Kernel::kThreads, kSharedBytes}, stream, kernel_);
  }

 private:
  // If it can, a number whose tiles make whole rounds back and forth, so that every block gets the same work.
  int heads_together() const {
    const auto& problem = kernel_.problem;
    const int64_t kv_bytes = 2 * int64_t(problem.keys) * Body::kHeadDim * sizeof(typename Body::Element);
    const int64_t most = max_of(kL2Budget / kv_bytes, 1) * problem.group();
    if (most >= problem.heads * problem.batch) return problem.heads * problem.batch;
    int even = 1;
    while (int64_t(even) * kernel_.query_tiles() % (2 * blocks_) != 0) ++even;
    return int(most >= even ? most / even * even : most);
  }

  Kernel kernel_{};
  unsigned blocks_ = 0;
};

template <class Body, int kTileQueries, int kTileKeys, bool kMapsMask>
using Sm90FlashAttention = FlashStep<Body, Sm90FlashKernel<Body, kTileQueries, kTileKeys, kMapsMask>,
                                     kTileQueries, kTileKeys, kMapsMask>;

}  // namespace stitch::sm90
