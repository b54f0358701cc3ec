// The host twin of the wgmma attention.
#pragma once

#include "../plain_attention.h"

namespace stitch::hopper {

template <class Body, int kTileQueries, int kTileKeys, bool kMapsMask>
using TiledAttention = plain::AttentionStep<Body>;

}  // namespace stitch::hopper
