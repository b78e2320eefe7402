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

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
#define UAPML_AMPERE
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

// NaN wins in both, as in torch.
template <class T>
UAPML_KERNEL T maximum(T a, T b) {
  return a != a || a > b ? a : b;
}
template <class T>
UAPML_KERNEL T relu(T x) {
  return x < 0 ? T(0) : x;
}

#ifdef UAPML_AMPERE
// One instruction each, where nvcc spends two or more.
UAPML_KERNEL float maximum(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}
UAPML_KERNEL float relu(float x) { return maximum(x, 0.f); }
#endif

// The least b for which 2^b is at least n; 32 for zero.
UAPML_KERNEL int bits_for(int n) {
#ifdef __CUDACC__
  int highest;
  asm("bfind.u32 %0, %1;" : "=r"(highest) : "r"(n - 1));
  return highest + 1;
#else
  return n == 1 ? 0 : 32 - __builtin_clz(n - 1);
#endif
}

// data + count * stride in one instruction, not five, for a stride below 4 GB.
template <class T>
UAPML_KERNEL T* advance(T* data, int count, Index stride) {
  using Byte = std::conditional_t<std::is_const_v<T>, const char, char>;
  const std::uint64_t bytes = std::uint64_t(unsigned(count)) * unsigned(stride * sizeof(T));
  return reinterpret_cast<T*>(reinterpret_cast<Byte*>(data) + bytes);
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
