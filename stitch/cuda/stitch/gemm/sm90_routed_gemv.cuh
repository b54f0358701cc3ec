// A mixture of experts' GEMM for so few rows that each has its own expert, as in a step of decoding.
//
// A block takes `kTileN` columns of one row, and asks for all their weights at once. Several blocks share an
// SM and leave one by one, so the next kernel's come in, and keep the memory busy, while this one ends.
#pragma once

#include <stitch/gemm/routing.cuh>
#include <stitch/ptx/tma.cuh>
#include <stitch/ptx/warp.cuh>

namespace stitch::sm90 {

STITCH_DEVICE void bulk_load(void* to, const void* from, int bytes, Mbarrier& full, bool read_once) {
#define STITCH_BULK_LOAD(modifiers, operands, ...)                                           \
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes" modifiers \
               " [%0], [%1], %2, [%3]" operands ";" ::"r"(shared_address(to)),               \
               "l"(from), "r"(bytes), "r"(full.address())__VA_OPT__(, ) __VA_ARGS__          \
               : "memory")
  if (read_once)
    STITCH_BULK_LOAD(".L2::cache_hint", ", %4", "l"(evict_first()));
  else
    STITCH_BULK_LOAD("", "");
#undef STITCH_BULK_LOAD
}

// With `kEarly`, an earlier GEMM has read the same groups. They are then known before the PDL wait, so the
// weights need not wait. That is checked after it.
template <class Body, int kK, int kTileN, bool kEarly>
struct RoutedGemvKernel {
  using T = typename Body::Element;
  static constexpr int kWarps = 8, kThreads = 32 * kWarps, kOwnCols = kTileN / kWarps, kRun = 8;
  static_assert(kTileN % (2 * kRun) == 0 && kK % 8 == 0);

  struct Storage {
    T weights[kTileN][kK], row[kK];
    alignas(16) float output[kTileN];
    Mbarrier full;
    int phase;
  };

  RoutingOf<Body, 1> routing;
  Body body;

  STITCH_DEVICE void run(Storage& shared) const {
    const unsigned across = routing.matmul.n / kTileN;
    const int row = blockIdx.x / across, col = blockIdx.x % across * kTileN;
    if (threadIdx.x == 0) shared.full.init(1);
    fence_mbarrier_init_and_sync<false>();
    if constexpr (kEarly) pdl_launch_dependents();
    if (threadIdx.x == 0) produce(shared, row, col);
    pdl_wait();
    // Only now, so that the next kernel finds the groups written.
    if constexpr (!kEarly) pdl_launch_dependents();
    __syncthreads();
    shared.full.wait(shared.phase);
    multiply(shared, threadIdx.x / 32 * kOwnCols, threadIdx.x % 32);
    __syncthreads();
    const OutputTile<float, kTileN, typename Body::Index> tile{shared.output, kTileN, row, col, 1};
    if (threadIdx.x < 32) run_epilogue<1>(body, tile, threadIdx.x, 32);
  }

 private:
  STITCH_DEVICE void produce(Storage& shared, int row, int col) const {
    const auto& matmul = routing.matmul;
    shared.full.arrive_expect_tx(sizeof(shared.weights) + sizeof(shared.row));
    int early = 0;
    if constexpr (kEarly) {
      // Past L1, which could otherwise keep a stale line.
      early = min_of(uint64_t(__ldcg(routing.group_of(row))), uint64_t(Body::kGroups - 1));
      load_weights(shared, early, col);
    }
    pdl_wait();
    const auto* own_row = matmul.a + unsigned(row) / Body::kRepeat * matmul.a_pitch;
    bulk_load(shared.row, own_row, sizeof(shared.row), shared.full, false);
    const int group = routing.checked(*routing.group_of(row));
    const bool was_stale = kEarly && group != early;
    if (was_stale) {
      shared.full.wait(0);
      shared.full.arrive_expect_tx(sizeof(shared.weights));
    }
    if (was_stale || !kEarly) load_weights(shared, group, col);
    shared.phase = was_stale;
  }

  STITCH_DEVICE void load_weights(Storage& shared, int group, int col) const {
    const auto& matmul = routing.matmul;
#pragma unroll
    for (int own = 0; own < kTileN; own += kRun) {
      const int64_t line = group * matmul.n + matmul.column_of_b(col + own);
      bulk_load(shared.weights[own], matmul.b + line * kK, kRun * kK * sizeof(T), shared.full, true);
    }
  }

  STITCH_DEVICE static void multiply(Storage& shared, int first_col, int lane) {
    Vec<float, 2> sums[kOwnCols];
#pragma unroll
    for (auto& sum : sums) sum = 0.0f;
#pragma unroll 4
    for (int k = 8 * lane; k < kK; k += 8 * 32) {
      const auto x = load<8>(shared.row + k);
#pragma unroll
      for (int col = 0; col < kOwnCols; ++col) {
        const auto weights = load<8>(shared.weights[first_col + col] + k);
#pragma unroll
        for (int i = 0; i < 8; ++i) sums[col][i % 2] += x[i] * weights[i];
      }
    }
#pragma unroll
    for (int col = 0; col < kOwnCols; ++col) {
      float sum = sums[col][0] + sums[col][1];
#pragma unroll
      for (int distance = 16; distance > 0; distance /= 2) sum += shuffle_xor(sum, distance);
      if (lane == 0) shared.output[first_col + col] = sum;
    }
  }
};

template <class Kernel>
__global__ void __launch_bounds__(Kernel::kThreads, 4)
    routed_gemv_kernel(const __grid_constant__ Kernel kernel) {
  kernel.run(shared_storage<typename Kernel::Storage>());
}

template <class Body, int kK, int kTileN, bool kEarly>
class RoutedGemv : public Step {
  using Kernel = RoutedGemvKernel<Body, kK, kTileN, kEarly>;
  static constexpr size_t kSharedBytes = sizeof(typename Kernel::Storage);

 public:
  void prepare(const Binding& binding) override {
    const Body body = Body::bind(binding);
    const auto matmul = body.matmul(binding.fault);
    kernel_ = {RoutingOf<Body, 1>{matmul}, body};
    blocks_ = matmul.m * (matmul.n / kTileN);
    allow_shared_bytes(routed_gemv_kernel<Kernel>, kSharedBytes);
    // An SM divides its memory between L1 and shared memory only while it is empty.
    check(cudaFuncSetAttribute(routed_gemv_kernel<Kernel>, cudaFuncAttributePreferredSharedMemoryCarveout,
                               cudaSharedmemCarveoutMaxShared),
          "asking for all the shared memory");
  }

  void launch(cudaStream_t stream) const override {
    if (blocks_ > 0)
      launch_pdl(routed_gemv_kernel<Kernel>, {blocks_, Kernel::kThreads, kSharedBytes}, stream, kernel_);
  }

 private:
  Kernel kernel_{};
  unsigned blocks_ = 0;
};

}  // namespace stitch::sm90
