// Products of a few rows with a panel of 128 candidates, a warp to a tile.
//
// Each lane keeps the sums of four adjacent candidates for all the tile's rows. The panel has a
// candidate in each column, and zero rows up to a multiple of four. So four terms of a tile cost
// one 16-byte load for each row and four for the panel, and the rest is multiply-adds.
#pragma once

#include "cuda/warps.h"

namespace uapml::UAPML_TARGET {

constexpr int kPanelWidth = 4 * kWarp, kTileWarps = 4;
constexpr int kSlice = 32;  // the terms that a warp stages at a time

template <class T>
struct alignas(16) Four {
  T at[4];

  UAPML_KERNEL static Four& of(T* row, int place) { return reinterpret_cast<Four*>(row)[place]; }
};

// Four rows of a panel, in a lane's columns.
template <class T>
struct Terms {
  Four<T> row[4];

  UAPML_KERNEL void add_to(Four<T>& sums, Four<T> factors) const {
    UAPML_UNROLL for (int l = 0; l < 4; ++l) {
      UAPML_UNROLL for (int j = 0; j < 4; ++j) sums.at[j] += factors.at[l] * row[l].at[j];
    }
  }
};

template <class T>
UAPML_INLINE Matrix<T> lay_out_panel(Arena& arena, int rows, int stride) {
  return {arena.vector<T>(Index(ceil_div(rows, 4)) * 4 * stride), stride};
}

// With this stride, the 8 terms of 4 candidates that a warp writes at once fall in 32 banks.
constexpr int kTransposedStride = kPanelWidth + 4;

// Fills a panel from the rows of `from`. The columns past `count` repeat the last.
template <class T, class Block>
UAPML_KERNEL void fill_panel(Block block, int count, int size, Matrix<T> panel,
                             Matrix<const T> from) {
  const int lane = lane_of(block), rows = ceil_div(size, 4) * 4;
  for (int first = block.rank() - lane; first < kPanelWidth; first += block.size()) {
    const int column = first + lane / 8;
    for (int l = lane % 8; l < rows; l += kSlice) {
      T held[8][4];
      UAPML_UNROLL for (int i = 0; i < 8; ++i) {
        const T* const row = advance(from.data + l, least(column + 4 * i, count - 1), from.stride);
        UAPML_UNROLL for (int j = 0; j < 4; ++j) held[i][j] = l + 8 * j < size ? row[8 * j] : T(0);
      }
      T* const to = panel[l] + column;
      UAPML_UNROLL for (int j = 0; j < 4; ++j) {
        if (l + 8 * j >= rows) break;
        UAPML_UNROLL for (int i = 0; i < 8; ++i) to[8 * j * panel.stride + 4 * i] = held[i][j];
      }
    }
  }
}

// Each warp's scratch memory, through which the rows of its tile pass from global memory.
template <class T, int MostRows>
class Stages {
 public:
  UAPML_INLINE Stages(Arena& arena, bool needed)
      : data_(arena.vector<T>(needed ? kTileWarps * kSize : 0)) {}

  template <class Block>
  UAPML_KERNEL static int warps(Block block) {
    return least(block.size() / kWarp, kTileWarps);
  }
  UAPML_KERNEL T* of(int warp) const { return data_ + warp * kSize; }

  // Calls step(four terms of each row, the panel's four) along the rows at `row(i)`, which need no
  // alignment and are padded with zeros. The next slice loads while this one is used.
  template <int Rows, class Block, class Row, class Step>
  UAPML_KERNEL void stream(Block block, int depth, Row row, Matrix<const T> panel,
                           Step step) const {
    static_assert(Rows <= MostRows);
    constexpr int kOwn = ceil_div(Rows, 4);
    const int group = lane_of(block) / 8, term = lane_of(block) % 8;
    T* const stage = of(warp_of(block));
    T* const to = stage + (term / 4 * 4 * kOwn + group) * 4 + term % 4;
    const T* from[kOwn];
    T held[kOwn][4];
    UAPML_UNROLL for (int i = 0; i < kOwn; ++i) from[i] =
        row(least(group + 4 * i, Rows - 1)) + term;
    const auto fetch = [&](int first) {
      UAPML_UNROLL for (int i = 0; i < kOwn; ++i) {
        UAPML_UNROLL for (int j = 0; j < 4; ++j) {
          held[i][j] = first + term + 8 * j < depth ? from[i][first + 8 * j] : T(0);
        }
      }
    };
    const Four<T>* column = reinterpret_cast<const Four<T>*>(panel.data) + lane_of(block);
    fetch(0);
    for (int first = 0; first < depth; first += kSlice) {
      UAPML_UNROLL for (int i = 0; i < kOwn; ++i) {
        UAPML_UNROLL for (int j = 0; j < 4; ++j) to[(2 * j * kOwn + i) * 16] = held[i][j];
      }
      block.sync_warp();
      if (first + kSlice < depth) fetch(first + kSlice);
      const Four<T>* rows = &Four<T>::of(stage, 0);
      const int end = least(first + kSlice, depth);
      UAPML_UNROLL_BY(1) for (int l = first; l < end; l += 4, rows += 4 * kOwn) {
        Terms<T> terms;
        UAPML_UNROLL for (int j = 0; j < 4; ++j, column += panel.stride / 4) terms.row[j] = *column;
        step(rows, terms);
      }
      block.sync_warp();
    }
  }

  // sums += the rows at `row(i)` times the panel.
  template <int Rows, class Block, class Row>
  UAPML_KERNEL void multiply(Block block, int depth, Four<T> (&sums)[Rows], Row row,
                             Matrix<const T> panel) const {
    stream<Rows>(block, depth, row, panel, [&](const Four<T>* rows, const Terms<T>& terms) {
      UAPML_UNROLL for (int i = 0; i < Rows; ++i) terms.add_to(sums[i], rows[i]);
    });
  }

 private:
  static constexpr int kSize = ceil_div(MostRows, 4) * 4 * kSlice;

  T* const data_;
};

}  // namespace uapml::UAPML_TARGET
