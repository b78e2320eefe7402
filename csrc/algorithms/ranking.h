// The cosine and top-k core of both searches.
#pragma once

#include <cmath>

#include "algorithms/algorithm.h"
#include "algorithms/search_primitives.h"

namespace uapml::UAPML_TARGET {

// Where NaN ranks: below every cosine.
constexpr int kNanRank = -2;

// Zero for a zero vector, which so scores zero. NaN if the square has overflowed.
template <class V>
UAPML_KERNEL V inverse_norm(V square) {
  return square == 0 ? V{} : 1 / square_root(square) + (square - square);
}

template <class Team, class T>
UAPML_KERNEL void invert_squares(Team& team, int count, T* squares) {
  team.columns(count, [=](auto at) { at.store(squares, inverse_norm(at.load(squares))); });
}

template <class Team, class T>
UAPML_KERNEL void inverse_norms(Team& team, int rows, int size, Matrix<const T> m, T* out) {
  squared_norms(team, rows, size, m, out);
  invert_squares(team, rows, out);
}

template <class V>
UAPML_KERNEL V cosine(V dot, V inverse, V other_inverse) {
  const V value = dot * inverse * other_inverse, one = V{} + 1;
  return value == value ? (value > one ? one : value < -one ? -one : value) : one * kNanRank;
}

// One item of a Ranking. Candidates arrive in order, so one that only ties never enters a list.
template <class T>
class Slab {
 public:
  static Work work(const Ranking<T>& r, double pair_cost) {
    const int items = r.tasks ? r.slabs * r.task_blocks : 0;
    return {items, 1, pair_cost * r.tasks * r.candidates / most(items, 1), kUnshared};
  }

  template <class Team>
  UAPML_KERNEL Slab(Team& team, const Ranking<T>& r, int item)
      : begin(start(r, item / r.task_blocks)),
        end(start(r, item / r.task_blocks + 1)),
        first_task(int(Index(r.tasks) * (item % r.task_blocks) / r.task_blocks)),
        end_task(int(Index(r.tasks) * (item % r.task_blocks + 1) / r.task_blocks)),
        r_(r),
        offset_(Index(item / r.task_blocks) * r.kept) {
    clear_lists(team, end_task - first_task, [&](int i) { return list(first_task + i); });
  }

  UAPML_KERNEL Shortlist<T> list(int task) const {
    return {r_.scores[task] + offset_, r_.indices[task] + offset_, r_.kept};
  }

  template <class Team, class F>
  UAPML_KERNEL void rank(Team& team, int task, int tasks, Index first, int count, Matrix<T> scores,
                         F score) const {
    offer_rows(team, tasks, first, count, scores, [&](int i) { return list(task + i); }, score);
  }

  template <class Team>
  UAPML_KERNEL void finish(Team& team) const {
    sort_lists(team, end_task - first_task, [&](int i) { return list(first_task + i); });
  }

  const Index begin, end;
  const int first_task, end_task;

 private:
  UAPML_KERNEL static Index start(const Ranking<T>& r, int slab) {
    const Index units = ceil_div<Index>(r.candidates, r.unit);
    return least(units * slab / r.slabs * r.unit, r.candidates);
  }

  const Ranking<T>& r_;
  const Index offset_;
};

}  // namespace uapml::UAPML_TARGET
