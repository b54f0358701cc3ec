// Strategy: mma.sync, on a weight that is packed in the order of its fragments
// y = relu(x @ weight^T). Buffers: x bf16[rows, 64], weight bf16[32, 64], the packed bytes, y bf16[rows, 32].
// stitch packed: 32 * 64 * 2
#include <stitch/common/math.cuh>
#include <stitch/ptx/mma_sync.cuh>

namespace {

using namespace stitch;
constexpr int kN = 32, kK = 64;

// A block is one tile of 8 columns by 16 of K, of which each lane holds two pairs.
__global__ void pack_fragments(const uint32_t* pairs, uint2* packed) {
  const int lane = threadIdx.x, at = (blockIdx.x * 8 + lane / 4) * (kK / 2) + blockIdx.y * 8 + lane % 4;
  packed[(blockIdx.y * (kN / 8) + blockIdx.x) * 32 + lane] = make_uint2(pairs[at], pairs[at + 4]);
}

__global__ void multiply(const bf16* x, const uint2* packed, bf16* y, int rows) {
  __shared__ __align__(16) bf16 tile[16][kK + 8];  // The padding keeps ldmatrix free of bank conflicts.
  const int lane = threadIdx.x, first = blockIdx.x * 16;
  for (int i = lane; i < 16 * kK / 8; i += 32) {
    const int row = i / (kK / 8), col = i % (kK / 8) * 8;
    cp_async(&tile[row][col], x + min(first + row, rows - 1) * kK + col, first + row < rows);
  }
  cp_async_commit();
  cp_async_wait<0>();
  __syncwarp();
  float acc[kN / 8][4] = {};
  for (int k = 0; k < kK / 16; ++k) {
    uint32_t a[4];
    ldmatrix_x4<false>(a, &tile[lane % 16][k * 16 + lane / 16 * 8]);
    for (int j = 0; j < kN / 8; ++j) {
      const uint2 b = packed[(k * (kN / 8) + j) * 32 + lane];
      mma<bf16>(acc[j], a, b.x, b.y);
    }
  }
  for (int half = 0, row = first + lane / 4; half < 2 && row < rows; ++half, row += 8) {
    for (int j = 0; j < kN / 8; ++j) {
      const auto pair = per_element<2>([&](int e) { return acc[j][2 * half + e]; });
      store<2>(y + row * kN + 8 * j + 2 * (lane % 4), op::relu(pair));
    }
  }
}

struct Pack : Step {
  uint32_t* weight;
  uint2* packed;
  void prepare(const Binding& binding) override {
    weight = binding.buffer<uint32_t>(0), packed = binding.buffer<uint2>(1);
  }
  void launch(cudaStream_t stream) const override {
    stitch::launch(pack_fragments, {dim3(kN / 8, kK / 16), 32}, stream, weight, packed);
  }
};

struct Multiply : Step {
  bf16 *x, *y;
  uint2* packed;
  int rows;
  void prepare(const Binding& binding) override {
    x = binding.buffer<bf16>(0), packed = binding.buffer<uint2>(2), y = binding.buffer<bf16>(3);
    rows = binding.sizes[0];
  }
  void launch(cudaStream_t stream) const override {
    stitch::launch(multiply, {dim3(ceil_div(rows, 16)), 32}, stream, x, packed, y, rows);
  }
};

}  // namespace

STITCH_STEP(pack, Pack)
STITCH_STEP(example, Multiply)
