// Streams, events and graphs, and the limits that CUDA puts on a launch.
#include <shim/api.h>
#include <shim/scheduler.h>

#include <chrono>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <queue>
#include <set>
#include <thread>
#include <vector>

using Action = std::function<cudaError_t()>;

struct CUgraphNode_st {
  Action action;
  const void* kernel;
  size_t position;
  std::vector<cudaGraphNode_t> awaited;
};

struct CUgraph_st {
  std::deque<CUgraphNode_st> nodes;
};

struct CUgraphExec_st {
  std::vector<Action> actions;
  std::vector<size_t> order;
};

struct CUstream_st {
  std::unique_ptr<CUgraph_st> capture;
  std::vector<cudaGraphNode_t> frontier;
};

struct CUevent_st {
  std::chrono::steady_clock::time_point time;
};

namespace {

constexpr size_t kDefaultSharedBytes = 48 << 10;

std::mutex tables;
std::map<const void*, size_t> shared_bytes_allowed;
// Thread-local memory is taken by `__shared__`. Reasons are kept for good, so that pointers to them last.
std::set<std::string> reasons;
std::map<std::thread::id, const char*> last_reason;

cudaError_t refuse(cudaError_t status, const std::string& reason) {
  const std::lock_guard lock(tables);
  last_reason[std::this_thread::get_id()] = reasons.insert(reason).first->c_str();
  return status;
}

cudaError_t add(cudaStream_t stream, Action action, const void* kernel = nullptr) {
  if (!stream || !stream->capture) return action();
  auto& nodes = stream->capture->nodes;
  nodes.push_back({std::move(action), kernel, nodes.size(), stream->frontier});
  stream->frontier = {&nodes.back()};
  return cudaSuccess;
}

// Of the nodes that are ready, the one captured last runs first, so that a missing edge shows.
std::vector<size_t> most_reordered(const CUgraph_st& graph) {
  std::vector<std::vector<size_t>> followers(graph.nodes.size());
  std::vector<size_t> waits, order;
  std::priority_queue<size_t> ready;
  for (const CUgraphNode_st& node : graph.nodes) {
    for (const cudaGraphNode_t earlier : node.awaited) followers[earlier->position].push_back(node.position);
    waits.push_back(node.awaited.size());
    if (node.awaited.empty()) ready.push(node.position);
  }
  while (!ready.empty()) {
    order.push_back(ready.top());
    ready.pop();
    for (const size_t follower : followers[order.back()]) {
      if (--waits[follower] == 0) ready.push(follower);
    }
  }
  return order;
}

std::string text_of(dim3 extent) {
  return "(" + std::to_string(extent.x) + ", " + std::to_string(extent.y) + ", " + std::to_string(extent.z) +
         ")";
}

bool fits(dim3 extent, dim3 limit) {
  return extent.x && extent.y && extent.z && extent.x <= limit.x && extent.y <= limit.y &&
         extent.z <= limit.z;
}

cudaError_t check_limits(const cudaLaunchConfig_t& config, const void* kernel) {
  const dim3 grid = config.gridDim, block = config.blockDim;
  if (!fits(grid, {0x7fffffff, 65535, 65535})) {
    return refuse(cudaErrorInvalidConfiguration, "a grid of " + text_of(grid) + " is outside CUDA's limits");
  }
  if (!fits(block, {1024, 1024, 64}) || block.x * block.y * block.z > 1024) {
    return refuse(cudaErrorInvalidConfiguration,
                  "a block of " + text_of(block) + " is outside CUDA's limits");
  }
  for (unsigned i = 0; i < config.numAttrs; ++i) {
    if (config.attrs[i].id != cudaLaunchAttributeClusterDimension) continue;
    const unsigned cluster = config.attrs[i].val.clusterDim.x;
    if (STITCH_ARCH < 90 || cluster == 0 || cluster > 8 || grid.x % cluster) {
      return refuse(cudaErrorInvalidConfiguration,
                    "a cluster needs sm_90, at most 8 blocks, and to divide the grid");
    }
  }
  size_t allowed = kDefaultSharedBytes;
  {
    const std::lock_guard lock(tables);
    if (shared_bytes_allowed.contains(kernel)) allowed = shared_bytes_allowed[kernel];
  }
  if (config.dynamicSmemBytes <= allowed) return cudaSuccess;
  return refuse(cudaErrorInvalidValue, std::to_string(config.dynamicSmemBytes) +
                                           " bytes of shared memory, where " + std::to_string(allowed) +
                                           " are allowed: see allow_shared_bytes");
}

}  // namespace

