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
// partial(i, j, first, step) adds a cell's terms first, first + step, ... Where units would stand
// idle, up to `most_slices` share a cell, and meet in `spare`, which has a number for each thread.
template <int UnitBits, class Block, class T, class Partial, class Done>
UAPML_KERNEL void sum_cells(Block block, T* spare, int m, int n, int most_slices, Partial partial,
                            Done done) {
  const int bits = bits_for(block.size()) - UnitBits, unit = block.rank() >> UnitBits;
  const int idle_bits = bits - bits_for(m) - bits_for(n);
  const int slice_bits = most(least(least(idle_bits, bits_for(most_slices)), 5), 0);
  const int slices = 1 << slice_bits, cell_bits = bits - slice_bits, slice = unit >> cell_bits;
  const Share own(unit & ((1 << cell_bits) - 1), cell_bits, n);
  const bool working = own.row < m && own.column < n;
  own.each(m, n, [&](int i, int j) {
    const T sum = partial(i, j, slice, slices);
    if (slices == 1) return done(i, j, sum);
    spare[block.rank()] = sum;
  });
  if (slices > 1) {
    block.sync();
    if (working && slice == 0) {
      T sum = 0;
      UAPML_UNROLL_BY(4) for (int other = 0; other < slices; ++other) {
        sum += spare[block.rank() + (other << (cell_bits + UnitBits))];
      }
      done(own.row, own.column, sum);
    }
  }
  block.sync();
}

// Adds each of 2^Bits values over a warp, and returns the sum of value `lane >> (5 - Bits)`.
// Each exchange halves what a lane holds, so 32 sums take 31 exchanges and not 160.
template <int Bits, class Block, class T>
UAPML_KERNEL T scatter_sums(Block block, T (&values)[1 << Bits]) {
  UAPML_UNROLL for (int round = 0; round < kWarpBits; ++round) {
    const int mask = kWarp >> (round + 1), half = (1 << Bits) >> (round + 1);
    const bool upper = block.rank() & mask;
    if (half == 0) values[0] += block.exchange(values[0], mask);
    UAPML_UNROLL for (int v = 0; v < half; ++v) {
      const T kept = upper ? values[v + half] : values[v];
      values[v] = kept + block.exchange(upper ? values[v] : values[v + half], mask);
    }
  }
  return values[0];
}

}  // namespace uapml::UAPML_TARGET
