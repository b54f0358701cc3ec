// Atomics, and loads with a cache hint. Fibers switch only at barriers, so plain accesses will do.
#pragma once

#include <type_traits>
#include <utility>

#define STITCH_ATOMIC(name, result)                   \
  template <class T>                                  \
  T name(T* address, std::type_identity_t<T> value) { \
    const T old = *address;                           \
    *address = result;                                \
    return old;                                       \
  }
STITCH_ATOMIC(atomicAdd, old + value)
STITCH_ATOMIC(atomicSub, old - value)
STITCH_ATOMIC(atomicExch, value)
STITCH_ATOMIC(atomicMin, value < old ? value : old)
STITCH_ATOMIC(atomicMax, value > old ? value : old)
STITCH_ATOMIC(atomicAnd, old& value)
STITCH_ATOMIC(atomicOr, old | value)
STITCH_ATOMIC(atomicXor, old ^ value)
STITCH_ATOMIC(atomicInc, old >= value ? 0 : old + 1)
STITCH_ATOMIC(atomicDec, old == 0 || old > value ? value : old - 1)
#undef STITCH_ATOMIC

template <class T>
T atomicCAS(T* address, std::type_identity_t<T> expected, std::type_identity_t<T> value) {
  return std::exchange(*address, *address == expected ? value : *address);
}

#define STITCH_LOAD(name)    \
  template <class T>         \
  T name(const T* address) { \
    return *address;         \
  }
STITCH_LOAD(__ldg)
STITCH_LOAD(__ldca)
STITCH_LOAD(__ldcg)
STITCH_LOAD(__ldcs)
STITCH_LOAD(__ldcv)
STITCH_LOAD(__ldlu)
#undef STITCH_LOAD

#define STITCH_STORE(name)                               \
  template <class T>                                     \
  void name(T* address, std::type_identity_t<T> value) { \
    *address = value;                                    \
  }
STITCH_STORE(__stcg)
STITCH_STORE(__stcs)
STITCH_STORE(__stwb)
STITCH_STORE(__stwt)
#undef STITCH_STORE
