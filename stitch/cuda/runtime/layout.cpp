#include <runtime/layout.h>

#include <algorithm>
#include <string_view>
#include <unordered_map>

namespace stitch {

Sizes example_sizes() {
  Sizes sizes;
  for (const stitch_symbol& symbol : model::kSymbols) sizes.push_back(symbol.example);
  return sizes;
}

Sizes checked_sizes(const int64_t* sizes) {
  Sizes checked;
  for (const stitch_symbol& symbol : model::kSymbols) {
    if (!sizes) throw Refusal(STITCH_BAD_ARGUMENT, std::string("no size was given for ") + symbol.name);
    const int64_t size = *sizes++;
    if (size < symbol.low || size > symbol.high) {
      throw Refusal(STITCH_BAD_ARGUMENT, std::string(symbol.name) + " is " + std::to_string(size) +
                                             ", outside its range of " + std::to_string(symbol.low) + " to " +
                                             std::to_string(symbol.high));
    }
    checked.push_back(size);
  }
  return checked;
}

int argument_count() {
  return std::ranges::count_if(model::kTensors,
                               [](const stitch_tensor& t) { return t.kind <= STITCH_OUTPUT; });
}

void check_address(const void* address, int64_t bytes, size_t alignment, const char* name) {
  if (bytes == 0) return;
  if (!address) throw Refusal(STITCH_BAD_ARGUMENT, std::string("no memory was given for ") + name);
  if (reinterpret_cast<uintptr_t>(address) % alignment) {
    throw Refusal(STITCH_BAD_ARGUMENT,
                  std::string(name) + " must start on a " + std::to_string(alignment) + "-byte boundary");
  }
}

Layout::Layout(Sizes at, model::Phase phase)
    : sizes(std::move(at)),
      storage_bytes(model::storage_bytes(sizes.data())),
      buffer_offsets(model::buffer_offsets(sizes.data())) {
  std::vector<int64_t> top_at_step(model::kSteps.size() + 1);
  const int64_t* bytes = storage_bytes.data() + model::kTensors.size();
  for (const model::Block& block : model::kBlocks) {
    int64_t offset = 0;
    if (block.phase == phase) {
      const auto first = top_at_step.begin() + block.first, end = top_at_step.begin() + block.last + 1;
      offset = (*std::max_element(first, end) + STITCH_ARENA_ALIGNMENT - 1) & -STITCH_ARENA_ALIGNMENT;
      std::fill(first, end, offset + *bytes);
      arena_bytes = std::max(arena_bytes, offset + *bytes);
    }
    block_offsets.push_back(offset);
    ++bytes;
  }
}

std::vector<int32_t> instance_tensors() {
  std::vector<int32_t> held;
  for (size_t index = argument_count(); index < model::kTensors.size(); ++index) {
    const stitch_tensor& tensor = model::kTensors.begin()[index];
    if (tensor.kind == STITCH_STATE || !tensor.packing_only) held.push_back(index);
  }
  return held;
}

std::vector<void*> look_up(const stitch_entry* table, size_t count, const std::vector<int32_t>& needed) {
  std::unordered_map<std::string_view, void*> given;
  for (size_t i = 0; table && i < count; ++i) {
    if (table[i].key) given[table[i].key] = table[i].data;
  }
  const std::vector<int64_t> bytes = model::storage_bytes(example_sizes().data());
  std::vector<void*> addresses(model::kTensors.size());
  for (const int32_t tensor : needed) {
    const char* name = model::kTensors.begin()[tensor].name;
    check_address(addresses[tensor] = given[name], bytes[tensor], 16, name);
  }
  return addresses;
}

}  // namespace stitch
