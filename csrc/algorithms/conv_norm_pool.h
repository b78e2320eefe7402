// A network's first block: convolution, batch norm, ReLU and max-pooling, a band of rows at a time.
//
// The convolution's output is by far the network's largest tensor, and is never stored. With w a
// filter, its mean is w'm and its variance w'Sw, where m and S are the mean and covariance of the
// image's patches. They also give the part of w's gradient that passes through the statistics.
#pragma once

#include "algorithms/batch_norm.h"

namespace uapml::UAPML_TARGET {

template <class T>
class Algorithm<ConvNormPool<T>> {
  using Stage = typename ConvNormPool<T>::Stage;

 public:
  static Work work(const ConvNormPool<T>& p) {
    const bool single = p.stage == Stage::statistics || p.stage == Stage::finish;
    const double cost = double(p.grid.pixels()) * p.taps * p.norm.channels / most(p.bands.items, 1);
    return {single ? 1 : p.bands.items, 1, cost, kUnshared};
  }

  UAPML_INLINE Algorithm(const ConvNormPool<T>& problem, int, Arena& arena)
      : p(problem),
        C(p.norm.channels),
        K(p.taps),
        pitch_(p.grid.width + 1),
        length_(p.bands.rows * pitch_),
        planes_(arena.matrix<T>(p.planes, length_ + 2 * pitch_ + 2)),
        patches_(arena.matrix<T>(K, length_)),
        pixels_(arena.matrix<T>(p.stage == Stage::moments ? 0 : length_, C)),
        sums_(arena.matrix<T>(K + 1, most(C, K))),
        origin_(arena.vector<T>(K)),
        real_(arena.vector<T>(length_)) {}

  template <class Team>
  UAPML_KERNEL void run(Team& team, int item, int) const {
    switch (p.stage) {
      case Stage::moments:
        return moments(team, item);
      case Stage::statistics:
        return statistics(team);
      case Stage::pool:
        return pool(team, item);
      case Stage::sum_gradients:
        return sum_gradients(team, item);
      case Stage::finish:
        return finish(team);
    }
  }

 private:
  struct Band {
    Index image;
    int first_row, rows;
  };

  UAPML_KERNEL Band band(Index number) const {
    const int first = int(number % p.bands.per_image) * p.bands.rows;
    return {number / p.bands.per_image, first, least(p.bands.rows, p.grid.height - first)};
  }

  UAPML_KERNEL const T* image_row(Index image, int plane, int row) const {
    return p.images + p.grid.pixel(image * p.planes + plane, row);
  }

  // Copies a band and the rows around it, with a zero between each row and the next. Each tap's
  // values are then one run of planes_, in which a row's last place belongs to no pixel.
  template <class Team>
  UAPML_KERNEL void load(Team& team, Band b) const {
    fill(team, p.planes, length_ + 2 * pitch_ + 2, planes_, T(0));
    const int begin = most(b.first_row - 1, 0),
              end = least(b.first_row + b.rows + 1, p.grid.height);
    for (int plane = 0; plane < p.planes; ++plane) {
      copy(team, end - begin, p.grid.width,
           Matrix<T>{planes_[plane] + 1 + (begin - b.first_row + 1) * pitch_, pitch_},
           Matrix<const T>{image_row(b.image, plane, begin), p.grid.width});
    }
  }

  // Fills patches_ with `change(k, at, value)` for the band's first rows.
  template <class Team, class F>
  UAPML_KERNEL void unfold(Team& team, Band b, int rows, F change) const {
    load(team, b);
    const Matrix<T> patches = patches_;
    for (int tap = 0; tap < 9; ++tap) {
      const Matrix<T> run{planes_.data + tap / 3 * pitch_ + tap % 3, planes_.stride};
      const int first = tap * p.planes;
      team.each(p.planes, rows * pitch_, [=](int i, auto at) {
        at.store(patches[first + i], change(first + i, at, at.load(run[i])));
      });
    }
  }

