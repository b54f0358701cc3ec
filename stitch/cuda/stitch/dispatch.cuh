// A step that chooses between two others at run time, by a dynamic size.
#pragma once

#include <stitch/step.cuh>

namespace stitch {

// Runs `Small` while `Size::of(binding)` is at most `kLimit`, and `Large` above that.
template <class Size, int64_t kLimit, class Small, class Large>
class DispatchBySize : public Step {
 public:
  void prepare(const Binding& binding) override {
    chosen_ = Size::of(binding) <= kLimit ? static_cast<Step*>(&small_) : &large_;
    chosen_->prepare(binding);
  }
  void launch(cudaStream_t stream) const override { chosen_->launch(stream); }
  bool can_be_replayed() const override { return small_.can_be_replayed() && large_.can_be_replayed(); }

 private:
  Small small_;
  Large large_;
  Step* chosen_ = nullptr;
};

}  // namespace stitch
