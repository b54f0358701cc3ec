// The twin of runtime/nodes.h.
#pragma once

#include <cuda_runtime.h>

namespace stitch {
using shim::copy_node;
}
