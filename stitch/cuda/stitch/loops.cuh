// The generic kernel. A `Body` holds a step's pointers and sizes, and has:
//   static Body bind(const Binding&);
//   using Threads = Team<...>;  and  kBlock
//   int64_t teams() const;                          how many rows, or vectors of rows, there are
//   __device__ void operator()(const Threads&) const;
// One that transposes, with teams of one thread, also has:
//   int64_t pitch() const;                          how many teams apart two lie that touch neighbours
//   using Tiling = Tiles<...>;
#pragma once

#include <stitch/common/reduce.cuh>

namespace stitch {

// Where a kernel transposes, a warp takes `kWidth` neighbouring teams from each of several lines a pitch
// apart. Its reads and its writes then both fill whole sectors. `kGroupM` warps go down the lines before one
// goes right.
template <int kWidth, int kGroupM>
struct Tiles {
  static constexpr int kLines = 32 / kWidth;

  static int64_t threads(int64_t teams, int64_t pitch) {
    return ceil_div(teams, kGroupM * kLines * pitch) * ceil_div(pitch, kWidth) * kGroupM * 32;
  }

  template <class Index, class Team>
  STITCH_DEVICE static void place(Team& team, int64_t teams, Index pitch) {
    const Index warp =
        assume_nonnegative<Index>(int64_t(blockIdx.x) * (Team::kThreads / 32) + threadIdx.x / 32);
    const Index across = ceil_div(pitch, kWidth), lane = threadIdx.x % 32, band = warp / kGroupM;
    const Index at = band % across * kWidth + lane % kWidth;
    team.row = int64_t((band / across * kGroupM + warp % kGroupM) * kLines + lane / kWidth) * pitch + at;
    team.live = at < pitch && team.row < teams;
  }
};
using ShortLines = Tiles<2, 1>;
using LongLines = Tiles<4, 8>;

constexpr int kHandedBytes = 8192;

// Gives each turn's value to the thread of the same row and rank in the team that is returned. There,
// neighbours take neighbouring rows, so a warp writes whole lines of a result that runs down the rows.
template <int kBlock, int kSize, class T, int N, int kIterations>
STITCH_DEVICE auto hand_across(const Team<kBlock, kSize, true>& team, int64_t teams,
                               Vec<T, N> (&held)[kIterations]) {
  constexpr int kRows = kBlock / kSize;
  constexpr int kPitch = kRows + ceil_div(32, kSize);  // The padding keeps a warp's ranks in different banks.
  constexpr int kAtOnce = min_of(kIterations, int(ceil_div(kHandedBytes, kBlock * sizeof(Vec<T, N>))));
  __shared__ T stage[kAtOnce][N][kSize][kPitch];
  const Team<kBlock, kSize, false> taker(teams);
#pragma unroll
  for (int first = 0; first < kIterations; first += kAtOnce) {
    const int count = min_of(kAtOnce, kIterations - first) * N;
    if (first > 0) __syncthreads();
#pragma unroll
    for (int at = 0; at < count; ++at)
      stage[at / N][at % N][team.rank][threadIdx.x / kSize] = held[first + at / N][at % N];
    __syncthreads();
#pragma unroll
    for (int at = 0; at < count; ++at)
      held[first + at / N][at % N] = stage[at / N][at % N][taker.rank][threadIdx.x % kRows];
  }
  return taker;
}

template <class Body>
constexpr bool kTransposes = requires(Body body) { body.pitch(); };

template <class Body>
__global__ void __launch_bounds__(Body::kBlock) loops_kernel(const Body body) {
  pdl_launch_dependents_and_wait();
  typename Body::Threads team(body.teams());
  if constexpr (kTransposes<Body>)
    Body::Tiling::place(team, body.teams(), typename Body::Index(body.pitch()));
  body(team);
}

template <class Body>
class LoopsStep : public Step {
 public:
  void prepare(const Binding& binding) override { body_ = Body::bind(binding); }

  void launch(cudaStream_t stream) const override {
    int64_t teams = body_.teams();
    if constexpr (kTransposes<Body>) teams = Body::Tiling::threads(teams, body_.pitch());
    const int64_t blocks = ceil_div(teams, Body::Threads::kPerBlock);
    if (blocks > INT32_MAX) throw Error("the step needs more blocks than a grid can hold");
    launch_pdl(loops_kernel<Body>, {unsigned(blocks), Body::kBlock}, stream, body_);
  }

 private:
  Body body_{};
};

}  // namespace stitch
