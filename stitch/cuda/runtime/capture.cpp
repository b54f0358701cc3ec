#include <runtime/capture.h>

#include <algorithm>

namespace stitch {
namespace {

size_t node_count(cudaGraph_t graph) {
  size_t count = 0;
  check(cudaGraphGetNodes(graph, nullptr, &count), "counting a graph's nodes");
  return count;
}

// The nodes of a capture that its next launch will follow.
struct Frontier {
  cudaGraph_t graph = nullptr;
  std::vector<cudaGraphNode_t> nodes;
  std::vector<cudaGraphEdgeData> edges;

  static Frontier of(cudaStream_t stream) {
    cudaStreamCaptureStatus status;
    const cudaGraphNode_t* nodes = nullptr;
    const cudaGraphEdgeData* edges = nullptr;
    size_t count = 0;
    Frontier frontier;
    check(cudaStreamGetCaptureInfo(stream, &status, nullptr, &frontier.graph, &nodes, &edges, &count),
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

size_t nodes_captured(cudaStream_t stream) { return node_count(Frontier::of(stream).graph); }

std::vector<cudaGraphNode_t> nodes_of(const Graph& graph) {
  size_t count = node_count(graph.get());
  std::vector<cudaGraphNode_t> nodes(count);
  if (count) check(cudaGraphGetNodes(graph.get(), nodes.data(), &count), "listing a graph's nodes");
  return nodes;
}

void launch_in_branches(const Pipeline& pipeline, cudaStream_t stream, std::vector<size_t>* node_counts) {
  // Entry 0 is the start of the call, and entry i + 1 the end of step i.
  std::vector<Frontier> ends = {Frontier::of(stream)};
  std::vector<bool> is_followed(pipeline.steps.size() + 1);
  const model::Wait* wait = model::kWaits.begin();
  const auto count_nodes = [&] {
    if (node_counts) node_counts->push_back(node_count(ends[0].graph));
  };
  count_nodes();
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
    pipeline.steps[step].launch(stream);
    ends.push_back(Frontier::of(stream));
    count_nodes();
  }
  if (model::kWaits.size() == 0) return;
  Frontier last;
  for (size_t i = 0; i < ends.size(); ++i) {
    if (!is_followed[i]) last.add(ends[i]);
  }
  last.apply_to(stream);
}

}  // namespace stitch
