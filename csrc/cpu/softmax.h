// The arithmetic of a softmax, on the CPU.
#pragma once

#include "cpu/elementary.h"

namespace uapml::UAPML_TARGET {

template <class V>
UAPML_INLINE V larger(V a, V b) {
  return a > b ? a : b;
}
template <class V>
UAPML_INLINE V softmax_term(V x) {
  return exponential(x);
}
template <class V>
UAPML_INLINE V softmax_scale(V total) {
  return 1 / total;
}

}  // namespace uapml::UAPML_TARGET
