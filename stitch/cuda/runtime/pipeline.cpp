#include <runtime/pipeline.h>

#include <algorithm>

namespace stitch {
namespace {

template <class Action>
void in_step(const char* name, Action action) {
  try {
    action();
  } catch (const std::bad_alloc&) {
    throw;
  } catch (const std::exception& error) {
    throw Error(std::string("step ") + name + ": " + error.what());
  }
}

}  // namespace

BoundStep::BoundStep(int index) : row(model::kSteps.begin()[index]), name(model::kStepNames.begin()[index]) {
  in_step(name, [&] { step_.reset(row.make()); });
}

void BoundStep::bind(const Sizes& sizes, std::vector<void*> buffers, void* workspace, const Device& device) {
  if (is_prepared_ && sizes == sizes_ && buffers == buffers_ && workspace == workspace_) return;
  is_prepared_ = false;
  sizes_ = sizes;
  buffers_ = std::move(buffers);
  workspace_ = workspace;
  in_step(name, [&] {
    step_->prepare({buffers_.data(), sizes_.data(), workspace_, device.fault, device.sm_count});
  });
  is_prepared_ = true;
}

void BoundStep::launch(cudaStream_t stream) const {
  in_step(name, [&] { step_->launch(stream); });
}

Pipeline::Pipeline(const Device& device, std::vector<void*> tensors, const std::vector<int>& packing)
    : argument_count(0), device_(device), tensors_(std::move(tensors)) {
  for (const int index : packing) steps.emplace_back(index);
}

Pipeline::Pipeline(const Device& device, std::vector<void*> tensors)
    : argument_count(stitch::argument_count()),
      device_(device),
      tensors_(std::move(tensors)),
      steps_of_argument_(argument_count) {
  for (size_t index = model::kPackingStepCount; index < model::kSteps.size(); ++index) {
    const model::StepRow& row = steps.emplace_back(index).row;
    for (int i = 0; i < row.buffer_count; ++i) {
      const int storage = model::kBufferStorages.begin()[row.first_buffer + i];
      if (storage < argument_count) steps_of_argument_[storage].push_back(steps.size() - 1);
    }
  }
}

void Pipeline::check(const Layout& layout, const Addresses& addresses, size_t arena_bytes) const {
  if (argument_count && !addresses.arguments) throw Refusal(STITCH_BAD_ARGUMENT, "no arguments were given");
  if (arena_bytes < size_t(layout.arena_bytes)) {
    throw Refusal(STITCH_BAD_ARGUMENT, "the arena has " + std::to_string(arena_bytes) + " bytes, and needs " +
                                           std::to_string(layout.arena_bytes));
  }
  check_address(addresses.arena, layout.arena_bytes, STITCH_ARENA_ALIGNMENT, "the arena");
  for (int i = 0; i < argument_count; ++i) {
    check_address(addresses.arguments[i], layout.storage_bytes[i], 16, model::kTensors.begin()[i].name);
  }
}

void Pipeline::bind(const Layout& layout, const Addresses& addresses) {
  for (size_t step = 0; step < steps.size(); ++step) bind(step, layout, addresses);
}

void Pipeline::bind(int step, const Layout& layout, const Addresses& addresses) {
  const auto start_of = [&](int storage) {
    const int block = storage - int(tensors_.size());
    if (block >= 0) return static_cast<char*>(addresses.arena) + layout.block_offsets[block];
    return static_cast<char*>(storage < argument_count ? addresses.arguments[storage] : tensors_[storage]);
  };
  const model::StepRow& row = steps[step].row;
  std::vector<void*> buffers(row.buffer_count);
  for (int i = 0, buffer = row.first_buffer; i < row.buffer_count; ++i, ++buffer) {
    buffers[i] = start_of(model::kBufferStorages.begin()[buffer]) + layout.buffer_offsets[buffer];
  }
  void* workspace = row.workspace == model::kNoStorage ? nullptr : start_of(row.workspace);
  steps[step].bind(layout.sizes, std::move(buffers), workspace, device_);
}

std::vector<int> Pipeline::steps_moved(const Addresses& from, const Addresses& to) const {
  std::vector<int> moved;
  if (from.arena != to.arena) {
    while (moved.size() < steps.size()) moved.push_back(moved.size());
    return moved;
  }
  for (int i = 0; i < argument_count; ++i) {
    if (from.arguments[i] == to.arguments[i]) continue;
    moved.insert(moved.end(), steps_of_argument_[i].begin(), steps_of_argument_[i].end());
  }
  std::ranges::sort(moved);
  moved.erase(std::unique(moved.begin(), moved.end()), moved.end());
  return moved;
}

void Pipeline::launch(cudaStream_t stream) const {
  for (const BoundStep& step : steps) step.launch(stream);
}

}  // namespace stitch
