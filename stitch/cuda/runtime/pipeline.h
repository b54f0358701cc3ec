// The steps of one phase, bound to sizes and addresses.
#pragma once

#include <runtime/device.h>

namespace stitch {

// One instance of a step. Its errors carry its name.
class BoundStep {
 public:
  explicit BoundStep(int index);

  // Prepares the step, unless it already is for just these.
  void bind(const Sizes& sizes, std::vector<void*> buffers, void* workspace, const Device& device);
  void launch(cudaStream_t stream) const;
  bool can_be_replayed() const { return step_->can_be_replayed(); }

  const model::StepRow& row;
  const char* const name;

 private:
  std::unique_ptr<Step> step_;
  bool is_prepared_ = false;
  Sizes sizes_;
  std::vector<void*> buffers_;
  void* workspace_ = nullptr;
};

// The memory that may change from call to call.
struct Addresses {
  void* const* arguments;
  void* arena;
};

class Pipeline {
 public:
  // The steps of a call. `tensors` has an address for each tensor of the model, but for the arguments.
  Pipeline(const Device& device, std::vector<void*> tensors);
  // Some of the packing steps.
  Pipeline(const Device& device, std::vector<void*> tensors, const std::vector<int>& packing);

  void check(const Layout& layout, const Addresses& addresses, size_t arena_bytes) const;
  void bind(const Layout& layout, const Addresses& addresses);
  void bind(int step, const Layout& layout, const Addresses& addresses);
  void launch(cudaStream_t stream) const;
  // In order, the steps that touch memory whose address differs.
  std::vector<int> steps_moved(const Addresses& from, const Addresses& to) const;

  const int argument_count;
  std::vector<BoundStep> steps;

 private:
  const Device& device_;
  const std::vector<void*> tensors_;
  std::vector<std::vector<int>> steps_of_argument_;
};

}  // namespace stitch
