// A network's first block: convolution, batch norm, ReLU and max-pooling, a band of rows at a time.
//
// The convolution's output is by far the network's largest tensor, and is never stored. With w a
// filter, its mean is w'm and its variance w'Sw, where m and S are the mean and covariance of the
// image's patches. They also give the part of w's gradient that passes through the statistics.
//
// A back end's patches.h has the three products with an item's patches. There x is a patch of K
// taps less an origin, which has one number for each plane of the image.
//
//   sum_products(team, item, origin, sums)   the lower triangle of the sum of xx', over that of x'
//   convolve(team, format, item, f)          f(cell, at, x0, x1, x2, x3) with the folded filter's
//                                            response at the four pixels of each cell
//   sum_winners(team, format, item, origin, sums)   adds the winners' x y_bar' to sums, and their
//                                                   y_bar' to its last row
#pragma once

#include "algorithms/batch_norm.h"
#ifdef UAPML_ON_CUDA
#include "cuda/patches.h"
#else
#include "cpu/patches.h"
#endif

namespace uapml::UAPML_TARGET {

template <class T>
Work over_patches(const ConvNormPool<T>& p) {
  const double cost = double(p.grid.pixels()) * p.taps * most(p.norm.channels, p.taps);
  return {p.bands.items, 1, cost / most(p.bands.items, 1), kUnshared};
}

// An item's patch mean, over the sums of products of deviations from it.
template <class T>
class Algorithm<PatchMoments<T>> {
 public:
  static constexpr int kThreads = kSweepThreads, kBlocksPerProcessor = 16 / sizeof(T);

  static Work work(const PatchMoments<T>& p) { return over_patches(p); }

  UAPML_INLINE Algorithm(const PatchMoments<T>& problem, int, Arena& arena)
      : p(problem),
        K(p.taps),
        patches_(p, arena),
        sums_(arena.matrix<T>(K + 1, K)),
        origin_(arena.vector<T>(K)) {}

  template <class Team>
  UAPML_KERNEL void run(Team& team, int item, int) const {
    const Band start = p.bands[p.bands.begin(item)], end = p.bands[p.bands.end(item)];
    const T count =
        T(p.grid.pixel(end.image, end.first_row) - p.grid.pixel(start.image, start.first_row));
    // Sums are taken about the item's first pixel, so a large mean does not cancel the variance.
    team.rows(K, [&](int k) {
      if (k == 0) p.counts[item] = count;
      const int plane = p.by_plane(k).remainder;
      origin_[k] = p.images[p.grid.pixel(start.image * p.planes + plane, start.first_row)];
    });
    patches_.sum_products(team, item, origin_, sums_);
    const Matrix<T> out = p.partial.from(Index(item) * (K + 1));
    const T *const sum = sums_[K], share = 1 / count;
    team.rows(K * K, [&](int i) {
      const int k = i / K, l = i % K;
      if (k == 0) out[0][l] = origin_[l] + sum[l] * share;
      out[1 + k][l] = sums_[most(k, l)][least(k, l)] - sum[k] * sum[l] * share;
    });
  }

 private:
  const PatchMoments<T>& p;
  const int K;
  const Patches<T> patches_;
  const Matrix<T> sums_;
  T* const origin_;
};

template <class T>
class Algorithm<PatchPool<T>> {
 public:
  static constexpr int kThreads = kSweepThreads, kBlocksPerProcessor = 2;

  static Work work(const PatchPool<T>& p) { return over_patches(p); }

  UAPML_INLINE Algorithm(const PatchPool<T>& problem, int, Arena& arena)
      : p(problem), patches_(p, arena) {}

