// Kernels for test_shim.py. Each takes `count` elements from `in` to `out`.
#include <stitch/attention/online_softmax.cuh>
#include <stitch/step.cuh>

namespace {

using stitch::bf16;
using stitch::fp16;
constexpr unsigned kAll = ~0u;

__device__ int global_id() { return blockIdx.x * blockDim.x + threadIdx.x; }

template <class From, class To>
__global__ void convert(const From* in, To* out, int count) {
  if (global_id() < count) out[global_id()] = To(in[global_id()]);
}

// Threads past the end leave before the barrier.
template <bool kBarrier>
__global__ void reverse_block(const float* in, float* out, int count) {
  __shared__ float tile[1024];
  if (threadIdx.x >= count) return;
  tile[threadIdx.x] = in[blockIdx.x * count + threadIdx.x];
  if (kBarrier) __syncthreads();
  out[blockIdx.x * count + threadIdx.x] = tile[count - 1 - threadIdx.x];
}

__global__ void sum_block(const float* in, float* out, int) {
  extern __shared__ float partial[];
  float sum = in[global_id()];
  for (int distance = 16; distance; distance /= 2) sum += __shfl_xor_sync(kAll, sum, distance);
  if (threadIdx.x % 32 == 0) partial[threadIdx.x / 32] = sum;
  __syncthreads();
  if (threadIdx.x < blockDim.x / 32) atomicAdd(out + blockIdx.x, partial[threadIdx.x]);
}

template <class T>
__global__ void two_views(const float* in, float* out, int) {
  extern __shared__ __align__(16) unsigned char bytes[];
  extern __shared__ float floats[];
  reinterpret_cast<T*>(bytes)[threadIdx.x] = in[threadIdx.x];
  __syncthreads();
  out[threadIdx.x] = floats[blockDim.x - 1 - threadIdx.x];
}

__global__ void collectives(const int* in, int* out, int) {
  const int value = in[threadIdx.x], lane = threadIdx.x % 32;
  int* row = out + threadIdx.x * 12;
  row[0] = __shfl_sync(kAll, value, 11, 8);
  row[1] = __shfl_up_sync(kAll, value, 3, 16);
  row[2] = __shfl_down_sync(kAll, value, 5, 16);
  row[3] = int(__shfl_xor_sync(kAll, int64_t(value) << 32, 9) >> 32);
  row[4] = __ballot_sync(kAll, value % 2);
  row[5] = __any_sync(kAll, value == 0) + 2 * __all_sync(kAll, value < 9);
  row[6] = __match_any_sync(kAll, value);
  row[7] = __reduce_add_sync(kAll, value);
  row[8] = __syncthreads_count(value % 2);
  row[9] = __syncthreads_or(value == 0) + 2 * __syncthreads_and(value > 0);
  if (lane < 8) {
    row[10] = __shfl_sync(0xff, value, 2);
  } else {
    row[10] = __shfl_sync(~0xffu, value, 30);
  }
  __syncwarp();
  row[11] = __byte_perm(__brev(value), __popc(value), 0x0043);
}

__global__ void device_math(const float* in, float* out, int) {
  const float x = in[threadIdx.x];
  const __nv_bfloat162 pair = __hmul2(__floats2bfloat162_rn(x, 2), __float2bfloat162_rn(4));
  reinterpret_cast<float4*>(out)[threadIdx.x] = make_float4(
      rsqrtf(x), __fdividef(__expf(x), 3), __uint_as_float(__float_as_uint(x) ^ 1u << 31), __low2float(pair));
}

__global__ void arrival_order(const int*, int* out, int) { out[1 + atomicAdd(out, 1)] = global_id(); }

__global__ void read_unwritten(const float*, float* out, int) {
  __shared__ float fixed[32];
  extern __shared__ float dynamic[];
  out[2 * global_id()] = fixed[threadIdx.x];
  out[2 * global_id() + 1] = dynamic[threadIdx.x];
  __syncthreads();
  fixed[threadIdx.x] = dynamic[threadIdx.x] = 1;
}

__global__ void deadlock(const float* in, float* out, int) {
  if (threadIdx.x == 3) {
    __syncthreads();
  } else {
    out[threadIdx.x] = __shfl_sync(kAll, *in, 0);
  }
}

struct Scaled {
  static constexpr bool kSoftmax = true, kShapesScores = false;
  static constexpr auto kMask = stitch::Mask::kNone;
  static constexpr float kScale = 0.1f;
};

// Four threads hold two rows, in `count` tiles of eight keys.
__global__ void softmax_by_tiles(const float* in, float* out, int count) {
  const auto place = [&](int tile, int i) {
    return ((global_id() / 4 * 2 + i / 2) * count + tile) * 8 + threadIdx.x % 4 * 2 + i % 2;
  };
  stitch::OnlineSoftmax<Scaled> softmax;
  for (int tile = 0; tile < count; ++tile) {
    float scores[4], factor[2];
    for (int i = 0; i < 4; ++i) scores[i] = in[place(tile, i)];
    softmax.update(scores, factor);
    for (int i = 0; i < 4 * tile; ++i) out[place(i / 4, i % 4)] *= factor[i % 4 / 2];
    for (int i = 0; i < 4; ++i) out[place(tile, i)] = scores[i];
  }
  softmax.finish();
  for (int i = 0; i < 4 * count; ++i) out[place(i / 4, i % 4)] /= softmax.row_sum[i % 4 / 2];
}

// Sizes are the blocks, the threads of each, the bytes of dynamic shared memory, and `count`.
template <auto kernel, bool kAllowShared = false>
struct Runs : stitch::Step {
  void *in, *out;
  stitch::LaunchShape shape;
  int count;

