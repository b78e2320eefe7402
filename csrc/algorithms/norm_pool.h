// Batch norm, ReLU and max-pooling in one pass over the input.
//
// Batch norm is monotone in each channel. So the pass that gathers the statistics also pools, by
// the maximum or, under a negative weight, the minimum, and only the pooled quarter is normalised.
#pragma once

#include "algorithms/batch_norm.h"

namespace uapml::UAPML_TARGET {

template <class T>
class Algorithm<NormPool<T>> {
  using Stage = typename NormPool<T>::Stage;

 public:
  static Work work(const NormPool<T>& p) {
    const double cost = 20.0 * p.grid.pixels() * p.norm.channels / most(p.bands.items, 1);
    return {p.stage == Stage::statistics ? 1 : p.bands.items, 1, cost, kUnshared, p.norm.channels};
  }

  UAPML_INLINE Algorithm(const NormPool<T>& problem, int, Arena& arena)
      : p(problem), C(p.norm.channels), cells_(p.grid.width / 2), vectors_(arena.matrix<T>(3, C)) {}

  template <class Team>
  UAPML_KERNEL void run(Team& team, int item, int) const {
    switch (p.stage) {
      case Stage::pool:
        pool(team, item);
        if (p.norm.running_mean) normalise(team, item);
        return;
      case Stage::statistics:
        return statistics(team);
      case Stage::normalise:
        return normalise(team, item);
      case Stage::sum_gradients:
        return sum_gradients(team, item);
      case Stage::spread:
        return spread(team, item);
    }
  }

 private:
  // The first pixel of a band, which is two rows or an odd last one, and its first pooled pixel.
  struct Band {
    Index pixel, cell;
    bool whole;
  };

  UAPML_KERNEL Band band(Index number) const {
    const Index image = number / p.bands.per_image;
    const int row = int(number % p.bands.per_image);
    return {p.grid.pixel(image, 2 * row), p.grid.pooled().pixel(image, row),
            2 * row + 1 < p.grid.height};
  }

  // Calls f(pixel, at) for what pooling drops from a band: an odd last row, or an odd last column.
  template <class Team, class F>
  UAPML_KERNEL void dropped(Team& team, Band b, F f) const {
    const int W = p.grid.width;
    if (!b.whole) {
      team.sweep(W, C, [&](int i, auto at) { f(b.pixel + i, at); });
    } else if (W % 2) {
      team.sweep(2, C, [&](int i, auto at) { f(b.pixel + Index(i) * W + W - 1, at); });
    }
  }

  template <class At, class V>
  UAPML_KERNEL static V winner(At at, const T* weight, V x0, V x1, V x2, V x3) {
    const V w = at.load(weight), sign = w < 0 ? at.all(T(-1)) : at.all(T(1));
    const V best = maximum(maximum(sign * x0, sign * x1), maximum(sign * x2, sign * x3));
    return w == 0 ? x0 : sign * best;  // under a weight of zero all four tie, and the first wins
  }

  template <class Team>
  UAPML_KERNEL void pool(Team& team, int item) const {
    const bool gather = !p.norm.running_mean;
    const Index first = band(p.bands.begin(item)).pixel;
    // Sums are taken about the item's first pixel, so a large mean does not cancel the variance.
    const T *const origin = p.x[first], *const weight = p.norm.weight;
    T *const sum = vectors_[0], *const squares = vectors_[1];
    const auto add = [=](auto at, auto... values) {
      const auto zero = at.load(origin);
      at.store(sum, at.load(sum) + ((values - zero) + ...));
      at.store(squares, at.load(squares) + (((values - zero) * (values - zero)) + ...));
    };
    fill(team, 2, C, vectors_, T(0));
    for (Index number = p.bands.begin(item); number < p.bands.end(item); ++number) {
      const Band b = band(number);
      const Matrix<const T> top = p.x.from(b.pixel), bottom = top.from(p.grid.width);
      const Matrix<T> extreme = p.extreme.from(b.cell);
      team.sweep(b.whole ? cells_ : 0, C, [=](int i, auto at) {
        const auto x0 = at.load(top[2 * i]), x1 = at.load(top[2 * i + 1]);
        const auto x2 = at.load(bottom[2 * i]), x3 = at.load(bottom[2 * i + 1]);
        if (gather) add(at, x0, x1, x2, x3);
        at.store(extreme[i], winner(at, weight, x0, x1, x2, x3));
      });
      if (gather) dropped(team, b, [&](Index pixel, auto at) { add(at, at.load(p.x[pixel])); });
    }
    if (!gather) return;
    const T count = T(band(p.bands.end(item)).pixel - first);
    team.once([&] { p.counts[item] = count; });
    team.columns(C, [&](auto at) {
      const auto offset = at.load(sum) / count;
      at.store(p.partial[2 * item], at.load(origin) + offset);
      at.store(p.partial[2 * item + 1], at.load(squares) - offset * at.load(sum));
    });
  }

