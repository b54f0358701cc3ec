// Chooses each sequence's next token from its logits, and appends it to the sequence's history.
// runtime/generation/sampling.py defines the result, and mirrors `Settings` and `Call`.
//
// A block takes one row of logits, and never sorts it. A draw is an exponential race: the token with the
// largest probability / Exp(1) wins. Top-k is a bisection. For top-p, a winner outside the nucleus rules out
// itself and every less likely token, and the same race is judged again among the rest.
#include <stitch/common/reduce.cuh>

namespace {

using namespace stitch;

constexpr int kBlock = 1024;
constexpr uint8_t kSeen = 1, kEnds = 2;

struct Settings {
  double temperature, top_k, top_p, min_p, repetition_penalty, min_length, seed;
};

struct Call {
  const void* logits;                         // [count or more, vocabulary]
  const int64_t *outputs, *rows, *positions;  // the decoder's inputs
  const Settings* settings;                   // [cache rows]
  uint8_t* marks;                             // [cache rows, vocabulary]
  int64_t* history;                           // [cache rows, length]
  int64_t* results;                           // [count], which the host reads
  int64_t count, vocabulary, length;
  int64_t dtype;  // 0 for float32, 1 for float16, 2 for bfloat16
};

using Block = RowGroup<kBlock, kBlock, true>;

STITCH_DEVICE uint32_t mix(uint32_t x) {
  x = (x ^ x >> 16) * 0x85ebca6bu;
  x = (x ^ x >> 13) * 0xc2b2ae35u;
  return x ^ x >> 16;
}

// One Exp(1) variate for each token, which depends on the seed and the position alone.
struct Noise {
  uint32_t first, second;

  STITCH_DEVICE Noise(uint64_t seed, uint32_t position)
      : first(mix(mix(position) + uint32_t(seed))), second(mix(first + uint32_t(seed >> 32))) {}

  STITCH_DEVICE float operator()(uint32_t token) const {
    const float u = (float(mix(mix(token ^ first) + second)) + 0.5f) * 0x1p-32f;
    // Small ones win the race, and there the hardware's logarithm has few digits.
    return u < 0x1p-5f ? u * (1 + u * (0.5f + u * (1 / 3.0f + u * 0.25f))) : -__logf(1 - u);
  }
};

// Unsigned integers in the order of the floats.
STITCH_DEVICE uint32_t rank_of(float x) {
  return x < 0 ? ~__float_as_uint(x) : __float_as_uint(x) | 1u << 31;
}
STITCH_DEVICE float float_of(uint32_t rank) { return __uint_as_float(rank >> 31 ? rank ^ 1u << 31 : ~rank); }

// The largest threshold in [low, high] that `k` values reach, or `low`.
template <class CountFrom>
STITCH_DEVICE float kth_largest(int k, float low, float high, CountFrom count_from) {
  uint32_t from = rank_of(low), to = rank_of(high);
  while (from < to) {
    const uint32_t middle = to - (to - from) / 2;
    const int count = count_from(float_of(middle));
    if (count == k) return float_of(middle);
    count > k ? from = middle : to = middle - 1;
  }
  return float_of(from);
}

// A thread's share of a row of scores: every `kBlock`-th vector of `kWidth`.
template <class T, int kWidth>
struct Scores {
  const T* logits;
  const uint8_t* marks;
  int vectors;
  float penalty;
  bool bans_ends;
  // Bit `i % 64` is clear once the thread's `i`-th vector is known to hold no candidate.
  uint64_t live = ~uint64_t(0);

  STITCH_DEVICE Vec<float, kWidth> vector(int number) const {
    Vec<float, kWidth> scores = load<kWidth>(logits + number * kWidth);
    if (penalty == 1 && !bans_ends) return scores;
    const auto own = load<kWidth>(marks + number * kWidth);
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      if (own[i] & kSeen) scores[i] = scores[i] < 0 ? scores[i] * penalty : scores[i] / penalty;
      if (own[i] & kEnds && bans_ends) scores[i] = -INFINITY;
    }
    return scores;
  }

  // The thread's largest score, with NaN above all, and the first vector that has it.
  STITCH_DEVICE Indexed<float> best_vector() const {
    auto best = Argmax<float>::identity();
#pragma unroll 4
    for (int number = threadIdx.x; number < vectors; number += kBlock) {
      const auto scores = vector(number);
      float largest = scores[0];
#pragma unroll
      for (int i = 1; i < kWidth; ++i) largest = op::maximum(largest, scores[i]);
      best = Argmax<float>::combine(best, {largest, number});
    }
    return best;
  }

  STITCH_DEVICE int best_token_in(int number) const {
    const auto scores = vector(number);
    auto best = Argmax<float>::identity();
#pragma unroll
    for (int i = 0; i < kWidth; ++i) best = Argmax<float>::combine(best, {scores[i], i});
    return number * kWidth + int(best.index);
  }

  // Calls `visit(token, score)` for each score from `floor` up. With `kDrops`, later calls skip the others.
  template <bool kDrops = false, class Visit>
  STITCH_DEVICE void for_each(float floor, Visit visit) {
    const int own = ceil_div(vectors - int(threadIdx.x), kBlock);
    uint64_t found = 0;
    for (uint64_t left = own < 64 ? live & ((uint64_t(1) << own) - 1) : live; left; left &= left - 1) {
      for (int i = __ffsll(left) - 1; i < own; i += 64) {
        const int number = i * kBlock + threadIdx.x;
        const auto scores = vector(number);
#pragma unroll
        for (int element = 0; element < kWidth; ++element) {
          if (scores[element] < floor) continue;
          if constexpr (kDrops) found |= left & -left;
          visit(number * kWidth + element, scores[element]);
        }
      }
    }
    if constexpr (kDrops) live = found;
  }
};

