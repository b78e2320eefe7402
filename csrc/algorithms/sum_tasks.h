// Adds up gradients over tasks. An item is a slab of one result, for one piece of the rows.
#pragma once

#include "algorithms/algorithm.h"

namespace uapml::UAPML_TARGET {

template <class T>
class Algorithm<SumTasks<T>> {
 public:
  static constexpr int kThreads = 512;  // with more, the registers spill

  static Work work(const SumTasks<T>& p) {
    int items = outer_slabs(p);
    double cost = double(p.outer_rows) * p.outer_columns * (p.outers[0].count + p.outers[1].count);
    for (int i = 0; i < p.sum_count; ++i) {
      items += slabs(p.sums[i]);
      cost += 8.0 * p.tasks * p.sums[i].size;
    }
    items *= p.pieces;
    return {items, 1, cost / most(items, 1), 2};
  }

  UAPML_INLINE Algorithm(const SumTasks<T>& problem, int, Arena&) : p(problem) {}

  template <class Team>
  UAPML_KERNEL void run(Team& team, int item, int) const {
    const int piece = item % p.pieces;
    int slab = item / p.pieces;
    if (slab < outer_slabs(p)) return add_outers(team, piece, slab * kRows);
    slab -= outer_slabs(p);
    int which = 0;
    for (; slab >= slabs(p.sums[which]); ++which) slab -= slabs(p.sums[which]);
    const auto& sum = p.sums[which];
    const Index first = Index(slab) * kColumns;
    const int columns = int(least<Index>(kColumns, sum.size - first));
    T* out = sum.out + piece * sum.size + first;
    const Matrix<const T> rows = sum.rows.from(piece).every(p.pieces);
    fill(team, 1, columns, Matrix<T>{out, 0}, T(0));
    team.add_rows(in_piece(p.tasks, piece), columns, out,
                  [=](int task, auto at) { return at.load(rows[task] + first); });
  }

 private:
  static constexpr int kRows = 16, kColumns = 256;

  UAPML_INLINE static int outer_slabs(const SumTasks<T>& p) {
    return p.outer_sum ? ceil_div(p.outer_rows, kRows) : 0;
  }
  UAPML_INLINE static int slabs(const typename SumTasks<T>::Sum& sum) {
    return int(ceil_div<Index>(sum.size, kColumns));
  }
  // The pieces take the rows in turn.
  UAPML_INLINE int in_piece(int rows, int piece) const { return ceil_div(rows - piece, p.pieces); }

  template <class Team>
  UAPML_KERNEL void add_outers(Team& team, int piece, int first) const {
    const Matrix<T> out = p.outer_sum.from(Index(piece) * p.outer_rows + first);
    Operand<T> start;
    for (const auto& outer : p.outers) {
      const Operand<T> left = outer.left.from(piece).every(p.pieces);
      team.product(least(kRows, p.outer_rows - first), p.outer_columns,
                   in_piece(outer.count, piece), out, left.transposed().from(first, 0),
                   outer.right.from(piece).every(p.pieces), start);
      start = out;
    }
  }

  const SumTasks<T>& p;
};

}  // namespace uapml::UAPML_TARGET
