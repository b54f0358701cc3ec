// An RNN, GRU or LSTM on CUDA cores: one direction of a layer or a stack in one launch, a block a sequence.
//
// Its `Body` has kCell, kHidden, kLayers, kReverse, kWeightsAreFixed, `using Real`, batch(), steps(), and:
//   projected(step, sequence, row);  initial(sequence, unit);  weight(row, unit);  bias(row)
//   write(step, sequence, unit, value)
// In a stack, the layers' rows and units follow each other, and there are also:
//   input_weight(row, unit);  input_bias(row);  written(step, sequence, unit)
#pragma once

#include <stitch/common/reduce.cuh>

namespace stitch {

enum class Cell { kTanh, kRelu, kGru, kLstm };

template <Cell kCell>
constexpr int kGates = kCell == Cell::kLstm  ? 4
                       : kCell == Cell::kGru ? 3
                                             : 1;

template <class Body>
constexpr int kStateWidth = Body::kHidden * (Body::kCell == Cell::kLstm ? 2 : 1);

struct ExactSigmoid {
  template <class Real>
  STITCH_DEVICE Real operator()(Real x) const {
    return op::sigmoid(x);
  }
};

// The cell: advances one hidden unit by a time step. `from_input(gate)` and `from_state(gate)` are its two
// projections.
template <Cell kCell, class Real, class FromInput, class FromState, class Sigmoid = ExactSigmoid>
STITCH_DEVICE void advance_cell(Real& h, Real& c, FromInput from_input, FromState from_state,
                                Sigmoid sigmoid = {}) {
  const auto both = [&](int gate) -> Real { return from_input(gate) + from_state(gate); };
  if constexpr (kCell == Cell::kLstm) {
    c = sigmoid(both(1)) * c + sigmoid(both(0)) * op::tanh(both(2));
    h = sigmoid(both(3)) * op::tanh(c);
  } else if constexpr (kCell == Cell::kGru) {
    const Real candidate = op::tanh(from_input(2) + sigmoid(both(0)) * from_state(2));
    h = candidate + sigmoid(both(1)) * (h - candidate);
  } else {
    h = kCell == Cell::kRelu ? op::relu(both(0)) : op::tanh(both(0));
  }
}

// `kThreadsPerRow` neighbouring threads, a warp at most, share each row of the weights.
template <class Body, int kBlock, int kThreadsPerRow>
struct RecurrentBlock {
  using Real = typename Body::Real;
  static constexpr int kHidden = Body::kHidden, kRows = kGates<Body::kCell> * kHidden;
  static constexpr bool kHasC = Body::kCell == Cell::kLstm;

  Real h[kHidden], c[kHidden], from_hidden[kRows], projected[Body::kLayers > 1 ? kRows : 1];

  template <class Term, class Bias>
  STITCH_DEVICE static void multiply(Real* sums, Term term, Bias bias) {
    for (int first = 0; first < kRows; first += kBlock / kThreadsPerRow) {
      const int row = min_of(first + int(threadIdx.x) / kThreadsPerRow, kRows - 1);
      Real sum = 0;
#pragma unroll 8
      for (int unit = threadIdx.x % kThreadsPerRow; unit < kHidden; unit += kThreadsPerRow)
        sum += term(row, unit);
      for (int distance = 1; distance < kThreadsPerRow; distance *= 2) sum += shuffle_xor(sum, distance);
      if (threadIdx.x % kThreadsPerRow == 0 && first + threadIdx.x / kThreadsPerRow < kRows)
        sums[row] = sum + bias(row);
    }
  }

  STITCH_DEVICE void run(const Body& body, int sequence, int layer) {
    const int first_row = layer * kRows, first_unit = layer * kStateWidth<Body>;
    for (int unit = threadIdx.x; unit < kHidden; unit += kBlock) {
      h[unit] = body.initial(sequence, first_unit + unit);
      c[unit] = kHasC ? body.initial(sequence, first_unit + kHidden + unit) : 0;
    }
    for (int count = 0; count < body.steps(); ++count) {
      const int step = Body::kReverse ? body.steps() - 1 - count : count;
      __syncthreads();
      multiply(
          from_hidden, [&](int row, int unit) { return body.weight(first_row + row, unit) * h[unit]; },
          [&](int row) { return body.bias(first_row + row); });
      if constexpr (Body::kLayers > 1) {
        const auto term = [&](int row, int unit) {
          return body.input_weight(first_row - kRows + row, unit) *
                 body.written(step, sequence, first_unit - kStateWidth<Body> + unit);
        };
        if (layer > 0)
          multiply(projected, term, [&](int row) { return body.input_bias(first_row - kRows + row); });
      }
      __syncthreads();
      for (int unit = threadIdx.x; unit < kHidden; unit += kBlock) {
        const auto from_input = [&](int gate) -> Real {
          const int row = gate * kHidden + unit;
          return Body::kLayers > 1 && layer > 0 ? projected[row] : body.projected(step, sequence, row);
        };
        advance_cell<Body::kCell>(h[unit], c[unit], from_input,
                                  [&](int gate) { return from_hidden[gate * kHidden + unit]; });
        body.write(step, sequence, first_unit + unit, h[unit]);
        if constexpr (kHasC) body.write(step, sequence, first_unit + kHidden + unit, c[unit]);
      }
    }
  }
};

// A state too large for shared memory lies in the workspace, one for each sequence.
template <class Block>
constexpr bool kSpillsState = sizeof(Block) > kMaxSharedBytes;

template <class Body, class Block, int kBlock>
__global__ void __launch_bounds__(kBlock) recurrent_kernel(const Body body, Block* spilled) {
  extern __shared__ double recurrent_state[];
  Block* block = kSpillsState<Block> ? spilled + blockIdx.x : reinterpret_cast<Block*>(recurrent_state);
  pdl_launch_dependents_and_wait();
  for (int layer = 0; layer < Body::kLayers; ++layer) block->run(body, blockIdx.x, layer);
}

template <class Body, int kBlock, int kThreadsPerRow>
class RecurrentStep : public Step {
  using Block = RecurrentBlock<Body, kBlock, kThreadsPerRow>;
  static constexpr size_t kSharedBytes = kSpillsState<Block> ? 0 : sizeof(Block);

 public:
  void prepare(const Binding& binding) override {
    body_ = Body::bind(binding);
    spilled_ = static_cast<Block*>(binding.workspace);
    allow_shared_bytes(recurrent_kernel<Body, Block, kBlock>, kSharedBytes);
  }

  void launch(cudaStream_t stream) const override {
    launch_pdl(recurrent_kernel<Body, Block, kBlock>, {unsigned(body_.batch()), kBlock, kSharedBytes}, stream,
               body_, spilled_);
  }

 private:
  Body body_{};
  Block* spilled_ = nullptr;
};

}  // namespace stitch
