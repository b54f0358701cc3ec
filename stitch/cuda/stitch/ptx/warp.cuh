// Warp specialisation on sm_90: warp-uniform values, elect.sync, setmaxnreg and dynamic shared memory.
#pragma once

#include <stitch/ptx/mma_sync.cuh>

namespace stitch::sm90 {

constexpr int kWarpgroup = 128;

// Broadcasts lane 0's value. The compiler then knows it to be warp-uniform, and cannot recompute it.
STITCH_DEVICE int warp_uniform(int value) { return __shfl_sync(0xffffffffu, value, 0); }

STITCH_DEVICE int warp_index() { return warp_uniform(threadIdx.x / 32); }

// elect.sync: true in one lane of a converged warp. After `lane == 0` the compiler would not know that the
// lane is alone, and would wrap each TMA instruction in a loop over the lanes.
STITCH_DEVICE bool elect_one() {
  uint32_t elected;
  asm volatile("{\n.reg .pred p;\nelect.sync _|p, 0xffffffff;\nselp.u32 %0, 1, 0, p;\n}" : "=r"(elected));
  return elected;
}

// A barrier of the block's first `kThreads` threads alone.
template <int kThreads>
STITCH_DEVICE void sync_first_threads() {
  asm volatile("bar.sync 1, %0;" ::"n"(kThreads) : "memory");
}

// The block's dynamic shared memory, as a `Storage`. Swizzled tiles need its 1024-byte alignment.
template <class Storage>
STITCH_DEVICE Storage& shared_storage() {
  extern __shared__ __align__(1024) char dynamic_shared[];
  if (shared_address(dynamic_shared) % 1024 != 0) __trap();
  return *reinterpret_cast<Storage*>(dynamic_shared);
}

// The same, with its address in a register. Otherwise every iteration of a loop reads a slow special
// register.
template <class Storage>
STITCH_DEVICE Storage& shared_storage_in_register() {
  const uint32_t address = warp_uniform(shared_address(&shared_storage<Storage>()));
  return *static_cast<Storage*>(__cvta_shared_to_generic(address));
}

// setmaxnreg moves registers between warpgroups. Every thread of a group calls it first in the group's
// branch.
template <int kCount>
STITCH_DEVICE void setmaxnreg_dec() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kCount));
}

template <int kCount>
STITCH_DEVICE void setmaxnreg_inc() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kCount));
}

}  // namespace stitch::sm90
