// cuDNN's plans, through its frontend. Those headers are slow to compile, so only this file has them.
#define CUDNN_FRONTEND_SKIP_JSON_LIB
#include <cudnn_frontend.h>

#include <list>
#include <map>
#include <mutex>
#include <stitch/cudnn/plan.cuh>

namespace stitch::cudnn {
namespace {

namespace fe = cudnn_frontend;
using Graph = std::shared_ptr<fe::graph::Graph>;

constexpr size_t kCachedGraphs = 256;

void check(fe::error_t status, const char* what) {
  if (status.is_bad()) throw Error(what, status.get_message().c_str());
}

void check(cudnnStatus_t status, const char* what) {
  if (status != CUDNN_STATUS_SUCCESS) throw Error(what, cudnnGetErrorString(status));
}

// What all steps and threads share on one device. It is never destroyed, which would synchronise the device.
struct Library {
  struct Cached {
    Problem problem;
    int algorithm;
    Graph graph;
    int64_t plan;
  };

  // A handle has one stream at a time.
  std::mutex in_use;
  cudnnHandle_t handle = nullptr;
  // The latest first. A model's layers repeat, and so do dynamic sizes.
  std::list<Cached> cached;

  static Library& current() {
    static std::mutex creating;
    static auto& all = *new std::map<int, Library>;
    int device;
    stitch::check(cudaGetDevice(&device), "finding the current device");
    const std::lock_guard lock(creating);
    Library& library = all[device];
    if (!library.handle) check(cudnnCreate(&library.handle), "cudnnCreate");
    return library;
  }
};

Graph describe(const Problem& problem) {
  const auto first = [](const int64_t* values, int count) { return std::vector(values, values + count); };
  const auto lay_out = [&](fe::graph::Tensor_attributes& tensor, int position) -> auto& {
    const auto& [shape, strides] = problem.tensors[position];
    return tensor.set_uid(position + 1)
        .set_dim(first(shape, problem.rank))
        .set_stride(first(strides, problem.rank));
  };
  const Graph graph = std::make_shared<fe::graph::Graph>();
  const auto operand = [&](int position) {
    fe::graph::Tensor_attributes tensor;
    return graph->tensor(lay_out(tensor, position));
  };
  graph
      ->set_io_data_type(problem.type == Type::kBf16   ? fe::DataType_t::BFLOAT16
                         : problem.type == Type::kFp16 ? fe::DataType_t::HALF
                                                       : fe::DataType_t::FLOAT)
      .set_intermediate_data_type(fe::DataType_t::FLOAT)
      .set_compute_data_type(fe::DataType_t::FLOAT);
  if (problem.operation == Operation::kConvolution) {
    const auto settings = fe::graph::Conv_fprop_attributes()
                              .set_stride(first(problem.stride, problem.rank - 2))
                              .set_padding(first(problem.padding, problem.rank - 2))
                              .set_dilation(first(problem.dilation, problem.rank - 2));
    lay_out(*graph->conv_fprop(operand(0), operand(1), settings), 2).set_output(true);
  } else {
    const auto settings = fe::graph::SDPA_attributes()
                              .set_generate_stats(false)
                              .set_attn_scale(problem.scale)
                              .set_causal_mask(problem.causal);
    lay_out(*graph->sdpa(operand(0), operand(1), operand(2), settings)[0], 3).set_output(true);
  }
  return graph;
}

// Leaves out the engines that round more than a plain sum does, or whose results change from call to call.
void find_engines(fe::graph::Graph& graph, const Problem& problem, cudnnHandle_t handle) {
  using Note = fe::NumericalNote_t;
  check(graph.validate(), "describing a problem to cuDNN");
  check(graph.build_operation_graph(handle), "describing a problem to cuDNN");
  check(graph.create_execution_plans({fe::HeurMode_t::A, fe::HeurMode_t::FALLBACK}),
        "asking cuDNN for engines");
  graph.deselect_workspace_greater_than(kWorkspaceBytes);
  if (problem.operation != Operation::kConvolution) return;
  graph.deselect_numeric_notes({Note::DOWN_CONVERT_INPUTS, Note::REDUCED_PRECISION_REDUCTION, Note::FFT,
                                Note::WINOGRAD, Note::NONDETERMINISTIC});
  if (problem.type == Type::kFloat && !problem.allow_tf32) graph.deselect_numeric_notes({Note::TENSOR_CORE});
  // Each new size would wait for a compiler.
  graph.deselect_behavior_notes({fe::BehaviorNote_t::RUNTIME_COMPILATION});
}

// Builds the usable plans up to the `algorithm`-th, and gives the index of the last.
int64_t build_plan(fe::graph::Graph& graph, int algorithm) {
  int64_t last = -1;
  for (int64_t index = 0; index < graph.get_execution_plan_count() && algorithm >= 0; ++index) {
    if (graph.build_plan_at_index(index).is_bad()) continue;
    last = index;
    --algorithm;
  }
  if (last < 0) throw Error("cuDNN has no engine for these sizes");
  return last;
}

class FrontendPlan : public Plan {
 public:
  FrontendPlan(Library& library, const Library::Cached& cached) : library_(library), cached_(cached) {}

  void launch(const Addresses& addresses, cudaStream_t stream) const override {
    std::unordered_map<int64_t, void*> tensors;
    for (int position = 0; position < cached_.problem.tensor_count(); ++position)
      tensors[position + 1] = const_cast<void*>(addresses.tensors[position]);
    const std::lock_guard lock(library_.in_use);
    check(cudnnSetStream(library_.handle, stream), "cudnnSetStream");
    check(cached_.graph->execute_plan_at_index(library_.handle, tensors, addresses.workspace, cached_.plan),
          "running cuDNN's plan");
  }

 private:
  Library& library_;
  Library::Cached cached_;
};

}  // namespace

// The file is compiled as a whole program, which drops the rest of the frontend and hides what stays.
[[gnu::externally_visible]] Plan* make_plan(const Problem& problem, int algorithm) {
  Library& library = Library::current();
  const std::lock_guard lock(library.in_use);
  for (const Library::Cached& cached : library.cached) {
    if (cached.problem == problem && cached.algorithm == algorithm) return new FrontendPlan(library, cached);
  }
  // The last launch's stream may be capturing, or gone.
  check(cudnnSetStream(library.handle, cudaStreamPerThread), "cudnnSetStream");
  const Graph graph = describe(problem);
  find_engines(*graph, problem, library.handle);
  library.cached.push_front({problem, algorithm, graph, build_plan(*graph, algorithm)});
  if (library.cached.size() > kCachedGraphs) library.cached.pop_back();
  return new FrontendPlan(library, library.cached.front());
}

}  // namespace stitch::cudnn
