// What the two pooling algorithms share.
#pragma once

#include "algorithms/algorithm.h"

namespace uapml::UAPML_TARGET {

// NaN wins, as in torch's pooling.
template <class V>
UAPML_KERNEL V maximum(V a, V b) {
  return a != a ? a : a > b ? a : b;
}

// The mean of all pixels, from each item's mean and count.
template <class At, class T>
UAPML_KERNEL auto merged_mean(At at, Matrix<T> means, const T* counts, int items, T pixels) {
  const auto origin = at.load(means[0]);
  auto sum = at.all(T(0));
  for (int item = 1; item < items; ++item) sum += counts[item] * (at.load(means[item]) - origin);
  return origin + sum / pixels;
}

template <class At, class T, class V>
UAPML_KERNEL void use_statistics(At at, const Norm<T>& norm, V mean, V variance) {
  at.store(norm.batch_mean, mean);
  at.store(norm.batch_variance, variance);
  at.store(norm.mean, mean);
  at.store(norm.inverse_deviation, 1 / square_root(variance + norm.epsilon));
}

template <class At, class T>
UAPML_KERNEL void use_running_statistics(At at, const Norm<T>& norm) {
  use_statistics(at, norm, at.load(norm.running_mean), at.load(norm.running_variance));
}

// Rounding can leave a constant channel's variance just below zero.
template <class At, class T, class V>
UAPML_KERNEL void use_batch_statistics(At at, const Norm<T>& norm, V mean, V variance) {
  use_statistics(at, norm, mean, relu(variance));
}

}  // namespace uapml::UAPML_TARGET
