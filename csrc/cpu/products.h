// Register-blocked matrix products for one thread. Operands are read in place, never packed.
//
// An element's terms are added in an order that depends on k alone. So a result does not change
// with the number of threads, or with the other tasks in a batch.
#pragma once

#include "cpu/simd.h"

#define UAPML_UNROLL _Pragma("GCC unroll 16")

namespace uapml::UAPML_TARGET {

// The bytes of L2 cache that a block of one operand may take.
constexpr int kL2Block = 160 << 10;

// Calls f(first, length) over [0, size) in parts that are even, and no longer than `limit`.
template <class F>
UAPML_INLINE void in_parts(int size, int limit, const F& f) {
  if (size <= limit) return f(0, size);
  const int parts = ceil_div(size, limit), length = size / parts, longer = size % parts;
  for (int part = 0; part < parts; ++part) {
    f(part * length + least(part, longer), length + (part < longer));
  }
}

// Calls f with `value`, which is between 1 and Limit, as a compile-time constant.
template <int Limit, class F>
UAPML_INLINE void with_constant(int value, const F& f) {
  if constexpr (Limit > 1) {
    if (value < Limit) return with_constant<Limit - 1>(value, f);
  }
  f(std::integral_constant<int, Limit>{});
}

template <class At, class T>
UAPML_INLINE Vector<T> load_factor(At at, Matrix<const T> b, int row, int offset) {
  return at.load(b[row] + offset);
}

template <class At, class T>
UAPML_INLINE Vector<T> load_factor(At at, Rectified<T> b, int row, int offset) {
  return relu(at.load(b.m[row] + offset) + b.shift[row]);
}

template <int Rows, int Vectors, class T, class At, class Right>
UAPML_INLINE void product_tile(At at, int k, Matrix<T> out, Operand<T> a, Right b,
                               Operand<T> start) {
  Vector<T> sums[Rows][Vectors];
  UAPML_UNROLL for (int i = 0; i < Rows; ++i) {
    UAPML_UNROLL for (int v = 0; v < Vectors; ++v) {
      sums[i][v] = !start.data ? Vector<T>{}
                   : start.column_stride
                       ? at.load(start.data + i * start.row_stride + v * kLanes<T>)
                       : broadcast(start(i, 0));
    }
  }
  for (int l = 0; l < k; ++l) {
    Vector<T> row[Vectors];
    UAPML_UNROLL for (int v = 0; v < Vectors; ++v) row[v] = load_factor(at, b, l, v * kLanes<T>);
    UAPML_UNROLL for (int i = 0; i < Rows; ++i) {
      const Vector<T> factor = broadcast(a(i, l));
      UAPML_UNROLL for (int v = 0; v < Vectors; ++v) sums[i][v] += factor * row[v];
    }
  }
  UAPML_UNROLL for (int i = 0; i < Rows; ++i) {
    UAPML_UNROLL for (int v = 0; v < Vectors; ++v) at.store(out[i] + v * kLanes<T>, sums[i][v]);
  }
}

template <int Rows, class T, class Right>
__attribute__((noinline)) void product_strip(int column, int end, int k, Matrix<T> out,
                                             Operand<T> a, Right b, Operand<T> start) {
  // As many sums as fit in registers beside one row of b.
  constexpr int kVectors = Rows <= 2 || kRegisters == 32 ? 4 : 2, kWidth = kVectors * kLanes<T>;
  for (; column + kWidth <= end; column += kWidth) {
    product_tile<Rows, kVectors>(Lanes<T>{column}, k, out, a, b, start);
  }
  for_lanes<T>(column, end, [&](auto at) { product_tile<Rows, 1>(at, k, out, a, b, start); });
}

// out = start + a b, in the columns from `begin` to `end`. The columns of `start` are adjacent, or
// all the same.
template <class T, class Right>
__attribute__((noinline)) void product(int m, int begin, int end, int k, Matrix<T> out,
                                       Operand<T> a, Right b, Operand<T> start) {
  constexpr int kRows = 6, kDepth = 128;
  if (m == 0) return;
  const int width = kL2Block / int(sizeof(T)) / most(least(k, kDepth), 1) / 64 * 64;
  for (int column = begin; column < end; column += width) {
    in_parts(k, kDepth, [&](int l, int depth) {
      const Operand<T> so_far = l ? Operand<T>(out) : start;
      in_parts(m, kRows, [&](int i, int rows) {
        with_constant<kRows>(rows, [&](auto constant) {
          product_strip<constant()>(column, least(end, column + width), depth, out.from(i),
                                    a.from(i, l), b.from(l), so_far.from(i, 0));
        });
      });
    });
  }
}

// Where dot products go. Either stride may be the unit one, so that a and b can change places.
template <class T>
struct Target {
  T* data;
  Index row_stride, column_stride;