  template <class Team>
  UAPML_KERNEL void statistics(Team& team) const {
    const T pixels = T(p.grid.pixels());
    team.columns(C, [&](auto at) {
      if (p.norm.running_mean) return use_running_statistics(at, p.norm);
      const auto mean = merged_mean(at, p.partial.every(2), p.counts, p.bands.items, pixels);
      auto squares = at.all(T(0));
      for (int item = 0; item < p.bands.items; ++item) {
        const auto offset = at.load(p.partial[2 * item]) - mean;
        squares += at.load(p.partial[2 * item + 1]) + p.counts[item] * offset * offset;
      }
      use_batch_statistics(at, p.norm, mean, squares / pixels);
    });
  }

  template <class At, class V>
  UAPML_KERNEL static V standardised(At at, const Norm<T>& norm, V x) {
    return (x - at.load(norm.mean)) * at.load(norm.inverse_deviation);
  }

  template <class At, class V>
  UAPML_KERNEL static V normalised(At at, const Norm<T>& norm, V x) {
    return standardised(at, norm, x) * at.load(norm.weight) + at.load(norm.bias);
  }

  template <class Team, class F>
  UAPML_KERNEL void pooled_pixels(Team& team, int item, F f) const {
    const Index first = band(p.bands.begin(item)).cell;
    team.sweep(int(band(p.bands.end(item)).cell - first), C,
               [=](int i, auto at) { f(first + i, at); });
  }

  template <class Team>
  UAPML_KERNEL void normalise(Team& team, int item) const {
    pooled_pixels(team, item, [&](Index i, auto at) {
      at.store(p.y[i], relu(normalised(at, p.norm, at.load(p.extreme[i]))));
    });
  }

  template <class At>
  UAPML_KERNEL auto upstream(At at, Index cell) const {
    const auto y = normalised(at, p.norm, at.load(p.extreme[cell]));
    return y <= 0 ? at.all(T(0)) : at.load(p.y_bar[cell]);
  }

  template <class Team>
  UAPML_KERNEL void sum_gradients(Team& team, int item) const {
    fill(team, 2, C, vectors_, T(0));
    T *const weight_bar = vectors_[0], *const bias_bar = vectors_[1];
    pooled_pixels(team, item, [=](Index i, auto at) {
      const auto bar = upstream(at, i), standard = standardised(at, p.norm, at.load(p.extreme[i]));
      at.store(weight_bar, at.load(weight_bar) + bar * standard);
      at.store(bias_bar, at.load(bias_bar) + bar);
    });
    copy(team, 2, C, p.partial.from(2 * item), vectors_);
  }

  // Every pixel gets the statistics' share of the gradient, and a cell's winner gets its own too.
  template <class Team>
  UAPML_KERNEL void spread(Team& team, int item) const {
    T *const scale = vectors_[0], *const slope = vectors_[1], *const constant = vectors_[2];
    const T share = p.norm.running_mean ? 0 : -1 / T(p.grid.pixels());
    team.columns(C, [&](auto at) {
      const auto inverse = at.load(p.norm.inverse_deviation), s = at.load(p.norm.weight) * inverse;
      at.store(scale, s);
      at.store(slope, share * s * inverse * at.load(p.weight_bar));
      at.store(constant, share * s * at.load(p.bias_bar));
    });
    const T* const mean = p.norm.mean;
    const auto dense = [=](auto at, auto x) {
      return (x - at.load(mean)) * at.load(slope) + at.load(constant);
    };
    const Matrix<const T> x = p.x;
    const Matrix<T> x_bar = p.x_bar;
    const int W = p.grid.width;
    for (Index number = p.bands.begin(item); number < p.bands.end(item); ++number) {
      const Band b = band(number);
      team.each(b.whole ? cells_ : 0, C, [=](int i, auto at) {
        // Found again, since a saved-tensor hook may have rounded x and the tape differently.
        const Matrix<const T> top = x.from(b.pixel + 2 * i), bottom = top.from(W);
        const auto extreme = winner(at, p.norm.weight, at.load(top[0]), at.load(top[1]),
                                    at.load(bottom[0]), at.load(bottom[1]));
        const auto zero = at.all(T(0));
        auto unclaimed = upstream(at, b.cell + i) * at.load(scale);
        for (int corner = 0; corner < 4; ++corner) {
          const Index pixel = b.pixel + 2 * i + corner % 2 + corner / 2 * W;
          const auto value = at.load(x[pixel]);
          at.store(x_bar[pixel], dense(at, value) + (value == extreme ? unclaimed : zero));
          unclaimed = value == extreme ? zero : unclaimed;
        }
      });
      dropped(team, b, [=](Index i, auto at) { at.store(x_bar[i], dense(at, at.load(x[i]))); });
    }
  }

  const NormPool<T>& p;
  const int C, cells_;
  const Matrix<T> vectors_;
};

}  // namespace uapml::UAPML_TARGET
