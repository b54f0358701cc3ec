// The host twin of the streaming matmul.
#pragma once

#include "../plain_matmul.h"

namespace stitch::hopper {

template <class Body, int kTileM, int kTileN, int kStages, Share kShare, int kSplit, int kPrefetch>
using StreamingMatmul =
    plain::TiledMatmul<Body, HeldProduct<typename Body::Element, kTileM, kSplit>, kTileM / kSplit, kTileN>;

}  // namespace stitch::hopper
