#include <runtime/pipeline.h>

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

Pipeline::Pipeline(model::Phase phase, const Device& device) : phase_(phase), device_(device) {
  const bool packs = phase == model::Phase::kPack;
  const int end = packs ? model::kPackingStepCount : model::kSteps.size();
  for (int index = packs ? 0 : model::kPackingStepCount; index < end; ++index) steps.emplace_back(index);
}

void Pipeline::bind(const Sizes& sizes, std::vector<void*> storages, void* arena, size_t arena_bytes) {
  if (!layout_ || layout_->sizes != sizes) layout_.emplace(sizes, phase_);
  if (arena_bytes < size_t(layout_->arena_bytes)) {
    throw Refusal(STITCH_BAD_ARGUMENT, "the arena has " + std::to_string(arena_bytes) + " bytes, and needs " +
                                           std::to_string(layout_->arena_bytes));
  }
  check_address(arena, layout_->arena_bytes, STITCH_ARENA_ALIGNMENT, "the arena");
  for (int i = 0, count = phase_ == model::Phase::kRun ? argument_count() : 0; i < count; ++i) {
    check_address(storages[i], layout_->storage_bytes[i], 16, model::kTensors.begin()[i].name);
  }

  for (const int64_t offset : layout_->block_offsets) storages.push_back(static_cast<char*>(arena) + offset);
  for (BoundStep& step : steps) {
    std::vector<void*> buffers(step.row.buffer_count);
    for (int i = 0; i < step.row.buffer_count; ++i) {
      const int buffer = step.row.first_buffer + i;
      void* storage = storages[model::kBufferStorages.begin()[buffer]];
      buffers[i] = static_cast<char*>(storage) + layout_->buffer_offsets[buffer];
    }
    void* workspace = step.row.workspace == model::kNoStorage ? nullptr : storages[step.row.workspace];
    step.bind(sizes, std::move(buffers), workspace, device_);
  }
}

void Pipeline::launch(cudaStream_t stream) const {
  for (const BoundStep& step : steps) step.launch(stream);
}

}  // namespace stitch
