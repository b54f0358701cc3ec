// Unsigned keys that sort as the elements do. NaN is the largest, and the two zeros are equal.
#pragma once

#include <stitch/common/vec.cuh>

namespace stitch {

template <class T>
using SortKey = std::conditional_t<sizeof(T) == 8, uint64_t, uint32_t>;

// The key has `kBits`, which for a float that was widened are its highest.
template <bool kDescending, int kBits = 32, class T>
STITCH_DEVICE SortKey<T> sort_key(T value) {
  using Key = SortKey<T>;
  constexpr int kSpare = 8 * sizeof(Key) - kBits;
  constexpr Key kSign = Key(1) << (8 * sizeof(Key) - 1);
  Key key = 0;
  if constexpr (std::is_floating_point_v<T>) {
    if (value != 0) memcpy(&key, &value, sizeof value);
    key = value != value ? ~Key(0) : key & kSign ? ~key : key | kSign;
  } else {
    key = Key(value) << kSpare ^ (std::is_signed_v<T> ? kSign : 0);
  }
  return (kDescending ? ~key : key) >> kSpare;
}

}  // namespace stitch
