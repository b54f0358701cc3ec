#include <nvtx3/nvToolsExt.h>
#include <runtime/context.h>

#include <algorithm>

namespace stitch {
namespace {

// Gives null if no item matches.
template <class Item, class Matches>
Item* bring_to_front(std::list<Item>& items, Matches matches) {
  const auto found = std::ranges::find_if(items, matches);
  if (found == items.end()) return nullptr;
  items.splice(items.begin(), items, found);
  return &items.front();
}

struct NvtxRange {
  explicit NvtxRange(const char* name) { nvtxRangePushA(name); }
  ~NvtxRange() { nvtxRangePop(); }
};

}  // namespace

Context::Context(const stitch_instance& instance)
    : instance(instance), pipeline_(instance.device, instance.tensors) {
  cudaStream_t stream;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "creating a stream");
  capture_stream_.reset(stream);
  uses_graphs_ = std::ranges::all_of(pipeline_.steps, &BoundStep::can_be_replayed);
}

void Context::run(const Call& call) {
  AtSizes& known = checked(call);
  const bool is_captured = is_capturing(call.stream), may_replay = uses_graphs_ && !is_captured;
  const auto matches = [&](const Replay& replay) { return replay.is_for(call.addresses); };
  if (const Replay* replay = may_replay ? bring_to_front(known.replays, matches) : nullptr) {
    return replay->launch(call.stream);
  }
  const RelaxedCapture relaxed;
  if (const Replay* replay = may_replay ? replay_after_miss(known, call.addresses) : nullptr) {
    return replay->launch(call.stream);
  }
  pipeline_.bind(known.layout, call.addresses);
  if (is_captured && uses_graphs_)
    launch_in_branches(pipeline_, call.stream);
  else
    pipeline_.launch(call.stream);
}

void Context::run_direct(const Call& call) {
  const RelaxedCapture relaxed;
  pipeline_.bind(checked(call).layout, call.addresses);
  for (const BoundStep& step : pipeline_.steps) {
    const NvtxRange range(step.name);
    step.launch(call.stream);
  }
}

void Context::time_steps(const Call& call, int repeats, float* microseconds) {
  const RelaxedCapture relaxed;
  pipeline_.bind(checked(call).layout, call.addresses);
  const size_t count = pipeline_.steps.size();
  std::vector<Event> events;
  while (events.size() <= count) {
    cudaEvent_t event;
    check(cudaEventCreate(&event), "creating an event");
    events.emplace_back(event);
  }
  // Without the flag, a captured event only orders the graph's nodes and takes no time stamp.
  const unsigned flags = uses_graphs_ ? cudaEventRecordExternal : 0;
  const auto launches = [&](cudaStream_t stream) {
    for (size_t i = 0; i <= count; ++i) {
      check(cudaEventRecordWithFlags(events[i].get(), stream, flags), "recording an event");
      if (i < count) pipeline_.steps[i].launch(stream);
    }
  };
  const cudaStream_t own = capture_stream_.get();
  const Executable timed = uses_graphs_ ? instantiate(capture(own, [&] { launches(own); })) : Executable();
  for (int repeat = 0; repeat < repeats; ++repeat) {
    if (timed)
      check(cudaGraphLaunch(timed.get(), call.stream), "launching the graph");
    else
      launches(call.stream);
    check(cudaStreamSynchronize(call.stream), "running the graph");
    for (size_t i = 0; i < count; ++i) {
      float milliseconds;
      check(cudaEventElapsedTime(&milliseconds, events[i].get(), events[i + 1].get()), "reading an event");
      *microseconds++ = milliseconds * 1000;
    }
  }
}

Context::AtSizes& Context::checked(const Call& call) {
  const auto matches = [&](const AtSizes& known) {
    const Sizes& sizes = known.layout.sizes;
    return sizes.empty() || (call.sizes && std::equal(sizes.begin(), sizes.end(), call.sizes));
  };
  if (!bring_to_front(known_sizes_, matches)) {
    known_sizes_.push_front({Layout(checked_sizes(call.sizes), model::Phase::kRun)});
    if (known_sizes_.size() > kSizes) known_sizes_.pop_back();
  }
  pipeline_.check(known_sizes_.front().layout, call.addresses, call.arena_bytes);
  return known_sizes_.front();
}

// Gives null where the steps are better launched one by one, as they are at sizes that may never come again.
Replay* Context::replay_after_miss(AtSizes& known, const Addresses& addresses) {
  const bool is_first_call = known.misses.empty(), recurs = has_missed_before(known, addresses);
  if (is_first_call) return nullptr;
  if (known.replays.empty() || (recurs && has_room_for_a_graph(known))) {
    return &known.replays.emplace_front(pipeline_, known.layout, addresses, capture_stream_.get());
  }
  const std::vector<int> moved = pipeline_.steps_moved(known.replays.back().addresses(), addresses);
  if (!recurs && pipeline_.steps.size() <= moved.size() + kLaunchesInAMove) return nullptr;
  // Out of the list until it is whole again.
  Replay oldest = std::move(known.replays.back());
  known.replays.pop_back();
  if (!oldest.move(moved, pipeline_, known.layout, addresses, capture_stream_.get())) return nullptr;
  return &known.replays.emplace_front(std::move(oldest));
}

bool Context::has_missed_before(AtSizes& known, const Addresses& addresses) const {
  uint64_t hash = reinterpret_cast<uintptr_t>(addresses.arena);
  for (int i = 0; i < pipeline_.argument_count; ++i) {
    hash = hash * 0x9e3779b97f4a7c15 + reinterpret_cast<uintptr_t>(addresses.arguments[i]);
  }
  if (std::ranges::count(known.misses, hash)) return true;
  known.misses.insert(known.misses.begin(), hash);
  if (known.misses.size() > kGraphsForEachSize) known.misses.pop_back();
  return false;
}

bool Context::has_room_for_a_graph(const AtSizes& known) const {
  size_t count = 0;
  for (const AtSizes& each : known_sizes_) count += each.replays.size();
  return known.replays.size() < kGraphsForEachSize && count < kGraphs;
}

}  // namespace stitch
