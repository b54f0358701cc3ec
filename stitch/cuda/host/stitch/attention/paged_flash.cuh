// The host twin of PagedFlashAttention.
#pragma once

#include <stitch/attention/paged.cuh>

namespace stitch {

template <class Body, int kFewTokens, int kStages, int kMostSplits, bool kClustered>
using PagedFlashAttention = PagedAttention<Body, 32>;

}  // namespace stitch
