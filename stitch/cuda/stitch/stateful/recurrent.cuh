// Linear attention (ops.LinearAttention) token by token, with the state in registers and all in float32.
// Beside sequences.cuh's, a `Body` has:
//   kGroups, kHeads, kKeys, kValues, kDelta, kKeysFirst, kGatesByKey, kRatesByKey, kNormalizes, kEpsilon,
//   kScale q and k(batch, token, group, key);  v and outputs(batch, token, head, value) strengths(batch,
//   token, head);  gates(batch, token, head, key);  rates(head, key)
//   kGated, and then skips(head) and z(batch, token, head, value)
#pragma once

#include <stitch/ptx/mma_sync.cuh>
#include <stitch/stateful/sequences.cuh>

namespace stitch {

constexpr float kLog2OfE = 1.4426950408889634f;

template <class Body>
STITCH_DEVICE int64_t state_offset(int row, int head, int key, int value) {
  const int within = Body::kKeysFirst ? key * Body::kValues + value : value * Body::kKeys + key;
  return (int64_t(row) * Body::kHeads + head) * (Body::kKeys * Body::kValues) + within;
}

// A block's share of a `[kRows][kColumns]` tile on its way to shared memory. It waits in its stored type,
// since a conversion would stall until the load is done.
template <class T, int kRows, int kColumns, int kBlock>
struct StagedTile {
  T held[ceil_div(kRows * kColumns, kBlock)];

  // Calls `f(element, row, column)` for this thread's elements of the first `rows`.
  template <class F>
  STITCH_DEVICE void each(int rows, F f) {
#pragma unroll
    for (int n = 0; n < ceil_div(kRows * kColumns, kBlock); ++n) {
      const unsigned at = n * kBlock + threadIdx.x;
      if (at < unsigned(rows * kColumns)) f(held[n], int(at / kColumns), int(at % kColumns));
    }
  }
};

template <class Pointer>
using Pointee = std::remove_cv_t<std::remove_pointer_t<Pointer>>;

template <int kLanes, int kStride>
STITCH_DEVICE float sum_over_lanes(float x) {
#pragma unroll
  for (int distance = 1; distance < kLanes; distance *= 2) x += shuffle_xor(x, distance * kStride);
  return x;
}

// Sums each of `x` over `kLanes` lanes that lie `kStride` apart. At each exchange a lane gives up half its
// values, while it has several. Then it calls `f(place in x, sum)` for those that are left to it alone.
template <int kLanes, int kStride, int N, class F>
STITCH_DEVICE void reduce_scatter(const Vec<float, N>& x, int lane, int first, F f) {
  if constexpr (kLanes == 1) {
#pragma unroll
    for (int n = 0; n < N; ++n) f(first + n, x[n]);
  } else if constexpr (N == 1) {
    const float sum = sum_over_lanes<kLanes, kStride>(x[0]);
    if (lane % kLanes == 0) f(first, sum);
  } else {
    const bool is_upper = lane & kLanes / 2;
    const auto kept = per_element<N / 2>([&](int n) {
      return (is_upper ? x[n + N / 2] : x[n]) +
             shuffle_xor(is_upper ? x[n] : x[n + N / 2], kLanes / 2 * kStride);
    });
    reduce_scatter<kLanes / 2, kStride>(kept, lane, first + is_upper * N / 2, f);
  }
}

// A column is one value of one head. `kLanes` threads of a warp share the keys of `kColumns` columns, and a
// block takes neighbouring columns of one group. It stages `kTokens` tokens while it works on those before.
template <class Body, int kLanes, int kColumns, int kTokens>
class RecurrentAttention {
 public:
  static constexpr int kBlock = 128, kBlockColumns = kBlock / kLanes * kColumns;
  static constexpr int kGroupHeads = Body::kHeads / Body::kGroups;
  static constexpr int kGroupBlocks = ceil_div(kGroupHeads * Body::kValues, kBlockColumns);

  STITCH_DEVICE static void run(const Body& body) {
    __shared__ Shared shared;
    RecurrentAttention block(body, shared);
    const int number = blockIdx.x / (Body::kGroups * kGroupBlocks);
    pdl_launch_dependents();
    if constexpr (Body::kHasStates && !Body::kIsPacked)
      block.each_state_vector(number, [&]<int>(int64_t at, auto) { prefetch_to_l2(body.states() + at); });
    pdl_wait();
    const Sequence sequence = sequence_at(body, number);
    if (!Body::kIsPacked || sequence.start < sequence.end) block.advance(sequence);
  }

