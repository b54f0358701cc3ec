// The generic kernel, for pointwise work and reductions. A `Body` holds a step's pointers and sizes, and has:
//   static Body bind(const Binding&);
//   using Threads = RowGroup<...>;  and  kBlock
//   int64_t groups() const;                         how many rows, or vectors of rows, there are
//   __device__ void operator()(const Threads&) const;
// One that transposes, with one thread per row, also has:
//   int64_t pitch() const;                          how many groups apart two lie that touch neighbours
//   using Tiling = Tiles<...>;
#pragma once

#include <stitch/common/reduce.cuh>

namespace stitch {

// The thread mapping of a transpose. A warp takes `kWidth` neighbouring groups from each of several lines a
// pitch apart, so that its reads and its writes both fill whole sectors. `kGroupM` warps go down the lines
// before one goes right.
template <int kWidth, int kGroupM>
struct Tiles {
  static constexpr int kLines = 32 / kWidth;

  static int64_t threads(int64_t groups, int64_t pitch) {
    return ceil_div(groups, kGroupM * kLines * pitch) * ceil_div(pitch, kWidth) * kGroupM * 32;
  }

  template <class Index, class RowGroup>
  STITCH_DEVICE static void place(RowGroup& group, unsigned block, int64_t groups, Index pitch) {
    const Index warp =
        assume_nonnegative<Index>(int64_t(block) * (RowGroup::kThreads / 32) + threadIdx.x / 32);
    const Index across = ceil_div(pitch, kWidth), lane = threadIdx.x % 32, raster_group = warp / kGroupM;
    const Index at = raster_group % across * kWidth + lane % kWidth;
    group.row =
        int64_t((raster_group / across * kGroupM + warp % kGroupM) * kLines + lane / kWidth) * pitch + at;
    group.live = at < pitch && group.row < groups;
  }
};
using ShortLines = Tiles<2, 1>;
using LongLines = Tiles<4, 8>;

constexpr int kTransposeBytes = 8192;

// Transposes through shared memory: each iteration's value goes to the thread of the same row and rank in the
// group that is returned. There, neighbours take neighbouring rows, so a column-major result's stores
// coalesce.
template <int kBlock, int kThreadsPerRow, class T, int N, int kIterations>
STITCH_DEVICE auto transpose_rows(const RowGroup<kBlock, kThreadsPerRow, true>& group, int64_t groups,
                                  Vec<T, N> (&held)[kIterations]) {
  constexpr int kRows = kBlock / kThreadsPerRow;
  constexpr int kPitch =
      kRows + ceil_div(32, kThreadsPerRow);  // The padding keeps a warp's ranks in different banks.
  constexpr int kAtOnce = min_of(kIterations, int(ceil_div(kTransposeBytes, kBlock * sizeof(Vec<T, N>))));
  __shared__ T stage[kAtOnce][N][kThreadsPerRow][kPitch];
  const RowGroup<kBlock, kThreadsPerRow, false> receiver(groups, group.block);
#pragma unroll
  for (int first = 0; first < kIterations; first += kAtOnce) {
    const int count = min_of(kAtOnce, kIterations - first) * N;
    __syncthreads();
#pragma unroll
    for (int at = 0; at < count; ++at)
      stage[at / N][at % N][group.rank][threadIdx.x / kThreadsPerRow] = held[first + at / N][at % N];
    __syncthreads();
#pragma unroll
    for (int at = 0; at < count; ++at)
      held[first + at / N][at % N] = stage[at / N][at % N][receiver.rank][threadIdx.x % kRows];
  }
  return receiver;
}

template <class Body>
constexpr bool kTransposes = requires(Body body) { body.pitch(); };

template <class Body>
unsigned blocks_of(const Body& body) {
  int64_t groups = body.groups();
  if constexpr (kTransposes<Body>) groups = Body::Tiling::threads(groups, body.pitch());
  const int64_t blocks = ceil_div(groups, Body::Threads::kPerBlock);
  if (blocks > INT32_MAX) throw Error("the step needs more blocks than a grid can hold");
  return unsigned(blocks);
}

template <class Body>
STITCH_DEVICE void run_block(const Body& body, unsigned block) {
  typename Body::Threads group(body.groups(), block);
  if constexpr (kTransposes<Body>)
    Body::Tiling::place(group, block, body.groups(), typename Body::Index(body.pitch()));
  body(group);
}

template <class Body>
__global__ void __launch_bounds__(Body::kBlock) loops_kernel(const Body body) {
  pdl_launch_dependents_and_wait();
  run_block(body, blockIdx.x);
}

template <class Body>
class LoopsStep : public Step {
 public:
  void prepare(const Binding& binding) override { body_ = Body::bind(binding); }

  void launch(cudaStream_t stream) const override {
    launch_pdl(loops_kernel<Body>, {blocks_of(body_), Body::kBlock}, stream, body_);
  }

 private:
  Body body_{};
};

}  // namespace stitch
