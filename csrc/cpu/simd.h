// Vectors of the instruction set that this file is compiled for, as GCC and Clang extend C++.
#pragma once

#include <cstring>
#include <type_traits>
#include <utility>

#ifdef __AVX2__
#include <immintrin.h>
#endif

#include "core/views.h"

#ifndef UAPML_VECTOR_BYTES
#if defined(__AVX512F__)
#define UAPML_VECTOR_BYTES 64
#elif defined(__AVX2__)
#define UAPML_VECTOR_BYTES 32
#else
#define UAPML_VECTOR_BYTES 16
#endif
#endif

namespace uapml::UAPML_TARGET {

constexpr int kVectorBytes = UAPML_VECTOR_BYTES;
#if UAPML_VECTOR_BYTES == 64 || defined(__aarch64__)
constexpr int kRegisters = 32;
#else
constexpr int kRegisters = 16;
#endif

template <class T, int Bytes>
struct VectorTypes {
  typedef T Aligned __attribute__((vector_size(Bytes)));
  typedef T Unaligned __attribute__((vector_size(Bytes), aligned(sizeof(T))));
};
template <class T, int Bytes = kVectorBytes>
using Vector = typename VectorTypes<T, Bytes>::Aligned;
template <class V>
using Element = std::decay_t<decltype(std::declval<V>()[0])>;
template <class T>
constexpr int kLanes = kVectorBytes / sizeof(T);

template <class T, int Bytes = kVectorBytes>
UAPML_INLINE Vector<T, Bytes> load(const T* from) {
  return *reinterpret_cast<const typename VectorTypes<T, Bytes>::Unaligned*>(from);
}

template <class T, class V>
UAPML_INLINE void store(T* to, V value) {
  *reinterpret_cast<typename VectorTypes<T, sizeof(V)>::Unaligned*>(to) = value;
}

// Subtracting zero, unlike adding it, changes no number and so costs no instruction.
template <class T>
UAPML_INLINE Vector<T> broadcast(T x) {
  return x - Vector<T>{};
}

// Stops the compiler from loading a value afresh for each use, which would bind a tile by its
// loads.
template <class V>
UAPML_INLINE V in_register(V value) {
#if defined(__AVX512F__) || (defined(__AVX2__) && UAPML_VECTOR_BYTES == 32)
  asm("" : "+v"(value));
#endif
  return value;
}

// NaN stays NaN. GCC spends two instructions on the plain form.
template <class V>
UAPML_INLINE V relu(V x) {
#if defined(__AVX2__)
  if constexpr (std::is_same_v<V, Vector<float, 32>>) return _mm256_max_ps(V{}, x);
#endif
  return x < 0 ? V{} : x;
}

template <class T>
UAPML_INLINE Vector<T> lane_numbers() {
  Vector<T> numbers{};
  for (int i = 0; i < kLanes<T>; ++i) numbers[i] = T(i);
  return numbers;
}

// A whole vector of columns.
template <class T>
struct Lanes {
  using Bytes = Vector<std::uint8_t, kLanes<T>>;
  using Integers = Vector<std::int32_t, 4 * kLanes<T>>;

  int column;

  UAPML_INLINE Vector<T> load(const T* row) const { return UAPML_TARGET::load(row + column); }
  UAPML_INLINE void store(T* row, Vector<T> value) const {
    UAPML_TARGET::store(row + column, value);
  }
  UAPML_INLINE Vector<T> load_bytes(const std::uint8_t* row, int count = kLanes<T>) const {
    Bytes bytes{};
    std::memcpy(&bytes, row + column, count);
#ifdef __AVX2__
    if constexpr (sizeof(T) == 4 && kLanes<T> == 8) {
      return _mm256_cvtepi32_ps(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(std::int64_t(bytes))));
    }
#endif
    return __builtin_convertvector(__builtin_convertvector(bytes, Integers), Vector<T>);
  }
  UAPML_INLINE void store_bytes(std::uint8_t* row, Vector<T> value, int count = kLanes<T>) const {
    const Integers whole = __builtin_convertvector(value, Integers);
    Bytes bytes = __builtin_convertvector(whole, Bytes);
#ifdef __AVX2__
    // GCC narrows a lane at a time.
    if constexpr (sizeof(T) == 4 && kLanes<T> == 8) {
      const __m128i shorts = _mm_packs_epi32(_mm256_castsi256_si128(__m256i(whole)),
                                             _mm256_extracti128_si256(__m256i(whole), 1));
      bytes = Bytes(_mm_cvtsi128_si64(_mm_packus_epi16(shorts, shorts)));
    }
#endif
    std::memcpy(row + column, &bytes, count);
  }
  UAPML_INLINE static Vector<T> all(T x) { return broadcast(x); }
  UAPML_INLINE Vector<T> index() const { return lane_numbers<T>() + T(column); }
  UAPML_INLINE static Vector<T> keep(Vector<T> value) { return value; }
};

