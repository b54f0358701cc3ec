// A stable argsort of long lines, or its first `count()` places: top-k. A `Body` has:
//   Key, kBits, kDescending;  lines();  length();  count();  read(line, position);  int64_t& slot(line, rank)
//
// For a small count, a radix select first keeps that many of each tile, until one tile is left. Then blocks
// sort tiles, and the sorted runs are merged.
#pragma once

#include <stitch/common/block.cuh>
#include <stitch/sort/keys.cuh>

namespace stitch {

// `length` keys of each line, with their positions in it. Without `keys`, it stands for the operand where it
// is read, and for the result where it is written.
template <class Body>
struct SortItems {
  using Key = typename Body::Key;

  Key* keys;
  uint32_t* positions;
  int length;

  // A thread's neighbouring items of a tile. Those past the end sort last.
  template <int kItems>
  STITCH_DEVICE void read(const Body& body, int64_t line, int start, Key (&own)[kItems],
                          uint32_t (&places)[kItems]) const {
    const int first = start + threadIdx.x * kItems;
    if (keys) {
#pragma unroll
      for (int n = 0; n < kItems; ++n) {
        const int64_t at = line * length + min_of(first + n, length - 1);
        own[n] = keys[at], places[n] = positions[at];
      }
    } else {
#pragma unroll
      for (int n = 0; n < kItems; ++n) {
        places[n] = min_of(first + n, length - 1);
        own[n] = sort_key<Body::kDescending, Body::kBits>(body.read(line, places[n]));
      }
    }
#pragma unroll
    for (int n = 0; n < kItems; ++n)
      if (first + n >= length) own[n] = ~Key(0) >> (8 * sizeof(Key) - Body::kBits);
  }

  STITCH_DEVICE void write(const Body& body, int64_t line, int at, Key key, uint32_t position) const {
    if (at >= length) return;
    if (keys)
      keys[line * length + at] = key, positions[line * length + at] = position;
    else
      body.slot(line, at) = position;
  }
};

// Keeps the `count()` least keys of each tile, in the order in which they stand.
template <class Body, int kBlock, int kItems>
__global__ void __launch_bounds__(kBlock)
    select_kernel(const Body body, const SortItems<Body> from, const SortItems<Body> to, int tiles) {
  using Key = typename Body::Key;
  constexpr int kDigits = 256, kTile = kBlock * kItems;
  static_assert(kBlock >= kDigits && kTile < 1 << 15 && Body::kBits % 8 == 0);
  __shared__ int counts[kDigits], chosen[2];
  const int line = blockIdx.x / tiles, tile = blockIdx.x % tiles;
  Key keys[kItems], last = 0;
  uint32_t positions[kItems];
  pdl_launch_dependents_and_wait();
  from.read(body, line, tile * kTile, keys, positions);

  // Finds the last key to keep, a digit at a time, and how many of its equals are `wanted`.
  int wanted = min_of(body.count(), from.length - tile * kTile), total;
  for (int shift = Body::kBits - 8; shift >= 0; shift -= 8) {
    if (threadIdx.x < kDigits) counts[threadIdx.x] = 0;
    __syncthreads();
#pragma unroll
    for (Key key : keys)
      if (key >> shift >> 8 == last) atomicAdd(&counts[key >> shift & 255], 1);
    __syncthreads();
    const int own = threadIdx.x < kDigits ? counts[threadIdx.x] : 0;
    const int before = block_exclusive_scan<Sum<int>, kBlock>(own, total);
    if (before < wanted && wanted <= before + own) chosen[0] = threadIdx.x, chosen[1] = before;
    __syncthreads();
    last = last << 8 | chosen[0], wanted -= chosen[1];
  }

  // One scan counts the lesser keys in the low half of a word, and the equal ones in the high half.
  const auto tally = [&](Key key) { return key < last ? 1 : key == last ? 1 << 16 : 0; };
  int before = 0;
#pragma unroll
  for (Key key : keys) before += tally(key);
  before = block_exclusive_scan<Sum<int>, kBlock>(before, total);
#pragma unroll
  for (int n = 0; n < kItems; ++n) {
    const int lesser = before & 0xffff, equal = before >> 16;
    if (keys[n] < last || (keys[n] == last && equal < wanted))
      to.write(body, line, tile * body.count() + lesser + min_of(equal, wanted), keys[n], positions[n]);
    before += tally(keys[n]);
  }
}

template <class Body, int kBlock, int kItems>
__global__ void __launch_bounds__(kBlock)
    sort_tiles_kernel(const Body body, const SortItems<Body> from, const SortItems<Body> to, int tiles) {
  const int line = blockIdx.x / tiles, start = blockIdx.x % tiles * (kBlock * kItems);
  typename Body::Key keys[kItems];
  uint32_t positions[kItems];
  pdl_launch_dependents_and_wait();
  from.read(body, line, start, keys, positions);
  block_sort<kBlock, Body::kBits>(keys, positions);
#pragma unroll
  for (int n = 0; n < kItems; ++n)
    to.write(body, line, start + n * kBlock + threadIdx.x, keys[n], positions[n]);
}

// Merge path: how many of the first `count` items of the merge of `left` and `right` come from `left`. The
// `kLanes` threads that call it try as many places at a time.
template <int kLanes, class Key>
STITCH_DEVICE int taken_from_left(const Key* left, int lefts, const Key* right, int rights, int count) {
  int low = max_of(count - rights, 0), high = min_of(count, lefts);
  while (low < high) {
    const int step = kLanes == 1 ? (high - low + 1) / 2 : ceil_div(high - low, kLanes);
    const int at = low + (threadIdx.x % kLanes + 1) * step - 1;
    const bool is_taken = at < high && left[at] <= right[count - 1 - at];
    const int passed = kLanes == 1 ? is_taken : __popc(__ballot_sync(~0u, is_taken));
    low += passed * step;
    if (passed < kLanes) high = min_of(high, low + step - 1);
  }
  return low;
}

// Merges each two sorted runs of `run` items. A block stages what goes into its tile of the result.
template <class Body, int kBlock, int kItems>
__global__ void __launch_bounds__(kBlock)
    merge_kernel(const Body body, const SortItems<Body> from, const SortItems<Body> to, int tiles, int run) {
  constexpr int kTile = kBlock * kItems;
  __shared__ typename Body::Key keys[kTile];
  __shared__ uint32_t positions[kTile];
  __shared__ uint16_t order[kTile];
  __shared__ int cuts[2];
  const int64_t line = blockIdx.x / tiles;
  const int first = blockIdx.x % tiles * kTile, start = first / run / 2 * 2 * run;
  const int count = min_of(from.length - first, kTile), warp = threadIdx.x / 32;
  const int lefts = min_of(from.length - start, run), rights = min_of(from.length - start - lefts, run);
  const int64_t base = line * from.length + start;
  pdl_launch_dependents_and_wait();
  if (first >= to.length) return;
  if (warp < 2) {
    const auto* left = from.keys + base;
    const int cut = taken_from_left<32>(left, lefts, left + lefts, rights, first - start + warp * count);
    if (threadIdx.x % 32 == 0) cuts[warp] = cut;
  }
  __syncthreads();

  const int split = cuts[1] - cuts[0], right_cut = lefts + first - start - cuts[0];
#pragma unroll
  for (int n = 0; n < kItems; ++n) {
    const int own = n * kBlock + threadIdx.x, inside = min_of(own, count - 1);
    const int64_t at = base + (inside < split ? cuts[0] + inside : right_cut + inside - split);
    keys[own] = from.keys[at], positions[own] = from.positions[at];
  }
  __syncthreads();
  const int rank = min_of(int(threadIdx.x) * kItems, count);
  int left = taken_from_left<1>(keys, split, keys + split, count - split, rank), right = split + rank - left;
#pragma unroll
  for (int n = 0; n < kItems; ++n) {
    const bool is_left = left < split && (right >= count || keys[left] <= keys[right]);
    order[threadIdx.x * kItems + n] = is_left ? left++ : right++;
  }
  __syncthreads();
#pragma unroll
  for (int n = 0; n < kItems; ++n) {
    const int own = n * kBlock + threadIdx.x;
    if (own < count) to.write(body, line, first + own, keys[order[own]], positions[order[own]]);
  }
}

// The workspace holds two copies of the keys and then of the positions, for `room()` items each.
template <class Body, int kBlock, int kItems, int kMergeItems, bool kSelects>
class RadixSortStep : public Step {
  using Items = SortItems<Body>;
  static constexpr int kTile = kBlock * kItems, kMergeBlock = min_of(2 * kTile / kMergeItems, 256);
  static constexpr int kSelectBlock = 512, kSelectItems = 16, kSelectTile = kSelectBlock * kSelectItems;

