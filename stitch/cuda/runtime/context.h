// Instances, and the contexts that run their calls.
#pragma once

#include <runtime/replay.h>

#include <list>

struct stitch_instance {
  std::vector<void*> tensors;
  stitch::Device device;
};

namespace stitch {

struct Call {
  const int64_t* sizes;
  Addresses addresses;
  size_t arena_bytes;
  cudaStream_t stream;
};

class Context {
 public:
  explicit Context(const stitch_instance& instance);

  void run(const Call& call);
  void run_direct(const Call& call);
  void time_steps(const Call& call, int repeats, float* microseconds);

  const stitch_instance& instance;

 private:
  // Allocators hand out a few addresses in turn, and a replay is cheaper than a move.
  static constexpr size_t kGraphsForEachSize = 8;
  // Past this many in all, each set of sizes gets only one.
  static constexpr size_t kGraphs = 64;
  static constexpr size_t kSizes = 256;
  // Moving a graph costs about as much as launching its moved steps and this many more.
  static constexpr size_t kLaunchesInAMove = 3;

  // The lists here and below have the most recently used first.
  struct AtSizes {
    Layout layout;
    std::list<Replay> replays;
    // Hashes of the last addresses that no graph had.
    std::vector<uint64_t> misses;
  };

  AtSizes& checked(const Call& call);
  Replay* replay_after_miss(AtSizes& known, const Addresses& addresses);
  bool has_missed_before(AtSizes& known, const Addresses& addresses) const;
  bool has_room_for_a_graph(const AtSizes& known) const;

  Pipeline pipeline_;
  bool uses_graphs_;
  // The caller's stream may be the legacy default one, which cannot be captured.
  Stream capture_stream_;
  std::list<AtSizes> known_sizes_;
};

}  // namespace stitch

struct stitch_context : stitch::Context {
  using Context::Context;
};
