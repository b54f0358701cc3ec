// A persistent RNN for sm_90, whose weights stay in registers.
//
// A cluster takes one sequence, and its blocks divide the hidden units. After each time step a unit's new
// state goes straight into every block's shared memory.
//
// Double buffering is enough. A warp sends step t + 1 only after all of step t has arrived, which every warp
// of the cluster sent after it had read step t - 1.
#pragma once

#include <stitch/ptx/mbarrier.cuh>
#include <stitch/rnn/generic.cuh>

namespace stitch::sm90 {

// `kThreadsPerRow` neighbouring threads share a unit: each holds every `kThreadsPerRow`-th run of four of its
// weights.
template <class Body, int kCluster, int kThreadsPerRow>
struct ResidentLayer {
  static constexpr int kHidden = Body::kHidden, kGateCount = kGates<Body::kCell>;
  static constexpr int kUnits = ceil_div(kHidden, kCluster),
                       kThreads = ceil_div(kUnits * kThreadsPerRow, 32) * 32;
  static constexpr int kVectors = ceil_div(kHidden, 4 * kThreadsPerRow);
  static_assert(kCluster <= kThreadsPerRow && (kCluster - 1) * kUnits < kHidden,
                "every block must own a unit");

  alignas(16) float h[2][kVectors * 4 * kThreadsPerRow];
  Mbarrier arrived[2];

  STITCH_DEVICE void start(const Body& body, int sequence) {
    for (int unit = threadIdx.x; unit < kVectors * 4 * kThreadsPerRow; unit += kThreads) {
      h[0][unit] = unit < kHidden ? body.initial(sequence, unit) : 0;
      h[1][unit] = 0;
    }
    if (threadIdx.x == 0) {
      for (Mbarrier& barrier : arrived) {
        barrier.init(1);
        barrier.arrive_expect_tx(kHidden * sizeof(float));
      }
    }
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
    sync_cluster();
  }

  STITCH_DEVICE void run(const Body& body, int sequence) {
    const int rank = threadIdx.x % kThreadsPerRow, first = cluster_rank() * kUnits,
              end = min_of(first + kUnits, kHidden);
    // Nobody waits for a warp with no unit, so it could not follow the barriers' phases.
    if (first + int(threadIdx.x) / 32 * (32 / kThreadsPerRow) >= end) return;
    const bool live = first + int(threadIdx.x) / kThreadsPerRow < end;
    const int unit = min_of(first + int(threadIdx.x) / kThreadsPerRow, end - 1), steps = body.steps();
    const auto step_of = [&](int count) { return Body::kReverse ? steps - 1 - count : count; };

    float weights[kGateCount][4 * kVectors], bias[kGateCount], next[kGateCount];
#pragma unroll
    for (int gate = 0; gate < kGateCount; ++gate) {
#pragma unroll
      for (int i = 0; i < 4 * kVectors; ++i) {
        const int from = (i / 4 * kThreadsPerRow + rank) * 4 + i % 4;
        weights[gate][i] = from < kHidden ? body.weight(gate * kHidden + unit, from) : 0;
      }
      bias[gate] = body.bias(gate * kHidden + unit);
      next[gate] = body.projected(step_of(0), sequence, gate * kHidden + unit);
    }
    float own = h[0][unit], c = Body::kCell == Cell::kLstm ? body.initial(sequence, kHidden + unit) : 0;

    for (int count = 0; count < steps; ++count) {
      float projected[kGateCount], sums[kGateCount][2] = {};
#pragma unroll
      for (int gate = 0; gate < kGateCount; ++gate) {
        projected[gate] = next[gate];
        next[gate] = body.projected(step_of(min_of(count + 1, steps - 1)), sequence, gate * kHidden + unit);
      }
      if (count > 0) {
        arrived[count % 2].wait((count - 1) / 2 % 2);
        if (threadIdx.x == 0) arrived[count % 2].arrive_expect_tx(kHidden * sizeof(float));
      }
#pragma unroll
      for (int run = 0; run < kVectors; ++run) {
        const auto state = load<4>(&h[count % 2][(run * kThreadsPerRow + rank) * 4]);
#pragma unroll
        for (int i = 0; i < 4 * kGateCount; ++i)
          sums[i / 4][i % 2] += weights[i / 4][4 * run + i % 4] * state[i % 4];
      }
      float from_hidden[kGateCount];
#pragma unroll
      for (int gate = 0; gate < kGateCount; ++gate) {
        from_hidden[gate] = sums[gate][0] + sums[gate][1];
#pragma unroll
        for (int distance = 1; distance < kThreadsPerRow; distance *= 2)
          from_hidden[gate] += shuffle_xor(from_hidden[gate], distance);
      }
      advance_cell<Body::kCell>(
          own, c, [&](int gate) { return projected[gate]; },
          [&](int gate) { return from_hidden[gate] + bias[gate]; });
      if (live && rank < kCluster && count + 1 < steps)
        st_async(&h[(count + 1) % 2][unit], own, arrived[(count + 1) % 2], rank);
      if (live && rank == 0) body.write(step_of(count), sequence, unit, own);
      if (live && rank == 1 && Body::kCell == Cell::kLstm)
        body.write(step_of(count), sequence, kHidden + unit, c);
    }
  }
};

template <class Body, class Layer, int kCluster>
__global__ void __launch_bounds__(Layer::kThreads, 1) resident_recurrent_kernel(const Body body) {
  __shared__ Layer layer;
  pdl_launch_dependents_and_wait();
  layer.start(body, blockIdx.x / kCluster);
  layer.run(body, blockIdx.x / kCluster);
  // No block may leave while what it sent is still on its way.
  __syncwarp();
  sync_cluster_before_exit();
}

template <class Body, int kCluster, int kThreadsPerRow>
class ResidentRecurrent : public Step {
  using Layer = ResidentLayer<Body, kCluster, kThreadsPerRow>;

 public:
  void prepare(const Binding& binding) override { body_ = Body::bind(binding); }

  void launch(cudaStream_t stream) const override {
    const unsigned blocks = body_.steps() ? body_.batch() * kCluster : 0;
    launch_pdl(resident_recurrent_kernel<Body, Layer, kCluster>, {blocks, Layer::kThreads, 0, kCluster},
               stream, body_);
  }

 private:
  Body body_{};
};

}  // namespace stitch::sm90
