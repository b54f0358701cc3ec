// A multi-stage producer-consumer pipeline: a full and an empty mbarrier for each slot of a circular buffer.
#pragma once

#include <stitch/ptx/mbarrier.cuh>

namespace stitch::sm90 {

// A thread's slot in the circular buffer, and the phase, which flips each time that it wraps.
template <int kSlots>
struct PipelineState {
  int slot = 0;
  int phase = 0;

  STITCH_DEVICE void advance() {
    if (++slot == kSlots) {
      slot = 0;
      phase ^= 1;
    }
  }

  STITCH_DEVICE void skip(unsigned slots) {
    phase ^= (slot + slots) / kSlots % 2;
    slot = (slot + slots) % kSlots;
  }
};

// The producer acquires an empty slot and fills it; consumers wait for it, and arrive on `empty` when done.
// Every slot starts empty.
template <int kSlots>
struct Pipeline {
  Mbarrier full[kSlots];
  Mbarrier empty[kSlots];

  STITCH_DEVICE void init(int producer_arrivals, int consumer_arrivals) {
    for (int slot = 0; slot < kSlots; ++slot) {
      full[slot].init(producer_arrivals);
      empty[slot].init(consumer_arrivals);
    }
  }
  STITCH_DEVICE void consumer_wait(PipelineState<kSlots> state) const { full[state.slot].wait(state.phase); }
  STITCH_DEVICE void producer_acquire(PipelineState<kSlots> state) const {
    empty[state.slot].wait(state.phase ^ 1);
  }
};

}  // namespace stitch::sm90
