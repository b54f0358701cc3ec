// The problem of a mixture of experts' GEMM, and the kernel that sorts its rows into tiles of one group each.
//
// Such a GEMM's `Body` has `using Group`, `kGroups`, `kRepeat` and `kTop`, and its `matmul(fault)`
// gives a `RoutedMatmul`.
#pragma once

#include <stitch/gemm/epilogue.cuh>

namespace stitch {

// Row i of the output is row i / kRepeat of A times the matrix `groups[i]` of B, which is [groups, n, k].
// The groups lie in runs of kTop that are `group_stride` apart, as the first places of a sort's lines do.
// With `interleaves`, runs of 8 columns come from the first and the second half of that matrix in turn.
template <class T, class Group>
struct RoutedMatmul {
  const T* a;
  int64_t a_pitch;
  const T* b = nullptr;
  int64_t b_pitch = 0;
  const Group* groups;
  int64_t group_stride;
  int32_t* fault;
  int64_t m, n, k;
  bool interleaves;

  STITCH_INLINE int64_t column_of_b(int col) const {
    return interleaves ? col / 16 * 8 + col % 8 + col / 8 % 2 * (n / 2) : col;
  }
};

// A tile: `rows` rows of one `group`, which stand in the order of all rows from `first`, by one `column` of
// tiles.
struct RowTile {
  int group, first, rows, column;
};

// The same for all the rows of a group, whose tiles are counted from `first_tile`.
struct alignas(16) GroupRows {
  int group, first, rows, first_tile;
};

// The tiles of rows, in the workspace. Few rows are not sorted: each is then a tile of its own.
template <class T, class Group, int kGroups, int kTop, int kTileM>
struct Routing {
  static constexpr int kMostUnsorted = max_of(kGroups / 8, kTop);

  RoutedMatmul<T, Group> matmul;
  int* count;
  GroupRows* tiles;
  int* order;

  static Routing in(void* workspace, const RoutedMatmul<T, Group>& matmul) {
    if (matmul.m > INT32_MAX) throw Error("the matmul has too many rows");
    const auto tiles = static_cast<GroupRows*>(workspace) + 1;
    return {matmul, static_cast<int*>(workspace), tiles,
            reinterpret_cast<int*>(tiles + most_tiles(matmul.m))};
  }

  STITCH_INLINE static int64_t most_tiles(int64_t m) { return m / kTileM + min_of(m, kGroups); }
  STITCH_INLINE bool is_sorted() const { return matmul.m > kMostUnsorted; }

  STITCH_DEVICE const Group* group_of(int row) const {
    return matmul.groups + (unsigned(row) / kTop * matmul.group_stride + unsigned(row) % kTop);
  }
  STITCH_DEVICE int checked(Group group) const {
    if (uint64_t(group) < kGroups) return int(group);
    *matmul.fault = 1;
    return 0;
  }
  STITCH_DEVICE int tile_count() const { return is_sorted() ? *count : int(matmul.m); }

  // The `index`-th tile of an output that is `across` tiles wide. Neighbours share their weights. They
  // have equal rows, so that they keep pace with each other and meet those in L2.
  STITCH_DEVICE RowTile tile(unsigned index, unsigned across) const {
    const int down = index / across;
    if (!is_sorted()) return {checked(*group_of(down)), down, 1, int(index % across)};
    const GroupRows all = tiles[down];
    const unsigned inside = index - all.first_tile * across, height = ceil_div(unsigned(all.rows), kTileM);
    const int each = ceil_div(unsigned(all.rows), height), done = inside % height * each;
    return {all.group, all.first + done, min_of(each, all.rows - done), int(inside / height)};
  }
  STITCH_DEVICE int row_at(int place) const { return is_sorted() ? order[place] : place; }
};

constexpr int kRoutingBlock = 1024;

// A counting sort. Each block counts all the rows, and places those of its own groups. The order inside a
// group is not fixed, and no result depends on it.
template <class T, class Group, int kGroups, int kTop, int kTileM>
__global__ void __launch_bounds__(kRoutingBlock)
    routing_kernel(const Routing<T, Group, kGroups, kTop, kTileM> routing) {
  static_assert(kGroups <= kRoutingBlock);
  constexpr int kInFlight = 8;
  __shared__ int sizes[kGroups], next[kGroups];
  const int own = threadIdx.x, m = routing.matmul.m;
  const auto for_each_row = [&](auto use) {
    for (int64_t first = own; first < m; first += kInFlight * kRoutingBlock) {
      const auto groups = per_element<kInFlight>(
          [&](int i) { return *routing.group_of(min_of(first + i * kRoutingBlock, m - 1)); });
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        if (first + i * kRoutingBlock < m) use(int(first + i * kRoutingBlock), routing.checked(groups[i]));
      }
    }
  };
  if (own < kGroups) sizes[own] = 0;
  pdl_launch_dependents_and_wait();
  __syncthreads();
  for_each_row([&](int, int group) { atomicAdd(&sizes[group], 1); });
  __syncthreads();
  if (own < kGroups) {
    int first = 0, tile = 0;
#pragma unroll 16
    for (int group = 0; group < kGroups; ++group) {
      const unsigned size = group < own ? sizes[group] : 0;
      first += size;
      tile += ceil_div(size, kTileM);
    }
    next[own] = first;
    const int end = tile + ceil_div(sizes[own], kTileM);
    for (int at = tile; at < end && blockIdx.x == 0; ++at) routing.tiles[at] = {own, first, sizes[own], tile};
    if (own == kGroups - 1 && blockIdx.x == 0) *routing.count = end;
  }
  __syncthreads();
  for_each_row([&](int row, int group) {
    if ((group & (gridDim.x - 1)) == blockIdx.x) routing.order[atomicAdd(&next[group], 1)] = row;
  });
}

template <class T, class Group, int kGroups, int kTop, int kTileM>
void launch_routing(const Routing<T, Group, kGroups, kTop, kTileM>& routing, cudaStream_t stream) {
  const unsigned blocks = routing.matmul.m > 2 * kRoutingBlock ? 32 : 1;
  if (routing.is_sorted())
    launch_pdl(routing_kernel<T, Group, kGroups, kTop, kTileM>, {blocks, kRoutingBlock}, stream, routing);
}

// An output tile whose rows are scattered. Its `row` is where they stand in the routing's order.
template <class T, int kCols, class Index, class Routes>
struct RoutedTile : OutputTile<T, kCols, Index> {
  const Routes& routing;

  STITCH_DEVICE Index nearest_row(int own) const {
    return routing.row_at(OutputTile<T, kCols, Index>::nearest_row(own));
  }
};

template <class Body, int kTileM>
using RoutingOf = Routing<typename Body::Element, typename Body::Group, Body::kGroups, Body::kTop, kTileM>;

}  // namespace stitch
