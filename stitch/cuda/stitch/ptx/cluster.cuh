// Thread block clusters on sm_90: ranks, the cluster barrier and distributed shared memory (DSMEM).
#pragma once

#include <stitch/ptx/warp.cuh>

namespace stitch::sm90 {

// This block's rank in its cluster.
STITCH_DEVICE int cluster_rank() {
  uint32_t rank;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  return int(rank);
}

STITCH_DEVICE void cluster_arrive() { asm volatile("barrier.cluster.arrive.release;" ::: "memory"); }
// For when nothing that this thread wrote needs to be seen.
STITCH_DEVICE void cluster_arrive_relaxed() { asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory"); }
STITCH_DEVICE void cluster_wait() { asm volatile("barrier.cluster.wait.acquire;" ::: "memory"); }

// Ends a kernel: no block may exit while another can still read its shared memory or signal its mbarriers.
STITCH_DEVICE void sync_cluster_before_exit() {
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

// mapa: the DSMEM address of `pointer` in the block of that `rank`.
STITCH_DEVICE uint32_t dsmem_address(const void* pointer, int rank) {
  uint32_t address;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address) : "r"(shared_address(pointer)), "r"(rank));
  return address;
}

STITCH_DEVICE Vec<float, 4> load_dsmem(const float* pointer, int rank) {
  Vec<float, 4> value;
  asm volatile("ld.shared::cluster.v4.f32 {%0,%1,%2,%3}, [%4];"
               : "=f"(value[0]), "=f"(value[1]), "=f"(value[2]), "=f"(value[3])
               : "r"(dsmem_address(pointer, rank)));
  return value;
}

}  // namespace stitch::sm90
