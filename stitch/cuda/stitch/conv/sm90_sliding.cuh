// A persistent implicit-GEMM convolution for sm_90 that reuses input pixels along a line.
//
// It loads a run of pixels once for all the taps of the line, and each tap multiplies that run from a few
// rows further on. That spares L2, which bounds a convolution with few filters.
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

  struct State : PipelineState<kStages> {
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

  STITCH_DEVICE void produce_first(const Operands& operands, const Work& work, State& state) {
    pdl_wait();
    produce(operands, work, state);
  }

  STITCH_DEVICE void produce(const Operands& operands, const Work& work, State& state) {
    constexpr int kKTilesPerTap = ceil_div(Window::kChannels, kTileRowElements<T>);
    const typename Base::Loader loader{operands};
    const auto corner = Base::corner_of(operands, work);
#pragma unroll 1
    for (int k_tile = 0, end = warp_uniform(work.end_k_tile); k_tile < end; ++k_tile, state.advance()) {
      const int first_tap = k_tile / Line::kTaps / kKTilesPerTap * Line::kTaps,
                channel_block = k_tile / Line::kTaps % kKTilesPerTap;
      Mbarrier& full = this->pipeline.full[state.slot];
      this->pipeline.producer_acquire(state);
      if (!elect_one()) continue;
      full.arrive_expect_tx(sizeof(typename Base::Stage) + (state.tap == 0 ? sizeof(runs[0]) : 0));
      if (state.tap == 0)
        load_im2col<Window::kRank>(runs[state.run], operands.a, full, channel_block * kTileRowElements<T>,
                                   corner, Window::tap_offset(first_tap));
      this->load_b(loader, work, (first_tap + state.tap) * kKTilesPerTap + channel_block, state.slot);
    }
  }

  // The swizzle is a function of the address, so a tile may start at any row.
  template <class Overlapped>
  STITCH_DEVICE void consume(typename Base::Accumulator& acc, int consumer, const Operands&, const Work& work,
                             State& state, Overlapped overlapped) {
    this->multiply(acc, consumer, work.end_k_tile, state, overlapped,
                   [&] { return runs[state.run] + state.tap * Line::kDilation * kTileRowBytes; });
  }
};

template <class Body, int kTileM, int kTileN, int kStages, Multicast kMulticast, int kEpilogueWarps>
using SlidingConvolution = PersistentStep<
    WithHalos<Body>,
    SlidingLoop<typename Body::Element, kTileM, kTileN, kStages, kMulticast, typename Body::Window>, 16, 1,
    kEpilogueWarps>;

}  // namespace stitch::sm90
