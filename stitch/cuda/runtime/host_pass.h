// The precompiled header with which g++ compiles the host code of a generated step, without nvcc.
//
// Device code is parsed and never emitted. A kernel is only a symbol, whose address stands for it in a
// launch. toolchain/device_code.py defines those symbols, and registers the step's fat binary under them.
#pragma once

#include <math.h>
#include <stdlib.h>

#include <cstdint>
#include <cstdio>
#include <exception>
#include <initializer_list>
#include <type_traits>

// CUDA's headers then declare the device's intrinsics. Their maths redeclares `std`, which g++ refuses, so it
// is left out, and what it adds to libm is declared here.
#define __CUDACC__
#define __CUDACC_RELAXED_CONSTEXPR__
#define __MATH_FUNCTIONS_H__

#define STITCH_DEVICE_MATHS(name)          \
  extern "C" double name(double) noexcept; \
  extern "C" float name##f(float) noexcept;
STITCH_DEVICE_MATHS(rsqrt)
STITCH_DEVICE_MATHS(rcbrt)
STITCH_DEVICE_MATHS(sinpi)
STITCH_DEVICE_MATHS(cospi)
STITCH_DEVICE_MATHS(erfinv)
STITCH_DEVICE_MATHS(erfcinv)
STITCH_DEVICE_MATHS(erfcx)
STITCH_DEVICE_MATHS(normcdf)
STITCH_DEVICE_MATHS(normcdfinv)
STITCH_DEVICE_MATHS(cyl_bessel_i0)
STITCH_DEVICE_MATHS(cyl_bessel_i1)
#undef STITCH_DEVICE_MATHS

// As CUDA's, which host code may call too, and which pass over a NaN.
template <class A, class B, class Common = decltype(A() + B())>
constexpr Common min(A a, B b) {
  return Common(b) < Common(a) || a != a ? b : a;
}
template <class A, class B, class Common = decltype(A() + B())>
constexpr Common max(A a, B b) {
  return Common(a) < Common(b) || a != a ? b : a;
}

// First, as under nvcc.
#include <cuda_runtime.h>

#include <cublasLt.h>
#include <cuda.h>
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

// The calls with which nvcc's own host code registers kernels.
extern "C" {
void** __cudaRegisterFatBinary(const void* wrapper);
void __cudaRegisterFunction(void** module, const void* address, const char* function, const char* name,
                            int thread_limit, void*, void*, void*, void*, void*);
void __cudaRegisterFatBinaryEnd(void** module);
void __cudaUnregisterFatBinary(void** module);
}

namespace stitch::host_pass {

struct FatBinary {
  int32_t magic = 0x466243b1;
  int32_t version = 1;
  const void* image;
  const void* unused = nullptr;
};

struct Kernel {
  const void* address;
  const char* name;
};

// Keeps a fat binary's kernels registered for as long as the library is loaded.
class Registration {
 public:
  Registration(const FatBinary* binary, std::initializer_list<Kernel> kernels)
      : module_(__cudaRegisterFatBinary(binary)) {
    for (const auto& [address, name] : kernels) {
      __cudaRegisterFunction(module_, address, name, name, -1, nullptr, nullptr, nullptr, nullptr, nullptr);
    }
    __cudaRegisterFatBinaryEnd(module_);
  }
  ~Registration() { __cudaUnregisterFatBinary(module_); }

 private:
  void** module_;
};

}  // namespace stitch::host_pass

#undef __global__
#define __global__ __attribute__((gnu_inline)) inline
#undef __launch_bounds__
#define __launch_bounds__(...)
// PTX, in both spellings. g++ would refuse its constraints, and its number of operands.
#define asm(...)
#define volatile(...) ("")
