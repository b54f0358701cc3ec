// An inclusive scan of few long lines, each of which many blocks share.
// A `Body` is as in scan.cuh, and has lines().
#pragma once

#include <stitch/common/block.cuh>
#include <stitch/scan.cuh>

namespace stitch {

// A block takes `span` elements. The first kernel stores their total, and the second, which `kWrites`, starts
// from the totals of the parts before its own.
template <class Body, class Combiner, int kBlock, int kItems, bool kWrites>
__global__ void __launch_bounds__(kBlock)
    scan_parts_kernel(const Body body, typename Combiner::Value* totals, int parts, int64_t span) {
  using T = typename Combiner::Value;
  const int line = blockIdx.x / parts, part = blockIdx.x % parts;
  const int64_t end = min_of((part + 1) * span, body.length());
  pdl_launch_dependents_and_wait();
  T carried = Combiner::identity(), total;
  if constexpr (kWrites) {
    const T earlier = int(threadIdx.x) < part ? totals[line * parts + threadIdx.x] : Combiner::identity();
    block_exclusive_scan<Combiner, kBlock>(earlier, carried);
  }
  for (int64_t start = part * span; start < end; start += kBlock * kItems) {
    const int64_t first = start + threadIdx.x * kItems;
    const auto items = scan_items<Combiner, kItems>(body, line, first);
    const T before =
        Combiner::combine(carried, block_exclusive_scan<Combiner, kBlock>(items[kItems - 1], total));
    if constexpr (kWrites) write_items<Combiner>(body, line, first, before, items);
    carried = Combiner::combine(carried, total);
  }
  if (!kWrites && threadIdx.x == 0) totals[blockIdx.x] = carried;
}

// The workspace holds `kParts` totals for each line.
template <class Body, class Combiner, int kParts>
class SplitScanStep : public Step {
  static constexpr int kBlock = 512, kItems = 4, kTile = kBlock * kItems;
  static_assert(kParts <= kBlock);

 public:
  void prepare(const Binding& binding) override {
    body_ = Body::bind(binding);
    totals_ = static_cast<typename Combiner::Value*>(binding.workspace);
  }

  void launch(cudaStream_t stream) const override {
    const int64_t span = max_of(ceil_div(body_.length(), kParts * kTile), 1) * kTile;
    const int parts = ceil_div(body_.length(), span);
    const LaunchShape shape{unsigned(body_.lines() * parts), kBlock};
    if (parts > 1)
      launch_pdl(scan_parts_kernel<Body, Combiner, kBlock, kItems, false>, shape, stream, body_, totals_,
                 parts, span);
    launch_pdl(scan_parts_kernel<Body, Combiner, kBlock, kItems, true>, shape, stream, body_, totals_, parts,
               span);
  }

 private:
  Body body_{};
  typename Combiner::Value* totals_ = nullptr;
};

}  // namespace stitch
