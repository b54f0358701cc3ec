// Barriers in shared memory, rings of them, and clusters.
#pragma once

#include <stitch/ptx/mma_sync.cuh>

namespace stitch::sm90 {

constexpr int kWarpgroup = 128;

// The first lane's value. The compiler knows that a converged warp shares it, and cannot compute it again.
STITCH_DEVICE int uniform(int value) { return __shfl_sync(0xffffffffu, value, 0); }

STITCH_DEVICE int warp_index() { return uniform(threadIdx.x / 32); }

// True in one lane of a converged warp. The compiler then knows that the lane is alone. After a test of the
// lane's number it does not, and wraps each use of the copy engine in a loop over the lanes.
STITCH_DEVICE bool elect_one() {
  uint32_t elected;
  asm volatile("{\n.reg .pred p;\nelect.sync _|p, 0xffffffff;\nselp.u32 %0, 1, 0, p;\n}" : "=r"(elected));
  return elected;
}

STITCH_DEVICE int cluster_rank() {
  uint32_t rank;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  return int(rank);
}

STITCH_DEVICE void cluster_arrive() { asm volatile("barrier.cluster.arrive.release;" ::: "memory"); }
// For when nothing that this thread wrote needs to be seen.
STITCH_DEVICE void cluster_arrive_relaxed() { asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory"); }
STITCH_DEVICE void cluster_wait() { asm volatile("barrier.cluster.wait.acquire;" ::: "memory"); }

// No block may leave while another can still read its memory or signal its barriers.
STITCH_DEVICE void leave_with_cluster() {
  cluster_arrive_relaxed();
  cluster_wait();
}

STITCH_DEVICE void sync_cluster() {
  cluster_arrive();
  cluster_wait();
}

// Needed once, in `prepare`, by a kernel whose clusters may have more than eight blocks.
template <class Kernel>
void allow_cluster_of(Kernel* kernel, int blocks) {
  if (blocks > 8)
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeNonPortableClusterSizeAllowed, 1),
          "allowing a large cluster");
}

// Where `pointer` lies in the shared memory of another block of the cluster.
STITCH_DEVICE uint32_t address_in_block(const void* pointer, int rank) {
  uint32_t address;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address) : "r"(shared_address(pointer)), "r"(rank));
  return address;
}

STITCH_DEVICE Vec<float, 4> load_from_block(const float* pointer, int rank) {
  Vec<float, 4> value;
  asm volatile("ld.shared::cluster.v4.f32 {%0,%1,%2,%3}, [%4];"
               : "=f"(value[0]), "=f"(value[1]), "=f"(value[2]), "=f"(value[3])
               : "r"(address_in_block(pointer, rank)));
  return value;
}

// How long a thread waits before it traps, in ticks of 2^24 cycles.
constexpr int kPatientTicks = 600;

class Barrier {
 public:
  STITCH_DEVICE void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals) : "memory");
  }

  STITCH_DEVICE void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address()) : "memory");
  }

  STITCH_DEVICE void arrive_in_block(int rank) {
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(address_in_block(this, rank))
                 : "memory");
  }

  STITCH_DEVICE void arrive_expect_tx(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()), "r"(bytes)
                 : "memory");
  }

  // Traps after some five seconds, so that a fault cannot hang the GPU. It counts the times that it sees the
  // clock's top byte change, so a pause by a debugger or a sanitizer counts once.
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
      "r"(parity), "n"(kPatientTicks)        \
      : "memory")
  STITCH_DEVICE void wait(int parity) const { STITCH_WAIT(""); }
  // For data that other blocks have sent.
  STITCH_DEVICE void wait_for_cluster(int parity) const { STITCH_WAIT(".acquire.cluster"); }
#undef STITCH_WAIT

  STITCH_DEVICE uint32_t address() const { return shared_address(this); }

 private:
  uint64_t state_;
};

// Stores `value` in another block's `to`, and counts its bytes on that block's `arrived`.
STITCH_DEVICE void send_to_block(float* to, float value, Barrier& arrived, int rank) {
  asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.b32 [%0], %1, [%2];" ::"r"(
                   address_in_block(to, rank)),
               "r"(__float_as_uint(value)), "r"(address_in_block(&arrived, rank))
               : "memory");
}

STITCH_DEVICE void send_to_block(float* to, const uint32_t (&words)[4], Barrier& arrived, int rank) {
  asm volatile(
      "st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [%0], {%1,%2,%3,%4}, [%5];" ::"r"(
          address_in_block(to, rank)),
      "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]), "r"(address_in_block(&arrived, rank))
      : "memory");
}

// Makes barriers that one thread has set up usable by the copy engine and by the whole cluster.
template <bool kCluster>
STITCH_DEVICE void publish_barriers() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  __syncthreads();
  if constexpr (kCluster) {
    cluster_arrive_relaxed();
    cluster_wait();
  }
}

// A thread's position in a ring of `kSlots` buffers.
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
};

// The barriers of a ring that one side fills and the other empties. Every slot starts empty.
template <int kSlots>
struct Pipeline {
  Barrier full[kSlots];
  Barrier empty[kSlots];

  STITCH_DEVICE void init(int fillers, int emptiers) {
    for (int slot = 0; slot < kSlots; ++slot) {
      full[slot].init(fillers);
      empty[slot].init(emptiers);
    }
  }
  STITCH_DEVICE void consumer_wait(PipelineState<kSlots> at) const { full[at.slot].wait(at.phase); }
  STITCH_DEVICE void producer_acquire(PipelineState<kSlots> at) const { empty[at.slot].wait(at.phase ^ 1); }
};

// One arrival for the warp, after all that its lanes have done. Racecheck credits it to that lane alone, so
// where plain stores meet plain loads, every thread arrives.
STITCH_DEVICE void arrive_as_warp(Barrier& barrier) {
  __syncwarp();
  if (threadIdx.x % 32 == 0) barrier.arrive();
}

// Swizzled tiles start on 1024-byte boundaries.
template <class Storage>
STITCH_DEVICE Storage& shared_storage() {
  extern __shared__ __align__(1024) char dynamic_shared[];
  if (shared_address(dynamic_shared) % 1024 != 0) __trap();
  return *reinterpret_cast<Storage*>(dynamic_shared);
}

// The same, with its address in a register. Otherwise every turn of a loop reads a slow special one for it.
template <class Storage>
STITCH_DEVICE Storage& held_shared_storage() {
  const uint32_t address = uniform(shared_address(&shared_storage<Storage>()));
  return *static_cast<Storage*>(__cvta_shared_to_generic(address));
}

// Moves registers between warpgroups. Every thread of the group calls it, first thing in the group's branch.
template <int kCount>
STITCH_DEVICE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kCount));
}

template <int kCount>
STITCH_DEVICE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kCount));
}

}  // namespace stitch::sm90