namespace stitch::shim {

void submit(cudaStream_t stream, Work work) {
  add(stream, [run = work.run, closure = std::shared_ptr<void>(work.closure, work.destroy)] {
    run(closure.get());
    return cudaSuccess;
  });
}

cudaError_t launch(const cudaLaunchConfig_t& config, const void* kernel, Work thread) {
  const std::shared_ptr<void> owner(thread.closure, thread.destroy);
  if (const cudaError_t status = check_limits(config, kernel)) return status;
  const auto action = [config, thread, owner] {
    const std::string failure = run_grid(config.gridDim, config.blockDim, config.dynamicSmemBytes, thread);
    return failure.empty() ? cudaSuccess : refuse(cudaErrorLaunchFailure, failure);
  };
  return add(config.stream, action, kernel);
}

bool copy_node(cudaGraphExec_t executable, cudaGraphNode_t target, cudaGraphNode_t source) {
  if (target->kernel != source->kernel) return false;
  executable->actions[target->position] = source->action;
  return true;
}

cudaError_t set_attribute(const void* kernel, cudaFuncAttribute attribute, int value) {
  if (attribute != cudaFuncAttributeMaxDynamicSharedMemorySize) return cudaSuccess;
  if (size_t(value) > kMaxSharedBytes) {
    return refuse(cudaErrorInvalidValue,
                  "a block has " + std::to_string(kMaxSharedBytes) + " bytes of shared memory");
  }
  const std::lock_guard lock(tables);
  shared_bytes_allowed[kernel] = value;
  return cudaSuccess;
}

}  // namespace stitch::shim

const char* cudaGetErrorString(cudaError_t status) {
  const std::lock_guard lock(tables);
  const char* reason = last_reason[std::this_thread::get_id()];
  return status == cudaSuccess ? "no error" : reason ? reason : "unknown error";
}

cudaError_t cudaGetDevice(int* device) {
  *device = 0;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  return device == 0 ? cudaSuccess : refuse(cudaErrorInvalidValue, "the shim has one device");
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  switch (attribute) {
    // Few, so that persistent kernels go round their loops even at the small sizes of a test.
    case cudaDevAttrMultiProcessorCount:
      *value = 4;
      break;
    case cudaDevAttrComputeCapabilityMajor:
      *value = STITCH_ARCH / 10;
      break;
    case cudaDevAttrComputeCapabilityMinor:
      *value = STITCH_ARCH % 10;
      break;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin:
      *value = stitch::shim::kMaxSharedBytes;
      break;
  }
  return cudaSuccess;
}

cudaError_t cudaHostAlloc(void** memory, size_t bytes, unsigned) {
  *memory = std::malloc(bytes);
  return *memory ? cudaSuccess : refuse(cudaErrorMemoryAllocation, "out of memory");
}

cudaError_t cudaMemsetAsync(void* target, int value, size_t bytes, cudaStream_t stream) {
  return add(stream, [=] {
    if (bytes) std::memset(target, value, bytes);
    return cudaSuccess;
  });
}

cudaError_t cudaMemcpyAsync(void* target, const void* source, size_t bytes, cudaMemcpyKind,
                            cudaStream_t stream) {
  return add(stream, [=] {
    if (bytes) std::memcpy(target, source, bytes);
    return cudaSuccess;
  });
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned) {
  *stream = new CUstream_st;
  return cudaSuccess;
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  delete stream;
  return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  if (!stream || !stream->capture) return cudaSuccess;
  return refuse(cudaErrorStreamCaptureUnsupported, "a stream cannot be synchronised while it is captured");
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  *status = stream && stream->capture ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode) {
  if (!stream || stream->capture)
    return refuse(cudaErrorStreamCaptureUnsupported, "this stream cannot be captured");
  stream->capture = std::make_unique<CUgraph_st>();
  stream->frontier.clear();
  return cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status,
                                     unsigned long long*, cudaGraph_t* graph, const cudaGraphNode_t** nodes,
                                     const cudaGraphEdgeData** edges, size_t* count) {
  if (graph) *graph = stream->capture.get();
  *nodes = stream->frontier.data();
  *edges = nullptr;
  *count = stream->frontier.size();
  return cudaStreamIsCapturing(stream, status);
}

cudaError_t cudaStreamUpdateCaptureDependencies(cudaStream_t stream, cudaGraphNode_t* nodes,
                                                const cudaGraphEdgeData*, size_t count, unsigned) {
  stream->frontier.assign(nodes, nodes + count);
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  *graph = stream->capture.release();
  return cudaSuccess;
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  delete graph;
  return cudaSuccess;
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t* executable, cudaGraph_t graph, unsigned long long) {
  *executable = new CUgraphExec_st{.order = most_reordered(*graph)};
  for (const CUgraphNode_st& node : graph->nodes) (*executable)->actions.push_back(node.action);
  return cudaSuccess;
}

cudaError_t cudaGraphNodeGetDependencies(cudaGraphNode_t node, cudaGraphNode_t* nodes, cudaGraphEdgeData*,
                                         size_t* count) {
  *count = nodes ? std::min(*count, node->awaited.size()) : node->awaited.size();
  for (size_t i = 0; nodes && i < *count; ++i) nodes[i] = node->awaited[i];
  return cudaSuccess;
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable) {
  delete executable;
  return cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream) {
  for (const size_t position : executable->order) {
    if (const cudaError_t status = add(stream, executable->actions[position])) return status;
  }
  return cudaSuccess;
}

cudaError_t cudaEventCreate(cudaEvent_t* event) {
  *event = new CUevent_st;
  return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete event;
  return cudaSuccess;
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) {
  return add(stream, [event] {
    event->time = std::chrono::steady_clock::now();
    return cudaSuccess;
  });
}

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  *milliseconds = std::chrono::duration<float, std::milli>(end->time - start->time).count();
  return cudaSuccess;
}
