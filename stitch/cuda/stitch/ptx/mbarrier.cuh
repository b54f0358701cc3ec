// mbarrier, the asynchronous barrier in shared memory, and the remote stores that signal one.
#pragma once

#include <stitch/ptx/cluster.cuh>

namespace stitch::sm90 {

// How long a thread waits before it traps, in ticks of 2^24 cycles.
constexpr int kTimeoutTicks = 600;

// An mbarrier. Its phase completes once all arrivals, and all expected transaction bytes, have come.
class Mbarrier {
 public:
  STITCH_DEVICE void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals) : "memory");
  }

  STITCH_DEVICE void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address()) : "memory");
  }

  STITCH_DEVICE void arrive_remote(int rank) {
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(dsmem_address(this, rank)) : "memory");
  }

  // Arrives once this thread's copies by cp.async have landed.
  STITCH_DEVICE void arrive_after_cp_async() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(address()) : "memory");
  }

  STITCH_DEVICE void arrive_expect_tx(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()), "r"(bytes)
                 : "memory");
  }

  // Waits for the phase of that `parity`. It traps after some five seconds, so that a fault cannot hang the
  // GPU. It counts changes of the clock's top byte, so a pause by a debugger or a sanitizer counts once.
  // Under PDL the wait may be for the previous kernel, which can take any time. So after the first few ticks
  // the thread sleeps until that kernel has finished.
#define STITCH_WAIT(scope)                   \
  asm volatile(                              \
      "{\n"                                  \
      ".reg .pred passed;\n"                 \
      ".reg .b32 ticks, before, now;\n"      \
      "mbarrier.try_wait.parity" scope       \
      ".shared::cta.b64 passed, [%0], %1;\n" \
      "@passed bra DONE;\n"                  \
      "mov.u32 ticks, 0;\n"                  \
      "mov.u32 before, 0;\n"                 \
      "AGAIN:\n"                             \
      "mbarrier.try_wait.parity" scope       \
      ".shared::cta.b64 passed, [%0], %1;\n" \
      "@passed bra DONE;\n"                  \
      "mov.u32 now, %%clock;\n"              \
      "shr.u32 now, now, 24;\n"              \
      "setp.ne.u32 passed, now, before;\n"   \
      "@passed add.u32 ticks, ticks, 1;\n"   \
      "mov.u32 before, now;\n"               \
      "setp.lt.u32 passed, ticks, 8;\n"      \
      "@passed bra AGAIN;\n"                 \
      "griddepcontrol.wait;\n"               \
      "setp.lt.u32 passed, ticks, %2;\n"     \
      "@passed bra AGAIN;\n"                 \
      "trap;\n"                              \
      "DONE:\n"                              \
      "}" ::"r"(address()),                  \
      "r"(parity), "n"(kTimeoutTicks)        \
      : "memory")
  STITCH_DEVICE void wait(int parity) const { STITCH_WAIT(""); }
  // For data that other blocks have sent.
  STITCH_DEVICE void wait_for_cluster(int parity) const { STITCH_WAIT(".acquire.cluster"); }
#undef STITCH_WAIT

  // Whether the first phase completes within so many `cycles`. The whole warp calls it.
  STITCH_DEVICE bool completes_within(uint32_t cycles) const {
    for (const uint32_t start = clock();;) {
      uint32_t passed;
      asm volatile(
          "{\n.reg .pred p;\nmbarrier.test_wait.parity.shared::cta.b64 p, [%1], 0;\nselp.u32 %0, 1, 0, p;\n}"
          : "=r"(passed)
          : "r"(address())
          : "memory");
      if (__any_sync(0xffffffffu, passed)) return true;
      if (__any_sync(0xffffffffu, uint32_t(clock()) - start >= cycles)) return false;
    }
  }

  STITCH_DEVICE uint32_t address() const { return shared_address(this); }

 private:
  uint64_t state_;
};

// st.async: stores `value` in another block's `to`, and counts its bytes on that block's `arrived`.
STITCH_DEVICE void st_async(float* to, float value, Mbarrier& arrived, int rank) {
  asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.b32 [%0], %1, [%2];" ::"r"(
                   dsmem_address(to, rank)),
               "r"(__float_as_uint(value)), "r"(dsmem_address(&arrived, rank))
               : "memory");
}

STITCH_DEVICE void st_async(float* to, const uint32_t (&words)[4], Mbarrier& arrived, int rank) {
  asm volatile(
      "st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [%0], {%1,%2,%3,%4}, [%5];" ::"r"(
          dsmem_address(to, rank)),
      "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]), "r"(dsmem_address(&arrived, rank))
      : "memory");
}

// Makes mbarriers that one thread has initialised visible to TMA, the block and, if asked, the cluster.
template <bool kCluster>
STITCH_DEVICE void fence_mbarrier_init_and_sync() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  __syncthreads();
  if constexpr (kCluster) {
    cluster_arrive_relaxed();
    cluster_wait();
  }
}

// One arrival for the warp, after all that its lanes have done. Racecheck credits it to that lane alone, so
// where plain stores meet plain loads, every thread arrives.
STITCH_DEVICE void arrive_as_warp(Mbarrier& barrier) {
  __syncwarp();
  if (threadIdx.x % 32 == 0) barrier.arrive();
}

}  // namespace stitch::sm90