 private:
  static constexpr int kKeys = Body::kKeys, kValues = Body::kValues;
  // A thread's keys come in runs of four.
  static constexpr int kOwnKeys = ceil_div(kKeys, 4 * kLanes) * 4, kPaddedKeys = kOwnKeys * kLanes;
  static constexpr int kBlockHeads =
      kValues % kBlockColumns == 0 ? 1 : (kBlockColumns - 1) / kValues + (kBlockColumns % kValues ? 2 : 1);
  static constexpr int kGates = Body::kGatesByKey ? kPaddedKeys : 1;
  // Then each element has a decay of its own, which is not worth staging.
  static constexpr bool kDecaysLate = Body::kRatesByKey && !Body::kGatesByKey;
  // Neighbouring threads take what is adjacent in a state's memory: columns, or else keys.
  static constexpr int kLaneStride = Body::kKeysFirst ? 32 / kLanes : 1;
  // The tokens whose outputs are summed over the lanes together, which takes fewer shuffles.
  static constexpr int kAtOnce = kTokens < 8 ? 1 : kColumns > 1 ? 4 : 8;
  static_assert(kValues % kColumns == 0);

  struct alignas(16) Shared {
    float q[kTokens][kPaddedKeys], k[kTokens][kPaddedKeys], v[kTokens][kBlockColumns];
    float decays[kTokens][kBlockHeads * kGates], strengths[kTokens][kBlockHeads];
    float norms[kTokens][2], z[Body::kGated ? kTokens : 1][kBlockColumns];
  };

  using Values = Vec<float, kColumns>;
  using Keys = Vec<float, kOwnKeys>;
  using Value = Pointee<decltype(Body{}.v(0, 0, 0, 0))>;

  const Body& body_;
  Shared& shared_;
  const int group_ = blockIdx.x / kGroupBlocks % Body::kGroups, lane_ = threadIdx.x / kLaneStride % kLanes;
  const int slot_ = threadIdx.x / (kLanes * kLaneStride) * kLaneStride + threadIdx.x % kLaneStride;
  // Columns count through all heads. A thread past its group's end repeats the last ones, and writes nothing.
  const int end_ = (group_ + 1) * kGroupHeads * kValues;
  const int first_ = group_ * kGroupHeads * kValues + blockIdx.x % kGroupBlocks * kBlockColumns;
  const bool is_live_ = first_ + slot_ * kColumns < end_;
  const int column_ = min_of(first_ + slot_ * kColumns, end_ - kColumns);
  const int head_ = column_ / kValues, value_ = column_ % kValues;
  float state_[kOwnKeys][kColumns] = {};
  Keys own_rates_;
  float skip_ = 0;
  StagedTile<Pointee<decltype(Body{}.q(0, 0, 0, 0))>, kTokens, kPaddedKeys, kBlock> q_;
  StagedTile<Pointee<decltype(Body{}.k(0, 0, 0, 0))>, kTokens, kPaddedKeys, kBlock> k_;
  StagedTile<Value, kTokens, kBlockColumns, kBlock> v_, z_;
  StagedTile<float, kTokens, kBlockHeads * kGates, kBlock> rates_;
  StagedTile<Pointee<decltype(Body{}.gates(0, 0, 0, 0))>, kTokens, kBlockHeads * kGates, kBlock> gates_;
  StagedTile<Pointee<decltype(Body{}.strengths(0, 0, 0))>, kTokens, kBlockHeads, kBlock> strengths_;

  STITCH_DEVICE RecurrentAttention(const Body& body, Shared& shared) : body_(body), shared_(shared) {}

  STITCH_DEVICE int key_of(int own) const { return (own / 4 * kLanes + lane_) * 4 + own % 4; }
  STITCH_DEVICE int head_of(int staged) const { return min_of(first_ / kValues + staged, Body::kHeads - 1); }
  STITCH_DEVICE static int inside(int key) { return kPaddedKeys == kKeys ? key : min_of(key, kKeys - 1); }

  // A bias in a decay near 1 adds up over many tokens, which only a 16-bit result hides.
  STITCH_DEVICE static float decay_of(float log) {
    if constexpr (kIsHalf<Value>) return fast_exp2(log * kLog2OfE);
    return log > -0.5f ? 1 + op::expm1(log) : op::exp(log);
  }

