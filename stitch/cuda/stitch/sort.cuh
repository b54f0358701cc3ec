// A stable argsort of each line of a tensor. A `Body` for `LoopsStep` calls `sort_line`, and has:
//   length();  read(line, position);  int64_t& slot(line, position), the result
#pragma once

#include <stitch/loops.cuh>

namespace stitch {

template <bool kDescending, class T>
STITCH_DEVICE bool sorts_before(T a, T b) {
  if constexpr (kDescending)
    return a > b || (a != a && b == b);
  else
    return a < b || (a == a && b != b);
}

// A bitonic network whose comparisons all point one way, so that positions past the end need not exist.
template <bool kDescending, class Body, int kBlock, int kThreadsPerRow>
STITCH_DEVICE void sort_line(const Body& body, const RowGroup<kBlock, kThreadsPerRow, true>& group) {
  const int64_t length = body.length(), own_length = group.live ? length : 0;
  for (int64_t position = group.rank; position < own_length; position += kThreadsPerRow)
    body.slot(group.row, position) = position;
  for (int64_t run = 2; run / 2 < length; run *= 2) {
    for (int64_t distance = run / 2; distance > 0; distance /= 2) {
      __syncthreads();
      for (int64_t low = group.rank; low < own_length; low += kThreadsPerRow) {
        const int64_t high = low ^ (distance == run / 2 ? run - 1 : distance);
        if (high < low || high >= length) continue;
        const int64_t first = body.slot(group.row, low), second = body.slot(group.row, high);
        const auto a = body.read(group.row, first), b = body.read(group.row, second);
        if (sorts_before<kDescending>(b, a) || (!sorts_before<kDescending>(a, b) && second < first)) {
          body.slot(group.row, low) = second;
          body.slot(group.row, high) = first;
        }
      }
    }
  }
}

}  // namespace stitch
