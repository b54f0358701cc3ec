// A GEMM of a few rows by a weight so small that all of it fits in the SMs' shared memory.
//
// Such a step is bound by latency. So every block asks for its whole share of the weight at its start, and
// lets the next kernel start too: under PDL, several steps' weights arrive while an earlier one runs. What is
// left after the wait is one load of the rows, straight into mma.sync's registers, and a sum over the warps.
// With split-K, the blocks of a cluster send their sums to the first.
#pragma once

#include <stitch/gemm/sm90_awaited_tile.cuh>
#include <stitch/ptx/tma.cuh>

namespace stitch::sm90 {

// A block takes `kTileN` columns and `kKTiles` k-tiles of 128 bytes. At most `kInFlight` of those are on
// their way at once: more would only queue, and the running kernel's own loads behind them.
template <class Body, int kTileN, int kKTiles, int kSplitK, int kInFlight>
struct ResidentGemmKernel {
  using T = typename Body::Element;
  static constexpr int kTileM = 8, kWarps = 8, kConsumers = 32 * kWarps, kThreads = kConsumers + 8 * kTileM;
  static constexpr int kWarpsK = kKTiles >= 8 ? 8 : kKTiles >= 4 ? 4 : kKTiles >= 2 ? 2 : 1;
  // A group is the 8 columns of one MMA. Warps take k-tiles and groups in turn.
  static constexpr int kGroups = kTileN / 8, kWarpsN = kWarps / kWarpsK;
  static constexpr int kOwnKTiles = ceil_div(kKTiles, kWarpsK), kOwnGroups = ceil_div(kGroups, kWarpsN);
  // A row of sums ends in its sum of squares, for a fused RMSNorm.
  static constexpr int kPitch = kTileN + 4, kQuads = kTileN / 4;
  static constexpr bool kNorm = HasNorm<Body>;

  // Once a warp has read a group of its first k-tile, that memory takes the warp's sums for the group.
  union Group {
    uint4 weights[8][8];
    alignas(16) float sums[kTileM][8];
  };
  struct Storage {
    Group tiles[kKTiles][kGroups];
    // The other splits' sums, and last the output.
    alignas(16) float totals[kSplitK][kTileM][kPitch];
    alignas(16) float squares[kTileM][kWarpsK];
    Mbarrier full[kKTiles], summed, arrived, ready;
  };

  CUtensorMap weights_map;
  Body body;
  Matrix<const T> a;
  int m, k;
  bool b_is_weight;

  STITCH_DEVICE void run(Storage& shared) const {
    const int warp = warp_index(), part = blockIdx.x % kSplitK, col = blockIdx.x / kSplitK * kTileN;
    const int row = blockIdx.y * kTileM, rows = min_of(kTileM, m - row), first_k = part * kKTiles * kKTile;
    if (threadIdx.x < kKTiles) shared.full[threadIdx.x].init(1);
    if (threadIdx.x == kConsumers) {
      shared.summed.init(kConsumers);
      shared.arrived.init(1);
      shared.ready.init(kConsumers);
      shared.arrived.arrive_expect_tx(part == 0 ? (kSplitK - 1) * rows * (kTileN + kNorm) * 4 : 0);
    }
    fence_mbarrier_init_and_sync<(kSplitK > 1)>();
    pdl_launch_dependents();
    if (warp < kWarps) {
      multiply(shared, warp, row, rows, first_k);
      shared.summed.arrive();
      shared.summed.wait(0);
      add_up(shared, part, rows);
      return;
    }
    if (!b_is_weight) pdl_wait();
    if (warp == kWarps && elect_one()) {
      for (int k_tile = 0; k_tile < kKTiles; ++k_tile) {
        if (k_tile >= kInFlight) shared.full[k_tile - kInFlight].wait(0);
        Mbarrier& full = shared.full[k_tile];
        full.arrive_expect_tx(sizeof(shared.tiles[0]));
        tma_load(shared.tiles[k_tile], weights_map, full, first_k + k_tile * kKTile, col, true);
      }
    }
    if (part > 0) return;
    __syncwarp();
    pdl_wait();
    const AwaitedTile<kTileN, typename Body::Index> tile{
        {shared.totals[kSplitK - 1][0], kPitch, row, col, rows}, &shared.ready};
    // A chunk at a time. A step of one row needs no second, whose registers would spill.
    run_epilogue<1>(body, tile, threadIdx.x - kConsumers, kThreads - kConsumers);
  }

 private:
  static constexpr int kKTile = kTileRowElements<T>;

