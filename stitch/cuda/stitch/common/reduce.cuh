// Reductions: the ways to combine values, and the group of threads that reduces one row.
#pragma once

#include <stitch/common/math.cuh>

namespace stitch {

template <class T>
STITCH_DEVICE constexpr T highest() {
  if constexpr (std::is_floating_point_v<T>)
    return T(INFINITY);
  else if constexpr (std::is_signed_v<T>)
    return T(~uint64_t(0) >> (65 - 8 * sizeof(T)));
  else
    return T(~uint64_t(0));
}

template <class T>
STITCH_DEVICE constexpr T lowest() {
  if constexpr (std::is_floating_point_v<T>)
    return -highest<T>();
  else
    return std::is_signed_v<T> ? T(-highest<T>() - 1) : T(0);
}

#define STITCH_COMBINER(Name, start, function)                              \
  template <class T>                                                        \
  struct Name {                                                             \
    using Value = T;                                                        \
    STITCH_DEVICE static T identity() { return start; }                     \
    STITCH_DEVICE static T combine(T a, T b) { return op::function(a, b); } \
    STITCH_DEVICE static T result(T total) { return total; }                \
  };
STITCH_COMBINER(Sum, T(0), add)
STITCH_COMBINER(Prod, T(1), mul)
STITCH_COMBINER(Max, lowest<T>(), maximum)
STITCH_COMBINER(Min, highest<T>(), minimum)
#undef STITCH_COMBINER

// A value and its index, for argmax and argmin.
template <class T>
struct Indexed {
  T value;
  int64_t index;
};

template <class A, class B>
STITCH_DEVICE auto with_index(const A& values, const B& indices) {
  return elementwise([]<class T>(T value, int64_t index) { return Indexed<T>{value, index}; }, values,
                     indices);
}

// Argmax or argmin. NaN beats every number, and the lower index wins a tie.
template <class T, bool kLargest>
struct ArgExtreme {
  using Value = Indexed<T>;
  STITCH_DEVICE static Value identity() {
    return {kLargest ? lowest<T>() : highest<T>(), highest<int64_t>()};
  }
  STITCH_DEVICE static bool beats(T a, T b) { return (kLargest ? a > b : a < b) || (a != a && b == b); }
  STITCH_DEVICE static Value combine(Value a, Value b) {
    return beats(a.value, b.value) || (!beats(b.value, a.value) && a.index < b.index) ? a : b;
  }
  STITCH_DEVICE static int64_t result(Value total) { return total.index; }
};
template <class T>
using Argmax = ArgExtreme<T, true>;
template <class T>
using Argmin = ArgExtreme<T, false>;

template <class T>
STITCH_DEVICE T shuffle_xor(T value, int distance) {
  uint32_t words[ceil_div(sizeof(T), 4)] = {};
  memcpy(words, &value, sizeof(T));
#pragma unroll
  for (uint32_t& word : words) word = __shfl_xor_sync(0xffffffffu, word, distance);
  memcpy(static_cast<void*>(&value), words, sizeof(T));
  return value;
}

// The `kThreadsPerRow` threads that share a row. They are neighbours if `kAdjacent`; otherwise neighbours
// take neighbouring rows. A group past the last row repeats that row, so that it can take part in every
// barrier.
template <int kBlock, int kThreadsPerRow, bool kAdjacent>
struct RowGroup {
  static constexpr int kThreads = kBlock, kPerBlock = kBlock / kThreadsPerRow;
  static constexpr int kStride = kAdjacent ? 1 : kPerBlock;

  unsigned block;
  int rank;
  int64_t row;
  bool live;

  STITCH_DEVICE explicit RowGroup(int64_t rows, unsigned block = blockIdx.x)
      : block(block), rank(threadIdx.x / kStride % kThreadsPerRow) {
    const int64_t own =
        int64_t(block) * kPerBlock + (kAdjacent ? threadIdx.x / kThreadsPerRow : threadIdx.x % kStride);
    live = own < rows;
    row = live ? own : rows - 1;
  }