  UAPML_INLINE Target from(Index row, Index column) const {
    return {data + row * row_stride + column * column_stride, row_stride, column_stride};
  }
};

template <int Rows, int Columns, class T>
UAPML_INLINE void dots_tile(int k, Target<T> out, Matrix<const T> a, Matrix<const T> b,
                            Operand<T> start) {
  constexpr int kSums = Rows * Columns;
  Vector<T> sums[kSums + 3] = {};
  for_lanes<T>(0, k, [&](auto at) __attribute__((always_inline)) {
    // The shorter side of the tile waits in registers while the longer one passes through.
    constexpr bool kWide = Rows <= Columns;
    Vector<T> held[kWide ? Rows : Columns];
    UAPML_UNROLL for (int i = 0; i < (kWide ? Rows : Columns); ++i) {
      held[i] = at.load(kWide ? a[i] : b[i]);
      // A tall tile is the only pass over its rows of b, which may have to come from memory.
      if (!kWide) __builtin_prefetch(b[i + Columns] + at.column);
    }
    UAPML_UNROLL for (int j = 0; j < (kWide ? Columns : Rows); ++j) {
      const Vector<T> passing = in_register(at.load(kWide ? b[j] : a[j]));
      UAPML_UNROLL for (int i = 0; i < (kWide ? Rows : Columns); ++i) {
        sums[kWide ? i * Columns + j : j * Columns + i] += held[i] * passing;
      }
    }
  });
  T totals[kSums + 3];
  UAPML_UNROLL for (int i = 0; i < kSums; i += 4) {
    store(totals + i, sum_lanes(sums[i], sums[i + 1], sums[i + 2], sums[i + 3]));
  }
  UAPML_UNROLL for (int i = 0; i < kSums; ++i) {
    const int row = i / Columns, column = i % Columns;
    *out.from(row, column).data = start.data ? totals[i] + start(row, column) : totals[i];
  }
}

template <int Rows, class T>
__attribute__((noinline)) void dots_strip(int j, int end, int k, Target<T> out, Matrix<const T> a,
                                          Matrix<const T> b, Operand<T> start) {
  constexpr int kColumns = least(4, kRegisters * 3 / 4 / Rows);
  const auto tile = [&](auto columns) __attribute__((always_inline)) {
    dots_tile<Rows, columns()>(k, out.from(0, j), a, b.from(j), start.from(0, j));
  };
  for (; j + kColumns <= end; j += kColumns) tile(std::integral_constant<int, kColumns>{});
  if (j < end) with_constant<kColumns - 1>(end - j, tile);
}

// out = start + a b', in the columns from `begin` to `end`. It is fastest with the shorter side as
// a.
template <class T>
__attribute__((noinline)) void dots(int m, int begin, int end, int k, Target<T> out,
                                    Matrix<const T> a, Matrix<const T> b, Operand<T> start) {
  constexpr int kRows = 6, kVectorsDeep = 4096 / kVectorBytes;
  if (m == 0) return;
  // A single strip reads b once. Several are lower, since a squarer tile loads less.
  const int strip = m <= kRows || kRegisters == 32 ? kRows : 4;
  in_parts(ceil_div(k, kLanes<T>), kVectorsDeep, [&](int first, int vectors) {
    const int l = first * kLanes<T>, depth = least(vectors * kLanes<T>, k - l);
    const auto so_far = l ? Operand<T>(out.data, out.row_stride, out.column_stride) : start;
    const int width = most(kL2Block / int(sizeof(T)) / most(depth, 1) / 12 * 12, 12);
    for (int j = begin; j < end; j += width) {
      in_parts(m, strip, [&](int i, int rows) {
        with_constant<kRows>(rows, [&](auto constant) {
          dots_strip<constant()>(j, least(end, j + width), depth, out.from(i, 0),
                                 Matrix<const T>{a[i] + l, a.stride},
                                 Matrix<const T>{b.data + l, b.stride}, so_far.from(i, 0));
        });
      });
    }
  });
}

// Transposes the rows of `from` between `begin` and `end`, in squares of four.
template <class T>
__attribute__((noinline)) void transpose(int begin, int end, int n, Matrix<T> to,
                                         Matrix<const T> from) {
  using Four = Vector<T, 4 * sizeof(T)>;
  const int whole_rows = begin + (end - begin) / 4 * 4, whole_columns = n / 4 * 4;
  for (int i = begin; i < whole_rows; i += 4) {
    for (int j = 0; j < whole_columns; j += 4) {
      Four r[4];
      UAPML_UNROLL for (int l = 0; l < 4; ++l) r[l] = load<T, sizeof(Four)>(from[i + l] + j);
      // Callers walk down a long matrix, so this starts on the rows of their next call.
      __builtin_prefetch(from[end + i - begin] + 4 * j);
      const Four a{r[0][0], r[1][0], r[0][1], r[1][1]}, b{r[0][2], r[1][2], r[0][3], r[1][3]};
      const Four c{r[2][0], r[3][0], r[2][1], r[3][1]}, d{r[2][2], r[3][2], r[2][3], r[3][3]};
      store(to[j] + i, Four{a[0], a[1], c[0], c[1]});
      store(to[j + 1] + i, Four{a[2], a[3], c[2], c[3]});
      store(to[j + 2] + i, Four{b[0], b[1], d[0], d[1]});
      store(to[j + 3] + i, Four{b[2], b[3], d[2], d[3]});
    }
  }
  for (int i = begin; i < end; ++i) {
    for (int j = i < whole_rows ? whole_columns : 0; j < n; ++j) to[j][i] = from[i][j];
  }
}

}  // namespace uapml::UAPML_TARGET
