// The pointwise ops, with PyTorch's results, on scalars and on vectors alike.
#pragma once

#include <stitch/common/vec.cuh>

#include <cmath>

namespace stitch {

#define STITCH_OPERATOR(symbol)                                          \
  template <class A, class B>                                            \
    requires(kVectorWidth<A> + kVectorWidth<B> > 0)                      \
  STITCH_DEVICE auto operator symbol(const A& a, const B& b) {           \
    return elementwise([](auto x, auto y) { return x symbol y; }, a, b); \
  }
STITCH_OPERATOR(+)
STITCH_OPERATOR(-)
STITCH_OPERATOR(*)
STITCH_OPERATOR(/)
#undef STITCH_OPERATOR

// Within two ulps, and zero where the result is subnormal.
STITCH_DEVICE float fast_exp2(float x) {
#ifdef __CUDA_ARCH__
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
#else
  return exp2f(x);
#endif
}

namespace op {

// In `expression`, the operands are `x` and `y`, both of type `T`.
#define STITCH_UNARY(name, expression)                                   \
  template <class A>                                                     \
  STITCH_DEVICE auto name(const A& a) {                                  \
    return elementwise([]<class T>(T x) -> T { return expression; }, a); \
  }
#define STITCH_BINARY(name, Result, expression)                                       \
  template <class A, class B>                                                         \
  STITCH_DEVICE auto name(const A& a, const B& b) {                                   \
    return elementwise([]<class T>(T x, T y) -> Result { return expression; }, a, b); \
  }
#define STITCH_FROM_LIBM(name) STITCH_UNARY(name, scalar::name(x))

namespace scalar {

template <class T>
constexpr bool kIsFloat = std::is_floating_point_v<T>;

// Rounding an integer leaves it as it is, and the other functions only meet floats.
#define STITCH_LIBM(name, function)         \
  template <class T>                        \
  STITCH_DEVICE T name(T x) {               \
    if constexpr (std::is_same_v<T, float>) \
      return ::function##f(x);              \
    else if constexpr (kIsFloat<T>)         \
      return ::function(x);                 \
    else                                    \
      return x;                             \
  }
#define STITCH_EACH_LIBM(f)                                                                                \
  f(exp) f(exp2) f(expm1) f(log) f(log2) f(log10) f(log1p) f(sqrt) f(rsqrt) f(sin) f(cos) f(tan) f(asin)   \
      f(acos) f(atan) f(sinh) f(cosh) f(tanh) f(asinh) f(acosh) f(atanh) f(erf) f(erfc) f(lgamma) f(floor) \
          f(ceil) f(trunc)
#define STITCH_SAME_NAME(name) STITCH_LIBM(name, name)
STITCH_EACH_LIBM(STITCH_SAME_NAME)
STITCH_LIBM(round, rint)

// Never fused with a product that gave `x`: its unrounded value would not cancel the maximum of rounded ones.
template <class T>
STITCH_DEVICE T sub_unfused(T x, T y) {
  if constexpr (std::is_same_v<T, float>)
    return __fsub_rn(x, y);
  else
    return __dadd_rn(x, -y);
}

// Integer division by zero gives zero, where the hardware would give junk or a signal.
template <class T>
STITCH_DEVICE T fmod(T x, T y) {
  if constexpr (std::is_same_v<T, float>)
    return ::fmodf(x, y);
  else if constexpr (kIsFloat<T>)
    return ::fmod(x, y);
  else
    return y == 0 || (std::is_signed_v<T> && y == T(-1)) ? 0 : x % y;
}

template <class T>
STITCH_DEVICE T trunc_divide(T x, T y) {
  if constexpr (kIsFloat<T>)
    return trunc(x / y);
  else
    return y == 0 ? 0 : std::is_signed_v<T> && y == T(-1) ? T(0 - uint64_t(x)) : x / y;
}

template <class T>
STITCH_DEVICE bool rounds_down_further(T rest, T y) {
  return rest != 0 && (rest < T(0)) != (y < T(0));
}

template <class T>
STITCH_DEVICE T remainder(T x, T y) {
  const T rest = fmod(x, y);
  return rounds_down_further(rest, y) ? rest + y : rest;
}

// Through the remainder, because floor(x / y) is one too high where the quotient rounds up to a whole number.
template <class T>
STITCH_DEVICE T floor_divide(T x, T y) {
  const T rest = fmod(x, y);
  if constexpr (kIsFloat<T>)
    return y == 0 ? x / y : round((x - rest) / y) - rounds_down_further(rest, y);
  else
    return trunc_divide(x, y) - rounds_down_further(rest, y);
}

template <class T>
STITCH_DEVICE T pow(T x, T y) {
  if constexpr (std::is_same_v<T, float>) {
    return ::powf(x, y);
  } else if constexpr (kIsFloat<T>) {
    return ::pow(x, y);
  } else {
    if (y < T(0)) return x == 1 || x == T(-1) ? (y % 2 ? x : 1) : 0;
    uint64_t result = 1;
    for (uint64_t base = x, exponent = y; exponent; exponent /= 2, base *= base)
      result *= exponent % 2 ? base : 1;
    return T(result);
  }
}

template <class T>
STITCH_DEVICE T abs(T x) {
  if constexpr (kIsFloat<T>)
    return std::fabs(x);
  else
    return x < T(0) ? -x : x;
}

template <class T>
STITCH_DEVICE T bitwise_not(T x) {
  if constexpr (std::is_same_v<T, bool>)
    return !x;
  else
    return ~x;
}

// In float, rounding the exponent costs no more than rounding `x` did. The reciprocal is within an ulp, which
// is less than the exponential's own error, and has no slow path.
template <class T>
STITCH_DEVICE T sigmoid(T x) {
  T result;
  if constexpr (std::is_same_v<T, float>)
    result = 1 + fast_exp2(x * -1.44269504f);
  else
    result = T(1) + exp(-x);
#ifdef __CUDA_ARCH__
  if constexpr (std::is_same_v<T, float>)
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(result));
  else
#endif
    result = T(1) / result;
  return result;
}

// In float, a fit to the logarithm of the normal tail takes half the instructions of erf. It is within 1e-7,
// and loses fewer digits than 1 + erf does for negative x.
template <class T>
STITCH_DEVICE T normal_cdf(T x) {
  if constexpr (std::is_same_v<T, float>) {
    constexpr float kFit[] = {1.99298247e-5f,  -9.55613577e-5f, -3.48392932e-4f, 7.32477522e-3f,
                              -5.26622012e-2f, -0.459160298f,   -1.1511097f,     -1.0f};
    float logarithm = -1.19767071e-6f;
#pragma unroll
    for (int i = 0; i < 8; ++i) logarithm = fmaf(logarithm, abs(x), kFit[i]);
    const float tail = fast_exp2(logarithm);
    return x > 0 ? 1 - tail : tail;
  } else {
    return T(0.5) * (T(1) + erf(x * T(0.70710678118654752440)));
  }
}

// NaN wins.
template <bool kLargest, class T>
STITCH_DEVICE T extreme(T x, T y) {
#ifdef __CUDA_ARCH__
  if constexpr (std::is_same_v<T, float>) {
    if constexpr (kLargest)
      asm("max.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(y));
    else
      asm("min.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(y));
    return x;
  }
#endif
  return (kLargest ? x > y : x < y) || x != x ? x : y;
}

template <class T>
STITCH_DEVICE bool is_shift_in_range(T y) {
  return uint64_t(y) < 8 * sizeof(T);
}

}  // namespace scalar

STITCH_EACH_LIBM(STITCH_FROM_LIBM)
STITCH_FROM_LIBM(round)
STITCH_FROM_LIBM(abs)
STITCH_FROM_LIBM(sigmoid)
STITCH_FROM_LIBM(bitwise_not)
STITCH_UNARY(neg, -x)
STITCH_UNARY(sign, (T(0) < x) - (x < T(0)))
STITCH_UNARY(reciprocal, T(1) / x)
STITCH_UNARY(relu, scalar::extreme<true>(x, T(0)))
STITCH_UNARY(silu, x* scalar::sigmoid(x))
STITCH_UNARY(gelu, x* scalar::normal_cdf(x))
// (1 + tanh(u)) / 2 is sigmoid(2u), which does not cancel for negative x.
STITCH_UNARY(gelu_tanh, x* scalar::sigmoid(T(1.59576912160573071176) * (x + T(0.044715) * x * x * x)))

STITCH_BINARY(add, T, x + y)
STITCH_BINARY(sub, T, x - y)
STITCH_BINARY(sub_unfused, T, scalar::sub_unfused(x, y))
STITCH_BINARY(mul, T, x* y)
STITCH_BINARY(floor_divide, T, scalar::floor_divide(x, y))
STITCH_BINARY(trunc_divide, T, scalar::trunc_divide(x, y))
STITCH_BINARY(remainder, T, scalar::remainder(x, y))
STITCH_BINARY(fmod, T, scalar::fmod(x, y))
STITCH_BINARY(pow, T, scalar::pow(x, y))
STITCH_BINARY(atan2, T, std::atan2(x, y))
STITCH_BINARY(copysign, T, std::copysign(x, y))
STITCH_BINARY(maximum, T, scalar::extreme<true>(x, y))
STITCH_BINARY(minimum, T, scalar::extreme<false>(x, y))
STITCH_BINARY(bitwise_and, T, x& y)
STITCH_BINARY(bitwise_or, T, x | y)
STITCH_BINARY(bitwise_xor, T, x ^ y)
STITCH_BINARY(shift_left, T, scalar::is_shift_in_range(y) ? T(uint64_t(x) << y) : T(0))
STITCH_BINARY(shift_right, T, scalar::is_shift_in_range(y) ? T(x >> y) : T(-(x < T(0))))
STITCH_BINARY(eq, bool, x == y)
STITCH_BINARY(ne, bool, x != y)
STITCH_BINARY(lt, bool, x < y)
STITCH_BINARY(le, bool, x <= y)
STITCH_BINARY(gt, bool, x > y)
STITCH_BINARY(ge, bool, x >= y)

#undef STITCH_UNARY
#undef STITCH_BINARY
#undef STITCH_FROM_LIBM
#undef STITCH_LIBM
#undef STITCH_EACH_LIBM
#undef STITCH_SAME_NAME

// `x / scale` for a quotient that is then quantised, with one reciprocal for the whole vector. The
// remainder's correction gives the division's own result, but in the last bits of quotients below 2^-60.
template <int N>
STITCH_DEVICE Vec<float, N> div_by_scale(const Vec<float, N>& x, float scale) {
  if (!(fabsf(scale) > 0x1p-40f && fabsf(scale) < 0x1p40f)) return x / scale;
  const float reciprocal = 1 / scale;
  return per_element<N>([&](int element) {
    const float rough = x[element] * reciprocal, rest = fmaf(-rough, scale, x[element]);
    return fabsf(rough) < INFINITY ? fmaf(rest, reciprocal, rough) : rough;
  });
}

template <class C, class A, class B>
STITCH_DEVICE auto where(const C& condition, const A& a, const B& b) {
  return elementwise([](bool chosen, auto x, auto y) { return chosen ? x : y; }, condition, a, b);
}

// A narrower float is rounded, and then held as a float again.
template <class To, class A>
STITCH_DEVICE auto cast(const A& a) {
  return elementwise(
      []<class From>(From x) -> Wide<To> {
        // A negative float wraps into a small unsigned type, as it does in PyTorch.
        if constexpr (std::is_same_v<To, uint8_t>)
          return To(int64_t(x));
        // The paired conversion has four times the throughput of the single one, and leaves a float.
        else if constexpr (std::is_same_v<To, bf16>)
          return __uint_as_float(pack_pair<bf16>(0.0f, float(x)));
        else
          return widen(narrow<To>(Wide<To>(x)));
      },
      a);
}

}  // namespace op
}  // namespace stitch
