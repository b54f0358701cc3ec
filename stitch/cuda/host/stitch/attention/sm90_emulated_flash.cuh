// The host twin of Sm90EmulatedFlashAttention.
#pragma once

#include <stitch/attention/plain.h>

namespace stitch::sm90 {

template <class Body, int kTileQueries, int kTileKeys, bool kMapsMask>
using Sm90EmulatedFlashAttention = plain::AttentionStep<Body>;

}  // namespace stitch::sm90
