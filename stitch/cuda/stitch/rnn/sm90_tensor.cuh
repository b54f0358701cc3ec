// A persistent RNN on sm_90's tensor cores, in TF32, with its weights in registers.
//
// A cluster takes `kGroups` groups of `kSequences`, and its blocks take `kUnits` hidden units each. MMA warps
// multiply a group's state by the weights, a quarter of K each. Cell warps add the quarters, advance a unit a
// thread, and send the new state into every block's shared memory. Meanwhile the MMA warps work on the other
// group.
//
// Stacked layers run at once, as a wavefront of stages. Even stages are the layers. An odd one projects a
// layer's output for the next, by the same means: it sends that output round in the place of a state. A stage
// waits only for earlier ones, whose blocks start first.
//
// Double buffering is enough. A block sends step t + 1 only after all of step t has arrived, which every
// block sent after it had read step t - 1.
#pragma once

#include <stitch/attention/online_softmax.cuh>
#include <stitch/rnn/generic.cuh>
#include <stitch/rnn/sm90_wavefront.cuh>

namespace stitch::sm90 {

// A sigmoid far more exact than TF32, and with no branch, so that a cell's gates are computed side by side.
struct QuickSigmoid {
  STITCH_DEVICE float operator()(float x) const {
    float result;
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(1.0f + fast_exp2(x * -1.44269504088896340736f)));
    return result;
  }
};

template <class Body, int kUnits, int kSequences, int kGroups, int kPublishEvery>
struct TensorRecurrentKernel {
  static constexpr int kHidden = Body::kHidden, kGateCount = kGates<Body::kCell>;
  static constexpr int kRows = kGateCount * kHidden, kState = kStateWidth<Body>,
                       kStages = 2 * Body::kLayers - 1;
  static constexpr int kCluster = ceil_div(kHidden, kUnits), kQuarter = ceil_div(kHidden, 64) * 16;
  static constexpr int kMmaThreads = 8 * kUnits, kCellWarps = ceil_div(kSequences * kUnits, 32);
  static constexpr int kThreads = kMmaThreads + ceil_div(kCellWarps + (kStages > 1) * 2, 4) * kWarpgroup;
  static constexpr int kStateBytes = kCluster * kUnits * kSequences * sizeof(float);
  static_assert((kUnits == 16 || kUnits == 32) && kSequences <= 8 && kGroups <= 2);

  // The padding spreads the sequences over the banks.
  struct Group {
    alignas(16) float h[2][kSequences][4 * kQuarter + 4];
    float quarters[4][kGateCount][kSequences][kUnits + 4];
    Mbarrier arrived[2];
  };
  struct Storage {
    Group groups[kGroups];
    Wavefront<kPublishEvery> wavefront;
  };

  Body body;
  float* projections;  // [layer after the first, step, sequence, row]
  int* progress;       // [block]

  STITCH_INLINE int blocks_in_stage() const {
    return ceil_div(body.batch(), kGroups * kSequences) * kCluster;
  }
  STITCH_DEVICE int stage() const { return kStages > 1 ? blockIdx.x / blocks_in_stage() : 0; }

  STITCH_DEVICE static void set_up(Storage& shared) {
    for (Group& group : shared.groups) {
      for (int i = threadIdx.x; i < sizeof(group.h) / sizeof(float); i += kThreads)
        (&group.h[0][0][0])[i] = 0;
      if (threadIdx.x > 0) continue;
      for (Mbarrier& barrier : group.arrived) {
        barrier.init(1 + 32 * kCellWarps);
        barrier.arrive_expect_tx(kStateBytes);
      }
    }
    if (threadIdx.x == 0) shared.wavefront.init(kCellWarps);
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
    __syncwarp();
    sync_cluster();
  }

