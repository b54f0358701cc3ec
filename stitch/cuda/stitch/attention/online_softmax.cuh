// FlashAttention's online softmax, on the two rows that a thread holds of an accumulator (ptx/mma_sync.cuh).
#pragma once

#include <stitch/attention/problem.cuh>

namespace stitch {

// Within a factor of √2.
constexpr float nearest_power_of_two(float value) {
  float power = 1;
  while (power < value * 0.7071f) power *= 2;
  while (power > value * 1.4143f) power /= 2;
  return power;
}

template <class Body>
struct OnlineSoftmax {
  // Where they can, scores stay unscaled, and the scale is folded into the exponent's one multiply-add.
  // A finite mask such as the lowest float would overflow there, and in full float32 its rounding would show.
  static constexpr bool kFoldsScale = Body::kSoftmax && !Body::kShapesScores && Body::kMask != Mask::kFloat &&
                                      Body::kScale > 0 && !kIsEmulated<Body>;
  static constexpr float kToExponent = (kFoldsScale ? Body::kScale : 1.0f) * 1.44269504088896340736f;
  // The folded offset is rounded. Past this size, that error alone could overflow the largest weight, so the
  // scale becomes a power of two, which is exact. Neighbouring floats there already differ twofold in weight.
  static constexpr float kHugeScore = 0x1p24f / kToExponent, kExactScale = nearest_power_of_two(kToExponent);

  float row_max[2] = {-INFINITY, -INFINITY};
  float row_sum[2] = {0, 0};  // this thread's columns only, until `finish`

  // The factor that takes probabilities relative to the maximum `from` to ones relative to `to`.
  STITCH_DEVICE static float rescale_factor(float from, float to) {
    return from == to ? 1.0f : fast_exp2((from - to) * kToExponent);
  }

  template <int N>
  STITCH_DEVICE static void modify_scores(float (&products)[N]) {
    if constexpr (!kFoldsScale) {
#pragma unroll
      for (int i = 0; i < N; ++i) products[i] = score_of<Body>(products[i]);
    }
  }

  // `at_edge` says that some key of the tile lies past the end or, if causal, past a query.
  // `heads` and `queries` name the thread's two rows, and must be in range.
  template <int N>
  STITCH_DEVICE static void apply_masks(const Body& body, float (&scores)[N], bool at_edge, int batch,
                                        const int (&heads)[2], const int (&queries)[2], int first_key,
                                        int keys) {
    const int own_key = first_key + threadIdx.x % 4 * 2;
    const auto mask = [&](int i, int key) {
      scores[i] = masked(body, scores[i], batch, heads[i / 2 % 2], queries[i / 2 % 2], key);
    };
    // Unclamped, the keys lie at constant offsets, and a mask's loads need no arithmetic of their own.
    if (!at_edge) {
#pragma unroll
      for (int i = 0; i < N; ++i) mask(i, assume_nonnegative<int>(own_key) + i / 4 * 8 + i % 2);
      return;
    }
#pragma unroll
    for (int i = 0; i < N; ++i) mask(i, min_of(own_key + i / 4 * 8 + i % 2, keys - 1));
    hide_past_edge(scores, queries, first_key, keys);
  }

  template <int N>
  STITCH_DEVICE static void hide_past_edge(float (&scores)[N], const int (&queries)[2], int first_key,
                                           int keys) {
    const int own_key = first_key + threadIdx.x % 4 * 2;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const int visible = (Body::kCausal ? min_of(keys, queries[i / 2 % 2] + 1) : keys) - own_key;
      if (i / 4 * 8 + i % 2 >= visible) scores[i] = kHiddenScore<Body>;
    }
  }

  // Turns a tile's scores into unnormalised probabilities, and gives the factor that rescales earlier
  // results.
  template <int N>
  STITCH_DEVICE void update(float (&scores)[N], float (&rescale)[2])
    requires(Body::kSoftmax)
  {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float new_max = row_max[half];
#pragma unroll
      for (int i = 2 * half; i < N; i += 4) new_max = fmaxf(new_max, fmaxf(scores[i], scores[i + 1]));
      new_max = fmaxf(new_max, shuffle_xor(new_max, 1));
      new_max = fmaxf(new_max, shuffle_xor(new_max, 2));
      rescale[half] = rescale_factor(row_max[half], new_max);
      row_max[half] = new_max;
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float base = row_max[half] == -INFINITY ? 0.0f : row_max[half];
      const float scale = fabsf(base) < kHugeScore ? kToExponent : kExactScale, offset = -base * scale;
      row_sum[half] *= rescale[half];
#pragma unroll
      for (int i = 0; i < N / 2; ++i) {
        float& score = scores[i / 2 * 4 + 2 * half + i % 2];
        score = fast_exp2(kFoldsScale ? fmaf(score, scale, offset) : (score - base) * kToExponent);
        row_sum[half] += score;
      }
    }
  }

  template <int N>
  STITCH_DEVICE void update(float (&)[N], float (&rescale)[2])
    requires(!Body::kSoftmax)
  {
    rescale[0] = rescale[1] = 1;
  }

  STITCH_DEVICE void finish() {
#pragma unroll
    for (float& part : row_sum) {
      part += shuffle_xor(part, 1);
      part += shuffle_xor(part, 2);
    }
  }
};

template <int N>
STITCH_DEVICE void scale_rows(float (&accumulator)[N], const float (&rescale)[2]) {
#pragma unroll
  for (int i = 0; i < N; ++i) accumulator[i] *= rescale[i / 2 % 2];
}

}  // namespace stitch
