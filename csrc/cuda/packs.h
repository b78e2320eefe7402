// Several adjacent columns in one thread's registers, so that memory moves 16 bytes at a time.
#pragma once

#include <cstring>

#include "cuda/lanes.h"

namespace uapml::UAPML_TARGET {

template <class To, class From>
UAPML_KERNEL To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

template <class T, int N>
struct Pack {
  using Element = T;
  T lanes[N];

  UAPML_KERNEL T operator[](int i) const { return lanes[i]; }

  template <class F>
  UAPML_KERNEL static Pack of(F f) {
    Pack pack;
    UAPML_UNROLL for (int i = 0; i < N; ++i) pack.lanes[i] = f(i);
    return pack;
  }
};

#define UAPML_LANEWISE(op, Result)                                                         \
  template <class T, int N>                                                                \
  UAPML_KERNEL Pack<Result, N> operator op(Pack<T, N> a, Pack<T, N> b) {                   \
    return Pack<Result, N>::of([&](int i) { return a[i] op b[i]; });                       \
  }                                                                                        \
  template <class T, int N>                                                                \
  UAPML_KERNEL Pack<Result, N> operator op(Pack<T, N> a, typename Pack<T, N>::Element b) { \
    return Pack<Result, N>::of([&](int i) { return a[i] op b; });                          \
  }                                                                                        \
  template <class T, int N>                                                                \
  UAPML_KERNEL Pack<Result, N> operator op(typename Pack<T, N>::Element a, Pack<T, N> b) { \
    return Pack<Result, N>::of([&](int i) { return a op b[i]; });                          \
  }
UAPML_LANEWISE(+, T)
UAPML_LANEWISE(-, T)
UAPML_LANEWISE(*, T)
UAPML_LANEWISE(/, T)
UAPML_LANEWISE(==, bool)
UAPML_LANEWISE(<=, bool)
UAPML_LANEWISE(>, bool)
#undef UAPML_LANEWISE

template <class T, int N>
UAPML_KERNEL Pack<T, N> where(Pack<bool, N> condition, Pack<T, N> a, Pack<T, N> b) {
  return Pack<T, N>::of([&](int i) { return condition[i] ? a[i] : b[i]; });
}

template <class T, int N>
UAPML_KERNEL Pack<T, N> maximum(Pack<T, N> a, Pack<T, N> b) {
  return Pack<T, N>::of([&](int i) { return maximum(a[i], b[i]); });
}

template <class T, int N>
UAPML_KERNEL Pack<T, N> relu(Pack<T, N> x) {
  return Pack<T, N>::of([&](int i) { return relu(x[i]); });
}

template <class T, int N>
UAPML_KERNEL Pack<T, N> square_root(Pack<T, N> x) {
  return Pack<T, N>::of([&](int i) { return square_root(x[i]); });
}

// A type that moves this many bytes in one access, which must be aligned to its size.
template <int Bytes>
struct __attribute__((aligned(Bytes), may_alias)) Access {
  std::uint32_t words[Bytes / 4];
};
#ifdef __CUDACC__
template <int Bytes>
using Wide =
    std::conditional_t<Bytes >= 16, uint4, std::conditional_t<Bytes == 8, uint2, unsigned>>;
#else
template <int Bytes>
using Wide = Access<least(Bytes, 16)>;
#endif

template <int N, class Word>
UAPML_KERNEL Pack<Word, N> load_aligned(const Word* from) {
  using W = Wide<N * sizeof(Word)>;
  W parts[N * sizeof(Word) / sizeof(W)];
  UAPML_UNROLL for (int i = 0; i < int(sizeof parts / sizeof(W)); ++i) {
    parts[i] = reinterpret_cast<const W*>(from)[i];
  }
  Pack<Word, N> words;
  memcpy(&words, parts, sizeof words);
  return words;
}

template <class Word, int N>
UAPML_KERNEL void store_aligned(void* to, Pack<Word, N> words) {
  using W = Wide<sizeof words>;
  W parts[sizeof words / sizeof(W)];
  memcpy(parts, &words, sizeof words);
  UAPML_UNROLL for (int i = 0; i < int(sizeof parts / sizeof(W)); ++i) {
    static_cast<W*>(to)[i] = parts[i];
  }
}

// Reads global memory as a constant, which lets loads start before the stores that precede them.
template <class Word, int N>
UAPML_KERNEL Pack<Word, N> load_constant(const void* from) {
  const Word* const words = static_cast<const Word*>(from);
#ifdef __CUDA_ARCH__
  using W = std::conditional_t<N == 1, Word, Wide<N * sizeof(Word)>>;
  return bit_cast<Pack<Word, N>>(__ldg(reinterpret_cast<const W*>(words)));
#else
  if constexpr (N == 1) {
    return {{*words}};
  } else {
    return load_aligned<N>(words);
  }
#endif
}

// Two bfloat16 in a word, rounded to the nearest, and to the even on a tie.
UAPML_KERNEL std::uint32_t narrowed(float low, float high) {
#ifdef UAPML_AMPERE
  std::uint32_t both;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(both) : "f"(high), "f"(low));
  return both;
#else
  const auto half = [](float x) {
    const auto bits = bit_cast<std::uint32_t>(x);
    return x != x ? 0x7fffu : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  };
  return half(high) << 16 | half(low);
#endif
}

