// The host twin of the warp-level tensor-core instructions. Fragments have the GPU's layouts, so a written
// kernel's indexing is tested. A copy is done at once, so a missing wait shows only on a GPU.
#pragma once

#include <stitch/common/vec.cuh>

namespace stitch {
namespace detail {

// Posts a lane's `value` and waits for the others'. The table holds until the warp's next exchange but one.
template <class T>
const T* exchange(const T& value) {
  static T posted[2][32][32];
  static bool turn[1024];
  const int thread = (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
  // Lane 0 says whose turn it is, since a launch that was abandoned can leave the lanes out of step.
  const bool side = __shfl_sync(~0u, turn[thread], 0);
  turn[thread] = !side;
  posted[side][thread / 32][thread % 32] = value;
  __syncwarp();
  return posted[side][thread / 32];
}

template <class T>
void unpack(uint32_t word, float* elements) {
  if constexpr (kIsHalf<T>) {
    T pair[2];
    memcpy(static_cast<void*>(pair), &word, sizeof word);
    elements[0] = widen(pair[0]), elements[1] = widen(pair[1]);
  } else {
    elements[0] = __uint_as_float(word & 0xffffe000u);
  }
}

}  // namespace detail

inline uint32_t round_to_tf32(float value) {
  const uint32_t word = __float_as_uint(value);
  return value == value ? (word + 0xfff + (word >> 13 & 1)) & 0xffffe000u : 0x7fffe000u;
}

template <class T>
uint32_t operand(uint32_t word) {
  return kIsHalf<T> ? word : round_to_tf32(__uint_as_float(word));
}

template <class T>
void mma(float* acc, const uint32_t* a, uint32_t b0, uint32_t b1) {
  constexpr int kPerWord = kIsHalf<T> ? 2 : 1;
  struct Fragments {
    float a[4][kPerWord], b[2][kPerWord];
  } own;
  for (int word = 0; word < 4; ++word) detail::unpack<T>(a[word], own.a[word]);
  detail::unpack<T>(b0, own.b[0]);
  detail::unpack<T>(b1, own.b[1]);
  const Fragments* lanes = detail::exchange(own);
  const int lane = shim::lane();
  for (int element = 0; element < 4; ++element) {
    // The four lanes of a quad hold one row of A between them, and one column of B.
    const Fragments *row = lanes + lane / 4 * 4, *col = lanes + (lane % 4 * 2 + element % 2) * 4;
    double sum = acc[element];
    for (int half = 0; half < 2; ++half)
      for (int i = 0; i < 4; ++i)
        for (int e = 0; e < kPerWord; ++e)
          sum += double(row[i].a[2 * half + element / 2][e]) * col[i].b[half][e];
    acc[element] = float(sum);
  }
}

template <bool kTransposed>
void ldmatrix_x4(uint32_t (&words)[4], const void* row) {
  if (reinterpret_cast<uintptr_t>(row) % 16) shim::fail("misaligned address at ldmatrix");
  struct Row {
    uint16_t elements[8];
  } own;
  memcpy(&own, row, sizeof own);
  const Row* rows = detail::exchange(own);
  const int lane = shim::lane();
  for (int matrix = 0; matrix < 4; ++matrix) {
    const auto at = [&](int col) -> uint32_t {
      return kTransposed ? rows[8 * matrix + col].elements[lane / 4]
                         : rows[8 * matrix + lane / 4].elements[col];
    };
    words[matrix] = at(lane % 4 * 2) | at(lane % 4 * 2 + 1) << 16;
  }
}

template <class T, int N>
void pack_fragment(uint32_t (&words)[N / 2], const float (&values)[N]) {
  for (int word = 0; word < N / 2; ++word) words[word] = pack_pair<T>(values[2 * word], values[2 * word + 1]);
}

inline void cp_async(void* to, const void* from, bool valid) {
  *static_cast<uint4*>(to) = valid ? *static_cast<const uint4*>(from) : uint4{};
}

inline void cp_async_commit() {}

template <int kPending>
void cp_async_wait() {}

inline void prefetch_to_l2(const void*) {}

}  // namespace stitch
