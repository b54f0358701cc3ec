// What every attention kernel shares: the problem, and its masks.
//
// Its `Body` holds the step's pointers and sizes, and has:
//   using Element;  static Body bind(const Binding&);  Attention<Element> attention() const;
//   kHeadDim             the head dimension
//   kScale, kCausal
//   kMaskedRowsAreNan    what a query that sees no key gives; otherwise zero
//   kShapesScores        if so, `static float score(float)` is applied to each scaled score (a score_mod)
//   kSoftmax             without it, the scores multiply V as they are: a back-to-back GEMM
//   kMask                unless kNone, the type of `mask(batch, head, query, key) const`
// In full float32 it also has kEmulatesFloat32 (attention/emulated.cuh).
#pragma once

#include <stitch/common/reduce.cuh>

namespace stitch {

// A bool mask is true where a query sees a key. A float one is added before a softmax, and otherwise
// multiplies. A bias is added before the function of the scores.
enum class Mask { kNone, kBool, kFloat, kBias };

// Q, K, V or O as [batch, head, position, head dimension], the last contiguous and each row 16-byte aligned.
template <class T>
struct Heads {
  T* data;
  int64_t batch_stride, head_stride, position_stride;

  STITCH_INLINE T* row(int batch, int head, int position) const {
    return data + batch * batch_stride + head * head_stride + position * position_stride;
  }
};

template <class T>
struct Attention {
  Heads<const T> q, k, v;
  Heads<T> output;
  int batch, heads, kv_heads, queries, keys;

  STITCH_INLINE int group() const { return heads / kv_heads; }
  bool is_empty() const { return batch == 0 || queries == 0; }
};

template <class Body>
constexpr bool kIsEmulated = false;
template <class Body>
  requires requires { Body::kEmulatesFloat32; }
constexpr bool kIsEmulated<Body> = Body::kEmulatesFloat32;

// The score of a key that a query does not see.
template <class Body>
constexpr float kHiddenScore = Body::kSoftmax ? -INFINITY : 0.0f;

template <class Body>
STITCH_DEVICE float score_of(float product) {
  if constexpr (Body::kShapesScores && Body::kMask != Mask::kBias)
    return Body::score(product * Body::kScale);
  else
    return product * Body::kScale;
}

template <class Body>
STITCH_DEVICE float masked(const Body& body, float score, int batch, int head, int query, int key) {
  if constexpr (Body::kMask == Mask::kNone)
    return score;
  else if constexpr (Body::kMask == Mask::kBool)
    return body.mask(batch, head, query, key) ? score : kHiddenScore<Body>;
  else if constexpr (Body::kMask == Mask::kBias)
    return Body::score(score + body.mask(batch, head, query, key));
  else if constexpr (Body::kSoftmax)
    return score + body.mask(batch, head, query, key);
  else
    return score * body.mask(batch, head, query, key);
}

template <class Body>
STITCH_DEVICE bool is_visible(const Body& body, int batch, int head, int query, int key) {
  return Body::kMask == Mask::kBias || masked(body, 1.0f, batch, head, query, key) != kHiddenScore<Body>;
}

// What a row's weighted sum is multiplied by, given the sum of its weights.
template <class Body>
STITCH_DEVICE float normaliser(float row_sum) {
  if constexpr (!Body::kSoftmax) return 1.0f;
  return row_sum == 0 && !Body::kMaskedRowsAreNan ? 0.0f : 1.0f / row_sum;
}

// The online softmax of four columns of one row, a key at a time.
template <class Body>
struct KeyByKey {
  Vec<float, 4> acc_o = 0.0f;
  float row_max = -INFINITY, row_sum = 0;

  STITCH_DEVICE void add(float score, const Vec<float, 4>& value) {
    if constexpr (Body::kSoftmax) {
      const float new_max = fmaxf(row_max, score),
                  rescale = new_max == row_max ? 1.0f : expf(row_max - new_max);
      score = expf(score - (new_max == -INFINITY ? 0.0f : new_max));
      acc_o = acc_o * rescale;
      row_sum = row_sum * rescale + score;
      row_max = new_max;
    }
    acc_o = acc_o + value * score;
  }

  STITCH_DEVICE Vec<float, 4> result() const { return acc_o * normaliser<Body>(row_sum); }
};

}  // namespace stitch
