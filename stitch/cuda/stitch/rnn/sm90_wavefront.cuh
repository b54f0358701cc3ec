// The wavefront of a stacked RNN: a block follows one of another cluster, through a counter in global memory.
//
// Two spare warps do the polling and the fences, which would each cost the working warps a whole time step.
#pragma once

#include <stitch/ptx/pipeline.cuh>

namespace stitch::sm90 {

// Progress is published every `kPublishEvery` steps.
template <int kPublishEvery>
class Wavefront {
 public:
  using State = PipelineState<4>;

  STITCH_DEVICE void init(int working_warps) {
    finished_.init(working_warps, 1);
    available_ = 0;
  }

  // Waits until the block ahead has written `step`. `known` is how many it had when this thread last looked.
  // The whole warp calls it, and the warp in `follow` bounds the wait. Racecheck takes a load that acquires
  // for a plain one, so both sides use atomics.
  STITCH_DEVICE void await_step(int step, int& known) const {
    while (known <= step) {
      if (threadIdx.x % 32 == 0) {
        asm volatile("atom.acquire.cta.shared.max.s32 %0, [%1], 0;"
                     : "=r"(known)
                     : "r"(shared_address(&available_))
                     : "memory");
      }
      __syncwarp();
      known = __shfl_sync(0xffffffffu, known, 0);
    }
  }

  // Every working warp calls it after its writes of each step.
  STITCH_DEVICE void finish_step(int step, int steps, State& state) {
    if ((step + 1) % kPublishEvery != 0 && step + 1 != steps) return;
    finished_.producer_acquire(state);
    arrive_as_warp(finished_.full[state.slot]);
    state.advance();
  }

  STITCH_DEVICE void publish(int* progress, int steps) {
    State state;
    for (int done = 0; done < steps; state.advance()) {
      finished_.consumer_wait(state);
      finished_.empty[state.slot].arrive();
      done = min_of(done + kPublishEvery, steps);
      asm volatile("st.release.gpu.global.s32 [%0], %1;" ::"l"(progress), "r"(done) : "memory");
    }
  }

  STITCH_DEVICE void follow(const int* progress, int steps) {
    // As in `Mbarrier::wait`, a pause of any length counts as one tick.
    uint32_t ticks = 0, before = 0;
    for (int known = 0, found; known < steps; known = found) {
      asm volatile("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(found) : "l"(progress) : "memory");
      if (found > known) {
        asm volatile("red.release.cta.shared.max.s32 [%0], %1;" ::"r"(shared_address(&available_)), "r"(found)
                     : "memory");
        ticks = 0;
      } else if (const uint32_t now = uint32_t(clock()) >> 24; now != before) {
        before = now;
        if (++ticks == kTimeoutTicks) __trap();
      }
    }
  }

 private:
  Pipeline<4> finished_;
  int available_;
};

template <class Counter>
__global__ void reset_progress_kernel(Counter* progress, int count) {
  pdl_launch_dependents_and_wait();
  for (int block = threadIdx.x; block < count; block += blockDim.x) progress[block] = 0;
}

}  // namespace stitch::sm90