  void prepare(const stitch::Binding& binding) override {
    in = binding.buffers[0];
    out = binding.buffers[1];
    shape = {unsigned(binding.sizes[0]), unsigned(binding.sizes[1]), size_t(binding.sizes[2])};
    count = binding.sizes[3];
    if (kAllowShared) stitch::allow_shared_bytes(kernel, shape.shared_bytes);
  }

  template <class In, class Out>
  void launch_typed(void (*)(const In*, Out*, int), cudaStream_t stream) const {
    stitch::launch(kernel, shape, stream, static_cast<const In*>(in), static_cast<Out*>(out), count);
  }

  void launch(cudaStream_t stream) const override { launch_typed(kernel, stream); }
};

struct TallGrid : Runs<deadlock> {
  void prepare(const stitch::Binding& binding) override {
    Runs::prepare(binding);
    shape.grid = {1, shape.grid.x};
  }
};

template <class From, class To>
using Converts = Runs<convert<From, To>>;
using FloatToBf16 = Converts<float, bf16>;
using FloatToFp16 = Converts<float, fp16>;
using DoubleToFp16 = Converts<double, fp16>;
using Bf16ToFloat = Converts<bf16, float>;
using Fp16ToFloat = Converts<fp16, float>;
using TwoViews = Runs<two_views<float>, true>;

}  // namespace

STITCH_STEP(float32_to_bfloat16, FloatToBf16)
STITCH_STEP(float32_to_float16, FloatToFp16)
STITCH_STEP(float64_to_float16, DoubleToFp16)
STITCH_STEP(bfloat16_to_float32, Bf16ToFloat)
STITCH_STEP(float16_to_float32, Fp16ToFloat)
STITCH_STEP(reverse_block, Runs<reverse_block<true>>)
STITCH_STEP(reverse_without_barrier, Runs<reverse_block<false>>)
STITCH_STEP(sum_block, Runs<sum_block>)
STITCH_STEP(two_views, TwoViews)
STITCH_STEP(collectives, Runs<collectives>)
STITCH_STEP(device_math, Runs<device_math>)
STITCH_STEP(arrival_order, Runs<arrival_order>)
STITCH_STEP(read_unwritten, Runs<read_unwritten>)
STITCH_STEP(softmax_by_tiles, Runs<softmax_by_tiles>)
STITCH_STEP(deadlock, Runs<deadlock>)
STITCH_STEP(tall_grid, TallGrid)
