// The host twin of the recurrent layer with resident weights. The shim has no clusters.
#pragma once

#include <stitch/rnn/generic.cuh>

namespace stitch::sm90 {

template <class Body, int kCluster, int kTeam>
using ResidentRecurrent = RecurrentStep<Body, 32, 1>;

}  // namespace stitch::sm90
