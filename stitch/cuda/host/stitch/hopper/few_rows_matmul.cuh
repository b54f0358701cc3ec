// The host twin of the matmul for few rows.
#pragma once

#include "../plain_matmul.h"

namespace stitch::hopper {

template <class Body, int kTileM, int kTileN, int kSlabs, int kStages, int kSplit, bool kLate>
using FewRowsMatmul = plain::TiledMatmul<Body, float, kTileM, kTileN, HasNorm<Body>>;

}  // namespace stitch::hopper
