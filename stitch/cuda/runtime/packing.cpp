#include <runtime/packing.h>

#include <algorithm>
#include <map>
#include <numeric>
#include <span>

namespace stitch {
namespace {

std::span<const int> storages_of(int step) {
  const model::StepRow& row = model::kSteps.begin()[step];
  return {model::kBufferStorages.begin() + row.first_buffer, size_t(row.buffer_count)};
}

bool is_tensor(int storage) { return size_t(storage) < model::kTensors.size(); }

// Steps that share a storage are in one group, unless it is a weight, which none writes.
std::vector<PackGroup> find_groups() {
  std::vector<int> leaders(model::kPackingStepCount);
  std::map<int, int> first_user;
  for (int step = 0; step < model::kPackingStepCount; ++step) {
    leaders[step] = step;
    for (const int storage : storages_of(step)) {
      if (is_tensor(storage) && model::kTensors.begin()[storage].kind == STITCH_WEIGHT) continue;
      const int own = leaders[step], other = leaders[first_user.try_emplace(storage, step).first->second];
      std::replace(leaders.begin(), leaders.begin() + step + 1, std::max(own, other), std::min(own, other));
    }
  }
  std::map<int, PackGroup> by_leader;
  for (int step = 0; step < model::kPackingStepCount; ++step) {
    PackGroup& group = by_leader[leaders[step]];
    group.steps.push_back(step);
    for (const int storage : storages_of(step)) {
      if (is_tensor(storage) && !std::ranges::count(group.tensors, storage)) group.tensors.push_back(storage);
    }
  }
  std::vector<PackGroup> groups;
  for (auto& [leader, group] : by_leader) groups.push_back(std::move(group));
  return groups;
}

}  // namespace

const std::vector<PackGroup>& pack_groups() {
  static const std::vector<PackGroup> groups = find_groups();
  return groups;
}

PackGroup whole_packing() {
  PackGroup whole{std::vector<int>(model::kPackingStepCount), {}};
  std::iota(whole.steps.begin(), whole.steps.end(), 0);
  for (int32_t tensor = 0; is_tensor(tensor); ++tensor) {
    const stitch_kind kind = model::kTensors.begin()[tensor].kind;
    if (kind == STITCH_WEIGHT || kind == STITCH_PACKED) whole.tensors.push_back(tensor);
  }
  return whole;
}

}  // namespace stitch
