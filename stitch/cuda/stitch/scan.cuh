// An inclusive scan along each line of a tensor. A `Body` for `LoopsStep` calls `scan_line`, and has:
//   length();  kVector, which divides it
//   input(line, chunk);  output(line, chunk, values)      for that many elements
// For `linear_scan_line` it has read(line, position), which gives a gain, addend(line, position) and
// write(line, position, value).
#pragma once

#include <stitch/loops.cuh>

namespace stitch {

template <class T>
struct Logsumexp {
  using Value = T;
  STITCH_DEVICE static T identity() { return lowest<T>(); }
  STITCH_DEVICE static T combine(T a, T b) {
    const T high = op::maximum(a, b), low = op::minimum(a, b);
    return low == high && op::abs(high) == highest<T>() ? high : high + op::log1p(op::exp(low - high));
  }
};

// The exclusive scan over a row's threads, and their total.
template <class Combiner, int kThreadsPerRow, class T>
STITCH_DEVICE Vec<T, 2> scan_group(T own, int rank) {
  Vec<T, 2> result = Combiner::identity();
  result[1] = own;
  if constexpr (kThreadsPerRow > 1) {
#pragma unroll
    for (int distance = 1; distance < min_of(kThreadsPerRow, 32); distance *= 2) {
      const T other = shuffle_xor(result[1], distance);
      if (rank & distance) result[0] = Combiner::combine(other, result[0]);
      result[1] = Combiner::combine(result[1], other);
    }
  }
  if constexpr (kThreadsPerRow > 32) {
    __shared__ T warps[32];
    __syncthreads();
    if (rank % 32 == 0) warps[threadIdx.x / 32] = result[1];
    __syncthreads();
    result[1] = Combiner::identity();
    for (int warp = 0; warp < kThreadsPerRow / 32; ++warp) {
      if (warp == rank / 32) result[0] = Combiner::combine(result[1], result[0]);
      result[1] = Combiner::combine(result[1], warps[(threadIdx.x - rank) / 32 + warp]);
    }
  }
  return result;
}

template <class Body>
STITCH_DEVICE auto chunk_at(int64_t position) {
  return assume_nonnegative<typename Body::Index>(position) / Body::kVector;
}

// The inclusive scan of a thread's own elements, which start at `first`.
template <class Combiner, int kItems, class Body>
STITCH_DEVICE auto scan_items(const Body& body, int64_t line, int64_t first) {
  using T = typename Combiner::Value;
  Vec<T, kItems> items = Combiner::identity();
#pragma unroll
  for (int item = 0; item < kItems; item += Body::kVector) {
    if (first + item >= body.length()) continue;
    const Vec<T, Body::kVector> read = body.input(line, chunk_at<Body>(first + item));
#pragma unroll
    for (int e = 0; e < Body::kVector; ++e) items[item + e] = read[e];
  }
#pragma unroll
  for (int item = 1; item < kItems; ++item) items[item] = Combiner::combine(items[item - 1], items[item]);
  return items;
}

// Writes those `items`, given the total `before` them.
template <class Combiner, class Body, class T, int kItems>
STITCH_DEVICE void write_items(const Body& body, int64_t line, int64_t first, T before,
                               const Vec<T, kItems>& items) {
#pragma unroll
  for (int item = 0; item < kItems; item += Body::kVector) {
    if (first + item >= body.length()) continue;
    body.output(line, chunk_at<Body>(first + item), per_element<Body::kVector>([&](int e) {
                  return Combiner::combine(before, items[item + e]);
                }));
  }
}

template <class Combiner, class Body, int kBlock, int kThreadsPerRow>
STITCH_DEVICE void scan_line(const Body& body, const RowGroup<kBlock, kThreadsPerRow, true>& group) {
  using T = typename Combiner::Value;
  constexpr int kItems = 4;
  T carried = Combiner::identity();
  for (int64_t start = 0; start < body.length(); start += kThreadsPerRow * kItems) {
    const int64_t first = start + group.rank * kItems;
    const auto items = scan_items<Combiner, kItems>(body, group.row, first);
    const Vec<T, 2> others = scan_group<Combiner, kThreadsPerRow>(items[kItems - 1], group.rank);
    if (group.live)
      write_items<Combiner>(body, group.row, first, Combiner::combine(carried, others[0]), items);
    carried = Combiner::combine(carried, others[1]);
  }
}

// h = gain * h + addend, from h = the first addend. Each thread takes a run of the line. It first composes
// its run into one affine map, so that the threads after it know the state that theirs start from.
template <class T, class Body, int kBlock, int kThreadsPerRow>
STITCH_DEVICE void linear_scan_line(const Body& body, const RowGroup<kBlock, kThreadsPerRow, true>& group) {
  const int64_t length = group.live ? body.length() : 0, run = (length + kThreadsPerRow - 1) / kThreadsPerRow;
  const int64_t first = group.rank * run, end = min_of(first + run, length);
  const auto gain_at = [&](int64_t position) { return position ? T(body.read(group.row, position)) : T(0); };
  T state = 0;
  if constexpr (kThreadsPerRow > 1) {
    __shared__ T gains[kBlock], values[kBlock];
    T gain = 1, value = 0;
    for (int64_t position = first; position < end; ++position) {
      gain *= gain_at(position);
      value = gain_at(position) * value + T(body.addend(group.row, position));
    }
    __syncthreads();
    gains[threadIdx.x] = gain, values[threadIdx.x] = value;
    __syncthreads();
    // A run's product of gains may overflow while the state is still zero.
    for (int other = threadIdx.x - group.rank; other < threadIdx.x; ++other)
      state = state == 0 ? values[other] : gains[other] * state + values[other];
  }
#pragma unroll 4
  for (int64_t position = first; position < end; ++position) {
    state = gain_at(position) * state + T(body.addend(group.row, position));
    body.write(group.row, position, state);
  }
}

}  // namespace stitch
