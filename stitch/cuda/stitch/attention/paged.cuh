// Attention over a paged KV cache (ops.PagedAttention): the problem, and a kernel for any types and widths.
//
// Its `Body` holds the step's pointers and sizes, and has:
//   using Element;  static Body bind(const Binding&);  PagedProblem<Body> paged() const;
//   using Cached           the type of keys and values: Element, or e4m3
//   kHeads, kKvHeads, kHeadDim, kValueDim
//   kCacheRows, kRowPages  the shape of the page table
//   kPages, kPageSize      the cache's
//   kWindow                how many keys a token sees at most
//   kScale, kSoftCap       0 for no cap
//   kHasSinks
// It may have `Prefetch ahead() const`.
#pragma once

#include <stitch/attention/problem.cuh>

namespace stitch {

// A tensor of up to three dimensions.
template <class T>
struct Strided {
  T* data;
  int64_t strides[3];

  STITCH_INLINE T* at(int64_t i, int64_t j = 0, int64_t k = 0) const {
    return data + i * strides[0] + j * strides[1] + k * strides[2];
  }
};

// Memory that a later step will read.
struct Prefetch {
  const void* data = nullptr;
  int bytes = 0;
};

// A body as problem.cuh and online_softmax.cuh read it.
template <class Body>
struct PagedScores {
  using Element = typename Body::Element;
  static constexpr int kHeadDim = Body::kHeadDim;
  static constexpr float kScale = Body::kScale;
  static constexpr bool kSoftmax = true, kShapesScores = Body::kSoftCap != 0;
  static constexpr Mask kMask = Mask::kNone;

  STITCH_DEVICE static float score(float scaled) { return Body::kSoftCap * tanhf(scaled / Body::kSoftCap); }
};

template <class Body>
struct PagedProblem {
  using T = typename Body::Element;
  static constexpr int kGroup = Body::kHeads / Body::kKvHeads, kMostKeys = Body::kRowPages * Body::kPageSize;

  Strided<const T> q;
  Strided<const typename Body::Cached> k, v;
  Strided<const int64_t> table, rows, positions;
  Strided<const T> sinks;
  Strided<T> output;
  int tokens;

  // With `kEarly` these bypass L1, so that a read before the PDL wait leaves nothing stale there.
  template <bool kEarly = false>
  STITCH_DEVICE int row_of(int token) const {
    return clamped<kEarly, Body::kCacheRows>(rows.at(token));
  }
  template <bool kEarly = false>
  STITCH_DEVICE int position_of(int token) const {
    return clamped<kEarly, kMostKeys>(positions.at(token));
  }
  template <bool kEarly = false>
  STITCH_DEVICE int64_t slot_of(int row, int key) const {
    return slot_in(entry_of<kEarly>(row, key), key);
  }
  // The two halves of `slot_of`, so that other work can go between the load and its first use.
  template <bool kEarly = false>
  STITCH_DEVICE int64_t entry_of(int row, int key) const {
    const int64_t* entry = table.at(row, unsigned(key) / Body::kPageSize);
    return kEarly ? __ldcg(entry) : *entry;
  }
  STITCH_DEVICE static int64_t slot_in(int64_t entry, int key) {
    const int64_t page = min_of(max_of(entry, 0), Body::kPages - 1);
    return page * Body::kPageSize + unsigned(key) % Body::kPageSize;
  }

  STITCH_DEVICE static int first_key(int position) {
    return Body::kWindow >= kMostKeys ? 0 : max_of(position + 1 - Body::kWindow, 0);
  }

  // What a row's weighted sum is multiplied by. Its weights are relative to the score `row_max`.
  STITCH_DEVICE float normaliser(int head, float row_max, float row_sum) const {
    return 1.0f / (Body::kHasSinks ? row_sum + expf(load(sinks.at(head)) - row_max) : row_sum);
  }

 private:
  template <bool kEarly, int kExtent>
  STITCH_DEVICE static int clamped(const int64_t* index) {
    if constexpr (kExtent == 1) return 0;
    return int(min_of(max_of(kEarly ? __ldcg(index) : *index, 0), kExtent - 1));
  }
};

// A block takes one head of one token, on CUDA cores. Its threads take a key each, and then a column each.
template <class Body, int kBlock>
__global__ void __launch_bounds__(kBlock) paged_attention_kernel(const PagedProblem<Body> problem) {
  constexpr int kColumns = ceil_div(Body::kValueDim, kBlock);
  __shared__ float weights[kBlock];
  __shared__ int64_t slots[kBlock];
  pdl_launch_dependents_and_wait();
  const RowGroup<kBlock, kBlock, true> group(gridDim.x);
  const int token = blockIdx.x / Body::kHeads, head = blockIdx.x % Body::kHeads;
  const int kv_head = head / problem.kGroup, row = problem.row_of(token), last = problem.position_of(token);
  float row_max = -INFINITY, row_sum = 0, acc_o[kColumns] = {};
  for (int first = problem.first_key(last); first <= last; first += kBlock) {
    const int count = min_of(kBlock, last + 1 - first);
    float score = -INFINITY;
    if (group.rank < count) {
      const int64_t slot = slots[group.rank] = problem.slot_of(row, first + group.rank);
      float product = 0;
      for (int i = 0; i < Body::kHeadDim; ++i)
        product += load(problem.q.at(token, head, i)) * load(problem.k.at(kv_head, slot, i));
      score = score_of<PagedScores<Body>>(product);
    }
    const float new_max = fmaxf(row_max, group.template total<Max<float>>(score));
    const float rescale = new_max == row_max ? 1.0f : expf(row_max - new_max);
    weights[group.rank] = expf(score - (new_max == -INFINITY ? 0.0f : new_max));
    row_max = new_max;
    __syncthreads();
    row_sum *= rescale;
    for (int key = 0; key < count; ++key) row_sum += weights[key];
#pragma unroll
    for (int own = 0; own < kColumns; ++own) {
      const int col = own * kBlock + group.rank;
      acc_o[own] *= rescale;
      for (int key = 0; key < count && col < Body::kValueDim; ++key)
        acc_o[own] += weights[key] * load(problem.v.at(kv_head, slots[key], col));
    }
    __syncthreads();
  }
  const float factor = problem.normaliser(head, row_max, row_sum);
#pragma unroll
  for (int own = 0; own < kColumns; ++own) {
    const int col = own * kBlock + group.rank;
    if (col < Body::kValueDim) store(problem.output.at(token, head, col), acc_o[own] * factor);
  }
}

template <class Body, int kBlock>
class PagedAttention : public Step {
 public:
  void prepare(const Binding& binding) override { problem_ = Body::bind(binding).paged(); }

  void launch(cudaStream_t stream) const override {
    launch_pdl(paged_attention_kernel<Body, kBlock>, {unsigned(problem_.tokens) * Body::kHeads, kBlock},
               stream, problem_);
  }

 private:
  PagedProblem<Body> problem_{};
};

}  // namespace stitch