  STITCH_DEVICE void multiply(Storage& shared, int warp) const {
    const int lane = threadIdx.x % 32, quarter = warp % 4, own_unit = warp / 4 * 16 + lane / 4;
    if constexpr (!Body::kWeightsAreFixed) pdl_wait();
    uint32_t weights[kQuarter / 8][kGateCount][4];
    const int unit = cluster_rank() * kUnits + own_unit, from = quarter * kQuarter + lane % 4;
    if (stage() % 2 == 0)
      load_weights(weights, unit, from, [&](int row, int col) { return body.weight(row, col); });
    else if constexpr (kStages > 1)
      load_weights(weights, unit, from, [&](int row, int col) { return body.input_weight(row, col); });
    int state_at = min_of(lane % 8, kSequences - 1) * (4 * kQuarter + 4) + quarter * kQuarter + lane / 8 * 4;
    int sums_at = (quarter * kGateCount * kSequences + lane % 4 * 2) * (kUnits + 4) + own_unit;
    int sequences_left = kSequences - lane % 4 * 2;
    // Or the compiler works them out again after every wait.
    asm volatile("" : "+r"(state_at), "+r"(sums_at), "+r"(sequences_left));

#pragma unroll 1
    for (int count = 0; count < body.steps(); ++count) {
#pragma unroll
      for (int index = 0; index < kGroups; ++index) {
        Group& group = shared.groups[index];
        // Each gate is a chain of dependent MMAs. A single gate makes two, to keep the tensor cores busy.
        constexpr int kChains = kGateCount == 1 ? 2 : 1;
        float sums[kChains][kGateCount][4] = {};
        group.arrived[count % 2].wait(count / 2 % 2);
#pragma unroll
        for (int k_step = 0; k_step < kQuarter / 8; k_step += 2) {
          uint32_t state[4];
          ldmatrix_x4<false>(state, &group.h[count % 2][0][0] + state_at + 8 * k_step);
#pragma unroll
          for (int i = 0; i < 2 * kGateCount; ++i) {
            const int half = i / kGateCount, gate = i % kGateCount;
            mma<float>(sums[half % kChains][gate], weights[k_step + half][gate], state[2 * half],
                       state[2 * half + 1]);
          }
        }
#pragma unroll
        for (int i = 0; i < 4 * kGateCount; ++i) {
          const float sum =
              kChains == 1 ? sums[0][i / 4][i % 4] : sums[0][0][i % 4] + sums[kChains - 1][0][i % 4];
          if (i % 2 < sequences_left)
            (&group.quarters[0][i / 4][0][i / 2 % 2 * 8])[sums_at + i % 2 * (kUnits + 4)] = sum;
        }
        __syncwarp();
        asm volatile("bar.arrive %0, %1;" ::"r"(1 + index), "n"(kMmaThreads + 32 * kCellWarps) : "memory");
        if (sums_at == 0) group.arrived[count % 2].arrive_expect_tx(kStateBytes);
      }
    }
  }

  STITCH_DEVICE void run_layer(Storage& shared) const {
    const CellThread cell = this_cell_thread();
    const int layer = stage() / 2, steps = body.steps();
    float bias[kGateCount], h[kGroups], c[kGroups] = {};
    int known = layer == 0 ? steps : 0;
    const auto fetch = [&](int count) {
      if constexpr (kStages > 1) shared.wavefront.await_step(count, known);
      const auto each = [&](auto read) {
        return per_element<kGroups * kGateCount>([&](int i) {
          return read(cell.sequences[i / kGateCount], i % kGateCount * kHidden + cell.unit);
        });
      };
      if (layer > 0)
        return each([&](int sequence, int row) { return projection(layer - 1, count, sequence)[row]; });
      return each(
          [&](int sequence, int row) -> float { return body.projected(step_of(count), sequence, row); });
    };
#pragma unroll
    for (int gate = 0; gate < kGateCount; ++gate)
      bias[gate] = body.bias(layer * kRows + gate * kHidden + cell.unit);
#pragma unroll
    for (int index = 0; index < kGroups; ++index) {
      h[index] = body.initial(cell.sequences[index], layer * kState + cell.unit);
      if constexpr (kState > kHidden)
        c[index] = body.initial(cell.sequences[index], layer * kState + kHidden + cell.unit);
      send(shared.groups[index], 0, cell, h[index]);
    }
    typename Wavefront<kPublishEvery>::State progress_state;
    auto next = fetch(0);
#pragma unroll 1
    for (int count = 0; count < steps; ++count) {
      // All of a step's loads at once, since a wait for one is a wait for every load under way.
      const auto projected = next;
      next = fetch(min_of(count + 1, steps - 1));
#pragma unroll
      for (int index = 0; index < kGroups; ++index) {
        const auto from_hidden = receive(shared, index, cell, bias);
        advance_cell<Body::kCell>(
            h[index], c[index], [&](int gate) { return projected[index * kGateCount + gate]; },
            [&](int gate) { return from_hidden[gate]; }, QuickSigmoid());
        send(shared.groups[index], (count + 1) % 2, cell, h[index], count + 1 < steps);
        if (!cell.writes[index]) continue;
        body.write(step_of(count), cell.sequences[index], layer * kState + cell.unit, h[index]);
        if constexpr (kState > kHidden)
          body.write(step_of(count), cell.sequences[index], layer * kState + kHidden + cell.unit, c[index]);
      }
      if (layer + 1 < Body::kLayers) shared.wavefront.finish_step(count, steps, progress_state);
    }
  }

