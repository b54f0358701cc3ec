// A call of cuDNN, and a step that is nothing more. Its workspace starts with the library's own.
//
// `Body` has:
//   cudnn::Problem problem() const;
//   cudnn::Addresses addresses() const;      without the workspace, and the result's if an epilogue follows
#pragma once

#include <stitch/cudnn/plan.cuh>
#include <utility>

namespace stitch::cudnn {

template <int kAlgorithm>
class Call {
 public:
  Call() = default;
  Call(const Call&) = delete;
  ~Call() { delete plan_; }

  void prepare(const Problem& problem, const Addresses& addresses, void* workspace) {
    addresses_ = addresses;
    addresses_.workspace = workspace;
    if (plan_ && problem == problem_) return;
    delete std::exchange(plan_, nullptr);
    plan_ = make_plan(problem, kAlgorithm);
    problem_ = problem;
  }

  void launch(cudaStream_t stream) const { plan_->launch(addresses_, stream); }

 private:
  Problem problem_{};
  Addresses addresses_{};
  Plan* plan_ = nullptr;
};

template <class Body, int kAlgorithm>
class Alone : public Step {
 public:
  void prepare(const Binding& binding) override {
    const Body body = Body::bind(binding);
    call_.prepare(body.problem(), body.addresses(), binding.workspace);
  }
  void launch(cudaStream_t stream) const override { call_.launch(stream); }

 private:
  Call<kAlgorithm> call_;
};

}  // namespace stitch::cudnn
