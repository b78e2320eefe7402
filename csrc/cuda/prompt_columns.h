// task_search's products on a GPU. See algorithms/search_primitives.h.
//
// A warp's tile holds every class of a few examples, so logits never leave the registers.
#pragma once

#include "cuda/softmax.h"
#include "cuda/warp_tiles.h"
// These come first.
#include "algorithms/heads.h"

namespace uapml::UAPML_TARGET {

template <class T>
class PromptColumns {
 public:
  static constexpr int kChunk = kPanelWidth, kTasks = kTileWarps;

  UAPML_INLINE PromptColumns(const TaskSearch<T>&, Arena& arena) : stages_(arena, true) {}

  UAPML_INLINE static Matrix<T> matrix(Arena& arena, int rows) {
    return lay_out_panel<T>(arena, rows, kPanelWidth);
  }
  UAPML_INLINE static Matrix<T> transposed(Arena& arena, int rows) {
    return lay_out_panel<T>(arena, rows, kTransposedStride);
  }

  template <class Block>
  UAPML_KERNEL void transpose(Team<T, Block>& team, int count, int size, Matrix<T> to,
                              Matrix<const T> from) const {
    fill_panel(team.block(), count, size, to, from);
    team.block().sync();
  }

  template <class Block>
  UAPML_KERNEL void product(Team<T, Block>& team, int m, int, int k, Matrix<T> out,
                            Matrix<const T> a, Matrix<const T> b) const {
    constexpr int kRows = kNarrow ? 8 : 16;
    const Block block = team.block();
    const int lane = lane_of(block), warp = warp_of(block), warps = stages_.warps(block);
    for (int first = warp * kRows; warp < warps && first < m; first += warps * kRows) {
      Four<T> sums[kRows] = {};
      stages_.multiply(block, k, sums, [&](int i) { return a[least(first + i, m - 1)]; }, b);
      UAPML_UNROLL for (int i = 0; i < kRows; ++i) {
        if (first + i / 4 * 4 >= m) break;
        Four<T>::of(out[first + i], lane) = first + i < m ? sums[i] : Four<T>{};
      }
    }
    block.sync();
  }

  template <bool Shifted, class Block, class HeadsOf>
  UAPML_KERNEL void compare(Team<T, Block>& team, int tasks, HeadsOf heads_of, int count,
                            Matrix<const T> x, Matrix<T> dots, Matrix<T> squares) const {
    const int others = heads_of(0).others;
    const auto in_tiles_of = [&](auto shape) {
      sum_tiles<Shifted, decltype(shape)>(team.block(), tasks, heads_of, count, x, dots, squares);
    };
    if constexpr (kNarrow) {
      in_tiles_of(Shape<1, 4>{});
    } else {
      if (others > 0 && others <= 4) return in_tiles_of(Shape<5, 4>{});
      if constexpr (kEveryShape<Block>) {
        if (others > 4 && others <= 6) return in_tiles_of(Shape<3, 6>{});
        if (others > 6 && others <= 9) return in_tiles_of(Shape<2, 9>{});
      }
      in_tiles_of(Shape<1, 19>{});
    }
  }

 private:
  static constexpr bool kNarrow = sizeof(T) > 4;  // a double takes two registers

  // Shapes are slow to compile, so the kernel for sizes past shared memory has only two.
#ifdef __CUDACC__
  template <class Block>
  static constexpr bool kEveryShape = !Block::kSpans;
#else
  template <class Block>
  static constexpr bool kEveryShape = true;
#endif

  // Only a tile of one example has the registers to take its classes in several parts.
  template <int Examples, int Classes>
  struct Shape {
    static constexpr int kExamples = Examples, kClasses = Classes;
  };

  // The warps take tiles in rounds, and a task's are added in order, whichever warps took them.
  template <bool Shifted, class Shape, class Block, class HeadsOf>
  UAPML_KERNEL void sum_tiles(Block block, int tasks, HeadsOf heads_of, int count,
                              Matrix<const T> x, Matrix<T> dots, Matrix<T> squares) const {
    const int warp = warp_of(block), warps = stages_.warps(block);
    const int each = ceil_div(heads_of(0).examples, Shape::kExamples), tiles = tasks * each;
    for (int round = 0; round < tiles; round += warps) {
      const int busy = least(warps, tiles - round), tile = round + warp;
      if (warp < busy) {
        compare_tile<Shifted, Shape>(block, heads_of(tile / each), tile % each * Shape::kExamples,
                                     x);
      }
      block.sync();
      UAPML_UNROLL_BY(1) for (int j = block.rank(); j < count; j += block.size()) {
        int task = round / each, left = each - round % each;
        UAPML_UNROLL_BY(1) for (int i = 0; i < busy; ++i) {
          dots[task][j] += stages_.of(i)[j];
          squares[task][j] += stages_.of(i)[kPanelWidth + j];
          if (--left == 0) ++task, left = each;
        }
      }
      block.sync();
    }
  }

