// Keeping the best candidates, on the CPU. See algorithms/search_primitives.h.
#pragma once

#include <cmath>

#include "cpu/team.h"

namespace uapml::UAPML_TARGET {

// A heap, with the worst of its candidates at the root. One member works on it.
template <class T>
struct Shortlist {
  T* scores;
  Index* indices;
  int size;

  T threshold() const { return scores[0]; }

  // Takes the winners among `count` candidates from `first` on, whose scores lie `stride` apart.
  void offer(Index first, int count, const T* offered, Index stride) const {
    for (int j = 0; j < count; ++j) {
      if (offered[j * stride] > threshold()) replace_root(offered[j * stride], first + j, size);
    }
  }

  // Best first. It is no heap afterwards.
  void sort() const {
    for (int last = size - 1; last > 0; --last) {
      const T score = scores[last];
      const Index index = indices[last];
      scores[last] = scores[0], indices[last] = indices[0];
      replace_root(score, index, last);
    }
  }

 private:
  bool beats(T score, Index index, int place) const {
    return score > scores[place] || (score == scores[place] && index < indices[place]);
  }

  void replace_root(T score, Index index, int length) const {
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

template <class T, class List>
void clear_lists(Team<T>& team, int rows, List list) {
  team.rows(rows, [&](int i) {
    const Shortlist<T> best = list(i);
    for (int j = 0; j < best.size; ++j) best.scores[j] = -T(INFINITY), best.indices[j] = -1;
  });
}

// Few rows hold a winner, and only those are scanned.
template <class T, class List, class Score>
void offer_rows(Team<T>& team, int rows, Index first, int count, Matrix<T> scores, List list,
                Score score) {
  team.row_sums(
      rows, count,
      [&](int i, auto at) {
        const auto value = score(i, at);
        at.store(scores[i], value);
        return value > list(i).threshold() ? at.all(T(1)) : at.all(T(0));
      },
      [&](int i, T winners) {
        if (winners > 0) list(i).offer(first, count, scores[i], 1);
      });
}

template <class T, class List>
void sort_lists(Team<T>& team, int rows, List list) {
  team.rows(rows, [&](int i) { list(i).sort(); });
}

template <class T, class F>
void with_largest(Team<T>& team, int count, const T* values, F f) {
  team.once([&] {
    int best = 0;
    for (int j = 1; j < count; ++j) best = values[j] > values[best] ? j : best;
    f(best);
  });
}

}  // namespace uapml::UAPML_TARGET
