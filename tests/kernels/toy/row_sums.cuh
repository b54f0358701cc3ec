// Cumulative sums of short rows, with a thread for each row.
#pragma once

#include <stitch/common/index.cuh>
#include <stitch/step.cuh>

template <class Body>
__global__ void row_sums_kernel(const Body body) {
  const int64_t row = int64_t(blockIdx.x) * blockDim.x + threadIdx.x;
  if (row >= body.rows()) return;
  float sum = 0;
  for (int64_t i = row * Body::kLength; i < (row + 1) * Body::kLength; ++i) body.y()[i] = sum += body.x()[i];
}

template <class Body, unsigned kBlock>
struct RowSums : stitch::Step {
  Body body{};
  void prepare(const stitch::Binding& binding) override { body = Body::bind(binding); }
  void launch(cudaStream_t stream) const override {
    const unsigned blocks = (body.rows() + kBlock - 1) / kBlock;
    stitch::launch(row_sums_kernel<Body>, {blocks, kBlock}, stream, body);
  }
};
