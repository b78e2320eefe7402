// A first block with its winners held fixed, which makes it linear in the folded filter.
#pragma once

#include "algorithms/conv_norm_pool.h"

namespace uapml::UAPML_TARGET {

template <class T>
class Algorithm<PatchSelect<T>> {
 public:
  static Work work(const PatchSelect<T>& p) { return over_patches(p); }

  Algorithm(const PatchSelect<T>& problem, int, Arena& arena) : p(problem), patches_(p, arena) {}

  void run(Team<T>& team, int item, int) const {
    const auto y = stored(Plain<T>{}, p.y, p.norm.channels);
    const Matrix<std::uint8_t> winners = p.winners;
    patches_.convolve(team, Plain<T>{}, item,
                      [=](Index cell, auto at, auto x0, auto x1, auto x2, auto x3) {
                        const auto place = at.load_bytes(winners[cell]);
                        const auto upper = place == 0 ? x0 : x1, lower = place == 2 ? x2 : x3;
                        at.store(y[cell], place < 2 ? upper : place < 4 ? lower : at.all(T(0)));
                      });
  }

 private:
  const PatchSelect<T>& p;
  const Patches<T> patches_;
};

}  // namespace uapml::UAPML_TARGET
