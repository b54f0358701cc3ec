// The interface between a step and the runtime, and launching kernels, with or without PDL.
//
// A build's carried copy of this file is linked with today's runtime, so Error, Binding and Step must keep
// their layout.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <cstdint>
#include <cstdio>
#include <exception>

namespace stitch {

using bf16 = __nv_bfloat16;
using fp16 = __half;

// Thrown by host code in a step. The C interface turns it into a status and a message.
class Error : public std::exception {
 public:
  explicit Error(const char* message) { snprintf(message_, sizeof message_, "%s", message); }
  Error(const char* what, const char* why) { snprintf(message_, sizeof message_, "%s: %s", what, why); }
  Error(const char* what, int status) {
    snprintf(message_, sizeof message_, "%s failed with status %d", what, status);
  }
  template <class String>
    requires requires(String message) { message.c_str(); }
  explicit Error(const String& message) : Error(message.c_str()) {}

  const char* what() const noexcept override { return message_; }

 private:
  char message_[1024];
};

inline void check(cudaError_t status, const char* what) {
  if (status != cudaSuccess) throw Error(what, cudaGetErrorString(status));
}

// The sizes and addresses of one call.
struct Binding {
  void* const* buffers;  // the step's reads, then its writes
  const int64_t* sizes;  // the dynamic sizes, in the order of the graph's symbols
  void* workspace;       // 256-byte aligned, as large as the plan says, holding junk
  int32_t* fault;        // a kernel stores 1 here when an index from a tensor is out of range
  int sm_count;

  template <class T>
  T* buffer(int position) const {
    return static_cast<T*>(buffers[position]);
  }
};

// A context owns one instance of each step, and calls `prepare` whenever sizes or addresses have changed.
// Both calls may come while the stream is being captured. `launch` must not allocate, sync or use globals.
struct Step {
  virtual ~Step() = default;
  virtual void prepare(const Binding& binding) = 0;
  virtual void launch(cudaStream_t stream) const = 0;
  virtual bool can_be_replayed() const { return true; }
};

// The most shared memory that a block may use. A build for any target but sm_90 also runs on later GPUs, so
// it is held to the smallest of them.
constexpr size_t kMaxSharedBytes = (STITCH_ARCH == 90 ? 227 : 99) * 1024;

struct LaunchShape {
  dim3 grid;
  dim3 block;
  size_t shared_bytes = 0;
  unsigned cluster = 1;
  // `st.async` is an illegal instruction unless the launch declares a cluster, even one of a single block.
  bool needs_cluster = false;
};

namespace detail {

template <class... Params, class... Args>
void launch(void (*kernel)(Params...), const LaunchShape& shape, bool use_pdl, cudaStream_t stream,
            const Args&... args) {
  if (shape.grid.x == 0 || shape.grid.y == 0 || shape.grid.z == 0) return;
  cudaLaunchAttribute attributes[2] = {};
  unsigned count = 0;
  if (use_pdl) {
    attributes[count].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[count++].val.programmaticStreamSerializationAllowed = 1;
  }
  if (shape.cluster > 1 || shape.needs_cluster) {
    attributes[count].id = cudaLaunchAttributeClusterDimension;
    attributes[count++].val.clusterDim = {shape.cluster, 1, 1};
  }
  const cudaLaunchConfig_t config{shape.grid, shape.block, shape.shared_bytes, stream, attributes, count};
  check(cudaLaunchKernelEx(&config, kernel, args...), "kernel launch");
}

}  // namespace detail

// Starts `kernel` after all earlier work on the stream.
template <class... Params, class... Args>
void launch(void (*kernel)(Params...), const LaunchShape& shape, cudaStream_t stream, const Args&... args) {
  detail::launch(kernel, shape, false, stream, args...);
}

// Programmatic dependent launch (PDL): from sm_90 on, lets `kernel` start while the one before it still runs.
// Every thread must call `pdl_launch_dependents_and_wait()` before it touches anything but weights.
// STITCH_ARCH is the target, such as 90.
template <class... Params, class... Args>
void launch_pdl(void (*kernel)(Params...), const LaunchShape& shape, cudaStream_t stream,
                const Args&... args) {
  detail::launch(kernel, shape, STITCH_ARCH >= 90, stream, args...);
}

// Under PDL, the next kernel may start once a thread of every block has called this.
__device__ inline void pdl_launch_dependents() {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Waits until the previous kernel has finished, and its writes are visible.
__device__ inline void pdl_wait() {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

__device__ inline void pdl_launch_dependents_and_wait() {
  pdl_launch_dependents();
  pdl_wait();
}

// Needed once, in `prepare`, by a kernel with more than 48 KB of dynamic shared memory.
template <class Kernel>
void allow_shared_bytes(Kernel* kernel, size_t bytes) {
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, int(bytes)),
        "raising the shared memory limit");
}

}  // namespace stitch

// The last line of `src/steps/<source>.cu`. Everything else in the file belongs in an unnamed namespace.
#define STITCH_STEP(source, Type) \
  stitch::Step* stitch_make_##source() { return new Type(); }