 public:
  void prepare(const Binding& binding) override {
    body_ = Body::bind(binding);
    keys_ = static_cast<typename Body::Key*>(binding.workspace);
  }

  void launch(cudaStream_t stream) const override {
    const int count = body_.count();
    if (count == 0) return;
    Items from{nullptr, nullptr, int(body_.length())};
    const auto pass = [&](auto* kernel, unsigned block, int tile, Items to, auto... more) {
      const int tiles = ceil_div(from.length, tile);
      launch_pdl(kernel, {unsigned(body_.lines() * tiles), block}, stream, body_, from, to, tiles, more...);
      from = to;
    };
    const auto spare = [&](int length) -> Items {
      const int64_t room = body_.room(), offset = from.keys == keys_ ? room : 0;
      return {keys_ + offset, reinterpret_cast<uint32_t*>(keys_ + 2 * room) + offset, length};
    };
    const auto after = [&](int64_t run) {
      return run < from.length ? spare(from.length) : Items{nullptr, nullptr, count};
    };
    if constexpr (kSelects) {
      while (from.length > kTile) {
        const int kept = from.length / kSelectTile * count + min_of(from.length % kSelectTile, count);
        pass(select_kernel<Body, kSelectBlock, kSelectItems>, kSelectBlock, kSelectTile, spare(kept));
      }
    }
    pass(sort_tiles_kernel<Body, kBlock, kItems>, kBlock, kTile, after(kTile));
    if constexpr (!kSelects) {
      for (int64_t run = kTile; from.keys; run *= 2)
        pass(merge_kernel<Body, kMergeBlock, kMergeItems>, kMergeBlock, kMergeBlock * kMergeItems,
             after(2 * run), int(run));
    }
  }

 private:
  Body body_{};
  typename Body::Key* keys_ = nullptr;
};

}  // namespace stitch