  // The order of K within a k-tile is free. A lane takes 32 adjacent bytes, of one row and of one column.
  STITCH_DEVICE void multiply(Storage& shared, int warp, int row, int rows, int first_k) const {
    const int warp_k = warp % kWarpsK, warp_n = warp / kWarpsK, line = threadIdx.x % 32 / 4,
              quad = threadIdx.x % 4;
    const int own_k = first_k + warp_k * kKTile + 16 * quad;
    const int inside = line < rows ? min_of(k, first_k + kKTiles * kKTile) - own_k : 0;
    const T* first_x = a.data + (row + line) * a.pitch + own_k;
    uint4 x[2 * kOwnKTiles];
    pdl_wait();
#pragma unroll
    for (int i = 0; i < 2 * kOwnKTiles; ++i) {
      const int at = i / 2 * kWarpsK * kKTile + i % 2 * 8;
      x[i] = at < inside ? __ldcg(reinterpret_cast<const uint4*>(first_x + at)) : uint4{};
    }
    // Each lane waits for another of the warp's k-tiles.
    if (const int k_tile = warp_k + threadIdx.x % 32 * kWarpsK; k_tile < kKTiles) shared.full[k_tile].wait(0);
    __syncwarp();
    float acc[kOwnGroups][4] = {}, products[4] = {};
#pragma unroll
    for (int i = 0; i < 2 * kOwnKTiles; ++i) {
      const int k_tile = warp_k + i / 2 * kWarpsK;
      if (kKTiles % kWarpsK != 0 && k_tile >= kKTiles) break;
      const uint4 own = x[i];
      const uint32_t first[] = {own.x, 0, own.y, 0}, second[] = {own.z, 0, own.w, 0};
      const auto add_product = [&](float* sums, uint4 other) {
        mma<T>(sums, first, other.x, other.y);
        mma<T>(sums, second, other.z, other.w);
      };
      if constexpr (kNorm) add_product(products, own);
#pragma unroll
      for (int j = 0; j < kOwnGroups; ++j) {
        if (const int group = warp_n + j * kWarpsN; kGroups % kWarpsN == 0 || group < kGroups)
          add_product(acc[j], shared.tiles[k_tile][group].weights[line][(2 * quad + i % 2) ^ line]);
      }
    }
    __syncwarp();
#pragma unroll
    for (int j = 0; j < kOwnGroups; ++j) {
      if (const int group = warp_n + j * kWarpsN; kGroups % kWarpsN == 0 || group < kGroups)
        *reinterpret_cast<float2*>(&shared.tiles[warp_k][group].sums[line][2 * quad]) = {acc[j][0],
                                                                                         acc[j][1]};
    }
    // The rows' sums of squares are the diagonal of A Aᵀ.
    if (kNorm && warp_n == 0 && quad == line / 2)
      shared.squares[line][warp_k] = line % 2 ? products[1] : products[0];
  }

  // Over the warps and then the splits, in a fixed order.
  STITCH_DEVICE static void add_up(Storage& shared, int part, int rows) {
    for (int item = threadIdx.x; item < rows * kQuads; item += kConsumers) {
      const int row = item / kQuads, col = item % kQuads * 4;
      Vec<float, 4> total = 0.0f;
      float squares = 0;
#pragma unroll
      for (int warp_k = 0; warp_k < kWarpsK; ++warp_k) {
        total = total + load<4>(&shared.tiles[warp_k][col / 8].sums[row][col % 8]);
        if constexpr (kNorm) squares += shared.squares[row][warp_k];
      }
      if constexpr (kSplitK > 1) {
        if (part > 0) {
          float* inbox = shared.totals[part - 1][row];
          const auto words = per_element<4>([&](int i) { return __float_as_uint(total[i]); });
          st_async(inbox + col, words.elements, shared.arrived, 0);
          if (kNorm && col == 0) st_async(inbox + kTileN, squares, shared.arrived, 0);
          continue;
        }
        shared.arrived.wait_for_cluster(0);
#pragma unroll
        for (int other = 0; other < kSplitK - 1; ++other) {
          total = total + load<4>(&shared.totals[other][row][col]);
          if constexpr (kNorm) squares += shared.totals[other][row][kTileN];
        }
      }
      if constexpr (kNorm) total = total * Vec<float, 4>(Body::row_scale(squares));
      store<4>(&shared.totals[kSplitK - 1][row][col], total);
    }
    shared.ready.arrive();
  }
};

template <class Kernel>
__global__ void __launch_bounds__(Kernel::kThreads, 3)
    resident_gemm_kernel(const __grid_constant__ Kernel kernel) {
  kernel.run(shared_storage<typename Kernel::Storage>());
}

template <class Body, int kTileN, int kKTiles, int kSplitK, int kInFlight>
class ResidentGemm : public Step {
  using Kernel = ResidentGemmKernel<Body, kTileN, kKTiles, kSplitK, kInFlight>;
  static constexpr size_t kSharedBytes = sizeof(typename Kernel::Storage);

 public:
  void prepare(const Binding& binding) override {
    const Body body = Body::bind(binding);
    const auto matmul = body.matmul();
    if (matmul.k > kSplitK * kKTiles * kTileRowElements<typename Body::Element>)
      throw Error("the resident GEMM has too few k-tiles for its K");
    grid_ = dim3(ceil_div(matmul.n, kTileN) * kSplitK, ceil_div(matmul.m, Kernel::kTileM));
    if (matmul.m == 0 || matmul.n == 0) return;
    kernel_ = {tensor_map(matmul.b.data, {matmul.k, matmul.n}, {matmul.b.pitch}, kTileN),
               body,
               matmul.a,
               int(matmul.m),
               int(matmul.k),
               matmul.b_is_weight};
    allow_shared_bytes(resident_gemm_kernel<Kernel>, kSharedBytes);
    // An SM divides its memory between L1 and shared memory only while it is empty.
    check(cudaFuncSetAttribute(resident_gemm_kernel<Kernel>, cudaFuncAttributePreferredSharedMemoryCarveout,
                               cudaSharedmemCarveoutMaxShared),
          "asking for all the shared memory");
  }

  void launch(cudaStream_t stream) const override {
    launch_pdl(resident_gemm_kernel<Kernel>, {grid_, Kernel::kThreads, kSharedBytes, kSplitK}, stream,
               kernel_);
  }

 private:
  Kernel kernel_{};
  dim3 grid_;
};

}  // namespace stitch::sm90
