// A kernel that copies FP8's scales by block into cuBLASLt's layouts, at the workspace's start, ahead of its
// GEMM.
#pragma once

#include <stitch/gemm/epilogue.cuh>

namespace stitch {

// A's scales go as [k blocks, m], where 4 divides m. B's follow as [n blocks, k blocks], with rows padded
// to 4.
STITCH_INLINE BlockScales in_library_layout(BlockScales scales, const float* start) {
  const int pitch = ceil_div(scales.k_blocks, 4) * 4;
  scales.a = start;
  scales.b = start + int64_t(scales.m) * scales.k_blocks;
  scales.strides = {.row = 1, .a_k_block = scales.m, .n_block = pitch, .run = 0};
  return scales;
}

STITCH_INLINE int64_t library_scale_count(const BlockScales& scales) {
  return int64_t(scales.m) * scales.k_blocks + scales.n_blocks * ceil_div(scales.k_blocks, 4) * 4;
}

constexpr int kScalesBlock = 256;

template <class Body>
__global__ void __launch_bounds__(kScalesBlock) library_scales_kernel(const BlockScales from, float* to) {
  pdl_launch_dependents_and_wait();
  const int64_t at = int64_t(blockIdx.x) * kScalesBlock + threadIdx.x;
  const int64_t in_b = at - int64_t(from.m) * from.k_blocks, pitch = ceil_div(from.k_blocks, 4) * 4;
  if (at >= library_scale_count(from)) return;
  to[at] = in_b < 0 ? from.of_row(at % from.m, at / from.m)
                    : from.of_col(in_b / pitch * kScaleBlock, in_b % pitch);
}

inline size_t library_scales_bytes(const BlockScales& scales) {
  return ceil_div(library_scale_count(scales) * sizeof(float), 256) * 256;
}

// The body that the GEMM gets. Its workspace follows the scales.
template <class Body>
struct WithLibraryScales : Body {
  const float* library_scales;

  static WithLibraryScales bind(const Binding& binding) {
    const Body body = Body::bind(binding);
    const char* start = static_cast<char*>(binding.workspace) - library_scales_bytes(body.matmul().scales);
    return {body, reinterpret_cast<const float*>(start)};
  }

  auto matmul() const {
    auto changed = Body::matmul();
    changed.scales = in_library_layout(changed.scales, library_scales);
    return changed;
  }
};

// `Gemm` is a cuBLASLt step of `WithLibraryScales<Body>`.
template <class Body, class Gemm>
class LibraryScalesThen : public Step {
 public:
  void prepare(const Binding& binding) override {
    from_ = Body::bind(binding).matmul().scales;
    to_ = static_cast<float*>(binding.workspace);
    Binding rest = binding;
    rest.workspace = static_cast<char*>(binding.workspace) + library_scales_bytes(from_);
    gemm_.prepare(rest);
  }

  void launch(cudaStream_t stream) const override {
    const auto blocks = unsigned(ceil_div(library_scale_count(from_), kScalesBlock));
    launch_pdl(library_scales_kernel<Body>, {blocks, kScalesBlock}, stream, from_, to_);
    gemm_.launch(stream);
  }

 private:
  BlockScales from_;
  float* to_ = nullptr;
  Gemm gemm_;
};

}  // namespace stitch
