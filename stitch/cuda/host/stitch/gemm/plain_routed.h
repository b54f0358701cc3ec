// The plain GEMM that stands in for those of a mixture of experts. The rows are sorted by the real kernel.
#pragma once

#include <stitch/gemm/plain.h>
#include <stitch/gemm/routing.cuh>

namespace stitch::plain {

// `Product::of(body, tile, rows)` multiplies a tile's dense `rows` with its group's matrix.
template <class Body, class Staged, int kTileM, int kCols, class Product>
class RoutedGemm : public Step {
  using Routes = RoutingOf<Body, kTileM>;
  static constexpr int kThreads = 3;

 public:
  void prepare(const Binding& binding) override {
    body_ = Body::bind(binding);
    routing_ = Routes::in(binding.workspace, body_.matmul(binding.fault));
  }

  void launch(cudaStream_t stream) const override {
    launch_routing(routing_, stream);
    shim::enqueue(stream, [body = body_, routing = routing_] {
      for (int index = 0; index < routing.tile_count(); ++index)
        run_tile(body, routing, routing.tile(index, 1));
    });
  }

 private:
  static void run_tile(const Body& body, const Routes& routing, RowTile tile) {
    const auto& matmul = routing.matmul;
    const int64_t n = matmul.n, k = matmul.k;
    std::vector<typename Body::Element> rows(tile.rows * k);
    std::vector<Staged> staged(kTileM * kCols);
    for (int row = 0; row < tile.rows; ++row)
      std::copy_n(matmul.a + routing.row_at(tile.first + row) / Body::kRepeat * matmul.a_pitch, k,
                  &rows[row * k]);
    const auto result = Product::of(body, tile, rows.data());
    for (int first = 0; first < n; first += kCols) {
      for (int i = 0; i < tile.rows * kCols; ++i) {
        const int col = first + i % kCols;
        staged[i] = narrow<Staged>(col < n ? result[i / kCols * n + matmul.column_of_b(col)] : 0);
      }
      const RoutedTile<Staged, kCols, typename Body::Index, Routes> output{
          {staged.data(), kCols, tile.first, first, tile.rows}, routing};
      for (int thread = 0; thread < kThreads; ++thread) run_epilogue<2>(body, output, thread, kThreads);
    }
  }

  Body body_{};
  Routes routing_{};
};

}  // namespace stitch::plain
