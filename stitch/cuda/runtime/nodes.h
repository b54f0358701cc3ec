// Changes one node of an executable graph.
#pragma once

#include <cuda.h>
#include <runtime/device.h>

namespace stitch {
namespace detail {

// The runtime API cannot read the node of a kernel that a library such as cuBLASLt has launched.
template <class Function>
Function* from_driver(const char* name) {
  void* function = nullptr;
  check(cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableDefault, nullptr), name);
  return reinterpret_cast<Function*>(function);
}

inline bool copy_kernel_node(cudaGraphExec_t executable, cudaGraphNode_t target, cudaGraphNode_t source) {
  static const auto get = from_driver<decltype(cuGraphKernelNodeGetParams)>("cuGraphKernelNodeGetParams");
  static const auto set =
      from_driver<decltype(cuGraphExecKernelNodeSetParams)>("cuGraphExecKernelNodeSetParams");
  CUDA_KERNEL_NODE_PARAMS old{}, fresh{};
  if (get(target, &old) || get(source, &fresh)) return false;
  // The node keeps its attributes, such as its cluster, and another kernel or grid may need others.
  const bool is_same_launch = old.func == fresh.func && old.kern == fresh.kern &&
                              old.gridDimX == fresh.gridDimX && old.gridDimY == fresh.gridDimY &&
                              old.gridDimZ == fresh.gridDimZ;
  return is_same_launch && !set(executable, target, &fresh);
}

}  // namespace detail

// Makes `target`, a node of the graph that `executable` came from, do as `source` does, if it can.
inline bool copy_node(cudaGraphExec_t executable, cudaGraphNode_t target, cudaGraphNode_t source) {
  cudaGraphNodeType type;
  check(cudaGraphNodeGetType(source, &type), "asking about a node");
  if (type == cudaGraphNodeTypeKernel) return detail::copy_kernel_node(executable, target, source);
  if (cudaMemsetParams fill; type == cudaGraphNodeTypeMemset) {
    return !cudaGraphMemsetNodeGetParams(source, &fill) &&
           !cudaGraphExecMemsetNodeSetParams(executable, target, &fill);
  }
  cudaMemcpy3DParms copy;
  return type == cudaGraphNodeTypeMemcpy && !cudaGraphMemcpyNodeGetParams(source, &copy) &&
         !cudaGraphExecMemcpyNodeSetParams(executable, target, &copy);
}

}  // namespace stitch