  // Calls `f<width>(offset, element)` for each run of the thread's state that is contiguous in memory.
  template <class F>
  STITCH_DEVICE void each_state_vector(int row, F f) {
    constexpr int kRun = Body::kKeysFirst || kKeys % 4 ? 1 : 4, kAcross = Body::kKeysFirst ? kColumns : 1;
#pragma unroll
    for (int own = 0; own < kOwnKeys; own += kRun) {
#pragma unroll
      for (int column = 0; column < kColumns; column += kAcross) {
        if (kPaddedKeys != kKeys && key_of(own) >= kKeys) continue;
        f.template operator()<kRun * kAcross>(
            state_offset<Body>(row, head_, key_of(own), value_ + column),
            [&](int n) -> float& { return Body::kKeysFirst ? state_[own][n] : state_[own + n][column]; });
      }
    }
  }

  STITCH_DEVICE void advance(const Sequence& sequence) {
    const auto count_from = [&](int token) { return min_of(sequence.end - token, kTokens); };
    fetch(sequence.batch, sequence.start, count_from(sequence.start));
    if constexpr (kDecaysLate) {
      own_rates_ =
          per_element<kOwnKeys>([&](int own) { return load(body_.rates(head_, inside(key_of(own)))); });
    } else {
      rates_.each(count_from(sequence.start), [&](float& x, int, int at) {
        x = load(body_.rates(head_of(at / kGates), Body::kRatesByKey ? inside(at % kGates) : 0));
      });
    }
    if constexpr (Body::kGated) skip_ = load(body_.skips(head_));
    if constexpr (Body::kHasStates) {
      if (sequence.resumes) {
        each_state_vector(sequence.row, [&]<int kWidth>(int64_t at, auto element) {
          const auto values = load<kWidth>(body_.states() + at);
#pragma unroll
          for (int n = 0; n < kWidth; ++n) element(n) = values[n];
        });
      }
    }
    for (int first = sequence.start; first < sequence.end; first += kTokens) {
      const int count = count_from(first);
      publish(count);
      __syncthreads();
      if (first + kTokens < sequence.end) fetch(sequence.batch, first + kTokens, count_from(first + kTokens));
      if constexpr (Body::kNormalizes) find_norms(count);
      int token = 0;
      for (; token + kAtOnce <= count; token += kAtOnce) steps<kAtOnce>(sequence.batch, first, token);
#pragma unroll 1
      for (; kAtOnce > 1 && token < count; ++token) steps<1>(sequence.batch, first, token);
      __syncthreads();
    }
    if constexpr (Body::kGivesStates) {
      if (!is_live_) return;
      each_state_vector(sequence.row, [&]<int kWidth>(int64_t at, auto element) {
        store<kWidth>(body_.new_states() + at, per_element<kWidth>([&](int n) { return element(n); }));
      });
    }
  }

  STITCH_DEVICE void fetch(int batch, int first, int count) {
    q_.each(count,
            [&](auto& x, int token, int key) { x = *body_.q(batch, first + token, group_, inside(key)); });
    k_.each(count,
            [&](auto& x, int token, int key) { x = *body_.k(batch, first + token, group_, inside(key)); });
    const auto column = [&](int own) { return min_of(first_ + own, end_ - 1); };
    v_.each(count, [&](auto& x, int token, int own) {
      x = *body_.v(batch, first + token, column(own) / kValues, column(own) % kValues);
    });
    if constexpr (Body::kGated) {
      z_.each(count, [&](auto& x, int token, int own) {
        x = *body_.z(batch, first + token, column(own) / kValues, column(own) % kValues);
      });
    }
    gates_.each(count, [&](auto& x, int token, int at) {
      x = *body_.gates(batch, first + token, head_of(at / kGates), inside(at % kGates));
    });
    strengths_.each(
        count, [&](auto& x, int token, int at) { x = *body_.strengths(batch, first + token, head_of(at)); });
  }

  STITCH_DEVICE void publish(int count) {
    gates_.each(count, [&](const auto& x, int token, int at) {
      shared_.decays[token][at] = kDecaysLate ? widen(x) : decay_of(widen(x) * rates_.held[&x - gates_.held]);
    });
    if constexpr (Body::kGated)
      z_.each(count, [&](auto x, int token, int own) { shared_.z[token][own] = op::silu(widen(x)); });
    q_.each(count, [&](auto x, int token, int key) { shared_.q[token][key] = key < kKeys ? widen(x) : 0; });
    k_.each(count, [&](auto x, int token, int key) { shared_.k[token][key] = key < kKeys ? widen(x) : 0; });
    v_.each(count, [&](auto x, int token, int own) { shared_.v[token][own] = widen(x); });
    strengths_.each(count, [&](auto x, int token, int at) { shared_.strengths[token][at] = widen(x); });
  }

  STITCH_DEVICE Keys own_keys(const float* all) const {
    Keys keys;
#pragma unroll
    for (int own = 0; own < kOwnKeys; own += 4) {
      const auto run = load<4>(all + key_of(own));
#pragma unroll
      for (int n = 0; n < 4; ++n) keys[own + n] = run[n];
    }
    return keys;
  }