  // An all-reduce: every member gets the same total, bit for bit.
  template <class Combiner, class T>
  STITCH_DEVICE T total(T value) const {
    value = in_warp<Combiner>(value);
    if constexpr (kThreadsPerRow > kInWarp) {
      constexpr int kParts = kThreadsPerRow / kInWarp;
      __shared__ T partial[kParts][kPerBlock];
      const int own = kAdjacent ? threadIdx.x / kThreadsPerRow : threadIdx.x % kStride;
      __syncthreads();
      if (rank % kInWarp == 0) partial[rank / kInWarp][own] = value;
      __syncthreads();
      // Each warp combines all the parts again, in the same order.
      value = rank % kInWarp < kParts ? partial[rank % kInWarp][own] : Combiner::identity();
#pragma unroll
      for (int first = kInWarp; first < kParts; first += kInWarp)
        value = Combiner::combine(value, partial[first + rank % kInWarp][own]);
      value = in_warp<Combiner>(value);
    }
    return value;
  }

 private:
  static constexpr int kInWarp = min_of(kThreadsPerRow, ceil_div(32, kStride));

  template <class Combiner, class T>
  STITCH_DEVICE static T in_warp(T value) {
#pragma unroll
    for (int distance = 1; distance < kInWarp; distance *= 2)
      value = Combiner::combine(value, shuffle_xor(value, distance * kStride));
    return value;
  }
};

// One thread's part of a reduction, kept apart for each of a vector's `N` elements.
template <class Combiner, int N>
struct Partial {
  Vec<typename Combiner::Value, N> elements{Combiner::identity()};

  template <class Values>
  STITCH_DEVICE void add(const Values& values) {
#pragma unroll
    for (int element = 0; element < N; ++element)
      elements[element] = Combiner::combine(elements[element], element_of(values, element));
  }

  STITCH_DEVICE static auto identity() { return Partial().elements; }

  STITCH_DEVICE static auto combine(const decltype(elements)& a, const decltype(elements)& b) {
    return per_element<N>([&](int element) { return Combiner::combine(a[element], b[element]); });
  }

  // The result, where the elements are columns of one row.
  template <class Group>
  STITCH_DEVICE auto total(const Group& group) const {
    auto folded = elements[0];
#pragma unroll
    for (int element = 1; element < N; ++element) folded = Combiner::combine(folded, elements[element]);
    return Combiner::result(group.template total<Combiner>(folded));
  }

  // The results, where each element is a row.
  template <class Group>
  STITCH_DEVICE auto totals(const Group& group) const {
    // One exchange for all elements saves barriers, where it fits in shared memory.
    if constexpr (sizeof(elements) <= 32 && Group::kThreads <= 512) {
      const auto all = group.template total<Partial>(elements);
      return per_element<N>([&](int element) { return Combiner::result(all[element]); });
    } else {
      return per_element<N>(
          [&](int element) { return Combiner::result(group.template total<Combiner>(elements[element])); });
    }
  }
};

// Combines `value` into memory that other threads may be updating too.
template <class Combiner, class T>
STITCH_DEVICE void combine_atomically(T* address, typename Combiner::Value value) {
  constexpr bool kSums = std::is_same_v<Combiner, Sum<T>>;
  if constexpr (kSums && (std::is_floating_point_v<T> || std::is_same_v<T, int32_t>)) {
    atomicAdd(address, value);
  } else if constexpr (kSums && std::is_same_v<T, int64_t>) {
    atomicAdd(reinterpret_cast<unsigned long long*>(address), value);
  } else {
    // Compare-and-swap on the aligned word that holds the element.
    using Bits = std::conditional_t<sizeof(T) == 8, unsigned long long, unsigned>;
    const int offset = reinterpret_cast<uintptr_t>(address) % sizeof(Bits);
    Bits* word = reinterpret_cast<Bits*>(reinterpret_cast<char*>(address) - offset);
    const Bits mask = ~Bits(0) >> 8 * (sizeof(Bits) - sizeof(T)) << 8 * offset;
    for (Bits seen = *word, expected = ~seen; seen != expected;) {
      expected = seen;
      Bits bits = seen >> 8 * offset;
      T element;
      memcpy(static_cast<void*>(&element), &bits, sizeof element);
      element = narrow<T>(Combiner::combine(widen(element), value));
      memcpy(&bits, &element, sizeof element);
      seen = atomicCAS(word, expected, (expected & ~mask) | (bits << 8 * offset & mask));
    }
  }
}

}  // namespace stitch
