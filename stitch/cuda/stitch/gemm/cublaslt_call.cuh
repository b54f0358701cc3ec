// One cuBLASLt GEMM: its descriptors, its choice among the heuristic's algorithms, and its launch.
#pragma once

#include <cublasLt.h>
#include <stitch/gemm/epilogue.cuh>

#include <utility>

namespace stitch {

inline void check(cublasStatus_t status, const char* what) {
  if (status != CUBLAS_STATUS_SUCCESS) throw Error(what, cublasLtGetStatusString(status));
}

// A unique_ptr for cuBLASLt's objects. <memory> would double the time that a step takes to compile.
template <class Handle>
class Owned {
 public:
  Owned(Handle handle, cublasStatus_t (*destroy)(Handle)) : handle_(handle), destroy_(destroy) {}
  Owned(Owned&& other) : Owned(std::exchange(other.handle_, nullptr), other.destroy_) {}
  void operator=(Owned&& other) { std::swap(handle_, other.handle_); }
  ~Owned() { reset(nullptr); }

  Handle get() const { return handle_; }
  void reset(Handle handle) {
    if (const Handle old = std::exchange(handle_, handle)) destroy_(old);
  }

 private:
  Handle handle_;
  cublasStatus_t (*destroy_)(Handle);
};

// The current device's handle, which all steps and threads share. It is never destroyed: that would
// synchronise the device, and so break a graph capture on any other thread.
inline cublasLtHandle_t cublaslt_handle() {
  constexpr int kMaxDevices = 256;
  static cublasLtHandle_t handles[kMaxDevices];
  int device;
  check(cudaGetDevice(&device), "finding the current device");
  if (device >= kMaxDevices) throw Error("the device's index is too large");
  cublasLtHandle_t handle = __atomic_load_n(&handles[device], __ATOMIC_ACQUIRE);
  if (!handle) {
    check(cublasLtCreate(&handle), "cublasLtCreate");
    __atomic_store_n(&handles[device], handle, __ATOMIC_RELEASE);
  }
  return handle;
}

// A row-major GEMM. The library is column-major, so it is asked for the transpose: Bᵀ times Aᵀ.
// FP8 operands have an `Output` of another type.
template <class T, class Output = T, bool kFastAccumulation = false>
class CublasLtCall {
 public:
  // Takes the `rank`-th algorithm that the library suggests, or its last if there are fewer.
  void prepare(const Matmul<T>& matmul, const LibraryEpilogue<Output>& epilogue, int rank, void* workspace) {
    matmul_ = matmul;
    epilogue_ = epilogue;
    workspace_ = workspace;
    if (is_empty()) return;
    // Addresses change more often than sizes, and matter to the choice only through their alignment.
    const Shape shape{matmul.batch,
                      matmul.m,
                      matmul.n,
                      matmul.k,
                      matmul.a.pitch,
                      matmul.b.pitch,
                      matmul.a.batch_stride,
                      matmul.b.batch_stride,
                      alignment(matmul.a),
                      alignment(matmul.b),
                      alignment(epilogue.output)};
    if (shape != shape_) {
      shape_ = {};
      describe();
      choose_algorithm(rank);
      shape_ = shape;
    }
    set_pointers();
  }

  void launch(cudaStream_t stream) const {
    if (is_empty()) return;
    const Scale alpha = epilogue_.scale, beta = epilogue_.residual ? 1 : 0;
    Output* output = epilogue_.output.data;
    check(cublasLtMatmul(handle_, operation_.get(), &alpha, matmul_.b.data, b_.get(), matmul_.a.data,
                         a_.get(), &beta, epilogue_.residual ? epilogue_.residual : output, output_.get(),
                         output, output_.get(), &algorithm_, workspace_, kLibraryWorkspace, stream),
          "cublasLtMatmul");
  }

 private:
  static constexpr bool kIsDouble = std::is_same_v<T, double>;
  static constexpr cudaDataType_t kScaleType = kIsDouble ? CUDA_R_64F : CUDA_R_32F;
  template <class U>
  static constexpr cudaDataType_t kType = std::is_same_v<U, bf16>   ? CUDA_R_16BF
                                          : std::is_same_v<U, fp16> ? CUDA_R_16F
                                          : std::is_same_v<U, e4m3> ? CUDA_R_8F_E4M3
                                                                    : kScaleType;
  static constexpr int kSuggestions = 16;

  using Scale = Wide<T>;
  struct Shape {
    int64_t numbers[11];
    bool operator==(const Shape&) const = default;
  };
  using Layout = Owned<cublasLtMatrixLayout_t>;

  bool is_empty() const { return matmul_.batch == 0 || matmul_.m == 0 || matmul_.n == 0; }

  // Buffers are only promised 16 bytes, and the choice must not depend on luck beyond that.
  template <class U>
  static uint32_t alignment(const Matrix<U>& matrix) {
    const uint64_t bits =
        reinterpret_cast<uintptr_t>(matrix.data) | (matrix.pitch | matrix.batch_stride) * sizeof(U) | 16;
    return uint32_t(bits & -bits);
  }

  template <class Value>
  void set(cublasLtMatmulDescAttributes_t attribute, const Value& value) {
    check(cublasLtMatmulDescSetAttribute(operation_.get(), attribute, &value, sizeof value),
          "describing a matmul");
  }