  STITCH_DEVICE void find_norms(int count) {
    for (int row = threadIdx.x / 32; row < 2 * count; row += kBlock / 32) {
      const float* x = row % 2 ? shared_.k[row / 2] : shared_.q[row / 2];
      float sum = 0;
#pragma unroll
      for (int key = threadIdx.x % 32; key < kKeys; key += 32) sum += x[key] * x[key];
      sum = sum_over_lanes<32, 1>(sum);
      if (threadIdx.x % 32 == 0) shared_.norms[row / 2][row % 2] = op::rsqrt(sum + Body::kEpsilon);
    }
    __syncthreads();
  }

  // The factor of a token's q, or its k.
  STITCH_DEVICE float norm(int token, bool of_k) const {
    return Body::kNormalizes ? shared_.norms[token][of_k] : 1;
  }

  // The part of `x @ state` that the thread's own keys give.
  STITCH_DEVICE float times_state(const Keys& x, int column) const {
    float sum = x[0] * state_[0][column];
#pragma unroll
    for (int own = 1; own < kOwnKeys; ++own) sum += x[own] * state_[own][column];
    return sum;
  }

  STITCH_DEVICE void update_state(int token) {
    const int staged = head_ - first_ / kValues;
    const Keys k = own_keys(shared_.k[token]);
    Keys decays = shared_.decays[token][staged * kGates];
    if constexpr (Body::kGatesByKey) decays = own_keys(&shared_.decays[token][staged * kGates]);
#pragma unroll
    for (int own = 0; own < kOwnKeys; ++own) {
      if constexpr (kDecaysLate) decays[own] = decay_of(decays[own] * own_rates_[own]);
#pragma unroll
      for (int column = 0; column < kColumns; ++column) state_[own][column] *= decays[own];
    }
    const Values v = load<kColumns>(&shared_.v[token][column_ - first_]);
    const float strength = norm(token, true) * shared_.strengths[token][staged];
#pragma unroll
    for (int column = 0; column < kColumns; ++column) {
      float update = v[column];
      if constexpr (Body::kDelta)
        update -= norm(token, true) * sum_over_lanes<kLanes, kLaneStride>(times_state(k, column));
      update *= strength;
#pragma unroll
      for (int own = 0; own < kOwnKeys; ++own) state_[own][column] += k[own] * update;
    }
  }

  // Takes `kCount` staged tokens from `start` on. The tile begins at the sequence's token `first`.
  template <int kCount>
  STITCH_DEVICE void steps(int batch, int first, int start) {
    Vec<float, kCount * kColumns> parts;
#pragma unroll
    for (int n = 0; n < kCount; ++n) {
      update_state(start + n);
      const Keys q = own_keys(shared_.q[start + n]);
#pragma unroll
      for (int column = 0; column < kColumns; ++column) parts[n * kColumns + column] = times_state(q, column);
    }
    if constexpr (Body::kGivesOutputs) {
      reduce_scatter<kLanes, kLaneStride>(parts, lane_, 0, [&](unsigned place, float sum) {
        const int token = start + place / kColumns, column = place % kColumns,
                  own = column_ - first_ + column;
        sum *= Body::kScale * norm(token, false);
        if constexpr (Body::kGated) sum = (sum + skip_ * shared_.v[token][own]) * shared_.z[token][own];
        if (is_live_) store(body_.outputs(batch, first + token, head_, value_ + column), sum);
      });
    }
  }
};

template <class Block, class Body>
__global__ void __launch_bounds__(Block::kBlock) recurrent_attention_kernel(const Body body) {
  Block::run(body);
}

template <class Body, int kLanes, int kColumns, int kTokens>
class RecurrentAttentionStep : public Step {
  using Block = RecurrentAttention<Body, kLanes, kColumns, kTokens>;

 public:
  void prepare(const Binding& binding) override { body_ = Body::bind(binding); }

  void launch(cudaStream_t stream) const override {
    const unsigned blocks = sequence_count(body_) * Body::kGroups * Block::kGroupBlocks;
    // Blocks that start early crowd onto the first SMs to have room, which a long sequence then pays for.
    if (body_.tokens() > 32 + (Body::kIsPacked ? body_.rows() : 0))
      stitch::launch(recurrent_attention_kernel<Block, Body>, {blocks, Block::kBlock}, stream, body_);
    else
      launch_pdl(recurrent_attention_kernel<Block, Body>, {blocks, Block::kBlock}, stream, body_);
  }

 private:
  Body body_{};
};

}  // namespace stitch