// The last columns of a row, too few to fill a vector. The other lanes load zeros.
template <class T>
struct TailLanes : Lanes<T> {
  int count;

  UAPML_INLINE Vector<T> load_bytes(const std::uint8_t* row) const {
    return Lanes<T>::load_bytes(row, count);
  }
  UAPML_INLINE void store_bytes(std::uint8_t* row, Vector<T> value) const {
    Lanes<T>::store_bytes(row, value, count);
  }
  UAPML_INLINE Vector<T> keep(Vector<T> value) const { return active() ? value : Vector<T>{}; }

  UAPML_INLINE Vector<T> load(const T* row) const {
    const T* from = row + this->column;
#if defined(__AVX512F__)
    if constexpr (sizeof(T) == 4) return _mm512_maskz_loadu_ps((1u << count) - 1, from);
    if constexpr (sizeof(T) == 8) return _mm512_maskz_loadu_pd((1u << count) - 1, from);
#elif defined(__AVX2__) && UAPML_VECTOR_BYTES == 32
    if constexpr (sizeof(T) == 4) return _mm256_maskload_ps(from, __m256i(active()));
    if constexpr (sizeof(T) == 8) return _mm256_maskload_pd(from, __m256i(active()));
#else
    Vector<T> value{};
    for (int i = 0; i < kLanes<T> - 1; ++i) value[i] = i < count ? from[i] : T(0);
    return value;
#endif
  }

  UAPML_INLINE void store(T* row, Vector<T> value) const {
    T* to = row + this->column;
#if defined(__AVX512F__)
    if constexpr (sizeof(T) == 4) _mm512_mask_storeu_ps(to, (1u << count) - 1, value);
    if constexpr (sizeof(T) == 8) _mm512_mask_storeu_pd(to, (1u << count) - 1, value);
#elif defined(__AVX2__) && UAPML_VECTOR_BYTES == 32
    if constexpr (sizeof(T) == 4) _mm256_maskstore_ps(to, __m256i(active()), value);
    if constexpr (sizeof(T) == 8) _mm256_maskstore_pd(to, __m256i(active()), value);
#else
    for (int i = 0; i < kLanes<T> - 1; ++i) {
      if (i < count) to[i] = value[i];
    }
#endif
  }

 private:
  UAPML_INLINE auto active() const { return lane_numbers<T>() < T(count); }
};

// Calls f(at) over the columns from `begin` to `end`.
template <class T, class F>
UAPML_INLINE void for_lanes(int begin, int end, const F& f) {
  int column = begin;
  for (; column + kLanes<T> <= end; column += kLanes<T>) f(Lanes<T>{column});
  if (column < end) f(TailLanes<T>{{column}, end - column});
}

// Adds the halves of a vector together until 16 bytes are left.
template <class V>
UAPML_INLINE auto fold_halves(V v) {
  if constexpr (sizeof(V) == 16) {
    return v;
  } else {
    Vector<Element<V>, sizeof(V) / 2> halves[2];
    std::memcpy(halves, &v, sizeof v);
    return fold_halves(halves[0] + halves[1]);
  }
}

template <class V>
UAPML_INLINE Element<V> sum_lanes(V v) {
  const auto x = fold_halves(v);
  if constexpr (sizeof(Element<V>) == 4) {
    return (x[0] + x[2]) + (x[1] + x[3]);
  } else {
    return x[0] + x[1];
  }
}

// sum_lanes of four float vectors at once, bit for bit.
UAPML_INLINE Vector<float, 16> sum_lanes(Vector<float> v0, Vector<float> v1, Vector<float> v2,
                                         Vector<float> v3) {
  using Quad = Vector<float, 16>;
  const Quad a = fold_halves(v0), b = fold_halves(v1), c = fold_halves(v2), d = fold_halves(v3);
  const Quad ab = Quad{a[0], b[0], a[1], b[1]} + Quad{a[2], b[2], a[3], b[3]};
  const Quad cd = Quad{c[0], d[0], c[1], d[1]} + Quad{c[2], d[2], c[3], d[3]};
  return Quad{ab[0], ab[1], cd[0], cd[1]} + Quad{ab[2], ab[3], cd[2], cd[3]};
}

UAPML_INLINE Vector<double, 32> sum_lanes(Vector<double> v0, Vector<double> v1, Vector<double> v2,
                                          Vector<double> v3) {
  return Vector<double, 32>{sum_lanes(v0), sum_lanes(v1), sum_lanes(v2), sum_lanes(v3)};
}

}  // namespace uapml::UAPML_TARGET
