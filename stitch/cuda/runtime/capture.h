// Stream capture: turns launches into CUDA graphs.
#pragma once

#include <runtime/pipeline.h>

#include <optional>

namespace stitch {

bool is_capturing(cudaStream_t stream);
Executable instantiate(const Graph& graph);

// A step's nodes in a graph, in the order of its launches. It has no value if the step forks.
using NodeChain = std::optional<std::vector<cudaGraphNode_t>>;

// Launches `step` into the capture on `stream`.
NodeChain capture_step(const BoundStep& step, cudaStream_t stream);

// Launches the steps into the capture on `stream`, each after only those that `model::kWaits` names. Later
// work follows them all. Gives each step's nodes.
std::vector<NodeChain> launch_in_branches(const Pipeline& pipeline, cudaStream_t stream);

template <class Launches>
Graph capture(cudaStream_t stream, Launches launches) {
  check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeRelaxed), "starting a capture");
  cudaGraph_t graph = nullptr;
  try {
    launches();
  } catch (...) {
    if (cudaStreamEndCapture(stream, &graph) == cudaSuccess) cudaGraphDestroy(graph);
    throw;
  }
  check(cudaStreamEndCapture(stream, &graph), "ending a capture");
  return Graph(graph);
}

}  // namespace stitch
