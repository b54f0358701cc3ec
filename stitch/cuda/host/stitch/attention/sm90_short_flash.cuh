// The host twin of Sm90ShortFlashAttention.
#pragma once

#include <stitch/attention/plain.h>

namespace stitch::sm90 {

enum class MaskAccess { kByScore, kScanned, kStaged };

template <class Body, int kTileKeys, int kStages, int kWarpgroups, int kBlocksPerSm, MaskAccess kMaskAccess>
using Sm90ShortFlashAttention = plain::AttentionStep<Body>;

}  // namespace stitch::sm90
