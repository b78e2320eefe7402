// cosine_search's products on a GPU. See algorithms/search_primitives.h.
#pragma once

#include "core/search.h"
#include "cuda/warp_tiles.h"

namespace uapml::UAPML_TARGET {

// Reads rows straight from global memory, at any alignment, and calls done(row, sums) on one lane
// with the products of a row and `Others` other rows, followed by its square.
//
// `Lanes` lanes share eight rows, and each has 32 loads in flight. All rows' terms are added in the
// same order, so equal rows tie.
template <int Lanes, int Others, class T, class Block, class Other, class Done>
UAPML_KERNEL void stream_rows(Block block, int first, int count, int size, Matrix<const T> m,
                              Other other, Done done) {
  constexpr int kGroups = kWarp / Lanes, kDepth = 16 / sizeof(T);
  const int group = lane_of(block) / Lanes, lane = lane_of(block) % Lanes;
  T sums[Others + 1][8] = {};
  const T* from = m[first] + lane;
  for (int l = lane; l - lane < size; l += kDepth * Lanes, from += kDepth * Lanes) {
    T x[8][kDepth];
    UAPML_UNROLL for (int i = 0; i < 8; ++i) {
      const T* const row = advance(from, least(i * kGroups + group, count - 1 - first), m.stride);
      UAPML_UNROLL for (int j = 0; j < kDepth; ++j) {
        x[i][j] = l + j * Lanes < size ? row[j * Lanes] : T(0);
      }
    }
    UAPML_UNROLL for (int j = 0; j < kDepth; ++j) {
      UAPML_UNROLL for (int o = 0; o < Others; ++o) {
        const T factor = l + j * Lanes < size ? (other(o) + l)[j * Lanes] : T(0);
        UAPML_UNROLL for (int i = 0; i < 8; ++i) sums[o][i] += x[i][j] * factor;
      }
      UAPML_UNROLL for (int i = 0; i < 8; ++i) sums[Others][i] += x[i][j] * x[i][j];
    }
  }
  T totals[Others + 1];
  UAPML_UNROLL for (int o = 0; o <= Others; ++o) totals[o] =
      scatter_sums<3>(block, sums[o], Lanes / 2);
  const int row = first + lane / (Lanes / 8) * kGroups + group;
  if (lane % (Lanes / 8) == 0 && row < count) done(row, totals);
}

template <class T, class Block>
UAPML_KERNEL void squared_norms(Team<T, Block>& team, int rows, int size, Matrix<const T> m,
                                T* out) {
  const Block block = team.block();
  for (int first = warp_of(block) * 8; first < rows; first += block.size() / kWarp * 8) {
    stream_rows<kWarp, 0>(
        block, first, rows, size, m, [&](int) { return m.data; },
        [&](int row, const T* sums) { out[row] = sums[0]; });
  }
  block.sync();
}

template <class T>
class CandidateDots {
 public:
  static constexpr bool kCanRunAcrossTasks = false;

  // A few tasks are bound by memory, and stream. Many are bound by arithmetic, and take tiles if
  // there are candidates enough to fill them.
  UAPML_INLINE CandidateDots(const CosineSearch<T>& p, Arena& arena)
      : block(p.per_task ? 1 : least(kRows * kTileWarps, ceil_div(p.tasks, p.task_blocks))),
        chunk(block > 8 ? kPanelWidth : 512),
        size_(p.size),
        tiled_(block > 8 && p.candidates >= Index(p.slabs) * (kPanelWidth / 2)),
        panel_(lay_out_panel<T>(arena, tiled_ ? kSlice : 0, kTransposedStride)),
        stages_(arena, tiled_) {}

  template <class Block>
  UAPML_KERNEL void multiply(Team<T, Block>& team, int tasks, int count, Matrix<T> dots,
                             Matrix<const T> outputs, Matrix<const T> vectors, T* squares) const {
    const Block threads = team.block();
    if (tiled_) {
      in_tiles(threads, tasks, count, dots, outputs, vectors, squares);
    } else if (size_ <= 32) {
      streaming<8>(threads, tasks, count, dots, outputs, vectors, squares);
    } else if (size_ <= 64) {
      streaming<16>(threads, tasks, count, dots, outputs, vectors, squares);
    } else {
      streaming<32>(threads, tasks, count, dots, outputs, vectors, squares);
    }
    threads.sync();
  }

  const int block, chunk;

 private:
  static constexpr int kRows = 8;  // of a tile

  template <int Lanes, class Block>
  UAPML_KERNEL void streaming(Block threads, int tasks, int count, Matrix<T> dots,
                              Matrix<const T> outputs, Matrix<const T> vectors, T* squares) const {
    constexpr int kPass = 8 * kWarp / Lanes;
    const int step = threads.size() / kWarp * kPass;
    for (int first = warp_of(threads) * kPass; first < count; first += step) {
      for (int task = 0; task < tasks; task += 4) {
        stream_rows<Lanes, 4>(
            threads, first, count, size_, vectors,
            [&](int o) { return outputs.data + least(task + o, tasks - 1) * size_; },
            [&](int row, const T* sums) {
              UAPML_UNROLL for (int o = 0; o < 4; ++o) {
                if (task + o < tasks) dots[task + o][row] = sums[o];
              }
              squares[row] = sums[4];
            });
      }
    }
  }

  template <class Block>
  UAPML_KERNEL void in_tiles(Block threads, int tasks, int count, Matrix<T> dots,
                             Matrix<const T> outputs, Matrix<const T> vectors, T* squares) const {
    const int warp = warp_of(threads), warps = stages_.warps(threads);
    for (int round = 0; round < tasks; round += warps * kRows) {
      const int task = warp < warps ? round + warp * kRows : tasks;
      UAPML_UNROLL_BY(1)
      for (int j = threads.rank(); j < count; j += threads.size()) squares[j] = 0;
      Four<T> sums[kRows] = {};
      for (int first = 0; first < size_; first += kSlice) {
        const int depth = least(kSlice, size_ - first);
        fill_panel<T>(threads, count, depth, panel_, {vectors.data + first, vectors.stride});
        threads.sync();
        if (task < tasks) {
          const auto row = [&](int i) { return outputs[least(task + i, tasks - 1)] + first; };
          stages_.multiply(threads, depth, sums, row, panel_);
        }
        UAPML_UNROLL_BY(1) for (int j = threads.rank(); j < count; j += threads.size()) {
          T square = 0;
          UAPML_UNROLL_BY(8) for (int l = 0; l < depth; ++l) square += panel_[l][j] * panel_[l][j];
          squares[j] += square;
        }
        threads.sync();
      }
      UAPML_UNROLL for (int i = 0; i < kRows; ++i) {
        if (task + i < tasks) Four<T>::of(dots[task + i], lane_of(threads)) = sums[i];
      }
    }
  }

  const int size_;
  const bool tiled_;
  const Matrix<T> panel_;
  const Stages<T, kRows> stages_;
};

}  // namespace uapml::UAPML_TARGET
