// The packing steps, in groups that can run apart.
#pragma once

#include <runtime/layout.h>

namespace stitch {

// Steps that no other group's results reach, in order, and the tensors that they read or write.
struct PackGroup {
  std::vector<int> steps;
  std::vector<int32_t> tensors;
};

const std::vector<PackGroup>& pack_groups();
// All packing steps, with every weight and packed tensor.
PackGroup whole_packing();

}  // namespace stitch
