// How a CUDA team shares out the cells of a matrix. Small problems are bound by latency, and a
// division costs as much as their arithmetic, so every share is a power of two.
#pragma once

#include "cuda/lanes.h"

namespace uapml::UAPML_TARGET {

// One member's cells: from (row, column), in these steps.
struct Share {
  int row, column, row_step, column_step;

  // Among 2^bits members, with neighbours on neighbouring columns.
  UAPML_KERNEL Share(int rank, int bits, int columns) {
    const int across = least(bits_for(columns), bits);
    column_step = 1 << across, row_step = 1 << (bits - across);
    column = rank & (column_step - 1), row = rank >> across;
  }

  template <class F>
  UAPML_KERNEL void each(int rows, int columns, F f) const {
    UAPML_UNROLL_BY(1) for (int j = column; j < columns; j += column_step) {
      UAPML_UNROLL_BY(1) for (int i = row; i < rows; i += row_step) f(i, j);
    }
  }
};

// Calls done(i, j, sum) for each cell of m x n, on one unit: a thread, or with UnitBits 5 a warp.
// partial(i, j, begin, end) adds some of a cell's k terms. Where units would stand idle, several
// take a slice each, of about 2^grain terms or more, and meet in `spare`: a number for each thread.
template <int UnitBits, bool Sliced = true, class Block, class T, class Partial, class Done>
UAPML_KERNEL void sum_cells(Block block, T* spare, int m, int n, int k, int grain, Partial partial,
                            Done done) {
  const int bits = bits_for(block.size()) - UnitBits, rank = block.rank(), unit = rank >> UnitBits;
  const int idle_bits = bits - bits_for(m) - bits_for(n);
  const int slice_bits = Sliced ? most(least(least(idle_bits, bits_for(k) - grain), 5), 0) : 0;
  const int cell_bits = bits - slice_bits, slice = Sliced ? unit >> cell_bits : 0;
  const int length = ((k - 1) >> slice_bits) + 1, begin = slice * length;
  const Share own(unit - (slice << cell_bits), cell_bits, n);
  own.each(m, n, [&](int i, int j) {
    const T sum = partial(i, j, begin, least(begin + length, k));
    if (slice_bits == 0) return done(i, j, sum);
    spare[rank] = sum;
  });
  if (slice_bits > 0) {
    block.sync();
    if (slice == 0 && own.row < m && own.column < n) {
      const int apart = 1 << (cell_bits + UnitBits);
      T sum = 0;
      UAPML_UNROLL_BY(2) for (int pair = 0; pair < (1 << slice_bits) / 2; ++pair) {
        sum += spare[rank + 2 * pair * apart] + spare[rank + (2 * pair + 1) * apart];
      }
      done(own.row, own.column, sum);
    }
  }
  block.sync();
}

// Adds each of 2^Bits values over a warp, and returns the sum of value `lane >> (5 - Bits)`.
// Each exchange halves what a lane holds, so 32 sums take 31 exchanges and not 160.
template <int Bits, class Block, class T>
UAPML_KERNEL T scatter_sums(Block block, const T (&values)[1 << Bits], int mask = kWarp / 2) {
  if constexpr (Bits == 0) {
    T sum = values[0];
    UAPML_UNROLL for (; mask > 0; mask /= 2) sum += block.exchange(sum, mask);
    return sum;
  } else {
    constexpr int kHalf = 1 << (Bits - 1);
    const bool upper = block.rank() & mask;
    T halved[kHalf];
    UAPML_UNROLL for (int v = 0; v < kHalf; ++v) {
      const T low = values[v], high = values[v + kHalf];
      halved[v] = (upper ? high : low) + block.exchange(upper ? low : high, mask);
    }
    return scatter_sums<Bits - 1>(block, halved, mask / 2);
  }
}

}  // namespace uapml::UAPML_TARGET
