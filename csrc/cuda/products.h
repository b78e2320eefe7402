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
    out[i][j] = start.data ? start(i, j) + sum : sum;
  }
};

// A tile for each thread. Its columns lie a row of tiles apart.
template <int Columns, class Block, class T, class Right>
UAPML_KERNEL void multiply_tiles(Block block, int m, int n, int k, Result<T> result, Operand<T> a,
                                 Right b) {
  const int down = ceil_div(m, kTileRows), across = ceil_div(n, Columns);
  Share(block.rank(), bits_for(block.size()), across).each(down, across, [&](int tile, int first) {
    const int row = tile * kTileRows;
    const T* left[kTileRows];
    UAPML_UNROLL for (int i = 0; i < kTileRows; ++i) {
      left[i] = a.data + least(row + i, m - 1) * a.row_stride;
    }
    T sums[kTileRows][Columns] = {};
    UAPML_UNROLL_BY(5) for (int l = 0; l < k; ++l) {
      T right[Columns];
      UAPML_UNROLL for (int j = 0; j < Columns; ++j) {
        right[j] = b(l, least(first + j * across, n - 1));
      }
      UAPML_UNROLL for (int i = 0; i < kTileRows; ++i) {
        const T factor = left[i][l * a.column_stride];
        UAPML_UNROLL for (int j = 0; j < Columns; ++j) sums[i][j] += factor * right[j];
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

// a b, where b(l, j) reads along j. Tiles are as large as leaves the threads busy.
template <class Block, class T, class Right>
UAPML_KERNEL void multiply(Block block, T* spare, int m, int n, int k, Result<T> result,
                           Operand<T> a, Right b) {
  if (m == 1 || bits_for(m) + bits_for(n) <= bits_for(block.size())) {
    const auto partial = [&](int i, int j, int first, int step) {
      T sum = 0;
      UAPML_UNROLL_BY(8) for (int l = first; l < k; l += step) sum += a(i, l) * b(l, j);
      return sum;
    };
    sum_cells<0>(block, spare, m, n, k / 8, partial, result);
  } else if (Index(m) * n >= 10 * block.size()) {
    multiply_tiles<4>(block, m, n, k, result, a, b);
  } else {
    multiply_tiles<1>(block, m, n, k, result, a, b);
  }
}

// a b', with a tile for each warp, whose lanes run along the rows. 2^Bits covers a tile.
template <int Rows, int Columns, int Bits, class Block, class T>
UAPML_KERNEL void dot_tiles(Block block, T* spare, int m, int n, int k, Result<T> result,
                            Matrix<const T> a, Matrix<const T> b) {
  const int lane = block.rank() & (kWarp - 1), own = lane >> (kWarpBits - Bits);
  const auto partial = [&](int down, int across, int first, int step) {
    const T *left[Rows], *right[Columns];
    UAPML_UNROLL for (int i = 0; i < Rows; ++i) left[i] = a[least(down * Rows + i, m - 1)];
    UAPML_UNROLL for (int j = 0; j < Columns; ++j) right[j] = b[least(across * Columns + j, n - 1)];
    T sums[1 << Bits] = {};
    UAPML_UNROLL_BY(2) for (int l = first * kWarp + lane; l < k; l += step * kWarp) {
      UAPML_UNROLL for (int i = 0; i < Rows; ++i) {
        UAPML_UNROLL for (int j = 0; j < Columns; ++j) {
          sums[i * Columns + j] += left[i][l] * right[j][l];
        }
      }
    }
    return scatter_sums<Bits>(block, sums);
  };
  const bool stores = own < Rows * Columns && lane == own << (kWarpBits - Bits);
  const auto done = [&](int down, int across, T sum) {
    const int i = down * Rows + own / Columns, j = across * Columns + own % Columns;
    if (stores && i < m && j < n) result(i, j, sum);
  };
  sum_cells<kWarpBits>(block, spare, ceil_div(m, Rows), ceil_div(n, Columns), k / (4 * kWarp),
                       partial, done);
}

}  // namespace uapml::UAPML_TARGET
