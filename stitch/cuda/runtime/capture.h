// Turns launches into CUDA graphs.
#pragma once

#include <runtime/pipeline.h>

namespace stitch {

bool is_capturing(cudaStream_t stream);
Executable instantiate(const Graph& graph);
size_t nodes_captured(cudaStream_t stream);
// In the order that they were captured.
std::vector<cudaGraphNode_t> nodes_of(const Graph& graph);

// Launches the steps into the capture on `stream`, each after only those that `model::kWaits` names. Later
// work follows them all. `node_counts` gets the graph's size before each step, and at the end.
void launch_in_branches(const Pipeline& pipeline, cudaStream_t stream,
                        std::vector<size_t>* node_counts = nullptr);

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
