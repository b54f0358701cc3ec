// Attention by cuDNN, which stores its own result.
#pragma once

#include <stitch/common/vec.cuh>
#include <stitch/cudnn/call.cuh>

namespace stitch::cudnn {

template <class Body, int kAlgorithm>
using Attention = Alone<Body, kAlgorithm>;

}  // namespace stitch::cudnn
