// Pointwise work that reads in one order and writes in another, through a tile in shared memory.
//
// Its elements form a matrix. Neighbours in a column are read side by side, and those in a row are written
// so. A `Body` has:
//   using Value;  kReadWidth, kWriteWidth         the vectors along each, which divide the matrix
//   Index height() const;  Index width() const;
//   auto input(Index chunk, Index col) const;     computes a vector of a column
//   void output(Index row, Index chunk, Vec<Value, kWriteWidth>) const;
#pragma once

#include <stitch/common/math.cuh>

namespace stitch {

constexpr int kTransposeThreads = 256;

// A block takes `kHeight` by `kWidth` elements. Those that share a row's sectors run one after the other.
template <class Body, int kHeight, int kWidth>
__global__ void __launch_bounds__(kTransposeThreads) transpose_kernel(const Body body) {
  using Index = typename Body::Index;
  constexpr unsigned kDown = kHeight / Body::kReadWidth, kAlong = kWidth / Body::kWriteWidth;
  constexpr int kReads = ceil_div(kDown * kWidth, kTransposeThreads);
  __shared__ typename Body::Value tile[kHeight][kWidth + 1];
  const unsigned across = ceil_div(body.width(), kWidth);
  const Index top = assume_nonnegative<Index>(blockIdx.x / across) * kHeight;
  const Index left = assume_nonnegative<Index>(blockIdx.x % across) * kWidth;
  pdl_launch_dependents_and_wait();

  // A thread outside the matrix repeats its edge, so that no branch separates the loads.
  const auto held = per_element<kReads>([&](int turn) {
    const unsigned item = turn * kTransposeThreads + threadIdx.x;
    const Index chunk =
        min_of(top / Body::kReadWidth + Index(item % kDown), body.height() / Body::kReadWidth - 1);
    const Index col = min_of(left + Index(item / kDown), body.width() - 1);
    return Vec<typename Body::Value, Body::kReadWidth>(
        body.input(assume_nonnegative<Index>(chunk), assume_nonnegative<Index>(col)));
  });
#pragma unroll
  for (int turn = 0; turn < kReads; ++turn) {
    const unsigned item = turn * kTransposeThreads + threadIdx.x;
#pragma unroll
    for (int e = 0; e < Body::kReadWidth; ++e) {
      if (item < kDown * kWidth) tile[item % kDown * Body::kReadWidth + e][item / kDown] = held[turn][e];
    }
  }
  __syncthreads();
#pragma unroll
  for (unsigned first = 0; first < kHeight * kAlong; first += kTransposeThreads) {
    const unsigned item = first + threadIdx.x, row = item / kAlong, col = item % kAlong * Body::kWriteWidth;
    if (row >= kHeight || top + Index(row) >= body.height() || left + Index(col) >= body.width()) continue;
    body.output(assume_nonnegative<Index>(top + row),
                assume_nonnegative<Index>(left + col) / Body::kWriteWidth,
                per_element<Body::kWriteWidth>([&](int e) { return tile[row][col + e]; }));
  }
}

template <class Body, int kHeight, int kWidth>
class TransposeStep : public Step {
  static_assert(kHeight % Body::kReadWidth == 0 && kWidth % Body::kWriteWidth == 0);

 public:
  void prepare(const Binding& binding) override {
    body_ = Body::bind(binding);
    const int64_t blocks =
        ceil_div(int64_t(body_.height()), kHeight) * ceil_div(int64_t(body_.width()), kWidth);
    if (blocks > INT32_MAX) throw Error("the step needs more blocks than a grid can hold");
    blocks_ = unsigned(blocks);
  }

  void launch(cudaStream_t stream) const override {
    launch_pdl(transpose_kernel<Body, kHeight, kWidth>, {blocks_, kTransposeThreads}, stream, body_);
  }

 private:
  Body body_{};
  unsigned blocks_ = 0;
};

}  // namespace stitch
