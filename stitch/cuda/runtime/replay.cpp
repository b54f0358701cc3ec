#include <runtime/nodes.h>
#include <runtime/replay.h>

#include <algorithm>

namespace stitch {

Replay::Replay(Pipeline& pipeline, const Layout& layout, const Addresses& addresses, cudaStream_t stream)
    : arguments_(addresses.arguments, addresses.arguments + pipeline.argument_count),
      arena_(addresses.arena) {
  pipeline.bind(layout, addresses);
  graph_ = capture(stream, [&] { launch_in_branches(pipeline, stream, &first_node_of_step_); });
  executable_ = instantiate(graph_);
  nodes_ = nodes_of(graph_);
}

bool Replay::is_for(const Addresses& addresses) const {
  return arena_ == addresses.arena && std::equal(arguments_.begin(), arguments_.end(), addresses.arguments);
}

bool Replay::move(const std::vector<int>& steps, Pipeline& pipeline, const Layout& layout,
                  const Addresses& addresses, cudaStream_t stream) {
  for (const int step : steps) pipeline.bind(step, layout, addresses);
  std::vector<cudaGraphNode_t> targets;
  bool has_same_nodes = true;
  const Graph fresh = capture(stream, [&] {
    for (const int step : steps) {
      pipeline.steps[step].launch(stream);
      targets.insert(targets.end(), nodes_.begin() + first_node_of_step_[step],
                     nodes_.begin() + first_node_of_step_[step + 1]);
      has_same_nodes &= nodes_captured(stream) == targets.size();
    }
  });
  if (!has_same_nodes) return false;
  const std::vector<cudaGraphNode_t> sources = nodes_of(fresh);
  for (size_t i = 0; i < targets.size(); ++i) {
    if (copy_node(executable_.get(), targets[i], sources[i])) continue;
    cudaGetLastError();  // or the caller's next error check would find it
    return false;
  }
  std::copy_n(addresses.arguments, arguments_.size(), arguments_.begin());
  arena_ = addresses.arena;
  return true;
}

void Replay::launch(cudaStream_t stream) const {
  check(cudaGraphLaunch(executable_.get(), stream), "launching the graph");
}

}  // namespace stitch