  // An item's patch mean, over the sums of products of deviations from it.
  template <class Team>
  UAPML_KERNEL void moments(Team& team, int item) const {
    // Sums are taken about the item's first pixel, so a large mean does not cancel the variance.
    const Band start = band(p.bands.begin(item));
    T *const origin = origin_, *const real = real_, *const sum = sums_[K];
    team.rows(K,
              [&](int k) { origin[k] = *image_row(start.image, k % p.planes, start.first_row); });
    fill(team, 1, length_, Matrix<T>{real, 0}, T(1));
    team.rows(p.bands.rows, [&](int row) { real[(row + 1) * pitch_ - 1] = 0; });
    fill(team, K + 1, K, sums_, T(0));
    int rows = 0;
    for (Index number = p.bands.begin(item); number < p.bands.end(item); ++number) {
      const Band b = band(number);
      const int length = b.rows * pitch_;
      rows += b.rows;
      unfold(team, b, b.rows,
             [=](int k, auto at, auto x) { return (x - origin[k]) * at.load(real); });
      team.row_sums(
          K, length, [&](int k, auto at) { return at.load(patches_[k]); },
          [&](int k, T total) { sum[k] += total; });
      // The lower triangle, in three blocks of rows.
      for (int done = 0, size = K / 3; done < K; done += size) {
        team.dots(size, done + size, length, sums_.from(done), patches_.from(done), patches_,
                  sums_.from(done));
      }
    }
    const T count = T(rows) * p.grid.width;
    const Matrix<T> out = p.partial.from(Index(item) * (K + 1));
    team.rows(K, [&](int k) {
      if (k == 0) p.counts[item] = count;
      out[0][k] = origin[k] + sum[k] / count;
      for (int l = 0; l < K; ++l) {
        out[1 + k][l] = sums_[most(k, l)][least(k, l)] - sum[k] * sum[l] / count;
      }
    });
  }

  template <class Team>
  UAPML_KERNEL void statistics(Team& team) const {
    const bool running = p.norm.running_mean;
    const Matrix<T> means = p.partial.every(K + 1), covariance = sums_;
    const T pixels = T(p.grid.pixels());
    team.transpose(C, K, p.transposed, p.filter);
    team.columns(K, [&](auto at) {
      at.store(p.patch_mean,
               running ? at.all(T(0)) : merged_mean(at, means, p.counts, p.bands.items, pixels));
    });
    team.each(K, K, [&](int k, auto at) {
      auto sum = at.all(T(0));
      for (int item = 0; !running && item < p.bands.items; ++item) {
        const T weight = p.counts[item] * (means[item][k] - p.patch_mean[k]);
        sum += at.load(p.partial[Index(item) * (K + 1) + 1 + k]) +
               weight * (at.load(means[item]) - at.load(p.patch_mean));
      }
      at.store(covariance[k], running ? sum : sum / pixels);
    });
    team.product(K, C, K, p.covariance_filter, covariance, p.transposed, {});
    team.columns(C, [&](auto at) {
      auto mean = at.all(T(0)), variance = mean;
      for (int k = 0; k < K; ++k) {
        mean += at.load(p.transposed[k]) * p.patch_mean[k];
        variance += at.load(p.transposed[k]) * at.load(p.covariance_filter[k]);
      }
      running ? use_running_statistics(at, p.norm)
              : use_batch_statistics(at, p.norm, mean, variance);
      const auto scale = at.load(p.norm.weight) * at.load(p.norm.inverse_deviation);
      for (int k = 0; k < K; ++k) at.store(p.folded[k], at.load(p.transposed[k]) * scale);
      at.store(p.folded[K], at.load(p.norm.bias) - at.load(p.norm.mean) * scale);
    });
  }

  // Calls f(cell, top, bottom) for each pair of a band's rows: its first pooled pixel, and its rows
  // of pixels_.
  template <class F>
  UAPML_KERNEL void row_pairs(Band b, F f) const {
    for (int row = 0; row + 1 < b.rows; row += 2) {
      f(p.grid.pooled().pixel(b.image, (b.first_row + row) / 2), pixels_.from(row * pitch_),
        pixels_.from((row + 1) * pitch_));
    }
  }