  STITCH_DEVICE void run_projection(Storage& shared) const {
    const CellThread cell = this_cell_thread();
    const int layer = stage() / 2, steps = body.steps();
    float bias[kGateCount];
    int known = 0;
    const auto fetch = [&](int count) {
      shared.wavefront.await_step(count, known);
      return per_element<kGroups>([&](int index) -> float {
        return body.written(step_of(count), cell.sequences[index], layer * kState + cell.unit);
      });
    };
#pragma unroll
    for (int gate = 0; gate < kGateCount; ++gate)
      bias[gate] = body.input_bias(layer * kRows + gate * kHidden + cell.unit);
    auto next = fetch(0);
#pragma unroll
    for (int index = 0; index < kGroups; ++index) send(shared.groups[index], 0, cell, next[index]);
    typename Wavefront<kPublishEvery>::State progress_state;
    next = fetch(min_of(1, steps - 1));
#pragma unroll 1
    for (int count = 0; count < steps; ++count) {
      const auto below = next;
      next = fetch(min_of(count + 2, steps - 1));
#pragma unroll
      for (int index = 0; index < kGroups; ++index) {
        const auto sums = receive(shared, index, cell, bias);
        // First, so that the quarters have been read before what is sent lets the next ones in.
#pragma unroll
        for (int gate = 0; gate < kGateCount; ++gate) {
          if (cell.writes[index])
            projection(layer, count, cell.sequences[index])[gate * kHidden + cell.unit] = sums[gate];
        }
        send(shared.groups[index], (count + 1) % 2, cell, below[index], count + 1 < steps);
      }
      shared.wavefront.finish_step(count, steps, progress_state);
    }
  }

  STITCH_DEVICE void relay_progress(Storage& shared, int warp) const {
    if (warp == 0 && stage() > 0)
      shared.wavefront.follow(progress + blockIdx.x - blocks_in_stage(), body.steps());
    if (warp == 1 && stage() + 1 < kStages) shared.wavefront.publish(progress + blockIdx.x, body.steps());
  }

 private:
  // A cell thread's unit, and its sequence in each group. One past either's end repeats the last, and writes
  // nothing.
  struct CellThread {
    int slot, unit, sequences[kGroups];
    bool has_unit, writes[kGroups];
  };

  STITCH_DEVICE CellThread this_cell_thread() const {
    const int thread = threadIdx.x - kMmaThreads, unit = cluster_rank() * kUnits + thread % kUnits;
    CellThread cell{min_of(thread / kUnits, kSequences - 1), min_of(unit, kHidden - 1)};
    cell.has_unit = kHidden % kUnits == 0 || unit < kHidden;
#pragma unroll
    for (int index = 0; index < kGroups; ++index) {
      const int sequence =
          (blockIdx.x % blocks_in_stage() / kCluster * kGroups + index) * kSequences + cell.slot;
      cell.sequences[index] = min_of(sequence, body.batch() - 1);
      cell.writes[index] = cell.has_unit && thread / kUnits < kSequences && sequence < body.batch();
    }
    return cell;
  }

  STITCH_DEVICE int step_of(int count) const { return Body::kReverse ? body.steps() - 1 - count : count; }

  STITCH_DEVICE float* projection(int layer, int count, int sequence) const {
    return projections + ((int64_t(layer) * body.steps() + count) * body.batch() + sequence) * kRows;
  }

  template <class Weight>
  STITCH_DEVICE void load_weights(uint32_t (&words)[kQuarter / 8][kGateCount][4], int first_unit,
                                  int first_col, Weight weight) const {
    const int first_row = stage() / 2 * kRows;
#pragma unroll
    for (int i = 0; i < kGateCount * kQuarter / 2; ++i) {
      const int gate = i / (kQuarter / 2), k_step = i / 4 % (kQuarter / 8);
      const int unit = first_unit + i % 2 * 8, col = first_col + 8 * k_step + i / 2 % 2 * 4;
      const bool inside = kHidden % 64 == 0 || (unit < kHidden && col < kHidden);
      words[k_step][gate][i % 4] = inside ? round_to_tf32(weight(first_row + gate * kHidden + unit, col)) : 0;
    }
  }

  STITCH_DEVICE static Vec<float, kGateCount> receive(const Storage& shared, int index,
                                                      const CellThread& cell,
                                                      const float (&bias)[kGateCount]) {
    __syncwarp();
    asm volatile("bar.sync %0, %1;" ::"r"(1 + index), "n"(kMmaThreads + 32 * kCellWarps) : "memory");
    return per_element<kGateCount>([&](int gate) {
      const auto at = [&](int quarter) {
        return shared.groups[index].quarters[quarter][gate][cell.slot][threadIdx.x % kUnits];
      };
      return (at(0) + bias[gate] + at(1)) + (at(2) + at(3));
    });
  }

