// The host twin of ResidentRecurrent. The shim has no clusters.
#pragma once

#include <stitch/rnn/generic.cuh>

namespace stitch::sm90 {

template <class Body, int kCluster, int kThreadsPerRow>
using ResidentRecurrent = RecurrentStep<Body, 32, 1>;

}  // namespace stitch::sm90
