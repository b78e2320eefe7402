// Products with an image's patches, which are unfolded into a matrix a band at a time.
// algorithms/conv_norm_pool.h describes them.
#pragma once

#include "algorithms/algorithm.h"
#include "cpu/channels.h"

namespace uapml::UAPML_TARGET {

template <class T>
class Patches {
 public:
  template <class Pass>
  UAPML_INLINE Patches(const Pass& problem, Arena& arena)
      : p(problem),
        C(p.norm.channels),
        K(p.taps),
        pitch_(p.grid.width + 1),
        length_(p.bands.rows * pitch_),
        planes_(arena.matrix<T>(p.planes, length_ + 2 * pitch_ + 2)),
        patches_(arena.matrix<T>(K, length_)),
        pixels_(arena.matrix<T>(std::is_same_v<Pass, PatchMoments<T>> ? 0 : length_, C)),
        real_(arena.vector<T>(length_)) {}

  void sum_products(Team<T>& team, int item, const T* origin, Matrix<T> sums) const {
    T *const real = real_, *const sum = sums[K];
    fill(team, 1, length_, Matrix<T>{real, 0}, T(1));
    team.rows(p.bands.rows, [&](int row) { real[(row + 1) * pitch_ - 1] = 0; });
    fill(team, K + 1, K, sums, T(0));
    for (Index number = p.bands.begin(item); number < p.bands.end(item); ++number) {
      const Band b = p.bands[number];
      const int length = b.rows * pitch_;
      unfold(team, b, b.rows,
             [=](int plane, auto at, auto x) { return (x - origin[plane]) * at.load(real); });
      team.row_sums(
          K, length, [&](int k, auto at) { return at.load(patches_[k]); },
          [&](int k, T total) { sum[k] += total; });
      // The lower triangle, in three blocks of rows.
      for (int done = 0, size = K / 3; done < K; done += size) {
        team.dots(size, done + size, length, sums.from(done), patches_.from(done), patches_,
                  sums.from(done));
      }
    }
  }

  template <class F>
  void convolve(Team<T>& team, Plain<T>, int item, F f) const {
    for (Index number = p.bands.begin(item); number < p.bands.end(item); ++number) {
      const Band b = p.bands[number];
      const int rows = b.rows / 2 * 2;
      unfold(team, b, rows, [](int, auto, auto x) { return x; });
      team.product(rows * pitch_, C, K, pixels_, Operand<T>(patches_).transposed(), p.folded,
                   Operand<T>::in_each_row(p.folded[K]));
      row_pairs(b, [&](Index cell, Matrix<T> top, Matrix<T> bottom) {
        team.each(p.grid.width / 2, C, [=](int i, auto at) {
          f(cell + i, at, at.load(top[2 * i]), at.load(top[2 * i + 1]), at.load(bottom[2 * i]),
            at.load(bottom[2 * i + 1]));
        });
      });
    }
  }

  // Multiplying the losers by zero is faster than gathering the winners.
  void sum_winners(Team<T>& team, Plain<T>, int item, const T* origin, Matrix<T> sums) const {
    T* const total = sums[K];
    fill(team, length_, C, pixels_, T(0));
    for (Index number = p.bands.begin(item); number < p.bands.end(item); ++number) {
      const Band b = p.bands[number];
      const int rows = b.rows / 2 * 2;
      unfold(team, b, rows, [=](int plane, auto, auto x) { return x - origin[plane]; });
      row_pairs(b, [&](Index cell, Matrix<T> top, Matrix<T> bottom) {
        const Matrix<const T> y_bar{static_cast<const T*>(p.y_bar) + cell * C, C};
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
      team.product(K, C, rows * pitch_, sums, patches_, pixels_, sums);
    }
  }

 private:
  // Copies a band and the rows around it, with a zero between each row and the next. Each tap's
  // values are then one run of planes_, in which a row's last place belongs to no pixel.
  void load(Team<T>& team, Band b) const {
    fill(team, p.planes, length_ + 2 * pitch_ + 2, planes_, T(0));
    const int begin = most(b.first_row - 1, 0),
              end = least(b.first_row + b.rows + 1, p.grid.height);
    for (int plane = 0; plane < p.planes; ++plane) {
      copy(team, end - begin, p.grid.width,
           Matrix<T>{planes_[plane] + 1 + (begin - b.first_row + 1) * pitch_, pitch_},
           Matrix<const T>{p.images + p.grid.pixel(b.image * p.planes + plane, begin),
                           p.grid.width});
    }
  }

  // Fills patches_ with `change(plane, at, value)` for the band's first rows.
  template <class F>
  void unfold(Team<T>& team, Band b, int rows, F change) const {
    load(team, b);
    for (int tap = 0; tap < 9; ++tap) {
      const Matrix<T> run{planes_.data + tap / 3 * pitch_ + tap % 3, planes_.stride};
      const Matrix<T> patches = patches_.from(tap * p.planes);
      team.each(p.planes, rows * pitch_,
                [=](int i, auto at) { at.store(patches[i], change(i, at, at.load(run[i]))); });
    }
  }

  // Calls f(cell, top, bottom) for each pair of a band's rows: its first pooled pixel, and its rows
  // of pixels_.
  template <class F>
  void row_pairs(Band b, F f) const {
    for (int row = 0; row + 1 < b.rows; row += 2) {
      f(p.grid.pooled().pixel(b.image, (b.first_row + row) / 2), pixels_.from(row * pitch_),
        pixels_.from((row + 1) * pitch_));
    }
  }

  const ConvNormPool<T>& p;
  const int C, K;
  const int pitch_, length_;  // places in a row, and in a band
  const Matrix<T> planes_, patches_, pixels_;
  T* const real_;
};

}  // namespace uapml::UAPML_TARGET
