// The host twin of the recurrent layers on tensor cores.
#pragma once

#include <stitch/recurrent.cuh>

namespace stitch::hopper {

template <class Body, int kUnits, int kSequences, int kGroups, int kRun>
using TensorRecurrent = RecurrentStep<Body, 32, 1>;

}  // namespace stitch::hopper
