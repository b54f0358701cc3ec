// Vec, a few neighbouring elements in registers, and vectorised loads and stores.
// Narrower floats are widened to float as they are loaded, and rounded as they are stored.
#pragma once

#include <stitch/common/fp8.cuh>
#include <stitch/common/index.cuh>
#include <stitch/step.cuh>

#include <cstring>

#define STITCH_DEVICE __device__ __forceinline__

namespace stitch {

template <class T>
constexpr bool kIsHalf = std::is_same_v<T, bf16> || std::is_same_v<T, fp16>;

template <class T>
using Wide = std::conditional_t<kIsHalf<T> || kIsFp8<T>, float, T>;

template <class T, int N>
struct Vec {
  T elements[N];

  Vec() = default;
  STITCH_DEVICE Vec(T value) {
#pragma unroll
    for (int element = 0; element < N; ++element) elements[element] = value;
  }
  STITCH_DEVICE T& operator[](int element) { return elements[element]; }
  STITCH_DEVICE const T& operator[](int element) const { return elements[element]; }
};

// A Vec's width, or 0 for a scalar.
template <class T>
constexpr int kVectorWidth = 0;
template <class T, int N>
constexpr int kVectorWidth<Vec<T, N>> = N;

template <class T>
STITCH_DEVICE auto element_of(const T& value, int element) {
  if constexpr (kVectorWidth<T> > 0)
    return value[element];
  else
    return value;
}

template <int N, class F>
STITCH_DEVICE auto per_element(F f) {
  Vec<decltype(f(0)), N> result;
#pragma unroll
  for (int element = 0; element < N; ++element) result[element] = f(element);
  return result;
}

// `f` on scalars, or on each element where an argument is a vector.
template <class F, class... Args>
STITCH_DEVICE auto elementwise(F f, const Args&... args) {
  constexpr int kCount = (kVectorWidth<Args> | ...);
  if constexpr (kCount == 0) {
    return f(args...);
  } else {
    Vec<decltype(f(element_of(args, 0)...)), kCount> result;
#pragma unroll
    for (int element = 0; element < kCount; ++element) result[element] = f(element_of(args, element)...);
    return result;
  }
}

template <class T>
STITCH_DEVICE Wide<T> widen(T value) {
  if constexpr (std::is_same_v<T, bf16>)
    return __bfloat162float(value);
  else if constexpr (std::is_same_v<T, fp16>)
    return __half2float(value);
  else if constexpr (kIsFp8<T>)
    return value.decode();
  else
    return value;
}

template <class T>
STITCH_DEVICE T narrow(Wide<T> value) {
  if constexpr (std::is_same_v<T, bf16>)
    return __float2bfloat16_rn(value);
  else if constexpr (std::is_same_v<T, fp16>)
    return __float2half_rn(value);
  else if constexpr (kIsFp8<T>)
    return {uint8_t(T::encode(value, 0))};
  else
    return value;
}

// Two floats as one word of 16-bit ones, the first in the low half.
template <class T>
STITCH_DEVICE uint32_t pack_pair(float low, float high) {
  uint32_t word;
#ifdef __CUDA_ARCH__
  if constexpr (std::is_same_v<T, bf16>)
    asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(word) : "f"(low), "f"(high));
  else
    asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(word) : "f"(low), "f"(high));
#else
  const T pair[2] = {narrow<T>(low), narrow<T>(high)};
  memcpy(&word, pair, sizeof word);
#endif
  return word;
}

// The type of one access of that many bytes.
template <int kBytes>
using Word = std::conditional_t<
    kBytes == 16, uint4,
    std::conditional_t<
        kBytes == 8, uint2,
        std::conditional_t<kBytes == 4, uint32_t, std::conditional_t<kBytes == 2, uint16_t, uint8_t>>>>;

template <class T>
STITCH_DEVICE Wide<T> load(const T* address) {
  return widen(*address);
}

// `address` is a multiple of `kAligned` elements, or of 16 bytes. What is not `kept` is read, and made zero.
template <int N, int kAligned = N, class T>
STITCH_DEVICE Vec<Wide<T>, N> load(const T* address, bool kept = true) {
  constexpr int kPiece = min_of(kAligned, int(16 / sizeof(T)));
  Vec<Wide<T>, N> result;
#pragma unroll
  for (int first = 0; first < N; first += kPiece) {
    // Through a reference, or the host's sanitizer would not check the alignment.
    const auto& stored = *reinterpret_cast<const Word<kPiece * sizeof(T)>*>(address + first);
    const auto word = stored;
    if constexpr (std::is_same_v<T, bf16> && kPiece > 1) {
      // One instruction an element, where the compiler would first take the halves apart.
      uint32_t pairs[kPiece / 2];
      memcpy(pairs, &word, sizeof word);
#pragma unroll
      for (int element = 0; element < kPiece; ++element) {
        const uint32_t pair = pairs[element / 2] & -uint32_t(kept);
        result[first + element] = __uint_as_float(element % 2 ? pair & 0xffff0000u : pair << 16);
      }
    } else {
      T piece[kPiece];
      memcpy(static_cast<void*>(piece), &word, sizeof word);
#pragma unroll
      for (int element = 0; element < kPiece; ++element)
        result[first + element] = kept ? widen(piece[element]) : Wide<T>(0);
    }
  }
  return result;
}

template <class T>
STITCH_DEVICE void store(T* address, std::type_identity_t<Wide<T>> value) {
  *address = narrow<T>(value);
}

template <int N, int kAligned = N, class T>
STITCH_DEVICE void store(T* address, const std::type_identity_t<Vec<Wide<T>, N>>& values) {
  constexpr int kPiece = min_of(kAligned, int(16 / sizeof(T)));
#pragma unroll
  for (int first = 0; first < N; first += kPiece) {
    Word<kPiece * sizeof(T)> word;
    if constexpr (kIsHalf<T> && kPiece > 1) {
      uint32_t pairs[kPiece / 2];
#pragma unroll
      for (int pair = 0; pair < kPiece / 2; ++pair) {
        pairs[pair] = pack_pair<T>(values[first + 2 * pair], values[first + 2 * pair + 1]);
      }
      memcpy(&word, pairs, sizeof word);
    } else if constexpr (kIsFp8<T> && kPiece > 1) {
      uint16_t pairs[kPiece / 2];
#pragma unroll
      for (int pair = 0; pair < kPiece / 2; ++pair)
        pairs[pair] = T::encode(values[first + 2 * pair], values[first + 2 * pair + 1]);
      memcpy(&word, pairs, sizeof word);
    } else {
      T piece[kPiece];
#pragma unroll
      for (int element = 0; element < kPiece; ++element) piece[element] = narrow<T>(values[first + element]);
      memcpy(&word, piece, sizeof word);
    }
    *reinterpret_cast<decltype(word)*>(address + first) = word;
  }
}

}  // namespace stitch
