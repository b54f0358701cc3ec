// The precompiled header. It comes before every step, as nvcc includes <cuda_runtime.h>.
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <algorithm>
#include <array>
#include <cfloat>
#include <climits>
#include <limits>
#include <memory>
#include <optional>
#include <stdexcept>
#include <string>
#include <vector>

// Thread-local memory is the shim's shared memory, so anything else kept there would be overwritten.
#pragma GCC poison thread_local
