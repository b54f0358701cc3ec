// The host twin of RoutedGemm. The rows are sorted by the real kernel.
#pragma once

#include <stitch/gemm/plain.h>
#include <stitch/gemm/routing.cuh>

namespace stitch::sm90 {

template <class Body, int kTileM, int kTileN, int kStages, int kParts, int kEpilogueWarps>
class RoutedGemm : public Step {
  using T = typename Body::Element;
  using Routes = RoutingOf<Body, kTileM>;
  static constexpr int kCols = kTileN / kParts, kThreads = 3;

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
    std::vector<T> rows(tile.rows * k), staged(kTileM * kCols);
    for (int row = 0; row < tile.rows; ++row)
      std::copy_n(matmul.a + routing.row_at(tile.first + row) / Body::kRepeat * matmul.a_pitch, k,
                  &rows[row * k]);
    const Matrix<const T> weights{matmul.b + tile.group * n * matmul.b_pitch, matmul.b_pitch, true};
    const auto result = plain::multiply(Matmul<T>{{rows.data(), k}, weights, 1, tile.rows, n, k}, 0);
    for (int first = 0; first < n; first += kCols) {
      for (int i = 0; i < tile.rows * kCols; ++i) {
        const int col = first + i % kCols,
                  from = matmul.interleaves ? col / 16 * 8 + col % 8 + col / 8 % 2 * n / 2 : col;
        staged[i] = narrow<T>(col < n ? result[i / kCols * n + from] : 0);
      }
      const RoutedTile<T, kCols, typename Body::Index, Routes> output{
          {staged.data(), kCols, tile.first, first, tile.rows}, routing};
      for (int thread = 0; thread < kThreads; ++thread) run_epilogue<2>(body, output, thread, kThreads);
    }
  }

  Body body_{};
  Routes routing_{};
};

}  // namespace stitch::sm90
