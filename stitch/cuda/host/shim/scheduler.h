// How a launch reaches the scheduler of fibers.
#pragma once

#include <shim/api.h>

#include <string>

namespace stitch::shim {

// Runs `thread` for every thread of the grid, one launch at a time. Gives the reason if it had to stop.
std::string run_grid(dim3 grid, dim3 block, size_t dynamic_shared_bytes, const Work& thread);

}  // namespace stitch::shim
