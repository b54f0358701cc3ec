// The host twin of TensorRecurrent.
#pragma once

#include <stitch/rnn/generic.cuh>

namespace stitch::sm90 {

template <class Body, int kUnits, int kSequences, int kGroups, int kPublishEvery>
using TensorRecurrent = RecurrentStep<Body, 32, 1>;

}  // namespace stitch::sm90
