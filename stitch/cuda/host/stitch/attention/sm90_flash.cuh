// The host twin of Sm90FlashAttention.
#pragma once

#include <stitch/attention/plain.h>

namespace stitch::sm90 {

template <class Body, int kTileQueries, int kTileKeys, bool kMapsMask>
using Sm90FlashAttention = plain::AttentionStep<Body>;

}  // namespace stitch::sm90
