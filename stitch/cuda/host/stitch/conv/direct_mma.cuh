// The host twin of `multiply_im2col`: each thread sums its own elements, from the same staged operands.
#pragma once

#include <stitch/common/vec.cuh>

namespace stitch {

inline uint32_t tf32_operand(float value) { return __float_as_uint(value); }

template <int kRowTiles, int kCols, class Staged>
void multiply_im2col(float (&acc)[kRowTiles][kCols / 2], const int (&rows)[2 * kRowTiles],
                     const Staged& staged) {
  using Operand = typename Staged::Operand;
  constexpr int kPerWord = 4 / sizeof(Operand);
  const int first_col = threadIdx.x % 4 * 2;
  for (int term = 0; term < Staged::kK * kPerWord; ++term) {
    const int k = term / kPerWord;
    const auto part_of = [&](const uint32_t& word) {
      return load(reinterpret_cast<const Operand*>(&word) + term % kPerWord);
    };
    float weights[kCols / 4];
    for (int j = 0; j < kCols / 4; ++j)
      weights[j] = part_of(Staged::filter_in(staged, j / 2 * 8 + first_col + j % 2, k));
    for (int i = 0; i < 2 * kRowTiles; ++i) {
      const float value = part_of(staged.image[rows[i] + Staged::tap_in(staged, k)]);
      for (int j = 0; j < kCols / 4; ++j) acc[i / 2][j / 2 * 4 + i % 2 * 2 + j % 2] += value * weights[j];
    }
  }
}

}  // namespace stitch
