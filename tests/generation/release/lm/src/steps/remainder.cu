// remainder: add, remainder in one kernel, so that nothing between them is stored.
// Strategy: loops(vector=1, team=1, block=256, windows=1).
#include <stitch/loops.cuh>

namespace {

using namespace stitch;

struct Body {
  using Index = int;

  const int64_t* start_ptr;  // [1], strides [1]
  int64_t* remainder_ptr;  // [length], strides [1]
  Index length_2;  // 1 to 12

  static Body bind(const Binding& binding) {
    return {
      binding.buffer<const int64_t>(0),
      binding.buffer<int64_t>(1),
      Index(binding.sizes[0]),
    };
  }

  static constexpr int kBlock = 256;
  using Threads = Team<kBlock, 1, false>;
  STITCH_INLINE int64_t teams() const { return length_2; }

  STITCH_DEVICE void operator()(const Threads& team) const {
    if (!team.live) return;
    [[maybe_unused]] const Index chunk = natural<Index>(team.row);
    const auto start = load(start_ptr);
    const auto add = op::add(start, int64_t(chunk));
    const auto remainder = op::remainder(add, int64_t(12));
    store(remainder_ptr + chunk, remainder);
  }
};

using ThisStep = LoopsStep<Body>;

}  // namespace

STITCH_STEP(remainder, ThisStep)
