// The arithmetic of a softmax, on a GPU. In float each is one instruction, good to 2 units in the
// last place of a term of 1, which is the largest.
#pragma once

#include "cuda/team.h"

namespace uapml::UAPML_TARGET {

template <class T>
UAPML_KERNEL T larger(T a, T b) {
  return a > b ? a : b;
}
template <class T>
UAPML_KERNEL T softmax_term(T x) {
  return exponential(x);
}
template <class T>
UAPML_KERNEL T softmax_scale(T total) {
  return 1 / total;
}

#ifdef __CUDA_ARCH__
UAPML_KERNEL float larger(float a, float b) { return fmaxf(a, b); }

UAPML_KERNEL float softmax_term(float x) {
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(x) : "f"(x * 1.4426950408889634f));
  return x;
}

UAPML_KERNEL float softmax_scale(float total) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(total));
  return total;
}
#endif

}  // namespace uapml::UAPML_TARGET
