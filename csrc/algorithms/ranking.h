// The cosine and top-k core of both searches.
#pragma once

#include <cmath>

#include "algorithms/algorithm.h"

namespace uapml::UAPML_TARGET {

// Where NaN ranks: below every cosine.
constexpr int kNanRank = -2;

// Zero for a zero vector, which so scores zero. NaN if the square has overflowed.
template <class V>
UAPML_KERNEL V inverse_norm(V square) {
  return square == 0 ? V{} : 1 / square_root(square) + (square - square);
}

template <class V>
UAPML_KERNEL V cosine(V dot, V inverse, V other_inverse) {
  const V value = dot * inverse * other_inverse, one = V{} + 1;
  return value == value ? (value > one ? one : value < -one ? -one : value) : one * kNanRank;
}

// The best candidates so far, with the worst of them at the root. One member works on it.
template <class T>
struct Heap {
  T* scores;
  Index* indices;
  int size;

  UAPML_KERNEL T threshold() const { return scores[0]; }

  UAPML_KERNEL void clear() const {
    for (int i = 0; i < size; ++i) scores[i] = -T(INFINITY), indices[i] = -1;
  }

  UAPML_KERNEL void offer(T score, Index index) const {
    if (beats(score, index, 0)) replace_root(score, index, size);
  }

  // Best first. It is no heap afterwards.
  UAPML_KERNEL void sort() const {
    for (int last = size - 1; last > 0; --last) {
      const T score = scores[last];
      const Index index = indices[last];
      scores[last] = scores[0], indices[last] = indices[0];
      replace_root(score, index, last);
    }
  }

 private:
  UAPML_KERNEL bool beats(T score, Index index, int place) const {
    return score > scores[place] || (score == scores[place] && index < indices[place]);
  }

  UAPML_KERNEL void replace_root(T score, Index index, int length) const {
    int place = 0;
    for (int child = 1; child < length; child = 2 * place + 1) {
      child += child + 1 < length && beats(scores[child], indices[child], child + 1);
      if (!beats(score, index, child)) break;
      scores[place] = scores[child], indices[place] = indices[child];
      place = child;
    }
    scores[place] = score, indices[place] = index;
  }
};

// One item of a Ranking. Candidates arrive in order, so one that only ties never enters a heap.
template <class T>
class Slab {
 public:
  static Work work(const Ranking<T>& r, double pair_cost) {
    const int items = r.tasks ? r.slabs * r.task_blocks : 0;
    return {items, 1, pair_cost * r.tasks * r.candidates / most(items, 1), kUnshared};
  }

  template <class Team>
  UAPML_KERNEL Slab(Team& team, const Ranking<T>& r, int item)
      : begin(r.candidates * (item / r.task_blocks) / r.slabs),
        end(r.candidates * (item / r.task_blocks + 1) / r.slabs),
        first_task(int(Index(r.tasks) * (item % r.task_blocks) / r.task_blocks)),
        end_task(int(Index(r.tasks) * (item % r.task_blocks + 1) / r.task_blocks)),
        r_(r),
        offset_(Index(item / r.task_blocks) * r.kept) {
    team.rows(end_task - first_task, [&](int i) { heap(first_task + i).clear(); });
  }

  UAPML_KERNEL Heap<T> heap(int task) const {
    return {r_.scores[task] + offset_, r_.indices[task] + offset_, r_.kept};
  }

  // Offers the scores of `count` candidates from `first` on, which lie `stride` apart.
  UAPML_KERNEL void offer(int task, Index first, int count, const T* scores, Index stride) const {
    const Heap<T> best = heap(task);
    for (int j = 0; j < count; ++j) {
      if (scores[j * stride] > best.threshold()) best.offer(scores[j * stride], first + j);
    }
  }

  // Ranks `score(i, at)` for `tasks` tasks. Few rows hold a winner, and only those are scanned.
  template <class Team, class F>
  UAPML_KERNEL void rank(Team& team, int task, int tasks, Index first, int count, Matrix<T> scores,
                         F score) const {
    team.row_sums(
        tasks, count,
        [&](int i, auto at) {
          const auto value = score(i, at);
          at.store(scores[i], value);
          return value > heap(task + i).threshold() ? at.all(T(1)) : at.all(T(0));
        },
        [&](int i, T winners) {
          if (winners > 0) offer(task + i, first, count, scores[i], 1);
        });
  }

  const Index begin, end;
  const int first_task, end_task;

 private:
  const Ranking<T>& r_;
  const Index offset_;
};

}  // namespace uapml::UAPML_TARGET
