// The host twin of Sm80FlashAttention.
#pragma once

#include <stitch/attention/plain.h>

namespace stitch {

template <class Body, bool kFewRows, int kStages, int kSplits, bool kClustered, bool kMapsMask = false>
using Sm80FlashAttention = plain::AttentionStep<Body>;

}  // namespace stitch
