// Adds up gradients over tasks. An item is a slab of one result, so no sum is split between teams.
#pragma once

#include "algorithms/algorithm.h"

namespace uapml::UAPML_TARGET {

template <class T>
class Algorithm<SumTasks<T>> {
 public:
  static Work work(const SumTasks<T>& p) {
    int items = outer_slabs(p);
    double cost = double(p.outer_rows) * p.outer_columns * (p.outers[0].count + p.outers[1].count);
    for (int i = 0; i < p.sum_count; ++i) {
      items += slabs(p.sums[i]);
      cost += 8.0 * p.tasks * p.sums[i].size;
    }
    return {items, 1, cost / most(items, 1), 2};
  }

  UAPML_INLINE Algorithm(const SumTasks<T>& problem, int, Arena&) : p(problem) {}

  template <class Team>
  UAPML_KERNEL void run(Team& team, int item, int) const {
    if (item < outer_slabs(p)) return add_outers(team, item * kRows);
    item -= outer_slabs(p);
    int which = 0;
    for (; item >= slabs(p.sums[which]); ++which) item -= slabs(p.sums[which]);
    const auto& sum = p.sums[which];
    const Index first = Index(item) * kColumns;
    const int columns = int(least<Index>(kColumns, sum.size - first));
    T* out = sum.out + first;
    fill(team, 1, columns, Matrix<T>{out, 0}, T(0));
    team.sweep(p.tasks, columns, [&](int task, auto at) {
      at.store(out, at.load(out) + at.load(sum.rows[task] + first));
    });
  }

 private:
  static constexpr int kRows = 16, kColumns = 512;

  UAPML_INLINE static int outer_slabs(const SumTasks<T>& p) {
    return p.outer_sum ? ceil_div(p.outer_rows, kRows) : 0;
  }
  UAPML_INLINE static int slabs(const typename SumTasks<T>::Sum& sum) {
    return int(ceil_div<Index>(sum.size, kColumns));
  }

  template <class Team>
  UAPML_KERNEL void add_outers(Team& team, int first) const {
    const Matrix<T> out = p.outer_sum.from(first);
    Operand<T> start;
    for (const auto& outer : p.outers) {
      team.product(least(kRows, p.outer_rows - first), p.outer_columns, outer.count, out,
                   Operand<T>(outer.left).transposed().from(first, 0), outer.right, start);
      start = out;
    }
  }

  const SumTasks<T>& p;
};

}  // namespace uapml::UAPML_TARGET