// The lowest score that top-k keeps. The threads' own maxima give a bound, which few other scores pass.
template <class Scores>
STITCH_DEVICE float top_k_floor(const Block& block, Scores& scores, int k, float own_top, float top) {
  const float bound =
      kth_largest(k, -INFINITY, top, [&](float x) { return __syncthreads_count(own_top >= x); });
  scores.template for_each<true>(bound, [](int, float) {});
  return kth_largest(k, bound, top, [&](float x) {
    int count = 0;
    scores.for_each(x, [&](int, float) { ++count; });
    return block.total<Sum<int>>(count);
  });
}

template <class Scores>
STITCH_DEVICE int draw(const Block& block, Scores& scores, const Settings& settings, const Noise& noise,
                       float floor, float top) {
  const float to_exponent = min_of(1.44269504088896340736 / settings.temperature, 1e38);
  const float min_p = settings.min_p, top_p = settings.top_p;
  const auto weight = [&](float score) { return fast_exp2((score - top) * to_exponent); };
  for (float nucleus = -1;;) {
    float mass = 0, fastest = -1, own_score = 0;
    int own_token = 0;
    scores.for_each(floor, [&](int token, float score) {
      const float own = weight(score), speed = __fdividef(own, noise(token));
      mass += own;
      if (speed > fastest && own >= min_p && own > 0) fastest = speed, own_token = token, own_score = score;
    });
    const int64_t packed = int64_t(own_token) << 32 | __float_as_uint(own_score);
    const int64_t winner = block.total<Argmax<float>>(Indexed<float>{fastest, packed}).index;
    const float score = __uint_as_float(uint32_t(winner));
    if (top_p >= 1 || score == top) return int(winner >> 32);
    if (nucleus < 0) nucleus = top_p * block.total<Sum<float>>(mass);
    floor = float_of(rank_of(score) + 1);
    float likelier = 0;
    scores.template for_each<true>(floor, [&](int, float other) { likelier += weight(other); });
    if (block.total<Sum<float>>(likelier) < nucleus) return int(winner >> 32);
  }
}

template <class T, int kWidth>
__global__ void __launch_bounds__(kBlock) sample_kernel(const Call call) {
  pdl_wait();
  const Block block(gridDim.x);
  const int64_t output = call.outputs[blockIdx.x], row = call.rows[output], position = call.positions[output];
  const Settings settings = call.settings[row];
  uint8_t* marks = call.marks + row * call.vocabulary;
  Scores<T, kWidth> scores{static_cast<const T*>(call.logits) + blockIdx.x * call.vocabulary, marks,
                           int(call.vocabulary / kWidth), float(settings.repetition_penalty),
                           position + 1 < settings.min_length};
  const Indexed<float> own = scores.best_vector(), best = block.total<Argmax<float>>(own);
  const bool can_draw = fabsf(best.value) < INFINITY;
  int token;
  if (settings.temperature == 0 || !can_draw) {
    token = scores.best_token_in(int(best.index));
  } else {
    const bool has_top_k = 0 < settings.top_k && settings.top_k < call.vocabulary;
    const float floor =
        has_top_k ? top_k_floor(block, scores, int(settings.top_k), own.value, best.value) : -INFINITY;
    token = draw(block, scores, settings, Noise(uint64_t(settings.seed), position), floor, best.value);
  }
  __syncthreads();
  if (threadIdx.x != 0) return;
  call.history[row * call.length + position + 1] = token;
  if (scores.penalty != 1) marks[token] |= kSeen;
  call.results[blockIdx.x] = settings.temperature == 0 || can_draw ? token : -1;
}

template <class T>
void launch_for(const Call& call, cudaStream_t stream) {
  launch_pdl(call.vocabulary % 8 ? sample_kernel<T, 1> : sample_kernel<T, 8>, {unsigned(call.count), kBlock},
             stream, call);
}

// Gives 0, or else 1 and a message of at most `error_bytes`.
template <class Work>
int status_of(Work work, char* error, size_t error_bytes) {
  try {
    work();
    return 0;
  } catch (const Error& failure) {
    snprintf(error, error_bytes, "%s", failure.what());
    return 1;
  }
}

}  // namespace

extern "C" __attribute__((visibility("default"))) int stitch_sample_1(const void* call, cudaStream_t stream,
                                                                      char* error, size_t error_bytes) {
  const Call& own = *static_cast<const Call*>(call);
  const auto launch = own.dtype == 0   ? launch_for<float>
                      : own.dtype == 1 ? launch_for<fp16>
                                       : launch_for<bf16>;
  return status_of([&] { launch(own, stream); }, error, error_bytes);
}

extern "C" __attribute__((visibility("default"))) int stitch_upload_1(void* target, const void* source,
                                                                      size_t bytes, cudaStream_t stream,
                                                                      char* error, size_t error_bytes) {
  const auto copy = [&] {
    check(cudaMemcpyAsync(target, source, bytes, cudaMemcpyHostToDevice, stream), "copying to the device");
  };
  return status_of(copy, error, error_bytes);
}
