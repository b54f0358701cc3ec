// The memory layout: where each buffer lies at given sizes.
#pragma once

#include <runtime/model.h>

#include <stitch/step.cuh>

#include <stdexcept>
#include <string>

namespace stitch {

// An error whose status is not STITCH_FAILED.
struct Refusal : Error {
  Refusal(stitch_status status, const std::string& message) : Error(message), status(status) {}
  stitch_status status;
};

using Sizes = std::vector<int64_t>;

Sizes example_sizes();
// Throws unless every size is in its range.
Sizes checked_sizes(const int64_t* sizes);
int argument_count();
void check_address(const void* address, int64_t bytes, size_t alignment, const char* name);

struct Layout {
  Layout(Sizes sizes, model::Phase phase);

  Sizes sizes;
  std::vector<int64_t> storage_bytes;
  std::vector<int64_t> buffer_offsets;
  std::vector<int64_t> block_offsets;
  int64_t arena_bytes = 0;
};

// The tensors that an instance holds: the state, and the weights that calls read.
std::vector<int32_t> instance_tensors();
// For each tensor, its address in the caller's table if it is `needed`, and otherwise null.
std::vector<void*> look_up(const stitch_entry* table, size_t count, const std::vector<int32_t>& needed);

}  // namespace stitch
