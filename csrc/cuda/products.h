// The CUDA team's small matrix products. Neighbouring threads always read neighbouring numbers.
// Past an edge a tile repeats the last row or column, and does not store it.
#pragma once

#include "cuda/sharing.h"

namespace uapml::UAPML_TARGET {

// Ways, shots and queries are nearly always multiples of five.
constexpr int kTileRows = 5;

template <class T>
struct Result {
  Matrix<T> out;
  Operand<T> start;

  UAPML_KERNEL void operator()(int i, int j, T sum) const {
    if (start.data)
      sum += *advance(advance(start.data, i, start.row_stride), j, start.column_stride);
    advance(out.data, i, out.stride)[j] = sum;
  }
};

// A tile for each thread. Its columns lie a row of tiles apart.
template <int Columns, class Block, class T, class Finish>
UAPML_KERNEL void multiply_tiles(Block block, int m, int n, int k, Result<T> result, Operand<T> a,
                                 Matrix<const T> b, Finish finish) {
  const int down = ceil_div(m, kTileRows), across = ceil_div(n, Columns);
  Share(block.rank(), bits_for(block.size()), across).each(down, across, [&](int tile, int first) {
    const int row = tile * kTileRows;
    const T *left[kTileRows], *right[Columns];
    UAPML_UNROLL for (int i = 0; i < kTileRows; ++i) {
      left[i] = advance(a.data, least(row + i, m - 1), a.row_stride);
    }
    UAPML_UNROLL for (int j = 0; j < Columns; ++j) right[j] =
        b.data + least(first + j * across, n - 1);
    T sums[kTileRows][Columns] = {};
    UAPML_UNROLL_BY(5) for (int l = 0; l < k; ++l) {
      T factors[Columns];
      UAPML_UNROLL for (int j = 0; j < Columns; ++j) {
        factors[j] = finish(*advance(right[j], l, b.stride), l);
      }
      UAPML_UNROLL for (int i = 0; i < kTileRows; ++i) {
        const T factor = *advance(left[i], l, a.column_stride);
        UAPML_UNROLL for (int j = 0; j < Columns; ++j) sums[i][j] += factor * factors[j];
      }
    }
    UAPML_UNROLL for (int i = 0; i < kTileRows; ++i) {
      UAPML_UNROLL for (int j = 0; j < Columns; ++j) {
        const int column = first + j * across;
        if (row + i < m && column < n) result(row + i, column, sums[i][j]);
      }
    }
  });
  block.sync();
}

// a b, where finish(value, row) gives the elements of b from those stored. Tiles are as large as
// leaves the threads busy.
template <class Block, class T, class Finish>
UAPML_KERNEL void multiply(Block block, T* spare, int m, int n, int k, Result<T> result,
                           Operand<T> a, Matrix<const T> b, Finish finish) {
  if (m == 1 || bits_for(m) + bits_for(n) <= bits_for(block.size())) {
    const auto partial = [&](int i, int j, int begin, int end) {
      const T *const left = advance(a.data, i, a.row_stride), *const right = b.data + j;
      T sum = 0;
      UAPML_UNROLL_BY(8) for (int l = begin; l < end; ++l) {
        sum += *advance(left, l, a.column_stride) * finish(*advance(right, l, b.stride), l);
      }
      return sum;
    };
    sum_cells<0>(block, spare, m, n, k, 3, partial, result);
  } else if (Index(m) * n >= 10 * block.size()) {
    multiply_tiles<4>(block, m, n, k, result, a, b, finish);
  } else {
    multiply_tiles<1>(block, m, n, k, result, a, b, finish);
  }
}

// a b', with a tile for each warp, whose lanes run along the rows. 2^Bits covers a tile.
template <int Rows, int Columns, int Bits, class Block, class T>
UAPML_KERNEL void dot_tiles(Block block, T* spare, int m, int n, int k, Result<T> result,
                            Matrix<const T> a, Matrix<const T> b) {
  const int lane = block.rank() & (kWarp - 1), own = lane >> (kWarpBits - Bits);
  const auto partial = [&](int down, int across, int begin, int end) {
    const T *left[Rows], *right[Columns];
    UAPML_UNROLL for (int i = 0; i < Rows; ++i) {
      left[i] = advance(a.data + begin + lane, least(down * Rows + i, m - 1), a.stride);
    }
    UAPML_UNROLL for (int j = 0; j < Columns; ++j) {
      right[j] = advance(b.data + begin + lane, least(across * Columns + j, n - 1), b.stride);
    }
    T sums[1 << Bits] = {};
    // Two terms a turn, written out: the compiler's own unrolling computes every address anew.
    UAPML_UNROLL_BY(1) for (int rest = end - begin - lane; rest > 0; rest -= 2 * kWarp) {
      T x[2][Rows], y[2][Columns];
      UAPML_UNROLL for (int i = 0; i < Rows; ++i) {
        x[0][i] = *left[i], x[1][i] = rest > kWarp ? left[i][kWarp] : T(0);
        left[i] += 2 * kWarp;
      }
      UAPML_UNROLL for (int j = 0; j < Columns; ++j) {
        y[0][j] = *right[j], y[1][j] = rest > kWarp ? right[j][kWarp] : T(0);
        right[j] += 2 * kWarp;
      }
      UAPML_UNROLL for (int v = 0; v < 2 * Rows * Columns; ++v) {
        const int term = v / (Rows * Columns), cell = v % (Rows * Columns);
        sums[cell] += x[term][cell / Columns] * y[term][cell % Columns];
      }
    }
    return scatter_sums<Bits>(block, sums);
  };
  const bool stores = own < Rows * Columns && lane == own << (kWarpBits - Bits);
  const auto done = [&](int down, int across, T sum) {
    const int i = down * Rows + own / Columns, j = across * Columns + own % Columns;
    if (stores && i < m && j < n) result(i, j, sum);
  };
  // Within one block, slices would cost more than they save.
  sum_cells<kWarpBits, Block::kSpans>(block, spare, ceil_div(m, Rows), ceil_div(n, Columns), k, 7,
                                      partial, done);
}

}  // namespace uapml::UAPML_TARGET