  // Leaves the tile's two sums in the warp's stage.
  template <bool Shifted, class Shape, class Block>
  UAPML_KERNEL void compare_tile(Block block, const Heads<T>& heads, int first,
                                 Matrix<const T> x) const {
    constexpr int kExamples = Shape::kExamples, kClasses = Shape::kClasses;
    const int lane = lane_of(block), others = heads.others;
    // Past the edge a tile repeats the last example, and the last class with a logit of -inf.
    const auto example = [&](int e) { return least(first + e, heads.examples - 1); };
    Agreement<T> agreements[kExamples][4];
    UAPML_UNROLL for (int e = 0; e < kExamples; ++e) {
      const Agreement<T> start(heads.own_of(example(e))[others]);
      UAPML_UNROLL for (int j = 0; j < 4; ++j) agreements[e][j] = start;
    }
    for (int part = 0; kExamples > 1 ? part == 0 : part < others; part += kClasses) {
      const auto label = [&](int c) { return least(part + c, others - 1); };
      const auto row = [&](int i) { return example(i / kClasses) * others + label(i % kClasses); };
      Four<T> logits[kExamples * kClasses];
      UAPML_UNROLL for (int i = 0; i < kExamples * kClasses; ++i) {
        const T* const offsets = heads.offsets + (example(i / kClasses) * others + part);
        const T offset = part + i % kClasses < others ? offsets[i % kClasses] : -T(INFINITY);
        logits[i] = {{offset, offset, offset, offset}};
      }
      if constexpr (Shifted) {
        stages_.template stream<kClasses + kExamples>(
            block, heads.depth,
            [&](int i) {
              return i < kClasses ? heads.factors[label(i)] : heads.shifts[example(i - kClasses)];
            },
            x,
            [&](const Four<T>* rows, const Terms<T>& terms) {
              UAPML_UNROLL for (int e = 0; e < kExamples; ++e) {
                const Terms<T> merged = rectify(terms, rows[kClasses + e]);
                UAPML_UNROLL for (int c = 0; c < kClasses; ++c) {
                  merged.add_to(logits[e * kClasses + c], rows[c]);
                }
              }
            });
      } else {
        stages_.multiply(
            block, heads.depth, logits,
            [&](int i) { return advance(heads.factors.data, row(i), heads.factors.stride); }, x);
      }
      UAPML_UNROLL for (int e = 0; e < kExamples; ++e) {
        const T* const from = heads.own_of(example(e)) + part;
        T own[kClasses];
        UAPML_UNROLL for (int c = 0; c < kClasses; ++c) own[c] = part + c < others ? from[c] : T(0);
        UAPML_UNROLL for (int j = 0; j < 4; ++j) {
          agreements[e][j].add(
              kClasses, [&](int c) { return logits[e * kClasses + c].at[j]; },
              [&](int c) { return own[c]; });
        }
      }
    }
    Four<T> dot{}, square{};
    UAPML_UNROLL for (int e = 0; e < kExamples; ++e) {
      const bool counts = heads.real(example(e)) && first + e < heads.examples;
      UAPML_UNROLL for (int j = 0; j < 4; ++j) {
        if (counts) agreements[e][j].add_to(dot.at[j], square.at[j]);
      }
    }
    T* const stage = stages_.of(warp_of(block));
    Four<T>::of(stage, lane) = dot;
    Four<T>::of(stage + kPanelWidth, lane) = square;
  }

  UAPML_KERNEL static Terms<T> rectify(Terms<T> terms, Four<T> shifts) {
    UAPML_UNROLL for (int l = 0; l < 4; ++l) {
      UAPML_UNROLL for (int j = 0; j < 4; ++j) {
        terms.row[l].at[j] = relu(terms.row[l].at[j] + shifts.at[l]);
      }
    }
    return terms;
  }

  const Stages<T, kNarrow ? 8 : 20> stages_;
};

}  // namespace uapml::UAPML_TARGET
