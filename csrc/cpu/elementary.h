// exp and log on vectors, to a few units in the last place, over the ranges that kernels use.
#pragma once

#include "cpu/simd.h"

namespace uapml::UAPML_TARGET {

template <class T>
struct Format;
template <>
struct Format<float> {
  using Bits = std::uint32_t;
  static constexpr int kFraction = 23, kBias = 127, kExpTerms = 7, kLogTerms = 4;
};
template <>
struct Format<double> {
  using Bits = std::uint64_t;
  static constexpr int kFraction = 52, kBias = 1023, kExpTerms = 13, kLogTerms = 10;
};

// log 2 in two parts. The first is short enough that its product with an exponent is exact.
constexpr double kLog2 = 0.6931471805599453, kLog2High = 355.0 / 512;
constexpr double kLog2Low = -2.1219444005469058e-4;

template <class T, int Term, int Last, class V>
UAPML_INLINE V exp_series(V r, double factorial = 1) {
  if constexpr (Term == Last) {
    return broadcast(T(1 / factorial));
  } else {
    return T(1 / factorial) + r * exp_series<T, Term + 1, Last>(r, factorial * (Term + 1));
  }
}

// For x <= 0, or NaN. Results too small for a normal number are zero.
template <class V>
UAPML_INLINE V exponential(V x) {
  using T = Element<V>;
  using F = Format<T>;
  using Bits = Vector<typename F::Bits>;
  // Adding this rounds to a whole number, and leaves its biased value in the lowest bits.
  constexpr T kRound = T(1.5 * double(typename F::Bits(1) << F::kFraction) + F::kBias);
  const V rounded = x * T(1 / kLog2) + kRound, n = rounded - kRound;
  const V r = (x - n * T(kLog2High)) - n * T(kLog2Low);
  const V result = exp_series<T, 0, F::kExpTerms>(r) * V(Bits(rounded) << F::kFraction);
  return x < T((1 - F::kBias) * kLog2) ? V{} : result;
}

// For positive normal x, or NaN.
template <class V>
UAPML_INLINE V logarithm(V x) {
  using T = Element<V>;
  using F = Format<T>;
  using Bits = Vector<typename F::Bits>;
  // Splits x into 2^n m, with m between sqrt(1/2) and sqrt(2).
  const Bits one = Bits(broadcast(T(1)));
  const Bits biased = (Bits(x) + (one - Bits(broadcast(T(0.7071067811865476))))) >> F::kFraction;
  const V m = V(Bits(x) - (biased << F::kFraction) + one);
  const V unit = broadcast(T(typename F::Bits(1) << F::kFraction));
  const V n = V(Bits(unit) | biased) - (unit + T(F::kBias));
  // log m = 2 atanh z.
  const V z = (m - 1) / (m + 1), square = z * z;
  V series = broadcast(T(2.0 / (2 * F::kLogTerms + 1)));
#pragma GCC unroll 16
  for (int i = F::kLogTerms - 1; i >= 0; --i) series = series * square + T(2.0 / (2 * i + 1));
  return n * T(kLog2) + (z * series + (x - x));  // x - x keeps a NaN
}

template <class V>
UAPML_INLINE V square_root(V x) {
  for (int i = 0; i < kLanes<Element<V>>; ++i) {
    x[i] = sizeof(x[0]) == 4 ? __builtin_sqrtf(x[i]) : Element<V>(__builtin_sqrt(x[i]));
  }
  return x;
}

}  // namespace uapml::UAPML_TARGET
