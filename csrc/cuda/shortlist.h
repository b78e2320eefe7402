// Keeping the best candidates, on a GPU. See algorithms/search_primitives.h.
#pragma once

#include "cuda/warps.h"

namespace uapml::UAPML_TARGET {

// The first largest of the values that a lane has seen, or after `share` that its warp has.
template <class T>
struct Largest {
  T value;
  int place;

  // The lane takes every 32nd value.
  template <class F>
  UAPML_KERNEL static Largest among(int lane, int count, F value) {
    Largest best{-T(INFINITY), lane};
    UAPML_UNROLL_BY(4) for (int j = lane; j < count; j += kWarp) {
      const T seen = value(j);
      if (seen > best.value) best = {seen, j};
    }
    return best;
  }

  template <class Block>
  UAPML_KERNEL Largest share(Block block) const {
    Largest best = *this;
    UAPML_UNROLL for (int mask = 1; mask < kWarp; mask *= 2) {
      const Largest other{block.exchange(best.value, mask), block.exchange(best.place, mask)};
      if (other.value > best.value || (other.value == best.value && other.place < best.place)) {
        best = other;
      }
    }
    return best;
  }
};

// Always sorted, best first. One warp works on it.
template <class T>
struct Shortlist {
  T* scores;
  Index* indices;
  int size;

  UAPML_KERNEL T threshold() const { return scores[size - 1]; }

  // Moves the lower scores down, 32 at a time from the end, and returns the new threshold.
  template <class Block>
  UAPML_KERNEL T insert(Block block, T score, Index index) const {
    const T next = size > 1 ? least(scores[size - 2], score) : score;
    UAPML_UNROLL_BY(1) for (int end = size; end > 0; end -= kWarp) {
      const int i = end - 1 - lane_of(block);
      const bool displaced = i >= 0 && scores[i] < score;
      const T above = i > 0 ? scores[i - 1] : T(INFINITY);
      const Index above_index = i > 0 ? indices[i - 1] : 0;
      const bool last = end <= kWarp || !(scores[end - kWarp - 1] < score);
      block.sync_warp();
      if (displaced) {
        scores[i] = above < score ? above : score;
        indices[i] = above < score ? above_index : index;
      }
      if (last) break;
    }
    block.sync_warp();
    return next;
  }
};

template <class T, class Block, class List>
UAPML_KERNEL void clear_lists(Team<T, Block>& team, int rows, List list) {
  team.each(rows, list(0).size, [&](int i, Lane<T> at) {
    list(i).scores[at.column] = -T(INFINITY);
    list(i).indices[at.column] = -1;
  });
}

// A warp takes a row, and inserts its winners best first, so that none is inserted in vain.
template <class T, class Block, class List, class Score>
UAPML_KERNEL void offer_rows(Team<T, Block>& team, int rows, Index first, int count,
                             Matrix<T> scores, List list, Score score) {
  const Block block = team.block();
  const int lane = lane_of(block);
  for (int i = warp_of(block); i < rows; i += block.size() / kWarp) {
    T* const row = scores[i];
    T threshold = list(i).threshold();
    auto own = Largest<T>::among(lane, count, [&](int j) { return row[j] = score(i, Lane<T>{j}); });
    while (any_lane(block, own.value > threshold)) {
      const Largest<T> best = own.share(block);
      threshold = list(i).insert(block, best.value, first + best.place);
      if (!(best.value > threshold)) break;
      if (best.place == own.place) {
        row[own.place] = -T(INFINITY);
        own = Largest<T>::among(lane, count, [&](int j) { return row[j]; });
      }
    }
  }
  block.sync();
}

template <class T, class Block, class List>
UAPML_KERNEL void sort_lists(Team<T, Block>&, int, List) {}

template <class T, class Block, class F>
UAPML_KERNEL void with_largest(Team<T, Block>& team, int count, const T* values, F f) {
  const Block block = team.block();
  if (block.rank() < kWarp) {
    const auto own = Largest<T>::among(block.rank(), count, [&](int j) { return values[j]; });
    const int place = own.share(block).place;
    block.sync_warp();  // f may change the values
    if (block.rank() == 0) f(place);
  }
  block.sync();
}

}  // namespace uapml::UAPML_TARGET