  // A warp's values leave in eight pieces of four, for four blocks at a time.
  STITCH_DEVICE static void send(Group& group, int buffer, const CellThread& cell, float value,
                                 bool is_awaited = true) {
    const int lane = threadIdx.x % 32, first = threadIdx.x - kMmaThreads - lane + lane % 8 * 4;
    const uint32_t word = cell.has_unit ? round_to_tf32(value) : 0;
    uint32_t piece[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) piece[i] = __shfl_sync(0xffffffffu, word, lane % 8 * 4 + i);
    const int slot = first / kUnits;
    float* to = &group.h[buffer][min_of(slot, kSequences - 1)][cluster_rank() * kUnits + first % kUnits];
#pragma unroll
    for (int iteration = 0; iteration < ceil_div(kCluster, 4); ++iteration) {
      const int rank = 4 * iteration + lane / 8;
      if (is_awaited && (kCluster % 4 == 0 || rank < kCluster) && (kUnits == 32 || slot < kSequences))
        st_async(to, piece, group.arrived[buffer], rank);
    }
    // What was sent already tells that the quarters have been read, but racecheck sees only an arrival.
    if (is_awaited) group.arrived[buffer].arrive();
  }
};

template <class Kernel>
__global__ void __launch_bounds__(Kernel::kThreads, 1)
    tensor_recurrent_kernel(const __grid_constant__ Kernel kernel) {
  // Eight MMA warps need more registers than an even share.
  constexpr int kMmaWarps = Kernel::kMmaThreads / 32, kThreads = Kernel::kThreads;
  constexpr int kMmaRegisters = kThreads == 384   ? 208
                                : kThreads == 512 ? 184
                                                  : 168,
                kCellRegisters = kThreads == 384   ? 88
                                 : kThreads == 512 ? 72
                                                   : 48;
  auto& shared = shared_storage<typename Kernel::Storage>();
  const int warp = warp_index();
  pdl_launch_dependents();
  Kernel::set_up(shared);
  if (warp < kMmaWarps) {
    if constexpr (kMmaWarps == 8) setmaxnreg_inc<kMmaRegisters>();
    kernel.multiply(shared, warp);
    // No block may leave while what it sent is still on its way.
    __syncwarp();
    sync_cluster_before_exit();
  } else {
    if constexpr (kMmaWarps == 8) setmaxnreg_dec<kCellRegisters>();
    pdl_wait();
    const int spare = warp - kMmaWarps - Kernel::kCellWarps;
    if (spare < 0 && kernel.stage() % 2 == 0) {
      kernel.run_layer(shared);
    } else if constexpr (Kernel::kStages > 1) {
      if (spare < 0)
        kernel.run_projection(shared);
      else if (threadIdx.x % 32 == 0)
        kernel.relay_progress(shared, spare);
    }
  }
}

// A stack's workspace holds its projections, and then a counter for each block.
template <class Body, int kUnits, int kSequences, int kGroups, int kPublishEvery>
class TensorRecurrent : public Step {
  using Kernel = TensorRecurrentKernel<Body, kUnits, kSequences, kGroups, kPublishEvery>;
  static constexpr size_t kSharedBytes = sizeof(typename Kernel::Storage);

 public:
  void prepare(const Binding& binding) override {
    const Body body = Body::bind(binding);
    float* projections = static_cast<float*>(binding.workspace);
    const int64_t count = int64_t(Body::kLayers - 1) * body.steps() * body.batch() * Kernel::kRows;
    kernel_ = {body, projections, reinterpret_cast<int*>(projections + count)};
    allow_shared_bytes(tensor_recurrent_kernel<Kernel>, kSharedBytes);
    allow_cluster_of(tensor_recurrent_kernel<Kernel>, Kernel::kCluster);
  }

  void launch(cudaStream_t stream) const override {
    const unsigned blocks = kernel_.body.steps() ? Kernel::kStages * kernel_.blocks_in_stage() : 0;
    if constexpr (Kernel::kStages > 1)
      launch_pdl(reset_progress_kernel<int>, {1, 128}, stream, kernel_.progress, int(blocks));
    launch_pdl(tensor_recurrent_kernel<Kernel>,
               {blocks, Kernel::kThreads, kSharedBytes, Kernel::kCluster, true}, stream, kernel_);
  }

 private:
  Kernel kernel_{};
};

}  // namespace stitch::sm90
