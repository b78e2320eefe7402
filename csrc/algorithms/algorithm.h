// How an algorithm is written once for every back end.
//
// A problem is made of independent items, usually tasks. A back end hands each group of items to a
// team: thread blocks on CUDA, one or more threads with SIMD lanes on the CPU. Every member of the
// team runs the algorithm's code, and the team shares out these operations:
//
//   once(f)                      f() on one member
//   rows(m, f)                   f(row) over m rows, each on one member
//   columns(n, f)                f(at) over n columns
//   each(m, n, f)                f(row, at) over a matrix, in any order
//   sweep(m, n, f)               the same, but one member takes a column's rows in order, so f may
//                                accumulate into a vector
//   assign(m, n, out, f)         row of out = f(row, at), where f only reads
//   add_rows(m, n, sums, f)      sums += f(row, at) for each row, in a fixed order
//   row_sums(m, n, f, done)      done(row, the sum of f(row, at) over the row)
//   product(m, n, k, out, a, b, start)   out = start + a b, where b is a Matrix or Rectified
//   dots(m, n, k, out, a, b, start)      out = start + a b'
//   transpose(m, n, to, from)    for `from` of m rows and n columns
//
// Each ends in a barrier. `at` stands for some adjacent columns: `at.load(row)` and
// `at.store(row, value)` move them (`load_bytes` and `store_bytes` as small whole numbers),
// `at.all(x)` repeats a number and `at.index()` counts them.
// Values have arithmetic, comparisons, `?:`, `relu`, `exponential`, `logarithm` and `square_root`.
//
// A back end includes its team before this, and names its namespace in UAPML_TARGET.
#pragma once

#include "core/backend.h"

namespace uapml::UAPML_TARGET {

// What a back end needs to know to share a problem out.
struct Work {
  int items;
  int group;            // this many items gain from being taken together
  double item_cost;     // roughly, in multiply-adds
  int barriers;         // roughly, for one item
  int width = 1 << 30;  // members beyond this many would stand idle
  int phases = 0;       // operations for one item, roughly; if given, a CUDA team may be any size
};

// As Work::barriers, this keeps a CPU team to one thread.
constexpr int kUnshared = 1 << 30;

// A specialisation has `static Work work(problem)`, a constructor `(problem, group, arena)` that
// lays out the scratch memory of a team, and `run(team, first, count)`.
template <class Problem>
class Algorithm;

// `data` is absent where the caller has no value, which stands for zeros.
template <class At, class T>
UAPML_KERNEL auto load_or_zero(At at, Matrix<const T> m, Index row, Index offset = 0) {
  return m ? at.load(m[row] + offset) : at.all(T(0));
}

template <class Team, class T>
UAPML_KERNEL void fill(Team& team, int rows, int columns, Matrix<T> m, T value) {
  team.each(rows, columns, [&](int i, auto at) { at.store(m[i], at.all(value)); });
}

template <class Team, class T, class U>
UAPML_KERNEL void copy(Team& team, int rows, int columns, Matrix<T> to, Matrix<U> from) {
  team.assign(rows, columns, to, [=](int i, auto at) { return at.load(from[i]); });
}

}  // namespace uapml::UAPML_TARGET