  template <class U>
  Layout layout(const Matrix<U>& matrix, int64_t rows, int64_t cols) const {
    cublasLtMatrixLayout_t made;
    check(cublasLtMatrixLayoutCreate(&made, kType<std::remove_const_t<U>>, matrix.transposed ? rows : cols,
                                     matrix.transposed ? cols : rows, matrix.pitch),
          "describing a matrix");
    Layout owned(made, cublasLtMatrixLayoutDestroy);
    if (matmul_.batch > 1) {
      const auto batch = int32_t(matmul_.batch);
      check(cublasLtMatrixLayoutSetAttribute(made, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, &batch, sizeof batch),
            "describing a batch");
      check(cublasLtMatrixLayoutSetAttribute(made, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET,
                                             &matrix.batch_stride, sizeof matrix.batch_stride),
            "describing a batch");
    }
    return owned;
  }

  cublasLtEpilogue_t epilogue_kind() const {
    const bool bias = epilogue_.bias;
    switch (epilogue_.activation) {
      case Activation::kRelu:
        return bias ? CUBLASLT_EPILOGUE_RELU_BIAS : CUBLASLT_EPILOGUE_RELU;
      case Activation::kGeluTanh:
        return bias ? CUBLASLT_EPILOGUE_GELU_BIAS : CUBLASLT_EPILOGUE_GELU;
      default:
        return bias ? CUBLASLT_EPILOGUE_BIAS : CUBLASLT_EPILOGUE_DEFAULT;
    }
  }

  void set_pointers() {
    if (epilogue_.bias) set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, epilogue_.bias);
    const BlockScales& blocks = matmul_.scales;
    if (const float* of_b = blocks.b ? blocks.b : epilogue_.col_scales)
      set(CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, of_b);
    if (const float* of_a = blocks.a ? blocks.a : epilogue_.row_scales)
      set(CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, of_a);
  }

  void describe() {
    handle_ = cublaslt_handle();
    const bool tf32 = matmul_.allow_tf32 && std::is_same_v<T, float>;
    const cublasComputeType_t compute = kIsDouble ? CUBLAS_COMPUTE_64F
                                        : tf32    ? CUBLAS_COMPUTE_32F_FAST_TF32
                                                  : CUBLAS_COMPUTE_32F;
    cublasLtMatmulDesc_t operation;
    check(cublasLtMatmulDescCreate(&operation, compute, kScaleType), "describing a matmul");
    operation_.reset(operation);
    set(CUBLASLT_MATMUL_DESC_TRANSA, matmul_.b.transposed ? CUBLAS_OP_T : CUBLAS_OP_N);
    set(CUBLASLT_MATMUL_DESC_TRANSB, matmul_.a.transposed ? CUBLAS_OP_T : CUBLAS_OP_N);
    set(CUBLASLT_MATMUL_DESC_EPILOGUE, epilogue_kind());
    if constexpr (kIsFp8<T>) set(CUBLASLT_MATMUL_DESC_FAST_ACCUM, int8_t(kFastAccumulation));
    if (epilogue_.scales_are_vectors) {
      set(CUBLASLT_MATMUL_DESC_A_SCALE_MODE, CUBLASLT_MATMUL_MATRIX_SCALE_OUTER_VEC_32F);
      set(CUBLASLT_MATMUL_DESC_B_SCALE_MODE, CUBLASLT_MATMUL_MATRIX_SCALE_OUTER_VEC_32F);
    }
    if (matmul_.scales.a) {
      set(CUBLASLT_MATMUL_DESC_A_SCALE_MODE, CUBLASLT_MATMUL_MATRIX_SCALE_BLK128x128_32F);
      set(CUBLASLT_MATMUL_DESC_B_SCALE_MODE, CUBLASLT_MATMUL_MATRIX_SCALE_VEC128_32F);
    }
    set_pointers();
    a_ = layout(matmul_.a, matmul_.m, matmul_.k);
    b_ = layout(matmul_.b, matmul_.k, matmul_.n);
    output_ = layout(epilogue_.output, matmul_.m, matmul_.n);
  }

  void choose_algorithm(int rank) {
    cublasLtMatmulPreference_t preference;
    check(cublasLtMatmulPreferenceCreate(&preference), "asking for algorithms");
    const Owned<cublasLtMatmulPreference_t> owned(preference, cublasLtMatmulPreferenceDestroy);
    const auto prefer = [&](cublasLtMatmulPreferenceAttributes_t attribute, auto value) {
      check(cublasLtMatmulPreferenceSetAttribute(preference, attribute, &value, sizeof value),
            "asking for algorithms");
    };
    prefer(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, uint64_t(kLibraryWorkspace));
    // The other schemes round split-K's partial sums to the output's type.
    prefer(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, uint32_t(CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE));
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, alignment(matmul_.b));
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, alignment(matmul_.a));
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, alignment(epilogue_.output));
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, alignment(epilogue_.output));
    cublasLtMatmulHeuristicResult_t found[kSuggestions];
    int count = 0;
    check(cublasLtMatmulAlgoGetHeuristic(handle_, operation_.get(), b_.get(), a_.get(), output_.get(),
                                         output_.get(), preference, kSuggestions, found, &count),
          "asking for algorithms");
    if (count == 0) throw Error("cuBLASLt has no algorithm for this matmul");
    algorithm_ = found[min_of(rank, count - 1)].algo;
  }

  Matmul<T> matmul_{};
  LibraryEpilogue<Output> epilogue_{};
  void* workspace_ = nullptr;
  Shape shape_{};
  cublasLtHandle_t handle_ = nullptr;
  Owned<cublasLtMatmulDesc_t> operation_{nullptr, cublasLtMatmulDescDestroy};
  Layout a_{nullptr, cublasLtMatrixLayoutDestroy};
  Layout b_{nullptr, cublasLtMatrixLayoutDestroy};
  Layout output_{nullptr, cublasLtMatrixLayoutDestroy};
  cublasLtMatmulAlgo_t algorithm_{};
};

}  // namespace stitch
