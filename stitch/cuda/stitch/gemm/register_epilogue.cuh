// Runs a generated epilogue on sums that a thread holds in registers, with no tile in shared memory.
// Such an epilogue's sections take one vector, and not a whole row of the output.
#pragma once

#include <stitch/gemm/epilogue.cuh>

namespace stitch {

// `sums[i]` has the columns from `col` on of the row `row_of(i)`, which is stored if `exists(i)`. All the
// loads come before the stores, so those that the rows share are made once.
template <class Body, int kHeld, int kRows, class RowOf, class Exists>
STITCH_DEVICE void run_epilogue_in_registers(const Body& body, const Vec<float, kHeld> (&sums)[kRows],
                                             typename Body::Index col, RowOf row_of, Exists exists) {
  using Index = typename Body::Index;
  static_assert(Body::kRatio == 1);
  body.sections([&](Index first, Index end, auto section, auto...) {
#pragma unroll
    for (int part = 0; part < kHeld; part += Body::kVector) {
      const Index chunk = assume_nonnegative<Index>(col + part) / Body::kVector;
      if (chunk < first || chunk >= end) continue;
      [&]<int... kAt>(std::integer_sequence<int, kAt...>) {
        const decltype(section(col, chunk)) started[] = {section(row_of(kAt), chunk)...};
        ((exists(kAt) ? started[kAt](&sums[kAt][part]) : void()), ...);
      }(std::make_integer_sequence<int, kRows>());
    }
  });
}

}  // namespace stitch
