// Exact NaN semantics for filters with gaps, where a weight of -0 stands for no tap.
//
// The tensor cores multiply those too, which turns a NaN or an infinity there into a NaN. So an epilogue
// recomputes each NaN without them.
#pragma once

#include <stitch/common/vec.cuh>

namespace stitch {

STITCH_DEVICE bool is_gap(float weight) { return __builtin_bit_cast(uint32_t, weight) == 0x80000000u; }

// `sum(element)` leaves out the gaps.
template <class Sum>
STITCH_DEVICE float without_gaps(float product, Sum sum) {
  return product == product ? product : sum(0);
}

// One copy of `sum` serves all elements, and none is picked by a variable, which would leave the registers.
template <int N, class Sum>
STITCH_DEVICE Vec<float, N> without_gaps(Vec<float, N> product, Sum sum) {
  bool has_nan = false;
#pragma unroll
  for (int element = 0; element < N; ++element) has_nan |= product[element] != product[element];
  if (__builtin_expect(has_nan, false)) {
#pragma unroll 1
    for (int element = 0; element < N; ++element) {
      const float first = product[0] == product[0] ? product[0] : sum(element);
#pragma unroll
      for (int next = 1; next < N; ++next) product[next - 1] = product[next];
      product[N - 1] = first;
    }
  }
  return product;
}

}  // namespace stitch
