#include <runtime/nodes.h>
#include <runtime/replay.h>

#include <algorithm>

namespace stitch {

Replay::Replay(Pipeline& pipeline, const Layout& layout, const Addresses& addresses, cudaStream_t stream)
    : arguments_(addresses.arguments, addresses.arguments + pipeline.argument_count),
      arena_(addresses.arena) {
  pipeline.bind(layout, addresses);
  graph_ = capture(stream, [&] { nodes_of_step_ = launch_in_branches(pipeline, stream); });
  executable_ = instantiate(graph_);
}

bool Replay::is_for(const Addresses& addresses) const {
  return arena_ == addresses.arena && std::equal(arguments_.begin(), arguments_.end(), addresses.arguments);
}

bool Replay::move(const std::vector<int>& steps, Pipeline& pipeline, const Layout& layout,
                  const Addresses& addresses, cudaStream_t stream) {
  for (const int step : steps) pipeline.bind(step, layout, addresses);
  std::vector<NodeChain> sources;
  const Graph fresh = capture(stream, [&] {
    for (const int step : steps) sources.push_back(capture_step(pipeline.steps[step], stream));
  });
  for (size_t at = 0; at < steps.size(); ++at) {
    const NodeChain &target = nodes_of_step_[steps[at]], &source = sources[at];
    if (!target || !source || target->size() != source->size()) return false;
    for (size_t i = 0; i < target->size(); ++i) {
      if (copy_node(executable_.get(), (*target)[i], (*source)[i])) continue;
      cudaGetLastError();  // or the caller's next error check would find it
      return false;
    }
  }
  std::copy_n(addresses.arguments, arguments_.size(), arguments_.begin());
  arena_ = addresses.arena;
  return true;
}

void Replay::launch(cudaStream_t stream) const {
  check(cudaGraphLaunch(executable_.get(), stream), "launching the graph");
}

}  // namespace stitch
