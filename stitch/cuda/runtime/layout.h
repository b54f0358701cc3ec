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

// The address of each tensor that `phase` takes from the caller's table, and null for the others.
std::vector<void*> look_up(const stitch_entry* table, size_t count, model::Phase phase);

}  // namespace stitch
