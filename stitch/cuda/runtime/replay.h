// A call as a CUDA graph, which can follow its tensors to other addresses.
#pragma once

#include <runtime/capture.h>

namespace stitch {

// `stream` is the context's own, and is only ever captured.
class Replay {
 public:
  Replay(Pipeline& pipeline, const Layout& layout, const Addresses& addresses, cudaStream_t stream);

  Addresses addresses() const { return {arguments_.data(), arena_}; }
  bool is_for(const Addresses& addresses) const;
  // Captures `steps` again, and changes their nodes in place. Unless it gives true, the graph is spoilt.
  bool move(const std::vector<int>& steps, Pipeline& pipeline, const Layout& layout,
            const Addresses& addresses, cudaStream_t stream);
  void launch(cudaStream_t stream) const;

 private:
  std::vector<void*> arguments_;
  void* arena_;
  Graph graph_;
  Executable executable_;
  std::vector<NodeChain> nodes_of_step_;
};

}  // namespace stitch