  template <class Team>
  UAPML_KERNEL void pool(Team& team, int item) const {
    const T* const shift = p.folded[K];
    const bool record = bool(p.winners);
    for (Index number = p.bands.begin(item); number < p.bands.end(item); ++number) {
      const Band b = band(number);
      const int rows = b.rows / 2 * 2;
      unfold(team, b, rows, [](int, auto, auto x) { return x; });
      team.product(rows * pitch_, C, K, pixels_, Operand<T>(patches_).transposed(), p.folded, {});
      row_pairs(b, [&](Index cell, Matrix<T> top, Matrix<T> bottom) {
        const Matrix<T> y = p.y.from(cell);
        const Matrix<std::uint8_t> winners = p.winners.from(cell);
        team.each(p.grid.width / 2, C, [=](int i, auto at) {
          const auto x0 = at.load(top[2 * i]), x1 = at.load(top[2 * i + 1]);
          const auto x2 = at.load(bottom[2 * i]), x3 = at.load(bottom[2 * i + 1]);
          const auto upper = maximum(x0, x1), lower = maximum(x2, x3);
          const auto value = maximum(upper, lower) + at.load(shift);
          at.store(y[i], relu(value));
          if (!record) return;
          const auto place = lower > upper ? (x3 > x2 ? at.all(T(3)) : at.all(T(2)))
                                           : (x1 > x0 ? at.all(T(1)) : at.all(T(0)));
          at.store_bytes(winners[i], value <= 0 ? at.all(T(4)) : place);
        });
      });
    }
  }

  // The gradient reaches the winners alone. Multiplying the zeros too is faster than gathering.
  template <class Team>
  UAPML_KERNEL void sum_gradients(Team& team, int item) const {
    const T* const mean = p.patch_mean;
    T* const total = sums_[K];
    fill(team, K + 1, C, sums_, T(0));
    fill(team, length_, C, pixels_, T(0));
    for (Index number = p.bands.begin(item); number < p.bands.end(item); ++number) {
      const Band b = band(number);
      const int rows = b.rows / 2 * 2;
      unfold(team, b, rows, [=](int k, auto, auto x) { return x - mean[k]; });
      row_pairs(b, [&](Index cell, Matrix<T> top, Matrix<T> bottom) {
        const Matrix<const T> y_bar = p.y_bar.from(cell);
        const Matrix<std::uint8_t> winners = p.winners.from(cell);
        team.sweep(p.grid.width / 2, C, [=](int i, auto at) {
          const auto place = at.load_bytes(winners[i]), bar = at.load(y_bar[i]),
                     zero = at.all(T(0));
          at.store(top[2 * i], place == 0 ? bar : zero);
          at.store(top[2 * i + 1], place == 1 ? bar : zero);
          at.store(bottom[2 * i], place == 2 ? bar : zero);
          at.store(bottom[2 * i + 1], place == 3 ? bar : zero);
          at.store(total, at.load(total) + (place == 4 ? zero : bar));
        });
      });
      team.product(K, C, rows * pitch_, sums_, patches_, pixels_, sums_);
    }
    copy(team, K + 1, C, Matrix<T>{p.partial[item], C}, sums_);
  }

  template <class Team>
  UAPML_KERNEL void finish(Team& team) const {
    team.columns(C, [&](auto at) {
      const auto inverse = at.load(p.norm.inverse_deviation), bias_bar = at.load(p.totals[K]);
      // Patches are centred only under the batch's own statistics, where this term is zero.
      auto weight_bar = p.norm.running_mean ? -at.load(p.norm.mean) * bias_bar : at.all(T(0));
      for (int k = 0; k < K; ++k) weight_bar += at.load(p.transposed[k]) * at.load(p.totals[k]);
      weight_bar *= inverse;
      for (int k = 0; k < K; ++k) {
        const auto bar =
            at.load(p.totals[k]) - weight_bar * inverse * at.load(p.covariance_filter[k]);
        at.store(sums_[k], bar * inverse * at.load(p.norm.weight));
      }
      if (p.weight_bar) at.store(p.weight_bar, weight_bar);
      if (p.bias_bar) at.store(p.bias_bar, bias_bar);
    });
    if (p.filter_bar) team.transpose(K, C, p.filter_bar, sums_);
  }

  const ConvNormPool<T>& p;
  const int C, K;
  const int pitch_, length_;  // places in a row, and in a band
  const Matrix<T> planes_, patches_, pixels_, sums_;
  T *const origin_, *const real_;
};

}  // namespace uapml::UAPML_TARGET
