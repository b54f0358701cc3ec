// A causal depthwise convolution along tokens (ops.ShortConvolution). Beside sequences.cuh's, a `Body` has:
//   kChannels, kTaps, kKept, kSilu, kWeightsAreFixed, kWeightsAreDense
//   x(batch, token, channel);  weight(channel, tap);  bias(channel);  outputs(batch, token, channel)
#pragma once

#include <stitch/ptx/mma_sync.cuh>
#include <stitch/stateful/sequences.cuh>

namespace stitch {

// A thread takes `kWidth` channels of a tile of tokens. Only a sequence's first tile reads the old state,
// so that tile also writes the new one.
template <class Body, int kWidth, int kTokens, int kBlock>
__global__ void __launch_bounds__(kBlock) short_convolution_kernel(const Body body) {
  constexpr int kTaps = Body::kTaps, kKept = Body::kKept, kWeights = kWidth * kTaps;
  static_assert(kTokens >= kTaps - 1);
  using Channels = Vec<float, kWidth>;
  const int wanted = (blockIdx.y * kBlock + threadIdx.x) * kWidth;
  const int channel = min_of(wanted, Body::kChannels - kWidth);

  pdl_launch_dependents();
  if constexpr (Body::kHasStates && !Body::kIsPacked)
    if (int(blockIdx.x) < body.rows())
      prefetch_to_l2(body.states() + (int64_t(blockIdx.x) * Body::kChannels + channel) * kKept);
  if constexpr (!Body::kWeightsAreFixed) pdl_wait();
  const auto weights = [&] {
    if constexpr (Body::kWeightsAreDense)
      return load<kWeights, kWeights & -kWeights>(body.weight(channel, 0));
    else
      return per_element<kWeights>([&](int n) { return load(body.weight(channel + n / kTaps, n % kTaps)); });
  }();
  const Channels bias = per_element<kWidth>([&](int n) { return load(body.bias(channel + n)); });
  if constexpr (Body::kWeightsAreFixed) pdl_wait();

  int first;
  const Sequence sequence = TokenTiles<kTokens>::find(body, blockIdx.x, first);
  if (wanted != channel || (Body::kIsPacked && first >= sequence.end)) return;
  const int64_t state = (int64_t(sequence.row) * Body::kChannels + channel) * kKept;
  const auto input = [&](int token) -> Channels {
    if (token >= sequence.start) return load<kWidth>(body.x(sequence.batch, token, channel));
    if constexpr (Body::kHasStates) {
      const auto* past = body.states() + state + (kKept + token - sequence.start);
      if (sequence.resumes) return per_element<kWidth>([&](int n) { return load(past + n * kKept); });
    }
    return 0.0f;
  };

  // All loads come first, since the compiler cannot move one past a store.
  Channels window[kTaps - 1 + kTokens];
#pragma unroll
  for (int n = 0; n < kTaps - 1; ++n) window[n] = input(first + n - (kTaps - 1));
#pragma unroll
  for (int n = 0; n < kTokens; ++n) {
    const bool is_inside = first + n < sequence.end;
    window[kTaps - 1 + n] =
        is_inside ? load<kWidth>(body.x(sequence.batch, first + n, channel)) : Channels(0);
  }
  if constexpr (Body::kGivesStates) {
    if (first == sequence.start) {
      const auto kept = per_element<kKept>([&](int n) { return input(sequence.end - kKept + n); });
#pragma unroll
      for (int n = 0; n < kWidth * kKept; ++n)
        store(body.new_states() + state + n, kept[n % kKept][n / kKept]);
    }
  }
  if constexpr (Body::kGivesOutputs) {
#pragma unroll
    for (int token = 0; token < kTokens; ++token) {
      if (first + token >= sequence.end) break;
      const Channels sums = per_element<kWidth>([&](int n) {
        float sum = bias[n];
#pragma unroll
        for (int tap = 0; tap < kTaps; ++tap) sum += weights[n * kTaps + tap] * window[token + tap][n];
        return Body::kSilu ? op::silu(sum) : sum;
      });
      store<kWidth>(body.outputs(sequence.batch, first + token, channel), sums);
    }
  }
}

// With a token or so for each sequence, a thread takes one channel, so that more of them share the states.
template <class Body, int kWidth, int kTokens>
class ShortConvolutionStep : public Step {
  static constexpr int kBlock = 128;

 public:
  void prepare(const Binding& binding) override { body_ = Body::bind(binding); }

  void launch(cudaStream_t stream) const override {
    if (body_.tokens() <= (Body::kIsPacked ? body_.rows() : 1))
      start<1, max_of(Body::kTaps, 4)>(stream);
    else
      start<kWidth, kTokens>(stream);
  }

 private:
  template <int kChannels, int kTile>
  void start(cudaStream_t stream) const {
    const dim3 grid(TokenTiles<kTile>::count(body_), ceil_div(Body::kChannels, kChannels * kBlock));
    launch_pdl(short_convolution_kernel<Body, kChannels, kTile, kBlock>, {grid, kBlock}, stream, body_);
  }

  Body body_{};
};

}  // namespace stitch
