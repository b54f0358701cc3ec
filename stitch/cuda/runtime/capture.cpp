#include <runtime/capture.h>

#include <algorithm>

namespace stitch {
namespace {

std::vector<cudaGraphNode_t> dependencies_of(cudaGraphNode_t node) {
  size_t count = 0;
  check(cudaGraphNodeGetDependencies(node, nullptr, nullptr, &count), "counting a node's dependencies");
  std::vector<cudaGraphNode_t> nodes(count);
  // CUDA refuses to list a PDL edge without its data.
  std::vector<cudaGraphEdgeData> edges(count);
  if (count)
    check(cudaGraphNodeGetDependencies(node, nodes.data(), edges.data(), &count), "listing dependencies");
  return nodes;
}

// The nodes of a capture that its next launch will follow.
struct Frontier {
  std::vector<cudaGraphNode_t> nodes;
  std::vector<cudaGraphEdgeData> edges;

  static Frontier of(cudaStream_t stream) {
    cudaStreamCaptureStatus status;
    const cudaGraphNode_t* nodes = nullptr;
    const cudaGraphEdgeData* edges = nullptr;
    size_t count = 0;
    Frontier frontier;
    check(cudaStreamGetCaptureInfo(stream, &status, nullptr, nullptr, &nodes, &edges, &count),
          "asking about the capture");
    for (size_t i = 0; i < count; ++i) frontier.add(nodes[i], edges ? edges[i] : cudaGraphEdgeData{});
    return frontier;
  }

  void add(cudaGraphNode_t node, cudaGraphEdgeData edge) {
    if (std::ranges::count(nodes, node)) return;
    nodes.push_back(node);
    edges.push_back(edge);
  }

  void add(const Frontier& other) {
    for (size_t i = 0; i < other.nodes.size(); ++i) add(other.nodes[i], other.edges[i]);
  }

  void apply_to(cudaStream_t stream) {
    check(cudaStreamUpdateCaptureDependencies(stream, nodes.data(), edges.data(), nodes.size(),
                                              cudaStreamSetCaptureDependencies),
          "branching the capture");
  }
};

}  // namespace

bool is_capturing(cudaStream_t stream) {
  cudaStreamCaptureStatus status;
  check(cudaStreamIsCapturing(stream, &status), "asking about the stream");
  return status != cudaStreamCaptureStatusNone;
}

Executable instantiate(const Graph& graph) {
  cudaGraphExec_t executable;
  check(cudaGraphInstantiate(&executable, graph.get(), 0), "instantiating a graph");
  return Executable(executable);
}

// CUDA promises no order for a graph's list of nodes, so this follows the edges back from the step's end.
NodeChain capture_step(const BoundStep& step, cudaStream_t stream) {
  const std::vector<cudaGraphNode_t> earlier = Frontier::of(stream).nodes;
  const auto is_earlier = [&](cudaGraphNode_t node) { return std::ranges::count(earlier, node) > 0; };
  step.launch(stream);
  std::vector<cudaGraphNode_t> chain;
  for (auto nodes = Frontier::of(stream).nodes; !std::ranges::all_of(nodes, is_earlier);
       nodes = dependencies_of(nodes[0])) {
    if (nodes.size() > 1) return std::nullopt;
    chain.insert(chain.begin(), nodes[0]);
  }
  return chain;
}

std::vector<NodeChain> launch_in_branches(const Pipeline& pipeline, cudaStream_t stream) {
  std::vector<NodeChain> chains;
  // Entry 0 is the start of the call, and entry i + 1 the end of step i.
  std::vector<Frontier> ends = {Frontier::of(stream)};
  std::vector<bool> is_followed(pipeline.steps.size() + 1);
  const model::Wait* wait = model::kWaits.begin();
  for (int step = 0; step < int(pipeline.steps.size()); ++step) {
    if (wait == model::kWaits.end() || wait->step != step) {
      is_followed[step] = true;
    } else {
      Frontier awaited;
      for (; wait != model::kWaits.end() && wait->step == step; ++wait) {
        awaited.add(ends[wait->after + 1]);
        is_followed[wait->after + 1] = true;
      }
      awaited.apply_to(stream);
    }
    chains.push_back(capture_step(pipeline.steps[step], stream));
    ends.push_back(Frontier::of(stream));
  }
  if (model::kWaits.size() == 0) return chains;
  Frontier last;
  for (size_t i = 0; i < ends.size(); ++i) {
    if (!is_followed[i]) last.add(ends[i]);
  }
  last.apply_to(stream);
  return chains;
}

}  // namespace stitch
