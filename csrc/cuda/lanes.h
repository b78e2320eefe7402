// What one thread of a CUDA team computes with: a single column, and scalar functions.
#pragma once

#include <cmath>

#include "core/views.h"

#ifdef __CUDACC__
#define UAPML_PRAGMA(text) _Pragma(#text)
#define UAPML_UNROLL UAPML_PRAGMA(unroll)
#define UAPML_UNROLL_BY(count) UAPML_PRAGMA(unroll count)
#else
#define UAPML_UNROLL
#define UAPML_UNROLL_BY(count)
#endif

namespace uapml::UAPML_TARGET {

constexpr int kWarpBits = 5, kWarp = 1 << kWarpBits;
// Rows of an odd number of 32 bytes put the four rows that a warp reads in different banks.
constexpr int kRowAlignment = 32;

UAPML_KERNEL float exponential(float x) { return expf(x); }
UAPML_KERNEL double exponential(double x) { return exp(x); }
UAPML_KERNEL float square_root(float x) { return sqrtf(x); }
UAPML_KERNEL double square_root(double x) { return sqrt(x); }
UAPML_KERNEL float logarithm(float x) { return logf(x); }
UAPML_KERNEL double logarithm(double x) { return log(x); }

template <class T>
UAPML_KERNEL T relu(T x) {
  return x < 0 ? T(0) : x;
}

// The least b for which 2^b is at least n.
UAPML_KERNEL int bits_for(int n) {
#ifdef __CUDACC__
  return 32 - __clz(most(n, 1) - 1);
#else
  return n > 1 ? 32 - __builtin_clz(n - 1) : 0;
#endif
}

template <class T>
struct Lane {
  int column;

  UAPML_KERNEL T load(const T* row) const { return row[column]; }
  UAPML_KERNEL void store(T* row, T value) const { row[column] = value; }
  UAPML_KERNEL T load_bytes(const std::uint8_t* row) const { return row[column]; }
  UAPML_KERNEL void store_bytes(std::uint8_t* row, T value) const { row[column] = int(value); }
  UAPML_KERNEL static T all(T x) { return x; }
  UAPML_KERNEL T index() const { return T(column); }
};

}  // namespace uapml::UAPML_TARGET