  template <class Team>
  UAPML_KERNEL void run(Team& team, int item, int) const {
    with_format(team, p.storage, [&](auto format) {
      const auto y = stored(format, p.y, p.norm.channels);
      const Matrix<std::uint8_t> winners = p.winners;
      patches_.convolve(
          team, format, item, [=](Index cell, auto at, auto x0, auto x1, auto x2, auto x3) {
            const auto upper = maximum(x0, x1), lower = maximum(x2, x3),
                       value = maximum(upper, lower);
            write(at, y[cell], relu(value));
            if (!winners) return;
            const auto place = where(lower > upper, where(x3 > x2, at.all(T(3)), at.all(T(2))),
                                     where(x1 > x0, at.all(T(1)), at.all(T(0))));
            at.store_bytes(winners[cell], where(value <= T(0), at.all(T(4)), place));
          });
    });
  }

 private:
  const PatchPool<T>& p;
  const Patches<T> patches_;
};

// An item's sums of gradient times centred patch, over those of the gradient.
template <class T>
class Algorithm<PatchGradients<T>> {
 public:
  static constexpr int kThreads = kSweepThreads, kBlocksPerProcessor = 2;

  static Work work(const PatchGradients<T>& p) { return over_patches(p); }

  UAPML_INLINE Algorithm(const PatchGradients<T>& problem, int, Arena& arena)
      : p(problem), patches_(p, arena), sums_(arena.matrix<T>(p.taps + 1, p.norm.channels)) {}

  template <class Team>
  UAPML_KERNEL void run(Team& team, int item, int) const {
    const int C = p.norm.channels, K = p.taps;
    const T* const origin = p.patch_mean + 4 * p.planes;  // the middle tap's
    fill(team, K + 1, C, sums_, T(0));
    with_format(team, p.storage,
                [&](auto format) { patches_.sum_winners(team, format, item, origin, sums_); });
    team.assign(K + 1, C, Matrix<T>{p.partial[item], C}, [&](int k, auto at) {
      if (k == K) return at.load(sums_[K]);
      const T offset = p.patch_mean[k] - origin[p.by_plane(k).remainder];
      return at.load(sums_[k]) - offset * at.load(sums_[K]);
    });
  }

 private:
  const PatchGradients<T>& p;
  const Patches<T> patches_;
  const Matrix<T> sums_;
};

// The small stages between those.
template <class T>
class Algorithm<ConvNormPool<T>> {
  using Stage = typename ConvNormPool<T>::Stage;

 public:
  static constexpr int kThreads = kSweepThreads, kBlocksPerProcessor = 2;

  static Work work(const ConvNormPool<T>& p) {
    const int K = p.taps, C = p.norm.channels, items = p.bands.items;
    if (p.stage == Stage::merge) return {K * slabs(K), 1, 8.0 * items * K, kUnshared};
    if (p.stage == Stage::total) return {slabs((K + 1) * C), 1, 8.0 * items * kSlab, kUnshared};
    return {1, 1, double(K) * K * C, kUnshared};
  }

  UAPML_INLINE Algorithm(const ConvNormPool<T>& problem, int, Arena& arena)
      : p(problem),
        C(p.norm.channels),
        K(p.taps),
        channels_(3, 1, most(most(C, K), kSlab), arena),
        sums_(arena.matrix<T>(K + 1, C)) {}

  template <class Team>
  UAPML_KERNEL void run(Team& team, int item, int) const {
    switch (p.stage) {
      case Stage::merge:
        return merge(team, item / slabs(K), slab(item % slabs(K), K));
      case Stage::statistics:
        return statistics(team);
      case Stage::total:
        return total(team, item);
      case Stage::finish:
        return finish(team);
    }
  }