// N adjacent columns, as the `at` of algorithms/algorithm.h.
template <class T, int N>
struct PackedLanes {
  using Value = Pack<T, N>;

  int column;

  UAPML_KERNEL Value load(const T* row) const {
    return Value::of([&](int i) { return row[column + i]; });
  }
  UAPML_KERNEL void store(T* row, Value value) const {
    UAPML_UNROLL for (int i = 0; i < N; ++i) row[column + i] = value[i];
  }
  UAPML_KERNEL static Value all(T x) {
    return Value::of([&](int) { return x; });
  }

  // With the bits of `set` set in each.
  UAPML_KERNEL Pack<int, N> read_bytes(const std::uint8_t* row, int set = 0) const {
    if constexpr (N == 1) {
      return {{load_constant<std::uint8_t, 1>(row + column)[0] | set}};
    } else {
      const auto words = load_constant<std::uint32_t, N / 4>(row + column);
      return Pack<int, N>::of(
          [&](int i) { return int((words[i / 4] | set * 0x01010101u) >> i % 4 * 8 & 0xff); });
    }
  }

  UAPML_KERNEL void store_bytes(std::uint8_t* row, Value value) const {
    if constexpr (N == 1) {
      row[column] = int(value[0]);
    } else {
      // Converting to integers is slow. Four small ones fit in a float two by two, and 2^23 puts
      // each pair in the low bits.
      const auto pair = [&](int i) {
        return bit_cast<std::uint32_t>(value[i] + (value[i + 1] * 256 + 0x1p23f));
      };
      store_aligned(row + column, Pack<std::uint32_t, N / 4>::of([&](int i) {
                      return pair(4 * i + 2) << 16 | (pair(4 * i) & 0xffff);
                    }));
    }
  }
};

template <class T, int N>
UAPML_KERNEL Pack<T, N> read(PackedLanes<T, N> at, const T* row) {
  return load_constant<T, N>(row + at.column);
}

template <class T, int N>
UAPML_KERNEL void write(PackedLanes<T, N> at, T* row, Pack<T, N> value) {
  store_aligned(row + at.column, value);
}

template <int N>
UAPML_KERNEL Pack<float, N> read(PackedLanes<float, N> at, const Bfloat16* row) {
  using Word = std::conditional_t<N == 1, std::uint16_t, std::uint32_t>;
  const auto words = load_constant<Word, (N + 1) / 2>(row + at.column);
  return Pack<float, N>::of([&](int i) {
    const std::uint32_t word = words[i / 2];
    return bit_cast<float>(i % 2 ? word & 0xffff0000 : word << 16);
  });
}

template <int N>
UAPML_KERNEL void write(PackedLanes<float, N> at, Bfloat16* row, Pack<float, N> value) {
  if constexpr (N == 1) {
    row[at.column].bits = std::uint16_t(narrowed(value[0], 0));
  } else {
    store_aligned(row + at.column, Pack<std::uint32_t, N / 2>::of([&](int i) {
                    return narrowed(value[2 * i], value[2 * i + 1]);
                  }));
  }
}

}  // namespace uapml::UAPML_TARGET
