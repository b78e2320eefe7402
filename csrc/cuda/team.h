// A thread block as a team. algorithms/algorithm.h describes its operations.
//
// `Block` supplies rank(), size(), sync(), sync_warp() and exchange(value, mask), which swaps a
// value with the warp's lane `lane ^ mask`. The tests supply one made of host threads. Every thread
// of a warp reaches every exchange, and sums are never atomic, so results repeat bit for bit.
#pragma once

#include <cmath>

#include "core/views.h"

#ifdef __CUDACC__
#define UAPML_UNROLL _Pragma("unroll")
#define UAPML_OUT_OF_LINE __device__ __noinline__
#else
#define UAPML_UNROLL
#define UAPML_OUT_OF_LINE
#endif

namespace uapml::UAPML_TARGET {

constexpr int kWarp = 32;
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

// out = start + a b, where `finish(value, row)` gives the elements of b from those stored.
// Each thread holds a tile of sums, and `split` lanes share a tile's terms.
// A tile's columns lie a row of tiles apart, so that neighbouring tiles read neighbouring columns.
template <int Rows, int Columns, class Block, class T, class Finish>
UAPML_OUT_OF_LINE void multiply(Block block, int m, int n, int k, int split, Matrix<T> out,
                                Operand<T> a, Operand<T> b, Operand<T> start, Finish finish) {
  const int across = ceil_div(n, Columns), down = ceil_div(m, Rows);
  const int part = block.rank() % split, tiles_at_once = block.size() / split;
  const int down_step = tiles_at_once / across, across_step = tiles_at_once % across;
  int tile_row = block.rank() / split / across, column = block.rank() / split % across;
  for (Index done = 0; done < Index(across) * down; done += tiles_at_once) {
    const bool active = tile_row < down;
    const int row = tile_row * Rows;
    T sums[Rows][Columns] = {};
    if (active) {
      // Past the edge a tile repeats the last row or column, and does not store it.
      const T *left[Rows], *right[Columns];
      UAPML_UNROLL for (int i = 0; i < Rows; ++i) {
        left[i] = a.data + least(row + i, m - 1) * a.row_stride;
      }
      UAPML_UNROLL for (int j = 0; j < Columns; ++j) {
        right[j] = b.data + least(column + j * across, n - 1) * b.column_stride;
      }
      for (int l = part; l < k; l += split) {
        T factors[Columns];
        UAPML_UNROLL for (int j = 0; j < Columns; ++j) factors[j] =
            finish(right[j][l * b.row_stride], l);
        UAPML_UNROLL for (int i = 0; i < Rows; ++i) {
          const T factor = left[i][l * a.column_stride];
          UAPML_UNROLL for (int j = 0; j < Columns; ++j) sums[i][j] += factor * factors[j];
        }
      }
    }
    UAPML_UNROLL for (int i = 0; i < Rows; ++i) {
      UAPML_UNROLL for (int j = 0; j < Columns; ++j) {
        T sum = sums[i][j];
        for (int mask = 1; mask < split; mask *= 2) sum += block.exchange(sum, mask);
        const int c = column + j * across;
        if (active && part == 0 && row + i < m && c < n) {
          out[row + i][c] = start.data ? start(row + i, c) + sum : sum;
        }
      }
    }
    tile_row += down_step + (column + across_step >= across);
    column += across_step - (column + across_step >= across ? across : 0);
  }
}

template <class T, class Block>
class Team {
 public:
  UAPML_KERNEL explicit Team(Block block) : block_(block) {}

  template <class F>
  UAPML_KERNEL void once(F f) {
    if (block_.rank() == 0) f();
    block_.sync();
  }

  template <class F>
  UAPML_KERNEL void rows(int m, F f) {
    for (int i = block_.rank(); i < m; i += block_.size()) f(i);
    block_.sync();
  }

  template <class F>
  UAPML_KERNEL void columns(int n, F f) {
    rows(n, [&](int j) { f(Lane<T>{j}); });
  }

  template <class F>
  UAPML_KERNEL void sweep(int m, int n, F f) {
    columns(n, [&](Lane<T> at) {
      for (int i = 0; i < m; ++i) f(i, at);
    });
  }

  template <class F>
  UAPML_KERNEL void each(int m, int n, F f) {
    int width = kWarp;
    while (width < n && width < block_.size()) width *= 2;
    for (int i = block_.rank() / width; i < m; i += block_.size() / width) {
      for (int j = block_.rank() % width; j < n; j += width) f(i, Lane<T>{j});
    }
    block_.sync();
  }

  template <class F, class Done>
  UAPML_KERNEL void row_sums(int m, int n, F f, Done done) {
    const int lane = block_.rank() % kWarp;
    for (int i = block_.rank() / kWarp; i < m; i += block_.size() / kWarp) {
      T sum = 0;
      for (int j = lane; j < n; j += kWarp) sum += f(i, Lane<T>{j});
      UAPML_UNROLL for (int mask = 1; mask < kWarp; mask *= 2) sum += block_.exchange(sum, mask);
      block_.sync_warp();  // `done` may read what the other lanes stored
      if (lane == 0) done(i, sum);
    }
    block_.sync();
  }

  UAPML_KERNEL void product(int m, int n, int k, Matrix<T> out, Operand<T> a, Matrix<const T> b,
                            Operand<T> start) {
    tiled(m, n, k, 1, out, a, b, start);
  }

  UAPML_KERNEL void product(int m, int n, int k, Matrix<T> out, Operand<T> a, Rectified<T> b,
                            Operand<T> start) {
    tiled(m, n, k, 1, out, a, b.m, start, [b](T value, int l) { return relu(value + b.shift[l]); });
  }

  UAPML_KERNEL void transpose(int m, int n, Matrix<T> to, Matrix<const T> from) {
    each(m, n, [=](int i, Lane<T> at) { to[at.column][i] = at.load(from[i]); });
  }

  // Rows run along k here, so eight lanes share a tile in order to read whole 32-byte sectors.
  UAPML_KERNEL void dots(int m, int n, int k, Matrix<T> out, Matrix<const T> a, Matrix<const T> b,
                         Operand<T> start) {
    tiled(m, n, k, 8, out, a, Operand<T>(b).transposed(), start);
  }

 private:
  struct AsStored {
    UAPML_KERNEL T operator()(T value, int) const { return value; }
  };

  template <class Finish = AsStored>
  UAPML_KERNEL void tiled(int m, int n, int k, int split, Matrix<T> out, Operand<T> a, Operand<T> b,
                          Operand<T> start, Finish finish = {}) {
    if (m > 0 && n > 0) {
      const Index rows = ceil_div(m, 4);
      if (m == 1) {
        multiply<1, 4>(block_, m, n, k, widen(split, ceil_div(n, 4), k), out, a, b, start, finish);
      } else if (rows * ceil_div(n, 4) * split >= block_.size()) {
        multiply<4, 4>(block_, m, n, k, split, out, a, b, start, finish);
      } else {
        multiply<4, 1>(block_, m, n, k, widen(split, rows * n, k), out, a, b, start, finish);
      }
    }
    block_.sync();
  }

  // Splits the terms further while threads would otherwise stand idle.
  UAPML_KERNEL int widen(int split, Index tiles, int k) const {
    while (split < kWarp && 2 * split * tiles <= block_.size() && 8 * split <= k) split *= 2;
    return split;
  }

  Block block_;
};

}  // namespace uapml::UAPML_TARGET