 private:
  // Part of row k of the covariance. The items' means are taken about the first of them.
  template <class Team>
  UAPML_KERNEL void merge(Team& team, int k, Columns columns) const {
    const Matrix<const T> means = p.partial.every(K + 1), rows = p.partial.from(1 + k).every(K + 1);
    const T *const counts = p.counts, pixels = T(p.grid.pixels());
    column_sums<3>(
        channels_, team, columns, p.bands.items,
        [=](int i, auto at, auto sums) {
          const auto offset = read(at, means[i]) - read(at, means[0]);
          const T weight = counts[i] * (means[i][k] - means[0][k]);
          sums[0] = sums[0] + counts[i] * offset;
          sums[1] = sums[1] + weight;
          sums[2] = sums[2] + (read(at, rows[i]) + weight * offset);
        },
        [&](auto at, auto sums) {
          const auto offset = sums[0] / pixels;
          if (k == 0) at.store(p.patch_mean, read(at, means[0]) + offset);
          at.store(p.covariance[k], (sums[2] - sums[1] * offset) / pixels);
        });
  }

  template <class Team>
  UAPML_KERNEL void statistics(Team& team) const {
    const bool running = p.norm.running_mean;
    team.transpose(C, K, p.transposed, p.filter);
    if (running) {
      fill(team, 1, K, Matrix<T>{p.patch_mean, 0}, T(0));
      fill(team, K, C, p.covariance_filter, T(0));
    } else {
      team.product(K, C, K, p.covariance_filter, p.covariance, p.transposed, {});
    }
    T* const scale = sums_[0];
    column_sums<2>(
        channels_, team, {0, C}, running ? 0 : K,
        [&](int k, auto at, auto sums) {
          sums[0] = sums[0] + at.load(p.transposed[k]) * p.patch_mean[k];
          sums[1] = sums[1] + at.load(p.transposed[k]) * at.load(p.covariance_filter[k]);
        },
        [&](auto at, auto sums) {
          const auto weight = at.load(p.norm.weight), bias = at.load(p.norm.bias);
          running ? use_running_statistics(at, p.norm)
                  : use_batch_statistics(at, p.norm, sums[0], sums[1], T(p.grid.pixels()));
          at.store(scale, weight * at.load(p.norm.inverse_deviation));
          at.store(p.folded[K], bias - at.load(p.norm.mean) * at.load(scale));
        });
    team.assign(K, C, p.folded,
                [&](int k, auto at) { return at.load(p.transposed[k]) * at.load(scale); });
  }

  template <class Team>
  UAPML_KERNEL void total(Team& team, int item) const {
    const Matrix<const T> partial = p.partial;
    column_sums<1>(
        channels_, team, slab(item, (K + 1) * C), p.bands.items,
        [=](int i, auto at, auto sums) { sums[0] = sums[0] + read(at, partial[i]); },
        [&](auto at, auto sums) { at.store(p.totals.data, sums[0]); });
  }

  template <class Team>
  UAPML_KERNEL void finish(Team& team) const {
    T* const slope = sums_[K];
    column_sums<1>(
        channels_, team, {0, C}, K,
        [&](int k, auto at, auto sums) {
          sums[0] = sums[0] + at.load(p.transposed[k]) * at.load(p.totals[k]);
        },
        [&](auto at, auto sums) {
          const auto inverse = at.load(p.norm.inverse_deviation), bias_bar = at.load(p.totals[K]);
          // Patches are centred only under the batch's own statistics, where this term is zero.
          const auto uncentred =
              p.norm.running_mean ? at.load(p.norm.mean) * bias_bar : at.all(T(0));
          const auto weight_bar = (sums[0] - uncentred) * inverse;
          at.store(slope, weight_bar * inverse);
          if (p.weight_bar) at.store(p.weight_bar, weight_bar);
          if (p.bias_bar) at.store(p.bias_bar, bias_bar);
        });
    if (!p.filter_bar) return;
    team.assign(K, C, sums_, [&](int k, auto at) {
      const auto bar = at.load(p.totals[k]) - at.load(slope) * at.load(p.covariance_filter[k]);
      return bar * at.load(p.norm.inverse_deviation) * at.load(p.norm.weight);
    });
    team.transpose(K, C, p.filter_bar, sums_);
  }

  const ConvNormPool<T>& p;
  const int C, K;
  const Channels<T> channels_;
  const Matrix<T> sums_;
};

}  // namespace uapml::UAPML_TARGET
