// Asks cuDNN for a plan. The toolchain links runtime/cudnn.cpp, and cuDNN, only to a build that calls this.
#pragma once

#include <stitch/cudnn/problem.cuh>

namespace stitch::cudnn {

// A new plan with the `algorithm`-th engine that the library suggests, or its last if there are fewer.
Plan* make_plan(const Problem& problem, int algorithm);

}  // namespace stitch::cudnn
