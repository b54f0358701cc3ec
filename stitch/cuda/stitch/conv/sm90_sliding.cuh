// A persistent convolution that loads a run of pixels once for all the taps along a line. Each tap multiplies
// the same run, from a few rows further on. That spares L2, which bounds a convolution with few filters.
#pragma once

#include <stitch/gemm/sm90_persistent.cuh>

namespace stitch::sm90 {

template <class T, int kTileM, int kTileN, int kStages, Multicast kMulticast, class Window>
struct SlidingLoop : MainLoop<T, kTileM, kTileN, kStages, kMulticast, Window, 0> {
  using Base = MainLoop<T, kTileM, kTileN, kStages, kMulticast, Window, 0>;
  using Operands = typename Base::Operands;
  using Line = typename Window::Innermost;
  static_assert(Line::kStride == 1 && kTileM >= 64);
  static constexpr int kRunRows = kTileM + ceil_div(Window::kHalo, 8) * 8;
  // A run arrives with the weights of its first tap. With this many, the stage that they wait for is freed
  // after the last tap of the run that they replace.
  static constexpr int kRuns = ceil_div(kStages + Line::kTaps - 1, Line::kTaps);

  alignas(1024) char runs[kRuns][kRunRows * kTileRowBytes];

  struct Position : PipelineState<kStages> {
    int tap = 0, run = 0;

    STITCH_DEVICE void advance() {
      PipelineState<kStages>::advance();
      if (++tap < Line::kTaps) return;
      tap = 0;
      run = run + 1 == kRuns ? 0 : run + 1;
    }
  };

  static Operands describe(const Matmul<T>& matmul, const Window& window) {
    Operands operands = Base::describe(matmul, window);
    operands.a = im2col_map(matmul.a.data, window, matmul.m, kRunRows);
    return operands;
  }

  STITCH_DEVICE void produce_first(const Operands& operands, const Work& work, Position& at) {
    pdl_wait();
    produce(operands, work, at);
  }

  STITCH_DEVICE void produce(const Operands& operands, const Work& work, Position& at) {
    constexpr int kSteps = ceil_div(Window::kChannels, kTileRowElements<T>);
    const typename Base::Loader loader{operands};
    const auto corner = Base::corner_of(operands, work);
#pragma unroll 1
    for (int step = 0, end = uniform(work.end_step); step < end; ++step, at.advance()) {
      const int first_tap = step / Line::kTaps / kSteps * Line::kTaps, part = step / Line::kTaps % kSteps;
      Barrier& full = this->pipeline.full[at.slot];
      this->pipeline.producer_acquire(at);
      if (!elect_one()) continue;
      full.arrive_expect_tx(sizeof(typename Base::Stage) + (at.tap == 0 ? sizeof(runs[0]) : 0));
      if (at.tap == 0)
        load_im2col<Window::kRank>(runs[at.run], operands.a, full, part * kTileRowElements<T>, corner,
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

template <class Body, int kTileM, int kTileN, int kStages, Multicast kMulticast, int kEpilogueWarps>
using SlidingConvolution = PersistentStep<
    WithHalos<Body>,
    SlidingLoop<typename Body::Element, kTileM, kTileN, kStages, kMulticast, typename Body::Window>, 16, 1,
    kEpilogueWarps>;

}  // namespace stitch::sm90
