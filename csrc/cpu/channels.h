// Sweeps over the channels of many pixels, on one thread. algorithms/batch_norm.h describes them.
#pragma once

#include <new>

#include "core/conv_block.h"
#include "cpu/team.h"

namespace uapml::UAPML_TARGET {

constexpr int kSweepThreads = 1, kSlab = 512;

template <class T>
struct Plain {
  using Stored = T;
};

template <class T, class F>
UAPML_INLINE void with_format(Team<T>&, Storage, F f) {
  f(Plain<T>{});
}

template <class At, class T>
UAPML_INLINE auto read(At at, const T* row) {
  return at.load(row);
}

template <class At, class T>
UAPML_INLINE void write(At at, T* row, Vector<T> value) {
  at.store(row, value);
}

template <class Condition, class V>
UAPML_INLINE V where(Condition condition, V a, V b) {
  return condition ? a : b;
}

// NaN wins, as in torch's pooling.
template <class V>
UAPML_INLINE V maximum(V a, V b) {
  return a != a ? a : a > b ? a : b;
}

template <class T>
class Channels {
 public:
  UAPML_INLINE Channels(int most_sums, int most_constants, int columns, Arena& arena)
      : held_(arena.vector<Vector<T>>(Index(most_sums + 1 + most_constants) *
                                      ceil_div(columns, kLanes<T>))) {}

  // Rows are taken in order, as they lie in memory, so constants and sums wait in the cache.
  template <int Sums, int = 0, class Format, class Place, class Constants, class F, class... Done>
  __attribute__((flatten, noinline)) void sweep(Team<T>& team, Format, Columns columns, int m,
                                                Place place, Constants constants, F f,
                                                Done... done) const {
    struct Held {
      Vector<T> sums[Sums + 1];
      std::invoke_result_t<Constants, Lanes<T>> constants;
    };
    const auto along_row = [columns, first = reinterpret_cast<Held*>(held_)](auto g) {
      Held* held = first;
      for_lanes<T>(columns.begin, columns.end, [&](auto at) { g(at, *held++); });
    };
    team.once([&] {
      along_row([&](auto at, Held& held) { new (&held) Held{{}, constants(at)}; });
      for (int i = 0; i < m; ++i) {
        const auto row = place(i);
        along_row([&](auto at, Held& held) { f(row, at, held.constants, held.sums); });
      }
      along_row([&](auto at, Held& held) { (done(at, held.sums), ...); });
    });
  }

 private:
  Vector<T>* const held_;
};

}  // namespace uapml::UAPML_TARGET
