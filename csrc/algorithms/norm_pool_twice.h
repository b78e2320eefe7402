// The second derivative of batch norm, ReLU and max-pooling, in two passes over the input.
//
// reference/block_pieces.py has the equations. Here d is x less its mean, u the direction along x,
// and G the gradient of y where ReLU passes it, at the pixel that won.
#pragma once

#include "algorithms/norm_pool.h"

namespace uapml::UAPML_TARGET {

template <class T>
class Algorithm<NormPoolTwice<T>> : Algorithm<NormPool<T>> {
  using Once = Algorithm<NormPool<T>>;
  using Once::C, Once::channels_, Once::corners, Once::sign, Once::winner;
  using typename Once::Cell, typename Once::Item;
  static constexpr int kSums = NormPoolTwice<T>::kSums, kFactors = NormPoolTwice<T>::kFactors;

  enum Sum { of_u, of_ud, of_g, of_gd, of_gu };
  // With change = u + change_slope d + change_offset, which is that of z over r:
  //   x_bar = slope d + offset + by_change change + by_gradient G
  //   y_bar_bar = along_bias + r along_weight d + r weight change, where ReLU passes
  enum Factor { change_slope, change_offset, slope, offset, by_change, by_gradient, by_winner };

 public:
  using Once::work;

  Algorithm(const NormPoolTwice<T>& problem, int group, Arena& arena)
      : Once(problem, group, arena, kSums, 2), p(problem) {}

  void run(Team<T>& team, int number, int) const {
    if (p.stage == p.total) return total(team, slab(number, C));
    const Item item{number, {0, C}};
    p.stage == p.spread ? spread(team, item) : add_up(team, item);
  }

 private:
  Matrix<const T> rows(const void* data) const { return stored(Plain<T>{}, data, C); }

  template <int Sums, class... F>
  void cells(Team<T>& team, Item item, F... f) const {
    const auto constants = [&](auto at) { return values(at.load(p.norm.mean), sign(at)); };
    Once::template cells<Sums>(team, Plain<T>{}, item, constants, f...);
  }

  // The one of four values at the first pixel that holds `extreme`.
  template <class V>
  static V at_winner(const Values<V, 4>& x, V extreme, const Values<V, 4>& u) {
    return x[0] == extreme ? u[0] : x[1] == extreme ? u[1] : x[2] == extreme ? u[2] : u[3];
  }

  void add_up(Team<T>& team, Item item) const {
    const auto x = rows(p.x), y = rows(p.y), y_bar = rows(p.y_bar), along = rows(p.along_x);
    const int W = p.grid.width;
    cells<kSums>(
        team, item,
        [=](Cell cell, auto at, const auto& k, auto sums) {
          if (cell.pixels < 4) {
            for (int i = 0; i < cell.pixels; ++i) {
              const Index pixel = cell.pixel + i * cell.step;
              sums[of_u] += at.load(along[pixel]);
              sums[of_ud] += at.load(along[pixel]) * (at.load(x[pixel]) - k[0]);
            }
            return;
          }
          const auto v = corners(at, x, cell, W), u = corners(at, along, cell, W);
          const auto product = [&](int i) { return u[i] * (v[i] - k[0]); };
          const auto extreme = winner(k[1], v);
          const auto g = at.load(y[cell.pooled]) <= 0 ? at.all(T(0)) : at.load(y_bar[cell.pooled]);
          sums[of_u] += u[0] + u[1] + u[2] + u[3];
          sums[of_ud] += product(0) + product(1) + product(2) + product(3);
          sums[of_g] += g;
          sums[of_gd] += g * (extreme - k[0]);
          sums[of_gu] += g * at_winner(v, extreme, u);
        },
        [&](auto at, auto sums) {
          for (int j = 0; j < kSums; ++j) at.store(p.partial[kSums * item.bands + j], sums[j]);
        });
  }

  void total(Team<T>& team, Columns columns) const {
    const Matrix<const T> partial = p.partial;
    const T share = -1 / T(p.grid.pixels());
    column_sums<kSums>(
        channels_, team, columns, p.bands.items,
        [=](int i, auto at, auto sums) {
          for (int j = 0; j < kSums; ++j) sums[j] += at.load(partial[kSums * i + j]);
        },
        [&](auto at, auto sums) {
          const auto r = at.load(p.norm.inverse_deviation), dweight = r * sums[of_gd];
          const auto tilt = share * r * r * sums[of_ud], lift = share * sums[of_u];
          const auto weight_bar = r * (sums[of_gu] + tilt * sums[of_gd] + lift * sums[of_g]);
          const auto s = share * r * at.load(p.norm.weight);
          const auto k = r * (at.load(p.along_weight) + s * r * sums[of_ud]);
          at.store(p.weight_bar, weight_bar);
          at.store(p.factors[change_slope], tilt);
          at.store(p.factors[change_offset], lift);
          at.store(p.factors[slope], r * (s * weight_bar + share * k * dweight));
          at.store(p.factors[offset], share * k * sums[of_g]);
          at.store(p.factors[by_change], r * s * dweight);
          at.store(p.factors[by_gradient], k);
          at.store(p.factors[by_winner], r * at.load(p.along_weight));
        });
  }

  void spread(Team<T>& team, Item item) const {
    const auto x = rows(p.x), y = rows(p.y), y_bar = rows(p.y_bar), along = rows(p.along_x);
    const Matrix<T> x_bar = stored(Plain<T>{}, p.x_bar, C), y_bar_bar{p.y_bar_bar, C};
    const Matrix<const T> factors = p.factors;
    const Norm<T> norm = p.norm;
    const T* const along_bias = p.along_bias;
    const int W = p.grid.width;
    cells<0>(team, item, [=](Cell cell, auto at, const auto& k, auto) {
      const auto factor = [&](Factor which) { return at.load(factors[which]); };
      const auto change = [&](auto v, auto u) {
        return u + factor(change_slope) * (v - k[0]) + factor(change_offset);
      };
      const auto dense = [&](auto v, auto u) {
        return factor(slope) * (v - k[0]) + factor(offset) + factor(by_change) * change(v, u);
      };
      if (cell.pixels < 4) {
        for (int i = 0; i < cell.pixels; ++i) {
          const Index pixel = cell.pixel + i * cell.step;
          at.store(x_bar[pixel], dense(at.load(x[pixel]), at.load(along[pixel])));
        }
        return;
      }
      const auto v = corners(at, x, cell, W), u = corners(at, along, cell, W);
      const auto extreme = winner(k[1], v), zero = at.all(T(0));
      const auto stopped = at.load(y[cell.pooled]) <= 0;
      const auto scale = at.load(norm.weight) * at.load(norm.inverse_deviation);
      const auto moved = at.load(along_bias) + factor(by_winner) * (extreme - k[0]) +
                         scale * change(extreme, at_winner(v, extreme, u));
      at.store(y_bar_bar[cell.pooled], stopped ? zero : moved);
      auto unclaimed = stopped ? zero : at.load(y_bar[cell.pooled]) * factor(by_gradient);
      UAPML_UNROLL for (int i = 0; i < 4; ++i) {
        const auto won = v[i] == extreme;
        at.store(x_bar[cell.pixel + i % 2 + i / 2 * W],
                 dense(v[i], u[i]) + (won ? unclaimed : zero));
        unclaimed = won ? zero : unclaimed;
      }
    });
  }

  const NormPoolTwice<T>& p;
};

}  // namespace uapml::UAPML_TARGET
