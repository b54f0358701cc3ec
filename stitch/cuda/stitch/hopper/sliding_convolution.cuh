// A persistent convolution that loads a run of pixels once for all the taps along a line. Each tap multiplies
// the same run, from a few rows further on. That spares L2, which bounds a convolution with few filters.
#pragma once

#include <stitch/hopper/persistent_matmul.cuh>

namespace stitch::hopper {

template <class T, int kTileM, int kTileN, int kStages, Share kShare, class Window>
struct SlidingLoop : MainLoop<T, kTileM, kTileN, kStages, kShare, Window, 0> {
  using Base = MainLoop<T, kTileM, kTileN, kStages, kShare, Window, 0>;
  using Operands = typename Base::Operands;
  using Line = typename Window::Innermost;
  static_assert(Line::kStride == 1 && kTileM >= 64);
  static constexpr int kRunRows = kTileM + ceil_div(Window::kHalo, 8) * 8;
  // A run arrives with the weights of its first tap. With this many, the stage that they wait for is freed
  // after the last tap of the run that they replace.
  static constexpr int kRuns = ceil_div(kStages + Line::kTaps - 1, Line::kTaps);

  alignas(1024) char runs[kRuns][kRunRows * kTileRowBytes];

  struct Position : Cursor<kStages> {
    int tap = 0, run = 0;

    STITCH_DEVICE void advance() {
      Cursor<kStages>::advance();
      if (++tap < Line::kTaps) return;
      tap = 0;
      run = run + 1 == kRuns ? 0 : run + 1;
    }
  };

  static Operands describe(const Matmul<T>& matmul, const Window& window) {
    Operands operands = Base::describe(matmul, window);
    operands.a = patch_map(matmul.a.data, window, matmul.m, kRunRows);
    return operands;
  }

  STITCH_DEVICE void produce_first(const Operands& operands, const Work& work, Position& at) {
    await_previous_kernel();
    produce(operands, work, at);
  }

  STITCH_DEVICE void produce(const Operands& operands, const Work& work, Position& at) {
    constexpr int kSteps = ceil_div(Window::kChannels, kTileRowElements<T>);
    const typename Base::Loader loader{operands};
    const auto corner = Base::corner_of(operands, work);
#pragma unroll 1
    for (int step = 0, end = uniform(work.end_step); step < end; ++step, at.advance()) {
      const int first_tap = step / Line::kTaps / kSteps * Line::kTaps, part = step / Line::kTaps % kSteps;
      Barrier& full = this->ring.full[at.slot];
      this->ring.await_empty(at);
      if (!is_elected()) continue;
      full.arrive_expecting(sizeof(typename Base::Stage) + (at.tap == 0 ? sizeof(runs[0]) : 0));
      if (at.tap == 0)
        load_patches<Window::kRank>(runs[at.run], operands.a, full, part * kTileRowElements<T>, corner,
                                    Window::reach(first_tap));
      this->load_b(loader, work, (first_tap + at.tap) * kSteps + part, at.slot);
    }
  }

  // The swizzle is a function of the address, so a tile may start at any row.
  template <class Meanwhile>
  STITCH_DEVICE void consume(typename Base::Sum& sum, int consumer, int steps, Position& at,
                             Meanwhile meanwhile) {
    this->multiply(sum, consumer, steps, at, meanwhile,
                   [&] { return runs[at.run] + at.tap * Line::kDilation * kTileRowBytes; });
  }
};

template <class Body, int kTileM, int kTileN, int kStages, Share kShare, int kEpilogueWarps>
using SlidingConvolution = PersistentStep<
    WithHalos<Body>,
    SlidingLoop<typename Body::Element, kTileM, kTileN, kStages, kShare, typename Body::Window>, 16, 1,
    kEpilogueWarps>;

}  // namespace stitch::hopper
